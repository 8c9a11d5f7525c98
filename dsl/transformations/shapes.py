"""Shapes and dtypes in place of arrays: `eval_shape`, which finds them, and `pure_callback`, which is told them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusee.calling.jitted import jit
from fusee.frontend.calls import entered
from fusee.frontend.state.mirrors import current_mirrors
from fusee.functions.callbacks import on_host
from fusee.functions.shapes import shape_of
from fusee.ir import dtypes
from fusee.ir.graph import Type
from fusee.tracing.context import active_trace
from fusee.tracing.scalars import for_user
from fusee.transformations.regions import trace_region
from fusee.values import trees

_VMAP_METHODS = None, "sequential", "sequential_unrolled", "expand_dims", "broadcast_all"


class ShapeDtypeStruct:
    """The shape and the dtype of an array."""

    __module__ = "fusee"

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeDtypeStruct) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={self.dtype.name})"


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    return trees.flatten(tree, lambda x: type(x) is ShapeDtypeStruct)


def _type_of(x: Any) -> Type:
    return Type(shape_of(x.shape), dtypes.supported(x.dtype))


def eval_shape(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The shapes and dtypes of `fun`'s results, with nothing run. A `ShapeDtypeStruct` may stand for any array."""
    leaves, structure = _flatten((args, kwargs))
    if not active_trace():
        forms = (ShapeDtypeStruct(x.shape, x.dtype) if hasattr(x, "shape") else x for x in leaves)
        args, kwargs = trees.unflatten(structure, forms)
        lowered = jit(_keep_shapes, static_argnums=0).lower(found := _Found(), fun, args, kwargs)
        return lowered and found.result
    types = [_type_of(x) for x in leaves if not _is_number(x)]

    def of_arrays(arrays: list[Any]) -> Any:
        given = iter(arrays)
        positional, named = trees.unflatten(structure, (x if _is_number(x) else next(given) for x in leaves))
        return entered(fun)(*positional, **named)

    traced = trace_region(of_arrays, types, [np.zeros(())] * len(types))
    return trees.unflatten(
        traced.structure, (ShapeDtypeStruct([*map(for_user, x.shape)], x.dtype) for x in traced.outputs)
    )


def _is_number(x: Any) -> bool:
    return isinstance(x, (int, float, complex)) and not isinstance(x, np.generic)


class _Found:
    result: Any


def _keep_shapes(found: _Found, fun: Callable[..., Any], args: Any, kwargs: Any) -> None:
    found.result = eval_shape(fun, *args, **kwargs)


def pure_callback(
    callback: Callable[..., Any], result_shape_dtypes: Any, *args: Any, vmap_method: str | None = None, **kwargs: Any
) -> Any:
    """Calls `callback` on the host with NumPy arrays, when the program gets here and needs its results.

    `result_shape_dtypes` is a pytree like them, of anything that has a shape and a dtype. Under `vmap` it is called for
    each element, or once for all if `vmap_method` is "expand_dims" or "broadcast_all".
    """
    if vmap_method not in _VMAP_METHODS:
        raise ValueError(f"vmap_method must be one of {', '.join(map(repr, _VMAP_METHODS))}, not {vmap_method!r}")
    (operands, structure), (forms, expected) = trees.flatten((args, kwargs)), _flatten(result_shape_dtypes)
    types = [Type(tuple(map(int, x.shape)), dtypes.supported(x.dtype)) for x in forms]
    source = active_trace() and current_mirrors().source_of(callback)
    function, ranks = source.value if source else callback, [np.ndim(x) for x in operands]

    def run(*arrays: Any) -> list[Any]:
        positional, named = trees.unflatten(structure, (np.array(x) for x in arrays))
        results = list(
            map(np.asarray, trees.flatten(function(*positional, **named), lambda x: type(x) in (bool, complex))[0])
        )
        stack = arrays[0].shape[: arrays[0].ndim - ranks[0]] if ranks else ()
        wanted, got = [Type(stack + shape, dtype) for shape, dtype in types], [Type(x.shape, x.dtype) for x in results]
        if got != wanted:
            raise TypeError(f"the callback gave {', '.join(map(str, got))}, not {', '.join(map(str, wanted))}")
        return results

    if not active_trace():
        return trees.unflatten(expected, iter(run(*map(np.asarray, operands))))
    name, takes_stacks = getattr(function, "__name__", "callback"), vmap_method in ("expand_dims", "broadcast_all")
    return trees.unflatten(expected, iter(on_host(f"callback {name}", run, operands, types, takes_stacks=takes_stacks)))

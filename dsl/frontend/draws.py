"""Draws from NumPy's and Python's random generators, as steps of the program, so that it gives their stream."""

from __future__ import annotations

import copy
import ctypes
import functools
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusee import modes
from fusee.frontend import calls
from fusee.frontend.joins import Kind, Sort, kind_of
from fusee.frontend.messages import Template
from fusee.frontend.reader import current_reader, made, side_effect
from fusee.ir import build, ops
from fusee.ir.dtypes import F64
from fusee.ir.graph import Type
from fusee.tracing import context
from fusee.tracing.context import Trace
from fusee.tracing.operands import contains_traced, converted
from fusee.tracing.scalars import Scalar, specialised
from fusee.tracing.tracer import Tracer, node_of, weak

_UNIT = ("random", "rand", "random_sample", "ranf", "sample")


def _resolve(function: Any) -> Callable[..., Any] | None:
    if modes.current.get().exports and not current_reader().blocks:
        return None
    owner, module = getattr(function, "__self__", None), sys.modules.get("numpy.random")
    if function is random.Random or (
        hasattr(module, "rand") and (function is np.random.default_rng or function is np.random.RandomState)
    ):
        return functools.partial(_new_generator, function)
    if hasattr(module, "rand") and any(function is getattr(module, name) for name in ("seed", "ranf", "sample")):
        owner = np.random.rand.__self__
    kinds = (np.random.Generator, np.random.RandomState) if hasattr(module, "rand") else ()
    is_draw = (
        type(owner) in (random.Random, *kinds) and "state" not in function.__name__ and function.__name__ != "spawn"
    )
    return functools.partial(_draw, owner, function.__name__) if is_draw else None


calls.RESOLVERS.append(_resolve)


def _restore(generator: Any, source: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(source.getstate())
    elif hasattr(generator, "set_state"):
        generator.set_state(source.get_state(legacy=False))
    else:
        generator.bit_generator.state = source.bit_generator.state


def _new_generator(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """One with a constant seed draws while tracing, until it is used in a compiled block."""
    seeds = [*args, *kwargs.values()]
    if seeds and seeds[0] is not None and not contains_traced(seeds):
        generator = make(*args, **kwargs)
        if not any(generator is seed for seed in seeds):
            current_reader().generators[id(made(generator))] = context.current()
        return generator
    generator = made(make(0))
    _step(context.current(), "seed", lambda *a, **k: _restore(generator, make(*a, **k)), args, kwargs, [])
    return generator


def _draw(generator: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    found = current_reader()
    if found.blocks and context.current().orders:
        raise side_effect("draws a random number, which a derivative would draw again")
    if maker := found.generators.get(id(generator)):
        if not found.blocks_since(generator) and not contains_traced([*args, *kwargs.values()]):
            return getattr(generator, name)(*args, **kwargs)
        del found.generators[id(generator)]
        _step(maker, "seed", functools.partial(_restore, generator, copy.deepcopy(generator)), (), {}, [])
    if name == "shuffle" and type(args[0]) is Tracer:
        args[0][...] = _draw(generator, "permutation", *args, **kwargs)
        return None
    if not isinstance(generator, random.Random) and (quick := _in_c(generator, name, args, kwargs)) is not None:
        return quick
    return _in_python(generator, name, args, kwargs)


def _in_c(generator: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The commonest draws of one number are NumPy's C functions, and arithmetic that gives the same bits."""
    is_modern = isinstance(generator, np.random.Generator)
    if kwargs or len(args) not in (0, 2) or any(map(np.ndim, args)) or (args and name not in ("uniform", "normal")):
        return None
    interface = (generator.bit_generator if is_modern else generator._bit_generator).ctypes
    if name in (*_UNIT, "uniform"):
        method, entry = (
            generator.random,
            (ctypes.cast(interface.next_double, ctypes.c_void_p).value, interface.state_address),
        )
    elif is_modern and name in ("normal", "standard_normal"):
        library = ctypes.CDLL(sys.modules[np.random.Generator.__module__].__file__)
        address = ctypes.cast(getattr(library, "random_standard_normal", 0), ctypes.c_void_p).value
        method, entry = generator.standard_normal, (address, interface.bit_generator.value)
    else:
        return None
    op = ops.Draw(name, (), (Type((), F64),), lambda: (method(),), entry if all(entry) else None)  # type: ignore[arg-type]
    number = Kind((), F64, Sort.PYTHON_NUMBER).stand_in(build.call(context.current().graph, op)[0])
    if not args:
        return number
    first, second = (weak(converted(x, F64)) for x in args)
    return first + (second - first if name == "uniform" else second) * number


def _example(position: int, x: Any) -> Any:
    """A value that most distributions take."""
    if type(x) not in (Tracer, Scalar):
        return x
    shape, dtype, _ = kind_of(x)
    return np.full(
        shape, position + 1 if dtype.kind in "iu" else 1 / np.prod(shape) if shape else (position + 1) / 4, dtype
    )[()]


def _in_python(generator: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def fixed(x: Any) -> Any:  # an int may be a size
        if type(x) is tuple:
            return tuple(map(fixed, x))
        return specialised(x) if type(x) is Scalar and name != "seed" and kind_of(x).dtype.kind in "iu" else x

    args, kwargs = [*map(fixed, args)], {key: fixed(x) for key, x in kwargs.items()}
    examples = [_example(n, x) for n, x in enumerate([*args, *kwargs.values()])]
    examples = [x.item() if isinstance(x, np.generic) and isinstance(generator, random.Random) else x for x in examples]
    sample = getattr(copy.deepcopy(generator), name)(
        *copy.deepcopy(examples[: len(args)]), **dict(zip(kwargs, examples[len(args) :]))
    )
    if name != "seed" and ("out" in kwargs or not isinstance(sample, (int, float, np.number, np.ndarray))):
        if current_reader().blocks:
            raise side_effect(f"calls {name}, which gives no number or array")
        return getattr(generator, name)(*args, **kwargs)
    results = _step(
        context.current(), name, getattr(generator, name), args, kwargs, [] if sample is None else [kind_of(sample)]
    )
    return results[0] if results else None


def _step(
    trace: Trace,
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    kinds: Sequence[Kind],
) -> list[Tracer]:
    template = Template((tuple(args), kwargs))
    fill = template.filler()

    def run(*arrays: Any) -> tuple[Any, ...]:
        positional, named = fill(arrays)
        result = function(*positional, **named)
        if kinds and np.shape(result) != kinds[0].shape:
            raise ValueError(f"the size of a draw from {name} depends on data, which can't be compiled")
        return (result,) if kinds else ()

    op = ops.Draw(name, (), tuple(Type(kind.shape, kind.dtype) for kind in kinds), run)
    return [
        kind.stand_in(node) for kind, node in zip(kinds, build.call(trace.graph, op, *map(node_of, template.arrays)))
    ]

"""Draws from NumPy's and Python's random generators, as steps of the program, so that it gives their stream."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import itertools
import random
import sys
import threading
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fusee import modes
from fusee.frontend import stores
from fusee.frontend.kinds import Kind, Sort, kind_of
from fusee.frontend.messages import Template
from fusee.frontend.reader import current_reader, made, side_effect
from fusee.frontend.state.mirrors import Mirrors
from fusee.frontend.state.reads import Role, Source
from fusee.frontend.untracing import known
from fusee.ir import build, ops
from fusee.ir.dtypes import F64, I64
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import Type
from fusee.tracing import context
from fusee.tracing.context import Trace
from fusee.tracing.operands import contains_traced, converted, lift
from fusee.tracing.scalars import Scalar, example, specialised
from fusee.tracing.tracer import Tracer, node_of, weak

_UNIT = ("random", "rand", "random_sample")
_PICKING = ("choice", "choices", "sample")


class Stream:
    """A generator, as the program finds it when it runs."""

    def __init__(self, mirrors: Mirrors, source: Source, seeded_in: Trace | None = None) -> None:
        """One that a trace has given a constant seed draws at once, until data or a compiled block needs it."""
        self.mirrors, self.source, self.seeded_in = mirrors, source, seeded_in
        self.generator: Callable[[], Any] = functools.partial(next, itertools.repeat(source.value))
        self._addresses: dict[bool, Any] = {}
        if not source.is_fixed:
            slot = threading.local()  # each call leaves its own generator there
            mirrors.reads.script.line(f"{mirrors.reads.script.constant(slot)}.generator = {source.name}")
            self.generator = functools.partial(getattr, slot, "generator")

    def draw(self, name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`owner` is what the user's code has for the generator."""
        found, real = current_reader(), self.source.value
        found.generators[self.generator] = None
        if found.blocks and context.current().orders:
            raise side_effect("draws a random number, which a derivative would draw again")
        if self.seeded_in:
            if not found.blocks_since(owner) and not contains_traced([*args, *kwargs.values()]):
                return getattr(real, name)(*args, **kwargs)
            step(self.seeded_in, "seed", functools.partial(restore, real, copy.deepcopy(real)), (), {}, [])
            self.seeded_in = None
        if name == "shuffle" and args:
            return self._shuffle(*args, **kwargs)
        if isinstance(real, random.Random):
            return self._pick(name, *args, **kwargs) if name in _PICKING else self._in_python(name, args, kwargs)
        quick = self._in_c(name, args, kwargs)
        return self._in_python(name, args, kwargs) if quick is None else quick

    def _shuffle(self, items: Any, *args: Any, **kwargs: Any) -> None:
        if type(items) is Tracer and not isinstance(self.source.value, random.Random):
            items[...] = self._in_python("permutation", (items, *args), kwargs)
            return
        if type(items) is not list and not (type(items) is Tracer and items.ndim == 1):
            raise UnsupportedError(f"a {type(items).__name__} can't be shuffled here. Shuffle a copy made by np.array.")
        order = self._positions("shuffle", len(items), functools.partial(_shuffled, len(items)))
        if type(items) is list:
            stores.before_changing(current_reader(), items, "shuffles a list")
        items[:] = _picked(items, order) if type(items) is list else items[order]

    def _pick(self, name: str, items: Any, *args: Any, **kwargs: Any) -> Any:
        """Python's `random` picks among any objects, so the program draws their positions."""
        positions = range(len(items))
        count = known(kwargs.get("k", args[0] if name == "sample" and args else 1), must_know=True)

        def draw(generator: Any, *rest: Any, **options: Any) -> Any:
            return np.array(getattr(generator, name)(positions, *rest, **options), I64).reshape(-1)

        picked = _picked(items, self._positions(name, int(count), draw, *args, **kwargs))
        return picked[0] if name == "choice" else made(picked)

    def _positions(self, name: str, count: int, draw: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tracer:
        run = functools.partial(_drawn, self.generator, draw)
        return step(context.current(), name, run, args, kwargs, [kind_of(np.empty(count, I64))])[0]

    def _in_c(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The commonest draws of one number are NumPy's C functions, and arithmetic that gives the same bits."""
        real, trace = self.source.value, context.current()
        if trace.device != "cpu" or modes.current.get().exports:
            return None
        if kwargs or len(args) not in (0, 2) or any(map(np.ndim, args)) or (args and name not in ("uniform", "normal")):
            return None
        is_normal = isinstance(real, np.random.Generator) and name in ("normal", "standard_normal")
        if not (is_normal or name in (*_UNIT, "uniform")) or not (function := _c_function(real, is_normal)):
            return None
        in_python = functools.partial(_one_number, self.generator, "standard_normal" if is_normal else "random")
        op = ops.Draw(name, (), (Type((), F64),), in_python, function)
        drawn = build.call(trace.graph, op, node_of(converted(self._c_state(is_normal), I64)))[0]
        number = Kind((), F64, Sort.PYTHON_NUMBER).stand_in(drawn)
        if not args:
            return number
        first, second = (weak(converted(x, F64)) for x in args)
        return first + (second - first if name == "uniform" else second) * number

    def _c_state(self, is_normal: bool) -> Any:
        if is_normal not in self._addresses:
            reads = self.mirrors.reads
            if not is_normal:
                reads.guard_type(reads.call(_bit_generator, self.source))
            address = reads.call(_c_state, self.source, is_normal)
            self._addresses[is_normal] = self.mirrors.imported(address._replace(role=Role.ARGUMENT))
        return self._addresses[is_normal]

    def _in_python(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        run = functools.partial(_drawn, self.generator, lambda generator, *a, **k: getattr(generator, name)(*a, **k))
        if name == "seed":
            return step(context.current(), name, run, args, kwargs, []) or None
        if (out := kwargs.pop("out", None)) is not None:
            out[...] = self._in_python(name, args, {"size": out.shape} | kwargs)
            return out
        kind = _Trial(self.source.value, name, args, kwargs).kind()
        return step(context.current(), name, run, args, kwargs, [kind])[0]


def _drawn(generator: Callable[[], Any], draw: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return draw(generator(), *args, **kwargs)


def _one_number(generator: Callable[[], Any], name: str, _: Any) -> tuple[float]:
    return (getattr(generator(), name)(),)


def _shuffled(count: int, generator: Any) -> Any:
    generator.shuffle(order := list(range(count)))
    return order


def _picked(items: Any, positions: Tracer) -> list[Any]:
    if type(items) is range:
        return [weak(items.start + items.step * position) for position in positions]
    pick = lift(items).__getitem__ if type(items) in (Tracer, np.ndarray) else stores.picker(list(items))
    if positions.size and not pick:
        raise UnsupportedError(
            "a compiled program can only pick at random among numbers of one type. "
            "Draw a position, and branch on it or index an array with it."
        )
    return [pick(position) for position in positions if pick]


def _bit_generator(generator: Any) -> Any:
    return generator._bit_generator


@functools.cache
def _c_normal() -> int | None:
    library = ctypes.CDLL(sys.modules[np.random.Generator.__module__].__file__)
    return ctypes.cast(getattr(library, "random_standard_normal", 0), ctypes.c_void_p).value


def _c_function(generator: Any, is_normal: bool) -> int | None:
    return (
        _c_normal() if is_normal else ctypes.cast(_bit_generator(generator).ctypes.next_double, ctypes.c_void_p).value
    )


def _c_state(generator: Any, is_normal: bool) -> int:
    interface = _bit_generator(generator).ctypes
    return int(interface.bit_generator.value if is_normal else interface.state_address)


class _Trial:
    """A draw from a spare generator, which shows the shape and the type of the real one's."""

    def __init__(self, generator: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        is_pythons = isinstance(generator, random.Random)
        self.method = getattr(random.Random(0) if is_pythons else copy.deepcopy(generator), name)
        self.name, self.args, self.kwargs = name, args, kwargs

    def kind(self) -> Kind:
        ints = [x for x in _flat([*self.args, *self.kwargs.values()]) if type(x) is Scalar and isinstance(x, Integral)]
        try:
            sample = self._sample(None)
        except (ValueError, TypeError):
            known(ints)
            raise
        if not isinstance(sample, (int, float, np.number, np.bool_, np.ndarray)):
            raise UnsupportedError(f"{self.name} gives no number or array here, so it can't be compiled.")
        for x in ints:
            if not self._has_shape(np.shape(sample), x):
                specialised(x)
        return kind_of(sample)

    def _has_shape(self, shape: tuple[int, ...], raised: Scalar) -> bool:
        with contextlib.suppress(ValueError):
            return np.shape(self._sample(raised)) == shape
        return False

    def _sample(self, raised: Scalar | None) -> Any:
        """With one int a little larger."""
        examples = [self._example(n, x, raised) for n, x in enumerate([*self.args, *self.kwargs.values()])]
        count = len(self.args)
        return self.method(*examples[:count], **dict(zip(self.kwargs, examples[count:])))

    def _example(self, position: int, x: Any, raised: Scalar | None) -> Any:
        """For data, a value that most distributions take."""
        if type(x) in (tuple, list):
            return (
                type(x)(self._example(position, each, raised) for each in x)
                if _is_whole(x)
                else self._example(position, lift(x), None)
            )
        if type(x) is Scalar and isinstance(x, Integral):
            return example(x) + (x is raised)
        if type(x) not in (Tracer, Scalar):
            return x
        shape, dtype, sort = kind_of(x)
        fraction = 1 / np.prod(shape) if shape else (position + 1) / 4
        value = np.full(shape, position + 1 if dtype.kind in "iu" else fraction, dtype)[()]
        return value.item() if sort is Sort.PYTHON_NUMBER else value


def _is_whole(items: Sequence[Any]) -> bool:
    """Whether it may be a shape, or has no data in it."""
    return not contains_traced(items) or all(isinstance(x, Integral) for x in items)


def _flat(items: Sequence[Any]) -> list[Any]:
    return [x for item in items for x in (_flat(item) if type(item) in (tuple, list) else [item])]


def restore(generator: Any, source: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(source.getstate())
    elif hasattr(generator, "set_state"):
        generator.set_state(source.get_state(legacy=False))
    else:
        generator.bit_generator.state = source.bit_generator.state


def step(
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

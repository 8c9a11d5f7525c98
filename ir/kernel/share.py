"""Lets launches that differ only in numbers share one kernel.

A kernel is taken apart into a skeleton, which has no buffers or sizes in it, and a list of numbers.
Launches with one skeleton get one kernel: a number that they agree on stays a constant, and one
that they don't becomes an argument. With `any_shape` every number does, divisors included, so
that a plan for other shapes comes to the same source.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusee.ir.dtypes import BOOL, I32, I64, DType, real_part
from fusee.ir.index import Atom, Axis, Div, Index, Mod, linear
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import (
    Apply,
    Argument,
    CallParameter,
    Const,
    Dynamic,
    Expr,
    Guard,
    IndexValue,
    Load,
    LoopCounter,
    Parameter,
    Reduce,
    Scan,
)
from fusee.ir.kernel.kernel import Check, Effect, Kernel, Split


@dataclass(frozen=True)
class Immediate:
    """A scalar that is known when the plan is made."""

    value: np.generic

    @property
    def word(self) -> np.int64:
        """The int64 that holds its bits in its low bytes."""
        return np.int64(int.from_bytes(self.value.tobytes(), "little", signed=True))


Scalar: TypeAlias = Immediate | CallParameter | LoopCounter
Column: TypeAlias = tuple[Any, ...]  # one number of a skeleton, in each launch: an int, or a constant's bytes


class Binding(NamedTuple):
    """One launch of a shared kernel."""

    kernel: Kernel
    buffers: list[Buffer]
    scalars: list[Scalar]
    extents: tuple[int, ...]


def share(kernels: Sequence[Kernel], specialised_sizes: int, any_shape: bool) -> list[Binding]:
    """A binding for each of `kernels`. A skeleton with few sizes gets a kernel for each, which can be tuned to it."""
    skeletons = [_Skeleton(kernel, any_shape) for kernel in kernels]
    families: dict[Hashable, dict[tuple[int, ...], list[_Skeleton]]] = {}
    for skeleton in skeletons:
        families.setdefault(skeleton.key, {}).setdefault(tuple(skeleton.sizes), []).append(skeleton)
    bindings: dict[_Skeleton, Binding] = {}
    for by_size in families.values():
        groups = list(by_size.values())
        if any_shape or len(groups) > specialised_sizes:
            groups = [[member for group in groups for member in group]]
        for members in groups:
            bindings.update(zip(members, _Sharer(members, any_shape).bindings()))
    return [bindings[skeleton] for skeleton in skeletons]


def _is_number(constant: Const, any_shape: bool) -> bool:
    """Whether a constant is one of a skeleton's numbers, rather than a part of its key."""
    return constant.dtype != BOOL if any_shape else constant.dtype.kind != "c"


class _Skeleton:
    def __init__(self, kernel: Kernel, any_shape: bool) -> None:
        self.kernel, self.any_shape = kernel, any_shape
        self.buffers: dict[Buffer, int] = {}
        self.parameters: list[Parameter] = []
        self.numbers: list[int | bytes] = [axis.extent for axis in kernel.axes]
        self.sizes = [axis.extent for axis in kernel.axes]  # the numbers that tuning depends on
        self._positions = {expr: position for position, expr in enumerate(kernel.exprs)}
        self._guarded = {expr.args[0] for expr in kernel.exprs if isinstance(expr, Guard)}
        split = kernel.split
        self.key: Hashable = (
            tuple([axis.reduced for axis in kernel.axes]),
            tuple([self._expr(expr) for expr in kernel.exprs]),
            split and (split.part.number, split.axis.number, self._expr(split.total)),
            tuple([self._effect(effect) for effect in kernel.effects]),
            kernel.checks_in_loop,
            tuple([axis.number for axis in kernel.limits]),
            tuple([self._buffer(buffer) for buffer in kernel.controls]),
        )

    def _expr(self, expr: Expr) -> object:
        return type(expr), expr.dtype, tuple([self._positions[arg] for arg in expr.args]), self._detail(expr)

    def _detail(self, expr: Expr) -> object:
        match expr:
            case Apply():
                return expr.function
            case IndexValue():
                return self._index(expr.index, is_guarded=expr in self._guarded)
            case Load():
                return self._buffer(expr.buffer)
            case Const() if not _is_number(expr, self.any_shape):
                return expr.bits
            case Const():
                self.numbers.append(expr.bits)
            case Parameter():
                self.parameters.append(expr)
            case Reduce() | Scan():
                return expr.combine
        return None

    def _buffer(self, buffer: Buffer) -> int:
        return self.buffers.setdefault(buffer, len(self.buffers))

    def _index(self, index: Index, is_guarded: bool) -> object:
        terms = []
        for atom, scale in index.terms:
            terms.append((self._atom(atom), scale if abs(scale) == 1 else None))
            if abs(scale) != 1:
                self.numbers.append(scale)
                self.sizes.append(scale)
        self.numbers.append(index.offset)
        if is_guarded:
            self.sizes.append(index.offset)
        return tuple(terms)

    def _atom(self, atom: Atom) -> object:
        if isinstance(atom, Axis):
            return atom.number
        if isinstance(atom, Dynamic):
            self.numbers.append(atom.hi)
            return self._positions[atom.expr], atom.lo
        assert isinstance(atom, (Div, Mod))
        if self.any_shape:
            self.numbers.append(atom.divisor)
            return type(atom), self._index(atom.operand, is_guarded=False)
        terms = tuple((self._atom(inner), scale) for inner, scale in atom.operand.terms)
        return type(atom), atom.divisor, atom.operand.offset, terms

    def _effect(self, effect: Effect) -> object:
        operands = tuple([self._positions[operand] for operand in effect.operands])
        if isinstance(effect, Check):
            return operands
        return operands, self._buffer(effect.buffer), effect.combine, effect.scatters


class _Sharer:
    """Builds the kernel that serves all of `members`.

    It walks the first one's kernel as `_Skeleton` did, so it meets the numbers in the same order.
    """

    def __init__(self, members: Sequence[_Skeleton], any_shape: bool) -> None:
        self.members, self.any_shape, self.builder = members, any_shape, Builder()
        self.columns: Iterator[Column] = zip(*(member.numbers for member in members))
        self.scalars: list[list[Scalar]] = [[each.source for each in member.parameters] for member in members]
        self.scalar_types = [parameter.dtype for parameter in members[0].parameters]
        self.passed: dict[tuple[Column, DType], int] = {}
        self.pointers = {buffers[0]: self._pointer(buffers) for buffers in zip(*(each.buffers for each in members))}
        self.axes: dict[Axis, Axis] = {}
        self.new: dict[Expr, Expr] = {}

    def bindings(self) -> list[Binding]:
        kernel = self._kernel(self.members[0].kernel)
        return [
            Binding(kernel, list(member.buffers), scalars, tuple(axis.extent for axis in member.kernel.axes))
            for member, scalars in zip(self.members, self.scalars)
        ]

    def _pointer(self, buffers: Sequence[Buffer]) -> Buffer:
        first, size = buffers[0], max(buffer.size for buffer in buffers)
        aligned = not self.any_shape and all(buffer.aligned for buffer in buffers)
        return Buffer(first.dtype, size, first.device, "pointer", first.label, aligned=aligned)

    def _kernel(self, model: Kernel) -> Kernel:
        limits: dict[Axis, int | Buffer] = {}
        for number, old in enumerate(model.axes):
            extents = next(self.columns)
            self.axes[old] = axis = Axis(number, max(extents), old.reduced)
            if isinstance(limit := model.limits.get(old), Buffer):
                limits[axis] = self.pointers[limit]
            elif self._varies(extents):
                limits[axis] = self._pass(extents, I64)
        for expr in model.exprs:
            self.new[expr] = self._expr(expr)
        split = model.split
        split = split and Split(self.axes[split.part], self.axes[split.axis], self._expr(split.total))
        kernel = Kernel(tuple(self.axes.values()), tuple(effect.rebuilt(self.new) for effect in model.effects), split)
        return replace(
            kernel.with_stores(lambda store: store._replace(buffer=self.pointers[store.buffer])),
            limits=limits,
            pointers=tuple(self.pointers.values()),
            scalars=tuple(self.scalar_types),
            in_loop=model.checks_in_loop,
            any_shape=self.any_shape,
            gate=model.gate and self.pointers[model.gate],
        )

    def _varies(self, column: Column) -> bool:
        return self.any_shape or len(set(column)) > 1

    def _pass(self, column: Column, dtype: DType) -> int:
        """The number of an argument that has these values."""
        if self.any_shape or (column, dtype) not in self.passed:  # numbers may be equal just for this shape
            self.passed[column, dtype] = len(self.scalar_types)
            self.scalar_types.append(dtype)
            for scalars, number in zip(self.scalars, column):
                value = np.frombuffer(number, dtype)[0] if isinstance(number, bytes) else dtype.type(number)
                scalars.append(Immediate(value))
        return self.passed[column, dtype]

    def _argument(self, column: Column, dtype: DType) -> Expr:
        return self.builder.add(Argument(dtype, (), self._pass(column, dtype)))

    def _expr(self, expr: Expr) -> Expr:
        args = tuple([self.new[arg] for arg in expr.args])
        match expr:
            case IndexValue():
                return self.builder.index(self._index(expr.index))
            case Load():
                return self.builder.add(Load(expr.dtype, args, self.pointers[expr.buffer]))
            case Const() if _is_number(expr, self.any_shape):
                return self._constant(expr, next(self.columns))
            case Parameter():
                return self.builder.add(Argument(expr.dtype, (), self.members[0].parameters.index(expr)))
        return self.builder.add(expr.with_args(args))

    def _constant(self, constant: Const, column: Column) -> Expr:
        if constant.dtype.kind == "c":
            real = real_part(constant.dtype)
            parts = zip(*(np.frombuffer(number, real) for number in column))
            return self.builder.call("complex", *(self._argument(part, real) for part in parts))
        if self._varies(column):
            return self._argument(column, constant.dtype)
        return self.builder.add(constant.with_args(()))

    def _index(self, index: Index) -> Index:
        parts = [self._term(self._atom(atom), scale) for atom, scale in index.terms]
        offsets = next(self.columns)
        least = min(offsets)
        if self.any_shape:  # a range of one value would fold to a constant
            return linear([*parts, (Dynamic(self._argument(offsets, I64), least, max(offsets) + 1).index, 1)])
        if step := math.gcd(*(offset - least for offset in offsets)):
            steps = tuple((offset - least) // step for offset in offsets)
            parts.append((Dynamic(self._argument(steps, I64), 0, max(steps)).index, step))
        return linear(parts, least)

    def _term(self, variable: Index, scale: int) -> tuple[Index, int]:
        if abs(scale) == 1:
            return variable, scale
        column = next(self.columns)
        if not self._varies(column):
            return variable, scale
        factor = 1 if self.any_shape else math.gcd(*column)  # kept in sight, since alignment depends on it
        scales = tuple(number // factor for number in column)
        product = self.builder.call("multiply", self._argument(scales, I64), self.builder.index(variable))
        ends = [a * b for a in (min(scales), max(scales)) for b in (variable.lo, variable.hi)]
        return Dynamic(product, min(ends), max(ends)).index, factor

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Axis):
            return self.axes[atom].index
        if isinstance(atom, Dynamic):
            return Dynamic(self.new[atom.expr], atom.lo, max(next(self.columns))).index
        assert isinstance(atom, (Div, Mod))
        if self.any_shape:
            return self._division(atom)
        operand = linear([(self._atom(inner), scale) for inner, scale in atom.operand.terms], atom.operand.offset)
        return type(atom)(operand, atom.divisor).index

    def _division(self, atom: Div | Mod) -> Index:
        builder, divisors = self.builder, next(self.columns)
        operand = self._index(atom.operand)
        dtype = I32 if max(operand.hi, *divisors) < 2**31 else I64  # a 64-bit division is much slower
        function = "quotient" if isinstance(atom, Div) else "modulo"
        result = builder.call(function, builder.cast(builder.index(operand), dtype), self._argument(divisors, dtype))
        highest = operand.hi // min(divisors) if isinstance(atom, Div) else max(divisors) - 1
        return Dynamic(builder.cast(result, I64), 0, max(highest, 1)).index

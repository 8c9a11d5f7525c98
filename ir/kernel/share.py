"""Lets launches that differ only in numbers share one kernel.

A kernel is taken apart into a skeleton, which has no buffers or sizes in it, and a list of numbers.
Launches with one skeleton get one kernel: a number that they agree on stays a constant, and one
that they don't becomes an argument. A size that differs between calls is part of the skeleton.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusee.ir import sizes
from fusee.ir.dtypes import I64, DType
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
    Inner,
    Load,
    LoopCounter,
    Parameter,
    Reduce,
    Scan,
    Shifted,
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


def share(kernels: Sequence[Kernel], specialised_sizes: int) -> list[Binding]:
    """A binding for each of `kernels`. A skeleton with few sizes gets a kernel for each, which can be tuned to it."""
    skeletons = [_Skeleton(kernel) for kernel in kernels]
    families: dict[Hashable, dict[tuple[int, ...], list[_Skeleton]]] = {}
    for skeleton in skeletons:
        families.setdefault(skeleton.key, {}).setdefault(tuple(skeleton.sizes), []).append(skeleton)
    bindings: dict[_Skeleton, Binding] = {}
    for by_size in families.values():
        groups = list(by_size.values())
        if len(groups) > specialised_sizes and not groups[0][0].kernel.multiplies:
            groups = [[member for group in groups for member in group]]
        for members in groups:
            bindings.update(zip(members, _Sharer(members).bindings()))
    return [bindings[skeleton] for skeleton in skeletons]


def _is_number(constant: Const) -> bool:
    """Whether a constant is one of a skeleton's numbers, rather than a part of its key."""
    return constant.dtype.kind != "c"


class _Skeleton:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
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
            split and (split.part.number, split.axis.number, self._expr(split.total), bool(split.length)),
            tuple([self._effect(effect) for effect in kernel.effects]),
            kernel.checks_in_loop,
            kernel.thickest_slab,
            tuple([axis.number for axis in kernel.limits]),
            tuple([self._buffer(buffer) for buffer in kernel.controls]),
            tuple([x if sizes.is_open(x) else None for x in self.numbers]),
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
            case Const() if not _is_number(expr):
                return expr.bits
            case Const():
                self.numbers.append(expr.bits)
            case Parameter():
                self.parameters.append(expr)
            case Reduce() | Scan():
                return expr.combine
            case Inner():
                return expr.combine, expr.axis
            case Shifted():
                return expr.steps, self.kernel.axes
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

    def __init__(self, members: Sequence[_Skeleton]) -> None:
        self.members, self.builder = members, Builder()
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
        first, size = buffers[0], sizes.largest(*(buffer.size for buffer in buffers))
        aligned = all(buffer.aligned for buffer in buffers)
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
        if split := model.split:
            length = split.length and self.pointers[split.length]
            split = Split(self.axes[split.part], self.axes[split.axis], self._expr(split.total), length)
        kernel = Kernel(tuple(self.axes.values()), tuple(effect.rebuilt(self.new) for effect in model.effects), split)
        return replace(
            kernel.with_stores(lambda store: store._replace(buffer=self.pointers[store.buffer])),
            limits=limits,
            pointers=tuple(self.pointers.values()),
            scalars=tuple(self.scalar_types),
            in_loop=model.checks_in_loop,
            thickest_slab=model.thickest_slab,
            gate=model.gate and self.pointers[model.gate],
        )

    def _varies(self, column: Column) -> bool:
        return len(set(column)) > 1

    def _pass(self, column: Column, dtype: DType) -> int:
        """The number of an argument that has these values."""
        if (column, dtype) not in self.passed:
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
            case Const() if _is_number(expr):
                return self._constant(expr, next(self.columns))
            case Parameter():
                return self.builder.add(Argument(expr.dtype, (), self.members[0].parameters.index(expr)))
        return self.builder.add(expr.with_args(args))

    def _constant(self, constant: Const, column: Column) -> Expr:
        if self._varies(column):
            return self._argument(column, constant.dtype)
        return self.builder.add(constant.with_args(()))

    def _index(self, index: Index) -> Index:
        parts = [self._term(self._atom(atom), scale) for atom, scale in index.terms]
        offsets = next(self.columns)
        if not self._varies(offsets):
            return linear(parts, offsets[0])
        least = min(offsets)
        step = math.gcd(*(offset - least for offset in offsets))
        steps = tuple((offset - least) // step for offset in offsets)
        return linear([*parts, (Dynamic(self._argument(steps, I64), 0, max(steps)).index, step)], least)

    def _term(self, variable: Index, scale: int) -> tuple[Index, int]:
        if abs(scale) == 1:
            return variable, scale
        column = next(self.columns)
        if not self._varies(column):
            return variable, scale
        factor = math.gcd(*column)  # kept in sight, since alignment depends on it
        scales = tuple(number // factor for number in column)
        product = self.builder.call("multiply", self._argument(scales, I64), self.builder.index(variable))
        ends = [a * b for a in (min(scales), max(scales)) for b in (variable.lo, variable.hi)]
        return Dynamic(product, sizes.smallest(*ends), sizes.largest(*ends)).index, factor

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Axis):
            return self.axes.get(atom, atom).index
        if isinstance(atom, Dynamic):
            return Dynamic(self.new[atom.expr], atom.lo, max(next(self.columns))).index
        assert isinstance(atom, (Div, Mod))
        operand = linear([(self._atom(inner), scale) for inner, scale in atom.operand.terms], atom.operand.offset)
        return type(atom)(operand, atom.divisor).index

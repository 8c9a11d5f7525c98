"""Lets launches that differ only in numbers share one kernel.

A kernel is written out as a skeleton, which has no buffers or sizes in it, and a list of numbers.
Launches with one skeleton get one kernel: a number that they agree on stays a constant, and one
that they don't becomes a launch parameter. With `any_shape` every number does, divisors included, so
that a plan for other shapes comes to the same source.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fusee.ir.dtypes import BOOL, I32, I64, DType, real_part
from fusee.ir.index import Atom, Axis, Div, Index, Mod, linear
from fusee.ir.kernel.expr import Builder, Dynamic, Expr
from fusee.ir.kernel.kernel import Check, Effect, Kernel, Split, Store

# Up to this many sizes of one skeleton each get a kernel of their own, which can be tuned to it.
SPECIALISED_SIZES = 3


@dataclass(frozen=True)
class Pointer:
    """A kernel's buffer parameter."""

    number: int
    dtype: DType
    label: str = field(compare=False)
    aligned: bool = field(compare=False)  # to 16 bytes, in every launch


class Binding(NamedTuple):
    """One launch of a shared kernel."""

    kernel: Kernel
    buffers: list[Any]
    scalars: list[Any]  # a NumPy scalar, or the number of one of the call's parameters
    extents: tuple[int, ...]


class _Skeleton:
    def __init__(self, kernel: Kernel, any_shape: bool) -> None:
        self.any_shape = any_shape
        self.buffers: dict[Any, int] = {}
        self.parameters: dict[int, DType] = {}
        self.numbers: list[Any] = [axis.extent for axis in kernel.axes]
        self.sizes: list[int] = list(self.numbers)  # the numbers that tuning depends on
        self.extents = tuple(self.numbers)
        self._positions: dict[Expr, int] = {}
        self._guarded = {expr.args[0] for expr in kernel.exprs if expr.op == "guard"}
        split = kernel.split
        exprs = [self._expr(expr) for expr in kernel.exprs + ([split.total] if split else [])]
        self.key = (
            tuple([axis.reduced for axis in kernel.axes]),
            tuple(exprs),
            tuple([self._effect(effect) for effect in kernel.effects]),
            split and (split.part.number, split.axis.number),
            kernel.checks_in_loop,
        )

    def _expr(self, expr: Expr) -> tuple[Any, ...]:
        attr = expr.attr
        if expr.op == "index":
            attr = self._index(attr, expr in self._guarded)
        elif expr.op == "load":
            attr = self.buffers.setdefault(attr, len(self.buffers))
        elif expr.op == "param":
            self.parameters[attr] = expr.dtype
            attr = len(self.parameters) - 1
        elif expr.op == "const" and (expr.dtype != BOOL if self.any_shape else expr.dtype.kind != "c"):
            self.numbers.append(attr)
            attr = None
        self._positions.setdefault(expr, len(self._positions))
        return expr.op, expr.dtype, tuple([self._positions[arg] for arg in expr.args]), attr

    def _index(self, index: Index, is_size: bool) -> tuple[Any, ...]:
        terms = []
        for atom, scale in index.terms:
            terms.append((self._atom(atom), scale if abs(scale) == 1 else None))
            if abs(scale) != 1:
                self.numbers.append(scale)
                self.sizes.append(scale)
        self.numbers.append(index.offset)
        if is_size:
            self.sizes.append(index.offset)
        return tuple(terms)

    def _atom(self, atom: Atom) -> tuple[Any, ...]:
        if isinstance(atom, Axis):
            return ("axis", atom.number)
        if isinstance(atom, Dynamic):
            self.numbers.append(atom.hi)
            return ("dynamic", self._positions[atom.expr], atom.lo)
        assert isinstance(atom, (Div, Mod))
        operand = atom.operand
        if self.any_shape:
            self.numbers.append(atom.divisor)
            return ("quotient" if isinstance(atom, Div) else "modulo", self._index(operand, False))
        return (type(atom), atom.divisor, operand.offset, tuple((self._atom(a), scale) for a, scale in operand.terms))

    def _effect(self, effect: Effect) -> tuple[Any, ...]:
        operands = tuple([self._positions[operand] for operand in effect.operands])
        if isinstance(effect, Check):
            return (operands,)
        return operands, self.buffers.setdefault(effect.buffer, len(self.buffers)), effect.combine, effect.scatters


class _Instance:
    """Builds the kernel that serves all of `members`, and the scalars that each must pass."""

    def __init__(self, members: Sequence[_Skeleton]) -> None:
        first, self.builder = members[0], Builder()
        self._any_shape = first.any_shape
        reduced, exprs, effects, split, in_loop = first.key
        self.scalars: list[list[Any]] = [list(member.parameters) for member in members]
        self._columns: Iterator[tuple[Any, ...]] = zip(*(member.numbers for member in members))
        self._passed: dict[tuple[Any, ...], Expr] = {}
        self._pointers = [
            Pointer(number, buffers[0].dtype, buffers[0].label, not first.any_shape and all(b.aligned for b in buffers))
            for number, buffers in enumerate(zip(*(member.buffers for member in members)))
        ]
        extents = [next(self._columns) for _ in reduced]
        self._axes = [Axis(n, max(column), flag) for n, (column, flag) in enumerate(zip(extents, reduced))]
        limits = [(a, self._parameter(column, I64)) for a, column in zip(self._axes, extents) if self._varies(column)]
        self._exprs: list[Expr] = []
        for expr in exprs:
            self._exprs.append(self._expr(*expr))
        self.kernel = Kernel(
            tuple(self._axes),
            tuple(self._effect(*effect) for effect in effects),
            Split(self._axes[split[0]], self._axes[split[1]], self._exprs[-1]) if split else None,
            tuple(limits),
            tuple(self._pointers),
            (*first.parameters.values(), *(parameter.dtype for parameter in self._passed.values())),
            in_loop,
            self._any_shape,
        )

    def _varies(self, column: tuple[Any, ...]) -> bool:
        return self._any_shape or len(set(column)) > 1

    def _parameter(self, column: tuple[Any, ...], dtype: DType) -> Expr:
        key = (len(self._passed) if self._any_shape else column, dtype)  # numbers may be equal just for this shape
        if key not in self._passed:
            self._passed[key] = self.builder.make("param", dtype, (), len(self.scalars[0]))
            for scalars, number in zip(self.scalars, column):
                scalars.append(np.frombuffer(number, dtype)[0] if isinstance(number, bytes) else dtype.type(number))
        return self._passed[key]

    def _expr(self, op: str, dtype: DType, positions: tuple[int, ...], attr: Any) -> Expr:
        if op == "index":
            return self.builder.index(self._index(attr))
        if op == "const" and attr is None:
            column = next(self._columns)
            if dtype.kind == "c":
                parts = zip(*(np.frombuffer(number, real_part(dtype)) for number in column))
                return self.builder.make("complex", dtype, tuple(self._parameter(p, real_part(dtype)) for p in parts))
            if self._varies(column):
                return self._parameter(column, dtype)
            attr = column[0]
        args = tuple(self._exprs[position] for position in positions)
        return self.builder.make(op, dtype, args, self._pointers[attr] if op == "load" else attr)

    def _index(self, terms: tuple[Any, ...]) -> Index:
        parts = []
        for key, scale in terms:
            variable = self._atom(key)
            column = (scale,) if scale else next(self._columns)
            if scale or not self._varies(column):
                parts.append((variable, column[0]))
            else:
                factor = 1 if self._any_shape else math.gcd(*column)  # kept in sight, since alignment depends on it
                scales = tuple(number // factor for number in column)
                product = self.builder.call("multiply", self._parameter(scales, I64), self.builder.index(variable))
                ends = [a * b for a in (min(scales), max(scales)) for b in (variable.lo, variable.hi)]
                parts.append((Dynamic(product, min(ends), max(ends)).index, factor))
        offsets = next(self._columns)
        least = min(offsets)
        if self._any_shape:  # a range of one value would fold to a constant
            return linear([*parts, (Dynamic(self._parameter(offsets, I64), least, max(offsets) + 1).index, 1)])
        if step := math.gcd(*(offset - least for offset in offsets)):
            steps = tuple((offset - least) // step for offset in offsets)
            parts.append((Dynamic(self._parameter(steps, I64), 0, max(steps)).index, step))
        return linear(parts, least)

    def _atom(self, key: tuple[Any, ...]) -> Index:
        if key[0] == "axis":
            return self._axes[key[1]].index
        if key[0] == "dynamic":
            return Dynamic(self._exprs[key[1]], key[2], max(next(self._columns))).index
        if key[0] in ("quotient", "modulo"):
            return self._division(*key)
        kind, divisor, offset, terms = key
        return kind(linear([(self._atom(atom), scale) for atom, scale in terms], offset), divisor).index

    def _division(self, function: str, terms: tuple[Any, ...]) -> Index:
        builder, divisors = self.builder, next(self._columns)
        operand = self._index(terms)
        dtype = I32 if max(operand.hi, *divisors) < 2**31 else I64  # a 64-bit division is much slower
        result = builder.call(function, builder.cast(builder.index(operand), dtype), self._parameter(divisors, dtype))
        highest = operand.hi // min(divisors) if function == "quotient" else max(divisors) - 1
        return Dynamic(builder.cast(result, I64), 0, max(highest, 1)).index

    def _effect(self, positions: tuple[int, ...], buffer: int | None = None, *manner: Any) -> Effect:
        operands = [self._exprs[position] for position in positions]
        if buffer is None:
            return Check(*operands)
        return Store(self._pointers[buffer], operands[0], operands[1], (*operands, None)[2], *manner)


def share(kernels: Sequence[Kernel], any_shape: bool = False) -> list[Binding]:
    """A binding for each of `kernels`, in order."""
    skeletons = [_Skeleton(kernel, any_shape) for kernel in kernels]
    families: dict[Any, dict[tuple[int, ...], list[_Skeleton]]] = {}
    for skeleton in skeletons:
        families.setdefault(skeleton.key, {}).setdefault(tuple(skeleton.sizes), []).append(skeleton)
    bindings = {}
    for by_size in families.values():
        groups = list(by_size.values())
        specialises = len(groups) <= SPECIALISED_SIZES and not any_shape
        for members in groups if specialises else [[m for group in groups for m in group]]:
            instance = _Instance(members)
            for member, scalars in zip(members, instance.scalars):
                bindings[member] = Binding(instance.kernel, list(member.buffers), scalars, member.extents)
    return [bindings[skeleton] for skeleton in skeletons]

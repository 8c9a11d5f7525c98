"""Rewrites a kernel to use only the primitives that backends spell.

Afterwards there are no complex numbers, and no arithmetic on halves outside a product. Booleans are
stored as uint8, bfloat16 as uint16, and a complex number as two floats.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any, assert_never

import numpy as np

from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, F16, F32, U8, U16, DType
from fusee.ir.kernel import compositions
from fusee.ir.kernel.builder import Builder, Rewriter
from fusee.ir.kernel.complex_maths import COMPLEX, Complex
from fusee.ir.kernel.compositions import COMPOSITIONS, Value
from fusee.ir.kernel.expr import (
    Affine,
    Apply,
    Argument,
    Bitcast,
    Branch,
    Cast,
    Const,
    Coordinate,
    Division,
    Expr,
    Guard,
    IndexValue,
    Inner,
    Joined,
    Load,
    Parameter,
    Peak,
    Reduce,
    Scan,
    Shifted,
    Total,
    Variable,
    index_of,
)
from fusee.ir.kernel.kernel import Check, Effect, Kernel
from fusee.ir.scalar import FUNCTIONS

# Folded when their operands are constants, which removes the edge cases of `x // 4` and the like.
_FOLDED = {"equal", "not_equal", "less", "less_equal", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"}


def storage_type(dtype: DType) -> DType:
    if dtype == BOOL:
        return U8
    return U16 if dtypes.is_bfloat16(dtype) else dtypes.real_part(dtype)


def parameter_type(dtype: DType) -> DType:
    return U16 if dtype == F16 else storage_type(dtype)


def legalise(kernel: Kernel, native: Container[str] = ()) -> Kernel:
    """`native` names the compositions that the hardware has as instructions."""
    expander = _Expander(native)
    for expr in kernel.exprs:
        expander.visit(expr)
    return replace(kernel, effects=tuple(new for effect in kernel.effects for new in expander.effects(effect)))


@functools.cache
def combination(combine: str, dtype: DType) -> Expr:
    """`combine` of the variables "total" and "term", in primitives."""
    expander = _Expander()
    total, term = (expander.value(Variable(dtype, (), name)) for name in ("total", "term"))
    return expander.call(combine, total, term).expr


class _FoldingBuilder(Builder):
    def folded(self, expr: Expr) -> Expr:
        first = expr.args[0]
        if isinstance(expr, Bitcast) and isinstance(first, Bitcast):
            return self.bitcast(first.args[0], expr.dtype)
        constants = [arg for arg in expr.args if isinstance(arg, Const)]
        if len(constants) == len(expr.args):
            with np.errstate(all="ignore"):
                match expr:
                    case Bitcast():
                        return Const(expr.dtype, (), constants[0].bits)
                    case Cast():
                        return self.const(constants[0].value.astype(expr.dtype), expr.dtype)
                    case Apply(function=name) if name in _FOLDED:
                        return self.const(FUNCTIONS[name].reference(*(x.value for x in constants)), expr.dtype)
        return super().folded(expr)


class _Expander:
    def __init__(self, native: Container[str] = ()) -> None:
        self.builder, self.native = _FoldingBuilder(), native
        self.indices = Rewriter(self.builder, {})
        self.new: dict[Expr, Any] = {}  # a Value, or a Complex of two

    def value(self, expr: Expr) -> Value:
        return Value(self.builder.add(expr), self)

    def call(self, name: str, *operands: Any) -> Value:
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Value))
        values = [x if isinstance(x, Value) else Value(self.builder.const(x, dtype), self) for x in operands]
        if dtypes.is_half(dtype):
            return self._call_half(name, values)
        if (composition := COMPOSITIONS.get((name, dtype.kind))) and name not in self.native:
            return composition(*values)
        return Value(self.builder.call(name, *(value.expr for value in values)), self)

    def _call_half(self, name: str, values: list[Value]) -> Value:
        dtype = values[-1].dtype
        if name == "where":
            return values[0].choose(values[1].bits(U16), values[2].bits(U16)).bits(dtype)
        if name == "nextafter":
            return compositions.nextafter(*values)
        result = self.call(name, *(compositions.cast(value, F32) for value in values))
        if name == "sign" and dtypes.is_bfloat16(dtype):  # ml_dtypes keeps the sign of a zero
            result = result.copysign(compositions.cast(values[0], F32))
        return compositions.cast(result, dtype) if result.dtype == F32 else result

    def visit(self, expr: Expr) -> None:
        result = self.new[expr] = self._expand(expr, [self.new[arg] for arg in expr.args])
        if isinstance(result, Value):
            self.indices.new[expr] = result.expr

    def _expand(self, expr: Expr, args: list[Any]) -> Value | Complex:
        dtype = expr.dtype
        match expr:
            case Apply(function="complex"):
                return Complex(*args)
            case Apply(function=name):
                return COMPLEX[name](*args) if isinstance(args[-1], Complex) else self.call(name, *args)
            case IndexValue():
                return Value(self.indices.visit(expr), self)
            case Load():
                addresses = self._addresses(args[0], dtype)
                parts = [self.value(Load(storage_type(dtype), (address,), expr.buffer)) for address in addresses]
                return Complex(*parts) if dtype.kind == "c" else self._from_storage(parts[0], dtype)
            case Const() if dtype.kind == "c":
                real, imag = (
                    self.builder.const(x, dtypes.real_part(dtype)) for x in (expr.value.real, expr.value.imag)
                )
                return Complex(Value(real, self), Value(imag, self))
            case Argument() | Parameter():
                return self._from_storage(self.value(replace(expr, dtype=parameter_type(dtype))), dtype)
            case Cast():
                return self._cast(args[0], dtype)
            case Bitcast():
                return self._from_storage(self._to_storage(args[0]).bits(storage_type(dtype)), dtype)
            case Branch() | Reduce() | Scan() | Total() | Shifted():
                return self._part_by_part(expr, args)
            case Const() | Guard() | Variable() | Coordinate() | Affine() | Division() | Inner() | Peak() | Joined():
                return self.value(expr.with_args(tuple(arg.expr for arg in args)))
            case _:
                assert_never(expr)

    def _part_by_part(self, expr: Branch | Reduce | Scan | Total | Shifted, args: Sequence[Any]) -> Value | Complex:
        def expand(values: Sequence[Value]) -> Value:
            if isinstance(expr, Shifted):
                held = self._to_storage(values[0]).expr
                return self._from_storage(self.value(Shifted(held.dtype, (held,), expr.steps)), values[0].dtype)
            return self._branch(*values) if isinstance(expr, Branch) else self._total(expr, values[0])

        if not isinstance(args[-1], Complex):
            return expand(args)
        real = expand([arg.real if isinstance(arg, Complex) else arg for arg in args])
        return Complex(real, expand([arg.imag if isinstance(arg, Complex) else arg for arg in args]))

    def _branch(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        held = U16 if dtypes.is_half(if_true.dtype) else if_true.dtype
        result = self.builder.branch(condition.expr, if_true.bits(held).expr, if_false.bits(held).expr)
        return Value(result, self).bits(if_true.dtype)

    def _total(self, expr: Reduce | Scan | Total, term: Value) -> Value:
        """In a type that backends can combine."""
        held, combine = term.dtype, expr.combine
        if dtypes.is_half(term.dtype):
            held = F32
        elif term.dtype == BOOL:
            held, combine = U8, "maximum" if combine in ("add", "maximum") else "minimum"
        total = self.value(replace(expr, dtype=held, args=(compositions.cast(term, held).expr,), combine=combine))
        return compositions.cast(total, term.dtype)

    def _cast(self, x: Value | Complex, dtype: DType) -> Value | Complex:
        if dtype.kind == "c":
            part = dtypes.real_part(dtype)
            if isinstance(x, Complex):
                return Complex(compositions.cast(x.real, part), compositions.cast(x.imag, part))
            return Complex(compositions.cast(x, part), Value(self.builder.const(0, part), self))
        if isinstance(x, Complex):
            return x.real.not_equal(0) | x.imag.not_equal(0) if dtype == BOOL else compositions.cast(x.real, dtype)
        return compositions.cast(x, dtype)

    def _addresses(self, address: Value, dtype: DType) -> list[Expr]:
        if dtype.kind != "c":
            return [address.expr]
        return [self.builder.index(index_of(address.expr) * 2 + part) for part in (0, 1)]

    def _from_storage(self, x: Value, dtype: DType) -> Value:
        return x.not_equal(0) if dtype == BOOL else x.bits(dtype)

    def _to_storage(self, x: Value) -> Value:
        return x.convert(U8) if x.dtype == BOOL else x.bits(storage_type(x.dtype))

    def effects(self, effect: Effect) -> list[Effect]:
        if isinstance(effect, Check):
            return [effect.rebuilt(self.indices.new)]
        dtype, value, mask = effect.value.dtype, self.new[effect.value], effect.mask and self.new[effect.mask].expr
        parts = list(value) if isinstance(value, Complex) else [self._to_storage(value)]
        addresses = self._addresses(self.new[effect.address], dtype)
        return [effect._replace(address=at, value=part.expr, mask=mask) for at, part in zip(addresses, parts)]

"""Rewrites a kernel to use only the primitives that backends spell.

Afterwards there are no complex numbers, no bfloat16, and no arithmetic on float16. Booleans are
stored as uint8, bfloat16 as uint16, and a complex number as two floats.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, F16, F32, U8, U16, DType
from fusee.ir.kernel import compositions
from fusee.ir.kernel.complex_maths import COMPLEX, Complex
from fusee.ir.kernel.compositions import COMPOSITIONS, Value
from fusee.ir.kernel.expr import Builder, Expr, Rewriter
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


def legalise(kernel: Kernel) -> Kernel:
    expander = _Expander()
    for expr in kernel.exprs:
        expander.visit(expr)
    return replace(kernel, effects=tuple(new for effect in kernel.effects for new in expander.effects(effect)))


def combination(combine: str, dtype: DType) -> tuple[Expr, Expr, Expr]:
    """Two placeholder operands, and `combine` of them in primitives."""
    expander = _Expander()
    a, b = (Value(expander.builder.make("param", dtype, (), name), expander) for name in "ab")
    return a.expr, b.expr, expander.call(combine, a, b).expr


class _Builder(Builder):
    def make(self, op: str, dtype: DType, args: tuple[Expr, ...] = (), attr: Any = None) -> Expr:
        if op == "bitcast" and args[0].op == "bitcast":
            return self.bitcast(args[0].args[0], dtype)
        if args and all(arg.op == "const" for arg in args):
            if op == "bitcast":
                return self.make("const", dtype, (), args[0].attr)
            if op in _FOLDED or op == "cast":
                values = [arg.value for arg in args]
                with np.errstate(all="ignore"):
                    value = values[0].astype(dtype) if op == "cast" else FUNCTIONS[op].reference(*values)
                return self.const(value, dtype)
        return super().make(op, dtype, args, attr)


class _Expander:
    def __init__(self) -> None:
        self.builder = _Builder()
        self.indices = Rewriter(self.builder, {})
        self.new: dict[Expr, Any] = {}

    def _value(self, op: str, dtype: DType, args: tuple[Expr, ...] = (), attr: Any = None) -> Value:
        return Value(self.builder.make(op, dtype, args, attr), self)

    def call(self, name: str, *operands: Any) -> Value:
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Value))
        values = [x if isinstance(x, Value) else Value(self.builder.const(x, dtype), self) for x in operands]
        if dtypes.is_half(dtype):
            return self._call_half(name, values)
        if composition := COMPOSITIONS.get((name, dtype.kind)):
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

    def _expand(self, expr: Expr, args: list[Any]) -> Any:
        op, dtype, part = expr.op, expr.dtype, dtypes.real_part(expr.dtype)
        if op == "index":
            return Value(self.indices.visit(expr), self)
        if op == "const" and dtype.kind == "c":
            return Complex(*(Value(self.builder.const(x, part), self) for x in (expr.value.real, expr.value.imag)))
        if op == "param":
            return self._from_storage(self._value(op, parameter_type(dtype), (), expr.attr), dtype)
        if op == "load":
            parts = [self._value(op, storage_type(dtype), (a,), expr.attr) for a in self._addresses(args[0], dtype)]
            return Complex(*parts) if dtype.kind == "c" else self._from_storage(parts[0], dtype)
        if op == "cast":
            return self._cast(args[0], dtype)
        if op == "bitcast":
            return self._from_storage(self._to_storage(args[0]).bits(storage_type(dtype)), dtype)
        if op == "complex":
            return Complex(*args)
        if op in ("branch", "reduce", "scan"):
            return self._structured(expr, args)
        if op in ("const", "guard"):
            return self._value(op, dtype, tuple(arg.expr for arg in args), expr.attr)
        return COMPLEX[op](*args) if isinstance(args[-1], Complex) else self.call(op, *args)

    def _structured(self, expr: Expr, args: list[Any]) -> Any:
        """A branch, reduction or scan, on each part of a complex number and on a type that backends have."""
        if isinstance(args[-1], Complex):
            parts = ([arg[part] if isinstance(arg, Complex) else arg for arg in args] for part in (0, 1))
            return Complex(*(self._structured(expr, each) for each in parts))
        dtype = args[-1].dtype
        if expr.op == "branch":
            held = U16 if dtypes.is_half(dtype) else dtype
            return self._value("branch", held, (args[0].expr, *(arg.bits(held).expr for arg in args[1:]))).bits(dtype)
        held, combine = F32 if dtypes.is_half(dtype) else dtype, expr.attr
        if dtype == BOOL:
            held, combine = U8, "maximum" if combine in ("add", "maximum") else "minimum"
        result = self._value(expr.op, held, (compositions.cast(args[0], held).expr,), combine)
        return compositions.cast(result, dtype)

    def _cast(self, x: Any, dtype: DType) -> Any:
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
        return [self.builder.index(address.expr.attr * 2 + part) for part in (0, 1)]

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

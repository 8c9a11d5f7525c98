"""NumPy's scalar semantics on real numbers, written once in terms of what every backend has.

The primitives have no edge cases left: `quotient` and `modulo` truncate and never see a zero
divisor or an overflow, `shift_left` and `shift_right` never see a count out of range, and `convert`
never sees a float that its integer type can't hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, F16, F32, F64, I32, I64, U16, U32, U64, DType
from fusee.ir.kernel.expr import Const, Expr, IndexValue


def _operator(name: str, flipped: bool = False) -> Callable[[Value, Any], Value]:
    return (lambda a, b: a.call(name, b, a)) if flipped else (lambda a, b: a.call(name, a, b))


class Value:
    """An expression with operators. Whatever is built from it is expanded down to primitives."""

    __slots__ = ("expr", "expander")

    def __init__(self, expr: Expr, expander: Any) -> None:
        self.expr, self.expander = expr, expander

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def call(self, name: str, *operands: Any) -> Value:
        return self.expander.call(name, *operands)

    def const(self, number: Any) -> Value:
        return Value(self.expander.builder.const(number, self.dtype), self.expander)

    def convert(self, dtype: DType) -> Value:
        return Value(self.expander.builder.cast(self.expr, dtype), self.expander)

    def bits(self, dtype: DType) -> Value:
        return Value(self.expander.builder.bitcast(self.expr, dtype), self.expander)

    def choose(self, if_true: Any, if_false: Any) -> Value:
        return self.call("where", self, if_true, if_false)

    def __getattr__(self, name: str) -> Callable[..., Value]:
        """`x.exp()` is the scalar function of that name."""
        return lambda *others: self.call(name, self, *others)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __neg__(self) -> Value:
        return self.negative()

    def __invert__(self) -> Value:
        return self.invert()

    def __abs__(self) -> Value:
        return self.absolute()


COMPOSITIONS: dict[tuple[str, str], Callable[..., Value]] = {}


def composes(name: str, kinds: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        COMPOSITIONS.update({(name, kind): function for kind in kinds})
        return function

    return register


def _sign_bit(x: Value) -> int:
    return 1 << (8 * x.dtype.itemsize - 1)


def _raw(x: Value) -> Value:
    return x.bits(dtypes.unsigned(x.dtype))


_function: Any
for _name, _kinds, _function in [
    ("add", "b", lambda a, b: a | b),
    ("maximum", "b", lambda a, b: a | b),
    ("multiply", "b", lambda a, b: a & b),
    ("minimum", "b", lambda a, b: a & b),
    ("less", "b", lambda a, b: ~a & b),
    ("less_equal", "b", lambda a, b: ~a | b),
    ("equal", "b", lambda a, b: ~(a ^ b)),
    ("not_equal", "b", lambda a, b: a ^ b),
    ("greater", "biuf", lambda a, b: b < a),
    ("greater_equal", "biuf", lambda a, b: b <= a),
    ("absolute", "bu", lambda x: x),
    ("absolute", "i", lambda x: (x < 0).choose(-x, x)),
    ("negative", "iu", lambda x: 0 - x),
    ("maximum", "iu", lambda a, b: (a > b).choose(a, b)),
    ("minimum", "iu", lambda a, b: (a < b).choose(a, b)),
    ("maximum", "f", lambda a, b: ((a > b) | a.isnan()).choose(a, b)),
    ("minimum", "f", lambda a, b: ((a < b) | a.isnan()).choose(a, b)),
    ("fmax", "biu", lambda a, b: a.maximum(b)),
    ("fmin", "biu", lambda a, b: a.minimum(b)),
    ("fmax", "f", lambda a, b: ((a > b) | b.isnan()).choose(a, b)),
    ("fmin", "f", lambda a, b: ((a < b) | b.isnan()).choose(a, b)),
    ("sign", "u", lambda x: (x > 0).convert(x.dtype)),
    ("sign", "i", lambda x: (x > 0).convert(x.dtype) - (x < 0).convert(x.dtype)),
    ("sign", "f", lambda x: (x > 0).choose(1, (x < 0).choose(-1, abs(x)))),
    ("isnan", "f", lambda x: x.not_equal(x)),
    ("isinf", "f", lambda x: abs(x).equal(np.inf)),
    ("isfinite", "f", lambda x: abs(x) < np.inf),
    ("signbit", "f", lambda x: x.bits(np.dtype(f"i{x.dtype.itemsize}")) < 0),
    ("copysign", "f", lambda a, b: (_raw(abs(a)) | (_raw(b) & _sign_bit(b))).bits(a.dtype)),
    ("fmod", "iu", lambda a, b: a.modulo(_safe_divisor(b))),
    ("remainder", "u", lambda a, b: a.fmod(b)),
    ("floor_divide", "u", lambda a, b: b.equal(0).choose(0, a.quotient(_safe_divisor(b)))),
    ("left_shift", "iu", lambda a, b: (_raw(b) < 8 * a.dtype.itemsize).choose(a.shift_left(_low_count(b)), 0)),
    ("right_shift", "u", lambda a, b: (b < 8 * a.dtype.itemsize).choose(a.shift_right(_low_count(b)), 0)),
    ("logaddexp", "f", lambda a, b: _logaddexp(a, b, "exp", 1.0)),
    ("logaddexp2", "f", lambda a, b: _logaddexp(a, b, "exp2", 1 / math.log(2))),
]:
    composes(_name, _kinds)(_function)


def _low_count(count: Value) -> Value:
    return count & (8 * count.dtype.itemsize - 1)


def _safe_divisor(b: Value) -> Value:
    return (b.equal(0) | b.equal(-1) if b.dtype.kind == "i" else b.equal(0)).choose(1, b)


@composes("right_shift", "i")
def _signed_right_shift(a: Value, count: Value) -> Value:
    width = 8 * a.dtype.itemsize
    return a.shift_right((_raw(count) < width).choose(count, width - 1))


def _rounds_up(rest: Value, b: Value) -> Value:
    """Whether truncating division, which left `rest`, went above the floor."""
    return rest.not_equal(0) & ((rest < 0) ^ (b < 0))


def _low_zeros(b: Value) -> int:
    """Of a constant power of two, by which a shift or a mask divides as Python does. Zero for anything else."""
    number = int(b.expr.value) if isinstance(b.expr, Const) and b.dtype.kind == "i" else 0
    return number.bit_length() - 1 if number > 0 and number.bit_count() == 1 else 0


@composes("floor_divide", "i")
def _signed_floor_divide(a: Value, b: Value) -> Value:
    if bits := _low_zeros(b):
        return a.shift_right(bits)
    floor = a.quotient(_safe_divisor(b)) - _rounds_up(a.fmod(b), b).convert(a.dtype)
    return b.equal(0).choose(0, b.equal(-1).choose(-a, floor))


@composes("remainder", "if")
def _remainder(a: Value, b: Value) -> Value:
    if bits := _low_zeros(b):
        return a & (1 << bits) - 1
    rest = a.fmod(b)
    floored = _rounds_up(rest, b).choose(rest + b, rest)
    return rest.equal(0).choose(b.const(0).copysign(b), floored) if a.dtype.kind == "f" else floored


@composes("floor_divide", "f")
def _float_floor_divide(a: Value, b: Value) -> Value:
    rest = a.fmod(b)
    nearly = (a - rest) / b  # a whole number but for rounding
    nearly = _rounds_up(rest, b).choose(nearly - 1, nearly)
    whole = nearly.floor()
    whole = (nearly - whole > 0.5).choose(whole + 1, whole)
    return b.equal(0).choose(a / b, nearly.equal(0).choose(b.const(0).copysign(a / b), whole))


@composes("power", "iu")
def _integer_power(base: Value, exponent: Value) -> Value:
    result = base.const(1)
    for bit in range(8 * base.dtype.itemsize - (base.dtype.kind == "i")):
        result = (exponent & (1 << bit)).equal(0).choose(result, result * base)
        base = base * base
    return result


def _logaddexp(a: Value, b: Value, exponential: str, scale: float) -> Value:
    small = a.call(exponential, -abs(a - b)).log1p() * scale
    return a.equal(b).choose(a + math.log(2) * scale, a.maximum(b) + small)


def _stays_at_zero(dtype: DType) -> bool:
    """Whether nextafter(0.0, -0.0) is its first operand, as it is for float16 before NumPy 2.5."""
    return not np.signbit(np.nextafter(dtype.type(0.0), dtype.type(-0.0)))


@composes("nextafter", "f")
def nextafter(a: Value, b: Value) -> Value:
    raw = _raw(a)
    stepped = ((a < b) ^ (a < 0)).choose(raw + 1, raw - 1)
    stepped = a.equal(0).choose((_raw(b) & _sign_bit(b)) | 1, stepped).bits(a.dtype)
    return (a.isnan() | b.isnan()).choose(a + b, a.equal(b).choose(a if _stays_at_zero(a.dtype) else b, stepped))


def _single_rounded_to_odd(x: Value) -> Value:
    """A float32 whose last bit is set if anything was lost, so that rounding it again is like rounding `x` once."""
    if x.dtype.itemsize < 4 or x.dtype == F32:
        return cast(x, F32)
    if x.dtype in (I64, U64):  # the same again, since float64 can't hold all of these
        sticky = (x & ~x.const(0x7FF)) | (x & 0x7FF).equal(0).choose(x.const(0), x.const(0x800))
        x = (_raw(abs(x)) < 1 << 53).choose(x, sticky)
    double = x.convert(F64)
    single = double.convert(F32)
    near = single.convert(F64)
    towards_zero = _raw(single) - (abs(near) > abs(double)).convert(U32)
    return (towards_zero | near.not_equal(double).convert(U32)).bits(F32)


@composes("nearest_bfloat16", "f")
def _nearest_bfloat16(single: Value) -> Value:
    """As the upper half of a float32's bits."""
    raw = single.bits(U32)
    return single.isnan().choose(raw | 0x400000, raw + 0x7FFF + (raw.shift_right(16) & 1)).bits(F32)


def _rounds_once(source: DType, bfloat16: DType) -> bool:
    """Older releases of ml_dtypes round to float32 first, which can make a tie of what was just above one."""
    return float(np.array([2**30 + 2**22 + 1]).astype(source).astype(bfloat16)[0]) > 2**30


def cast(x: Value, dtype: DType) -> Value:
    """`astype` between real types. Floats out of an integer's range give what x86 gives NumPy."""
    if x.dtype == dtype:
        return x
    if dtypes.is_bfloat16(x.dtype):
        return cast(x.bits(U16).convert(U32).shift_left(16).bits(F32), dtype)
    if x.dtype == F16:
        return cast(x.convert(F32), dtype)
    if dtype == BOOL:
        return x.not_equal(0)
    if dtypes.is_bfloat16(dtype):
        single = _single_rounded_to_odd(x) if _rounds_once(x.dtype, dtype) else cast(x, F32)
        return single.nearest_bfloat16().bits(U32).shift_right(16).convert(U16).bits(dtype)
    if dtype == F16:
        return (x if x.dtype == F64 else cast(x, F32)).convert(F16)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        if dtype == U64:
            high = x >= 2.0**63
            return cast(high.choose(x - 2.0**63, x), I64).convert(U64) ^ high.convert(U64).shift_left(63)
        wide = I64 if dtype in (I64, U32) else I32
        lowest = dtypes.limits(wide)[0]
        return (abs(x) < -float(lowest)).choose(x, float(lowest)).convert(wide).convert(dtype)
    if isinstance(x.expr, IndexValue) and max(-x.expr.index.lo, x.expr.index.hi) < 2**31:
        return x.convert(I32).convert(dtype)  # AVX2 has no vector conversion from int64
    return x.convert(dtype)

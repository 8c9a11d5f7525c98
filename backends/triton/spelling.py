"""How Triton writes each primitive.

Several of its operators aren't IEEE's: `-x` is `0 - x`, and float32 `/` and `tl.sqrt` are approximate.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusee.backends.text import nested
from fusee.backends.triton import workarounds
from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, F32, DType
from fusee.ir.kernel.expr import Apply, Arithmetic, Bitcast, Cast
from fusee.ir.kernel.legalise import combination

# libdevice's name for each function that it supplies.
LIBDEVICE = {
    **{name: name for name in "floor ceil trunc rint fmod sqrt hypot cbrt erf erfc lgamma".split()},
    **{name: name for name in "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh".split()},
    **{f"arc{name}": f"a{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()},
    "gamma": "tgamma",
    "power": "pow",
}

SPELLINGS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "quotient": "{0} // {1}",
    "modulo": "{0} % {1}",
    "negative": "({0}.to({u}, bitcast=True) ^ {sign}).to({t}, bitcast=True)",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "invert": "~{0}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "where": "tl.where({0}, {1}, {2})",
    "gather": "tl.gather({1}, {0}, 0)",
    "absolute": "tl.abs({0})",
    "gcd": "euclid({0}, {1}, {width})",
    **{name: f"libdevice.{function}({{all}})" for name, function in LIBDEVICE.items()},
}
NATIVE = {"nearest_bfloat16": "nearest_bfloat16({0})"}  # C and older cards have it from compositions.py
_OWN = {**NATIVE, "rough_exp": "rough_exp({0})", "rough_divide": "{0} / {1}"}  # which C doesn't have
_FLOAT32 = {"divide": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
_FAST_FLOAT32 = {"sqrt": "tl.sqrt({0})"}


def triton_type(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def signature_type(dtype: DType) -> str:
    return f"{'fp' if dtype.kind == 'f' else dtype.kind}{8 * dtype.itemsize}"


def literal(value: np.generic, shape: str = "()") -> str:
    """A typed constant: a bare Python float would be float32."""
    dtype = value.dtype
    if dtype.kind == "f" and (not np.isfinite(value) or (value == 0 and np.signbit(value))):
        bits = dtypes.unsigned(dtype)
        return f"tl.full({shape}, {value.view(bits):#x}, {triton_type(bits)}).to({triton_type(dtype)}, bitcast=True)"
    return f"tl.full({shape}, {value.item()!r}, {triton_type(dtype)})"


def spell(expr: Arithmetic, operands: Sequence[str], fast_math: bool = False) -> str:
    """`expr`, of operands that need no parentheses."""
    dtype = expr.args[-1].dtype
    match expr:
        case Cast():
            return f"{operands[0]}.to({triton_type(expr.dtype)})"
        case Bitcast():
            return f"{operands[0]}.to({triton_type(expr.dtype)}, bitcast=True)"
        case Apply(function="invert") if dtype.kind == "u":
            return f"{operands[0]} ^ {literal(~dtype.type(0))}"
    template = workarounds.accurate_spelling(expr, fast_math) or _OWN.get(expr.function) or SPELLINGS[expr.function]
    if dtype == F32:
        template = (_FAST_FLOAT32 if fast_math else _FLOAT32).get(expr.function, template)
    bits = dtypes.unsigned(dtype)
    sign = literal(bits.type(1 << (8 * bits.itemsize - 1)))
    return template.format(
        *operands,
        all=", ".join(operands),
        t=triton_type(dtype),
        u=triton_type(bits),
        sign=sign,
        width=8 * bits.itemsize,
    )


def combined(combine: str, dtype: DType, total: str, term: str) -> str:
    """A running total with one more term in it."""
    return nested(combination(combine, dtype), spell, {"total": total, "term": term})


def in_any_order(combine: str, dtype: DType, total: str, term: str) -> str:
    """Likewise, where it doesn't matter which of two zeros wins. A float32 extreme is then one instruction."""
    if combine in ("maximum", "minimum") and dtype == F32:
        return f"tl.{combine}({total}, {term}, tl.PropagateNan.ALL)"
    return combined(combine, dtype, total, term)

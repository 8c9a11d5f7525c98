"""How C writes each primitive. Integer arithmetic goes through unsigned types, where it wraps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusee.backends.text import nested
from fusee.ir.dtypes import BOOL, F16, F32, F64, I64, DType
from fusee.ir.kernel.expr import Apply, Arithmetic, Bitcast, Cast, Const, Expr
from fusee.ir.kernel.legalise import combination

# In a template {t} is the operands' type, {u} an unsigned type at least as wide as it and as int,
# {s} a suffix such as f32, and {f} libm's suffix. A pair is for integers and for floats.
SPELLINGS: dict[str, str | tuple[str, str]] = {
    "add": ("({t})(({u}){0} + ({u}){1})", "{0} + {1}"),
    "subtract": ("({t})(({u}){0} - ({u}){1})", "{0} - {1}"),
    "multiply": ("({t})(({u}){0} * ({u}){1})", "{0} * {1}"),
    "divide": "{0} / {1}",
    "quotient": "({t})({0} / {1})",
    "modulo": "({t})({0} % {1})",
    "negative": "-{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "invert": "({t})~{0}",
    "shift_left": "({t})(({u}){0} << {1})",
    "shift_right": "({t})({0} >> {1})",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "where": "{0} ? {1} : {2}",
    "absolute": "__builtin_fabs{f}({0})",
    "sqrt": "__builtin_sqrt{f}({0})",
    "floor": "__builtin_floor{f}({0})",
    "ceil": "__builtin_ceil{f}({0})",
    "trunc": "__builtin_trunc{f}({0})",
    "rint": "__builtin_rint{f}({0})",
    "erfc": "__builtin_erfc{f}({0})",
    "gamma": "__builtin_tgamma{f}({0})",
    "lgamma": "__builtin_lgamma{f}_r({0}, &(int){{0}})",
    "fmod": "fz_fmod_{s}({0}, {1})",
    "gcd": "({t})fz_gcd({0}, {1})",
    "power": "fz_pow_{s}({0}, {1})",
    "arctan2": "fz_atan2_{s}({0}, {1})",
    "hypot": "fz_hypot_{s}({0}, {1})",
    **{name: f"fz_{name}_{{s}}({{0}})" for name in "exp exp2 expm1 log log2 log10 log1p erf cbrt".split()},
    **{name: f"fz_{name}_{{s}}({{0}})" for name in "sin cos tan sinh cosh tanh".split()},
    **{f"arc{name}": f"fz_a{name}_{{s}}({{0}})" for name in "sin cos tan sinh cosh tanh".split()},
}

# gcc 12 doesn't vectorise a choice between truths, nor an exclusive or with one that doesn't vary.
_OF_TRUTHS = {"invert": "!{0}", "where": "({0} & {1}) | (!{0} & {2})", "bitwise_xor": "({0} & !{1}) | (!{0} & {1})"}


def c_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return {2: "uint16_t", 4: "float", 8: "double"}[dtype.itemsize]
    return "_Bool" if dtype == BOOL else f"{dtype.name}_t"


def suffix(dtype: DType) -> str:
    return f"{dtype.kind}{8 * dtype.itemsize}"


def strip_function(expr: Expr) -> str | None:
    """The function that does this for a whole strip of lanes, where the compiler can't do as well inside a loop."""
    match expr:
        case Apply(function="sin" | "cos" | "tan" | "fmod" as name):  # they branch for huge values
            return f"fz_{name}_{suffix(expr.dtype)}_block"
        case Cast(args=[source]) if {source.dtype, expr.dtype} == {F16, F32}:
            return f"fz_{suffix(source.dtype)}_to_{suffix(expr.dtype)}_block"
    return None


def stays_scalar(expr: Expr) -> bool:
    """Whether no vector instruction does this, so that it would hold back the loop around it."""
    if not isinstance(expr, Apply):
        return False
    return expr.function in ("gcd", "erfc", "gamma", "lgamma") or (
        expr.function in ("quotient", "modulo") and expr.dtype.itemsize == 8
    )


def literal(value: np.generic) -> str:
    dtype = value.dtype
    if dtype == BOOL:
        return str(int(bool(value)))
    if dtype == F16:
        return hex(value.view(np.uint16))
    if dtype.kind == "f":
        f = "f" if dtype == F32 else ""
        size = f'__builtin_nan{f}("")' if np.isnan(value) else f"__builtin_inf{f}()" if np.isinf(value) else None
        text = size or f"{np.abs(value)!s}{f}"
        return f"(-{text})" if np.signbit(value) else text
    number = value.item()
    if dtype.kind == "i" and number == np.iinfo(dtype).min:
        return f"{dtype.name.upper()}_MIN"
    text = str(number) + {"uint32": "u", "int64": "LL", "uint64": "uLL"}.get(dtype.name, "")
    return f"({text})" if number < 0 else text


def spell(expr: Arithmetic, operands: Sequence[str]) -> str:
    """`expr`, of operands that need no parentheses."""
    dtype = expr.args[-1].dtype
    match expr:
        case Cast():
            return _cast(operands[0], dtype, expr.dtype)
        case Bitcast():
            return _bitcast(operands[0], dtype, expr.dtype)
        case Apply(function="round_to_f16"):
            return f"fz_round_to_f16({operands[0]})"
        case Apply() if dtype == BOOL and expr.function in _OF_TRUTHS:
            return _OF_TRUTHS[expr.function].format(*operands)
        case Apply(function="modulo") if dtype == I64 and not isinstance(expr.args[1], Const):
            return f"fz_modulo({', '.join(operands)})"
        case Apply(function="quotient" | "modulo") if dtype.itemsize <= 4 and not isinstance(expr.args[1], Const):
            return _divided_as_floats(expr.function, dtype, *operands)
    template = SPELLINGS[expr.function]
    if isinstance(template, tuple):
        for_integers, for_floats = template
        template = for_floats if dtype.kind == "f" else for_integers
    wide = "uint64_t" if dtype.itemsize == 8 else "uint32_t"
    return template.format(*operands, t=c_type(dtype), u=wide, s=suffix(dtype), f="f" if dtype == F32 else "")


def selected(dtype: DType, condition: str, if_true: str, if_false: str) -> str:
    """A choice by masks, which the C compiler can't turn into a branch."""
    kind = suffix(dtype) if dtype in (F32, F64) else f"u{8 * max(4, dtype.itemsize)}"
    return f"({c_type(dtype)})fz_select_{kind}({condition}, {if_true}, {if_false})"


def _divided_as_floats(function: str, dtype: DType, a: str, b: str) -> str:
    """There are vector instructions for that, and a divisor that doesn't vary is inverted once.

    What is added keeps the quotient further from a whole number than any rounding can move it.
    """
    if dtype == np.uint8:  # the inverse has 16 bits, so a vector holds twice as many
        whole = f"(uint16_t)((uint32_t)(uint16_t)({a} + 1) * (uint16_t)(int32_t)(65535.0f / {b}) >> 16)"
    else:
        real, f = ("double", "") if dtype.itemsize == 4 else ("float", "f")
        half = f"0.5{f}" if dtype.kind == "u" else f"__builtin_copysign{f}(0.5{f}, {a})"
        whole = f"({'uint32_t' if dtype == np.uint32 else 'int32_t'})((({real}){a} + {half}) * (1 / ({real}){b}))"
    return f"({c_type(dtype)})" + (whole if function == "quotient" else f"({a} - {whole} * {b})")


def _cast(operand: str, source: DType, target: DType) -> str:
    if F16 in (source, target):
        return f"fz_{suffix(source)}_to_{suffix(target)}({operand})"
    if source == BOOL and target.kind == "f":  # gcc 12 doesn't vectorise the cast
        return selected(target, operand, "1", "0")
    return f"({c_type(target)}){operand}"


def _bitcast(operand: str, source: DType, target: DType) -> str:
    if source in (F32, F64):
        return f"({c_type(target)})fz_bits_{suffix(source)}({operand})"
    return f"fz_from_bits_{suffix(target)}({operand})" if target in (F32, F64) else f"({c_type(target)}){operand}"


def combined(combine: str, dtype: DType, total: str, term: str) -> str:
    """A running total with one more term in it."""
    return nested(combination(combine, dtype), spell, {"total": total, "term": term})

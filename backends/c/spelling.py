"""How C writes each primitive. Integer arithmetic goes through unsigned types, where it wraps."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from fusee.ir.dtypes import BOOL, F16, F32, F64, DType
from fusee.ir.kernel.expr import Expr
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
    "fmod": "fz_fmod_{s}({0}, {1})",
    "power": "fz_pow_{s}({0}, {1})",
    "arctan2": "fz_atan2_{s}({0}, {1})",
    "hypot": "fz_hypot_{s}({0}, {1})",
    **{name: f"fz_{name}_{{s}}({{0}})" for name in "exp exp2 expm1 log log2 log10 log1p erf cbrt".split()},
    **{name: f"fz_{name}_{{s}}({{0}})" for name in "sin cos tan sinh cosh tanh".split()},
    **{f"arc{name}": f"fz_a{name}_{{s}}({{0}})" for name in "sin cos tan sinh cosh tanh".split()},
}


def c_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return {2: "uint16_t", 4: "float", 8: "double"}[dtype.itemsize]
    return "_Bool" if dtype == BOOL else f"{dtype.name}_t"


def suffix(dtype: DType) -> str:
    return f"{dtype.kind}{8 * dtype.itemsize}"


def block_function(expr: Expr) -> str | None:
    """The function that does this for a whole block of lanes, where the compiler can't do as well inside a loop."""
    if expr.op in ("sin", "cos", "tan"):  # they branch for huge angles
        return f"fz_{expr.op}_{suffix(expr.dtype)}_block"
    if expr.op == "cast" and {expr.args[0].dtype, expr.dtype} == {F16, F32}:
        return f"fz_{suffix(expr.args[0].dtype)}_to_{suffix(expr.dtype)}_block"
    return None


def stays_scalar(expr: Expr) -> bool:
    """Whether no vector instruction does this, so that it would hold back the loop around it."""
    if expr.op in ("quotient", "modulo"):
        return expr.dtype.itemsize == 8
    return expr.op == "fmod"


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
    text = f"{number}{'u' * (dtype.kind == 'u' and dtype.itemsize >= 4)}{'LL' * (dtype.itemsize == 8)}"
    return f"({text})" if number < 0 else text


def spell(expr: Expr, operands: Sequence[str]) -> str:
    """`expr`, a scalar function or a conversion, of operands that need no parentheses."""
    dtype = expr.args[-1].dtype
    if expr.op in ("cast", "bitcast"):
        return (_cast if expr.op == "cast" else _bitcast)(operands[0], dtype, expr.dtype)
    if expr.op == "round_to_f16":
        return f"fz_round_to_f16({operands[0]})"
    if expr.op == "invert" and dtype == BOOL:
        return f"!{operands[0]}"
    if expr.op in ("quotient", "modulo") and dtype.itemsize <= 4 and expr.args[1].op != "const":
        # Exact for these sizes, and there is a vector instruction for it.
        whole = "({}_t)((double){} / (double){})".format("uint32" if dtype == np.uint32 else "int32", *operands)
        return f"({c_type(dtype)})" + (whole if expr.op == "quotient" else f"({operands[0]} - {whole} * {operands[1]})")
    template = SPELLINGS[expr.op]
    if isinstance(template, tuple):
        template = template[dtype.kind == "f"]
    wide = "uint64_t" if dtype.itemsize == 8 else "uint32_t"
    return template.format(*operands, t=c_type(dtype), u=wide, s=suffix(dtype), f="f" * (dtype == F32))


def _cast(operand: str, source: DType, target: DType) -> str:
    if F16 in (source, target):
        return f"fz_{suffix(source)}_to_{suffix(target)}({operand})"
    return f"({c_type(target)}){operand}"


def _bitcast(operand: str, source: DType, target: DType) -> str:
    if source in (F32, F64):
        return f"({c_type(target)})fz_bits_{suffix(source)}({operand})"
    return f"fz_from_bits_{suffix(target)}({operand})" if target in (F32, F64) else f"({c_type(target)}){operand}"


@functools.cache
def combiner(combine: str, dtype: DType) -> str:
    """A template that combines {0}, the running total, with {1}."""
    total, value, result = combination(combine, dtype)

    def nested(expr: Expr) -> str:
        if expr.op == "param":
            return "{0}" if expr is total else "{1}"
        return f"({spell(expr, [nested(arg) for arg in expr.args])})"

    return nested(result)[1:-1]

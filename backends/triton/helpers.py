"""The Triton functions that kernels call, where neither Triton nor libdevice has one that is quick enough."""

from __future__ import annotations

import math
import struct

PACK = 4  # elements of one thread that share a branch

# With the nearer remainder, it takes under 0.8 steps a bit.
_EUCLID = """@triton.jit
def euclid(a, b, width: tl.constexpr):
    a, b = a | b & 0, b | a & 0
    for _ in range(width * 4 // 5 + 3):
        rest = a % tl.where(b == 0, b + 1, b)
        a, b = tl.where(b == 0, a, b), tl.where(rest < b - rest, rest, b - rest)
    return a

"""

# The hardware's own flushes a subnormal result. A test for that takes more instructions than this square.
_ROUGH_EXP = f"""@triton.jit
def rough_exp(x):
    half = x * {math.log2(math.e) / 2}
    root = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
    return root * root

"""

# The instruction for a pair is four times as quick as that for one.
_NEAREST_BFLOAT16 = """@triton.jit
def nearest_bfloat16(x):
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.float32, True, 1)

"""


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack(">f", number), "big")


def _packed(operands: str, quick: str, usual_keys: range, slow: str) -> str:
    """A call of PTX that takes the quick way, and then the slow one unless every element's `key` is usual.

    An exact quotient or root needs a branch for extreme values. With one for each element, no two elements overlap.
    Each way is a template for one element, in `result` and the one-letter names of the operands.
    """
    elements = [
        {"result": f"r{n}", **{name: f"${PACK * place + n}" for place, name in enumerate(operands, 1)}}
        for n in range(PACK)
    ]
    watching = f"sub.u32 key, key, {usual_keys.start}; max.u32 furthest, furthest, key;"
    lines = [
        f"{{ .reg .f32 r<{PACK}>, guess, inverse, error, other; .reg .b32 key, furthest; .reg .pred holds;",
        "mov.b32 furthest, 0;",
        *(quick.format(**element) + watching for element in elements),
        f"setp.lt.u32 holds, furthest, {len(usual_keys)}; @holds bra DONE;",
        *(slow.format(**element) for element in elements),
        "DONE:",
        *(f"mov.f32 ${n}, r{n};" for n in range(PACK)),  # last, since a result may share an operand's register
        "}",
    ]
    text, registers = " ".join(" ".join(lines).split()), ",".join(["=f"] * PACK + ["f"] * PACK * len(operands))
    return f'tl.inline_asm_elementwise("{text}", "{registers}", [{", ".join(operands)}], tl.float32, True, {PACK})'


# A guess and one correction round exactly if the error is exact, which it is for an operand of 2 ** -101 or more.
_QUICK_ROOT = """
    rsqrt.approx.ftz.f32 inverse, {x};
    mul.rn.f32 guess, {x}, inverse;
    neg.f32 other, guess;
    fma.rn.f32 error, other, guess, {x};
    mul.rn.f32 inverse, inverse, 0.5;
    fma.rn.f32 {result}, error, inverse, guess;
    mov.b32 key, {x};
"""
_ROOTS = _packed("x", _QUICK_ROOT, range(_bits(2**-101), _bits(math.inf)), "sqrt.rn.f32 {result}, {x};")

# Likewise, with limits on the divisor and the quotient that keep the dividend in that range.
# An extreme divisor gets an inverse of zero, and so an unusual key. Doubling a key drops its sign.
# ptxas works out the inverse once for all the elements that share a divisor.
_QUICK_QUOTIENT = f"""
    rcp.approx.ftz.f32 inverse, {{b}};
    abs.f32 other, {{b}};
    setp.gt.f32 holds, other, {2**-37};
    setp.lt.and.f32 holds, other, {2.0**62}, holds;
    neg.f32 other, {{b}};
    fma.rn.f32 error, other, inverse, 1.0;
    fma.rn.f32 inverse, inverse, error, inverse;
    selp.f32 inverse, inverse, 0.0, holds;
    mul.rn.f32 guess, {{a}}, inverse;
    fma.rn.f32 error, other, guess, {{a}};
    fma.rn.f32 {{result}}, inverse, error, guess;
    mov.b32 key, guess;
    add.u32 key, key, key;
"""
_USUAL_QUOTIENTS = range(2 * _bits(2**-63), 2 * _bits(2**63))
_QUOTIENTS = _packed("ab", _QUICK_QUOTIENT, _USUAL_QUOTIENTS, "div.rn.f32 {result}, {a}, {b};")

_PACKED_SQRT = f"""@triton.jit
def packed_sqrt(x):
    return {_ROOTS}

"""
_PACKED_DIVIDE = f"""@triton.jit
def packed_divide(a, b):
    return {_QUOTIENTS}

"""

_SOURCES = {
    "euclid": _EUCLID,
    "rough_exp": _ROUGH_EXP,
    "nearest_bfloat16": _NEAREST_BFLOAT16,
    "packed_sqrt": _PACKED_SQRT,
    "packed_divide": _PACKED_DIVIDE,
}
PACKED = {"sqrt": "packed_sqrt", "divide": "packed_divide"}  # for float32, with the same bits as the plain ones
IN_ASSEMBLY = {"exp": "rough_exp", **PACKED}


def with_helpers(text: str) -> str:
    """A kernel, after those that it calls."""
    return "".join(source for name, source in _SOURCES.items() if f"{name}(" in text) + text

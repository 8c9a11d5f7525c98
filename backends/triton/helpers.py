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


def _packed(operands: list[str], quick: str, keys: range, slow: str) -> str:
    """A call of PTX that takes the quick way, and then the slow one unless each element's `key` is among `keys`.

    An exact quotient or root has a branch for extreme values. With one for each element, no two elements overlap.
    """
    elements = [[f"${PACK * n + element}" for n in range(len(operands) + 1)] for element in range(PACK)]
    watched = f"{quick} sub.u32 key, key, {keys.start}; max.u32 furthest, furthest, key; "
    text = "{ .reg .f32 t<3>; .reg .b32 key, furthest; .reg .pred usual; mov.b32 furthest, 0; "
    text += "".join(watched.format(*element) for element in elements)
    text += f"setp.lt.u32 usual, furthest, {len(keys)}; @usual bra DONE; "
    text += "".join(slow.format(*element) for element in elements) + "DONE: }"
    registers = ",".join(["=f"] * PACK + ["f"] * PACK * len(operands))
    return f'tl.inline_asm_elementwise("{text}", "{registers}", [{", ".join(operands)}], tl.float32, True, {PACK})'


# Each is the hardware's estimate and one correction, which rounds exactly as long as no step leaves the normal numbers.
_ROOTS = _packed(
    ["x"],
    "rsqrt.approx.ftz.f32 t0, {1}; mul.rn.f32 t1, {1}, t0; mul.rn.f32 t0, t0, 0.5; neg.f32 t2, t1; "
    "fma.rn.f32 t2, t2, t1, {1}; fma.rn.f32 {0}, t2, t0, t1; mov.b32 key, {1};",
    range(_bits(2**-101), _bits(math.inf)),
    "sqrt.rn.f32 {0}, {1}; ",
)
_QUOTIENTS = _packed(
    ["a", "b"],
    "rcp.approx.ftz.f32 t2, {2}; neg.f32 t1, {2}; fma.rn.f32 t0, t1, t2, 1.0; fma.rn.f32 t2, t2, t0, t2; "
    f"abs.f32 t0, {{2}}; setp.gt.f32 usual, t0, {2**-37}; setp.lt.and.f32 usual, t0, {2.0**62}, usual; "
    "selp.f32 t2, t2, 0.0, usual; mul.rn.f32 t0, {1}, t2; fma.rn.f32 t1, t1, t0, {1}; fma.rn.f32 {0}, t2, t1, t0; "
    "mov.b32 key, t0; add.u32 key, key, key;",
    range(2 * _bits(2**-63), 2 * _bits(2**63)),
    "div.rn.f32 {0}, {1}, {2}; ",
)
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

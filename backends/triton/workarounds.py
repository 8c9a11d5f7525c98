"""Everything that is done because of a fault in Triton, libdevice or ptxas, with the versions in which it was seen."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

from fusee.ir.dtypes import F32
from fusee.ir.kernel.expr import Apply, Const

# ptxas 12.8 and 12.9 drop the constant of a packed 16-bit addition if half of its result is unused.
# LLVM packs small index arithmetic too, so a kernel of any dtype can meet it.
_PACKED_ADD = re.compile(r"add\.[su]16x2\s+(\S+), (\S+), (\S+);")
TWO_ADDS = (
    r"{ .reg .b16 half<4>; mov.b32 {half0, half1}, \2; mov.b32 {half2, half3}, \3; "
    r"add.s16 half0, half0, half2; add.s16 half1, half1, half3; mov.b32 \1, {half0, half1}; }"
)

# In the libdevice of Triton 3.6, float32 pow is within 3 ULP up to this exponent, and can be 6 or more off past it.
_MODEST_EXPONENT = 16
_WIDE_POWER = "libdevice.pow({0}.to(tl.float64), {1}.to(tl.float64)).to(tl.float32)"
# Its hypot can round the largest doubles up to infinity. A side 2**27 times the other is the answer itself.
_SAFE_HYPOT = (
    "tl.where(tl.abs({0}) >= tl.abs({1}) * 134217728.0, tl.abs({0}), "
    "tl.where(tl.abs({1}) >= tl.abs({0}) * 134217728.0, tl.abs({1}), libdevice.hypot({all})))"
)


def without_packed_adds(ptx: str) -> str:
    return _PACKED_ADD.sub(TWO_ADDS, ptx)


def ptxas_flags(version: tuple[int, ...]) -> list[str]:
    """From version 13 on, Triton avoids a fault in the register allocator in the same way."""
    return ["--regAllocOptLevel=2"] if version >= (13,) else []


def accurate_spelling(call: Apply, fast_math: bool) -> str | None:
    """A template to use in place of libdevice's function."""
    if call.function == "hypot" and call.dtype != F32:
        return _SAFE_HYPOT
    if call.function == "power" and call.dtype == F32 and not fast_math:
        exponent = call.args[1]
        return None if isinstance(exponent, Const) and abs(exponent.value) <= _MODEST_EXPONENT else _WIDE_POWER
    return None


def scan_of_shared_row(terms: str, combine: str, either: str, define: Callable[[str, str], str]) -> str:
    """Triton 3.6 fails on a scan of one row that several share, so each scans it and any one is kept."""
    copies = define("v", f"tl.associative_scan(tl.broadcast({terms}, x)[0], 1, {combine})")
    return f"tl.reduce({copies}, 0, {either}, keep_dims=True)"


def is_worth_retrying(error: Exception) -> bool:
    """Python 3.11's `ast.parse`, which Triton calls, fails if a garbage collection lets another thread parse too."""
    return "AST constructor recursion depth mismatch" in "".join(traceback.format_exception(error))


def with_short_products(codegen: dict[str, Any]) -> dict[str, Any]:
    """Triton 3.6 asks 16 terms of every product, though only tensor cores need them."""
    return codegen | {"min_dot_size": lambda *operands: (1, 1, 1)}


def without_pass(name: str, make_ttgir: Any) -> Any:
    """A copy of Triton's stage that skips one pass."""
    passes = make_ttgir.__globals__["passes"]
    ttgpuir = SimpleNamespace(**vars(passes.ttgpuir) | {f"add_{name}": lambda manager: None})
    names = make_ttgir.__globals__ | {"passes": SimpleNamespace(**vars(passes) | {"ttgpuir": ttgpuir})}
    return FunctionType(make_ttgir.__code__, names)


def lay_out(make_ttgir: Any, has_one_warp: bool, fresh_module: Callable[[], Any], *settings: Any) -> Any:
    """Runs the stage that gives each block its layout."""
    if has_one_warp:  # a thread has one element in any layout, and in 3.9 this pass's time grows faster than a kernel
        make_ttgir = without_pass("coalesce", make_ttgir)
    try:
        return make_ttgir(fresh_module(), *settings)
    except RuntimeError:  # in 3.6 this pass can put a use before its definition, when totals are stored in many places
        return without_pass("remove_layout_conversions", make_ttgir)(fresh_module(), *settings)

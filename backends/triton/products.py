"""How one block of a matrix product is multiplied.

Tensor cores take halves. A float32 is the sum of three bfloat16s, and six products of those parts are more accurate
than one of float32s. The parts are scaled up, so that none underflows: see `ops.Join`. A number that is then too large
gives a sum that isn't finite, and its tile is done again.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence

from fusee.backends.triton.frame import Frame
from fusee.backends.triton.spelling import triton_type
from fusee.ir import dtypes, ops
from fusee.ir.dtypes import F16, F32
from fusee.ir.kernel.builder import Builder, Rewriter
from fusee.ir.kernel.expr import Bitcast, Dot, Expr, Joined, Load, in_order
from fusee.ir.kernel.kernel import Kernel, points
from fusee.ir.kernel.tiles import runs_along, sides_of
from fusee.ir.targets.gpu import Gpu

Loads = Mapping[Expr, tuple[str, str]]  # the pointers of each, and its masking


class Method(enum.Enum):
    FLOAT16 = enum.auto()
    BFLOAT16 = enum.auto()
    IN_PARTS = enum.auto()
    PLAIN = enum.auto()


def _fits_bfloat16(operand: Expr) -> bool:
    return dtypes.is_bfloat16(operand.dtype) or operand.dtype.itemsize == 1


def method_of(dot: Dot, kernel: Kernel, gpu: Gpu) -> Method:
    if dot.dtype != F32:
        return Method.PLAIN
    if all(x.dtype == F16 or x.dtype.itemsize == 1 for x in dot.args):
        return Method.FLOAT16
    if all(map(_fits_bfloat16, dot.args)):
        return Method.BFLOAT16
    is_plain = not any(isinstance(x, Joined) or _fits_bfloat16(x) for x in dot.args) and _streams_rows(kernel, gpu)
    return Method.IN_PARTS if gpu.splits_float32 and not is_plain else Method.PLAIN


def _streams_rows(kernel: Kernel, gpu: Gpu) -> bool:
    """A few rows by a matrix's rows: without tensor cores, only that keeps up with memory."""
    (_, rows, columns), last = sides_of(kernel), kernel.inners[-1]
    return bool(columns) and points(rows) <= gpu.few_rows and runs_along(last.args[-1], columns[-1])


def with_twins(kernel: Kernel) -> Kernel:
    """Gives each product's second operand an axis of its own, since that lies down where the first's lies across."""

    def turned(builder: Builder, dot: Expr) -> Expr:
        assert isinstance(dot, Dot)
        a, b = dot.args
        return builder.add(dot.with_args((a, Rewriter(builder, {dot.axis: dot.twin.index}).run(in_order([b]))[b])))

    return kernel.replacing([inner for inner in kernel.inners if isinstance(inner, Dot)], turned)


def joined(parts: Sequence[str]) -> str:
    high, middle, low = (f"({part}.to(tl.uint32) << 16)" for part in parts)
    total = " + ".join(f"{part}.to(tl.float32, bitcast=True)" for part in (high, middle, low))
    escaped = f"({middle} | {parts[2]}).to(tl.float32, bitcast=True)"
    return f"tl.where({parts[0]} == {ops.Join.NAN}, {escaped}, ({total}) * {1 / ops.Join.SCALE})"


def coarsely(operand: Expr, frame: Frame) -> str:
    """A float32 that is near it, and isn't finite if it isn't. Of parts, only the first is loaded."""
    if isinstance(operand, Joined):
        return f"({frame.text(operand.args[0])}.to(tl.uint32) << 16).to(tl.float32, bitcast=True) / {ops.Join.SCALE}"
    return f"{frame.text(operand)}.to(tl.float32)"


def scale_of(dot: Dot, method: Method) -> float:
    """What its sums must be multiplied by in the end."""
    split = [x for x in dot.args if not _fits_bfloat16(x)] if method is Method.IN_PARTS else []
    return ops.Join.SCALE ** -len(split)


class Multiplier:
    def __init__(self, frame: Frame, loads: Loads) -> None:
        self.frame, self.loads = frame, loads

    def add(self, total: str, dot: Dot, method: Method, sides: Sequence[tuple[int, int]]) -> None:
        """Adds a block's product to `total`. `sides` has each operand's: its own, and that of the terms."""
        frame = self.frame
        a, b = (self._parts(operand, dot, method, *own) for operand, own in zip(dot.args, sides))
        if method is not Method.IN_PARTS:
            options = f', input_precision="ieee", out_dtype={triton_type(dot.dtype)}' * (method is Method.PLAIN)
            frame.line(f"{total} = tl.dot({a[0]}, {b[0]}, {total}{options})")
            return
        # Tensor cores round towards zero. So each block starts afresh, and takes its smallest products first.
        pairs = sorted(((i, j) for i in range(len(a)) for j in range(len(b)) if i + j < 3), key=sum, reverse=True)
        so_far = ""
        for i, j in pairs:
            so_far = ", " + frame.fresh("v", f"tl.dot({a[i]}, {b[j]}{so_far})")
        frame.line(f"{total} += {so_far.removeprefix(', ')}")

    def _parts(self, operand: Expr, dot: Dot, method: Method, side: int, terms: int) -> list[str]:
        if method is Method.PLAIN:
            return [self._whole(operand, self._widened(operand, triton_type(dot.dtype)), side, terms)]
        if method is Method.FLOAT16:
            return [self._whole(operand, f"{self.frame.text(operand)}.to(tl.float16)", side, terms)]
        if isinstance(operand, Joined):
            return [self._whole(bits, self._from_bits(bits), side, terms) for bits in operand.args]
        if isinstance(operand, Bitcast) and dtypes.is_bfloat16(operand.dtype):
            return [self._whole(operand.args[0], self._from_bits(operand.args[0]), side, terms)]
        whole = self._whole(operand, self._widened(operand, "tl.float32"), side, terms)
        return [self.frame.fresh("v", f"{whole}.to(tl.bfloat16)")] if _fits_bfloat16(operand) else self._split(whole)

    def _widened(self, operand: Expr, to: str) -> str:
        return f"{self.frame.text(operand)}{'.to(tl.float32)' * dtypes.is_half(operand.dtype)}.to({to})"

    def _from_bits(self, bits: Expr) -> str:
        """Only what is loaded in its own type goes straight to shared memory."""
        if bits not in self.loads:
            return f"{self.frame.text(bits)}.to(tl.bfloat16, bitcast=True)"
        place, masking = self.loads[bits]
        return f"tl.load(({place}).to(tl.pointer_type(tl.bfloat16)){masking})"

    def _whole(self, value: Expr, text: str, side: int, terms: int) -> str:
        """As a whole block, with zeros past the last term."""
        frame, spanned = self.frame, self.frame.sides_along(value.axes)
        name = frame.fresh("v", text)
        if terms in frame.masks and not (isinstance(value, Load) and terms in spanned):
            name = frame.fresh("v", f"tl.where({frame.masks[terms]}, {name}, tl.zeros_like({name}))")
        return (
            name
            if spanned == {side, terms}
            else frame.fresh("v", f"tl.broadcast_to({name}, {frame.shape({side, terms})})")
        )

    def _split(self, whole: str) -> list[str]:
        """Integers round it, since a conversion that must be undone is slow."""
        fresh = self.frame.fresh
        rest, parts = fresh("v", f"{whole} * {ops.Join.SCALE}"), list[str]()
        while len(parts) < 2:
            bits = f"({rest}.to(tl.uint32, bitcast=True) + 0x8000) & 0xFFFF0000"
            parts.append(fresh("v", f"({bits}).to(tl.float32, bitcast=True)"))
            rest = fresh("v", f"{rest} - {parts[-1]}")
        return [fresh("v", f"{part}.to(tl.bfloat16)") for part in (*parts, rest)]

"""A kernel as a Triton function.

`tiling.py` or `buckets.py` decides on its block. `frame.py` prints the block's coordinates, `statements.py` the
arithmetic and the effects, `totals.py` the reductions and scans, and `inner_loops.py` the matrix products.
"""

from __future__ import annotations

from typing import NamedTuple

from fusee.backends.triton.accesses import interleaved_buffers, row_divisors
from fusee.backends.triton.blocks import Blocks
from fusee.backends.triton.buckets import choose_bucket
from fusee.backends.triton.frame import Frame
from fusee.backends.triton.product_tiles import choose_tile
from fusee.backends.triton.products import with_twins
from fusee.backends.triton.spelling import signature_type, with_helpers
from fusee.backends.triton.statements import StatementPrinter
from fusee.backends.triton.tiling import choose_blocks
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.legalise import legalise, parameter_type, storage_type
from fusee.ir.kernel.peaks import with_peaks
from fusee.ir.kernel.schedule import schedule
from fusee.ir.kernel.verifier import verify
from fusee.ir.sizes.facts import name_of, symbols_in
from fusee.ir.targets import Tuning

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"


class TritonKernel(NamedTuple):
    name: str
    text: str
    signature: dict[str, str]
    divisors: dict[int, int]  # of the addresses and sizes among its arguments, by position
    blocks: Blocks
    symbols: list[int]  # of the sizes that are its last arguments


def generate(kernel: Kernel, name: str, fast_math: bool, tuning: Tuning, blocks: Blocks | None = None) -> TritonKernel:
    kernel, gpu = with_twins(legalise(with_peaks(kernel))), tuning.gpu
    choose = choose_tile if kernel.multiplies else choose_bucket if gpu.has_few_blocks else choose_blocks
    blocks = blocks or tuning.revise(choose(kernel, gpu))
    interleaved = interleaved_buffers(kernel, gpu) if len(blocks.sides) == 1 else {}
    frame = Frame(kernel, name, blocks, gpu)
    statements = schedule(kernel, frame.index_type, keep=lambda _: frame.in_one_trip)
    verify(statements)

    frame.open_program()
    StatementPrinter(frame, interleaved, fast_math).print_kernel(statements)
    symbols = symbols_in("\n".join(frame.body))
    signature = _signature(frame) | dict.fromkeys(map(name_of, symbols), signature_type(frame.index_type))
    lines = [f"@triton.jit\ndef {helper}(a, b):\n    return {formula}\n\n" for helper, formula in frame.helpers.items()]
    lines.append(f"@triton.jit\ndef {name}({', '.join(signature)}):")
    lines += [f"    {line}" for line in frame.body]
    hinted = kernel.pointers if blocks.vectors else interleaved
    divisors = {kernel.pointers.index(pointer): gpu.vector_bytes for pointer in hinted if pointer.aligned}
    if blocks.vectors and not gpu.has_few_blocks:
        names = list(signature)
        divisors |= {names.index(name): by for name, by in row_divisors(kernel, gpu).items() if name in signature}
    return TritonKernel(name, with_helpers("\n".join(lines) + "\n"), signature, divisors, blocks, symbols)


def _signature(frame: Frame) -> dict[str, str]:
    kernel = frame.kernel
    signature = {name: f"*{signature_type(storage_type(pointer.dtype))}" for pointer, name in frame.pointers.items()}
    signature |= {f"p{number}": signature_type(parameter_type(dtype)) for number, dtype in enumerate(kernel.scalars)}
    if kernel.has_checks:
        signature["errors"] = "*i64"
    if kernel.checks_in_loop:
        signature["trip"] = "i64"
    return signature

"""A kernel as a Triton function.

`tiling.py` or `buckets.py` decides on its block. `frame.py` prints the block's coordinates, `statements.py` the
arithmetic and the effects, `totals.py` the reductions and scans, `inner_loops.py` the matrix products, and
`stencils.py` the tiles of time-tiled stencils.
"""

from __future__ import annotations

from typing import NamedTuple

from fusee.backends.triton import stencils
from fusee.backends.triton.accesses import interleaved_buffers, row_divisors, with_chosen_addresses
from fusee.backends.triton.blocks import Blocks
from fusee.backends.triton.buckets import choose_bucket
from fusee.backends.triton.frame import Frame
from fusee.backends.triton.helpers import with_helpers
from fusee.backends.triton.product_tiles import choose_tile
from fusee.backends.triton.products import with_twins
from fusee.backends.triton.score_masks import with_index_guards
from fusee.backends.triton.softmax import with_rough_weights
from fusee.backends.triton.spelling import NATIVE, signature_type
from fusee.backends.triton.statements import StatementPrinter
from fusee.backends.triton.tiling import choose_blocks
from fusee.ir.kernel.halos import best_tile
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.legalise import legalise, parameter_type, storage_type
from fusee.ir.kernel.peaks import with_peaks
from fusee.ir.kernel.schedule import schedule
from fusee.ir.kernel.verifier import verify
from fusee.ir.sizes.facts import name_of, symbols_in
from fusee.ir.targets import Tuning
from fusee.ir.targets.gpu import Gpu

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"


class TritonKernel(NamedTuple):
    name: str
    text: str
    signature: dict[str, str]
    divisors: dict[int, int]  # of the addresses and sizes among its arguments, by position
    blocks: Blocks
    symbols: list[int]  # of the sizes that are its last arguments


def generate(kernel: Kernel, name: str, fast_math: bool, tuning: Tuning, blocks: Blocks | None = None) -> TritonKernel:
    gpu = tuning.gpu
    kernel = legalise(with_rough_weights(with_peaks(kernel)), NATIVE if gpu.rounds_to_bfloat16 else ())
    kernel = with_twins(with_index_guards(kernel))
    blocks = blocks or tuning.revise(_choose(kernel, gpu))
    interleaved = interleaved_buffers(kernel, gpu) if len(blocks.sides) == 1 and not kernel.shifts else {}
    kernel = with_chosen_addresses(kernel, gpu)
    frame = Frame(kernel, name, blocks, gpu)
    if kernel.shifts:
        stencils.print_kernel(frame, fast_math)
    else:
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


def _choose(kernel: Kernel, gpu: Gpu) -> Blocks:
    if kernel.multiplies:
        return choose_tile(kernel, gpu)
    if kernel.shifts:
        return stencils.blocks_for(kernel, best_tile(kernel, gpu))
    return choose_bucket(kernel, gpu) if gpu.has_few_blocks else choose_blocks(kernel, gpu)


def _signature(frame: Frame) -> dict[str, str]:
    kernel = frame.kernel
    signature = {name: f"*{signature_type(storage_type(pointer.dtype))}" for pointer, name in frame.pointers.items()}
    signature |= {f"p{number}": signature_type(parameter_type(dtype)) for number, dtype in enumerate(kernel.scalars)}
    if kernel.has_checks:
        signature["errors"] = "*i64"
    if kernel.checks_in_loop:
        signature["trip"] = "i64"
    return signature

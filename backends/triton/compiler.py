"""Compiles generated Triton to cubins, through the disk cache. It needs neither torch nor a GPU."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import json
import linecache
import os
import re
import threading
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from fusee.backends import cache
from fusee.backends.triton.generate import HEADER, TritonKernel
from fusee.ir.errors import CompilerError

DEFAULT_CAPABILITY = 90  # what to compile for when there is no GPU to ask
MOST_CUBINS = 1024  # kept in memory, where an eager operation on a new shape finds its own
_modules = itertools.count()
_recent: dict[str, Cubin] = {}  # the least recently used first
_lock = threading.Lock()
# ptxas 12.8 and 12.9 drop the constant of a packed 16-bit addition if half of its result is unused.
_PACKED_ADD = re.compile(r"add\.[su]16x2\s+(\S+), (\S+), (\S+);")
_TWO_ADDS = (
    r"{ .reg .b16 half<4>; mov.b32 {half0, half1}, \2; mov.b32 {half2, half3}, \3; "
    r"add.s16 half0, half0, half2; add.s16 half1, half1, half3; mov.b32 \1, {half0, half1}; }"
)


class Cubin(NamedTuple):
    code: bytes
    threads: int
    shared_bytes: int


@functools.cache
def triton_version() -> str:
    """Read from Triton's files, since importing it takes longer than loading a cached kernel."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise CompilerError('Triton is not installed. Install it with `pip install "triton>=3.6"`, or use backend="c".')
    found = re.search(r"__version__ = ['\"](.*)['\"]", Path(spec.origin).read_text())
    return found[1] if found else str(os.stat(spec.origin).st_mtime_ns)


def define(text: str) -> dict[str, Any]:
    """Runs generated source. `triton.jit` reads its function's source back, which linecache supplies."""
    source, name = f"{HEADER}\n\n{text}", f"<fusee kernel {next(_modules)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "fusee_kernels", "__file__": name}
    exec(compile(source, name, "exec"), namespace)
    return namespace


def build_cubin(kernel: TritonKernel, capability: int, fast_math: bool) -> Cubin:
    options = {
        "num_warps": kernel.blocks.warps,
        "num_stages": 1,
        "enable_fp_fusion": fast_math,
        "enable_reflect_ftz": False,
        "sanitize_overflow": False,
    }
    settings = kernel.signature, kernel.aligned, options, capability, _TWO_ADDS
    key = cache.key_of(kernel.text, repr(settings), triton_version())
    with _lock:
        cubin = _recent.pop(key, None)
    if cubin is None:
        stored = cache.fetch(f"fusee-{key}.cubin", lambda: _compile(kernel, capability, options))[1]
        header, _, code = stored.partition(b"\n")
        cubin = Cubin(code, *json.loads(header))
    with _lock:
        _recent[key] = cubin
        if len(_recent) > MOST_CUBINS:
            del _recent[next(iter(_recent))]
    return cubin


def _compile(kernel: TritonKernel, capability: int, options: dict[str, Any], tries: int = 10) -> bytes:
    import triton
    from triton.backends.compiler import GPUTarget

    namespace = define(kernel.text)
    try:
        hints = {(position,): [["tt.divisibility", 16]] for position in kernel.aligned}
        source = triton.compiler.ASTSource(namespace[kernel.name], kernel.signature, {}, hints)
        target = GPUTarget("cuda", capability, 32)
        compiled = triton.compile(source, target=target, options=options)
        code, (ptx, packed_adds) = compiled.asm["cubin"], _PACKED_ADD.subn(_TWO_ADDS, compiled.asm["ptx"])
        if packed_adds:
            backend = triton.compiler.make_backend(target)
            code = backend.make_cubin(ptx, {}, backend.parse_options(options), capability)
    except Exception as error:
        # Python 3.11's `ast.parse` fails if a garbage collection lets another thread parse in the middle of it.
        if tries > 1 and "AST constructor recursion depth mismatch" in "".join(traceback.format_exception(error)):
            return _compile(kernel, capability, options, tries - 1)
        raise CompilerError(
            f"Triton {triton.__version__} could not compile a kernel: {error}\n{kernel.text}"
        ) from error
    finally:
        del linecache.cache[namespace["__file__"]]
    metadata = compiled.metadata
    assert not metadata.global_scratch_size, "kernels are launched without scratch memory"
    return json.dumps([32 * metadata.num_warps, metadata.shared]).encode() + b"\n" + code

"""Reports what fusee finds on this machine, and how to get what is missing."""

from __future__ import annotations

import argparse
import platform
import shlex
import subprocess
import sys
from collections.abc import Callable

import numpy as np

import fusee
from fusee.backends import cache
from fusee.backends.c import compiler
from fusee.backends.triton.compiler import triton_version
from fusee.ir.dtypes import F32
from fusee.runtime import devices, matmul, support

# The macros that a compiler defines for each instruction set, widest first.
_VECTORS = {
    "__AVX512F__": "512 bits (AVX-512)",
    "__AVX2__": "256 bits (AVX2)",
    "__AVX__": "256 bits (AVX)",
    "__ARM_FEATURE_SVE": "128 bits or more (SVE)",
    "__ARM_NEON": "128 bits (NEON)",
    "__SSE2__": "128 bits (SSE2)",
}


def _ask_compiler(*words: str) -> str:
    return subprocess.run(compiler.with_flags(words), input="", capture_output=True, text=True, errors="replace").stdout


def _compiler() -> str:
    version = _ask_compiler("--version").partition("\n")[0]
    if fusee.jit(lambda x: (x * x).sum(), backend="c")(np.arange(4.0)) != 14:
        raise fusee.CompilerError("a test program gave a wrong result. Set CC to another gcc or clang.")
    return f"{shlex.join(compiler.command())}: {version}"


def _vectors() -> str:
    macros = _ask_compiler(*compiler.flags_for(False, True), "-dM", "-E", "-x", "c", "-").split()
    return next((text for macro, text in _VECTORS.items() if macro in macros), "unknown")


def _blas() -> str:
    found = np.show_config("dicts").get("Build Dependencies", {}).get("blas", {})
    name = f"{found.get('name', 'unknown')} {found.get('version', '')}".strip()
    if matmul.blas_functions(F32):
        return f"NumPy's {name}, called directly"
    return f"{name}, through np.matmul. Compiled code can call OpenBLAS, MKL or Accelerate directly."


def _threads() -> str:
    return f"{support.thread_count()} (FUSEE_NUM_THREADS sets it)"


def _gpus() -> str:
    cupy = devices.require()
    found = [cupy.cuda.runtime.getDeviceProperties(number) for number in range(devices.gpu_count())]
    names = [f"cuda:{n} {gpu['name'].decode()}, {gpu['totalGlobalMem'] / 2**30:.0f} GiB" for n, gpu in enumerate(found)]
    return f"{'; '.join(names)}; CuPy {cupy.__version__}"


def _cache() -> str:
    if not cache._is_ours(cache.folder()):
        return f"{cache.folder()} can't be made, or others can write to it. Set FUSEE_CACHE_DIR to a private folder."
    return f"{cache.folder()}, {cache.size() / 2**20:.1f} of {cache.MOST_BYTES >> 20} MiB (--clear-cache empties it)"


_REPORTS: dict[str, Callable[[], str]] = {
    "compiler": _compiler,
    "vectors": _vectors,
    "BLAS": _blas,
    "threads": _threads,
    "Triton": triton_version,
    "GPU": _gpus,
    "cache": _cache,
}


def main(argv: list[str] | None = None) -> int:
    """The status is 1 if nothing can be compiled for the CPU."""
    parser = argparse.ArgumentParser(prog="python -m fusee", description=__doc__)
    parser.add_argument("--clear-cache", action="store_true", help="delete the compiled code in the disk cache")
    if parser.parse_args(argv).clear_cache:
        before = cache.size()
        cache.clear()
        print(f"Removed {(before - cache.size()) / 2**20:.1f} MiB from {cache.folder()}")
        return int(cache.size() > 0)
    print(
        f"fusee {fusee.__version__}, NumPy {np.__version__}, Python {platform.python_version()}, {platform.machine()}"
    )
    missing = set()
    for subject, report in _REPORTS.items():
        try:
            text = report()
        except (fusee.FuseeError, OSError, ValueError) as error:
            text = str(error.args[0] if isinstance(error, fusee.FuseeError) else error)
            missing.add(subject)
        print(f"{subject:<9} {text}")
    return int("compiler" in missing)


if __name__ == "__main__":
    sys.exit(main())

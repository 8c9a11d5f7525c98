"""Runs the system's C compiler, through the disk cache."""

from __future__ import annotations

import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fusee.backends import cache
from fusee.backends.c import workarounds
from fusee.ir.errors import CompilerError

INCLUDE = Path(__file__).parent / "include"
_FLAGS = ["-O2", "-fPIC", "-shared", "-pipe", "-w", "-fopenmp-simd", "-ftree-vectorize", "-fno-math-errno"]
_FLAGS += ["-fno-trapping-math", "-fno-strict-aliasing"]
_GCC_FLAGS = ["-fpeel-loops", "-funswitch-loops", "-fpredictive-commoning", "-fvect-cost-model=dynamic"]


def command() -> list[str]:
    """The compiler, with any launcher and flags that came with it in CC."""
    chosen = shlex.split(os.environ.get("CC", ""))
    for words in [chosen] if chosen else (["cc"], ["gcc"], ["clang"]):
        if path := shutil.which(words[0]):
            return [path, *words[1:]]
    missing = f"CC names {chosen[0]!r}, which was not found" if chosen else "no C compiler was found"
    raise CompilerError(
        f"{missing}. Install a C compiler (`apt install gcc`, or `xcode-select --install` on macOS), "
        'or set CC to one. backend="numpy" runs without one, uncompiled.'
    )


def with_flags(flags: Sequence[str]) -> list[str]:
    """The command, with `flags` after any launcher and the compiler, and before the user's own flags, which win."""
    words = command()
    compiler = max(number for number, word in enumerate(words) if shutil.which(word))
    first_flag = next((n for n in range(compiler, len(words)) if words[n].startswith("-")), len(words))
    return [*words[:first_flag], *flags, *words[first_flag:]]


def macros() -> str:
    """The compiler's predefined macros. They tell its make and version, which a wrapper's name doesn't."""
    words = [*command(), "-dM", "-E", "-x", "c", "-"]
    behind_wrappers = ["cc", "gcc", "clang"]
    return cache.answer([*words, *behind_wrappers], lambda: _run(words, ""))


@functools.cache
def cpu_features() -> str:
    """What -march=native depends on."""
    wanted = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU part", "CPU implementer")
    try:
        with open("/proc/cpuinfo") as file:
            first = iter(file.readline, "\n")
            return "".join(line for _, line in zip(range(100), first) if line.partition(":")[0].strip() in wanted)
    except OSError:
        return f"{platform.processor()} {platform.node()}"


def flags_for(fast_math: bool, is_clang: bool) -> list[str]:
    flags = [*_FLAGS, *workarounds.FLAGS, "-ffp-contract=fast" if fast_math else "-ffp-contract=off"]
    if platform.machine() in ("x86_64", "AMD64"):
        flags += ["-march=native", "-mprefer-vector-width=512"]
    else:
        flags += ["-mcpu=native"]
    return flags if is_clang else [*flags, *_GCC_FLAGS, *workarounds.GCC_FLAGS]


@functools.cache
def _headers() -> str:
    return cache.key_of(*(path.read_text() for path in sorted(INCLUDE.glob("*.h"))))


def build_library(source: str, fast_math: bool = False) -> Path:
    """The shared library made from `source`."""
    identity = macros()
    words = with_flags(flags_for(fast_math, "#define __clang__ " in identity))
    key = cache.key_of(source, _headers(), identity, *words, cpu_features())
    return cache.fetch(f"fusee-{key}.so", lambda: _compile_soundly(words, source))[0]


def _compile_soundly(words: list[str], source: str) -> bytes:
    code = _compile(words, source)
    safer = workarounds.flags_to_rebuild_with(words, code)
    return _compile([*words, *safer], source) if safer else code


def _compile(words: list[str], source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="fusee-") as folder:
        output = Path(folder) / "kernels.so"
        _run([*words, f"-I{INCLUDE}", "-x", "c", "-", "-o", str(output), "-lm", "-pthread"], source)
        if not output.exists():
            raise CompilerError(f"the C compiler {words[0]} failed to make a library. Set CC to gcc or clang.")
        return output.read_bytes()


def _run(words: list[str], source: str) -> str:
    try:
        finished = subprocess.run(words, input=source, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompilerError(f"the C compiler {words[0]} can't be run ({error}). Set CC to gcc or clang.") from None
    if finished.returncode:
        raise CompilerError(
            f"the C compiler failed. Set CC to a working gcc or clang.\n$ {shlex.join(words)}\n{finished.stderr[:4000]}"
        )
    return finished.stdout

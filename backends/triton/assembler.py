"""Chooses a ptxas whose code the driver can load, and runs it."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from fusee.backends import cache
from fusee.backends.triton import workarounds
from fusee.ir.errors import CompilerError
from fusee.ir.targets.gpu import Card

BLACKWELL = 100  # from this capability on, a newer ptxas is the better tested


class Assembler(NamedTuple):
    version: tuple[int, ...]  # such as (12, 9, 86)
    path: str

    def assemble(self, ptx: str, fast_math: bool) -> bytes:
        architecture = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)[0]
        flags = [f"--gpu-name={architecture}", f"--fmad={str(fast_math).lower()}"]
        flags += workarounds.ptxas_flags(self.version)
        with tempfile.TemporaryDirectory(prefix="fusee-") as folder:
            source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
            source.write_text(workarounds.without_packed_adds(ptx))
            _run(self.path, *flags, str(source), "-o", str(cubin))
            return cubin.read_bytes()


@functools.cache
def triton_folder() -> Path:
    """Found without importing Triton, which takes longer than loading a cached kernel."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise CompilerError('Triton is not installed. Install it with `pip install "triton>=3.6"`, or use backend="c".')
    return Path(spec.origin).parent


def assembler_for(card: Card) -> Assembler:
    """A driver loads code from any ptxas of its own major version or an earlier one."""
    found = _assemblers(os.environ.get("TRITON_PTXAS_PATH"))
    usable = [each for each in found if each.version[0] <= card.cuda_major]
    if not usable:
        raise CompilerError(
            f"no ptxas was found for a CUDA {card.cuda_major} driver. "
            "Update the driver, or set TRITON_PTXAS_PATH to a ptxas of that version."
        )
    return max(usable) if card.capability >= BLACKWELL else min(usable)


@functools.cache
def _assemblers(chosen: str | None) -> list[Assembler]:
    paths = [chosen] if chosen else map(str, (triton_folder() / "backends/nvidia/bin").glob("ptxas*"))
    return [Assembler(_version(path), path) for path in paths]


def _version(path: str) -> tuple[int, ...]:
    text = cache.answer([path, "--version"], lambda: _run(path, "--version"))
    return tuple(map(int, re.findall(r"V(\d+)\.(\d+)\.(\d+)", text)[0]))


def _run(*words: str) -> str:
    try:
        return subprocess.run(words, capture_output=True, text=True, errors="replace", check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        detail = getattr(error, "stderr", "")[:4000]
        raise CompilerError(f"ptxas failed: {error}. Set TRITON_PTXAS_PATH to another.\n{detail}") from None

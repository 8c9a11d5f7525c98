"""The hardware and the versions that a run's figures belong to."""

import importlib.metadata
import os
import platform
import re
import shlex
import subprocess
from typing import Any

PACKAGES = re.compile(r"fusee|numpy|cupy(-.*)?|triton|jax|torch")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe(device: str) -> dict[str, Any]:
    model = re.search(r"^Model name:\s*(.+)", _output("lscpu"), re.MULTILINE)
    gpus = _output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader") if device == "cuda" else ""
    compiler = _output(*shlex.split(os.environ.get("CC") or "cc"), "--version")
    packages = {d.name: d.version for d in importlib.metadata.distributions() if PACKAGES.fullmatch(d.name or "")}
    return {
        "cpu": model[1] if model else platform.processor() or platform.machine(),
        "cores": usable_cores(),
        "gpu": gpus.partition("\n")[0] or None,
        "c_compiler": compiler.partition("\n")[0] or None,
        "versions": {"Python": platform.python_version(), **dict(sorted(packages.items()))},
    }


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""

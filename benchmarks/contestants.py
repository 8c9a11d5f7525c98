"""How each contestant compiles a function, holds its arrays and waits for a result.

A contestant imports its library when it is constructed, which happens only in its own process.
"""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import numpy as np

Function = Callable[..., Any]


class Contestant:
    """The defaults describe eager NumPy."""

    label = "NumPy"
    devices: tuple[str, ...] = ("cpu",)
    xp: Any = np

    def __init__(self, device: str) -> None:
        self.device = device

    def compile(self, f: Function) -> Function:
        return f

    def place(self, x: np.ndarray) -> Any:
        return x

    def wait(self, result: Any) -> None:
        pass

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.asarray(x)

    def stats(self, compiled: Function, args: Sequence[Any]) -> dict[str, int]:
        return {}


class Fusee(Contestant):
    label = "fusee"
    devices = ("cpu", "cuda")

    def __init__(self, device: str) -> None:
        super().__init__(device)
        sys.meta_path[sys.meta_path.index(PathFinder)] = _PathFinderWithoutPeers
        self.fusee = importlib.import_module("fusee")
        if device == "cuda":
            # fusee imports these on first use, and first calls are timed after imports.
            importlib.import_module("cupy")
            importlib.import_module("triton")

    def compile(self, f: Function) -> Function:
        return self.fusee.jit(f)

    def place(self, x: np.ndarray) -> Any:
        return self.fusee.device_put(x, "cuda") if self.device == "cuda" else x

    def wait(self, result: Any) -> None:
        if self.device == "cuda":
            _block_until_ready(result)

    def stats(self, compiled: Any, args: Sequence[Any]) -> dict[str, int]:
        stats = compiled.lower(*args).stats
        return {name: int(getattr(stats, name)) for name in ("kernels", "library_calls", "temp_bytes")}


class CuPy(Contestant):
    label = "CuPy"
    devices = ("cuda",)

    def __init__(self, device: str) -> None:
        super().__init__(device)
        os.environ["CUPY_TF32"] = "0"
        self.xp = importlib.import_module("cupy")
        self.stream = self.xp.cuda.get_current_stream()

    def place(self, x: np.ndarray) -> Any:
        return self.xp.asarray(x)

    def wait(self, result: Any) -> None:
        self.stream.synchronize()

    def to_numpy(self, x: Any) -> np.ndarray:
        return self.xp.asnumpy(x)


class Jax(Contestant):
    label = "jax.jit"
    devices = ("cpu", "cuda")

    def __init__(self, device: str) -> None:
        super().__init__(device)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        if device == "cpu":
            os.environ["JAX_PLATFORMS"] = "cpu"
        self.jax = importlib.import_module("jax")
        self.jax.config.update("jax_enable_x64", True)
        self.jax.config.update("jax_default_matmul_precision", "highest")
        self.xp = importlib.import_module("jax.numpy")
        # Asking by name raises where JAX would otherwise fall back to the CPU.
        self.target = self.jax.devices("gpu" if device == "cuda" else "cpu")[0]

    def compile(self, f: Function) -> Function:
        return self.jax.jit(f)

    def place(self, x: np.ndarray) -> Any:
        return self.jax.device_put(x, self.target)

    def wait(self, result: Any) -> None:
        _block_until_ready(result)


class Torch(Contestant):
    label = "torch.compile"
    devices = ("cpu", "cuda")

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.torch = importlib.import_module("torch")
        self.torch.set_float32_matmul_precision("highest")
        self.torch.set_grad_enabled(False)
        self.xp = importlib.import_module("torch_namespace")
        # torch.compile would import its compiler inside the first call.
        importlib.import_module("torch._inductor.compile_fx")
        # Waiting on the stream costs less Python time than torch.cuda.synchronize().
        self.stream = self.torch.cuda.current_stream() if device == "cuda" else None

    def compile(self, f: Function) -> Function:
        # Workloads that share code must not share a recompilation limit, and a graph break must not pass unseen.
        self.torch.compiler.reset()
        return self.torch.compile(f, dynamic=False, fullgraph=True)

    def place(self, x: np.ndarray) -> Any:
        return self.torch.from_numpy(x).to(self.device, copy=True)

    def wait(self, result: Any) -> None:
        if self.stream is not None:
            self.stream.synchronize()

    def to_numpy(self, x: Any) -> np.ndarray:
        return x.cpu().numpy()


# Keyed by the package that each one needs.
CONTESTANTS: dict[str, type[Contestant]] = {
    "fusee": Fusee,
    "numpy": Contestant,
    "cupy": CuPy,
    "jax": Jax,
    "torch": Torch,
}


def _block_until_ready(result: Any) -> None:
    if isinstance(result, (tuple, list)):
        for item in result:
            _block_until_ready(item)
    elif hasattr(result, "block_until_ready"):
        result.block_until_ready()


class _PathFinderWithoutPeers(PathFinder):
    """Makes torch and JAX look uninstalled. A None in sys.modules would trip libraries that probe for them there."""

    @classmethod
    def find_spec(
        cls, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return None if fullname in ("torch", "jax", "jaxlib") else super().find_spec(fullname, path, target)

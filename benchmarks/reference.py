"""A workload's inputs and NumPy's answer: made once, kept as .npy files, and used to judge every contestant."""

import hashlib
import importlib
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import workloads

# Results above the first size are compared on a sample of the second.
FULL_CHECK_SIZE = 1 << 23
SAMPLE_SIZE = 1 << 20


@dataclass(frozen=True)
class Case:
    """One workload at one size, with its files in a folder under `root`."""

    suite: str
    name: str
    big: bool
    root: Path

    @property
    def folder(self) -> Path:
        return self.root / f"{self.suite}.{self.name}.{'big' if self.big else 'small'}"

    def build(self, xp: Any) -> tuple[Callable[..., Any], Sequence[Any]]:
        """Returns the function written against `xp`, and its arguments as NumPy arrays."""
        suite = importlib.import_module(self.suite)
        data = _StoredData(getattr(suite, "Data", workloads.Data)(), self.folder)
        return suite.WORKLOADS[self.name](xp, data, self.big)

    def prepare(self) -> None:
        """Writes the inputs and the expected results, unless those in the folder are current."""
        sources = [inspect.getsource(importlib.import_module(name)) for name in (self.suite, "workloads", __name__)]
        digest = hashlib.sha256("".join([*sources, np.__version__]).encode()).hexdigest()
        stamp = self.folder / "stamp"
        if stamp.exists() and stamp.read_text() == digest:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        for stale in [stamp, *self.folder.glob("*.npy")]:
            stale.unlink(missing_ok=True)

        f, args = self.build(np)
        native = wide = [np.asarray(x) for x in leaves(f(*args))]
        if any(map(_is_narrow, args)):
            widened = [x.astype(np.promote_types(x.dtype, np.float64)) if _is_narrow(x) else x for x in args]
            wide = [np.asarray(x) for x in leaves(f(*widened))]

        specs = []
        for i, (result, wide_result) in enumerate(zip(native, wide, strict=True)):
            expected, tolerance = _expectation(_sample(result), _sample(wide_result))
            np.save(self.folder / f"expected{i}.npy", expected)
            specs.append({"dtype": str(result.dtype), "shape": result.shape, "tolerance": tolerance})
        (self.folder / "results.json").write_text(json.dumps(specs))
        stamp.write_text(digest)

    def mismatch(self, results: Sequence[np.ndarray]) -> str | None:
        """Says how `results` differ from NumPy's, if they do."""
        specs = json.loads((self.folder / "results.json").read_text())
        if len(results) != len(specs):
            return f"{len(results)} results, not {len(specs)}"
        for i, (result, spec) in enumerate(zip(results, specs, strict=True)):
            if str(result.dtype) != spec["dtype"] or list(result.shape) != spec["shape"]:
                return f"result {i} is {result.dtype}{list(result.shape)}, not {spec['dtype']}{spec['shape']}"
            error = _error(_sample(result), np.load(self.folder / f"expected{i}.npy", mmap_mode="r"))
            if not error <= spec["tolerance"]:
                return f"result {i} is off by {error:.1e} of its scale, and {spec['tolerance']:.1e} is allowed"
        return None


def leaves(result: Any) -> list[Any]:
    return [leaf for item in result for leaf in leaves(item)] if isinstance(result, (tuple, list)) else [result]


class _StoredData:
    """Stands in for `Data`: each draw is saved the first time, and memory-mapped from then on."""

    def __init__(self, data: Any, folder: Path) -> None:
        self._data, self._folder, self._draws = data, folder, 0
        # Direct draws are repeated in every process, so they can't share a stream with those that are skipped.
        self.rng = np.random.default_rng(1)

    def __getattr__(self, method: str) -> Callable[..., np.ndarray]:
        def draw(*args: Any, **kwargs: Any) -> np.ndarray:
            path = self._folder / f"input{self._draws}.npy"
            self._draws += 1
            if path.exists():
                return np.asarray(np.load(path, mmap_mode="c"))
            values = getattr(self._data, method)(*args, **kwargs)
            np.save(path, values)
            return values

        return draw


def _is_narrow(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype in (np.float16, np.float32, np.complex64)


def _sample(x: np.ndarray) -> np.ndarray:
    flat = x.reshape(-1)
    if flat.size <= FULL_CHECK_SIZE:
        return flat
    # Both ends are always taken, since that is where tiling goes wrong.
    ends = np.arange(-(1 << 14), 1 << 14)
    return flat[np.concatenate([ends, np.random.default_rng(0).integers(0, flat.size, SAMPLE_SIZE)])]


def _expectation(native: np.ndarray, wide: np.ndarray) -> tuple[np.ndarray, float]:
    """The values to expect and the error to allow, given NumPy's result as written and in float64."""
    if native.dtype.kind not in "fc":
        return native, 0.0
    expected = np.where(np.isfinite(native) & np.isfinite(wide), wide, native)
    # 128 roundings leave room for any sound order of summation, but not for TF32 products.
    roundings = 8 if native.dtype == np.float16 else 128
    # Where the program is ill-conditioned, NumPy's own error shows by how much.
    return expected, max(roundings * float(np.finfo(native.dtype).eps), 4 * _error(native, expected))


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest expected magnitude. Integers, infinities and NaNs must be equal."""
    if expected.dtype.kind not in "fc":
        return 0.0 if np.array_equal(actual, expected) else np.inf
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return np.inf
        actual, expected = actual[finite], expected[finite]
    scale = float(np.abs(expected).max(initial=0)) or 1.0
    return float(np.abs(actual - expected).max(initial=0)) / scale

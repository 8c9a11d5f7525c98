"""Exports a small network as C, builds it with main.c, and compares the program's output with NumPy's."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import fusee

rng = np.random.default_rng(0)
HIDDEN, OUTPUT = (rng.normal(0, 0.3, shape).astype(np.float32) for shape in [(16, 32), (32, 3)])


def classify(x, temperature):
    fusee.device_assert(np.isfinite(x), "the features must be finite")
    scores = np.tanh(x @ HIDDEN) @ OUTPUT / temperature
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def main():
    x = rng.normal(size=(4, 16)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        fusee.export(classify, x, 1.0, path=folder, name="classify")
        build = ["cc", "-O2", "-I.", Path(__file__).resolve().with_name("main.c"), "classify.c", "-lm", "-lpthread"]
        subprocess.run(build, cwd=folder, check=True)
        good, bad = (
            subprocess.run([Path(folder, "a.out")], input=rows.tobytes(), capture_output=True)
            for rows in (x, x * np.nan)
        )
    print(good.stdout.decode(), end="")
    np.testing.assert_allclose(np.loadtxt(good.stdout.splitlines()), classify(x, 0.5), rtol=1e-5)
    print("The C program agrees with NumPy.")
    print(f"Given NaN, it exits with {bad.returncode} and says: {bad.stderr.decode()}", end="")


if __name__ == "__main__":
    main()

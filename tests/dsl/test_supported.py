"""The list of supported functions in the docs, against the code and against the tests."""

import math
import re
from pathlib import Path

import numpy as np
from oracle import check
from supported import SUPPORTED

ROOT = Path(__file__).parents[2]
UFUNCS = list(dict.fromkeys(x for x in SUPPORTED.values() if isinstance(x, np.ufunc) and not x.signature))
MATH = {name.removeprefix("math."): value for name, value in SUPPORTED.items() if name.startswith("math.")}


def test_the_docs_list_exactly_what_is_supported():
    section = (ROOT / "docs/numpy.md").read_text().split("## Supported functions")[1].split("\n## ")[0]
    listed = {name for line in section.splitlines() if line.startswith("|") for name in re.findall(r"`(.+?)`", line)}
    # The table also has the few functions that NumPy added after the oldest release that is supported.
    assert listed - {name for name in ("matvec", "vecmat") if not hasattr(np, name)} == set(SUPPORTED)


def test_every_function_is_called_by_a_test():
    """Under any of its names. The tests below call every ufunc and every function of math."""
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    called = set(re.findall(r"(?:np|linalg|fft|special)\.(\w+)", source) + re.findall(r"(\w+)\(", source))
    covered = {id(value) for name, value in SUPPORTED.items() if name.rpartition(".")[2] in called}
    covered |= {id(value) for value in (*UFUNCS, *MATH.values())}
    assert not [name for name, value in SUPPORTED.items() if id(value) not in covered]


def test_every_ufunc(jit):
    def f(x, y, m, n):
        results = []
        for ufunc in UFUNCS:
            is_integral = not any(loop.startswith("d") for loop in ufunc.types)
            operands = (m, n) if is_integral else (x, n) if ufunc is np.ldexp else (x, y)
            result = ufunc(*operands[: ufunc.nin])
            results += result if ufunc.nout > 1 else [result]
        return tuple(results)

    x, y = np.array([0.3, -1.7, 0.0, 2.5]), np.array([1.1, 0.6, -2.0, 2.5])
    check(jit, f, x, y, np.array([12, -7, 0, 5], np.int8), np.array([3, 2, 1, 5], np.int8))


def test_every_function_of_math(jit):
    def f(x):
        def operands(name):
            return (
                x[:2]
                if name in ("atan2", "copysign", "fmod", "hypot", "nextafter", "pow")
                else [x[int(name == "acosh")]]
            )

        return tuple(getattr(math, name)(*operands(name)) for name in MATH)

    check(jit, f, np.array([0.3, 1.7]))

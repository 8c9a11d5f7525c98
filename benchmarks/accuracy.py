"""The largest error of each maths function under `jit`, in units of the last place, against wider precision.

python benchmarks/accuracy.py [cpu | cuda]
"""

import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.special

import fusee

DRAWS = 100_000  # from each of about ten distributions


def erf(x):
    """SciPy's erf stops at float64, so sum a series of positive terms in the precision of x."""
    if x.dtype != np.longdouble:
        return scipy.special.erf(x)
    x = np.clip(x, -7, 7)
    term = total = x
    for k in range(1, 150):
        term = term * (2 * x * x) / (2 * k + 1)
        total = total + term
    return total * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1)))


UNARY = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "erf": erf,
}
BINARY = {"atan2": np.arctan2, "pow": np.power, "hypot": np.hypot}
FUNCTIONS = UNARY | BINARY
TRIG = ("sin", "cos", "tan")


def neighbours(x, reach):
    """The positive floats x, those up to `reach` places from them, and the negatives of all these."""
    near = (x.view(f"i{x.itemsize}")[:, None] + np.arange(-reach, reach + 1, dtype=np.int8)).view(x.dtype).ravel()
    return np.concatenate([near, -near])


def any_floats(rng, dtype, n):
    return np.frombuffer(rng.bytes(n * np.dtype(dtype).itemsize), dtype)


def angles_near_multiples_of_half_pi(dtype):
    """The angles that lose the most digits in argument reduction."""
    exact = np.arange(1, 700_000) * np.arccos(np.longdouble(0))
    angles = exact.astype(dtype)
    return neighbours(angles[np.argsort(np.abs(angles - exact) / exact)[:3000]], 1)


def samples(name, dtype, n=4000, seed=0):
    """Arguments from the whole range, from the range of everyday use, and from around every edge."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    sign = rng.choice([-1, 1], n)
    lowest, highest = info.minexp - info.nmant, info.maxexp
    near_one = 1 + sign * 2 ** rng.uniform(-info.nmant, 0, n)
    parts = [any_floats(rng, dtype, n), near_one, -near_one, sign * 2 ** rng.uniform(-30, 22, n)]
    parts += [rng.uniform(-limit, limit, n) for limit in (1, 2, 8, 40, -lowest, 4 * float(info.tiny))]
    edges = np.array([-lowest + 1, -lowest, -info.minexp, highest, highest + 1], float)
    parts += [neighbours(np.array([*edges, *edges * math.log(2), 0.5, 1, 2**18, 2**20, info.max], dtype), 20)]
    if name in TRIG:
        parts += [angles_near_multiples_of_half_pi(dtype), rng.uniform(0, 2**18, n), rng.uniform(0, 2**20, n)]
    x = np.concatenate([part.astype(dtype) for part in parts])
    if name in UNARY:
        return (x,)
    if name == "pow":  # results from underflow to overflow; negative bases need whole exponents
        y = rng.uniform(lowest - 2, highest + 2, x.size) / np.log2(np.abs(x))
        y = np.where(x < 0, np.rint(y), y)
    else:
        y = x * rng.uniform(-3, 3, x.size)
    return np.tile(x, 2), np.concatenate([y.astype(dtype), rng.permutation(x)])


def ulp_errors(actual, exact):
    """Errors in units of the last place; infinite where a NaN, an infinity or a sign is wrong."""
    info, rounded = np.finfo(actual.dtype), exact.astype(actual.dtype)
    exponent = np.frexp(np.maximum(np.abs(exact), info.tiny))[1]
    errors = np.ldexp(np.abs(actual - exact), info.nmant + 1 - exponent)
    errors = np.where(np.isfinite(rounded) & (exact != 0), errors, np.where(actual == rounded, 0, np.inf))
    errors[np.isnan(actual) | (np.signbit(actual) != np.signbit(exact))] = np.inf
    errors[np.isnan(actual) & np.isnan(exact)] = 0
    return errors


def largest_error(name, dtype, device):
    function = scipy.special.erf if name == "erf" else FUNCTIONS[name]
    with np.errstate(all="ignore"):
        arguments = samples(name, dtype, DRAWS)
        actual = np.asarray(fusee.jit(lambda *x: function(*x), device=device)(*arguments))
        wide = np.float64 if dtype == np.float32 else np.longdouble
        return ulp_errors(actual, FUNCTIONS[name](*(x.astype(wide) for x in arguments))).max()


if __name__ == "__main__":
    device = sys.argv[1] if sys.argv[1:] else "cpu"
    if np.finfo(np.longdouble).nmant < 63:
        sys.exit("longdouble is no wider than float64 here, so there is nothing to judge float64 against")

    def row(name):
        errors = [largest_error(name, dtype, device) for dtype in (np.float32, np.float64)]
        return f"| `{FUNCTIONS[name].__name__}` | {errors[0]:.2f} | {errors[1]:.2f} |"

    with ThreadPoolExecutor() as pool:
        print("| Function | float32 | float64 |", "| --- | ---: | ---: |", *pool.map(row, FUNCTIONS), sep="\n")

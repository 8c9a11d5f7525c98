"""How far each fused function of `scipy.special` is from SciPy's own, in float64.

python benchmarks/special.py [cpu | cuda]
"""

import sys

import numpy as np
import scipy.special

import fusee

DRAWS = 100_000
RNG = np.random.default_rng(0)


def spread(low, high):
    return 10 ** RNG.uniform(low, high, DRAWS)


def signed(low, high):
    return spread(low, high) * RNG.choice([-1, 1], DRAWS)


def chances():
    return np.where(RNG.random(DRAWS) < 0.5, RNG.random(DRAWS), spread(-300, 0))


def near(a):
    return a, a * spread(-0.5, 0.5)


# Each row has its arguments, and the size below which an error counts as absolute, for functions that cross zero.
ROWS = {
    "gamma rgamma": ([signed(-5, 2.2)], 0),
    "gammaln digamma": ([signed(-5, 5)], 1),
    "beta": ([spread(-3, 2), spread(-3, 2)], 0),
    "betaln": ([spread(-3, 2), spread(-3, 2)], 1),
    "gammainc gammaincc": (near(spread(-2, 3)), 0),
    "betainc betaincc": ([spread(-1, 2), spread(-1, 2), RNG.random(DRAWS)], 0),
    "erf erfc erfcx ndtr log_ndtr": ([signed(-5, 1.4)], 0),
    "erfinv erfcinv ndtri": ([chances()], 0),
    "ndtri_exp": ([-spread(-10, 3)], 1),
    "i0 i1 i0e i1e": ([signed(-5, 2.8)], 0),
    "j0 j1": ([signed(-5, 3)], 1),
    "expit log_expit exprel softplus": ([signed(-8, 2.8)], 0),
    "xlogy xlog1py rel_entr": ([spread(-5, 5), spread(-5, 5)], 0),
}


def largest_error(name, arguments, floor, device):
    function = getattr(scipy.special, name)
    got, want = np.asarray(fusee.jit(lambda *x: function(*x), device=device)(*arguments)), function(*arguments)
    with np.errstate(invalid="ignore"):
        return np.max(np.where(got == want, 0, abs(got - want) / np.maximum(abs(want), floor or 1e-290)))


if __name__ == "__main__":
    print("| Functions | Largest difference |\n|---|--:|")
    for names, row in ROWS.items():
        error = np.max([largest_error(name, *row, [*sys.argv, "cpu"][1]) for name in names.split()])
        print(f"| {' '.join(f'`{name}`' for name in names.split())} | {error:.0e} |")

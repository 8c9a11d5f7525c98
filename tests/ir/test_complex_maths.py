"""Complex functions at zeros, infinities, NaN and the ends of the range, with each part judged on its own."""

import functools

import numpy as np
from oracle import assert_same

import fusee

BASIC = "sqrt exp log sinh tanh arccos arctanh sign reciprocal".split()
OTHERS = "cosh sin cos tan arcsin arctan arcsinh arccosh".split()


def test_special_values(jit):
    compare(jit, BASIC, np.complex64)


def test_special_values_in_double_precision():
    """The formulas are shared, so the backend that is quickest to compile checks the whole list."""
    compare(functools.partial(fusee.jit, backend="triton-interpreter"), BASIC + OTHERS, np.complex128)


@np.errstate(all="ignore")
def compare(jit, names, dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, info.tiny * 8, 0.5, 1, 2, 30, np.log(info.max) + 0.2, info.max / 4, np.inf], info.dtype)
    parts = np.concatenate([sizes, -sizes, [np.nan]])
    z = np.empty((len(parts), len(parts)), dtype)
    z.real, z.imag = parts[:, None], parts

    def f(z):
        return [getattr(np, name)(z) for name in names]

    for name, got, want in zip(names, jit(f)(z), f(z)):
        for take in np.real, np.imag:
            mine, theirs = take(np.asarray(got)), take(want)
            if name in ("sin", "sinh", "cos", "cosh"):  # C99 leaves a sign open where the other part is NaN
                mine, theirs = (np.where(np.isnan(want), abs(x), x) for x in (mine, theirs))
            assert_same(mine, theirs, name, rtol=30 * info.eps, atol=info.tiny)
            assert np.array_equal(np.signbit(mine[theirs == 0]), np.signbit(theirs[theirs == 0])), name

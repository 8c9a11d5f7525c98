"""Every scalar function and every cast, on every dtype that it takes, at the edges of that dtype."""

import itertools
import math

import accuracy
import ml_dtypes
import numpy as np
import pytest

from fusee.ir import dtypes
from fusee.ir.scalar import FUNCTIONS, TRANSCENDENTAL
from fusee.tracing.operands import elementwise

DTYPES = [*map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()), np.dtype(ml_dtypes.bfloat16)]
ULPS = 4
# NumPy gives either zero for these when they meet both, depending on the CPU and the position in the array.
EITHER_ZERO = ("maximum", "minimum", "fmax", "fmin")
# These add a logarithm to their larger operand, as NumPy does. Where the two cancel, the ULP is the larger term's.
CANCELLING = ("logaddexp", "logaddexp2")


def edges(dtype):
    kind = dtypes.kind(dtype)
    if kind == "b":
        return np.array([False, True])
    if kind in "iu":
        info = np.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, 100, info.bits - 1, info.bits, info.bits + 1, info.max // 2 + 1, info.max - 1]
        return np.array([*numbers, info.max, *([-1, -2, -7, info.min, info.min + 1] if info.min else [])], dtype)
    if kind == "c":
        return pairs([0.0, -0.0, 1.0, -2.5, np.inf, -np.inf, np.nan], dtype)
    info = ml_dtypes.finfo(dtype)
    eps, normal, least = float(info.eps), float(info.smallest_normal), float(info.smallest_subnormal)
    sizes = [0, least, normal - least, normal, eps, 0.1, 0.5, 1 - eps / 2, 1, 1 + eps, 1.5, math.pi / 2, 2, 2.5, 3, 10]
    sizes += [math.log(float(info.max)) + 0.5, -math.log(least) - 2, 0.5 / eps + 0.5, 2 / eps, float(info.max), np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan]).astype(dtype)


def pairs(parts, dtype):
    return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)


def rounds_its_own_way(function, dtype):
    """Whether IEEE leaves the last bits of the result open."""
    if dtype.kind == "c" and function.name in ("multiply", "divide", "sqrt", "absolute", "sign"):
        return True
    is_exact = function.name in ("floor_divide", "remainder", "fmod") or not dtypes.is_inexact(dtype)
    return function.cost >= TRANSCENDENTAL and not is_exact


def widened(x):
    return x.astype(np.clongdouble if x.dtype.kind == "c" else np.longdouble if x.itemsize == 8 else np.float64)


def differing(got, want, zeros_differ=True):
    if want.dtype.kind == "c":
        return differing(got.real, want.real, zeros_differ) | differing(got.imag, want.imag, zeros_differ)
    if dtypes.kind(want.dtype) != "f":
        return got != want
    signs = (np.signbit(got) != np.signbit(want)) & zeros_differ
    return ((got != want) | signs) & ~(np.isnan(got) & np.isnan(want))


def too_far(got, wide, cancelled):
    """Zeros, infinities and NaNs must be exact. A complex number's ULP is that of its larger part."""
    info, rounded = ml_dtypes.finfo(got.dtype), wide.astype(got.dtype)
    size = np.max([abs(wide.real), abs(wide.imag), abs(cancelled + 0 * wide.real)], 0, initial=info.smallest_normal)
    ulp = np.ldexp(size.dtype.type(float(info.eps)), np.frexp(size)[1] - 1)
    error = widened(got) - wide
    is_near = np.maximum(abs(error.real), abs(error.imag)) <= ULPS * ulp
    return differing(got, rounded) & ~(is_near & ((wide != 0) | (cancelled != 0)))


def complaints(name, wrong, operands, got, want):
    return [
        f"{name}{tuple(x[n].item() for x in operands)} is {got[n]}, not {want[n]}" for n in np.flatnonzero(wrong)[:3]
    ]


def compare(jit, functions, values):
    """All of `functions` in one call, on each pair of `values`."""
    grid = [np.arange(values.size**2) % 3 == 0, *np.meshgrid(values, values, indexing="ij")]
    # A kernel for each few functions compiles much sooner than one for all, and unequal lengths keep them apart.
    lengths = [64 * (values.size**2 // 64 + 1 + n // 6) for n in range(len(functions))]
    arguments = [np.resize(x, lengths[-1]) for x in grid]

    def operands_of(function, length, chosen, a, b):
        if function.name == "power" and a.dtype.kind == "i":  # a negative exponent is refused before it gets here
            b = np.maximum(b, 0)
        return [x[:length] for x in (chosen, a, b)[3 - function.arity :]]

    def call_all(*arguments):
        return [elementwise(f.name, *operands_of(f, length, *arguments)) for f, length in zip(functions, lengths)]

    found = []
    with np.errstate(all="ignore"):
        for function, got in zip(functions, map(np.asarray, jit(call_all)(*arguments))):
            operands = operands_of(function, got.size, *arguments)
            assert got.dtype == function.result(values.dtype), function
            if rounds_its_own_way(function, values.dtype):
                want = function.reference(*map(widened, operands))
                cancelled = 0
                if function.name == "lgamma":  # Python's own, the reference, subtracts terms near 1 to get its zeros
                    cancelled = 1
                if function.name in CANCELLING:
                    larger = np.maximum(*map(widened, operands))
                    cancelled = np.maximum(abs(larger), want - larger)
                wrong = too_far(got, want, cancelled)
            else:
                want = function.reference(*operands)
                wrong = differing(got, want, function.name not in EITHER_ZERO)
            found += complaints(function.name, wrong, operands, got, want)
    assert not found, "\n".join(found)


def functions_of(dtype):
    found = [function for function in FUNCTIONS.values() if dtypes.kind(dtype) in function.kinds]
    return [function for function in found if function.name != "complex" or not dtypes.is_half(dtype)]


@pytest.fixture(params=["c", "triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request):
    """Not "numpy", which is the reference itself."""
    return request.param


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_functions_at_the_edges(jit, dtype):
    functions = [f for f in functions_of(dtype) if dtype.kind != "c" or not rounds_its_own_way(f, dtype)]
    compare(jit, functions, edges(dtype))


@pytest.mark.parametrize("dtype", [dtypes.C64, dtypes.C128], ids=str)
def test_complex_functions_in_each_quadrant_and_on_the_branch_cuts(jit, dtype):
    functions = [f for f in functions_of(dtype) if rounds_its_own_way(f, dtype) and f.name != "power"]
    values = pairs([0.0, -0.0, 0.375, -0.75, 1.25, -2.5], dtype)
    compare(jit, functions, values[values != 0])


@pytest.mark.parametrize("dtype", [dtypes.C64, dtypes.C128], ids=str)
def test_complex_power_with_a_small_exponent(jit, dtype):
    """The error of exp(b * log(a)) grows with the product, in NumPy too."""
    compare(jit, [FUNCTIONS["power"]], pairs([0.0, -0.0, 0.375, -0.5], dtype))


def cast_edges(dtype):
    """Also the numbers around each other type's limits and ties."""
    powers = [2**bits for bits in (7, 8, 11, 15, 16, 24, 31, 32, 53, 63)]
    numbers = [sign * (power + step) for power in powers for step in (-1, 0, 1, 3) for sign in (1, -1)]
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        numbers = [
            n
            for n in [
                *numbers,
                65519,
                65520,
                2**60 + 2**36 + 1,
                2**60 + 2**52 + 1,
                -(2**60) - 2**52 - 1,
                2**30 + 2**22 + 1,
            ]
            if info.min <= n <= info.max
        ]
    elif dtype.kind != "b":
        ties = [
            tie + nudge * tie for tie in (1 + 2**-11, 1 + 2**-8, 2**-25, 2**-150) for nudge in (0, 2**-40, -(2**-40))
        ]
        numbers = [*map(float, numbers), 65519.99, 65520, 255.9, -0.9, 1e19, *ties]
    return np.concatenate(
        [edges(dtype), np.array(numbers, object).astype(dtype if dtype.kind != "V" else float).astype(dtype)]
    )


def is_defined(x, dtype):
    """C and NumPy leave open what a float becomes in an integer type that can't hold it."""
    if not dtypes.is_inexact(x.dtype) or dtype.kind not in "iu":
        return np.ones(x.shape, bool)
    info = np.iinfo(dtype)
    return np.array([math.isfinite(n) and info.min <= int(n) <= info.max for n in map(float, x.real)])


@pytest.mark.filterwarnings("ignore")
def test_casts(jit):
    sources = list(map(cast_edges, DTYPES))
    results = jit(lambda sources: [[x.astype(dtype) for dtype in DTYPES] for x in sources])(sources)
    found = []
    for x, row in zip(sources, results):
        for dtype, got in zip(DTYPES, map(np.asarray, row)):
            want = x.astype(dtype)
            assert got.dtype == dtype
            found += complaints(f"{x.dtype} to {dtype}", differing(got, want) & is_defined(x, dtype), [x], got, want)
    assert not found, "\n".join(found)


def test_float32_power_over_its_whole_range(jit):
    with np.errstate(all="ignore"):
        x, y = accuracy.samples("pow", np.float32, 2000)
        assert accuracy.ulp_errors(np.asarray(jit(np.power)(x, y)), x.astype(float) ** y).max() <= ULPS


def test_float32_power_by_a_constant(jit):
    exponents = np.float32([1 / 2.4, 2.2, -1.5, -7, 15.9, 200.5])
    with np.errstate(all="ignore"):
        x, _ = accuracy.samples("pow", np.float32, 2000)
        for got, y in zip(jit(lambda x: [x**each for each in exponents])(x), exponents):
            assert accuracy.ulp_errors(np.asarray(got), x.astype(float) ** y).max() <= ULPS, y

"""The C maths headers on their own: accuracy, special values, exact results and vectorisation."""

import math
import platform
import re
import subprocess
from fractions import Fraction
from pathlib import Path

import cffi
import numpy as np
import pytest
from accuracy import BINARY, FUNCTIONS, TRIG, UNARY, any_floats, neighbours, samples, ulp_errors

INCLUDE = Path(__file__).resolve().parents[2] / "backends" / "c" / "include"
KERNEL_FLAGS = [
    *("-O2", "-ftree-vectorize", "-fopenmp-simd", "-ffp-contract=off"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
]
X86 = platform.machine() == "x86_64"
BUILDS = {
    "native": [*KERNEL_FLAGS, "-march=native", *(["-mprefer-vector-width=512"] if X86 else [])],
    "plain": ["-O2"],  # on x86-64, this has no FMA
}
MAX_ULP = 4


SUFFIX = {np.float32: "f32", np.float64: "f64"}
C_TYPE = {np.float32: "float", np.float64: "double", np.uint16: "uint16_t"}
CONVERSIONS = {
    "f16_to_f32": (np.uint16, np.float32),
    "bf16_to_f32": (np.uint16, np.float32),
    "f32_to_f16": (np.float32, np.uint16),
    "f64_to_f16": (np.float64, np.uint16),
    "f32_to_bf16": (np.float32, np.uint16),
    "round_to_f16": (np.float32, np.float32),
}

each_dtype = pytest.mark.parametrize("dtype", SUFFIX)


def loop(name, source, result, expression):
    """One line of C, so that a line number in the vectoriser's report names the function."""
    source, result = C_TYPE[source], C_TYPE[result]
    return (
        f"void {name}({result} *restrict out, const {source} *x, const {source} *y, int n) "
        f'{{ _Pragma("omp simd") for (int i = 0; i < n; i++) out[i] = {expression}; }}'
    )


def block_loop(name, dtype):
    return (
        f"void {name}({C_TYPE[dtype]} *out, const {C_TYPE[dtype]} *x, const void *y, int n) "
        f"{{ for (int i = 0; i < n; i += 1024) fz_{name}_block(out + i, x + i, n - i < 1024 ? n - i : 1024); }}"
    )


def vector_loops():
    loops = {name: loop(name, *types, f"fz_{name}(x[i])") for name, types in CONVERSIONS.items()}
    for dtype, suffix in SUFFIX.items():
        for function in FUNCTIONS:
            name = f"{function}_{suffix}"
            call = f"fz_{name}(x[i], y[i])" if function in BINARY else f"fz_{name}(x[i])"
            loops[name] = block_loop(name, dtype) if function in TRIG else loop(name, dtype, dtype, call)
    return loops


def scalar_trig_loops():
    return {
        f"scalar_{name}_{suffix}": loop(f"scalar_{name}_{suffix}", dtype, dtype, f"fz_{name}_{suffix}(x[i])")
        for dtype, suffix in SUFFIX.items()
        for name in TRIG
    }


def compile_c(folder, lines, flags):
    """Build folder/loops.so from lines that keep their numbers, and return what the compiler said."""
    (folder / "loops.c").write_text("\n".join(lines) + "\n")
    headers = [flag for suffix in SUFFIX.values() for flag in ("-include", INCLUDE / f"fusee_math_{suffix}.h")]
    command = ["cc", *flags, *headers, "-fPIC", "-shared", "loops.c", "-o", "loops.so", "-lm"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


class Library:
    """Calls the compiled loops on arrays: library("exp", x)."""

    def __init__(self, folder, flags):
        loops = vector_loops() | scalar_trig_loops()
        compile_c(folder, loops.values(), flags)
        self.ffi = cffi.FFI()
        self.ffi.cdef("".join(f"void {name}(void *, void *, void *, int);" for name in loops))
        self.loops = self.ffi.dlopen(str(folder / "loops.so"))

    def __call__(self, name, *arguments):
        x, y = np.ascontiguousarray(arguments[0]), np.ascontiguousarray(arguments[-1])
        out = np.empty(x.shape, CONVERSIONS[name][1] if name in CONVERSIONS else x.dtype)
        function = getattr(self.loops, name if name in CONVERSIONS else f"{name}_{SUFFIX[x.dtype.type]}")
        function(*map(self.ffi.from_buffer, (out, x, y)), x.size)
        return out


@pytest.fixture(scope="module", params=BUILDS)
def library(request, tmp_path_factory):
    return Library(tmp_path_factory.mktemp(request.param), BUILDS[request.param])


@pytest.fixture(autouse=True)
def ignore_floating_point_warnings():
    with np.errstate(all="ignore"):
        yield


def bits(x):
    return x.view(f"u{x.itemsize}")


def special_values(dtype):
    info = np.finfo(dtype)
    whole = 2.0**info.nmant  # from here on every float is an integer, and from twice this an even one
    values = [0, info.smallest_subnormal, info.tiny, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5, 2, 2.5, 3, 1e3, 1e30]
    values = np.array([*values, whole - 0.5, whole - 1, whole + 1, 2 * whole + 2, info.max, np.inf, np.nan], dtype)
    return np.concatenate([values, -values])


def reference(name, arguments):
    single = arguments[0].dtype == np.float32
    if not single and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("longdouble is no wider than float64 here")
    return FUNCTIONS[name](*(a.astype(np.float64 if single else np.longdouble) for a in arguments))


def assert_accurate(library, name, arguments):
    actual, exact = library(name, *arguments), reference(name, arguments)
    errors = ulp_errors(actual, exact)
    i = errors.argmax()
    assert errors[i] <= MAX_ULP, f"{name}{tuple(a[i] for a in arguments)} is {actual[i]}, not {exact[i]}"


def assert_same_bits(actual, expected):
    nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), nan)
    np.testing.assert_array_equal(bits(actual)[~nan], bits(expected)[~nan])


@each_dtype
@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy(library, name, dtype):
    assert_accurate(library, name, samples(name, dtype))


@each_dtype
@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values(library, name, dtype):
    values = special_values(dtype)
    arguments = [values] if name in UNARY else [grid.ravel() for grid in np.meshgrid(values, values)]
    assert_accurate(library, name, arguments)
    # Limits such as tanh(inf), acos(0) and atan2(inf, -inf) are correctly rounded.
    limits = np.any([(a == 0) | ~np.isfinite(a) for a in arguments], axis=0)
    assert_same_bits(library(name, *arguments)[limits], reference(name, arguments).astype(dtype)[limits])


@each_dtype
def test_exact_results(library, dtype):
    def check(name, expected, *arguments):
        actual = library(name, *(np.array(a, dtype) for a in arguments))
        np.testing.assert_array_equal(actual, np.array(expected, dtype), err_msg=name)

    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    twos = np.ldexp(1.0, exponents)
    check("exp2", twos, exponents)
    check("log2", exponents, twos)
    check("pow", twos, np.full(twos.size, 2), exponents)
    decades = range(math.ceil(math.log10(info.tiny)), math.floor(math.log10(info.max)) + 1)
    check("log10", decades, [float(Fraction(10) ** k) for k in decades])
    check("log", [0], [1])
    check("atan", [math.pi / 4], [1])
    check("asin", [math.pi / 2], [1])
    check("acos", [0, math.pi], [1, -1])
    check("sin", [1], [math.pi / 2])
    check("cos", [-1], [math.pi])
    check("hypot", [5, 13, 17, 29], [3, 5, -8, 20], [4, 12, 15, -21])

    largest = 2 ** (info.nmant + 1)
    roots = np.arange(1, int(largest ** (1 / 3)))
    check("cbrt", roots, roots**3)
    check("cbrt", -roots / 2, -(roots**3) / 8)
    powers = [(base**k, base, k) for base in range(-300, 301) for k in range(54) if abs(base**k) <= largest]
    check("pow", *zip(*powers, strict=True))
    roots = np.arange(1, 4096)
    check("pow", roots, roots**2, np.full(roots.size, 0.5))
    x = any_floats(np.random.default_rng(0), dtype, 10_000)
    check("pow", x, x, np.ones(x.size))


@each_dtype
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_bounded_functions_stay_within_one(library, name, dtype):
    peaks = (np.arange(1, 20_000) * (np.pi / 2)).astype(dtype)
    x = np.concatenate([neighbours(peaks, 2), np.linspace(0, 25, 100_000, dtype=dtype)])
    assert np.abs(library(name, x)).max() == 1


@each_dtype
@pytest.mark.parametrize("name", TRIG)
def test_block_and_scalar_trigonometry_agree(library, name, dtype):
    (x,) = samples(name, dtype)
    assert_same_bits(library(name, x), library(f"scalar_{name}", x))


def every_16_bits():
    return np.arange(2**16).astype(np.uint16)


def test_float16_widens_exactly(library):
    assert_same_bits(library("f16_to_f32", every_16_bits()), every_16_bits().view(np.float16).astype(np.float32))


@each_dtype
def test_float16_rounds_once(library, dtype):
    """Every float16, every tie between two, and the floats on either side of both."""
    values = np.append(every_16_bits()[:0x7C00].view(np.float16).astype(dtype), dtype(2**16))
    x = neighbours(np.concatenate([values, (values[1:] + values[:-1]) / 2, np.array([np.inf], dtype)]), 2)
    x = np.concatenate([x, special_values(dtype), any_floats(np.random.default_rng(0), dtype, 100_000)])
    assert_same_bits(library(f"{SUFFIX[dtype]}_to_f16", x).view(np.float16), x.astype(np.float16))
    if dtype == np.float32:
        assert_same_bits(library("round_to_f16", x), x.astype(np.float16).astype(dtype))


def test_bfloat16(library):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    assert_same_bits(library("bf16_to_f32", every_16_bits()), every_16_bits().view(bfloat16).astype(np.float32))
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    x = (every_16_bits().astype(np.uint32)[:, None] << 16 | low).view(np.float32).ravel()
    assert_same_bits(library("f32_to_bf16", x).view(bfloat16), x.astype(bfloat16))


def test_unused_functions_raise_no_warnings(tmp_path):
    flags = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion"]
    assert compile_c(tmp_path, ["int unused;"], flags) == ""


@pytest.mark.parametrize(("target", "width"), [("x86-64-v3", 32), ("x86-64-v4", 64)])
def test_loops_vectorise(tmp_path, target, width):
    macros = subprocess.run(["cc", "-dM", "-E", "-"], input="", capture_output=True, text=True, check=True).stdout
    if not X86 or "__clang__" in macros or "__GNUC__" not in macros:
        pytest.skip("reads the vectoriser's report of gcc on x86-64")
    loops = vector_loops()
    flags = [*KERNEL_FLAGS, f"-march={target}", f"-mprefer-vector-width={8 * width}", "-fopt-info-vec"]
    report = compile_c(tmp_path, loops.values(), [*flags, "--param=vect-epilogues-nomask=0"])
    vectorised = set()
    for file, line in re.findall(rf"^(.+?):(\d+):\d+: optimized: loop vectorized using {width} byte", report, re.M):
        if file == "loops.c":
            vectorised.add(list(loops)[int(line) - 1])
        else:  # a block function, reported at the line that defines it
            definition = Path(file).read_text().splitlines()[int(line) - 1]
            vectorised.add(re.sub(r"FZ_DEFINE_TRIG_F(\d+)\((\w+)\)", r"\2_f\1", definition))
    assert vectorised == set(loops)

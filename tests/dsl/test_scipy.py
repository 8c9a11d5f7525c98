"""SciPy's functions under jit, against SciPy."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.fft
import scipy.linalg as la
import scipy.sparse
import scipy.sparse.linalg
from oracle import assert_same, assert_slopes, check, check_calls, sample
from scipy import ndimage, signal, special, stats
from scipy.spatial.distance import cdist

import fusee

RNG = np.random.default_rng(0)
LINE = np.array(
    [-np.inf, -40, -12.5, -3, -1, -0.3, 0, 1e-9, 0.2, 0.5, 0.9, 1, 1.7, 2, 7.9, 8.1, 30, 170, np.inf, np.nan]
)
CHANCES = np.array([-0.1, 0, 1e-200, 1e-9, 0.01, 0.3, 0.5, 0.6, 0.99, 1 - 1e-9, 1, 1.5, np.nan])
SHAPES = np.array([0.01, 0.5, 1, 2.5, 14, 16, 300])
A, B = RNG.normal(size=(5, 5)), RNG.normal(size=(5, 3))
SPD = A @ A.T + np.eye(5)
IMAGE = RNG.normal(size=(9, 7))


@pytest.fixture(params=["numpy", pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request):
    """These are Python over other functions, so `test_generated_code` takes them to the other backends in groups."""
    return request.param


ON_THE_LINE = """gamma gammaln gammasgn loggamma rgamma digamma erf erfc erfcx ndtr log_ndtr ndtri_exp expit log_expit
    i0 i1 i0e i1e j0 j1 entr exprel exp10 cosm1 softplus""".split()
SPECIAL = {
    **{name: (LINE,) for name in ON_THE_LINE},
    **{name: (CHANCES,) for name in "erfinv erfcinv ndtri logit".split()},
    **{name: (LINE[1:-2, None], LINE[1:-2]) for name in "xlogy xlog1py rel_entr kl_div huber pseudo_huber".split()},
    **{name: (SHAPES[:, None], SHAPES) for name in ("beta", "betaln")},
    **{name: (SHAPES[:, None], LINE) for name in "gammainc gammaincc chdtr chdtrc".split()},
    "stdtr": (SHAPES[:, None], LINE[LINE != 1e-9]),  # where SciPy rounds to a half
    **{name: (SHAPES[:, None], LINE[1:-3]) for name in ("boxcox", "boxcox1p")},
    **{name: (SHAPES[:, None, None], SHAPES[:, None], CHANCES) for name in ("betainc", "betaincc")},
    "gammaincinv": (SHAPES[:, None], CHANCES),
    "betaincinv": (SHAPES[:, None], 2.0, CHANCES),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_values(jit, name):
    function = getattr(special, name)
    check(jit, lambda *args: function(*args), *SPECIAL[name], rtol=2e-12, atol=1e-15 if name[0] == "j" else 1e-300)


@pytest.mark.parametrize("name", SPECIAL)
def test_special_slopes(name):
    function, point = getattr(special, name), np.array([0.15, 0.5, 0.8]) * (-1 if name == "ndtri_exp" else 1)
    parameters = [np.array([0.7, 2.0, 3.5]) + n for n in range(len(SPECIAL[name]) - 1)]
    assert_slopes(lambda *args: function(*args), *parameters, point)


@pytest.mark.parametrize("name", sorted(SPECIAL.keys() - {"gammaincinv", "betaincinv"}))
def test_special_functions_call_no_library(name):
    function = getattr(special, name)
    assert not fusee.jit(lambda *args: function(*args) + 1).lower(*SPECIAL[name]).stats.library_calls


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_special_dtypes(jit, dtype):
    check(jit, lambda x: (special.gammaln(x), special.i1(x), special.xlogy(2, x)), np.arange(1, 9).astype(dtype))


def test_any_other_ufunc_is_a_library_step(jit):
    def f(x):
        return special.jv(2, x * 2) + special.sici(x)[0] + special.erf(x * 1j).imag

    check(jit, f, np.linspace(0.1, 2, 7))
    assert fusee.jit(f).lower(np.ones(3)).stats.library_calls == 3


def test_a_library_ufunc_has_no_derivative():
    with pytest.raises(fusee.UnsupportedError, match="jv"):
        fusee.grad(lambda x: special.jv(2, x).sum())(np.ones(3))


CALLS = {
    "logsumexp": lambda x: special.logsumexp(x),
    "logsumexp_weights": lambda x: special.logsumexp(x, 1, np.arange(7.0), keepdims=True),
    "logsumexp_sign": lambda x: special.logsumexp(x, 0, b=x, return_sign=True)[0],
    "softmax": lambda x: special.softmax(x, axis=1) * special.log_softmax(x, axis=0),
    "polygamma": lambda x: special.polygamma(1, x * x + 1) + special.multigammaln(x * x + 3, 3),
    "fft": lambda x: scipy.fft.ifft(scipy.fft.fft(x, axis=0, workers=2) ** 2, 5).real,
    "rfftn": lambda x: scipy.fft.irfftn(scipy.fft.fftshift(scipy.fft.rfftn(x)) * scipy.fft.rfftfreq(7), x.shape),
    "dct": lambda x: scipy.fft.dct(x) + scipy.fft.idct(x, axis=0) + scipy.fft.dct(x, 3, norm="ortho"),
    "dst": lambda x: scipy.fft.dst(x, norm="ortho") + scipy.fft.idst(x, 3, axis=0) + scipy.fft.dst(x, 3),
    "dctn": lambda x: scipy.fft.idctn(scipy.fft.dctn(x, norm="ortho") ** 2, s=(4, 9), norm="forward"),
    "correlate": lambda x: ndimage.correlate(x, A[:3, :2]) + ndimage.convolve(x, A[:2, :3], mode="wrap"),
    "correlate_traced": lambda x: ndimage.correlate(x, x[:3, :4], mode="constant", cval=2.0, origin=1),
    "correlate1d": lambda x: ndimage.correlate1d(x, [1, 3, -2, 4], 0, mode="mirror") + ndimage.convolve1d(x, x[0, :4]),
    "gaussian": lambda x: (
        ndimage.gaussian_filter(x, 1.5) + ndimage.gaussian_filter(x, (1, 0.6), (1, 2), mode="nearest")
    ),
    "uniform": lambda x: ndimage.uniform_filter(x, (4, 3)) + ndimage.laplace(x),
    "lfilter": lambda x: signal.lfilter(x[0, :3], [2.0, 0.3, 0.1, 0.2], x, axis=0),
    "lfilter_state": lambda x: np.concatenate(signal.lfilter([1, 2], [1, 0.5], x[0], zi=x[1, :1])),
    "lfilter_gain": lambda x: signal.lfilter([2.0], 1, x),
    "convolve": lambda x: signal.convolve(x, x[:4, :3], "same") + signal.correlate(x, x[:2, :4], "same"),
    "convolve_1d": lambda x: signal.convolve(x[0, :4], x[1], "same") + signal.correlate(x[1], x[0, :4], "valid"),
    "fftconvolve": lambda x: (
        signal.fftconvolve(x, x[:4, :3]).sum(1)[:9] + signal.fftconvolve(x, x[:4], "same", 0)[:, 0]
    ),
    "convolve2d": lambda x: signal.convolve2d(x, x[:2, :4], "same", "symm") + signal.correlate2d(x, x[:2, :4], "same"),
    "cdist": lambda x: cdist(x, x[:4] + 1) + cdist(x, x[:4] + 1, "sqeuclidean") + cdist(x, x[:4] + 1, "cosine"),
    "cdist_self": lambda x: cdist(x, x),
    "solve_triangular": lambda x: la.solve_triangular(x[:5, :5] + 4 * np.eye(5), x[4:, :3], trans=1, lower=True),
    "solve_unit": lambda x: la.solve_triangular(x[:5, :5], x[4:, 6], unit_diagonal=True),
    "cho_solve": lambda x: la.cho_solve(la.cho_factor(x.T @ x + np.eye(7)), x.T) + la.cholesky(x.T @ x)[:, :1],
    "solve": lambda x: la.solve(x[:7] + 5 * np.eye(7), x[8]) + la.solve(x.T @ x, x[0], assume_a="pos"),
    "lu_solve": lambda x: la.lu_solve(la.lu_factor(x[:7]), x[8]) + la.lu_solve(la.lu_factor(x[:7]), x[8], 1),
    "lu": lambda x: np.stack(la.lu(x[:7])),
    "solve_banded": lambda x: la.solve_banded((1, 2), x[:4] + [[0], [0], [5], [0]], x[5:].T),
    "expm": lambda x: la.expm(x[:7] * 0.01) + la.expm(x[:7] * 2),
    "inv": lambda x: la.inv(x[:7]) * la.det(x[:7]) + la.norm(x) + la.block_diag(x[:3, :4], x[:4, :3]),
    "spectra": lambda x: la.eigvalsh(x.T @ x) + la.svd(x, compute_uv=False),
    "eigh": lambda x: np.vstack([*la.eigh(x[:7]), *la.eigh(x[:7], lower=False, driver="evx")]),
    "eigh_pencil": lambda x: np.vstack([*la.eigh(x[:5, :5], SPD + x[4:, 2:] / 9), la.eigvalsh(x[:5, :5], SPD)]),
    "eigh_subset": lambda x: np.vstack(la.eigh(x[:5, :5], SPD + x[4:, 2:] / 9, subset_by_index=(1, 2))),
    "qr": lambda x: np.vstack([*la.qr(x, mode="economic"), *la.qr(x, mode="r"), *la.qr(x[:7])]),
    "least_squares": lambda x: la.lstsq(x, x[:, 0] ** 2)[0] * la.lstsq(x, x[:, 1] ** 2)[1] + la.pinv(x, atol=1e-9).T,
    "toeplitz": lambda x: la.toeplitz(x[:, 0], x[1]) @ la.toeplitz(x[2]),
    "mvn": lambda x: stats.multivariate_normal.logpdf(x[:, :5], x[0, :5], SPD + np.outer(x[1, :5], x[1, :5])),
    "frozen": lambda x: stats.norm(x[0], 2).logpdf(x) + stats.t(3).cdf(x) + stats.gamma(a=2, scale=x * x + 1).pdf(1),
    "frozen_mvn": lambda x: stats.multivariate_normal(np.ones(5), SPD).pdf(x[:, :5]),
}


@pytest.mark.parametrize("name", CALLS)
def test_calls(jit, name):
    check(jit, CALLS[name], IMAGE, rtol=1e-10, atol=1e-12)


GROUPS = {
    "special": (lambda x: tuple(getattr(special, name)(x) for name in ON_THE_LINE), LINE),
    "inverses": (lambda p: (special.ndtri(p), special.erfinv(p), special.gammainc(2.5, p)), CHANCES),
    "filters": (
        lambda x: tuple(CALLS[name](x) for name in ("logsumexp", "dct", "gaussian", "lfilter", "cdist")),
        IMAGE,
    ),
    "solves": (lambda x: tuple(CALLS[name](x) for name in ("cho_solve", "lu_solve", "solve_banded", "expm")), IMAGE),
    "factors": (lambda x: tuple(CALLS[name](x) for name in ("eigh_subset", "qr", "least_squares", "toeplitz")), IMAGE),
    "sparse": (lambda m: (m @ IMAGE.T, m.T @ IMAGE[:, 0]), scipy.sparse.csr_array(IMAGE * (IMAGE > 0))),
}


@pytest.mark.parametrize("name", GROUPS)
@pytest.mark.parametrize("generator", ["c", "triton-interpreter"])
def test_generated_code(generator, name):
    check(functools.partial(fusee.jit, backend=generator), *GROUPS[name], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", CALLS)
def test_slopes(name):
    assert_slopes(CALLS[name], IMAGE)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_filters_keep_the_dtype(jit, dtype):
    check(
        jit,
        lambda x: (ndimage.gaussian_filter(x, 1.0), ndimage.correlate(x, np.ones((2, 2)))),
        sample(9, 7, dtype=dtype),
    )


def test_a_zero_weight_spreads_no_nan(jit):
    def f(x, traced):
        return tuple(ndimage.correlate(x, weights) for weights in (np.eye(3), np.eye(9), np.zeros((2, 2)), traced))

    check(jit, f, np.where(IMAGE == IMAGE[1, 2], np.nan, IMAGE), np.eye(2), atol=1e-14)


def eigenproblems(x):
    a, b = x[:5, :5], x[4:, 2:] / 99 + SPD.astype(np.float32)  # neither is Hermitian, so the triangle matters
    return (
        *la.eigh(a),
        *la.eigh(a, lower=False, subset_by_index=[3, 4]),
        *la.eigh(np.stack([a, a.T])),
        *map(np.abs, la.eigh(a, driver="evd")),  # a GPU's library chooses its own signs
        *la.eigh(a, b),
        *la.eigh(a, b, lower=False),
        la.eigh(a, eigvals_only=True),
        la.eigvalsh(a, b, lower=False, subset_by_index=(0, 1)),
    )


def factors(x):
    """Singular vectors' signs, and the basis that completes them, are the library's choice."""
    (u, s, vh), (tall, values, wide) = la.svd(x), la.svd(x.T, False, True, False, False)
    return (
        *(part for mode in ("full", "economic", "r") for a in (x, x.T) for part in la.qr(a, mode=mode)),
        la.qr(np.stack([x, x[::-1]]), mode="r"),
        *(abs(u[:, :7]), s, abs(vh), u[:, :7] @ vh, u @ u.conj().T),
        *(abs(tall), values, abs(wide), tall @ wide),
        la.svd(x, compute_uv=False, lapack_driver="gesvd"),
    )


def fits(x):
    return (
        *la.lstsq(x[:, :4], x[:, 4]),
        *la.lstsq(x[:, :4], x[:, 4:]),
        *(part.real for part in la.lstsq(x[:, :4], x[:, 4:], 0.7)),  # SciPy's empty residues are complex
        *la.lstsq(x[:4], x[5, :4]),
        *la.pinv(x, return_rank=True),
        *la.pinv(x.T, atol=1.0, rtol=0.25, return_rank=True),
        la.pinv(np.stack([x, 0 * x]), atol=2.0),
    )


def diagonals(x):
    pairs = (x[0], None), (x[:, 0], [1.5, 2]), (x[0, 0], x[1]), (x[:2], x[2, :3]), (x[0, :0], x[1]), (x[0], x[1, :0])
    return tuple(la.toeplitz(*pair) for pair in pairs)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.float32, np.int16])
@pytest.mark.parametrize("function", [eigenproblems, factors, fits, diagonals])
def test_linalg_options(jit, function, dtype):
    x = (IMAGE + 1j * IMAGE[::-1, ::-1] if dtype is np.complex128 else IMAGE * (3 if dtype is np.int16 else 1)).astype(
        dtype
    )
    tolerance = 1e-11 if x.itemsize >= 8 else 2e-5
    check(jit, function, x, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("backend", ["numpy", "c", "triton-interpreter"])
@pytest.mark.parametrize("x", [IMAGE, IMAGE + 1j * IMAGE[::-1, ::-1]], ids=["real", "complex"])
def test_on_the_host_vectors_have_scipys_signs(jit, x):
    def f(x):
        eigenpairs = *la.eigh(x[:5, :5], driver="evd"), *la.eigh(x[:7], lower=False, driver="evd")
        return *eigenpairs, *la.svd(x), *la.svd(x.T, False, True, False, False)

    check(jit, f, x, rtol=1e-11, atol=1e-12)


def test_a_negative_cut_off_goes_as_in_the_installed_scipy(jit):
    def rank(a, b):
        return la.lstsq(a, b, -1)[2]

    eps = np.finfo(float).eps
    check_calls(lambda: (rank, [(np.diag([1, 1e-3, 7 * eps, 1.5 * eps, 0.7 * eps, 0.3 * eps]), np.ones(6))]), jit)


def test_the_cut_offs_are_scipys(jit):
    def f(a, b):
        ranks = [la.lstsq(a, b, cond)[2] for cond in (None, 0, 1e-5)]
        return *ranks, *(la.pinv(a, return_rank=True, **each)[1] for each in ({}, {"atol": 1e-30}, {"rtol": 0}))

    for dtype in np.float32, np.float64:
        eps = np.finfo(dtype).eps
        check(jit, f, np.diag([1, 1e-3, 7 * eps, 1.5 * eps, 0.7 * eps, 0.3 * eps]).astype(dtype), np.ones(6, dtype))


def test_a_deficient_fit_to_a_vector_has_a_nan_for_its_residue(jit):
    a = IMAGE * (np.arange(7) > 0)
    solution, residue, rank, _ = map(np.asarray, jit(lambda a, b: la.lstsq(a, b))(a, IMAGE[:, 0]))
    assert_same(solution, la.lstsq(a, IMAGE[:, 0])[0], atol=1e-12)
    assert rank == 6 and np.isnan(residue)


@pytest.mark.parametrize(
    "function, error, words",
    [
        (lambda x: la.eigh(x, subset_by_value=(0, 1)), fusee.UnsupportedError, "eigh with subset_by_value"),
        (lambda x: la.eigvalsh(x, x, type=2), fusee.UnsupportedError, "eigvalsh with type=2"),
        (lambda x: la.eigh(x, driver="gvd"), fusee.UnsupportedError, "driver='gvd'"),
        (lambda x: la.qr(x, pivoting=True), fusee.UnsupportedError, "qr with pivoting"),
        (lambda x: la.qr(x, mode="raw"), fusee.UnsupportedError, "mode='raw'"),
        (lambda x: la.svd(x, lapack_driver="gesvd"), fusee.UnsupportedError, "gesvd"),
        (lambda x: la.lstsq(x, x, lapack_driver="gelsy"), fusee.UnsupportedError, "gelsy"),
        (lambda x: la.lstsq(x[None], x), fusee.UnsupportedError, "a stack"),
        (lambda x: la.eigh(x, subset_by_index=(1, 5)), ValueError, "from 0 to 4"),
        (lambda x: la.eigh(x, x[:2, :2]), ValueError, "don't match"),
        (lambda x: la.eigh(x, -x), np.linalg.LinAlgError, "positive definite"),
        (lambda x: la.lstsq(x, x[:2]), ValueError, "incompatible"),
        (lambda x: la.qr(x[0]), ValueError, "expected a matrix"),
        (lambda x: la.pinv(x, atol=-1), ValueError, "must be positive"),
    ],
)
def test_linalg_refusals(function, error, words):
    with pytest.raises(error, match=words):
        fusee.jit(function, backend="numpy")(SPD)


def test_a_selection_goes_to_scipy(jit):
    check(jit, lambda x: (special.logsumexp(x[x > 0]), stats.norm.logpdf(x[x > 0]).sum()), IMAGE)


def test_errors_are_scipys(jit):
    with pytest.raises(np.linalg.LinAlgError):
        np.asarray(jit(lambda a: la.solve_triangular(a, a[0]))(np.zeros((3, 3))))
    with pytest.raises(ValueError, match="infs or NaNs"):
        np.asarray(jit(lambda a: la.cholesky(a))(np.full((3, 3), np.inf)))


@pytest.mark.parametrize("function", [lambda x: la.sqrtm(x), lambda x: cdist(x, x, "canberra")])
def test_a_refusal_names_pure_callback(function):
    with pytest.raises(fusee.FuseeError, match="pure_callback"):
        fusee.jit(function)(SPD)


DISTRIBUTIONS = {
    **dict.fromkeys("norm uniform expon laplace logistic cauchy".split(), ()),
    **dict.fromkeys("lognorm gamma invgamma chi2 t weibull_min poisson".split(), (2.5,)),
    **{"beta": (2.5, 1.5), "bernoulli": (0.3,), "binom": (9.0, 0.3), "nbinom": (2.5, 0.3)},
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions(jit, name):
    family = getattr(stats, name)
    is_discrete = isinstance(family, stats.rv_discrete)
    methods = ["pmf", "logpmf", "cdf", "sf"] if is_discrete else ["pdf", "logpdf", "cdf", "sf"]
    options = {"loc": -1} if is_discrete else {"loc": -1, "scale": 2.5}

    def f(x, *shapes):
        return tuple(getattr(family, method)(x, *shapes, **options) for method in methods)

    shapes = [np.array([[shape], [-1]]) for shape in DISTRIBUTIONS[name]]
    check(jit, f, np.delete(LINE, [0, -2]), *shapes, rtol=1e-11, atol=1e-300)


@pytest.mark.parametrize("name", sorted(DISTRIBUTIONS.keys() - {"poisson", "bernoulli", "binom", "nbinom"}))
def test_distribution_slopes(name):
    family, arguments = getattr(stats, name), map(np.array, [[0.4, 0.9], *DISTRIBUTIONS[name], 0.1, 1.3])
    assert_slopes(lambda *args: family.logpdf(*args) + family.cdf(*args), *arguments)


def sparse(form):
    return getattr(scipy.sparse, form)(np.where(abs(IMAGE) > 0.8, IMAGE, 0) * (np.arange(9) % 4 > 0)[:, None])


@pytest.mark.parametrize("form", ["csr_array", "csc_array", "coo_array", "csr_matrix"])
def test_sparse_products(jit, form):
    matrix = sparse(form)

    def f(m, x):
        return m @ x[0], matrix.T @ x, x.T @ m, (2 * m).dot(x.T), m.toarray(), m.diagonal(), m.shape[0] + x

    check(jit, f, matrix, IMAGE, atol=1e-14)
    assert_slopes(lambda x: (matrix @ np.sin(x.T)) ** 2, IMAGE)


@pytest.mark.parametrize("form", ["csr_array", "csc_matrix", "coo_array"])
def test_a_sparse_matrix_has_scipys_attributes(jit, form):
    matrix = sparse(form)
    names = [name for name in vars(matrix) if name[0] != "_"] + ["tocsr", "coords", "indptr", "missing"]
    check(jit, lambda x: x + np.array([hasattr(matrix, name) for name in names]), np.zeros(1))


def test_a_sparse_global_is_live(jit):
    matrix = sparse("csr_array")
    f = jit(lambda x: matrix @ x)
    f(IMAGE[0])
    matrix.data *= 2
    assert_same(f(IMAGE[0]), matrix @ IMAGE[0])
    assert f.cache_info().misses == 1


def test_the_gradient_of_a_sparse_matrixs_values():
    matrix = sparse("csr_array")

    def f(data, x):
        return np.tanh(scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape) @ x)

    assert_slopes(f, matrix.data, IMAGE[0])
    with pytest.raises(TypeError, match="csr_array can't be differentiated. Pass its data"):
        fusee.grad(lambda m: (m @ IMAGE[0]).sum())(matrix)


def test_sparse_matrices_combine_as_constants(jit):
    matrix = sparse("csr_array")
    check(
        jit,
        lambda x: (
            (matrix.T @ matrix + scipy.sparse.eye(7)) @ x
            + x @ scipy.sparse.eye(7)
            + scipy.sparse.eye(7).dot(x)
            + matrix.sum(axis=0)
        ),
        IMAGE[0],
    )


def test_a_sparse_global_goes_to_other_functions_as_a_constant(jit):
    square = scipy.sparse.csr_array(SPD)

    def f(x):
        solved = scipy.sparse.linalg.spsolve(square, np.ones(5))
        return x * scipy.sparse.linalg.norm(square) + solved + scipy.sparse.kron(square, square).sum()

    check(jit, f, SPD[0])


@pytest.mark.parametrize("switch", ["0", "1"])
def test_with_and_without_the_array_api(switch):
    program = """if True:
        import numpy as np, fusee
        from scipy import fft, linalg, ndimage, special, stats
        def f(x):
            y = special.logsumexp(x) + special.erf(x) + special.gammaln(x) + special.softmax(x) + special.k0(x)
            return y + stats.norm.cdf(x) + fft.fft(x).real + ndimage.gaussian_filter(x, 1) + linalg.expm(np.diag(x))[0]
        x = np.linspace(0.1, 2, 5)
        np.testing.assert_allclose(fusee.jit(f)(x), f(x))
    """
    environment = {key: value for key, value in os.environ.items() if key != "SCIPY_ARRAY_API"}
    environment |= {"SCIPY_ARRAY_API": switch} if switch == "1" else {}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)

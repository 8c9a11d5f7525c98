"""cuFFT, cuBLAS, cuSOLVER and CUDA graphs, on several streams and threads and at the edges of their range."""

import functools
import threading

import numpy as np
import pytest
from numpy import linalg as la
from oracle import assert_same, check, sample

import fusee
from fusee.runtime import graphs

gpu = pytest.mark.gpu


def up(x):
    return fusee.device_put(x, "cuda")


def behind_one_gate(cupy, stall, streams):
    """What is queued on `streams` from now on starts together."""
    gate = cupy.cuda.Stream(non_blocking=True)
    stall(gate)
    opened = gate.record()
    for stream in streams:
        cupy.cuda.Stream.from_external(stream).wait_event(opened)


@gpu
@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (np.fft.fft, (100_003,), np.complex64),
        (np.fft.fft, (1 << 18,), np.complex64),
        (np.fft.rfft2, (1031, 257), np.float32),
        (np.sort, (200_000,), np.float32),
        (lambda x: x.T @ x, (300_000, 24), np.float32),  # cuBLAS splits the sum, through its workspace
        (lambda x: la.slogdet(x)[1], (300, 300), np.float64),
    ],
    ids=["prime fft", "fft", "rfft2", "sort", "matmul", "slogdet"],
)
def test_library_calls_on_two_streams(cupy, stall, function, shape, dtype):
    f, streams = fusee.jit(lambda x: function(x)), [fusee.Stream(), fusee.Stream()]
    inputs = [up(sample(*shape, dtype=dtype, seed=seed)) for seed in range(2)]
    expected = [np.asarray(f(x)) for x in inputs]
    for stream, x in zip(streams, inputs):
        with stream:
            [f(x).block_until_ready() for _ in range(3)]
    behind_one_gate(cupy, stall, streams)
    results = []
    for _ in range(8):
        for stream, x, want in zip(streams, inputs, expected):
            with stream:
                results.append((f(x), want))
    for got, want in results:
        assert_same(got, want, atol=1e-5 * np.abs(want).max())


@gpu
def test_an_fft_shares_no_plan_with_the_users_cupy(cupy, stall):
    x, y = (sample(100_003, dtype=np.complex64, seed=seed) for seed in range(2))
    f, ours, theirs = fusee.jit(lambda x: np.fft.fft(x)), fusee.Stream(), cupy.cuda.Stream(non_blocking=True)
    x_there, y_there, results = up(x), cupy.asarray(y), []
    for trip in range(12):
        if trip == 2:
            behind_one_gate(cupy, stall, [ours, theirs])
        with ours:
            results.append((f(x_there), x))
        with theirs:
            results.append((cupy.fft.fft(y_there), y))
    fusee.synchronize()
    for got, given in results:
        assert_same(fusee.asarray(got), np.fft.fft(given), atol=0.01)


def test_float32_linalg_is_computed_in_double(jit):
    hilbert = (1 / (np.arange(7)[:, None] + np.arange(7) + 1)).astype(np.float32)
    nearly_singular = np.array([[3, 1], [1, 1 / 3]], np.float32)
    for function in (la.inv, la.det, la.svdvals, la.eigvalsh, lambda a: la.solve(a, a[0, ::-1])):
        for x in (hilbert, nearly_singular, hilbert.astype(np.complex64)):
            assert_same(jit(lambda a, f=function: f(a))(x), function(x), rtol=1e-5)
    assert_same(jit(la.inv)(np.stack([hilbert] * 3)), la.inv(np.stack([hilbert] * 3)), rtol=1e-5)


def outcome(f, x):
    try:
        with np.errstate(all="ignore"):
            results = f(x)
            return [np.asarray(result) for result in (results if isinstance(results, tuple) else [results])]
    except la.LinAlgError as error:
        return error.args[0]


LINALG = {
    **{name: getattr(la, name) for name in "svdvals eigvalsh cholesky inv det slogdet".split()},
    "eigvals": lambda a: np.sort(la.eigvals(a + 0j).real),
    "eigh": lambda a: la.eigh(a)[0],
    "qr": lambda a: abs(la.qr(a)[1]),
    "solve": lambda a: la.solve(a, np.ones(4)),
}


@pytest.mark.parametrize("name", LINALG)
@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=gpu)])
def test_linalg_of_nans_infinities_and_singular_matrices_is_numpys(jit, name):
    f = jit(lambda a: LINALG[name](a))
    for shape in [(4, 4), (3, 4, 4)]:
        for place, value in [((1, 0), np.nan), ((0, 1), np.nan), ((3, 3), np.inf), (..., 0)]:
            x = np.broadcast_to(np.eye(4) * 2 + 0.1, shape).copy()
            x.reshape(-1, 4, 4)[-1][place] = value
            got, want = outcome(f, x), outcome(LINALG[name], x)
            assert type(got) is type(want), (shape, place, got, want)
            if isinstance(want, str):
                assert got == want
            else:
                [assert_same(a, b, rtol=1e-9, atol=1e-12) for a, b in zip(got, want, strict=True)]


@gpu
def test_products_with_sizes_past_int32(cupy):
    x = cupy.zeros(2**31 + 16, np.float32)
    x[:3] = x[-3:] = 1
    assert np.asarray(fusee.jit(lambda x: x[None, :] @ x[:, None])(x)).item() == 6
    far_apart = cupy.lib.stride_tricks.as_strided(x, (2, 8), (4 * (2**31 + 8), 4))
    assert_same(fusee.jit(lambda a: a @ a.T)(far_apart), np.eye(2, dtype=np.float32) * 3)


def smoothing(steps):
    return fusee.jit(lambda u: fusee.fori_loop(0, steps, lambda i, u: (np.roll(u, 1) + np.roll(u, -1)) / 2, u))


def replays(f):
    ((program,),) = f._programs.values()
    return sum(replayer.replays for replayer in program.executable.steps.replayers.values())


def while_repeating(disturb, work):
    """Runs `work` while short threads do `disturb`, and raises what either does."""
    done, errors = threading.Event(), []

    def guarded():
        try:
            disturb()
        except Exception as error:
            errors.append(error)

    def churn():
        while not done.is_set():
            thread = threading.Thread(target=guarded)
            thread.start(), thread.join()

    churning = threading.Thread(target=churn)
    churning.start()
    try:
        work()
    finally:
        done.set(), churning.join()
    assert not errors


@gpu
@pytest.mark.parametrize("other", ["fusee.synchronize", "deviceSynchronize", "matmul", "inv"])
def test_building_a_graph_neither_suffers_from_other_threads_nor_harms_them(cupy, other):
    x, eye = up(np.ones(1 << 12, np.float32)), up(np.eye(64, dtype=np.float32))
    disturb = {
        "fusee.synchronize": fusee.synchronize,
        "deviceSynchronize": cupy.cuda.runtime.deviceSynchronize,
        "matmul": lambda: assert_same(eye @ eye, np.eye(64, dtype=np.float32)),
        "inv": lambda: assert_same(la.inv(eye), np.eye(64, dtype=np.float32), atol=1e-9),
    }[other]
    disturb()
    functions = [smoothing(2000 + n) for n in range(3)]
    while_repeating(disturb, lambda: [assert_same(f(x), np.asarray(x)) for f in functions for _ in range(8)])
    assert all(map(replays, functions))


@gpu
def test_a_kernel_that_starts_early_waits_for_the_one_before():
    def f(x):
        return (x[::-1] + x.sum() % 7).T.copy()

    compiled, want = fusee.jit(f), np.arange(3000 * 3000).reshape(3000, 3000)
    got = functools.reduce(lambda x, _: compiled(x), range(12), up(want))
    assert_same(got, functools.reduce(lambda x, _: f(x), range(12), want))


@gpu
def test_a_graph_that_cannot_be_built_is_no_error(monkeypatch):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(graphs, "_Graph", refuse)
    f, x = smoothing(30), up(np.ones(640))
    for _ in range(20):
        assert_same(f(x), np.ones(640))
    ((program,),) = f._programs.values()
    assert [(each.builds, each.replays) for each in program.executable.steps.replayers.values()] == [
        (graphs.MOST_GRAPHS, 0)
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_triangular_solves_of_any_layout(jit, dtype):
    linalg = pytest.importorskip("scipy.linalg")

    def f(a, b):
        rights = b[0], b[0, :, 0], b[0, ::-1], b.transpose(2, 1, 0)[0], b[0, :, :2]
        cases = [(m, lower, trans) for m in (a, a.T) for lower in (True, False) for trans in "NT"]
        single = [linalg.solve_triangular(m, x, trans, lower) for m, lower, trans in cases for x in rights]
        return *single, linalg.solve_triangular(a, b, lower=True), linalg.solve_triangular(np.stack([a, a.T]), b[0])

    check(jit, f, sample(40, 40, dtype=dtype) / 40 + np.eye(40, dtype=dtype), sample(3, 40, 5, dtype=dtype), atol=1e-5)

"""What fuses, what is stored, and what is free."""

import numpy as np
import pytest
from oracle import check, sample

import fusee


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def group_norm(x):
    groups = x.reshape(len(x), 4, -1)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + 1)
    return normal.reshape(x.shape) * x[0, :, :1]


def boundary(x):
    out = np.zeros_like(x)
    out[:, 1:-1] = x[:, 2:] - x[:, :-2]
    out[:, 0] = 1
    return out * 2


ONE_KERNEL = {
    "chain": lambda x: np.tanh(x * 2 + 1) / (1 + x * x),
    "views": lambda x: x.T[::-1, 1:].reshape(-1) + 1,
    "gather": lambda x: np.exp(x * 2)[np.array([1, 0, 1]), :, 2:] + 1,
    "padding": lambda x: np.pad(x * 2, 1) + np.roll(np.pad(x, 1), 1, 1),
    "producer and consumer": lambda x: np.sqrt((x * x).sum(1)) + 1,
    "siblings": lambda x: (x.sum(2), (x * x).max(2), x + 1),
    "several results": lambda x: (np.exp(x), np.exp(x) + 1, np.exp(x).sum(0)),
    "softmax": softmax,
    "softmax on a middle axis": lambda x: softmax(x, 1),
    "softmax on a tiny axis": lambda x: softmax(x[..., :3]),
    "layer norm": lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1) * x[0, 0],
    "group norm": group_norm,
    "nearest of all pairs": lambda x: ((x.reshape(-1, 10)[:, None] - x[0].reshape(-1, 10)) ** 2).sum(-1).min(1),
    "argmax": lambda x: x.argmax(1),
    "boundary": boundary,
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_and_no_temporary(name, lower):
    stats = lower(ONE_KERNEL[name], sample(6, 8, 20)).stats
    assert (stats.kernels, stats.temp_bytes) == (1, 0)


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_fused_results(name, jit):
    check(jit, ONE_KERNEL[name], sample(6, 8, 20))


def test_a_split_leaves_long_rows_whole(lower):
    assert "x 7000" in lower(lambda u: (u[1:, :-1] * u[:-1, 1:]).sum(), np.zeros((5001, 7001), "f4")).explain()


@pytest.mark.parametrize("key", [lambda i: i, lambda i: slice(i, i + 2)], ids=["a row", "a slice"])
def test_adding_to_what_an_argument_picks_writes_it_once(jit, key):
    def f(x, i):
        x[key(i)] += 1
        x[key(i + 1)] = x[key(i)]

    check(jit, f, sample(6, 4), 2)
    assert fusee.jit(f).lower(sample(6, 4), 2).ir.count("= update") == 2


def test_a_long_reduction_is_split(lower):
    lowered = lower(lambda x: (x * x).sum(), sample(2_000_000))
    assert lowered.stats.kernels == 2 and "split" in lowered.explain()


def test_a_costly_value_is_stored_and_a_cheap_one_recomputed(lower):
    x, row = sample(300, 200), sample(200)
    costly = lower(lambda x, row: x * np.exp(np.sin(row)), x, row)
    assert (costly.stats.kernels, costly.stats.temp_bytes) == (2, 832)
    assert "stored because it is costly" in costly.explain()
    assert lower(lambda x, row: x * (row + 1), x, row).stats.kernels == 1

    def stencil(function):
        return lower(lambda x: (lambda y: y[2:] + y[1:-1] + y[:-2])(function(x)), x).stats.kernels

    assert (stencil(np.exp), stencil(np.negative)) == (2, 1)


def test_buffers_are_reused_by_lifetime(lower):
    def f(x):
        for _ in range(10):
            x = np.tanh(x @ x)
        return x

    stats = lower(f, sample(64, 64)).stats
    assert (stats.library_calls, stats.distinct_kernels, stats.temp_bytes) == (10, 1, 2 * 64 * 64 * 4)


def between_matmuls(x, w):
    scores = x @ w
    return softmax(scores) @ w, (scores + 1).T @ x, np.maximum(x @ x, 0) @ w


def test_a_kernel_overwrites_the_large_temporary_that_it_reads_last(lower):
    x = sample(1024, 1024, dtype=np.float64)  # for the library
    assert lower(lambda x: softmax(x @ x) @ x, x).stats.temp_bytes == x.nbytes
    assert lower(lambda x: np.tanh((x @ x)[::-1]) @ x, x).stats.temp_bytes == 2 * x.nbytes


def test_overwritten_temporaries_are_right(jit):
    check(
        jit,
        between_matmuls,
        np.round(sample(190, 190, dtype=np.float64)),
        sample(190, 190, dtype=np.float64),
        atol=1e-12,
    )


def test_an_update_costs_only_what_it_writes(lower):
    def swap_rows(x):
        saved = x[0].copy()
        x[0] = x[7]
        x[7, 1:] = saved[:-1] + x[7, :-1]

    lowered = lower(swap_rows, sample(500, 400))
    assert lowered.stats.temp_bytes <= 2 * 1600 and "500" not in lowered.explain().replace(",", "")


FREE_VIEWS = {
    "reshaped": lambda a, b: (a @ b).reshape(2, -1, 4),
    "transposed": lambda a, b: (a @ b).T,
    "new axis": lambda a, b: (a @ b)[:, None].swapaxes(0, 2),
    "sliced": lambda a, b: (a @ b)[1:, ::2],
    "two views": lambda a, b: (lambda c: (c.ravel(), c.T))(a @ b),
    "same dtype": lambda a, b: (a @ b).astype(a.dtype).reshape(-1),
    "used again": lambda a, b: (a @ b).T @ (a @ b).reshape(2, 3, 8)[:, :, :4].reshape(6, 4),
    "heads": lambda a, b: (lambda q: q @ q.mT)((a @ b).reshape(6, 2, 4).transpose(1, 0, 2)),
    "transposed operands": lambda a, b: b.T @ a.T,
    "sliced operands": lambda a, b: a[::2, 1:4] @ b[2:5, 3:],
    "copied transpose": lambda a, b: (a @ b).T.copy(),
    "gradient of a transposed weight": lambda a, b: fusee.vjp(lambda w: a @ w.T, b.T)[1](a @ b)[0],
    "vector": lambda a, b: (a @ b[:, 1])[None],
}


@pytest.mark.parametrize("name", FREE_VIEWS)
def test_views_around_a_matmul_are_free(name, lower):
    stats = lower(FREE_VIEWS[name], sample(6, 5), sample(5, 8)).stats
    assert (stats.kernels, stats.copies) == (0, 0) and stats.library_calls


@pytest.mark.parametrize("name", FREE_VIEWS)
def test_free_views_are_right(name, jit):
    def f(a, b):
        results = FREE_VIEWS[name](a, b)
        return results[1] if name == "two views" else results

    check(jit, f, np.round(sample(6, 5)), np.round(sample(5, 8)), atol=1e-30)


def test_no_kernel_stores_back_what_it_loaded(lower):
    def f(x):
        x[1:] = x[1:].copy()
        x.T[...] = (x * 1).T
        x[0] += -0.0

    assert lower(f, sample(4, 5)).stats.kernels == 0


def recurrence(a):
    out = np.zeros_like(a)
    for i in range(1, len(a)):
        out[i] = 0.5 * out[i - 1] + a[i]
    return out


def forcing(u):
    for step in range(len(u)):
        u[0, 1:-1] += 0.25 * (u[0, 2:] - u[0, :-2]) + np.sin(step * 0.1)
    return u[0] * 1


def triangular_solve(a):
    x = np.zeros(len(a))
    for i in range(len(a)):
        x[i] = (a[i, -1] - a[i, :i] @ x[:i]) / (a[i, i] + 99)
    return x


def elimination(a):
    a += 99 * np.eye(len(a))
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, k + 1 :]


def chain(x):
    for step in range(len(x)):
        x = x * 0.5 + step
    return x


LOOPS = [recurrence, forcing, triangular_solve, elimination, chain]


@pytest.mark.parametrize("function", LOOPS)
def test_iterations_share_kernels(function, lower):
    assert lower(function, sample(300, 300, dtype=np.float64)).stats.distinct_kernels <= 10


@pytest.mark.parametrize("function", LOOPS)
def test_shared_kernels_are_right(function, jit):
    check(jit, function, sample(24, 24, dtype=np.float64), atol=1e-14)


def test_lowering_shows_the_users_lines_and_names():
    lowered = fusee.jit(softmax).lower(sample(4, 9))
    for text in (lowered.source, lowered.explain()):
        assert "e = np.exp(x - x.max(axis, keepdims=True))" in text
    assert "x_ptr" in lowered.source and "144 bytes" in lowered.explain() and "test_plan.py" in lowered.ir


def test_a_double_loop_over_single_elements_shares_its_kernels():
    def gauss_seidel(u):
        for i in range(1, len(u) - 1):
            for j in range(1, len(u) - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])

    assert fusee.jit(gauss_seidel).lower(sample(27, 27)).stats.distinct_kernels <= 4
    check(fusee.jit, gauss_seidel, sample(27, 27), rtol=0)

"""Arrays and lists whose lengths depend on data."""

import random

import numpy as np
import pytest
from oracle import assert_same, assert_same_tree, check, check_calls, check_story, sample

import fusee

N = 37
LEVELS = [-9, 0.3, 1.7, 9]  # from all to none


def inputs(level, n=N):
    x = sample(n, dtype="f8")
    return x, x > level, np.abs(sample(n, dtype="i8")) % 7, sample(n, 6, dtype="f8")


USES = """
x[m], a[m], a.T[:, m], a[m, 2], a[m, 1:4], a[a > x[:, None]], a[m][:, ::-1], a[m, k[m] % 6], x[m][x[m] < 1]
x[m].size, a[m].shape, x[m].sum(), x[m].mean(), a[m].std(0), a[m].max(1), np.exp(a[m]).sum(0)
x[m][0], x[m][-1]
x[m].max(), x[m].argmin()
x[m][1:] - x[m][:-1], x[m] * k[m], np.where(x[m] > 1, x[m], 0), np.sort(x[m]), np.cumsum(x[m]), np.median(x[m])
x[m] + x[~m]
x[m] + x
np.nonzero(m)[0], *np.nonzero(a > x[:, None]), np.argwhere(a > 1), np.where(m)[0], np.flatnonzero(x[m] > 1)
np.compress(m, a, 0), np.compress(m[:9], x), np.extract(m, k), np.take(a, np.flatnonzero(m), 0)
np.unique(k), np.unique(x[m]), *np.unique(k[m], True, True, True), *np.unique(a.round(), return_inverse=True)
*np.unique_all(k), *np.unique_counts(k[m]), *np.unique_inverse(k), np.unique(np.where(m, np.nan, k))
*np.unique(a[:, :2].round(), True, True, True, axis=0)
np.union1d(k[m], k[:3]), np.setdiff1d(k, k[m]), np.setxor1d(k[m], k[:9])
*np.intersect1d(k[m], k[5:], return_indices=True)
np.isin(k, k[m]), np.isin(k[m], k[:4], invert=True), np.searchsorted(np.arange(7), k[m])
np.interp(x[m], [0, 1], [2, 3])
np.trim_zeros(x * m), np.trim_zeros(x * m, "f"), np.trim_zeros(x * m, "b")
np.bincount(k[m]), np.bincount(k[m], minlength=7), np.bincount(k, x), np.bincount(k, minlength=m.sum())
np.repeat(x, k * m), np.repeat(a, k, 0), np.repeat(x[m], 2), np.repeat(x[:3], m.sum()), np.repeat(k[m], k[m])
np.delete(x, m), np.delete(x, k), np.delete(a, k[0], 0), np.delete(x, np.flatnonzero(m)), np.insert(x, k[1], 5)
*np.split(x, np.sort(k[:3])), *np.split(x[m], [2, 5])
np.arange(m.sum()), np.arange(k[0], 40 * k[1], 3), np.arange(x[0], 3, 0.25), np.arange(k[2] * 3000.0)
np.zeros(m.sum()), np.ones((k[0], 2), int), np.full(k[1] + 1, x[0]), x[: m.sum()]
np.add.reduceat(x, k[:5]), np.maximum.reduceat(a, np.flatnonzero(m)), np.add.reduceat(m, [0, 4, 2])
np.concatenate([x[m], x[:2], x[~m]]), np.vstack([a[m], a[0]]), np.stack([x[m], k[m]], 1), np.append(x[m], 1)
np.r_[x[m], 1, k[:2]], np.r_[k[m], 2], np.c_[x[m], a[m]]
np.linspace(0, 1, m.sum()), np.linspace(x[0], 3, x[m].size, False), np.insert(x, 0, 0), np.insert(a, -2, 7, 1)
np.pad(x[m], (0, -m.sum() % 4)), np.pad(a[m], 1, constant_values=3), np.pad(x, k[0])
a[np.ix_(m, a[0] > 0)], a[np.ix_(k[m], [1, 0])]
x[:0][np.flatnonzero(m) * 0]
np.column_stack([x[m], a[m]]), a[m].ravel(), x[m].reshape(-1, 1), a[m].reshape(-1, 3), a[m].reshape(m.sum(), 2, -1)
x[m].reshape(-1, 2)
a[m] @ a[:6], a[m].T @ a[m], a[:3] @ a[m].T, a[m] @ x[:6], x[m] @ a[m], a[m] @ a[~m].T
np.average(x[m], weights=k[m] + 1)
np.nanmean(a[m], 0), np.nansum(x[m]), np.linalg.norm(a[m], axis=1), np.count_nonzero(k[m])
np.percentile(x[m], [10, 50]), np.roll(a[m], 2, 0), np.histogram(x[m], 3, (0, 2))[0], np.convolve(x[m], x[:2])
"""


def function_of(expression):
    return eval(f"lambda x, m, k, a: ({expression},)", {"np": np})


def each_density(jit, function):
    """Besides the first program, only a length that outgrows its room may compile one."""
    compiled = jit(function)
    check_calls(lambda: (function, list(map(inputs, LEVELS))), lambda _: compiled, rtol=1e-12, atol=1e-12)
    assert compiled.cache_info().misses <= 2


@pytest.mark.parametrize("expression", USES.strip().splitlines())
def test_a_use_of_a_selection(jit, expression):
    each_density(jit, function_of(expression))


@pytest.mark.parametrize("expression", USES.strip().splitlines())
def test_a_use_of_a_selection_keeps_sizes_general(expression):
    function = function_of(expression)
    compiled = fusee.jit(function, backend="numpy")
    check_calls(lambda: (function, [inputs(0.3, n) for n in range(41, 47)]), lambda _: compiled, atol=1e-12)
    assert compiled.cache_info().misses <= 3


def writes(x, m, k, a):
    chosen = x[m]
    chosen *= 2
    chosen[:1] = 7
    x[m] = chosen[::-1]
    a[m] += 1
    a[~m, 0] = np.cumsum(x[~m])
    k[m] **= 2
    np.add.at(x, k[m] % 5, 1)


def writes_too_many(x, m, k, a):
    x[m] = k[:5]


def shrinks(x, m, k, a):
    kept = x[m]
    while kept.size > 3:
        kept = kept[kept < kept.max()]
    return kept


def starts_whole(x, m, k, a):
    for _ in range(k[0] + 2):
        a = a[a[:, 0] > a[:, 0].mean() - 1]
    return a if m[0] else a[:2] + 1


def grows(x, m, k, a):
    found = x[x > 9]
    for value in x[:11]:
        if value >= x[m].min(initial=9):
            found = np.append(found, np.repeat(value, 450))
    return found


def groups(x, m, k, a):
    names = np.unique(k[m])
    means = np.empty(len(names))
    for number, name in enumerate(names):
        means[number] = np.median(x[k == name])
        x[k == name] -= means[number]
    return names, means


def appends(x, m, k, a):
    values, rows, pairs = [0], [], []
    for i in range(len(x)):
        if m[i]:
            values.append(values[-1] + x[i])
            rows.append(a[i] * 2)
            pairs.append((i, k[i]))
    pairs.append((len(rows), 0))
    values.append(0.5)
    return np.array(values), np.array(pairs), sum(values), len(rows)


def stacks_rows(x, m, k, a):
    rows, row = [], a[0]
    while len(rows) < m.sum():
        row = row / 2 + 1
        rows.append(row)
    return np.stack(rows), np.concatenate(rows)


def uses_a_stack(x, m, k, a):
    pending, seen, counts = [0], 0, [0] * 7
    while pending:
        i = pending.pop()
        seen += 1
        counts[k[i]] += 1
        for child in (2 * i + 1, 2 * i + 2):
            if child < len(x) and m[child]:
                pending.append(child)
    return seen, np.array(counts)


def reads_before_it_appends(x, m, k, a):
    falling = []
    for i in range(len(x)):
        while len(falling) >= 2 and x[falling[-1]] < x[i] and m[i]:
            falling.pop()
        falling.append(i)
    a[falling, 0] = 0
    return x[falling], np.array(falling[::-2]), sum(falling[1:])


def uses_a_queue(x, m, k, a):
    pending, order = [(0, 0.5)], []
    while pending:
        i, weight = pending.pop(0)
        order.append(i * weight)
        for child in (2 * i + 1, 2 * i + 2):
            if child < len(x) and m[child]:
                pending.append((child, weight / 2))
    return order.pop(len(order) // 2), sum(order[:3])


def comprehends(x, m, k, a):
    return np.array([v * 2 for v in x[m]]), np.array([x[k == name].sum() for name in np.unique(k[m])])


def starts_empty(x, m, k, a):
    found = np.empty(0)
    for value, is_wanted in zip(x, m):
        if is_wanted:
            found = np.append(found, value)
    return found


def shrinks_to_nothing(x, m, k, a):
    total, rest = 0.0, x[:2]
    while len(rest) > 0:
        total += rest[0]
        rest = rest[1:][m[1 : len(rest)]]
    return total


PROGRAMS = [writes, writes_too_many, shrinks, starts_whole, grows, groups, appends, stacks_rows, uses_a_stack]
PROGRAMS += [reads_before_it_appends, uses_a_queue, comprehends, starts_empty, shrinks_to_nothing]


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_program_with_selections(jit, backend, function):
    if function is grows and backend == "triton-interpreter":
        pytest.skip("it takes a minute to interpret")
    each_density(jit, function)


def test_a_single_row_that_is_not_selected_is_not_written(jit):
    def f(a):
        a[a.sum(1) < 0] -= 1
        a[a.sum(1) > 99] = 5
        return a.sum()

    check(jit, f, np.ones((1, 9)))


def test_a_list_is_returned_as_one(jit, backend):
    def f(x):
        numbers, pairs = [], []
        for i, value in enumerate(x):
            if value > 1:
                numbers.append(i)
                pairs.append((value, 0.5 * i))
        return numbers, pairs

    for x in (sample(100), sample(100) * 0):
        assert_same_tree(jit(f)(x), f(x), is_on_gpu=backend == "triton")


def test_an_array_that_is_written_after_it_is_appended_is_refused():
    def f(x):
        rows = []
        while x[0] < 5:
            x += 1
            rows.append(x)
        return rows

    with pytest.raises(fusee.UnsupportedError, match=r"Append its \.copy"):
        fusee.jit(f)(np.zeros(3))


def test_a_call_that_outgrows_its_room_does_everything_once(backend, capsys):
    def story(jit):
        generator, totals = random.Random(1), np.zeros(2)

        def f(count):
            totals[0] += generator.random()
            print(count[0])
            return np.arange(count[0]).sum()

        compiled = jit(f)
        for count in (3, 5000, 70_000):
            yield compiled(np.array([count])), totals, capsys.readouterr().out

    check_story(story, backend)


def test_too_large_a_length_is_a_memory_error():
    f = fusee.jit(lambda n: np.ones(n[0]))
    for length in (2**39, 2**62):
        with pytest.raises(MemoryError):
            f(np.array([length]))
    assert_same(f(np.array([3])), np.ones(3))


def test_a_part_of_an_argument_is_a_view_of_it():
    x = sample(9)
    assert np.shares_memory(fusee.jit(lambda x: x[: (x > 0).sum()])(x), x)


@pytest.mark.parametrize(
    "expression",
    ["np.log(x[x > 0]).sum()", "(np.sort(x[x > 0])[:2] ** 2).sum()", "np.tanh(a[x > 0].T @ (a[x > 0] @ a[:6])).sum()"],
)
def test_gradients_flow_through_selections(jit, expression):
    x, _, _, a = inputs(0)
    x, a, f = x + np.arange(N) / 4096 + 1e-4, a / 8, eval(f"lambda x, a: {expression}", {"np": np})
    steps = np.cos(np.arange(N)), np.sin(a * 99)
    slope = (f(x + 1e-7 * steps[0], a + 1e-7 * steps[1]) - f(x - 1e-7 * steps[0], a - 1e-7 * steps[1])) / 2e-7
    gradients = jit(fusee.grad(f, (0, 1)))(x, a)
    assert_same(sum(np.vdot(np.asarray(g), step) for g, step in zip(gradients, steps)), slope, rtol=1e-5)


def test_selections_under_vmap(jit):
    def f(row):
        return np.sort(row[row > 0])[::-1][:3].sum() + np.percentile(row[row > -1], 30)

    rows = sample(5, 20, dtype="f8")
    assert_same(jit(fusee.vmap(f))(rows), np.array(list(map(f, rows))))


def assigns_through_a_mask(x, m):
    x[m] *= 2
    x[x > 0] = np.sqrt(x[x > 0])


@pytest.mark.parametrize("function", [lambda x, m: (x[m] * 2 + 1).mean(), assigns_through_a_mask])
def test_a_cheap_selection_is_not_compacted(lower, function):
    lowered = lower(function, sample(1000), sample(1000) > 0)
    assert "positions" not in lowered.ir and lowered.stats.kernels == 1


def test_a_product_of_selected_rows_has_only_those(jit):
    a, w, k = sample(600, 40), sample(40, 50), np.arange(600) % 100
    check(jit, lambda a, w, k: a[k == 3] @ w, a, w, k)
    (product,) = [
        step
        for step in fusee.jit(lambda a, k: a[k == 3] @ w).lower(a, k)._program.plan.all_steps
        if hasattr(step, "lengths")
    ]
    assert product.lengths[0]


def test_explain_names_a_function_that_runs_on_the_host():
    lowered = fusee.jit(lambda x: np.percentile(x[x > 0], 5)).lower(sample(9))
    assert "percentile at its run-time length, on the host" in lowered.explain()

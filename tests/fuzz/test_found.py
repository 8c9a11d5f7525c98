"""The smallest input for each kind of fault that the fuzzer, or a close reading, has found."""

import subprocess

import numpy as np
import pytest
import triton
from oracle import check, check_calls, ramp, sample
from threads import eager_threads

import fusee
from fusee.backends.triton import compiler
from fusee.ir.targets.gpu import ABSENT_CARD


def test_gcc_keeps_a_kernel_whose_loads_run_backwards_at_two_speeds(jit):
    def f(a):
        b = ~a
        b[1:11, :, 10::-2, 2:] *= b[2:, 1::-1, 6:0:-1, 2:]
        return b

    check(jit, f, sample(12, 2, 12, 3, dtype=np.int8))


def test_assertion_of_a_constant(jit):
    check(jit, lambda a: fusee.device_assert(np.ones(5, bool)), ramp(3))


def test_scatter_adds_once_for_each_index_even_if_all_are_alike(jit):
    def f(a, b, i):
        np.add.at(a, np.broadcast_to(i, (7,)), 1.0)
        np.add.at(b, np.broadcast_to(i, (9, 3)), b[0])
        np.add.at(b, np.zeros(3, int), 2)

    check(jit, f, ramp(5), ramp(5, 2, dtype=np.int32), np.array(1))


MEETING_A_SCALAR = {
    "where": lambda a, v: np.where(a > 1, a, v),
    "select": lambda a, v: np.select([a > 1], [a], v),
    "choose": lambda a, v: np.choose(a > 1, [a, v]),
    "concatenate": lambda a, v: np.concatenate([a, v], axis=None),
    "append": np.append,
}


@pytest.mark.parametrize("name", MEETING_A_SCALAR)
@pytest.mark.parametrize(("dtype", "value"), [(np.uint64, -1), (np.int8, 300), (np.float32, 0.5)])
def test_a_python_scalar_promotes_wraps_or_raises_as_in_the_installed_numpy(name, dtype, value):
    f = MEETING_A_SCALAR[name]
    check_calls(lambda: (f, [(ramp(3, dtype=dtype), value)]), fusee.jit)
    check_calls(lambda: (lambda a: f(a, value), [(ramp(3, dtype=dtype),)]), fusee.jit)


def test_scatter_adds_a_scalar_argument(jit):
    check(jit, lambda a, i, x: np.add.at(a, (slice(None), i), x), ramp(5, 5), np.array([1, 4, 1]), np.array(2.0))


def test_writing_an_empty_array_touches_no_memory(jit):
    def f(empty, flag):
        empty[:] = empty + 1
        return fusee.cond(flag, lambda: empty * 2, lambda: empty)

    memory = ramp(3)
    assert jit(f)(memory[1:1], np.array(True)).shape == (0,)
    assert np.array_equal(memory, ramp(3))


def test_a_kernel_of_nothing_but_indices(jit):
    check(jit, lambda a: np.arange(186), ramp(1))


def test_shared_kernel_loops_up_to_a_launch_parameter(jit):
    check(jit, lambda a: tuple(np.sum(a[:, k:], 1) for k in range(5)), sample(2, 2100))


def test_power_by_an_array_of_halves_is_not_a_square_root(jit):
    check(jit, lambda a: a ** np.full(3, 0.5), np.array([-np.inf, -0.0, 4.0]))


def test_scatter_refuses_values_that_it_would_truncate_too_early():
    with pytest.raises(fusee.UnsupportedError, match="astype"):
        fusee.jit(lambda a: np.multiply.at(a, [1, 1], 1.5))(ramp(3, dtype=np.int32))


def test_fori_loop_counts_as_range_does_whatever_the_dtype_of_its_bounds(jit):
    def f(x, low, high):
        def count(lower, upper):
            return fusee.fori_loop(lower, upper, lambda i, total: total + i, x)

        return count(low, high), count(high, low), count(np.uint8(3), np.uint8(1))

    results = jit(f)(np.zeros(1, np.float32), np.array(2, np.uint8), np.array(5, np.uint8))
    assert [np.asarray(total).item() for total in results] == [9, 0, 0]


def test_a_row_loads_beside_what_its_pass_stores(jit):
    def f(a, b):
        a[0] -= np.max(a)
        a[1:] = np.cumsum(b[1:], 0)

    check(jit, f, ramp(3, 3), ramp(3, 3))


def test_an_empty_mask_fits_any_axis(jit):
    check(jit, lambda a: a[a[:0] > 2], ramp(4))


@pytest.mark.parametrize("length", [12, 1000])
@pytest.mark.parametrize("dtype", ["?", "f4", "f8"])
def test_a_gather_by_a_comparison(jit, dtype, length):
    def f(table, x):
        above = (x > 0).astype(int)
        return table[above], table[above + 2], table[2 * above], table[np.where(x > 0, 1, 0)]

    check(jit, f, np.array([1, 0, 3, 7, 0]).astype(dtype), sample(length))


def test_a_costly_value_that_is_the_same_for_every_row(jit):
    def f(row):
        rest = np.broadcast_to(row, (6, 6)) % np.broadcast_to(row[::-1], (6, 6))
        return rest + np.all(rest, 1, keepdims=True)

    check(jit, f, ramp(6, dtype=np.float16))


@pytest.mark.parametrize("dtype", ["i2", "f4", "f8", "c16"])
def test_short_rows_under_a_mask_beside_a_reduction(jit, dtype):
    check(jit, lambda a: (np.roll(a, 3, 0), a.sum(0)), sample(100, 3, dtype=dtype), atol=1e-30)


def test_a_write_that_sharing_makes_idle(jit):
    def f(a, b):
        a[:] = b
        return a + b

    def calls():
        same = ramp(4)
        return f, [(same, same)] * 3 + [(ramp(4), -ramp(4)), (same, same)]

    check_calls(calls, jit)


def test_an_empty_part_has_a_say_in_the_order_of_a_concatenation(jit):
    def f(a, b):
        joined = np.concatenate([a.T, b[:, 2:2]], 1)
        return joined, joined.reshape(-1)

    check(jit, f, ramp(6, 3), ramp(3, 4))


def test_a_row_that_is_filled_from_its_own_total_is_not_split(jit):
    def f(a):
        return np.ascontiguousarray(a == np.mean(a, 1, keepdims=True))

    check_calls(lambda: (f, [(np.broadcast_to(np.int32(6), (3, 140_000)),)]), jit)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_trip_through_an_integer_gives_a_positive_zero(jit, dtype):
    def f(a):
        return *(a.astype(whole).astype(dtype) for whole in ("i2", "i4", "i8")), a[0].astype(int) * 2.0

    check(jit, f, np.full(100, -0.5, dtype))


def shared_scan(row, out):
    out[1:] = np.cumsum(np.broadcast_to(row[:, None], out.shape)[1:], 0)


@pytest.mark.parametrize("length", [32, 1000])
def test_a_scan_that_every_column_shares(jit, length):
    check(jit, shared_scan, ramp(length), ramp(length, 160))


def test_a_scan_that_every_column_shares_compiles_to_a_cubin():
    assert callable(fusee.jit(shared_scan, backend="triton").lower(ramp(32), ramp(32, 800)).compile())


def test_a_complex_minimum_keeps_the_sign_of_a_zero_that_has_no_rival(jit):
    below, above = complex(-9, -0.0), complex(-9, 0.0)
    least = np.asarray(jit(lambda x: x.min(0))(np.array([[below, above, below], [1, 1, above]])))
    assert (least == -9).all()
    assert list(np.signbit(least.imag[:2])) == [True, False]


def short_index_arithmetic(a):
    a[:, None, :6] -= np.ravel(a)[12:].reshape((3, 1, 6, 4))


def test_ptxas_keeps_the_constant_of_a_short_addition(jit):
    check_calls(lambda: (short_index_arithmetic, [(sample(4, 7, 3, dtype="i2").T,)]), jit)
    check(jit, lambda x: ((x + 3) * x, np.maximum(x - 700, 5)), sample(20_001, dtype="i2"))


@pytest.mark.parametrize(
    ("function", "x"),
    [(short_index_arithmetic, sample(4, 7, 3, dtype="i2").T), (lambda x: x + 3, np.ones(2**20, "i2"))],
)
def test_no_packed_addition_reaches_a_cubin(tmp_path, function, x):
    for kernel in fusee.jit(function, backend="triton").lower(x)._program.code.triton.values():
        (tmp_path / "kernel").write_bytes(compiler.build_cubin(kernel, ABSENT_CARD, False).code)
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, tmp_path / "kernel"], text=True)
        assert "STG" in listing and "ADD.16x2" not in listing


def test_one_array_starts_two_carries_and_is_written_from_outside_them(jit):
    def f(a):
        def swap(i, pair):
            a[i] -= i
            return pair[1] + 1, pair[0]

        return fusee.fori_loop(0, 3, swap, (a, a))

    check(jit, f, ramp(5))


def test_a_slice_in_a_loop_that_never_runs(jit):
    check(jit, lambda x, n: fusee.fori_loop(n, -1, lambda i, total: total + x[:i].sum(), x[0]), ramp(7), 2)


def test_a_number_argument_bounds_a_slice_beside_a_counter(jit):
    def f(x, n):
        return fusee.fori_loop(0, 5, lambda i, total: total + x[-1 - i : n].sum(), x[0]), np.result_type(n).itemsize

    check(jit, f, ramp(5), 4)


def test_a_short_array_changes_places_with_a_spare(jit):
    def shift(i, w):
        w[1:-1] = w[2:] + w[:-2]
        return w

    with eager_threads():
        check(jit, lambda w: fusee.fori_loop(0, 5, shift, w), ramp(6))


def test_gcc_keeps_small_arrays_that_rotate(jit):
    def f(a, b, c, n):
        t, u, k = 1, n, -1
        v, w = a, b
        while True:
            k += 1
            if k >= 3:
                break
            if t != 2:
                for i, _ in np.ndindex(2, 3):
                    t, u = u, i
            elif t >= 2 and w[k] >= 2:
                if v[-1] > n or k != u:
                    a[k] = t
            elif c[k, k] == 2:
                return np.int64(t), np.int64(u), np.int64(k), v + 0, w + 0
            for i in range(2, -1, -1):
                w[:i] = 1
        return np.int64(t), np.int64(u), np.int64(n), v, w

    plain, ours = ((np.arange(3), np.arange(3) + 5, np.eye(3, dtype=int), 1) for _ in range(2))
    with eager_threads():
        assert list(map(np.ndarray.tolist, map(np.asarray, jit(f)(*ours)))) == [x.tolist() for x in f(*plain)]


def test_a_small_array_in_a_nest_is_indexed_by_a_size(jit):
    def f(a, b):
        for x in a:
            b[len(a)] = b[len(a)] * x + b[len(a) - 1]

    check_calls(lambda: (f, [(ramp(n), ramp(12)) for n in range(3, 12)]), jit)

"""`device_assert` and bounds checks."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
from oracle import assert_same, sample

import fusee
from fusee import DeviceAssertionError, device_assert


def finish(result):
    fusee.synchronize() if result is None else np.asarray(result)


def one_negative(*shape, at):
    x = np.ones(shape, np.float32)
    x[at] = -1
    return x


def checked_log(x):
    device_assert(x > 0, "needs a positive value")
    return np.log(x)


def test_a_failure_gives_the_message_the_line_and_the_index(jit):
    f = jit(checked_log)
    with pytest.raises(DeviceAssertionError) as caught:
        finish(f(one_negative(30, 70, at=(17, 41))))
    assert isinstance(caught.value, AssertionError) and isinstance(caught.value, fusee.FuseeError)
    for part in ("needs a positive value", "(17, 41)", f"{__file__}:{inspect.getsourcelines(checked_log)[1] + 1}"):
        assert part in str(caught.value)
    assert_same(f(np.ones((30, 70), np.float32)), np.zeros((30, 70), np.float32))


@pytest.mark.parametrize("message", ['say "no"', "two\nlines\\", "100% {sure} %s", "*/ #include <x>", "'''\"\"\" é\0"])
def test_the_message_stays_text(message, jit):
    with pytest.raises(DeviceAssertionError) as caught:
        finish(jit(lambda x: (device_assert(x > 0, message), x)[1] * 2)(one_negative(3, at=1)))  # */ \
    assert str(caught.value).startswith(message)


def unused(x):
    device_assert(x > 0, "fired")


def dead_value(x):
    y = np.sqrt(x)
    device_assert(y > 0, "fired")
    return x[:1] * 0


def before_a_reduction(x):
    device_assert(x > 0, "fired")
    return x.sum(1)


def on_a_reduction(x):
    least = x.min(1, keepdims=True)
    device_assert(least > 0, "fired")
    return x / least


def in_a_loop(x):
    return fusee.fori_loop(0, len(x), lambda i, total: (device_assert(x[i] > 0, "fired"), total + 1)[1], x[0])


def in_a_branch(x):
    return fusee.cond(x[0, 0] > 0, lambda: device_assert(x > 0, "fired"), lambda: None)


def returning_its_argument(x):
    device_assert(x > 0, "fired")
    return x[1:]


def in_place(x):
    device_assert(x > 0, "fired")
    x[...] = 1


def on_all_elements(x):
    device_assert(np.all(x > -9), "all")
    device_assert(~np.isnan(x).any(), "none")
    device_assert(x.min() >= 0, "fired")
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


PLACES = [
    on_all_elements,
    unused,
    dead_value,
    before_a_reduction,
    on_a_reduction,
    in_a_loop,
    in_a_branch,
    returning_its_argument,
    in_place,
]


@pytest.mark.parametrize("function", PLACES)
def test_an_assertion_is_never_removed_and_idle_lanes_never_fire(function, jit):
    f = jit(function)
    finish(f(np.ones((5, 37), np.float32)))
    with pytest.raises(DeviceAssertionError, match="fired"):
        finish(f(one_negative(5, 37, at=(4, 36))))


def after_its_value(x):
    y = np.exp(x) * 2
    device_assert(np.isfinite(y), "finite")
    return y


def on_a_total(x):
    total = (x * x).sum()
    device_assert(total > 0, "positive")
    return total


def on_an_operand(x):
    device_assert(x[0] != 0, "nonzero")
    return x / x[0]


@pytest.mark.parametrize(
    "function",
    [
        checked_log,
        before_a_reduction,
        on_a_reduction,
        in_place,
        after_its_value,
        on_a_total,
        on_all_elements,
        on_an_operand,
    ],
)
def test_an_assertion_adds_no_launch(function, lower, monkeypatch):
    with_check = lower(function, sample(600, 500))
    monkeypatch.setitem(globals(), "device_assert", lambda *_: None)
    without = lower(function, sample(600, 500))
    assert "= assert" in with_check.ir and "= assert" not in without.ir
    assert with_check.stats == without.stats


STEPPED = {
    "ragged": ((40, 37), lambda x: x * x[0]),
    "streamed": ((600, 1001), lambda x: x * 2),
    "column_sums": ((600, 1001), lambda x: x.sum(0)),
}


@pytest.mark.parametrize("name", STEPPED)
def test_a_loop_in_steps_folds_its_flags_once_and_misses_no_lane(name):
    (rows, columns), compute = STEPPED[name]

    @fusee.jit(backend="c")
    def f(x):
        device_assert(x > 0, "negative")
        return compute(x)

    source = f.lower(sample(rows, columns)).source
    assert "fz_any(" in source and "reduction(" not in source
    for column in [*range(17), *range(columns - 17, columns)]:
        with pytest.raises(DeviceAssertionError, match=rf"\({rows - 1}, {column}\)"):
            f(one_negative(rows, columns, at=(rows - 1, column)))


@pytest.mark.parametrize(
    "compute",
    [np.log, np.linalg.cholesky, lambda x: fusee.fori_loop(0, 3, lambda _, y: y + x, x)],
    ids=["kernel", "library_call", "loop"],
)
def test_repeated_calls_pass_and_fail_on_their_own(compute, jit):
    def f(x):
        device_assert(x > 0, "negative")
        return compute(x)

    good, compiled = np.eye(3, dtype=np.float32) + 1, jit(f)
    for row in range(3):  # later calls take the program's shortcut
        assert_same(compiled(good), f(good))
        with pytest.raises(DeviceAssertionError, match=rf"\({row}, 1\)"):
            finish(compiled(one_negative(3, 3, at=(row, 1))))


def test_masked_regions_and_untaken_branches_never_fire(jit):
    def f(x, index):
        device_assert(x[1:-1] > 0, "interior")
        padded = np.pad(np.log(x[1:-1]) + x[index], 40)
        return fusee.cond(
            x[0] > 0, lambda: (device_assert(x > 5, "untaken"), padded + x[index * 99][0])[1], lambda: padded
        )

    x = one_negative(12, at=[0, -1])
    assert_same(jit(f)(x, np.arange(1, 11)), np.pad(np.ones(10, np.float32), 40))


def test_the_first_failure_in_program_order_is_reported(jit):
    def f(x, y):
        device_assert(x.sum(0) > 100, "first")  # known later than the others
        device_assert(y > 100, "second")
        return x[np.array([7])] + y[0]

    with pytest.raises(DeviceAssertionError, match="first"):
        finish(jit(f)(sample(3, 9), sample(5)))


@pytest.mark.parametrize("solver", [np.linalg.cholesky, np.linalg.inv], ids=["cholesky", "inv"])
def test_a_solver_does_not_hide_an_earlier_failure(solver, jit):
    def guarded(x):
        device_assert(x > 0, "negative")
        return solver(x) * x

    with pytest.raises(DeviceAssertionError, match="negative"):
        finish(jit(guarded)(-np.ones((3, 3))))
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        finish(jit(lambda x, rows: x[rows] * solver(x))(-np.ones((3, 3)), np.array([0, 5, 1])))


def test_a_later_failure_does_not_hide_that_of_a_solver(jit):
    def asserted(x):
        doubled, factor = x * 2, np.linalg.cholesky(x)
        device_assert(x > 0, "negative")
        return doubled, factor

    def indexed(x, rows):
        return rows + 1, np.linalg.cholesky(x), x[rows]

    with pytest.raises(np.linalg.LinAlgError):
        finish(jit(asserted)(-np.ones((3, 3))))
    with pytest.raises(np.linalg.LinAlgError):
        finish(jit(indexed)(-np.ones((3, 3)), np.array([0, 5, 1])))


def test_a_loop_stops_at_its_first_failure(jit):
    def body(count):
        device_assert(count != 3, "a later trip")
        device_assert(count != 2, "an earlier trip")
        return count + 1

    for endless in (
        lambda x: fusee.while_loop(lambda count: count >= 0, body, x),
        lambda x: fusee.fori_loop(0, 10**12, lambda _, count: body(count), x),
    ):
        with pytest.raises(DeviceAssertionError, match="an earlier trip"):
            finish(jit(endless)(np.array(0)))


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_bounds_checks_raise_index_error(index, jit):
    def scatter(x, i):
        x[i] = 1

    for function in (lambda x, i: (x[i], x * 1)[1], scatter, lambda x, i: x.at[i].add(1), lambda x, i: x[i[1]] * 1):
        guarded = np.zeros(15)
        with pytest.raises(IndexError, match=f"index {index} is out of bounds for axis 0 with size 5"):
            finish(jit(function)(guarded[5:10], np.array([0, index])))
        assert not guarded[6:].any() and not guarded[:5].any()


def test_outside_jit(backend):
    x = fusee.device_put(one_negative(4, at=2), "cuda" if backend == "triton" else "cpu")
    with pytest.raises(DeviceAssertionError, match=r"(?s)eager.*\(2,\).*test_assertions.py"):
        finish(device_assert(x > 0, "eager"))


@pytest.mark.gpu
def test_on_a_gpu_the_error_travels_with_the_results():
    f, double = fusee.jit(checked_log), fusee.jit(lambda x: x * 2)
    good, bad = (fusee.device_put(x, "cuda") for x in (np.ones(9, np.float32), one_negative(9, at=3)))
    failed, fine = f(bad), f(good)
    derived = [
        failed,
        double(failed),
        failed[1:] + fine[1:],
        fusee.device_put(failed, "cpu", non_blocking=True),
        f(failed),
    ]
    assert not np.asarray(fine).any()
    for array in derived:
        for read in (np.asarray, fusee.Array.block_until_ready, str, lambda x: float(x[0])):
            with pytest.raises(DeviceAssertionError, match=r"\(3,\)"):
                read(array)
    assert failed.is_ready() and failed.__cuda_array_interface__ and failed.__dlpack__()
    fusee.synchronize()  # it has been reported


@pytest.mark.gpu
def test_a_returned_argument_carries_the_error_and_the_argument_does_not():
    bad = fusee.device_put(one_negative(9, at=3), "cuda")
    returned = fusee.jit(returning_its_argument)(bad)
    for read in (np.asarray, lambda x: np.asarray(x * 2)):
        with pytest.raises(DeviceAssertionError):
            read(returned)
    assert np.asarray(bad)[3] == -1


@pytest.mark.gpu
def test_synchronize_reports_an_unread_failure_once():
    f = fusee.jit(checked_log)
    good, bad = (fusee.device_put(x, "cuda") for x in (np.ones(9, np.float32), one_negative(9, at=3)))
    f(bad)
    for _ in range(3000):
        f(good)
    with pytest.raises(DeviceAssertionError):
        fusee.synchronize()
    fusee.synchronize()


@pytest.mark.gpu
def test_an_unread_failure_is_reported_at_exit():
    program = (
        "import fusee; fusee.jit(lambda x: fusee.device_assert(x > 0, 'never read'), device='cuda')(fusee.zeros(3))"
    )
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "DeviceAssertionError: never read" in finished.stderr

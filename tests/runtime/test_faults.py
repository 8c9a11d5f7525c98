"""Each fault gives the right result or a clear error, and leaves the process usable."""

import errno
import functools
import gc
import os
import shlex
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from oracle import assert_same, sample

import fusee
from fusee.backends import cache
from fusee.backends.c import compiler
from fusee.programs import dispatcher
from fusee.runtime import devices, pools
from fusee.tracing import length

HEADER = """
import os, signal, sys, threading, time, numpy as np, fusee

@fusee.jit
def total(x):
    return np.exp(x).sum()

x = np.zeros(1 << 20)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def start(tmp_path):
    """Starts a script after HEADER. Whatever it leaves running is ended with the test."""
    started = []

    def run(program, **environment):
        script = tmp_path / f"script{len(started)}.py"
        script.write_text(HEADER + program)
        options = {"env": os.environ | environment, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        started.append(subprocess.Popen([sys.executable, script], **options))
        return started[-1]

    yield run
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def output(process, status=0):
    text = process.communicate(timeout=60)[0]
    assert process.returncode == status
    return text.strip()


def test_many_processes_fill_one_cache_at_once(start, tmp_path):
    folder, gate = tmp_path / "cache", tmp_path / "gate"
    program = f"print(flush=True)\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)\nprint(total(x) == len(x))"
    processes = [start(program, FUSEE_CACHE_DIR=str(folder)) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    gate.touch()
    assert [output(process) for process in processes] == ["True"] * 4
    assert {entry.suffix for entry in folder.iterdir()} == {".so", ".txt"}
    assert all(cache._read(entry) for entry in folder.iterdir())


def test_a_process_killed_while_it_writes_leaves_no_entry(start, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(folder := tmp_path / "cache"))
    program = """
def die_half_way(partial, path):
    os.truncate(partial, 100)
    os.kill(os.getpid(), signal.SIGKILL)

os.replace = die_half_way
total(x)
"""
    output(start(program, TMPDIR=str(tmp_path)), -signal.SIGKILL)
    assert {entry.suffix for entry in folder.iterdir()} == {".partial"}
    assert output(start("print(total(x) == len(x))")) == "True"
    cache.clear()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_a_cache_that_takes_no_more_still_serves_and_nothing_compiles_twice(tmp_path, monkeypatch, code):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))
    assert_same(fusee.jit(lambda x: x * code)(sample(3)), sample(3) * code)
    before, compiles, replace, compile_ = set(tmp_path.iterdir()), [], os.replace, compiler._compile

    def refuse(partial, path):  # permissions wouldn't stop root
        if path.parent == tmp_path:
            raise OSError(code, os.strerror(code))
        replace(partial, path)

    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(compiler, "_compile", lambda *args: compiles.append(1) or compile_(*args))
    for function in (lambda x: x * code, lambda x: x - code, lambda x: x - code):
        assert_same(fusee.jit(function)(sample(3)), function(sample(3)))
    assert (len(compiles), set(tmp_path.iterdir())) == (1, before)


def test_other_threads_run_while_a_kernel_does():
    heavy, x, ticks = fusee.jit(lambda x: np.sin(x[:, None] * x).sum()), sample(6000), []
    heavy.lower(x).compile()(x)
    thread = threading.Thread(target=lambda: (ticks.append("start"), heavy(x), ticks.append("end")))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that the thread gives up the GIL only of its own accord
    try:
        thread.start()
        ticks.append("main")
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert ticks == ["start", "main", "end"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_pools(start, method):
    program = f"""
if __name__ == "__main__":
    import multiprocessing
    total(x)
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        print(*pool.map(total, [x, x[:5]]), pool.apply(fusee.jit(fusee.grad(total)), [x[:2]]))
"""
    assert output(start(program, FUSEE_NUM_THREADS="2")) == f"{float(1 << 20)} 5.0 [1. 1.]"


def test_a_fork_while_another_thread_compiles(start):
    program = """
from fusee.programs import program
from fusee.runtime import support
from fusee.frontend.state import classes

parent, inside, leave, plan = os.getpid(), threading.Event(), threading.Event(), program.make_plan

def slow_plan(*args):
    if os.getpid() == parent:
        with classes._lock, support._lock:
            inside.set()
            leave.wait()
    return plan(*args)

program.make_plan = slow_plan
thread = threading.Thread(target=total, args=[x])
thread.start()
inside.wait()
if not os.fork():
    signal.alarm(10)
    os._exit(int(total(x) != len(x)))
leave.set()
print(os.wait()[1], total(x) == len(x))
"""
    assert output(start(program)) == "0 True"


def test_a_fork_while_another_thread_traces_gets_the_real_numpy_back(start):
    program = """
inside, leave = threading.Event(), threading.Event()
thread = threading.Thread(target=fusee.jit(lambda x: (inside.set(), leave.wait(), x + 1)[2]), args=[x])
thread.start()
inside.wait()
if not os.fork():
    os._exit(int(np is not sys.modules["numpy"] or total(x) != len(x) or np is not sys.modules["numpy"]))
leave.set()
print(os.wait()[1])
"""
    assert output(start(program)) == "0"


def test_ctrl_c_during_a_compile(start, tmp_path):
    slow, wrapper = tmp_path / "slow", tmp_path / "cc"
    wrapper.write_text(
        f"#!/bin/sh\nif [ -e {shlex.quote(str(slow))} ]; then kill -INT 0; exec sleep 100; fi\n"
        f'exec {shlex.join(compiler.command())} "$@"\n'
    )
    wrapper.chmod(0o700)
    slow.touch()
    program = f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    total(x)
except KeyboardInterrupt:
    os.unlink({str(slow)!r})
    print("interrupted", total(x) == len(x), sys.modules["numpy"] is np)
"""
    process = start(program, CC=shlex.quote(str(wrapper)), FUSEE_NUM_THREADS="1")  # in a process group of its own
    assert output(process) == "interrupted True True"


def test_ctrl_c_during_a_long_compiled_loop(start):
    program = """
signal.signal(signal.SIGINT, signal.default_int_handler)
spin = fusee.jit(lambda y: fusee.while_loop(lambda y: y.max() < 5, np.sin, y))
for size in (1, 1 << 18):
    for _ in range(3):
        spin(x[:size] + 9)
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        spin(x[:size])
    except KeyboardInterrupt:
        print("interrupted", spin(x[:size] + 9)[0])
"""
    assert output(start(program)).splitlines() == ["interrupted 9.0"] * 2


@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_result_or_a_temporary_too_large_for_memory(jit):
    x = sample(1 << 16)
    huge = lambda x: x[:, None, None] * x[:, None] + x  # noqa: E731
    for function in (huge, lambda x: np.cumsum(huge(x), 0)[-1, 0, :3]):
        compiled = jit(function)
        with pytest.raises(MemoryError):
            np.asarray(compiled(x))
        assert_same(compiled(x[:4]), function(x[:4]))


def test_a_temporary_beyond_any_address_is_a_memory_error(lower):
    with pytest.raises(MemoryError):
        lower(lambda x: (x[:, None, None] * x[:, None] * x).cumsum(0).sum(), np.ones(2**20)).compile()


LARGE = 2**31 + 2**16


@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=pytest.mark.gpu)])
def test_more_than_2_to_the_31_elements_by_broadcasting(jit):
    rows, columns = np.ones(LARGE >> 16, np.int8), np.ones(1 << 16, np.int8)
    rows[-1], columns[-3] = 2, 2

    def f(rows, columns):
        grid = rows[:, None] + columns
        return grid.sum(), grid.ravel()[LARGE - 4 :]

    count, last = jit(f)(rows, columns)
    assert int(count) == 2 * LARGE + len(rows) + len(columns) and np.asarray(last).tolist() == [3, 4, 3, 3]


@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=pytest.mark.gpu)])
def test_offsets_past_2_to_the_31(jit):
    x = np.zeros(LARGE, np.int8)  # only the pages that are touched take memory

    def f(x, i):
        x[i] += np.int8(3)
        x[-2:] += 1
        return x[i], x[:: 2**30].sum()

    picked, total = jit(f)(x, np.array([2**31, LARGE - 1]))
    assert (np.asarray(picked).tolist(), int(total), x[-3:].tolist()) == ([3, 4], 3, [0, 1, 4])


@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=pytest.mark.gpu)])
def test_an_array_of_more_than_2_to_the_31_elements(jit, backend):
    if backend == "c" and not os.environ.get("FUSEE_LARGE_TESTS"):
        pytest.skip("takes 2 GB: set FUSEE_LARGE_TESTS=1")
    x = np.zeros(LARGE, np.int8)
    x[-5] = 7
    y, position, count = jit(lambda x: (x[::-1] + 1, x.argmax(), (x == 0).sum()))(x)
    y = np.asarray(y)
    assert (int(position), int(count), y[4], y[-1], np.count_nonzero(y)) == (LARGE - 5, LARGE - 1, 8, 1, LARGE)


def test_lists_and_arrays_that_are_not_plain_numbers(jit):
    f = jit(lambda x, y: np.asarray(x) * 2 + y)
    assert_same(f([[1, 2.5], [3, 4]], np.ones(2)), [[3.0, 6], [7, 9]])
    assert_same(f([sample(2), sample(2)], [1, 2]), np.stack([sample(2)] * 2) * 2 + [1, 2])
    with pytest.raises(ValueError):
        f([[1, 2], [3]], 1)
    for odd, named in [(np.ma.ones(2), "(?i)masked"), (np.array([None, 1]), "object"), (np.array(["a"]), "U1")]:
        with pytest.raises(fusee.UnsupportedError, match=named):
            f(odd, 1)


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@on_linux
@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=pytest.mark.gpu)])
def test_100_000_calls_leak_nothing(jit, backend):
    plain, checked = jit(lambda x: x + 1), jit(lambda x, i, scale: x[i] * scale)
    device = "cpu" if backend == "c" else "cuda"
    x, good, bad = (
        v if device == "cpu" else fusee.device_put(v, device) for v in (sample(50), np.arange(2), np.array([0, 99]))
    )

    def usage(rounds):
        for _ in range(rounds):
            for step in range(50):
                plain(x), checked(x, good, step + 0.5)
            with pytest.raises(IndexError):
                np.asarray(checked(x, bad, 0.5))
        fusee.synchronize()
        gc.collect()
        on_gpu = 0 if device == "cpu" else devices.require().get_default_memory_pool().total_bytes()
        return np.array(
            [sys.getallocatedblocks(), resident_bytes(), on_gpu + pools.pinned.idle_bytes, sys.getrefcount(x)]
        )

    before = usage(20)
    assert (usage(1000) - before <= [500, 1 << 20, 1 << 20, 0]).all()


@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_dropped_function_frees_its_programs_and_constants(jit):
    table = sample(100_000)
    f = jit(lambda x, table=table: (x * table * np.array(range(100_000))).sum())
    for _ in range(3):
        f(table)
    ((program,),) = f._programs.values()
    constants = [b.value for step in program.plan.all_steps for b in step.reads if b.role == "constant"]
    references = [weakref.ref(each) for each in (f, program, program.executable, table, *constants)]
    del f, program, table, constants
    fusee.synchronize()
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


@pytest.mark.filterwarnings("ignore:fusee has compiled")
def test_a_function_keeps_a_bounded_number_of_programs(monkeypatch):
    monkeypatch.setattr(dispatcher, "MOST_PROGRAMS", 5)
    f = fusee.jit(lambda x, n: x[:n] + 1, backend="numpy")
    for size, n in [(size, 1) for size in range(1, 12)] + [(20, n) for n in range(12)]:
        assert_same(f(sample(size), n), sample(size)[:n] + 1)
        assert sum(map(len, f._programs.values())) <= 5


@pytest.mark.parametrize(
    ("step", "argument", "trips", "limit"),
    [
        (lambda x: x + 1, np.ones(3), 501, "500 operations"),
        (lambda x: x[::-1].copy(), np.ones(3), 1001, "2,000 views"),
        (lambda dt: dt + 1, 0.5, 2001, "2,000 views"),
        (lambda x: fusee.fori_loop(0, 2, lambda _, x: sum([x] * 100), x), np.ones(3), 5, "500 operations"),
    ],
    ids=["operations", "copies", "scalar arithmetic", "inside control flow"],
)
def test_a_runaway_python_loop_is_refused(monkeypatch, step, argument, trips, limit):
    def runaway(x):
        for _ in iter(range(trips)):
            x = step(x)
        return x

    monkeypatch.setattr(length, "MOST_OPERATIONS", 500)
    monkeypatch.setattr(length, "MOST_LIGHT_STEPS", 2000)
    with pytest.raises(fusee.UnsupportedError, match=f"reached {limit}.*ranges or arrays"):
        fusee.jit(runaway)(argument)
    assert_same(fusee.jit(step)(argument), step(argument))


def test_limits_on_rank_and_nesting():
    def nested(x, depth=10**6):
        return fusee.cond(x > 0, lambda x: nested(x, depth - 1), lambda x: x, x) if depth else x

    x, deep = np.ones(()), []
    for _ in range(10_000):
        deep = [deep]
    for function, argument, error, message in [
        (lambda x: x.reshape((1,) * 65), x, ValueError, "64"),
        (lambda x: x.reshape((1,) * 64)[None], x, IndexError, "(?s)64.*test_faults.py"),
        (nested, x, fusee.UnsupportedError, "more than 64 deep"),
        (fusee.grad(np.sum), deep, fusee.UnsupportedError, "more than 200 deep"),
    ]:
        with pytest.raises(error, match=message):
            fusee.jit(function)(argument)
    assert fusee.jit(lambda x: (x.reshape((1,) * 64) + 1).sum())(x) == 2
    wrapped = fusee.jit(lambda x, depth: functools.reduce(lambda inner, _: [inner], range(depth), x))
    assert len(wrapped(x, 200)) == 1
    with pytest.raises(fusee.UnsupportedError, match="more than 200 deep"):
        wrapped(x, 300)

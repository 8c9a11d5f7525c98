"""Whatever a function reads or writes outside itself is live, and only what it reads is guarded."""

import collections
import configparser
import contextlib
import contextvars
import dataclasses
import enum
import functools
import gc
import io
import linecache
import os
import queue
import secrets
import threading
import time
import types
import uuid
import weakref

import numpy as np
import pytest
import scipy.linalg
from oracle import Box, Stories, assert_same, check_calls, check_story, ramp

import fusee

X, story = ramp(4), Stories()
GAIN, STEPS, FIELD = 1.0, 0, None


@story(1)
def an_outer_array_is_updated(jit):
    heat, total = np.ones(4), np.zeros(4)

    @jit
    def cool(x):
        heat[:] *= 0.5
        view = np.asarray(total)
        view += x

    for _ in range(3):
        yield cool(X), heat, total


@story(3)
def the_standard_library_holds_state(jit):
    local, variable, settings = threading.local(), contextvars.ContextVar("v", default=1.0), configparser.ConfigParser()
    rates = {"a": 1.0}
    values = rates.values()

    @jit
    def f(x):
        local.calls += 1.0
        variable.set(variable.get() * 2)
        return x * local.calls + variable.get() + sum(values) + settings.getfloat("DEFAULT", "shift")

    for k in range(3):
        local.calls, rates["a"], settings["DEFAULT"]["shift"] = 10.0 * k, 0.5 * k, str(k)
        yield f(X), local.calls, variable.get()


@story(2)
def globals_are_read_and_rebound(jit):
    global GAIN, STEPS, FIELD
    STEPS, FIELD = 0, np.zeros(4)

    def advance(x):
        global STEPS, FIELD
        STEPS += 1
        FIELD = FIELD + GAIN * STEPS * x

    f = jit(lambda x: advance(x))
    for GAIN in (0.5, 2.0, 3.0, -1.0):  # noqa: B007
        yield f(X), STEPS, FIELD


@story(1)
def a_closure_is_rebound(jit):
    f, time = jit(lambda x: x - forcing * tick()), 0.0

    def tick():
        nonlocal time
        time += 0.25
        return time

    for k in range(4):
        forcing = np.full(4, float(k))
        yield f(X), time


@story(1)
def a_global_is_indexed_and_written_in_a_compiled_loop(jit):
    counts, weights = np.zeros(5), ramp(5)

    @jit
    def tally(picks):
        for pick in picks:
            if pick != 2:
                counts[pick] += weights[pick]

    for seed in range(3):
        weights[seed] = -1
        yield tally(np.arange(seed, seed + 90) % 5), counts


@story(2)
def an_argument_overlaps_a_global(jit):
    shared = ramp(5)

    @jit
    def f(x):
        x += 1
        return x + shared[1:]

    for x in (shared[:4], ramp(4), shared[:4]):
        yield f(x), shared


@story(2)
def class_attributes_change(jit):
    class Base:
        gain, calls = 2.0, 0

    class Derived(Base):
        @classmethod
        def apply(cls, x):
            Base.calls += 1
            return x * cls.gain

    f = jit(lambda x: Derived.apply(x) + Base().gain)
    for Base.gain in (2.0, 5.0, 7.0):
        yield f(X), Base.calls


@story()
def a_class_attribute_is_shadowed(jit):
    class Base:
        gain = 2.0

    class Derived(Base):
        pass

    thing = Derived()
    f = jit(lambda x: x * thing.gain)
    for owner, gain in [(Base, 3.0), (Derived, 4.0), (thing, 5.0)]:
        owner.gain = gain
        yield f(X)
    del thing.gain
    yield f(X)


class Model:
    def __init__(self):
        self.k, self.w = 1.0, ramp(4)

    def __call__(self, x):
        return (x * x * self.k * self.w).sum()

    loss = __call__


@story(1)
def the_objects_behind_wrappers_change(jit):
    model = Model()
    wrappers = [fusee.grad(model.loss), fusee.grad(model), functools.partial(Model.loss, model), fusee.vmap(model.loss)]
    compiled = list(map(jit, [*wrappers, lambda x, w=model.w, *, m=model: x * w * m.k]))
    for model.k in (1.0, 3.0):
        model.w *= 2
        yield [f(X) for f in compiled]


def cell(text, names):
    """As a notebook runs one."""
    file = f"<cell {text}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), names)


@story(4)
def a_notebook_redefines_helpers(jit):
    names = {"np": np, "__name__": "__main__"}
    cell("def helper(x):\n    return x + 1\ndef f(x):\n    return abs(helper(x))\n", names)
    f = jit(names["f"])
    for text in ["", "def helper(x):\n    return x * -3\n", "abs = np.square\n", "helper = np.cos\n"]:
        cell(text, names)
        yield f(X)


@story(2)
def a_method_is_replaced(jit):
    class Cell:
        def rate(self, x):
            return x + 1

    f = jit(lambda thing, x: thing.rate(x))
    yield f(Cell(), X)
    Cell.rate = lambda self, x: x * 5
    yield f(Cell(), X)


@story(1)
def a_module_of_settings_changes(jit):
    settings = types.ModuleType("settings")
    settings.rate, settings.last = 1.0, None

    @jit
    def f(x):
        settings.last = x * settings.rate

    for settings.rate in (2.0, 3.0):
        yield f(X), settings.last


@story(1)
def code_with_no_source_reads_and_writes_state(jit):
    names = {"np": np, "total": np.zeros(4), "box": Box(k=1.0)}
    exec("def f(x):\n    total[...] += x * box.k + np.ones(4)", names)
    f = jit(names["f"])
    for names["box"].k in (2.0, 3.0):
        yield f(X), names["total"]


@story(1)
def an_unread_history_grows(jit):
    run = Box(u=np.ones(4), history=[], leaves={n: np.ones(n) for n in range(1000)})

    @jit
    def step(run):
        run.u *= 0.5 * run.leaves[4]
        run.history.append(run.u.sum())

    for n in range(5):
        run.leaves[1000 + n], vars(run)[f"new{n}"] = "unread", n
        run.history.append(None)
        yield step(run), run.u, run.history


@story(2)
def the_length_and_the_end_of_a_history_are_read(jit):
    history = [1.0]
    f = jit(lambda x: history.append(len(history) + history[-1]) or x * history[-1])
    for _ in range(5):
        yield f(X), history


@story()
def containers_change_their_structure(jit):
    @jit
    def f(items, table, names, queue):
        items.insert(0, items.pop() * 2)
        table[f"k{len(table)}"] = table.pop(next(iter(table))) + 1
        table["new"] = items[0]
        names.symmetric_difference_update({"a"})
        queue.append(queue[0] + 1)

    held = [X, -X], {"a": X}, {"b"}, collections.deque([X], 3)
    for _ in range(4):
        yield f(*held), held


@story(2)
def an_attribute_is_made_on_the_first_call(jit):
    @jit
    def step(optimiser, gradient):
        if not hasattr(optimiser, "velocity"):
            optimiser.velocity = np.zeros_like(gradient)
        optimiser.velocity = 0.5 * optimiser.velocity + gradient

    optimiser = Box()
    for _ in range(4):
        yield step(optimiser, X), optimiser.velocity


@story(1)
def properties_slots_and_operators_see_changes(jit):
    class Vector:
        __slots__ = ("_values",)

        def __init__(self, values):
            self._values = values

        @property
        def values(self):
            return self._values * scale

        @values.setter
        def values(self, new):
            self._values = new + 1

        def __add__(self, other):
            return Vector(self.values + other.values + np.zeros(4))

    vector = Vector(X)

    @jit
    def f():
        vector.values = (vector + vector).values

    for scale in (1.0, 0.5, 2.0):  # noqa: B007
        yield f(), vector.values


@story()
def mappings_of_other_kinds_change(jit):
    key, plain = Box(w=np.ones(4)), {"k": 1.0}
    held = collections.UserDict(k=1.0), collections.ChainMap(plain), types.MappingProxyType(plain), {key: 2.0}
    counts = collections.defaultdict(float)

    @jit
    def f(x, user, chain, proxy, keyed):
        counts["calls"] += 1
        return x * user["k"] + chain["k"] + proxy["k"] + sum(k.w * v for k, v in keyed.items()) * keyed[key]

    for n in range(3):
        held[0]["k"] = plain["k"] = key.w[n] = n + 2.0
        yield f(X, *held), dict(counts)


@story(1)
def a_static_argument_is_changed(jit):
    @dataclasses.dataclass(unsafe_hash=True)
    class Config:
        name: str

    f = jit(lambda config, x: x * len(config.name), static_argnums=0)
    for _ in range(2):
        yield f(Config("ab"), X)


@story(3)
def what_python_needs_of_the_state_is_guarded(jit):
    class Mode(enum.Enum):
        ADD, SCALE = range(2)

    settings = Box(mode=Mode.ADD, size=2, mask=X > 2, matrix=np.eye(2), labels=np.array(["a", "b"]))

    @jit
    def f(x):
        inverse = scipy.linalg.inv(settings.matrix)[0, 0]
        picked = x[settings.mask] + inverse if settings.mode is Mode.ADD else x[settings.mask] * inverse
        return picked, np.zeros(settings.size), str(settings.labels[0])

    yield f(X), f(X)
    settings.mask[0], settings.matrix[0, 0] = True, 4
    yield f(X), f(X)
    settings.mode, settings.size, settings.labels[0] = Mode.SCALE, 3, "c"
    yield f(X), f(X)


@story(2)
def a_masked_global_keeps_its_mask(jit):
    masked = np.ma.array(ramp(4), mask=[0, 1, 0, 0])
    f = jit(lambda x: x * np.sum(np.asanyarray(masked)))
    yield f(X)
    masked[0] = np.ma.masked
    yield f(X)


@story(2)
def memos_hold_real_values(jit):
    memo = {}

    @functools.cache
    def window(n):
        return np.hanning(n)

    def plain(x):
        if len(x) not in memo:
            memo[len(x)] = np.linspace(0, 1, len(x))
        return x * memo[len(x)] + window(len(x))

    f = jit(plain)
    yield f(X), f(X), f(X), memo, plain(X), window(4)


@story(1)
def a_cached_property_is_stored(jit):
    class Grid:
        @functools.cached_property
        def points(self):
            return np.arange(4.0)

    grid = Grid()
    yield jit(lambda x: x * grid.points)(X), vars(grid)


@story(1)
def a_context_manager_changes_state(jit):
    box = Box(scale=1.0)

    @contextlib.contextmanager
    def doubled():
        box.scale *= 2
        yield
        box.scale += 1

    @jit
    def f(x):
        with doubled():
            return x * box.scale

    for _ in range(3):
        yield f(X), box.scale


@story(1)
def results_are_made_anew(jit):
    box = Box(op=None)

    @jit
    def f(x, k):
        box.op, shared = np.mean, [x + k]
        return set(), bytearray(2), shared, shared, box, lambda y: y + shared[0] * k, f"{x.sum():.1f} at {k}"

    for x in (X, -X):
        members, data, first, second, same, closure, text = f(x, 2)
        yield members, data, first is second, same is box, box.op is np.mean, closure(1), text
        members.add(1), data.append(1)


@story(1)
def a_reshaped_copy_of_an_irregular_view_is_a_copy(jit):
    @jit
    def f(x):
        x.ravel()[:] = 0
        x.reshape(-1, 1)[0] = -1

    base = ramp(32).astype(">f8")
    yield f(base[::4]), base.astype(float)


@story()
def an_array_changes_its_form(jit):
    box = Box(table=ramp(2, 3))
    f = jit(lambda: (box.table * 2, box.table.sum(0)))
    yield f()
    box.table.shape = (3, 2)
    yield f()
    unaligned = np.zeros(49, np.uint8)[1:].view(np.float64).reshape(3, 2)
    tagged = ramp(3, 2).view(np.dtype(np.float64, metadata={"unit": "m"}))
    for box.table in (ramp(2, 3).T, ramp(3, 2, dtype=np.int64), ramp(3, 2, 1), unaligned, np.float64(2), tagged) * 2:
        yield f()


@pytest.mark.parametrize(("story", "most_compiles"), story)
def test_a_story_goes_as_in_python(story, most_compiles, backend):
    check_story(story, backend, most_compiles)


def test_a_global_is_an_input_and_no_constant():
    weights = ramp(300, 300)
    assert "constant" not in fusee.jit(lambda x: x @ weights).lower(ramp(2, 300)).ir


def test_a_program_keeps_neither_arguments_nor_the_state_that_was_replaced():
    box, data = Box(w=ramp(4)), ramp(4)
    f = fusee.jit(lambda g, x: g(x) * box.w)
    given = [box.w, data, lambda x, data=data: x * data]
    f(given[2], X)
    references = list(map(weakref.ref, given))
    box.w = given = data = None
    assert [reference() for reference in references] == [None] * 3


def test_new_closures_share_a_program():
    f = fusee.jit(lambda g, x: g(x))
    for n in range(5):
        assert_same(f(lambda x, data=X * n: x * data, X), X * X * n)
    assert f.cache_info().misses == 1


def test_no_finaliser_runs_on_a_mirror():
    class Logger:
        def __init__(self):
            self.file, self.k = io.StringIO(), 2.0

        def __del__(self):
            self.file.close()

    logger = Logger()
    fusee.jit(lambda logger, x: x * logger.k * (not logger.file.closed))(logger, X)
    gc.collect()
    assert not logger.file.closed


def test_other_threads_see_a_class_as_it_is_while_it_is_traced():
    inside, leave = threading.Event(), threading.Event()

    class Settings:
        gain = 2.0

    def f(x):
        gain = Settings.gain
        inside.set(), leave.wait()
        return x * gain

    (thread := threading.Thread(target=fusee.jit(f), args=[X])).start()
    inside.wait()
    seen = Settings.gain
    leave.set(), thread.join()
    assert type(seen) is float and vars(Settings)["gain"] == 2.0


def test_a_pullback_keeps_the_state_that_it_was_made_with():
    box = Box(w=ramp(4))
    _, pullback = fusee.vjp(lambda x: x * box.w, X)
    box.w *= 2
    assert_same(pullback(np.ones(4))[0], X)


def rebinds_in_a_body(box):
    def body(_, total):
        box.t += 0.5
        return total + box.t

    return fusee.fori_loop(0, 10, body, 0.0)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda items: next(items), iter([1, 2]), "iterator from outside"),
        (lambda items: items.get(), queue.Queue(), "a queue or an iterator from outside"),
        (lambda file: file.read(1), io.BufferedReader(io.BytesIO(b"ab")), "is a file"),
        (lambda x: zip([x + 1], [x]), X, "zip that a compiled program can't make"),
        (lambda x: {"a": x + 1}.values(), X, "dict_values that a compiled program can't make"),
        (lambda x: (v for v in [x]), X, "generator that a compiled program can't make"),
        (rebinds_in_a_body, Box(t=0.0), "rebinds Box.t"),
        (lambda box: box.names.sort(), Box(names=np.array(["b", "a"])), "changes argument box.names"),
    ],
)
def test_what_a_program_cannot_repeat_is_refused(function, argument, message):
    with pytest.raises(fusee.UnsupportedError, match=message):
        fusee.jit(function)(argument)


def test_the_warning_names_the_state_that_keeps_changing():
    f = fusee.jit(lambda: np.array([0] * size), backend="numpy")
    with pytest.warns(UserWarning, match="Python needs the value of size"):
        for size in range(10):  # noqa: B007
            f()


def test_an_export_freezes_the_state_and_refuses_to_change_it(tmp_path):
    box = Box(w=ramp(4), count=0)
    fusee.export(lambda x: x * box.w, X, path=tmp_path)
    assert "model(const double *x, double *out0)" in (tmp_path / "model.h").read_text()
    for function in (lambda x: box.w.fill(0), lambda x: setattr(box, "count", box.count + 1)):
        with pytest.raises(fusee.UnsupportedError, match="box"):
            fusee.export(function, X, path=tmp_path)


def test_a_large_writeable_host_array_warns_once_on_a_gpu():
    table = np.ones(1 << 18)
    with pytest.warns(UserWarning, match="table.*device_put") as caught:
        f = fusee.jit(lambda x: x * table.sum(), backend="triton")
        f.lower(X), f.lower(X[1:])
    assert len(caught) == 1
    table.flags.writeable = False
    assert fusee.jit(lambda x: x * table.sum(), backend="triton").lower(X).stats.transfers == 1


@pytest.mark.gpu
def test_state_on_a_gpu_is_live_and_moves_the_call_there(cupy):
    ours, theirs = fusee.device_put(X, "cuda"), cupy.ones(4)

    @fusee.jit
    def f(x):
        ours[...] += theirs
        return ours * x

    for n in (1, 2):
        assert f(X).device == "cuda:0"
        assert_same(ours, X + n)
    assert_same(fusee.jit(lambda x: x + ours, device="cpu")(X), 2 * X + 2)


@pytest.mark.parametrize("count", [100, 1000])
def test_many_numbers_are_not_many_parameters(count, jit):
    def f(x, values):
        for value in values:
            x = x / 2 + value
        return x * sum(values), np.array([[v, -v] for v in values]), np.unique(np.array(values) % 2)

    compiled = jit(f)
    for values in [[float(n) for n in range(count)], [n + 0.5 for n in range(count)]]:
        check_calls(lambda: (f, [(ramp(3), values)]), lambda _: compiled)  # noqa: B023
    assert compiled.lower(ramp(3), values).ir.count("parameter") == 1


@pytest.mark.parametrize(
    "read", [lambda: os.environ["RATE"], lambda: os.environ.get("RATE", "0"), lambda: os.getenv("RATE", default="0")]
)
def test_the_environment_is_live(read, monkeypatch):
    compiled = fusee.jit(lambda x: x * float(read()))
    for rate in (2, 3):
        monkeypatch.setenv("RATE", str(rate))
        assert_same(compiled(X), X * rate)


def test_entropy_and_clocks_are_read_on_each_call():
    compiled = fusee.jit(lambda: (secrets.randbelow(2**60), secrets.randbits(60), time.perf_counter_ns()))
    assert all(a != b for a, b in zip(compiled(), compiled(), strict=True))


@pytest.mark.parametrize("make", [lambda: os.urandom(4), lambda: uuid.uuid4(), lambda: secrets.token_hex()])
def test_an_object_made_from_entropy_is_refused(make):
    with pytest.raises(fusee.UnsupportedError, match="entropy"):
        fusee.jit(make)()


@pytest.mark.parametrize("read", [lambda file: file.tell(), lambda file: len(file.getvalue()), lambda file: next(file)])
def test_reading_a_file_in_memory_is_refused(read):
    file = io.StringIO("a line")
    with pytest.raises(fusee.UnsupportedError, match="is a file"):
        fusee.jit(lambda x: x + read(file))(X)

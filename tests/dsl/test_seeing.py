"""Profiles, drawings, progress and `python -m fusee`."""

import io
import json
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from oracle import assert_same, sample

import fusee
from fusee import __main__ as report
from fusee.programs import codegen, program, progress, staging


def network(x, w, scale):
    y = np.tanh(x @ w) * scale
    y = fusee.fori_loop(0, 5, lambda _, y: y[::-1] * 0.5 + 1, y)
    return fusee.cond(y.sum() > 0, lambda y: np.sort(y), lambda y: np.cos(y), y)


ARGS = sample(64, 48), sample(48, 48), 0.5
compiled = pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=pytest.mark.gpu)])


@compiled
def test_a_profile_times_the_steps_that_ran(jit, tmp_path):
    f, began = jit(network), time.perf_counter()
    with fusee.profile() as p:
        results = [f(*ARGS) for _ in range(3)]
    steps, elapsed = p.steps, time.perf_counter() - began
    for result in results + [f(*ARGS) for _ in range(3)]:
        assert np.array_equal(np.asarray(result), np.asarray(results[0]))
    with fusee.disable_jit():
        assert_same(results[0], network(*ARGS))
    assert p.steps == steps and f.cache_info() == (5, 1)
    assert 0 < sum(step.seconds for step in steps) < elapsed
    (product,) = [step for step in steps if step.name == "network: matmul"]
    assert (product.runs, product.nbytes) == (3, 3 * 4 * (2 * 64 * 48 + 48 * 48)) and "x @ w" in product.lines[0]
    assert sum(step.runs for step in steps if any("fori_loop" in line for line in step.lines)) >= 15
    assert re.search(rf" 3 +{product.gigabytes_per_second:.1f}  network: matmul\n +test_seeing.py:\d+: y =", str(p))
    p.save_trace(tmp_path / "trace.json")
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert len(spans) == sum(step.runs for step in steps)
    assert sum(span["dur"] for span in spans) == pytest.approx(sum(step.seconds for step in steps) * 1e6)


@compiled
def test_a_warm_function_is_profiled_by_what_it_touches_and_still_raises(jit):
    f, x = jit(lambda x, i: x[i] + 1), sample(100_000)
    for _ in range(3):
        f(x, np.arange(10))
    with fusee.profile() as p, pytest.raises(IndexError):
        np.asarray(f(x, np.arange(10) + len(x)))
    assert [(step.runs, step.nbytes) for step in p.steps if "kernel" in step.name] == [(1, 10 * (8 + 4 + 4))]


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [1, 12], ids=["one launch", "a CUDA graph"])
def test_a_warm_function_of_arrays_on_the_gpu_is_profiled(steps):
    def rotated(x):
        return fusee.fori_loop(0, steps, lambda _, x: np.roll(x, 1) + 1, x) if steps > 1 else np.roll(x, 1) + 1

    f, x = fusee.jit(rotated), sample(1000)
    there = fusee.device_put(x, "cuda")
    results = [f(there) for _ in range(3)]
    with fusee.profile() as p:
        results.append(f(there))
    assert sorted(step.runs for step in p.steps) == ([1, steps] if steps > 1 else [1])  # one copies the carry in
    for result in [*results, f(there)]:
        assert_same(result, np.roll(x, steps) + steps)


@pytest.mark.gpu
def test_a_trace_has_copies_and_kernels_on_tracks_of_their_own(tmp_path):
    host = fusee.empty((1 << 22,), dtype=np.float32, pinned=True)
    host[...] = 1
    with fusee.profile() as p:
        y = fusee.jit(np.exp)(fusee.device_put(host, "cuda", non_blocking=True))
        fusee.device_put(y, "cpu", non_blocking=True)
    p.save_trace(tmp_path / "trace.json")
    spans = {e["name"]: e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"}
    up, kernel, down = (spans[name] for name in ("copy to cuda:0", "exp: kernel0", "copy to cpu"))
    assert len({up["tid"], kernel["tid"], down["tid"]}) == 3 and up["ts"] < kernel["ts"] < down["ts"]


def test_the_drawing_joins_each_step_to_what_it_reads(lower):
    def f(x, w):
        w += 1
        return np.exp(x @ w)

    text = fusee.jit(f).lower(*ARGS[:2]).graphviz()
    edges = "argument1 step1, argument0 step2, step1 step2, step2 step3, step3 result0, step1 result1"
    assert {" ".join(edge) for edge in re.findall(r"(\w+) -> (\w+)", text)} == set(edges.split(", "))
    assert 'label="w, written"' in text and "np.exp(x @ w)" in text
    text = lower(network, *ARGS).graphviz()
    assert text.count("subgraph") == 4 and "loop of" in text and "dashed" in text


def test_a_notebook_gets_text_and_with_graphviz_a_picture_in_which_names_stay_text(monkeypatch):
    key = '"]; <b>&lt; \\N'
    lowered = fusee.jit(lambda tree: network(*tree[key])).lower({key: ARGS})
    outside_strings = re.sub(r'"(\\.|[^"\\])*"', "", lowered.graphviz())
    assert "<b>" not in outside_strings and '"' not in outside_strings
    if shutil.which("dot"):
        assert "&lt;b&gt;&amp;lt;" in lowered._repr_mimebundle_()["image/svg+xml"]
    monkeypatch.setenv("PATH", "")
    assert lowered._repr_mimebundle_() == {"text/plain": lowered.explain()}


class Screen(io.StringIO):
    def __init__(self, monkeypatch, is_terminal=True, quiet_seconds=0):
        super().__init__()
        self.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stderr", self)
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
        monkeypatch.setattr(progress, "TICK_SECONDS", 0.05)

    def line(self):
        """What a terminal would show now."""
        shown = ""
        for text in self.getvalue().split("\r"):
            shown = text + shown[len(text) :]
        return shown.rstrip()

    def wait_for(self, pattern):
        deadline = time.monotonic() + 60
        while not re.fullmatch(pattern, self.line()):
            assert time.monotonic() < deadline, self.line()
            time.sleep(0.005)


def test_each_stage_of_a_long_compile_shows_on_a_terminal(monkeypatch):
    def slowed(owner, name, text):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (screen.wait_for(rf"fusee, \d+ s: {text}"), real(*args))[1])

    def unrolled(x):
        while not re.fullmatch(r"fusee, \d+ s: unrolled [\d,]+ operations", screen.line()):
            x * x
        screen.wait_for("")  # as at a debugger's prompt
        return x + 1

    screen = Screen(monkeypatch)
    slowed(staging, "simplify", r"simplifying [\d,]+ operations")
    slowed(program, "make_plan", "planning kernels")
    slowed(program, "Code", "writing code")
    slowed(codegen.Code, "_build_c", r"(compiling one file|compiled \d of 2 files)")
    assert_same(fusee.jit(unrolled)(ARGS[0]), ARGS[0] + 1)
    assert screen.line() == "" and screen.getvalue().endswith("\r")


@pytest.mark.parametrize(("is_terminal", "quiet_seconds"), [(True, 0), (True, 1000), (False, 0)])
def test_only_a_long_compile_on_a_terminal_shows_progress(monkeypatch, is_terminal, quiet_seconds):
    screen, build = Screen(monkeypatch, is_terminal, quiet_seconds), codegen.Code._build_c
    shows = is_terminal and not quiet_seconds

    def slow_build(*args):
        screen.wait_for(r"fusee, \d+ s: compiled \d of [23] files") if shows else time.sleep(0.2)
        return build(*args)

    monkeypatch.setattr(codegen, "FILE_CHARACTERS", 1)
    monkeypatch.setattr(codegen.Code, "_build_c", slow_build)
    fusee.jit(lambda x, y: (x + 1, y * 2))(sample(3), sample(5))
    assert bool(screen.getvalue()) == shows and screen.line() == ""


def test_the_report_and_clearing_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FUSEE_NUM_THREADS", "3")
    text = subprocess.check_output([sys.executable, "-m", "fusee"], text=True, cwd=tmp_path)
    rows = dict(line.split(maxsplit=1) for line in text.splitlines())
    assert list(rows) == ["fusee", "compiler", "vectors", "BLAS", "threads", "Triton", "GPU", "cache"]
    assert "bits" in rows["vectors"] and rows["threads"].startswith("3 ") and rows["cache"].startswith(str(tmp_path))
    (tmp_path / "mine").touch()
    assert len(list(tmp_path.iterdir())) > 1 and report.main(["--clear-cache"]) == 0
    assert [entry.name for entry in tmp_path.iterdir()] == ["mine"]
    monkeypatch.setenv("CC", "no-such-compiler")
    assert report.main([]) == 1 and "Install a C compiler" in capsys.readouterr().out

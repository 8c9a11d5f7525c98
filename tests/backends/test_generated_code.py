"""The spelling tables, vectorisation, threads and the disk cache."""

import ast
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from oracle import assert_same, sample
from workloads import WORKLOADS, Data

import fusee
from fusee.backends import cache
from fusee.backends.c import compiler
from fusee.backends.c import spelling as c
from fusee.backends.triton import spelling as triton
from fusee.ir.kernel.complex_maths import COMPLEX
from fusee.ir.kernel.compositions import COMPOSITIONS
from fusee.ir.scalar import FUNCTIONS
from fusee.runtime import support


@pytest.mark.parametrize("table", [c.SPELLINGS, triton.SPELLINGS], ids=["c", "triton"])
def test_every_scalar_function_is_spelled_or_composed(table):
    for name, function in FUNCTIONS.items():
        for kind in function.kinds:
            known = name in COMPLEX if kind == "c" else (name, kind) in COMPOSITIONS or name in table
            assert known or name == "complex", f"{name} for kind {kind}"
    assert c.SPELLINGS.keys() == triton.SPELLINGS.keys() - {"gather"}  # only a GPU's lanes exchange values


def maths(x):
    return (
        np.exp(x) + np.log(x) + np.tanh(x) + np.sin(x) * np.cos(x) + fusee.erf(x) + x ** (x + 1) + np.arctan2(x, x + 1)
    )


def integers(x):
    return np.where(x > 3, x * x, x // 3).sum(1), np.maximum(x, 1) >> 1


def truths(x):
    return (x > 3) * x[::-1], np.where(x > 1, x < 5, x[::-1] > 2), (x[:, :100] != x[0, :100]).sum(1)


def pairs(x):
    return np.where(x[:, :256, None] > 1, x.reshape(64, 256, 2), 0), np.exp(np.cumsum(x, 1)) % 3


def strides(x):
    return np.exp(x[:, ::-2]), np.exp(x[:, :500].reshape(-1, 5)[:, :2]).prod(1)


PROGRAMS = {name: WORKLOADS[name] for name in WORKLOADS if name not in ("tiny_call", "add_transposed")}
TYPED = [(maths, "f8"), (integers, "i1"), (integers, "i4"), *((f, "f4") for f in (maths, truths, pairs, strides))]
for _function, _dtype in TYPED:
    PROGRAMS[f"{_function.__name__} {_dtype}"] = lambda *_, f=_function, t=_dtype: (f, [sample(64, 512, dtype=t)])


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_simd_loop_is_vectorised(name):
    cc = compiler.command()
    if platform.machine() != "x86_64" or b"Free Software" not in subprocess.check_output([*cc, "--version"]):
        pytest.skip("reads the reports of gcc for x86-64")
    function, args = PROGRAMS[name](np, Data(), False)
    source = fusee.jit(function).lower(*args).source
    flags = [flag.replace("native", "x86-64-v3") for flag in compiler.flags_for(False, False)]
    words = [*cc, *flags, f"-I{compiler.INCLUDE}", "-fopt-info-vec-missed", "-S", "-o", os.devnull, "-x", "c", "-"]
    report = subprocess.run(words, input=source, text=True, capture_output=True, check=True).stderr
    lines = source.splitlines()
    missed = {
        int(line.split(":")[1])
        for line in report.splitlines()
        if line.startswith("<stdin>") and "couldn't vectorize" in line
    }
    # gcc names a line of the loop's body. Loops of a few lanes are left to its block vectoriser.
    for number in (number for number in missed if not lines[number - 1].startswith("FZ_MULTIPLY")):
        header = next((n for n in range(number - 1, 0, -1) if lines[n].lstrip().startswith("for")), 1)
        assert "omp simd" not in lines[header - 1] or any(f"< {n};" in lines[header] for n in (1, 2, 4)), lines[header]
    assert "omp simd" in source


def test_results_do_not_depend_on_the_number_of_threads():
    f = fusee.jit(lambda x: (np.sin(x).sum(), x.sum(0), x.var(1)))
    x, runs = np.random.default_rng(0).random((3000, 700), np.float32), set()
    try:
        for threads in (1, 2, 7):
            support.load().set_threads(threads)
            runs |= {b"".join(result.tobytes() for result in f(x)) for _ in range(3)}
    finally:
        support.load().set_threads(support.thread_count())
    assert len(runs) == 1


def run(program, **environment):
    header = "import os, numpy as np, fusee\nf = fusee.jit(lambda x: np.exp(x).sum())\nx = np.zeros(1 << 20)\n"
    command = [sys.executable, "-c", header + program]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120).strip()


def test_the_pool_uses_the_threads_asked_for_and_survives_fork():
    program = """
count = lambda: len(os.listdir("/proc/self/task"))
before = count()
f.lower(x).compile(); import time; time.sleep(0.2)
f(x)
workers = count() - before
if not os.fork():
    os._exit(int(f(x) != len(x)))
print(workers, os.wait()[1])
"""
    assert run(program, FUSEE_NUM_THREADS="4") == "3 0"


def test_a_warm_cache_needs_no_compile_and_a_damaged_entry_is_a_miss(tmp_path):
    folder = tmp_path / "a cache"
    program = "import subprocess; real = subprocess.run; calls = []\n"
    program += (
        "subprocess.run = lambda *a, **k: (calls.append(1), real(*a, **k))[1]\nprint(f(x) == len(x), len(calls) > 0)"
    )
    assert [run(program, FUSEE_CACHE_DIR=str(folder)) for _ in range(2)] == ["True True", "True False"]
    assert folder.stat().st_mode & 0o777 == 0o700
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:3000])
    assert run(program, FUSEE_CACHE_DIR=str(folder)) == "True True"


def test_an_unusable_cache_folder_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert_same(fusee.jit(lambda x: x * 77)(sample(3)), sample(3) * 77)


@pytest.mark.parametrize(
    ("mode", "is_private", "is_used"), [(0o770, True, True), (0o770, False, False), (0o707, True, False)]
)
def test_a_cache_folder_that_others_can_write_is_not_used(tmp_path, monkeypatch, mode, is_private, is_used):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_is_private_group", lambda _: is_private)
    tmp_path.chmod(mode)
    assert (cache.fetch(f"fusee-{mode}-{is_private}", lambda: b"code")[0].parent == tmp_path) == is_used


def test_the_cache_is_bounded_and_leaves_other_files_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 10_000)
    (tmp_path / "mine").write_bytes(bytes(50_000))
    for number in range(30):
        cache.fetch(f"fusee-{number}", lambda: bytes(1000))
    assert 5_000 < cache.size() <= 10_000 and (tmp_path / "mine").exists()


def test_a_parse_that_loses_a_race_with_another_thread_is_repeated(monkeypatch, tmp_path):
    pytest.importorskip("triton.compiler")
    parse, failures = ast.parse, [SystemError("AST constructor recursion depth mismatch (before=48, after=110)")]

    def racing(source, *args, **kwargs):
        if failures and "def kernel" in source:
            raise failures.pop()
        return parse(source, *args, **kwargs)

    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ast, "parse", racing)
    fusee.jit(lambda x: x * 106905, backend="triton").lower(sample(3)).compile()
    assert not failures


def test_names_and_comments_stay_text(jit):
    def f(tree):
        return sum(tree.values())  # ends a C comment */ or continues a line ??/ \

    keys = ["*/ int", "a\nb", '"; exec', "9", "é", "errors"]
    assert_same(jit(f)({key: sample(3) for key in keys}), sample(3) * len(keys))
    assert "\\" not in jit(f).lower({key: sample(3) for key in keys}).source

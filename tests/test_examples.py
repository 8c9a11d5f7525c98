"""Scripts check themselves. Each other example is compared with the same text without the decorator."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_same

import fusee
from fusee.runtime import devices

FOLDER = Path(__file__).parents[1] / "examples"
SMALL = {
    "cavity": {"n": 6},
    "kmeans": {"n": 200, "clusters": 3},
    "lattice_boltzmann": {"ny": 4, "nx": 5},
    "nbody": {"n": 20},
    "transformer": {"layers": 2, "width": 8, "heads": 2, "vocabulary": 11, "batch": 2, "length": 5},
}
# Each script, and something that it prints.
SCRIPTS = {
    "01_first_jit": "hits=1, misses=2",
    "02_ir_and_code": "library call: matmul",
    "03_mutation_and_loops": "loop of a run-time number of trips",
    "04_grad_and_vmap": "each example:",
    "07_deterministic_fill": "[nan nan] [127 127] [ True  True]",
    "08_free_views": "kernels=0",
    "09_scoped_cse": "libdevice.exp",
    "11_python_loops": "orbit 1234 is open: its eccentricity is 1.50",
    "classifier": "accuracy on new points",
    "heat_fit": "diffusivity 0.18",
    "option_prices": "delta (exact)",
}
ASSERTIONS, STREAMS, NEW_OP = "05_assertions", "06_streams_and_pinned_memory", "10_adding_an_op"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)

    def run(name, decorator):
        path = FOLDER / f"{name}.py"
        source = path.read_text()
        if decorator is None:
            source, removed = re.subn(r"(?m)^(from fusee import jit| *@jit)$", "", source)
            assert removed == 2 and "fusee" not in source
        namespace = {"__name__": name}
        with monkeypatch.context() as patch:
            patch.setattr(fusee, "jit", decorator)
            exec(compile(source, path, "exec"), namespace)
        return namespace

    return run


@pytest.fixture
def output_of(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_example_is_listed_and_tested():
    names = {path.stem for path in FOLDER.glob("*.py")} - {"harness"}
    assert names == set(re.findall(r"\]\((\w+)\.py\)", (FOLDER / "README.md").read_text()))
    tests = "".join(path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    assert not [name for name in names if name not in tests]


@pytest.mark.parametrize("name", SMALL)
def test_the_decorator_changes_no_result(load, jit, name):
    decorated = []

    def decorator(function):
        decorated.append(jit(function))
        return decorated[-1]

    results = [load(name, each)["simulate"](2, **SMALL[name]) for each in (decorator, None)]
    for got, want in zip(*results, strict=True):
        assert np.isfinite(want).all()
        assert_same(got, want, atol=1e-14)
    assert decorated[0].cache_info() == (1, 1)


@pytest.mark.parametrize("name", sorted(set(SMALL) - {"transformer"}))
def test_the_picture_is_drawn(load, name, tmp_path, capsys):
    pytest.importorskip("matplotlib").use("agg")
    example = load(name, None)
    results = example["harness"].compare(lambda steps: example["simulate"](steps, **SMALL[name]), 3, 1)
    example["harness"].show(example["draw"](*results), tmp_path / "picture.png")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
    assert "speed-up" in capsys.readouterr().out


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_script_passes_its_own_checks(output_of, name):
    assert SCRIPTS[name] in output_of(name)


def test_the_orbit_is_fitted_and_drawn(output_of, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    monkeypatch.syspath_prepend(FOLDER)
    assert "period: 11.3" in output_of("orbit_fit", str(tmp_path / "fit.png"))
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_assertions_tutorial(output_of, device):
    pattern = r"(?s)DeviceAssertionError: only positive.*index \(1,\).*IndexError: index 7 .*\[0\. +1\.0986"
    assert re.match(pattern, output_of(ASSERTIONS, device))


@pytest.mark.gpu
def test_the_streams_tutorial(output_of):
    assert "Two streams agree with NumPy." in output_of(STREAMS)


@pytest.mark.skipif(devices.gpu_count() > 0, reason="this machine has a GPU")
@pytest.mark.parametrize("command", [(ASSERTIONS, "cuda"), (STREAMS,)])
def test_a_gpu_tutorial_says_that_there_is_none(output_of, command):
    with pytest.raises(SystemExit, match="no GPU is available"):
        output_of(*command)


def test_the_tutorial_that_adds_an_op():
    # In a process of its own, since it changes the compiler's tables.
    assert "= softsign" in subprocess.check_output([sys.executable, FOLDER / f"{NEW_OP}.py"], text=True)

"""Each example against its original, which is the same text without the decorator."""

import re
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_same

import fusee

FOLDER = Path(__file__).parents[1] / "examples"
SMALL = {
    "cavity": {"n": 6},
    "kmeans": {"n": 200, "clusters": 3},
    "lattice_boltzmann": {"ny": 4, "nx": 5},
    "nbody": {"n": 20},
    "transformer": {"layers": 2, "width": 8, "heads": 2, "vocabulary": 11, "batch": 2, "length": 5},
}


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


def test_every_example_is_listed():
    assert {path.stem for path in FOLDER.glob("*.py")} == {*SMALL, "demo", "harness"}


@pytest.mark.parametrize("name", SMALL)
def test_the_decorator_changes_no_result(load, jit, backend, name):
    decorated = []

    def decorator(function):
        decorated.append(jit(function))
        return decorated[-1]

    results = [load(name, each)["simulate"](2, **SMALL[name]) for each in (decorator, None)]
    for got, want in zip(*results, strict=True):
        assert np.isfinite(want).all()
        assert_same(got, want, atol=1e-14)
    # A step that rebinds host attributes to GPU arrays has other arguments the second time.
    moves_its_state = backend == "triton" and name == "lattice_boltzmann"
    assert decorated[0].cache_info() == ((0, 2) if moves_its_state else (1, 1))


@pytest.mark.parametrize("name", sorted(set(SMALL) - {"transformer"}))
def test_the_picture_is_drawn(load, name, tmp_path, capsys):
    pytest.importorskip("matplotlib").use("agg")
    example = load(name, None)
    results = example["harness"].compare(lambda steps: example["simulate"](steps, **SMALL[name]), 3, 1)
    example["harness"].show(example["draw"](*results), tmp_path / "picture.png")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
    assert "speed-up" in capsys.readouterr().out

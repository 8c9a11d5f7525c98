"""Reverse mode through random loop nests, against forward mode, which keeps no history. The settings are those of
`test_programs.py`."""

import random
import re

import numpy as np
import pytest
from fuzz.exactness import load
from fuzz.nests import write_nest
from fuzz.test_programs import COUNT, SEED

import fusee
from fusee.ir import reversal, undoing

# With these, small arrays are undone and short loops are checkpointed too.
SETTINGS = [{}, {"SMALLEST_UNDONE": 0}, {"SMALLEST_UNDONE": 0, "MOST_SAVED_AT_CAPACITY": 0, "USUAL_SLOTS": 2}]


def float_nest(chance):
    while "np.float64" not in (source := write_nest(chance, 300)):
        pass
    return re.sub(r"(?m)^(    return \()", r"\1a, b, c, d, ", source)


@pytest.mark.parametrize("number", range(COUNT or 9))
def test_both_modes_agree(number, monkeypatch):
    for name, value in SETTINGS[number % len(SETTINGS)].items():
        monkeypatch.setattr(undoing if hasattr(undoing, name) else reversal, name, value)
    f, arguments = load(source := float_nest(random.Random(f"{SEED} {number}")))
    *arrays, p, n = arguments(0)
    tangents = [np.random.default_rng(0).integers(-3, 4, x.shape).astype(float) for x in arrays]

    def total(arrays, p, n):
        return sum(np.sum(np.sin(x / 7.0)) for x in f(*(x.copy() for x in arrays), p, n))

    try:
        want = fusee.jit(lambda *args: fusee.jvp(lambda x: total(x, *args[1:]), args[:1], [tangents])[1])(arrays, p, n)
    except (IndexError, AssertionError) as error:
        with pytest.raises(type(error)):
            fusee.jit(fusee.grad(total))(arrays, p, n)
    else:
        got = sum(map(np.vdot, fusee.jit(fusee.grad(total))(arrays, p, n), tangents))
        np.testing.assert_allclose(got, want, 1e-8, 1e-8, err_msg=source)

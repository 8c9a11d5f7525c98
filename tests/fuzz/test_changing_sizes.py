"""Random programs, called with sizes that change and with masks of every density.

FUSEE_FUZZ_COUNT and FUSEE_FUZZ_SEED make a longer run, or another.
"""

import copy
import importlib.util
import os
import random
import warnings

import numpy as np
import pytest
from oracle import check_calls

COUNT, SEED = int(os.environ.get("FUSEE_FUZZ_COUNT", 3)), int(os.environ.get("FUSEE_FUZZ_SEED", 0))

# Each makes a vector from the vectors v and w, of any lengths, the matrix a, the int k and the level p.
VECTORS = """
{v} * 2 - len({v}); {v}[::-1]; {v}[1:]; {v}[:-2]; {v}[::2]; {v}[:k]; {v}[k // 2 :]; {v}[: len({w})]; {v}[-k:]
{v}[{v} % 8 < p]; {v}[{v} % 8 < p]; {v}[{v} > {w}.sum() % 9]; np.flatnonzero({v} % 8 < p); np.unique({v} % 13)
np.concatenate([{v}, {w}]); np.append({v}, k); np.roll({v}, 1); np.cumsum({v}) % 31; np.sort({v}); np.diff({v})
np.arange(len({v})); np.arange(k) + {v}.sum(); np.zeros(len({v}) // 2, int); np.where({v} % 8 < p, {v}, k)
np.repeat({v}, 2); np.repeat({v}, abs({v}) % 3); np.bincount(abs({v}) % 11); np.trim_zeros({v} % 2)
np.delete({v}, {v} % 3 == 0); np.setdiff1d({v}, {w}); {v} + {v}[::-1]; {v} + {w}; {v}[abs({w}) % max(len({v}), 1)]
a.sum(0); a.sum(1); a.ravel(); a.T.ravel(); a[a % 8 < p]; a[a.sum(1) % 8 < p].sum(0); a[:, a.sum(0) % 8 < p].sum(1)
a[1:, ::2].max(1, initial=0); np.argwhere(a % 8 < p)[:, 1]; (a * 1.0 @ a.T).astype(int).sum(0) % 17; a[:k].ravel()
(a[a.sum(1) % 8 < p] * 1.0 @ a.T).astype(int).sum(1) % 19; ({v}[:, None] - {w}).sum(1) % 23; np.tile({v}, 2)
"""
STATEMENTS = [
    "{v}[{v} % 8 < p] += 1",
    "{v}[1:] = {v}[:-1]",
    "a[a.sum(1) % 8 < p] -= 1",
    "for i in range(1, len({v})): {v}[i] = ({v}[i] + {v}[i - 1]) % 29",
    "for i in range(len(a)): a[i, :i] += k",
    "for _ in range(k % 3): a[1:] = a[:-1] + 1",
    "{n} = {v}[{v} > -99]\n    while {n}.size > 4: {n} = {n}[{n} < {n}.max()]",
    "{n} = [0]\n    for item in {v}:\n        if item % 8 < p: {n}.append(item)\n    {n} = np.array({n})",
]


def program(pick):
    names, lines = ["x", "y"], []
    for number in range(pick.randint(1, 5)):
        fields = {"v": pick.choice(names[-2:]), "w": pick.choice(names), "n": f"v{number}"}
        vector = pick.choice(VECTORS.strip().replace("\n", "; ").split("; "))
        form = pick.choice(STATEMENTS) if pick.random() < 0.25 else f"{{n}} = {vector}"
        lines.append(form.format(**fields))
        names += [fields["n"]] if "{n}" in form else []
    lines.append(f"return {names[-1]} + 0, len({names[-2]}), (abs({pick.choice(names)}) / 7).sum(), (abs(a) / 7).sum()")
    return "import numpy as np\ndef f(x, y, a, k, p):\n" + "".join(f"    {line}\n" for line in lines)


def arguments(pick, longest):
    n, m, k = (pick.choice([0, 1, 2, 3, *(pick.randint(4, longest) for _ in range(8))]) for _ in range(3))
    rng = np.random.default_rng(pick.getrandbits(32))
    x, y, a = (rng.integers(0, 64, shape) for shape in (n, pick.choice([n, m]), (n, m)))
    return x, y, a, k, pick.randint(0, 8)


@pytest.mark.parametrize("number", range(COUNT))
def test_agrees_with_numpy_and_with_a_first_call(jit, backend, number, tmp_path):
    pick = random.Random(f"{SEED} {number}")
    (path := tmp_path / "fuzzed.py").write_text(source := program(pick))
    print(source)
    spec = importlib.util.spec_from_file_location("fuzzed", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    calls = [arguments(pick, 14 if backend == "triton-interpreter" else 150) for _ in range(6)]
    compiled = jit(module.f)
    with warnings.catch_warnings(action="ignore"):
        check_calls(lambda: (module.f, copy.deepcopy(calls)), lambda _: compiled)
        exactly = {"rtol": 0} if backend == "c" else {}
        check_calls(
            lambda: (module.f, copy.deepcopy(calls[-1:])), lambda _: same_as(compiled, jit(module.f), **exactly)
        )


def same_as(used, fresh, rtol=1e-12):
    def both(*args):
        for got, want in zip(used(*copy.deepcopy(args)), results := fresh(*args)):
            np.testing.assert_allclose(np.asarray(got), np.asarray(want), rtol=rtol)
        return results

    return both

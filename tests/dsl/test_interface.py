"""The names that fusee shares with JAX, beyond derivatives and loops: rules, shapes, callbacks, trees and types."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
from oracle import Box, assert_same, assert_slopes, check, ramp

import fusee
from fusee import ShapeDtypeStruct, grad, tree, vmap
from fusee.namespaces import declared, numpy_names


@fusee.custom_jvp
def softplus(x):
    return np.log1p(np.exp(x))


@softplus.defjvp
def _(primals, tangents):
    return softplus(*primals), tangents[0] * (1 - 1 / (1 + np.exp(primals[0])))


def test_custom_jvp(jit):
    x = np.array([0.0, 1000.0])
    assert_same(jit(vmap(grad(softplus)))(x), np.array([0.5, 1]))
    assert_same(jit(lambda x: fusee.jvp(softplus, [x], [np.ones(2)])[1])(x), np.array([0.5, 1]))
    assert_slopes(softplus, ramp(3))
    assert pickle.loads(pickle.dumps(softplus)) is softplus


def test_custom_jvp_with_fixed_arguments_and_shares():
    scaled = fusee.custom_jvp(lambda f, x: f(x), nondiff_argnums=(0,))
    scaled.defjvp(lambda f, primals, tangents: (f(*primals), 2 * tangents[0]))
    product = fusee.custom_jvp(lambda a, b: a * b)
    product.defjvps(lambda change, result, a, b: 10 * change, None)
    assert grad(lambda x: scaled(np.sin, x))(1.0) == 2 and grad(product, (0, 1))(2.0, 3.0) == (10, 0)


def test_a_rule_refuses_a_function_that_writes_to_its_argument():
    double = fusee.custom_vjp(lambda x: np.multiply(x, 2, out=x))
    double.defvjp(lambda x: (x * 2, None), lambda _, g: (g * 2,))
    with pytest.raises(fusee.UnsupportedError, match="writes to an argument"):
        grad(lambda x: double(x + 1).sum())(ramp(3))


@pytest.mark.parametrize("index", [-3, 0, 1, 2, 9])
def test_switch(jit, index):
    def f(i, x):
        return fusee.switch(i, [np.sin, lambda x: x * x, np.exp], x)

    check(jit, f, np.array(index), ramp(3))
    assert_slopes(lambda x: f(np.array(index), x), ramp(3))


def test_linearize(jit):
    def f(x):
        value, tangent_of = fusee.linearize(np.sin, x)
        return value, tangent_of(np.ones(3)), tangent_of(x)

    x = ramp(3)
    for got in f(x), jit(f)(x):
        assert_same(np.array(list(map(np.asarray, got))), np.array([np.sin(x), np.cos(x), x * np.cos(x)]))


def test_eval_shape():
    def f(pair, scale):
        return {"product": pair[0] @ pair[1] * scale, "count": (pair[0] > 0).sum()}

    want = {"product": ShapeDtypeStruct((10**6, 5), np.float32), "count": ShapeDtypeStruct((), np.int64)}
    assert fusee.eval_shape(f, (ShapeDtypeStruct((10**6, 3), "f4"), np.ones((3, 5), "f4")), scale=2.0) == want
    assert fusee.jit(lambda x: np.zeros(fusee.eval_shape(np.outer, x, x).shape))(ramp(3)).shape == (3, 3)


def test_pure_callback(jit):
    settings, seen = Box(scale=2.0), []

    def host(x, power):
        seen.append(type(x))
        return {"roots": np.sort(np.roots(x).real) * settings.scale, "power": power}

    def f(x):
        shapes = {"roots": ShapeDtypeStruct((2,), x.dtype), "power": x[0]}
        return fusee.pure_callback(host, shapes, x * 2, power=x[0])["roots"] + 1

    x, compiled = np.array([1.0, -3, 2]), jit(f)
    assert_same(compiled(x), np.array([3.0, 5]))
    settings.scale = 1.0
    assert_same(compiled(x), np.array([2.0, 3])), assert_same(f(x), np.array([2.0, 3]))
    assert_same(jit(vmap(f))(np.stack([x, x])), np.array([[2.0, 3]] * 2))
    assert seen == [np.ndarray] * 5


def test_a_callback_made_in_the_function_and_given_a_stack(jit):
    def f(x):
        return fusee.pure_callback(lambda v: np.cumsum(v, -1) + np.zeros(3), x, x, vmap_method="expand_dims")

    assert_same(jit(vmap(f))(ramp(2, 3)), ramp(2, 3).cumsum(1))


def test_a_callbacks_mistakes_are_raised(jit):
    with pytest.raises(TypeError, match=r"gave float64\[2\], not float64\[3\]"):
        np.asarray(jit(lambda x: fusee.pure_callback(lambda v: v[1:], x, x))(ramp(3)))
    with pytest.raises(fusee.UnsupportedError, match="no derivative"):
        grad(lambda x: fusee.pure_callback(np.sin, x, x).sum())(ramp(3))


@pytest.mark.parametrize("compiled", [True, False])
def test_indices_out_of_range_are_dropped_on_request(jit, compiled):
    def f(x, i):
        return x.at[i].set(-1, mode="drop"), x.at[i, 0].add(1, mode="clip"), x.at[i].get(mode="fill", fill_value=0)

    got = (jit(f) if compiled else f)(fusee.asarray(ramp(3, 1)), np.array([1, 7, -9, -1]))
    assert [np.asarray(x).ravel().tolist() for x in got] == [[1, -1, -1], [2, 3, 5], [2, 0, 0, 3]]


@dataclasses.dataclass
class Layer:
    weights: np.ndarray
    rate: float
    repeats: int
    name: str = "layer"


def loss(model):
    return sum(np.sum(layer.weights**2) * layer.rate * layer.repeats for layer in model["layers"])


@pytest.mark.parametrize("wrap", [fusee.jit, lambda f: f])
def test_a_step_on_dataclasses_with_int_fields(wrap):
    step = wrap(lambda model: tree.map(lambda x, slope: x - 0.5 * slope, model, grad(loss)(model)))
    (layer,) = step({"layers": [Layer(ramp(2), 0.25, 4)]})["layers"]
    assert (layer.weights.tolist(), layer.rate, layer.repeats, layer.name) == ([0, 0], -9.75, 4, "layer")


def test_trees_flatten_and_ravel():
    model = {"b": (Layer(ramp(2), 0.25, 4), None), "a": Box(x=np.float32(7))}
    leaves, structure = tree.flatten(model)
    assert structure == tree.structure(tree.unflatten(structure, leaves)) != tree.structure([1])
    assert len(tree.leaves(model)) == structure.num_leaves == 4
    assert tree.leaves([(1, 2), 3], is_leaf=lambda x: isinstance(x, tuple)) == [(1, 2), 3]
    vector, unravel = tree.ravel(model)
    again = unravel(vector * 2)
    assert vector.tolist() == [1, 2, 0.25, 7] and again["b"][0].repeats == 4
    assert_same(again["a"].x, np.float32(14))
    assert_same(fusee.jit(lambda m: tree.ravel(m)[0])(model), vector)
    with pytest.raises(ValueError, match=r"differ in structure at tree\['b'\]"):
        tree.map(np.add, model, {"a": model["a"], "b": [1]})


def test_every_array_name_is_declared_for_type_checkers():
    names = {name for name in vars(declared) if name[0] != "_"} - {"Any", "cast"}
    source = Path(fusee.__file__).read_text()
    optional = {"bfloat16", "matvec", "vecmat"}
    assert names - optional == {name for name in numpy_names.NAMES if f'"{name}"' not in source} - optional


TYPED = """
import fusee

def f(x: float, *, name: str) -> int: return 1

fusee.jit(f)(1.0, name="a").bit_length()
fusee.jit(static_argnames="name")(f).lower(1.0, name="a")
fusee.sin, fusee.fft.rfft, fusee.linalg.solve, fusee.random.gamma, fusee.tree.map
fusee.scan(lambda carry, x: (carry, "y"), 1, None, 3)[0].bit_length()
fusee.jit(f)(1.0, nam="a")  # wrong
fusee.jit(f)(1.0, name="a").upper()  # wrong
fusee.grad(f)(1.0, name=3)  # wrong
fusee.vmap(f)(1.0)  # wrong
fusee.scan(lambda carry, x: (carry, "y"), 1, None, 3)[0].upper()  # wrong
fusee.gard(f)  # wrong
"""


def test_signatures_reach_mypy(tmp_path, monkeypatch):
    api, root = pytest.importorskip("mypy.api"), Path(__file__).parents[2]
    (tmp_path / "fusee").mkdir()
    for path in [*(root / "dsl").iterdir(), root / "ir", root / "backends", root / "runtime"]:
        (tmp_path / "fusee" / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    report = api.run(["--follow-imports=silent", "--ignore-missing-imports", "-c", TYPED])[0]
    failing = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert failing == {n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}, report

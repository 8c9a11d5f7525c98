"""Everyday NumPy and Python that no protocol covers: selections by a mask, partial views, and what objects hold."""

import collections
import numbers
import pickle

import numpy as np
import pytest
from oracle import assert_same, check, check_calls, sample

import fusee

EXACT = {"atol": 1e-30}  # the samples' sums are exact, but the sign of a zero depends on their order


def test_ufuncs_of_lists(jit):
    def f(x, y, scale):
        assert np.add is np.add.reduce.__self__ and isinstance(np.sqrt, np.ufunc) and np.add.nin == 2
        return (
            *(np.maximum.reduce([x, y, x * y]), np.logical_and.reduce((x > 0, y < 1), 0), np.abs([x[0], scale])),
            *(np.add.outer([x[0], 1], [y[1], y[2]]), np.matmul([[x[0], 0], [0, 1]], [1, 2]), np.add.accumulate([x, y])),
        )

    check(jit, f, sample(5), sample(5, seed=1), -0.5, **EXACT)


def test_functions_of_a_selection(jit):
    def f(v, x, w):
        m = v > 0.5
        x[m] = x[m] / np.linalg.norm(x[m], axis=1, keepdims=True)
        x[~m] = x[~m, :][:, [2, 0, 1]] @ w
        v[m] = np.interp(v[m], [0, 1], [2, 3]) + np.polyval([1, 2], v[m]) + np.ones_like(v[m]) * np.asarray(v[m])
        return (
            *(np.nanmean(v[m]), np.count_nonzero(v[m] > 5), np.ptp(v[m]), np.linalg.norm(v[m]), np.dot(v[m], v[m])),
            *(np.average(x[m], 0, v[m]), np.average(v[m]), np.linalg.norm(x[m], axis=0)),
        )

    check(jit, f, sample(20, dtype=float), sample(20, 3, dtype=float), sample(3, 3, dtype=float), atol=1e-14)


def test_selected_indices_gather_and_scatter_and_the_others_are_not_checked(jit):
    def f(table, index, weights, out):
        live = (index >= -4) & (index < 6)
        out[live] = table[index[live], 1] + table[index[live]].sum(1)
        np.add.at(table, index[live], weights[live][:, None])
        np.subtract.at(table[:, 0], index[live], weights[live])
        table[index[live], 2] = weights[live]
        inside = live & (index >= 0)
        return np.bincount(index[inside], weights[inside], 6), np.bincount(index[inside], minlength=6)

    index = np.array([[0, 9, 5, -1], [5, -7, 2, 100]])
    check(jit, f, sample(6, 3), index, sample(2, 4), sample(2, 4, seed=1), **EXACT)


def test_a_selected_index_is_checked(jit):
    def f(x, index):
        x[index[index > 1]] = 0

    check_calls(lambda: (f, [(sample(4), np.array([-9, 2])), (sample(4), np.array([-9, 4]))]), jit)


@pytest.mark.parametrize("threshold", [0.0, 9.0])
def test_indexing_by_nonzero(jit, threshold):
    def f(x, y, threshold):
        x[np.where(x > threshold)] = 0
        i, j = np.nonzero(y[:-1] > threshold)
        y[i + 1, j] += x[i, j]
        x[:, np.flatnonzero(y[0] > threshold)] *= 2
        return x[i, j].sum(), i.size, (i * j).sum()

    check(jit, f, sample(5, 4), sample(5, 4, seed=1), threshold, **EXACT)


def test_unselected_values_get_no_derivative_from_a_scatter(jit):
    def loss(weights, index):
        totals, live = np.zeros(3), index < 3
        np.add.at(totals, index[live], weights[live])
        return totals @ np.array([1.0, 2.0, 3.0])

    assert_same(jit(fusee.grad(loss))(np.ones(4), np.array([2, 7, 0, 3])), np.array([3.0, 0, 1, 0]))


def test_sums_over_a_selection_have_numpys_dtypes(jit):
    def f(u, x):
        m = u > 4
        means = np.average(u[m], weights=u[m]), np.average(x[m], 0, u[m], keepdims=True)
        return *means, u[m] @ u[m], m[m] @ m[m], np.average(x[m], 1, x[m] ** 2 + 1).sum()

    check(jit, f, np.array([200, 100, 250, 3, 4, 5, 90], np.uint8), sample(7, 2))


def test_unselected_nans_do_not_reach_a_gradient(jit):
    def loss(weights, x, rows):
        known = ~np.isnan(rows).any(1)
        return np.sqrt(x[x > 0]).sum() + (rows[known] @ weights).sum() + (weights * rows[known]).sum()

    args = np.ones(2), np.array([4.0, -1.0, 0.0]), np.array([[1.0, 2.0], [np.nan, 5.0]])
    of_weights, of_x = jit(fusee.grad(loss, (0, 1)))(*args)
    assert np.asarray(of_weights).tolist() == [2, 4] and np.asarray(of_x).tolist() == [0.25, 0, 0]


def test_a_part_of_a_complex_array_is_not_contiguous(jit):
    def f(z):
        flat, packed = z.real.ravel(), np.ascontiguousarray(z.imag)
        z *= 2
        packed[0] = 9
        z.imag.flat[1] = 5
        return flat, packed, np.array([*z.real.strides, z.real.flags.c_contiguous])

    check(jit, f, sample(3, 4, dtype="c8"))


def test_real_and_imag_are_views(jit):
    def f(z, w):
        seen = z.real
        z *= 2
        z.real += 1
        z.imag[0] = 7
        w.real, w.imag = w.imag, w.real
        local = z.T * 1
        local[1:].imag *= -1
        return seen + 1, local

    check(jit, f, sample(3, 4, dtype="c8"), sample(5, dtype="c16"), **EXACT)


def test_flat_reads_copies_and_writes_through(jit):
    def f(x, y):
        diagonal = x.flat[::5]
        diagonal += 1
        x.flat[::5] += 2
        x[1:-1, 1:].flat[[0, 4]] = 9
        y.T.flat = [1, 2, 3, 4]
        x.flat[[1, 2]] = []
        local = x.ravel()
        local.shape = (2, -1)
        return diagonal, np.array(y.flat) + 1, x.flat[3], np.sum(y.flat), local, np.add(local.flat, x.flat), sum(y.flat)

    check(jit, f, sample(4, 4), sample(3, 2))


def test_flat_and_shape_outside_jit():
    x = fusee.asarray(np.zeros((2, 3)))
    x.T.flat[:2] = 1
    x.shape = 6
    assert x.tobytes() == np.array([1.0, 0, 0, 1, 0, 0]).tobytes() and fusee.jit(np.negative)(x).shape == (6,)


def test_a_traced_scalar_passes_for_its_type(jit):
    def f(x):
        kinds = (float, int, np.floating, np.generic, numbers.Number, np.ndarray)
        return np.array([[isinstance(v, kind) for kind in kinds] for v in (x.min(), x[0].item(), x.argmax(), x[...])])

    check(jit, f, sample(3, dtype=float))


class Stepper:
    def __init__(self):
        self.xp, self.u, self.time = np, np.ones(2), 0.0
        self.history = collections.deque([np.ones(2), np.ones(2)], maxlen=2)
        self.source = lambda scale=2: scale * self.time
        self.names = np.array(["left", "right"])

    def step(self):
        self.history.append(self.history[0] + self.history[1])
        change = self.xp.zeros(2)
        change[self.names == "left"] = self.history[-1][0]
        self.u = self.u + change + self.source()
        self.time += 1


def test_deques_modules_labels_and_lambdas_on_self(jit):
    plain, compiled, step = Stepper(), Stepper(), jit(Stepper.step)
    for number in range(5):
        if number == 3:
            plain.names[:] = compiled.names[:] = ["right", "left"]
        plain.step()
        step(compiled)
        assert_same(compiled.u, plain.u)
    assert_same(compiled.history[0], plain.history[0])
    assert compiled.xp is np and compiled.history.maxlen == 2


class Settings(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Forwarding(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class History(collections.deque):
    pass


class Layers(list):
    pass


@pytest.mark.parametrize("mapping", [Settings, Forwarding])
def test_subclasses_of_containers_are_read_and_written_on_each_call(mapping):
    @fusee.jit
    def step(state):
        state.history.append(state.history[0] + state.layers[0])
        state.total = state.total + state.history[-1]

    state = mapping(total=np.zeros(1), history=History([np.ones(1)], 1), layers=Layers([np.ones(1)]))
    for scale in (1.0, 2.0, 3.0):
        state.layers[0] = np.full(1, scale)
        step(state)
    assert (state.total.item(), state.history[0].item(), step.cache_info().misses) == (13, 7, 1)


def test_labels_can_be_returned():
    assert fusee.jit(lambda stepper: stepper.names)(Stepper()).tolist() == ["left", "right"]


def test_rebinding_an_attribute_of_a_registered_node_is_refused():
    class Node:
        def __init__(self, value):
            self.value = value

    fusee.register_pytree_node(Node, lambda node: ([node.value], None), lambda _, values: Node(*values))
    with pytest.raises(fusee.UnsupportedError, match="rebinds 'value' of a Node"):
        fusee.jit(lambda node: setattr(node, "value", node.value + 1))(Node(sample(2)))


def test_products_of_bools_and_of_bfloat16(jit):
    def f(a, b):
        return a @ a.T, np.dot(a, a[0]), b @ b.T, np.dot(b[:, :2], b[:2])

    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    check(jit, f, sample(30, 20) > 1.5, np.rint(sample(30, 20)).astype(bfloat16), **EXACT)


@pytest.mark.parametrize("module", [fusee, fusee.linalg, fusee.fft])
def test_every_public_function_pickles(module):
    for function in filter(callable, (getattr(module, name) for name in module.__all__)):
        assert pickle.loads(pickle.dumps(function)) is function

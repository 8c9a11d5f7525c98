"""Jitted and transformed functions travel to other processes, and compile there."""

import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from oracle import assert_same, sample

import fusee


def cubes(x):
    return (x**3).sum()


@fusee.jit
@fusee.grad
def slope(x):
    return (x**3).sum()


@fusee.custom_vjp
def steep(x):
    return x.sum()


steep.defvjp(lambda x: (x.sum(), x), lambda x, g: (g * x * 5,))


class Scaler:
    def __init__(self):
        self.scale = np.float32(2)

    def apply(self, x):
        self.scale = self.scale * 2
        return x * self.scale


X = sample(2, 3)
CASES = {
    "grad": (fusee.grad(cubes), 3 * X**2),
    "vmap": (fusee.vmap(cubes, in_axes=1), (X**3).sum(0)),
    "jit of grad": (fusee.jit(fusee.grad(fun=cubes)), 3 * X**2),
    "vmap of grad of jit": (fusee.vmap(fusee.grad(fusee.jit(cubes))), 3 * X**2),
    "decorated": (slope, 3 * X**2),
    "jacobians": (fusee.jacfwd(fusee.checkpoint(cubes)), 3 * X**2),
    "hessian": (fusee.hessian(cubes), np.diag(6 * X.ravel()).reshape(2, 3, 2, 3)),
    "custom_vjp": (fusee.grad(steep), 5 * X),
}


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
@pytest.mark.parametrize("name", CASES)
def test_transformations_pickle(pickler, name):
    function, want = CASES[name]
    assert_same(pickle.loads(pickler.dumps(function))(X), want, atol=1e-30)


def test_a_transformed_function_still_looks_like_its_function_and_binds_as_a_method():
    class Model:
        @fusee.checkpoint
        def apply(self, x):
            return x + 1

    assert (fusee.grad(cubes).__name__, inspect.signature(fusee.vmap(cubes))) == ("cubes", inspect.signature(cubes))
    assert_same(fusee.jit(Model().apply)(X), X + 1)


def test_equal_copies_are_traced_once_and_different_ones_are_kept_apart():
    factor = 2
    f = fusee.jit(lambda x: x * factor, backend="numpy")
    for _ in range(3):
        assert_same((arrived := pickle.loads(cloudpickle.dumps(f)))(X), X * 2)
    assert arrived.cache_info() == (2, 1)
    factor = 3
    assert_same(pickle.loads(cloudpickle.dumps(f))(X), X * 3)


def test_each_copy_of_a_bound_method_has_an_object_of_its_own():
    pickled = pickle.dumps(fusee.jit(Scaler().apply, backend="numpy"))
    for _ in range(2):
        assert_same(pickle.loads(pickled)(X), X * 4)


SENDER = """
import cloudpickle, pickle, sys, numpy as np, fusee

@fusee.jit(static_argnums=1)
def power(x, n):
    return x * power(x, n - 1) if n else np.ones(x.shape)

@fusee.custom_vjp
def total(x):
    return x.sum()
total.defvjp(lambda x: (total(x), x), lambda x, g: (g * x,))

assert pickle.loads(pickle.dumps(power)) is power  # by name, although cloudpickle has been imported
sys.stdout.buffer.write(cloudpickle.dumps((power, fusee.jit(fusee.grad(lambda x: total(power(x, 2)))))))
"""


def test_a_scripts_recursive_functions_travel_by_value():
    power, gradient = pickle.loads(subprocess.check_output([sys.executable, "-c", SENDER], timeout=120))
    x = X.astype(np.float64)
    assert_same(power(x, 3), x**3)
    assert_same(gradient(x), 2 * x**3)


LOOPBACK_ONLY = """
import os, sys

def watch(event, args):
    if event in ("socket.bind", "socket.connect") and type(args[1]) is tuple and args[1][0] not in ("127.0.0.1", "::1"):
        os.write(1, f"{event} {args[1]}".encode())
        raise PermissionError("only loopback may be used")

sys.addaudithook(watch)
"""


def test_the_dask_example_matches_numpy_with_one_thread_in_each_worker(tmp_path):
    pytest.importorskip("distributed")
    environment = {k: v for k, v in os.environ.items() if k not in ("FUSEE_NUM_THREADS", "OMP_NUM_THREADS")}
    (tmp_path / "sitecustomize.py").write_text(LOOPBACK_ONLY)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, Path(__file__).parents[2] / "examples/cluster/blocks.py"]
    output = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True, timeout=180)
    assert output == "fusee's threads in each worker: [1, 1]\nBoth results match NumPy.\n"


def test_a_dask_array_as_an_argument_is_sent_to_map_blocks():
    blocks = pytest.importorskip("dask.array").ones(4, chunks=2)
    with pytest.raises(fusee.UnsupportedError, match="map_blocks"):
        fusee.jit(lambda x: x * 2)(blocks)


VERSION_1 = (
    b"\x80\x04\x95\xbe\x00\x00\x00\x00\x00\x00\x00\x8c\x0cfusee.arrays\x94\x8c\t_unpickle\x94\x93\x94\x8c\x16numpy._core"
    b".multiarray\x94\x8c\x0c_reconstruct\x94\x93\x94\x8c\x05numpy\x94\x8c\x07ndarray\x94\x93\x94K\x00\x85\x94C\x01b"
    b"\x94\x87\x94R\x94(K\x01K\x02K\x03\x86\x94h\x06\x8c\x05dtype\x94\x93\x94\x8c\x02i2\x94\x89\x88\x87\x94R\x94(K\x03"
    b"\x8c\x01<\x94NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00t\x94b\x89C\x0c\x00\x00\x01\x00\x02\x00\x03\x00\x04\x00"
    b"\x05\x00\x94t\x94b\x8c\x03cpu\x94\x86\x94R\x94."
)


def test_an_array_stored_in_the_first_format_opens():
    x = pickle.loads(VERSION_1)
    assert type(x) is fusee.Array and x.device == "cpu"
    assert_same(np.asarray(x), np.arange(6, dtype=np.int16).reshape(2, 3))


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("derivatives", "grad"),
        ("mapping", "vmap"),
        ("flow", "scan"),
        ("standard", "asarray"),
        ("placement", "device_put"),
        ("debugging", "debug_print"),
        ("profiling", "profile"),
        ("calling.trees", "register_pytree_node"),
    ],
)
def test_a_function_that_the_first_release_pickled_is_found(module, name):
    assert pickle.loads(f"cfusee.{module}\n{name}\n.".encode()) is getattr(fusee, name)

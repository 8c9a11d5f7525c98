"""Each error has a type, names the user's line, and gives the way out."""

import concurrent.futures
import inspect
import pickle

import numpy as np
import pytest
import scipy.linalg
from oracle import sample

import fusee
from fusee.runtime import devices

without_gpu = pytest.mark.skipif(devices.gpu_count() > 0, reason="this machine has a GPU")


def branch(x):
    return x if x.sum() > 0 else x[0]


TABLE = [0.0, 1.0, 2.0]
CASES = [
    (lambda x: x + x[:, :2], (fusee.ShapeError, ValueError), r"\(2,3\) \(2,2\).*reshape"),
    (lambda x: x @ x, (fusee.ShapeError, ValueError), "transpose"),
    (lambda x: x.reshape(4, -1), (fusee.ShapeError, ValueError), "cannot reshape"),
    (lambda x: np.concatenate([x, x.T]), (fusee.ShapeError, ValueError), "must match"),
    (branch, (fusee.UnsupportedError, TypeError), "on one path and .* on another"),
    (lambda x: x > 0 and x, (fusee.TracedValueError,), "np.where"),
    (lambda x: dict(enumerate(TABLE))[x.argmax()], (fusee.TracedValueError,), "as a key"),
    (lambda x: np.array2string(x), (fusee.UnsupportedError,), "array2string is not supported.*outside"),
    (lambda x: x.astype(object), (fusee.UnsupportedError, TypeError), "dtype object.*astype"),
    (lambda x: np.unstack(x[x.argmax() :]), (fusee.UnsupportedError,), "Python needs the length"),
    (lambda x: scipy.linalg.sqrtm(x), (fusee.TracedValueError,), "needed by scipy's"),
    (lambda x: setattr(x, "shape", 6), (fusee.UnsupportedError,), "x.reshape"),
    (lambda x: x.sum(2), (np.exceptions.AxisError,), "axis 2"),
    (lambda x: x[2], (IndexError,), "index 2 is out of bounds"),
    (lambda x: x[0, 0, 0], (IndexError,), "too many indices"),
    (lambda x: x & 1, (TypeError,), "bitwise_and"),
    (lambda x: x.astype(np.int8) + 300, (OverflowError,), "300"),
    (lambda x: x.astype(int).__iadd__(0.5), (TypeError,), "Cannot cast"),
    (lambda x: x[:0].max(), (ValueError,), "zero-size"),
    (lambda x: fusee.device_put(x, "cuda") + x, (fusee.DeviceError,), "both cuda:0 and cpu.*device_put"),
]


@pytest.mark.parametrize(("function", "kinds", "pattern"), CASES, ids=[case[2] for case in CASES])
def test_tracing_errors(function, kinds, pattern):
    with pytest.raises(fusee.FuseeError, match=pattern) as caught:
        fusee.jit(function)(sample(2, 3))
    assert all(isinstance(caught.value, kind) for kind in kinds)
    lines, first = inspect.getsourcelines(function)
    assert f"{__file__}:{first + len(lines) - 1}" in str(caught.value)
    again = pickle.loads(pickle.dumps(caught.value))
    assert type(again) is type(caught.value) and str(again) == str(caught.value)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fusee.grad(lambda x: x)(x),
        lambda x: fusee.vmap(np.sum, in_axes="a")(x),
        lambda x: fusee.fori_loop(0, 2, lambda _, carry: carry[0], x),
    ],
)
def test_a_transformation_names_its_callers_line_without_an_outer_jit(call):
    with pytest.raises(fusee.FuseeError, match=f"{__file__}:{call.__code__.co_firstlineno}"):
        call(sample(2, 3))


def test_the_users_own_errors_pass_unchanged():
    error = KeyError("mine")

    def f(x):
        raise error

    with pytest.raises(KeyError) as caught:
        fusee.jit(f)(sample(2))
    assert caught.value is error


@pytest.mark.parametrize(
    "use", [lambda t: t + 1, np.asarray, fusee.jit(lambda t: t), lambda t: fusee.jit(lambda x: x + t)(1.0)]
)
def test_escaped_tracer(use):
    leaked = concurrent.futures.Future()
    with pytest.raises(fusee.UnsupportedError, match="leaves a traced value in leaked"):
        fusee.jit(lambda x: leaked.set_result(x * 2))(sample(2))
    with pytest.raises(fusee.EscapedTracerError, match=r"(?s)made at .*leaked.set_result.*Return it.*test_errors.py"):
        use(leaked.result())


@pytest.mark.parametrize("value", [np.array(["a"]), np.zeros(2, np.longdouble), np.ma.array([1.0]), np.array([None])])
def test_unsupported_arguments(value):
    with pytest.raises(fusee.UnsupportedError, match="(?s)not supported.*test_errors.py"):
        fusee.jit(lambda x: x)(value)


@pytest.mark.parametrize(("compiler", "pattern"), [("/no/such/cc", "not found.*Install"), ("false", "failed.*Set CC")])
def test_no_c_compiler(compiler, pattern, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(fusee.CompilerError, match=pattern):
        fusee.jit(lambda x: x + 1)(sample(2))


@without_gpu
@pytest.mark.parametrize(
    "use",
    [
        lambda: fusee.jit(lambda x: x + 1, device="cuda")(sample(2)),
        lambda: fusee.jit(lambda x: x + 1, backend="triton").lower(sample(2)).compile()(sample(2)),
        lambda: fusee.device_put(sample(2), "cuda"),
        lambda: fusee.empty(2, pinned=True),
        fusee.Stream,
    ],
)
def test_no_gpu(use):
    with pytest.raises(fusee.DeviceError, match='no GPU is available.*device="cpu"'):
        use()


@pytest.mark.gpu
def test_mixed_devices():
    here, there = fusee.asarray(sample(2)), fusee.device_put(sample(2), "cuda")
    for mix in (lambda: here + there, lambda: fusee.jit(lambda a, b: a + b)(here, there)):
        with pytest.raises(fusee.DeviceError, match="(?s)device_put.*test_errors.py"):
            mix()
    with pytest.raises(fusee.DeviceError, match="mixed devices"):
        fusee.jit(lambda a: a, device="cpu")(there)
    with pytest.raises(fusee.DeviceError, match="there is no cuda:99"):
        fusee.device_put(here, "cuda:99")


def test_bad_options():
    for options in (
        {"device": "tpu"},
        {"backend": "llvm"},
        {"backend": "c", "device": "cuda"},
        {"static_argnames": "y"},
    ):
        with pytest.raises(ValueError):
            fusee.jit(lambda x: x, **options)


def test_a_singular_matrix_names_the_line(jit):
    def f(a):
        return np.linalg.inv(a)

    with pytest.raises(np.linalg.LinAlgError, match=r"return np.linalg.inv\(a\)"):
        np.asarray(jit(f)(np.zeros((2, 2))))

"""`fusee` as an Array API namespace, eagerly and under jit, and the libraries that are written to that standard."""

import os
import subprocess
import sys

import einops.array_api
import ml_dtypes
import numpy as np
import pytest
from oracle import assert_same, check, sample

import fusee


def standard_calls(x, i):
    xp = x.__array_namespace__()
    made = xp.linspace(0, 1, 4, dtype=xp.float32) + xp.zeros_like(x) + xp.asarray([1, 2, 3, 4], dtype=x.dtype)
    return (
        xp.astype(made, xp.int16),
        xp.concat([xp.permute_dims(x, (1, 0)), xp.ones((1, 3))]),
        xp.clip(x, max=xp.finfo(x.dtype).eps),
        xp.var(x, axis=0, correction=1),
        xp.pow(xp.atan2(x, 2.0), 2),
        xp.bitwise_left_shift(i, 2) + xp.iinfo(xp.int8).max,
        xp.asarray(x, dtype=xp.result_type(x, i, 1j), copy=True),
        xp.expand_dims(xp.from_dlpack(x) if xp is fusee else x, axis=1) * 1,
        xp.add.outer(i, i) + xp.maximum.reduce(i),
        *xp.meshgrid(i, i[:2], indexing="ij"),
        *(xp.positive(each) for each in xp.broadcast_arrays(x[:, 0], i[:, None])),
    )


def test_standard_calls_under_jit(jit):
    check(jit, standard_calls, sample(3, 4), np.array([2, 0, 1]))


def test_standard_calls_outside_jit():
    args = sample(3, 4), np.array([2, 0, 1])
    for got, want in zip(standard_calls(*map(fusee.asarray, args)), standard_calls(*args), strict=True):
        assert type(got) is fusee.Array
        assert_same(got, want)


def test_numpy_arrays_give_numpy_results_except_from_makers():
    x = sample(3)
    assert {type(f(x)) for f in (fusee.exp, fusee.diag, fusee.sort)} == {np.ndarray}
    assert {type(f(x)) for f in (fusee.asarray, fusee.from_dlpack, fusee.zeros_like)} == {fusee.Array}


def test_descending_sorts_are_stable(jit):
    def f(x):
        return fusee.sort(x, descending=True), fusee.argsort(x, descending=True), fusee.argsort(x, axis=0)

    x = np.array([[0.0, 2.0, -0.0, 2.0], [0.0, 1.0, -1.0, 3.0]])
    want = [[2.0, 2.0, 0.0, -0.0], [3.0, 1.0, 0.0, -1.0]], [[1, 3, 0, 2], [3, 1, 0, 2]], np.argsort(x, 0, stable=True)
    for results in f(fusee.asarray(x)), jit(f)(x):
        for got, expected in zip(results, want):
            assert_same(got, expected)


class Foreign:
    """Some other library's array."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


@pytest.mark.parametrize("wrap", [np.asarray, fusee.asarray, Foreign, memoryview])
def test_asarray_copies_only_when_it_must(wrap):
    x = sample(2, 3)
    for options in {}, {"copy": False}, {"dtype": fusee.float32, "device": "cpu"}:
        assert np.shares_memory(np.asarray(fusee.asarray(wrap(x), **options)), x)
    for options in {"copy": True}, {"dtype": fusee.float64}, {"order": "F"}:
        copy = np.asarray(fusee.asarray(wrap(x), **options))
        assert not np.shares_memory(copy, x) and np.array_equal(copy, x)
    with pytest.raises(ValueError, match="avoid copy"):
        fusee.asarray(wrap(x), dtype=fusee.int8, copy=False)


def test_functions_take_foreign_arrays():
    result = fusee.concat([Foreign(np.ones(2)), np.zeros(1)])
    assert type(result) is fusee.Array and result.tolist() == [1, 1, 0]


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="avoid copy"):
        fusee.asarray([1, 2], copy=False)
    with pytest.raises(AttributeError, match="asarray"):
        fusee.from_dlpack([1, 2])
    with pytest.raises(fusee.DeviceError):
        fusee.zeros(2, device="abacus")


@pytest.mark.parametrize("name", ["nonzero", "unique_all", "unique_counts", "unique_inverse"])
def test_shapes_that_depend_on_data(name, jit):
    x, function = np.array([3, 0, 3, 1]), getattr(fusee, name)
    for got, traced, want in zip(function(fusee.asarray(x)), jit(function)(x), getattr(np, name)(x), strict=True):
        assert type(got) is fusee.Array
        assert_same(got, want)
        assert_same(traced, want)


def test_unique_values_are_sorted(jit):
    x = np.arange(900)[::-1] % 300
    assert_same(fusee.unique_values(fusee.asarray(x)), np.arange(300))
    assert_same(jit(fusee.unique_values)(x), np.arange(300))


def test_questions_about_types():
    def ask(x, n):
        assert fusee.finfo(x) == fusee.finfo(fusee.complex64) and type(fusee.finfo(x).eps) is float
        assert fusee.iinfo(x.astype(np.uint8)).max == 255
        assert fusee.result_type(x, n, 2.5) == fusee.float32 and fusee.result_type(x, fusee.int32) == fusee.float64
        assert fusee.can_cast(x, fusee.complex64) and not fusee.can_cast(x, fusee.int64)
        assert fusee.isdtype(x.dtype, ("integral", fusee.float32)) and not fusee.isdtype(x.dtype, "bool")
        return fusee.__array_namespace_info__().capabilities()["data-dependent shapes"]

    assert ask(fusee.asarray(sample(2)), 3) is True
    assert fusee.jit(ask, backend="numpy")(sample(2), 3) is False


def test_inspection():
    info = fusee.__array_namespace_info__()
    assert fusee.__array_api_version__ == "2024.12"
    assert info.default_device() == info.devices()[0] == fusee.zeros(1).device
    assert info.default_dtypes()["real floating"] == fusee.zeros(1).dtype
    assert list(info.dtypes(kind=("bool", "complex floating"))) == ["bool", "complex64", "complex128"]
    assert all(hasattr(fusee, name) for name in dir(fusee)) and not {"eager", "Any", "ir"} & set(dir(fusee))


def test_bfloat16(jit):
    assert fusee.bfloat16 is ml_dtypes.bfloat16
    assert fusee.isdtype(fusee.bfloat16, "real floating") and fusee.finfo(fusee.bfloat16).eps == 2**-7

    def f(x):
        half = x.astype(fusee.bfloat16)
        return np.triu(np.diff(half * half)).astype(np.float32)

    check(jit, f, sample(3, 4), rtol=0)


def test_einops(jit):
    def f(x, y):
        packed, shapes = einops.array_api.pack([x, y], "b *")
        return (
            einops.array_api.rearrange(x, "b (h two) w -> b w (two h)", two=2),
            einops.array_api.reduce(x, "b h w -> w b", "mean"),
            einops.array_api.repeat(y, "b c -> b (c r)", r=2) + 1,
            einops.array_api.unpack(packed * 2, shapes, "b *")[0],
        )

    check(jit, f, sample(2, 4, 3), sample(2, 5))


SOFTMAX = """
import sys
import numpy as np, fusee
assert "ml_dtypes" not in sys.modules
from scipy.special import softmax

x = np.arange(12.0).reshape(3, 4) ** 0.5
f = fusee.jit({function})
np.testing.assert_allclose(f(x, axis=1), softmax(x, axis=1), rtol=1e-14)
assert f.lower(x, axis=1).stats.kernels == 1
"""


@pytest.mark.parametrize(("switch", "function"), [("1", "lambda x, axis: softmax(x * 1, axis)"), ("", "softmax")])
def test_scipy_softmax(switch, function):
    """SciPy reads its switch on import. Without it, SciPy's function must itself be the one that is jitted."""
    environment = os.environ | {"SCIPY_ARRAY_API": switch}
    subprocess.run([sys.executable, "-c", SOFTMAX.format(function=function)], check=True, env=environment)

"""The benchmark programs: their results, their cubins and the shape of their plans."""

import functools

import numpy as np
import pytest
from workloads import WORKLOADS, Data

import fusee

# kernels, library calls
STRUCTURE = {
    "bias_gelu": (1, 0),
    "option_price": (1, 0),
    "softmax": (1, 0),
    "layer_norm": (1, 0),
    "column_moments": (2, 0),
    "squared_distance": (2, 0),
    "add_transposed": (1, 0),
    "diffusion_steps": (8, 0),
    "nbody_forces": (1, 0),
    "embedding_bag": (1, 0),
    "banded_overlay": (1, 0),
    "mlp": (1, 1),
    "attention": (1, 0),
    "tiny_call": (1, 0),
}


@functools.cache
def workload(name, xp=np):
    return WORKLOADS[name](xp, Data(), False)


class SmallData(Data):
    """Caps each length but those that the programs spell out, for Triton's interpreter."""

    def cap(self, shape):
        return (
            shape if 513 in shape and len(shape) == 4 else tuple(min(n, 4100 if len(shape) == 1 else 36) for n in shape)
        )

    def signed(self, *shape, **options):
        return super().signed(*self.cap(shape), **options)

    def positive(self, *shape, **options):
        return super().positive(*self.cap(shape), **options)


def small_workload(name):
    function, args = WORKLOADS[name](np, SmallData(), False)
    if name == "embedding_bag":
        return function, (args[0], args[1][:9] % 36)
    if name == "banded_overlay":
        return function, (args[0][:1],)
    return function, tuple(x[:36] if x.ndim == 1 and args[0].ndim > 1 else x for x in args)


def assert_matches_numpy(compiled, function, args):
    """No further from a float64 run, relative to the result's scale, than NumPy is, or than 64 roundings."""
    got, plain = compiled(*args), function(*args)
    exact = function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in args))
    for ours, numpys, truth in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, plain, exact)), strict=True):
        ours, finite = np.asarray(ours), np.isfinite(truth)
        assert (ours.dtype, ours.shape) == (numpys.dtype, numpys.shape)
        assert np.array_equal(ours[~finite], truth[~finite])
        error, allowed = (np.abs(x[finite] - truth[finite]).max() for x in (ours, np.asarray(numpys)))
        assert error <= max(2 * allowed, 64 * np.finfo(ours.dtype).eps * np.abs(truth[finite]).max())


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_matches_numpy(name, jit, backend):
    function, args = small_workload(name) if backend in ("triton-interpreter", "numpy") else workload(name)
    assert_matches_numpy(jit(function), function, args)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_in_the_fusee_namespace_gives_the_same_program(name):
    sources = [fusee.jit(workload(name, xp)[0]).lower(*workload(name)[1]).source for xp in (np, fusee)]
    assert sources[0] == sources[1]


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_fuses_and_compiles(name, lower):
    function, args = workload(name)
    lowered = lower(function, *args)
    is_small_for_gpu = name == "mlp" and "triton" in lowered.source
    assert (lowered.stats.kernels, lowered.stats.library_calls) == ((1, 2) if is_small_for_gpu else STRUCTURE[name])
    assert lowered.stats.fills == 0
    assert callable(lowered.compile())


def test_workloads_keep_no_large_temporaries(lower):
    def temporaries(name):
        function, args = workload(name)
        return lower(function, *args).stats.temp_bytes

    assert temporaries("nbody_forces") == temporaries("embedding_bag") == temporaries("softmax") == 0
    assert temporaries("diffusion_steps") == 2 * workload("diffusion_steps")[1][0].nbytes

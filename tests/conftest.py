import functools
import os
import sys
import tempfile
from importlib.machinery import PathFinder

import pytest


class PathFinderWithoutPeers(PathFinder):
    """Every test runs as on a machine without torch and JAX. One that wants them as an oracle starts a process."""

    @classmethod
    def find_spec(cls, fullname, path=None, target=None):
        return None if fullname in ("torch", "jax", "jaxlib") else super().find_spec(fullname, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = PathFinderWithoutPeers
if "FUSEE_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="fusee-tests-")
    os.environ["FUSEE_CACHE_DIR"] = _cache.name
os.environ["FUSEE_VERIFY"] = "1"

import fusee  # noqa: E402
from fusee.runtime import devices  # noqa: E402

GPU = pytest.param("triton", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not devices.gpu_count():
        pytest.skip("needs a CUDA GPU and CuPy")


@pytest.fixture(params=["numpy", "c", "triton-interpreter", GPU])
def backend(request):
    return request.param


@pytest.fixture
def jit(backend):
    """`fusee.jit` on each backend in turn."""
    return functools.partial(fusee.jit, backend=backend)


@pytest.fixture(params=["c", "triton"])
def lower(request):
    """Lowers a call for each code generator, which needs no GPU."""
    return lambda function, *args: fusee.jit(function, backend=request.param).lower(*args)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def stall(cupy):
    """Keeps a stream busy for a while, so that anything not ordered after it runs first."""
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin() { long long t = clock64(); while (clock64() - t < 400000000LL) {} }', "spin"
    )
    spin.compile()

    def start(stream=None):
        with (
            cupy.cuda.Stream.from_external(stream)
            if isinstance(stream, fusee.Stream)
            else stream or cupy.cuda.Stream.null
        ):
            spin((1,), (1,), ())

    return start

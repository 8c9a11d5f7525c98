"""Other libraries' arrays: their lifetimes, their flags, and layouts that can't be read."""

import ctypes
import gc
import os
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
from oracle import assert_same, sample

import fusee
from fusee.runtime import dlpack

gpu = pytest.mark.gpu
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
increment = fusee.jit(lambda x: x + 1)
READ_ONLY, IS_COPIED = 1, 2


@fusee.jit
def bump(x):
    x += 1


class Exported:
    """Shows an array through DLPack alone."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class Unversioned(Exported):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Interface:
    def __init__(self, owner, **changes):
        self.owner, self.__cuda_array_interface__ = owner, owner.__cuda_array_interface__ | changes


def flags(array, **options):
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = array.__dlpack__(max_version=(1, 0), **options)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(address + 24).value


@on_each_device
def test_exports_say_whether_they_are_read_only_or_copies(device):
    x = fusee.device_put(sample(6), device)
    repeated = np.broadcast_to(x, (2, 6))
    assert (flags(x), flags(repeated), flags(x, copy=True)) == (0, READ_ONLY, IS_COPIED)
    assert flags(repeated, copy=True) == IS_COPIED
    assert flags(x, dl_device=(1, 0)) == (0 if device == "cpu" else IS_COPIED)
    assert_same(np.from_dlpack(repeated, device="cpu"), np.stack([sample(6)] * 2))
    with pytest.raises(BufferError):
        x.__dlpack__(dl_device=(10, 0))


@on_each_device
def test_a_consumer_that_cannot_be_told_gets_a_copy_of_a_read_only_array(device):
    x = fusee.device_put(sample(6), device)
    frozen = np.broadcast_to(x, (6,))
    copy = fusee.from_dlpack(Unversioned(frozen))
    x[...] = 0
    assert_same(copy, sample(6))
    with pytest.raises(BufferError, match="read-only"):
        frozen.__dlpack__(copy=False)


@on_each_device
def test_read_only_imports_are_never_written(device):
    x = fusee.device_put(sample(6), device)
    for foreign in (Exported(np.broadcast_to(x, (6,))), Unversioned(x)):
        with pytest.raises(ValueError, match="read-only"):
            bump(foreign)
        with pytest.raises(ValueError, match="read-only"):
            fusee.asarray(foreign)[0] = 1
        assert_same(increment(foreign), sample(6) + 1)
    bump(Exported(x))
    assert_same(x, sample(6) + 1)


@on_each_device
def test_donating_a_read_only_array_leaves_it_alone(device):
    f, x = fusee.jit(lambda x: x.at[0].set(9), donate_argnums=0), fusee.device_put(sample(6), device)
    for _ in range(3):
        assert f(np.copy(x))[0] == 9
    assert f(Unversioned(x))[0] == 9
    assert_same(x, sample(6))


@on_each_device
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, bool, np.int8, np.uint64, np.float16, np.complex128])
def test_dtypes_and_strides_cross_dlpack(device, dtype):
    host = sample(5, 6).astype(dtype) if dtype is ml_dtypes.bfloat16 else sample(5, 6, dtype=dtype)
    for pick in (lambda a: a, lambda a: a[::-1, 1::2].T, lambda a: a[:0], lambda a: a[2, 3, ...]):
        back = np.asarray(fusee.from_dlpack(Exported(pick(fusee.device_put(host, device)))))
        assert (back.dtype, back.shape, back.tobytes()) == (host.dtype, pick(host).shape, pick(host).tobytes())


def test_a_negative_stride_that_was_divided_as_unsigned_is_mended():
    def capsule(**options):
        made = x.__dlpack__(**options)
        dlpack._contents(made)[0].strides[0] = (2**64 - x.itemsize) // x.itemsize
        return made

    x = sample(6)[::-1]
    producer = Exported(x)
    producer.__dlpack__ = capsule
    assert_same(fusee.from_dlpack(producer), x)
    assert dlpack._contents(mended := dlpack.labelled(capsule(), x.dtype, (dlpack.CPU, 0), 0))[0].strides[0] == -1, (
        mended
    )


def test_an_import_keeps_its_memory_and_then_lets_it_go():
    x = sample(100)
    alive, imported = weakref.ref(x), fusee.from_dlpack(Exported(x))
    del x
    assert alive() is not None
    del imported
    assert alive() is None


@gpu
@pytest.mark.parametrize("wrap", [lambda x: x, Exported, Interface], ids=["cupy", "dlpack", "interface"])
@pytest.mark.parametrize("writes", [False, True])
def test_foreign_memory_lives_until_the_work_on_it_is_done(stall, cupy, wrap, writes):
    owners = cupy.cuda.Stream(non_blocking=True)  # its pool hands the memory out again without a wait

    def filled(value):
        with owners:
            x = cupy.full(1 << 20, value, np.float32)
        owners.synchronize()
        return x

    f = bump if writes else increment
    spare = [filled(1) for _ in range(5)]
    f(wrap(spare[0])), fusee.synchronize()
    del spare
    x = filled(1)
    stall()
    y = f(wrap(x))
    del x
    others = [filled(7) for _ in range(4)]
    assert not cupy.cuda.Stream.null.done
    fusee.synchronize()
    assert all((other.get() == 7).all() for other in others)
    assert writes or (np.asarray(y) == 2).all()


@gpu
def test_a_wait_gives_foreign_memory_back(stall, cupy):
    x = Interface(cupy.ones(10))
    alive = weakref.ref(x)
    increment(x).block_until_ready()
    stall()
    y = increment(x)
    del x
    gc.collect()
    assert alive() is not None
    y.block_until_ready()
    assert alive() is None


@gpu
def test_layouts_that_kernels_cannot_address_are_refused(cupy):
    records = cupy.asarray(sample(8, 3))
    address = records.data.ptr
    for foreign, reason in [
        (Interface(records, shape=(8,), typestr="<c8", strides=(12,)), "strides"),
        (records[:, :2].view(np.complex64), "strides"),
        (Interface(records, shape=(8,), data=(address + 2, False)), "unaligned"),
        (Interface(records, typestr=">f4"), "byte order"),
        (Interface(records, mask=Interface(cupy.zeros((8, 3), bool))), "masked"),
    ]:
        with pytest.raises(fusee.UnsupportedError, match=reason):
            increment(foreign)
    assert_same(increment(Interface(records, shape=(1, 3), strides=(5, 4), mask=None)), sample(8, 3)[:1] + 1)


def run_alone(script, *needed, **environment):
    """In a process of its own, where torch and JAX aren't hidden."""
    look = f"import importlib.util, sys\nif not all(map(importlib.util.find_spec, {needed})): sys.exit(77)\n"
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | environment
    status = subprocess.run([sys.executable, "-c", look + script], env=environment, timeout=120).returncode
    if status == 77:
        pytest.skip(f"needs {' and '.join(needed)}")
    assert status == 0


@on_each_device
def test_torch_bfloat16_both_ways(device):
    script = f"""
import fusee, torch
x = torch.arange(6, device="{device}").bfloat16()
assert torch.equal(torch.from_dlpack(fusee.asarray(fusee.jit(lambda x: x * 2)(x))), x * 2)
fusee.jit(lambda x: x.fill(3))(x)
assert (x == 3).all()
"""
    run_alone(script, "torch")


@on_each_device
def test_a_jax_array_is_immutable(device):
    script = f"""
import fusee, jax, jax.numpy as jnp, pytest
for dtype in (jnp.float32, jnp.bfloat16):
    x = jax.device_put(jnp.zeros(8, dtype), jax.devices("{device}")[0])
    with pytest.raises(ValueError, match="read-only"):
        fusee.jit(lambda x: x.fill(3))(x)
    assert fusee.jit(lambda x: x + 1)(x).sum() == 8 and x.sum() == 0
    assert jnp.from_dlpack(fusee.from_dlpack(x)).sum() == 0
"""
    run_alone(script, "jax")


PIPELINE = """
import concurrent.futures, cupy, numpy as np, fusee

def f(x):
    return np.sort(np.tanh(x @ x), axis=-1).sum(0)

def pipeline(seed):
    x, g = np.random.default_rng(seed).random((96, 96)) / 96, fusee.jit(f)
    loop = fusee.jit(lambda u: fusee.fori_loop(0, 20, lambda i, u: (np.roll(u, 1) + np.roll(u, -1)) / 2, u))
    for _ in range(8):
        y = loop(g(fusee.device_put(x, "cuda", non_blocking=True)))
        assert np.isclose(np.asarray(fusee.device_put(y, "cpu", non_blocking=True)).sum(), f(x).sum())
    y.__dlpack__(dl_device=y.__dlpack_device__())
    assert np.isclose(cupy.from_dlpack(y).sum().item(), f(x).sum())
    return fusee.asarray(cupy.from_dlpack(y) * 2), 2 * f(x).sum()
"""


@gpu
@pytest.mark.parametrize("allocator", ["None", "MemoryAsyncPool().malloc", "MemoryPool(malloc_managed).malloc"])
def test_cupys_other_allocators(allocator):
    run_alone(f"{PIPELINE}\nfrom cupy.cuda import *\nset_allocator({allocator})\npipeline(0)", "cupy")


@gpu
def test_per_thread_default_streams():
    script = """
for _ in range(3):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(pipeline, range(3)))
    assert all(np.isclose(float(y.sum()), total) for y, total in results)
"""
    run_alone(PIPELINE + script, "cupy", CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1")


@gpu
def test_cupy_takes_bfloat16(cupy):
    x = fusee.device_put(np.arange(4).astype(ml_dtypes.bfloat16), "cuda")
    taken = cupy.asarray(x)
    assert taken.dtype == x.dtype and taken.astype(np.float32).tolist() == [0, 1, 2, 3]

"""Copies, streams, pinned memory and the array protocols."""

import contextlib
import gc

import numpy as np
import pytest
from oracle import assert_same, sample

import fusee
from fusee.runtime import pools

gpu = pytest.mark.gpu


def pinned(value):
    x = fusee.empty(value.shape, dtype=value.dtype, pinned=True)
    x[...] = value
    return x


increment = fusee.jit(lambda x: x + 1)


@pytest.mark.parametrize("backend", [None, "triton"])
def test_the_flag_survives_every_pass(backend):
    def f(x):
        return fusee.device_put(x, "cuda", non_blocking=True).astype(x.dtype)

    lowered = fusee.jit(f, backend=backend).lower(sample(4, 5))
    assert "transfer to=cuda:0 non_blocking=True" in lowered.ir and "non_blocking=True" in lowered.explain()
    assert (lowered.stats.transfers, lowered.stats.kernels, lowered.stats.copies) == (1, 0, 0)


def test_transfers_with_different_flags_stay_apart():
    def f(x):
        return fusee.device_put(x * 2, "cpu", non_blocking=True), fusee.device_put(x * 2, "cpu")

    text = fusee.jit(f, backend="triton").lower(sample(4)).explain()
    assert "to=cpu non_blocking=True" in text and "to=cpu non_blocking=False" in text


def test_a_transfer_to_where_the_array_is(jit, backend):
    f = jit(lambda x: fusee.device_put(x + 1, "cuda" if backend == "triton" else "cpu", non_blocking=True))
    assert "non_blocking=True" in f.lower(sample(4)).ir
    assert_same(f(sample(4)), sample(4) + 1)


def test_a_pool_is_bounded_and_reuses_blocks():
    pool = pools.Pool(lambda nbytes: pools.Block(0, nbytes, None), most_bytes=3 << 20)
    blocks = [pool.take(1 << 20) for _ in range(8)]
    for block in blocks:
        pool.give(block)
    assert pool.idle_bytes == 3 << 20 and pool.take((1 << 20) - 5) is blocks[-1]


def test_a_block_outlives_a_borrower_in_a_garbage_cycle():
    freed = []

    class Memory:
        def __del__(self):
            freed.append(True)

    class Borrower:
        def __del__(self):
            pool.give(self.block)

    pool, borrower = pools.Pool(lambda nbytes: pools.Block(0, nbytes, Memory()), most_bytes=1 << 20), Borrower()
    borrower.block, borrower.itself = pool.take(4096), borrower
    del borrower
    gc.collect()
    assert pool.idle_bytes == 4096 and not freed


def test_a_large_result_is_not_reused_while_a_view_of_it_lives():
    view = increment(np.zeros(1 << 18))[5:]
    others = [increment(np.ones(1 << 18)) for _ in range(3)]
    assert (view == 1).all() and not any(np.shares_memory(view, other) for other in others)


@gpu
@pytest.mark.parametrize("non_blocking", [False, True])
def test_round_trips(non_blocking):
    for x in (sample(), sample(0, 3), sample(7, 5).T, sample(9, 8)[::-2, 1], sample(11_000_003)):
        there = fusee.device_put(x, "cuda", non_blocking=non_blocking)
        back = fusee.device_put(there, "cpu", non_blocking=non_blocking)
        assert (there.device, back.device, back.is_pinned) == ("cuda:0", "cpu", non_blocking)
        assert_same(back, x)


@gpu
def test_nothing_waits_until_the_host_reads(stall):
    def pipeline(x):
        return fusee.device_put(fusee.device_put(x, "cuda", non_blocking=True) + 1, "cpu", non_blocking=True)

    source = pinned(sample(1000))
    for run in (pipeline, fusee.jit(pipeline)):
        run(source).block_until_ready()
        stall()
        result = run(source)
        assert not result.is_ready()
        assert_same(result, sample(1000) + 1)
        assert result.is_ready() and result.is_pinned


@gpu
def test_an_upload_does_not_queue_behind_kernels(stall, cupy):
    source = pinned(sample(1000))
    fusee.device_put(source, "cuda", non_blocking=True).block_until_ready()
    stall()
    fusee.device_put(source, "cuda", non_blocking=True).block_until_ready()
    assert not cupy.cuda.Stream.null.done


@gpu
@pytest.mark.parametrize("size", [100, 20_000_000])
def test_a_pageable_source_may_be_overwritten_at_once(size):
    def upload(x):
        return fusee.device_put(x, "cuda", non_blocking=True)

    for run in (upload, fusee.jit(upload)):
        x = np.ones(size, np.float32)
        there = run(x)
        x[:] = 2
        assert (np.asarray(there) == 1).all()


@gpu
def test_writing_a_pinned_array_waits_for_its_upload():
    source = pinned(np.ones(50_000_000, np.float32))
    there = fusee.device_put(source, "cuda", non_blocking=True)
    source[-1000:] = 2
    assert (np.asarray(there) == 1).all()


@gpu
def test_no_block_is_reused_while_another_stream_needs_it(stall):
    increment(fusee.device_put(np.ones(1 << 16, np.float32), "cuda")).block_until_ready()
    stall()
    results = []
    for value in range(6):  # every temporary is dropped while its reader is still stalled
        there = fusee.device_put(pinned(np.full(1 << 16, value, np.float32)), "cuda", non_blocking=True)
        results.append(fusee.device_put(increment(there), "cpu", non_blocking=True))
        fusee.device_put(increment(increment(there)), "cpu", non_blocking=True)
        del there
        gc.collect()
        fresh = pinned(np.full(1 << 16, -1, np.float32))
        results.append(fresh)
    for value in range(6):
        assert (np.asarray(results[2 * value]) == value + 1).all() and (np.asarray(results[2 * value + 1]) == -1).all()


@gpu
def test_streams_are_ordered_by_their_data(stall):
    def scale(x):
        x *= 10

    x, first, second = fusee.device_put(np.ones(1000, np.float32), "cuda"), fusee.Stream(), fusee.Stream()
    scale = fusee.jit(scale)
    increment(x), scale(increment(x))
    with second:
        increment(x).block_until_ready()
    with first:
        increment(x).block_until_ready()
        stall(first)
        y = increment(x)
    with second:
        assert increment(x).block_until_ready().is_ready() and not y.is_ready()
        scale(x)  # after the read on the first stream
        z = increment(y)
    assert (np.asarray(y) == 2).all() and (np.asarray(z) == 3).all() and (np.asarray(x) == 10).all()


@gpu
def test_copies_into_and_out_of_written_arguments_are_ordered():
    @fusee.jit
    def fill(target, source):
        target[...] = fusee.device_put(source, "cuda", non_blocking=True)

    @fusee.jit
    def step(x):
        x += 1
        return fusee.device_put(x, "cpu", non_blocking=True)

    x = fusee.zeros(50_000_000, dtype=np.float32, device="cuda")
    for value in (1, 5):
        fill(x, pinned(np.full(x.shape, value, np.float32)))
        first, second = step(x), step(x)
        assert (np.asarray(first) == value + 1).all() and (np.asarray(second) == value + 2).all()


@gpu
def test_exported_memory_and_constants_outlive_the_kernels_that_use_them(stall, cupy):
    ones, other = np.ones(1 << 16, np.float32), pinned(np.full(1 << 16, 7, np.float32))
    for _ in range(2):
        x, y, scale = (
            fusee.device_put(ones, "cuda"),
            fusee.device_put(ones, "cuda"),
            fusee.jit(lambda x: x * (ones + ones)),
        )
        scale(y).block_until_ready()
        stall()
        doubled, scaled = cupy.asarray(x) * 2, scale(y)
        cupy.asarray(y)[...] = 3
        del x, scale
        gc.collect()
        uploads = [fusee.device_put(other, "cuda", non_blocking=True) for _ in range(8)]
        assert (np.asarray(y) == 3).all() and (doubled.get() == 2).all() and (np.asarray(scaled) == 2).all()
        assert (np.asarray(uploads[-1]) == 7).all()


@gpu
def test_a_stream_and_a_pinned_array_wait_for_their_copies():
    source = pinned(np.ones(50_000_000, np.float32))
    view = np.asarray(source)
    with fusee.Stream() as stream:
        first = fusee.device_put(source, "cuda", non_blocking=True)
    stream.synchronize()
    assert first.is_ready()
    second = fusee.device_put(view, "cuda", non_blocking=True)
    source[-1000:] = 2
    assert (np.asarray(second) == 1).all()


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


class OnlyDLPack:
    def __init__(self, array, stream):
        self.array, self.stream, self.__dlpack_device__ = array, stream, array.__dlpack_device__

    def __dlpack__(self, **options):
        with self.stream:
            return self.array.__dlpack__(**options)


@gpu
def test_exports_follow_the_stream_rules(stall, cupy):
    x, producer = fusee.device_put(np.ones(1000, np.float32), "cuda"), fusee.Stream()
    for consume in (cupy.from_dlpack, lambda y: cupy.asarray(OnlyInterface(y))):
        with producer:
            increment(increment(x) * 0).block_until_ready()
            stall(producer)
            y = increment(x)
        with cupy.cuda.Stream(non_blocking=True):
            view = consume(y)
            assert view.data.ptr == y.__cuda_array_interface__["data"][0]
            assert (view.get() == 2).all()


@gpu
def test_imports_follow_the_stream_rules_and_copy_nothing(stall, cupy):
    def bump(x):
        x += 1

    producer, bump = cupy.cuda.Stream(non_blocking=True), fusee.jit(bump)
    for wrap in (OnlyInterface, lambda x: OnlyDLPack(x, producer)):
        with producer:
            x = cupy.zeros(1000, np.float32)
            x += 0
            bump(x)
            stall(producer)
            x += 5
            foreign = wrap(x)
        with fusee.Stream():
            bump(foreign)
        fusee.synchronize()
        assert (x.get() == 7).all()


@gpu
def test_cupy_arrays_with_offsets_and_strides(cupy):
    x = sample(40, 50)
    for pick in (lambda a: a[1:, 1:], lambda a: a[::-1, ::3], lambda a: a.T, lambda a: a.ravel()[1:]):
        assert_same(increment(pick(cupy.asarray(x))), pick(x) + 1)


@gpu
def test_one_function_may_compute_on_both_devices():
    def f(x):
        total = fusee.device_put(np.exp(fusee.device_put(x * 2, "cuda")).sum(0), "cpu")
        return total - x

    assert_same(fusee.jit(f)(sample(30, 4)), np.exp(sample(30, 4) * 2).sum(0) - sample(30, 4))


@gpu
def test_running_out_of_gpu_memory_leaves_the_process_usable():
    with pytest.raises(MemoryError):
        fusee.jit(lambda x: np.ones((1 << 20, 1 << 20), np.float32) * x, device="cuda")(2.0)
    assert_same(increment(fusee.device_put(sample(3), "cuda")), sample(3) + 1)


@gpu
def test_repeated_small_calls_have_results_of_their_own_on_any_stream(stall):
    f = fusee.jit(lambda x, n: (x * n, (x + n)[::-1]))
    host, stream = sample(40), fusee.Stream()
    x, results = fusee.device_put(host, "cuda")[3:], []
    for n in range(12):
        with stream if n // 3 % 2 else contextlib.nullcontext():
            if n == 4:
                stall(stream)
            results.append(f(x, n))
            x = increment(x)
    for n, (product, total) in enumerate(results):
        assert_same(product, (host[3:] + n) * n)
        assert_same(total, (host[3:] + 2 * n)[::-1])

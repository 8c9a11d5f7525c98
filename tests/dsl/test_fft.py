import numpy as np
import pytest
from numpy import fft
from oracle import assert_same, check, sample

import fusee


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-4), (np.int16, 1e-10)])
def test_transforms_of_real_data(jit, dtype, error):
    def f(x):
        return (
            *(fft.fft(x), fft.ifft(x, 7, 0, "ortho"), fft.rfft(x, 4), fft.ihfft(x, norm="forward"), fft.fft(x[:0])),
            *(fft.fft2(x), fft.rfft2(x), fft.rfftn(x, (4, 5), (2, 0)), fft.fftn(x, (2, -1, 6), (1, 0, 1))),
        )

    check(jit, f, sample(2, 3, 5, dtype=dtype), rtol=error, atol=error)


def test_transforms_of_complex_data(jit):
    def f(z, out):
        fft.ifft(z, out=out)
        return (
            *(fft.ifftn(z), fft.irfft(z), fft.irfft(z, 5, 1), fft.hfft(z, 4, norm="ortho"), fft.irfft2(z)),
            *(fft.irfftn(z, (3, 5), (2, 1), "forward"), fft.irfftn(z.astype(np.complex64)).astype(np.float16)),
        )

    z = sample(2, 3, 4, dtype=complex)
    check(jit, f, z, np.zeros_like(z), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("shape", [(1,), (2,), (3, 1), (1, 4), (4, 1, 3), (2, 3, 2, 4), (2, 2, 3, 2, 5)])
def test_transforms_of_every_axis(jit, shape):
    def f(z):
        axes = range(z.ndim)
        return fft.fftn(z), fft.ifftn(z, norm="ortho"), fft.rfftn(z.imag), fft.irfftn(z, shape, axes)

    check(jit, f, sample(*shape, dtype=complex), atol=1e-12)


def test_an_inverse_leaves_its_operand_alone(jit):
    check(jit, lambda z: (fft.irfft2(z), fft.irfft(z), z + 1), sample(6, 9, dtype=complex), atol=1e-12)


def test_transforms_of_unaligned_views_in_a_loop(jit):
    def f(x, steps):
        u = x[1:]
        for _ in range(steps):
            u[:] = fft.irfft(fft.rfft(u), norm="forward") / 8
        return fft.rfft(u), fusee.fori_loop(0, steps, lambda _, v: fft.irfft(fft.rfft(v) / 8, norm="forward"), u)

    check(jit, f, sample(9, dtype=np.float32), np.int64(3), atol=1e-5)


def test_transforms_of_changing_sizes(jit):
    def f(x):
        return fft.irfft2(fft.rfft2(x) * 2, x.shape), fft.ifft(x, 6, 0)

    compiled = jit(f)
    for shape in (3, 4), (5, 6), (7, 9), (8, 12), (5, 6):
        for got, want in zip(compiled(x := sample(*shape, dtype=float)), f(x)):
            assert_same(got, want, atol=1e-12)


def test_shifts_and_frequencies(jit):
    def f(x, d):
        shifts = fft.fftshift(x), fft.ifftshift(x), fft.fftshift(x, 1)
        return *shifts, fft.fftfreq(5, d), fft.fftfreq(4, x[0, 1]), fft.rfftfreq(7, d)

    check(jit, f, sample(3, 4), 0.1)


def test_a_spectral_derivative_through_the_namespace(jit):
    def derivative(u):
        k = fusee.fft.rfftfreq(len(u), d=1 / len(u), dtype=u.dtype)
        return fusee.fft.irfft(1j * k * fusee.fft.rfft(u))

    x = np.arange(16, dtype=np.float32) * np.float32(np.pi / 8)
    for result in (jit(derivative)(np.sin(2 * x)), derivative(fusee.asarray(np.sin(2 * x)))):
        assert_same(result, 2 * np.cos(2 * x), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: fft.fft(x, 0), ValueError),
        (lambda x: fft.fft(x, norm="unit"), ValueError),
        (lambda x: fft.fftn(x, (2, 2), (0,)), ValueError),
        (lambda x: fft.fft(x, axis=1), IndexError),
        (lambda x: fft.rfft(x + 0j), TypeError),
    ],
)
def test_what_numpy_refuses_is_refused(function, error):
    for call in (function, fusee.jit(function)):
        with pytest.raises(error):
            call(sample(4))


def test_arrays_made_by_submodules_take_traced_values(jit):
    def f(x):
        k = np.fft.fftfreq(4)
        k[0] = x[0]
        return k, np.lib.stride_tricks.as_strided(x, (2, 2), (x.itemsize, 2 * x.itemsize)) + 1

    check(jit, f, sample(4))

"""Training steps, a long scan and the gradients of three numerical models, beside `jax.jit`, one process for each.

python benchmarks/training.py [cpu | cuda]
"""

import os
import statistics
import sys
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from turns import in_turns

Program = tuple[str, Callable[..., Any], list[Any]]
PROGRAMS = 6


def programs(xp: Any, library: Any, scan: Any, linalg: Any, big: bool) -> Iterator[Program]:
    yield from networks(xp, library, scan, big)
    yield from models(xp, library, scan, linalg, big)


def networks(xp: Any, library: Any, scan: Any, big: bool) -> Iterator[Program]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return (rng.standard_normal(shape) / shape[0] ** 0.5).astype(np.float32)

    def log_softmax(x: Any) -> Any:
        x = x - library.stop_gradient(x.max(-1, keepdims=True))
        return x - xp.log(xp.exp(x).sum(-1, keepdims=True))

    def norm(x: Any) -> Any:
        x = x - x.mean(-1, keepdims=True)
        return x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def descent(loss: Callable[..., Any]) -> Callable[..., Any]:
        return lambda weights, *data: [w - 0.01 * g for w, g in zip(weights, library.grad(loss)(weights, *data))]

    def two_layers(weights: Any, x: Any, targets: Any) -> Any:
        w1, b1, w2, b2 = weights
        return -(log_softmax(xp.maximum(x @ w1 + b1, 0) @ w2 + b2) * targets).sum(-1).mean()

    def block(weights: Any, x: Any) -> Any:
        wq, wk, wv, wo, w1, w2 = weights
        q, k, v = ((norm(x) @ w).reshape(*x.shape[:2], -1, 32).swapaxes(1, 2) for w in (wq, wk, wv))
        mixed = xp.exp(log_softmax(q @ k.swapaxes(2, 3) / 32**0.5)) @ v
        x = x + mixed.swapaxes(1, 2).reshape(x.shape) @ wo
        return ((x + xp.tanh(norm(x) @ w1) @ w2) ** 2).mean()

    def oscillators(state: Any, forces: Any) -> Any:
        def step(carry: Any, force: Any) -> Any:
            velocity = 0.999 * carry[1] + 0.01 * (force - xp.tanh(carry[0]))
            return (carry[0] + 0.01 * velocity, velocity), velocity.sum()

        return scan(step, (state, state), forces)[1:]

    n, d = (8192, 1024) if big else (256, 256)
    weights = [normal(784, 2 * d), normal(2 * d), normal(2 * d, 10), normal(10)]
    yield (
        "two-layer network",
        descent(two_layers),
        [weights, normal(n, 784), np.eye(10, dtype="f4")[rng.integers(0, 10, n)]],
    )
    n, length, d = (32, 256, 512) if big else (8, 128, 128)
    weights = [*(normal(d, d) for _ in range(4)), normal(d, 4 * d), normal(4 * d, d)]
    yield "transformer block", descent(block), [weights, normal(n, length, d)]
    yield "10,000-step scan", oscillators, [normal(64), normal(10_000, 64)]


def models(xp: Any, library: Any, scan: Any, linalg: Any, big: bool) -> Iterator[Program]:
    """In float64."""
    rng = np.random.default_rng(0)

    def kalman(matrices: Any, readings: Any) -> Any:
        motion, sensor, drift, noise = matrices

        def step(state: Any, reading: Any) -> Any:
            mean, cov = motion @ state[0], motion @ state[1] @ motion.T + drift
            surprise, spread = reading - sensor @ mean, sensor @ cov @ sensor.T + noise
            gain = xp.linalg.solve(spread, sensor @ cov).T
            cost = surprise @ xp.linalg.solve(spread, surprise) + xp.linalg.slogdet(spread)[1]
            cov = cov - gain @ sensor @ cov
            return (mean + gain @ surprise, (cov + cov.T) / 2), cost

        return scan(step, (xp.zeros(4), xp.eye(4)), readings)[1].sum()

    def process(logs: Any, x: Any, y: Any) -> Any:
        lengths, height, noise = map(xp.exp, logs)
        squares = (((x[:, None] - x[None]) / lengths) ** 2).sum(-1)
        factor = linalg.cholesky(height * xp.exp(-0.5 * squares) + noise * xp.eye(len(x)), lower=True)
        return 0.5 * y @ linalg.cho_solve((factor, True), y) + xp.log(xp.diagonal(factor)).sum()

    def burgers(unknowns: Any, target: Any) -> Any:
        (start, viscosity), k = unknowns, xp.arange(len(target) // 2 + 1.0)

        def step(spectrum: Any, _: Any) -> Any:
            u = xp.fft.irfft(spectrum)
            return (spectrum - 0.5e-3j * k * xp.fft.rfft(u * u)) * xp.exp(-1e-3 * viscosity * k * k), None

        return ((xp.fft.irfft(scan(step, xp.fft.rfft(start), None, 500)[0]) - target) ** 2).sum()

    matrices = [np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4), 0.01 * np.eye(4), np.eye(2)]
    yield "Kalman filter's gradient", library.grad(kalman), [matrices, rng.standard_normal((2000, 2)).cumsum(0)]
    x = rng.standard_normal((4000 if big else 1000, 3))
    yield "Gaussian process's gradient", library.grad(process), [[np.zeros(3), *np.zeros((2, 1))], x, np.sin(x.sum(1))]
    wave = np.sin(np.linspace(0, 2 * np.pi, 16384 if big else 1024, endpoint=False))
    yield "spectral solver's gradient", library.grad(burgers), [[wave, np.full(1, 0.05)], 0.5 * wave]


def prepare(contestant: str, device: str, number: int) -> Callable[[], tuple[str, float, list[np.ndarray]]]:
    if contestant == "jax":
        os.environ |= {"JAX_PLATFORMS": device, "JAX_DEFAULT_MATMUL_PRECISION": "highest", "JAX_ENABLE_X64": "1"}
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax
        import jax.scipy.linalg

        names = jax.numpy, jax.lax, jax.lax.scan, jax.scipy.linalg
        jax.lax.grad, jit, place = jax.grad, jax.jit, jax.device_put
    else:
        import scipy.linalg

        import fusee

        names, jit = (np, fusee, fusee.scan, scipy.linalg), fusee.jit

        def place(x: Any) -> Any:
            return fusee.device_put(x, device) if device == "cuda" else x

    name, function, args = list(programs(*names, big=device == "cuda"))[number]
    compiled, args = jit(function), place(args)

    def call() -> list[Any]:
        return [getattr(x, "block_until_ready", lambda x=x: x)() for x in compiled(*args)]

    def measure() -> tuple[str, float, list[np.ndarray]]:
        times: list[float] = []
        while len(times) < 5 or (len(times) < 25 and sum(times) < 1):
            times.append(timeit.timeit(call, number=1))
        return name, statistics.median(times[2:]), results

    results = [np.asarray(x) for x in call()]
    return measure


if __name__ == "__main__":
    device = sys.argv[1] if sys.argv[1:] else "cpu"
    runs = in_turns(prepare, [(who, device, number) for number in range(PROGRAMS) for who in ("fusee", "jax")])
    print("| Program | fusee, ms | jax.jit, ms | Time over JAX's |\n" + "| --- " * 4 + "|")
    for number in range(PROGRAMS):
        (name, ours, results), (_, theirs, expected) = runs["fusee", device, number], runs["jax", device, number]
        for got, want in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max())
        print(f"| {name} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ours / theirs:.2f} |")

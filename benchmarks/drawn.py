"""Everyday programs whose shapes, axes and dtypes are drawn from a seed. Run with `--suite drawn`.

SEEDS=0:48 chooses the seeds. Those below 6000 have guided changes to the compiler, and no others have.
"""

import math
import os

import numpy as np

KINDS = []
FLOATS = np.float32, np.float32, np.float64
NUMBERS = *FLOATS, *FLOATS, np.int32, np.int64, np.uint8, np.int16
SHORTEST_AXIS = 3


def kind(function):
    KINDS.append(function)
    return function


class Draw:
    """The choices that make one program. They are the same at both sizes, but for the number of elements."""

    def __init__(self, seed, data, big):
        self.rng, self.data = np.random.default_rng(seed), data
        self.size = 2 ** self.rng.uniform(19, 22.5) * (16 if big else 1)

    def of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, lowest_rank=1, highest_rank=5, size=None):
        rank = self.rng.integers(lowest_rank, highest_rank + 1)
        spare = max(1, (size or self.size) / SHORTEST_AXIS**rank)
        return tuple(round(SHORTEST_AXIS * spare**share) for share in self.rng.dirichlet([1] * rank))

    def axis(self, shape):
        return int(self.rng.integers(len(shape)))

    def axes(self, shape):
        count = self.rng.integers(1, len(shape) + 1)
        return tuple(sorted(self.rng.choice(len(shape), count, replace=False).tolist()))

    def array(self, shape, dtypes=FLOATS):
        dtype = self.of(*dtypes)
        if np.dtype(dtype).kind == "f":
            return self.data.signed(*shape, dtype=dtype)
        return self.data.indices(100, *shape).astype(dtype)

    def like(self, x, shape=None):
        return self.array(shape or x.shape, [x.dtype])


def along(rank, axis, part, others=slice(None)):
    return tuple(part if each == axis else others for each in range(rank))


@kind
def reduction(xp, draw):
    x = draw.array(draw.shape(), NUMBERS)
    names = ("sum", "amax", "amin", "mean", "var") if x.dtype.kind == "f" else ("sum", "amax", "amin")
    axes, reduce = draw.axes(x.shape), getattr(xp, draw.of(*names))
    term = draw.of(lambda x, y: x + y, lambda x, y: x * y, lambda x, y: xp.where(x > y, x - y, y))
    return lambda x, y: reduce(term(x, y), axis=axes), (x, draw.like(x))


@kind
def sliced_reduction(xp, draw):
    x = draw.array(draw.shape())
    window = tuple(draw.of(slice(None), slice(1, None), slice(1, -1), slice(None, None, 2)) for _ in x.shape)
    axes, term = draw.axes(x.shape), draw.of(xp.abs, xp.square, xp.tanh)
    return lambda x: xp.sum(term(x[window]), axis=axes), (x,)


@kind
def normalisation(xp, draw):
    x = draw.array(draw.shape(2))
    over = {"axis": draw.axes(x.shape), "keepdims": True}

    def softmax(x):
        weights = xp.exp(x - xp.amax(x, **over))
        return weights / xp.sum(weights, **over)

    def standardise(x):
        return (x - xp.mean(x, **over)) / xp.sqrt(xp.var(x, **over) + 1e-5)

    def to_unit_length(x):
        return x / xp.sqrt(xp.sum(x * x, **over) + 1e-5)

    def to_unit_range(x):
        low = xp.amin(x, **over)
        return (x - low) / (xp.amax(x, **over) - low + 1e-5)

    return draw.of(softmax, standardise, to_unit_length, to_unit_range), (x,)


@kind
def arg_extreme(xp, draw):
    x = draw.array(draw.shape(), NUMBERS)
    axis, find = draw.of(None, *[draw.axis(x.shape)] * 3), draw.of(xp.argmax, xp.argmin)
    score = draw.of(lambda x, bias: x, lambda x, bias: x + bias)
    return lambda x, bias: find(score(x, bias), axis=axis), (x, draw.like(x, x.shape[-1:]))


@kind
def running_total(xp, draw):
    x = draw.array(draw.shape(), (*FLOATS, np.int64))
    axis = draw.axis(x.shape)
    return draw.of(lambda x: xp.cumsum(x, axis=axis), lambda x: xp.cumsum(x * x, axis=axis) - x), (x,)


@kind
def permutation(xp, draw):
    x = draw.array(draw.shape(2), NUMBERS)
    order = tuple(draw.rng.permutation(x.ndim).tolist())
    order = order[::-1] if order == tuple(range(x.ndim)) else order
    y = draw.like(x, tuple(x.shape[axis] for axis in order))
    flattened, added = lambda x, y: xp.reshape(xp.transpose(x, order), (-1,)), lambda x, y: y + xp.transpose(x, order)
    return draw.of(flattened, added), (x, y)


@kind
def pooling(xp, draw):
    windows = [draw.of(2, 2, 3, 4)] * draw.of(1, 2, 2)
    shape = draw.shape(len(windows), 4, draw.size / math.prod(windows))
    first = int(draw.rng.integers(len(shape) - len(windows) + 1))
    widths = ([1] * first + windows + [1] * len(shape))[: len(shape)]
    x = draw.array([extent * width for extent, width in zip(shape, widths)])
    split = [side for pair in zip(shape, widths) for side in pair]
    reduce = draw.of(xp.amax, xp.mean)
    return lambda x: reduce(xp.reshape(x, split), axis=tuple(range(1, len(split), 2))), (x,)


@kind
def stencil_residual(xp, draw):
    u = draw.array(draw.shape(1, 3))
    inner, rank = slice(1, -1), u.ndim

    def residual(u, source):
        total = -2 * rank * u[(inner,) * rank] - source[(inner,) * rank]
        for axis in range(rank):
            total = total + u[along(rank, axis, slice(2, None), inner)] + u[along(rank, axis, slice(-2), inner)]
        return total

    def relax(u, source):
        change = residual(u, source)
        return u[(inner,) * rank] + 0.1 * change, xp.amax(xp.abs(change))

    return draw.of(lambda u, source: xp.sum(residual(u, source) ** 2), relax), (u, draw.like(u))


@kind
def periodic_steps(xp, draw):
    u, steps = draw.array(draw.shape(1, 3)), draw.of(1, 2, 4, 8)

    def advance(u):
        for _ in range(steps):
            around = sum(xp.roll(u, shift, axis) for axis in range(u.ndim) for shift in (-1, 1))
            u = u + 0.05 * (around - 2 * u.ndim * u) + 0.01 * u * (1 - u * u)
        return u

    return advance, (u,)


@kind
def gather(xp, draw):
    table = draw.array(draw.shape(1, 3), NUMBERS)
    axis = draw.axis(table.shape)
    picks = draw.data.indices(table.shape[axis], max(SHORTEST_AXIS, round(table.shape[axis] * draw.of(0.5, 1, 2))))
    finish = draw.of(lambda rows: rows * 2, lambda rows: xp.sum(rows, axis=-1))
    return lambda table, picks: finish(table[along(table.ndim, axis, picks)]), (table, picks)


@kind
def all_pairs(xp, draw):
    width = draw.of(1, 2, 3, 3, 8, 20)
    rows, columns = draw.shape(2, 2, 2 * draw.size / width)
    a = draw.array((rows, width))
    kernel = draw.of(lambda d: xp.exp(-d), lambda d: 1 / xp.sqrt(d + 0.01), lambda d: d)
    reduce = draw.of(xp.sum, xp.sum, xp.amin)

    def interact(a, b):
        return reduce(kernel(xp.sum((a[:, None] - b[None]) ** 2, axis=-1)), axis=1)

    return interact, (a, draw.like(a, (columns, width)))


@kind
def complex_arithmetic(xp, draw):
    part = draw.array(draw.shape(1, 4, draw.size / 2))
    z, w, axes = part + 1j * draw.like(part), draw.like(part) + 1j * draw.like(part), draw.axes(part.shape)
    formulas = [
        lambda z, w: z * z * w + w,
        lambda z, w: xp.sum(z * xp.conj(w), axis=axes),
        lambda z, w: xp.abs(z / (w + 5)),
        lambda z, w: z * xp.exp(1j * xp.real(w)),
    ]
    return draw.of(*formulas), (z, w)


def plain_copy(xp, data, big):
    """What memory allows, against which the others' traffic is reported."""
    return lambda x: x + 1, (data.signed(2**26 if big else 2**22),)


def of_seed(seed):
    make = KINDS[seed % len(KINDS)]
    return f"{make.__name__}_{seed}", lambda xp, data, big: make(xp, Draw(seed, data, big))


SEEDS = range(*map(int, os.environ.get("SEEDS", "6000:6100").split(":")))
WORKLOADS = {"plain_copy": plain_copy} | dict(map(of_seed, SEEDS))

"""The index algebra and layouts, against brute force and NumPy."""

import itertools
import math
import random

import numpy as np
import pytest

from fusee.ir.index import ZERO, Axis, Div, Mod, disjoint, flatten, linear, unflatten
from fusee.ir.layout import Layout, axes_of, contiguous, inverse, memory_order
from fusee.ir.plan.windows import box_of


@pytest.fixture(params=range(2))
def rng(request):
    return random.Random(request.param)


def some_axes(rng):
    return [Axis(n, rng.choice([1, 2, 3, 4, 6, 8]), start=rng.choice([0, 0, 0, 3])) for n in range(3)]


def grid(axes):
    """Each axis's value at every point."""
    return dict(zip(axes, np.meshgrid(*(np.arange(axis.lo, axis.hi + 1) for axis in axes), indexing="ij")))


def evaluate(index, values):
    total = np.full(np.broadcast_shapes(*map(np.shape, values.values())), index.offset)
    for atom, scale in index.terms:
        if isinstance(atom, (Div, Mod)):
            operand = evaluate(atom.operand, values)
            assert operand.min() >= 0, "C's truncating division would differ"
            total += scale * (operand // atom.divisor if isinstance(atom, Div) else operand % atom.divisor)
        else:
            total += scale * values[atom]
    return total


def some_index(rng, values, depth):
    """An index, and what the same arithmetic gives in NumPy."""
    if depth == 0:
        axis = rng.choice(list(values))
        return axis.index, values[axis]
    (a, x), n = some_index(rng, values, depth - 1), rng.choice([1, 2, 2, 3, 4, 4, 6, 8, 12, 24])
    match rng.randrange(6):
        case 0:
            return a // n, x // n
        case 1:
            return a % n, x % n
        case 2:
            return a * -1 + n, n - x
        case 3:
            (b, y), m = some_index(rng, values, depth - 1), rng.choice([2, 3, 4])
            return linear([(a // n % m, n), (a % n, 1), (b, 1)]), x // n % m * n + x % n + y
    b, y = some_index(rng, values, depth - 1)
    return (a * n + b, x * n + y) if rng.random() < 0.7 else (a - b - n, x - y - n)


def test_simplifying_keeps_the_value_and_the_range_holds_it(rng):
    for _ in range(500):
        values = grid(some_axes(rng))
        index, want = some_index(rng, values, rng.randint(1, 5))
        assert np.array_equal(evaluate(index, values), want), index
        assert index.lo <= want.min() and want.max() <= index.hi, index


def test_substitution(rng):
    for _ in range(300):
        old, new = some_axes(rng), grid(some_axes(rng))
        index = some_index(rng, grid(old), 3)[0]
        parts = {axis: some_index(rng, new, 2) for axis in old}
        mapping = {axis: part % axis.extent + axis.lo for axis, (part, _) in parts.items()}
        values = {axis: value % axis.extent + axis.lo for axis, (_, value) in parts.items()}
        assert np.array_equal(evaluate(index.substitute(mapping.get), new), evaluate(index, values)), index


def test_flatten_undoes_unflatten_with_no_division_left(rng):
    for _ in range(100):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 4))]
        position = Axis(0, math.prod(shape))
        coordinates, values = unflatten(position.index, shape), grid([position])
        assert np.array_equal([evaluate(x, values) for x in coordinates], np.unravel_index(values[position], shape))
        assert flatten(coordinates, shape) == position.index
        own = [axis.index for axis in axes_of(tuple(shape))]
        assert list(unflatten(flatten(own, shape), shape)) == own


def test_disjoint_is_never_wrong(rng):
    proofs = 0
    for _ in range(600):
        values = grid(some_axes(rng))
        a, x = some_index(rng, values, rng.randint(1, 3))
        b, y = some_index(rng, values, rng.randint(1, 3)) if rng.random() < 0.5 else (a, x)
        shift = rng.randint(-5, 5)
        if disjoint(a, b + shift):
            proofs += 1
            assert not np.intersect1d(x, y + shift).size, (a, b + shift)
    assert proofs > 50


def test_disjoint_sees_interleaved_and_side_by_side_windows():
    i, j = Axis(0, 5).index, Axis(1, 3).index
    assert disjoint(i * 2, i * 2 + 1)
    assert disjoint(i * 8 + j, i * 8 + j + 3)
    assert disjoint(ZERO + 7, i * 8 + j)
    assert not disjoint(i * 8 + j, i * 8 + j + 2)


def some_shape(rng, size):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return (*shape, size)


def some_view(rng, shape):
    """A layout over an array of `shape`, and NumPy's view of an array that holds each element's position."""
    layout, view = contiguous(shape), np.arange(math.prod(shape)).reshape(shape)
    for _ in range(rng.randint(0, 3)):
        if (roll := rng.random()) < 0.3:
            axes = rng.sample(range(view.ndim), view.ndim)
            layout, view = layout.transpose(axes), view.transpose(axes)
        elif roll < 0.4:
            wider = (2, *(3 if n == 1 else n for n in view.shape))
            layout, view = layout.broadcast(wider), np.broadcast_to(view, wider)
        else:
            axis = rng.randrange(view.ndim)
            start, step = rng.randrange(view.shape[axis]), rng.choice([1, 1, 1, 2, -1, -2])
            view = view[(*[slice(None)] * axis, slice(start, None, step))]
            layout = layout.narrow(axis, start, view.shape[axis], step)
    return layout, view


def views(rng, count=300):
    for _ in range(count):
        shape = some_shape(rng, rng.choice([12, 16, 24, 36, 60]))
        yield shape, *some_view(rng, shape)


def test_layouts_describe_numpys_views(rng):
    for shape, layout, view in views(rng):
        memory = np.arange(math.prod(shape))
        assert np.array_equal(layout.of(memory), view) and np.array_equal(layout.canonical().of(memory), view)
        assert layout.bounds == (view.min(), view.max())
        assert layout.is_contiguous == view.flags.c_contiguous
        assert layout.is_whole(shape) == np.array_equal(view.ravel(), memory)
        assert layout.may_repeat or np.unique(view).size == view.size


def test_reshape_is_a_view_just_where_numpys_is(rng):
    for shape, layout, view in views(rng):
        new = some_shape(rng, view.size)
        reshaped, want = layout.reshape(new), view.reshape(new)
        assert (reshaped is not None) == np.shares_memory(want, view), (layout, new)
        assert reshaped is None or np.array_equal(reshaped.of(np.arange(math.prod(shape))), want)


def test_coordinates_in_the_base(rng):
    for shape, layout, view in views(rng):
        axes = axes_of(layout.shape)
        coordinates = layout.coordinates_in(shape, [axis.index for axis in axes])
        assert np.array_equal([evaluate(x, grid(axes)) for x in coordinates], np.unravel_index(view, shape))


def test_a_window_within_a_window(rng):
    composed = 0
    for shape, outer, view in views(rng):
        inner, positions = some_view(rng, rng.choice([view.shape, some_shape(rng, view.size)]))
        if both := inner.within(outer):
            composed += 1
            assert np.array_equal(both.of(np.arange(math.prod(shape))), view.ravel()[positions]), (inner, outer)
    assert composed > 150


def test_a_box_is_the_block_that_the_window_shows(rng):
    boxes = 0
    for shape, layout, view in views(rng):
        if not layout.may_repeat and (box := box_of(layout, shape)):
            boxes += 1
            for at in itertools.product(*(range(start, start + n) for start, n in zip(box.start, box.extents))):
                within = tuple(0 if axis is None else at[axis] - box.start[axis] for axis in box.axes)
                assert view[within] == np.ravel_multi_index(at, shape)
            assert math.prod(box.extents) == view.size
    assert boxes > 50


def test_memory_order_is_that_of_a_ufuncs_result(rng):
    for _ in range(300):
        shape = tuple(rng.randint(2, 3) for _ in range(rng.randint(2, 4)))
        operands = []
        for _ in range(2):
            axes = rng.sample(range(len(shape)), len(shape))
            small = np.empty([rng.choice([shape[axis]] * 3 + [1]) for axis in axes], np.int8)
            operands.append(np.broadcast_to(small.transpose(inverse(axes)), shape))
        order = memory_order([Layout(shape, x.strides) for x in operands])
        assert np.add(*operands).transpose(order).flags.c_contiguous, [x.strides for x in operands]

"""Turns the gradient of a convolution's input into a convolution.

Differentiation gives a sum of products of one array, each added through a shifted window. That equals a sum of
products of shifted windows of that array, if it is padded with zeros first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusee.ir import build, ops, sizes
from fusee.ir.graph import Graph, Node
from fusee.ir.index import Axis, Index, linear
from fusee.ir.layout import Layout, Shape, axes_of, contiguous, coordinate_map, inverse

MOST_DILATION = 4  # a strided convolution's gradient also multiplies the zeros between its elements
Window = tuple[Node, Layout]


class Shift(NamedTuple):
    """`value` is added through `layout`."""

    layout: Layout
    value: Node


class _Place(NamedTuple):
    """Where a shift lands along one axis of the total."""

    start: int
    step: int
    axis: int | None  # its own


class Convolution(NamedTuple):
    windows: list[Node]  # each has the total's spatial axes, and then the terms
    filters: list[Node]  # each is terms by channels
    shape: Shape  # the total's, with its channels last
    order: Shape  # that transposes that back


def as_convolution(graph: Graph, shifts: Sequence[Shift], shape: Shape) -> Convolution | None:
    factors = [pair for shift in shifts if (pair := _factors(shift.value))]
    places = [found for shift in shifts if (found := _places(shift.layout, shape))]
    if len(factors) < len(shifts) or len(places) < len(shifts):
        return None
    shared = next((n for n in (0, 1) if all(sizes.always_same(pair[n], factors[0][n]) for pair in factors)), None)
    if shared is None or any([place[1:] for place in each] != [place[1:] for place in places[0]] for each in places):
        return None
    data, filters = factors[0][shared], [pair[1 - shared] for pair in factors]
    if not all(sizes.always_same(layout[:2], filters[0][1][:2]) for _, layout in filters):
        return None
    channels = [n for n, place in enumerate(places[0]) if place.axis is not None and filters[0][1].strides[place.axis]]
    own = [axis for n in channels if (axis := places[0][n].axis) is not None]
    if any(data[1].strides[axis] or data[1].shape[axis] != shape[n] for n, axis in zip(channels, own)):
        return None
    if any(place.step != 1 for place in (places[0][n] for n in channels)):
        return None
    if math.prod(place.step for place in places[0]) > MOST_DILATION:
        return None
    spatial = [n for n in range(len(shape)) if n not in channels]
    order = sorted(range(len(shifts)), key=lambda n: [-place.start for place in places[n]])
    windows = _padded_windows(
        graph, data, [[places[n][axis] for axis in spatial] for n in order], [shape[n] for n in spatial]
    )
    matrices = [_as_matrix(graph, filters[n], own) for n in order]
    return Convolution(windows, matrices, tuple(shape[n] for n in spatial + channels), inverse(spatial + channels))


def _places(layout: Layout, shape: Shape) -> list[_Place] | None:
    places = []
    for index in coordinate_map(layout, shape):
        match index.terms:
            case []:
                places.append(_Place(index.offset, 1, None))
            case [(Axis() as axis, step)] if step > 0:
                places.append(_Place(index.offset, step, axis.number))
            case _:
                return None
    axes = [place.axis for place in places if place.axis is not None]
    return places if len(set(axes)) == len(axes) else None


def _as_window(node: Node) -> Window:
    """As one window onto what is under its views and copies, as far as it is one."""
    layout = contiguous(node.shape)
    while True:
        if type(node.op) is ops.Copy:
            node = node.inputs[0]
        elif isinstance(node.op, ops.View) and (direct := layout.within(node.op.layout)):
            node, layout = node.inputs[0], direct
        else:
            return node, layout


def _factors(value: Node) -> tuple[Window, Window] | None:
    """If it shows a product: windows with its axes and one more, along which their products add up to it."""
    product, layout = _as_window(value)
    if not isinstance(product.op, ops.Matmul):
        return None
    *batch, row, column = coordinate_map(layout, product.shape)
    shape = (*value.shape, product.inputs[0].shape[-1])
    term = axes_of(shape)[-1].index

    def window(operand: Node, at: Sequence[Index]) -> Window | None:
        source, own = _as_window(operand)
        position = linear(zip(at, own.strides), own.offset)
        strides = tuple(position.stride(axis) for axis in axes_of(shape))
        return (source, Layout(shape, strides, position.offset)) if position.is_affine else None

    a, b = window(product.inputs[0], [*batch, row, term]), window(product.inputs[1], [*batch, term, column])
    return (a, b) if a and b else None


def _padded_windows(graph: Graph, data: Window, places: Sequence[Sequence[_Place]], extents: list[int]) -> list[Node]:
    source, layout = data
    starts = [[place.start for place in along] for along in zip(*places)]
    lasts = [sizes.largest(*along) for along in starts]
    lengths = [extent + last - sizes.smallest(*along) for extent, last, along in zip(extents, lasts, starts)]
    whole = target = contiguous((*lengths, layout.shape[-1]))
    for number, (place, last) in enumerate(zip(places[0], lasts)):
        target = target.narrow(number, last, 1 if place.axis is None else layout.shape[place.axis], place.step)
    strides = [0 if place.axis is None else layout.strides[place.axis] for place in places[0]]
    value = build.view(graph, source, Layout(target.shape, (*strides, layout.strides[-1]), layout.offset))
    padded = graph.add(ops.Update(target.canonical()), build.full(graph, whole.shape, 0, source.dtype), value)
    windows = []
    for shift in places:
        window = whole
        for number, (place, last) in enumerate(zip(shift, lasts)):
            window = window.narrow(number, last - place.start, extents[number])
        windows.append(build.view(graph, padded, window))
    return windows


def _as_matrix(graph: Graph, window: Window, channels: Sequence[int]) -> Node:
    source, layout = window
    turned = build.view(graph, source, layout.transpose([len(layout.shape) - 1, *channels]))
    return build.reshape(graph, turned, (turned.shape[0], math.prod(turned.shape[1:])))

"""NumPy's Fourier transforms as calls of cuFFT. The kernels around them pad, transpose and scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.ir import build, dtypes, ops
from fusee.ir.build import Term
from fusee.ir.dtypes import C64, F64
from fusee.ir.graph import Graph, Node, Type
from fusee.ir.layout import inverse

MOST_AXES = 3  # of one call


def through_cufft(graph: Graph, op: ops.Library, x: Node, norm: str, **where: Any) -> list[Node]:
    name = op.path.removeprefix("fft.").removesuffix("n")
    lengths = list(zip(where["axes"], where["s"])) if "axes" in where else [(where["axis"], where["n"])]
    calls = [(name, lengths[-MOST_AXES:]), *((name.replace("r", ""), [each]) for each in lengths[:-MOST_AXES])]
    result = Term(graph, x)
    for step, each in reversed(calls) if name == "irfft" else calls:
        result = _unscaled(step, result, *zip(*each))
    if norm == "ortho" or (norm == "forward") != name.startswith("i"):
        points = result.of(build.scalar(graph, math.prod(n for _, n in lengths), F64))
        factor = 1 / (points.sqrt() if norm == "ortho" else points)
        result = _scaled(result, factor.astype(dtypes.real_part(x.dtype)))
    return [result.node]


def _scaled(x: Term, factor: Term) -> Term:
    """Part by part, so that an infinity makes no NaN."""
    return x * factor if x.node.dtype.kind != "c" else (x.real() * factor).complex(x.imag() * factor)


def _unscaled(name: str, x: Term, axes: Sequence[int], lengths: tuple[int, ...]) -> Term:
    graph, dtype = x.graph, x.node.dtype
    order = [*(axis for axis in range(len(x.node.shape)) if axis not in axes), *axes]
    x = x.of(build.transpose(graph, x.node, order))
    whole = (*x.node.shape[: -len(axes)], *lengths)
    half = (*whole[:-1], whole[-1] // 2 + 1)
    if name == "irfft":
        x, result = _of_real_signal(x.resized(half), lengths), Type(whole, dtypes.real_part(dtype))
    else:
        x, result = x.resized(whole), Type(half if name == "rfft" else whole, np.result_type(dtype, C64))
    op = ops.Fourier(f"fft.{name}", (), (result, x.node.type), lengths)
    return x.of(build.transpose(graph, build.call(graph, op, x.node)[0], inverse(order)))


def _of_real_signal(spectrum: Term, lengths: Sequence[int]) -> Term:
    """At frequency zero and at Nyquist's, NumPy ignores what no real signal has. cuFFT may not."""
    graph, (shape, dtype) = spectrum.graph, spectrum.node.type
    last = len(shape) - 1

    def symmetric(frequency: int) -> Term:
        plane = mirrored = spectrum.of(build.narrow(graph, spectrum.node, last, frequency, 1))
        for axis in range(len(shape) - len(lengths), last):
            mirrored = _at_opposite_frequencies(mirrored, axis)
        mean = plane if mirrored is plane else 0.5 * plane + 0.5 * mirrored.conj()
        return mean.of(build.broadcast(graph, (mean.real().astype(dtype) if mean is plane else mean).node, shape))

    frequency = spectrum.of(build.positions(graph, shape, last))
    above_zero = (2 * frequency).equal(lengths[-1]).where(symmetric(shape[-1] - 1), spectrum)
    return frequency.equal(0).where(symmetric(0), above_zero)


def _at_opposite_frequencies(x: Term, axis: int) -> Term:
    graph, length = x.graph, x.node.shape[axis]
    if length == 1:
        return x
    parts = [build.narrow(graph, x.node, axis, 0, 1), build.narrow(graph, x.node, axis, length - 1, length - 1, -1)]
    return x.of(build.concatenate(graph, parts, axis))

"""`einsum`. Operands are contracted in pairs, each pair by a matrix product or by a fused sum of products."""

from __future__ import annotations

import itertools
import math
import operator
import string
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee.functions.products import matmul, sum_of_products
from fusee.functions.shapes import strided
from fusee.ir import dtypes
from fusee.ir.dtypes import F32
from fusee.ir.errors import ShapeError
from fusee.tracing.dispatch import implements, into
from fusee.tracing.operands import converted, lift
from fusee.tracing.tracer import Tracer, layout_of

Label = str | int  # a letter, or for an axis that an ellipsis covers, its negative place from the end of those

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
SMALL_PRODUCT = 512  # multiplications in one matrix product, up to which a call to BLAS costs more than it saves


class Term(NamedTuple):
    array: Any
    labels: tuple[Label, ...]

    def arranged(self, labels: Sequence[Label]) -> Any:
        """A view with these axes, of length 1 where it has no such label."""
        moved = self.array[...].transpose([self.labels.index(label) for label in labels if label in self.labels])
        return moved[(*(slice(None) if label in self.labels else None for label in labels), ...)]

    def summed(self, kept: Collection[Label]) -> Term:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        if not axes:
            return self
        return Term(np.sum(self.array, axes, self.array.dtype), tuple(x for x in self.labels if x in kept))


def _spelled(sublist: Any) -> str:
    numbers = [item if item is Ellipsis else operator.index(item) for item in sublist]
    if any(number is not Ellipsis and not 0 <= number < len(_LETTERS) for number in numbers):
        raise ValueError(f"subscript is not within the valid range [0, {len(_LETTERS)})")
    return "".join("..." if number is Ellipsis else _LETTERS[number] for number in numbers)


def _split(arguments: Sequence[Any]) -> tuple[list[Tracer], list[str], str | None]:
    """The operands, their subscripts and the output's, from either form of call."""
    if not isinstance(arguments[0], str):
        output = _spelled(arguments[-1]) if len(arguments) % 2 else None
        return list(map(lift, arguments[:-1:2])), list(map(_spelled, arguments[1::2])), output
    inputs, arrow, output = arguments[0].replace(" ", "").partition("->")
    return list(map(lift, arguments[1:])), inputs.split(","), output if arrow else None


def _labels(subscripts: str, covered: int) -> tuple[Label, ...]:
    before, ellipsis, after = subscripts.partition("...")
    if not set(before + after) <= set(_LETTERS):
        raise ValueError(f"invalid einsum subscripts {subscripts!r}: use letters and at most one '...'")
    return (*before, *(range(-covered, 0) if ellipsis else ()), *after)


def _diagonal(x: Tracer, subscripts: str) -> Term:
    """A view in which each label names one axis."""
    labels = _labels(subscripts, x.ndim - len(subscripts.replace("...", "")))
    if len(labels) != x.ndim:
        raise ShapeError(f"einsum subscripts {subscripts!r} don't suit an operand of shape {x.shape}")
    extents, strides = dict(zip(labels, x.shape)), Counter[Label]()
    for label, extent, stride in zip(labels, x.shape, layout_of(x).strides):
        if extent != extents[label]:
            raise ShapeError(f"einsum label {label!r} is repeated for axes of lengths {extent} and {extents[label]}")
        strides[label] += stride
    return Term(strided(x, list(extents.values()), [strides[label] for label in extents], True), tuple(extents))


def _extents(terms: Sequence[Term]) -> dict[Label, int]:
    extents: dict[Label, int] = {}
    for term in terms:
        for label, extent in zip(term.labels, term.array.shape):
            known = extents.get(label, 1)
            if extent != known and 1 not in (extent, known):
                raise ShapeError(
                    f"einsum operands could not be broadcast together: lengths {known} and {extent} share a label"
                )
            extents[label] = known if extent == 1 else extent
    return extents


def _output(subscripts: str | None, inputs: Sequence[str], extents: Collection[Label]) -> tuple[Label, ...]:
    covered = sum(isinstance(label, int) for label in extents)
    if subscripts is None:
        counts = Counter("".join(inputs).replace(".", ""))
        subscripts = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    labels = _labels(subscripts, covered)
    if len(set(labels)) < len(labels) or not set(labels) <= set(extents):
        raise ValueError(f"einsum output {subscripts!r} repeats a label, or has one that no operand has")
    if covered and "..." not in subscripts:
        raise ValueError(f"einsum output {subscripts!r} needs a '...' for the axes that the operands' '...' cover")
    return labels


def _unbroadcast(term: Term, extents: dict[Label, int]) -> Term:
    """Without the axes of length 1 that other operands stretch."""
    kept = [extent == extents[label] for label, extent in zip(term.labels, term.array.shape)]
    key = (*(slice(None) if keeps else 0 for keeps in kept), ...)
    return Term(term.array[key], tuple(itertools.compress(term.labels, kept)))


def _contract(a: Term, b: Term, kept: Collection[Label], extents: dict[Label, int]) -> Term:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    batch = [x for x in a.labels if x in b.labels and x in kept]
    summed = [x for x in a.labels if x in b.labels and x not in kept]
    count, m, k, n = (math.prod(extents[x] for x in group) for group in (batch, rows, summed, columns))
    if dtypes.is_inexact(a.array.dtype) and min(m, k, n) > 1 and m * k * n > SMALL_PRODUCT:
        left = a.arranged(batch + rows + summed).reshape(count, m, k)
        right = b.arranged(batch + summed + columns).reshape(count, k, n)
        labels = (*batch, *rows, *columns)
        return Term(matmul(left, right).reshape([extents[x] for x in labels]), labels)
    return _multiplied_and_summed(a, b, summed)


def _multiplied_and_summed(a: Term, b: Term, summed: Sequence[Label]) -> Term:
    larger, smaller = (a, b) if a.array.size >= b.array.size else (b, a)
    every = list(dict.fromkeys(larger.labels + smaller.labels))
    left, right = a.arranged(every), b.arranged(every)
    total = sum_of_products(left, right, tuple(map(every.index, summed))) if summed else left * right
    return Term(total, tuple(x for x in every if x not in summed))


def _contract_all(terms: list[Term], output: Sequence[Label], extents: dict[Label, int]) -> Term:
    """Greedily takes the pair that shrinks the data most, and among equals the one with the least work."""

    def needed_after(pair: tuple[int, int]) -> set[Label]:
        return {*output, *(label for n, term in enumerate(terms) if n not in pair for label in term.labels)}

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        a, b = (terms[n] for n in pair)
        labels = {*a.labels, *b.labels}
        size = math.prod(extents[label] for label in labels & needed_after(pair))
        return size - a.array.size - b.array.size, math.prod(extents[label] for label in labels)

    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        product = _contract(terms[pair[0]], terms[pair[1]], needed_after(pair), extents)
        terms = [term for n, term in enumerate(terms) if n not in pair] + [product]
    return terms[0].summed(output)


@implements(np.einsum)
def einsum(
    *arguments: Any, out: Any = None, dtype: Any = None, order: Any = "K", casting: Any = "safe", optimize: Any = False
) -> Any:
    operands, inputs, written = _split(arguments)
    if len(operands) != len(inputs) or not operands:
        raise ValueError(f"einsum has subscripts for {len(inputs)} operands, but was given {len(operands)}")
    terms = list(map(_diagonal, operands, inputs))
    extents = _extents(terms)
    output = _output(written, inputs, extents)
    if len(terms) == 1 and len(output) == len(extents) and out is None:
        return terms[0].arranged(output)[()]
    dtype = dtypes.supported(
        dtype or np.result_type(*(x.dtype for x in operands), *([] if out is None else [out.dtype]))
    )
    working = F32 if dtypes.is_half(dtype) else dtype
    terms = [_unbroadcast(term, extents) for term in terms]
    terms = [Term(converted(x.astype(dtype, casting=casting, copy=False), working), labels) for x, labels in terms]
    result = converted(_contract_all(terms, output, extents).arranged(output), dtype)
    return into(out, np.copy(result, "F" if order == "F" else "C")[()])

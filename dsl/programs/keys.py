"""A call taken apart: the key that finds its program, and the leaves that the program runs on."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusee.ir.dtypes import DType
from fusee.ir.layout import Shape
from fusee.ir.targets import Tuning
from fusee.tracing import context
from fusee.tracing.operands import check_plain
from fusee.tracing.scalars import Scalar
from fusee.tracing.tracer import Tracer, origin_line
from fusee.values.array_base import ArrayBase, adopt
from fusee.values.structures import DictOf, Structure, paths


class NumpyType(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: DType
    is_aligned: bool


class DeviceArrayType(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: DType
    device: str
    is_pinned: bool
    is_aligned: bool


LeafType: TypeAlias = NumpyType | DeviceArrayType | type  # a number has only its type


class Key(NamedTuple):
    """What a program depends on, apart from the guards in its prologue and the way that its arrays overlap."""

    structure: Structure  # of (args, kwargs)
    leaf_types: tuple[LeafType, ...]
    repeatable: bool
    fills: bool
    tuning: Tuning

    @property
    def positional(self) -> Structure:
        return self.structure.children[0]

    @property
    def named(self) -> Structure:
        return self.structure.children[1]

    def arguments(self, function: Callable[..., Any]) -> list[tuple[str, Structure]]:
        """The name and the structure of each."""
        assert isinstance(self.named.node, DictOf)
        names = [*argument_names(signature_of(function), len(self.positional.children)), *self.named.node.keys]
        return list(zip(names, self.positional.children + self.named.children))

    def labels(self, function: Callable[..., Any]) -> list[str]:
        """Each leaf, as Python would spell it."""
        return [path for name, argument in self.arguments(function) for path in paths(argument, name)]


class Call(NamedTuple):
    key: Key
    leaves: list[Any]
    containers: list[Any]


def leaf_types(leaves: list[Any], array_class: type[ArrayBase]) -> tuple[LeafType, ...]:
    """Foreign arrays in `leaves` are replaced by ours or NumPy's."""
    found: list[LeafType] = []
    for position, leaf in enumerate(leaves):
        kind = type(leaf)
        if kind is not np.ndarray and kind is not array_class:
            if kind is Tracer or kind is Scalar:
                raise context.escaped(origin_line(leaf) if kind is Tracer else None)
            if kind is int or kind is float or isinstance(leaf, np.generic):
                found.append(kind)
                continue
            check_plain(leaf)
            leaves[position] = leaf = np.asarray(leaf) if isinstance(leaf, np.ndarray) else adopt(array_class, leaf)
        if type(leaf) is array_class:
            found.append(leaf._leaf_type or type_of(leaf))
        else:
            found.append(NumpyType(leaf.shape, leaf.strides, leaf.dtype, leaf.flags.aligned))
    return tuple(found)


def type_of(x: ArrayBase) -> DeviceArrayType:
    is_aligned = x.device == "cpu" or x._span.address % 16 == 0
    x._leaf_type = found = DeviceArrayType(x.shape, x.strides, x.dtype, x.device, x.is_pinned, is_aligned)
    return found


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def argument_names(signature: inspect.Signature | None, count: int) -> list[str]:
    parameters = signature.parameters.values() if signature else ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"args[{number}]" for number in range(len(names), count))][:count]

"""The places that Python binds to values, and the stand-ins for a value that may be missing."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any, Protocol

from fusee.frontend.conversion import HOOKS
from fusee.tracing.tracer import Tracer


class Missing:
    """What a variable holds in place of a value."""

    __slots__ = ()


UNSET = HOOKS.UNSET = Missing()
DROPPED = Missing()  # a compiled block assigned it, and no later read was in sight


@dataclass(eq=False, slots=True)
class Maybe:
    """A value on some paths, and UNSET or None on the others."""

    value: Any
    is_there: Tracer
    otherwise: Missing | None


class Slot(Protocol):
    label: str
    owner: Any

    def get(self) -> Any: ...

    def set(self, value: Any) -> None: ...


class Variable:
    def __init__(self, name: str, cell: CellType) -> None:
        self.label, self.owner = name, cell

    def __eq__(self, other: object) -> bool:
        return type(other) is Variable and other.owner is self.owner

    def __hash__(self) -> int:
        return id(self.owner)

    def get(self) -> Any:
        return self.owner.cell_contents

    def set(self, value: Any) -> None:
        self.owner.cell_contents = value


def variables_of(block: FunctionType, names: Collection[str] | None = None) -> list[Variable]:
    cells = zip(block.__code__.co_freevars, block.__closure__ or ())
    return [Variable(name, cell) for name, cell in cells if names is None or name in names]


class Member:
    """An attribute or an item that exists already."""

    def __init__(self, owner: Any, key: Any, is_attribute: bool) -> None:
        self.owner, self.key, self.is_attribute = owner, key, is_attribute
        self.label = f"{type(owner).__name__}.{key}" if is_attribute else f"item {key!r} of a {type(owner).__name__}"

    def __eq__(self, other: object) -> bool:
        return type(other) is Member and other.owner is self.owner and other.label == self.label

    def __hash__(self) -> int:
        return hash((id(self.owner), self.label))

    def get(self) -> Any:
        return getattr(self.owner, self.key) if self.is_attribute else self.owner[self.key]

    def set(self, value: Any) -> None:
        if self.is_attribute:
            setattr(self.owner, self.key, value)
        else:
            self.owner[self.key] = value

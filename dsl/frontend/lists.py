"""A list that compiled loops and branches change: arrays with room for its items, and a count.

A list is Python's own until a trace meets such a change. The function is then traced again, with a stand-in for the
lists that are made at the same place, so that every name for one sees the same items.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusee.frontend.kinds import Kind, Sort, kind_of, promoted
from fusee.functions.checks import check
from fusee.functions.ragged import Ragged, clamped, room_for
from fusee.ir import ops
from fusee.ir.dtypes import F64
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import Type
from fusee.ir.layout import contiguous
from fusee.tracing import context, dispatch
from fusee.tracing.cells import Cell, written_in_list
from fusee.tracing.operands import converted, lift
from fusee.tracing.scalars import is_number
from fusee.tracing.tracer import Tracer, as_read_only, cell_of, is_scalar, node_of, weak, write


class Form(NamedTuple):
    """Of each item."""

    container: type | None  # a tuple or a list of its parts, or None if it is the one part
    kinds: tuple[Kind, ...]


Lessons: TypeAlias = Mapping[object, Form | None]  # by the place where a list is made: any form that it must hold


class Lesson(BaseException):
    def __init__(self, site: object, form: Form | None) -> None:
        self.site, self.form = site, form


class Lists:
    """One trace's."""

    def __init__(self, lessons: Lessons) -> None:
        self.lessons, self._sites = lessons, dict[int, object]()

    def made(self, items: list[Any]) -> Any:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("fusee."):
            frame = frame.f_back
        site = self._sites[id(items)] = frame.f_code.co_filename, frame.f_lineno, frame.f_lasti
        return TracedList(site, self.lessons[site], items) if site in self.lessons else items

    def lesson_for(self, items: Any) -> Lesson | None:
        return Lesson(self._sites[id(items)], None) if type(items) is list and id(items) in self._sites else None


def _parts(item: Any) -> tuple[type | None, Sequence[Any]]:
    container, parts = (type(item), item) if type(item) in (tuple, list) else (None, [item])
    if not all(is_number(x) or type(x) in (Tracer, np.ndarray) for x in parts):
        raise UnsupportedError(
            "a list that a compiled loop or branch changes can hold numbers, arrays of one shape, or tuples of those."
        )
    return container, parts


def _holding(form: Form | None, item: Any) -> Form:
    container, parts = _parts(item)
    own = Form(container, tuple(map(kind_of, parts)))
    form = form or own
    if container is not form.container or [x.shape for x in own.kinds] != [x.shape for x in form.kinds]:
        raise UnsupportedError("the items of a list that a compiled loop or branch changes must all have one shape.")
    return Form(container, tuple(map(_holding_both, form.kinds, own.kinds)))


def _holding_both(a: Kind, b: Kind) -> Kind:
    """`np.array` takes Python's numbers for int64 and float64."""
    return promoted(a, b)._replace(dtype=np.result_type(a.dtype, b.dtype))


class TracedList(dispatch.Traced):
    _stands_for_class = list
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, site: object, foreseen: Form | None, items: list[Any]) -> None:
        self._site, self._foreseen, self._trace = site, foreseen, context.current()
        self._was_read_empty = False
        self._form: Form | None = None
        self._count, self._room = np.copy(lift(len(items))), room_for(0, site, len(items))
        self._columns: list[Tracer] = []
        for item in items:
            self._admit(item)
        for column, values in zip(self._columns, zip(*(_parts(item)[1] for item in items))):
            column[: len(items)] = list(values)

    def _admit(self, item: Any) -> Sequence[Any]:
        form = _holding(self._form, item)
        if self._foreseen and len(self._foreseen.kinds) == len(form.kinds):
            wider = (
                a._replace(dtype=np.result_type(a.dtype, b.dtype)) for a, b in zip(form.kinds, self._foreseen.kinds)
            )
            form = form._replace(kinds=tuple(wider))
        if self._was_read_empty and any(kind.shape for kind in form.kinds):
            raise _refusal("read above the line that first puts an array in it")
        if self._was_read_empty or any(kind.dtype != x.dtype for kind, x in zip(form.kinds, self._columns)):
            raise Lesson(self._site, form)
        self._hold(form)
        for array in (x for x in _parts(item)[1] if type(x) is Tracer and not is_scalar(x)):
            _note_listed(array)
        return _parts(item)[1]

    def _hold(self, form: Form) -> None:
        self._form, graph = form, self._trace.graph
        for kind in () if self._columns else form.kinds:
            blank = graph.add(ops.Empty(Type((self._room, *kind.shape), kind.dtype)))
            self._columns.append(Tracer(Cell(self._trace, blank), contiguous(blank.shape)))

    def _form_to_read(self) -> Form:
        """A loop's trip may read what earlier ones append further down. The trace finds that out when it gets there."""
        if not self._form and self._foreseen and not any(kind.shape for kind in self._foreseen.kinds):
            self._hold(self._foreseen)
        if not self._form:
            self._was_read_empty = True
            raise IndexError("list index out of range")
        return self._form

    def length(self) -> Any:
        return weak(lift(clamped(self._count[()], self._room).length))

    def columns(self) -> list[Any]:
        run = clamped(self._count[()], self._room)
        return [Ragged(column, [run, *[None] * (column.ndim - 1)]) for column in self._columns]

    def as_array(self) -> Any:
        if not (columns := self.columns()):
            return lift(np.zeros(0, F64))
        return np.stack(columns, 1) if self._form and self._form.container else np.copy(columns[0])

    def as_index(self) -> Any:
        return self.as_array() if self._columns else []

    def restorer(self) -> Any:
        """Makes Python's list from the columns, once the program has run."""
        return functools.partial(_restored, self._form)

    def append(self, item: Any, /) -> None:
        parts, count = self._admit(item), self._count[()]
        room_for(count + 1, self._site)
        for column, part in zip(self._columns, parts):
            write(column, node_of(converted(part, column.dtype)), [node_of(count)])
        self._count[...] = count + 1

    def extend(self, items: Iterable[Any], /) -> None:
        for item in items:
            self.append(item)

    def __iadd__(self, items: Iterable[Any]) -> TracedList:
        self.extend(items)
        return self

    def pop(self, index: Any = -1, /) -> Any:
        check(self._count > 0, "pop from empty list", IndexError)
        item = self[index]
        for column in () if type(index) is int and index == -1 else self.columns():
            start = index % np.maximum(self.length(), 1)
            column[start:-1] = column[start + 1 :]
        self._count -= 1
        return item

    def clear(self) -> None:
        self._count[...] = 0

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self._sliced(key)
        form = self._form_to_read()
        parts = [column[key] for column in self.columns()]
        parts = [
            as_read_only(np.copy(x)) if x.ndim else weak(x) if kind.sort is Sort.PYTHON_NUMBER else x
            for x, kind in zip(parts, form.kinds)
        ]
        return form.container(parts) if form.container else parts[0]

    def _sliced(self, key: slice) -> TracedList:
        part = TracedList(self._site, self._foreseen, [])
        try:
            part._hold(self._form_to_read())
        except IndexError:  # nothing has been put in it
            return part
        chosen = [column[key] for column in self.columns()]
        part._count[...] = chosen[0].shape[0]
        for column, values in zip(part.columns(), chosen):
            column[...] = values
        return part

    def __setitem__(self, key: Any, item: Any) -> None:
        if isinstance(key, slice):
            raise _refusal("assigned a slice")
        parts = self._admit(item)
        for column, part in zip(self.columns(), parts):
            column[key] = part

    def __len__(self) -> int:
        return operator.index(self.length())

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise _refusal("given to this function")

    def __eq__(self, other: object) -> bool:
        if other is self or not isinstance(other, (list, TracedList)):
            return other is self
        raise _refusal("compared")

    def __repr__(self) -> str:
        raise _refusal("shown")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(list, name):
            raise AttributeError(f"'list' object has no attribute {name!r}")
        raise _refusal(f"used with .{name}")


def _refusal(how: str) -> UnsupportedError:
    return UnsupportedError(f"a list that a compiled loop or branch changes can't be {how}. Make np.array of it first.")


def _note_listed(array: Tracer) -> None:
    cell, trace = cell_of(array).holder, context.current()
    loan = (trace.loans or {}).get(cell)
    while trace.parent and not (loan and loan.inner is not cell.node):
        trace = trace.parent
        loan = (trace.loans or {}).get(cell)
    if loan and loan.inner is not cell.node and trace.is_in_loop:  # the next trip will write it again
        raise written_in_list()
    cell.is_listed = True


def _restored(form: Form | None, *columns: Any) -> list[Any]:
    if not form or not columns:
        return []
    parts = [x.tolist() if kind.sort is Sort.PYTHON_NUMBER else list(x) for x, kind in zip(columns, form.kinds)]
    return list(map(form.container, zip(*parts))) if form.container else parts[0]


def call_numpy(function: Any, *args: Any, **kwargs: Any) -> Any:
    """With arrays in place of the lists. Those that join a list's items must not go through them one by one."""
    first, *others = (x.as_array() if type(x) is TracedList else x for x in args)
    name, axis = function.__name__, kwargs.get("axis", others[0] if others else 0)
    if type(args[0]) is not TracedList or name not in ("stack", "vstack", "hstack", "concatenate"):
        return function(first, *others, **kwargs)
    check(lift(first.shape[0] > 0), f"need at least one array to {name}", ValueError)
    if name == "stack" or (name == "vstack" and first.ndim < 3):
        return first[:, None] if name == "vstack" and first.ndim == 1 else np.moveaxis(first, 0, axis)
    if axis or (name == "hstack" and first.ndim > 2):
        raise _refusal("joined along a later axis")
    return first.reshape(-1, *first.shape[2:])

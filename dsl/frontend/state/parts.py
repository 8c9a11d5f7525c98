"""The ways in which an object holds others. Each is copied to the mirror as it is read, and compared afterwards."""

from __future__ import annotations

import collections
import contextlib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CellType
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusee.frontend.state.reads import Reads, Role, Source
from fusee.values.containers import attributes, put_attribute, remove_attribute, slots

LONG = 64  # items: in state, more numbers than this are a table, which is compared rather than passed one by one
_ABSENT, _UNREAD, _LOOKUP = object(), object(), object.__getattribute__
_PLAIN = frozenset([str, bytes, int, bool, float, complex, type(None), np.int64, np.float64, np.str_])


def is_plain(value: Any) -> bool:
    """Whether it holds nothing that can change."""
    return type(value) in _PLAIN or (type(value) in (tuple, frozenset) and all(map(is_plain, value)))


def is_table(role: Role, items: Collection[Any]) -> bool:
    return role is not Role.ARGUMENT and len(items) > LONG and all(map(is_plain, items))


def has_plain_lookup(cls: type) -> bool:
    own = [vars(base) for base in cls.__mro__]
    is_hooked = any(type(each.get("__getattribute__", _LOOKUP)) is not type(_LOOKUP) for each in own)
    return not is_hooked and not any("__getattr__" in each for each in own)


class Importer(Protocol):
    reads: Reads

    def imported(self, source: Source, opens: bool = False) -> Any: ...


class Change(NamedTuple):
    """Each call ends with `make(*operands)`, in which real objects take the place of mirrors."""

    label: str
    make: Callable[..., Any]
    operands: tuple[Any, ...]


class Part:
    def __init__(self, mirrors: Importer, source: Source, copy: Any) -> None:
        self.imported, self.reads, self.source, self.copy = mirrors.imported, mirrors.reads, source, copy
        self.loaded: dict[Any, Any] = {}
        self.is_filled = False

    def fill(self) -> None:
        """Reads all that it holds directly."""
        if not self.is_filled:
            self.is_filled = True
            self._fill()

    def _fill(self) -> None:
        raise NotImplementedError

    def contents(self) -> Iterable[Any]:
        raise NotImplementedError

    def changes(self) -> Iterator[Change]:
        raise NotImplementedError

    def _change(self, make: Callable[..., Any], *operands: Any) -> Change:
        return Change(self.source.label, make, (self.copy, *operands))


class Keyed(Part):
    held: Callable[[Any], Mapping[Any, Any]]
    put: Callable[[Any, Any, Any], None]
    remove: Callable[[Any, Any], None]

    def _source_of(self, key: Any) -> Source:
        raise NotImplementedError

    def _guard_absent(self, key: Any) -> None:
        self.reads.miss_if(self.source, "{1} in {2}({0})", key, self.held)

    def has(self, key: Any) -> bool:
        """If so, the mirror has it too from now on."""
        if not (self.is_filled or key in self.loaded or key in self.held(self.copy)):
            if key in self.held(self.source.value):
                self._load(key, self._source_of(key))
            else:
                self.loaded[key] = _ABSENT
                self._guard_absent(key)
        return key in self.held(self.copy)

    def _load(self, key: Any, source: Source) -> None:
        self.loaded[key] = value = self.imported(source)
        self.put(self.copy, key, value)

    def _guarded_keys(self) -> Mapping[Any, Callable[[Any], Source]]:
        """All of them, each with the way to its value."""
        keys = tuple(self.held(self.source.value))
        self.reads.miss_if(self.source, "tuple({1}({0})) != {2}", self.held, keys)
        return dict.fromkeys(keys, self._source_of)

    def _fill(self) -> None:
        early = dict(self.held(self.copy))
        for key in early:  # they are put back in Python's order
            self.remove(self.copy, key)
        for key, source_of in self._guarded_keys().items():
            if key in early:
                self.loaded[key] = self.loaded.pop(key, _UNREAD)
                self.put(self.copy, key, early.pop(key))
            else:
                self._load(key, source_of(key))
        for key, value in early.items():
            self.put(self.copy, key, value)

    def contents(self) -> Iterable[Any]:
        return list(self.held(self.copy).values())

    def changes(self) -> Iterator[Change]:
        now = self.held(self.copy)
        yield from (self._change(self.remove, k) for k, x in self.loaded.items() if x is not _ABSENT and k not in now)
        yield from (self._change(self.put, k, x) for k, x in now.items() if x is not self.loaded.get(k, _UNREAD))


class Attributes(Keyed):
    held, put, remove = staticmethod(attributes), staticmethod(put_attribute), staticmethod(remove_attribute)

    def _is_direct(self) -> bool:
        return has_plain_lookup(type(self.source.value))

    def _source_of(self, key: Any) -> Source:
        cls, owner = type(self.source.value), self.source
        is_hidden = any(hasattr(type(vars(base).get(key)), "__set__") for base in cls.__mro__)
        if self._is_direct() and (key in slots(cls) or not is_hidden):  # type: ignore[arg-type]
            return self.reads.attribute(owner, key)
        return self.reads.item(self.reads.call(attributes, owner), key)._replace(label=f"{owner.label}.{key}")

    def _guard_absent(self, key: Any) -> None:
        cls = type(self.source.value)
        if key in slots(cls) or not self._is_direct():  # type: ignore[arg-type]
            super()._guard_absent(key)
        elif cls.__dictoffset__:
            self.reads.miss_if(self.source, "{1} in {0}.__dict__", key)


def cell_items(cell: CellType) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # it is empty
        return {"cell_contents": cell.cell_contents}
    return {}


class CellContents(Keyed):
    held, put, remove = staticmethod(cell_items), staticmethod(setattr), staticmethod(delattr)

    def _source_of(self, key: Any) -> Source:
        return self.reads.attribute(self.source, key)._replace(label=self.source.label)

    def _fill(self) -> None:
        pass  # it was read with its function

    def show(self, shown: Callable[[Any], Any]) -> None:
        """Replaces the value, which isn't a change."""
        before = self.copy.cell_contents
        self.copy.cell_contents = shown(before)
        if self.loaded.get("cell_contents") is before:
            self.loaded["cell_contents"] = self.copy.cell_contents


def _dict_base(mapping: Any) -> Any:
    """Its methods run none of a subclass's code."""
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def _put_item(mapping: Any, key: Any, value: Any) -> None:
    _dict_base(mapping).__setitem__(mapping, key, value)


def _remove_item(mapping: Any, key: Any) -> None:
    _dict_base(mapping).__delitem__(mapping, key)


def _items(mapping: Any) -> Any:
    return mapping if type(mapping) is dict else dict(_dict_base(mapping).items(mapping))


class Items(Keyed):
    held, put, remove = staticmethod(_items), staticmethod(_put_item), staticmethod(_remove_item)

    def _source_of(self, key: Any) -> Source:
        return self.reads.item(self.source, key)

    def _guard_absent(self, key: Any) -> None:
        self.reads.miss_if(self.source, "{1} in {0}", key)

    def _guarded_keys(self) -> Mapping[Any, Callable[[Any], Source]]:
        reads = self.reads
        items = self.source if type(self.copy) is dict else reads.call(_items, self.source)
        keys = reads.call(list, items)
        if all(map(is_plain, keys.value)):
            reads.guard_values(keys, keys.value)
            if not is_table(items.role, items.value.values()):
                return dict.fromkeys(keys.value, lambda key: reads.item(items, key))
            reads.guard_values(values := _values(reads, items), values.value)
            return dict.fromkeys(keys.value, lambda key: values._replace(value=items.value[key], is_fixed=True))
        reads.miss_if(keys, "len({0}) != {1}", len(keys.value))
        values, keys = _values(reads, items), _as_keys(keys)
        return {
            self.imported(reads.item(keys, n), opens=True): lambda _, n=n: reads.item(values, n)
            for n in range(len(keys.value))
        }

    def changes(self) -> Iterator[Change]:
        now = self.held(self.copy)
        kept = [key for key, value in self.loaded.items() if value is not _ABSENT and key in now]
        if self.is_filled and kept != list(now)[: len(kept)]:
            yield self._change(_dict_base(self.copy).clear)
            yield from (self._change(self.put, key, value) for key, value in now.items())
        else:
            yield from super().changes()


def _as_keys(source: Source) -> Source:
    return source._replace(role=Role.STATIC) if source.role is Role.ARGUMENT else source


def _values(reads: Reads, mapping: Source) -> Source:
    return reads.step(mapping, "[*{}.values()]", [*mapping.value.values()])


def _sequence_base(sequence: Any) -> Any:
    return list if isinstance(sequence, list) else collections.deque


def _elements(sequence: Any) -> list[Any]:
    return [*_sequence_base(sequence).__iter__(sequence)]


class Elements(Part):
    """Of a list or a deque. Appending reads nothing, so a history may grow without compiling again."""

    def __init__(self, mirrors: Importer, source: Source, copy: Any) -> None:
        super().__init__(mirrors, source, copy)
        self.appended: list[Any] = []
        self._base, self._before = _sequence_base(copy), list[Any]()

    def element(self, index: int) -> Any:
        if -len(self.appended) <= index < 0 and self._base is list and not self.is_filled:
            return self.appended[index]
        if self.appended or not -len(self.source.value) <= index < len(self.source.value):
            self.fill()
        if self.is_filled:
            return self.copy[index]
        if index not in self.loaded:
            self.loaded[index] = self.imported(self.reads.item(self.source, index))
        return self.loaded[index]

    def append(self, value: Any) -> None:
        self._base.append(self.copy, value) if self.is_filled else self.appended.append(value)

    def length(self) -> Any:
        if self.appended and self._base is not list:
            self.fill()
        if self.is_filled:
            return len(self.copy)
        count = self.reads.call(len, self.source)._replace(label=f"len({self.source.label})", role=Role.STATE)
        return self.imported(count) + len(self.appended)

    def _fill(self) -> None:
        source = self.source if type(self.copy) is list else self.reads.call(_elements, self.source)
        if is_table(source.role, source.value):
            self.reads.guard_values(source, source.value)
            self._before = list(source.value)
        else:
            self.reads.miss_if(source, "len({0}) != {1}", len(source.value))
            item = self.reads.items(source)
            self._before = [
                self.loaded[n] if n in self.loaded else self.imported(item(n)) for n in range(len(source.value))
            ]
        self._base.extend(self.copy, self._before + self.appended)
        self.appended = []

    def contents(self) -> Iterable[Any]:
        return _elements(self.copy)

    def changes(self) -> Iterator[Change]:
        before, now = self._before, _elements(self.copy) + self.appended
        if len(now) < len(before):
            yield self._change(self._base.clear)
            before = []
        for position, (old, new) in enumerate(zip(before, now)):
            if new is not old:
                yield self._change(self._base.__setitem__, position, new)
        if added := now[len(before) :]:
            yield self._change(self._base.extend, tuple(added))


class Members(Part):
    """Of a set."""

    def _fill(self) -> None:
        members = _as_keys(self.reads.call(list, self.source))
        if all(map(is_plain, members.value)):
            self.reads.guard_values(members, members.value)
            set.update(self.copy, self.source.value)
        else:
            self.reads.miss_if(members, "len({0}) != {1}", len(members.value))
            sources = [self.reads.item(members, n) for n in range(len(members.value))]
            set.update(self.copy, [self.imported(source, opens=True) for source in sources])
        self._before = frozenset(self.copy)

    def contents(self) -> Iterable[Any]:
        return ()

    def changes(self) -> Iterator[Change]:
        if self.is_filled:
            yield from (self._change(set.discard, member) for member in self._before - self.copy)
            yield from (self._change(set.add, member) for member in operator.sub(self.copy, self._before))

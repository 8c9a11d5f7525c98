"""Text with traced values in it, for `print` and for exceptions.

While tracing, such a value is written as a token. The compiled program hands its value back, and the token is replaced.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from fusee import modes
from fusee.frontend.conversion import hook
from fusee.frontend.kinds import actual_case
from fusee.frontend.reader import current_reader, reader
from fusee.ir import ops
from fusee.ir.graph import Type
from fusee.tracing import context
from fusee.tracing.advice import Purpose, unknown_value
from fusee.tracing.operands import contains_traced, lift
from fusee.tracing.scalars import Scalar
from fusee.tracing.tracer import (
    Tracer,
    cases_of,
    concrete,
    from_node,
    is_python_number,
    is_scalar,
    known_value,
    node_of,
)

_TOKEN = re.compile(r"Traced<[^<>#]*#(\d+)>")
_SPECIFIER = re.compile(r"%[-+ #0]*\d*(?:\.\d+)?[a-zA-Z%]")


class Value(NamedTuple):
    """A traced one, as it was when it was formatted."""

    arrays: list[Tracer]
    restore: Callable[..., Any]  # from NumPy arrays to what Python would have had

    @staticmethod
    def of(x: Tracer | Scalar) -> Value:
        if cases := cases_of(x):
            template = Template([tuple(case) for case in cases])
            fill = template.filler()
            return Value(template.arrays, lambda *arrays: actual_case(fill(arrays)))
        array = lift(x)
        is_python = is_python_number(array) or x.__class__ in (bool, int, float, complex)
        restore = (lambda a: a.item()) if is_python else (lambda a: a[()]) if is_scalar(array) else (lambda a: a.copy())
        return Value([from_node(node_of(array))], restore)


class _Shown:
    def __init__(self, x: Tracer | Scalar) -> None:
        self.value, self.name = Value.of(x), repr(lift(x))

    def token(self, show: Callable[[Any], str]) -> str:
        shown, (arrays, restore) = current_reader().shown, self.value
        shown.append(Value(arrays, lambda *given: show(restore(*given))))
        return f"{self.name[:-1]}#{len(shown) - 1}>"

    def __format__(self, specification: str) -> str:
        return self.token(lambda x: format(x, specification))

    def __str__(self) -> str:
        return self.token(str)

    def __repr__(self) -> str:
        return self.token(repr)


@hook
def shown(x: Any, is_in_message: bool) -> Any:
    """What to format in place of `x`. Other text may be a key, so Python must know it if that is possible."""
    if not (found := reader()):
        return x
    if type(x) in (tuple, list) and contains_traced(x):
        return type(x)(shown(each, is_in_message) for each in x)
    if is_in_message or found.is_in_message:
        return _Shown(x) if type(x) in (Tracer, Scalar) else x
    if type(x) is not Tracer:
        return x
    return concrete(x, Purpose.KEY) if found.can_unroll or known_value(x) is not None else _Shown(x)


class Unfinished(str):
    """Text with tokens in it. It can be added to, printed, raised, returned and stored, but not looked at."""

    _stands_for_class = str

    def __add__(self, other: str) -> str:
        return Unfinished(str.__add__(self, other))

    def __radd__(self, other: str) -> str:
        return Unfinished(str.__add__(other, self))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        if not reader():
            raise context.escaped(None)
        token = _TOKEN.search(self)
        assert token
        array = current_reader().shown[int(token[1])].arrays[-1]
        raise unknown_value(Type(array.shape, array.dtype), Purpose.TEXT)


for _name in [*"eq ne lt le gt ge hash len iter getitem contains float int".split()]:
    setattr(Unfinished, f"__{_name}__", Unfinished._refuse)
for _name in (name for name in vars(str) if not name.startswith("_")):
    setattr(Unfinished, _name, Unfinished._refuse)


def has_tokens(value: Any) -> bool:
    return type(value) in (str, Unfinished) and bool(_TOKEN.search(value))


@hook
def text(value: str) -> str:
    return Unfinished(value) if reader() and has_tokens(value) else value


def as_plain_text(call: tuple[Any, dict[str, Any]]) -> tuple[Any, dict[str, Any]]:
    """For output that happens only while tracing, such as a warning."""
    args, kwargs = call
    return [str.__str__(x) if type(x) is Unfinished else x for x in args], kwargs


@hook
def percent(template: str, operands: Any, is_in_message: bool) -> str:
    values = shown(operands if type(operands) is tuple else (operands,), is_in_message)
    if not any(type(x) is _Shown for x in values):
        return template % (operands if isinstance(operands, dict) else values)
    remaining = iter(values)

    def filled(match: re.Match[str]) -> str:
        x = () if match[0] == "%%" else next(remaining)
        return (
            x.token(lambda value: match[0] % (value,))
            if type(x) is _Shown
            else match[0] % (x if match[0] == "%%" else (x,))
        )

    return text(_SPECIFIER.sub(filled, template))


def without_values(message: str) -> str:
    return _TOKEN.sub("...", str.__str__(message))


class Template:
    """Strings and traced values, in lists, tuples and dicts. It holds on to nothing traced but `arrays`."""

    def __init__(self, thing: Any) -> None:
        self.arrays: list[Tracer] = []
        self._fill = self._filler(thing)

    def filler(self) -> Callable[[Sequence[Any]], Any]:
        fill = self._fill
        return lambda arrays: fill(iter(arrays))

    def _filler(self, thing: Any) -> Callable[[Iterator[Any]], Any]:
        kind = type(thing)
        if kind in (Tracer, Scalar, Value):
            own, restore = thing if kind is Value else Value.of(thing)
            self.arrays += own
            count = len(own)
            return lambda arrays: restore(*itertools.islice(arrays, count))
        if has_tokens(thing):
            shown, pieces = current_reader().shown, _TOKEN.split(thing)
            fill = self._filler([shown[int(x)] if n % 2 else x for n, x in enumerate(pieces)])
            return lambda arrays: "".join(fill(arrays))
        if kind in (tuple, list, dict):
            parts = list(map(self._filler, thing.items() if kind is dict else thing))
            return lambda arrays: kind([part(arrays) for part in parts])
        return lambda _: thing


def compiled_print(*args: Any, **options: Any) -> None:
    """Prints whenever the program gets here, unless it is plain text outside all loops and compiled branches."""
    template, found = Template(args), current_reader()
    if not (template.arrays or found.blocks or found.loops) or (modes.current.get().exports and not found.blocks):
        return print(*args, **options)
    fill, nodes = template.filler(), list(map(node_of, template.arrays or [lift(0)]))
    context.current().graph.add(ops.Print("print", (), (), lambda *arrays: print(*fill(arrays), **options)), *nodes)
    return None

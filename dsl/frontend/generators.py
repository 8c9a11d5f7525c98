"""Stand-ins for random generators. Each is of a subclass whose methods add draws, so that any code can be given one."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from fusee.frontend import draws, proxies
from fusee.frontend.draws import Stream
from fusee.frontend.reader import current_reader, made
from fusee.frontend.state.mirrors import Mirrors, active, current_mirrors, mirrors_of
from fusee.frontend.state.reads import Source
from fusee.ir.errors import UnsupportedError
from fusee.tracing import context
from fusee.tracing.operands import contains_traced

_OF_STATE = ("bit_generator", "get_state", "set_state", "getstate", "setstate", "spawn", "__reduce__", "__reduce_ex__")


def _numpy_classes() -> tuple[type, ...]:
    module = sys.modules.get("numpy.random")  # it may be absent, or half imported by another thread
    return (np.random.Generator, np.random.RandomState) if hasattr(module, "rand") else ()


def _is_generator(value: Any) -> bool:
    return issubclass(type(value), (random.Random, *_numpy_classes()))


def _state_needed(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"a random generator's state isn't known until the compiled program runs, so {name} can't be used here. "
        "Use it outside jit."
    )


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not context.active_trace():
            raise context.escaped(None)
        return self._stream.draw(name, self, *args, **kwargs)

    return method


def _state_member(name: str) -> property:
    def get(self: Any) -> Any:
        if not self._stream.seeded_in:
            raise _state_needed(name)
        return getattr(self._stream.source.value, name)

    return property(get)


@functools.cache
def _stand_in_class(cls: type) -> type:
    members: dict[str, Any] = {name: _method(name) for name in dir(cls) if name.islower() and name[0] != "_"}
    members |= {name: _state_member(name) for name in _OF_STATE if hasattr(cls, name)}
    return type(cls.__name__, (cls,), members | {"_stands_for_class": cls, "__module__": __name__})


def _stand_in(stream: Stream) -> Any:
    real: Any = type(stream.source.value)
    cls = _stand_in_class(real)
    stand_in = cls.__new__(cls)  # type: ignore[call-overload]
    stand_in._stream = stream
    return stand_in


@mirrors_of(random.Random, "numpy")
def _from_outside(mirrors: Mirrors, source: Source) -> Any:
    if type(source.value) not in (random.Random, *_numpy_classes()):
        return mirrors.instance(source)
    mirrors.reads.guard_type(source)
    return mirrors.add(source, _stand_in(Stream(mirrors, source)), is_open=True)


class _LateSeed:
    """A bit generator or a seed sequence that only the compiled program can make."""

    def __init__(self, make: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.make, self.args, self.kwargs = make, args, kwargs

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else _state_needed(name)


def _late(make: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> _LateSeed | None:
    """None if the seed is a constant."""
    seed = next(iter([*args, *kwargs.values()]), None)
    if type(seed) is _LateSeed:
        inner = seed.make
        return _LateSeed(lambda *args, **kwargs: make(inner(*args, **kwargs)), seed.args, seed.kwargs)
    return _LateSeed(make, args, kwargs) if seed is None or contains_traced([*args, *kwargs.values()]) else None


def _new_seed(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _late(make, args, kwargs) or made(make(*args, **kwargs))


def _new_generator(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With a late seed, the program has a generator of its own, which each call seeds."""
    mirrors, trace, seed = current_mirrors(), context.current(), next(iter([*args, *kwargs.values()]), None)
    if _is_generator(seed) and make is np.random.default_rng:
        return seed
    if late := _late(make, args, kwargs):
        generator = late.make(0)
        draws.step(trace, "seed", functools.partial(_reseed, generator, late.make), late.args, late.kwargs, [])
    else:
        generator = make(*args, **kwargs)
    is_shared = _is_bit_generator(seed) and current_reader().age_of(seed) is None
    source = mirrors.reads.fixed(generator, "a generator")
    return made(_stand_in(Stream(mirrors, source, None if late or is_shared else trace)))


def _is_bit_generator(value: Any) -> bool:
    return bool(_numpy_classes()) and isinstance(value, np.random.BitGenerator)


def _reseed(generator: Any, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    draws.restore(generator, make(*args, **kwargs))


def _refuse(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise _state_needed(name)


def _resolve(function: Any) -> Callable[..., Any] | None:
    """For what makes a generator, and for the methods of one that has no stand-in, such as `np.random.rand`."""
    if not (mirrors := active()) or not callable(function):
        return None
    if any(function is each for each in (random.Random, *_numpy_classes())):
        return functools.partial(_new_generator, function)
    owner = getattr(function, "__self__", None) if not issubclass(type(function), type) else None
    if _numpy_classes():
        if function is np.random.default_rng:
            return functools.partial(_new_generator, function)
        if type(function) is type and issubclass(function, (np.random.BitGenerator, np.random.SeedSequence)):
            return functools.partial(_new_seed, function)
        if function is np.random.ranf or function is np.random.sample:
            return _resolve(np.random.random_sample)
        if function is np.random.seed:
            owner = np.random.rand.__self__
    if _is_bit_generator(owner) and current_reader().age_of(owner) is None:
        return functools.partial(_refuse, function.__name__)
    if not _is_generator(owner) or hasattr(owner, "_stream"):
        return None
    if function.__name__ in _OF_STATE:
        return functools.partial(_refuse, function.__name__)
    return functools.partial(_stream_of(mirrors, owner).draw, function.__name__, owner)


def _stream_of(mirrors: Mirrors, generator: Any) -> Stream:
    streams = context.current().shared.setdefault(Stream, {})
    if id(generator) not in streams:
        streams[id(generator)] = Stream(mirrors, mirrors.reads.fixed(generator, "a generator"))
    return streams[id(generator)]


proxies.RESOLVERS.append(_resolve)

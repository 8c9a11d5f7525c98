"""Pickling of jitted and transformed functions. Only Python travels: each process compiles for itself."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any, TypeVar, cast

from fusee.frontend.travelling import with_sources
from fusee.programs.binding import signature_of

_Transform = TypeVar("_Transform", bound=Callable[..., Any])
_being_pickled: ContextVar[tuple[int, ...]] = ContextVar("fusee_pickling", default=())
MOST_RECEIVED = 32  # unpickled functions that keep their programs for the next copy that arrives


def reduced(function: Any, recipe: tuple[Any, ...], is_stateless: bool = False) -> Any:
    """What `function.__reduce__` returns: its name where the other side can import it, and otherwise `recipe`.

    A worker gets a new copy of a function with each task. Equal copies of one that `is_stateless` become one
    object there, which is traced only once.
    """
    # Only the caller's frame tells which pickler is asking. pickle's own is in C, and has none.
    asker = sys._getframe(2).f_globals
    cloudpickle = sys.modules[asker["__name__"]] if "list_registry_pickle_by_value" in asker else None
    name, module = getattr(function, "__qualname__", ""), str(function.__module__)
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    by_value = ["__main__", *cloudpickle.list_registry_pickle_by_value()] if cloudpickle else []
    if found is function and not any(f"{module}.".startswith(f"{package}.") for package in by_value):
        return name
    if cloudpickle:
        recipe = with_sources(recipe, function)
    if not is_stateless or id(function) in _being_pickled.get():
        return recipe
    token = _being_pickled.set((*_being_pickled.get(), id(function)))
    try:
        return _received, ((cloudpickle or pickle).dumps(recipe),)
    except (pickle.PicklingError, AttributeError, TypeError):  # the pickler that is asking may know a way
        return recipe
    finally:
        _being_pickled.reset(token)


@functools.lru_cache(MOST_RECEIVED)
def _received(pickled: bytes) -> Any:
    make, arguments = pickle.loads(pickled)
    return make(*arguments)


class Transformed:
    """What `grad`, `vmap` and the like return. Unlike a closure it pickles, as the call that made it."""

    def __init__(self, transform: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._made_by = transform, args, kwargs
        self._run = transform.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]
        functools.update_wrapper(self, self._run.__wrapped__, updated=())
        self.__signature__ = signature_of(self._run)  # or `inspect` takes it for a built-in method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<fusee.{self._made_by[0].__name__} of {self.__wrapped__!r}>"  # type: ignore[attr-defined]

    def __reduce__(self) -> Any:
        return reduced(self, (Transformed, self._made_by))


def transformation(transform: _Transform) -> _Transform:
    """Makes the functions that `transform` returns picklable."""

    @functools.wraps(transform)
    def public(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        return Transformed(public, args, kwargs)

    return cast(_Transform, public)

"""What the standard library reads from the machine: clocks, entropy and the environment. Each call reads it again."""

from __future__ import annotations

import functools
import os
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from fusee.frontend import proxies
from fusee.frontend.state.mirrors import active, current_mirrors
from fusee.frontend.untracing import known
from fusee.ir.errors import UnsupportedError

# By module, since most programs import few of them.
_CLOCKS = {"time": ("time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns", "process_time")}
_ENTROPY = {
    "os": ("urandom",),
    "secrets": ("token_bytes", "token_hex", "token_urlsafe"),
    "uuid": ("uuid1", "uuid4"),
}


def _is_among(function: Any, table: Mapping[str, tuple[str, ...]]) -> bool:
    modules = [(sys.modules[module], names) for module, names in table.items() if module in sys.modules]
    return any(getattr(module, name, None) is function for module, names in modules for name in names)


def _read(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """It is called as each call begins."""
    mirrors, (args, kwargs) = current_mirrors(), known((args, kwargs), must_know=True)
    bound = functools.partial(function, *args, **kwargs)
    return mirrors.imported(mirrors.reads.result_of(mirrors.reads.fixed(bound, function.__name__), value=bound()))


def _refuse(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        f"{name} makes an object from the system's entropy, which a compiled program can't. "
        "Call it outside jit, or draw numbers from random.SystemRandom."
    )


def _resolve(function: Any) -> Callable[..., Any] | None:
    if not active():
        return None
    if function is os.getenv or _is_among(function, _CLOCKS):
        return functools.partial(_read, function)
    if _is_among(function, {"secrets": ("randbelow",)}):
        return proxies.proxy_of(random.SystemRandom().randrange)
    return functools.partial(_refuse, function.__name__) if _is_among(function, _ENTROPY) else None


proxies.RESOLVERS.append(_resolve)

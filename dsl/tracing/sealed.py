"""Keeps a trace from reading other libraries' mutable data, such as a DataFrame that an argument holds.

It is static and goes by identity, so a program would miss a later change to it. Comparing its contents would slow every
call, and refusing it outright would bar objects that hold a table which the function never reads.
"""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from fusee.ir.errors import UnsupportedError
from fusee.ir.source import package


def must_seal(value: Any) -> bool:
    """Whether a static value is mutable, and NumPy could read it as an array."""
    cls = type(value)
    if cls in (bytearray, np.ndarray):  # a static one is compared by its contents
        return False
    if hasattr(cls, "__array__") or hasattr(cls, "__array_interface__"):
        return cls.__hash__ is None
    try:
        return not memoryview(value).readonly
    except (TypeError, ValueError):
        return False


class Sealed(np.lib.mixins.NDArrayOperatorsMixin):
    """It can be moved, returned and asked its class. Any other use raises."""

    def __init__(self, value: Any) -> None:
        self.__dict__["__wrapped__"] = value

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        cls = self.__class__
        raise UnsupportedError(
            f"{package(cls.__module__)}.{cls.__name__} can't be used through an argument, since a later change to it "
            "would be missed. Pass np.asarray of it, or of its columns."
        )

    __array__ = __array_ufunc__ = __float__ = __int__ = _refuse
    __getitem__ = __setitem__ = __delitem__ = __len__ = __setattr__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # a probe for a protocol
            raise AttributeError(name)
        self._refuse()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

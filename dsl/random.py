"""Random numbers as pure functions of a key, with JAX's signatures. No stream ever changes."""

from fusee.namespaces.random import *  # noqa: F403
from fusee.namespaces.random import __all__ as __all__

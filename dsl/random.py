"""Random numbers as pure functions of a key, with JAX's signatures."""

from fusee.namespaces.random import *  # noqa: F403
from fusee.namespaces.random import __all__ as __all__

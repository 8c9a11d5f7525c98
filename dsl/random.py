"""Random numbers as pure functions of a key, with JAX's signatures. No stream ever changes."""

from fusee.namespaces import distributions as _distributions
from fusee.namespaces import random as _random
from fusee.namespaces.distributions import *  # noqa: F403
from fusee.namespaces.random import *  # noqa: F403

__all__ = sorted([*_random.__all__, *_distributions.__all__])

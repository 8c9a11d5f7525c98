"""Put `@fusee.jit` on a NumPy function and get NumPy's answer from fused C or Triton.

What `__all__` lists is public. The submodules that it doesn't list, such as `fusee.ir`,
`fusee.backends` and `fusee.runtime`, are internal and change without notice.
"""

from typing import TYPE_CHECKING, Any

from fusee import namespace as _namespace
from fusee import random
from fusee.arrays import Array
from fusee.calling.jitted import Lowered, jit
from fusee.calling.trees import register_pytree_node
from fusee.debugging import device_assert
from fusee.flow import cond, fori_loop, scan, while_loop
from fusee.ir.errors import (
    CompilerError,
    DeviceAssertionError,
    DeviceError,
    EscapedTracerError,
    FuseeError,
    ShapeError,
    TracedValueError,
    UnsupportedError,
)
from fusee.modes import deterministic, disable_jit
from fusee.placement import Stream, device_put, empty, empty_like, synchronize

__version__ = "0.1.0"
__all__ = [
    "Array",
    "CompilerError",
    "DeviceAssertionError",
    "DeviceError",
    "EscapedTracerError",
    "FuseeError",
    "Lowered",
    "ShapeError",
    "Stream",
    "TracedValueError",
    "UnsupportedError",
    "cond",
    "deterministic",
    "device_assert",
    "device_put",
    "disable_jit",
    "empty",
    "empty_like",
    "fori_loop",
    "jit",
    "random",
    "register_pytree_node",
    "scan",
    "synchronize",
    "while_loop",
]

_array_names = {name: value for name, value in _namespace.NAMES.items() if name not in __all__}
__all__ += list(_array_names)
globals().update(_array_names)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...

"""Put `@fusee.jit` on a NumPy function and get NumPy's answer from fused C or Triton.

What `__all__` lists is public. The submodules that it doesn't list, such as `fusee.ir`,
`fusee.backends` and `fusee.runtime`, are internal and change without notice.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fusee import fft, linalg, random, tree
from fusee import moved as _moved  # noqa: F401
from fusee import scientific as _scientific  # noqa: F401
from fusee.arrays import Array
from fusee.arrays.placement import Stream, device_put, empty, empty_like, synchronize
from fusee.calling.jitted import Lowered, jit
from fusee.calling.profiling import profile
from fusee.exporting.files import export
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
from fusee.namespaces import numpy_names as _namespace
from fusee.namespaces.standard import NamespaceInfo as __array_namespace_info__  # noqa: F401
from fusee.namespaces.standard import (
    argsort,
    asarray,
    broadcast_arrays,
    can_cast,
    clip,
    expand_dims,
    finfo,
    from_dlpack,
    iinfo,
    isdtype,
    meshgrid,
    result_type,
    sort,
)
from fusee.transformations.debugging import debug_print, device_assert
from fusee.transformations.derivatives import (
    checkpoint,
    grad,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    linearize,
    stop_gradient,
    value_and_grad,
    vjp,
)
from fusee.transformations.flow import cond, fori_loop, scan, switch, while_loop
from fusee.transformations.mapping import vmap
from fusee.transformations.rules import custom_jvp, custom_vjp
from fusee.transformations.shapes import ShapeDtypeStruct, eval_shape, pure_callback
from fusee.values.containers import register_pytree_node

__version__ = "0.1.0"
__array_api_version__ = "2024.12"
__all__ = [
    "Array",
    "CompilerError",
    "DeviceAssertionError",
    "DeviceError",
    "EscapedTracerError",
    "FuseeError",
    "Lowered",
    "ShapeDtypeStruct",
    "ShapeError",
    "Stream",
    "TracedValueError",
    "UnsupportedError",
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "debug_print",
    "deterministic",
    "device_assert",
    "device_put",
    "disable_jit",
    "empty",
    "empty_like",
    "eval_shape",
    "export",
    "fft",
    "fori_loop",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linalg",
    "linearize",
    "profile",
    "pure_callback",
    "random",
    "register_pytree_node",
    "scan",
    "stop_gradient",
    "switch",
    "synchronize",
    "tree",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
__all__ += ["argsort", "asarray", "broadcast_arrays", "can_cast", "clip", "expand_dims", "finfo", "from_dlpack"]
__all__ += ["iinfo", "isdtype", "meshgrid", "result_type", "sort"]

_array_names = {name: value for name, value in _namespace.NAMES.items() if name not in __all__}
__all__ += list(_array_names)
globals().update(_array_names)


def _looked_up(name: str) -> Any:
    if name == "bfloat16":  # looked up on use, since ml_dtypes is optional and slow to import
        try:
            return importlib.import_module("ml_dtypes").bfloat16
        except ImportError:
            raise AttributeError("fusee.bfloat16 needs the ml_dtypes package. Install it with pip.") from None
    raise AttributeError(f"module 'fusee' has no attribute {name!r}")


if TYPE_CHECKING:  # a module's `__getattr__` would make every misspelt name valid
    from fusee.namespaces.declared import *  # noqa: F403
else:
    __getattr__ = _looked_up


def __dir__() -> list[str]:
    return [*__all__, "__array_api_version__", "__array_namespace_info__", "__version__"]

"""Reads and labels DLPack capsules. CuPy ignores their flags, and NumPy has no bfloat16."""

from __future__ import annotations

import ctypes
import importlib
from typing import Any, NamedTuple

import numpy as np

from fusee.ir import dtypes
from fusee.ir.dtypes import DType
from fusee.ir.errors import UnsupportedError
from fusee.ir.layout import Shape, contiguous

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13  # device types
READ_ONLY, IS_COPIED = 1, 2  # flags
VERSION = (1, 0)
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_BFLOAT = 4

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class Borrowed(NamedTuple):
    """Another library's array."""

    address: int  # of its first element
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    writeable: bool
    owner: object  # keeps the memory alive


def borrow(array: Any, stream: int | None) -> Borrowed:
    """The producer makes `stream` wait for it. The capsule is kept unconsumed, so dropping it frees the array."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:  # a producer from before version 1
        capsule = array.__dlpack__(stream=stream)
    tensor, header = _contents(capsule)
    dtype, shape = _dtype_of(tensor), tuple(tensor.shape[: tensor.rank])
    writeable = not header.flags & READ_ONLY if header else _says_writeable(array)
    strides = tuple(step * dtype.itemsize for step in _steps(tensor))
    return Borrowed(tensor.data + tensor.byte_offset, shape, strides, dtype, writeable, capsule)


def _steps(tensor: _Tensor) -> Shape:
    """In elements. CuPy 14 divides a negative stride by the item size as if it were unsigned."""
    if not tensor.strides:
        return contiguous(tuple(tensor.shape[: tensor.rank])).strides
    size = tensor.bits // 8
    return tuple(ctypes.c_int64(step * size).value // size for step in tensor.strides[: tensor.rank])


def _says_writeable(array: Any) -> bool:
    """An old capsule has no flags. It is read-only, as in NumPy, unless the CUDA array interface says otherwise."""
    interface = getattr(array, "__cuda_array_interface__", None)
    return interface is not None and not interface["data"][1]


def carrier(dtype: DType) -> DType:
    """A dtype of the same size that NumPy and CuPy can both export."""
    return dtypes.U16 if dtypes.is_bfloat16(dtype) else dtype


def labelled(capsule: Any, dtype: DType, device: tuple[int, int], flags: int) -> Any:
    """A capsule that was made from a view as `carrier(dtype)`, with what its maker didn't know."""
    tensor, header = _contents(capsule)
    tensor.device_type, tensor.device_number = device
    for axis, step in enumerate(_steps(tensor) if tensor.strides else ()):
        tensor.strides[axis] = step
    if dtypes.is_bfloat16(dtype):
        tensor.type_code = _BFLOAT
    if header:
        header.flags = flags
    return capsule


def _contents(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_of(capsule, name)), None
    if name != b"dltensor_versioned":
        raise BufferError("__dlpack__ gave a capsule that has been used already, or that isn't DLPack's")
    header = _Versioned.from_address(_pointer_of(capsule, name))
    if header.major != VERSION[0]:
        raise BufferError(f"DLPack version {header.major} is not supported")
    return header.tensor, header


def _dtype_of(tensor: _Tensor) -> DType:
    if (tensor.type_code, tensor.bits, tensor.lanes) == (_BFLOAT, 16, 1):
        try:
            return np.dtype(importlib.import_module("ml_dtypes").bfloat16)
        except ImportError:
            raise UnsupportedError("bfloat16 needs the ml_dtypes package. Install it with pip.") from None
    try:
        if tensor.lanes == 1 and tensor.bits % 8 == 0:
            return dtypes.supported(f"{_KINDS[tensor.type_code]}{tensor.bits // 8}")
    except (KeyError, TypeError):
        pass
    raise UnsupportedError(
        f"DLPack's type {tensor.type_code} of {tensor.bits} bits is not supported. Convert the array to float32."
    )

"""The child process of `interpreter.py`: reads launches from stdin and writes back what they changed."""

from __future__ import annotations

import functools
import os
import pickle
import signal
import sys
import traceback
from types import SimpleNamespace
from typing import Any

import numpy as np

sys.modules["torch"] = None  # type: ignore[assignment]

import triton.language as tl  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

from fusee.backends.triton.helpers import IN_ASSEMBLY  # noqa: E402
from fusee.backends.triton.ptx import define  # noqa: E402
from fusee.backends.triton.spelling import LIBDEVICE  # noqa: E402
from fusee.ir.scalar import FUNCTIONS  # noqa: E402

MARGIN = 4096  # bytes around each buffer, which must come back untouched


def _tensor(data: Any, dtype: Any, shape: Any = ()) -> Any:
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(shape)) if shape else dtype)


def _stand_in(name: str) -> Any:
    """The interpreter has no libdevice, and no assembler."""

    def apply(*operands: Any) -> Any:
        data = FUNCTIONS[name].reference(*(operand.handle.data for operand in operands))
        return _tensor(data, operands[0].dtype, data.shape if any(operand.shape for operand in operands) else ())

    return apply


def _combine(ops: Any, like: Any, a: Any, b: Any) -> Any:
    return ops.combine_fn.fn(_tensor(a, like.dtype, a.shape), _tensor(b, like.dtype, b.shape)).handle.data


def _reduce_by_halves(ops: Any, inputs: Any) -> list[Any]:
    """The interpreter's own way takes a Python call for each element."""
    data = inputs[0].handle.data
    while data.shape[ops.axis] > 1:
        halves = (data.take(range(first, data.shape[ops.axis], 2), ops.axis) for first in (0, 1))
        data = _combine(ops, inputs[0], *halves)
    return [_tensor(data, inputs[0].dtype, data.shape)]


def _scan_by_doubling(ops: Any, inputs: Any) -> list[Any]:
    data, distance = inputs[0].handle.data.copy(), 1
    while distance < data.shape[1]:
        later = _combine(ops, inputs[0], np.roll(data, distance, 1), data)
        data[:, distance:] = later[:, distance:]
        distance *= 2
    return [_tensor(data, inputs[0].dtype, data.shape)]


def _atomic(builder: Any, op: Any, *operands: Any, _own: Any = interpreter.InterpreterBuilder.create_atomic_rmw) -> Any:
    """The interpreter's own ignores strides, so it would read past the end of a broadcast value."""
    blocks = [interpreter.TensorHandle(np.ascontiguousarray(x.data), x.dtype) for x in operands[:3]]
    return _own(builder, op, *blocks, *operands[3:])


def _splat(builder: Any, block: Any, scalar: Any) -> Any:
    """The interpreter labels a comparison with its operands' dtype, and its own splat would convert to that."""
    return interpreter.TensorHandle(np.full(block.shape, scalar.data.flat[0]), scalar.dtype.scalar)


def _widened(block: Any) -> Any:
    """The interpreter holds a bfloat16 as its bits."""
    return (block.data.astype(np.uint32) << 16).view(np.float32) if block.dtype.scalar.is_bf16() else block.data


def _dot(builder: Any, a: Any, b: Any, total: Any, *_: Any) -> Any:
    product = np.matmul(_widened(a), _widened(b), dtype=total.data.dtype)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


def _convert(builder: Any, x: Any, to: Any, _own: Any = interpreter.InterpreterBuilder.cast_impl) -> Any:
    """The interpreter's own conversions of bfloat16 mistake subnormals, and don't round to the nearest."""
    if not to.scalar.is_bf16():
        return _own(builder, interpreter.TensorHandle(_widened(x), tl.float32) if x.dtype.scalar.is_bf16() else x, to)
    bits = x.data.view(np.uint32)
    rounded = np.where(np.isnan(x.data), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return interpreter.TensorHandle(rounded.astype(np.uint16), to.scalar)


def _range(*bounds: Any, **_: Any) -> range:
    """The interpreter holds a scalar as an array of one element, which newer NumPy won't take for an int."""
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


@functools.lru_cache(256)
def _function(name: str, text: str) -> Any:
    namespace = define(text.replace("tl.range(", "range("))
    namespace["libdevice"] = SimpleNamespace(**{function: _stand_in(op) for op, function in LIBDEVICE.items()})
    namespace |= {helper: _stand_in(op) for op, helper in IN_ASSEMBLY.items()}
    namespace["nearest_bfloat16"] = lambda x: x.to(tl.bfloat16).to(tl.float32)
    namespace["range"] = _range
    return namespace[name]


def _launch(name: str, text: str, types: list[str], programs: int, arguments: list[Any]) -> dict[int, Any]:
    padded, passed = {}, []
    for position, (type_name, argument) in enumerate(zip(types, arguments, strict=True)):
        dtype = tl.str_to_ty(type_name, None)
        if type_name.startswith("*"):
            padded[position] = np.pad(argument, MARGIN, constant_values=0xA5)
            argument = np.uint64(padded[position].ctypes.data + MARGIN)
        passed.append(_tensor(np.array([argument]), dtype))
    _function(name, text)[(programs,)](*passed)
    if any((memory[:MARGIN] != 0xA5).any() or (memory[-MARGIN:] != 0xA5).any() for memory in padded.values()):
        raise MemoryError("the kernel wrote outside a buffer")
    results = {position: memory[MARGIN:-MARGIN] for position, memory in padded.items()}
    return {position: new for position, new in results.items() if not np.array_equal(new, arguments[position])}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    interpreter.ScanOps.generic_scan = _scan_by_doubling
    interpreter.InterpreterBuilder.create_atomic_rmw = _atomic
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter.InterpreterBuilder.cast_impl = _convert
    interpreter.InterpreterBuilder.create_splat = _splat
    # Looking for integer overflow takes half the time, and the answer is dropped outside Triton's debug mode.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    np.seterr(all="ignore")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: Any = sys.stdin.buffer
    while requests.peek(1):
        request = pickle.load(requests)
        try:
            reply: Any = _launch(*request)
        except Exception:
            reply = traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()

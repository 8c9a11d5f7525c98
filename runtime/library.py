"""Runs a library step: in NumPy on the CPU, and in CuPy, made to agree with NumPy, on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusee.ir import ops
from fusee.ir.dtypes import F64
from fusee.ir.errors import located
from fusee.ir.layout import NDArray
from fusee.ir.plan.steps import Call, LibraryCall, Place
from fusee.ir.sizes.resolving import Resolve, unchanged
from fusee.ir.source import Line
from fusee.runtime import devices, pools, triangular


def resolved(step: Call, at: Resolve) -> Call:
    """With one call's sizes."""
    if at is unchanged:
        return step
    inputs, outputs = (
        [Place(replace(buffer, size=at(buffer.size)), at(layout)) for buffer, layout in places]
        for places in (step.inputs, step.outputs)
    )
    new = replace(step, inputs=inputs, outputs=outputs)
    return replace(new, op=at(new.op)) if isinstance(new, LibraryCall) else new


def run_at(step: Call, starts: Sequence[int]) -> None:
    """On the host memory where its operands' and its results' first elements are. A product's two lengths follow."""
    arrays = [_array_at(starts[n], place) for n, place in enumerate((*step.inputs, *step.outputs))]
    inputs, outputs = arrays[: len(step.inputs)], arrays[len(step.inputs) :]
    if isinstance(step, LibraryCall):
        assign(outputs, on_host(step.op, inputs, step.line))
    else:  # NumPy has no BLAS that takes this product
        (a, b), (rows, terms) = inputs, (None if starts[n] < 0 else starts[n] for n in (3, 4))
        with np.errstate(all="ignore"):
            np.matmul(a[..., :rows, :terms], b[..., :terms, :], out=outputs[0][..., :rows, :])


def _array_at(start: int, place: Place) -> NDArray:
    buffer, layout = place
    memory = pools.bytes_at(start - layout.offset * buffer.dtype.itemsize, buffer.nbytes, None)
    return layout.of(memory.view(buffer.dtype))


def assign(outputs: Sequence[Any], results: Sequence[Any]) -> None:
    for output, result in zip(outputs, results):
        output[(*map(slice, np.shape(result)), ...)] = result


def on_host(op: ops.Library, inputs: Sequence[Any], line: Line | None) -> Sequence[Any]:
    try:
        with np.errstate(all="ignore"):
            return triangular.on_host(op, *inputs) if op.path == triangular.PATH else op.call(np, *inputs)
    except np.linalg.LinAlgError as error:
        raise located(type(error), str(error), line) from None


def on_gpu(op: ops.Library, inputs: Sequence[Any], line: Line | None) -> Sequence[Any]:
    """On CuPy's current stream."""
    return _linalg(op, inputs, line) if op.path.startswith("linalg.") else op.call(devices.require(), *inputs)


def _linalg(op: ops.Library, stacks: Sequence[Any], line: Line | None) -> Sequence[Any]:
    """In double precision, as in NumPy.

    LAPACK and cuSOLVER make different things of a NaN or an infinity, so NumPy takes the matrices that have one.
    """
    cupy = devices.require()
    stacks = [x.astype(np.result_type(x.dtype, F64), order="F" if x.ndim == 2 else "K", copy=False) for x in stacks]
    is_finite = cupy.isfinite(stacks[0]).all(axis=(-2, -1))
    if is_finite.all():
        return _in_cusolver(op, stacks, line)
    results = [cupy.empty(*each) for each in op.types]
    for chosen, run in ((~is_finite, _in_lapack), (is_finite, _in_cusolver)):
        if chosen.any():
            for result, part in zip(results, run(op, [x[chosen] for x in stacks], line)):
                result[chosen] = part
    return results


def _in_cusolver(op: ops.Library, stacks: Sequence[Any], line: Line | None) -> Sequence[Any]:
    import cupyx

    try:
        if op.path == "linalg.cholesky" and stacks[0].ndim == 2:
            return [_cholesky(stacks[0])]
        with cupyx.errstate(linalg="raise"):
            return op.call(devices.require(), *stacks)
    except np.linalg.LinAlgError:  # NumPy decides whether this is an error, and words it
        return _in_lapack(op, stacks, line)


def _cholesky(matrix: Any) -> Any:
    """CuPy asks for the upper triangle of the transpose, on which cuSOLVER takes over twice as long."""
    from cupy_backends.cuda.libs import cublas, cusolver

    cupy, name = devices.require(), "zpotrf" if matrix.dtype.kind == "c" else "dpotrf"
    factor, failure = matrix.copy("F"), cupy.empty(1, np.int32)
    head = cupy.cuda.Device().cusolver_handle, cublas.CUBLAS_FILL_MODE_LOWER, len(factor), factor.data.ptr, len(factor)
    room = cupy.empty(getattr(cusolver, f"{name}_bufferSize")(*head), factor.dtype)
    getattr(cusolver, name)(*head, room.data.ptr, room.size, failure.data.ptr)
    if failure.item():
        raise np.linalg.LinAlgError
    return cupy.tril(factor)


def _in_lapack(op: ops.Library, stacks: Sequence[Any], line: Line | None) -> Sequence[Any]:
    return [devices.require().asarray(result) for result in on_host(op, [x.get() for x in stacks], line)]

"""Works out what an index selects. Basic indices make a view, and integer arrays pick along its leading axes."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee.functions.checks import checked_index
from fusee.functions.slices import Run, resolve
from fusee.ir import ops
from fusee.ir.dtypes import BOOL, I64
from fusee.ir.errors import ShapeError
from fusee.ir.graph import Node
from fusee.ir.layout import MOST_AXES, Layout, NDArray, Shape, steps_in
from fusee.ir.sizes import Size
from fusee.tracing.cells import Pick
from fusee.tracing.operands import broadcast_shape, lift
from fusee.tracing.proofs import in_range, traced_integer
from fusee.tracing.scalars import Scalar, answer, as_size, is_changing, is_size, replayed
from fusee.tracing.tracer import Tracer, cell_of, integer_case, is_scalar, known_value, layout_of, node_at, viewed

_BAD_INDEX = "only integers, slices, `...`, None and integer or boolean arrays are valid indices"


class Located(NamedTuple):
    """What an index selects. Integer arrays pick along the leading axes of `view`."""

    view: Tracer
    indices: list[Node]
    position: int  # where the arrays' axes go in the result
    is_element: bool
    runs: Mapping[int, Run]  # for the axes of `view` that a slice of run-time length takes a part of

    @property
    def axes(self) -> Shape:
        """The transpose from the order that a gather gives to NumPy's."""
        count, rest = len(self.indices[0].shape), self.view.ndim - len(self.indices)
        others = range(count, count + rest)
        return (*others[: self.position], *range(count), *others[self.position :])

    @property
    def shape(self) -> Shape:
        gathered = self.indices[0].shape + self.view.shape[len(self.indices) :]
        return tuple(gathered[axis] for axis in self.axes)


class TracedMask(Exception):
    """The index has a boolean array whose value isn't known."""


class _Dimension(NamedTuple):
    extent: int
    stride: int


def locate(x: Tracer, key: Any, live: Any = None) -> Located:
    """Only the `live` elements of index arrays are checked."""
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(map(_axes_used, entries))
    ellipses = sum(entry is Ellipsis for entry in entries)
    if used > x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional, but {used} were indexed")
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    locator = _Locator(viewed(x, layout_of(x)) if is_scalar(x) else x, x.ndim - used, live)
    for number, entry in enumerate(entries):
        locator.take(number, entry)
    view, runs = locator.view(), {len(locator.arrays) + axis: run for axis, run in locator.runs.items()}
    if not locator.arrays:
        return Located(view, [], 0, not view.ndim and not ellipses, runs)
    return Located(view, _broadcast_indices(locator.arrays), locator.position(), False, runs)


def _axes_used(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if type(entry) is np.ndarray else 1


class _Locator:
    """Takes an index's entries from the left, each with the axes that it uses up."""

    def __init__(self, x: Tracer, skipped: int, live: Any) -> None:
        layout = layout_of(x)
        self.x, self.skipped, self.offset = x, skipped, layout.offset
        self.axes = iter(enumerate(map(_Dimension, layout.shape, layout.strides)))
        self.kept: list[_Dimension] = []
        self.live, self.runs = live, dict[int, Run]()  # by position among those kept
        self.picks: list[Pick] = []
        self.arrays: list[Tracer] = []
        self.gathered: list[_Dimension] = []  # one for each of the arrays
        self.advanced: list[tuple[int, int]] = []  # each entry that counts as an array, and the axes kept before it

    def take(self, number: int, entry: Any) -> None:
        if entry is None:
            self.kept.append(_Dimension(1, 0))
        elif entry is Ellipsis:
            self.kept += [next(self.axes)[1] for _ in range(self.skipped)]
        elif type(entry) is Run or (type(entry) is slice and any(map(_is_unknown, _bounds(entry)))):
            self._run(entry)
        elif type(entry) is slice:
            self._slice(entry)
        else:
            self.advanced.append((number, len(self.kept)))
            if type(entry) is np.ndarray:
                self._mask(entry)
            elif type(entry) is Tracer:
                self._traced(entry)
            else:
                self._integer(entry)

    def _slice(self, entry: slice) -> None:
        _, (extent, stride) = next(self.axes)
        start, stop, step = map(_bound, _bounds(entry))
        if any(map(is_changing, (extent, start, stop))):
            self._general_slice(start, stop, 1 if step is None else operator.index(step), _Dimension(extent, stride))
            return
        length, step = answer(_slice_form, start, stop, step, extent)
        self.kept.append(_Dimension(length, stride * step))
        if not length:
            return
        reach = (length - 1) * abs(step)
        backward = reach if step < 0 else 0
        lowest = replayed(_slice_start, start, step, extent, backward)
        self.offset += backward * stride
        if extent - reach > 1:  # otherwise it fills the axis
            self._move(lowest, _Dimension(extent - reach, stride))

    def _general_slice(self, start: Any, stop: Any, step: int, along: _Dimension) -> None:
        if not step:
            raise ValueError("slice step cannot be zero")
        lowest, highest = (0, along.extent) if step > 0 else (-1, along.extent - 1)
        ends = [lowest, highest] if step > 0 else [highest, lowest]
        for number, bound in enumerate((start, stop)):
            if bound is not None:
                place = as_size(bound)
                ends[number] = max(place + along.extent, lowest) if place < 0 else min(place, highest)
        self.kept.append(_Dimension(length := steps_in(ends[0], ends[1], step), along.stride * step))
        self.offset += ends[0] * along.stride if length else 0

    def _run(self, entry: slice | Run) -> None:
        _, (extent, stride) = next(self.axes)
        run = entry if isinstance(entry, Run) else resolve(entry, extent, extent)
        length = run.length if run.capacity else 0
        if isinstance(length, Tracer) or (length > 1 and isinstance(run.step, Tracer)):
            self.runs[len(self.kept)] = run
            self.kept.append(_Dimension(extent, stride))
            return
        step = run.step if isinstance(run.step, int) else 1
        self.kept.append(_Dimension(length, stride * step))
        if length:
            reach = (length - 1) * abs(step)
            backward = reach if step < 0 else 0
            self.offset += backward * stride
            lowest = in_range(traced_integer(run.start - backward), extent - reach)
            self.picks.append(Pick(cell_of(lowest), extent - reach, stride))

    def _integer(self, entry: Any) -> None:
        axis, along = next(self.axes)
        entry = as_size(entry) if is_size(entry) else entry
        if not (answer(_is_inside, entry, along.extent) if type(entry) is Scalar else _is_inside(entry, along.extent)):
            raise IndexError(f"index {entry} is out of bounds for axis {axis} with size {along.extent}")
        self._move(entry, along)

    def _move(self, place: Any, along: _Dimension) -> None:
        if type(place) is Scalar:
            self.picks.append(Pick(place, *along))
        else:
            self.offset += along.stride * (place + along.extent if place < 0 else place)

    def _traced(self, entry: Tracer) -> None:
        axis, along = next(self.axes)
        index = checked_index(entry, axis, along.extent, self.live)
        if index.ndim:
            self.arrays.append(index)
            self.gathered.append(along)
        else:
            self.picks.append(Pick(cell_of(traced_integer(index)), *along))

    def _mask(self, mask: NDArray) -> None:
        axes = [next(self.axes) for _ in range(mask.ndim)]
        check_mask_shape(mask.shape, [(axis, along.extent) for axis, along in axes])
        if axes:
            self.arrays += map(lift, np.nonzero(mask))
            self.gathered += [along for _, along in axes]
        else:  # True or False picks along a new axis
            self.arrays.append(lift(np.zeros(int(mask), I64)))
            self.gathered.append(_Dimension(1, 0))

    def view(self) -> Tracer:
        axes = [*self.gathered, *self.kept, *(along for _, along in self.axes)]
        if len(axes) > MOST_AXES:
            raise IndexError(
                f"number of dimensions must be within [0, {MOST_AXES}], indexing result would have {len(axes)}"
            )
        layout = Layout(tuple([along.extent for along in axes]), tuple([along.stride for along in axes]), self.offset)
        return viewed(self.x, layout, picks=self.picks)

    def position(self) -> int:
        """Arrays that stand together keep their place among the result's axes. Otherwise they go first."""
        (first, kept_before), (last, _) = self.advanced[0], self.advanced[-1]
        return kept_before if last - first == len(self.advanced) - 1 else 0


def _broadcast_indices(arrays: Sequence[Tracer]) -> list[Node]:
    try:
        shape = broadcast_shape(*(index.shape for index in arrays))
    except ShapeError:
        shapes = " ".join(str(index.shape) for index in arrays)
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
        ) from None
    return [node_at(index, layout_of(index).broadcast(shape)) for index in arrays]


def _entry(item: Any) -> Any:
    """None, Ellipsis, a slice, an integer, a traced integer array, or a known boolean array."""
    if item is None or item is Ellipsis or type(item) in (int, Size, slice, Run):
        return item
    if hasattr(type(item), "_takes_over"):
        raise TracedMask
    item = integer_case(item, IndexError(_BAD_INDEX))
    if isinstance(item, (bool, np.bool_)):
        return np.array(bool(item))
    if isinstance(item, (int, np.integer)):
        return item if type(item) is Scalar else int(item)
    if isinstance(item, (float, str, np.generic)):
        raise IndexError(_BAD_INDEX)
    return _array_entry(lift(np.zeros(0, I64) if isinstance(item, (list, tuple)) and not item else item))


def _array_entry(x: Tracer) -> Any:
    if x.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type. Convert with astype(int).")
    if x.dtype == BOOL:
        mask = known_value(x) if x.size else np.zeros(x.shape, BOOL)
        if mask is None:
            raise TracedMask
        return mask
    known = None if x.ndim or _may_have_parameters(x) else known_value(x)
    return x if known is None else int(known)


def _may_have_parameters(x: Tracer) -> bool:
    """If so, asking for its value might specialise the program for no good reason."""
    cell = cell_of(x)
    return bool(cell.trace.prologue.parameters) and not isinstance(cell.node.op, ops.Constant)


def _is_inside(index: int, extent: int) -> bool:
    return bool(-extent <= index < extent)


def _slice_form(start: Any, stop: Any, step: Any, extent: int) -> tuple[int, int]:
    chosen = range(*slice(start, stop, step).indices(extent))
    return len(chosen), chosen.step


def _slice_start(start: Any, step: Any, extent: int, shift: int) -> int:
    return slice(start, None, step).indices(extent)[0] - shift


def _bounds(entry: slice) -> tuple[Any, Any, Any]:
    return entry.start, entry.stop, entry.step


def _is_unknown(bound: Any) -> bool:
    return type(bound) is Tracer and known_value(bound) is None


def _bound(bound: Any) -> Any:
    return bound if bound is None or type(bound) in (Scalar, Size) else operator.index(bound)


def check_mask_shape(shape: Shape, axes: Sequence[tuple[int, int]]) -> None:
    for length, (axis, extent) in zip(shape, axes):
        if length not in (extent, 0):  # NumPy lets an empty mask select nothing from any axis
            raise IndexError(
                f"boolean index did not match indexed array along axis {axis}; "
                f"size of axis is {extent} but size of corresponding boolean axis is {length}"
            )

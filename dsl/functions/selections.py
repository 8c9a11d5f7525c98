"""`x[mask]` as all of `x` together with the mask, so that cheap uses of it need no compaction.

A selection is also gathered into an array of run-time length, which serves any use. Whichever isn't used is dead code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee import modes
from fusee.functions.ragged import Ragged
from fusee.functions.reductions import axes_of
from fusee.ir import dtypes, sizes
from fusee.ir.graph import Node
from fusee.ir.scalar import DIVISION, FUNCTIONS
from fusee.tracing import context
from fusee.tracing.operands import lift
from fusee.tracing.tracer import Tracer, cell_of, node_of

WIDEST_ROW = 4  # elements for each truth: reading wider rows that aren't selected costs more than gathering the others
MOST_COST = 3 * DIVISION  # of an element, in additions: about what compaction costs
_CHECKED = (np.power,)


class Selection(NamedTuple):
    """The elements of `whole` where `mask` holds. The mask covers its axes from `axis` on, which count as one."""

    whole: Any
    mask: Tracer
    axis: int
    cost: int = 0
    gathered: Node | None = None  # it holds only until that is written

    @property
    def axes_after(self) -> int:
        return int(self.whole.ndim - self.mask.ndim - self.axis)

    @property
    def spread(self) -> Any:
        """The mask, lined up with `whole`."""
        return self.mask[(..., *[None] * self.axes_after)]

    @property
    def live(self) -> Any:
        """`whole`, to compute with. A derivative would multiply what isn't selected by zero, and spread its NaNs."""
        is_differentiated = context.current().orders and dtypes.kind(self.whole.dtype) == "f"
        return np.where(self.spread, self.whole, self.whole.dtype.type(1)) if is_differentiated else self.whole

    @property
    def is_cheap(self) -> bool:
        is_narrow = sizes.always_at_most(self.whole.size, WIDEST_ROW * self.mask.size)
        return (is_narrow and self.cost <= MOST_COST) or modes.current.get().exports

    def lined_up(self, value: Any) -> Any:
        """An operand of an elementwise function, as one that meets `whole` in the same way. None if it can't."""
        after = self.axes_after
        if type(value) is Ragged:
            other = selection_of(value)
            alike = context.current().integers.are_alike
            is_same = other and other.axes_after == after and alike(node_of(other.mask), node_of(self.mask))
            return other.live if other and is_same else None
        if np.ndim(value) <= after:
            return value
        x = lift(value)
        if x.shape[-1 - after] != 1:
            return None
        return x.reshape(*x.shape[: -1 - after], *self.mask.ndim * [1], *x.shape[x.ndim - after :])


def selection_of(x: Any) -> Selection | None:
    found: Selection | None = x.selection if type(x) is Ragged else None
    return found if found and found.gathered is cell_of(x.whole).node else None


def with_selection(x: Any, selection: Selection | None) -> Any:
    if selection and selection.is_cheap and type(x) is Ragged:
        x.selection = selection._replace(gathered=cell_of(x.whole).node)
    return x


def mapped(function: Callable[..., Any], operands: Sequence[Any]) -> Selection | None:
    """An elementwise function of operands that were all selected by one mask, or are the same for each element."""
    found = [selection_of(x) for x in operands if type(x) is Ragged]
    ufunc = getattr(function, "func", function)
    if not found or not (first := found[0]) or getattr(ufunc, "nout", 1) > 1:
        return None
    lined = [x if x is None else first.lined_up(x) for x in operands]
    if any(new is None and old is not None for old, new in zip(operands, lined)):
        return None
    is_square = ufunc is np.power and type(operands[1]) in (int, float) and operands[1] == 2
    own = FUNCTIONS.get("multiply" if is_square else getattr(ufunc, "__name__", ""))
    cost = sum(each.cost for each in found if each) + (own.cost if own else 1)
    if not first._replace(cost=cost).is_cheap or (ufunc in _CHECKED and type(operands[1]) is Ragged):
        return None
    with np.errstate(all="ignore"):  # the gathered elements have been checked
        whole = function(*lined)
    return Selection(whole, first.mask, whole.ndim - first.mask.ndim - first.axes_after, cost)


def reduced(ufunc: np.ufunc, x: Ragged, axis: Any, dtype: Any, keepdims: bool, initial: dict[str, Any]) -> Any:
    """None unless it is over a selected axis that needn't be gathered."""
    found, chosen = selection_of(x), axes_of(axis, x.ndim)
    if not found or found.axis not in chosen:
        return None
    extra = found.mask.ndim - 1
    axes = [each + extra if each > found.axis else each for each in chosen]
    axes += range(found.axis + 1, found.axis + found.mask.ndim)
    result = ufunc.reduce(found.live, tuple(axes), dtype, where=found.spread, **initial)
    return np.expand_dims(result, chosen) if keepdims else result

"""Finds the strips of a row that can't change a sweep's results, and so needn't be read."""

from __future__ import annotations

from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL
from fusee.ir.kernel.expr import Apply, Cast, Const, Expr, Expression, Load, Reduce, Scan
from fusee.ir.kernel.statements import Sweep, needed_for

NARROW_MASK = 4  # times the mask's bytes that the terms must read, to repay testing each strip


def _only_reduces(sweep: Sweep) -> bool:
    is_plain = all(isinstance(each, Expression) and not isinstance(each, Scan) for each in sweep.body)
    return is_plain and bool(sweep.reductions) and not sweep.kept


def can_stop_early(sweep: Sweep) -> bool:
    """Whether all its reductions are `any` or `all`, which one element decides."""
    terms = [each.args[0] for each in sweep.reductions if each.combine in ("maximum", "minimum")]
    truths = [term for term in terms if isinstance(term, Cast) and term.args[0].dtype == BOOL]
    return _only_reduces(sweep) and len(truths) == len(sweep.reductions)


def mask_of(sweep: Sweep) -> Expr | None:
    """A condition that is cheap to read, without which an element adds nothing to any total."""
    masks = set(map(_condition_of, sweep.reductions))
    if not _only_reduces(sweep) or len(masks) > 1 or not (mask := masks.pop()):
        return None
    needed = needed_for([mask], sweep.body)
    own, every = (sum(x.dtype.itemsize for x in body if isinstance(x, Load)) for body in (needed, sweep.body))
    return mask if 0 < NARROW_MASK * own < every else None


def _condition_of(reduction: Reduce) -> Expr | None:
    match reduction.args[0]:
        case Apply(function="where", args=[condition, _, Const() as otherwise]):
            return condition if otherwise.value == dtypes.identity(reduction.combine, reduction.dtype) else None
    return None

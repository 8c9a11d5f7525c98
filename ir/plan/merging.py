"""Makes one kernel of two, if their loops match and each iteration depends only on the same iteration."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusee.ir import sizes
from fusee.ir.index import Axis, Index, flatten, unflatten
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder, Rewriter
from fusee.ir.kernel.expr import Expr, Load
from fusee.ir.kernel.kernel import Kernel, Store, distance, points
from fusee.ir.kernel.loops import guard_edges, without_divisions
from fusee.ir.kernel.tiles import has_nested, sides_of
from fusee.ir.plan.overlap import clashes
from fusee.ir.plan.splitting import starves
from fusee.ir.targets.target import Target


class Refusal(Exception):
    """Why two kernels can't be one."""


def merge(first: Kernel, second: Kernel, builder: Builder, target: Target, is_dependent: bool) -> Kernel:
    """`is_dependent` says that `second` needs `first`, so that merging them saves a trip through memory."""
    if first.scatters or second.scatters:
        raise Refusal("a scatter runs alone")
    if first.shifts or second.shifts:
        raise Refusal("time-tiled stencils run alone")
    if sum(target.weight(expr.cost) for expr in {*first.exprs, *second.exprs}) > target.most_expressions:
        raise Refusal("the kernel would grow too large")
    if first.multiplies or second.multiplies:
        return _with_product(first, second, builder, target, is_dependent)
    if second.reduced and not first.reduced:
        moved = _fit(first, second)
        merged = _join(replace(first.rewritten(builder, second.axes, moved), limits=second.limits), second, {}, builder)
        unavoidable = [second]
    else:
        moved = _fit(second, first)
        merged = _join(first, second, moved, builder)
        unavoidable = [first, second]
    if not is_dependent and not all(index.is_affine for index in moved.values()):
        if _divisions(merged) > sum(map(_divisions, unavoidable)):
            raise Refusal("their shapes differ")
    if not is_dependent and merged.rounds_totals and _divisions(merged) > min(map(_divisions, (first, second))):
        raise Refusal("its indices would change the order of a sum")
    if len({*merged.loaded, *merged.stored}) > target.most_buffers:
        raise Refusal("the kernel would use too many buffers")
    shares_nothing = set(first.stored).isdisjoint(second.loaded)
    if shares_nothing and _edges(merged) > max(target.most_edges, _edges(first), _edges(second)):
        raise Refusal("its loops would be cut into too many parts")
    if merged.reduced and starves(merged, target):
        if not merged.is_single_sweep or (merged.is_ordered and not is_dependent):
            raise Refusal("the reduction is long and has few rows, so it is split across the machine")
    return merged


def _with_product(first: Kernel, second: Kernel, builder: Builder, target: Target, is_dependent: bool) -> Kernel:
    """A product takes in what follows it, element by element. It joins only the totals along its own rows."""
    if not (first.multiplies and is_dependent) or second.reduced or second.has_checks:
        raise Refusal("a matrix product takes in only what is done to each of its elements")
    if not second.multiplies:
        second = _in_order_of(first, without_divisions(second, builder, target))
        merged = _join(first, second, _fit(second, first), builder)
    elif sides_of(first).columns:
        merged = _join(first, second, _along_rows(second, first), builder)
    else:
        merged = _join(first.rewritten(builder, second.axes, _along_rows(first, second)), second, {}, builder)
    if second.multiplies and sides_of(merged) != sides_of(first if sides_of(first).columns else second):
        raise Refusal("their tiles differ")
    if len({*merged.loaded, *merged.stored}) > target.most_buffers:
        raise Refusal("the kernel would use too many buffers")
    return merged


def _along_rows(totals: Kernel, product: Kernel) -> dict[Axis, Index]:
    """The axes of a kernel of totals, in terms of another's. Each tile of columns works them out again."""
    if sides_of(totals).columns or not has_nested(product) or not set(totals.stored).isdisjoint(totals.loaded):
        raise Refusal("each has a matrix product")
    rows = [axis for axis in product.axes if axis not in sides_of(product).columns]
    if not sizes.always_equal(points(rows), totals.size):
        raise Refusal("their loops differ")
    return _in_step(totals.axes, rows)


def _in_order_of(writer: Kernel, reader: Kernel) -> Kernel:
    """With its axes in the order in which it reads what the writer stores, in case that is transposed."""
    load = next((load for load in reader.loads if load.buffer in writer.stored), None)
    if not load or reader.limits:
        return reader
    return replace(reader, axes=tuple(sorted(reader.axes, key=lambda axis: -distance(load.address, axis))))


def with_checks(kernel: Kernel, checks: Kernel, builder: Builder, target: Target, must_share: bool) -> Kernel | None:
    """Checks have no result and may be repeated, so they can run on any of a kernel's axes that fit.

    With `must_share`, only if that saves a load.
    """
    if len(kernel.exprs) > 2 * target.most_expressions or kernel.multiplies or kernel.shifts:
        return None
    for axes in itertools.islice(_subsets(kernel.axes), target.check_placements):
        if not sizes.always_equal(points(axes), checks.size):
            continue
        try:
            _require_same_limits(checks, kernel, axes)
            merged = _join(kernel, checks, _in_step(checks.axes, axes), builder)
        except Refusal:
            continue
        shares = len(merged.loads) < len(kernel.loads) + len(checks.loads)
        is_cheap = not must_share and axes in ((), kernel.axes, kernel.parallel)
        if (shares or is_cheap) and (merged.is_single_sweep or not starves(merged, target)):
            return merged
    return None


def _subsets(axes: Sequence[Axis]) -> Iterator[tuple[Axis, ...]]:
    for count in reversed(range(len(axes) + 1)):
        yield from itertools.combinations(axes, count)


def _divisions(kernel: Kernel) -> int:
    return sum(not index.is_affine for index in kernel.indices)


def _edges(kernel: Kernel) -> int:
    return len(set(guard_edges(kernel)))


def _pattern(axes: Sequence[Axis]) -> tuple[tuple[bool, int], ...]:
    return tuple((reduced, points(list(run))) for reduced, run in itertools.groupby(axes, lambda axis: axis.reduced))


def _in_step(axes: Sequence[Axis], others: Sequence[Axis]) -> dict[Axis, Index]:
    """Each of `axes` in terms of `others`, such that both count through their points together."""
    if sizes.always_same(*(tuple([axis.extent for axis in each]) for each in (axes, others))):
        return {axis: other.index for axis, other in zip(axes, others) if axis != other}
    position = flatten([axis.index for axis in others], [axis.extent for axis in others])
    return dict(zip(axes, unflatten(position, [axis.extent for axis in axes])))


def _require_same_limits(guest: Kernel, receiver: Kernel, axes: Sequence[Axis]) -> None:
    """The guest is to run along the receiver's `axes`."""
    if not guest.limits and not receiver.limits:
        return
    own, others = ([(a.extent, k.limits.get(a)) for a in along] for k, along in ((guest, guest.axes), (receiver, axes)))
    if own != others or any(axis not in axes for axis in receiver.parallel if axis in receiver.limits):
        raise Refusal("their lengths may differ")


def _fit(guest: Kernel, receiver: Kernel) -> dict[Axis, Index]:
    """The guest's axes in terms of the receiver's."""
    if guest.reduced:
        if sizes.always_same(_pattern(guest.axes), _pattern(receiver.axes)):
            _require_same_limits(guest, receiver, receiver.axes)
            return _in_step(guest.parallel, receiver.parallel) | _in_step(guest.reduced, receiver.reduced)
    else:
        for axes in (receiver.axes, receiver.parallel):
            if sizes.always_equal(points(axes), guest.size):
                _require_same_limits(guest, receiver, axes)
                return _in_step(guest.axes, axes)
    raise Refusal("their loops differ")


def _join(first: Kernel, second: Kernel, mapping: dict[Axis, Index], builder: Builder) -> Kernel:
    """`second` takes what `first` stores from registers."""
    if not set(first.stored).isdisjoint(second.controls):
        raise Refusal("that one works out its length")
    stores: dict[Buffer, list[Store]] = {}
    for store in first.stores:
        stores.setdefault(store.buffer, []).append(store)

    def earlier_store(access: Load | Store) -> Store | None:
        candidates = stores.get(access.buffer, ())
        if any(clashes(store, access.address) for store in candidates):
            raise Refusal("it needs elements that other iterations write")
        return next((store for store in candidates if store.address is access.address), None)

    def forward(expr: Expr) -> Expr:
        store = earlier_store(expr) if isinstance(expr, Load) else None
        if store and store.mask:
            return builder.call("where", store.mask, store.value, expr)
        return store.value if store else expr

    new = Rewriter(builder, mapping, forward).run(second.exprs)
    effects, added = list(first.effects), [effect.rebuilt(new) for effect in second.effects]
    for store in (effect for effect in added if isinstance(effect, Store)):
        if any(load.buffer is store.buffer and clashes(store, load.address) for load in first.loads):
            raise Refusal("it overwrites elements that other iterations read")
        if replaced := earlier_store(store):
            if store.mask not in (None, replaced.mask):
                raise Refusal("it overwrites only some of what that one writes")
            effects.remove(replaced)
    return replace(first, effects=(*effects, *added))

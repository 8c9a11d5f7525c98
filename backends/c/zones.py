"""Loop peeling: cuts a kernel's parallel axes wherever a guard changes, so that each zone runs without it."""

from __future__ import annotations

from fusee.ir.index import Axis
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.loops import guard_edges
from fusee.ir.targets.cpu import Cpu


def zones(kernel: Kernel, cpu: Cpu) -> list[Kernel]:
    if kernel.limits or kernel.split:
        return [kernel]
    builder, done, pending = Builder(), list[Kernel](), [kernel]
    while pending:
        everything = [*done, *pending]
        expressions = sum(len(zone.exprs) for zone in everything)
        has_room = len(everything) < cpu.most_zones and expressions < cpu.most_zone_expressions
        zone = pending.pop(0)
        edges = guard_edges(zone)
        if edges and has_room:
            pending += _cut(zone, *min(edges, key=lambda edge: (edge[0].number, edge[1])), builder)
        else:
            done.append(zone)
    return sorted(done, key=lambda zone: [axis.lo for axis in zone.axes])


def _cut(zone: Kernel, axis: Axis, start: int, builder: Builder) -> list[Kernel]:
    before = Axis(axis.number, start - axis.lo, start=axis.lo)
    after = Axis(axis.number, axis.hi + 1 - start, start=start)
    return [
        zone.rewritten(builder, [piece if other == axis else other for other in zone.axes], {axis: piece.index})
        for piece in (before, after)
    ]

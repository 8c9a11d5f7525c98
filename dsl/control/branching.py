"""Makes a `Cond` of two traced arms. The arrays from outside that they write become its results too."""

from __future__ import annotations

from collections.abc import Sequence

from fusee.control.regions import captured_by, closed, loans_of, written_cells
from fusee.ir import build
from fusee.ir.control import Cond
from fusee.ir.graph import Node
from fusee.tracing import context
from fusee.tracing.context import Trace


def new_arm() -> Trace:
    outer = context.current()
    region = outer.region()
    region.loans = {}
    outer.regions_begun += 1
    return region


def add_branch(predicate: Node, if_true: Trace, if_false: Trace, outputs: Sequence[Sequence[Node]]) -> list[Node]:
    written = written_cells(if_true, if_false)
    captured, arms = captured_by(if_true, if_false, written=written), []
    for region, own in zip((if_true, if_false), outputs):
        loans = loans_of(region, written)
        region.graph.inputs += [loan.inner for loan in loans]
        arms.append(closed(region, [*own, *(loan.final for loan in loans)], captured))
    finals = build.call(context.current().graph, Cond(*arms), predicate, *(cell.node for cell in written), *captured)
    for cell, final in zip(written, finals[len(outputs[0]) :]):
        cell.node = final
    return finals[: len(outputs[0])]

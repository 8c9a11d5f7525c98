"""From a simplified graph to a plan, as two flat lists of passes.

FUSEE_DUMP names the passes after which the graph or the plan is printed to stderr: "fuse,pack_temporaries", or "all".
With FUSEE_VERIFY=1, as in the tests, each pass's result is verified.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from fusee.ir import verifier as graph_verifier
from fusee.ir.errors import InvalidIRError
from fusee.ir.graph import Graph
from fusee.ir.kernel.builder import Builder
from fusee.ir.plan import (
    arenas,
    expand,
    fusion,
    launches,
    lowering,
    nesting,
    ownership,
    patches,
    products,
    restoring,
    score_scales,
    scratch,
    shared_matrices,
    sinking,
    speculation,
    splitting,
    stencils,
    stores,
    sweeps,
    waves,
)
from fusee.ir.plan.options import Options
from fusee.ir.plan.printer import format_plan
from fusee.ir.plan.steps import Plan
from fusee.ir.plan.verifier import Verifier
from fusee.ir.printer import format_graph

# On the function's graph, and on that of each loop and branch as it is lowered.
GRAPH_PASSES: list[Callable[[Graph, Options], Graph]] = [
    speculation.speculate,
    scratch.privatise_scratch,
    sinking.sink_indices,
    sweeps.unroll_sweeps,
    patches.join_shifts,
    expand.expand,
    shared_matrices.share_matrices,
    products.expand_thin_products,
    ownership.drop_idle_copies,
    products.choose_kernels,
    score_scales.join_score_scales,
    restoring.restore_arrays,
    ownership.write_back,
    ownership.copy_shared_values,
]

# On the plan that `lowering.lower` makes of them, which has a step for each stored value.
PLAN_PASSES: list[Callable[[Plan], None]] = [
    stencils.join_stencils,
    fusion.fuse,
    stores.remove_dead_stores,
    stores.overwrite_dying_inputs,
    launches.normalise_loops,
    splitting.split_long_reductions,
    waves.form_waves,
    nesting.form_nests,
    launches.mark_queued_loops,
    launches.gate_queued_loops,
    launches.add_scratch,
    arenas.pack_temporaries,
    launches.share_kernels,
]


def make_plan(graph: Graph, options: Options) -> Plan:
    inspector = _Inspector()

    def prepare(region: Graph, options: Options) -> Graph:
        for graph_pass in GRAPH_PASSES:
            region = graph_pass(region, options)
            inspector.after(graph_pass, region)
        return region

    plan = lowering.lower(graph, options, prepare)
    inspector.after(lowering.lower, plan)
    for plan_pass in PLAN_PASSES:
        plan_pass(plan)
        inspector.after(plan_pass, plan)
    plan.builder = Builder()  # which frees the expressions of all the kernels that were replaced
    return plan


def is_dumped(name: str) -> bool:
    return not {name, "all"}.isdisjoint(os.environ.get("FUSEE_DUMP", "").split(","))


class _Inspector:
    def __init__(self) -> None:
        self.verifier = Verifier() if os.environ.get("FUSEE_VERIFY") == "1" else None

    def after(self, finished: Callable[..., object], result: Graph | Plan) -> None:
        name = finished.__name__
        if is_dumped(name):
            text = format_plan(result) if isinstance(result, Plan) else format_graph(result)
            print(f"--- after {name}\n{text}", end="", file=sys.stderr)
        if not self.verifier:
            return
        try:
            if isinstance(result, Plan):
                self.verifier.verify(result)
            else:
                graph_verifier.verify(result)
        except InvalidIRError as error:
            raise InvalidIRError(f"after {name}: {error}. Set FUSEE_DUMP={name} to see it.") from None

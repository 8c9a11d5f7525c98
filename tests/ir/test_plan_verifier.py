"""A planted fault of each kind that `ir/plan/verifier.py` lists. Every other test shows that it passes sound plans."""

import numpy as np
import pytest
from oracle import sample

import fusee
from fusee.ir.errors import InvalidIRError
from fusee.ir.kernel.expr import index_of
from fusee.ir.plan import arenas, fusion, overlap, ownership, planner, stores
from fusee.ir.plan.steps import Product, Repeat


def chain(x, w):
    hidden = np.tanh(x @ w)
    return (hidden @ w) * (hidden.T @ w)


def looping(x, w):
    scale = np.tanh(x @ w)
    return fusee.fori_loop(0, 5, lambda _, carry: np.sin(carry @ scale) @ w, x)


def shift(x, w):
    x[1:] = x[:-1] + w[1:]


def keeps_old(x, w):
    y = x @ w
    return y.at[0].set(0) @ y


def plan_of(function):
    return fusee.jit(function).lower(sample(40, 40), sample(40, 40)).stats


def temporaries(plan):
    return [buffer for step in plan.all_steps for buffer in step.writes if buffer.is_in_arena]


def store_past_the_end(plan):
    launch = plan.launches[0]
    launch.kernel = launch.kernel.with_stores(lambda s: s._replace(address=plan.builder.index(index_of(s.address) + 1)))


def window_past_the_end(plan):
    product = next(step for step in plan.all_steps if isinstance(step, Product))
    product.inputs[0] = product.inputs[0]._replace(layout=product.inputs[0].layout._replace(offset=1))


def launch_elsewhere(plan):
    plan.launches[0].device = "cuda:0"


def write_a_constant(plan):
    plan.launches[0].writes[0].role = "constant"


def swap_steps(plan):
    plan.body.steps[:2] = plan.body.steps[1::-1]


def lose_the_last_step(plan):
    plan.body.steps.pop()


def share_one_offset(plan):
    for buffer in temporaries(plan):
        buffer.offset = 0


def reuse_what_a_later_trip_needs(plan):
    (loop,) = [step for step in plan.all_steps if isinstance(step, Repeat)]
    first, *_, last = [step for step in loop.body.steps if isinstance(step, Product)]
    last.writes[0].offset = first.inputs[1].buffer.offset


def shrink_the_arena(plan):
    plan.arenas["cpu"] //= 2


@pytest.mark.parametrize(
    ("function", "after", "fault", "complaint"),
    [
        (chain, fusion.fuse, store_past_the_end, "out of range"),
        (chain, fusion.fuse, window_past_the_end, "out of range"),
        (chain, fusion.fuse, launch_elsewhere, "another device"),
        (chain, fusion.fuse, write_a_constant, "constant .* is written"),
        (chain, fusion.fuse, swap_steps, "never written or has been overwritten"),
        (chain, stores.remove_dead_stores, lose_the_last_step, "never written or has been overwritten"),
        (chain, arenas.pack_temporaries, share_one_offset, "overlap"),
        (looping, arenas.pack_temporaries, reuse_what_a_later_trip_needs, "has been overwritten"),
        (chain, arenas.pack_temporaries, shrink_the_arena, "outside its arena"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_faulty_pass_is_caught_and_named(function, after, fault, complaint, monkeypatch):
    plan_of(function)
    passes = list(planner.PLAN_PASSES)
    passes.insert(passes.index(after) + 1, fault)
    monkeypatch.setattr(planner, "PLAN_PASSES", passes)
    with pytest.raises(InvalidIRError, match=f"after {fault.__name__}: .*{complaint}"):
        plan_of(function)


def test_a_wrong_proof_that_iterations_stay_apart_is_caught(monkeypatch):
    plan_of(shift)
    monkeypatch.setattr(overlap, "disjoint", lambda *_: True)
    with pytest.raises(InvalidIRError, match="loads an element of x that another stores"):
        plan_of(shift)


def test_an_update_of_a_value_that_is_still_needed_is_caught(monkeypatch):
    plan_of(keeps_old)
    monkeypatch.setattr(
        planner, "GRAPH_PASSES", [p for p in planner.GRAPH_PASSES if p is not ownership.copy_shared_values]
    )
    with pytest.raises(InvalidIRError, match="overwritten"):
        plan_of(keeps_old)


def test_neighbours_at_one_dynamic_offset_are_no_clash():
    def f(x, k):
        x[:, k : k + 3] += 1

    assert fusee.jit(f).lower(sample(50, 4), 1).stats.kernels == 1

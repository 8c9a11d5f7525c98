"""Control flow that stays in the compiled program: `cond`, `while_loop`, `fori_loop` and `scan`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee.calling import trees
from fusee.ir import build
from fusee.ir.control import Cond, Loop
from fusee.ir.dtypes import BOOL, I64
from fusee.ir.graph import Node, Type
from fusee.regions import closed, copies, leaves_of, staged, stand_in
from fusee.tracing import context
from fusee.tracing.promotion import common_type
from fusee.tracing.scalars import Scalar
from fusee.tracing.tracer import Tracer, converted, from_node, is_weak, lift, weak


def _predicate(value: Any, what: str) -> Node:
    x = lift(value)
    if x.size != 1:
        raise TypeError(f"{what} must be a scalar, not of shape {x.shape}. Use np.where, .any() or .all().")
    return converted(x, BOOL).reshape(())._node()


def _plain_cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    return copies((true_fun if pred else false_fun)(*copies(operands)))


@staged(_plain_cond)
def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands)` if `pred`, else `false_fun(*operands)`. Only that one runs, on copies of the operands."""
    predicate, outer = _predicate(pred, "cond's predicate"), context.current()
    regions, results, structure = [outer.region(), outer.region()], [], None
    for region, function in zip(regions, (true_fun, false_fun)):
        with region.active():
            leaves, structure = leaves_of(function(*copies(operands)), structure, "the result of cond's false_fun")
            results.append([(lift(x)._node(), is_weak(x), lift(x)._is_scalar) for x in leaves])
    assert structure
    outputs: list[list[Node]] = [[], []]
    for path, sides in zip(trees.paths(structure, "result"), zip(*results)):
        (a, a_weak, _), (b, b_weak, _) = sides
        dtype = np.result_type(
            *(node.dtype.type(0).item() if is_python else node.dtype for node, is_python, _ in sides)
        )
        if a.shape != b.shape or (a.dtype != dtype and not a_weak) or (b.dtype != dtype and not b_weak):
            raise TypeError(
                f"cond's branches differ at {path}: {a.type} and {b.type}. Make them agree with astype or reshape."
            )
        for region, found, (node, _, _) in zip(regions, outputs, sides):
            found.append(build.cast(region.graph, node, dtype))
    captured = list(regions[0].captures | regions[1].captures)
    op = Cond(*(closed(region, found, captured) for region, found in zip(regions, outputs)))
    values = []
    for node, (a, b) in zip(build.call(context.current().graph, op, predicate, *captured), zip(*results)):
        values.append(weak(from_node(node)) if a[1] and b[1] else from_node(node, scalar=a[2] and b[2]))
    return trees.unflatten(structure, iter(values))


class _Stacked(NamedTuple):
    carry: Any
    outputs: Any


def _loop(
    step: Callable[[Tracer, Any, list[Tracer]], tuple[Any, Any]],
    init: Any,
    sequences: Sequence[Tracer] = (),
    trips: int | None = None,
    proceed: Callable[[Any, Any], Any] | None = None,
) -> _Stacked:
    """`step(number, carry, rows)` gives the next carry and outputs. A while loop has `proceed(trips_done, carry)`."""
    carries, structure = leaves_of(init)
    paths = trees.paths(structure, "carry")
    while True:  # again if a Python scalar in the carry turns out to take another type
        starts, region = [lift(x)._node() for x in carries], context.current().region()
        device = next((node.device for node in starts if node.device), None) or region.device
        with region.active():
            number = weak(from_node(region.input(Type((), I64), None)))
            flag = [region.input(Type((), BOOL), device)] if proceed else []
            inner = [stand_in(region.input(node.type, node.device or device), x) for node, x in zip(starts, carries)]
            rows = [from_node(region.input(Type(x.shape[1:], x.dtype), x.device), scalar=True) for x in sequences]
            carry, stepped = step(number, trees.unflatten(structure, iter(inner)), rows)
            new = leaves_of(carry, structure, "carry")[0]
            types = [common_type(old, x if is_weak(x) else lift(x)) for old, x in zip(inner, new)]
            stale = [
                is_weak(old) and (not is_weak(x) or dtype != old.dtype) for old, x, dtype in zip(inner, new, types)
            ]
            weakness = list(map(is_weak, new))
            if not any(stale):
                new = [_same_type(x, start, path) for x, start, path in zip(new, starts, paths)]
                ys, y_structure = leaves_of(stepped)
                outputs = [x._node() for x in [*new, *map(lift, ys)]]
                if proceed:
                    likes = [stand_in(node, x) for node, x in zip(outputs, inner)]
                    outputs.insert(
                        0,
                        _predicate(
                            proceed(number + 1, trees.unflatten(structure, iter(likes))), "while_loop's condition"
                        ),
                    )
                break
        for n in np.flatnonzero(stale):
            carries[n] = weak(converted(carries[n], types[n])) if weakness[n] else converted(lift(carries[n]), types[n])
    if proceed:
        likes = [stand_in(node, x) for node, x in zip(starts, carries)]
        starts.insert(0, _predicate(proceed(0, trees.unflatten(structure, iter(likes))), "while_loop's condition"))
    captured, scanned = list(region.captures), [x._node() for x in sequences]
    op = Loop(closed(region, outputs, captured), len(starts), len(sequences), trips)
    results = build.call(context.current().graph, op, *starts, *scanned, *captured)[len(flag) :]
    finals = [stand_in(node, x) for node, x in zip(results, carries)]
    return _Stacked(
        trees.unflatten(structure, iter(finals)), trees.unflatten(y_structure, map(from_node, results[len(finals) :]))
    )


def _same_type(value: Any, start: Node, path: str) -> Tracer:
    is_absorbed = is_weak(value) and np.result_type(start.dtype, lift(value).dtype.type(0).item()) == start.dtype
    x = converted(value, start.dtype) if is_absorbed else lift(value)
    if Type(x.shape, x.dtype) != start.type:
        raise TypeError(
            f"the loop's body changes {path} from {start.type} to {Type(x.shape, x.dtype)}. "
            "A carry must keep its shape and dtype: start it with the new ones, or convert it back."
        )
    return x


def _plain_while(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    carry = copies(init_val)
    while cond_fun(carry):
        carry = copies(body_fun(carry))
    return carry


@staged(_plain_while)
def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """Repeats `carry = body_fun(carry)` while `cond_fun(carry)`. The body may update its carry in place."""
    return _loop(
        lambda _, carry, rows: (body_fun(carry), None), init_val, proceed=lambda _, carry: cond_fun(carry)
    ).carry


def _plain_fori(
    lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any, *, unroll: Any = None
) -> Any:
    return functools.reduce(lambda carry, i: copies(body_fun(i, carry)), range(lower, upper), copies(init_val))


@staged(_plain_fori)
def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any, *, unroll: Any = None) -> Any:
    """Repeats `carry = body_fun(i, carry)` for i in range(lower, upper). The body is traced once."""
    if any(lift(bound).dtype.kind not in "iu" or np.ndim(bound) for bound in (lower, upper)):
        raise TypeError("fori_loop's bounds must be integer scalars")
    # As for range, the bounds' own dtypes don't matter: in those, the count could wrap around.
    lower, upper = (weak(x) if type(x) is Tracer else x if type(x) is Scalar else int(x) for x in (lower, upper))
    count = upper - lower

    def step(number: Tracer, carry: Any, _: list[Tracer]) -> tuple[Any, None]:
        return body_fun(number + lower, carry), None

    # A fixed count is what reverse mode needs, and what spares a GPU from waiting after each trip.
    trace = context.current()
    stays_open = type(count) is Scalar and trace.device == "cpu" and not trace.orders
    if stays_open or (type(count) is Tracer and count._known() is None):
        return _loop(step, init_val, proceed=lambda done, _: done < count).carry
    return _loop(step, init_val, trips=max(operator.index(count), 0)).carry


def _length(sequences: Sequence[Any], length: Any) -> int:
    if not all(np.ndim(x) for x in sequences):
        raise ValueError("scan got a value with no leading axis to scan over")
    lengths = {x.shape[0] for x in sequences} | ({operator.index(length)} if length is not None else set())
    if len(lengths) != 1:
        raise ValueError(
            f"scan got values with different leading axis sizes: {sorted(lengths)}"
            if lengths
            else "scan needs xs or length"
        )
    return int(lengths.pop())


def _plain_scan(
    f: Callable[[Any, Any], Any], init: Any, xs: Any = None, length: Any = None, reverse: bool = False, unroll: Any = 1
) -> Any:
    (sequences, structure), carry, outputs, order = trees.flatten(xs), copies(init), [], -1 if reverse else 1
    for step in range(_length(sequences, length))[::order]:
        carry, y = copies(f(carry, copies(trees.unflatten(structure, (x[step] for x in sequences)))))
        outputs.append(leaves_of(y))
    stacks = (np.stack(column)[::order] for column in zip(*(leaves for leaves, _ in outputs)))
    return carry, trees.unflatten(outputs[0][1], stacks) if outputs else None


@staged(_plain_scan)
def scan(
    f: Callable[[Any, Any], Any], init: Any, xs: Any = None, length: Any = None, reverse: bool = False, unroll: Any = 1
) -> Any:
    """Runs `carry, y = f(carry, x)` for each row x of `xs`. Returns the last carry and the stacked ys."""
    leaves, structure = trees.flatten(xs)
    order = -1 if reverse else 1

    def step(_: Tracer, carry: Any, rows: list[Tracer]) -> tuple[Any, Any]:
        result = f(carry, trees.unflatten(structure, iter(rows)))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError("scan's function must return a pair: the carry and the step's output")
        return result[0], result[1]

    trips = _length(leaves, length)
    carry, ys = _loop(step, init, [lift(x)[::order] for x in leaves], trips)
    stacks, stacked = trees.flatten(ys)
    return carry, trees.unflatten(stacked, (stack[::order] for stack in stacks))

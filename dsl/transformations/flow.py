"""Control flow that stays in the compiled program: `cond`, `while_loop`, `fori_loop` and `scan`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusee.ir import build
from fusee.ir.control import Cond, Loop
from fusee.ir.dtypes import BOOL, I64, DType
from fusee.ir.graph import Node, Type
from fusee.tracing import context
from fusee.tracing.context import Trace
from fusee.tracing.operands import converted, lift
from fusee.tracing.promotion import common_type
from fusee.tracing.scalars import Scalar
from fusee.tracing.tracer import Tracer, from_node, is_scalar, is_weak, known_value, node_of, weak
from fusee.transformations.regions import closed, copies, leaves_of, staged, stand_in
from fusee.values import trees
from fusee.values.structures import paths


def _predicate(value: Any, what: str) -> Node:
    x = lift(value)
    if x.size != 1:
        raise TypeError(f"{what} must be a scalar, not of shape {x.shape}. Use np.where, .any() or .all().")
    return node_of(converted(x, BOOL).reshape(()))


def _plain_cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    return copies((true_fun if pred else false_fun)(*copies(operands)))


class _ArmResult(NamedTuple):
    node: Node
    is_weak: bool
    is_scalar: bool


def _common_type(path: str, a: _ArmResult, b: _ArmResult) -> DType:
    dtype = np.result_type(*(x.node.dtype.type(0).item() if x.is_weak else x.node.dtype for x in (a, b)))
    if a.node.shape != b.node.shape or any(x.node.dtype != dtype and not x.is_weak for x in (a, b)):
        raise TypeError(
            f"cond's branches differ at {path}: {a.node.type} and {b.node.type}. "
            "Make them agree with astype or reshape."
        )
    return dtype


@staged(_plain_cond)
def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands)` if `pred`, else `false_fun(*operands)`. Only that one runs, on copies of the operands."""
    predicate, outer = _predicate(pred, "cond's predicate"), context.current()
    regions, results, structure = [outer.region(), outer.region()], [], None
    for region, function in zip(regions, (true_fun, false_fun)):
        with region.active():
            leaves, structure = leaves_of(function(*copies(operands)), structure, "the result of cond's false_fun")
            results.append([_ArmResult(node_of(lift(x)), is_weak(x), is_scalar(lift(x))) for x in leaves])
    assert structure
    outputs: list[list[Node]] = [[], []]
    for path, sides in zip(paths(structure, "result"), zip(*results)):
        dtype = _common_type(path, *sides)
        for region, found, side in zip(regions, outputs, sides):
            found.append(build.cast(region.graph, side.node, dtype))
    captured = list(regions[0].captures | regions[1].captures)
    op = Cond(*(closed(region, found, captured) for region, found in zip(regions, outputs)))
    values = []
    for node, (a, b) in zip(build.call(context.current().graph, op, predicate, *captured), zip(*results)):
        values.append(
            weak(from_node(node)) if a.is_weak and b.is_weak else from_node(node, scalar=a.is_scalar and b.is_scalar)
        )
    return trees.unflatten(structure, iter(values))


class _Stacked(NamedTuple):
    carry: Any
    outputs: Any


@dataclass
class _LoopTracer:
    """`step(number, carry, rows)` gives the next carry and outputs. A while loop has `proceed(trips_done, carry)`."""

    step: Callable[[Tracer, Any, list[Tracer]], tuple[Any, Any]]
    sequences: Sequence[Tracer] = ()
    trips: int | None = None
    proceed: Callable[[Any, Any], Any] | None = None

    def run(self, init: Any) -> _Stacked:
        self.carries, self.structure = leaves_of(init)
        while True:  # again if a Python scalar in the carry turns out to take another type
            starts, region = [node_of(lift(x)) for x in self.carries], context.current().region()
            with region.active():
                number, old, rows = self._inputs(region, starts)
                carry, stepped = self.step(number, trees.unflatten(self.structure, iter(old)), rows)
                new = leaves_of(carry, self.structure, "carry")[0]
                if not (retyped := _retyped(old, new)):
                    new = list(map(_same_type, new, starts, paths(self.structure, "carry")))
                    ys, y_structure = leaves_of(stepped)
                    outputs = [node_of(x) for x in [*new, *map(lift, ys)]]
                    if self.proceed:
                        outputs.insert(0, self._condition(number + 1, outputs, old))
                    break
            for position, (dtype, stays_weak) in retyped.items():
                x = self.carries[position]
                self.carries[position] = weak(converted(x, dtype)) if stays_weak else converted(lift(x), dtype)
        flag = [self._condition(0, starts, self.carries)] if self.proceed else []
        captured, scanned = list(region.captures), list(map(node_of, self.sequences))
        op = Loop(closed(region, outputs, captured), len(flag) + len(starts), len(scanned), self.trips)
        results = build.call(context.current().graph, op, *flag, *starts, *scanned, *captured)[len(flag) :]
        stacks = trees.unflatten(y_structure, map(from_node, results[len(starts) :]))
        return _Stacked(trees.unflatten(self.structure, map(stand_in, results, self.carries)), stacks)

    def _inputs(self, region: Trace, starts: Sequence[Node]) -> tuple[Tracer, list[Tracer], list[Tracer]]:
        """The trip's number, the carries, and a row of each sequence."""
        device = next((node.device for node in starts if node.device), None) or region.device
        number = weak(from_node(region.input(Type((), I64), None)))
        if self.proceed:
            region.input(Type((), BOOL), device)
        carries = [stand_in(region.input(node.type, node.device or device), x) for node, x in zip(starts, self.carries)]
        rows = [from_node(region.input(Type(x.shape[1:], x.dtype), x.device), scalar=True) for x in self.sequences]
        return number, carries, rows

    def _condition(self, trips_done: Any, nodes: Sequence[Node], like: Sequence[Any]) -> Node:
        """A while loop's first carry, which says whether to go on from `nodes`."""
        assert self.proceed
        carry = trees.unflatten(self.structure, iter(list(map(stand_in, nodes, like))))
        return _predicate(self.proceed(trips_done, carry), "while_loop's condition")


def _retyped(old: Sequence[Tracer], new: Sequence[Any]) -> dict[int, tuple[DType, bool]]:
    """For each Python scalar whose type a trip changes, the new dtype and whether it is still a Python scalar."""
    found = {}
    for position, (before, after) in enumerate(zip(old, new)):
        dtype = common_type(before, after if is_weak(after) else lift(after))
        if is_weak(before) and (not is_weak(after) or dtype != before.dtype):
            found[position] = dtype, is_weak(after)
    return found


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
    loop = _LoopTracer(lambda _, carry, __: (body_fun(carry), None), proceed=lambda _, carry: cond_fun(carry))
    return loop.run(init_val).carry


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
    if stays_open or (type(count) is Tracer and known_value(count) is None):
        return _LoopTracer(step, proceed=lambda done, _: done < count).run(init_val).carry
    return _LoopTracer(step, trips=max(operator.index(count), 0)).run(init_val).carry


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
    carry, ys = _LoopTracer(step, [lift(x)[::order] for x in leaves], trips).run(init)
    stacks, stacked = trees.flatten(ys)
    return carry, trees.unflatten(stacked, (stack[::order] for stack in stacks))

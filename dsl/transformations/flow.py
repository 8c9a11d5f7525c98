"""Control flow that stays in the compiled program: `cond`, `switch`, `while_loop`, `fori_loop` and `scan`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fusee.control.branching import add_branch, new_arm
from fusee.control.looping import LoopTracer, predicate_of, trips_between
from fusee.control.regions import leaves_of
from fusee.frontend import raising
from fusee.frontend.calls import entered
from fusee.ir import build
from fusee.ir.dtypes import DType
from fusee.ir.graph import Node
from fusee.ir.sizes import Size
from fusee.tracing.operands import lift
from fusee.tracing.scalars import Scalar, as_size, for_user
from fusee.tracing.tracer import Tracer, from_node, is_scalar, is_weak, node_of, weak
from fusee.transformations.regions import copies, staged
from fusee.values import trees
from fusee.values.structures import paths

T = TypeVar("T")
Y = TypeVar("Y")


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
def cond(pred: Any, true_fun: Callable[..., T], false_fun: Callable[..., T], *operands: Any) -> T:
    """`true_fun(*operands)` if `pred`, else `false_fun(*operands)`. Only that one runs, on copies of the operands."""
    predicate = predicate_of(pred, "cond's predicate")
    regions, results, structure, errors = [new_arm(), new_arm()], list[list[_ArmResult]](), None, []
    for function, region in zip((true_fun, false_fun), regions):
        with region.active():
            try:
                result = function(*copies(operands))
            except Exception as error:
                raising.record(error)
                errors.append((region, error))
                continue
            leaves, structure = leaves_of(result, structure, "the result of cond's false_fun")
            results.append([_ArmResult(node_of(lift(x)), is_weak(x), is_scalar(lift(x))) for x in leaves])
    if not structure:
        add_branch(predicate, regions[0], regions[1], [[], []])
        raise errors[0][1]
    for region, _ in errors:  # it gives nothing, so zeros do
        zeros = [x._replace(node=build.full(region.graph, x.node.shape, 0, x.node.dtype)) for x in results[0]]
        results.insert(regions.index(region), zeros)
    outputs: list[list[Node]] = [[], []]
    for path, sides in zip(paths(structure, "result"), zip(*results)):
        dtype = _common_type(path, *sides)
        for region, found, side in zip(regions, outputs, sides):
            found.append(build.cast(region.graph, side.node, dtype))
    finals = add_branch(predicate, regions[0], regions[1], outputs)
    values = []
    for node, (a, b) in zip(finals, zip(*results)):
        result = from_node(node, scalar=a.is_scalar and b.is_scalar)
        values.append(weak(result) if a.is_weak and b.is_weak else result)
    return trees.unflatten(structure, iter(values))


def _plain_switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    return copies(branches[min(max(int(index), 0), len(branches) - 1)](*copies(operands)))


@staged(_plain_switch)
def switch(index: Any, branches: Sequence[Callable[..., T]], *operands: Any) -> T:
    """`branches[index](*operands)`, with the index clamped to their range. Only that one runs."""
    number = lift(index)
    if number.shape or number.dtype.kind not in "iu" or not branches:
        raise TypeError("switch needs an integer scalar, and at least one branch")

    def among(first: int, end: int, *given: Any) -> Any:
        if end - first == 1:
            return entered(branches[first])(*given)
        middle = (first + end) // 2
        low, high = functools.partial(among, first, middle), functools.partial(among, middle, end)
        return cond(number < middle, low, high, *given)

    return among(0, len(branches), *copies(operands))


def _next_carry(body: Callable[[Any], Any], carry: Any) -> Any:
    """What a trip raises is raised only if there is one."""
    try:
        return body(carry)
    except Exception as error:
        raising.record(error)
        return carry


def _plain_while(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    carry = copies(init_val)
    while cond_fun(carry):
        carry = copies(body_fun(carry))
    return carry


@staged(_plain_while)
def while_loop(cond_fun: Callable[[T], Any], body_fun: Callable[[T], T], init_val: T) -> T:
    """Repeats `carry = body_fun(carry)` while `cond_fun(carry)`. The body may update its carry in place."""
    loop = LoopTracer(lambda _, carry, __: (_next_carry(body_fun, carry), None), proceed=cond_fun)
    return loop.run(init_val)[0]


def _plain_fori(
    lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any, *, unroll: Any = None
) -> Any:
    return functools.reduce(lambda carry, i: copies(body_fun(i, carry)), range(lower, upper), copies(init_val))


@staged(_plain_fori)
def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any, T], T], init_val: T, *, unroll: Any = None) -> T:
    """Repeats `carry = body_fun(i, carry)` for i in range(lower, upper). The body is traced once."""
    if any(lift(bound).dtype.kind not in "iu" or np.ndim(bound) for bound in (lower, upper)):
        raise TypeError("fori_loop's bounds must be integer scalars")
    # As for range, the bounds' own dtypes don't matter: in those, the count could wrap around.
    lower, upper = (
        weak(x) if type(x) is Tracer else for_user(x) if type(x) in (Scalar, Size) else int(x) for x in (lower, upper)
    )

    def step(number: Tracer, carry: Any, _: list[Tracer]) -> tuple[Any, None]:
        return _next_carry(functools.partial(body_fun, weak(np.add(number, lower))), carry), None

    return LoopTracer(step, trips=trips_between(lower, upper)).run(init_val)[0]


def _length(sequences: Sequence[Any], length: Any) -> int:
    if not all(np.ndim(x) for x in sequences):
        raise ValueError("scan got a value with no leading axis to scan over")
    lengths = [x.shape[0] for x in sequences] + ([as_size(length)] if length is not None else [])
    if not lengths or any(each != lengths[0] for each in lengths):
        raise ValueError(
            f"scan got values with different leading axis sizes: {sorted(set(lengths))}"
            if lengths
            else "scan needs xs or length"
        )
    return lengths[0]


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
    f: Callable[[T, Any], tuple[T, Y]],
    init: T,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    unroll: Any = 1,
) -> tuple[T, Y]:
    """Runs `carry, y = f(carry, x)` for each row x of `xs`. Returns the last carry and the stacked ys."""
    leaves, structure = trees.flatten(xs)
    order = -1 if reverse else 1

    def step(_: Tracer, carry: Any, rows: list[Tracer]) -> tuple[Any, Any]:
        result = f(carry, trees.unflatten(structure, iter(rows)))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError("scan's function must return a pair: the carry and the step's output")
        return result[0], result[1]

    trips = _length(leaves, length)
    carry, ys = LoopTracer(step, [lift(x)[::order] for x in leaves], trips).run(init)
    stacks, stacked = trees.flatten(ys)
    return carry, trees.unflatten(stacked, (stack[::order] for stack in stacks))

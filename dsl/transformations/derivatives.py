"""Derivatives, with JAX's signatures. A function that is differentiated works on copies of its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from fusee import modes
from fusee.calling import pickling
from fusee.calling.jitted import Jitted
from fusee.control.regions import leaves_of, stand_in
from fusee.frontend.calls import entered
from fusee.ir import build, derivatives, dtypes, ops, reversal  # noqa: F401
from fusee.ir.control import Checkpoint
from fusee.ir.graph import Node, Type
from fusee.programs.binding import Settings
from fusee.tracing import context
from fusee.tracing.operands import converted, lift
from fusee.tracing.tracer import from_node, is_weak, node_of
from fusee.transformations.mapping import vmap
from fusee.transformations.regions import Traced, copies, trace_region, transformed
from fusee.values import trees
from fusee.values.fields import refuse_other_arrays, without_int_fields
from fusee.values.structures import Structure, paths

Function = Callable[..., Any]
P = ParamSpec("P")
T = TypeVar("T")


def _traced(fun: Function, primals: Sequence[Any], has_aux: bool) -> tuple[Traced, list[Node], Structure]:
    """The trace of `fun` as a pair of a result and aux, the nodes of its arguments, and their structure."""
    leaves, structure = leaves_of(tuple(primals))
    refuse_other_arrays(structure)
    nodes = [node_of(lift(x)) for x in leaves]
    for node, path in zip(nodes, paths(structure, "argument ")):
        if not derivatives.is_differentiable(node):
            raise TypeError(
                f"a derivative needs floats, but differentiated {path} is {node.dtype}. "
                "Convert it (write 2.0 for 2), or leave it out of argnums."
            )

    def paired(given: list[Any]) -> Any:
        result = entered(fun)(*trees.unflatten(structure, iter(given)))
        if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError("with has_aux=True the function must return a pair: the result and the auxiliary data")
        return tuple(result) if has_aux else (result, None)

    return trace_region(paired, nodes, leaves, orders=1), nodes, structure


def matching(tree: Any, structure: Structure, like: Sequence[Node], what: str) -> list[Node | None]:
    """The nodes of tangents or cotangents. Those of integers are ignored."""
    nodes: list[Node | None] = []
    for x, primal, path in zip(leaves_of(tree, structure, what)[0], like, paths(structure, what)):
        x = converted(x, primal.dtype) if is_weak(x) else lift(x)
        if derivatives.is_differentiable(primal) and (x.shape, x.dtype) != primal.type:
            raise TypeError(f"{path} must be {primal.type}, not {Type(x.shape, x.dtype)}")
        nodes.append(node_of(x) if derivatives.is_differentiable(primal) else None)
    return nodes


def filled_tree(structure: Structure, nodes: Sequence[Node | None], like: Sequence[Node]) -> Any:
    graph = context.current().graph
    filled = (node or build.zeros_like(graph, x) for node, x in zip(nodes, like))
    return trees.unflatten(structure, (from_node(node, scalar=True) for node in filled))


def jvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)` and its derivative along `tangents`, and then the auxiliary data with `has_aux`."""
    if not all(isinstance(x, (tuple, list)) for x in (primals, tangents)):
        raise TypeError("jvp's primals and tangents must be tuples or lists, with one item for each argument")

    def run(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...]:
        traced, nodes, structure = _traced(fun, primals, has_aux)
        region, captured = traced.closed()
        given = [*matching(tuple(tangents), structure, nodes, "tangents"), *[None] * len(captured)]
        outputs, changes = derivatives.jvp(context.current().graph, region, nodes + captured, given)
        result, aux = traced.rebuilt(outputs)
        return (result, filled_tree(traced.structure.children[0], changes, outputs), aux)[: 2 + has_aux]

    return transformed(fun, run)(primals, tangents)


def linearize(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, a function from tangents to the result's tangent, and the auxiliary data with `has_aux`."""
    saved = copies(primals)

    def push(given: Any, tangents: Any) -> Any:
        return jvp(fun, given, tangents, has_aux)[1]

    result, *aux = transformed(fun, lambda *args: jvp(fun, args, args, has_aux)[::2])(*saved)
    forward = functools.partial(push, saved) if context.active_trace() else _frozen_map(push, saved, saved)
    return result, lambda *tangents: forward(tangents), *aux


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, a function from its cotangent to those of `primals`, and the auxiliary data with `has_aux`."""
    if not context.active_trace():
        saved = copies(primals)
        result, *aux = transformed(fun, lambda *args: vjp(fun, *args, has_aux=has_aux)[::2])(*saved)
        return result, _frozen_map(functools.partial(_pulled_back, fun, has_aux), saved, result), *aux
    traced, nodes, structure = _traced(fun, primals, has_aux)
    (region, captured), owner = traced.closed(), context.current()
    linearised = derivatives.linearise(
        owner.graph, region, nodes + captured, [True] * len(nodes) + [False] * len(captured)
    )

    def pullback(cotangent: Any) -> Any:
        given, trace = (
            matching(cotangent, traced.structure.children[0], linearised.outputs, "the cotangent"),
            context.current(),
        )
        return filled_tree(
            structure, derivatives.pull_back(trace.graph, linearised, given, lambda x: trace.adopt(x, owner)), nodes
        )

    result, aux = traced.rebuilt(linearised.outputs)
    return (result, pullback, aux)[: 2 + has_aux]


def _frozen_map(linear: Function, primals: Any, model: Any) -> Function:
    """`linear(primals, x)` for an x like `model`. It is traced at once, so that it sees the state as it is now."""
    like, structure = leaves_of(model)

    def uniform(cotangent: Any) -> Any:
        """In the one form that was traced."""
        leaves = leaves_of(cotangent, structure, "the cotangent")[0]
        plain = [np.array(x, np.result_type(y), order="C") for x, y in zip(leaves, like)]
        return trees.unflatten(structure, iter(plain))

    pull = Jitted(linear, Settings(None, None, (), (), (), False, freezes_state=True))
    lowered = pull.lower(primals, uniform(model))

    def pullback(cotangent: Any) -> Any:
        with modes.changed(jit_disabled=False):  # a derivative has no plain form
            return lowered.compile()(primals, cotangent if context.active_trace() else uniform(cotangent))

    return pullback


def _pulled_back(fun: Function, has_aux: bool, args: Any, cotangent: Any) -> Any:
    return vjp(fun, *args, has_aux=has_aux)[1](cotangent)


def _of_argnums(
    fun: Function, argnums: Any, rule: Callable[[Function, list[Any]], Any], allow_int: bool = False
) -> Function:
    """A function that applies `rule` to `fun` of just the chosen arguments, and to those arguments."""
    numbers = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= number < len(args) for number in numbers) or len(
            {n % len(args) for n in numbers}
        ) < len(numbers):
            raise TypeError(f"argnums={argnums} doesn't suit a call with {len(args)} positional arguments")

        primals, restored = without_int_fields([args[number] for number in numbers], allow_int)

        def of_chosen(*chosen: Any) -> Any:
            given = {number % len(args): x for number, x in zip(numbers, restored(list(chosen)))}
            return entered(fun)(*(given[n] if n in given else copies(x) for n, x in enumerate(args)), **copies(kwargs))

        return rule(of_chosen, primals)

    return transformed(fun, run)


@pickling.transformation
def value_and_grad(
    fun: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, tuple[Any, Any]]:
    """A function that gives `fun`'s scalar result (paired with the auxiliary data with `has_aux`) and its gradient."""

    def rule(function: Function, primals: list[Any]) -> Any:
        value, pullback, *aux = vjp(function, *primals, has_aux=has_aux)
        if not hasattr(value, "dtype") or value.shape or dtypes.kind(value.dtype) != ("c" if holomorphic else "f"):
            found = Type(value.shape, value.dtype) if hasattr(value, "dtype") else type(value).__name__
            raise TypeError(
                f"grad needs a function that returns one {'complex' if holomorphic else 'real'} scalar, not {found}. "
                "Sum it, use has_aux, or use jacrev."
            )
        gradients = pullback(1.0)
        return (value, *aux) if has_aux else value, gradients[0] if isinstance(argnums, int) else gradients

    return _of_argnums(fun, argnums, rule, allow_int)


@pickling.transformation
def grad(
    fun: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, Any]:
    """A function that gives the gradient of `fun`'s scalar result, and the auxiliary data with `has_aux`."""
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    def run(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return transformed(fun, run)


def _basis(leaves: Sequence[Any], position: int, structure: Structure, function: Function) -> list[Any]:
    """The leaves of `function` at each unit vector of one leaf, stacked along a first axis."""
    x = leaves[position]

    def along(unit: Any) -> Any:
        return function(
            trees.unflatten(structure, (unit if n == position else np.zeros_like(y) for n, y in enumerate(leaves)))
        )

    units = context.current().graph.add(ops.Iota(x.size))
    return trees.flatten(
        vmap(along)((from_node(units)[:, None] == from_node(units)).astype(x.dtype).reshape(x.size, *x.shape))
    )[0]


def _jacobian(fun: Function, argnums: Any, has_aux: bool, holomorphic: bool, forward: bool) -> Function:
    def rule(function: Function, primals: list[Any]) -> Any:
        if forward:
            result, _, *aux = jvp(function, primals, primals, has_aux)
        else:
            result, pullback, *aux = vjp(function, *primals, has_aux=has_aux)
        (inputs, inner), (outputs, outer) = leaves_of(tuple(primals)), leaves_of(result)
        inputs, outputs = list(map(lift, inputs)), list(map(lift, outputs))
        if not holomorphic and any(x.dtype.kind == "c" for x in (inputs if forward else outputs)):
            name, side = ("jacfwd", "argument") if forward else ("jacrev", "result")
            raise TypeError(f"{name} of a complex {side} needs holomorphic=True. Otherwise use jvp or vjp.")
        if forward:
            columns = [
                _basis(inputs, n, inner, lambda t: jvp(function, primals, t, has_aux)[1]) for n in range(len(inputs))
            ]
            blocks = [[np.moveaxis(column[n], 0, -1) for column in columns] for n in range(len(outputs))]
        else:
            blocks = [_basis(outputs, n, outer, pullback) for n in range(len(outputs))]
        rows = [
            trees.unflatten(inner, (block.reshape(y.shape + x.shape)[()] for block, x in zip(row, inputs)))
            for row, y in zip(blocks, outputs)
        ]
        jacobian = trees.unflatten(outer, (row[0] if isinstance(argnums, int) else row for row in rows))
        return (jacobian, *aux) if has_aux else jacobian

    return _of_argnums(fun, argnums, rule)


@pickling.transformation
def jacfwd(
    fun: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, Any]:
    """The Jacobian of `fun`, column by column in forward mode: best when there are few inputs."""
    return _jacobian(fun, argnums, has_aux, holomorphic, forward=True)


@pickling.transformation
def jacrev(
    fun: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, Any]:
    """The Jacobian of `fun`, row by row in reverse mode: best when there are few outputs."""
    return _jacobian(fun, argnums, has_aux, holomorphic, forward=False)


@pickling.transformation
def hessian(
    fun: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, Any]:
    """The second derivatives of `fun`."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)


def stop_gradient(x: T) -> T:
    """`x`, a pytree, as a constant to every derivative."""
    if not context.active_trace():
        return x
    leaves, structure = trees.flatten(x)
    nodes = [node_of(lift(leaf)) for leaf in leaves]
    stopped = [context.current().graph.add(ops.StopGradient(), node) for node in nodes]
    return trees.unflatten(structure, map(stand_in, stopped, leaves))


@pickling.transformation
def checkpoint(
    fun: Callable[P, T], *, prevent_cse: bool = True, static_argnums: int | Sequence[int] = ()
) -> Callable[P, T]:
    """`fun`, but reverse mode computes its intermediate values again rather than keep them.

    The options are JAX's, and change nothing: every argument reaches `fun` as it was passed.
    """

    @functools.wraps(fun)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not context.active_trace():
            return entered(fun)(*copies(args), **copies(kwargs))
        traced = trace_region(lambda _: entered(fun)(*copies(args), **copies(kwargs)), (), ())
        body, captured = traced.closed()
        return traced.rebuilt(build.call(context.current().graph, Checkpoint(body), *captured))

    return run

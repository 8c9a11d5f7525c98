"""Functions that have derivative rules of their own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee import modes
from fusee.calling import pickling
from fusee.control.regions import closed, leaves_of
from fusee.frontend.calls import entered
from fusee.ir import build
from fusee.ir.control import CustomJvp, CustomVjp
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import Node
from fusee.tracing import context
from fusee.tracing.operands import converted, lift
from fusee.tracing.tracer import is_weak, node_of
from fusee.transformations.derivatives import Function, filled_tree, matching
from fusee.transformations.regions import Traced, trace_region
from fusee.values import trees
from fusee.values.structures import LEAF, Structure, TupleOf, leaf_count


class _WithRule:
    def __init__(self, fun: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._fixed = fun, tuple(nondiff_argnums)
        self._rules: Any = None

    def __reduce__(self) -> Any:
        return pickling.reduced(self, (type(self), (self._fun, self._fixed), {"_rules": self._rules}))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace = modes.current.get().trace
        if not (trace and trace.orders):
            return entered(self._fun)(*args, **kwargs)
        if self._rules is None:
            name = type(self).__name__
            raise TypeError(f"a {name} function has no rule yet. Call its def{name.removeprefix('custom_')} first.")
        bound = inspect.signature(self._fun).bind(*args, **kwargs)
        bound.apply_defaults()
        return self._differentiable(_Call(bound.args, self._fixed))

    def _differentiable(self, call: _Call) -> Any:
        raise NotImplementedError


class _Call:
    def __init__(self, args: Sequence[Any], fixed: Sequence[int]) -> None:
        self._args, self._fixed, self.fixed_args = args, fixed, [args[number] for number in fixed]
        self.leaves, self.structure = leaves_of(tuple(x for n, x in enumerate(args) if n not in fixed))
        self.nodes = [node_of(lift(x)) for x in self.leaves]

    def traced(self, function: Function, orders: int = 0) -> Traced:
        """A rule uses up one derivative, so that one that calls the function again comes to an end."""

        def called(given: list[Any]) -> Any:
            before, varying = list(map(node_of, given)), iter(trees.unflatten(self.structure, iter(given)))
            result = entered(function)(*(x if n in self._fixed else next(varying) for n, x in enumerate(self._args)))
            if before != list(map(node_of, given)):
                raise UnsupportedError("a function with its own derivative rule writes to an argument. Use a copy.")
            return result

        return trace_region(called, self.nodes, self.leaves, orders)

    def added(self, kind: type[CustomJvp | CustomVjp], body: Traced, *rules: Traced) -> Any:
        captured = list({node: None for each in (body, *rules) for node in each.region.captures})
        fields: list[Any] = [closed(each.region, each.outputs, captured) for each in (body, *rules)]
        op = kind(*fields, len(self.nodes))  # type: ignore[call-arg]
        return body.rebuilt(build.call(context.current().graph, op, *self.nodes, *captured))


class custom_jvp(_WithRule):
    """`fun` with a forward rule of its own, which `defjvp` gives. Reverse mode transposes it."""

    def defjvp(self, jvp: Function) -> Function:
        """`jvp(*nondiff_args, primals, tangents)` gives the result and its tangent, which is linear in `tangents`."""
        self._rules = jvp
        return jvp

    def defjvps(self, *jvps: Function | None) -> None:
        """For each argument, `jvp(tangent, result, *primals)` gives its share of the result's tangent."""
        self._rules = jvps

    def _differentiable(self, call: _Call) -> Any:
        body = call.traced(self._fun)
        given_rule = functools.partial(_summed_shares, self, self._rules) if type(self._rules) is tuple else self._rules

        def rule(given: list[Any]) -> Any:
            remaining = iter(given)
            primals, tangents = (trees.unflatten(call.structure, remaining) for _ in range(2))
            pair = entered(given_rule)(*call.fixed_args, primals, tangents)
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise TypeError("a custom_jvp's rule must return a pair: the result and its tangent")
            results = [
                converted(x, like.dtype)
                for x, like in zip(leaves_of(pair[0], body.structure, "result")[0], body.outputs)
            ]
            changes = matching(pair[1], body.structure, body.outputs, "the rule's tangent")
            return results, filled_tree(body.structure, changes, body.outputs)

        forward = trace_region(rule, call.nodes * 2, call.leaves * 2, orders=-1)
        if [x.type for x in forward.outputs] != [x.type for x in body.outputs * 2]:
            raise TypeError("a custom_jvp's rule must give a result like the function's")
        return call.added(CustomJvp, body, forward)


def _summed_shares(function: Function, jvps: Sequence[Function | None], primals: Any, tangents: Any) -> Any:
    result = function(*primals)
    shares = [entered(rule)(tangent, result, *primals) for rule, tangent in zip(jvps, tangents) if rule]
    return result, sum(shares[1:], shares[0]) if shares else np.zeros_like(result)


class custom_vjp(_WithRule):
    """`fun` with a reverse rule of its own, which `defvjp` gives."""

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """`fwd(*args)` gives (result, residuals), and `bwd(*nondiff_args, residuals, cotangent)` the cotangents."""
        self._rules = fwd, bwd

    def _differentiable(self, call: _Call) -> Any:
        (fwd, bwd), nodes, structure = self._rules, call.nodes, call.structure
        body, forward = call.traced(self._fun), call.traced(fwd, orders=-1)
        count = len(body.outputs)
        if [x.type for x in forward.outputs[:count]] != [x.type for x in body.outputs] or len(
            forward.structure.children
        ) != 2:
            raise TypeError("a custom_vjp's fwd must return a pair: a result like the function's, and the residuals")

        def pulled(given: list[Any]) -> Any:
            remaining = iter(given)
            residuals, cotangent = (
                trees.unflatten(forward.structure.children[1], remaining),
                trees.unflatten(body.structure, remaining),
            )
            found = entered(bwd)(*call.fixed_args, residuals, cotangent)
            if not isinstance(found, (tuple, list)) or len(found) != len(structure.children):
                raise TypeError(
                    f"a custom_vjp's bwd must return a tuple of {len(structure.children)} cotangents, "
                    "one for each argument"
                )
            shares: list[Node | None] = []
            for share, child in zip(found, structure.children):
                own = nodes[len(shares) :][: leaf_count(child)]
                shares += [None] * len(own) if share is None else matching(share, child, own, "a cotangent from bwd")
            return filled_tree(Structure(TupleOf(tuple), (LEAF,) * len(nodes)), shares, nodes)

        backward = trace_region(
            pulled,
            forward.outputs[count:] + body.outputs,
            forward.kinds[count:] + list(map(_strong, body.kinds)),
            orders=-1,
        )
        return call.added(CustomVjp, body, forward, backward)


def _strong(kind: Any) -> Any:
    return np.float64(0) if is_weak(kind) else kind

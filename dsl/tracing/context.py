"""A trace: the graph being recorded, and what is known about its values."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusee import modes
from fusee.ir import ops, sizes
from fusee.ir.control import Cond, Loop
from fusee.ir.errors import DeviceError, EscapedTracerError, FuseeError, UnsupportedError, located
from fusee.ir.graph import Graph, Node, Op, Type
from fusee.ir.index import Index
from fusee.ir.integers import Integers, Symbol
from fusee.ir.interpreter import evaluate, interpret
from fusee.ir.layout import NDArray
from fusee.ir.prune import one_result
from fusee.ir.source import Line, failing_line, user_line
from fusee.tracing.length import Length
from fusee.tracing.prologue import Prologue

MOST_NESTING = 64
MOST_EVALUATED = 10_000  # nodes of a loop, to learn a value that may not be needed
MODEST = 2**48


class _CheckedGraph(Graph):
    def __init__(self, length: Length) -> None:
        super().__init__()
        self.length = length

    def add(self, op: Op, *inputs: Node) -> Node:
        node = Node(op, inputs, self.line)
        for operand in inputs if len(inputs) > 1 else ():
            if operand.device and operand.device != node.device:
                raise DeviceError(
                    f"{op.name} has operands on both {node.device} and {operand.device}. "
                    "Move one with fusee.device_put, or give jit a device so that host arguments are uploaded."
                )
        if isinstance(op, (ops.View, ops.Copy, ops.Constant)):
            self.length.count_light_step()
        else:
            self.length.count_operation()
        return self.append(node)


@dataclass
class Loan:
    """A cell from outside that a loop's body or a branch has to itself, until its trace ends."""

    cell: Any
    outer: Node  # what it held
    inner: Node  # the input that stands for that
    final: Node  # what it holds at the end


class Outside(Protocol):
    """What a trace may ask about its inputs. The program will serve only calls that give the same answers."""

    def can_tell(self, node: Node, at_any_cost: bool) -> bool: ...

    def contents(self, node: Node) -> NDArray: ...

    def is_writeable(self, cell: Any) -> bool: ...

    def handed_in(self, array: Any) -> Any:
        """The stand-in for an array that the prologue makes."""

    def size_of(self, number: int) -> int:
        """A new symbol, for one of the prologue's ints."""

    def scalar_of(self, size: int) -> Any: ...

    def room(self, place: object, least: int) -> tuple[int, Callable[[Sequence[int]], Exception]]:
        """A capacity for a length that has no bound, and what makes the error for one that exceeds it."""


class Trace:
    """The trace of one jitted call or, with a `parent`, of a region inside it."""

    def __init__(self, device: str, parent: Trace | None = None) -> None:
        self.device, self.parent = device, parent
        self.length: Length = parent.length if parent else Length()
        self.graph: Graph = _CheckedGraph(self.length)
        self.is_open = True
        self.depth: int = parent.depth + 1 if parent else 0
        self.orders: int = parent.orders if parent else 0  # of the derivatives being taken around it
        self.captures: dict[Node, Node] = {}  # from the parent's nodes to this graph's inputs
        self.prologue: Prologue = parent.prologue if parent else Prologue(self.length)
        self.constants: dict[Any, ops.Constant] = parent.constants if parent else {}
        self.outside: Outside | None = parent.outside if parent else None
        self.known: dict[Node, Any] = parent.known if parent else {}  # the values that Python has been given
        self._unknown: tuple[set[Node], set[Node]] = parent._unknown if parent else (set(), set())
        self._origins: dict[Node, Node] = parent._origins if parent else {}
        self.peeked: set[Node] = parent.peeked if parent else set()  # inputs whose origin's value has been used
        self.loans: dict[Any, Loan] | None = None  # by cell, if it may write to cells from outside
        self.changing: Container[Any] = ()  # the cells that are known to differ from trip to trip
        self.is_in_loop: bool = parent.is_in_loop if parent else False
        self.path: tuple[int, ...] = (*parent.path, parent.regions_begun) if parent else ()
        self.regions_begun: int = 0
        self.shared: dict[Any, Any] = parent.shared if parent else {}  # for later layers, by keys of their own
        self._constant_inputs: dict[Node, Node] = parent._constant_inputs if parent else {}
        self.integers: Integers = parent.integers if parent else Integers(self._constant_inputs, self._parameter)
        self._first_with_form: dict[Index, Node] = {}
        if self.depth > MOST_NESTING:
            raise UnsupportedError(
                f"control flow and transformations nest more than {MOST_NESTING} deep. "
                "Flatten them, and write recursion that depends on data as a loop."
            )

    def region(self) -> Trace:
        return Trace(self.device, self)

    @contextlib.contextmanager
    def active(self) -> Iterator[Trace]:
        try:
            with modes.changed(trace=self):
                yield self
        finally:
            self.is_open = False
            for cell, loan in (self.loans or {}).items():
                loan.final, cell.trace, cell.node = cell.node, self.parent, loan.outer

    def resumed(self) -> contextlib.AbstractContextManager[Trace]:
        """Goes on from where it ended. Its parent must not have written anything since."""
        self.is_open = True
        for cell, loan in (self.loans or {}).items():
            cell.trace, cell.node = self, loan.final
        return self.active()

    def borrow(self, cell: Any) -> bool:
        """Makes a cell from outside its own, so that it can be written. False if a transformation is in the way."""
        if cell.trace is self:
            return True
        if self.loans is None or self.parent is None or not self.parent.borrow(cell):
            return False
        inner = self.graph.add(ops.Input(cell.node.type, cell.node.device))
        self.loans[cell] = Loan(cell, cell.node, inner, inner)
        if cell not in self.changing:
            self._origins[inner] = cell.node
        cell.trace, cell.node = self, inner
        return True

    def first_equal(self, integer: Node) -> Node:
        """The first node that it was asked about that always has the same value."""
        return self._first_with_form.setdefault(self.integers.form(integer), integer)

    def _parameter(self, node: Node) -> Symbol | None:
        """A guard keeps it far from wrapping around."""
        assert isinstance(node.op, ops.Parameter)
        number = self.prologue.source_of(node.op.number)
        if not isinstance(self.prologue.values[number], Integral) or not self.prologue.ask(_is_modest, number):
            return None
        return Symbol(-MODEST, MODEST, node, int(self.prologue.values[number]))

    def input(self, value: Type, device: str | None, label: str = "", aligned: bool = True) -> Node:
        self.graph.inputs.append(self.graph.add(ops.Input(value, device, label, aligned)))
        return self.graph.inputs[-1]

    def adopt(self, node: Node, owner: Trace) -> Node:
        """`node`, of the trace `owner`, as a node of this one."""
        if owner is self:
            return node
        if self.parent is None or not owner.is_open:
            raise escaped(node.line)
        outer = self.parent.adopt(node, owner)
        if outer not in self.captures:
            if inner := made_again(outer, self.graph):
                return inner
            inner = self.captures[outer] = self.graph.add(ops.Input(outer.type, outer.device))
            self._origins[inner] = self._constant_inputs[inner] = outer
        return self.captures[outer]

    def value_of(self, node: Node, at_any_cost: bool = False) -> NDArray | None:
        """What `node` holds, if that follows from constants, Python's numbers and tables. It specialises on those.

        Unless `at_any_cost`, it neither runs a long loop nor specialises one.
        """
        values, unknown, pending, order = self.known, self._unknown[at_any_cost], [(node, False)], {}
        while pending:  # first find whether it can be known at all
            top, is_for_loop = pending.pop()
            if top in order or top in values:
                continue
            recipe = None if top in unknown else self._recipe(top, is_for_loop, at_any_cost)
            if recipe is None:
                unknown.update([node] if is_for_loop else [node, top])
                return None
            if missing := [x for x in recipe.operands if x not in order and x not in values]:
                pending += [(top, is_for_loop), *((x, is_for_loop or bool(recipe.graph)) for x in missing)]
            else:
                order[top] = recipe
        for top, (operands, graph) in order.items():
            given = [values[x] for x in operands]
            if isinstance(top.op, ops.Parameter):
                values[top] = np.asarray(self.prologue.specialise_parameter(top.op.number))
            elif top in self._origins:
                values[top] = given[0]
                self.peeked.add(top)
            elif isinstance(top.op, ops.Input) and self.outside:
                values[top] = self.outside.contents(top)
            else:
                values[top] = interpret(graph, given, _Specialised(self.prologue))[0] if graph else evaluate(top, given)
        return values[node]

    def _recipe(self, node: Node, is_for_loop: bool, at_any_cost: bool) -> _Recipe | None:
        if node in self._origins:
            return _Recipe([self._origins[node]])
        if not at_any_cost and (sizes.is_open(node.size) or isinstance(node.op, ops.Extent)):
            return None
        if isinstance(node.op, ops.Result) and isinstance(op := node.inputs[0].op, (Cond, Loop)):
            if not at_any_cost and (isinstance(op, Cond) or not sizes.always_at_most(op.most_trips, MOST_EVALUATED)):
                return None
            graph, operands = one_result(node.inputs[0], node.op.number)
            return (
                _Recipe(operands, graph)
                if _cost(graph) <= (sys.float_info.max if at_any_cost else MOST_EVALUATED)
                else None
            )
        if isinstance(node.op, ops.Input):
            return _Recipe([]) if self.outside and self.outside.can_tell(node, at_any_cost) else None
        is_given = isinstance(node.op, ops.Parameter) and is_for_loop and not at_any_cost
        return None if is_given or node.op.regions or node.op.has_effects else _Recipe(node.inputs)


class _Recipe(NamedTuple):
    operands: Sequence[Node]
    graph: Graph | None = None  # of a loop's or a branch's result


class _Specialised:
    def __init__(self, prologue: Prologue) -> None:
        self.prologue = prologue

    def __getitem__(self, number: int) -> Any:
        return self.prologue.specialise_parameter(number)


def _cost(graph: Graph) -> float:
    """Of evaluating it, in nodes. Infinite if that would have an effect."""
    total = 0.0
    for node in graph.nodes:
        trips = node.op.most_trips if isinstance(node.op, Loop) else 1
        is_given = isinstance(node.op, (ops.Parameter, ops.Extent)) or sizes.is_open(node.size, trips)
        own = math.inf if node.op.has_effects else MOST_EVALUATED if is_given else 1
        total += own + max(sizes.example(trips), 1) * sum(map(_cost, node.op.regions))
    return total


def _is_modest(value: Any) -> bool:
    return bool(-MODEST <= value <= MODEST)


def is_made_from_nothing(node: Node) -> bool:
    source = node.inputs[0] if isinstance(node.op, ops.View) else node
    return isinstance(source.op, (ops.Constant, ops.Parameter, ops.Extent, ops.Iota))


def made_again(node: Node, graph: Graph) -> Node | None:
    """Such a value is made again in a region, rather than passed to it."""
    if not is_made_from_nothing(node):
        return None
    return graph.add(node.op, *(graph.add(source.op) for source in node.inputs))


def escaped(line: Line | None) -> EscapedTracerError:
    made = f" It was made {line.describe()}\n" if line else " "
    error = EscapedTracerError(
        f"a traced array was used outside the trace that it belongs to.{made}"
        "Return it, instead of saving it from inside a transformation, in a library's object or in another thread."
    )
    error.line = user_line()
    return error


def active_trace() -> Trace | None:
    return modes.current.get().trace


def current() -> Trace:
    """The active trace, set to give the user's present line to the nodes added next."""
    trace = modes.current.get().trace
    if trace is None:
        raise escaped(None)
    trace.graph.line = user_line()
    return trace


@contextlib.contextmanager
def locating_errors() -> Iterator[None]:
    """Whatever fusee raises on behalf of a line of the user's becomes a FuseeError that names that line."""
    try:
        yield
    except Exception as error:
        # NumPy hides our refusal to give a value behind an error of its own.
        hidden = (
            isinstance(error.__cause__, FuseeError) and not isinstance(error, FuseeError) and type(error) is ValueError
        )
        cause = error.__cause__ if hidden and "array element" in str(error) else error
        line, from_fusee = failing_line(error.__traceback__)
        if isinstance(cause, FuseeError):
            cause.line = cause.line or line or user_line()
            raise cause.with_traceback(error.__traceback__) from None if cause is not error else error.__cause__
        if not from_fusee or isinstance(error, (RecursionError, MemoryError)):
            raise
        typed = located(type(error), str(error), line or user_line())
        raise typed.with_traceback(error.__traceback__) from None

"""Decides whether a loop's trips are independent: none reads or writes an element that another writes.

Each carry must be an array that the body only updates in place. Then every write is compared with every access, one
axis at a time. Two can't meet if along some axis their coordinates differ whenever their trips do. Whatever isn't
understood counts as a dependence.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusee.ir import ops
from fusee.ir.control import Cond, Loop
from fusee.ir.graph import Graph, Node
from fusee.ir.index import Index
from fusee.ir.integers import symbols_of
from fusee.ir.layout import Layout, contiguous, coordinate_map
from fusee.ir.plan.unfolding import Unfolded, anywhere
from fusee.ir.source import Line


class Dependence(NamedTuple):
    reason: str
    lines: Sequence[Line | None] = ()

    def __str__(self) -> str:
        places = " and ".join(dict.fromkeys(str(line) for line in self.lines if line))
        return f"{self.reason}, at {places}" if places else self.reason


class _Found(Exception):
    def __init__(self, reason: str, *lines: Line | None) -> None:
        self.dependence = Dependence(reason, lines)


class _Coordinate(NamedTuple):
    """step * trip + fixed + something from lo to hi, where `fixed` is the same in every trip."""

    step: int
    fixed: Index
    lo: int
    hi: int


class _Access(NamedTuple):
    coordinates: tuple[_Coordinate, ...]
    is_write: bool


def dependence_of(loop: Loop) -> Dependence | None:
    if loop.is_while:
        return Dependence("each trip decides whether there is another", [loop.body.outputs[0].line])
    try:
        _Analysis(loop).run()
    except _Found as found:
        return found.dependence
    return None


class _Analysis:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.unfolded = loop, Unfolded(loop)
        self.body, self.counter = self.unfolded.body, self.unfolded.counter
        self.accesses: dict[_Access, Line | None] = {}

    def run(self) -> None:
        for number, (before, after) in enumerate(zip(self.body.inputs[1 : 1 + self.loop.carried], self.body.outputs)):
            self.accesses = {}
            versions = self._follow(self.body, before)
            if after not in versions:
                what = "an array" if before.shape else "a value"
                raise _Found(f"each trip hands on {what} to the next", after.line)
            self._read_whole([x for n, x in enumerate(self.body.outputs) if n != number and x in versions])
            self._compare()

    def _follow(self, region: Graph, array: Node) -> set[Node]:
        """Records the accesses to an array. Gives the nodes that hold it, as it is updated."""
        versions = {array}
        results: dict[Node, set[int]] = {}
        for node in region.nodes:
            positions = [position for position, operand in enumerate(node.inputs) if operand in versions]
            if isinstance(node.op, ops.Result) and node.op.number in results.get(node.inputs[0], ()):
                versions.add(node)
            elif isinstance(node.op, (Loop, Cond)):
                results[node] = {number for position in positions for number in self._enter(node, node.op, position)}
            elif positions == [0] and isinstance(node.op, (ops.View, ops.Gather, ops.Update)):
                self._record(node, node.op)
                versions.update([node] if isinstance(node.op, ops.Update) else [])
            elif positions and type(node.op) is ops.Copy:
                versions.add(node)
            elif positions:
                self._read_whole([node.inputs[positions[0]]], node.line)
        return versions

    def _enter(self, node: Node, op: Loop | Cond, position: int) -> list[int]:
        """Follows an operand into an inner loop or branch. Gives the results that take over its memory."""
        if op.carried <= position < op.carried + op.scanned if isinstance(op, Loop) else position == 0:
            self._read_whole([node.inputs[position]], node.line)
            return []
        heirs = [number for number, inherited in op.inherits.items() if inherited == position]
        for region, inputs, *_ in self.unfolded.inside(node, op):
            versions = self._follow(region, inputs[position])
            if any(region.outputs[number] not in versions for number in heirs):
                raise _Found("each trip replaces an array that the next one uses", node.line)
            self._read_whole([x for n, x in enumerate(region.outputs) if x in versions and n not in heirs], node.line)
        return heirs

    def _read_whole(self, arrays: Sequence[Node], line: Line | None = None) -> None:
        for array in arrays:
            self._add(array, contiguous(array.shape), [], False, line or array.line)

    def _record(self, node: Node, op: ops.View | ops.Gather | ops.Update) -> None:
        is_write = isinstance(op, ops.Update)
        self._add(node.inputs[0], op.layout, node.inputs[2 if is_write else 1 :], is_write, node.line)

    def _add(self, array: Node, layout: Layout, indices: Sequence[Node], is_write: bool, line: Line | None) -> None:
        if not layout.size:
            return
        along = [self._index(index, extent) for index, extent in zip(indices, layout.shape)]
        along += [anywhere(extent) for extent in layout.shape[len(along) :]]
        coordinates = [
            self._split(index.substitute(lambda axis: along[axis.key[1]]) if index.is_affine else anywhere(extent))
            for index, extent in zip(coordinate_map(layout, array.shape), array.shape)
        ]
        self.accesses.setdefault(_Access(tuple(coordinates), is_write), line)

    def _index(self, index: Node, extent: int) -> Index:
        form = self.unfolded.index(index)
        return anywhere(extent) if form is None or not self._says_more(form, extent) else form

    def _says_more(self, form: Index, extent: int) -> bool:
        """Whether the form is of more use than knowing that it is in bounds."""
        step, _, lo, hi = self._split(form)
        return bool(step) or hi - lo < extent

    def _split(self, form: Index) -> _Coordinate:
        terms = [term for term in symbols_of(form) if term[0] is not self.counter]
        loose = Index(
            tuple(term for term in terms if term[0].node is None or term[0].node in self.unfolded.varying), form.offset
        )
        fixed = Index(tuple(term for term in terms if term not in loose.terms), 0)
        return _Coordinate(form.stride(self.counter), fixed, loose.lo, loose.hi)

    def _compare(self) -> None:
        for write in (access for access in self.accesses if access.is_write):
            for other in self.accesses:
                if not any(map(self._stay_apart, write.coordinates, other.coordinates)):
                    lines = self.accesses[write], self.accesses[other]
                    raise _Found(
                        f"a trip may write an element that another {'writes' if other.is_write else 'reads'}", *lines
                    )

    def _stay_apart(self, a: _Coordinate, b: _Coordinate) -> bool:
        """Whether they differ in any two different trips."""
        between = a.fixed - b.fixed
        lo, hi = between.lo + a.lo - b.hi, between.hi + a.hi - b.lo
        if a.step == b.step != 0:  # they meet if a multiple of the step, other than none, makes up the difference
            step = abs(a.step)
            first, last = -(-lo // step), hi // step
            if first > last or first == last == 0:
                return True
        travels = [step * self.counter.hi for step in (a.step, -b.step)]
        return lo + sum(min(each, 0) for each in travels) > 0 or hi + sum(max(each, 0) for each in travels) < 0

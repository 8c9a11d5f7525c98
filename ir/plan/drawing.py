"""A plan as a graph: steps are boxes, and the buffers that pass between them are edges."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from fusee.ir.kernel.buffer import Buffer
from fusee.ir.plan.explain import Names, source_lines, step_title
from fusee.ir.plan.steps import Choose, Launch, Nest, Plan, Repeat, Step

MOST_LINES, MOST_CHARACTERS = 8, 100  # of source, in one box


class _Box(NamedTuple):
    kind: Literal["argument", "step", "result"]
    number: int

    def __str__(self) -> str:
        return f"{self.kind}{self.number}"


Writers = dict[Buffer, tuple[_Box, ...]]  # the boxes whose values a buffer may hold


def graphviz(plan: Plan, kernel_names: Names) -> str:
    drawing = _Drawing(kernel_names)
    lines = ['node [shape=box, fontname="monospace", fontsize=10];', 'edge [fontname="monospace", fontsize=9];']
    given: Writers = {buffer: (_Box("argument", number),) for number, buffer in enumerate(plan.arguments)}
    lines += [f"{box} [shape=ellipse, label={_label(buffer.label)}];" for buffer, (box,) in given.items()]
    writers = dict(given)
    lines += drawing.steps(plan.body.steps, writers)
    ends = [(f"result {number}", place.buffer) for number, place in enumerate(plan.results)]
    ends += [(f"{buffer.label}, written", buffer) for buffer in given if writers[buffer] != given[buffer]]
    for number, (text, buffer) in enumerate(ends):
        lines.append(f"{_Box('result', number)} [shape=ellipse, label={_label(text)}];")
        drawing.connect(writers.get(buffer, ()), buffer, _Box("result", number))
    return "digraph plan {\n" + "".join(f"    {line}\n" for line in [*lines, *drawing.edges]) + "}\n"


def _label(*lines: str) -> str:
    """Quoted, with nothing in it that Graphviz would read as an escape or an entity."""
    shown = ("".join(c if c.isprintable() else " " for c in line[:MOST_CHARACTERS]) for line in lines)
    escaped = [line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in shown]
    return '"' + (escaped[0] if len(escaped) == 1 else "".join(line + "\\l" for line in escaped)) + '"'


class _Drawing:
    def __init__(self, kernel_names: Names) -> None:
        self.kernel_names, self.numbers = kernel_names, itertools.count(1)
        self.edges: dict[str, None] = {}
        self.reads: list[tuple[Buffer, _Box]] = []

    def connect(self, writers: Sequence[_Box], buffer: Buffer, reader: _Box, style: str = "") -> None:
        label = _label(f" {buffer.dtype}[{buffer.size}]")
        self.edges.update({f"{writer} -> {reader} [label={label}{style}];": None for writer in writers})

    def steps(self, steps: Sequence[Step], writers: Writers) -> Iterator[str]:
        for step in steps:
            box, lines, first_read = _Box("step", next(self.numbers)), source_lines(step.lines), len(self.reads)
            if len(lines) > MOST_LINES:
                lines[MOST_LINES:] = ["..."]
            heading = f"{box} [label={_label(step_title(step, self.kernel_names), *lines)}];"
            for buffer in step.reads:
                self.reads.append((buffer, box))
                self.connect(writers.get(buffer, ()), buffer, box)
            if isinstance(step, Repeat):
                yield from _cluster(str(box), "", [heading, *self._loop(step, writers, first_read)])
            elif isinstance(step, Nest):
                yield heading
                yield from self.steps(step.body.steps, writers)
            elif isinstance(step, Choose):
                yield from _cluster(str(box), "", [heading, *self._arms(step, box, writers)])
            else:
                yield heading
                for buffer in step.writes:  # a step that doesn't fill the buffer leaves earlier values in it
                    writers[buffer] = (box,) if _fills(step, buffer) else (*writers.get(buffer, ()), box)

    def _loop(self, loop: Repeat, writers: Writers, first_read: int) -> list[str]:
        """A dashed edge leads back to each step that reads what the last trip wrote."""
        before = dict(writers)
        lines = list(self.steps(loop.body.steps, writers))
        for rotation in loop.rotations:
            writers |= dict.fromkeys(rotation, tuple(box for buffer in rotation for box in writers.get(buffer, ())))
        for buffer, reader in self.reads[first_read:]:
            if buffer in before and writers[buffer] != before[buffer]:
                later = [box for box in writers[buffer] if box.kind == "step" and box.number >= reader.number]
                self.connect(later, buffer, reader, ", style=dashed, constraint=false")
        return lines

    def _arms(self, branch: Choose, box: _Box, writers: Writers) -> list[str]:
        otherwise = dict(writers)
        lines = _cluster(f"{box}_true", "true", list(self.steps(branch.if_true.steps, writers)))
        lines += _cluster(f"{box}_false", "false", list(self.steps(branch.if_false.steps, otherwise)))
        writers |= {
            buffer: tuple(dict.fromkeys(writers.get(buffer, ()) + boxes)) for buffer, boxes in otherwise.items()
        }
        return lines


def _fills(step: Step, buffer: Buffer) -> bool:
    return buffer in step.reads or not isinstance(step, Launch) or step.kernel.size >= buffer.size


def _cluster(name: str, title: str, lines: Sequence[str]) -> list[str]:
    return [f"subgraph cluster_{name} {{", f"    label={_label(title)};", *(f"    {line}" for line in lines), "}"]

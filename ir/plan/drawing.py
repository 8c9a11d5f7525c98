"""A plan as a graph: steps are boxes, and the buffers that pass between them are edges."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from fusee.ir.kernel.kernel import Kernel, points
from fusee.ir.plan.explain import source_lines, step_title
from fusee.ir.plan.steps import Buffer, Choose, Launch, Plan, Repeat, Step

MOST_LINES, MOST_CHARACTERS = 8, 100  # of source, in one box
Writers = dict[Buffer, tuple[str, ...]]  # the nodes whose values a buffer may hold


def graphviz(plan: Plan, kernel_names: Mapping[Kernel, str]) -> str:
    drawing = _Drawing(kernel_names)
    lines = ['node [shape=box, fontname="monospace", fontsize=10];', 'edge [fontname="monospace", fontsize=9];']
    writers: Writers = {buffer: (f"argument{number}",) for number, buffer in enumerate(plan.arguments)}
    lines += [f"{node} [shape=ellipse, label={_label(buffer.label)}];" for buffer, (node,) in writers.items()]
    lines += drawing.steps(plan.steps, writers)
    ends = [(f"result {number}", place.buffer) for number, place in enumerate(plan.results)]
    ends += [(f"{b.label}, written", b) for n, b in enumerate(plan.arguments) if writers[b] != (f"argument{n}",)]
    for number, (text, buffer) in enumerate(ends):
        lines.append(f"result{number} [shape=ellipse, label={_label(text)}];")
        drawing.connect(writers, buffer, f"result{number}")
    return "digraph plan {\n" + "".join(f"    {line}\n" for line in [*lines, *drawing.edges]) + "}\n"


def _label(*lines: str) -> str:
    """Quoted, with nothing in it that Graphviz would read as an escape or an entity."""
    shown = ("".join(c if c.isprintable() else " " for c in line[:MOST_CHARACTERS]) for line in lines)
    escaped = [line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in shown]
    return '"' + (escaped[0] if len(escaped) == 1 else "".join(line + "\\l" for line in escaped)) + '"'


class _Drawing:
    def __init__(self, kernel_names: Mapping[Kernel, str]) -> None:
        self.kernel_names, self.numbers = kernel_names, itertools.count(1)
        self.edges: dict[str, None] = {}
        self.reads: list[tuple[Buffer, str]] = []

    def connect(self, writers: Writers, buffer: Buffer, node: str, style: str = "") -> None:
        label = _label(f" {buffer.dtype}[{buffer.size}]")
        self.edges.update({f"{writer} -> {node} [label={label}{style}];": None for writer in writers.get(buffer, ())})

    def steps(self, steps: Sequence[Step], writers: Writers) -> Iterator[str]:
        for step in steps:
            node, lines, first_read = f"step{next(self.numbers)}", source_lines(step.lines), len(self.reads)
            lines[MOST_LINES:] = ["..."] * (len(lines) > MOST_LINES)
            box = f"{node} [label={_label(step_title(step, self.kernel_names), *lines)}];"
            for buffer in step.reads:
                self.reads.append((buffer, node))
                self.connect(writers, buffer, node)
            if isinstance(step, Repeat):
                before = dict(writers)
                yield from _cluster(node, "", [box, *self.steps(step.body, writers)])
                carried = {buffer: nodes for buffer, nodes in writers.items() if nodes != before.get(buffer, nodes)}
                for buffer, reader in self.reads[first_read:]:
                    later = [
                        w for w in carried.get(buffer, ()) if w.startswith("step") and int(w[4:]) >= int(reader[4:])
                    ]
                    self.connect({buffer: tuple(later)}, buffer, reader, ", style=dashed, constraint=false")
            elif isinstance(step, Choose):
                otherwise = dict(writers)
                sides = [*_cluster(f"{node}_true", "true", list(self.steps(step.if_true, writers)))]
                sides += _cluster(f"{node}_false", "false", list(self.steps(step.if_false, otherwise)))
                yield from _cluster(node, "", [box, *sides])
                writers |= {b: tuple(dict.fromkeys(writers.get(b, ()) + nodes)) for b, nodes in otherwise.items()}
            else:
                yield box
                for buffer in step.writes:  # a step that doesn't fill the buffer leaves earlier values in it
                    writers[buffer] = (node,) if _fills(step, buffer) else (*writers.get(buffer, ()), node)


def _fills(step: Step, buffer: Buffer) -> bool:
    return buffer in step.reads or not isinstance(step, Launch) or points(step.kernel.axes) >= buffer.size


def _cluster(name: str, title: str, lines: Sequence[str]) -> list[str]:
    return [f"subgraph cluster_{name} {{", f"    label={_label(title)};", *(f"    {line}" for line in lines), "}"]

"""A plan as text, with every kernel written out. It works after any pass. Users get `explain.py`'s summary."""

from __future__ import annotations

from collections.abc import Iterator

from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.printer import format_kernel
from fusee.ir.plan.steps import Body, Call, Choose, Launch, Nest, Place, Plan, Repeat, Step


def format_plan(plan: Plan) -> str:
    printer = _Printer()
    for buffer in plan.arguments:
        printer.name(buffer)
    lines = [*printer.body(plan.body), f"return {', '.join(map(printer.place, plan.results))}".rstrip()]
    declarations = [_declaration(name, buffer, plan) for buffer, name in printer.names.items()]
    return "\n".join([*declarations, *lines]) + "\n"


def _declaration(name: str, buffer: Buffer, plan: Plan) -> str:
    text = f"{buffer.role} {name}: {buffer.dtype.name}[{buffer.size}] on {buffer.device}"
    return f"{text}, at byte {buffer.offset} of the arena" if buffer.is_in_arena and plan.arenas else text


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Buffer, str] = {}

    def name(self, buffer: Buffer) -> str:
        if buffer not in self.names:
            is_named = buffer.label and buffer.role in ("argument", "result")
            self.names[buffer] = buffer.label if is_named else f"b{len(self.names)}"
        return self.names[buffer]

    def place(self, place: Place) -> str:
        buffer, layout = place
        if layout.is_whole((buffer.size,)):
            return self.name(buffer)
        return f"{self.name(buffer)}[shape={layout.shape} strides={layout.strides} offset={layout.offset}]"

    def body(self, body: Body, indent: str = "") -> Iterator[str]:
        for step in body.steps:
            yield from (indent + line for line in self._step(step))

    def _step(self, step: Step) -> Iterator[str]:
        match step:
            case Launch():
                yield from f"launch {format_kernel(step.kernel, self.name)}".splitlines()
            case Call():
                inputs, outputs = (", ".join(map(self.place, places)) for places in (step.inputs, step.outputs))
                yield f"call {step.describe()}: {inputs} -> {outputs}"
            case Nest():
                yield "nest:"
                yield from self.body(step.body, "  ")
            case Repeat():
                bound = f"< {self.place(step.count) if step.count else step.trips}"
                if step.condition:
                    bound = f"while {self.place(step.condition)}"
                bound += "".join(f", rotating {' '.join(map(self.name, each))}" for each in step.rotations)
                bound += ", in parallel" if step.is_parallel else ""
                yield f"repeat trip{step.counter.loop} {bound}:"
                yield from self.body(step.body, "  ")
            case Choose():
                yield f"if {self.place(step.condition)}:"
                yield from self.body(step.if_true, "  ")
                yield "else:"
                yield from self.body(step.if_false, "  ")

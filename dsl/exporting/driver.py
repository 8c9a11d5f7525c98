"""A plan's steps as C statements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.backends.c.spelling import c_type, literal, suffix
from fusee.backends.text import Writer, affine, comment
from fusee.exporting.interface import Parameter, scalar_arithmetic
from fusee.ir import dtypes
from fusee.ir.dtypes import DType
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import CallParameter
from fusee.ir.kernel.share import Immediate, Scalar
from fusee.ir.layout import NDArray, contiguous
from fusee.ir.plan.arenas import ALIGNMENT
from fusee.ir.plan.explain import source_lines
from fusee.ir.plan.interfaces import arguments_of_launch
from fusee.ir.plan.steps import Call, Launch, Nest, Place, Product, Repeat, Step
from fusee.programs.outputs import Argument, Fixed, Output, ViewOfGroup, ViewOfResult
from fusee.programs.program import Program


class Driver:
    """Writes the body of a function whose parameters are `fz_a0`, `fz_a1`, ... It returns an index into `messages`."""

    def __init__(self, program: Program, parameters: Sequence[Parameter]) -> None:
        self.program, self.plan, self.parameters = program, program.plan, parameters
        self.messages = ["success", "out of memory"]
        self.constants: list[NDArray] = []
        self.multiplies = False
        self.writer = Writer(braces=True)
        self._firsts = [group.first.position for group in program.staged.groups]
        self._addresses = {b: self._argument(position) for b, position in zip(self.plan.arguments, self._firsts)}
        self._scratch = self.plan.arenas.get("cpu", 0)

    def write(self, header: str) -> str:
        line, sites, staged = self.writer.line, self.plan.sites, self.program.staged
        copied = self._place_results()
        with self.writer.block(header):
            arithmetic = scalar_arithmetic(staged)
            for statement, raises in arithmetic.lines:
                line(statement)
                if raises:
                    self._fail_if(
                        raises, "arithmetic on a scalar argument divides by zero, overflows or has no real result"
                    )
            for number, (value, dtype) in enumerate(staged.prologue.parameters):
                self._convert(number, value, arithmetic.texts[value], dtype)
            line(f"int64_t errors[{1 + len(sites)}] = {{0}};")
            line("void *arena = 0;")
            if self._scratch:
                line(f"if (posix_memalign(&arena, {ALIGNMENT}, {self._scratch})) return 1;")
            self._steps(self.plan.body.steps)
            for position, output in copied:
                self._copy_out(position, output)
            line("free(arena);")
            if sites:
                line(f"for (int site = 0; site < {len(sites)}; site++)")
                line(f"    if (errors[1 + site]) return {len(self.messages)} + site;")
            line("return 0;")
        self.messages += [site.op.message.format("...") if site.shape is None else site.op.message for site in sites]
        return self.writer.text

    def _argument(self, position: int) -> str:
        return f"(char *){'&' if self.parameters[position].shape is None else ''}fz_a{position}"

    def _place_results(self) -> list[tuple[int, Output]]:
        """Kernels write straight into the caller's memory where they can. Returns the outputs that need a copy."""
        staged, copied = self.program.staged, []
        for position, output in enumerate(staged.outputs, len(staged.leaves)):
            if isinstance(output, ViewOfResult):
                buffer, window = self.plan.results[output.number].buffer, output.layout
                if buffer not in self._addresses and window == contiguous(window.shape) and window.size == buffer.size:
                    self._addresses[buffer] = f"(char *)fz_a{position}"
                    continue
            copied.append((position, output))
        for buffer, _ in self.plan.results:
            if buffer not in self._addresses:
                self._addresses[buffer] = f"(char *)arena + {self._scratch}"
                self._scratch += -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
        return copied

    def _fail_if(self, condition: str, message: str) -> None:
        self.writer.line(f"if ({condition}) return {len(self.messages)};")
        self.messages.append(message)

    def _convert(self, number: int, value: int, text: str, dtype: DType) -> None:
        """Makes a launch parameter of one of the prologue's values, as NumPy would."""
        staged = self.program.staged
        label = staged.leaves[staged.scalars[staged.prologue.arguments_behind([value])[0]]].label
        kind = type(staged.prologue.values[value])
        given, is_python = np.dtype(kind), kind is int
        if is_python and dtype.kind in "iu" and dtype != given:
            limits = np.iinfo(dtype)
            outside = f"{text} < {limits.min}" + f" || {text} > {limits.max}" * (dtype.itemsize < 8)
            self._fail_if(outside, f"argument {label} is out of bounds for {dtype}")
        if dtype.kind == "b":
            text, dtype = f"({text} != 0)", dtypes.U8
        elif is_python and dtype.kind == "f":
            text = f"(double){text}"
        self.writer.line(f"fz_argument p{number} = {{.i64 = 0}};")
        self.writer.line(f"p{number}.{suffix(dtype)} = ({c_type(dtype)}){text};")

    def _constant(self, value: Any) -> str:
        self.constants.append(np.asarray(value))
        return f"(char *)fz_constant{len(self.constants) - 1}"

    def _address(self, buffer: Buffer) -> str:
        if buffer.role == "constant" and buffer not in self._addresses:
            self._addresses[buffer] = self._constant(buffer.value)
        return self._addresses.get(buffer) or f"(char *)arena + {buffer.offset}"

    def _start(self, place: Place) -> str:
        offset = place.layout.offset * place.buffer.dtype.itemsize
        return self._address(place.buffer) + f" + {offset}" * bool(offset)

    def _steps(self, steps: Sequence[Step]) -> None:
        line = self.writer.line
        for step in steps:
            for text in source_lines(step.lines):
                line(comment("//", text))
            match step:
                case Launch():
                    self._launch(step)
                case Product():
                    pointers = ", ".join(f"(int64_t)({self._start(x)})" for x in (*step.inputs, *step.outputs))
                    line(f"{{ fz_link *link = {self._link(step)}; FZ_CALL(link, {pointers}); }}")
                case Nest():
                    self._nest(step)

    def _nest(self, nest: Nest) -> None:
        code, arguments = self.program.code.c_nests[nest], arguments_of_launch(nest)
        links = ", ".join(["(fz_link[]){(int64_t)fz_linked_poll, 0}", *map(self._link, code.calls)])
        words = ["(int64_t)links", *(f"(int64_t)({self._address(buffer)})" for buffer in arguments.buffers)]
        words += [*map(_word, arguments.scalars), "(int64_t)errors"]
        with self.writer.block(""):
            self.writer.line(f"fz_link *links[] = {{{links}}};")
            self.writer.line(f"if ({code.name}((int64_t[]){{{', '.join(words)}}})) return free(arena), 1;")

    def _link(self, step: Launch | Call | Repeat) -> str:
        if isinstance(step, Repeat):
            return "(fz_link[]){(int64_t)fz_linked_loop, 0}"
        if isinstance(step, Launch):
            return f"(fz_link[]){{(int64_t)fz_linked_kernel, (int64_t){self.program.code.names[step.binding.kernel]}}}"
        self.multiplies = True
        a, b, dtype = step.inputs[0].layout, step.inputs[1].layout, step.outputs[0].buffer.dtype
        batch = [n for axis in zip(a.shape[:-2], a.strides, b.strides) for n in axis] or [1, 0, 0]
        sizes = [dtype.itemsize, a.shape[-2], b.shape[-1], a.shape[-1], *a.strides[-2:], *b.strides[-2:]]
        words = ", ".join(map(str, [*sizes, len(batch) // 3, *batch]))
        return (
            f"(fz_link[]){{(int64_t)fz_linked_matmul, (int64_t)fz_multiply_{suffix(np.finfo(dtype).dtype)}, {words}}}"
        )

    def _launch(self, step: Launch) -> None:
        kernel, buffers, scalars, extents = step.binding
        code = self.program.code.c[kernel]
        words = [f"(int64_t){code.name}", *map(str, code.tiling.tasks(extents))]
        words += [f"(int64_t)({self._address(buffer)})" for buffer in buffers]
        words += map(_word, scalars)
        if kernel.has_checks:
            words.append("(int64_t)errors")
        self.writer.line(f"{{ fz_kernel((int64_t[]){{{', '.join(words)}}}); }}")  # the block frees the array's stack

    def _copy_out(self, position: int, output: Output) -> None:
        """For a result that is a view, an argument or a constant."""
        target = self.parameters[position]
        layout = contiguous(target.shape or ())
        match output:
            case ViewOfResult():
                source, layout = self._start(self.plan.results[output.number]), output.layout
            case ViewOfGroup():
                source, layout = self._argument(self._firsts[output.number]), output.layout
            case Argument():
                source = self._argument(output.position)
            case Fixed():
                source = self._constant(output.value)
        size, axes = target.dtype.itemsize, [f"i{axis}" for axis in range(len(layout.shape))]
        loops = "".join(f"for (int64_t {i} = 0; {i} < {extent}; {i}++) " for i, extent in zip(axes, layout.shape))
        to, at = (affine([*zip(axes, x.strides)], x.offset) for x in (contiguous(layout.shape), layout))
        copy = f"memcpy((char *)fz_a{position} + ({to}) * {size}, {source} + (int64_t)({at}) * {size}, {size});"
        self.writer.line(loops + copy)


def _word(scalar: Scalar) -> str:
    if isinstance(scalar, Immediate):
        return literal(scalar.word)
    assert isinstance(scalar, CallParameter), "every loop is in a nest"
    return f"p{scalar.number}.i64"

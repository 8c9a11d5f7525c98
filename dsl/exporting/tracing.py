"""Traces a function for C. Every leaf of its arguments is a parameter, and the rest of its state is frozen."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from fusee import modes
from fusee.arrays import Array
from fusee.calling.jitted import Jitted, _Method, jit
from fusee.exporting import interface
from fusee.frontend.state.mirrors import Mirrors
from fusee.frontend.state.reads import Role, Source, untraced
from fusee.ir import dtypes
from fusee.ir.errors import FuseeError
from fusee.programs.attempts import History
from fusee.programs.inputs import Inputs
from fusee.programs.program import Program
from fusee.programs.staging import stage
from fusee.tracing.operands import check_plain
from fusee.values import trees
from fusee.values.array_base import ArrayBase, adopt
from fusee.values.structures import Static, paths


def traced(fn: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Program, list[Any]]:
    """With the leaves that it was traced for: arrays in C order that don't overlap, whatever the examples are like."""
    if isinstance(fn, _Method):
        return traced(fn.__func__, (fn.__self__, *args))
    with modes.changed(trace=None, exports=True):
        call = _Call(fn if isinstance(fn, Jitted) else jit(fn), args)
        return _with_scalars_in_c(call), call.leaves


def _like(leaf: Any) -> Any:
    if type(leaf) in (int, float) or isinstance(leaf, np.generic):
        return leaf
    check_plain(leaf)
    array = leaf if isinstance(leaf, (np.ndarray, ArrayBase)) else adopt(Array, leaf)
    return np.empty(array.shape, dtypes.supported(array.dtype))


class _Call:
    def __init__(self, jitted: Jitted, args: tuple[Any, ...]) -> None:
        self.callee, self.sources = jitted._callee, jitted._callee.positional(args)
        self.settings = jitted._settings._replace(device=None, backend="c", donate_argnums=(), freezes_state=True)
        flattener = trees.Flattener()
        self.structure = flattener.flatten(
            tuple(Static(x.value) if x.role is Role.STATIC else x.value for x in self.sources)
        )
        self.leaves = list(map(_like, flattener.leaves))
        self.labels = [path for x, tree in zip(self.sources, self.structure.children) for path in paths(tree, x.label)]

    def program(self, in_kernels: Collection[int]) -> Program:
        """The scalars at those positions are inputs of the kernels."""
        staged = stage(functools.partial(self._bind, in_kernels), self.settings, History(), Array)
        if staged.error:
            raise staged.error
        return Program(staged, self.settings, modes.current.get(), Array)

    def _bind(
        self, in_kernels: Collection[int], mirrors: Mirrors, inputs: Inputs
    ) -> tuple[Any, Sequence[Any], dict[str, Any]]:
        stand_ins: list[Any] = []
        for position, (leaf, label) in enumerate(zip(self.leaves, self.labels)):
            source = Source("None", leaf, label, Role.ARGUMENT)
            if position in in_kernels:
                stand_ins.append(inputs.array(source._replace(value=np.zeros((), type(leaf))), type(leaf)))
            else:
                stand_ins.append(inputs.stand_in(source))
        args = untraced(trees.unflatten, self.structure, iter(stand_ins))
        frozen = [mirrors.reads.fixed(value, source.label, Role.STATIC) for value, source in zip(args, self.sources)]
        return self.callee.mirror(mirrors), list(map(mirrors.imported, frozen)), {}


def _with_scalars_in_c(call: _Call) -> Program:
    """A scalar argument whose Python arithmetic C can't replay is traced again as an input of the kernels."""
    program, in_kernels = call.program(()), set[int]()
    while refused := interface.scalar_arithmetic(staged := program.staged).refused:
        in_kernels |= {staged.scalars[number] for number in refused}
        try:
            program = call.program(in_kernels)
        except FuseeError as error:  # the first trace passed, so it comes from those scalars
            raise interface.value_needed([call.labels[n] for n in sorted(in_kernels)], error.line) from None
        if needed := staged.prologue.specialised_arguments():  # as in a message, where tracing raises nothing
            raise interface.value_needed([call.labels[staged.scalars[n]] for n in needed])
    return program

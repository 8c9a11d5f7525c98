"""Works out a kernel's addresses at some of its points, apart from the index algebra's proofs, to check them.

The points favour where faults show: the ends of each range, and both sides of each guard's edge.
A dynamic offset takes values from its stated range, whatever it is computed from.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.ir.index import Atom, Div, Index, Mod
from fusee.ir.kernel.expr import Apply, Branch, Const, Dynamic, Expr, Guard, index_of
from fusee.ir.kernel.kernel import Access, Kernel, Store, operands
from fusee.ir.layout import NDArray
from fusee.ir.sizes import example

POINTS = 512


class Sample:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self._random = kernel, np.random.default_rng(0)
        self._guards = [index_of(expr.args[0]) for expr in kernel.exprs if isinstance(expr, Guard)]
        self._values: dict[Atom, NDArray] = {}
        self._exists = self._existing_points()
        self._computed = self._where_computed()

    def addresses(self, access: Access) -> NDArray:
        """At those of the points where the access happens."""
        return self._index(index_of(access.address))[self._happens(access)]

    def meet_across_iterations(self, a: Access, b: Access) -> bool:
        """Whether two iterations of one launch reach the same element, one by each access."""
        first, second = np.nonzero(self.addresses(a)[:, None] == self.addresses(b))
        first, second = np.flatnonzero(self._happens(a))[first], np.flatnonzero(self._happens(b))[second]
        is_one_launch, is_one_iteration = np.ones((2, len(first)), bool)
        for atom, values in self._values.items():
            if isinstance(atom, Dynamic) and not atom.expr.axes:
                is_one_launch &= values[first] == values[second]
        moved = a.address.axes | b.address.axes  # an access that no reduced axis moves is made once
        for values in (self._atom(axis) for axis in self.kernel.axes if not axis.reduced or moved & axis.bit):
            is_one_iteration &= values[first] == values[second]
        return bool(np.any(is_one_launch & ~is_one_iteration))

    def _happens(self, access: Access) -> NDArray:
        if not isinstance(access, Store):
            return self._computed[access]
        return self._condition(access.mask) if access.mask and self.kernel.shifts else self._exists

    def _existing_points(self) -> NDArray:
        if not (split := self.kernel.split):
            return np.ones(POINTS, bool)
        total = split.total.value if isinstance(split.total, Const) else self._index(index_of(split.total))
        position = self._atom(split.part) * example(split.axis.extent) + self._atom(split.axis)
        return position < (1 if split.length else total)

    def _where_computed(self) -> dict[Expr, NDArray]:
        computed = dict.fromkeys(operands(self.kernel.effects), self._exists)
        for expr in reversed(self.kernel.exprs):
            needs = [computed[expr]] * len(expr.args)
            if isinstance(expr, Branch):
                taken = self._condition(expr.args[0])
                needs[1:] = computed[expr] & taken, computed[expr] & ~taken
            for arg, need in zip(expr.args, needs):
                computed[arg] = computed.get(arg, False) | need
        return computed

    def _condition(self, expr: Expr) -> NDArray:
        if isinstance(expr, Guard):
            return self._index(index_of(expr.args[0])) >= 0
        assert isinstance(expr, Apply) and expr.function == "bitwise_and", "a branch tests only guards"
        return self._condition(expr.args[0]) & self._condition(expr.args[1])

    def _index(self, index: Index) -> Any:
        return sum(
            (example(scale) * self._atom(atom) for atom, scale in index.terms), np.full(POINTS, example(index.offset))
        )

    def _atom(self, atom: Atom) -> NDArray:
        if isinstance(atom, Div):
            return self._index(atom.operand) // example(atom.divisor)
        if isinstance(atom, Mod):
            return self._index(atom.operand) % example(atom.divisor)
        if atom in self.kernel.limits:  # only the first step is sure to be in range
            return np.zeros(POINTS, int)
        if atom not in self._values:
            lo, hi = example(atom.lo), example(atom.hi)
            crossing = [(example(guard.offset), example(guard.stride(atom))) for guard in self._guards]
            edges = [-offset // stride for offset, stride in crossing if stride]
            near = [middle + step for middle in (lo, hi, *edges) for step in (-1, 0, 1)]
            anywhere = self._random.integers(lo, hi + 1, 3)
            self._values[atom] = self._random.choice(np.clip([*near, *anywhere], lo, hi), POINTS)
        return self._values[atom]

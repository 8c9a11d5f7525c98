"""A kernel as text."""

from collections.abc import Callable, Iterator
from typing import assert_never

from fusee.ir.index import Atom, Div, Index, Mod
from fusee.ir.kernel import expr as exprs
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import Dynamic, Expr
from fusee.ir.kernel.kernel import Check, Effect, Kernel


def format_kernel(kernel: Kernel, name_of: Callable[[Buffer], str] = repr) -> str:
    return "\n".join(_Printer(name_of).lines(kernel))


class _Printer:
    def __init__(self, name_of: Callable[[Buffer], str]) -> None:
        self.name_of = name_of
        self.names: dict[Expr, str] = {}

    def lines(self, kernel: Kernel) -> Iterator[str]:
        loops = [
            f"{a} < argument{kernel.limits[a]}" if a in kernel.limits else f"{a} < {a.extent}" for a in kernel.axes
        ]
        header = f"for {', '.join(loops)}" if loops else "once"
        if split := kernel.split:
            total = self.name_of(split.length) if split.length else self._formula(split.total)
            header += f", if {split.axis.extent} * {split.part} + {split.axis} < {total}"
        yield header + ":"
        for expr in kernel.exprs:
            if not isinstance(expr, exprs.Leaf | exprs.IndexValue):
                formula = self._formula(expr)
                self.names[expr] = f"v{len(self.names)}"
                yield f"  {self.names[expr]}: {expr.dtype.name} = {formula}"
        yield from (f"  {self._effect(effect)}" for effect in kernel.effects)

    def _text(self, expr: Expr) -> str:
        return self.names.get(expr) or self._formula(expr)

    def _formula(self, expr: Expr) -> str:
        args = [self._text(arg) for arg in expr.args]
        match expr:
            case exprs.Const():
                return str(expr.value)
            case exprs.Parameter(source=source):
                return f"trip{source.loop}" if isinstance(source, exprs.LoopCounter) else f"parameter{source.number}"
            case exprs.Argument():
                return f"argument{expr.number}"
            case exprs.Variable():
                return expr.name
            case exprs.Coordinate():
                return str(expr.axis)
            case exprs.IndexValue():
                return self._index(expr.index)
            case exprs.Load():
                return f"{self.name_of(expr.buffer)}[{args[0]}]"
            case exprs.Guard():
                return f"{args[0]} >= 0"
            case exprs.Branch():
                return f"{args[1]} if {args[0]} else {args[2]}"
            case exprs.Reduce() | exprs.Scan():
                return f"{type(expr).__name__.lower()} {expr.combine}({args[0]})"
            case exprs.Inner():
                name = "dot" if isinstance(expr, exprs.Dot) else f"total {expr.combine}"
                return f"{name}({', '.join(args)}) over {expr.axis} < {expr.axis.extent}"
            case exprs.Cast() | exprs.Bitcast() | exprs.Peak() | exprs.Joined():
                return f"{type(expr).__name__.lower()}({', '.join(args)})"
            case exprs.Shifted():
                return f"shifted({args[0]}) by {expr.steps}"
            case exprs.Apply():
                return f"{expr.function}({', '.join(args)})"
            case exprs.Affine():
                return _sum(list(zip(args, expr.scales)), expr.offset)
            case exprs.Division():
                return f"{args[0]} {'%' if expr.is_remainder else '//'} {expr.divisor}"
            case _:
                assert_never(expr)

    def _index(self, index: Index) -> str:
        return _sum([(self._atom(atom), scale) for atom, scale in index.terms], index.offset)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, (Div, Mod)):
            return f"(({self._index(atom.operand)}) {'%' if isinstance(atom, Mod) else '//'} {atom.divisor})"
        return self._text(atom.expr) if isinstance(atom, Dynamic) else str(atom)

    def _effect(self, effect: Effect) -> str:
        if isinstance(effect, Check):
            site, condition, report = map(self._text, effect)
            return f"check {condition}, or report {report} at site {site}"
        place = f"{self.name_of(effect.buffer)}[{self._text(effect.address)}]"
        text = f"{place} {effect.combine or ''}= {self._text(effect.value)}"
        return f"{text} if {self._text(effect.mask)}" if effect.mask else text


def _sum(terms: list[tuple[str, int]], offset: int) -> str:
    parts = [name if scale == 1 else f"{scale} * {name}" for name, scale in terms]
    return " + ".join([*parts, str(offset)] if offset or not parts else parts)

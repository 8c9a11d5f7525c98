"""Compares a program on a backend with plain NumPy, and shrinks it if they differ."""

import ast
import contextlib
import copy
import functools
import itertools
import time
import traceback
import warnings
import zlib
from typing import NamedTuple

import numpy as np
from fuzz.exactness import Ambiguous, data, difference, expected, load, state_of
from threads import eager_threads

import fusee

CUBIN = "cubin"  # in place of a backend: compile for a GPU, and run nothing


class Fault(NamedTuple):
    kind: str  # a smaller program must fail in the same way
    detail: str


def _sharing(values):
    return [np.shares_memory(a, b) for a, b in itertools.combinations(values, 2)]


def _crash(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    return Fault(f"{type(error).__name__} in {place.name}", "".join(traceback.format_exception(error, limit=-4)))


def _compare(compiled, args, want, backend, is_nest):
    try:
        if backend == CUBIN:
            if not isinstance(want, Exception):
                compiled.lower(*args).compile()
            return None
        got = [*compiled(*args), *args, *state_of(compiled.__wrapped__)]
        got = [np.asarray(x) for x in got]  # a GPU call raises when its results are read
        fusee.synchronize()
    except Exception as error:
        with contextlib.suppress(IndexError, ValueError, AssertionError):
            fusee.synchronize()  # so that the next program doesn't hear of it
        if isinstance(error, fusee.UnsupportedError) and "may change an array that is used later" in str(error):
            return None
        if not (isinstance(want, Exception) and isinstance(error, _public(type(want)))):
            return _crash(error)
        is_other = is_nest and type(want) in (IndexError, AssertionError, ValueError) and str(want) not in str(error)
        return Fault("another failure", f"{error}, not {want}") if is_other else None
    if isinstance(want, Exception):
        return Fault("no exception", repr(want))
    for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if how := difference(ours, theirs):
            return Fault("wrong value", f"number {number} of the results and arguments has {how}")
    if backend != "triton" and _sharing(got) != _sharing(want):  # a GPU's results are read as copies
        return Fault("shared memory", f"{_sharing(got)}, not {_sharing(want)}")
    return None


def _public(kind):
    return next(base for base in kind.__mro__ if not base.__module__.startswith("numpy._"))


def _data_on(device, shape, *rest):
    return fusee.device_put(data(shape, *rest), device) if shape else data(shape, *rest)


def find_fault(source, backend):
    """Calls the program twice, with other numbers the second time. Raises Ambiguous if it can't be judged."""
    # Shrinking leaves `arguments` alone, so the choices that are made from it last.
    choices = zlib.crc32(ast.unparse(ast.parse(source).body[0]).encode())
    place = functools.partial(_data_on, "cuda" if backend == "triton" else "cpu")
    uses_arrays = backend != CUBIN and choices % 4 < (2 if backend == "triton" else 1)
    f, arguments = load(source, data=place if uses_arrays else data)
    compiled = fusee.jit(f, backend="triton" if backend == CUBIN else backend)
    wanted = [expected(source)]
    with contextlib.suppress(Ambiguous):
        wanted += [want for want in [expected(source, 1)] if not isinstance(want, Exception) and backend != CUBIN]
    mode = fusee.deterministic() if choices % 3 == 0 else contextlib.nullcontext()  # a GPU then scatters in another way
    how = ", as fusee.Arrays" * uses_arrays + ", under deterministic()" * (choices % 3 == 0)
    is_nest = "flow." in source or "class Box" in source
    threads = eager_threads(shuffled=choices % 5 < 2) if is_nest and choices % 5 else contextlib.nullcontext()
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), mode, threads:
        for seed, want in enumerate(wanted):
            if fault := _compare(compiled, arguments(seed), want, backend, is_nest):
                return fault._replace(detail=f"with arguments({seed}){how}: {fault.detail}")
    return None


def _edits(tree):
    """For each way to make `f` smaller: a list or a node within it, the place there, and the replacement."""
    nodes = list(ast.walk(tree.body[1]))
    returned = getattr(tree.body[1].body[-1].value, "elts", [])
    yield from ((returned, slice(n, n + 1), []) for n in range(len(returned)))
    for node in nodes:
        if getattr(node, "orelse", None) and isinstance(node, ast.stmt):
            yield node.orelse, slice(None), []
        if isinstance(node, (ast.FunctionDef, ast.For, ast.While, ast.If)):
            for n, statement in reversed(list(enumerate(node.body))):
                if not isinstance(statement, ast.Return) and len(node.body) > 1:
                    yield node.body, slice(n, n + 1), []
    for node in nodes:
        for field, value in ast.iter_fields(node):
            for n, child in enumerate(value) if isinstance(value, list) else [(None, value)]:
                if isinstance(child, (ast.Call, ast.BinOp, ast.Subscript, ast.BoolOp, ast.IfExp)) and field not in (
                    "targets",
                    "target",
                ):
                    if "* 4" in ast.unparse(child) and "rint" in ast.unparse(node):
                        continue  # the rounding is what makes the function under it exact
                    inner = [*ast.iter_child_nodes(child), getattr(getattr(child, "func", None), "value", None)]
                    for part in inner:
                        if (
                            isinstance(part, (ast.Call, ast.BinOp, ast.Subscript, ast.Name))
                            and ast.unparse(part) != "np"
                        ):
                            yield (vars(node), field, part) if n is None else (value, n, part)
    names = [target for line in tree.body[1].body if isinstance(line, ast.Assign) for target in line.targets]
    for name in names if len(returned) == 1 else ():
        if isinstance(name, ast.Name) and name.id < ast.unparse(returned[0]):
            yield returned, 0, name


def shrink(source, backend, fault, seconds=60):
    """Removes statements, results and parts of expressions for as long as the same kind of fault remains."""
    tree, deadline, tried = ast.parse(source), time.monotonic() + seconds, set()
    number, since_progress = 0, 0
    while time.monotonic() < deadline:
        smaller = copy.deepcopy(tree)
        edits = list(_edits(smaller))
        if since_progress >= len(edits):
            break
        container, place, replacement = edits[number % len(edits)]
        container[place] = replacement
        text, found = ast.unparse(smaller), None
        with contextlib.suppress(Ambiguous, ValueError, SyntaxError):  # it may be no program, or return no arrays
            if text not in tried and type(expected(text)) is type(expected(source)):
                found = find_fault(text, backend)
        tried.add(text)
        if found and found.kind == fault.kind:
            tree, fault, since_progress = smaller, found, 0
        else:
            number, since_progress = number + 1, since_progress + 1
    return ast.unparse(tree), fault

"""Runs a program in NumPy, and refuses it unless it has just one right answer, to the bit.

A sum may be taken in any order, so it is allowed only where every order is exact. The same goes for
whatever else NumPy leaves open: the larger of two zeros, a float that an integer can't hold, and so on.
"""

import ast
import itertools
import linecache
import operator
import warnings
from types import SimpleNamespace

import numpy as np

import fusee

_numbers = itertools.cycle(range(100))


class Ambiguous(Exception):
    """The program has more than one right answer."""


def data(shape, dtype, seed, kind="small"):
    """Small halves or whole numbers, which add up exactly. Kind "edge" mixes in special values, and kind
    "whole" is positive."""
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind == "c":
        parts = [data(shape, f"f{dtype.itemsize // 2}", seed + 100 * n, kind) for n in (1, 2)]
        return np.stack(parts, -1).view(dtype).reshape(shape).copy()
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.6)
    if kind == "whole":
        return rng.integers(1, 10, shape).astype(dtype)
    values = np.array(rng.integers(0 if dtype.kind == "u" else -6, 7, shape) / (2 if dtype.kind == "f" else 1), dtype)
    if kind == "edge":
        if dtype.kind == "f":
            info = np.finfo(dtype)
            edges = [np.nan, np.inf, -np.inf, -0.0, *[info.max, info.smallest_subnormal, 0.1] * (seed % 4 == 0)]
        else:
            info = np.iinfo(dtype)
            edges = [info.min, info.max, info.max // 2 + 1, info.bits]
        chosen = rng.random(shape) < min(0.25, 6 / max(values.size, 1))
        values[chosen] = rng.choice(np.array(edges, dtype), chosen.sum())
    return values


def _require(condition):
    if not condition:
        raise Ambiguous


def _finite_parts(x):
    x = np.asarray(x)
    parts = np.concatenate([x.real.ravel(), x.imag.ravel()] if x.dtype.kind == "c" else [x.ravel()]).astype(float)
    return parts[np.isfinite(parts)]


def _grain(x):
    """A power of two that every finite element is a multiple of."""
    parts = _finite_parts(x)
    for grain in (1, 1 / 2, 1 / 4, 1 / 16, 1 / 256):
        if not np.any(np.rint(parts / grain) != parts / grain):
            return grain
    raise Ambiguous


def _magnitude(x):
    return np.nan_to_num(np.abs(np.asarray(x)).astype(float), nan=0, posinf=0)


def _holds(dtype, magnitude, grain):
    _require(np.max(magnitude, initial=0) / grain < 2 ** np.finfo(dtype).nmant)


def _adding(function):
    def checked(x, axis=None, **options):
        result = function(x, axis, **options)
        if result.dtype.kind in "fc":
            _require(np.asarray(x).dtype.kind != "c" or np.isfinite(x).all())
            _holds(result.dtype, np.sum(_magnitude(x), axis), _grain(x))
        return result

    return checked


def _multiplying(function):
    def checked(x, *rest, **options):
        _require(x.dtype.kind != "c")
        _require(x.dtype.kind != "f" or np.isin(np.abs(_finite_parts(x)), (0, 1)).all())
        return function(x, *rest, **options)

    return checked


def _has_one_zero(*operands):
    signs = set()
    for x in map(np.asarray, operands):
        _require(x.dtype.kind != "c" or np.isfinite(x).all())
        if x.dtype.kind in "fc":
            signs.update(np.unique(np.signbit(_finite_parts(x[x == 0] if x.dtype.kind == "f" else 0))))
        elif not x.all():
            signs.add(False)
    _require(len(signs) < 2)
    if any(np.iscomplexobj(x) for x in operands):  # equal numbers can differ in the sign of a zero part
        values = np.concatenate([np.ravel(x) for x in operands]).astype(complex)
        _require(len(np.unique(values)) == len(np.unique(values.view("V16"))))


def _choosing(function, operands):
    def checked(*args, **options):
        _has_one_zero(*args[:operands])
        return function(*args, **options)

    return checked


def _product(function):
    """NumPy's complex products and matrix products may use fused multiply-adds."""

    def checked(a, b):
        result = function(a, b)
        if result.dtype.kind in ("fc" if function is np.matmul else "c"):
            _require(np.isfinite(a).all() and np.isfinite(b).all())
            _holds(result.dtype, function(_magnitude(a), _magnitude(b)), _grain(a) * _grain(b))
        if function is np.matmul and result.dtype.kind == "c":  # the sign of a zero depends on the BLAS's order
            parts = _finite_parts(result)
            _require(not np.signbit(parts[parts == 0]).any())
        return result

    return checked


def _rounded_later(function):
    """Programs use these only in `np.rint(function(x) * 4)`, which hides the last bits unless it is near a tie."""

    def checked(x):
        result = function(x)
        scaled = _finite_parts(result) * 4
        _require(result.itemsize > 2 and np.all(np.abs(scaled) < 1000) and np.all(np.abs(scaled % 1 - 0.5) > 2e-3))
        return result

    return checked


def _converts(x, dtype):
    x = np.asarray(x).real
    if x.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
        info, x = np.iinfo(dtype), x.astype(float)
        _require(np.all((x > info.min - 1) & (x < info.max)))


def _astype(x, dtype):
    _converts(x, dtype)
    return np.astype(x, dtype)


def _detached(value):
    if isinstance(value, tuple):
        return tuple(map(_detached, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _assign(target, key, value):
    if isinstance(target, (list, dict)):
        return operator.setitem(target, key, value)
    _converts(value, target.dtype)
    return operator.setitem(target, _detached(key), _detached(value))


def _update(target, key, operation, value):
    in_place = {"Add": operator.iadd, "Sub": operator.isub, "Mult": operator.imul}[operation]
    _assign(target, key, in_place(target[key], value))


class _Ufunc:
    def __init__(self, ufunc, call):
        self.ufunc, self.call = ufunc, call

    def __call__(self, *args, **options):
        return self.call(*args, **options)

    def at(self, target, key, value):
        if target.dtype.kind in "fc" and self.ufunc is np.add:
            total = np.array(_magnitude(target))
            np.add.at(total, key, _magnitude(value))
            _holds(target.dtype, total, min(_grain(target), _grain(value)))
        elif target.dtype.kind in "fc":
            _require(self.ufunc is not np.multiply)
            _has_one_zero(target, value)
        self.ufunc.at(target, _detached(key), _detached(value))


_NUMPY = SimpleNamespace(**vars(np))
vars(_NUMPY).update(
    {name: _adding(getattr(np, name)) for name in ("sum", "mean", "cumsum")},
    **{name: _multiplying(getattr(np, name)) for name in ("prod", "cumprod")},
    **{name: _choosing(getattr(np, name), 1) for name in ("max", "min")},
    **{name: _Ufunc(getattr(np, name), _choosing(getattr(np, name), 2)) for name in ("maximum", "minimum")},
    **{name: _rounded_later(getattr(np, name)) for name in ("sin", "cos", "tanh", "exp", "arctan")},
    add=_Ufunc(np.add, np.add),
    multiply=_Ufunc(np.multiply, _product(np.multiply)),
    matmul=_product(np.matmul),
    astype=_astype,
)


def _types(values):
    return [(np.shape(x), np.asarray(x).dtype) for x in values]


def _cond(pred, true_fun, false_fun, *operands):
    """Tracing meets both branches."""
    results = [fusee.cond(side, true_fun, false_fun, *operands) for side in (False, True)]
    _require(_types(results[0]) == _types(results[1]))
    return results[bool(pred)]


def _keeping_types(body, carry_of=lambda result: result):
    def checked(*args):
        result = body(*args)
        _require(_types(carry_of(result)) == _types(next(x for x in args if isinstance(x, tuple))))
        return result

    return checked


def _fori_loop(lower, upper, body, init):
    fusee.fori_loop(lower, lower + 1, _keeping_types(body), init)  # it is traced even if it never runs
    return fusee.fori_loop(lower, upper, _keeping_types(body), init)


def _ending_loop(proceed, body, init, most=100):
    trips = iter(range(most, -1, -1))
    return fusee.while_loop(lambda carry: _require(next(trips)) or proceed(carry), body, init)


def _while_loop(proceed, body, init):
    fusee.fori_loop(0, 1, lambda _, carry: _keeping_types(body)(carry), init)
    return _ending_loop(proceed, _keeping_types(body), init, 12)


def _scan(body, init, rows, **options):
    _require(0 < len(rows) < 40)
    return fusee.scan(_keeping_types(body, lambda result: result[0]), init, rows, **options)


_FUSEE = SimpleNamespace(
    cond=_cond, fori_loop=_fori_loop, while_loop=_while_loop, scan=_scan, device_assert=fusee.device_assert
)
# For bodies that write to outer arrays, and so can't be given a trial run.
_FLOW = SimpleNamespace(cond=fusee.cond, fori_loop=fusee.fori_loop, while_loop=_ending_loop, scan=fusee.scan)


class _CheckedAssignments(ast.NodeTransformer):
    def visit_Assign(self, node):
        if not isinstance(target := node.targets[0], ast.Subscript):
            return node
        key = ast.Subscript(ast.Name("keys", ast.Load()), target.slice, ast.Load())
        return ast.Expr(ast.Call(ast.Name("assign", ast.Load()), [target.value, key, node.value], []))

    def visit_While(self, node):
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(ast.Call(ast.Name("tick", ast.Load()), [], [])))
        return node

    def visit_AugAssign(self, node):
        if not isinstance(target := node.target, ast.Subscript):
            return node
        key = ast.Subscript(ast.Name("keys", ast.Load()), target.slice, ast.Load())
        operands = [target.value, key, ast.Constant(type(node.op).__name__), node.value]
        return ast.Expr(ast.Call(ast.Name("update", ast.Load()), operands, []))


def load(source, **names):
    """The program's `f`, and `arguments`, which makes them from a seed."""
    namespace = {
        "np": np,
        "fusee": fusee,
        "flow": fusee,
        "data": data,
        "itertools": itertools,
        "__name__": "program",
        **names,
    }
    file = f"<program {next(_numbers)}>" if isinstance(source, str) else "<program>"
    if isinstance(source, str):  # so that the front end can read it
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), namespace)
    return namespace["f"], namespace["arguments"]


def state_of(f):
    return f.__globals__.get("observed", tuple)()


def run_plainly(f, args):
    """The results, the arguments and the state, or the exception."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), fusee.disable_jit():
        try:
            return [*f(*args), *args, *state_of(f)]
        except Exception as error:
            return error


def run_checked(source, seed=0, **names):
    tree = ast.fix_missing_locations(_CheckedAssignments().visit(ast.parse(source)))
    fuel = itertools.count(20_000, -1)
    f, arguments = load(
        tree,
        tick=lambda: _require(next(fuel) > 0),
        np=_NUMPY,
        fusee=_FUSEE,
        flow=_FLOW,
        assign=_assign,
        update=_update,
        keys=np.s_,
        **names,
    )
    return run_plainly(f, arguments(seed))


def difference(got, want):
    """How two arrays differ, or None. NaNs are all alike, and zeros are not."""
    got, want = np.asarray(got), np.asarray(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    if want.dtype.kind == "c":
        return difference(got.real, want.real) or difference(got.imag, want.imag)
    wrong = got != want
    if want.dtype.kind == "f":
        wrong = (wrong | (np.signbit(got) != np.signbit(want))) & ~(np.isnan(got) & np.isnan(want))
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        return f"{got[first]}, not {want[first]}, at {first} and {wrong.sum() - 1} more of {want.shape}"
    return None


def expected(source, seed=0):
    """What NumPy gives or raises. Raises Ambiguous if something else would be as right."""
    f, arguments = load(source)
    checked = run_checked(source, seed)
    _require(not isinstance(checked, Ambiguous))
    plain = run_plainly(f, arguments(seed))
    if isinstance(checked, Exception) or isinstance(plain, Exception):
        _require(type(checked) is type(plain) and type(plain) not in (NameError, AttributeError))
    else:  # NumPy's own handling of overlap and of repeated indices depends on strides
        _require(not any(map(difference, checked, plain)))
    return plain

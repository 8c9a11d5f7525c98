"""Random numbers as pure functions of a key, with JAX's signatures.

Each element is a hash of the key and of its own position, so a draw is elementwise code that fuses
into its consumer. docs/random.md defines every stream, and none may ever change.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from fusee import modes
from fusee.arrays import eager
from fusee.calling.jitted import jit
from fusee.functions.creation import iota
from fusee.functions.shapes import axis_of, shape_of
from fusee.ir import dtypes
from fusee.ir.dtypes import F32, F64, I32, I64, U32, U64, DType
from fusee.ir.errors import ShapeError
from fusee.ir.layout import Shape
from fusee.namespaces.threefry import Words, encrypt
from fusee.runtime.foreign import is_foreign
from fusee.tracing.context import active_trace
from fusee.tracing.operands import broadcast_shape, converted, lift
from fusee.tracing.scalars import answer, is_number, replayed

__all__ = [
    "PRNGKey",
    "bernoulli",
    "bits",
    "categorical",
    "choice",
    "exponential",
    "fold_in",
    "gumbel",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]

Arguments = ParamSpec("Arguments")
ShapeLike: TypeAlias = int | Sequence[int]

# Xored into the key, so that each use of it has a stream of its own. They are hexadecimal digits of pi.
_SPLIT, _FOLD_IN, _EXTRA_DIGITS = 0xA4093822_299F31D0, 0x082EFA98_EC4E6C89, 0x452821E6_38D01377
_WORD = 2**32 - 1


def _anywhere(function: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """Outside jit, NumPy runs `function` on the host, and a GPU runs it as one jitted call."""
    compiled = jit(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if active_trace():
            return function(*args, **kwargs)
        places = {eager.as_array(x).device for x in (*args, *kwargs.values()) if is_foreign(x)}
        if places - {"cpu"}:
            with modes.changed(jit_disabled=False):
                return compiled(*args, **kwargs)
        with np.errstate(all="ignore"):
            result = function(*args, **kwargs)
        return eager.wrapped(result, "cpu") if places else result

    return call


def _array(value: Any, dtype: DType | None = None) -> Any:
    if not active_trace():
        return np.asarray(eager.as_array(value) if is_foreign(value) else value, dtype)
    return lift(value) if dtype is None else converted(value, dtype)


def _range(length: int) -> Any:
    return iota(length) if active_trace() else np.arange(length)


def chosen_dtype(dtype: Any, default: DType, kinds: str) -> DType:
    chosen = default if dtype is None else dtypes.supported(np.dtype(dtype))
    if dtypes.kind(chosen) not in kinds:
        wanted = {"f": "a float", "u": "an unsigned integer", "iu": "an integer"}[kinds]
        raise ValueError(f"dtype must be {wanted} type, not {chosen}")
    return chosen


def covering(shape: ShapeLike | None, **parameters: Shape) -> Shape:
    """The result's shape, which each parameter must broadcast to so that no two elements share a draw."""
    result = broadcast_shape((), *parameters.values()) if shape is None else shape_of(shape)
    for name, own in parameters.items():
        if len(own) > len(result) or any(n not in (1, m) for n, m in zip(own[::-1], result[::-1])):
            raise ShapeError(f"{name} has shape {own}, which doesn't broadcast to shape={result}. Pass the full shape.")
    return result


def _integers(value: Any, name: str) -> Any:
    """A number as it is, since a Python int may fit no dtype, and anything else as an array."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    array = _array(value)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be an integer, not {array.dtype}")
    return value if is_number(value) else array


def _shape(value: Any) -> Shape:
    return () if is_number(value) else value.shape


def _wrapped_to_64_bits(number: Any) -> np.uint64:
    if not -(2**63) <= int(number) < 2**64:
        raise OverflowError(f"{number} doesn't fit in 64 bits. Take it modulo 2**64.")
    return np.uint64(int(number) % 2**64)


def _scalar_words(value: Any, name: str) -> Words:
    value = _integers(value, name)
    if _shape(value):
        raise TypeError(f"{name} must be a scalar, not of shape {value.shape}. Use fusee.vmap for several.")
    return _halves(_array(replayed(_wrapped_to_64_bits, value) if is_number(value) else value).astype(U64))


def _halves(number: Any) -> Words:
    return (number >> 32).astype(U32), number.astype(U32)


def _joined(high: Any, low: Any) -> Any:
    return high.astype(U64) << 32 | low.astype(U64)


def _as_keys(words: Words) -> Any:
    """The words along a last axis. Unlike with np.stack, both come from one value, and so from one kernel."""
    return (_joined(*words)[..., None] >> (32 - 32 * _range(2)).astype(U64)).astype(U32)


def _key_words(key: Any, purpose: int = 0) -> Words:
    key = _array(key)
    if key.dtype != U32 or key.shape != (2,):
        is_batch = key.dtype == U32 and key.shape[-1:] == (2,)
        way_out = "Use fusee.vmap for several keys." if is_batch else "Make one with fusee.random.key(seed)."
        raise TypeError(f"a key is a uint32 array of shape (2,), not {key.dtype} of shape {key.shape}. {way_out}")
    return (key[0] ^ (purpose >> 32), key[1] ^ (purpose & _WORD)) if purpose else (key[0], key[1])


def _blocks(key: Any, shape: Shape, purpose: int = 0) -> Words:
    """64 random bits for each element."""
    size = math.prod(shape)
    position = _range(size).reshape(shape)
    counter = _halves(position) if size > 2**32 else (_array(0, U32), position.astype(U32))
    return encrypt(_key_words(key, purpose), counter)


def _bits(key: Any, shape: Shape, dtype: DType) -> Any:
    high, low = _blocks(key, shape)
    return _joined(high, low) if dtype == U64 else (high ^ low).astype(dtype)


def _unit(key: Any, shape: Shape, dtype: DType, centred: bool = False) -> Any:
    """Multiples of epsilon in [0, 1) or, if `centred`, the midpoints between them, which avoid 0."""
    raw = np.dtype(f"u{dtype.itemsize}")
    digits = dtypes.finfo(dtype).nmant
    # Filling the fraction of 1.0 is exact, and AVX2 can't convert from 64-bit integers.
    one_to_two = _bits(key, shape, raw) >> (8 * raw.itemsize - digits) | int(np.ones((), dtype).view(raw))
    return one_to_two.view(dtype) - dtype.type(1 - centred * 2.0 ** -(digits + 1))


def centred_unit(key: Any, shape: Shape) -> Any:
    return _unit(key, shape, F64, centred=True)


def _working(dtype: DType) -> DType:
    return F64 if dtype == F64 else F32


@_anywhere
def key(seed: Any) -> Any:
    """The key for an integer of up to 64 bits: a uint32 array of shape (2,)."""
    return _as_keys(_scalar_words(seed, "seed"))


PRNGKey = key


@_anywhere
def split(key: Any, num: ShapeLike = 2) -> Any:
    """`num` new keys, as an array of shape (num, 2). `num` may be a shape."""
    return _as_keys(_blocks(key, shape_of(num), _SPLIT))


@_anywhere
def fold_in(key: Any, data: Any) -> Any:
    """A new key for each value of `data`, an integer of up to 64 bits such as a step's number."""
    return _as_keys(encrypt(_key_words(key, _FOLD_IN), _scalar_words(data, "data")))


@_anywhere
def bits(key: Any, shape: ShapeLike = (), dtype: Any = None) -> Any:
    """Unsigned integers, by default uint64, with every bit random."""
    return _bits(key, shape_of(shape), chosen_dtype(dtype, U64, "u"))


@_anywhere
def uniform(key: Any, shape: ShapeLike = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0) -> Any:
    """`minval + (maxval - minval) * u`, where u is uniform in [0, 1)."""
    dtype = chosen_dtype(dtype, F64, "f")
    low, high = _array(minval, dtype), _array(maxval, dtype)
    return _unit(key, covering(shape, minval=low.shape, maxval=high.shape), dtype) * (high - low) + low


@_anywhere
def normal(key: Any, shape: ShapeLike = (), dtype: Any = None) -> Any:
    """Standard normal values."""
    dtype = chosen_dtype(dtype, F64, "f")
    real, (high, low) = _working(dtype), _blocks(key, shape_of(shape))
    # Box and Muller's transform. The radius decides how far the tails reach, so it gets 40 of the bits.
    tail = (high.astype(real) + ((low >> 24).astype(I32).astype(real) + 0.5) * 2.0**-8) * 2.0**-32
    angle = ((low & 0xFFFFFF).astype(I32).astype(real) - (2**23 - 0.5)) * (math.pi * 2.0**-24)
    return (np.sqrt(-2 * np.log(tail)) * np.sin(angle)).astype(dtype)


@_anywhere
def exponential(key: Any, shape: ShapeLike = (), dtype: Any = None) -> Any:
    """Exponential values with mean 1."""
    dtype = chosen_dtype(dtype, F64, "f")
    return (-np.log(_unit(key, shape_of(shape), _working(dtype), centred=True))).astype(dtype)


@_anywhere
def gumbel(key: Any, shape: ShapeLike = (), dtype: Any = None) -> Any:
    """Standard Gumbel values."""
    dtype = chosen_dtype(dtype, F64, "f")
    return (-np.log(exponential(key, shape, _working(dtype)))).astype(dtype)


@_anywhere
def bernoulli(key: Any, p: Any = 0.5, shape: ShapeLike | None = None) -> Any:
    """True with probability `p`. The shape is by default that of `p`."""
    p = _array(p, F64)
    return _unit(key, covering(shape, p=p.shape), F64) < p


def _clipped(bound: Any, dtype: DType, less: int) -> Any:
    """The value of `dtype` that is nearest to `bound - less`."""
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    if is_number(bound):
        return _array(replayed(lambda number: dtype.type(min(max(int(number) - less, least), most)), bound))
    own = np.iinfo(bound.dtype)
    inside = np.maximum(bound, max(least + less, own.min)).astype(dtype) - less
    return np.where(bound > most, most, inside) if own.max > most else inside


def _is_narrow(minval: Any, maxval: Any) -> bool:
    return int(maxval) - int(minval) <= 2**32


@_anywhere
def randint(key: Any, shape: ShapeLike, minval: Any, maxval: Any, dtype: Any = None) -> Any:
    """Integers in [minval, maxval), by default int64, as far as `dtype` has them. An empty range gives `minval`."""
    dtype, minval, maxval = chosen_dtype(dtype, I64, "iu"), _integers(minval, "minval"), _integers(maxval, "maxval")
    shape = covering(shape, minval=_shape(minval), maxval=_shape(maxval))
    lowest = _clipped(minval, dtype, 0)
    # One less than the number of values, which may be 2**64.
    last = np.maximum(_clipped(maxval, dtype, 1), lowest).astype(U64) - lowest.astype(U64)

    # The whole part of a random fraction times that number, by long multiplication in base 2**32.
    high, low = (digit.astype(U64) for digit in _blocks(key, shape))
    if dtype.itemsize <= 4 or (is_number(minval) and is_number(maxval) and answer(_is_narrow, minval, maxval)):
        offset = (high * (last + 1) + (low * (last + 1) >> 32)) >> 32
    else:
        extra = [np.where(last > _WORD, digit, 0).astype(U64) for digit in _blocks(key, shape, _EXTRA_DIGITS)]
        offset, upper, lower = _array(0, U64), last >> 32, (last & _WORD) + 1
        for digit in (extra[1], extra[0], low, high):
            offset = digit * upper + (offset >> 32) + ((digit * lower + (offset & _WORD)) >> 32)
    return lowest + offset.astype(dtype)


def _best(scores: Any, count: int) -> Any:
    """The positions of the `count` highest scores along the last axis."""
    if count > scores.shape[-1]:
        raise ValueError(f"can't draw {count} of {scores.shape[-1]} without replacement. Pass replace=True.")
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


@_anywhere
def categorical(key: Any, logits: Any, axis: int = -1, shape: ShapeLike | None = None, replace: bool = True) -> Any:
    """Positions along `axis`, with probabilities softmax(logits). `shape` must end in the other axes' shape."""
    logits = _array(logits, F64)
    logits = np.moveaxis(logits, axis_of(axis, logits.ndim), -1)
    batch, classes = logits.shape[:-1], logits.shape[-1]
    shape = covering(shape, **{"logits without its axis": batch})
    if replace:
        return np.argmax(logits + gumbel(key, (*shape, classes)), axis=-1)
    lead = len(shape) - len(batch)
    drawn = _best(logits + gumbel(key, (*shape[lead:], classes)), math.prod(shape[:lead]))
    return np.moveaxis(drawn, -1, 0).reshape(shape)


def _population(x: Any, axis: int) -> tuple[Any, int]:
    """The array to draw from, or None for a range, and its length."""
    if not is_number(x) and (x := _array(x)).ndim:
        return x, x.shape[axis_of(axis, x.ndim)]
    return None, shape_of(operator.index(x))[0]


def _first_above(totals: Any, targets: Any) -> Any:
    """A binary search with a fixed number of steps, and so elementwise."""
    found, remaining = np.zeros_like(targets, I64), len(totals)
    while half := remaining // 2:
        found, remaining = np.where(totals[found + (half - 1)] <= targets, found + half, found), remaining - half
    return found[()]


def _order(key: Any, shape: Shape, axis: int = 0) -> Any:
    return np.argsort(_bits(key, shape, U64), axis=axis, kind="stable")


@_anywhere
def permutation(key: Any, x: Any, axis: int = 0, independent: bool = False) -> Any:
    """A copy of `x`, or of arange(x), shuffled along `axis`. If `independent`, each line gets its own order."""
    x, length = _population(x, axis)
    if x is None:
        return _order(key, (length,))
    if independent:
        return np.take_along_axis(x, _order(key, x.shape, axis), axis)
    return np.take(x, _order(key, (length,)), axis)


@_anywhere
def choice(key: Any, a: Any, shape: ShapeLike = (), replace: bool = True, p: Any = None, axis: int = 0) -> Any:
    """Items of `a`, or of arange(a), along `axis`. The weights `p` needn't sum to 1."""
    (a, length), shape = _population(a, axis), shape_of(shape)
    count = math.prod(shape)
    if count and not length:
        raise ValueError("can't choose from an empty population")
    if count > length and not replace:
        raise ValueError(f"can't draw {count} of {length} without replacement. Pass replace=True.")
    if p is None:
        drawn = randint(key, shape, 0, length) if replace else _order(key, (length,))[:count].reshape(shape)
    elif (p := _array(p, F64)).shape != (length,):
        raise ShapeError(f"p has shape {p.shape}, but there are {length} items. Pass one weight for each.")
    elif replace and count:
        totals = np.cumsum(p)
        drawn = _first_above(totals, totals[-1] * _unit(key, shape, F64))
    else:
        drawn = _best(np.log(p) + gumbel(key, length), count).reshape(shape)
    return drawn if a is None else np.take(a, drawn, axis)

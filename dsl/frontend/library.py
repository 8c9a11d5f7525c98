"""Some of Python's functions, in Python. The front end rewrites them as it does a user's, for traced numbers."""

import math
from typing import Any

import numpy as np


def gcd(*integers: Any) -> Any:
    a = 0
    for b in integers:
        while b:
            a, b = b, a % b
    return abs(a)


def lcm(*integers: Any) -> Any:
    a = 1
    for b in integers:
        a = abs(a // math.gcd(a, b) * b) if a and b else 0
    return a


def perm(n: Any, k: Any = None) -> Any:
    k = n if k is None else k
    if n < 0 or k < 0:
        raise ValueError("the arguments must not be negative")
    product = int(k <= n)
    for step in range(k * product):
        product *= n - step
    return product


factorial = perm


def comb(n: Any, k: Any) -> Any:
    if n < 0 or k < 0:
        raise ValueError("the arguments must not be negative")
    count = int(k <= n)
    for step in range(1, min(k, n - k) + 1):
        common = math.gcd(count, step)  # dividing first keeps it within 64 bits for as long as the answer is
        count = count // common * ((n - step + 1) // (step // common))
    return count


def isqrt(n: Any) -> Any:
    if n < 0:
        raise ValueError("isqrt() argument must be nonnegative")
    root = int(math.sqrt(n))  # rounding can make it one too large
    return root - 1 if root and root > n // root else root


def power_modulo(base: Any, exponent: Any, modulus: Any) -> Any:
    if exponent < 0:
        raise ValueError("pow() with a modulus can't be compiled for a negative exponent")
    result, base = 1 % modulus, base % modulus
    while exponent:
        if exponent & 1:
            result = result * base % modulus
        base, exponent = base * base % modulus, exponent >> 1
    return result


def fsum(terms: Any) -> Any:
    """In three doubles, which differ from the exact sum only if more than 100 bits cancel."""
    total = low = lowest = 0.0
    for term in terms:
        total, error = _exact_sum(total, float(term))
        low, error = _exact_sum(low, error)
        lowest += error
    return total + (low + lowest) if math.isfinite(total) else total


def _exact_sum(a: Any, b: Any) -> tuple[Any, Any]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def prod(factors: Any, *, start: Any = 1) -> Any:
    for factor in factors:
        start = start * factor
    return start


def sumprod(p: Any, q: Any) -> Any:
    return sum(a * b for a, b in zip(p, q, strict=True))


def hypot(*sides: Any) -> Any:
    length = 0.0
    for side in sides:
        length = float(np.hypot(length, float(side)))
    return length


def dist(p: Any, q: Any) -> Any:
    return hypot(*[a - b for a, b in zip(p, q, strict=True)])


def isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    gap = abs(a - b)
    return bool(a == b or (math.isfinite(gap) and gap <= max(rel_tol * abs(a), rel_tol * abs(b), abs_tol)))


def remainder(x: Any, y: Any) -> Any:
    x, y = float(x), abs(float(y))
    rest = math.fmod(abs(x), y)
    is_odd = math.fmod(abs(x), 2 * y) >= y
    return math.copysign(1.0, x) * (rest - y if rest > y - rest or (rest == y - rest and is_odd) else rest)


def ulp(x: Any) -> Any:
    x = abs(float(x))
    above = math.nextafter(x, math.inf)
    return x if math.isinf(x) else x - math.nextafter(x, 0.0) if math.isinf(above) else above - x


def modf(x: Any) -> Any:
    return tuple([float(part) for part in np.modf(float(x))])


def frexp(x: Any) -> Any:
    fraction, exponent = np.frexp(float(x))
    return float(fraction), int(exponent)


def ldexp(x: Any, i: Any) -> Any:
    return float(np.ldexp(float(x), max(-4000, min(i, 4000))))


def round_float(x: Any, digits: int) -> Any:
    """Python rounds the exact value. So where scaling it gives a tie, what the scaling rounded away decides."""
    scale = 10.0 ** abs(digits)
    scaled = x * scale if digits >= 0 else x / scale
    lost = _product_error(x, scale) if digits >= 0 else x - scaled * scale
    whole = float(np.rint(scaled))
    if abs(scaled - whole) == 0.5 and lost:
        whole = scaled + math.copysign(0.5, lost)
    return (whole / scale if digits >= 0 else whole * scale) if abs(scaled) < 2.0**52 else x


def _product_error(a: Any, b: Any) -> Any:
    a_high, b_high = a * 134217729.0 - (a * 134217729.0 - a), b * 134217729.0 - (b * 134217729.0 - b)
    a_low, b_low = a - a_high, b - b_high
    return a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low


def bisect_left(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    return _first_failing(lambda item: item < x, a, lo, hi, key)


def bisect_right(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    return _first_failing(lambda item: not x < item, a, lo, hi, key)


def _first_failing(test: Any, items: Any, low: Any, high: Any, key: Any) -> Any:
    if low < 0:
        raise ValueError("lo must be non-negative")
    low, high = int(low), len(items) if high is None else int(high)
    while low < high:
        middle = (low + high) // 2
        if test(items[middle] if key is None else key(items[middle])):
            low = middle + 1
        else:
            high = middle
    return low


def sorted_items(items: Any, *, key: Any = None, reverse: bool = False) -> Any:
    """Swapping only neighbours keeps it stable."""
    pairs = [(item if key is None else key(item), item) for item in items]
    for a, b in [(n, n + 1) for sweep in range(len(pairs)) for n in range(sweep % 2, len(pairs) - 1, 2)]:
        if pairs[a][0] < pairs[b][0] if reverse else pairs[b][0] < pairs[a][0]:
            pairs[a], pairs[b] = pairs[b], pairs[a]
    return [item for _, item in pairs]


def reduce_segments(ufunc: Any, rows: Any, starts: Any, dtype: Any) -> Any:
    totals = np.empty((len(starts), *rows.shape[1:]), dtype)
    for number, start in enumerate(starts):
        if not 0 <= start < len(rows):
            raise IndexError(f"index {start} out-of-bounds in {ufunc.__name__}.reduceat [0, {len(rows)})")
        stop = starts[number + 1] if number + 1 < len(starts) else len(rows)
        totals[number] = ufunc.reduce(rows[start : max(stop, start + 1)], 0, dtype)
    return totals

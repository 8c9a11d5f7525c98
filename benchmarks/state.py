"""What a tiny call costs for the state that it reads, and for the state that it doesn't.

python benchmarks/state.py
"""

import timeit

import numpy as np

import fusee

X = np.ones(8)
A, B, C, D, E = 0.5, 1.5, 2.5, 3.5, 4.5
U, V, W, Y, Z = (np.full(8, n) for n in (A, B, C, D, E))
K, L, M, N, P = range(2, 7)
LEAVES = {f"leaf {n}": np.ones(8) for n in range(1000)}

CALLS = {
    "no state": (lambda x: (x * 0.5 + 1.5) * 2.5 + 3.5 - 4.5, X),
    "five floats": (lambda x: (x * A + B) * C + D - E, X),
    "five ints": (lambda x: (x * K + L) * M + N - P, X),
    "five arrays": (lambda x: (x * U + V) * W + Y - Z, X),
    "a write": (lambda x: np.multiply(U, 1.0, out=x), X),
    "one leaf of 1,000": (lambda tree: tree["leaf 7"] * 2, LEAVES),
}


def microseconds(compiled, argument):
    return timeit.timeit(lambda: compiled(argument), number=5000) / 5000 * 1e6


if __name__ == "__main__":
    calls = [(fusee.jit(function), argument) for function, argument in CALLS.values()]
    turns = [[microseconds(*call) for call in calls] for _ in range(40)]  # a slow spell falls on all alike
    for name, times in zip(CALLS, zip(*turns)):
        print(f"{name:<20}{min(times):6.2f} us")

"""Add a scalar function to the compiler: softsign(x) = x / (1 + |x|).

This is for contributors. It edits internal tables, which change without notice, and a real change would put each
entry in the file that is named beside it. To use softsign in a program, just write the formula in NumPy.
"""

import numpy as np

import fusee
from fusee.backends.c import spelling as c
from fusee.backends.triton import spelling as triton
from fusee.ir import scalar
from fusee.tracing.operands import elementwise, lift

# ir/scalar.py: the record. Its reference serves constant folding and backend="numpy".
scalar.FUNCTIONS["softsign"] = scalar.ScalarFunction(
    name="softsign",
    arity=1,
    kinds="f",
    reference=lambda x: x / (1 + np.abs(x)),
    cost=scalar.DIVISION,
    partials=(lambda x, result: 1 / ((1 + x.absolute()) * (1 + x.absolute())),),
)

# backends/c/spelling.py and backends/triton/spelling.py: one line each.
c.SPELLINGS["softsign"] = "{0} / (1 + __builtin_fabs{f}({0}))"
triton.SPELLINGS["softsign"] = "{0} / (1 + tl.abs({0}))"


# dsl/functions/: what the user calls. A NumPy ufunc with the record's name would need nothing here.
def softsign(x):
    return elementwise("softsign", lift(x))


def f(x):
    return 3 * softsign(x + 1)


# Fusion, derivatives and batching now work.
x = np.linspace(-3, 3, 7)
lowered = fusee.jit(f).lower(x)
print(lowered.ir, lowered.source, fusee.jit(f, backend="triton").lower(x).source, sep="\n")
assert lowered.stats.kernels == 1
np.testing.assert_allclose(fusee.jit(f)(x), 3 * (x + 1) / (1 + abs(x + 1)))
np.testing.assert_allclose(fusee.vmap(fusee.grad(f))(x), 3 / (1 + abs(x + 1)) ** 2)

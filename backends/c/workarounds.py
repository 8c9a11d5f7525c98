"""Everything that is done because of a fault or a weakness in gcc, with the versions in which it was seen.

`tests/fuzz/test_vector_loops.py` looks for more. Several hide a number from gcc by mixing it with a zero whose
value it can't see.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from fusee.backends.c.narrowing import fits
from fusee.ir import sizes
from fusee.ir.dtypes import I32, I64
from fusee.ir.index import Atom, Axis, Index
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import Branch, Cast, Dynamic, Expr, IndexValue, Load, Variable, in_order, index_of
from fusee.ir.kernel.kernel import Kernel, distance, stride
from fusee.ir.sizes import power_of_two
from fusee.ir.targets.cpu import Cpu

HIDDEN_ZERO = "hidden_zero"

# gcc 12 can rebase a loop's addresses on a null pointer, take them for a crash, and drop the call to the kernel.
FLAGS = ["-fno-delete-null-pointer-checks"]
GCC_FLAGS = [
    "-fno-tree-pre",  # gcc 12 turns a chain of choices, as in a maximum of maxima, into code that won't vectorise
    "-fno-tree-loop-distribute-patterns",  # gcc 12 drops the stores that such a memcpy reads through swapped pointers
    "-fno-thread-jumps",  # it makes one branch of several choices on one condition, as of a pixel's colours
    "-fno-tree-sink",  # it would move loads under the condition of a `where`: see `without_strided_masks`
]

# gcc 12 and 13 take some shuffles of eight doubles for ones that stay within pairs. They then emit this instruction,
# vpermilpd on 512 bits with an immediate, which can't be told from a right use. Narrower vectors are safe.
_SUSPECT_SHUFFLE = re.compile(rb"\x62[%s]\xfd[\x40-\x5f\xc0-\xdf]\x05" % re.escape(bytes(range(3, 256, 16))))

_MOST_SINGLE_STORES = 256  # in one trip of a vector loop

# Keeps gcc 12 from vectorising a nest's loop by itself, where the loads haven't been protected as below.
NO_LANES = '__asm__("");'


def flags_to_rebuild_with(words: Sequence[str], code: bytes) -> list[str]:
    """The flags to add to the command `words`, if the machine code that it gave may be wrong."""
    is_wide_gcc = {*GCC_FLAGS, "-mprefer-vector-width=512"} <= set(words)
    return ["-mprefer-vector-width=256"] if is_wide_gcc and _SUSPECT_SHUFFLE.search(code) else []


def most_simd_lanes(kernel: Kernel, vector: Axis, lanes: int, cpu: Cpu) -> int | None:
    """gcc 12 stores to a long stride one lane at a time, and its compile time grows with the square of such stores."""
    apart = [store for store in kernel.stores if distance(store.address, vector) > cpu.shuffled_stride]
    return cpu.lanes if len(apart) * lanes > _MOST_SINGLE_STORES and lanes > cpu.lanes else None


def ends_singly(kernel: Kernel, vector: Axis, cpu: Cpu) -> bool:
    """Where loads skip elements, gcc 12 keeps a loop's last vector from reading too far by leaving it scalar."""
    steps = {load: stride(load.address, vector) or 0 for load in kernel.loads}
    shuffled = [load for load, step in steps.items() if not sizes.is_open(step) and 1 < step <= cpu.shuffled_stride]
    runs = Counter((load.buffer, index_of(load.address).terms, steps[load]) for load in shuffled)
    return any(count % step for (_, _, step), count in runs.items())


def uses_hidden_zero(kernel: Kernel) -> bool:
    return any(isinstance(expr, Variable) and expr.name == HIDDEN_ZERO for expr in kernel.exprs)


def _opaque(builder: Builder, integer: Expr) -> Expr:
    zero = builder.cast(builder.add(Variable(I64, (), HIDDEN_ZERO)), integer.dtype)
    return builder.call("bitwise_xor", integer, zero)


def _opaque_index(builder: Builder, value: Expr, lo: int, hi: int) -> Index:
    held = I32 if fits((lo, hi), I32) else I64  # a gather takes twice as many narrow indices at a time
    return Dynamic(builder.cast(_opaque(builder, builder.cast(value, held)), I64), lo, hi).index


def with_hidden_gathers(kernel: Kernel) -> Kernel:
    """gcc 12 gathers with -1 for an index that it can trace to a true comparison."""

    def hidden(builder: Builder, address: Expr) -> Expr:
        def hide(atom: Atom) -> Index | None:
            if isinstance(atom, Dynamic) and atom.expr.axes:
                return _opaque_index(builder, atom.expr, atom.lo, atom.hi)
            return None

        return builder.index(index_of(address).substitute(hide))

    return kernel.replacing([expr for expr in kernel.exprs if isinstance(expr, IndexValue) and expr.args], hidden)


def with_true_round_trips(kernel: Kernel) -> Kernel:
    """gcc 12 takes a float's trip through an integer for `trunc`, which would leave -0.5 as -0.0."""

    def converts(expr: Expr, source: str, target: str) -> bool:
        return isinstance(expr, Cast) and expr.args[0].dtype.kind in source and expr.dtype.kind in target

    def integer_operands(expr: Expr) -> Sequence[Expr]:
        return expr.args if expr.dtype.kind in "iu" and not isinstance(expr, Load) else ()

    returning = [expr.args[0] for expr in kernel.exprs if converts(expr, "iu", "f")]
    leaving = [expr for expr in in_order(returning, integer_operands) if converts(expr, "f", "iu")]
    return kernel.replacing(leaving, _opaque)


def without_strided_masks(kernel: Kernel, vector: Axis | None) -> Kernel:
    """gcc 12 can take interleaved loads under a condition for contiguous ones. It is shown them as gathers instead."""
    arms = [arm for expr in kernel.exprs if isinstance(expr, Branch) for arm in expr.args[1:]]
    masked = [expr for expr in in_order(arms) if isinstance(expr, Load) and expr.axes]
    strided = [load for load in masked if not (vector and stride(load.address, vector) in (-1, 0, 1))]

    def gathered(builder: Builder, load: Expr) -> Expr:
        (address,) = load.args
        index = _opaque_index(builder, address, index_of(address).lo, index_of(address).hi)
        return builder.add(load.with_args((builder.index(index),)))

    return kernel.replacing(strided, gathered)


def with_hidden_strides(kernel: Kernel, vector: Axis, cpu: Cpu) -> Kernel:
    """gcc 12 loads an unknown stride lane by lane, and vectorises the rest. Some known strides fare worse.

    It leaves the whole loop scalar for most backward strides, and for long ones that loads share. If such a long one is
    a power of two, it shuffles everything between the loads, which can take a minute to compile.
    """
    steps = {load: step for load in kernel.loads if (step := stride(load.address, vector)) and not sizes.is_open(step)}
    sharing = Counter((load.buffer, step) for load, step in steps.items())
    is_light_sum = vector.reduced and kernel.point_cost <= cpu.shuffled_cost * len(kernel.loads)

    def fares_worse(load: Load, step: int) -> bool:
        count, length = sharing[load.buffer, step], abs(step)
        is_shuffled = length == power_of_two(length)
        if step < -1:
            return not is_shuffled or count % length > 0
        if count == 1 or length <= cpu.shuffled_stride:
            return False
        if is_shuffled:  # two instructions for each vector, against one for each lane
            return 2 * length > count * cpu.line_bytes // load.dtype.itemsize
        return not is_light_sum

    def with_hidden_stride(builder: Builder, load: Expr) -> Expr:
        index = index_of(load.args[0])
        step = index.stride(vector)
        moved = builder.call("multiply", builder.index(vector.index), _opaque(builder, builder.const(step, I64)))
        along = vector.index * step
        return builder.add(load.with_args((builder.index(index - along + Dynamic(moved, along.lo, along.hi).index),)))

    return kernel.replacing([load for load, step in steps.items() if fares_worse(load, step)], with_hidden_stride)

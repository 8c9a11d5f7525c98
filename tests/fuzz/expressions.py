"""Random expressions, as source text, over the variables that a program has so far."""

import math

import numpy as np

DTYPES = "? i1 i2 i4 i4 i8 i8 u1 u2 u4 u8 f2 f4 f4 f4 f4 f8 f8 f8 c8 c16".split()
_BINARY = {
    "b": "& | ^ + * == < maximum".split(),
    "i": "+ + + - - * * // % & | ^ << >> < >= == maximum minimum".split(),
    "f": "+ + + + - - - * * * / // % < >= != maximum minimum".split(),
    "c": "+ + - - multiply ==".split(),
}
_UNARY = {
    "b": ["~{}", "np.logical_not({})"],
    "i": ["-{}", "~{}", "np.abs({})", "np.sign({})", "{} ** 2", "np.clip({}, 1, 4)"],
    "f": ["-{}", "np.abs({})", "np.floor({})", "np.sqrt({})", "{} ** 2", "np.isnan({})", "np.sign({})"]
    + [f"np.rint(np.{name}({{}}) * 4)" for name in ("sin", "cos", "tanh", "exp", "arctan")],
    "c": ["-{}", "np.conj({})", "np.copy(np.real({}))", "np.copy(np.imag({}))"],
}


def kind_of(*values):
    return np.result_type(*values).kind.replace("u", "i")


def bulk(shape):
    """The size, but for empty axes, which padding or a stride may fill."""
    return math.prod(max(extent, 1) for extent in shape)


def code(dtype):
    return repr(np.dtype(dtype).name)


class Expressions:
    """`values` holds what each variable is in NumPy. Text that turns out to be invalid is dropped by the caller."""

    def __init__(self, random, extents, most_elements):
        self.most_elements = most_elements
        self.random, self.extents, self.values = random, extents, {}
        self.pick = random.choice
        self.biases = {}

    def chance(self, probability):
        return self.random.random() < probability

    def afford(self, *extents):
        """Refuses a large result before NumPy makes it."""
        if bulk(extents) > 2 * self.most_elements:
            raise ValueError("too large")

    def favoured(self, weights):
        """One of some methods. Each program has its own tastes, so that a few features meet in many ways."""
        biases = [self.biases.setdefault(make.__name__, self.pick([0.1, 1, 1, 5])) for make in weights]
        return self.random.choices(list(weights), [w * bias for w, bias in zip(weights.values(), biases)])[0]

    def variable(self, suits=lambda x: True):
        """The name and the value of an array or NumPy scalar, more often a recent one."""
        found = [(name, x) for name, x in self.values.items() if hasattr(x, "dtype") and suits(x)]
        return self.pick(found[-2:] if self.chance(0.5) else found)

    def array(self):
        return self.variable(lambda x: x.ndim)

    def whole_number(self, low, high):
        """Text for a number that is now in [low, high]: a literal, or made from a counter or an argument."""
        wanted = self.random.randint(low, high)
        names = [name for name, x in self.values.items() if type(x) is int and name[0] in "kn"]
        if names and self.chance(0.6 if names[-1][0] == "k" else 0.25):
            name = names[-1]
            return name if low <= self.values[name] <= high else f"{name} + {wanted - self.values[name]}"
        return str(wanted)

    def number(self, kind):
        names = [name for name, x in self.values.items() if type(x) is int or (type(x) is float and kind in "fc")]
        if names and self.chance(0.5):
            return self.pick(names)
        return self.pick(["0", "1", "2", "3", "(-1)"] + ["0.5", "(-0.0)", "1.0", "np.float32(2)"] * (kind in "fc"))

    def window(self, extent, length):
        """A slice of `length` elements."""
        step = self.pick([1, 1, 1, 1, -1, 2, -2, 3])
        step = step if (length - 1) * abs(step) < extent else 1
        span = max((length - 1) * abs(step) + 1, 0)
        start = self.pick([0, extent - span, min(1, extent - span), self.random.randint(0, extent - span)])
        if step < 0:
            return f"{start + span - 1}:{start - 1 if start else ''}:{step}"
        if step == 1 and (first := self.whole_number(start, start)) != str(start):
            return f"{first}:{first} + {span}"
        return f"{start or ''}:{start + span if start + span < extent else ''}{f':{step}' * (step > 1)}"

    def basic_key(self, shape):
        entries = []
        for extent in shape[: self.random.randint(1, len(shape))] if self.chance(0.3) else shape:
            roll = self.random.random()
            if roll < 0.2 and extent:
                entries.append(self.position(extent))
            elif roll < 0.45:
                entries.append(":")
            elif roll < 0.55:
                entries.append(self.pick(["{}:", ":{}"]).format(self.whole_number(0, extent)))
            else:
                lengths = [extent, extent - 1, extent - 1, extent - 2, extent // 2, self.random.randint(0, extent)]
                entries.append(self.window(extent, max(self.pick(lengths), min(extent, 1))))
            entries += ["None"] * self.chance(0.05)
        return ", ".join(entries)

    def position(self, extent):
        counters = [name for name, x in self.values.items() if type(x) is int and name[0] == "i"]
        if counters and self.chance(0.7):
            return f"({self.pick(counters)} + {self.pick([0, 1])}) % {extent}"
        return self.whole_number(-extent, extent - 1)

    def indices(self, extent, shape):
        """An array of positions along an axis, with repeats and negative ones. Now and then one is out of range."""
        extent = max(extent, 1) + self.chance(0.02)
        if self.chance(0.3):
            text = f"np.arange({math.prod(shape)}).reshape({shape}) * {self.pick([1, 1, 2, 5])}"
        else:
            text = self.fitting(shape, self.pick(["i8", "i8", "i4"]), exactly=True)
        return f"({text} % {extent}{self.pick(['', '', f' - {extent}'])})"

    def advanced_key(self, shape):
        picked = self.pick([(), (self.pick(self.extents),), (self.pick(self.extents),), (5,), (2, 3), shape[:1]])
        entries = [self.pick([":", ":", "1:", "::-1", self.indices(n, picked)]) for n in shape]
        axis = self.random.randrange(len(shape))
        self.afford(*picked, *shape[:axis], *shape[axis + 1 :])
        entries[axis] = self.indices(shape[axis], picked)
        return ", ".join(entries)

    def mask(self, shape):
        return f"({self.fitting(shape, exactly=True)} {self.pick(['>', '!=', '<='])} {self.pick([0, 1, 2])})"

    def fitting(self, shape, dtype=None, exactly=False, prefer=None):
        """Something that broadcasts to `shape`, or has it `exactly`. It is converted to `dtype`, if given."""
        self.afford(*shape)
        name, x = prefer or self.variable(lambda x: x.size or not math.prod(shape))
        for _ in range(2):
            if x.shape != shape and not prefer:
                name, x = self.variable(lambda x: x.size or not math.prod(shape))
        text = self._reshaped(name, x, shape, exactly)
        if dtype is None or x.dtype == dtype:
            return text
        if x.dtype.kind in "fc" and np.dtype(dtype).kind in "iu":
            text = f"np.fmin(np.abs({text if x.dtype.kind == 'f' else f'np.real({text})'}), 99)"
        return f"np.astype({text}, {code(dtype)})"

    def _reshaped(self, name, x, shape, exactly):
        size = math.prod(shape)
        if x.shape == shape and (not shape or self.chance(0.7)):
            return name
        if x.shape[::-1] == shape and x.ndim > 1 and self.chance(0.7):
            return f"{name}.T"
        if x.size == size and self.chance(0.6):
            return f"np.reshape({name}, {shape})"
        if x.size and x.ndim and self.chance(0.9):
            wanted = ((None,) * x.ndim + shape)[-x.ndim :]
            lengths = [n if n is None or n <= extent else 1 for n, extent in zip(wanted, x.shape)]
            entries = [self.position(m) if n is None else self.window(m, n) for n, m in zip(lengths, x.shape)]
            text, found = f"{name}[{', '.join(entries)}]", tuple(n for n in lengths if n is not None)
            if found == shape or self.chance(0.6):
                return f"np.broadcast_to({text}, {shape})" if exactly and found != shape else text
        if x.size >= size:
            return f"np.ravel({name})[{self.window(x.size, size)}].reshape({shape})"
        if not x.ndim:
            return f"np.full({shape}, {name})" if exactly else name
        return f"np.ravel({name})[np.arange({size}) % {x.size}].reshape({shape})"

    def axes(self, x, several=True):
        if several and self.chance(0.3):
            return tuple(self.random.sample(range(x.ndim), self.random.randint(1, x.ndim)))
        return None if self.chance(0.2) else self.random.randrange(-x.ndim, x.ndim)

    def factors(self, size):
        first = self.pick([n for n in range(1, min(size, 300) + 1) if size % n == 0] or [0])
        rest = size // first if first else 2
        return (
            (first, *self.factors(rest)) if self.chance(0.3) and rest > 1 else self.pick([(first, rest), (rest, first)])
        )

    def view(self):
        name, x = self.array()
        return self.pick(
            [
                *3 * [lambda: f"{name}[{self.basic_key(x.shape)}]"],
                lambda: f"np.transpose({name}, {self.random.sample(range(x.ndim), x.ndim)})",
                lambda: f"{name}.T",
                lambda: f"{name}.reshape({self.factors(x.size)})",
                lambda: f"{name}.reshape(-1)",
                lambda: f"np.flip({name}, {self.axes(x)})",
                lambda: f"np.broadcast_to({name}, {(self.pick(self.extents), *x.shape)})",
            ]
        )()

    def copy(self):
        name, x = self.variable()
        return self.pick(
            [
                *[f"np.copy({name})", f"{name}.copy()", f"{name} * 1", f"np.zeros_like({name})"],
                f"np.astype({name}, {code(self.pick(DTYPES))})",
                f"np.astype({name}, {code(self.pick(DTYPES))})",
                f"np.full({x.shape}, {self.number('i')}, {code(self.pick(DTYPES))})",
                f"np.arange({x.size}).reshape({x.shape})",
            ]
        )

    def elementwise(self):
        name, x = self.variable()
        kind, roll = kind_of(x), self.random.random()
        if roll < 0.2:
            return self.pick(_UNARY[kind]).format(name)
        other = self.number(kind) if self.chance(0.25) else self.fitting(x.shape, x.dtype if self.chance(0.4) else None)
        if roll < 0.3 and not (x.dtype == np.uint64 and other == "(-1)"):  # see test_found.py
            return f"np.where({self.mask(x.shape)}, {name}, {other})"
        if roll < 0.38 and x.ndim == 1:
            name, other = f"{name}[:, None]", self.variable(lambda x: x.ndim == 1)[0]
            self.afford(x.size, self.values[other].size)
        operator = self.pick(_BINARY[kind_of(x, self.evaluate(other))])
        a, b = (name, other) if self.chance(0.7) else (other, name)
        return f"np.{operator}({a}, {b})" if operator.isalpha() else f"{a} {operator} {b}"

    def evaluate(self, text):
        return eval(text, {"np": np, **self.values})

    def joined(self):
        name, x = self.array()
        axis = self.random.randrange(x.ndim)

        def part():
            extent = self.pick([0, 1, 2, x.shape[axis], self.pick(self.extents)])
            return self.fitting((*x.shape[:axis], extent, *x.shape[axis + 1 :]), x.dtype, exactly=True)

        widths = [(self.pick([0, 1, 2]), self.pick([0, 1, 3])) for _ in x.shape]
        return self.pick(
            [
                lambda: f"np.concatenate([{name}, {part()}], {axis})",
                lambda: f"np.concatenate([{part()}, {name}, {part()}], {axis})",
                lambda: f"np.concatenate([{name}, {part()}] * {self.pick([2, 5])}, {axis})",
                lambda: f"np.stack([{name}, {self.fitting(x.shape, exactly=True)}], {self.pick([axis, -1])})",
                lambda: f"np.pad({name}, {widths}, {self.pick(['constant', 'edge', 'wrap', 'reflect'])!r})",
                lambda: f"np.roll({name}, {self.whole_number(-3, 3)}, {self.axes(x, several=False)})",
            ]
        )()

    def reduction(self):
        name, x = self.array()
        function = self.pick("sum sum sum sum max min argmax argmin mean prod any all cumsum cumsum cumprod".split())
        axis = self.axes(x, several=function[:3] not in ("arg", "cum"))
        operand = name
        if "prod" in function and x.dtype.kind == "f":
            operand = f"np.sign({name})"
        elif function == "mean" and x.dtype.char in "eFD":  # NumPy divides these in a wider type
            function = "sum"
        elif function == "sum" and self.chance(0.1):
            return f"np.sum({name}[{self.mask(x.shape[: self.random.randint(1, x.ndim)])}])"
        if function.startswith("cum"):
            return f"np.{function}({operand}, {axis})"
        if self.chance(0.3):
            return f"{name} {self.pick(['-', '+', '=='])} np.{function}({operand}, {axis}, keepdims=True)"
        return f"np.{function}({operand}, {axis}{', keepdims=True' * self.chance(0.3)})"

    def gather(self):
        name, x = self.array()
        if self.chance(0.2):
            axis = self.random.randrange(x.ndim)
            return f"np.take_along_axis({name}, {self.indices(x.shape[axis], x.shape)}, {axis})"
        return f"{name}[{self.advanced_key(x.shape)}]"

    def matmul(self):
        name, x = self.array()
        columns = self.pick([(), (self.pick(self.extents),), (self.pick(self.extents),)])
        self.afford(*x.shape[:-1], *columns, -(-x.shape[-1] // 32))
        batch = x.shape[:-2] if columns and self.chance(0.5) else ()
        other = self.fitting((*batch, x.shape[-1], *columns), x.dtype if self.chance(0.7) else None, exactly=True)
        return f"np.matmul({name}, {other})"

    def expression(self):
        makers = [self.elementwise, self.view, self.reduction, self.copy, self.joined, self.gather, self.matmul]
        return self.favoured(dict(zip(makers, [8, 5, 5, 3, 3, 2, 1])))()

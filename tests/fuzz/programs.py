"""Writes random programs a line at a time, running each line in NumPy to see what it made.

A program is the source of `arguments(seed)` and of `f`, which returns a tuple.
"""

import contextlib
import itertools
import os
import re
import warnings

import numpy as np
from fuzz.exactness import Ambiguous, expected, run_checked
from fuzz.expressions import DTYPES, Expressions, bulk, code, kind_of
from hypothesis import strategies

# On both sides of the sizes at which axes are unrolled, and lanes, tiles, blocks and splits change.
TINY = [1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 9, 12]
MEDIUM = [15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 129, 255, 256, 257, 300, 513]
LONG = [1023, 1025, 2049, 4096, 4097, 9001, 16385, 32769, 40000, 70001, 131072, 140001, 600000]
LARGE_SHARE = float(os.environ.get("FUSEE_FUZZ_LARGE", 0.05))


def programs(most_elements):
    return strategies.randoms(use_true_random=True).map(lambda random: write_program(random, most_elements))


def write_program(random, most_elements):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        while True:
            with contextlib.suppress(Ambiguous, Stuck):
                source = _Writer(random, most_elements).program()
                expected(source)
                return source


class Stuck(Exception):
    """No valid line was found for a place that needs one."""


class _Writer(Expressions):
    def __init__(self, random, most_elements):
        long = [n for n in LONG if n <= most_elements] or MEDIUM
        pools = random.choice(
            [[TINY] * 3] * 3 + [[TINY, TINY, MEDIUM]] * 2 + [[TINY, MEDIUM, MEDIUM], [TINY, MEDIUM, long]]
        )
        extents = [random.choice(pool) for pool in pools][: random.choice([1, 3, 3, 3])]
        self.large = None  # a lopsided shape that nearly fills the limit, which most arguments then have
        if random.random() < LARGE_SHARE:
            extents = [random.choice(TINY + MEDIUM[:6]) for _ in range(random.choice([1, 1, 2, 2, 3]))]
            longest = int(most_elements * random.uniform(0.4, 1)) // bulk(extents)
            extents.insert(random.randint(0, len(extents)), longest)
            self.large = tuple(extents) if longest else None
        super().__init__(random, extents + [0] * (random.random() < 0.08), most_elements)
        self.numbers = itertools.count()
        self.dtypes = random.sample(DTYPES, 2)
        self.setup, self.parameters, self.lines = [], [], []
        self.endings = []  # for each open block, lines that would close it
        self.depth = 1
        self.foreign = set()  # the variables from outside the innermost control-flow function
        self.out_of_scope = set()  # what a Python loop leaves behind has the sizes of its last trip
        self.picked = []  # views at a traced index, which come back from a call as copies
        self.failing = None  # a program that ends in a line that NumPy refuses

    def program(self):
        for name in "abcd"[: self.random.randint(1, 4)]:
            self.argument(name)
        for name, text in ("n", f"{self.pick([0, 1, 2])} + seed"), ("s", f"{self.pick([0.5, -2.0, 0.0])} + seed"):
            if self.chance(0.3):
                self.parameters.append(name)
                self.setup.append(f"{name} = {text}")
        self.add(lambda: ["pass"])
        self.lines.clear()
        self.statements(self.random.randint(2, 14))
        if self.failing and self.chance(0.1):
            return self.failing
        text = "\n".join(self.lines)
        names = [name for name in self.values if name not in self.parameters]
        results = [name for name in names if self.chance(0.85 if text.count(name) == 1 else 0.15)]
        return self.source([*self.lines, f"    return ({''.join(self.returned(name) + ', ' for name in results)})"])

    def returned(self, name):
        picked = [self.values[other] for other in self.picked if other in self.values]
        return f"np.copy({name})" if any(np.may_share_memory(self.values[name], x) for x in picked) else name

    def source(self, body):
        names = "".join(f"{name}, " for name in self.parameters).rstrip()
        setup = [f"    {line}" for line in [*self.setup, f"return {names}"]]
        return "\n".join(["def arguments(seed):", *setup, "", f"def f({names[:-1]}):", *body, ""])

    def argument(self, name):
        shape = self.large if self.large and self.chance(0.7) else (self.most_elements + 1,)
        while bulk(shape) > self.most_elements:
            shape = tuple(self.random.choices(self.extents, k=self.pick([0, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4])))
        rest = f"{code(self.pick(self.dtypes))}, seed + {self.pick(range(40))}" + ", 'edge'" * self.chance(0.25)
        roll = self.random.random()
        if roll < 0.55 or not shape:
            text = f"data({shape}, {rest})" + "[()]" * (not shape and self.chance(0.5))
        elif roll < 0.65:
            text = f"data({shape[::-1]}, {rest}).T"
        elif roll < 0.8:
            wider = tuple(self.pick([n, n + 1, 2 * n]) if axis < 2 else n for axis, n in enumerate(shape))
            text = f"data({wider}, {rest})[{', '.join(map(self.window, wider, shape))}]"
        elif roll < 0.85:
            text = f"np.broadcast_to(data({tuple(self.pick([1, n]) for n in shape)}, {rest}), {shape})"
        else:
            other = self.pick(self.parameters or [f"data({shape}, {rest})"])
            text = self.pick(["{}", "{}.T", "np.flip({})", "np.ravel({})[1:]", "np.ravel({})[::2]"]).format(other)
        self.parameters.append(name)
        self.setup.append(f"{name} = {text}")

    def fresh(self, stem="v"):
        return f"{stem}{next(self.numbers):02}"

    def add(self, make, opens=None):
        """Adds the lines that `make` gives, once NumPy accepts them. `opens` gives what would close them."""
        for _ in range(8):
            try:
                lines = ["    " * self.depth + line for line in make()]
                ending = ["    " * self.depth + line for line in opens()] if opens else []
            except (IndexError, ValueError, TypeError, OverflowError, ZeroDivisionError):
                continue  # there is no variable to suit, or NumPy refuses an operand
            if self.runs(lines, ending):
                self.lines += lines
                self.endings += [ending] * bool(opens)
                self.depth += bool(opens)
                return
        raise Stuck

    def runs(self, lines, ending):
        seen = []
        closing = [line for each in [ending, *self.endings[::-1]] for line in each]
        probe = "    " * (self.depth + bool(ending)) + "look(locals())"
        source = self.source([*self.lines, *lines, probe, *closing, "    return ()"])
        outcome = run_checked(source, look=lambda found: seen.append(dict(found)))
        if isinstance(outcome, Exception):
            if self.depth == 1 and not ending and not isinstance(outcome, Ambiguous):
                self.failing = self.source([*self.lines, *lines, "    return ()"])
            return False
        found = {name: x for name, x in seen[0].items() if hasattr(x, "dtype") or type(x) in (int, float)}
        if any(bulk(np.shape(x)) > 2 * self.most_elements or np.ndim(x) > 5 for x in found.values()):
            return False
        self.values = self.values | {name: x for name, x in found.items() if name not in self.out_of_scope}
        return True

    def statements(self, count):
        makers = [self.definition, self.write, self.scatter, self.assertion, self.python_loop, self.control_flow]
        makers += [self.saved, self.assembled]
        nests = self.depth < 3
        for _ in range(count):
            make = self.favoured(dict(zip(makers, [24, 10, 3, 1, 2 * nests, 2 * nests, 2, 1])))
            state = list(self.lines), list(self.endings), self.depth, self.values, self.foreign
            try:
                make()
            except (Stuck, IndexError):
                self.lines, self.endings, self.depth, self.values, self.foreign = state

    def definition(self):
        name = self.fresh()
        self.add(lambda: [f"{name} = {self.with_certain_strides(self.expression())}"])
        if " % " in self.lines[-1] and isinstance(self.values[name], np.ndarray):
            self.picked += [name] * (self.values[name].base is not None)

    def with_certain_strides(self, text):
        """NumPy's memory order for gathers, and for copies of broadcast arrays, is an accident that fusee doesn't
        repeat. It would show only in whether a later reshape is a view."""
        used = [x for name, x in self.values.items() if re.search(rf"\b{name}\b", text) and np.ndim(x)]
        if " % " in text or "broadcast_to" in text or any(0 in x.strides for x in used):
            value = self.evaluate(text)
            self.afford(*np.shape(value))
            if np.ndim(value) > 1 and not any(np.may_share_memory(value, x) for x in used):
                return f"np.ascontiguousarray({text})"
        return text

    def target(self):
        def is_own(x):
            return not self.foreign or (
                x.size and not any(np.may_share_memory(x, self.values[n]) for n in self.foreign)
            )

        return self.variable(lambda x: x.ndim and x.flags.writeable and is_own(x))

    def assigned(self, place, shape, name, x):
        """An assignment or an update in place, often from the memory that it writes."""
        prefer = (name, x) if self.chance(0.4) else None
        operator = self.pick(["=", "=", "=", "+=", "+=", "-=", "*=" if kind_of(x) != "c" else "+="])
        if self.chance(0.15):
            return f"{place} {operator} {self.number(kind_of(x))}"
        value = self.fitting(shape, x.dtype if self.chance(0.8) else None, prefer=prefer)
        if self.chance(0.3):
            value += f" + {self.fitting(shape, x.dtype, prefer=prefer)}"
        return f"{place} {operator} {value}"

    def saved(self):
        """A value that must not see a later write to what it came from."""
        name, x = self.target()
        kept, part = self.fresh(), self.fitting(x.shape, exactly=True, prefer=(name, x))
        self.add(
            lambda: [
                f"{kept} = {self.pick(['np.array({}, order={!r})', 'np.add({}, 1, order={!r})']).format(part, 'C')}"
            ]
        )
        self.write((name, x))

    def assembled(self):
        """A fresh array that is filled in a block at a time."""
        name, x = self.fresh(), self.array()[1]
        self.add(lambda: [f"{name} = np.zeros({x.shape}, {code(x.dtype)})"])
        for _ in range(self.pick([1, 2, 3, 10])):
            self.write((name, self.values[name]))

    def write(self, target=None):
        def line():
            (name, x), roll = target or self.target(), self.random.random()
            if roll < 0.1:
                return f"np.add({self.fitting(x.shape, x.dtype)}, {self.fitting(x.shape, x.dtype)}, out={name})"
            if roll < 0.2:
                return self.assigned(f"{name}[{self.mask(x.shape)}]", (), name, x)
            place = f"{name}[{'...' if roll < 0.35 else self.basic_key(x.shape)}]"
            return self.assigned(place, self.evaluate(place).shape, name, x)

        self.add(lambda: [line()])

    def scatter(self):
        def line():
            name, x = self.target()
            key = self.advanced_key(x.shape)
            shape = self.evaluate(f"{name}[{key}]").shape
            if self.chance(0.5):
                return self.assigned(f"{name}[{key}]", shape, name, x)
            function = self.pick(["add", "add", "add", "maximum", "minimum", "multiply"])
            return f"np.{function}.at({name}, np.s_[{key}], {self.fitting(shape, x.dtype, exactly=True)})"

        self.add(lambda: [line()])

    def assertion(self):
        self.add(lambda: [f"fusee.device_assert({self.variable()[0]} != {self.pick([3, 77, 77])}, 'no')"])

    def python_loop(self):
        k, outside = self.fresh("k"), dict(self.values)
        self.add(lambda: [f"for {k} in range(1, {self.pick([3, 4, 6, 7])}):"], opens=lambda: ["    pass"])
        self.add(lambda: [self.growing(k)]) if self.chance(0.6) else self.statements(2)
        self.statements(self.pick([0, 0, 1]))
        self.write() if self.chance(0.5) or self.lines[-1].endswith(":") else None
        self.close(lambda: ["pass"], outside)
        self.lines.pop()

    def growing(self, k):
        """A line whose sizes differ from trip to trip."""
        name, x = self.target()
        other = self.fitting(x.shape, x.dtype, exactly=True)
        flat = ["{t}[{k}:] += {o}[:-{k}]", "{t}[:{k}] = {o}[-{k}:]", "{t}[{k}] = np.sum({o}[{k}:], 0)"]
        flat += [
            "{t}[::{k}] -= np.max({o}[:{k}])",
            "{t}[...] = np.roll({o}, {k}, -1)",
            "{t}[{k}:] = np.cumsum({o}[{k}:], 0)",
        ]
        square = [
            "{t}[{k}, {k}:] -= np.matmul({o}[{k}, :{k}], {t}[:{k}, {k}:])",
            "{t}[{k}:, {k}:] += {o}[{k}:, {k}, None]",
        ]
        square += ["{t}[:, {k}] = np.sum({o}[:, {k}:], 1)", "{t}[{k}, :{k}] = {o}[:{k}, {k}]"]
        return self.pick(flat + square * (x.ndim > 1)).format(t=name, o=other, k=k)

    def close(self, last_line, outside):
        self.add(last_line)
        self.endings.pop()
        self.out_of_scope |= self.values.keys() - outside.keys()
        self.depth, self.values = self.depth - 1, outside

    def function(self, name, parameters, carried, call, finish="{}"):
        """Defines a function of the tuple `carry`, which is like the variables `carried`, that returns another."""
        outside, foreign = dict(self.values), self.foreign
        inner = "".join(f"{self.fresh()}, " for _ in carried)
        header = [f"def {name}({parameters}):", f"    {inner}= carry"]
        self.add(lambda: header, opens=lambda: [f"    return {finish.format('carry', '0')}", call])
        self.foreign = set(outside)
        self.statements(self.random.randint(0, 4))

        def last_line():
            types = [(outside[each].shape, outside[each].dtype) for each in carried]
            parts = [self.fitting(shape, dtype, exactly=True) for shape, dtype in types]
            parts = [f"{own} + {new}" if self.chance(0.4) else new for own, new in zip(inner.split(", "), parts)]
            return ["return " + finish.format(f"({', '.join(parts)},)", self.variable()[0])]

        self.close(last_line, outside)
        self.foreign = foreign

    def control_flow(self):
        carried = [self.variable()[0] for _ in range(self.pick([1, 1, 2, 3]))]
        init, results = f"({', '.join(carried)},)", "".join(f"{self.fresh()}, " for _ in carried)
        body, kind = self.fresh("body"), self.pick(["cond", "fori_loop", "fori_loop", "while_loop", "scan"])
        if kind == "cond":
            other = self.fresh("body")
            for name in (body, other):
                self.function(name, "carry", carried, f"fusee.cond(True, {name}, lambda carry: carry, {init})")
            call = f"fusee.cond({self.mask(())}, {body}, {other}, {init})"
        elif kind == "fori_loop":
            upper = self.pick([self.whole_number(0, 4), "3", f"{self.indices(4, ())}"])
            call = f"fusee.fori_loop({self.pick([0, 0, 1])}, {upper}, {body}, {init})"
            self.function(body, f"{self.fresh('i')}, carry", carried, call)
        elif kind == "while_loop":
            proceed = f"lambda state: (state[0] < 3) & np.any(state[1] != {self.pick([0, 1, 77])})"
            step = f"lambda state: (state[0] + 1, *{body}(state[1:]))"
            call = f"fusee.while_loop({proceed}, {step}, (0, {init[1:]})[1:]"
            self.function(body, "carry", carried, call)
        else:
            call = f"fusee.scan({body}, {init}, {self.array()[0]}{', reverse=True' * self.chance(0.3)})"
            self.function(body, f"carry, {self.fresh()}", carried, call, finish="{}, {}")
            results = f"({results}), {self.fresh()} "
        self.add(lambda: [f"{results}= {call}"])

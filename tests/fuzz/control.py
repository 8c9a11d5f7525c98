"""Writes random plain Python: branches, loops, jumps, helpers, comprehensions, and rebinding arrays and attributes.

It also reads and writes globals, which change between calls.
All values are small ints. Results are converted to int64, since a number's type may be promoted where paths meet.
"""

import contextlib
import itertools

from fuzz.exactness import Ambiguous, expected
from hypothesis import strategies

VARIABLES = ["s", "t", "u"]


def control_flow(most_trips):
    return strategies.randoms(use_true_random=True).map(lambda random: write_python(random, most_trips))


def write_python(random, most_trips):
    while True:
        source = _Writer(random, most_trips).program()
        with contextlib.suppress(Ambiguous):
            outcome = expected(source)
            is_meant = type(outcome) in (IndexError, ValueError, AssertionError, UnboundLocalError)
            if not isinstance(outcome, Exception) or (is_meant and random.random() < 0.3):
                return source


class _Writer:
    def __init__(self, random, most_trips):
        self.random, self.pick, self.most_trips = random, random.choice, most_trips
        self.side = self.pick([side for side in (3, 5, 6, 9, 14) if side * side <= 2 * most_trips])
        self.numbers, self.lines, self.depth, self.trips = itertools.count(), [], 1, 1
        self.indices, self.values, self.helpers = [], [], []
        self.is_in_loop, self.result = False, None

    def chance(self, probability):
        return self.random.random() < probability

    def fresh(self, stem):
        return f"{stem}{next(self.numbers):02}"

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def program(self):
        side = self.side
        arrays = [
            f"data({shape}, np.int64, seed + {self.pick(range(40))}, 'whole')"
            for shape in [(side,), (side,), (side, side)]
        ]
        self.line("global g")
        self.line(f"s, t, u = {self.pick(['0', 'a[0]'])}, {self.pick(['1', 'n', 'b[1]'])}, {self.pick(['2', 'n'])}")
        self.line(f"v, w = {self.pick(['a.copy(), b + 1', 'a, b', 'a * 0, b'])}")
        self.line(f"box, pair = {self.pick(['Box(t)', 'outer'])}, {self.pick(['[0, u]', 'state[0]'])}")
        for _ in range(self.pick([0, 0, 1, 2])):
            self.helper()
        self.result = "(*map(np.int64, (s, t, u, box.x, *pair, {})), v + 0, w + 0)"
        self.statements(self.random.randint(1, 4))
        self.line(f"return {self.result.format(self.number())}")
        head = ["def arguments(seed):", *(f"    {line}" for line in self.changes(arrays))]
        head += [
            f"    return {self.pick([arrays[0]] * 3 + ['e'])}, {', '.join(arrays[1:])}, {self.pick(range(4))} + seed",
            "",
        ]
        box = ["class Box:", "    def __init__(self, x):", "        self.x = x", "    def bump(self, by):"]
        box += ["        if by > 3:", "            self.x = (self.x + by) % 17", "        return self.x"]
        state = ["e, outer, state = None, Box(0), {0: [0, 0]}", "def observed():"]
        state += ["    return *map(np.int64, (g, outer.x, *state[0])), e + 0"]
        return "\n".join([*head, "def f(a, b, c, n):", *self.lines, *box, *state, ""])

    def changes(self, arrays):
        """They set all the state before each call, in place or not."""
        return [
            "global g, e, outer",
            f"g, new = {self.pick(['3', '3 + seed'])}, {arrays[1]}[::-1].copy()",
            f"if e is None or {self.chance(0.5)}: e = new",
            "e[...] = new",
            self.pick(["outer.x = seed", "outer = Box(2 - seed)"]),
            self.pick(["state[0] = [seed, 1]", "state[0][:] = 2, seed"]),
        ]

    @contextlib.contextmanager
    def block(self, header, indices=(), values=(), is_loop=False):
        outside = self.indices, self.values, self.is_in_loop, self.trips
        self.line(header)
        self.indices, self.values = [*self.indices, *indices], [*self.values, *values]
        self.is_in_loop, self.trips = self.is_in_loop or is_loop, self.trips * (self.side if is_loop else 1)
        self.depth += 1
        yield
        self.depth -= 1
        self.indices, self.values, self.is_in_loop, self.trips = outside

    def helper(self):
        name, self.result = self.fresh("helper"), "{} % 19"
        with self.block(f"def {name}(v, w, t):"):
            self.line("nonlocal s" if self.chance(0.3) else "s = 1")
            self.line("global g")
            self.line("u = t")
            self.statements(self.pick([1, 2]))
            self.line(f"return {self.result.format(self.number())}")
        self.helpers.append(name)

    def index(self):
        if self.indices and self.chance(0.75):
            return self.pick(["{}", "{}", "{}", "{} - 1", f"({{}} + 1) % {self.side}"]).format(self.pick(self.indices))
        return self.pick(["0", "-1", f"{self.pick(VARIABLES)} % {self.side}", f"n % {self.side}"] * 4 + ["a[0]"])

    def element(self):
        return f"c[{self.index()}, {self.index()}]" if self.chance(0.2) else f"{self.pick('abevvww')}[{self.index()}]"

    def number(self, depth=2):
        if not depth or self.chance(0.35):
            simple = [self.element()] * 4 + [*VARIABLES, *self.values, *self.indices, "n", "g", "3", "box.x", "pair[1]"]
            return self.pick(simple + ["late"] * self.chance(0.03))
        forms = ["({x} + {y})"] * 4 + [
            "({x} - {y})",
            "({x} * {y} % 7)",
            "min({x}, {y})",
            "max({x}, {y}, 2)",
            "abs({x})",
        ]
        forms += ["({x} if {c} else {y})", "({x} or {y})", "({x} and {y})", "int({x})", "int({c})", "divmod({x}, 3)[0]"]
        forms += ["box.bump({x})", "(4, 1, 7)[{x} % 3]", "round({x} / 2)"]
        forms += ["int((np.int8({x} % 99) if {c} else 300) * 2)", "int((0.5 if {c} else {x}) * 2)"]
        if self.trips * self.side <= self.most_trips and self.chance(0.15):
            return self.fold()
        if self.helpers and self.trips <= self.side and self.chance(0.15):
            return f"{self.pick(self.helpers)}({self.pick(['v, w', 'w, v', 'a, v'])}, {self.number(0)})"
        return self.pick(forms).format(x=self.number(depth - 1), y=self.number(depth - 1), c=self.condition(depth - 1))

    def fold(self):
        clause, indices, values = self.iteration()
        with self.block("", indices, values, is_loop=True):
            self.lines.pop()
            element, test = self.number(1), self.condition(0)
        where = f" if {test}" * self.chance(0.4)
        forms = [f"sum({element} {clause}{where})", f"max(({element} {clause}{where}), default=0)"]
        forms += [
            f"int(any({test} {clause}))",
            f"int(all({test} {clause}))",
            f"min([{element} {clause}{where}], default=9)",
        ]
        return self.pick(
            forms
            + [
                f"np.array([{element} for {name} in range({self.side})])[1]"
                for name in indices[:1]
                if not values and not indices[1:]
            ]
        )

    def condition(self, depth=1):
        compare = (
            f"{self.number(depth)} {self.pick(['<', '>', '>=', '==', '!='])} {self.pick(['2', '5', self.number(0)])}"
        )
        if not depth or self.chance(0.6):
            return f"({compare})"
        forms = ["({} and {})", "({} or {})", "(not {} and {})", f"(2 < {self.number(0)} <= 7 or {{}})"]
        forms += [f"((s, {self.number(0)}) {self.pick(['<', '==', '>='])} (t, 3))"]
        return self.pick([*forms, f"({self.number(0)} in (1, u, 5))"]).format(compare, self.condition(depth - 1))

    def statements(self, count):
        makers = {self.assignment: 10, self.write: 6, self.rebinding: 1}
        if self.depth < 5:
            makers |= {self.branch: 5, self.jump: 2 + 2 * self.is_in_loop}
        if self.depth < 5 and self.trips * self.side <= self.most_trips:
            makers |= {self.for_loop: 12 // self.depth, self.while_loop: 2}
        for make in self.random.choices(list(makers), list(makers.values()), k=count):
            make()

    def assignment(self):
        target = self.pick(VARIABLES * 3 + ["g", "box.x", "pair[0]", "pair[1]", "late"])
        forms = [f"{target} = {self.number()} % 23"] * 3 + [f"{target} += {self.number(1)} % 3"] * (target != "late")
        self.line(self.pick([*forms, f"t, u = u, {self.number(1)} % 11"]))

    def write(self):
        forms = [f"{self.element()} = {self.number()} % 11"] * 3 + [f"{self.element()} += 1", f"{self.pick('vw')} += 1"]
        self.line(self.pick([*forms, f"w[:{self.index()}] = {self.number(0)} % 5"]))

    def rebinding(self):
        self.line(
            self.pick(["v, w = w, v", "v, w = w, v", "v = (v + w) % 7", "w = np.roll(v, 1)", "v = w", "w = w[::-1]"])
        )

    def branch(self):
        for keyword in ["if", "elif"][: self.pick([1, 1, 2])]:
            with self.block(f"{keyword} {self.condition()}:"):
                self.statements(self.pick([1, 1, 2]))
        if self.chance(0.5):
            with self.block("else:"):
                self.statements(1)

    def jump(self):
        if self.chance(0.05):
            return self.line(f"assert {self.number(0)} != 7, f'at {{s}} and {{t + 1:3d}}'")
        jumps = ["break", "continue"] * 3 * self.is_in_loop + [f"return {self.result.format(self.number(1))}"] * 2
        with self.block(f"if {self.condition()}:"):
            self.statements(self.pick([0, 0, 1]))
            self.line(f"raise ValueError(f'got {{{self.number(0)}}}')" if self.chance(0.05) else self.pick(jumps))
        return None

    def iteration(self):
        i, j, x, y, side = *(self.fresh(stem) for stem in "ijxy"), self.side
        bounds = self.pick(
            [f"{side}"] * 3
            + [
                f"1, {side}",
                f"{side - 1}, -1, -1",
                f"0, {side}, 2",
                f"{self.index()} % {side}",
                "n",
                f"{self.index()}, {side}",
            ]
        )
        choices = [(f"{i} in range({bounds})", [i], [])] * 6 + [
            (f"{x} in {self.pick(['a', 'v', 'w[::-1]', 'reversed(b)', '(1, 5, 2)', f'a[:{self.index()}]'])}", [], [x]),
            (f"{i}, {x} in enumerate({self.pick('avw')})", [i], [x]),
            (f"{x}, {y} in zip(a, w[1:])", [], [x, y]),
            (f"{i} in reversed(range({bounds}))", [i], []),
            (
                f"{i}, {j} in {self.pick(['np.ndindex(2, 3)', f'itertools.product(range({side}), range(2))'])}",
                [i, j],
                [],
            ),
            (f"({i}, {j}), {x} in np.ndenumerate(c[:, :2])", [i, j], [x]),
        ]
        clause, indices, values = self.pick(choices)
        return f"for {clause}", indices, values

    def loop_body(self, header, indices, values):
        with self.block(header, indices, values, is_loop=True):
            self.statements(self.pick([1, 2, 2, 3]))
        if self.chance(0.15):
            with self.block("else:"):
                self.statements(1)

    def for_loop(self):
        clause, indices, values = self.iteration()
        self.loop_body(f"{clause}:", indices, values)
        if indices and self.chance(0.15):
            self.line(f"u = {indices[0]}")

    def while_loop(self):
        k = self.fresh("k")
        self.line(f"{k} = {self.pick(['-1', '-1', 'a[1] % 2 - 1'])}")
        test, start = (
            self.pick(["True", f"{k} < {self.side - 1}", f"{k} < {self.side - 1} and {self.condition()}"]),
            len(self.lines),
        )
        self.loop_body(f"while {test}:", [k], [])
        first = [f"{k} += 1", *([f"if {k} >= {self.side}: break"] if test == "True" else [])]
        self.lines[start + 1 : start + 1] = ["    " * (self.depth + 1) + line for line in first]

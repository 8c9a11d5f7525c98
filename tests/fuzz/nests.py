"""Writes random loop nests, with moving slices, branches, scratch arrays and arguments that overlap.

Most accesses to a written array follow their loop's counter, and the rest just miss. So many loops are independent,
and many more nearly are. All values are small whole numbers, which add up exactly in any order.
"""

import contextlib
import itertools

from fuzz.exactness import Ambiguous, expected
from hypothesis import strategies

SIDES = [4, 5, 5, 6, 7, 8, 9, 12, 17, 33, 70]


def nests(most_trips):
    """`most_trips` is about how often an innermost body may run."""
    return strategies.randoms(use_true_random=True).map(lambda random: write_nest(random, most_trips))


def write_nest(random, most_trips):
    while True:
        source = _Writer(random, most_trips).program()
        with contextlib.suppress(Ambiguous):
            outcome = expected(source)
            if not isinstance(outcome, Exception) or (type(outcome) is IndexError and random.random() < 0.15):
                return source


class _Writer:
    def __init__(self, random, most_trips):
        self.random, self.pick, self.most_trips = random, random.choice, most_trips
        self.side = self.pick([side for side in SIDES if side * side <= 2 * most_trips])
        self.dtype = self.pick(["np.int64", "np.int32", "np.float64", "np.float32"])
        self.stray = self.pick([0.02, 0.1, 0.3, 0.6])  # how often an access leaves its counter
        self.numbers = itertools.count()
        self.ranks = {"a": 1, "b": 1, "c": 2, "d": 2}  # of the arrays in scope
        self.homes = {}  # for each array, its usual key in the present nest
        self.counters, self.scalars, self.lines, self.depth, self.trips = [], [], [], 1, 1

    def chance(self, probability):
        return self.random.random() < probability

    def fresh(self, stem):
        return f"{stem}{next(self.numbers):02}"

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def program(self):
        side = self.side

        def numbers(*shape):
            return f"data({shape}, {self.dtype}, seed + {self.pick(range(40))}, 'whole')"

        overlaps = ["a", "a[::-1]", "c[1]", "c[:, 0]", "wide[1:]", "wide[1:]"]
        square = numbers(side, side) + self.pick(["", ".T"])
        spread = f"np.arange({side}) * {self.pick([1, 2, 3, 5])} + seed + np.arange({side}) ** 2 % {self.pick([1, 3])}"
        setup = [
            f"wide, c = {numbers(side + 1)}, {numbers(side, side)}",
            "a = wide[:-1]",
            f"b = {self.pick(overlaps) if self.chance(0.2) else numbers(side)}",
            f"d = {self.pick(['c', 'c.T', 'c[::-1]']) if self.chance(0.15) else square}",
            f"p = ({spread}) % {side} - {self.pick([0, 0, 0, 2])}",
            f"return a, b, c, d, p, {self.pick([0, 1, 2])} + seed",
        ]
        for _ in range(self.pick([1, 1, 2])):
            self.homes = {}
            self.local_array() if self.chance(0.3) else None
            self.pick([self.counted_loop] * 8 + [self.swapping_loop, self.scan, self.while_loop])()
        results = "".join(f"{name}, " for name in [*self.scalars, *list(self.ranks)[4:]])
        head = ["def arguments(seed):", *(f"    {line}" for line in setup), "", "def f(a, b, c, d, p, n):"]
        return "\n".join([*head, *self.lines, f"    return ({results})", ""])

    def index(self):
        if not self.counters:
            return self.pick(["0", "1", "n", "p[0]", "-1"])
        i, j, side = self.pick(self.counters), self.pick(self.counters), self.side
        near = [i, i, i, f"{i} - 1", f"{i} + 1", f"{i} - 2", f"{side - 1} - {i}", f"-1 - {i}", f"{i} - n"]
        far = [f"{i} // 2", f"2 * {i}", f"2 * {i} + 1", f"({i} + 1) % {side}", f"p[{i}]", f"{i} + {j}", f"{i} - {j}"]
        far += ["0", "n", "-1", f"np.maximum({i} - 1, 0)", f"np.minimum({i} + 1, {side - 1})", f"{i} + {side // 2}"]
        return self.pick(near * 2 + far)

    def window(self):
        i, width = self.index(), self.pick([1, 2, 3])
        plain = [f":{i}", f"{i}:", f"{i} + 1:", f"{i}:{i} + {width}", f"{i}:{self.index()}", ":", "1:-1"]
        stepped = [f"{i}::2", f"{i}::-1", f":{i}:-2", f"{width} * ({i}):{width} * ({i} + 1)", f"{i}::n + 1"]
        return self.pick(plain * 2 + stepped)

    def key(self, name):
        """Indices for one element."""
        rank = self.ranks[name]
        if name not in self.homes and self.counters:
            usual = [self.pick(self.counters) if self.chance(0.7) else self.index() for _ in range(rank)]
            self.homes[name] = usual
        home = self.homes.get(name, [None] * rank)
        return [self.index() if each is None or self.chance(self.stray) else each for each in home]

    def element(self, name=None):
        name = name or self.pick(list(self.ranks))
        return f"{name}[{', '.join(self.key(name))}]"

    def run(self, window, name=None):
        """A slice with one axis."""
        name = name or self.pick(list(self.ranks))
        key = self.key(name)
        key[self.pick([-1, -1, 0])] = window
        return f"{name}[{', '.join(key)}]"

    def vector(self, window):
        forms = [
            "{x}",
            "{x}",
            "{x} + {y}",
            "{x} * {s}",
            "{x}[::-1]",
            "np.where({x} > {y}, {x}, {s})",
            "np.cumsum({x})",
            "np.sort({x})",
        ]
        text = self.pick(forms).format(x=self.run(window), y=self.run(window), s=self.element())
        return f"np.astype({text}, {self.dtype})" if "cumsum" in text else text

    def scalar(self, depth=2):
        roll = self.random.random()
        if roll < 0.1 and self.scalars:
            return self.pick(self.scalars)
        if roll < 0.45 or not depth:
            return self.element()
        if roll < 0.65:
            forms = ["np.sum({x}, dtype={t})", "np.dot({x}, {y})", "({x}) @ ({y})", "np.max({x}, initial=1)"]
            window = self.window()
            return self.pick(forms).format(x=self.vector(window), y=self.vector(window), t=self.dtype)
        if self.counters and self.chance(0.2):
            return f"np.astype({self.scalar(depth - 1)} + {self.pick(self.counters)}, {self.dtype})"
        return f"({self.scalar(depth - 1)} {self.pick('++-')} {self.scalar(depth - 1)})"

    def condition(self):
        if self.counters and self.chance(0.4):
            return f"{self.index()} {self.pick(['<', '>', '==', '!='])} {self.index()}"
        return f"{self.scalar(1)} > {self.pick([0, 2, 5])}"

    def statements(self, count):
        makers = {self.write: 10, self.write_slice: 5, self.define: 2, self.local_array: 1, self.scratch: 1}
        if self.depth < 4:
            makers |= {self.branch: 3, self.while_loop: 1}
        if self.depth < 4 and self.trips * self.side <= self.most_trips:
            makers |= {self.counted_loop: 6}
        for make in self.random.choices(list(makers), list(makers.values()), k=count):
            make()

    def write(self):
        if self.chance(0.7):
            self.line(f"{self.element()} = {self.scalar()} % 11")
        else:
            self.line(f"{self.element()} {self.pick(['+=', '-='])} {self.scalar(1)} % 3")

    def write_slice(self):
        window = self.window()
        value = self.scalar(1) if self.chance(0.25) else self.vector(window)
        if self.chance(0.15):
            self.line(f"c[{self.window()}, {window}] = ({value}) % 7")
        else:
            self.line(f"{self.run(window)} {self.pick(['=', '=', '+='])} ({value}) % 5")

    def define(self):
        self.line(f"{(name := self.fresh('t'))} = {self.scalar()} % 13")
        self.scalars.append(name)

    def local_array(self):
        start = self.pick([f"np.zeros({self.side}, {self.dtype})", f"np.copy({self.run(':')})", f"{self.run(':')} + 1"])
        self.line(f"{(name := self.fresh('w'))} = {start}")
        self.ranks[name] = 1

    def scratch(self):
        """Fills an array, or nearly does, before it reads it."""
        name = self.pick([name for name, rank in self.ranks.items() if rank == 1])
        if self.chance(0.5):
            window = self.pick([":", ":", "1:"])
            self.line(f"{name}[{window}] = ({self.vector(window)}) % 7")
        else:
            bounds = self.pick([f"0, {self.side}"] * 3 + [f"1, {self.side}", f"0, {self.side - 1}", "0, n"])
            with self.function(k := self.fresh("i"), "_", counter=k) as body:
                self.line(f"{name}[{k}] = {self.scalar(1)} % 7")
            self.line(f"flow.fori_loop({bounds}, {body}, None)")
        self.line(f"{self.element()} = ({name}[{self.index()}] + np.sum({name}, dtype={self.dtype})) % 11")

    @contextlib.contextmanager
    def function(self, *parameters, counter=None):
        outside = list(self.counters), list(self.scalars), dict(self.ranks), self.trips
        self.line(f"def {(name := self.fresh('body'))}({', '.join(parameters)}):")
        self.depth += 1
        if counter:
            self.counters.append(counter)
            self.trips *= self.side
        yield name
        self.depth -= 1
        self.counters, self.scalars, self.ranks, self.trips = outside
        if counter:
            self.homes = {
                array: [None if each and counter in each else each for each in key] for array, key in self.homes.items()
            }

    def bounds(self):
        side = self.side
        fixed = [f"0, {side}", f"0, {side}", f"1, {side - 1}", f"1, {side - 1}", f"0, {side // 2}", f"2, {side}"]
        moving = [f"0, {self.index()}", f"{self.index()}, {side}", f"{self.index()}, {self.index()}", f"n, {side - 1}"]
        return self.pick(fixed + moving)

    def counted_loop(self):
        bounds, i, total, carries = self.bounds(), self.fresh("i"), self.fresh("t"), self.chance(0.25)
        with self.function(i, total, counter=i) as body:
            self.scalars += [total] * (carries and self.chance(0.4))
            self.statements(self.pick([0, 0, 1] if carries else [1, 1, 1, 2, 3]))
            forms = ["{} + {} % 5", "np.maximum({}, {} % 50)", "({} * 3 + {}) % 17", "np.minimum({}, {} % 50)"]
            self.line(f"return {self.pick(forms).format(total, self.scalar(1))}" if carries else "return None")
        self.line(f"{total} = flow.fori_loop({bounds}, {body}, {self.element() if carries else None})")
        self.scalars += [total] * carries

    def while_loop(self):
        k, total = self.fresh("i"), self.fresh("t")
        with self.function("state", counter=k) as body:
            self.line(f"{k}, {total} = state")
            self.scalars.append(total)
            self.statements(self.pick([0, 0, 1, 2]))
            self.line(f"return {k} + 1, ({total} * 2 + {self.scalar(1)}) % 13")
        proceed = f"lambda state: (state[0] < {self.side - 1}) & (state[1] != {self.pick([1, 4, 77])})"
        self.line(f"{total} = flow.while_loop({proceed}, {body}, (0, {self.element()}))[1]")
        self.scalars.append(total)

    def branch(self):
        condition, result, arms, has_value = self.condition(), self.fresh("t"), [], self.chance(0.4)
        for least in (1, 0):
            with self.function() as arm:
                self.statements(self.pick([0, 0, 1]) if has_value else self.pick([least, least, 2]))
                self.line(f"return {self.scalar(1)} % 9" if has_value else "return None")
            arms.append(arm)
        self.line(f"{result} = flow.cond({condition}, {', '.join(arms)})")
        self.scalars += [result] * has_value

    def swapping_loop(self):
        names, i = [self.fresh("w") for _ in range(self.pick([1, 2, 2, 3]))], self.fresh("i")
        bounds, starts, carry = self.bounds(), [self.run(":") for _ in names], "".join(f"{x}, " for x in names)
        with self.function(i, "state", counter=i) as body:
            self.line(f"{carry}= state")
            self.ranks |= dict.fromkeys(names, 1)
            self.statements(self.pick([0, 1, 2]))
            self.line(f"{self.pick(names)}[1:-1] = ({self.pick(names)}[2:] + {self.pick(names)}[:-2]) % 7")
            turned = (
                self.random.sample(names, len(names)) if self.chance(0.8) else self.random.choices(names, k=len(names))
            )
            forms = ["{}"] * 4 + ["(np.roll({}, 1) + 1) % 5", "{} + 1"]
            self.line(f"return {''.join(self.pick(forms).format(x) + ', ' for x in turned)}")
        self.line(f"{carry}= flow.fori_loop({bounds}, {body}, ({', '.join(starts)},))")
        self.ranks |= dict.fromkeys(names, 1)

    def scan(self):
        i, stack = self.fresh("i"), self.fresh("w")
        with self.function("_", i, counter=i) as body:
            self.statements(self.pick([0, 1, 2]))
            self.line(f"return None, np.astype({self.scalar()} % 11, {self.dtype})")
        self.line(f"{stack} = flow.scan({body}, None, np.arange({self.side}))[1]")
        self.ranks[stack] = 1

"""Seeded random formulas from the whole grammar, each with the work that it needs."""

import itertools
from dataclasses import dataclass, field, replace

from bwgen.isa.targets import TARGETS
from bwgen.lang.calls import FLOAT_FUNCTIONS, ROUNDINGS

COMMON = ("bf16", "bf16", "bf16", "f32", "f32", "f16")
NARROW = ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "e8m0", "i8", "u8", "i4", "u4", "i32", "bool")
_POSITIVE = ("log", "log2", "sqrt", "rsqrt")
_FORMS = (
    "-({})",
    "abs({})",
    "relu({})",
    "clamp({}, -2, 3)",
    "(({}) // 0.75)",
    "(({}) % 5)",
    "(tanh({}) ** 3)",
)


@dataclass(frozen=True, eq=False)
class Index:
    name: str
    size: str  # as an axis is declared


@dataclass(frozen=True)
class Value:
    """`work` has an entry for each reduction in it: the indices at all of whose values it takes a term."""

    text: str
    work: dict = field(default_factory=dict)
    ranged: frozenset = frozenset()  # the indices that it gives a range


@dataclass(frozen=True)
class Named:
    """A tensor or a `let` that can be read."""

    name: str
    indices: tuple
    let: Value | None = None


def written(form, *values):
    work = {key: indices for value in values for key, indices in value.work.items()}
    ranged = frozenset().union(*(value.ranged for value in values))
    return Value(form.format(*(value.text for value in values)), work, ranged)


class Formulas:
    """Every formula varies along all the indices that it is asked for, and stays finite."""

    def __init__(self, rng, target_name, dims):
        self.rng, self.dims, self.is_blackwell = rng, dims, TARGETS[target_name].unit == "tcgen05"
        self.declarations, self.readable, self.given = [], [], set()
        self.reductions_left, self.multiplies = rng.choice([1, 2, 3, 4]), rng.random() < 0.8
        self.precision, self._numbers, self._ends, self._products = None, itertools.count(), {}, set()

    def chance(self, probability):
        return self.rng.random() < probability

    def name(self, stem):
        return f"{stem}{next(self._numbers)}_"

    def index(self, size=None):
        size = size or self.rng.choice("MNKKR")
        return Index(self.name(size.strip("0123456789 */")[:1].lower() or "j"), size)

    def some(self, indices):
        return [index for index in indices if self.chance(0.6)]

    def declare(self, role, format, sizes, storage=""):
        name = self.name({"in": "x", "out": "y", "inout": "z"}[role])
        self.declarations.append(f"{role} {name}: {format}[{', '.join(sizes)}] {storage}".rstrip())
        self.given |= {size.strip("0123456789 */") for size in sizes if role != "out" and "/" not in size}
        return name

    def element(self, format, axes, storage=""):
        """Of a new input. An axis is an index, or a subscript and a size."""
        axes = [(self.at(axis), axis.size) if isinstance(axis, Index) else axis for axis in axes]
        name = self.declare("in", format, [size for _, size in axes], storage)
        return written(f"{name}[{', '.join(['{}'] * len(axes))}]", *(at for at, _ in axes))

    def at(self, index, form="{}"):
        return Value(form.format(index.name), ranged=frozenset([index]))

    def blocks(self, index, length):
        return self.at(index, f"{{}} / {length}"), f"{index.size} / {length}"

    def group(self, index):
        if index.size not in self._ends:
            self._ends[index.size] = self.declare("in", "i32", ["E"])
        search = {self.name("search"): (index, Index("run", "E"))}
        return Value(f"group({index.name}, {self._ends[index.size]})", search)

    def axis(self, index):
        """Mostly the index itself."""
        match self.rng.randrange(30):
            case 0 | 1:
                return self.element("i32", [index]), self.rng.choice("MNR")
            case 2:
                return self.at(index, self.rng.choice(["{} + 1", "{} - 2"])), index.size
            case 3 if len(index.size) == 1:
                return self.blocks(index, self.rng.choice([2, 16]))
            case 4:
                return Value(f"{index.name} % 8"), "8"
        return index

    def shuffled(self, axes):
        return self.rng.sample(axes, len(axes)) if self.chance(0.2) else list(axes)

    def leaf(self, indices):
        if not indices and self.chance(0.7):
            return self.scalar()
        if self.chance(0.7) and (known := self.known(indices)):
            return known
        if len(indices) == 1 and self.chance(0.15):
            other = self.element(self.rng.choice(COMMON), [(self.group(indices[0]), "E")])
            return self.rng.choice([other, written(f"{{}} * ({indices[0].name} % 3 - 1)", other)])
        format = self.rng.choice(NARROW if self.chance(0.2) else COMMON)
        axes, storage = self.shuffled([self.axis(index) for index in indices]), ""
        if len(axes) >= 2 and self.chance(0.06):
            format, storage = self.rng.choice([("e8m0", "blocked"), ("e4m3", "blocked"), ("bf16", "sparse")])
        read = self.element(format, axes, storage)
        if format == "u4" and self.chance(0.5):
            return self.element("f32", [(read, "16")])
        if format in COMMON and not storage and all(isinstance(axis, Index) for axis in axes):
            self.readable.append(Named(read.text.partition("[")[0], tuple(axes)))
        return written("({} / 64)", read) if format in ("i8", "u8", "i32") else read

    def scalar(self):
        if self.chance(0.6):
            return Value(self.rng.choice(["2", "0.5", "-3", "0.1", "rsqrt(K + 1)"]))
        self.declarations.append(f"in {(name := self.name('s'))}: f32")
        return Value(name)

    def known(self, indices):
        """Something named earlier, a `let` or an output by preference, if any has an axis for each index."""
        fitting = [named for named in self.readable if 0 <= len(named.indices) - len(indices) <= 1]
        fitting = self.rng.sample(fitting, len(fitting))
        for named in sorted(fitting, key=lambda named: named.name.startswith("x")):
            for order in itertools.permutations([*indices, *[None] * (len(named.indices) - len(indices))]):
                pairs = list(zip(named.indices, order, strict=True))
                if all(used is None or used.size == own.size for own, used in pairs):
                    return self.read(named, pairs, indices)
        return None

    def read(self, named, pairs, indices):
        """A `let`'s product is needed once, and again only where it may be read outside its range.

        Any other reduction is needed again for each way that it is read.
        """
        work, subscripts = dict(named.let.work if named.let else {}), []
        for own, used in pairs:
            form = self.rng.randrange(14)
            if used is None:
                by = self.rng.choice(indices) if indices and form < 9 else Index("0", "1")
                subscript = self.element("i32", [by]) if by.name != "0" else Value("0")
                work = moved(work, own, by, subscript.text)
            elif form == 0:
                subscript = self.at(used, self.rng.choice(["{} + 1", "{} - 1"]))
                work = moved(work, own, Index("", "1"), subscript.text[-3:]) | moved(work, own, used)
            else:
                turned = f"({used.name} + 3) % ({used.size})", f"{used.size} - 1 - {used.name}"
                subscript = Value(turned[form - 1]) if form < 3 and "/" not in used.size else self.at(used)
                work = moved(work, own, used)
            is_ranged = used is None or not named.let or own in named.let.ranged
            subscripts.append(subscript if is_ranged else Value(subscript.text))
        if any(
            used is None or subscript.text != used.name
            for (_, used), subscript in zip(pairs, subscripts, strict=True)
        ):
            way = self.name("way")
            work = {key if self.is_product(key) else (key, way): indices for key, indices in work.items()}
        element = written(f"{named.name}[{', '.join(['{}'] * len(pairs))}]", *subscripts)
        return replace(element, work=work) if pairs or not named.let else Value(named.name, work)

    def is_product(self, key):
        return self.is_product(key[0]) if isinstance(key, tuple) else key in self._products

    def value(self, indices, depth):
        if depth <= 0:
            return self.leaf(indices)
        steps = [self.unary, self.binary, self.binary, self.selection, lambda i, _: self.leaf(i)]
        if self.reductions_left > 0:
            steps += [self.product] * 5 * (self.multiplies and len(indices) >= 1)
            steps += [self.reduction] * 3 * (len(indices) <= 2) + [self.softmax] * bool(indices)
        return self.rng.choice(steps)(indices, depth - 1)

    def formula(self, indices, depth):
        """One that is no stored operand, and so may be multiplied by any."""
        value = self.value(indices, depth)
        return written(self.rng.choice(["({} + 0.5)", "silu({})", "tanh({})"]), value)

    def unary(self, indices, depth):
        x, function = self.value(indices, depth), self.rng.choice([*FLOAT_FUNCTIONS, *ROUNDINGS])
        if self.chance(0.25):
            return written(self.rng.choice(_FORMS), x)
        if self.chance(0.25):
            format = self.rng.choice([*COMMON, *NARROW])
            return written(f"{format}(clamp({{}}, -9, 9))", x)
        if function in _POSITIVE:
            return written(f"{function}(abs({{}}) + 0.25)", x)
        return written(
            f"{function}(minimum({{}}, 3))" if function.startswith("exp") else f"{function}({{}})", x
        )

    def binary(self, indices, depth):
        first = self.some(indices) if self.chance(0.3) else indices
        second = [index for index in indices if index not in first or self.chance(0.6)]
        form = self.rng.choice(
            ["({} + {})"] * 3
            + ["({} - {})", "({} * {})", "({} * {})", "({} / (abs({}) + 0.5))"]
            + ["maximum({}, {})", "minimum({}, {})"]
        )
        return written(
            form, self.value(first, depth), (self.formula if "*" in form else self.value)(second, depth)
        )

    def selection(self, indices, depth):
        other = self.leaf(self.some(indices))
        return written("where({}, {}, {})", self.condition(indices), self.value(indices, depth), other)

    def condition(self, indices):
        """On the last index, at least."""
        if not indices:
            return written("{} > 1", self.scalar())
        *others, last = indices
        rows, pick = self.some(others)[:1], self.rng.choice
        match self.rng.randrange(9):
            case 0 | 1 if others:
                return Value(f"{last.name} {pick(['<=', '>', '!='])} {pick(others).name}{pick(['', ' + 3'])}")
            case 2 | 3:
                return written(f"{last.name} {pick(['<', '<', '>=', '=='])} {{}}", self.element("i32", rows))
            case 4:
                return self.element(pick(["bool", "u8"]), [*rows, last])
            case 5:
                form = pick(["({} and {})", "({} or {})", "(not ({}) and {})"])
                return written(form, self.condition(indices), self.condition(indices))
            case 6:
                return Value(f"uniform(7, {', '.join(index.name for index in [*rows, last])}) < 0.7")
            case 7:
                return written("{} != 1", self.group(last))
        return written("{} > 0.25", self.leaf([*rows, last]))

    def masked(self, function, indices, term):
        identity = {"sum": "0", "min": "inf"}.get(function, "-inf")
        return written(f"where({{}}, {{}}, {identity})", self.condition(indices), term)

    def reduced(self, function, index, body, indices):
        """With a bound if nothing else gives the index its range."""
        self.reductions_left -= 1
        is_bounded = index not in body.ranged or self.chance(0.1)
        head = f"{index.name} < {index.size}" if is_bounded else index.name
        total = written(f"{function}({head}, {{}})", body)
        return replace(total, work=total.work | {index.name: (*indices, index)})

    def reduction(self, indices, depth):
        function = self.rng.choice(["sum", "sum", "max", "min", "mean", "logsumexp", "argmax"])
        index = self.index(self.rng.choice([None, None, None, "B", "4", *(i.size for i in indices)]))
        self.reductions_left -= 1
        body = self.value([*indices, index], depth)
        self.reductions_left += 1
        if function != "mean" and self.chance(0.25):
            body = self.masked(function, [*indices, index], body)
        if function == "mean" and 0 in self.dims.values():
            function = "sum"
        total = self.reduced(function, index, body, indices)
        if function == "argmax" and self.chance(0.4):
            return self.element("f32", [(total, index.size)])
        return written("clamp({}, -9, 9)", total) if function in ("max", "min", "logsumexp") else total

    def softmax(self, indices, depth):
        self.reductions_left -= 1
        scores = self.value(indices, depth)
        if indices[-1] not in scores.ranged:
            scores = written("({} + {})", scores, self.element("f32", indices[-1:]))
        if self.chance(0.4):
            scores = written("where({}, {}, -inf)", self.condition(indices), scores)
        weights = written(f"softmax({indices[-1].name}, {{}})", scores)
        work = weights.work | {self.name("softmax"): tuple(indices)}
        whole = Index(f"all {indices[-1].name}", indices[-1].size)  # even one weight needs its whole row
        return replace(weights, work=moved(work, indices[-1], whole))

    def product(self, indices, depth):
        *batch, m, n = [None, *self.shuffled(indices)][-max(2, len(indices)) :]
        summed = [self.index("B")] * self.chance(0.1) + [self.index()]
        left = [index for index in [*batch, m, *summed] if index]
        right = [*self.some(batch), n, *summed]
        self.reductions_left -= 1
        if self.chance(0.5) or len(left) > 3 or self.reductions_left < 0:
            x, y = self.stored_sides(left, right, m)
        else:
            x, y = self.formula_sides(left, right, depth)
        self.reductions_left += 1
        term = written("{} * {}", *self.rng.sample([x, y], 2))
        if self.chance(0.15):
            term = written("{} * {}", term, written("tanh({})", self.leaf(self.some(indices))))
        if self.chance(0.2):
            term = written("where({}, {}, 0)", self.condition([*self.some(indices), summed[-1]]), term)
        self._products |= {index.name for index in summed if m}
        total = self.reduced("sum", summed[-1], term, [*indices, *summed[:-1]])
        return self.reduced("sum", summed[0], total, indices) if summed[1:] else total

    def formula_sides(self, left, right, depth):
        format = self.rng.choice(["bf16", "bf16", "bf16", "f16", "f32", "e4m3", "i4"])
        match self.rng.randrange(6):
            case 0:
                x = self.softmax(left, depth)
            case 1 if format != "i4":
                x = written(f"{format}({{}})", self.formula(left, depth))
            case 2:
                return self.formula(left, depth), self.formula(right, depth - 1)
            case _:
                x = self.formula(left, depth + 1)
        return x, self.element(format, self.shuffled(right))

    def stored_sides(self, left, right, m):
        pick, k = self.rng.choice, left[-1]
        half, fp8 = pick(["bf16", "bf16", "f16"]), ["e4m3", "e5m2"]
        kinds = (
            ["half"] * 6
            + ["f32", "fp8", "int8", "widened", "zero point"]
            + ["mx", "sparse"] * self.is_blackwell
        )
        kind = pick(kinds if m else ["half"])
        runs = [(self.group(m), "E")] if m and kind != "sparse" and self.chance(0.15) else []
        rows, columns = [self.axis(index) for index in left[:-1]], [*runs, *right[:-1]]
        match kind:
            case "widened" | "zero point":
                weight = self.element(pick(["i4", "u4", "e2m1", "e4m3"]), [*columns, k])
                blocks = [*columns, self.blocks(k, pick([16, 32]))]
                if kind == "zero point":
                    weight = written("({} - {})", weight, self.element("u4", blocks))
                return self.element(half, [*rows, k]), written("{} * {}", weight, self.element(half, blocks))
            case "mx":
                format, storage = pick(["e4m3", "e2m1"]), pick(["", "blocked"])
                return (
                    written(
                        "{} * {}",
                        self.element(format, [*axes, k]),
                        self.element("e8m0", [*axes, self.blocks(k, 32)], storage),
                    )
                    for axes in (left[:-1], columns)
                )
            case "sparse":
                return self.element(half, left, "sparse"), self.element(half, right)
        formats = {"half": [half], "f32": ["f32"], "fp8": fp8, "int8": ["i8", "u8"]}[kind]
        if kind == "f32":
            self.precision = pick(["bf16x9", "bf16x6", "tf32"])
        x, y = (self.element(pick(formats), self.shuffled([*axes, k])) for axes in (rows, columns))
        return (written("0.0002 * {}", x), y) if kind == "int8" else (x, y)


def moved(work, own, used, tag=None):
    """The work of a `let` that is read at another index. With a tag it is not that of any other read."""
    return {
        (key, tag) if tag and own in indices else key: tuple(
            dict.fromkeys(used if i is own else i for i in indices)
        )
        for key, indices in work.items()
    }

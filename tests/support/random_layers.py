"""Seeded random specs from the whole grammar, each with a count of the work that it needs."""

import math
import random
import re
from dataclasses import dataclass

from tests.support.formulas import COMMON, NARROW, Formulas, Index, Named, Value, moved, written

_SIZES = (1, 2, 3, 7, 8, 16, 17, 24, 32, 40, 64, 72)
_BLOCK_FORMATS = (
    ("e4m3", 448, "e8m0", 32),
    ("e2m1", 6, "e4m3", 16),
    ("e4m3", 448, "f32", 128),
    ("i8", 127, "bf16", 8),
)
LARGE = {"M": 3072, "N": 2048, "K": 1024, "R": 512, "B": 4, "E": 8}


@dataclass(frozen=True)
class Layer:
    text: str
    schedule: dict
    terms: tuple  # for each reduction and each equation, the sizes along which it must be evaluated

    def need(self, dims):
        """The terms of its reductions, which for a product are its multiplications, and its elements."""
        return sum(math.prod(math.ceil(eval(size, dict(dims))) for size in sizes) for sizes in self.terms)


def random_layer(seed, target_name):
    return _Writer(random.Random(seed), target_name).layer()


class _Writer(Formulas):
    def __init__(self, rng, target_name):
        dims = {name: rng.choice(_SIZES) for name in "MNKR"} | {
            "B": rng.randint(1, 3),
            "E": rng.randint(1, 5),
        }
        if rng.random() < 0.1:
            dims[rng.choice("MNK")] = 136
        if rng.random() < 0.1:
            dims[rng.choice("MNKRBE")] = 0
        super().__init__(rng, target_name, dims)
        self.statements, self.work = [], {}

    def layer(self):
        self.rng.choice([self.anything, self.round_a_product] if self.multiplies else [self.anything])()
        return self.finished()

    def anything(self):
        for _ in range(self.rng.choice([0, 1, 1, 2])):
            self.rng.choice([self.let] * 5 + [self.adding_let])()
        for _ in range(self.rng.choice([1, 1, 2, 2, 3])):
            self.reductions_left = max(self.reductions_left, self.rng.randrange(2))
            special = [self.adding, self.adding, self.placing, self.quantising, self.gating, self.by_runs]
            self.rng.choice([self.defining] * 8 + special[: 6 if self.multiplies else 4])()

    def round_a_product(self):
        """What one kernel might do, which formulas drawn freely seldom are."""
        self.dims |= {dim: self.rng.choice([128, 136, 200, 264]) for dim in "MNK" if self.chance(0.3)}
        indices = [self.index(size) for size in self.rng.choice(["MN"] * 5 + ["BMN"])]
        self.reductions_left, value = self.rng.randrange(3), None
        for _ in range(self.rng.choice([1, 1, 1, 2, 3])):
            term = self.product(indices, 1)
            if self.chance(0.2):
                term = written("{} * {}", self.rng.choice([self.scalar(), self.leaf(indices[-2:-1])]), term)
            value = (
                written(self.rng.choice(["{} + {}", "{} - {}", "silu({}) * {}"]), value, term)
                if value
                else term
            )
        self.let(indices, written(self.rng.choice(["{}", "{}", "{} + 0.5", "gelu({})"]), value))
        product = self.readable[-1]
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            self.reductions_left = 0
            uses = [
                self.storing,
                self.storing,
                self.summarising,
                self.summarising,
                self.turning,
                self.attending,
            ]
            self.rng.choice(uses + [self.sending, self.scaling] * (len(indices) == 2))(product)

    def taken(self, product, indices):
        return self.read(product, list(zip(product.indices, indices, strict=True)), indices)

    def output(self, indices, value, format=None):
        name = self.declare("out", format or self.format(), [index.size for index in indices])
        self.equation(Value(_element(name, indices)), "=", value, indices)

    def storing(self, product):
        indices = self.fresh(product)
        form = self.rng.choice(["{} + {}", "{} * {}", "where({} > 0, 1, {})"])
        self.output(
            self.shuffled(indices),
            written(form, self.taken(product, indices), self.value(self.some(indices), 1)),
        )

    def fresh(self, product):
        return [self.index(index.size) for index in product.indices]

    def summarising(self, product):
        indices, function = self.fresh(product), self.rng.choice(["sum", "max", "min", "logsumexp", "argmax"])
        over = self.rng.choice([*indices, indices[-1]])
        kept, term = [index for index in indices if index is not over], self.taken(product, indices)
        if self.chance(0.3):
            term = self.masked(function, [*kept, over], term)
        total = self.reduced(function, over, term, kept)
        if self.chance(0.3):
            pairs = [(own, None if i is over else i) for own, i in zip(product.indices, indices, strict=True)]
            total = written("{} - {}", total, self.read(product, pairs, kept))
        self.output(kept, total, "i32" if function == "argmax" else self.rng.choice(COMMON))

    def turning(self, product):
        """With the column that lies some way off, as rotary embeddings have it."""
        *rows, n = indices = self.fresh(product)
        half, at = (
            self.rng.choice([1, 4, 32]),
            product.name + "[" + "".join(f"{i.name}, " for i in rows) + "{}]",
        )
        others = (at.format(f"{n.name} {sign} {half}") for sign in "+-")
        turned = "where({} % {} < {}, -{}, {})".format(n.name, 2 * half, half, *others)
        self.work |= moved(product.let.work, product.indices[-1], Index("", str(half)), half)
        self.output(
            indices, written(f"{{}} + {turned} * {{}}", self.taken(product, indices), self.leaf(indices))
        )

    def attending(self, product):
        *rows, n = indices = self.fresh(product)
        scores, column = self.taken(product, indices), self.index("R")
        scores = self.masked("max", indices, scores) if self.chance(0.5) else scores
        values = self.element(self.rng.choice(["bf16", "f16", "e4m3"]), [*rows[:-1], n, column])
        term = written(f"softmax({n.name}, {{}}) * {{}}", scores, values)
        self.work[self.name("softmax")] = tuple(indices)
        self.output([*rows, column], self.reduced("sum", n, term, [*rows, column]))

    def sending(self, product):
        m, n = indices = self.fresh(product)
        role, operator = self.rng.choice([("out", "+="), ("inout", "+="), ("inout", "=")])
        name = self.declare(role, self.rng.choice(COMMON), [size := self.rng.choice("MR"), "N"])
        left = written(f"{name}[{{}}, {n.name}]", self.element("i32", [m]))
        self.work[self.name("clearing")] = (self.index(size), n)
        self.equation(
            left, operator, written("{} * {}", self.taken(product, indices), self.leaf([m])), indices
        )

    def finished(self):
        body = [*self.declarations, *self.statements]
        dims = [dim for dim in self.dims if any(re.search(rf"\b{dim}\b", line) for line in body)] or ["M"]
        self.declarations += [f"in size_{dim}: f32[{dim}]" for dim in dims if dim not in self.given]
        lines = [
            f"dim {', '.join(f'{dim} = {self.dims[dim]}' for dim in dims)}",
            *[f"precision = {self.precision}"] * bool(self.precision),
            *self.declarations,
            *self.statements,
        ]
        terms = tuple(tuple(index.size for index in indices) for indices in self.work.values())
        schedule = {"deterministic": 1} if self.chance(0.2) else {}
        return Layer("\n  ".join(["kernel random {", *lines]) + "\n}\n", schedule, terms)

    def indices(self):
        return [
            self.index(size)
            for size in self.rng.choice(["MN"] * 6 + ["MK", "MK", "NM", "MM", "BMN", "M", "N", ""])
        ]

    def format(self):
        return self.rng.choice(NARROW if self.chance(0.25) else COMMON)

    def equation(self, left, operator, value, indices):
        self.statements.append(f"{left.text} {operator} {value.text}")
        self.work |= left.work | value.work | {self.name("equation"): tuple(indices)}

    def let(self, indices=None, value=None):
        indices = self.indices() if indices is None else indices
        value, name = value or self.formula(indices, 2), self.name("h")
        self.statements.append(f"let {_element(name, indices) if indices else name} = {value.text}")
        self.readable.append(Named(name, tuple(indices), value))
        return name

    def adding_let(self):
        name, row, column, work = self.name("h"), self.index("M"), self.index("N"), {}
        for _ in range(self.rng.choice([1, 1, 2])):
            source = self.index(self.rng.choice("MR"))
            term = self.formula([source, column], 1)
            self.statements.append(
                f"let {name}[{self.element('i32', [source]).text}, {column.name}] += {term.text}"
            )
            work |= term.work | {self.name("terms"): (source, column)}
        self.readable.append(Named(name, (row, column), Value(name, work)))

    def defining(self):
        indices, format, role = self.indices(), self.format(), "inout" if self.chance(0.15) else "out"
        format = "f32" if not indices and format[-1] in "1234" and format != "e4m3" else format
        blocked = format in ("e8m0", "e4m3") and len(indices) >= 2 and self.chance(0.5)
        named = Named(
            self.declare(role, format, [i.size for i in indices], "blocked" * blocked), tuple(indices)
        )
        self.readable += [named] * (role == "inout")
        self.work |= {self.name("copy"): named.indices} if role == "inout" else {}
        self.equation(Value(_element(named.name, indices)), "=", self.value(indices, 3), indices)
        self.readable += [named] * (role == "out")

    def scattering(self, role, operator):
        columns = [self.index(size) for size in self.rng.choice(["N", "N", "N", "BN", ""])]
        row, format = self.index(), self.rng.choice(["bf16", "f32", self.format().replace("bool", "i32")])
        named = Named(self.declare(role, format, [i.size for i in (row, *columns)]), (row, *columns))
        self.readable += [named] * (role == "inout")
        for _ in range(self.rng.choice([1, 1, 1, 2])):
            source = self.index(self.rng.choice("MMR"))
            place = self.element("i32", [source])
            if self.chance(0.2):
                place = self.rng.choice(
                    [written("{} - 1", place), written(f"({{}} + {source.name}) % 5", place)]
                )
            left = written(f"{named.name}[{', '.join(['{}', *(i.name for i in columns)])}]", place)
            self.equation(left, operator, self.value([source, *columns], 2), [source, *columns])
        self.work[self.name("clearing")] = named.indices
        self.readable += [named] * (role == "out")

    def adding(self):
        self.scattering(self.rng.choice(["out", "out", "inout"]), "+=")

    def placing(self):
        self.scattering("inout", "=")

    def quantising(self):
        indices = [self.index("M"), self.index("N")]
        self.let(indices, self.formula(indices, 2))
        self.scaling(self.readable[-1])

    def scaling(self, named):
        m, n = indices = self.fresh(named)
        h, value = named.name, named.let
        elements, top, scales, block = self.rng.choice(_BLOCK_FORMATS)
        blocked = "blocked" * (scales[0] == "e" and self.chance(0.5))
        scale, y = (
            self.declare("out", scales, ["M", f"N / {block}"], blocked),
            self.declare("out", elements, "MN"),
        )
        largest = f"max(i < {block}, abs({h}[{m.name}, {block} * g + i]))"
        self.equation(
            Value(f"{scale}[{m.name}, g]"), "=", Value(f"{largest} / {top} + 0.002", value.work), indices
        )
        quotient = f"{_element(h, indices)} / {scale}[{m.name}, {n.name} / {block}]"
        self.equation(Value(_element(y, indices)), "=", Value(quotient), indices)

    def gating(self):
        m, n, j = self.index("M"), self.index("N"), self.index("2 * N")
        value = self.product([m, j], 1)
        h, y = self.let([m, j], value), self.declare("out", self.format(), "MN")
        gate, up = self.rng.choice([("2 * {}", "2 * {} + 1"), ("{}", "N + {}")])
        text = f"silu({h}[{m.name}, {gate.format(n.name)}]) * {h}[{m.name}, {up.format(n.name)}]"
        self.equation(Value(_element(y, [m, n])), "=", Value(text, value.work), [m, n])
        self.readable[-1] = Named(y, (m, n))

    def by_runs(self):
        """Each row is in one run, so it is multiplied once."""
        e, m, n, k = map(self.index, "EMNK")
        x = self.formula([m, n], 1) if self.chance(0.3) else self.element("bf16", [m, n])
        y = self.element("bf16", [self.axis(m), k])
        term = written(f"where({{}} == {e.name}, {{}} * {{}}, 0)", self.group(m), x, y)
        left = Value(_element(self.declare("out", self.format(), "ENK"), [e, n, k]))
        self.equation(left, "=", self.reduced("sum", m, term, [n, k]), [e, n, k])


def _element(name, indices):
    return f"{name}[{', '.join(index.name for index in indices)}]"

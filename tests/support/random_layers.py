"""Seeded random specs from the whole grammar, each with a count of the work that it needs."""

import math
import random
import re
from dataclasses import dataclass

from tests.support.formulas import COMMON, NARROW, Formulas, Named, Value, written

_SIZES = (1, 2, 3, 7, 8, 16, 17, 24, 32, 40, 64, 72)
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
        for _ in range(self.rng.choice([0, 1, 1, 2])):
            self.rng.choice([self.let] * 5 + [self.adding_let])()
        for _ in range(self.rng.choice([1, 1, 2, 2, 3])):
            self.reductions_left = max(self.reductions_left, self.rng.randrange(2))
            special = [self.adding, self.adding, self.placing, self.quantising, self.gating, self.by_runs]
            self.rng.choice([self.defining] * 8 + special[: 6 if self.multiplies else 4])()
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
        m, n = indices = [self.index("M"), self.index("N")]
        value = self.formula(indices, 2)
        h, (elements, top, scales, block) = (
            self.let(indices, value),
            self.rng.choice(
                [
                    ("e4m3", 448, "e8m0", 32),
                    ("e2m1", 6, "e4m3", 16),
                    ("e4m3", 448, "f32", 128),
                    ("i8", 127, "bf16", 8),
                ]
            ),
        )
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

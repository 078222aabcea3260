"""Seeded random specs that a target should compile, for property tests."""

import random
from dataclasses import dataclass

from bwgen.isa.targets import TARGETS
from bwgen.lang.expressions import FLOAT_FUNCTIONS, ROUNDINGS

_FORMS = ("clamp({}, -2, 3)", "(({}) // -3)", "(({}) % 5)", "(tanh({}) ** 3)", "(({}) / sqrt(K + 1))")
FEATURES = ("batch", "gather", "group", "gate", "transpose", "epilogue", "outputs", "inout", "reduction")
FAMILIES = ("half", "f32", "fp8", "int8", "promoted", "widened", "f8f6f4", "mx", "nvfp4", "sparse")

_FP8 = ("e4m3", "e5m2")
_F8F6F4 = (*_FP8, "e3m2", "e2m3", "e2m1")
_WIDE = ("f32", "bf16", "f16", *_FP8, "i8", "u8")  # a byte or more
_SIZES = (1, 7, 8, 24, 63, 64, 72, 128, 129, 136, 200, 264)
_F32_BITS = 24


def random_spec(rng, target_name, exact, *, features=FEATURES, families=FAMILIES):
    """The text of a spec. `rng` is Python's or NumPy's; `features` and `families` narrow the choice.

    With `exact`, every intermediate value on `example_inputs(..., integers=True)` is an f32, so each output
    equals `rounded(reference, format)` whatever the order of summation. Otherwise it takes the judge.
    """
    return _Writer(random.Random(float(rng.random())), target_name, exact, features, families).text()


def families_of(target_name):
    target = TARGETS[target_name]
    offered = FAMILIES if target.unit == "tcgen05" else FAMILIES[:6]
    return [family for family in offered if family != "int8" or "i8" in target.kinds]


@dataclass(frozen=True)
class _Side:
    format: str
    scale: str = ""  # its format
    block: int = 0  # along K
    rows: int = 1  # that share a scale
    storage: str = ""  # of the scale, or of an operand that has none


@dataclass(frozen=True)
class _Value:
    """On integer inputs, a multiple of 2^low whose magnitude is at most 2^high."""

    text: str
    high: int = 2
    low: int = 0


def _operands(rng, family, target_name):
    """A, B and a line of options."""
    pick = rng.choice
    half, blocked = pick(["bf16", "f16"]), pick(["", "blocked"])
    match family:
        case "half":
            return _Side(half), _Side(half), "accumulate = f16" * (half == "f16" and rng.random() < 0.2)
        case "f32":
            return _Side("f32"), _Side("f32"), f"precision = {pick(['bf16x9', 'bf16x8', 'bf16x6', 'tf32'])}"
        case "fp8" | "int8" | "f8f6f4":
            choices = {"fp8": _FP8, "int8": ("i8", "u8"), "f8f6f4": _F8F6F4}[family]
            return _Side(pick(choices)), _Side(pick(choices)), ""
        case "promoted":
            return _Side(pick(_FP8), "f32", 128), _Side(pick(_FP8), "f32", 128, pick([1, 128])), ""
        case "widened":
            weight = pick(["i4", "u4", "i8", "e4m3", "e2m1"])
            return _Side(half), _Side(weight, pick(["", half, "f32"]), pick([0, 32, 64, 128])), ""
        case "mx":
            formats = pick([["e2m1", "e2m1"], rng.choices(_F8F6F4, k=2), rng.choices(_FP8, k=2)])
            return *(_Side(format, "e8m0", 32, storage=blocked) for format in formats), ""
        case "nvfp4":
            return *[_Side("e2m1", "e4m3", 16, storage=blocked)] * 2, ""
    format = pick([half, "e4m3", "f32", *["i8"] * ("int8" in families_of(target_name))])
    return _Side(format, storage="sparse"), _Side(format), "precision = tf32" * (format == "f32")


class _Writer:
    def __init__(self, rng, target_name, exact, features, families):
        self.rng, self.exact, self.features = rng, exact, features
        family = rng.choice([family for family in families_of(target_name) if family in families])
        self.a, self.b, option = _operands(rng, family, target_name)
        self.dims = {name: rng.choice(_SIZES) for name in "MNK"}
        self.declarations, self.equations = [option] if option else [], []
        self.batch = rng.sample("lpq", rng.choice([1, 1, 2, 3])) if self.has("batch", 0.3) else []
        self.dims |= {index.upper(): rng.randint(1, 3 if len(self.batch) == 1 else 2) for index in self.batch}
        self.indices = [*self.batch, "m", "n"]
        self.grouped = self.has("group", 0.2) and self.a.storage != "sparse"
        if self.grouped:
            self.dims["E"] = rng.randint(1, 5)
            self.declarations.append("in ends: i32[E]")

    def has(self, feature, chance):
        return feature in self.features and self.rng.random() < chance

    def text(self):
        a = self.operand("a", self.a, "m", self.batch)
        products = self.products(a)
        for count in range(1 + self.has("outputs", 0.3) + self.has("outputs", 0.1)):
            self.store(f"y{count}", products)
        if self.has("reduction", 0.3):
            self.reduce_result(self.expression(products, 1))
        if self.has("reduction", 0.2) and not (self.a.scale or self.a.storage) and self.a.format in _WIDE:
            self.reduce_operand(a)
        dims = ", ".join(f"{name} = {size}" for name, size in self.dims.items())
        return "\n  ".join(["kernel random {", f"dim {dims}", *self.declarations, *self.equations]) + "\n}\n"

    def declare(self, role, name, format, axes, storage=""):
        """Returns the element. An axis is an index and a size, or an index whose size is its capital."""
        axes = [(axis, axis.upper()) if isinstance(axis, str) else axis for axis in axes]
        sizes = ", ".join(size for _, size in axes)
        self.declarations.append(f"{role} {name}: {format}[{sizes}] {storage}".rstrip())
        return f"{name}[{', '.join(index for index, _ in axes)}]"

    def shuffled(self, axes):
        return self.rng.sample(axes, len(axes)) if self.has("transpose", 0.3) else axes

    def operand(self, name, side, row, batch):
        index, size = (row, row.upper()) if isinstance(row, str) else row
        whole_rows = not side.storage and side.rows == 1
        if name == "a" and whole_rows and self.has("gather", 0.25):
            self.dims["T"] = self.rng.choice(_SIZES)
            index, size = self.declare("in", "token", "i32", ["m"]), "T"
        leading = [*batch, *[("group(m, ends)", "E")] * (self.grouped and name != "a")]
        axes = [*leading, (index, size), "k"]
        if not side.scale:
            movable = not side.storage and side.format in _WIDE
            return self.declare(
                "in", name, side.format, self.shuffled(axes) if movable else axes, side.storage
            )
        rows = (index, size) if side.rows == 1 else (f"{index} / {side.rows}", f"{size} / {side.rows}")
        blocks = [(f"k / {side.block}", f"K / {side.block}")] if side.block else []
        element = self.declare("in", name, side.format, axes)
        scale = self.declare("in", f"s{name}", side.scale, [*leading, rows, *blocks], side.storage)
        return f"{element} * {scale}"

    def products(self, a):
        batch = [index for index in self.batch if self.rng.random() < 0.7]
        count = self.rng.choice([2, 2, 2, 3, 4]) if self.has("gate", 0.25) else 1
        outer, low = ", ".join(self.indices[:-1]), -bool(self.a.scale) - bool(self.b.scale)
        if count in (2, 4) and self.rng.random() < 0.5:
            b = self.operand("b", self.b, ("j", f"{count} * N"), batch)
            self.equations.append(f"let h[{outer}, j] = sum(k, {a} * {b})")
            if self.has("outputs", 0.4):
                pre = self.declare("out", "pre", "bf16", [*self.indices[:-1], ("j", f"{count} * N")])
                self.equations.append(f"{pre} = h[{outer}, j]")
            return [_Value(f"h[{outer}, {count} * n + {part}]", 11, low) for part in range(count)]
        for part in range(count):
            factors = self.rng.sample([a, self.operand(f"b{part}", self.b, "n", batch)], 2)
            self.equations.append(f"let h{part}[{outer}, n] = sum(k, {' * '.join(factors)})")
        return [_Value(f"h{part}[{outer}, n]", 11, low) for part in range(count)]

    def store(self, name, products):
        formats = ["f32", "bf16", "f16"] * 3 + ["e4m3", "e5m2", "i8", "u8", "i32"] * (
            "epilogue" in self.features
        )
        inout = self.has("inout", 0.2)
        target = self.declare(
            "inout" if inout else "out", name, self.rng.choice(formats), self.shuffled(self.indices)
        )
        value = self.expression(products, 3)
        self.equations.append(
            f"{target} = {(self.binary(value, _Value(target), '+') if inout else value).text}"
        )

    def reduce_result(self, value):
        over = self.rng.choice("mn")
        target = self.declare(
            "out", "r", self.rng.choice(["f32", "f32", "bf16"]), [i for i in self.indices if i != over]
        )
        function = self.rng.choice(["sum", "max"]) if self.fits(value.high + 9, value.low) else "max"
        self.equations.append(f"{target} = {function}({over}, {value.text})")

    def reduce_operand(self, a):
        function, body = self.rng.choice(
            [("sum", a), ("sum", f"{a} * {a}"), ("max", f"abs({a})"), ("max", a)]
        )
        self.equations.append(
            f"{self.declare('out', 'ra', 'f32', self.indices[:-1])} = {function}(k, {body})"
        )

    def fits(self, high, low):
        return not self.exact or high - low <= _F32_BITS

    def expression(self, products, depth):
        """One that uses every product."""
        values = [self.grown(product, depth if len(products) == 1 else 1) for product in products]
        while len(values) > 1:
            values.append(self.binary(values.pop(), values.pop()))
        return values[0]

    def grown(self, value, depth):
        for _ in range(self.rng.randint(0, depth) if "epilogue" in self.features else 0):
            step = self.rng.choice(["unary", "unary", "binary", "binary", "where"])
            if step == "unary":
                value = self.unary(value)
            elif step == "binary":
                value = self.binary(*self.rng.sample([value, self.grown(self.leaf(), depth - 1)], 2))
            else:
                other = self.leaf()
                text = f"where({self.condition(value)}, {value.text}, {other.text})"
                value = _Value(text, max(value.high, other.high), min(value.low, other.low))
        return value

    def unary(self, x):
        if self.exact or self.rng.random() < 0.2:
            function = self.rng.choice(
                ["-", "abs", "relu", "relu_grad", "bf16", "e4m3", "e5m2", "i8", "u8", "f32", "i32"]
            )
            return _Value(f"{function}({x.text})", x.high, min(x.low, 0))
        function = self.rng.choice([*FLOAT_FUNCTIONS, *ROUNDINGS, "f16", *_FORMS])
        if function in _FORMS:
            return _Value(function.format(x.text))
        if function in ("log", "log2", "sqrt", "rsqrt"):
            return _Value(f"{function}(abs({x.text}) + 0.25)")
        if function in ("exp", "exp2", "f16"):  # kept finite
            return _Value(f"{function}(maximum(minimum({x.text}, 4), -1e3))")
        return _Value(f"{function}({x.text})")

    def binary(self, x, y, operator=None):
        operator = operator or self.rng.choice(
            ["+", "-", "*", "*", "maximum", "minimum", "+" if self.exact else "/"]
        )
        high, low = (
            (x.high + y.high, x.low + y.low)
            if operator == "*"
            else (max(x.high, y.high) + 1, min(x.low, y.low))
        )
        if operator in ("maximum", "minimum") or not self.fits(high, low):
            function = "minimum" if operator == "minimum" else "maximum"
            return _Value(f"{function}({x.text}, {y.text})", max(x.high, y.high), min(x.low, y.low))
        right = f"(abs({y.text}) + 0.5)" if operator == "/" else y.text
        return _Value(f"({x.text} {operator} {right})", high, low)

    def condition(self, x):
        name = f"c{len(self.declarations)}"
        match self.rng.randrange(5):
            case 0:
                return f"n == {self.declare('in', name, 'i32', ['m'])}"
            case 1:
                return self.declare("in", name, "u8", self.shuffled(["m", "n"]))
            case 2:
                return f"m {self.rng.choice(['<=', '!=', '>'])} n"
            case 3:
                return f"not ({self.condition(x)} {self.rng.choice(['and', 'or'])} {self.condition(x)})"
        return f"{x.text} {self.rng.choice(['<', '<=', '>', '>=', '==', '!='])} {self.leaf().text}"

    def leaf(self):
        rng, name = self.rng, f"c{len(self.declarations)}"
        format = rng.choice(["f32", "f32", "bf16", "bf16", "f16", "e4m3", "i8", "i32"])
        match rng.randrange(7):
            case 0:
                return _Value(rng.choice(["2", "0.5", "-3", "1.5", *["0.1"] * (not self.exact)]), 2, -1)
            case 1:
                self.declarations.append(f"in {name}: {rng.choice(['f32', 'f32', 'i32'])}")
                return _Value(name, 2, -1)
            case 2:
                return _Value(self.declare("in", name, "f32", []), 1, -1)
            case 3 | 4:
                runs = [("group(m, ends)", "E")] * (self.grouped and rng.random() < 0.5)
                return _Value(self.declare("in", name, format, [*runs, rng.choice(self.indices)]))
        return _Value(self.declare("in", name, format, self.shuffled(rng.choice([["m", "n"], self.indices]))))

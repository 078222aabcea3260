"""Which sums are matrix products, what their two operands are, and what a formula is rounded to."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from bwgen.errors import SpecError
from bwgen.isa.formats import BF16, E8M0, F16, F32, I8, I32, U8, Format
from bwgen.isa.mma import kinds_for
from bwgen.lang import limits
from bwgen.lang.conditions import all_of, conjuncts, selected
from bwgen.lang.factors import Factors, Operand, block_of, factors_of, is_lookup
from bwgen.lang.nodes import Apply, Cast, Expr, Number, Read
from bwgen.lang.terms import Graph, Index, Reduce, free_indices, outermost_reductions, positions_in
from bwgen.signature import Size

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_MOST_SUMMED = 3


@dataclass(frozen=True)
class Side:
    """An operand. `value` is the product of its factors, and 0 where a condition on its own rows fails."""

    value: Expr
    operand: Operand | None  # if it is stored, with at most a scale
    format: Format  # that it is stored in, or that a formula is rounded to
    mask: Expr | None = None  # that condition


@dataclass(frozen=True)
class MatrixProduct:
    """The sum of the sides' product where `condition` holds, times `multipliers` and over `divisors`."""

    summed: dict[Index, Size]  # the outermost first
    sides: tuple[Side, Side]
    multipliers: tuple[Expr, ...]
    divisors: tuple[Expr, ...]
    condition: Expr | None  # it varies along neither side's rows


def product_of(total: Reduce, tf32: bool = False) -> MatrixProduct | None:
    """Each side has an index that the other lacks. Of two stored operands, one may be a vector."""
    if total.function != "sum":
        return None
    if len(nest := nest_of(total)) > _MOST_SUMMED:
        return None
    summed = {each.index: each.size for each in nest}
    product = _as_stored(nest[-1], summed, tf32) or _Term(nest[-1], summed).product(tf32)
    return product if product and all(summed.keys() <= positions_in(s.value) for s in product.sides) else None


def nest_of(total: Reduce) -> list[Reduce]:
    """A sum, and those that are its whole term."""
    inner = total.body
    return [total, *(nest_of(inner) if isinstance(inner, Reduce) and inner.function == "sum" else ())]


def choices_in(read: Read, summed: Collection[Index]) -> Iterator[tuple[Expr, Size]]:
    """The subscripts that are looked up for each row, as `expert[m]` is, and the sizes of their axes."""
    for subscript, size in zip(read.indices, read.tensor.shape, strict=True):
        is_by_row = positions_in(subscript) and free_indices(subscript).isdisjoint(summed)
        if is_by_row and any(isinstance(x, Read) for x in subscript.walk()):
            yield subscript, size


def multiplies(a: Format, b: Format) -> bool:
    """Whether any target's tensor cores take the two, once a narrow one is widened or an f32 split."""
    if E8M0 in (a, b) or I32 in (a, b):
        return False
    narrow, wide = sorted((a, b), key=lambda format: format.bits)
    if wide is F32:
        return narrow in (F32, BF16)
    if narrow.bits == 4 and wide.bits == 8:
        return wide.is_float or not narrow.is_float
    return (wide.bits == 16 and narrow.bits <= 8) or bool(kinds_for(a, b))


def _as_stored(total: Reduce, summed: dict[Index, Size], tf32: bool) -> MatrixProduct | None:
    try:
        factors = factors_of(total)
    except SpecError:
        return None
    x, y = factors.operands
    own, other = (positions_in(each.read) - summed.keys() for each in (x, y))
    outside = (*factors.multipliers, *factors.divisors)
    if own == other or any(free_indices(each) & summed.keys() for each in outside):
        return None
    if not multiplies(x.read.tensor.format, y.read.tensor.format):
        casts = (node for node in total.body.walk() if isinstance(node, Cast))
        is_cast = any(cast.format is not F32 or cast.operand.kind == "f32" for cast in casts)
        if is_cast or not (own - other and other - own):
            return None  # any other is refused for its types
    elif not _scales_fit(factors, tf32):
        return None
    first, second = (Side(_times(each.reads), each, each.read.tensor.format) for each in (x, y))
    return MatrixProduct(summed, (first, second), factors.multipliers, factors.divisors, None)


def _scales_fit(factors: Factors, tf32: bool) -> bool:
    """A scale is applied by the tensor cores, while widening, or between two instructions."""
    x, y = factors.operands
    formats = x.read.tensor.format, y.read.tensor.format
    kinds = {(each.scale.tensor.format.name, each.block) if each.scale else None for each in (x, y)}
    sparse = any(each.read.tensor.sparse for each in (x, y))
    a, b = formats[::-1] if y.read.tensor.sparse else formats
    if len(kinds) == 1 and kinds_for(a, b, kinds.pop(), sparse):
        return True
    return all(
        _scale_fits(own.block, format, other, tf32, sparse)
        for own, format, other in ((x, *formats), (y, *formats[::-1]))
    )


def _scale_fits(block: int, own: Format, other: Format, tf32: bool, sparse: bool = False) -> bool:
    depth = 32 if own.bits <= 8 else 8 if tf32 and own is F32 else 16
    return (own.bits <= 8 and other in (F16, BF16)) or block % (depth << sparse) == 0


def _times(factors: Sequence[Expr], divisors: Sequence[Expr] = ()) -> Expr:
    graph = Graph()
    if len(factors) == 1 and not divisors:
        return factors[0]
    value: Expr = graph.number(1.0, divisors[0].span) if not factors else graph.convert(factors[0], "f32")
    for function, others in (("*", factors[1:]), ("/", divisors)):
        value = reduce(
            lambda x, y: graph.apply(function, x, graph.convert(y, "f32"), span=x.span), others, value
        )
    return value


def _range(format: Format) -> tuple[int, int]:
    least = -(1 << format.bits - 1) if format.signed else 0
    return least, least + (1 << format.bits) - 1


def _ends(expr: Expr, depth: int = 4) -> tuple[int, int] | None:
    """The least and the greatest that a short formula of integers can be."""
    match expr:
        case Read(kind="i32"):
            return _range(expr.tensor.format)
        case Number(kind="i32"):
            return int(expr.value), int(expr.value)
        case Apply(kind="i32", function=function, operands=(x, y)) if depth and function in _ARITHMETIC:
            if (left := _ends(x, depth - 1)) and (right := _ends(y, depth - 1)):
                corners = [_ARITHMETIC[function](a, b) for a in left for b in right]
                return min(corners), max(corners)
    return None


def _fits_f32(integers: Expr) -> bool:
    ends = _ends(integers)
    return bool(ends and max(map(abs, ends)) <= 1 << 24)


@dataclass
class _Factors:
    factors: list[Expr] = field(default_factory=list)
    divisors: list[Expr] = field(default_factory=list)
    conditions: list[Expr] = field(default_factory=list)

    @property
    def indices(self) -> frozenset[Index]:
        return frozenset().union(*map(positions_in, (*self.factors, *self.divisors)))

    @property
    def is_one_read(self) -> bool:
        return not self.divisors and len(self.factors) == 1 and isinstance(self.factors[0], Read)

    def stated(self) -> Format | None:
        """The type that it is stored in or cast to."""
        if operand := self.stored():
            return operand.read.tensor.format
        (only, *others) = [*self.factors, *self.divisors]
        return only.format if isinstance(only, Cast) and not others and not self.divisors else None

    def exact_byte(self) -> Format | None:
        """The type of 8 bits that holds whatever a formula of integers can be."""
        ends = _ends(self.factors[0]) if len(self.factors) == 1 and not self.divisors else None
        fits = (x for x in (I8, U8) if ends and _range(x)[0] <= ends[0] and ends[1] <= _range(x)[1])
        return next(fits, None)

    def stored(self, along: Index | None = None) -> Operand | None:
        """With `along`, a narrow tensor may have a scale."""
        reads = [factor for factor in self.factors if isinstance(factor, Read) and not is_lookup(factor)]
        if self.divisors or len(reads) != len(self.factors):
            return None
        if len(reads) == 1:
            return Operand(reads[0])
        if along is None or len(reads) != 2:
            return None
        read, scale = sorted(reads, key=lambda read: block_of(read, along) not in (None, 1))
        block = block_of(scale, along)
        fits = read.tensor.format.bits <= 8 and scale.tensor.format.is_float and (block or 0) > 1
        return (
            Operand(read, scale, block or 0) if fits and positions_in(scale) <= positions_in(read) else None
        )


_Indices = Callable[[Expr], frozenset[Index]]  # those that count as a factor's
_Split = tuple[_Factors, _Factors, list[Expr]]  # two sides, and the conditions that they share


class _Term:
    """A sum's term, taken apart into factors and shared out between two sides."""

    def __init__(self, total: Reduce, summed: dict[Index, Size]) -> None:
        self.total, self.summed = total, summed
        self.inside, self.outside = _Factors(), _Factors()
        self._written: list[Expr] = []  # the factors and divisors, in order
        self._paths: dict[Expr, str] = {}  # to each of those, from the top of the term
        self._add(total.body, "")

    def _varies(self, expr: Expr) -> bool:
        return not free_indices(expr).isdisjoint(self.summed)

    def _add(self, expr: Expr, path: str) -> None:
        if isinstance(expr, Cast) and expr.format is F32 and expr.operand.kind != "f32":
            expr = expr.operand if isinstance(expr.operand, Read | Cast) else expr
        self._written.append(expr)
        self._paths.setdefault(expr, path)
        whole = len(self.inside.factors) + len(self.outside.factors) >= limits.FACTORS.most
        match expr:
            case _ if not self._varies(expr):
                self.outside.factors.append(expr)
            case Apply(function="*", operands=(left, right)) if not whole:
                self._add(left, path + "l")
                self._add(right, path + "r")
            case Cast(operand=Apply(function="*") as exact) if (
                expr.format is F32 and _fits_f32(exact) and not whole
            ):
                self._add(exact, path)
            case Apply(function="/", operands=(left, right)):
                self._add(left, path + "l")
                self._written.append(right)
                self._paths.setdefault(right, path + "r")
                (self.inside if self._varies(right) else self.outside).divisors.append(right)
            case Apply(function="neg", operands=(operand,)):
                self._add(operand, path)
                self.outside.factors.append(Number(kind="i32", value=-1, span=expr.span))
            case _ if len(self.inside.factors) == 0 and self._is_all(expr) and (found := selected(expr, 0)):
                self.inside.conditions += conjuncts(found[0])
                self._add(found[1], path)
            case _:
                self.inside.factors.append(expr)

    def _is_all(self, expr: Expr) -> bool:
        """Whether no other factor varies, so that a `where` here is round the whole term."""
        node = self.total.body
        while node is not expr:
            if found := selected(node, 0):
                node = found[1]
            elif len(varying := [child for child in node.children if self._varies(child)]) == 1:
                (node,) = varying
            else:
                return False
        return True

    def product(self, tf32: bool) -> MatrixProduct | None:
        rows = sorted(self.inside.indices - self.summed.keys())
        splits = self._splits(rows, positions_in) or [*self._as_attention()]
        if not (splits := splits or self._splits(rows, self._own_indices)):
            return None
        x, y, shared = max(splits, key=lambda split: len(split[0].indices ^ split[1].indices))
        x, y = sorted((x, y), key=lambda side: min(map(self._written.index, side.factors + side.divisors)))
        for side in (side for side in (x, y) if not (side.stated() or side.stored(self.total.index))):
            self._keep_inside(side)
        sides = self._sides(x, y, tf32)
        if self.total.kind == "i32" and any(side.format.is_float for side in sides):
            return None  # an integer sum is exact
        outside = tuple(self.outside.factors), tuple(self.outside.divisors)
        return MatrixProduct(self.summed, sides, *outside, all_of(shared))

    def _splits(self, rows: list[Index], indices: _Indices) -> list[_Split]:
        return [split for pair in itertools.combinations(rows, 2) if (split := self._split(*pair, indices))]

    def _own_indices(self, factor: Expr) -> frozenset[Index]:
        """Without the rows that only choose which matrix it is of, as `group` does."""
        if any(map(self._varies, outermost_reductions(factor))):
            return positions_in(factor)
        graph, reads = Graph(), (x for x in factor.walk() if isinstance(x, Read) and self._varies(x))
        keys = {key: graph.number(0, key.span) for read in reads for key, _ in choices_in(read, self.summed)}
        own = positions_in(graph.replaced(factor, keys) if keys else factor)
        return own if own - self.summed.keys() else positions_in(factor)

    def _as_attention(self) -> Iterator[_Split]:
        """A softmax of a product by its keys' values, with one query or with the heads along the columns."""
        key, inside = self.total.index, self.inside
        for values in (x for x in inside.factors if isinstance(x, Read) and x.tensor.format.bits <= 16):
            weights = replace(inside, factors=[x for x in inside.factors if x is not values])
            nodes = {node for root in (*weights.factors, *weights.divisors) for node in root.walk()}
            totals = [x for root in (*weights.factors, *weights.divisors) for x in outermost_reductions(root)]
            sides = (s for x in totals if self._varies(x) and (p := product_of(x)) for s in p.sides)
            keys = [positions_in(side.value) for side in sides if key in positions_in(side.value)]
            if (
                any(isinstance(x, Reduce) and x.function in ("logsumexp", "max") for x in nodes)
                and any(positions_in(values) & weights.indices <= own for own in keys)
                and any(free_indices(x) and not self._varies(x) and x not in nodes for x in values.indices)
            ):
                yield weights, _Factors([values]), []

    def _keep_inside(self, side: _Factors) -> None:
        """A factor for each row of a formula is part of what is rounded, as a norm's is."""
        rows = side.indices
        for outside, inside in ((self.outside.factors, side.factors), (self.outside.divisors, side.divisors)):
            inside += [x for x in outside if free_indices(x) and free_indices(x) <= rows]
            inside.sort(key=self._written.index)
            outside[:] = [x for x in outside if x not in inside]

    def _split(self, m: Index, n: Index, indices: _Indices) -> _Split | None:
        """With `m` on one side alone and `n` on the other."""
        x, y = _Factors(), _Factors()
        every = [(each, False) for each in self.inside.factors] + [(e, True) for e in self.inside.divisors]
        for expr, divides in sorted(every, key=lambda each: indices(each[0]).isdisjoint((m, n))):
            has = indices(expr)
            if {m, n} <= has:
                return None
            side = max(
                (x, y),
                key=lambda s: (
                    (m if s is x else n) in has,
                    -len(has - s.indices),
                    not s.is_one_read,
                    self._nearness(expr, s),
                ),
            )
            (side.divisors if divides else side.factors).append(expr)
        if not all(
            any(i in indices(each) for each in (*s.factors, *s.divisors)) for i, s in ((m, x), (n, y))
        ):
            return None
        own_x, own_y, shared = x.indices - y.indices, y.indices - x.indices, list[Expr]()
        for condition in self.inside.conditions:
            in_x, in_y = (not free_indices(condition).isdisjoint(own) for own in (own_x, own_y))
            if in_x and in_y:
                return None
            (x.conditions if in_x else y.conditions if in_y else shared).append(condition)
        return x, y, shared

    def _nearness(self, factor: Expr, side: _Factors) -> int:
        """How deep the first multiplication lies that has both, so that `x * gain * w` rounds `x * gain`."""
        own, paths = self._paths[factor], [self._paths[x] for x in (*side.factors, *side.divisors)]
        return max((n for n in range(len(own)) if any(x.startswith(own[:n]) for x in paths)), default=0)

    def _sides(self, x: _Factors, y: _Factors, tf32: bool) -> tuple[Side, Side]:
        operands = [each.stored(self.total.index) for each in (x, y)]
        stated = [
            operand.read.tensor.format if operand else each.stated()
            for each, operand in zip((x, y), operands, strict=True)
        ]
        stated = [None if format in (E8M0, I32) else format for format in stated]
        if self.total.kind == "i32":
            stated = [own or each.exact_byte() for own, each in zip(stated, (x, y), strict=True)]
        formats = [
            own or (other if other and other.is_float and other.bits >= 16 else BF16)
            for own, other in (stated, stated[::-1])
        ]
        sides = []
        for each, operand, own, other in zip((x, y), operands, formats, formats[::-1], strict=True):
            if (
                operand
                and operand.scale
                and (each.conditions or not _scale_fits(operand.block, own, other, tf32))
            ):
                own = other if other.is_float and other.bits >= 16 else BF16
            mask = all_of(each.conditions)
            value = Graph().masked(mask, _times(each.factors, each.divisors))
            is_stored = operand and not mask and operand.read.tensor.format is own
            sides.append(Side(value, operand if is_stored else None, own, mask))
        return sides[0], sides[1]

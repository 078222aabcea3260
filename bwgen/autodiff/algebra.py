"""Gradients as products of factors under conditions, a form in which sums and products stay simple."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce

from bwgen.errors import Span
from bwgen.fuse.masks import unmasked
from bwgen.fuse.temporaries import Temporaries
from bwgen.isa.formats import F32, Format
from bwgen.lang import limits
from bwgen.lang.conditions import all_of, conjuncts, selected
from bwgen.lang.folding import constant
from bwgen.lang.nodes import Apply, Cast, Expr, Number
from bwgen.lang.patterns import Instance
from bwgen.lang.terms import Index, Reduce, Substitution, free_indices
from bwgen.signature import Size

_LOGICAL = ("<", "<=", ">", ">=", "==", "!=", "and", "or", "not")


@dataclass(frozen=True)
class Term:
    """`scale * factors / divisors` where all `conditions` hold, and elsewhere 0, whatever the factors are."""

    factors: tuple[Expr, ...] = ()
    divisors: tuple[Expr, ...] = ()
    conditions: tuple[Expr, ...] = ()
    scale: Fraction = Fraction(1)

    def __neg__(self) -> Term:
        return replace(self, scale=-self.scale)

    @property
    def parts(self) -> tuple[tuple[Expr, ...], ...]:
        return self.factors, self.divisors, self.conditions

    @property
    def indices(self) -> frozenset[Index]:
        return frozenset().union(*(free_indices(each) for part in self.parts for each in part))

    def mapped(self, rewrite: Callable[[Expr], Expr]) -> Term:
        factors, divisors, conditions = (tuple(map(rewrite, part)) for part in self.parts)
        return Term(factors, divisors, conditions, self.scale)

    def split(self, is_first: Callable[[Expr], bool]) -> tuple[Term, Term]:
        """Two terms whose product it is. The second has the scale."""
        first = [tuple(x for x in part if is_first(x)) for part in self.parts]
        second = [tuple(x for x in part if not is_first(x)) for part in self.parts]
        return Term(first[0], first[1], first[2]), Term(second[0], second[1], second[2], self.scale)

    def along(self, index: Index) -> tuple[Term, Term]:
        """What varies along the index, and what does not."""
        return self.split(lambda each: index in free_indices(each))

    def without(self, factor: Expr) -> Term:
        at = self.factors.index(factor)
        return replace(self, factors=(*self.factors[:at], *self.factors[at + 1 :]))


class Algebra:
    """Two expressions are alike if they differ only in the names that their reductions bind."""

    def __init__(self, temporaries: Temporaries, span: Span) -> None:
        self.temporaries, self.graph, self.span = temporaries, temporaries.graph, span
        self.key: Callable[[Expr], Instance] = temporaries.patterns.of

    def apply(self, function: str, *operands: Expr | int | float) -> Expr:
        values = (x if isinstance(x, Expr) else self.graph.number(x, self.span) for x in operands)
        kind = "bool" if function in _LOGICAL else None
        return self.graph.apply(function, *values, kind=kind, span=self.span)  # type: ignore[arg-type]

    def position(self, index: Index) -> Expr:
        return self.graph.position(index, self.span)

    def extent(self, size: Size) -> Expr:
        return self.graph.extent(size, self.span)

    def cast(self, format: Format, value: Expr) -> Expr:
        return self.graph.add(Cast(kind="f32", format=format, operand=value, span=self.span))

    def sum(self, index: Index, size: Size, body: Expr) -> Reduce:
        total = Reduce(kind="f32", function="sum", index=index, size=size, body=body, span=self.span)
        return self.graph.add(total)

    def renaming(self, old: Iterable[Index], new: Iterable[Index]) -> Substitution:
        return tuple((x, self.position(y)) for x, y in zip(old, new, strict=True) if x != y)

    def substituted(self, term: Term, values: Substitution) -> Term:
        return term.mapped(lambda each: self.substitute(each, values))

    def substitute(self, expr: Expr, values: Substitution) -> Expr:
        return self.graph.substitute(expr, values) if values else expr

    def where(self, condition: Expr, holds: bool = True) -> Term:
        return Term(conditions=tuple(conjuncts(condition if holds else self.apply("not", condition))))

    def term(self, expr: Expr, room: int = limits.FACTORS.most) -> Term:
        """An f32 expression, taken apart."""
        match expr:
            case Number(value=value) if math.isfinite(value) and value:
                return Term(scale=Fraction(value))
            case Cast(operand=Expr(kind="i32") as whole) if expr.format is F32 and (count := constant(whole)):
                return Term(scale=Fraction(count))
            case Apply(function="neg", operands=(operand,)):
                return -self.term(operand, room)
            case Apply(function="*", operands=(left, right)) if room > 1:
                first = self.term(left, room - 1)
                return self.times(first, self.term(right, room - sum(map(len, first.parts))))
            case Apply(function="/", operands=(left, right)) if room > 1:
                return self.over(self.term(left, room - 1), right)
            case Apply(function="exp", operands=(exponent,)):
                mask, score = unmasked(self.graph, exponent)
                return Term((self.like(expr, self.apply("exp", score)),), conditions=tuple(mask))
            case Apply(function="where") if room > 1 and (found := selected(expr, 0)):
                return self._selected(found[0], self.term(found[1], room - 1))
        return Term((expr,))

    def _selected(self, condition: Expr, term: Term) -> Term:
        """Dropout's condition narrows no loop, and stays a factor."""
        if not is_random(condition):
            return self.times(self.where(condition), term)
        kept = self.graph.masked(condition, self.expr(replace(term, conditions=())))
        return Term((kept,), conditions=term.conditions)

    def like(self, old: Expr, new: Expr) -> Expr:
        """The new expression, under the old one's name."""
        return self.temporaries.called(self.temporaries.name_of(old), new)

    def times(self, *terms: Term) -> Term:
        factors, divisors, conditions = ([x for term in terms for x in term.parts[n]] for n in range(3))
        common = self._count(factors) & self._count(divisors)
        distinct = {self.key(each): each for each in conditions}
        scale = math.prod((term.scale for term in terms), start=Fraction(1))
        return Term(self._less(factors, common), self._less(divisors, common), (*distinct.values(),), scale)

    def over(self, term: Term, divisor: Expr) -> Term:
        parts = self.term(divisor, 1)
        return self.times(term, Term(divisors=(divisor,)) if parts.factors else Term(scale=1 / parts.scale))

    def quotient(self, term: Term, part: Term) -> Term | None:
        """None unless the term has all of the other's factors, divisors and conditions."""
        counts = [self._count(each) for each in part.parts]
        if any(count - self._count(own) for count, own in zip(counts, term.parts, strict=True)):
            return None
        factors, divisors, conditions = map(self._less, term.parts, counts)
        return Term(factors, divisors, conditions, term.scale / part.scale)

    def _count(self, parts: Iterable[Expr]) -> Counter[Instance]:
        return Counter(map(self.key, parts))

    def _less(self, parts: Iterable[Expr], taken: Counter[Instance]) -> tuple[Expr, ...]:
        left, kept = taken.copy(), []
        for part in parts:
            left[self.key(part)] -= 1
            kept += [part] * (left[self.key(part)] < 0)
        return tuple(kept)

    def added(self, terms: Sequence[Term]) -> Term | None:
        """With what they share outside the brackets. None if they cancel."""
        terms = self._collected(terms)
        if len(terms) < 2:
            return terms[0] if terms else None
        shared = self._shared(terms)
        own = [self._less(term.conditions, self._count(shared.conditions)) for term in terms]
        either = self._are_opposite(own)
        if all(own) and not either:  # where none holds, no factor may turn the 0 into NaN
            any_holds = reduce(lambda x, y: self.apply("or", x, y), filter(None, map(all_of, own)))
            shared = replace(shared, conditions=(*shared.conditions, any_holds))
        rest = [
            replace(self.quotient(term, replace(shared, conditions=())) or term, conditions=conditions)
            for term, conditions in zip(terms, own, strict=True)
        ]
        if either:
            yes, no = (self.expr(replace(term, conditions=())) for term in rest)
            return self.times(shared, Term((self.apply("where", own[0][0], yes, no),)))
        parts = [part for term in rest for part in self._summands(term)]
        if len(self._collected(parts)) < len(rest):  # as in `(1 - y) - 1`
            simpler = self.added(parts)
            return simpler and self.times(shared, simpler)
        return self.times(shared, Term((self._written_sum(rest),)))

    def _summands(self, term: Term) -> list[Term]:
        match term:
            case Term(factors=(Apply(function="+" | "-" as sign, operands=(left, right)),), divisors=()):
                second = self.term(right) if sign == "+" else -self.term(right)
                return [self.times(replace(term, factors=()), part) for part in (self.term(left), second)]
        return [term]

    def _collected(self, terms: Sequence[Term]) -> list[Term]:
        found: dict[object, Term] = {}
        for term in terms:
            key = tuple(frozenset(self._count(part).items()) for part in term.parts)
            found[key] = replace(term, scale=term.scale + found[key].scale) if key in found else term
        return [term for term in found.values() if term.scale]

    def _shared(self, terms: Sequence[Term]) -> Term:
        common = (reduce(Counter.__and__, (self._count(term.parts[n]) for term in terms)) for n in range(3))
        factors, divisors, conditions = (
            self._less(part, self._count(part) - count)
            for part, count in zip(terms[0].parts, common, strict=True)
        )
        scale = terms[0].scale if all(abs(x.scale) == abs(terms[0].scale) for x in terms) else Fraction(1)
        is_negative = all(term.scale < 0 for term in terms)
        return Term(factors, divisors, conditions, -abs(scale) if is_negative else abs(scale))

    def _are_opposite(self, conditions: Sequence[Sequence[Expr]]) -> bool:
        if [*map(len, conditions)] != [1, 1]:
            return False
        (first,), (second,) = conditions
        return any(
            self._count(self.where(x, False).conditions) == self._count([y])
            for x, y in ((first, second), (second, first))
        )

    def _written_sum(self, terms: Sequence[Term]) -> Expr:
        first, *others = sorted(terms, key=lambda term: term.scale < 0)
        total = self.expr(first)
        for term in others:
            function, term = ("-", -term) if term.scale < 0 else ("+", term)
            total = self.apply(function, total, self.expr(term))
        return total

    def expr(self, term: Term) -> Expr:
        scale, factors = abs(term.scale), list(term.factors)
        divisors = list(term.divisors)
        if factors and scale.numerator == 1 and scale.denominator > 2:
            divisors.append(self.graph.number(float(scale.denominator), self.span))
        elif scale != 1 or not factors:
            factors.insert(0, self.graph.number(float(scale), self.span))
        if term.scale < 0:
            factors[0] = self.apply("neg", factors[0])
        value = reduce(lambda x, y: self.apply("*", x, y), factors)
        value = reduce(lambda x, y: self.apply("/", x, y), divisors, value)
        return self.graph.masked(all_of(term.conditions), value)


def is_random(expr: Expr) -> bool:
    return any(isinstance(node, Apply) and node.function == "uniform" for node in expr.walk())

"""Subscripts solved for their indices: which terms arrive at one place of the tensor that was read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bwgen.autodiff.algebra import Algebra, Term
from bwgen.fuse.temporaries import Scope
from bwgen.lang.nodes import Apply, Expr, Extent, Number
from bwgen.lang.terms import Group, Index, Position, affine, free_indices, is_within, scaled
from bwgen.signature import Size


@dataclass(frozen=True)
class Arrival:
    """The sum of `term` over `summed` is what arrives at a place."""

    term: Term
    summed: dict[Index, Size]
    keys: tuple[Expr, ...] = ()  # the subscripts that cannot be solved for, which are now conditions


@dataclass(frozen=True)
class _Solution:
    values: dict[Index, Expr]
    conditions: tuple[Expr, ...] = ()
    block: tuple[Index, Size] | None = None  # a new index to sum over
    shortens: bool = False  # whether the place is the better way to write the subscript


class Places:
    def __init__(self, algebra: Algebra) -> None:
        self.algebra, self.apply = algebra, algebra.apply

    def arrival(self, term: Term, scope: Scope, subscripts: Sequence[Expr], axes: Scope) -> Arrival:
        """`axes` must share no index with `scope`."""
        algebra, summed, keys = self.algebra, dict(scope), []
        pending = sorted(zip(subscripts, axes, strict=True), key=lambda x: not isinstance(x[0], Position))
        while pending:
            subscript, axis = pending.pop(0)
            solution = self._solved(subscript, algebra.position(axis), summed, axes[axis])
            if solution is None:
                keys += [subscript] * bool(free_indices(subscript) & summed.keys())
                term = algebra.times(algebra.where(self.apply("==", subscript, algebra.position(axis))), term)
                continue
            summed |= [solution.block] if solution.block else []
            sizes, conditions = {**summed, **axes}, [*solution.conditions]
            for index, value in solution.values.items():
                conditions += self.in_range(value, summed.pop(index), sizes)
            values = tuple(solution.values.items())
            if solution.shortens:
                term = term.mapped(partial(algebra.graph.replaced, nodes={subscript: algebra.position(axis)}))
            term = algebra.times(Term(conditions=tuple(conditions)), algebra.substituted(term, values))
            pending = [(algebra.substitute(x, values), axis) for x, axis in pending]
        return Arrival(term, summed, tuple(keys))

    def _solved(self, subscript: Expr, place: Expr, unknown: Scope, axis: Size) -> _Solution | None:
        return (
            self._as_piece(subscript, place, unknown, axis)
            or self._as_digits(subscript, place, unknown)
            or next(self._undone(subscript, place, unknown), None)
        )

    def _as_piece(self, subscript: Expr, place: Expr, unknown: Scope, axis: Size) -> _Solution | None:
        """`i` or `I + i` on an axis of several `I`. All the pieces then have one formula for `i`."""
        for own, offset in ((subscript, None), *_summands(subscript)):
            size = unknown.get(own.index) if isinstance(own, Position) else None
            if not (
                isinstance(own, Position) and size and size.dim == axis.dim and size.over == axis.over == 1
            ):
                continue
            count, rest = divmod(axis.times, size.times or axis.times + 1)
            number, extra = divmod(_multiple(offset, size), size.times or 1) if offset else (0, 0)
            if count > 1 and not rest and not extra and 0 <= number < count:
                first, end = (self.algebra.extent(scaled(size, n, 1)) for n in (number, number + 1))
                conditions = [self.apply(">=", place, first)] * (number > 0)
                conditions += [self.apply("<", place, end)] * (number < count - 1)
                return _Solution(
                    {own.index: self.apply("%", place, self.algebra.extent(size))}, (*conditions,)
                )
        return None

    def _as_digits(self, subscript: Expr, place: Expr, unknown: Scope) -> _Solution | None:
        """`32 * g + i`, where `i` runs to 32."""
        for low, high in _summands(subscript):
            if not (isinstance(low, Position) and low.index in unknown and _is(high, "*")):
                continue
            base = self.algebra.extent(unknown[low.index])
            for digit, other in (high.children, high.children[::-1]):
                is_free = isinstance(digit, Position) and digit.index in unknown.keys() - {low.index}
                if is_free and self.algebra.key(other) == self.algebra.key(base):
                    assert isinstance(digit, Position)
                    values = {
                        digit.index: self.apply("//", place, base),
                        low.index: self.apply("%", place, base),
                    }
                    return _Solution(values, shortens=True)
        return None

    def _undone(self, value: Expr, place: Expr, unknown: Scope) -> Iterator[_Solution]:
        """For each index that the value holds once, under operations that have an inverse."""
        apply, form = self.apply, affine(value)
        if isinstance(value, Position) and value.index in unknown:
            yield _Solution({value.index: place})
        elif form and form.index and form.index in unknown and form.over == 1 and 0 <= form.plus < form.times:
            remainder = apply("%", place, form.times)
            is_odd = (form.times, form.plus) == (2, 1)  # written as the opposite of even
            condition = apply("!=", remainder, 0) if is_odd else apply("==", remainder, form.plus)
            yield _Solution({form.index: apply("//", place, form.times)}, (condition,))
        elif form and form.index and form.index in unknown and (form.times, form.plus) == (1, 0):
            within = self.algebra.graph.fresh("r")
            first = apply("*", form.over, place)
            block = within, Size(None, form.over)
            yield _Solution({form.index: apply("+", first, self.algebra.position(within))}, (), block, True)
        elif _is(value, "neg"):
            yield from self._undone(value.children[0], apply("neg", place), unknown)
        elif isinstance(value, Apply) and value.function in ("+", "-"):
            for number, (own, other) in enumerate((value.operands, value.operands[::-1])):
                inverse = (
                    apply("-", place, other)
                    if value.function == "+"
                    else (apply("-", other, place) if number else apply("+", place, other))
                )
                found = self._undone(own, inverse, unknown)
                yield from (each for each in found if free_indices(other).isdisjoint(each.values))

    def in_range(self, value: Expr, size: Size, scope: Scope) -> list[Expr]:
        """The conditions under which `0 <= value < size`, but for those that always hold."""
        limit = _limit(value, scope)
        conditions = [self.apply(">=", value, 0)] * (not _is_natural(value))
        return conditions + [self.apply("<", value, self.algebra.extent(size))] * (
            not (limit and is_within(limit, size))
        )

    def without_equalities(self, term: Term, summed: Scope, scope: Scope) -> tuple[Term, dict[Index, Size]]:
        """A sum over `e` under the condition `key == e` has one term at most."""
        for condition in (each for each in term.conditions if _is(each, "==")):
            for place, key in (condition.children, condition.children[::-1]):
                if isinstance(place, Position) and place.index in summed.keys() - free_indices(key):
                    others = replace(term, conditions=tuple(x for x in term.conditions if x is not condition))
                    inside = Term(conditions=(*self.in_range(key, summed[place.index], scope),))
                    term = self.algebra.times(inside, self.algebra.substituted(others, ((place.index, key),)))
                    rest = {index: size for index, size in summed.items() if index != place.index}
                    return self.without_equalities(term, rest, scope)
        return term, dict(summed)


def _is(expr: Expr, function: str) -> bool:
    return isinstance(expr, Apply) and expr.function == function


def _summands(expr: Expr) -> list[tuple[Expr, ...]]:
    return [expr.children, expr.children[::-1]] if _is(expr, "+") else []


def _multiple(offset: Expr, size: Size) -> int:
    """How many of the size's dim, or of ones, it is. Negative if it is no such thing."""
    match offset:
        case Extent() if offset.size.dim == size.dim and offset.size.over == 1:
            return offset.size.times
        case Number() if size.dim is None:
            return int(offset.value)
        case Apply(function="*", operands=(Number(value=times), Extent() as dim)) if times > 0:
            return int(times) * _multiple(dim, size)
    return -1


def _is_natural(value: Expr) -> bool:
    """Whether it cannot be negative."""
    if isinstance(value, Apply):
        operands = value.operands[value.function == "%" :]
        return value.function in ("+", "*", "//", "%") and all(map(_is_natural, operands))
    return isinstance(value, Position | Group | Extent) or (isinstance(value, Number) and value.value >= 0)


def _limit(value: Expr, scope: Scope) -> Size | None:
    """A size that it stays below."""
    match value:
        case Position():
            return scope[value.index]
        case Apply(function="%", operands=(_, Extent(size=size))):
            return size
        case Apply(function="%", operands=(_, Number(value=count))) if count > 0:
            return Size(None, int(count))
        case Apply(function="//", operands=(own, Number(value=count))) if count > 0:
            return (limit := _limit(own, scope)) and scaled(limit, 1, int(count))
        case Apply(function="-", operands=(own, other)) if _is_natural(other):
            return _limit(own, scope)
    return None

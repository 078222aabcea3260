"""A condition round a reduction's term, as a stretch of the index that a loop can be narrowed to."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, reduce
from typing import NamedTuple

from bwgen.errors import Span
from bwgen.lang.nodes import Apply, Cast, Expr, Number, Read
from bwgen.lang.terms import Graph, Index, Position, Reduce, affine, free_indices
from bwgen.signature import LARGEST_I32

_IDENTITIES = {"sum": 0, "min": math.inf, **dict.fromkeys(("max", "argmax", "logsumexp"), -math.inf)}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "=="}
_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}

_FAR = 2**30  # a bound from memory is kept within this, so that adding an index to it does not wrap

_Ends = tuple[Expr | None, Expr | None]  # `first <= value < end`


class Stretch(NamedTuple):
    """The condition is `first <= index < end` and `rest`. The bounds may lie outside the index's range."""

    first: Expr | None
    end: Expr | None
    rest: Expr | None


def guarded(total: Reduce) -> tuple[Expr | None, Expr]:
    """The condition under which a term counts, and the term."""
    conditions, term = [], total.body
    while found := selected(term, _IDENTITIES[total.function]):
        conditions.append(found[0])
        term = found[1]
    return all_of(conditions), term


def selected(expr: Expr, otherwise: float) -> tuple[Expr, Expr] | None:
    """The condition and the value, of a `where` that has this number on one side."""
    if not (isinstance(expr, Apply) and expr.function == "where"):
        return None
    condition, yes, no = expr.operands
    if _number(no) == otherwise:
        return condition, yes
    return (_negated(condition), no) if _number(yes) == otherwise else None


def _number(expr: Expr) -> float | None:
    match expr:
        case Number():
            return expr.value
        case Cast(operand=Number(value=0)) if expr.format.signed:
            return 0
        case Apply(function="neg", operands=(operand,)) if (value := _number(operand)) is not None:
            return -value
    return None


def _negated(condition: Expr) -> Expr:
    graph, span = Graph(), condition.span
    match condition:
        case Apply(function="not", operands=(operand,)):
            return operand
        case Apply(function="or" | "and" as function, operands=operands):
            return graph.apply("or" if function == "and" else "and", *map(_negated, operands), span=span)
        case Apply(function=relation, operands=(left, right)) if relation in _NEGATED and left.kind == "i32":
            return graph.apply(_NEGATED[relation], left, right, kind="bool", span=span)
    return graph.apply("not", condition, span=span)


def conjuncts(condition: Expr | None) -> Iterator[Expr]:
    seen, pending = {condition}, [condition] if condition else []
    while pending:
        part = pending.pop()
        if isinstance(part, Apply) and part.function == "not":
            part = _negated(part.operands[0])
        if isinstance(part, Apply) and part.function == "and":
            pending += [operand for operand in dict.fromkeys(part.operands[::-1]) if operand not in seen]
            seen.update(part.operands)
        else:
            yield part


def all_of(conditions: Iterable[Expr]) -> Expr | None:
    return _joined("and", conditions)


def _joined(function: str, operands: Iterable[Expr | None]) -> Expr | None:
    given = [operand for operand in operands if operand]
    return reduce(lambda x, y: Graph().apply(function, x, y, span=x.span), given) if given else None


def stretch_of(condition: Expr | None, index: Index) -> Stretch:
    """A part that no stretch is exactly, as `or` seldom is, stays in `rest`, and may still give bounds."""
    parts = list(conjuncts(condition))
    solved = [_Solver(index, x.span).solved(x) if index in free_indices(x) else _UNSOLVED for x in parts]
    both = _intersection(solved)
    return Stretch(
        both.first, both.end, all_of(x for x, own in zip(parts, solved, strict=True) if not own.is_exact)
    )


class _Solved(NamedTuple):
    first: Expr | None
    end: Expr | None
    is_exact: bool  # or else the condition only implies these


_UNSOLVED = _Solved(None, None, False)


def _intersection(parts: Sequence[_Solved]) -> _Solved:
    firsts, ends = (x.first for x in parts), (x.end for x in parts)
    return _Solved(_joined("maximum", firsts), _joined("minimum", ends), all(x.is_exact for x in parts))


def _union(x: _Solved, y: _Solved) -> _Solved:
    first = x.first and y.first and _joined("minimum", (x.first, y.first))
    end = x.end and y.end and _joined("maximum", (x.end, y.end))
    has_no_gap = not (x.first or y.first) or not (x.end or y.end)
    return _Solved(first, end, x.is_exact and y.is_exact and has_no_gap)


class _Solver:
    """Solves comparisons of integers for an index, by undoing one operation after another."""

    def __init__(self, index: Index, span: Span) -> None:
        self.index, self.span, self.graph = index, span, Graph()
        self.solved = cache(self._solved)

    def _solved(self, condition: Expr) -> _Solved:
        if not self._varies(condition):
            return _Solved(None, self._apply("where", condition, LARGEST_I32, 0), True)
        match condition:
            case Apply(function="not", operands=(operand,)) if not _is_not(other := _negated(operand)):
                return self.solved(other)
            case Apply(function="and", operands=operands):
                return _intersection([*map(self.solved, operands)])
            case Apply(function="or", operands=operands):
                other, own = sorted(operands, key=self._varies)
                if self._varies(other):
                    return _union(*map(self.solved, operands))
                return self._either(other, _Solved(None, None, True), self.solved(own))
            case Apply(function="!=", operands=(Apply(function="where") as chosen, Number(value=0))):
                choice, *sides = chosen.operands
                truths = [x.operand for x in sides if isinstance(x, Cast) and x.operand.kind == "bool"]
                if len(truths) == 2 and not self._varies(choice):
                    return self._either(choice, *map(self.solved, truths))
        ends = self._compared(condition)
        return _Solved(*ends, True) if ends else _UNSOLVED

    def _either(self, choice: Expr, yes: _Solved, no: _Solved) -> _Solved:
        return _Solved(*self._chosen(choice, yes[:2], no[:2], (0, LARGEST_I32)), yes.is_exact and no.is_exact)

    def _chosen(self, choice: Expr, yes: _Ends, no: _Ends, unbounded: tuple[int, int]) -> _Ends:
        sides = zip(yes, no, unbounded, strict=True)
        first, end = ((x or y) and self._apply("where", choice, x or far, y or far) for x, y, far in sides)
        return first, end

    def _compared(self, comparison: Expr) -> _Ends | None:
        if not (isinstance(comparison, Apply) and comparison.function in _MIRRORED):
            return None
        relation, (own, other) = comparison.function, comparison.operands
        if self._varies(other):
            relation, own, other = _MIRRORED[relation], other, own
        if own.kind != "i32" or self._varies(other):
            return None
        after = self._apply("+", self._apply("minimum", other, LARGEST_I32 - 1), 1)
        ends = {"<": (None, other), "<=": (None, after), ">": (after, None), ">=": (other, None)}
        first, end = ends.get(relation, (other, after))
        if not isinstance(own, Position) and any(isinstance(x, Read) for x in other.walk()):
            first, end = self._within(first, _FAR), self._within(end, _FAR)
        return self._undone(own, (first, end))

    def _varies(self, expr: Expr) -> bool:
        return self.index in free_indices(expr)

    def _apply(self, function: str, *operands: Expr | int) -> Expr:
        return applied(self.graph, self.span, function, *operands)

    def _within(self, value: Expr | None, most: Expr | int) -> Expr | None:
        least = -most if isinstance(most, int) else self._apply("neg", most)
        return value and self._apply("maximum", self._apply("minimum", value, most), least)

    def _subtracted(self, origin: Expr | int, ends: _Ends) -> _Ends:
        first, end = (x and self._apply("+", self._apply("-", origin, x), 1) for x in ends[::-1])
        return first, end

    def _undone(self, value: Expr, ends: _Ends) -> _Ends | None:
        if isinstance(value, Position):
            return ends if value.index == self.index else None
        if not isinstance(value, Apply) or sum(map(self._varies, value.operands)) != 1:
            return None
        function, own, other = value.function, value.operands[0], value.operands[-1]
        is_second = not self._varies(own)
        own, other = (other, own) if is_second else (own, other)
        count = form.plus if (form := affine(other)) and form.index is None else 0
        apply = self._apply
        if function == "neg" or (function == "-" and is_second):
            first, end = self._subtracted(0 if function == "neg" else other, ends)
        elif function in ("+", "-"):
            first, end = (x and apply("-" if function == "+" else "+", x, other) for x in ends)
        elif function == "abs" and not ends[0]:
            first, end = self._subtracted(0, ends)[0], ends[1]
        elif function == "*" and count > 0:
            first, end = (x and apply("+", apply("//", apply("-", x, 1), count), 1) for x in ends)
        elif function == "//" and count > 0 and not is_second:
            clamped = (self._within(x, LARGEST_I32 // count) for x in ends)
            first, end = (x and apply("*", x, count) for x in clamped)
        elif function == "//" and not (is_second or form):
            first, end = self._before_division(other, ends)
        else:
            return None
        return self._undone(own, (first, end))

    def _before_division(self, divisor: Expr, ends: _Ends) -> _Ends:
        """By a number that only the call knows. A negative one reverses the order, and 0 gives 0."""
        apply, far = self._apply, (-_FAR, _FAR)
        size = apply("minimum", apply("abs", divisor), _FAR - 1)
        most = apply("+", apply("//", _FAR - 1, size), 1)
        first, end = (x and apply("*", x, size) for x in (self._within(each, most) for each in ends))
        has_zero = all_of(apply(relation, x, 0) for x, relation in zip(ends, ("<=", ">"), strict=True) if x)
        assert has_zero
        by_zero = None, apply("where", has_zero, _FAR, -_FAR)
        others = self._chosen(apply("==", divisor, 0), by_zero, self._subtracted(0, (first, end)), far)
        return self._chosen(apply(">", divisor, 0), (first, end), others, far)


def _is_not(condition: Expr) -> bool:
    return isinstance(condition, Apply) and condition.function == "not"


def applied(graph: Graph, span: Span, function: str, *operands: Expr | int) -> Expr:
    """An operation on integers or truth values, some of which may be Python's."""
    values = (graph.number(x, span) if isinstance(x, int) else x for x in operands)
    return graph.apply(function, *values, kind="bool" if function in _NEGATED else None, span=span)

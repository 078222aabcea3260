"""A condition round a reduction's term, as a stretch of the index that a loop can be narrowed to."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import NamedTuple

from bwgen.errors import Span
from bwgen.lang.nodes import Apply, Cast, Expr, Number
from bwgen.lang.terms import Graph, Index, Position, Reduce, affine, free_indices
from bwgen.signature import LARGEST_I32

_IDENTITIES = {"sum": 0, "min": math.inf, **dict.fromkeys(("max", "argmax", "logsumexp"), -math.inf)}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "=="}
_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}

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
        case Apply(function="or", operands=operands):
            return graph.apply("and", *map(_negated, operands), span=span)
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
    solved = {part: _Solver(index, part.span).ends(part) for part in conjuncts(condition)}
    found = [ends for ends in solved.values() if ends]
    return Stretch(
        _joined("maximum", (first for first, _ in found)),
        _joined("minimum", (end for _, end in found)),
        all_of(part for part, ends in solved.items() if not ends),
    )


class _Solver:
    """Solves a comparison of integers for an index, by undoing one operation after another."""

    def __init__(self, index: Index, span: Span) -> None:
        self.index, self.span, self.graph = index, span, Graph()

    def ends(self, comparison: Expr) -> _Ends | None:
        if not (isinstance(comparison, Apply) and comparison.function in _MIRRORED):
            return None
        relation, (own, other) = comparison.function, comparison.operands
        if self._varies(other):
            relation, own, other = _MIRRORED[relation], other, own
        if own.kind != "i32" or self._varies(other):
            return None
        after = self._apply("+", self._apply("minimum", other, LARGEST_I32 - 1), 1)
        ends = {"<": (None, other), "<=": (None, after), ">": (after, None), ">=": (other, None)}
        return self._undone(own, ends.get(relation, (other, after)))

    def _varies(self, expr: Expr) -> bool:
        return self.index in free_indices(expr)

    def _apply(self, function: str, *operands: Expr | int) -> Expr:
        values = (self.graph.number(x, self.span) if isinstance(x, int) else x for x in operands)
        return self.graph.apply(function, *values, span=self.span)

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
            origin = 0 if function == "neg" else other
            first, end = (x and apply("+", apply("-", origin, x), 1) for x in ends[::-1])
        elif function in ("+", "-"):
            first, end = (x and apply("-" if function == "+" else "+", x, other) for x in ends)
        elif function == "*" and count > 0:
            first, end = (x and apply("+", apply("//", apply("-", x, 1), count), 1) for x in ends)
        elif function == "//" and count > 0 and not is_second:
            most = LARGEST_I32 // count
            clamped = (x and apply("maximum", apply("minimum", x, most), -most) for x in ends)
            first, end = (x and apply("*", x, count) for x in clamped)
        else:
            return None
        return self._undone(own, (first, end))

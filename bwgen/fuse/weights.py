"""The weights of a sum over keys, taken apart: a mask, scores, a softmax, and further factors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from bwgen.lang.conditions import conjuncts, selected
from bwgen.lang.folding import constant, without_idle_casts
from bwgen.lang.nodes import Apply, Cast, Expr, Extent
from bwgen.lang.terms import Graph, Index, free_indices

Scaling = list[tuple[str, Expr]]  # `*` or `/`, and by what


@dataclass
class Weights:
    """`exp(scores - shift)` if there are scores, by `factors` where `conditions` hold, and by `outside`."""

    key: Index
    scores: Expr | None = None
    shift: Expr | None = None
    factors: Scaling = field(default_factory=list)
    conditions: list[Expr] = field(default_factory=list)
    outside: Scaling = field(default_factory=list)  # these do not vary along the keys

    def varies(self, expr: Expr) -> bool:
        return self.key in free_indices(expr)

    def add(self, expr: Expr, graph: Graph, room: int = 16) -> None:
        expr = without_idle_casts(expr)
        match expr:
            case _ if not self.varies(expr):
                self.outside.append(("*", expr))
            case Apply(function="*", operands=(left, right)) if room > 1:
                self.add(left, graph, room // 2)
                self.add(right, graph, room // 2)
            case Apply(function="/", operands=(left, right)) if not self.varies(right):
                self.add(left, graph, room)
                self.outside.append(("/", right))
            case Apply(function="exp", operands=(exponent,)) if self.scores is None:
                self.scores, self.shift = self.shifted(exponent)
            case _ if found := selected(expr, 0):
                self.conditions += conjuncts(found[0])
                self.add(found[1], graph, room)
            case _:
                self.factors.append(("*", expr))

    def shifted(self, exponent: Expr) -> tuple[Expr, Expr | None]:
        """Scores, and what is taken from all of a row's."""
        is_shifted = (
            isinstance(exponent, Apply) and exponent.function == "-" and not self.varies(exponent.operands[1])
        )
        return (exponent.children[0], exponent.children[1]) if is_shifted else (exponent, None)


def scaled(graph: Graph, value: Expr, by: Scaling) -> Expr:
    for function, other in by:
        value = graph.apply(function, value, graph.convert(other, "f32"), span=value.span)
    return value


def unmasked(graph: Graph, scores: Expr) -> tuple[list[Expr], Expr]:
    """The conditions outside which scores are -inf, and the scores inside."""
    if found := selected(scores, -math.inf):
        conditions, inner = unmasked(graph, found[1])
        return [*conjuncts(found[0]), *conditions], inner
    if isinstance(scores, Apply) and scores.function in ("+", "-", "*", "/"):
        for number in (0, 1) if scores.function in ("+", "*") else (0,):
            own, other = scores.operands[number], scores.operands[1 - number]
            if (scores.function in ("+", "-") or is_positive(other)) and selected(own, -math.inf):
                conditions, inner = unmasked(graph, own)
                return conditions, graph.replaced(scores, {own: inner})
    return [], scores


def gains_of(scores: Expr, key: Index) -> tuple[Expr, Scaling]:
    """Scores without their outermost factors that do not vary along the keys, and those."""
    if isinstance(scores, Apply) and scores.function in ("*", "/"):
        for own, other in _orders(scores):
            if key not in free_indices(other):
                inner, gains = gains_of(own, key)
                return inner, [*gains, (scores.function, other)]
    return scores, []


def _orders(expr: Apply) -> Iterator[tuple[Expr, ...]]:
    yield expr.operands
    if expr.function == "*":
        yield expr.operands[::-1]


def is_positive(expr: Expr, depth: int = 8) -> bool:
    """In every call that has anything to compute."""
    if isinstance(expr, Apply) and expr.function in ("*", "/", "sqrt", "rsqrt"):
        return depth > 0 and all(is_positive(operand, depth - 1) for operand in expr.operands)
    if isinstance(expr, Cast) and expr.format.bits == 32 and expr.kind == "f32":
        return is_positive(expr.operand, depth)
    return isinstance(expr, Extent) or (not expr.children and 0 < (constant(expr) or 0) < math.inf)

"""The weights of a sum over keys, taken apart: a mask, scores, a softmax, and further factors."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cache

from bwgen.fuse.masks import outweighed, unmasked
from bwgen.lang.conditions import all_of, conjuncts, selected
from bwgen.lang.folding import constant, without_idle_casts
from bwgen.lang.nodes import Apply, Expr, Read
from bwgen.lang.terms import Graph, Index, Reduce, free_indices, outermost_reductions

Scaling = list[tuple[str, Expr]]  # `*` or `/`, and by what

_MOST_FACTORS = 16


@dataclass
class Weights:
    """The term of a reduction.

    It is `exp(scores - shift)` under `mask` if there are scores, by `factors` where `conditions` hold, and by
    `outside`.
    """

    graph: Graph
    total: Reduce
    scores: Expr | None = None
    mask: list[Expr] = field(default_factory=list)
    shift: Expr | None = None
    factors: Scaling = field(default_factory=list)
    conditions: list[Expr] = field(default_factory=list)
    outside: Scaling = field(default_factory=list)  # these do not vary along the keys

    def varies(self, expr: Expr) -> bool:
        return self.total.index in free_indices(expr)

    def add(self, expr: Expr, room: int = _MOST_FACTORS) -> None:
        graph, expr = self.graph, without_idle_casts(expr)
        match expr:
            case _ if not self.varies(expr):
                self.outside += [] if constant(expr) == 1 else [("*", expr)]
            case Apply(function="*", operands=(left, right)) if room > 1:
                self.add(left, room // 2)
                self.add(right, room // 2)
            case Apply(function="/", operands=(left, right)) if not self.varies(right):
                self.add(left, room)
                self.outside.append(("/", right))
            case Apply(function="exp" | "exp2", operands=(exponent,)) if self._are_scores(exponent):
                base = [("*", graph.number(math.log(2), expr.span))] * (expr.function == "exp2")
                scores, shift = self._shifted(exponent)
                self.shift = shift and scaled(graph, shift, [*base])
                self.set_scores(scaled(graph, scores, [*base]))
            case _ if found := selected(expr, 0):
                self.conditions += [graph.replaced(part, {}) for part in conjuncts(found[0])]
                self.add(found[1], room)
            case _:
                conditions, inner = unmasked(graph, expr, 0)
                self.conditions += conditions
                if inner is expr:
                    self.factors.append(("*", expr))
                else:
                    self.add(inner, room)

    def set_scores(self, scores: Expr) -> None:
        self.mask, self.scores = unmasked(self.graph, scores)
        self.mask += outweighed(self.graph, self.scores, self.mask, self.total.index, self.total.size)

    @property
    def masked_scores(self) -> Expr:
        assert self.scores
        return masked_scores(self.graph, all_of(self.mask), self.scores)

    def masking(self) -> Weights:
        """With its conditions in the mask, so that the scores' statistics leave those keys out too."""
        return replace(self, mask=[*dict.fromkeys([*self.mask, *self.conditions])], conditions=[])

    def formulas(self) -> tuple[list[Expr], Expr, Expr | None]:
        """The mask, the score, and under a softmax the further factor."""
        graph, one = self.graph, self.graph.number(1.0, self.total.span)
        factor = (
            scaled(graph, graph.convert(self.factors[0][1], "f32"), self.factors[1:])
            if self.factors
            else None
        )
        if not self.scores:
            return self.conditions, factor or one, None
        kept = all_of(part for part in self.conditions if part not in self.mask)
        return self.mask, self.scores, graph.masked(kept, factor or one) if kept else factor

    def _are_scores(self, exponent: Expr) -> bool:
        return self.scores is None and any(map(self.varies, outermost_reductions(exponent)))

    def _shifted(self, exponent: Expr, is_outermost: bool = True) -> tuple[Expr, Expr | None]:
        """Scores, and what is taken from all of a row's. A bias stays with them, and a statistic not."""
        graph, (inner, gains) = self.graph, gains_of(exponent, self.total.index)
        if not (isinstance(inner, Apply) and inner.function == "-") or self.varies(last := inner.operands[1]):
            return exponent, None
        if not ((is_outermost and not gains) or self._is_statistic(last)):
            return exponent, None
        scores, shift = self._shifted(inner.operands[0], False)
        shift = graph.apply("+", shift, last, span=last.span) if shift else last
        return scaled(graph, scores, gains), scaled(graph, shift, gains)

    def _is_statistic(self, expr: Expr) -> bool:
        return any(x.size == self.total.size for x in outermost_reductions(expr))


def masked_scores(graph: Graph, mask: Expr | None, scores: Expr) -> Expr:
    lowest = graph.number(-math.inf, scores.span)
    return graph.apply("where", mask, scores, lowest, span=scores.span) if mask else scores


def scaled(graph: Graph, value: Expr, by: Scaling) -> Expr:
    for function, other in by:
        value = graph.apply(function, value, graph.convert(other, "f32"), span=value.span)
    return value


def gains_of(scores: Expr, key: Index, depth: int = 8) -> tuple[Expr, Scaling]:
    """Scores without their factors that do not vary along the keys, and those."""
    if not (isinstance(scores, Apply) and scores.function in ("*", "/") and scores.kind == "f32" and depth):
        return scores, []
    left, right = scores.operands
    if scores.function == "*" and key not in free_indices(left):
        left, right = right, left
    inner, gains = gains_of(left, key, depth - 1)
    if key not in free_indices(right):
        return inner, [*gains, (scores.function, right)]
    return (Graph().apply(scores.function, inner, right, span=scores.span), gains) if gains else (scores, [])


def with_joined_gains(graph: Graph, formula: Expr, key: Index) -> Expr:
    """With `x / a / b` as `x * (1 / a / b)`, whose factor a kernel works out ahead of its loop."""

    @cache
    def joined(expr: Expr) -> Expr:
        if isinstance(expr, Reduce | Read) or key not in free_indices(expr):
            return expr
        inner, gains = gains_of(expr, key)
        if not (gains[1:] or "/" in dict(gains)):
            return expr.with_children(joined)
        return scaled(graph, joined(inner), [("*", scaled(graph, graph.number(1.0, expr.span), gains))])

    return joined(formula)

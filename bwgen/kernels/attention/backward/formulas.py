"""A problem's formulas, arranged so that little is left to do for each pair of rows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import cache
from math import e, log2

from bwgen.fuse.backward.problem import Backward, Score
from bwgen.fuse.backward.terms import factors_in, multiplied
from bwgen.fuse.problem import Apply, Axis, Cast, Expr, Number, Read
from bwgen.fuse.weights import Scaling
from bwgen.lang.conditions import all_of
from bwgen.lang.folding import folded
from bwgen.lang.terms import Graph

_PAIR = frozenset({Axis.M, Axis.K})


class Formulas:
    def __init__(self, problem: Backward, skips: Collection[Expr], defers: bool) -> None:
        """With `defers`, the weights and the terms lack the mask's conditions, which few steps need."""
        graph = Graph()
        arranged = _arranger(graph)
        condition = all_of(arranged(each) for each in problem.conditions if each not in skips)
        condition = condition and graph.replaced(condition, {})
        self.deferred, condition = ([condition], None) if defers and condition else ([], condition)
        self.of = {each: graph.masked(condition, arranged(each.weights)) for each in problem.sums}
        self.weights = [*dict.fromkeys(self.of.values())]
        self.targets = [each.target for each in problem.scalars]
        self.terms = [graph.masked(condition, arranged(each.value)) for each in problem.scalars]
        self.of_scalars = [*self.terms, *(index for target in self.targets for index in target.indices)]
        self._roots = roots = [*self.weights, *self.of_scalars, *self.deferred]
        self.vectors = largest(roots, _is_vector)
        """They vary only along the loop and read memory, so a warp of their own evaluates them ahead."""
        self.fixed = largest(roots, lambda x: Axis.K not in x.axes and not isinstance(x, Number))

    @property
    def is_heavy(self) -> bool:
        """Whether each pair has a load or a hash, for which ptxas takes many registers."""
        nodes = (x for root in self._roots for x in root.walk() if x.axes >= _PAIR)
        return any(isinstance(x, Read) or (isinstance(x, Apply) and x.function == "uniform") for x in nodes)

    @property
    def has_distances(self) -> bool:
        """Whether each pair converts an integer, as ALiBi does. ptxas holds many of those at once."""
        nodes = (x for root in self.weights for x in root.walk() if isinstance(x, Cast))
        return any(x.axes >= _PAIR and x.operand.kind == "i32" for x in nodes)

    def carried(self, formulas: Iterable[Expr]) -> list[Expr]:
        """What they need for each pair that does not need the second product."""
        return [x for x in largest(formulas, lambda x: not needs_second(x)) if x.axes >= _PAIR]


def needs_second(formula: Expr) -> bool:
    return any(isinstance(x, Score) and x.number for x in formula.walk())


def _is_vector(expr: Expr) -> bool:
    reads = (x for x in expr.walk() if isinstance(x, Read) and Axis.K in x.axes)
    return expr.kind != "bool" and Axis.M not in expr.axes and any(reads)


def largest(formulas: Iterable[Expr], holds: Callable[[Expr], bool]) -> list[Expr]:
    """Their parts for which it holds, and which they do not only use through another such part."""
    found, pending = [], [*dict.fromkeys(formulas)]
    for node in pending:
        if holds(node):
            found.append(node)
        else:
            pending += [child for child in dict.fromkeys(node.children) if child not in pending]
    return found


def _arranger(graph: Graph) -> Callable[[Expr], Expr]:
    """Gathers what a row or a column shares, so that `exp(s * c - lse)` is an fma and an ex2."""

    def apply(function: str, *operands: Expr) -> Expr:
        return graph.add(folded(graph.apply(function, *operands, span=operands[0].span)))

    def rank(expr: Expr) -> tuple[bool, ...]:
        return needs_second(expr), expr.axes >= _PAIR, Axis.K in expr.axes, bool(expr.axes)

    def product(factors: Scaling, like: Expr) -> Expr:
        value = multiplied(graph, factors[:1], like)
        for function, other in factors[1:]:
            value = apply(function, value, other)
        return value

    def terms(expr: Expr, by: Scaling, room: int = 16) -> list[Scaling]:
        if room > 1 and expr.axes >= _PAIR and isinstance(expr, Apply) and expr.function in ("+", "-"):
            sign = [("*", graph.number(-1.0, expr.span))] * (expr.function == "-")
            return terms(expr.operands[0], by, room // 2) + terms(expr.operands[1], [*by, *sign], room // 2)
        factors = factors_in(graph, expr) if expr.axes >= _PAIR else [("*", expr)]
        own = [
            *by,
            *((function, x if x is expr and not opens(x) else arranged(x)) for function, x in factors),
        ]
        return [sorted(own, key=lambda factor: rank(factor[1]))]

    def opens(expr: Expr) -> bool:
        return not (isinstance(expr, Apply) and expr.function in ("+", "-", "*", "/", "neg"))

    def total(expr: Expr, by: Scaling) -> Expr:
        first, *others = sorted(terms(expr, by), key=lambda term: rank(term[-1][1]) if term else ())
        value = product(first, expr)
        for term in others:
            if term[1:] and term[-1][0] == "*" and term[-1][1].axes >= _PAIR:
                value = apply("fma", product(term[:-1], expr), term[-1][1], value)
            else:
                value = apply("+", value, product(term, expr))
        return value

    @cache
    def arranged(expr: Expr) -> Expr:
        if expr.kind == "f32" and expr.axes >= _PAIR and isinstance(expr, Apply):
            if expr.function == "exp":
                return apply("exp2", total(expr.operands[0], [("*", graph.number(log2(e), expr.span))]))
            if not opens(expr):
                return total(expr, [])
        return graph.add(expr.with_children(arranged))

    return arranged

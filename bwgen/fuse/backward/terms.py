"""A term as its factors, and the conditions outside which it is 0."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache

from bwgen.fuse.masks import unmasked
from bwgen.fuse.weights import Scaling, scaled
from bwgen.lang.conditions import conjuncts, selected
from bwgen.lang.folding import without_idle_casts
from bwgen.lang.nodes import Apply, Cast, Expr, Number
from bwgen.lang.terms import Graph


def factors_in(graph: Graph, expr: Expr, room: int = 64) -> Scaling:
    """`room` stops a chain of squares from being written out."""
    expr = without_idle_casts(expr)
    match expr if expr.kind == "f32" and room > 1 else None:
        case Apply(function="*", operands=operands):
            share = room - 1 if any(not operand.children for operand in operands) else room * 2 // 3
            return [factor for operand in operands for factor in factors_in(graph, operand, share)]
        case Apply(function="/", operands=(left, right)):
            return [*factors_in(graph, left, room - 1), ("/", right)]
        case Apply(function="neg", operands=(operand,)):
            return [*factors_in(graph, operand, room - 1), ("*", graph.number(-1.0, expr.span))]
        case Number(value=1):
            return []
    return [("*", expr)]


def multiplied(graph: Graph, factors: Scaling, like: Expr) -> Expr:
    """The product, which is 1 at the place of `like` if there are no factors."""
    if factors and factors[0][0] == "*":
        return scaled(graph, graph.convert(factors[0][1], "f32"), factors[1:])
    return scaled(graph, graph.number(1.0, like.span), factors)


def parts_of(graph: Graph, condition: Expr) -> list[Expr]:
    """Its conjuncts, as the graph's own objects."""
    return [graph.replaced(part, {}) for part in conjuncts(condition)]


def support(graph: Graph, term: Expr) -> list[Expr]:
    """Conditions, of which the term is 0 wherever one fails."""

    @cache
    def of(expr: Expr) -> list[Expr]:
        if found := selected(expr, 0):
            return [*dict.fromkeys([*parts_of(graph, found[0]), *of(found[1])])]
        match expr:
            case Apply(function="*", operands=(left, right)):
                return [*dict.fromkeys([*of(left), *of(right)])]
            case Apply(function="+" | "-" | "where", operands=(*_, left, right)):
                return [part for part in of(left) if part in of(right)]
            case Apply(function="/" | "neg", operands=(operand, *_)):
                return of(operand)
            case Cast(operand=operand) if expr.format.signed:
                return parts_of(graph, operand) if operand.kind == "bool" else of(operand)
            case Apply(function="exp", operands=(exponent,)):
                return unmasked(graph, exponent)[0]
        return []

    return of(term)


def assuming(graph: Graph, expr: Expr, conditions: Collection[Expr]) -> Expr:
    """What it comes to where the conditions hold."""

    def holds(condition: Expr) -> bool:
        return all(part in conditions for part in parts_of(graph, condition))

    @cache
    def rewrite(node: Expr) -> Expr:
        match node:
            case Apply(function="where", operands=(condition, yes, no)):
                if holds(condition):
                    return rewrite(yes)
                if holds(graph.apply("not", condition, span=node.span)):
                    return rewrite(no)
            case Cast(kind="f32", operand=operand) if operand.kind == "bool" and holds(operand):
                return graph.number(1.0, node.span)
        return graph.add(node.with_children(rewrite))

    return rewrite(expr)

"""Reductions as the checker writes them out, so that what follows knows fewer kinds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bwgen.errors import Span
from bwgen.lang.conditions import all_of, conjuncts, guarded
from bwgen.lang.nodes import Apply, Expr, Kind
from bwgen.lang.products import product_of
from bwgen.lang.terms import Graph, Index, Position, Reduce, free_indices, outermost_reductions
from bwgen.signature import Size


def reduction(graph: Graph, function: str, index: Index, size: Size, body: Expr, span: Span) -> Expr:
    if function == "mean":
        total = reduction(graph, "sum", index, size, graph.convert(body, "f32"), span)
        return graph.apply("/", total, graph.convert(graph.extent(size, span), "f32"), span=span)
    body = graph.convert(body, "f32") if function == "logsumexp" else body
    kind: Kind = "i32" if function == "argmax" else body.kind
    total = Reduce(kind=kind, function=function, index=index, size=size, body=body, span=span)
    return _as_products(graph, total, {}) or graph.add(total)


def _as_products(graph: Graph, total: Reduce, known: dict[Expr, Expr | None]) -> Expr | None:
    """A sum in another form, if that brings out a matrix product."""
    if total.function == "sum" and total.body not in known:
        known[total.body] = (
            _distributed(graph, total, known) or _selected(graph, total) or _chained(graph, total)
        )
    return known.get(total.body)


def _is_product(total: Reduce) -> bool:
    return not isinstance(total.body, Reduce) and product_of(total) is not None


def _distributed(graph: Graph, total: Reduce, known: dict[Expr, Expr | None]) -> Expr | None:
    """One sum for each term."""
    body = _multiplied_out(graph, total.body)
    if not (isinstance(body, Apply) and body.function in ("+", "-")):
        return None
    parts = [replace(total, body=term) for term in body.operands]
    found = [_as_products(graph, part, known) or (part if _is_product(part) else None) for part in parts]
    sums = (graph.add(new or part) for new, part in zip(found, parts, strict=True))
    return graph.apply(body.function, *sums, span=total.span) if any(found) else None


def _multiplied_out(graph: Graph, term: Expr) -> Expr:
    """`(a - b) * v` as `a * v - b * v`, if each has a softmax of its own product, and so can be attention."""
    if not (isinstance(term, Apply) and term.function == "*"):
        return term
    for both, other in (term.operands, term.operands[::-1]):
        if isinstance(both, Apply) and both.function in ("+", "-"):
            x, y = map(_normalisers, both.operands)
            if x and y and x.isdisjoint(y):
                terms = (graph.apply("*", each, other, span=term.span) for each in both.operands)
                return graph.apply(both.function, *terms, span=term.span)
    return term


def _normalisers(weights: Expr) -> set[Reduce]:
    totals = (x for x in outermost_reductions(weights) if x.function == "logsumexp")
    return {x for x in totals if any(map(_is_product, outermost_reductions(x.body)))}


def _selected(graph: Graph, total: Reduce) -> Expr | None:
    """With the conditions that do not vary along it outside."""
    condition, term = guarded(total)
    outside = all_of(part for part in conjuncts(condition) if total.index not in free_indices(part))
    inside = all_of(part for part in conjuncts(condition) if total.index in free_indices(part))
    if outside and _is_product(inner := replace(total, body=graph.masked(inside, term))):
        return graph.masked(outside, graph.add(inner))
    return None


def _chained(graph: Graph, total: Reduce) -> Expr | None:
    """`sum(i, sum(j, a[m, i] * w[i, j] * b[n, j]))` as one product that is an operand of another."""
    inner = total.body
    if not isinstance(inner, Reduce) or product_of(total) or not (product := product_of(inner)):
        return None
    if len(product.summed) > 1 or inner.kind != "f32" or not product.multipliers:
        return None
    span, sides = inner.span, (graph.convert(side.value, "f32") for side in product.sides)
    body: Expr = graph.add(
        replace(inner, body=graph.masked(product.condition, graph.apply("*", *sides, span=span)))
    )
    for function, others in (("*", product.multipliers), ("/", product.divisors)):
        for other in others:
            body = graph.apply(function, body, graph.convert(other, "f32"), span=span)
    return graph.add(outer) if _is_product(outer := replace(total, body=body)) else None


def softmax(graph: Graph, index: Index, size: Size, scores: Expr, span: Span) -> Expr:
    other = Index(index.name, span.start)
    body = graph.substitute(scores, ((index, graph.position(other, span)),))
    total = reduction(graph, "logsumexp", other, size, body, span)
    lowest = graph.apply("neg", graph.number(math.inf, span), span=span)
    is_empty = graph.apply("==", total, lowest, kind="bool", span=span)
    shift = graph.apply("where", is_empty, graph.number(0.0, span), total, span=span)
    return graph.apply("exp", graph.apply("-", scores, shift, span=span), span=span)


def arriving(
    graph: Graph, places: Sequence[Expr], subscripts: Sequence[Expr], sizes: Mapping[Index, Size], term: Expr
) -> Expr:
    """The sum of the terms of `+=` whose subscripts are these places."""
    span, plain, pairs = term.span, dict[Index, Expr](), []
    for subscript, place in zip(subscripts, places, strict=True):
        if isinstance(subscript, Position) and subscript.index not in plain:
            plain[subscript.index] = place
        else:
            pairs.append((subscript, place))
    arrives = all_of(graph.apply("==", *pair, kind="bool", span=span) for pair in pairs)
    total = graph.substitute(graph.masked(arrives, term), tuple(plain.items()))
    for index in reversed([index for index in sizes if index not in plain]):
        total = graph.add(
            Reduce(kind=total.kind, function="sum", index=index, size=sizes[index], body=total, span=span)
        )
    return total

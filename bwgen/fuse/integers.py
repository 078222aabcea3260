"""A sum of integers with zero points, multiplied out so that the tensor cores take the stored ones.

i32 arithmetic wraps, so that is exact.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from bwgen.fuse.temporaries import quotient_of
from bwgen.lang.conditions import applied
from bwgen.lang.nodes import Apply, Expr
from bwgen.lang.products import product_of
from bwgen.lang.terms import Graph, Reduce, free_indices, scaled
from bwgen.signature import Size

_MOST_TERMS = 4  # of `(x - p) * (w - q)`

_Term = tuple[bool, list[Expr]]  # whether it is subtracted, and its factors


def multiplied_out(graph: Graph, total: Reduce) -> Expr | None:
    """If that brings out a matrix product, and the other terms take less work than one."""
    if (total.function, total.kind) != ("sum", "i32") or len(terms := _terms(total.body)) == 1:
        return None
    of, sums, has_product = partial(applied, graph, total.span), list[Expr](), False
    for _, factors in terms:
        blocks = [quotient_of(x, total.index)[0] if total.index in free_indices(x) else 0 for x in factors]
        inside = [x for x, block in zip(factors, blocks, strict=True) if block == 1]
        own = graph.add(
            replace(total, body=reduce(partial(of, "*"), inside or [graph.number(1, total.span)]))
        )
        by_blocks = {x: block for x, block in zip(factors, blocks, strict=True) if block > 1}
        is_product = product_of(own) is not None
        if len({*by_blocks.values()}) > 1 or (inside[1:] and (by_blocks or not is_product)):
            return None
        has_product |= is_product
        value = _by_blocks(graph, own, [x for x in factors if x in by_blocks]) if by_blocks else own
        outside = (x for x, block in zip(factors, blocks, strict=True) if not block)
        sums.append(reduce(partial(of, "*"), outside, value))
    value = of("neg", sums[0]) if terms[0][0] else sums[0]
    for (subtracts, _), each in zip(terms[1:], sums[1:], strict=True):
        value = of("-" if subtracts else "+", value, each)
    return value if has_product else None


def _terms(expr: Expr, depth: int = 4) -> list[_Term]:
    if not (depth and isinstance(expr, Apply) and expr.function in ("+", "-", "*")):
        return [(False, [expr])]
    left, right = (_terms(operand, depth - 1) for operand in expr.operands)
    if expr.function == "*":
        terms = [(p != q, [*x, *y]) for p, x in left for q, y in right]
    else:
        terms = [*left, *((q != (expr.function == "-"), y) for q, y in right)]
    return terms if len(terms) <= _MOST_TERMS else [(False, [expr])]


def _by_blocks(graph: Graph, total: Reduce, factors: list[Expr]) -> Expr:
    """The sum times factors that are the same in each block, which is summed first."""
    of = partial(applied, graph, total.span)
    factor = graph.replaced(reduce(partial(of, "*"), factors), {})
    block, quotients = quotient_of(factor, total.index)
    outer, inner = (graph.position(graph.fresh(name), total.span) for name in "gi")
    place = of("+", of("*", outer, block), inner)
    is_inside = of("<", place, graph.extent(total.size, total.span))
    term = graph.masked(is_inside, graph.substitute(total.body, ((total.index, place),)))
    part = graph.add(replace(total, index=inner.index, size=Size(None, block), body=term))
    body = of("*", part, graph.replaced(factor, dict.fromkeys(quotients, outer)))
    return graph.add(replace(total, index=outer.index, size=scaled(total.size, 1, block), body=body))

"""Finds the sums whose term is a formula of one or two matrix products over the same pairs of rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from bwgen.fuse.backward.terms import factors_in
from bwgen.fuse.temporaries import Scope, Temporaries, inside, own_scope
from bwgen.fuse.weights import Scaling, scaled
from bwgen.lang.conditions import conjuncts, selected
from bwgen.lang.nodes import Expr
from bwgen.lang.products import product_of
from bwgen.lang.terms import Equation, Graph, Index, Reduce, free_indices, outermost_reductions
from bwgen.signature import Size

_MOST_PRODUCTS = 2


@dataclass(frozen=True, eq=False)
class Sum:
    """`node` is the sum over `summed` of `term`, where `conditions` and `places` hold."""

    node: Expr
    scope: dict[Index, Size]  # of the node
    summed: dict[Index, Size]
    conditions: list[Expr]
    places: list[Expr]  # these have other indices than the products', as `h / 4 == g` has
    term: Expr
    products: list[Reduce]
    indices: tuple[Index, ...]  # of the products
    column: Index | None  # the one other index that the term may have

    @property
    def may_start_tile(self) -> bool:
        """The forward kernel's sums do not, so that their cut asks no more about a call's sizes."""
        is_alone = {*outermost_reductions(self.term)} == {*self.products}
        return bool(self.summed) and (len(self.products) > 1 or (is_alone and self.column is not None))


def sums_in(temporaries: Temporaries, equation: Equation) -> list[Sum]:
    """An equation that has none, but has products, is one over no index."""
    seen: set[Expr] = set()

    def search(expr: Expr, scope: Scope) -> Iterator[Sum]:
        if expr not in seen and outermost_reductions(expr):
            seen.add(expr)
            is_nest = isinstance(expr, Reduce) or selected(expr, 0)
            if is_nest and (found := _sum_of(temporaries, expr, scope)) and found.summed:
                yield found
            else:
                yield from (each for child in expr.children for each in search(child, inside(scope, expr)))

    if sums := [*search(equation.value, equation.indices)]:
        return sums
    whole = _sum_of(temporaries, equation.value, equation.indices)
    return [whole] if whole and not whole.column else []


def _nest(graph: Graph, expr: Expr) -> tuple[dict[Index, Size], list[Expr], Expr]:
    """The indices, the conditions and the term of sums that have only masks and factors between them."""
    if isinstance(expr, Reduce) and expr.function == "sum" and outermost_reductions(expr.body):
        summed, conditions, term = _nest(graph, expr.body)
        return {expr.index: expr.size, **summed}, conditions, term
    if found := selected(expr, 0):
        summed, conditions, term = _nest(graph, found[1])
        return summed, [*conjuncts(found[0]), *conditions], term
    factors = factors_in(graph, expr)
    holders: Scaling = [each for each in factors if outermost_reductions(each[1])]
    if len(holders) == 1 < len(factors) and holders[0][0] == "*":
        summed, conditions, term = _nest(graph, holders[0][1])
        others = [each for each in factors if each not in holders]
        if summed and all(free_indices(x).isdisjoint(summed) for _, x in others):
            return summed, conditions, scaled(graph, term, others)
    return {}, [], expr


def _sum_of(temporaries: Temporaries, node: Expr, scope: Scope) -> Sum | None:
    summed, conditions, term = _nest(temporaries.graph, node)
    totals = dict.fromkeys(x for root in (term, *conditions) for x in outermost_reductions(root))
    candidates = [x for x in totals if x.kind == "f32" and all(rows_of(x))]
    if node.kind != "f32" or not candidates:
        return None
    own, other = rows_of(max(candidates, key=lambda x: len(free_indices(x))))
    products = [x for x in candidates if free_indices(x) & own and free_indices(x) & other]
    instances = dict.fromkeys(map(temporaries.patterns.of, products))
    indices = tuple(dict.fromkeys(index for each in instances for index in each.indices))
    columns = free_indices(term) - {*indices}
    is_clear = summed.keys() <= {*indices} and summed.keys().isdisjoint(free_indices(node))
    if len(instances) > _MOST_PRODUCTS or len(columns) > 1 or not is_clear:
        return None
    places = [part for part in conditions if free_indices(part) - {*indices}]
    conditions = [part for part in conditions if part not in places]
    if any(map(outermost_reductions, places)):
        return None
    column = min(columns, default=None)
    return Sum(node, own_scope(node, scope), summed, conditions, places, term, products, indices, column)


def rows_of(total: Reduce) -> tuple[frozenset[Index], frozenset[Index]]:
    """The indices that only one operand has, and only the other. None, unless it is a plain product."""
    product = product_of(total)
    if not product or len(product.summed) > 1 or product.condition or any(x.mask for x in product.sides):
        return frozenset(), frozenset()
    first, second = (free_indices(side.value) for side in product.sides)
    return first - second, second - first

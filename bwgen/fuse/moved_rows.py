"""Formulas by their tensors' own rows, so that products which shift or permute those share one copy."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, cast

from bwgen.fuse.products import Products
from bwgen.fuse.questions import volume
from bwgen.fuse.reshaping import size_of
from bwgen.fuse.temporaries import Scope
from bwgen.lang.conditions import applied, selected
from bwgen.lang.nodes import Apply, Cast, Expr, Read
from bwgen.lang.products import MatrixProduct, product_of
from bwgen.lang.terms import Graph, Reduce, Substitution, free_indices, positions_in
from bwgen.signature import Compound, Size

_KEEPING_ZERO = ("*", "neg", "relu", "tanh", "silu", "gelu", "gelu_tanh")


class Unmoved(NamedTuple):
    total: Reduce
    product: MatrixProduct
    scope: Scope
    copied: list[Read]
    places: Substitution = ()  # where the use reads each new index


def by_own_rows(products: Products, own: Unmoved) -> Unmoved:
    graph, product = products.temporaries.graph, own.product
    stored = (x.value for x in product.sides if product.condition or not x.operand)
    formulas = [graph.replaced(x, {}) for x in (*stored, *own.copied)]
    for subscript, size in dict.fromkeys(row for formula in formulas for row in _subscripts(formula)):
        free = free_indices(subscript)
        if subscript.children and free == positions_in(subscript) and free and free <= own.scope.keys():
            own = _unmoved(products, own, subscript, size) or own
    return own


def _unmoved(products: Products, use: Unmoved, subscript: Expr, size: Size) -> Unmoved | None:
    graph, span, free = products.temporaries.graph, subscript.span, free_indices(subscript)
    used, index, total = (
        [use.scope[x] for x in free],
        graph.fresh(min(free).name),
        graph.replaced(use.total, {}),
    )
    nodes = {subscript: graph.position(index, span)}
    whole = cast(Reduce, graph.replaced(total, nodes))
    product = product_of(whole, products.tf32) if free.isdisjoint(free_indices(whole)) else None
    if not product or [x.format for x in product.sides] != [x.format for x in use.product.sides]:
        return None
    if used != [size] and products.questions.ask(lambda call: volume(call, used) < call.size(size)):
        return None
    factors = (x for side in use.product.sides for x in vanishing_with(graph.replaced(side.value, {})))
    is_zero_outside = any(isinstance(x, Read) and (subscript, size) in _of_read(x) for x in factors)
    stays_inside = getattr(subscript, "function", "") == "%" and [size_of(subscript.children[1])] == used == [
        size
    ]
    place, rows = subscript, size
    if not (is_zero_outside or stays_inside):  # then one more row stands for all that lie outside
        is_value = any(subscript in x.children for x in total.walk() if not isinstance(x, Read))
        if is_value or {own for x, own in _subscripts(total) if x is subscript} != {size}:
            return None
        place, rows = with_outer_row(graph, subscript, size)
    scope = {index if x in free else x: each for x, each in use.scope.items()} | {index: rows}
    copied = [cast(Read, graph.replaced(graph.replaced(x, {}), nodes)) for x in use.copied]
    return Unmoved(whole, product, scope, copied, (*use.places, (index, place)))


def with_outer_row(graph: Graph, subscript: Expr, size: Size) -> tuple[Expr, Size]:
    """The place and the size in an axis that has one more row, for all that lie outside."""
    of, end = partial(applied, graph, subscript.span), graph.extent(size, subscript.span)
    place = of("where", of("<", subscript, 0), end, of("minimum", subscript, end))
    return place, Size(Compound("+", size, Size(None)))


def _of_read(read: Read) -> Iterator[tuple[Expr, Size]]:
    return zip(read.indices, read.tensor.shape, strict=True)


def _subscripts(value: Expr) -> Iterator[tuple[Expr, Size]]:
    return (each for x in value.walk() if isinstance(x, Read) for each in _of_read(x))


def vanishing_with(value: Expr) -> list[Expr]:
    """The parts that make it 0 if they are."""
    found = [value]
    for x in found:
        if (isinstance(x, Cast) and x.format.signed) or (
            isinstance(x, Apply) and x.function in _KEEPING_ZERO
        ):
            found += [child for child in x.children if child not in found]
        elif (chosen := selected(x, 0)) and chosen[1] not in found:
            found.append(chosen[1])
    return found

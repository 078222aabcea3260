"""A sum of attention in an equal form, where its heads or its depth are not each one index."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, cast

from bwgen.fuse.temporaries import Scope, own_scope
from bwgen.lang.conditions import applied
from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Read
from bwgen.lang.products import Side, product_of
from bwgen.lang.terms import Graph, Group, Index, Position, Reduce, Substitution, affine, free_indices, scaled
from bwgen.signature import Compound, Size

_ONE = Size(None)


class Reshaped(NamedTuple):
    total: Reduce
    scope: dict[Index, Size]
    back: Substitution = ()  # its new indices, in terms of the spec's


def remainders(values: Expr, scope: Scope) -> list[Apply]:
    """The subscripts such as `n % 64` or `h % G`."""
    subscripts = (each for read in values.walk() if isinstance(read, Read) for each in read.indices)
    return [
        x
        for x in subscripts
        if isinstance(x, Apply) and x.function == "%" and free_indices(x) <= scope.keys()
        if isinstance(x.operands[0], Position) and size_of(x.operands[1])
    ]


def split(graph: Graph, total: Reduce, scope: Scope, remainder: Apply) -> Reshaped | None:
    """With the quotient and the remainder of an index as two of their own."""
    (position, by), span = remainder.operands, remainder.span
    index, size, nodes = cast(Position, position).index, size_of(by), [*total.walk()]
    if size is None or any(isinstance(x, Group) and x.index == index for x in nodes):
        return None
    outer, inner = graph.fresh(index.name), graph.fresh(index.name)
    places = {"//": graph.position(outer, span), "%": graph.position(inner, span)}
    uses: dict[Expr, Expr] = {
        x: places[x.function]
        for x in nodes
        if isinstance(x, Apply) and x.function in places and size_of(x.operands[1]) == size
        if isinstance(x.operands[0], Position) and x.operands[0].index == index
    }
    whole = applied(graph, span, "+", applied(graph, span, "*", places["//"], by), places["%"])
    return Reshaped(
        cast(Reduce, graph.substitute(graph.replaced(total, uses), ((index, whole),))),
        {
            **{i: each for i, each in scope.items() if i != index},
            outer: _quotient(scope[index], size),
            inner: size,
        },
        ((outer, applied(graph, span, "//", position, by)), (inner, remainder)),
    )


def by_owner(graph: Graph, value: Expr, scope: Scope) -> tuple[Expr, dict[Index, Size], Substitution]:
    """With an index for each KV head or run, in place of that of the heads or the rows which share it."""
    axes, back, value = dict[Index, Size](), list[tuple[Index, Expr]](), graph.replaced(value, {})
    for index, size in own_scope(value, scope).items():
        owners = [
            x for x in value.walk() if divisor_of(x, index) or (isinstance(x, Group) and x.index == index)
        ]
        own, owner = graph.fresh(index.name), owners[0] if owners else value
        shared = graph.replaced(value, {owner: graph.position(own, value.span)}) if owners else value
        if index in free_indices(shared):
            axes[index] = size
            continue
        if isinstance(owner, Group):  # with one more for the rows in no run
            axes[own] = Size(Compound("+", owner.ends.shape[0], _ONE))
        else:
            axes[own] = _quotient(size, cast(Size, divisor_of(owner, index)))
        value, back = shared, [*back, (own, owner)]
    return value, axes, tuple(back)


def _quotient(size: Size, divisor: Size) -> Size:
    return Size(Compound("/", size, at_least_one(divisor))) if divisor.dim else scaled(size, 1, divisor.times)


def at_least_one(size: Size) -> Size:
    return Size(Compound("+", Size(Compound("-", size, _ONE)), _ONE))


def divisor_of(subscript: Expr, index: Index) -> Size | None:
    match subscript:
        case Apply(function="//", operands=(Position() as own, divisor)) if own.index == index:
            return size_of(divisor)
    return None


def concatenated(graph: Graph, expr: Expr, key: Index) -> Expr:
    """With two products that are added as one, whose operands lie side by side, as latent attention's do."""
    joined = {x: one for x in expr.walk() if (one := _as_one(graph, x, key))}
    return graph.replaced(expr, joined) if joined else expr


def _as_one(graph: Graph, expr: Expr, key: Index) -> Expr | None:
    if not (isinstance(expr, Apply) and expr.function == "+" and expr.kind == "f32"):
        return None
    (first, x), (second, y) = ((each, _bare_sides(each, key)) for each in expr.operands)
    if not (x and y and isinstance(first, Reduce) and isinstance(second, Reduce)):
        return None
    if len({side.format for side in (*x, *y)}) > 1 or x[0].format.bits != 16:
        return None
    span, index = expr.span, graph.fresh(first.index.name)
    place, border = graph.position(index, span), graph.extent(first.size, span)

    def operand(left: Side, right: Side) -> Expr:
        value = graph.apply(
            "where",
            applied(graph, span, "<", place, border),
            graph.substitute(left.value, ((first.index, place),)),
            graph.substitute(right.value, ((second.index, applied(graph, span, "-", place, border)),)),
            span=span,
        )
        return graph.add(Cast(kind="f32", format=left.format, operand=value, span=span))

    size = Size(Compound("+", first.size, second.size))
    return graph.add(
        replace(first, index=index, size=size, body=graph.apply("*", *map(operand, x, y), span=span))
    )


def _bare_sides(expr: Expr, key: Index) -> list[Side]:
    """The queries and the keys of a product that has no further factor."""
    product = product_of(expr) if isinstance(expr, Reduce) and key in free_indices(expr) else None
    if not product or product.multipliers or product.divisors or product.condition or len(product.summed) > 1:
        return []
    return sorted(product.sides, key=lambda side: key in free_indices(side.value))


def size_of(expr: Expr) -> Size | None:
    """A number above 1, a dim, or a quotient of those."""
    if isinstance(expr, Extent):
        return expr.size
    if (form := affine(expr)) and form.index is None:
        return Size(None, form.plus) if form.plus > 1 else None
    if (
        isinstance(expr, Apply)
        and expr.function == "//"
        and all(sizes := [size_of(x) for x in expr.operands])
    ):
        whole, part = (size for size in sizes if size)
        above = Size(Compound("/", Size(Compound("+", whole, _ONE)), part))  # as a size's `/` rounds up
        return Size(Compound("-", above, _ONE))
    return None

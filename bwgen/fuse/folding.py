"""Indices that only one operand has, as one, where each of their matrices would leave a tile part empty."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from bwgen.fuse.products import Products, Use
from bwgen.fuse.questions import volume
from bwgen.fuse.temporaries import Scope
from bwgen.lang.conditions import applied
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.products import product_of
from bwgen.lang.terms import Equation, Graph, Group, Index, Substitution, free_indices, positions_in
from bwgen.signature import LARGEST_I32, Call, Compound, Size

_TILE = 128  # rows
_LEAST_GAIN = 1.2  # in tiles, since threads must then gather and scatter the rows
_FEWEST_SAVED = 1 << 24  # multiplications


def folded(products: Products, equations: Sequence[Equation]) -> list[Equation] | None:
    """The equations of one gemm, with `x[b, m, k]` as `x[r / M, r % M, k]`, if that is faster."""
    found = [_rows(products, each) for each in equations]
    if not all(found) or len({tuple(rows.values()) for rows in found}) > 1:
        return None
    joined = [_joined(products, each, rows) for each, rows in zip(equations, found, strict=True)]
    before, after = products.problem(equations), products.problem(joined)
    return (
        joined if before and after and (len(after.b), after.block) == (len(before.b), before.block) else None
    )


def _rows(products: Products, equation: Equation) -> dict[Index, Size]:
    if not equation.is_plain or any(isinstance(x, Group) for x in equation.walk()):
        return {}
    for use in products.uses([equation])[:1]:
        product = product_of(use.total, products.tf32)
        for own, other in (product.sides, product.sides[::-1]) if product else ():
            indices = positions_in(own.value) - free_indices(other.value)
            if len(indices) > 1 and indices <= equation.indices.keys() and own.format.bits >= 8:
                rows = {index: size for index, size in equation.indices.items() if index in indices}
                if _pays(products, equation, use, own.value, rows):
                    return rows
    return {}


def _pays(products: Products, equation: Equation, use: Use, operand: Expr, rows: dict[Index, Size]) -> bool:
    reads = [x for x in operand.walk() if isinstance(x, Read) and positions_in(x) - rows.keys()]
    if any(x.tensor.sparse or x.tensor.blocked for x in reads):
        return False
    order = [index for subscript in reads[0].indices for index in positions_in(subscript) if index in rows]
    accesses = [(reads[0].tensor, reads[0].indices)]
    accesses += [(equation.tensor, equation.subscripts)] if len(equation.indices) > len(rows) else []

    def question(call: Call) -> bool:
        whole, inner = volume(call, rows.values()), volume(call, [rows[order[-1]]])
        apart, together = whole // inner * -(-inner // _TILE), -(-whole // _TILE)
        saved = (apart - together) * _TILE * volume(call, use.sizes) // whole
        adjacent = (x[axis] for tensor, x in accesses if (axis := call.layout(tensor).axis) is not None)
        return (
            apart > _LEAST_GAIN * together
            and saved >= _FEWEST_SAVED
            and whole < LARGEST_I32 // 2
            and all(positions_in(subscript).isdisjoint(rows) for subscript in adjacent)
        )

    return bool(order) and products.questions.ask(question)


def as_one(graph: Graph, rows: Scope, place: Expr) -> tuple[Size, Substitution]:
    """The size of one index that stands for all of these, and what they are where it is `place`."""
    (first, *others), span, places = rows, place.span, dict[Index, Expr]()
    for index in reversed(others):
        extent = graph.extent(rows[index], span)
        places[index], place = (applied(graph, span, function, place, extent) for function in ("%", "//"))
    return reduce(lambda x, y: Size(Compound("*", x, y)), rows.values()), (*places.items(), (first, place))


def _joined(products: Products, equation: Equation, rows: dict[Index, Size]) -> Equation:
    graph, (first, *others) = products.temporaries.graph, rows
    own = graph.fresh("r")
    size, places = as_one(graph, rows, graph.position(own, equation.span))
    kept = ((own, size) if index == first else (index, x) for index, x in equation.indices.items())
    equation = equation.with_roots(lambda root: graph.substitute(root, places))
    return replace(equation, indices={index: x for index, x in kept if index not in others}, is_folded=True)

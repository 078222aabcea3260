"""Indices that only one operand has, as one, where each of their matrices would leave a tile part empty."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bwgen.fuse.products import Products, Use
from bwgen.fuse.questions import volume
from bwgen.fuse.temporaries import Scope
from bwgen.lang.conditions import applied
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.products import product_of
from bwgen.lang.terms import Equation, Graph, Group, Index, Position, Substitution, free_indices, positions_in
from bwgen.signature import LARGEST_I32, Call, Size, Tensor, joined

_TILE = 128  # rows
_LEAST_GAIN = 1.2  # in tiles, if threads must then gather or scatter the rows
_FEWEST_SAVED = 1 << 24  # multiplications


def folded(products: Products, equations: Sequence[Equation]) -> list[Equation] | None:
    """The equations of one gemm, with `x[b, m, k]` as `x[r / M, r % M, k]`, if that is faster."""
    found = [_rows(products, each) for each in equations]
    if not all(found) or len({tuple(rows.values()) for rows in found}) > 1:
        return None
    flat = [_joined(products, each, rows) for each, rows in zip(equations, found, strict=True)]
    before, after = products.problem(equations), products.problem(flat)
    return flat if before and after and (len(after.b), after.block) == (len(before.b), before.block) else None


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
    others = [(x.tensor, x.indices) for x in equation.walk() if isinstance(x, Read) and _is_wide(x, rows)]
    may_be_flat = all(_has_in_order(*each, rows) for each in (*accesses, *others))

    def question(call: Call) -> bool:
        whole, inner = volume(call, rows.values()), volume(call, [rows[order[-1]]])
        is_flat = may_be_flat and all(call.layout(tensor).is_nested for tensor, _ in (*accesses, *others))
        unit, least_gain = (2 * _TILE, 1) if is_flat else (_TILE, _LEAST_GAIN)
        apart, together = whole // inner * -(-inner // unit), -(-whole // unit)
        saved = (apart - together) * unit * volume(call, use.sizes) // whole
        adjacent = (x[axis] for tensor, x in accesses if (axis := call.layout(tensor).axis) is not None)
        return (
            apart > least_gain * together
            and saved >= _FEWEST_SAVED
            and whole < LARGEST_I32 // 2
            and all(positions_in(subscript).isdisjoint(rows) for subscript in adjacent)
        )

    return bool(order) and products.questions.ask(question)


def _is_wide(read: Read, rows: Scope) -> bool:
    return bool(positions_in(read) & rows.keys() and positions_in(read) - rows.keys())


def _has_in_order(tensor: Tensor, subscripts: Sequence[Expr], rows: Scope) -> bool:
    """Whether the rows are whole axes of it side by side, which TMA can take as one if they leave no gaps."""
    axes = [
        (x.index, size) if isinstance(x, Position) else None
        for x, size in zip(subscripts, tensor.shape, strict=True)
    ]
    return any(axes[first : first + len(rows)] == [*rows.items()] for first in range(len(axes) - len(rows)))


def as_one(graph: Graph, rows: Scope, place: Expr) -> tuple[Size, Substitution]:
    """The size of one index that stands for all of these, and what they are where it is `place`."""
    (first, *others), span, places = rows, place.span, dict[Index, Expr]()
    for index in reversed(others):
        extent = graph.extent(rows[index], span)
        places[index], place = (applied(graph, span, function, place, extent) for function in ("%", "//"))
    return joined(rows.values()), (*places.items(), (first, place))


def _joined(products: Products, equation: Equation, rows: dict[Index, Size]) -> Equation:
    graph, (first, *others) = products.temporaries.graph, rows
    own = graph.fresh("r")
    size, places = as_one(graph, rows, graph.position(own, equation.span))
    kept = ((own, size) if index == first else (index, x) for index, x in equation.indices.items())
    equation = equation.with_roots(lambda root: graph.substitute(root, places))
    return replace(equation, indices={index: x for index, x in kept if index not in others}, is_folded=True)

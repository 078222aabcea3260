"""A product as a loop: the index that its steps go along, the indices round it, and what narrows it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from bwgen.errors import SpecError
from bwgen.fuse.problem import OUTER_AXES, Apply, Axis, Coordinate, Expr, Extent, Number
from bwgen.lang import limits
from bwgen.lang.conditions import guarded
from bwgen.lang.factors import Factors, factors_of, not_an_output
from bwgen.lang.terms import Index, Position, Reduce, free_indices, outermost_reductions, positions_in
from bwgen.signature import Size


@dataclass(frozen=True)
class Contraction:
    """The sum of `factors` over `index` and `outer`, where `condition` holds."""

    index: Index
    size: Size
    outer: dict[Index, Size]
    condition: Expr | None
    factors: Factors

    @property
    def axes(self) -> dict[Index, Axis]:
        return {self.index: Axis.K, **dict(zip(self.outer, OUTER_AXES, strict=False))}

    @property
    def sizes(self) -> dict[Axis, Size]:
        return {Axis.K: self.size, **dict(zip(OUTER_AXES, self.outer.values(), strict=False))}

    @property
    def is_bare(self) -> bool:
        return not (self.outer or self.condition or self.factors.multipliers or self.factors.divisors)


def contraction_of(total: Reduce) -> Contraction:
    """Raises SpecError unless the sum, with those directly inside it, is one product of stored operands."""
    nest = [total]
    while isinstance(inner := nest[-1].body, Reduce):
        nest.append(inner)
    if len(nest) > 1 + len(OUTER_AXES) or any(each.function != "sum" for each in nest):
        raise not_an_output(total)
    if outermost_reductions(nest[-1].body):
        raise not_an_output(total)
    condition, term = guarded(nest[-1])
    summed = {each.index: each.size for each in nest}
    factors = factors_of(replace(nest[-1], body=term), formulas=True)
    index = max(reversed(summed), key=lambda index: _fitness(index, summed, condition, factors))
    if index != nest[-1].index:
        factors = factors_of(replace(nest[-1], index=index, body=term), formulas=True)
    outer = {other: size for other, size in summed.items() if other != index}
    if any(not outer.keys() <= positions_in(operand.read) for operand in factors.operands) or any(
        free_indices(each) & outer.keys() for each in (*factors.multipliers, *factors.divisors)
    ):
        raise not_an_output(total)
    return Contraction(index, summed[index], outer, condition, factors)


def is_contraction(total: Reduce) -> bool:
    try:
        contraction_of(total)
    except SpecError:
        return False
    return True


def _fitness(
    index: Index, summed: dict[Index, Size], condition: Expr | None, factors: Factors
) -> tuple[bool, bool, int, int]:
    """K shares no subscript with an operand's rows, and is best where its elements lie closest together."""
    x, y = (operand.read for operand in factors.operands)
    rows = (positions_in(x) ^ positions_in(y)) - summed.keys()
    uses = [
        (subscript, place - len(read.indices))
        for read in (x, y)
        for place, subscript in enumerate(read.indices)
        if index in positions_in(subscript)
    ]
    return (
        len(uses) > 1 and all(rows.isdisjoint(positions_in(subscript)) for subscript, _ in uses),
        condition is not None and index in free_indices(condition),
        sum(goes_by_ones(subscript, index) for subscript, _ in uses),
        sum(place for _, place in uses),
    )


def goes_by_ones(subscript: Expr, index: Index) -> bool:
    if isinstance(subscript, Apply) and subscript.function in ("+", "-"):
        return any(goes_by_ones(operand, index) for operand in subscript.operands)
    return isinstance(subscript, Position) and subscript.index == index


def added_sums(expr: Expr) -> list[Reduce]:
    """The terms of an addition, if they are all sums and few enough for one kernel."""

    def terms(node: Expr) -> Iterator[Expr]:
        if isinstance(node, Apply) and node.function == "+":
            for operand in node.operands:
                yield from terms(operand)
        else:
            yield node

    sums: list[Reduce] = []
    for term in terms(expr):
        if not isinstance(term, Reduce) or len(sums) == limits.PRODUCTS.most:
            return []
        sums.append(term)
    return sums if len(sums) > 1 else []


def is_monotonic(value: Expr, axis: Axis) -> bool:
    """Whether it only rises or only falls along the axis, so that a tile's two edges have its extremes."""
    if isinstance(value, Coordinate) or axis not in value.axes:
        return True
    if not isinstance(value, Apply) or value.kind != "i32":
        return False
    varying, *others = sorted(value.operands, key=lambda operand: axis not in operand.axes)
    if any(axis in other.axes for other in others):
        return False
    keeps_order = {
        "*": all(isinstance(other, Number | Extent) for other in others),  # any other might wrap many times
        "//": varying is value.operands[0],
        **dict.fromkeys(("+", "-", "neg", "minimum", "maximum"), True),
    }
    return keeps_order.get(value.function, False) and is_monotonic(varying, axis)

"""A formula at two neighbouring keys at once, which halves Blackwell's instructions for its arithmetic."""

from __future__ import annotations

from functools import cache

from bwgen import tile
from bwgen.fuse.problem import Apply, Axis, Cast, Coordinate, Expr
from bwgen.kernels.common.formulas import Point
from bwgen.tile import F32, Layout, RegisterTile

_PAIR = Layout.vector(2)


def evaluated(formula: Expr, pair: list[Point], first: list[Point], across: int) -> RegisterTile:
    """The `first` pair of the same row lies `across` keys before this one."""

    def one_by_one(expr: Expr, points: list[Point]) -> RegisterTile:
        return RegisterTile.of(_PAIR, [point.value(expr) for point in points])

    @cache
    def value(expr: Expr) -> RegisterTile:
        match expr:
            case _ if Axis.K not in expr.axes or expr.kind != "f32":
                pass
            case Apply(function="+" | "-" as function, operands=(left, right)):
                return total(left, right, function == "-")
            case Apply(function="*", operands=(left, right)):
                return tile.packed_multiply(value(left), value(right))
            case Apply(function="tanh", operands=(x,)):
                return tile.tanh_by_ratio(value(x))
            case Cast(format=format, operand=Apply(function="abs", operands=(x,))) if (
                format is F32 and _slope(x)
            ):
                return abs(distance(x))
            case Cast(format=format, operand=x) if format is F32 and _slope(x):
                return distance(x)
        return one_by_one(expr, pair)

    def total(left: Expr, right: Expr, subtracts: bool) -> RegisterTile:
        match left, right:
            case _, Apply(function="*", operands=(x, y)) if Axis.K in right.axes:
                x, y = sorted((x, y), key=lambda each: Axis.K in each.axes)  # a row's is negated once
                return tile.packed_fma(-value(x) if subtracts else value(x), value(y), value(left))
        other = -value(right) if subtracts else value(right)
        match left:
            case Apply(function="*", operands=(x, y)) if Axis.K in left.axes:
                return tile.packed_fma(value(x), value(y), other)
        return tile.packed_add(value(left), other)

    def distance(integer: Expr) -> RegisterTile:
        """Only a row's first pair is converted. Up to 2 ** 24 the sum is exact."""
        start = tile.cast(one_by_one(integer, first), F32)
        return tile.packed_add(start, float((_slope(integer) or 0) * across)) if across else start

    return value(formula)


def _slope(expr: Expr) -> int | None:
    """By how much an integer grows from each key to the next, if that is a constant."""
    match expr:
        case _ if Axis.K not in expr.axes:
            return 0
        case Coordinate(times=times, over=1):
            return times
        case Apply(function="+" | "-" as function, operands=(left, right)):
            one, other = _slope(left), _slope(right)
            if one is not None and other is not None:
                return one + other if function == "+" else one - other
    return None

"""How a subscript moves along an axis, which decides whether neighbouring points can share one access."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from bwgen.kernels.rows.nest import Axis, Place
from bwgen.lang.nodes import Apply, Expr, Extent, Number
from bwgen.signature import Size
from bwgen.tile import power_dividing

_MOST = 1 << 30


class Line(NamedTuple):
    """In each group of points, the value rises by `step` from one that is `first` modulo `power`."""

    step: int
    first: int = 0
    power: int = 1

    @property
    def divisor(self) -> int:
        return power_dividing(self.first, self.power)


class Lines:
    """For groups of `group` points along an axis, each of which starts at a multiple of that many."""

    def __init__(self, axis: Axis, group: int, divisor: Callable[[Size, int], int]) -> None:
        self._axis, self._group, self._divisor = axis, group, divisor
        self._known: dict[Expr, Line | None] = {}

    def is_constant(self, expr: Expr) -> bool:
        return self._axis not in expr.axes or ((line := self.of(expr)) is not None and line.step == 0)

    def of(self, expr: Expr) -> Line | None:
        if expr not in self._known:
            self._known[expr] = self._line(expr)
        return self._known[expr]

    def _line(self, expr: Expr) -> Line | None:
        match expr:
            case Number(kind="i32", value=value):
                return Line(0, int(value), _MOST)
            case Extent(size=size):  # twice the group, for a head's half
                return Line(0, 0, self._divisor(size, 2 * self._group))
            case Place(axis=axis) if axis is self._axis:
                return Line(1, 0, self._group)
            case Apply(kind="i32", function="neg", operands=(operand,)):
                return (x := self.of(operand)) and Line(-x.step, -x.first, x.power)
            case Apply(kind="i32", function="+" | "-" | "*" | "//" | "%", operands=(left, right)):
                x, y = self.of(left), self.of(right)
                if isinstance(left, Number) and expr.function == "*":
                    x, y, right = y, x, left
                return x and y and self._joined(expr.function, x, y, right)
        return Line(0) if self._axis not in expr.axes or all(map(self.is_constant, expr.children)) else None

    def _joined(self, function: str, x: Line, y: Line, right: Expr) -> Line | None:
        is_number = isinstance(right, Number)
        if function in "+-":
            sign = 1 if function == "+" else -1
            return Line(x.step + sign * y.step, x.first + sign * y.first, min(x.power, y.power))
        if function == "*" and is_number:
            return Line(x.step * y.first, x.first * y.first, min(x.power * y.divisor, _MOST))
        if y.step or (function == "*" and x.step):
            return None
        if function == "*":
            return Line(0, 0, min(x.divisor * y.divisor, _MOST))
        is_positive, common = is_number and y.first > 0, min(x.divisor, y.divisor)
        if x.step == 0 and function == "//":
            return Line(0, 0, x.divisor // common if is_positive and y.first == common else 1)
        if x.step == 0:
            return Line(0, 0, common)
        if not 0 < x.step * self._group <= common or (is_number and not is_positive):
            return None  # a group might hold a multiple of the divisor
        if function == "//":
            return Line(0) if is_positive or isinstance(right, Extent) else None
        # Were such a size 0, the axis would have no points.
        is_positive |= isinstance(right, Extent) and right.size.dim == self._axis.size.dim is not None
        return Line(x.step, 0, common) if is_positive else None

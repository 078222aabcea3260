"""Integer formulas of a column, worked out for each place in a block of columns."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

_LARGEST = 2**20  # beyond this, i32 arithmetic may wrap
_ADDITIVE: dict[str, Callable[..., int]] = {"+": operator.add, "-": operator.sub, "neg": operator.neg}
_SCALING: dict[str, Callable[..., int]] = {
    "*": operator.mul,
    "//": lambda x, y: x // y if y else 0,
    "%": lambda x, y: x % y if y else 0,
}
_CHOOSING: dict[str, Callable[..., int]] = {
    "maximum": max,
    "minimum": min,
    "where": lambda condition, yes, no: yes if condition else no,
}
_TESTING: dict[str, Callable[..., int]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
}
_FUNCTIONS = _ADDITIVE | _SCALING | _CHOOSING | _TESTING


class Table(NamedTuple):
    """`values[place] + slope * block`, for the column at that place of that block."""

    values: tuple[int, ...]
    slope: int = 0

    @property
    def constant(self) -> int | None:
        return self.values[0] if not self.slope and len(set(self.values)) == 1 else None


def applied(function: str, operands: Sequence[Table]) -> Table | None:
    """None unless the result, too, rises by the same from each block to the next."""
    slope = _slope(function, operands) if function in _FUNCTIONS else None
    if slope is None:
        return None
    values = tuple(map(_FUNCTIONS[function], *(each.values for each in operands)))
    return Table(values, slope) if max(map(abs, (slope, *values))) <= _LARGEST else None


def _slope(function: str, operands: Sequence[Table]) -> int | None:
    slopes = [each.slope for each in operands]
    if function in _ADDITIVE:
        return _ADDITIVE[function](*slopes)
    if not any(slopes):
        return 0
    x, y = operands[-2:]
    if function not in _SCALING:
        return None if x.slope != y.slope else x.slope if function in _CHOOSING else 0
    if function == "*" and y.constant is None:
        x, y = y, x
    if not y.constant or (function != "*" and x.slope % y.constant):
        return None
    return _SCALING[function](x.slope, y.constant)

"""Interval arithmetic that includes the rounding and the approximations of a kernel's instructions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from bwgen.isa.formats import F32, I32
from bwgen.reference.numbers import FUNCTIONS, Values, gelu_tanh_logit, range_of, rounded

ULP = 2.0**-23
_FLUSHED = 2.0**-126  # the approximate instructions give zero below the least normal f32
_EXACT_QUOTIENTS = 2.0**21  # below this, an approximate quotient is within a half of the true one
_REDUCED_ANGLES = 2.0**24  # above this, neighbouring values of f32 are a third of a turn apart

# Where a function that does not only rise or only fall turns round.
_TURNS = {
    "abs": (0.0,),
    "gelu": (-0.7517915,),
    "gelu_tanh": (-0.7524614,),
    "silu": (-1.2784645,),
    "gelu_grad": (-1.4142136, 1.4142136),
    "gelu_tanh_grad": (-1.4185040, 1.4185040),
    "silu_grad": (-2.3993573, 2.3993573),
}
_PEAKS = {"sin": math.pi / 2, "cos": 0.0}  # and every π from there


def _exponential(argument: Values) -> Any:
    """`exp(x)` is `ex2(x * log2(e))`, and the rounding of that product grows with `x`."""
    return (8 + 2 * np.minimum(np.abs(argument), 128)) * ULP


def _wave(angle: Values) -> Any:
    """The error of `sin.approx` and `cos.approx` does not shrink with the result."""
    return np.where(np.abs(angle) <= _REDUCED_ANGLES, 10 * ULP, 2.0)


# The error of the kernel's approximation of f(x), given x and |f(x)|.
_ERRORS: dict[str, Callable[[Values, Values], Any]] = {
    **dict.fromkeys(("/", "sqrt", "rsqrt"), lambda x, y: 2 * ULP * y + _FLUSHED),
    **dict.fromkeys(("tanh", "erf"), lambda x, y: 8 * ULP * y + _FLUSHED),
    **dict.fromkeys(("gelu_grad", "gelu_tanh_grad", "silu_grad"), lambda x, y: 32 * ULP),
    **dict.fromkeys(("log", "log2"), lambda x, y: 4 * ULP * (1 + y)),
    "sin": lambda x, y: _wave(x) * np.minimum(4 * np.abs(x), 1) + _FLUSHED,
    "cos": lambda x, y: _wave(x),
    "exp2": lambda x, y: 2 * ULP * y + _FLUSHED,
    "softplus": lambda x, y: _exponential(np.minimum(x, 0)) * y + 4 * _FLUSHED,
    "exp": lambda x, y: _exponential(x) * y + _FLUSHED,
    "sigmoid": lambda x, y: _exponential(np.minimum(x, 0)) * y + 4 * _FLUSHED,
    "silu": lambda x, y: _exponential(np.minimum(x, 0)) * y + 512 * _FLUSHED,
    "gelu": lambda x, y: _exponential(np.minimum(x, 0) ** 2) * y + 512 * _FLUSHED,
    "gelu_tanh": lambda x, y: _exponential(2 * gelu_tanh_logit(np.minimum(x, 0))) * y + 512 * _FLUSHED,
}


class Interval(NamedTuple):
    """Both ends are float64, also for integers and truth values, and are NaN where the value is."""

    low: Values
    high: Values

    @property
    def magnitude(self) -> Values:
        return np.asarray(np.maximum(np.abs(self.low), np.abs(self.high)))


def hull(values: Iterable[Values]) -> Interval:
    values = list(values)
    return Interval(reduce(np.fmin, values), reduce(np.fmax, values))


def chosen(condition: Any, x: Interval, y: Interval) -> Interval:
    return Interval(np.where(condition, x.low, y.low), np.where(condition, x.high, y.high))


def widened(interval: Interval, below: Values, above: Values) -> Interval:
    """An infinite end stays where it is."""
    low, high = interval
    return or_rounded(Interval(np.fmin(low, low - below), np.fmax(high, high + above)))


def or_rounded(interval: Interval) -> Interval:
    """A result may be rounded to f32 or, inside a fused multiply-add, not."""
    low, high = interval
    return Interval(np.minimum(low, rounded(low, F32)), np.maximum(high, rounded(high, F32)))


def unless_wrapped(interval: Interval) -> Interval:
    least, greatest = range_of(I32)
    fits = (interval.low >= least) & (interval.high <= greatest)
    return chosen(fits, interval, Interval(np.asarray(least), np.asarray(greatest)))


def _points(function: str, x: Interval) -> list[Values]:
    """Where in `x` a function of one operand can be least or greatest."""
    inner: Iterable[Any] = (
        (0.0,) if function in ("log", "log2", "sqrt", "rsqrt") else _TURNS.get(function, ())
    )
    if function in _PEAKS:
        first = x.low + (_PEAKS[function] - x.low) % math.pi
        inner = first, first + math.pi
    ends = [x.low] if x.low is x.high else [x.low, x.high]
    return ends + [np.clip(turn, *x) for turn in inner if ((x.low < turn) & (turn < x.high)).any()]


def at_corners(function: str, operands: list[Interval]) -> Interval:
    corners = itertools.product(*(_points(function, operand) for operand in operands))
    return hull(np.asarray(FUNCTIONS[function](*corner), np.float64) for corner in corners)


def _past_pole(quotient: Interval, divisor: Interval) -> Interval:
    low, high = divisor
    pole = (low <= 0) & (high >= 0) & (low != high)
    return chosen(pole, Interval(np.asarray(-np.inf), np.asarray(np.inf)), quotient)


def divided(function: str, operands: list[Interval]) -> Interval:
    """`//` or `%`. Where the quotient is in doubt, the remainder can be anything up to the divisor."""
    x, y = operands
    quotient = _past_pole(at_corners("//", operands), y)
    size = quotient.magnitude
    slack = np.where(size < _EXACT_QUOTIENTS, 0, 4 * ULP)
    quotient = widened(quotient, slack * size, slack * size)
    if function == "//":
        return quotient
    spill = slack * x.magnitude
    anything = widened(hull([np.zeros(()), *y]), spill, spill)
    return chosen(quotient.low < quotient.high, anything, or_rounded(at_corners("%", operands)))


def bounded(function: str, operands: list[Interval]) -> Interval:
    if function in ("//", "%"):
        return divided(function, operands)
    if function == "where":
        condition, yes, no = operands
        return hull([*chosen(condition.low, yes, no), *chosen(condition.high, yes, no)])
    if function in ("==", "!="):
        x, y = operands
        may = (x.low <= y.high) & (y.low <= x.high)
        must = may & (x.low == x.high) & (y.low == y.high)
        low, high = (must, may) if function == "==" else (~may, ~must)
        return Interval(low.astype(np.float64), high.astype(np.float64))
    if len(operands) == 1 and function in _ERRORS:
        values = [(x, FUNCTIONS[function](x)) for x in _points(function, operands[0])]
        errors = [(y, _ERRORS[function](x, np.abs(y))) for x, y in values]
        return or_rounded(hull(end for y, error in errors for end in (y - error, y, y + error)))
    interval = at_corners(function, operands)
    if function != "/":
        return or_rounded(interval) if function in ("+", "-", "*") else interval
    interval = _past_pole(interval, operands[1])
    return widened(interval, *(_ERRORS["/"](end, np.abs(end)) for end in interval))

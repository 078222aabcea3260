"""The least and the greatest value that a right kernel can compute for each element of an expression.

Intervals rather than derivatives, since `where`, `relu_grad` and casts jump.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from bwgen.isa.formats import F32, I32
from bwgen.lang.factors import Factors
from bwgen.lang.nodes import Apply, Cast, Expr, Number, Read
from bwgen.lang.terms import Reduce
from bwgen.reference.numbers import FUNCTIONS, Values, gelu_tanh_logit, range_of, rounded
from bwgen.reference.reference import Scope, product_factors, reduced
from bwgen.signature import extent

_ULP = 2.0**-23
_FLUSHED = 2.0**-126  # the approximate instructions give zero below the least normal f32
_TF32_LOSS = 2.0**-10  # of an operand that is cut to 10 fraction bits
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
    return (8 + 2 * np.minimum(np.abs(argument), 128)) * _ULP


def _wave(angle: Values) -> Any:
    """The error of `sin.approx` and `cos.approx` does not shrink with the result."""
    return np.where(np.abs(angle) <= _REDUCED_ANGLES, 10 * _ULP, 2.0)


# The error of the kernel's approximation of f(x), given x and |f(x)|.
_ERRORS: dict[str, Callable[[Values, Values], Any]] = {
    **dict.fromkeys(("/", "sqrt", "rsqrt"), lambda x, y: 2 * _ULP * y + _FLUSHED),
    **dict.fromkeys(("tanh", "erf"), lambda x, y: 8 * _ULP * y + _FLUSHED),
    **dict.fromkeys(("gelu_grad", "gelu_tanh_grad", "silu_grad"), lambda x, y: 32 * _ULP),
    **dict.fromkeys(("log", "log2"), lambda x, y: 4 * _ULP * (1 + y)),
    "sin": lambda x, y: _wave(x) * np.minimum(4 * np.abs(x), 1) + _FLUSHED,
    "cos": lambda x, y: _wave(x),
    "exp2": lambda x, y: 2 * _ULP * y + _FLUSHED,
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


def summation_error(terms: int, magnitudes: Values, total: Values, sum_bits: int) -> Values:
    """`u * ((4 + √n / 2) * Σ|t| + n / 2 * |Σt|)` for n terms t, where `u = 2^(1 - sum_bits)`.

    Tensor cores cut each term toward zero at the last place of the running sum. Where signs are mixed the
    losses add as a random walk (the first part); where they agree the sum drifts (the second).
    """
    spread = (4 + math.sqrt(terms) / 2) * magnitudes + terms / 2 * np.abs(total)
    underflow = terms * (2.0**-25 if sum_bits <= 11 else 2.0**-149)
    return np.asarray(spread * 2.0 ** (1 - sum_bits) + underflow * (magnitudes > 0))


class Bounds:
    def __init__(self, scope: Scope, sum_bits: int, tf32: bool) -> None:
        self.scope, self.sum_bits, self.tf32 = scope, sum_bits, tf32
        self._intervals: dict[Expr, Interval] = {}

    def of(self, expr: Expr) -> Interval:
        if expr not in self._intervals:
            self._intervals[expr] = self._bounded(expr)
        return self._intervals[expr]

    def _exact(self, expr: Expr) -> Interval:
        value = self.scope.value(expr).astype(np.float64, copy=False)
        return Interval(value, value)

    def _bounded(self, expr: Expr) -> Interval:
        if isinstance(expr, Reduce):
            factors = product_factors(expr)
            return self._product(expr, factors) if factors else self._reduction(expr)
        operands = [self.of(child) for child in expr.children]
        if isinstance(expr, Cast):
            return Interval(*(rounded(end, expr.format).astype(np.float64) for end in operands[0]))
        if isinstance(expr, Apply) and expr.kind != "i32" and expr.function != "uniform":
            return _applied(expr.function, operands)
        if isinstance(expr, Number) and expr.kind == "f32":
            return _or_rounded(self._exact(expr))
        certain = reduce(np.logical_and, (x.low == x.high for x in operands), np.True_)
        if certain.all():
            return self._exact(expr)
        if isinstance(expr, Read):
            anything = np.append(self.scope.arrays[expr.tensor.name].astype(np.float64), 0)
            return _chosen(certain, self._exact(expr), Interval(np.nanmin(anything), np.nanmax(anything)))
        assert isinstance(expr, Apply)
        if expr.function == "uniform":
            return _chosen(certain, self._exact(expr), Interval(np.zeros(()), np.ones(())))
        span = _divided if expr.function in ("//", "%") else _at_corners
        return _chosen(certain, self._exact(expr), _unless_wrapped(span(expr.function, operands)))

    def _product(self, total: Reduce, factors: Factors) -> Interval:
        others = [("*", x) for x in factors.multipliers] + [("/", x) for x in factors.divisors]
        if total.kind == "i32":
            return self._exact(total)
        sums = self.scope.product(total, factors) if others else self.scope.value(total)
        magnitudes = self.scope.product(total, factors, np.abs)
        error = summation_error(extent(total.size, self.scope.dims), magnitudes, sums, self.sum_bits)
        if self.tf32:
            error += _TF32_LOSS * magnitudes * sum(x.read.tensor.format == F32 for x in factors.operands)
        interval = _widened(Interval(sums, sums), error, error)
        for function, other in others:
            interval = _applied(function, [interval, self.of(other)])
        return interval

    def _reduction(self, total: Reduce) -> Interval:
        inside = self.scope.inside(total)
        low, high = map(inside.whole, Bounds(inside, self.sum_bits, self.tf32).of(total.body))
        interval = Interval(reduced(total.function, low), reduced(total.function, high))
        if total.kind == "i32":
            return _chosen((low == high).all(0), self._exact(total), _unless_wrapped(interval))
        if total.function == "max":
            return interval
        magnitudes = np.maximum(np.abs(low), np.abs(high)).sum(0)
        return _widened(interval, *(summation_error(len(low), magnitudes, end, 24) for end in interval))


def _hull(values: Iterable[Values]) -> Interval:
    values = list(values)
    return Interval(reduce(np.fmin, values), reduce(np.fmax, values))


def _chosen(condition: Any, x: Interval, y: Interval) -> Interval:
    return Interval(np.where(condition, x.low, y.low), np.where(condition, x.high, y.high))


def _widened(interval: Interval, below: Values, above: Values) -> Interval:
    """An infinite end stays where it is."""
    low, high = interval
    return _or_rounded(Interval(np.fmin(low, low - below), np.fmax(high, high + above)))


def _or_rounded(interval: Interval) -> Interval:
    """A result may be rounded to f32 or, inside a fused multiply-add, not."""
    low, high = interval
    return Interval(np.minimum(low, rounded(low, F32)), np.maximum(high, rounded(high, F32)))


def _unless_wrapped(interval: Interval) -> Interval:
    least, greatest = range_of(I32)
    fits = (interval.low >= least) & (interval.high <= greatest)
    return _chosen(fits, interval, Interval(np.asarray(least), np.asarray(greatest)))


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


def _at_corners(function: str, operands: list[Interval]) -> Interval:
    corners = itertools.product(*(_points(function, operand) for operand in operands))
    return _hull(np.asarray(FUNCTIONS[function](*corner), np.float64) for corner in corners)


def _past_pole(quotient: Interval, divisor: Interval) -> Interval:
    low, high = divisor
    pole = (low <= 0) & (high >= 0) & (low != high)
    return _chosen(pole, Interval(np.asarray(-np.inf), np.asarray(np.inf)), quotient)


def _divided(function: str, operands: list[Interval]) -> Interval:
    """`//` or `%`. Where the quotient is in doubt, the remainder can be anything up to the divisor."""
    x, y = operands
    quotient = _past_pole(_at_corners("//", operands), y)
    size = np.maximum(*map(np.abs, quotient))
    slack = np.where(size < _EXACT_QUOTIENTS, 0, 4 * _ULP)
    quotient = _widened(quotient, slack * size, slack * size)
    if function == "//":
        return quotient
    spill = slack * np.maximum(*map(np.abs, x))
    anything = _widened(_hull([np.zeros(()), *y]), spill, spill)
    return _chosen(quotient.low < quotient.high, anything, _or_rounded(_at_corners("%", operands)))


def _applied(function: str, operands: list[Interval]) -> Interval:
    if function in ("//", "%"):
        return _divided(function, operands)
    if function in ("==", "!="):
        x, y = operands
        may = (x.low <= y.high) & (y.low <= x.high)
        must = may & (x.low == x.high) & (y.low == y.high)
        low, high = (must, may) if function == "==" else (~may, ~must)
        return Interval(low.astype(np.float64), high.astype(np.float64))
    if len(operands) == 1 and function in _ERRORS:
        values = [(x, FUNCTIONS[function](x)) for x in _points(function, operands[0])]
        errors = [(y, _ERRORS[function](x, np.abs(y))) for x, y in values]
        return _or_rounded(_hull(end for y, error in errors for end in (y - error, y, y + error)))
    interval = _at_corners(function, operands)
    if function != "/":
        return _or_rounded(interval) if function in ("+", "-", "*") else interval
    interval = _past_pole(interval, operands[1])
    return _widened(interval, *(_ERRORS["/"](end, np.abs(end)) for end in interval))

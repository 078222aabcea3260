"""The least and the greatest value that a right kernel can compute for each element of an expression.

Intervals rather than derivatives, since `where`, `relu_grad` and casts jump.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from bwgen.isa.formats import F32
from bwgen.lang.nodes import Apply, Cast, Expr, Number, Read
from bwgen.lang.products import MatrixProduct
from bwgen.lang.terms import Reduce
from bwgen.reference.arrays import contracted, reduced, zero_unless_selected
from bwgen.reference.intervals import (
    ULP,
    Interval,
    at_corners,
    bounded,
    chosen,
    divided,
    or_rounded,
    unless_wrapped,
    widened,
)
from bwgen.reference.numbers import Values, rounded
from bwgen.reference.scope import Scope, masked_keys
from bwgen.reference.sums import TF32_LOSS, f32_sum_error, operand_error, rounding_of, summation_error


class Bounds:
    """The intervals of a scope's expressions. `sum_bits` is the precision of the tensor cores' sums."""

    def __init__(self, scope: Scope, sum_bits: int, parent: Bounds | None = None) -> None:
        self.scope, self.sum_bits, self.parent = scope, sum_bits, parent
        self._intervals: dict[Expr, Interval] = {}

    def within(self, scope: Scope) -> Bounds:
        return Bounds(scope, self.sum_bits, self)

    def of(self, expr: Expr) -> Interval:
        if self.parent and self.scope.is_parents(expr):
            return self.parent.of(expr)
        if expr not in self._intervals:
            self._intervals[expr] = self._bounded(expr)
        return self._intervals[expr]

    def terms(self, expr: Expr) -> Interval:
        low, high = self.of(expr)
        return Interval(first := self.scope.terms(low), first if high is low else self.scope.terms(high))

    def contenders(self, total: Reduce) -> Values:
        """In an argmax's own scope: whether each term may be the one."""
        (low, high), values = self.terms(total.body), self.scope.terms(self.scope.value(total.body))
        low, high, values = np.broadcast_arrays(low, high, values)
        if not len(values):
            return np.ones((1, *values.shape[1:]), bool)
        first, position = values.argmax(0)[None], np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
        floor = np.maximum.accumulate(low)
        may = high >= floor[-1]
        may[1:] &= high[1:] > floor[:-1]
        tied = reduce(np.logical_and, (x == np.take_along_axis(x, first, 0) for x in (low, high, values)))
        return np.asarray((may & ~tied & ~np.isnan(values).any(0)) | (position == first))

    def _exact(self, expr: Expr) -> Interval:
        value = self.scope.value(expr).astype(np.float64, copy=False)
        return Interval(value, value)

    def _bounded(self, expr: Expr) -> Interval:
        if isinstance(expr, Reduce):
            return self._reduced(expr)
        operands = [self.of(child) for child in expr.children]
        if isinstance(expr, Cast):
            return Interval(*(rounded(end, expr.format).astype(np.float64) for end in operands[0]))
        if isinstance(expr, Apply) and expr.kind != "i32" and expr.function != "uniform":
            return bounded(expr.function, operands)
        if isinstance(expr, Number) and expr.kind == "f32":
            return or_rounded(self._exact(expr))
        doubtful = (x for x in operands if x.low is not x.high)
        certain = reduce(np.logical_and, (x.low == x.high for x in doubtful), np.True_)
        if certain.all():
            return self._exact(expr)
        if isinstance(expr, Read):
            anything = np.append(self.scope.context.arrays[expr.tensor.name].astype(np.float64), 0)
            return chosen(certain, self._exact(expr), Interval(np.nanmin(anything), np.nanmax(anything)))
        assert isinstance(expr, Apply)
        if expr.function == "uniform":
            return chosen(certain, self._exact(expr), Interval(np.zeros(()), np.ones(())))
        span = divided if expr.function in ("//", "%") else at_corners
        return chosen(certain, self._exact(expr), unless_wrapped(span(expr.function, operands)))

    def _reduced(self, total: Reduce) -> Interval:
        """The value is kept too, since its terms are at hand."""
        scope = self.scope
        if joined := scope.in_parts(total, lambda part: [*self.within(part).of(total), part.value(total)]):
            low, high, value = joined
            scope.keep(total, value)
            return Interval(low, high)
        inside, product = self.within(scope.inside(total)), scope.context.product(total)
        if product:
            interval = inside._product(total, product)
        else:
            scope.keep(total, scope.reduction(total, inside.scope))
            interval = inside._reduction(total)
        return Interval(*(scope.in_runs(total, end) for end in interval))

    def _reduction(self, total: Reduce) -> Interval:
        if total.function == "argmax":
            may = self.contenders(total)
            return Interval(may.argmax(0) + 0.0, len(may) - 1.0 - may[::-1].argmax(0))
        terms = low, high = self.terms(total.body)
        interval = Interval(reduced(total.function, low), reduced(total.function, high))
        if total.kind == "i32":
            return chosen((low == high).all(0), self._exact(total), unless_wrapped(interval))
        if (
            total.function == "logsumexp"
        ):  # the sum's relative error, and that of scaling each term by log2(e)
            error = f32_sum_error(len(low), np.ones(()), np.ones(())) + 4 * ULP * (16 + interval.magnitude)
            return widened(interval, error, error)
        if total.function != "sum":
            return interval
        magnitudes = terms.magnitude.sum(0)
        return widened(interval, *(f32_sum_error(len(low), magnitudes, end) for end in interval))

    def _product(self, total: Reduce, product: MatrixProduct) -> Interval:
        scope, sides = self.scope, product.sides
        x, y, masks = scope.operands(product)
        sums = contracted(x, y, masks)
        assert scope.parent
        scope.parent.keep(total, scope.parent.scaled(total, sums, masks))
        radii = [self._radius(product, number, values) for number, values in enumerate((x, y))]
        count, doubt = np.asarray(len(x)), np.zeros(())
        masks = masked_keys(product, x, y) + [self.terms(side.mask).high != 0 for side in sides if side.mask]
        if product.condition:
            must, may = (end != 0 for end in self.terms(product.condition))
            masks, count = [*masks, may], may.sum(0)
            if (must != may).any():
                doubt = contracted(np.abs(x), np.abs(y), [*masks, ~must])
        error = doubt + operand_error(x, y, radii[0], radii[1], masks)
        if total.kind == "i32":
            return self._whole_product(total, product, Interval(sums - error, sums + error))
        magnitudes = contracted(np.abs(x), np.abs(y), masks)
        error = error + summation_error(count, magnitudes, sums, self.sum_bits)
        if scope.context.tf32:
            error = error + TF32_LOSS * magnitudes * sum(side.format == F32 for side in sides)
        error = np.where(np.isfinite(sums), np.nan_to_num(error, nan=np.inf, posinf=np.inf), 0)
        interval = widened(Interval(sums, sums), error, error)
        for function, others in (("*", product.multipliers), ("/", product.divisors)):
            for other in others:
                interval = bounded(function, [interval, self.of(other)])
        return Interval(*(zero_unless_selected(end, masks) for end in interval))

    def _whole_product(self, total: Reduce, product: MatrixProduct, sums: Interval) -> Interval:
        factors = [sums, *map(self.of, product.multipliers)]
        certain = reduce(np.logical_and, (x.low == x.high for x in factors))
        interval = reduce(lambda x, y: at_corners("*", [x, y]), factors)
        return chosen(certain, self._exact(total), unless_wrapped(interval))

    def _radius(self, product: MatrixProduct, number: int, values: Values) -> Values | None:
        """How far each element of a side may be from its value when it is multiplied. None for nowhere."""
        side, radius = product.sides[number], None
        reads = (side.operand.read, side.operand.scale) if side.operand else ()
        places = [self.of(index) for read in reads if read for index in read.indices]
        if not side.operand or any(x.low is not x.high and (x.low != x.high).any() for x in places):
            low, high = self.terms(side.value)
            if low is not high:
                radius = np.where(np.isfinite(values), np.fmax(np.fmax(high - values, values - low), 0), 0)
        factors = [self.of(other).magnitude for other in product.multipliers]
        factors += [1 / self.of(other).magnitude for other in product.divisors]
        rounding = rounding_of(product, number, values, factors)
        return radius if rounding is None else rounding if radius is None else radius + rounding

"""Whether a kernel's outputs are right, element by element."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bwgen.isa.formats import E8M0, I32, Format
from bwgen.lang import Spec
from bwgen.lang.terms import Equation, Reduce
from bwgen.reference.bounds import Bounds
from bwgen.reference.intervals import Interval, chosen, unless_wrapped, widened
from bwgen.reference.numbers import Values, rounded, saturated, unit_in_last_place
from bwgen.reference.places import Grid, Writes, writes_of
from bwgen.reference.reference import Evaluation, Selection, elements, unrounded
from bwgen.reference.scope import Scope
from bwgen.reference.sums import summation_error
from bwgen.signature import Tensor


@dataclass(frozen=True)
class Element:
    tensor: str
    index: tuple[int, ...]
    got: float
    expected: float
    allowed: float  # the largest error that passes, on this side of `expected`
    share: float  # of `allowed` that the error takes; above 1 fails

    def __str__(self) -> str:
        place = f"{self.tensor}[{', '.join(map(str, self.index))}]"
        return f"{place} is {self.got:.9g}, and the reference {self.expected:.9g} ± {self.allowed:.2g}"


@dataclass(frozen=True)
class Verdict:
    elements: int
    wrong: int
    worst: Element | None  # None if there are no elements

    @property
    def passed(self) -> bool:
        return not self.wrong

    @property
    def text(self) -> str:
        if self.wrong:
            return f"{self.wrong:,} of {self.elements:,} elements are wrong; the worst: {self.worst}"
        share = self.worst.share if self.worst else 0
        worst = f"the largest error is {share:.2f} of its bound" if share else "all are exact"
        return f"{self.elements:,} elements match the reference; {worst}"

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.text


def judge(
    spec: Spec,
    dims: Mapping[str, int],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    *,
    sum_bits: int = 24,
    at: Selection | None = None,
) -> Verdict:
    """`inputs` holds each `inout` as it was before the call. `sum_bits` is the accumulator's precision.

    An element passes within one unit in the last place of its type of what the bounds allow. An equation that
    reads an `out` reads what the kernel stored. Of an output named in `at`, only the grid of those positions
    is evaluated and judged.
    """
    evaluation = Evaluation(spec, dims, inputs)
    stored = {tensor: elements(tensor, dims, outputs[tensor.name]) for tensor in evaluation.equations}
    evaluation.context.arrays |= {t.name: values for t, values in stored.items() if t.role == "out"}
    allowance, verdicts = _Allowance(evaluation, sum_bits), []
    with np.errstate(all="ignore"):
        for tensor, output in stored.items():
            grid = evaluation.grid(tensor, at)
            got = np.array(output[np.ix_(*grid)], np.float64, order="C")
            if got.size:
                verdicts.append(_judged(tensor, grid, got, *allowance.of(tensor, grid, got)))
    worst = max((v.worst for v in verdicts if v.worst), key=lambda element: element.share, default=None)
    return Verdict(sum(v.elements for v in verdicts), sum(v.wrong for v in verdicts), worst)


class _Allowance:
    """The expected value of each element, and the interval round it. Of several, the one that `got` is in."""

    def __init__(self, evaluation: Evaluation, sum_bits: int) -> None:
        self.evaluation, self.sum_bits = evaluation, sum_bits
        self._bounds: dict[Scope, Bounds] = {}

    def of(self, tensor: Tensor, grid: Grid, got: Values) -> tuple[Values, Interval]:
        equations = self.evaluation.equations[tensor]
        if equations[0].is_plain:
            interval = self._defined(equations[0], grid, got)
            return self.evaluation.values(tensor, grid), interval
        writes = Writes.joined(writes_of(each, self._bounds_of(each, grid), grid) for each in equations)
        before = self.evaluation.before(tensor, grid).ravel()
        if equations[0].adds:
            expected, interval = self.evaluation.values(tensor, grid), self._added(tensor, before, writes)
        else:
            expected, interval = _written(tensor, before, writes, got.ravel())
        return expected.reshape(got.shape), Interval(*(end.reshape(got.shape) for end in interval))

    def _bounds_of(self, equation: Equation, grid: Grid) -> Bounds:
        scope = self.evaluation.scope(equation, grid)
        return self._bounds.setdefault(scope, Bounds(scope, self.sum_bits))

    def _defined(self, equation: Equation, grid: Grid, got: Values) -> Interval:
        bounds, value = self._bounds_of(equation, grid), equation.value
        interval = _as_stored(bounds.of(value), equation.tensor.format)
        if isinstance(value, Reduce) and value.function == "argmax" and equation.tensor.format == I32:
            doubtful = (interval.low < got) & (got < interval.high)
            if doubtful.any():  # not every index between two contenders is one
                may = bounds.within(bounds.scope.inside(value)).contenders(value)
                position = np.where(doubtful, got, 0).astype(np.int64)[None]
                wrong = doubtful & ~np.take_along_axis(may, position, 0)[0]
                return chosen(wrong, Interval(*[bounds.scope.value(value)] * 2), interval)
        return interval

    def _added(self, tensor: Tensor, before: Values, writes: Writes) -> Interval:
        def totals(terms: Values | None) -> Values:
            return np.bincount(writes.places, terms, before.size)

        low = np.where(writes.is_sure, writes.low, np.fmin(writes.low, 0))
        high = np.where(writes.is_sure, writes.high, np.fmax(writes.high, 0))
        count, sums = totals(None), Interval(before + totals(low), before + totals(high))
        if self.evaluation.adds_integers(tensor):
            sums = unless_wrapped(sums)
        else:  # atomic additions flush subnormals
            magnitudes = np.abs(before) + totals(Interval(low, high).magnitude)
            errors = (summation_error(count, magnitudes, end, 24) + count * 2.0**-125 for end in sums)
            sums = widened(sums, *errors)
        untouched = _kept(tensor, before)
        return chosen(count > 0, _as_stored(sums, tensor.format), Interval(untouched, untouched))


def _kept(tensor: Tensor, before: Values) -> Values:
    return rounded(before, tensor.format) if tensor.role == "out" else before


def _written(tensor: Tensor, before: Values, writes: Writes, got: Values) -> tuple[Values, Interval]:
    values, kept = unrounded(writes.values, tensor.format), _kept(tensor, before).astype(np.float64)
    low, high = _as_stored(Interval(writes.low, writes.high), tensor.format)
    fits = _is_right(got[writes.places], values, Interval(low, high))
    results = [kept.copy() for _ in range(3)]
    for which in (writes.is_sure, fits):
        for result, written in zip(results, (values, low, high), strict=True):
            result[writes.places[which]] = written[which]
    return results[0], Interval(*results[1:])


def _as_stored(interval: Interval, format: Format) -> Interval:
    """A unit in the last place of the narrowest types is a large part of the value, and is not allowed."""
    nearest = Interval(*(rounded(end, format) for end in interval))
    if not format.is_float or format == E8M0 or format.bits < 8:
        return nearest
    low, high = (saturated(end, format) for end in interval)
    low, high = low - unit_in_last_place(low, format), high + unit_in_last_place(high, format)
    return Interval(np.minimum(low, nearest.low), np.maximum(high, nearest.high))


def _is_right(got: Values, expected: Values, interval: Interval) -> Values:
    same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    return np.asarray(same | ((interval.low <= got) & (got <= interval.high)))


def _judged(tensor: Tensor, grid: Grid, got: Values, expected: Values, interval: Interval) -> Verdict:
    right = _is_right(got, expected, interval)
    allowed = np.abs(np.where(got < expected, *interval) - expected)
    share = np.abs(got - expected) / allowed
    share = np.where(right, np.fmin(np.nan_to_num(share), 1), np.where(share > 1, share, np.inf))
    index = np.unravel_index(np.argmax(share), got.shape)
    figures = (float(values[index]) for values in (got, expected, allowed, share))
    place = tuple(int(positions[at]) for positions, at in zip(grid, index, strict=True))
    worst = Element(tensor.name, place, *figures)
    return Verdict(got.size, got.size - int(np.count_nonzero(right)), worst)

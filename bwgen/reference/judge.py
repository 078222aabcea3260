"""Whether a kernel's outputs are right, element by element."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bwgen.isa.formats import Format
from bwgen.lang import Spec
from bwgen.lang.terms import Equation
from bwgen.reference.bounds import Bounds, Interval
from bwgen.reference.numbers import Values, rounded, saturated, unit_in_last_place
from bwgen.reference.reference import Scope, Selection, elements, scopes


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

    An element passes within one unit in the last place of its type of what the bounds allow.
    Of an output named in `at`, only the grid of those positions is evaluated and judged.
    """
    tf32 = spec.mathematics.options.get("precision", ("",))[0] == "tf32"
    verdicts, bounds = [], dict[Scope, Bounds]()
    with np.errstate(all="ignore"):
        for equation, scope in scopes(spec, dims, inputs, at):
            tensor = equation.tensor
            interval = bounds.setdefault(scope, Bounds(scope, sum_bits, tf32)).of(equation.value)
            got = elements(tensor, dims, outputs[tensor.name])
            verdicts.append(_judged(equation, scope, got, _as_stored(interval, tensor.format)))
    worst = max((v.worst for v in verdicts if v.worst), key=lambda element: element.share, default=None)
    return Verdict(sum(v.elements for v in verdicts), sum(v.wrong for v in verdicts), worst)


def _as_stored(interval: Interval, format: Format) -> Interval:
    nearest = Interval(*(rounded(end, format) for end in interval))
    if not format.is_float:
        return nearest
    low, high = (saturated(end, format) for end in interval)
    low, high = low - unit_in_last_place(low, format), high + unit_in_last_place(high, format)
    return Interval(np.minimum(low, nearest.low), np.maximum(high, nearest.high))


def _judged(equation: Equation, scope: Scope, output: Values, interval: Interval) -> Verdict:
    grid = tuple(scope.grid.values())
    got, expected = np.asarray(output[grid], np.float64), scope.result(equation)
    if not got.size:
        return Verdict(0, 0, None)
    low, high = interval
    same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    right = same | ((low <= got) & (got <= high))
    allowed = np.abs(np.where(got < expected, low, high) - expected)
    share = np.abs(got - expected) / allowed
    share = np.where(right, np.fmin(np.nan_to_num(share), 1), np.where(share > 1, share, np.inf))
    index = np.unravel_index(np.argmax(share), got.shape)
    figures = (float(values[index]) for values in (got, expected, allowed, share))
    place = tuple(int(positions.flat[at]) for positions, at in zip(grid, index, strict=True))
    worst = Element(equation.tensor.name, place, *figures)
    return Verdict(got.size, got.size - int(np.count_nonzero(right)), worst)

"""From a step's products to its weights: the spec's scores and mask, and the online softmax."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from math import e, inf, log, log2
from operator import and_

from bwgen import tile
from bwgen.fuse.attention import Computed, Kind
from bwgen.fuse.problem import Axis, Expr, Number
from bwgen.kernels.attention import pairs
from bwgen.kernels.attention.plan import Plan
from bwgen.kernels.attention.steps import Steps
from bwgen.kernels.common.formulas import Point
from bwgen.tile import COLUMNS, Condition, Int, Layout, Reg, RegisterTile

_HEAVIEST = 8.0  # in units of log2: f16 and e4m3 both hold such a weight
_WORD = 32
_NARROW_SLACK = 3.0  # e4m3 has few binades, and the light weights need the rest


@dataclass(frozen=True)
class Rescaling:
    """By what each row's output so far shrinks. Unless `is_due`, that is 1 in all of a warp."""

    is_due: Condition
    shrink: RegisterTile


@dataclass(frozen=True)
class Statistics:
    """Each row's sum of `exp(score - base)`."""

    base: RegisterTile
    total: RegisterTile

    def merged(self, other: Statistics) -> tuple[Statistics, list[RegisterTile]]:
        """Over the keys of both, and what each one's output shrinks by. With no keys a base means nothing."""
        both = self, other
        base = tile.maximum(*(tile.where(each.total == 0.0, -inf, each.base) for each in both))
        base = tile.where(base == -inf, 0.0, base)
        shrinks = [tile.where(each.total == 0.0, 0.0, tile.exp(each.base - base)) for each in both]
        return Statistics(base, tile.fma(self.total, shrinks[0], other.total * shrinks[1])), shrinks


def _joined(first: Sequence[RegisterTile], second: Sequence[RegisterTile]) -> list[RegisterTile]:
    statistics, shrinks = Statistics(*first[:2]).merged(Statistics(*second[:2]))
    return [statistics.base, *(first[n] * shrinks[0] + second[n] * shrinks[1] for n in (1, 2))]


OVER_KEYS = tile.Merge(_joined, (0, 0, 0))
"""Of a base, a total and an output. Unlike an fma, it gives the same bits either way round."""


class Softmax:
    """The state of some rows of one tile.

    A row keeps its base until a weight would grow too heavy, so most steps need no shuffle and no rescaling.
    """

    def __init__(self, plan: Plan, steps: Steps, layout: Layout, first_row: Int, first_key: Int = 0) -> None:
        """`first_key` is where its own keys start in each step."""
        self._first_key = first_key
        self.plan, self.problem, self.steps, self.layout = plan, plan.problem, steps, layout
        self.flat, problem, queries = layout.collapsed(COLUMNS), plan.problem, steps.queries
        formulas = [problem.score, *plan.by_element, *([problem.factor] if problem.factor else [])]
        self._products = [x for formula in formulas for x in formula.walk() if isinstance(x, Computed)][:1]
        rows = [row for row, _ in tile.coordinates(self.flat, first_row)]
        self._rows = {
            down: queries.origin.at(queries.places(row))
            for (down, _), row in zip(self.flat.cells, rows, strict=True)
        }
        # What is the same for every key is worked out here, ahead of the loop.
        self._fixed = {
            down: {x: point.value(x) for x in _fixed_in(formulas)} for down, point in self._rows.items()
        }
        firsts, ends = zip(*map(queries.stretch, rows), strict=True)
        self._first = RegisterTile.of(self.flat, firsts)
        self._end = RegisterTile.of(self.flat, [tile.choose(steps.is_empty, 0, end) for end in ends])
        gains = [point.value(problem.gain) if problem.gain else 1.0 for point in self._rows.values()]
        # A formula may add a mask as great as f32 allows, which must cancel before it is scaled to log2.
        self._scales_last = not (problem.gain or isinstance(problem.score, Computed))
        self._unit = log2(e) if self._scales_last else 1.0  # of the bases, in log2
        self._gain, self._sign = RegisterTile.of(self.flat, gains) * (log2(e) / self._unit), None
        self._flips: Condition = False
        if not problem.is_gain_positive:  # the greatest score is then not that of the greatest product
            is_positive = self._gain > 0.0
            self._flips = tile.in_any_lane(tile.any_of(*(~is_positive).values))
            self._sign, self._gain = (
                tile.where(is_positive, 1.0, self._gain),
                tile.where(is_positive, self._gain, 1.0),
            )
        # How far the base lies below the peak when it is set, and how far the peak may then rise.
        self._lift, self._slack = 0.0, 0.0 if problem.needs(Kind.PEAK) else _HEAVIEST
        if plan.weights.bits == 8 and self._slack:
            self._lift, self._slack = _HEAVIEST - _NARROW_SLACK, _NARROW_SLACK
        self._base, self._limit = (
            tile.full(self.flat, 0, name="base"),
            tile.full(self.flat, -inf, name="limit"),
        )
        self._total = tile.full(self.flat, 0, name="total")  # of this thread's columns

    def step(self, scores: RegisterTile, key: Int) -> tuple[Rescaling | None, Iterator[RegisterTile]]:
        """Given a variable with the products. The weights come once, and are summed after that."""
        problem, points = self.problem, self._points(scores.held(), key)
        factor = self._evaluated(problem.factor, points) if problem.factor else None
        if not isinstance(problem.score, Computed):
            scores.set(self._evaluated(problem.score, points))
        self._mask(scores, key, points)
        if not problem.is_softmax:
            return None, iter([scores.held()])
        return self._rebase(scores.held()), self._weights(scores.held(), factor)

    def statistics(self) -> Statistics:
        base = self._base.held() if self._scales_last else self._base * log(2)
        return Statistics(base, self._across_lanes(self._total.held(), tile.ADD))

    def _mask(self, scores: RegisterTile, key: Int, points: list[Point]) -> None:
        problem, hidden = self.problem, -inf if self.problem.is_softmax else 0.0
        with tile.when(tile.any_of(self.steps.is_mixed(key), self.steps.is_edge(key), self._flips), "edge"):
            conditions = [self._evaluated(condition, points) for condition in self.plan.by_element]
            across, lane = self._columns(key)
            if has_row := not self.layout.fragment_vector:
                sees = reduce(and_, conditions) if conditions else None
            else:
                sees = reduce(and_, conditions, across < self._end - lane)
                sees = sees & (across >= self._first - lane) if problem.first else sees
            signed = scores if self._sign is None else scores * self._sign
            shown = signed if sees is None else tile.where(sees, signed, hidden)
            scores.set(self._bounded_by_bits(shown, lane, hidden) if has_row else shown)

    def _bounded_by_bits(self, row: RegisterTile, key: Int, hidden: float) -> RegisterTile:
        """One instruction makes predicates of seven bits, if each is used as soon as it is tested."""
        (first,), (end,), values = self._first.values, self._end.values, [*row.values]
        for start in range(0, len(values), _WORD):
            word = ~(tile.held(-1) << tile.most(end - key - start, 0))  # a shift past the word gives 0
            if self.problem.first:
                word = word & tile.held(-1) << tile.most(first - key - start, 0)
            for bit, value in enumerate(values[start : start + _WORD]):
                values[start + bit] = tile.where((word & 1 << bit) != 0, value, hidden)
        return RegisterTile.of(self.layout, values)

    def _rebase(self, scores: RegisterTile) -> Rescaling:
        shrink = tile.full(self.flat, 1, name="shrink")
        if self.plan.target.has_tmem:
            return Rescaling(self._rebased(scores, shrink), shrink.held())
        # Only Hopper's maximum of integers takes three operands. It finds a peak that is not negative.
        may_rise = ~(self._own_peak(scores, tile.MAX_OF_BITS) <= self._limit) | (self._limit < 0.0)
        is_due = tile.variable(False, "is_due")
        with tile.when(tile.in_any_lane(tile.any_of(*may_rise.values)), "may_rise"):
            is_due.set(self._rebased(scores, shrink))
        return Rescaling(tile.held(is_due), shrink.held())

    def _own_peak(self, scores: RegisterTile, rule: tile.Merge) -> RegisterTile:
        own: RegisterTile = reduce(
            tile.maximum, [self._in_thread(part, rule) for part in self._parts(scores)]
        )
        return own * self._gain

    def _rebased(self, scores: RegisterTile, shrink: RegisterTile) -> Condition:
        """Whether any row of the warp was."""
        own = self._own_peak(scores, tile.MAX)
        is_due = tile.in_any_lane(tile.any_of(*(own > self._limit).values))
        with tile.when(is_due, "rebase"):
            peak = self._across_lanes(own, tile.MAX)
            rises = peak > self._limit
            base = tile.where(rises, peak - self._lift / self._unit if self._lift else peak, self._base)
            fall = tile.minimum(self._base - base, 0.0)  # the first base may lie below 0
            shrink.set(tile.exp(fall) if self._scales_last else tile.exp2(fall))
            self._total.set(self._total * shrink)
            self._limit.set(tile.where(rises, peak + self._slack / self._unit, self._limit))
            self._base.set(base)
        return is_due

    def _weights(self, scores: RegisterTile, factor: RegisterTile | None) -> Iterator[RegisterTile]:
        if self._scales_last:
            weights = self._exp2(tile.packed_multiply(tile.packed_add(scores, -self._base), self._unit))
        else:
            weights = self._exp2(tile.packed_fma(scores, self._gain, -self._base))
        yield weights if factor is None else tile.packed_multiply(weights, factor)
        parts = self._parts(weights, 8) if self.plan.target.has_tmem else [weights]
        self._total.add(self._in_thread(reduce(tile.packed_add, parts), tile.ADD))

    def _exp2(self, exponents: RegisterTile) -> RegisterTile:
        """The last pair of each few takes the polynomial, so that the two kinds overlap."""
        period, values = self.plan.polynomial_period, [*tile.exp2(exponents).values]
        for end in range(period, len(values) + 1, period) if period else ():
            pair = RegisterTile.of(Layout.vector(2), exponents.values[end - 2 : end])
            values[end - 2 : end] = tile.exp2_by_polynomial(pair).values
        return RegisterTile.of(exponents.layout, values)

    def _parts(self, values: RegisterTile, columns: int = 0) -> list[RegisterTile]:
        """Several short chains of operations finish sooner than one long one."""
        columns = columns or values.shape[1] // (4 // len(self.flat.cells))
        return [values[:, first : first + columns] for first in range(0, values.shape[1], columns)]

    def _in_thread(self, values: RegisterTile, merge: tile.Merge) -> RegisterTile:
        return RegisterTile.of(self.flat, tile.reduce(values, COLUMNS, merge, lanes=False).values)

    def _across_lanes(self, values: RegisterTile, merge: tile.Merge) -> RegisterTile:
        distances = (1, 2) if self.layout.fragment_vector else ()
        return RegisterTile.of(
            self.flat, [tile.across_lanes([x], distances, merge)[0] for x in values.values]
        )

    def _columns(self, key: Int) -> tuple[RegisterTile, Int]:
        """Each element's key, as a constant and what all of a thread's have in common."""
        line = self.layout.collapsed(tile.ROWS)
        (_, own), *_ = tile.coordinates(line, 0, key + self._first_key)
        return RegisterTile.of(line, [across for _, across in line.cells]), own

    def _points(self, products: RegisterTile, key: Int) -> list[Point]:
        points, cells = [], tile.coordinates(self.layout, 0, key + self._first_key)
        for (down, _), (_, column), value in zip(self.layout.cells, cells, products.values, strict=True):
            known: dict[Expr, Reg] = {**self._fixed[down], **dict.fromkeys(self._products, value)}
            points.append(self._rows[down].at({Axis.K: column}, known=known))
        return points

    def _evaluated(self, formula: Expr, points: list[Point]) -> RegisterTile:
        if not self.plan.target.has_tmem or formula.kind != "f32":
            return RegisterTile.of(self.layout, [point.value(formula) for point in points])
        values, firsts = list[Reg](), dict[int, list[Point]]()
        for number, (down, across) in [*enumerate(self.layout.cells)][::2]:
            pair = points[number : number + 2]
            values += pairs.evaluated(formula, pair, firsts.setdefault(down, pair), across).values
        return RegisterTile.of(self.layout, values)


def _fixed_in(formulas: list[Expr]) -> list[Expr]:
    """The largest parts of the formulas that do not vary along the keys."""
    parts = (
        x for formula in formulas for node in formula.walk() if Axis.K in node.axes for x in node.children
    )
    return [x for x in dict.fromkeys(parts) if Axis.K not in x.axes and not isinstance(x, Number)]

"""From a step's products to its weights: the spec's scores and mask, and the online softmax."""

from __future__ import annotations

from collections.abc import Iterator
from math import e, inf, log2

from bwgen import tile
from bwgen.fuse.attention import Computed, Kind
from bwgen.fuse.problem import Axis, Expr, Number
from bwgen.kernels.attention.plan import Plan
from bwgen.kernels.attention.steps import Steps
from bwgen.kernels.common.formulas import Point
from bwgen.tile import COLUMNS, Int, Layout, Reg, RegisterTile

_LAZY = 8.0  # a row keeps its old maximum until a score is 2 ** 8 times as heavy


class Softmax:
    """The state of some rows of one tile: their greatest score in units of log2, and their sum of weights."""

    def __init__(self, plan: Plan, steps: Steps, layout: Layout, first_row: Int) -> None:
        self.plan, self.problem, self.steps, self.layout = plan, plan.problem, steps, layout
        self.flat, problem, queries = layout.collapsed(COLUMNS), plan.problem, steps.queries
        self._conditions = [each for each in problem.conditions if each not in plan.skips]
        formulas = [problem.score, *self._conditions, *([problem.factor] if problem.factor else [])]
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
        self._gain, self._sign = RegisterTile.of(self.flat, gains) * log2(e), None
        self._flips: tile.Condition = False
        if not problem.is_gain_positive:  # the greatest score is then not that of the greatest product
            is_positive = self._gain > 0.0
            self._flips = tile.in_any_lane(tile.any_of(*(~is_positive).values))
            self._sign, self._gain = (
                tile.where(is_positive, 1.0, self._gain),
                tile.where(is_positive, self._gain, 1.0),
            )
        self.peak = tile.full(self.flat, -inf, name="peak")
        self._total = tile.full(
            tile.reduce(
                tile.indices(layout, COLUMNS) + tile.indices(layout, tile.ROWS), COLUMNS, lanes=False
            ).layout,
            0,
            name="total",
        )
        self._is_lazy = plan.target.has_tmem and not problem.needs(Kind.PEAK)

    def step(self, scores: RegisterTile, key: Int) -> tuple[RegisterTile | None, Iterator[RegisterTile]]:
        """Given a variable with the products: by what the output so far shrinks, and then the weights."""
        problem, points = self.problem, self._points(scores.held(), key)
        factor = self._evaluated(problem.factor, points) if problem.factor else None
        if not isinstance(problem.score, Computed):
            scores.set(self._evaluated(problem.score, points))
        masked = -inf if problem.is_softmax else 0.0
        conditions = [self._evaluated(condition, points) for condition in self._conditions]
        is_edge = bool(conditions) or tile.any_of(self.steps.is_edge(key), self._flips)
        with tile.when(is_edge, "edge"):
            across, lane = self._columns(key)
            sees = across < self._end - lane
            for condition in (*conditions, *([across >= self._first - lane] if problem.first else [])):
                sees = sees & condition
            scores.set(tile.where(sees, scores if self._sign is None else scores * self._sign, masked))
        if not problem.is_softmax:
            return None, iter([scores.held()])
        values, old = scores.held(), self.peak.held()
        peak = tile.maximum(tile.reduce(values, COLUMNS, tile.MAX) * self._gain, old)
        peak = tile.where(peak - old > _LAZY, peak, old) if self._is_lazy else peak
        base = tile.where(peak == -inf, 0.0, peak)
        self.peak.set(peak)
        shrink = tile.exp2(old - base)
        return shrink, self._weights(values, base, shrink, factor)

    def _weights(
        self, scores: RegisterTile, base: RegisterTile, shrink: RegisterTile, factor: RegisterTile | None
    ) -> Iterator[RegisterTile]:
        weights = tile.exp2(tile.fma(scores, self._gain, -base))
        yield weights if factor is None else weights * factor
        sums = tile.reduce(weights, COLUMNS, lanes=False)
        self._total.set(tile.fma(self._total, RegisterTile.of(sums.layout, shrink.values), sums))

    def total(self) -> RegisterTile:
        return RegisterTile.of(self.flat, tile.reduce(self._total.held(), COLUMNS).values)

    def _columns(self, key: Int) -> tuple[RegisterTile, Int]:
        """Each element's key, as a constant and what all of a thread's have in common."""
        line = self.layout.collapsed(tile.ROWS)
        return RegisterTile.of(line, [across for _, across in line.cells]), tile.coordinates(line, 0, key)[0][
            1
        ]

    def _points(self, products: RegisterTile, key: Int) -> list[Point]:
        points, cells = [], tile.coordinates(self.layout, 0, key)
        for (down, _), (_, column), value in zip(self.layout.cells, cells, products.values, strict=True):
            known: dict[Expr, Reg] = {**self._fixed[down], **dict.fromkeys(self._products, value)}
            points.append(self._rows[down].at({Axis.K: column}, known=known))
        return points

    def _evaluated(self, formula: Expr, points: list[Point]) -> RegisterTile:
        return RegisterTile.of(self.layout, [point.value(formula) for point in points])


def _fixed_in(formulas: list[Expr]) -> list[Expr]:
    """The largest parts of the formulas that do not vary along the keys."""
    parts = (
        x for formula in formulas for node in formula.walk() if Axis.K in node.axes for x in node.children
    )
    return [x for x in dict.fromkeys(parts) if Axis.K not in x.axes and not isinstance(x, Number)]

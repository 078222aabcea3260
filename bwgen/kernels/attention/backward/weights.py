"""From a step's products to its weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from bwgen import tile
from bwgen.fuse.backward.problem import Score
from bwgen.fuse.problem import Axis, Expr
from bwgen.kernels.attention.backward.formulas import largest
from bwgen.kernels.attention.backward.laps import Laps
from bwgen.kernels.attention.backward.scalars import ScalarSum
from bwgen.kernels.common.formulas import Point
from bwgen.tile import COLUMNS, ROWS, Layout, Reg, RegisterTile, SharedTile

Known = Mapping[Expr, RegisterTile]
_LOW, _HIGH = 0xFFFF, -0x10000  # the halves of a word


class Weigher:
    """For some rows of one tile."""

    def __init__(self, laps: Laps, layout: Layout) -> None:
        self.plan, self.laps, self.layout, self.formulas = laps.plan, laps, layout, laps.plan.formulas
        self._flat, self._line = layout.collapsed(COLUMNS), layout.collapsed(ROWS)
        rows = (row for row, _ in tile.coordinates(self._flat, laps.own.row))
        self._rows = {down: row for (down, _), row in zip(self._flat.cells, rows, strict=True)}
        head = self.plan.problem.sharing and self.plan.problem.sharing[0]
        self._fixed: dict[int, dict[Expr, Reg]] = {down: {} for down in self._rows}
        self._fix(laps.own.origin, [x for x in self.formulas.fixed if head not in x.axes])
        self._scalars = [ScalarSum(laps, target, layout, self._rows) for target in self.formulas.targets]

    def _fix(self, origin: Point, formulas: Sequence[Expr]) -> None:
        for down, row in self._rows.items():
            point = origin.at({Axis.M: row}, known=self._fixed[down])
            self._fixed[down] |= {x: point.value(x) for x in formulas}

    def start(self, lap: Point, vectors: Iterable[SharedTile]) -> None:
        self._lap, self._vectors = lap, dict(zip(self.formulas.vectors, vectors, strict=True))
        self._fix(lap, self.formulas.fixed)

    def scores(self, number: int, values: RegisterTile) -> dict[Expr, RegisterTile]:
        nodes = (x for root in (*self.formulas.weights, *self.formulas.of_scalars) for x in root.walk())
        return dict.fromkeys((x for x in nodes if isinstance(x, Score) and x.number == number), values.held())

    def points(self, formulas: Iterable[Expr], known: Known) -> list[Point]:
        """One for each of this thread's pairs, at which these can be evaluated."""
        needed = largest(formulas, lambda x: x in known or x in self._vectors)
        columns = {
            x: dict(zip(self._line.cells, self._vectors[x].load(self._line).values, strict=True))
            for x in needed
            if x in self._vectors
        }
        values, keys = {x: each.values for x, each in known.items()}, self._keys()
        return [
            self._lap.at(
                {Axis.M: self._rows[down], Axis.K: keys[number]},
                known=self._fixed[down]
                | {x: each[0, across] for x, each in columns.items()}
                | {x: each[number] for x, each in values.items()},
            )
            for number, (down, across) in enumerate(self.layout.cells)
        ]

    def _keys(self) -> list[tile.Int]:
        return [key for _, key in tile.coordinates(self.layout, 0, self._lap.places[Axis.K])]

    def evaluated(self, formulas: Sequence[Expr], points: Sequence[Point]) -> dict[Expr, RegisterTile]:
        """Pair by pair, so that few values are alive at once."""
        values = zip(*([point.value(x) for x in formulas] for point in points), strict=True)
        return {x: RegisterTile.of(self.layout, own) for x, own in zip(formulas, values, strict=True)}

    def last_weights(self, formulas: Sequence[Expr], known: Known) -> dict[Expr, RegisterTile]:
        """Those that may need every product. The scalars, which do too, are added here."""
        points, terms = self.points([*formulas, *self.formulas.of_scalars], known), self.formulas.terms
        values = self.evaluated([*dict.fromkeys([*formulas, *terms])], points)
        own = [tile.variable(values[x], "terms") for x in terms]
        weights = self.rounded({x: values[x] for x in formulas}, own)
        for total, each in zip(self._scalars, own, strict=True):
            total.add(points, each.held())
        return weights

    def rounded(self, weights: Known, terms: Sequence[RegisterTile] = ()) -> dict[Expr, RegisterTile]:
        """As the tensor cores take them. They and the terms are 0 for the pairs outside the mask."""
        packed = {x: tile.variable(each.to(self.plan.format), "weights") for x, each in weights.items()}
        if not (packed or terms):
            return {}
        with tile.when(self.laps.is_edge(self._lap), "edge"):
            sees = self._sees()
            pairs = zip(sees.values[::2], sees.values[1::2], strict=True)
            for number, (low, high) in enumerate(pairs):
                for word in (each.registers[number] for each in packed.values()):
                    word.set(word & (tile.where(low, _LOW, 0) | tile.where(high, _HIGH, 0)))
            for each in terms:
                each.set(tile.where(sees, each, 0.0))
        return packed

    def _sees(self) -> RegisterTile:
        """The rows' bounds are worked out each time, since no registers are free to keep them."""
        bounds = zip(*map(self.laps.stretch, self._rows.values()), strict=True)
        first, end = (RegisterTile.of(self._flat, each) - self._keys()[0] for each in bounds)
        across = RegisterTile.of(self._line, [column for _, column in self._line.cells])
        sees = (across < end) & (across >= first) if self.plan.problem.first else across < end
        sees, deferred = sees.in_layout(self.layout), self.formulas.deferred
        for holds in self.evaluated(deferred, self.points(deferred, {})).values() if deferred else ():
            sees = sees & holds
        return sees

    def finish(self) -> None:
        for each in self._scalars:
            each.finish()

"""From a step's products to its weights, and to the sums that are no matrix product."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from bwgen import tile
from bwgen.fuse.backward.problem import Score
from bwgen.fuse.problem import Axis, Expr, Read
from bwgen.kernels.attention.backward.formulas import largest
from bwgen.kernels.attention.backward.laps import Laps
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
        self._totals = [
            None if _is_along_loop(target) else [tile.variable(0.0, "total") for _ in self._rows]
            for target, _ in self.formulas.scalars
        ]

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

    def rounded(self, weights: Known) -> dict[Expr, RegisterTile]:
        """As the tensor cores take them, and 0 for the pairs that the mask's bounds leave out."""
        packed = {x: tile.variable(each.to(self.plan.format), "weights") for x, each in weights.items()}
        with tile.when(tile.all_of(bool(packed), self.laps.is_edge(self._lap)), "edge"):
            sees = self._sees().values if packed else ()
            pairs = zip(sees[::2], sees[1::2], strict=True)
            masks = [tile.where(low, _LOW, 0) | tile.where(high, _HIGH, 0) for low, high in pairs]
            for each in packed.values():
                for word, mask in zip(each.registers, masks, strict=True):
                    word.set(word & mask)
        return packed

    def _sees(self) -> RegisterTile:
        """The rows' bounds are worked out each time, since no registers are free to keep them."""
        bounds = zip(*map(self.laps.stretch, self._rows.values()), strict=True)
        first, end = (RegisterTile.of(self._flat, each) - self._keys()[0] for each in bounds)
        across = RegisterTile.of(self._line, [column for _, column in self._line.cells])
        sees = (across < end) & (across >= first) if self.plan.problem.first else across < end
        return sees.in_layout(self.layout)

    def add_scalars(self, points: Sequence[Point]) -> None:
        """A sum along the loop stays in registers until `finish`."""
        condition, rows = self.formulas.condition, [*self._rows]
        sees = self._sees().values if self.formulas.scalars else ()
        for point, is_inside, (down, _) in zip(points, sees, self.layout.cells, strict=False):
            counts = tile.all_of(is_inside, point.value(condition) if condition else True)
            for (target, value), totals in zip(self.formulas.scalars, self._totals, strict=True):
                if totals:
                    totals[rows.index(down)] += tile.where(tile.held(counts), point.value(value), 0.0)
                else:
                    self._add(point, target, point.value(value), counts)

    def finish(self) -> None:
        """At most two warpgroups add to an element that starts as 0, so their order makes no difference."""
        lanes = [1, 2] if self.layout.fragment_vector else []
        is_first = self._flat.holds_first_copy(tile.lane_index(), 0)
        for (target, _), totals in zip(self.formulas.scalars, self._totals, strict=True):
            for row, own in zip(self._rows.values(), totals or (), strict=False):
                (total,) = tile.across_lanes([tile.held(own)], lanes, tile.ADD)
                point = self.laps.own.origin.at({Axis.M: row})
                self._add(point, target, total, tile.all_of(*is_first, row < self.laps.own.end))

    def _add(self, point: Point, target: Read, value: Reg, guard: tile.Condition) -> None:
        guard = tile.all_of(guard, self.laps.value_tile == 0)
        self.plan.tensors[target.tensor.name].write(point.indices(target), value, guard, add=True)


def _is_along_loop(target: Read) -> bool:
    return Axis.K in target.axes

"""The sums that are no matrix product, such as the gradients of slopes and of tables of biases."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bwgen import tile
from bwgen.fuse.problem import Axis, Coordinate, Read
from bwgen.kernels.attention.backward.laps import Laps
from bwgen.kernels.common.formulas import Point
from bwgen.tile import COLUMNS, Int, Layout, Reg, RegisterTile


class ScalarSum:
    """Atomic additions to one place wait for each other. So a total stays in a register while it can."""

    def __init__(self, laps: Laps, target: Read, layout: Layout, rows: Mapping[int, Int]) -> None:
        self.laps, self.target, self.layout, self.rows = laps, target, layout, rows
        self._moves = Axis.K in target.axes
        always_moves = any(isinstance(x, Coordinate) and x.axis is Axis.K for x in target.indices)
        self._totals = {} if always_moves else {down: tile.variable(0.0, "total") for down in rows}
        self._places = {
            down: [tile.variable(0, "place") for _ in target.indices] for down in self._totals if self._moves
        }

    def add(self, points: Sequence[Point], values: RegisterTile) -> None:
        for point, value, (down, _) in zip(points, values.values, self.layout.cells, strict=True):
            if not self._totals:
                self._write(point.indices(self.target), value)
                continue
            if self._moves:
                self._move(down, point.indices(self.target))
            self._totals[down] += value

    def _move(self, down: int, indices: Sequence[Int]) -> None:
        total, place = self._totals[down], self._places[down]
        is_new = tile.held(tile.any_of(*(old != new for old, new in zip(place, indices, strict=True))))
        self._write([tile.held(old) for old in place], tile.held(total), is_new)
        total.set(tile.where(is_new, 0.0, total))
        for old, new in zip(place, indices, strict=True):
            old.set(new)

    def finish(self) -> None:
        """At most two warpgroups add to a sum along the loop, which starts as 0, so either order is alike."""
        lanes = [1, 2] if self.layout.fragment_vector else []
        is_first = self.layout.collapsed(COLUMNS).holds_first_copy(tile.lane_index(), 0)
        for down, total in self._totals.items():
            if self._moves:
                self._write([tile.held(each) for each in self._places[down]], tile.held(total))
                continue
            (whole,) = tile.across_lanes([tile.held(total)], lanes, tile.ADD)
            point = self.laps.own.origin.at({Axis.M: self.rows[down]})
            self._write(point.indices(self.target), whole, *is_first)

    def _write(self, indices: Sequence[Int], value: Reg, *guards: tile.Condition) -> None:
        """Pairs that the mask leaves out have the value 0, and any indices."""
        guard = tile.all_of(*guards, value != 0.0, self.laps.value_tile == 0)
        self.laps.plan.tensors[self.target.tensor.name].write(indices, value, guard, add=True)

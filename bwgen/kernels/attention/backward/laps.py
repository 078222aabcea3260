"""A tile's loop: over the steps that its mask leaves, and in each over the heads that share its rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from bwgen import tile
from bwgen.fuse.backward.problem import Weighted
from bwgen.fuse.problem import Axis
from bwgen.kernels.attention.backward.plan import Plan
from bwgen.kernels.attention.steps import Steps, over_rows
from bwgen.kernels.common.formulas import Point
from bwgen.tile import Condition, Int


class Laps:
    """Every role makes its own, with the whole warp. It gives the point at each lap's corner."""

    def __init__(self, plan: Plan, work: tile.Work) -> None:
        self.plan, batch = plan, [*work.batch]
        if sharing := plan.problem.sharing:
            batch[plan.problem.batch_axes.index(sharing[0])] *= tile.extent(sharing[1])
        self.steps = Steps(plan, replace(work, batch=tuple(batch)))
        self.own = self.steps.queries
        self.value_tile = batch[-1] if plan.value_tiles > 1 else 0

    def __iter__(self) -> Iterator[Point]:
        origin, sharing = self.own.origin, self.plan.problem.sharing
        for key in self.steps.all():
            if not sharing:
                yield origin.at({Axis.K: key})
                continue
            for head in tile.loop(tile.extent(sharing[1]), name="head", empty=False):
                yield origin.at({Axis.K: key, sharing[0]: origin.places[sharing[0]] + head})

    def column_of(self, total: Weighted) -> Int:
        """The tile's first."""
        return self.value_tile * self.plan.width_of(total)

    def stretch(self, row: Int) -> tuple[Int, Int]:
        """As its steps have it, but empty for a row past the last: that may be the next run's."""
        first, end = self.own.stretch(row)
        return first, tile.choose(tile.any_of(row >= self.own.end, self.steps.is_empty), 0, end)

    def is_edge(self, lap: Point) -> Condition:
        key = lap.places[Axis.K]
        is_mixed = bool(self.plan.formulas.deferred) and self.steps.is_mixed(key)
        return tile.any_of(self.steps.is_edge(key), is_mixed, self.own.row + self.plan.rows > self.own.end)

    def own_rows_used(self) -> tuple[Int, Int]:
        """In the tile: the first that is in any pair, and the end of those."""
        rows = [tile.lane_index() + down for down in range(0, self.plan.rows, 32)]
        stretches = (self.stretch(self.own.row + row) for row in rows)
        used = [(first < end, row) for (first, end), row in zip(stretches, rows, strict=True)]
        return (
            over_rows([tile.choose(is_used, row, self.plan.rows) for is_used, row in used], tile.MIN),
            over_rows([tile.choose(is_used, row + 1, 0) for is_used, row in used], tile.MAX),
        )

    def stepped_rows_used(self, lap: Point) -> tuple[Int, Int]:
        """The same of a step's rows. Past the very last, a load gives zeros."""
        key, end = lap.places[Axis.K], self.steps.end
        return self.steps.first - key, tile.choose(end == self.plan.size(Axis.K), self.plan.keys, end - key)

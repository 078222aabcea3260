"""What the roles of a backward kernel share on either chip."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import groupby, product

from bwgen import tile
from bwgen.fuse.backward.problem import Weighted
from bwgen.fuse.problem import Axis, Expr, Read
from bwgen.kernels.attention.backward.formulas import largest
from bwgen.kernels.attention.backward.laps import Laps
from bwgen.kernels.attention.backward.plan import Plan
from bwgen.kernels.attention.plan import Load
from bwgen.kernels.common.formulas import Point
from bwgen.tile import Int, Pipeline, RegisterTile, SharedTile, Slot

Tiles = Mapping[Load, SharedTile]


@dataclass(frozen=True)
class Parts:
    plan: Plan
    scheduler: tile.Scheduler
    own: Pipeline  # the operands that a tile keeps
    stepped: Mapping[Load, Pipeline]
    vectors: Pipeline | None
    weights: Pipeline | None  # those of `shared_weights`
    stagings: Mapping[Weighted, tile.Staging]
    barrier: tile.Barrier  # of the role that multiplies

    def own_tiles(self, laps: Laps, slot: Slot) -> Tiles:
        plan, problem = self.plan, self.plan.problem
        tiles = {load: slot[load.buffer] for load in plan.loads if load not in self.stepped}
        if problem.added and (problem.first or problem.end or problem.run):
            self._clear([tiles[plan.load_of(problem.added.operand)]], *laps.own_rows_used())
        return tiles

    def clear_stepped(self, laps: Laps, lap: Point, tiles: Tiles) -> None:
        plan, problem = self.plan, self.plan.problem
        summed = [
            each for load, each in tiles.items() if load in (plan.load_of(x.operand) for x in problem.kept)
        ]
        if summed and (problem.first or problem.end):
            self._clear(summed, *laps.stepped_rows_used(lap))

    def _clear(self, tiles: list[SharedTile], first: Int, end: Int) -> None:
        """A weight of 0 does not stop a NaN in the tensor cores, so rows that are in no pair are zeroed."""
        with tile.when(tile.any_of(first > 0, end < tiles[0].shape[0]), "unused_rows"):
            for each in tiles:
                each.keep_rows(first, end)
            self.barrier.sync()

    def score(self, number: int, scores: tile.Accumulator, tiles: Tiles) -> None:
        own, stepped = (tiles[self.plan.load_of(each)] for each in self.plan.problem.products[number])
        depth = self.plan.depths[number]
        tile.mma(scores, own[:, :depth], stepped[:, :depth], accumulate=False)

    def operand(self, laps: Laps, total: Weighted, tiles: Tiles) -> SharedTile:
        """The B of a sum."""
        first = laps.column_of(total)
        return tiles[self.plan.load_of(total.operand)][:, first : first + self.plan.width_of(total)].T

    def share(self, weights: Mapping[Expr, RegisterTile]) -> None:
        if self.weights:
            with self.weights.produce() as slot:
                for formula, buffer in zip(shared_weights(self.plan), slot, strict=True):
                    buffer.store(weights[formula])

    def shared(self, slot: Iterable[SharedTile]) -> dict[Expr, SharedTile]:
        return dict(zip(shared_weights(self.plan), slot, strict=False))

    def fill_stages(self) -> None:
        """A tile's first step goes ahead of its own rows, which must wait for the last tile to end."""

        def window(each: Load, point: Point, axis: Axis) -> tile.Window:
            return point.at({}).window(each.read, each.matrix, (axis, Axis.N), (point.places[axis], 0))

        own = [each for each in self.plan.loads if each not in self.stepped]
        for work in self.scheduler:
            laps, is_first = Laps(self.plan, work), tile.variable(True, "is_first")
            for lap in laps:
                for pipeline, loads in groupby(self.stepped, self.stepped.__getitem__):
                    with pipeline.produce() as slot:
                        for each in loads:
                            tile.load(slot[each.buffer], window(each, lap, Axis.K), each.via)
                with tile.when(is_first, "own_rows"), self.own.produce() as slot:
                    for each in own:
                        tile.load(slot[each.buffer], window(each, lap, Axis.M), each.via)
                is_first.set(False)

    def fill_vectors(self) -> None:
        """On Blackwell only the reads go ahead of the wait, or ptxas makes them in turn to save registers."""
        assert self.vectors
        layout, formulas = tile.Layout.coalesced(1, self.plan.keys, 1), self.plan.formulas.vectors
        ahead = largest(formulas, lambda x: isinstance(x, Read)) if self.plan.target.has_tmem else formulas
        for work in self.scheduler:
            for lap in Laps(self.plan, work):
                points = [lap.at({Axis.K: key}) for _, key in tile.coordinates(layout, 0, lap.places[Axis.K])]
                for each, point in product(ahead, points):
                    point.value(each)
                with self.vectors.produce() as slot:
                    for buffer, each in zip(slot, formulas, strict=True):
                        buffer.store(RegisterTile.of(layout, [point.value(each) for point in points]))


def shared_weights(plan: Plan) -> list[Expr]:
    """Those that pass through shared memory: to be transposed, or to reach the other warpgroup."""
    added = plan.problem.added
    return plan.formulas.weights if plan.shares_rows else [plan.formulas.of[added]] if added else []


def consumed(pipeline: Pipeline | None) -> AbstractContextManager[Iterable[SharedTile]]:
    return pipeline.consume() if pipeline else nullcontext(())

"""From the number of a unit of work to this CTA's tile."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bwgen.fuse.problem import Axis
from bwgen.ir.launch import Resident, Term, ceiling, extent, least, most, product
from bwgen.ir.values import Int
from bwgen.kernel.context import Kernel
from bwgen.kernel.expressions import Position
from bwgen.kernel.runs import Runs
from bwgen.kernel.shares import Share, Split, Stream
from bwgen.plan.work import Source

SIDES = (Axis.M, Axis.N)


@dataclass(frozen=True)
class Tile:
    k: Kernel
    origin: dict[Axis, Int]  # along M (of the pair's tile), N and each batch axis
    end: dict[Axis, Int]  # of the rows and columns that it may write
    index: dict[Axis, Int]  # among the tiles along M and N
    count: dict[Axis, Int]  # of those
    batch: Int
    run: Int
    seat: Int  # of this CTA in its unit
    share: Share

    @contextmanager
    def steps(self) -> Iterator[Int]:
        with self.k.b.count("step", self.share.first, self.share.end) as step:
            yield step

    def at(self, places: dict[Axis, Int] | None = None) -> Position:
        return Position(self.k, self.origin | (places or {}), self.run)


class Grid:
    """How many of everything there are, as the host knows it. With runs, those are upper bounds."""

    def __init__(self, k: Kernel) -> None:
        plan, problem, geometry = k.plan, k.problem, k.geometry
        self.tile = {Axis.M: geometry.m, Axis.N: geometry.n}
        self.tiles_in_unit = {Axis.M: plan.cluster.pairs, Axis.N: plan.cluster.y}
        self.units_along: dict[Axis, Term] = {}
        for axis in SIDES:
            size = extent(problem.sizes[axis])
            units = ceiling(size, self.tile[axis] * self.tiles_in_unit[axis])
            if problem.run and problem.run.axis is axis:
                units = least(units + extent(problem.run.ends.shape[0]), size)
            # A reduction over nothing still has a result to write.
            self.units_along[axis] = most(units, 1) if problem.reductions else units
        self.batches = product(extent(problem.sizes[axis]) for axis in problem.batch_axes)
        self.whole_units = self.units_along[Axis.M] * self.units_along[Axis.N] * self.batches
        # With K = 0 there is one step, of zeros.
        self.steps = most(ceiling(extent(problem.sizes[Axis.K]), geometry.k), 1)
        self.parts = least(self.steps, plan.work.parts) if plan.work.combines else 1
        self.units = self.whole_units * self.parts
        room = least(Resident(), plan.work.max_clusters) if plan.work.max_clusters else Resident()
        self.clusters = self.units if plan.work.source is Source.LAUNCH_CONTROL else least(self.units, room)
        streamed = plan.work.source is Source.STREAM_K
        self.meetings = self.clusters if streamed else self.whole_units
        self.slots = self.clusters * 2 if streamed else self.units

    def tiles_along(self, axis: Axis) -> Term:
        return self.units_along[axis] * self.tiles_in_unit[axis]


class Decoder:
    def __init__(self, k: Kernel, grid: Grid) -> None:
        self.k, self.b, self.grid = k, k.b, grid
        b, run = k.b, k.problem.run
        steps, parts = k.integer("steps", grid.steps), k.integer("parts", grid.parts)
        self.units_along = {axis: k.integer(f"units_{axis.value}", grid.units_along[axis]) for axis in SIDES}
        self.runs = Runs(k, run, grid.tile[run.axis] * grid.tiles_in_unit[run.axis]) if run else None
        if run and self.runs:
            found = b.most(self.runs.units(), 1) if k.problem.reductions else self.runs.units()
            self.units_along[run.axis] = b.least(found, self.units_along[run.axis])
        self.per_batch = self.units_along[Axis.M] * self.units_along[Axis.N]
        whole_units = self.per_batch * k.integer("batches", grid.batches)
        division = Stream if k.plan.work.source is Source.STREAM_K else Split
        self.division = division(k, whole_units, steps, parts)

    def tile(self, whole: Int, share: Share, x: Int, y: Int) -> Tile:
        """(x, y) is this CTA's place in the unit."""
        k, b, grid = self.k, self.b, self.grid
        batch = whole // self.per_batch if k.problem.batch_axes else 0
        units = self._banded(whole - b.scaled(batch, self.per_batch))
        places = {Axis.M: x // k.geometry.cta_group, Axis.N: y}
        index = {axis: units[axis] * grid.tiles_in_unit[axis] + places[axis] for axis in SIDES}
        origin = {axis: index[axis] * grid.tile[axis] for axis in SIDES}
        end = {axis: k.size(axis) for axis in SIDES}
        run: Int = 0
        if k.problem.run and self.runs:
            axis = k.problem.run.axis
            run, first, end[axis] = self.runs.find(units[axis])
            origin[axis] = first + places[axis] * grid.tile[axis]
        rest = batch
        for axis in reversed(k.problem.batch_axes):
            outermost = axis is k.problem.batch_axes[0]
            origin[axis], rest = (rest, 0) if outermost else (rest % k.size(axis), rest // k.size(axis))
        for axis, place in origin.items():
            b.named(f"tile_{axis.value}", place)
        count = {axis: self.units_along[axis] * grid.tiles_in_unit[axis] for axis in SIDES}
        return Tile(k, origin, end, index, count, batch, run, x + y * k.plan.cluster.x, share)

    def _banded(self, unit: Int) -> dict[Axis, Int]:
        """Units that run together lie in a band a few high, so they find each other's operands in L2.

        Every second band runs backwards, and starts on the columns that the last one left there.
        """
        b, height, across = self.b, self.k.plan.work.band, self.units_along[Axis.N]
        band = b.named("band", unit // (across * height))
        inside, rows = (
            unit - band * height * across,
            b.least(self.units_along[Axis.M] - band * height, height),
        )
        column = inside // rows
        backwards = b.equals(band & 1, 1)
        return {
            Axis.M: band * height + inside % rows,
            Axis.N: b.select(backwards, across - 1 - column, column),
        }

"""Cuts each run of rows into units of its own, so that no cluster spans two runs."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise

from bwgen.ir import ops
from bwgen.ir.values import Int, Reg, Type
from bwgen.tile.scalars import SCAN_DISTANCES, integer, running_sum_of_warp
from bwgen.tile.tensors import GlobalTensor
from bwgen.tile.trace import trace

_MANY_IN_A_LANE = 8


class _Lanes:
    """The runs that a warp is looking at. Each lane has a few in a row, and lane 0's start at `first`."""

    def __init__(self, width: int) -> None:
        variable = trace().b.variable
        self.first = variable("first_run", -32 * width)
        self.edges = [variable("run_edge", 0) for _ in range(width + 1)]  # the first's start, and each end
        self.units_so_far = variable("units_so_far", 0)  # in the lane's and all earlier runs
        self.units_before, self.units = (
            variable("units_before", 0),
            variable("units_seen", 0),
        )  # of the warp's
        self.rows = variable("rows_seen", 0)


class Runs:
    """The rows after the last end count as one more run. A warp looks at 32 runs at once.

    Of `many` runs it looks at 256, and keeps those from one search to the next.
    """

    def __init__(self, ends: GlobalTensor, rows: Int, unit_rows: int, many: bool = False) -> None:
        self.b, self.ends, self.rows, self.unit_rows = trace().b, ends, rows, unit_rows
        self.count, self.width = integer(ends.shape[0], "runs"), _MANY_IN_A_LANE if many else 1
        self._kept = _Lanes(self.width) if many else None

    def _end(self, run: Reg) -> Reg:
        """Clamped, so that no value in `ends` leads outside a tensor."""
        b = self.b
        stored = self.ends.code([run], b.within(run, self.count))
        return b.select(run >= self.count, b.held(self.rows), b.binary("min", stored, self.rows))

    def _units(self, edges: Sequence[Reg]) -> list[Reg]:
        return [(high - low + (self.unit_rows - 1)) // self.unit_rows for low, high in pairwise(edges)]

    def _scan(self, lanes: _Lanes, unit: Int | None = None) -> None:
        """Goes on to the runs that have this unit, or else to the last ones."""
        b, lane, most = self.b, trace().lane, partial(self.b.binary, "max")
        with b.loop("scan_runs") as done:
            first = b.held(lanes.first + 32 * self.width)
            b.leave(done, b.any(first > self.count, unit is not None and unit < lanes.units))
            # An end below an earlier one makes an empty run, or two CTAs would have the same rows.
            own = [self._end(lane * self.width + first + number) for number in range(self.width)]
            end = most(reduce(most, own), lanes.rows)
            for distance in SCAN_DISTANCES:  # a lane with none that far below gets its own
                end = most(end, b.shuffle("up", end, distance))
            start = b.select(lane > 0, b.shuffle("up", end, 1), b.held(lanes.rows))
            edges = [*accumulate(own[:-1], most, initial=start), end]
            running = running_sum_of_warp(reduce(operator.add, self._units(edges)))
            for variable, value in zip(lanes.edges, edges, strict=True):
                b.assign(variable, value)
            b.assign(lanes.first, first)
            b.assign(lanes.units_before, lanes.units)
            b.assign(lanes.units_so_far, running + lanes.units)
            b.assign(lanes.units, b.shuffle("idx", lanes.units_so_far, 31))
            b.assign(lanes.rows, b.shuffle("idx", end, 31))

    def units(self) -> Reg:
        self._scan(lanes := _Lanes(self.width))
        return self.b.held(lanes.units)

    def find(self, unit: Int, only_forwards: bool = False) -> tuple[Reg, Reg, Reg, Reg]:
        """A unit's run, its first row, the run's end, and whether there is such a unit. If not, all are 0."""
        b, lanes = self.b, self._kept or _Lanes(self.width)
        if self._kept and not only_forwards:
            with b.when(unit < lanes.units_before, "restart"):
                for variable, value in ((lanes.first, -32 * self.width), (lanes.units, 0), (lanes.rows, 0)):
                    b.assign(variable, value)
        self._scan(lanes, unit)
        b.emit(ops.Ballot((passed := b.register(Type.I32),), lanes.units_so_far <= unit))
        holder, (number, row, end) = b.compute("popc.b32", Type.I32, passed), self._within_lane(lanes, unit)
        later = b.shuffle("idx", number, holder) if self.width > 1 else 0
        found = holder * self.width + lanes.first + later, *(b.shuffle("idx", x, holder) for x in (row, end))
        run, row, end = (b.held(b.select(holder < 32, value, 0)) for value in found)
        return b.named("run", run), row, b.named("run_end", end), holder < 32

    def _within_lane(self, lanes: _Lanes, unit: Int) -> tuple[Int, Reg, Reg]:
        """Which of its runs has the unit, if one does; the unit's first row, and that run's end."""
        b, starts = self.b, [*map(self.b.held, lanes.edges)]
        units = self._units(starts)
        place = unit - lanes.units_so_far + units[-1]  # among the units of the run at hand
        number: Int = self.width - 1
        row, end = starts[-2] + place * self.unit_rows, starts[-1]
        for earlier in reversed(range(self.width - 1)):
            is_earlier, place = place < 0, place + units[earlier]
            number = b.select(is_earlier, earlier, number)
            row = b.select(is_earlier, starts[earlier] + place * self.unit_rows, row)
            end = b.select(is_earlier, starts[earlier + 1], end)
        return number, row, end

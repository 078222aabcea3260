"""Cuts each run of rows into units of its own, so that no cluster spans two runs."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise

from bwgen.ir import ops
from bwgen.ir.values import Int, Reg, Type
from bwgen.tile.scalars import integer
from bwgen.tile.tensors import GlobalTensor
from bwgen.tile.trace import trace

_SCAN = (1, 2, 4, 8, 16)
_MANY_IN_A_LANE = 8


@dataclass(frozen=True, eq=False)
class _Lanes:
    """Each lane has a few runs in a row, and lane 0's start at `first`."""

    first: Int
    start: Reg  # of the lane's first run
    ends: list[Reg]
    units: list[Reg]
    units_so_far: Reg  # in the lane's and all earlier runs
    rows_before: Reg  # lane 0's runs


class Runs:
    """The rows after the last end count as one more run. A warp looks at 32 runs at once.

    Of `many` runs it looks at 256, and each search starts where the last one ended.
    """

    def __init__(self, ends: GlobalTensor, rows: Int, unit_rows: int, many: bool = False) -> None:
        self.b, self.ends, self.rows, self.unit_rows = trace().b, ends, rows, unit_rows
        self.count, self.width = integer(ends.shape[0], "runs"), _MANY_IN_A_LANE if many else 1
        self._last = [self.b.variable(f"{name}_passed", 0) for name in ("runs", "units", "rows") if many]

    def _end(self, run: Reg) -> Reg:
        """Clamped, so that no value in `ends` leads outside a tensor."""
        b = self.b
        stored = self.ends.code([run], b.within(run, self.count))
        return b.select(run >= self.count, b.held(self.rows), b.binary("min", stored, self.rows))

    @contextmanager
    def _scan(self, total: Reg, runs: Int = 0, rows: Int = 0) -> Iterator[_Lanes]:
        """From past that many runs, which have those rows and the `total` of units."""
        b, lane = self.b, trace().lane
        reached = b.variable("rows_so_far", rows)
        with b.count("first_run", runs, self.count + 1, 32 * self.width, empty=False) as first:
            # An end below an earlier one makes an empty run, or two CTAs would have the same rows.
            own = [self._end(lane * self.width + first + number) for number in range(self.width)]
            end = b.binary("max", reduce(self._most, own), reached)
            for distance in _SCAN:  # a lane with none that far below gets its own
                end = b.binary("max", end, b.shuffle("up", end, distance))
            start = b.select(lane > 0, b.shuffle("up", end, 1), b.held(reached))
            edges = [*accumulate(own[:-1], self._most, initial=start), end]
            units = [(high - low + (self.unit_rows - 1)) // self.unit_rows for low, high in pairwise(edges)]
            running = reduce(operator.add, units)
            for distance in _SCAN:
                running = running + b.select(lane >= distance, b.shuffle("up", running, distance), 0)
            lanes = _Lanes(first, start, edges[1:], units, running + total, reached)
            yield lanes
            b.assign(total, b.shuffle("idx", lanes.units_so_far, 31))
            b.assign(reached, b.shuffle("idx", end, 31))

    def _most(self, first: Reg, second: Reg) -> Reg:
        return self.b.binary("max", first, second)

    def units(self) -> Reg:
        total = self.b.variable("units_so_far", 0)
        with self._scan(total):
            pass
        return self.b.held(total)

    def find(self, unit: Int) -> tuple[Reg, Reg, Reg]:
        """A unit's run, its first row, and the run's end."""
        b = self.b
        run, row, end = (b.variable(name, 0) for name in ("found_run", "found_row", "found_end"))
        starts: list[Int] = [b.select(unit < self._last[1], 0, b.held(x)) for x in self._last]
        runs, units, rows = starts or [0, 0, 0]
        with (
            b.block("find_run") as found,
            self._scan(total := b.variable("units_so_far", units), runs, rows) as lanes,
        ):
            passed = b.register(Type.I32)
            b.emit(ops.Ballot((passed,), lanes.units_so_far <= unit))
            holder = b.compute("popc.b32", Type.I32, passed)
            with b.when(holder < 32, "run_found"):
                number, first_row, own_end = self._within_lane(lanes, unit)
                later = b.shuffle("idx", number, holder) if self.width > 1 else 0
                b.assign(run, holder * self.width + lanes.first + later)
                b.assign(row, b.shuffle("idx", first_row, holder))
                b.assign(end, b.shuffle("idx", own_end, holder))
                for variable, value in zip(self._last, (lanes.first, total, lanes.rows_before), strict=False):
                    b.assign(variable, value)
                b.leave(found, True)
        return b.named("run", b.held(run)), b.held(row), b.named("run_end", b.held(end))

    def _within_lane(self, lanes: _Lanes, unit: Int) -> tuple[Int, Reg, Reg]:
        """Which of its runs has the unit, if one does; the unit's first row, and that run's end."""
        b, starts = self.b, [lanes.start, *lanes.ends]
        place = unit - lanes.units_so_far + lanes.units[-1]  # among the units of the run at hand
        number: Int = self.width - 1
        row, end = starts[-2] + place * self.unit_rows, starts[-1]
        for earlier in reversed(range(self.width - 1)):
            is_earlier, place = place < 0, place + lanes.units[earlier]
            number = b.select(is_earlier, earlier, number)
            row = b.select(is_earlier, starts[earlier] + place * self.unit_rows, row)
            end = b.select(is_earlier, starts[earlier + 1], end)
        return number, row, end

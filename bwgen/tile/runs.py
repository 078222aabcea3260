"""Cuts each run of rows into units of its own, so that no cluster spans two runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bwgen.ir import ops
from bwgen.ir.values import Int, Reg, Type
from bwgen.tile.scalars import integer
from bwgen.tile.tensors import GlobalTensor
from bwgen.tile.trace import trace

_SCAN = (1, 2, 4, 8, 16)


@dataclass(frozen=True, eq=False)
class _Lanes:
    """Lane l has run `first + l`."""

    first: Int
    start: Reg
    end: Reg
    units: Reg
    units_so_far: Reg  # in it and all earlier runs


class Runs:
    """The rows after the last end count as one more run. A warp looks at 32 runs at once."""

    def __init__(self, ends: GlobalTensor, rows: Int, unit_rows: int) -> None:
        self.b, self.ends, self.rows, self.unit_rows = trace().b, ends, rows, unit_rows
        self.count = integer(ends.shape[0], "runs")

    def _end(self, run: Reg) -> Reg:
        """Clamped, so that no value in `ends` leads outside a tensor."""
        b = self.b
        stored = self.ends.code([run], b.within(run, self.count))
        return b.select(run >= self.count, b.held(self.rows), b.binary("min", stored, self.rows))

    @contextmanager
    def _scan(self, total: Reg) -> Iterator[_Lanes]:
        b, lane = self.b, trace().lane
        reached = b.variable("rows_so_far", 0)
        with b.count("first_run", 0, self.count + 1, 32, empty=False) as first:
            # An end below an earlier one makes an empty run, or two CTAs would have the same rows.
            end = b.binary("max", self._end(lane + first), reached)
            for distance in _SCAN:  # a lane with none that far below gets its own
                end = b.binary("max", end, b.shuffle("up", end, distance))
            start = b.select(lane > 0, b.shuffle("up", end, 1), b.held(reached))
            running = units = (end - start + (self.unit_rows - 1)) // self.unit_rows
            for distance in _SCAN:
                running = running + b.select(lane >= distance, b.shuffle("up", running, distance), 0)
            lanes = _Lanes(first, start, end, units, running + total)
            yield lanes
            b.assign(total, b.shuffle("idx", lanes.units_so_far, 31))
            b.assign(reached, b.shuffle("idx", end, 31))

    def units(self) -> Reg:
        total = self.b.variable("units_so_far", 0)
        with self._scan(total):
            pass
        return self.b.held(total)

    def find(self, unit: Int) -> tuple[Reg, Reg, Reg]:
        """A unit's run, its first row, and the run's end."""
        b = self.b
        run, row, end = (b.variable(name, 0) for name in ("found_run", "found_row", "found_end"))
        with b.block("find_run") as found, self._scan(b.variable("units_so_far", 0)) as lanes:
            passed = b.register(Type.I32)
            b.emit(ops.Ballot((passed,), lanes.units_so_far <= unit))
            holder = b.compute("popc.b32", Type.I32, passed)
            with b.when(holder < 32, "run_found"):
                first_row = lanes.start + (unit - lanes.units_so_far + lanes.units) * self.unit_rows
                b.assign(run, holder + lanes.first)
                b.assign(row, b.shuffle("idx", first_row, holder))
                b.assign(end, b.shuffle("idx", lanes.end, holder))
                b.leave(found, True)
        return b.named("run", b.held(run)), b.held(row), b.named("run_end", b.held(end))

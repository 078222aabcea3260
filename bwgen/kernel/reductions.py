"""`sum` and `max` over the result's rows or columns, with the same bits on every run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from math import inf

from bwgen.fuse.problem import Axis, Reduction
from bwgen.ir.launch import Term
from bwgen.ir.values import Condition, Int, Reg, Type, Value
from bwgen.kernel import codec
from bwgen.kernel.combine import PAST_L1, arrives_last
from bwgen.kernel.context import Kernel
from bwgen.kernel.expressions import Position
from bwgen.kernel.functions import maximum
from bwgen.kernel.sums import Seat, Slice, cells
from bwgen.kernel.tiles import SIDES, Grid, Tile
from bwgen.plan.shared import round_up

_FAN_IN_BITS = 4
_FAN_IN = 1 << _FAN_IN_BITS
_LEVELS = 8  # enough for 2 ** 32 parts


class Tree:
    """Groups of vectors of partial results. Those of a group meet sixteen at a time until one is left."""

    def __init__(self, k: Kernel, reduction: Reduction, groups: Term, most_parts: Term, length: int) -> None:
        self.k, self.b, self.reduction, self.length = k, k.b, reduction, length
        self.type = Type.I32 if reduction.value.kind == "i32" else Type.F32
        lowest, zero = (-(2**31), 0) if self.type is Type.I32 else (-inf, 0.0)
        self.identity: Value = zero if reduction.function == "sum" else lowest
        self.pitch, self.vector_bytes = k.integer("most_parts", most_parts), 4 * round_up(length, 4)
        self.counters = k.counters(groups * (most_parts + _LEVELS))
        self.scratch = k.scratch(groups * most_parts * self.vector_bytes)

    def join(self, first: Reg, second: Reg) -> Reg:
        return first + second if self.reduction.function == "sum" else maximum(self.b, first, second)

    def masked(self, value: Reg, counts: Condition) -> Reg:
        return self.b.held(self.b.select(counts, value, self.identity))

    def across_lanes(self, value: Reg, distances: Iterable[int]) -> Reg:
        for distance in distances:
            value = self.join(value, self.b.shuffle("bfly", value, distance))
        return value

    def element(self, group: Int, part: Int, number: Int) -> Reg:
        return (
            self.scratch
            + self.b.widen(group * self.pitch + part, self.vector_bytes)
            + self.b.widen(number, 4)
        )

    def climb(
        self, tile: Tile, group: Int, part: Int, parts: Int, place: Callable[[Reg], tuple[Axis, Int]]
    ) -> None:
        """Called once this warp's vector is stored. `place` says where an element lies in the result."""
        k, b = self.k, self.b
        level = b.variable("level", 0)
        with b.loop("climb") as done:
            shift = b.held(level) * _FAN_IN_BITS
            first = part >> shift + _FAN_IN_BITS << shift + _FAN_IN_BITS
            members = b.least((parts - first - 1 >> shift) + 1, _FAN_IN)
            counter = self.counters + b.widen(group * (self.pitch + _LEVELS) + first + level, 4)
            b.leave(done, b.negation(arrives_last(k, counter, members)))
            top = b.equals(parts - 1 >> shift + _FAN_IN_BITS, 0)
            with b.when(self.length >= 32 or k.lane < self.length, "has_element"):
                self._gather(tile, group, first, shift, members, top, place)
            b.leave(done, top)
            b.update(level, "add.s32", level, 1)

    def _gather(
        self,
        tile: Tile,
        group: Int,
        first: Int,
        shift: Reg,
        members: Int,
        top: Condition,
        place: Callable[[Reg], tuple[Axis, Int]],
    ) -> None:
        b, target = self.b, self.reduction.target
        with b.count("element", self.k.lane, self.length, 32) as number:
            values = []
            for member in range(_FAN_IN):
                address, present = self.element(group, first + (member << shift), number), member < members
                (value,) = b.load("global", address, guard=present, type=self.type, cache=PAST_L1)
                values.append(self.masked(value, present))
            total = reduce(self.join, values)
            b.store("global", self.element(group, first, number), total, guard=b.negation(top), cache=PAST_L1)
            axis, position = place(b.held(number))
            address, _, inside = tile.at({axis: position}).locate(target)
            guard, format = b.all(top, inside, position < tile.end[axis]), target.tensor.format
            b.store("global", address, *codec.encode(b, format, [total]), size=format.bits // 8, guard=guard)


class ResultReducer:
    """Each warp reduces its own sums, and the warps that share rows or columns then meet in a tree."""

    def __init__(self, k: Kernel, seat: Seat, reduction: Reduction, length: int) -> None:
        self.k, self.b, self.seat, self.reduction, grid = k, k.b, seat, reduction, Grid(k)
        self.kept = Axis.M if reduction.over is Axis.N else Axis.N
        self.warps = {
            Axis.M: k.geometry.cta_group * seat.fragment.row_warps,
            Axis.N: seat.fragment.column_warps,
        }
        self.most = {axis: grid.tiles_along(axis) * self.warps[axis] for axis in SIDES}
        self.tree = Tree(k, reduction, grid.batches * self.most[self.kept], self.most[reduction.over], length)
        self.cells = cells(seat.fragment.blocks, k.plan.epilogue.columns)

    @staticmethod
    def of(k: Kernel, seat: Seat, reduction: Reduction) -> ResultReducer:
        fragment = seat.fragment
        if reduction.over is Axis.N:
            return _RowReducer(k, seat, reduction, fragment.rows * fragment.bands)
        return _ColumnReducer(k, seat, reduction, fragment.span * fragment.parts)

    def start(self, tile: Tile) -> None:
        seat, over, kept = self.seat, self.reduction.over, self.kept
        within = {
            Axis.M: self.k.peers.parity * seat.fragment.row_warps + seat.row_warp,
            Axis.N: seat.column_warp,
        }
        owner = {axis: tile.index[axis] * self.warps[axis] + within[axis] for axis in SIDES}
        self.group = self.b.scaled(tile.batch, tile.count[kept] * self.warps[kept]) + owner[kept]
        self.part, self.parts = owner[over], tile.count[over] * self.warps[over]

    def add(self, tile: Tile, slice: Slice, positions: Sequence[Position]) -> None:
        raise NotImplementedError

    def finish(self, tile: Tile) -> None:
        self.tree.climb(tile, self.group, self.part, self.parts, lambda n: (self.kept, self._place(tile, n)))

    def _place(self, tile: Tile, number: Reg) -> Int:
        raise NotImplementedError

    def _reduced(self, tile: Tile, positions: Sequence[Position]) -> dict[int, Reg]:
        """For each of this thread's rows or columns in a slice, its own values joined."""
        over, joined = self.reduction.over, dict[int, Reg]()
        for (row, column), position in zip(self.cells, positions, strict=True):
            value = self.tree.masked(
                position.value(self.reduction.value), position.places[over] < tile.end[over]
            )
            key = row if over is Axis.N else column
            joined[key] = self.tree.join(joined[key], value) if key in joined else value
        return joined


class _RowReducer(ResultReducer):
    def start(self, tile: Tile) -> None:
        super().start(tile)
        self.totals = {
            row: self.b.variable("row_total", self.tree.identity) for row in range(0, self.tree.length, 8)
        }

    def add(self, tile: Tile, slice: Slice, positions: Sequence[Position]) -> None:
        for row, value in self._reduced(tile, positions).items():
            total = self.totals[slice.band * self.seat.fragment.rows + row]
            self.b.assign(total, self.tree.join(total, value))

    def finish(self, tile: Tile) -> None:
        for row, total in self.totals.items():
            address = self.tree.element(self.group, self.part, self.seat.lane_row + row)
            guard = self.b.equals(self.seat.lane_column, 0)
            self.b.store("global", address, self.tree.across_lanes(total, (1, 2)), guard=guard, cache=PAST_L1)
        super().finish(tile)

    def _place(self, tile: Tile, number: Reg) -> Int:
        rows = self.seat.fragment.rows
        return self.seat.corner(tile, band=number // rows)[0] + number % rows


class _ColumnReducer(ResultReducer):
    def add(self, tile: Tile, slice: Slice, positions: Sequence[Position]) -> None:
        b, tree, seat = self.b, self.tree, self.seat
        _, part, first = seat.place(slice.index)
        writes = b.equals(seat.lane_row, 0)
        for column, value in self._reduced(tile, positions).items():
            address = tree.element(
                self.group, self.part, seat.lane_column + part * seat.fragment.span + first + column
            )
            total = tree.across_lanes(value, (4, 8, 16))
            if slice.band:
                total = tree.join(
                    total, b.load("global", address, guard=writes, type=tree.type, cache=PAST_L1)[0]
                )
            b.store("global", address, total, guard=writes, cache=PAST_L1)

    def _place(self, tile: Tile, number: Reg) -> Int:
        span = self.seat.fragment.span
        return self.seat.corner(tile, part=number // span)[1] + number % span

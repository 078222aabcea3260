"""Which element of a tile each register of each thread holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import gcd, prod
from typing import NamedTuple, TypeVar

from bwgen.ir.values import Condition, Int
from bwgen.tile.cluster import Side
from bwgen.tile.origin import check_count, misuse
from bwgen.tile.regions import power_dividing

N = TypeVar("N", int, Int)
Cell = tuple[int, int]


class Mode(NamedTuple):
    """One digit of a lane's or a warp's number. A digit that moves nowhere holds copies."""

    size: int
    down: int
    across: int

    def step(self, side: Side) -> int:
        return self.across if side else self.down


def offset_of(modes: Sequence[Mode], number: N, side: Side) -> N:
    """Where a number leads, whose digits are `modes`, the fastest first."""
    total: N = 0
    for mode, digit in zip(modes, digits_of(modes, number, side), strict=True):
        if mode.step(side):
            total = total + digit * mode.step(side)
    return total


def digits_of(modes: Sequence[Mode], number: N, side: Side) -> list[N]:
    """Those that move along a side; the others are left at 0."""
    digits: list[N] = []
    unit = 1
    for index, mode in enumerate(modes):
        digit = number // unit if mode.step(side) else 0
        digits.append(digit % mode.size if index + 1 < len(modes) else digit)
        unit *= mode.size
    return digits


def modes_of(*modes: Mode) -> tuple[Mode, ...]:
    return tuple(mode for mode in modes if mode.size > 1)


def _reach(modes: Iterable[Mode], side: Side) -> int:
    return sum((mode.size - 1) * mode.step(side) for mode in modes)


@dataclass(frozen=True)
class Layout:
    """An element's place is the sum of three offsets: its register's, its lane's and its warp's."""

    cells: tuple[Cell, ...]  # by register
    lanes: tuple[Mode, ...] = ()  # none: each thread has a tile of its own
    warps: tuple[Mode, ...] = ()  # none: each warp has

    @staticmethod
    @lru_cache(maxsize=256)
    def fragment(rows: int, columns: int, vector: int = 2) -> Layout:
        """A warp's share of an MMA. Lane l has rows `l // 4` and `l // 4 + 8` of each 16.

        It has `vector` adjacent columns of each `4 * vector`: 2 in an accumulator, and in a 16-bit A.
        """
        check_count("rows", rows, 256, multiple=16)
        check_count("columns", columns, 1024, multiple=4 * vector)
        corners = [(row, column) for row in range(0, rows, 16) for column in range(0, columns, 4 * vector)]
        cells = [
            (row + half, column + n) for row, column in corners for half in (0, 8) for n in range(vector)
        ]
        return Layout(tuple(cells), (Mode(4, 0, vector), Mode(8, 1, 0)))

    @staticmethod
    def by_row(columns: int) -> Layout:
        """Lane l has all of row l, as tensor memory's `32x32b` gives it. Rows reduce with no shuffle."""
        return replace(Layout.vector(columns), lanes=(Mode(32, 1, 0),))

    @staticmethod
    def coalesced(rows: int, columns: int, vector: int) -> Layout:
        """Neighbouring lanes have neighbouring vectors of a row, which suits global memory."""
        check_count("columns", columns, 1 << 16, multiple=vector)
        across = power_dividing(columns // vector, 32)
        check_count("rows", rows, 1 << 16, multiple=32 // across)
        lanes = modes_of(Mode(across, 0, vector), Mode(32 // across, 1, 0))
        warp = replace(Layout.vector(vector), lanes=lanes)
        return warp.repeated(across=columns // vector // across).repeated(down=rows * across // 32)

    @staticmethod
    @lru_cache(maxsize=256)
    def vector(count: int, side: Side = Side.COLUMNS) -> Layout:
        """One thread's adjacent elements."""
        check_count("count", count, 1024)
        return Layout(tuple((0, n) if side else (n, 0) for n in range(count)))

    def over_warps(self, down: int, across: int = 1) -> Layout:
        """Warps side by side, each with all of this layout."""
        rows, columns = self.shape
        return replace(self, warps=self.warps + modes_of(Mode(down, rows, 0), Mode(across, 0, columns)))

    def repeated(self, down: int = 1, across: int = 1) -> Layout:
        """The same threads hold more of these side by side."""
        rows, columns = self.shape
        corners = [(i * rows, j * columns) for i in range(down) for j in range(across)]
        return replace(self, cells=tuple((r + i, c + j) for i, j in corners for r, c in self.cells))

    @cached_property
    def shape(self) -> tuple[int, int]:
        rows, columns = (1 + max(cell[side] for cell in self.cells) + self.spread(side) for side in Side)
        return rows, columns

    @property
    def warp_count(self) -> int:
        return prod(mode.size for mode in self.warps)

    @property
    def of_warp(self) -> Layout:
        return replace(self, warps=())

    def spread(self, side: Side) -> int:
        """How far the last thread's offset is from the first's."""
        return _reach(self.lanes + self.warps, side)

    def corner(self, lane: Int, warp: Int = 0) -> tuple[Int, Int]:
        """A thread's offset, for a number or a register alike."""
        row, column = (offset_of(self.warps, warp, s) + offset_of(self.lanes, lane, s) for s in Side)
        return row, column

    def holds_first_copy(self, lane: Int, warp: Int) -> list[Condition]:
        """Where several threads hold the same elements, these are all true in just one of them."""
        conditions = []
        for modes, number in ((self.lanes, lane), (self.warps, warp)):
            copies = [Mode(mode.size, int(not mode.down and not mode.across), 0) for mode in modes]
            conditions.append(offset_of(copies, number, Side.ROWS) == 0)
        return conditions

    def registers_for(self, other: Layout) -> list[int] | None:
        """Which of these registers make up another layout. None if that would move data between threads."""
        if (self.lanes, self.warps) != (other.lanes, other.warps) or not self._numbers.keys() >= {
            *other.cells
        }:
            return None
        return [self._numbers[cell] for cell in other.cells]

    @cached_property
    def _numbers(self) -> dict[Cell, int]:
        return {cell: number for number, cell in enumerate(self.cells)}

    def sliced(self, side: Side, start: int, stop: int) -> tuple[Layout, list[int]]:
        """Some of its rows or columns, and the registers that hold them."""
        spread = self.spread(side)
        kept = [n for n, cell in enumerate(self.cells) if start <= cell[side] < stop - spread]
        touched = sum(start - spread <= cell[side] < stop for cell in self.cells)
        if not kept or touched != len(kept):
            raise misuse(
                "wrong-layout",
                f"{side.name.lower()} {start} to {stop} are not the same registers in every thread",
                cause=f"the tile is {self}",
                fix=f"cut at multiples of {spread + self.adjacent(side)}, or go through shared memory",
            )
        moved = [(r, c - start) if side else (r - start, c) for r, c in map(self.cells.__getitem__, kept)]
        return replace(self, cells=tuple(moved)), kept

    def collapsed(self, side: Side) -> Layout:
        """With one row or one column, of which the threads that differed along it hold copies."""

        def flat(modes: tuple[Mode, ...]) -> tuple[Mode, ...]:
            return tuple(Mode(mode.size, 0, 0) if mode.step(side) else mode for mode in modes)

        cells = dict.fromkeys((r, 0) if side else (0, c) for r, c in self.cells)
        return Layout(tuple(cells), flat(self.lanes), flat(self.warps))

    def coarsened(self, span: int) -> Layout:
        """With a column for each `span` of them, as a block's scale has. Threads within one hold copies."""

        def coarse(modes: tuple[Mode, ...]) -> tuple[Mode, ...]:
            return tuple(mode._replace(across=mode.across // span) for mode in modes)

        cells = sorted({(row, column // span) for row, column in self.cells})
        return Layout(tuple(cells), coarse(self.lanes), coarse(self.warps))

    def outer(self, other: Layout) -> Layout | None:
        """The layout of which one of these is a column and the other a row, if there is one."""
        column, row = (self, other) if self.shape[1] == 1 else (other, self)

        def joined(downs: tuple[Mode, ...], acrosses: tuple[Mode, ...]) -> tuple[Mode, ...]:
            return tuple(
                down._replace(across=mode.across) for down, mode in zip(downs, acrosses, strict=False)
            )

        cells = tuple((down, across) for down, _ in column.cells for _, across in row.cells)
        both = Layout(cells, joined(column.lanes, row.lanes), joined(column.warps, row.warps))
        return both if (both.collapsed(Side.COLUMNS), both.collapsed(Side.ROWS)) == (column, row) else None

    def adjacent(self, side: Side, most: int = 1024) -> int:
        """How many cells at a time are adjacent elements, from a multiple of that many: a power of two."""
        count = power_dividing(gcd(len(self.cells), *(m.step(side) for m in self.lanes + self.warps)), most)
        while count > 1 and any(
            cell[side] % count != n % count
            or (n % count and (cell[side] - 1, cell[1 - side]) != (before[side], before[1 - side]))
            for n, (before, cell) in enumerate(zip(self.cells[:1] + self.cells, self.cells, strict=False))
        ):
            count //= 2
        return count

    @property
    def fragment_vector(self) -> int:
        """The `vector` of a layout whose lanes lie as in `fragment`, or else 0."""
        vector = self.lanes[0].across if self.lanes else 0
        return vector if self.lanes == (Mode(4, 0, vector), Mode(8, 1, 0)) else 0

    def __str__(self) -> str:
        if self.fragment_vector:
            kind = f"in MMA fragments with vectors of {self.fragment_vector}"
        elif self.lanes == (Mode(32, 1, 0),):
            kind = "with a row to each thread"
        else:
            kind = (
                f"with lanes {' x '.join(str(tuple(mode)) for mode in self.lanes)}"
                if self.lanes
                else "in a thread"
            )
        return f"{self.shape[0]} x {self.shape[1]} {kind}" + f", over {self.warp_count} warps" * bool(
            self.warps
        )

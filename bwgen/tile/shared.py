"""Tiles in shared memory, and their way to and from registers without bank conflicts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, at, split
from bwgen.isa.formats import Format
from bwgen.tile.layouts import Layout
from bwgen.tile.origin import check_kind, misuse
from bwgen.tile.places import Access, Place
from bwgen.tile.regions import power_dividing
from bwgen.tile.registers import RegisterTile, bounds_of, lane_corner, register_type, warp_corner
from bwgen.tile.scalars import choose, least, most
from bwgen.tile.shared_layouts import SharedLayout
from bwgen.tile.trace import trace

# With 32-bit elements, two rows that one access serves can fall in the same banks in spite of the swizzle.
# So half of the lanes visit their columns in another order. By (transposed, width): the bit of the lane
# that says which half, and what is XORed into the column.
_DETOURS = {(False, 128): (4, 16), (False, 64): (8, 8), (True, 64): (1, 1)}


class Vector(NamedTuple):
    """One plain access, to the cells from `first` on. Lanes that detour move those from `other` instead."""

    offset: Int
    first: int
    other: int
    detours: Condition


def matrix_offsets(
    shared: SharedLayout, layout: Layout, lane: Int, corner: tuple[Int, Int] = (0, 0)
) -> list[tuple[Int, int]] | None:
    """For each ldmatrix or stmatrix: where this lane's line is, and how many 8 x 16 bytes it moves.

    None unless the layout is fragments that fill whole words.
    """
    length = layout.fragment_vector
    if length * shared.format.bits != 32 or shared.bits != shared.format.bits or shared.width < 16:
        return None
    if shared.transposed and shared.bits != 16:
        return None
    offsets, first, width = [], 0, 4 * length
    while first < len(layout.cells):
        top, left = layout.cells[first]
        count = next((n for n in (4, 2) if _holds_fragment(layout, first, n // 2 * width)), 0)
        if not count:
            return None
        right = lane // 16 * width if count == 4 else 0
        down, across = (lane & 8, lane % 8 + right) if shared.transposed else (lane % 16, right)
        offsets.append((shared.offset(corner[0] + down + top, corner[1] + across + left), count))
        first += count * length
    return offsets


def _holds_fragment(layout: Layout, first: int, columns: int) -> bool:
    (top, left), wanted = layout.cells[first], Layout.fragment(16, columns, layout.fragment_vector).cells
    return [(r - top, c - left) for r, c in layout.cells[first : first + len(wanted)]] == [*wanted]


def vectors(
    shared: SharedLayout, layout: Layout, length: int, lane: Int, corner: tuple[Int, Int]
) -> Iterator[Vector]:
    """`corner` is the thread's own."""
    bit, flip = _DETOURS.get((shared.transposed, shared.width), (0, 0))
    firsts = {cell: number for number, cell in enumerate(layout.cells)}
    if (
        shared.bits != 32
        or layout.fragment_vector != 2
        or any((r, c ^ flip) not in firsts for r, c in firsts)
    ):
        bit, flip = 0, 0
    detours = (lane & bit) == bit if bit else False
    for first in range(0, len(layout.cells), length):
        row, column = layout.cells[first]
        panel = 0 if shared.transposed or not flip else column - column % (shared.width // 4)  # a constant
        column -= panel
        offset = shared.offset(corner[0] + row, corner[1] + choose(detours, column ^ flip, column) + panel)
        yield Vector(offset, first, firsts[row, panel + (column ^ flip)], detours)


@dataclass(frozen=True, eq=False)
class SharedTile:
    """All of a buffer, or the part of it that has `shape` from `corner` on."""

    layout: SharedLayout
    place: Place
    shape: tuple[int, int]
    corner: tuple[Int, Int] = (0, 0)

    @staticmethod
    def at(layout: SharedLayout, place: Place) -> SharedTile:
        return SharedTile(layout, place, (layout.rows, layout.columns))

    @property
    def format(self) -> Format:
        return self.layout.format

    @property
    def T(self) -> SharedTile:
        return SharedTile(self.layout.T, self.place, self.shape[::-1], self.corner[::-1])

    def __getitem__(self, key: tuple[slice, slice]) -> SharedTile:
        (row, rows), (column, columns) = bounds_of(key, self.shape)
        return replace(self, shape=(rows, columns), corner=(self.corner[0] + row, self.corner[1] + column))

    def alias(self, layout: SharedLayout, offset: int = 0) -> SharedTile:
        """Another tile in the same slot, from `offset` bytes after this buffer's start."""
        return SharedTile.at(layout, self.place.aliased(layout.size, offset, layout.alignment))

    def whole(self, action: str) -> SharedLayout:
        if self.shape != (self.layout.rows, self.layout.columns):
            raise misuse("wrong-shape", f"{action} takes a whole buffer, and this is a part of one")
        return self.layout

    def load(self, layout: Layout) -> RegisterTile:
        t, shared, type = trace(), self.layout, register_type(self.format)
        b, address, corner = t.b, *self._reach(layout)
        words: list[Reg] = []
        if matrices := self._matrices(layout, corner):
            for offset, count in matrices:
                words += (loaded := b.registers(count, type))
                b.emit(ops.LoadMatrices(loaded, at(address + offset), shared.transposed))
        else:
            length, accesses = self._vectors(layout, corner)
            loads = {
                v.first: b.load("shared", address + v.offset, length * shared.bits // 8, type=type)
                for v in accesses
            }
            for v in accesses:
                words += [
                    b.select(v.detours, *pair) for pair in zip(loads[v.other], loads[v.first], strict=True)
                ]
        t.hold(len(words), lasting=False)
        return RegisterTile(layout, self.format, words, shared.bits)

    def prepare(self, layout: Layout) -> None:
        """Works out the offsets of a `load` ahead of the role's loops, which ptxas would not."""
        if all(isinstance(start, int) for start in self.corner):
            with trace().hoisted():
                row, column = warp_corner(layout)
                self._vectors(layout, (self.corner[0] + row, self.corner[1] + column))

    def store(self, tile: RegisterTile) -> None:
        """Rounds to the buffer's format."""
        check_kind("what is stored", tile, RegisterTile)
        b, shared, address, corner = trace().b, self.layout, *self._reach(tile.layout)
        trace().flight.wait(lambda group: self.place.region in group.reads)
        if matrices := self._matrices(tile.layout, corner):
            words = (word for (word,) in tile.words(self.format, tile.layout.fragment_vector))
            for offset, count in matrices:
                values = tuple(next(words) for _ in range(count))
                b.emit(ops.StoreMatrices(at(address + offset), values, shared.transposed))
            return
        length, accesses = self._vectors(tile.layout, corner)
        packed = tile.words(self.format, length)
        for v in accesses:
            pairs = zip(packed[v.other // length], packed[v.first // length], strict=True)
            chosen = [b.select(v.detours, *pair) for pair in pairs]
            b.store("shared", address + v.offset, *chosen, size=length * shared.bits // 8)

    def keep_rows(self, first: Int, end: Int) -> None:
        """Zeroes the other rows of a whole buffer, before this role reads it. A `Barrier` must follow."""
        t, shared = trace(), self.whole("clearing rows")
        self.place.touch(Access(0))
        length = 1 if shared.transposed else min(shared.width, 16) * 8 // shared.bits
        above = least(most(first, 0), shared.rows)
        kept, across = least(most(end, above), shared.rows) - above, shared.columns // length
        with t.b.count("piece", t.member, (shared.rows - kept) * across, 32 * t.role.width) as piece:
            row, size = piece // across, length * shared.bits // 8
            offset = shared.offset(row + choose(row < above, 0, kept), piece % across * length)
            t.b.store("shared", self.place.address + offset, *[0] * max(size // 4, 1), size=size)

    def _reach(self, layout: Layout) -> tuple[Reg, tuple[Int, Int]]:
        self.place.touch(Access.THREADS)
        check_kind("a layout", layout, Layout)
        if layout.shape != self.shape:
            message = (
                f"this tile of shared memory is {self.shape[0]} x {self.shape[1]}, and the registers {layout}"
            )
            raise misuse("wrong-layout", message, fix="cut the tile, as in `tile[:, 0:64]`")
        if self.layout.bits != self.format.bits and not self.layout.spread:
            raise misuse(
                "wrong-layout", f"only the tensor cores can read {self.format} that is padded to bytes"
            )
        row, column = warp_corner(layout)
        return self.place.address, (self.corner[0] + row, self.corner[1] + column)

    def _aligned(self) -> int:
        """In elements, of the corner along a line. What only the GPU knows is taken to be aligned."""
        return power_dividing(split(self.corner[self.layout.along])[1], 128 // self.layout.bits)

    def _matrices(self, layout: Layout, corner: tuple[Int, Int]) -> list[tuple[Int, int]] | None:
        if self._aligned() * self.layout.bits < 128 or trace().b.scope.one_thread:
            return None
        return matrix_offsets(self.layout, layout, trace().lane, corner)

    def _vectors(self, layout: Layout, corner: tuple[Int, Int]) -> tuple[int, list[Vector]]:
        shared, (row, column) = self.layout, lane_corner(layout)
        length = layout.adjacent(shared.along, min(self._aligned(), shared.width * 8 // shared.bits))
        if length * shared.bits < 8:
            raise misuse(
                "wrong-layout", f"a thread moves whole bytes of {shared.format}, and these are {layout}"
            )
        return length, list(
            vectors(shared, layout, length, trace().lane, (corner[0] + row, corner[1] + column))
        )

"""Tiles in Blackwell's tensor memory: 128 lanes of 32-bit columns, of which a warp reaches 32 lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from bwgen.ir import ops
from bwgen.ir.values import Int, Reg, at
from bwgen.isa.formats import F32, Format
from bwgen.tile.cluster import Side
from bwgen.tile.layouts import Layout, Mode, N, offset_of
from bwgen.tile.origin import check_count, misuse
from bwgen.tile.places import Access, Place
from bwgen.tile.registers import RegisterTile, bounds_of, check_warps, register_type
from bwgen.tile.roles import WARPGROUP, most_operands
from bwgen.tile.trace import trace

LANE = 1 << 16  # in an address
_HALF_USED = (Mode(16, 1, 0), Mode(2, 0, 0))  # the lanes of a tile of 64 rows, whose upper halves get copies


@dataclass(frozen=True, slots=True)
class TmemLayout:
    """A CTA's 128 rows take a lane each. Its 64 rows take half of each warp's lanes, unless it is `paired`.

    Then they take the lower 64 lanes. The upper ones have the right half of each `fold` columns of an
    accumulator, and a copy of an operand.
    """

    format: Format
    rows: int
    columns: int
    bits: int  # that an element takes here
    paired: bool = False
    fold: int = 0

    alignment = 1

    @staticmethod
    def accumulator(
        rows: int, columns: int, format: Format = F32, *, paired: bool = False, n: int = 0
    ) -> TmemLayout:
        """`rows` are those of one CTA. `n` is the width of each MMA into it, if that is not all of it."""
        layout = TmemLayout.operand(F32, rows, columns, paired=paired)
        return replace(layout, format=format, fold=(n or columns) * layout.paired)

    @staticmethod
    def operand(
        format: Format, rows: int, columns: int, *, paired: bool = False, bits: int = 0
    ) -> TmemLayout:
        """An MMA's A."""
        check_count("rows", rows, 128, multiple=64)
        check_count("columns", columns, 1 << 16, multiple=8)
        return TmemLayout(format, rows, columns, bits or max(format.bits, 8), paired and rows == 64)

    @property
    def size(self) -> int:
        return self.column_of(self.columns)

    def column_of(self, column: N) -> N:
        """Of tensor memory, for one of the tile that the first warp holds."""
        if self.fold:
            return column // self.fold * (self.fold // 2) + column % self.fold
        return column // (32 // self.bits)

    @property
    def quarters(self) -> tuple[Mode, ...]:
        """What each warp of a warpgroup can reach."""
        if self.paired:
            return Mode(2, 32, 0), Mode(2, 0, self.fold // 2)
        return (Mode(4, self.rows // 4, 0),)

    def spread(self, by_row: bool, warps: int = WARPGROUP) -> Layout:
        """The tile in the registers of some warps, as MMA fragments or with a row to each thread."""
        height, groups = self.quarters[0].down, warps // WARPGROUP
        width = (self.fold // 2 or self.columns) // groups
        warp = Layout.by_row(width) if by_row else Layout.fragment(height, width, max(32 // self.bits, 2))
        if by_row and height == 16:
            warp = replace(warp, lanes=_HALF_USED)
        layout = replace(warp, warps=self.quarters + (Mode(groups, 0, width),) * (groups > 1))
        return layout.repeated(across=self.columns // self.fold) if self.fold else layout

    def __str__(self) -> str:
        return f"{self.rows} x {self.columns}"


@lru_cache(maxsize=256)
def _accesses(
    layout: Layout, per_column: int, most: int
) -> list[tuple[ops.TmemShape, int, list[int]]] | None:
    """For each instruction: its shape, its offset, and the numbers of the words that it moves."""
    words = {(row, column // per_column): n for n, (row, column) in enumerate(layout.cells[::per_column])}
    shape: ops.TmemShape
    if layout.adjacent(Side.COLUMNS) < per_column:
        return None
    if layout.lanes in (Layout.by_row(1).lanes, _HALF_USED):
        shape, repeat = "32x32b", Layout.vector(1)
    elif (vector := layout.fragment_vector // per_column) in (1, 2):
        shape, repeat = "16x256b" if vector == 2 else "16x128b", Layout.fragment(16, 4 * vector, vector)
    else:
        return None
    accesses, width = [], repeat.shape[1]
    while words:
        top, left = next(iter(words))
        count = 1
        while 2 * count * len(repeat.cells) <= most and all(
            (top, left + n * width) in words for n in range(count, 2 * count)
        ):
            count *= 2
        cells = [(top + r, left + n * width + c) for n in range(count) for r, c in repeat.cells]
        if top % 16 or not words.keys() >= {*cells}:
            return None
        accesses.append((shape, top * LANE + left, [words.pop(cell) for cell in cells]))
    return accesses


@dataclass(frozen=True, eq=False)
class TmemTile:
    """All the rows of a buffer, and its columns from `column` on."""

    layout: TmemLayout
    place: Place
    shape: tuple[int, int]
    column: Int = 0

    @staticmethod
    def at(layout: TmemLayout, place: Place) -> TmemTile:
        return TmemTile(layout, place, (layout.rows, layout.columns))

    @property
    def format(self) -> Format:
        return self.layout.format

    @property
    def address(self) -> Reg:
        return self.place.address + self.layout.column_of(self.column)

    def __getitem__(self, key: tuple[slice, slice]) -> TmemTile:
        (_, rows), (column, columns) = bounds_of(key, self.shape)
        unit = self.layout.fold or 32 // self.layout.bits
        if rows != self.shape[0] or columns % unit or (isinstance(column, int) and column % unit):
            raise misuse("bad-slice", f"this tile of tensor memory is cut by columns alone, {unit} at a time")
        return replace(self, shape=(rows, columns), column=self.column + column)

    def alias(self, layout: TmemLayout, offset: int = 0) -> TmemTile:
        """Another tile in the same slot, from `offset` columns after this buffer's start."""
        return TmemTile.at(layout, self.place.aliased(layout.size, offset, 1))

    def upper(self) -> TmemTile:
        """A second tile of 64 rows, in the half of each warp's lanes that this one leaves empty."""
        if self.layout.rows != 64 or self.layout.paired or self.place.offset >= LANE:
            raise misuse("wrong-layout", "only one CTA's tile of 64 rows leaves lanes empty")
        return replace(self, place=replace(self.place, offset=self.place.offset + 16 * LANE))

    def fragments(self) -> Layout:
        """Its layout in this role's registers as Hopper would have it, which `stmatrix` takes."""
        return self._spread(False)

    def by_row(self) -> Layout:
        """Its layout with a row to each thread. Rows reduce with no shuffle, and B200s load it fastest."""
        return self._spread(True)

    def _spread(self, by_row: bool) -> Layout:
        role = trace().role
        if role.is_light:
            raise misuse(
                "wrong-layout",
                f"it takes whole warpgroups to reach tensor memory, and `{role.name}` has none",
            )
        return replace(self.layout, columns=self.shape[1]).spread(by_row, role.width)

    def load(self, layout: Layout | None = None) -> RegisterTile:
        layout = layout or self.fragments()
        (tile,) = load_together([self], layout.of_warp, self.own_columns(layout))
        return RegisterTile(layout, tile.format, tile.registers, tile.pitch)

    def store(self, tile: RegisterTile) -> None:
        """Rounds to the buffer's format."""
        own = RegisterTile(tile.layout.of_warp, tile.format, tile.registers, tile.pitch)
        store_together([self], [own], self.own_columns(tile.layout))

    def own_columns(self, layout: Layout) -> Int:
        """Where this warp's share of a layout starts, once that is seen to be one that it can reach."""
        check_warps(layout)
        quarters = self.layout.quarters
        others = layout.warps[len(quarters) :]
        if (
            layout.shape != self.shape
            or layout.warps[: len(quarters)] != quarters
            or any(m.down for m in others)
        ):
            raise self._unreachable(layout)
        return self.columns_to(others, trace().warp_in_tile // WARPGROUP)

    def columns_to(self, modes: Sequence[Mode], number: Int) -> Int:
        """Of tensor memory, to where a number leads in the tile."""
        physical = [mode._replace(across=self.layout.column_of(mode.across)) for mode in modes]
        return offset_of(physical, number, Side.COLUMNS)

    def _unreachable(self, layout: Layout) -> Exception:
        return misuse(
            "wrong-layout",
            f"a tile of {self.shape[0]} x {self.shape[1]} in tensor memory cannot be {layout}",
            cause="a warp reaches only its own 32 lanes, in a few patterns",
            fix="use the layout that its `fragments()` or `by_row()` gives",
        )

    def accesses(self, layout: Layout, column: Int) -> Iterator[tuple[ops.TmemShape, Reg, list[int]]]:
        """Of a warp's own layout, from a column of tensor memory on."""
        t = trace()
        self.place.touch(Access.THREADS)
        t.b.needs_warp("tensor memory")
        if self.layout.fold:
            cells = tuple((row, self.layout.column_of(c)) for row, c in layout.cells)
            layout = replace(layout, cells=cells)
        accesses = _accesses(layout, 32 // self.layout.bits, min(most_operands(t.program.roles), 128))
        if accesses is None:
            raise self._unreachable(layout)
        start = self.address + t.for_role("own lanes", lambda: (t.warp & 3) * (32 * LANE)) + column
        return ((shape, start + offset, words) for shape, offset, words in accesses)


def load_together(tiles: Sequence[TmemTile], layout: Layout, column: Int) -> list[RegisterTile]:
    """A warp's part of several tiles, with one wait."""
    t, loaded = trace(), []
    if layout.lanes == _HALF_USED:
        raise misuse(
            "wrong-layout", "64 rows leave half of each warp's lanes empty", fix="load `fragments()`"
        )
    for tile in tiles:
        if tile.place.lease:
            tile.place.lease.finish_stores()
        words = t.b.registers(len(layout.cells) * tile.layout.bits // 32, register_type(tile.format))
        for shape, address, numbers in tile.accesses(layout, column):
            t.b.emit(ops.LoadTmem(tuple(words[n] for n in numbers), at(address), shape))
        loaded.append(RegisterTile(layout, tile.format, words, tile.layout.bits))
    t.b.emit(ops.WaitTmem("ld"))
    t.hold(sum(len(tile.registers) for tile in loaded), lasting=False)
    return [tile.to(F32) if tile.pitch == 32 > tile.format.bits else tile for tile in loaded]


def store_together(tiles: Sequence[TmemTile], values: Sequence[RegisterTile], column: Int) -> None:
    """In a pipeline's slot, the wait for them comes only when the slot is passed on."""
    b = trace().b
    for tile, value in zip(tiles, values, strict=True):
        accesses = list(tile.accesses(value.layout, column))
        words = [word for (word,) in value.words(tile.format, 32 // tile.layout.bits)]
        for shape, address, numbers in accesses:
            b.emit(ops.StoreTmem(at(address), tuple(words[n] for n in numbers), shape))
    leases = [tile.place.lease for tile in tiles]
    for lease in leases:
        if lease:
            lease.is_storing = True
    if not all(leases):
        b.emit(ops.WaitTmem("st"))

"""An accumulator a few columns at a time, so that an epilogue needs few registers and small buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count

from bwgen.ir.values import Condition, Int
from bwgen.tile.cluster import Side
from bwgen.tile.layouts import Cell, Layout, Mode, N, modes_of, offset_of
from bwgen.tile.origin import misuse
from bwgen.tile.registers import RegisterTile, warp_corner
from bwgen.tile.scalars import choose
from bwgen.tile.tmem import LANE, TmemTile, load_together, store_together
from bwgen.tile.trace import trace

Accumulator = RegisterTile | TmemTile


class Slicing:
    """A layout, cut into rectangles that one warp holds all of. They go across first, and then down.

    They have `rows` rows, or by default as many adjacent ones as a warp holds.
    """

    def __init__(self, layout: Layout, columns: int, rows: int = 0) -> None:
        self.whole = layout
        self.covered = [_covered(layout, side) for side in Side]  # from a place in a warp's rows or columns
        (height, *downs), (span, *acrosses) = self.covered
        rows = rows or height.size
        for side, size, whole in ((Side.ROWS, rows, height.size), (Side.COLUMNS, columns, span.size)):
            if whole % size:
                message = f"a slice of {size} {side.name.lower()} does not divide a warp's {whole}"
                raise misuse("wrong-layout", message, cause=f"the tile is {layout}")
        downs.insert(0, Mode(height.size // rows, rows, 0))
        self.modes = modes_of(Mode(span.size // columns, 0, columns), *acrosses, *downs)
        groups: dict[Cell, list[int]] = {}
        for number, (row, column) in enumerate(layout.cells):
            groups.setdefault((row - row % rows, column - column % columns), []).append(number)
        self.cells = [groups[corner] for corner in sorted(groups)]
        self.layout = replace(layout.of_warp, cells=tuple(layout.cells[number] for number in self.cells[0]))
        self.across = sum(row == 0 for row, _ in groups)  # slices that have the same rows

    def __len__(self) -> int:
        return len(self.cells)

    def down(self, index: N) -> N:
        """How far a slice lies below the warp's first."""
        return offset_of(self.modes, index, Side.ROWS)

    def index_at(self, turn: Int, backwards: Condition) -> Int:
        return turn if backwards is False else choose(backwards, len(self) - 1 - turn, turn)

    def corner(self, index: Int) -> tuple[Int, Int]:
        """Of this warp's slice, in the tile."""
        row, column = warp_corner(self.whole)
        return row + self.down(index), column + offset_of(self.modes, index, Side.COLUMNS)


slicing_of = lru_cache(maxsize=256)(Slicing)


def _covered(layout: Layout, side: Side) -> tuple[Mode, ...]:
    """The rows or columns of one warp: a stretch of adjacent ones, and its repeats."""
    lanes = {offset_of(layout.lanes, lane, side) for lane in range(32)}
    places = sorted({cell[side] + lane for cell in layout.cells for lane in lanes})
    stretch = next(n for n in count() if n == len(places) or places[n] != n)
    repeats, pitch = len(places) // stretch, places[stretch % len(places)]
    if places != [n // stretch * pitch + n % stretch for n in range(len(places))]:
        raise misuse("wrong-layout", f"a tile that is {layout} cannot be cut into a warp's rectangles")
    modes = (
        (Mode(stretch, 0, 1), Mode(repeats, 0, pitch))
        if side
        else (Mode(stretch, 1, 0), Mode(repeats, pitch, 0))
    )
    return modes[: 1 + (repeats > 1)]


@dataclass(frozen=True, eq=False)
class Slice:
    """This warp's rectangle of each of some tiles, from (`row`, `column`) on."""

    slicing: Slicing
    index: Int
    turn: Int  # how many came before it
    row: Int
    column: Int
    down: int  # below the warp's first
    _tiles: Sequence[Accumulator]
    _releases: int  # the slot is passed on when so many slices are loaded; with 0, never
    _surely: bool

    @property
    def layout(self) -> Layout:
        return self.slicing.layout

    def load(self) -> list[RegisterTile]:
        """A register tile's slice is the same registers, so that of a variable can be set."""
        in_tmem = [tile for tile in self._tiles if isinstance(tile, TmemTile)]
        loaded = iter(load_together(in_tmem, self.layout, self._column(in_tmem[0])) if in_tmem else ())
        leases = dict.fromkeys(tile.place.lease for tile in in_tmem if self._releases)
        is_due = self.turn == self._releases - 1
        for lease in filter(None, () if is_due is False else leases):
            with trace().b.when(is_due, "last_slice"):
                lease.release(self._surely)
        return [next(loaded) if isinstance(tile, TmemTile) else self._picked(tile) for tile in self._tiles]

    def store(self, values: Sequence[RegisterTile]) -> None:
        """Puts new values in its place."""
        pairs = list(zip(self._tiles, values, strict=True))
        if in_tmem := [(tile, value) for tile, value in pairs if isinstance(tile, TmemTile)]:
            store_together(
                [tile for tile, _ in in_tmem], [v for _, v in in_tmem], self._column(in_tmem[0][0])
            )
        for tile, value in pairs:
            if isinstance(tile, RegisterTile):
                self._picked(tile).set(value)

    def _picked(self, tile: RegisterTile) -> RegisterTile:
        assert isinstance(self.index, int)
        return tile.in_layout(self.slicing.whole).pick(self.layout, self.slicing.cells[self.index])

    def _column(self, tile: TmemTile) -> Int:
        across = tile.own_columns(self.slicing.whole) + tile.columns_to(self.slicing.modes, self.index)
        return across + self.down * LANE


def layout_of(tiles: Sequence[Accumulator]) -> Layout:
    in_registers = [tile.layout for tile in tiles if isinstance(tile, RegisterTile)]
    return in_registers[0] if in_registers else tiles[0].fragments()  # type: ignore[union-attr]


def slices(
    *tiles: Accumulator,
    columns: int,
    rows: int = 0,
    layout: Layout | None = None,
    release: bool = False,
    overlap: int = 0,
    backwards: Condition = False,
) -> Iterator[Slice]:
    """Tiles of one shape, together. Tensor memory has addresses, so its slices are a loop on the GPU.

    With `release`, a pipeline's slot is passed on as soon as its last slice has been loaded. If the
    producer's next tile overwrites only `overlap` of its columns, it is passed on when those are: the first
    ones, or the last ones where the slices go `backwards`.
    """
    t, slicing = trace(), slicing_of(layout or layout_of(tiles), columns, rows)
    leases = [tile.place.lease for tile in tiles if isinstance(tile, TmemTile)]
    surely = all(lease and lease.scope is t.b.scope for lease in leases)
    releases = release * (min(-(-overlap // columns), len(slicing)) or len(slicing))
    if overlap and (len(leases) < len(tiles) or slicing.across < len(slicing)):
        raise misuse("bad-slice", "only slices of tensor memory that have all of a warp's rows can overlap")
    if len(leases) < len(tiles):
        for number in range(len(slicing)):
            yield Slice(
                slicing,
                number,
                number,
                *slicing.corner(number),
                slicing.down(number),
                tiles,
                releases,
                surely,
            )
        return
    for first in range(0, len(slicing), slicing.across):
        end, down = first + slicing.across, slicing.down(first)
        with t.unbroken(), t.b.count("slice", first, end) as turn:
            index = slicing.index_at(turn, backwards)
            corner = slicing.corner(first)[0], slicing.corner(index)[1]
            yield Slice(slicing, index, turn, *corner, down, tiles, releases * (end == len(slicing)), surely)

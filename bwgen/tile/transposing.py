"""Hopper's 8-bit MMAs read only tiles whose lines run along K, and take an A that no accumulator lies as.

Threads mend both at once. They transpose B, and reorder each 16 of its K to suit A as it is.
"""

from __future__ import annotations

from bwgen.ir import ops
from bwgen.ir.values import Type, at
from bwgen.isa.formats import E4M3
from bwgen.tile.multiply import fragment_layout
from bwgen.tile.origin import misuse
from bwgen.tile.places import Access
from bwgen.tile.registers import RegisterTile
from bwgen.tile.scalars import choose, loop
from bwgen.tile.shared import SharedTile
from bwgen.tile.trace import trace

_LOW_HALVES, _HIGH_HALVES = 0x5410, 0x7632
_EVEN_BYTES, _ODD_BYTES = 0x6420, 0x7531
_AT_ONCE = 64  # rows, as a loader's warpgroup has few registers


def reordered(accumulator: RegisterTile) -> RegisterTile:
    """As the 8-bit A for a B that `transpose_reordered` wrote. No value leaves its thread."""
    firsts = range(0, len(accumulator.layout.cells), 8)
    cells = [first + cell for first in firsts for cell in (0, 1, 4, 5, 2, 3, 6, 7)]
    return accumulator.pick(fragment_layout(*accumulator.shape, E4M3), cells)


def transpose_reordered(destination: SharedTile, source: SharedTile) -> None:
    """From a K x N buffer of bytes, transposed or not, to a transposed one. 32 divides K, and 16 N."""
    t, into, out_of = trace(), destination.whole("transposing"), source.whole("transposing")
    rows, columns = source.shape
    if (
        destination.shape != source.shape
        or rows % 32
        or columns % 16
        or (out_of.bits, into.bits, into.transposed) != (8, 8, True)
    ):
        message = f"a tile that is {out_of} cannot be transposed into one that is {into}"
        raise misuse("wrong-layout", message, cause="it takes bytes, 32 rows by 16 columns at a time")
    for tile in (destination, source):
        tile.place.touch(Access.THREADS)
    if out_of.transposed:
        for offset in loop(t.member * 16, into.size, t.role.width * 32 * 16, name="bytes"):
            words = t.b.load("shared", source.place.address + offset, 16)
            moved = [
                t.b.compute("prmt.b32", Type.I32, *pair, each)
                for pair in (words[0::2], words[1::2])
                for each in (_LOW_HALVES, _HIGH_HALVES)
            ]
            t.b.store("shared", destination.place.address + offset, *moved, size=16)
        return
    # ldmatrix transposes pairs of bytes, so a word has two columns. Half of the lanes take the odd column
    # first, which puts the eight lines of a store in different banks.
    is_odd_first = t.lane >= 16
    selectors = [
        choose(is_odd_first, *pair) for pair in ((_ODD_BYTES, _EVEN_BYTES), (_EVEN_BYTES, _ODD_BYTES))
    ]
    line = t.lane % 8 * 2 + (t.lane // 4 ^ t.lane // 8) % 2
    for column in loop(t.warp_in_tile * 16, columns, t.role.width * 16, name="columns"):
        origin, place = out_of.offset(t.lane, column), into.offset(t.lane & 16, column + line)
        for first in range(0, rows, _AT_ONCE):
            loaded = {
                row: t.b.registers(4, Type.I32) for row in range(first, min(first + _AT_ONCE, rows), 32)
            }
            for row, words in loaded.items():
                t.b.emit(
                    ops.LoadMatrices(words, at(source.place.address + origin + row * out_of.width), True)
                )
            for row, words in loaded.items():
                pairs = words[:2], words[2:]
                moved = [
                    t.b.compute("prmt.b32", Type.I32, *pair, each) for pair in pairs for each in selectors
                ]
                offset = (place ^ row % into.width) + row // into.width * into.panel_bytes
                t.b.emit(ops.StoreMatrices(at(destination.place.address + offset), tuple(moved), False))

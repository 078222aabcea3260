"""Addresses within a tile of shared memory: for threads, for TMA and for the tensor cores."""

from __future__ import annotations

from collections.abc import Iterator

from bwgen.ir.values import Int, Reg, Type, split
from bwgen.isa.bits import BitLayout
from bwgen.isa.descriptors import SMEM_DESCRIPTOR, WGMMA_DESCRIPTOR, Swizzle
from bwgen.kernel.context import Kernel
from bwgen.plan.memory import Box
from bwgen.plan.shared import SharedTile

_UNIT = 16  # bytes, of a descriptor's start
_WINDOW = 0x3FFFF  # a shared address without the rank of its CTA


def byte_offset(tile: SharedTile, line: Int, byte: Int) -> Int:
    """Whole repeats of the swizzle are kept apart as a constant, which costs an access nothing."""
    (line, more_lines), (byte, more_bytes) = split(line), split(byte)
    constant = more_lines // 8 * 8 * tile.width + more_bytes // tile.width * tile.panel_bytes
    line, byte = line + more_lines % 8, byte + more_bytes % tile.width
    panel, within = (byte // tile.width, byte % tile.width) if tile.panels > 1 else (0, byte)
    if tile.width > 16:
        within ^= (line * tile.width >> 7 & tile.width // 16 - 1) << 4
    return line * tile.width + panel * tile.panel_bytes + within + constant


def operand_offset(tile: SharedTile, line: Int, byte: Int) -> Int:
    if tile.atom32:
        return line * 128 + (byte % 128 ^ line % 4 * 32) + byte // 128 * tile.panel_bytes
    return byte_offset(tile, line, byte)


def element_offset(tile: SharedTile, row: Int, column: Int) -> Int:
    line, along = (column, row) if tile.transposed else (row, column)
    return operand_offset(tile, line, along * (tile.bits // 8) if tile.bits >= 8 else along // 2)


def panels(
    tile: SharedTile, box: Box, row: Int, column: Int, line: Int = 0
) -> Iterator[tuple[Int, Int, Int]]:
    """For each panel of a tile at (row, column), from `line` on: its offset and its first two coordinates."""
    along, across = (row, column) if tile.transposed else (column, row)
    for panel in range(tile.panels):
        yield (
            panel * tile.panel_bytes + line * tile.width,
            along // box.packing + panel * box.length,
            across + line,
        )


def descriptor_start(k: Kernel, region: str, offset: Int, unit: int = 1) -> Reg:
    """The start field for `offset * unit` bytes into a region, where that is a multiple of 16."""
    base = k.b.named("shared_start", (k.shared & _WINDOW) // _UNIT)
    return base + offset * (unit // _UNIT) + k.plan.shared_at[region] // _UNIT


class Descriptors:
    """The descriptors of one layout. They differ only in the start, which is the low end of the low word."""

    def __init__(self, k: Kernel, name: str, leading: int, stride: int, swizzle: Swizzle) -> None:
        table: BitLayout = SMEM_DESCRIPTOR if k.plan.target.unit == "tcgen05" else WGMMA_DESCRIPTOR
        title = f"shared-memory descriptor of {name}"
        layout = k.b.descriptor(
            f"{name}_layout", title, table, start=0, leading=leading, stride=stride, swizzle=swizzle
        )
        self.b, (self._low, self._high) = k.b, k.b.halves(layout)

    @staticmethod
    def of_tile(k: Kernel, name: str, tile: SharedTile) -> Descriptors:
        group = (4 if tile.atom32 else 8) * tile.width  # from one group of lines to the next
        if not tile.transposed:
            return Descriptors(k, name, _UNIT, group, tile.swizzle)
        # Without a swizzle, the two offsets trade places.
        leading, stride = (tile.panel_bytes, group) if tile.width > 16 else (group, tile.panel_bytes)
        return Descriptors(k, name, leading, stride, tile.swizzle)

    def at(self, start: Reg, offset: int) -> Reg:
        # A 64-bit addition is one uniform instruction; a new low word and a copy of the high one are two.
        return self.b.compute("mov.b64", Type.I64, (self._low + start, self._high)) + offset // _UNIT


def unswizzled_offset(tile: SharedTile, row: int, column: int) -> int:
    """What a descriptor adds to reach a corner within a tile. The hardware applies the swizzle itself."""
    line, along = (column, row) if tile.transposed else (row, column)
    panel, within = divmod(along * tile.bits // 8, tile.width)
    return panel * tile.panel_bytes + line * tile.width + within

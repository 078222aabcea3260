"""The descriptors by which the tensor cores find a tile in shared memory."""

from __future__ import annotations

from bwgen.ir.values import Int, Reg, Type, split
from bwgen.isa.descriptors import SMEM_DESCRIPTOR, WGMMA_DESCRIPTOR, Swizzle
from bwgen.tile.places import Place
from bwgen.tile.shared import SharedTile
from bwgen.tile.trace import trace

_UNIT = 16  # bytes, of a descriptor's start


def descriptor(name: str, place: Place, leading: int, stride: int, swizzle: Swizzle, offset: Int) -> Reg:
    """Those of one layout differ only in the start, which is the low end of the low word."""
    t = trace()
    table = SMEM_DESCRIPTOR if t.program.target.has_tmem else WGMMA_DESCRIPTOR

    def halves() -> tuple[Reg, ...]:
        title = f"shared-memory descriptor of {name}"
        fields = {"start": 0, "leading": leading, "stride": stride, "swizzle": swizzle}
        return t.b.halves(t.b.descriptor(f"{name}_layout", title, table, **fields))

    low, high = t.for_role(("descriptor", name, leading, stride, swizzle), halves)
    moving, fixed = split(offset)
    if isinstance(moving, Reg):
        with t.b.outside(moving.scope):
            moving = moving // _UNIT
    # A 64-bit addition is one uniform instruction; a new low word and a copy of the high one are two.
    start = t.b.compute("mov.b64", Type.I64, (low + (place.descriptor_start + moving), high))
    return start + (place.offset + fixed) // _UNIT


def operand_descriptor(tile: SharedTile, row: int, column: int, shift: Int = 0) -> Reg:
    """Of the tile from (row, column) on, and `shift` bytes further."""
    layout = tile.layout
    group = (4 if layout.atom32 else 8) * layout.width  # from one group of lines to the next
    leading, stride = _UNIT, group
    if layout.transposed:  # without a swizzle, the two offsets trade places
        leading, stride = (layout.panel_bytes, group) if layout.width > 16 else (group, layout.panel_bytes)
    offset = layout.unswizzled_offset(tile.corner[0] + row, tile.corner[1] + column)
    return descriptor(tile.place.name, tile.place, leading, stride, layout.swizzle, shift + offset)

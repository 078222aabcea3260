"""Matrices in shared memory, as wgmma and tcgen05 read them through a descriptor."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bwgen.isa.bits import BitLayout
from bwgen.isa.descriptors import SMEM_DESCRIPTOR, Swizzle
from bwgen.sim import layouts
from bwgen.sim.accesses import require_written, touch_cells
from bwgen.sim.clocks import Clock
from bwgen.sim.faults import Fault
from bwgen.sim.machine import Cta, Warp
from bwgen.sim.ordering import Access
from bwgen.sim.values import Array


class Tile(NamedTuple):
    """One CTA's share of an operand of one instruction."""

    name: str
    rows: int
    k: int  # stored elements
    bits: int
    slot_bits: int
    mn_major: bool = False


@dataclass(frozen=True, slots=True)
class Placed:
    chunks: Array
    cells: Array  # the same, flat
    first: int
    end: int
    lacks_version: bool


@lru_cache(maxsize=8192)
def place(layout: BitLayout, word: int, tile: Tile) -> Placed:
    fields = layout.decode(word)
    mode, problem = fields["swizzle"], ""
    if word & layout.reserved or fields.get("version", 0) > 1:
        problem = "it sets reserved bits"
    elif mode is None:
        problem = "its swizzle field names no mode"
    elif (mode is Swizzle.B128_ATOM32) != (tile.mn_major and tile.bits == 32):
        problem = "the 128B swizzle with 32B atoms is for MN-major tf32, which has no other"
    if problem:
        raise Fault("illegal", f"the descriptor of {tile.name}, {word:#018x}, is illegal: {problem}")
    base_offset = 0 if mode is Swizzle.NONE else fields["base_offset"]
    start, leading, stride = fields["start"], fields["leading"], fields["stride"]
    chunks = layouts.operand_chunks(
        start, leading, stride, mode, tile.rows, tile.k, tile.slot_bits, tile.mn_major, base_offset
    )
    return Placed(
        chunks,
        chunks.ravel(),
        16 * int(chunks.min()),
        16 * int(chunks.max()) + 16,
        fields.get("version") == 0,
    )


def _touch(
    warp: Warp, cta: Cta, layout: BitLayout, word: int, tile: Tile, access: Access, clock: Clock | None
) -> Placed:
    placed = place(layout, word, tile)
    if placed.lacks_version:
        warp.gpu.report.note(
            "descriptor-version", "a descriptor leaves bit 46 clear", (access.site, warp.name)
        )
    cta.visit(access, clock or warp.clock)
    cta.shared.check_bounds(placed.first, placed.end, f"descriptor of {tile.name}")
    touch_cells(warp, cta.shared, placed.cells, access, clock)
    return placed


def read_tile(
    warp: Warp, cta: Cta, layout: BitLayout, word: int, tile: Tile, access: Access, clock: Clock | None = None
) -> Array:
    """The element codes of an MMA's operand, [rows, k], after every check."""
    placed, shared = _touch(warp, cta, layout, word, tile, access, clock), cta.shared
    lengths = np.full(len(placed.cells), 2 * tile.bits) if tile.bits < tile.slot_bits else None
    require_written(shared, placed.cells, f"the operand {tile.name}", lengths)
    return layouts.read_operand(shared.data, placed.chunks, tile.bits, tile.slot_bits, tile.mn_major)[
        : tile.rows
    ]


def read_bytes(warp: Warp, cta: Cta, word: int, tile: Tile, access: Access) -> list[Array]:
    """The source of tcgen05.cp, and its undefined bits, which are a fault only if an MMA uses them."""
    chunks = _touch(warp, cta, SMEM_DESCRIPTOR, word, tile, access, None).chunks
    assert cta.shared.undefined is not None
    return [layouts.read_operand(memory, chunks, 8, 8) for memory in (cta.shared.data, cta.shared.undefined)]


def selected_k(codes: Array, slot_bits: int) -> Array:
    """The logical k of each stored element of a sparse A, from its metadata."""
    legal = layouts.legal_codes(codes, slot_bits)
    if not legal.all():
        row, group = np.argwhere(~legal)[0]
        raise Fault("illegal", f"the sparsity metadata of row {row}, group {group} is {codes[row, group]:#x}")
    return layouts.selected_k(codes, slot_bits)

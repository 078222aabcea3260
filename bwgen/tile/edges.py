"""Tiles that reach past a matrix's last row, where TMA's boxes are cut short.

TMA takes over three times as long to fill a line past the edge as to load one. No result depends on such a
line, so a cut box leaves it as it is, and only a slot that has never been filled gets zeros there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bwgen.ir import ops
from bwgen.ir.values import Int
from bwgen.tile.buffers import Buffer, Slot
from bwgen.tile.pipelines import Pipeline
from bwgen.tile.scalars import least
from bwgen.tile.shared_layouts import SharedLayout
from bwgen.tile.tensors import Matrix
from bwgen.tile.tma import lines_of_rest, whole_slices
from bwgen.tile.trace import trace
from bwgen.tile.transports import Tma

_VECTOR = 16  # bytes


class Cut(NamedTuple):
    """A load into a buffer, which it may see in another layout, by a `Tma` that has a `rest`."""

    buffer: Buffer[SharedLayout]
    layout: SharedLayout
    matrix: Matrix
    row: Int  # the tile's first
    via: Tma


def clear_edges(pipeline: Pipeline, slots: Int, cuts: Sequence[Cut]) -> None:
    """The producer's whole warp calls it ahead of each run of slots, with the loads that will fill those."""
    t, b = trace(), trace().b
    filled = t.for_role((pipeline, "filled"), lambda: b.variable("slots_filled", 0))
    first = b.held(filled)
    filled.set(least(first + slots, pipeline.stages))
    at_edge = b.any(
        *(whole_slices(cut.layout, cut.matrix, cut.row, cut.via) < cut.via.slices for cut in cuts)
    )
    with b.when(b.all(at_edge, first < pipeline.stages), "clear_edges"):
        fresh = [b.within(number - first, slots) for number in range(pipeline.stages)]
        for buffer, layout, matrix, row, via in cuts:
            size = layout.lines // via.slices * layout.width
            start = lines_of_rest(buffer.name, via) * layout.width + t.lane * _VECTOR
            with (
                b.count("slice", whole_slices(layout, matrix, row, via), via.slices) as piece,
                b.count("byte", start, size, 32 * _VECTOR) as byte,
            ):
                for number, guard in enumerate(fresh):
                    address = Slot(pipeline.slots, number)[buffer].place.address + (piece * size + byte)
                    for panel in range(0, layout.size, layout.panel_bytes):
                        b.store("shared", address + panel, 0, 0, 0, 0, guard=guard)
        b.emit(ops.FenceProxy())
        b.sync_warp()

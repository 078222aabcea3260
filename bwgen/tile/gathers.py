"""Lines that are looked up, once for a whole warp and ahead of their loads.

Blackwell's TMA brings them four at a time. The role's warps share them out, and each then keeps its indices
in uniform registers, where TMA takes them.
"""

from __future__ import annotations

from dataclasses import replace

from bwgen.ir import ops
from bwgen.ir.values import Int, Reg, at
from bwgen.tile.places import Place
from bwgen.tile.shared_layouts import SharedLayout
from bwgen.tile.tensors import Window
from bwgen.tile.trace import trace
from bwgen.tile.transports import GATHERED, CpAsync, Gather, Transport

_OUTSIDE = -1  # of every tensor, so TMA writes zeros


def _own_line(layout: SharedLayout, source: Window, via: Transport | None = None) -> Int:
    """Of the matrix. A lane has one of its warp's."""
    t = trace()
    count = layout.lines // t.role.width
    line = t.warp_in_tile * count + t.lane % count
    if isinstance(via, CpAsync):  # whose warps take turns, with the lines of one instruction
        together = 32 * via.size // layout.width
        line = (t.lane % count // together * t.role.width + t.warp_in_tile) * together + t.lane % together
    return source.corner[layout.along.other] + line


def look_up(layout: SharedLayout, source: Window, via: Transport | None = None) -> Reg:
    """Where this lane's line is in the tensor. Nothing waits for that until `Window.looked_up` uses it."""
    line, tensor = _own_line(layout, source, via), source.matrix.tensor
    indices = source.indices(0, line) if layout.transposed else source.indices(line, 0)
    return trace().b.held(indices[tensor.adjacent == 0])


def found_for(layout: SharedLayout, source: Window, size: int, lap: int) -> Window:
    """With the line that this thread copies in a lap, from the lane that looked it up."""
    t, across, axis = trace(), layout.width // size, source.matrix.tensor.adjacent == 0
    found = source.found
    assert found is not None
    lane = t.lane // across + lap * 32 // across
    index = t.b.once(("line", found, across, lap), lambda: t.b.shuffle("idx", found, lane))

    def lookup(row: Int, column: Int) -> list[Int]:
        return [index if number == axis else x for number, x in enumerate(source.indices(row, column))]

    return replace(source, lookup=lookup)


def lines_of_warp(layout: SharedLayout, source: Window) -> list[Reg]:
    t, line = trace(), _own_line(layout, source)
    has_begun = source.first_column is None or line >= source.first_column
    inside = t.b.all(t.b.within(line, source.limit(layout.along.other)), has_begun)
    own: Int = t.b.select(inside, look_up(layout, source) if source.found is None else source.found, _OUTSIDE)
    lanes = range(layout.lines // t.role.width)
    return t.b.once(("lines", own, len(lanes)), lambda: [t.b.shuffle("idx", own, lane) for lane in lanes])


def gather_boxes(place: Place, layout: SharedLayout, source: Window, via: Gather) -> None:
    t, lease, lines, length = trace(), place.lease, lines_of_warp(layout, source), via.map.box[0]
    assert lease and isinstance(length, int)
    lease.expect(place.name, layout.payload)
    with t.b.elected():
        address, (barrier, cta_group) = (
            place.address + t.warp_in_tile * (len(lines) * layout.width),
            lease.barrier(),
        )
        for panel in range(layout.panels):
            start = source.corner[layout.along] // via.packing + panel * length
            for first in range(0, len(lines), GATHERED):
                to = at(address + (panel * layout.panel_bytes + first * layout.width))
                coordinates = start, *lines[first : first + GATHERED]
                t.b.emit(
                    ops.LoadBox(
                        to, t.tensor_map(via.map), coordinates, at(barrier), None, cta_group, gathers=True
                    )
                )

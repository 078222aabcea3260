"""The boxes in which TMA moves a tile."""

from __future__ import annotations

from collections.abc import Iterator

from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, Type, at
from bwgen.tile.blocks import BlockLayout
from bwgen.tile.cluster import Side
from bwgen.tile.origin import misuse
from bwgen.tile.places import Place
from bwgen.tile.scalars import integer, least, most
from bwgen.tile.shared_layouts import SharedLayout
from bwgen.tile.tensors import Matrix, Window, extent
from bwgen.tile.trace import trace
from bwgen.tile.transports import Tma

# What CUTLASS passes for no hint. The policy `evict_normal` is not the same: on an H100 it cost a quarter of
# the speed of kernels that L2 bounds.
_NO_POLICY = 1 << 60
_Box = tuple[Reg, Int, tuple[Int, ...]]  # its map, its offset in the buffer, and its coordinates


def load_boxes(
    place: Place,
    layout: SharedLayout | BlockLayout,
    window: Window,
    tma: Tma,
    evict_first: Condition,
    rows: int = 0,
) -> None:
    t, lease = trace(), place.lease
    assert lease
    if lease.warps > 1:
        raise misuse("bad-value", f"one thread issues a tile's TMA, so `{t.role.name}` must have one warp")
    side = place.multicast if tma.multicast else None
    mask = None
    if side is not None:
        mask = t.for_role(
            (place.name, side), lambda: t.cta.operand(f"{place.name}_sharers", t.cta.sharers(side))
        )
    elif tma.paired:
        mask = t.for_role("pair", lambda: t.cta.operand("pair", t.cta.with_partners(1 << t.cta.leader)))
    policy = None if evict_first is False else _policy(place.name, evict_first)
    missing: Int = 0
    if tma.rest and isinstance(layout, SharedLayout):
        lines = layout.lines // tma.slices - lines_of_rest(place.name, tma)
        missing = (
            (tma.slices - whole_slices(layout, window.matrix, window.corner[0], tma))
            * lines
            * (layout.payload // layout.lines)
        )
    lease.expect(place.name, layout.payload * (rows or layout.rows) // layout.rows, missing)
    with t.b.elected():
        address, (barrier, cta_group) = place.address, lease.barrier()
        if isinstance(layout, BlockLayout):
            boxes = _blocks(place.name, layout, window, tma)
        else:
            boxes = _slices(place.name, layout, window, tma, side)
        for tensor_map, offset, coordinates in boxes:
            t.b.emit(
                ops.LoadBox(
                    at(address + offset), tensor_map, coordinates, at(barrier), mask, cta_group, policy
                )
            )


def prefetch(layout: SharedLayout, source: Window, via: Tma, multicast: Side | None = None) -> None:
    """Brings a tile into L2. The CTAs that share it by `multicast` each bring their own slices."""
    t = trace()
    with t.b.elected():
        for tiling, _, coordinates in _slices(source.matrix.tensor.name, layout, source, via, multicast):
            t.b.emit(ops.PrefetchBox(tiling, coordinates))


def store_boxes(address: Reg, layout: SharedLayout, window: Window, tma: Tma, add: bool) -> None:
    t = trace()
    for tensor_map, offset, coordinates in _panels(layout, window, tma, 0):
        t.b.emit(ops.StoreBox(tensor_map, coordinates, at(address + offset), add))


def whole_slices(layout: SharedLayout, matrix: Matrix, row: Int, tma: Tma) -> Int:
    """How many lie before the matrix's last row. Each of the others is one box of `tma.rest`."""
    left = most(extent(matrix.walks[0].size) - row, 0)
    return least(left // (layout.lines // tma.slices), tma.slices)


def lines_of_rest(name: str, tma: Tma) -> Int:
    assert tma.rest
    return integer(tma.rest.box[1], f"{name}_lines")


def _policy(name: str, evict_first: Condition) -> Reg:
    t = trace()
    scope = evict_first.scope if isinstance(evict_first, Reg) else t.role_scope
    with t.b.outside(scope):
        first = t.b.compute("createpolicy.fractional.L2::evict_first.b64", Type.I64, 1.0)
        return t.b.named(f"{name}_policy", t.b.select(evict_first, first, _NO_POLICY))  # type: ignore[return-value]


def _blocks(name: str, blocks: BlockLayout, window: Window, tma: Tma) -> Iterator[_Box]:
    row_block, leading = block_coordinates(name, window, tma)
    for first in range(0, blocks.row_blocks, 1 + tma.paired):
        number = trace().cta.half + first if tma.paired else first
        group = window.corner[1] // blocks.group_columns
        offset = number * (blocks.groups * blocks.block_bytes)
        yield trace().tensor_map(tma.map), offset, (0, group, row_block + number, *leading)


def block_coordinates(name: str, window: Window, tma: Tma) -> tuple[Int, list[Int]]:
    """Past the edge TMA reads zeros, which are illegal metadata. No result depends on the block there."""
    leading: Int = 0
    for index, size in zip(window.outer, map(extent, window.matrix.tensor.declared.shape), strict=False):
        leading = trace().b.scaled(leading, size) + most(least(index, size - 1), 0)
    last = integer(tma.map.sizes[2], f"{name}_row_blocks") - 1
    return least(window.corner[0] // 128, last), [leading][: len(window.outer)]


def _slices(name: str, layout: SharedLayout, window: Window, tma: Tma, side: Side | None) -> Iterator[_Box]:
    """The CTAs that need a tile each load some slices of it for all."""
    t, lines = trace(), layout.lines // tma.slices
    sharers: Int = 1
    fewest, turn = 1, sharers - 1
    if side is not None:
        sharers, turn = t.cta.of_shape(lambda shape: shape.sharers(side)), t.cta.turn(side)
        fewest = (t.program.fallback or t.program.cluster).sharers(side)
    even = isinstance(sharers, int) and tma.slices % sharers == 0
    for number in range(-(-tma.slices // fewest)):
        piece = turn + t.b.scaled(number, sharers)
        with t.b.when(even or piece < tma.slices, f"{name}_slice"):
            yield from _panels(layout, window, tma, piece * lines)


def _panels(layout: SharedLayout, window: Window, tma: Tma, line: Int) -> Iterator[_Box]:
    t, b, length = trace(), trace().b, tma.map.box[0]
    assert isinstance(length, int)
    for panel in range(layout.panels):
        inner = [
            window.corner[layout.along] // tma.packing + panel * length,
            window.corner[layout.along.other] + line,
        ]
        if tma.edge != "zeros":  # TMA fills a box more slowly than it loads one, so this loads the first rows
            row = inner[not layout.transposed]
            inner[not layout.transposed] = b.select(
                b.within(row, extent(window.matrix.walks[0].size)), row, 0
            )
        inner = [inner[0] + window.shift(layout.along), inner[1] + window.shift(layout.along.other)]
        if tma.starts_late:
            assert window.first_column is not None
            skipped = least(most(window.first_column - inner[1], 0), layout.lines // tma.slices)
            inner[1:] = -skipped, inner[1] + skipped
        tensor_map = t.tensor_map(tma.map)
        if tma.rest:
            is_whole = line < whole_slices(layout, window.matrix, window.corner[0], tma) * (
                layout.lines // tma.slices
            )
            tensor_map = b.select(is_whole, tensor_map, t.tensor_map(tma.rest))
        yield tensor_map, panel * layout.panel_bytes + line * layout.width, (*inner, *window.outer[::-1])

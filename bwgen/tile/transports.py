"""How a tile travels between global and shared memory: by TMA, by `cp.async`, or element by element."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from bwgen.ir.launch import Address, Stride, TensorMap, Term, ceiling, extent, least, most, product
from bwgen.isa.descriptors import Swizzle
from bwgen.isa.formats import BF16, F16, F32, I32
from bwgen.tile.arguments import nested_stride, stored_extent
from bwgen.tile.blocks import BlockLayout
from bwgen.tile.cluster import Side
from bwgen.tile.shared_layouts import SharedLayout
from bwgen.tile.tensors import GlobalTensor, Matrix, Walk

# What a tile has past the last row: zeros; anything, if all of a box lies there; what it had before.
Edge = Literal["zeros", "skip", "cut"]

STORED_PIECE = 16  # bytes: a TMA store writes all of one that a line ends in
GATHERED = 4  # lines, by one instruction
_MAX_RANK, _MAX_BOX = 5, 256
# CUtensorMapDataType: unsigned integers by their bits, 4- and 6-bit types padded to a byte, and what adds.
_RAW_TYPES = {8: 0, 16: 1, 32: 2, 64: 4}
_PADDED_TYPES = {4: 14, 6: 15}
_ADDED_TYPES = {I32: 3, F16: 6, F32: 7, BF16: 9}
_ROUNDED_TO_TF32 = 11
_PROMOTIONS = {0: 0, 64: 1, 128: 2, 256: 3}


@dataclass(frozen=True)
class Tma:
    """The map's first axes run along and across the lines. The outer ones follow, innermost first."""

    map: TensorMap
    packing: int = 1  # of the matrix's elements along a line, to one of the map's
    slices: int = 1  # of the lines; the CTAs that need them take turns to load one for all
    multicast: bool = False
    edge: Edge = "zeros"
    rest: TensorMap | None = None  # for a slice that reaches past the last row: its box stops there
    ragged_at: Term = -1  # where a written map stops short of the end of each line, if it does
    starts_late: bool = False  # a third axis steps through the lines too, to honour `Window.since`
    paired: bool = False  # both CTAs of a pair need these blocks, and each loads half for both

    def __str__(self) -> str:
        return "TMA multicast" if self.multicast or self.paired else "TMA"


@dataclass(frozen=True)
class Gather:
    """The map has all the tensor's lines, and its box is one."""

    map: TensorMap
    packing: int = 1

    def __str__(self) -> str:
        return "TMA gather4"


@dataclass(frozen=True, slots=True)
class CpAsync:
    size: int  # bytes at a time

    def __str__(self) -> str:
        return f"cp.async of {self.size} bytes"


@dataclass(frozen=True, slots=True)
class Elements:
    """Plain loads, which suit any layout."""

    rounds: bool = False  # f32 to tf32

    def __str__(self) -> str:
        return "plain loads"


Transport = Tma | Gather | CpAsync | Elements


def plan_load(
    matrix: Matrix,
    layout: SharedLayout,
    *,
    sharers: int = 1,
    edge: Edge = "zeros",
    rounds: bool = False,
    l2_promotion: int = 128,
    since: bool = False,
    until: bool = False,
) -> Transport:
    """The fastest that is legal. `sharers` CTAs need the same tile, and `rounds` makes tf32 of f32.

    `since` and `until` say that windows will be cut by the methods of those names.
    """
    if until or (since and not _can_start_late(matrix, layout)):
        return plan_thread_load(matrix, layout, rounds)
    # A slice starts where the swizzle does, and each CTA that shares the tile must have one to load.
    whole = layout.alignment // layout.width
    cuts = [1, *(n for n in range(2, layout.lines // whole + 1) if layout.lines % (whole * n) == 0)]
    takers = sharers if sharers <= cuts[-1] else 1
    counts = [n for n in cuts if n >= takers and layout.lines // n <= _MAX_BOX]
    slices = min(counts, key=lambda n: (n % takers > 0, n), default=1)
    if tma := _tma(matrix, layout, lines := layout.lines // slices, rounds, _PROMOTIONS[l2_promotion]):
        tma = replace(tma, slices=slices, multicast=takers > 1, edge=edge)
        if since:
            return _starting_late(tma)
        if edge != "cut" or layout.transposed:
            return tma
        left, (along, _, *outer) = most(extent(matrix.walks[Side.ROWS].size) - 1, 0) % lines + 1, tma.map.box
        return replace(tma, rest=replace(tma.map, box=(along, left, *outer)))
    return plan_thread_load(matrix, layout, rounds)


def _can_start_late(matrix: Matrix, layout: SharedLayout) -> bool:
    return layout.transposed and matrix.spans_axis(Side.COLUMNS) and len(matrix.outer) + 3 <= _MAX_RANK


def _starting_late(tma: Tma) -> Tma:
    """TMA fills zeros below coordinate 0 of any axis. So the box's lines get an axis of their own, which can
    start below 0, and a second one with the same stride says which line its 0 is.

    The box must then end within the tensor, as nothing else stops it.
    """
    (length, size, *sizes), (along, lines, *outer), strides = tma.map.sizes, tma.map.box, tma.map.strides
    doubled = replace(
        tma.map,
        sizes=(length, lines, size, *sizes),
        strides=(strides[0], *strides),
        box=(along, lines, 1, *outer),
    )
    return replace(tma, map=doubled, starts_late=True)


def plan_gather(
    matrix: Matrix, layout: SharedLayout, warps: int, rounds: bool = False, l2_promotion: int = 128
) -> Gather | None:
    """For Blackwell, if the lines of a tensor of two axes are looked up. A lane looks up one at most."""
    declared, along, across = (
        matrix.tensor.declared,
        matrix.walks[layout.along],
        matrix.walks[layout.along.other],
    )
    if (
        len(declared.shape) != 2
        or matrix.outer
        or across.axis is not None
        or along.axis is None
        or along.shifted
    ):
        return None
    if layout.lines % (GATHERED * warps) or layout.lines > 32 * warps or layout.swizzle is not Swizzle.B128:
        return None
    every = Walk(declared.shape[1 - along.axis], 1 - along.axis)
    whole = replace(matrix, walks=(along, every) if layout.transposed else (every, along))
    tma = _tma(whole, layout, 1, rounds, _PROMOTIONS[l2_promotion])
    return (
        Gather(tma.map, tma.packing)
        if tma and layout.bits == layout.format.bits and not declared.sparse
        else None
    )


def plan_thread_load(matrix: Matrix, layout: SharedLayout, rounds: bool = False) -> CpAsync | Elements:
    if matrix.adjacent is layout.along and not rounds and _has_whole_bytes(matrix, layout):
        size = matrix.alignment(min(16, layout.width))
        if size >= 4:
            return CpAsync(size)
    return Elements(rounds)


def plan_tma_store(matrix: Matrix, layout: SharedLayout, add: bool = False) -> Tma | None:
    tma = _tma(matrix, layout, layout.lines, False, 0)
    if tma is None:
        return None
    length, *others = tma.map.sizes
    ragged = length % (STORED_PIECE * 8 // layout.bits)
    data_type = _ADDED_TYPES[layout.format] if add else tma.map.data_type
    written = replace(tma.map, data_type=data_type, sizes=(length - ragged, *others), written=True)
    return replace(tma, map=written, ragged_at=(length - ragged + 1) * least(ragged, 1) - 1)


def _has_whole_bytes(matrix: Matrix, layout: SharedLayout) -> bool:
    """Whether copying bytes gives the tile, with zeros past the end of each line."""
    bits = layout.format.bits
    is_whole = bits >= 8 or matrix.tensor.declared.sparse
    return layout.bits == bits and (is_whole or (bits == 4 and matrix.divisor(layout.along, 2) == 2))


def _tma(matrix: Matrix, layout: SharedLayout, lines: int, rounds: bool, promotion: int) -> Tma | None:
    """For `lines` lines of one panel."""
    tensor, declared, across = matrix.tensor, matrix.tensor.declared, matrix.walks[layout.along.other]
    if matrix.adjacent is not layout.along or not matrix.is_strided or layout.spread:
        return None
    if layout.width < 16 or lines > _MAX_BOX or len(matrix.outer) + 2 > _MAX_RANK:
        return None
    bits, padded = tensor.format.bits, layout.bits != tensor.format.bits
    if padded:
        if layout.width != 128 or matrix.divisor(layout.along, 128) < 128 or tensor.alignment(32) < 32:
            return None
    elif not _has_whole_bytes(matrix, layout) or matrix.alignment(16) < 16:
        return None
    assert tensor.adjacent is not None
    along, length = matrix.walks[layout.along], stored_extent(declared, tensor.adjacent)
    if not (along.shifted or matrix.spans_axis(layout.along)):
        length = least(length, extent(along.size))
    length, size = length // (2 if layout.bits == 4 else 1), extent(across.size)
    stride: Term = 0 if across.axis is None else Stride(tensor.name, across.axis)
    if across.axis is not None and across.wraps:
        stride = nested_stride(declared, range(across.axis - across.wraps, across.axis + 1))
    elif across.axis is not None and not matrix.spans_axis(layout.along.other):
        whole = extent(declared.shape[across.axis])
        size = whole if across.shifted else least(size, ceiling(most(whole - across.plus, 0), across.times))
    outer = matrix.outer[::-1]
    tensor_map = TensorMap(
        Address(tensor.name),
        stride * across.plus,
        _ROUNDED_TO_TF32 if rounds else _PADDED_TYPES[bits] if padded else _RAW_TYPES[max(bits, 8)],
        (length, size, *(extent(declared.shape[axis]) for axis in outer)),
        (stride * across.times, *(Stride(tensor.name, axis) for axis in outer)),
        (layout.width * 8 // max(layout.bits, 8), lines, *(1 for _ in outer)),
        layout.swizzle,
        promotion,
    )
    return Tma(tensor_map, packing=(1 + (layout.bits == 4)) * (1 + declared.sparse))


def plan_block_load(
    tensor: GlobalTensor, blocks: BlockLayout, l2_promotion: int = 128, paired: bool = False
) -> Tma | Elements:
    """Of a sparse operand's metadata, or of scales, which TMA can bring if they are `blocked`.

    The blocks are dense, so one axis of the map stands for all of the leading ones. With `paired`, both CTAs
    of a pair need the same ones, as of B's scales.
    """
    declared, (*leading, rows, length) = tensor.declared, map(extent, tensor.declared.shape)
    row_blocks = ceiling(rows, 128)
    if declared.sparse:
        row_blocks, groups = most(row_blocks, 1), ceiling(most(length, 1), 4 * blocks.group_columns) * 4
    elif declared.blocked and not blocks.folded and tensor.alignment(16) == 16:
        groups = ceiling(length, 4)
    else:
        return Elements()
    sizes = (groups, row_blocks, *([product(leading)] if leading else []))
    strides: list[Term] = [blocks.block_bytes]
    for size in sizes[:-1]:
        strides.append(strides[-1] * size)
    tensor_map = TensorMap(
        Address(tensor.name, metadata=declared.sparse),
        0,
        _RAW_TYPES[blocks.block_bytes * 8 // _MAX_BOX],
        (_MAX_BOX, *sizes),
        tuple(strides),
        (_MAX_BOX, blocks.groups, *(1 for _ in sizes[1:])),
        Swizzle.NONE,
        _PROMOTIONS[l2_promotion],
    )
    return Tma(tensor_map, paired=paired and blocks.row_blocks % 2 == 0)

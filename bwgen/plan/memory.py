"""Global memory: what a call's tensors allow, and the tensor maps that describe them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from bwgen.fuse.problem import Axis, Coordinate, Expr, Problem, Read
from bwgen.ir.launch import (
    Address,
    Requirement,
    Stride,
    TensorMap,
    Term,
    ceiling,
    extent,
    least,
    most,
    product,
)
from bwgen.isa.descriptors import Swizzle
from bwgen.plan.shared import Blocks, SharedTile, power_dividing
from bwgen.signature import Call, Tensor

MATRIX_AXES = frozenset({Axis.M, Axis.N, Axis.K})
LEAST_SAVED, MOST_CUT = 16, 2048  # lines past an edge; lines of a tensor
_MAX_RANK = 5
_MAX_BOX = 256
_MOST_DIVISOR = 128
STORED_PIECE = 16  # bytes: a TMA store writes all of one that a line ends in
# CUtensorMapDataType: unsigned integers by their bits, then 4- and 6-bit types padded to a byte each.
_RAW_TYPES = {8: 0, 16: 1, 32: 2, 64: 4}
_PADDED_TYPES = {4: 14, 6: 15}
_ROUNDED_TO_TF32 = 11
_PROMOTIONS = {0: 0, 64: 1, 128: 2, 256: 3}


@dataclass(frozen=True)
class Box:
    """A transport by TMA. The map's first axes run along and across the lines; `outer` indexes the others."""

    map: TensorMap
    outer: tuple[Expr, ...]
    packing: int = 1  # of the spec's elements along a line, to one of the map's
    slices: int = 1  # of the lines; the CTAs that need them take turns to load one for all
    multicast: bool = False
    rest: TensorMap | None = None  # of the lines of a slice that `map` leaves, if it leaves any
    ragged_at: Term = -1  # where a written map stops short of the end of each line, if it does

    @property
    def length(self) -> int:
        """Of a line, in the map's elements."""
        length = self.map.box[0]
        assert isinstance(length, int)
        return length

    def cut_at_edge(self, size: Term) -> Box:
        """Cuts every slice where the last one meets the tensor's edge, so that no box lies across it.

        TMA fills a line past the edge more slowly than it loads one, and more boxes are slower too. So the
        cut is made only if it saves a few lines, and the edge is in a good share of the tiles.
        """
        along, lines, *outer = self.map.box
        assert isinstance(lines, int)
        if lines <= LEAST_SAVED:
            return self
        past = (ceiling(size, lines) * lines - size) // 8 * 8  # a box starts where the swizzle does
        saves = least(least(past, size) // LEAST_SAVED, 1)
        past = past * saves * least(MOST_CUT // most(size, 1), 1)
        head, rest = (replace(self.map, box=(along, n, *outer)) for n in (lines - past, most(past, 8)))
        return replace(self, map=head, rest=rest)


def memory_facts(problem: Problem, call: Call) -> Hashable:
    """All that `Memory` can learn of a call."""
    divisors = (
        power_dividing(call.size(problem.sizes[axis]), _MOST_DIVISOR) for axis in (Axis.M, Axis.N, Axis.K)
    )
    return *map(call.layout, problem.tensors), *divisors


class Memory:
    """Answers questions about a call's tensors, and notes each answer that the kernel then depends on."""

    def __init__(self, problem: Problem, call: Call, l2_promotion: int) -> None:
        self.problem, self.call = problem, call
        self.l2_promotion = _PROMOTIONS[l2_promotion]
        self.requirements: dict[Requirement, None] = {}
        self.adjacent = {t.name: call.layout(t).axis for t in problem.tensors if t.shape and not t.blocked}
        for tensor in problem.tensors:
            axis = self.adjacent.get(tensor.name)
            if axis is not None and tensor.format.bits >= 8:
                several = least(most(stored_extent(tensor, axis) - 1, 0), 1)
                gap = Stride(tensor.name, axis) - tensor.format.bits // 8
                self._require(gap * several, f"axis {axis} of `{tensor.name}` is contiguous")

    def _require(self, zero: Term, text: str) -> None:
        if zero != 0:
            self.requirements[Requirement(zero, text)] = None

    def along(self, read: Read) -> Axis | None:
        """The axis of the product along which the elements that `read` visits are adjacent."""
        axis = self.adjacent.get(read.tensor.name)
        index = None if axis is None else read.indices[axis]
        if isinstance(index, Coordinate) and (index.times, index.plus, index.over) == (1, 0, 1):
            alone = sum(index.axis in other.axes for other in read.indices) == 1
            return index.axis if alone and index.axis in MATRIX_AXES else None
        return None

    def alignment(self, tensor: Tensor, most_bytes: int) -> int:
        """Of every line of the tensor."""
        layout = self.call.layout(tensor)
        alignment = min(layout.alignment, most_bytes)
        strides = (Stride(tensor.name, axis) for axis in range(len(tensor.shape)) if axis != layout.axis)
        for term in (Address(tensor.name), *strides):
            self._require(
                term % alignment, f"`{tensor.name}` and its strides are multiples of {alignment} bytes"
            )
        return alignment

    def divisor(self, axis: Axis, most_elements: int) -> int:
        """A power of two that divides the size of an axis."""
        size = self.problem.sizes[axis]
        divisor = power_dividing(self.call.size(size), most_elements)
        self._require(extent(size) % divisor, f"{size.dim} is a multiple of {divisor}")
        return divisor

    def whole_bytes(self, read: Read, tile: SharedTile, axis: Axis) -> bool:
        """Whether copying bytes gives the tile, with zeros past the end of each line."""
        bits = read.tensor.format.bits
        return tile.bits == bits and (bits >= 8 or (bits == 4 and self.divisor(axis, 2) == 2))

    def box(
        self,
        read: Read,
        tile: SharedTile,
        axes: tuple[Axis, Axis],
        lines: int,
        *,
        rounds: bool = False,
        written: bool = False,
    ) -> Box | None:
        """The TMA transport of `lines` lines of one panel of a tile over `axes`, if there is one."""
        tensor, (along, across) = read.tensor, axes if tile.transposed else axes[::-1]
        if self.along(read) is not along or tile.width < 16 or lines > _MAX_BOX:
            return None
        crossing = [(axis, index) for axis, index in enumerate(read.indices) if across in index.axes]
        outer = [(axis, index) for axis, index in enumerate(read.indices) if not index.axes & MATRIX_AXES]
        line_axis = self._line_axis(tensor, across, crossing)
        if (
            line_axis is None
            or len(outer) + 2 > _MAX_RANK
            or len(read.indices) != 1 + len(crossing) + len(outer)
        ):
            return None
        bits, padded = tensor.format.bits, tile.bits != tensor.format.bits
        if padded:
            if tile.width != 128 or self.divisor(along, 128) < 128 or self.alignment(tensor, 32) < 32:
                return None
        elif not self.whole_bytes(read, tile, along) or self.alignment(tensor, 16) < 16:
            return None
        packing = 2 if tile.bits == 4 or tensor.sparse else 1
        inner = self.adjacent[tensor.name]
        assert inner is not None
        length = stored_extent(tensor, inner) // (2 if tile.bits == 4 else 1)
        ragged = length % (STORED_PIECE * 8 // bits) if written else 0
        length -= ragged
        size, stride, offset = line_axis
        tensor_map = TensorMap(
            Address(tensor.name),
            offset,
            _ROUNDED_TO_TF32 if rounds else _PADDED_TYPES[bits] if padded else _RAW_TYPES[max(bits, 8)],
            (length, size, *(extent(tensor.shape[axis]) for axis, _ in reversed(outer))),
            (stride, *(Stride(tensor.name, axis) for axis, _ in reversed(outer))),
            (tile.width * 8 // max(tile.bits, 8), lines, *(1 for _ in outer)),
            tile.swizzle,
            0 if written else self.l2_promotion,
            written,
        )
        indices = tuple(index for _, index in reversed(outer))
        return Box(tensor_map, indices, packing, ragged_at=(length + 1) * least(ragged, 1) - 1)

    def _line_axis(
        self, tensor: Tensor, across: Axis, crossing: list[tuple[int, Expr]]
    ) -> tuple[Term, Term, Term] | None:
        """The size, stride and first byte of the lines, if they are evenly spaced."""
        size = extent(self.problem.sizes[across])
        match crossing:
            case [] if size == 1:
                return 1, 0, 0
            case [(axis, Coordinate(times=times, plus=plus, over=1))] if plus >= 0:
                stride = Stride(tensor.name, axis)
                if (times, plus) != (1, 0):
                    size = least(size, ceiling(most(extent(tensor.shape[axis]) - plus, 0), times))
                return size, stride * times, stride * plus
        return None

    def blocks(self, read: Read, blocks: Blocks, side: Axis) -> Box | None:
        """The TMA transport of one row of blocks: a sparse operand's metadata, or `blocked` scales.

        The blocks are dense, so one axis of the map stands for all of the leading ones.
        """
        tensor, outer = read.tensor, read.indices[:-2]
        if len(read.indices) < 2 or any(i.axes & MATRIX_AXES for i in outer):
            return None
        row, column = read.indices[-2:]
        plain = isinstance(row, Coordinate) and (row.axis, row.times, row.plus, row.over) == (side, 1, 0, 1)
        if not plain or not isinstance(column, Coordinate) or (column.times, column.plus) != (1, 0):
            return None
        if self.problem.run and self.problem.run.axis is side:
            return None  # a run starts anywhere within a block
        row_blocks, length = ceiling(extent(tensor.shape[-2]), 128), extent(tensor.shape[-1])
        if tensor.sparse:
            row_blocks, groups = most(row_blocks, 1), ceiling(most(length, 1), 4 * blocks.depth) * 4
        elif self.call.layout(tensor).alignment >= 16:
            groups = ceiling(length, 4)
            self._require(Address(tensor.name) % 16, f"`{tensor.name}` is aligned to 16 bytes")
        else:
            return None
        sizes = (groups, row_blocks, *([product(map(extent, tensor.shape[:-2]))] if outer else []))
        strides: list[Term] = [blocks.block_bytes]
        for size in sizes[:-1]:
            strides.append(strides[-1] * size)
        tensor_map = TensorMap(
            Address(tensor.name, metadata=tensor.sparse),
            0,
            _RAW_TYPES[blocks.block_bytes * 8 // _MAX_BOX],
            (_MAX_BOX, *sizes),
            tuple(strides),
            (_MAX_BOX, blocks.groups, *(1 for _ in sizes[1:])),
            Swizzle.NONE,
            self.l2_promotion,
        )
        return Box(tensor_map, outer)


def stored_extent(tensor: Tensor, axis: int) -> Term:
    """A sparse tensor keeps half of each whole group along its last axis."""
    size = extent(tensor.shape[axis])
    if tensor.sparse and axis == len(tensor.shape) - 1:
        group = 2 if tensor.format.bits == 32 else 4
        return ceiling(size, group) * (group // 2)
    return size

"""Fills stages by TMA. Scales and sparse metadata are streams like A and B."""

from __future__ import annotations

from collections.abc import Iterator

from bwgen.fuse.problem import Axis
from bwgen.ir import ops
from bwgen.ir.launch import TensorMap
from bwgen.ir.values import Condition, Int, Reg, Type, at
from bwgen.kernel.context import Kernel
from bwgen.kernel.ring import Ring
from bwgen.kernel.shared import panels
from bwgen.kernel.tiles import Grid, Tile
from bwgen.kernel.work import each_tile
from bwgen.plan.memory import Box
from bwgen.plan.operands import Stream
from bwgen.plan.roles import Step
from bwgen.plan.shared import Blocks

# What CUTLASS passes for no hint. The policy `evict_normal` is not the same: on an H100 it cost a quarter of
# the speed of kernels that L2 bounds.
_NO_POLICY = 1 << 60
_Copy = tuple[TensorMap, Int, tuple[Int, ...]]  # with an offset in the stream's place, and coordinates


def first_row(k: Kernel, tile: Tile, stream: Stream) -> Int:
    return tile.origin[stream.side] + k.b.scaled(k.peers.parity, stream.peer_row) + stream.first_row


def stage_address(k: Kernel, slot: Int) -> Reg:
    return k.region("operands") + slot * k.plan.operands.stage_bytes


def is_due(k: Kernel, tile: Tile, stream: Stream, step: Int) -> Condition:
    """Whether this step brings something of the stream. A range of K may start between two that do."""
    on_beat = k.b.equals(step % stream.cadence, 0)
    return True if on_beat is True else k.b.any(on_beat, k.b.equals(step, tile.share.first))


def load(k: Kernel) -> None:
    b, stages = k.b, Ring.producer(k, "operands", Step.LOAD)
    loaders = [
        _Loader(k, s, s.transport, stages) for s in k.plan.operands.streams if isinstance(s.transport, Box)
    ]
    with each_tile(k, Step.LOAD) as tile, b.elected():
        k.follow_earlier_kernel()  # only here, so that finding the first tile overlaps that kernel too
        outers = [loader.outer(tile) for loader in loaders]
        with tile.steps() as step:
            due = [is_due(k, tile, loader.stream, step) for loader in loaders]
            size = sum(
                b.select(now, loader.stream.bytes, 0) for now, loader in zip(due, loaders, strict=True)
            )
            with stages.next(expect=size) as slot:
                for loader, outer, now in zip(loaders, outers, due, strict=True):
                    with b.when(now, loader.stream.name):
                        loader.fetch(tile, outer, step, slot)
    with b.elected():
        stages.drain()


def relay(k: Kernel) -> None:
    stages = Ring.relay(k, k.plan.pipeline("operands"))
    with each_tile(k, Step.RELAY) as tile, k.b.elected(), tile.steps(), stages.next():
        pass


class _Loader:
    def __init__(self, k: Kernel, stream: Stream, box: Box, stages: Ring) -> None:
        self.k, self.b, self.stream, self.box, self.stages = k, k.b, stream, box, stages
        self.mask = (
            k.peers.operand(f"{stream.name}_sharers", k.peers.sharers(stream.side)) if box.multicast else None
        )
        self.policy = self._policy() if stream.streaming else None

    def _policy(self) -> Reg:
        """An operand that only one unit reads would push out of L2 the one that they all do."""
        b, other = self.b, Axis.N if self.stream.side is Axis.M else Axis.M
        readers = self.k.integer(f"units_{other.value}", Grid(self.k).units_along[other])
        once = b.compute("createpolicy.fractional.L2::evict_first.b64", Type.I64, 1.0)
        policy = b.compute("selp.b64", Type.I64, once, _NO_POLICY, b.held(b.equals(readers, 1)))
        return b.named(f"{self.stream.name}_policy", policy)

    def outer(self, tile: Tile) -> tuple[Int, ...]:
        """The coordinates that stay the same along K: the row, then the outer axes."""
        k, b, row = self.k, self.b, first_row(self.k, tile, self.stream)
        indices = [tile.at().index(index) for index in self.box.outer]
        if not isinstance(self.stream.layout, Blocks):
            return row, *indices
        # Past the edge TMA reads zeros, which are illegal metadata. No result depends on the block there.
        leading: Int = 0
        for index, size in zip(indices, map(k.extent, self.stream.read.tensor.shape), strict=False):
            leading = b.scaled(leading, size) + b.most(b.least(index, size - 1), 0)
        last = k.integer(f"{self.stream.name}_row_blocks", self.box.map.sizes[2]) - 1
        return b.least(row // 128, last), *[leading][: len(indices)]

    def fetch(self, tile: Tile, outer: tuple[Int, ...], step: Int, slot: Int) -> None:
        k, stages = self.k, self.stages
        place, barrier = stage_address(k, slot) + self.stream.offset, at(stages.filling(slot))
        cta_group = 2 if stages.fills_leader(stages.ends[0]) else 1
        copies = self._blocks if isinstance(self.stream.layout, Blocks) else self._slices
        for tiling, offset, coordinates in copies(outer, step):
            tensor_map = k.tensor_map(tiling)
            k.b.emit(
                ops.LoadBox(
                    at(place + offset), tensor_map, coordinates, barrier, self.mask, cta_group, self.policy
                )
            )

    def _blocks(self, outer: tuple[Int, ...], step: Int) -> Iterator[_Copy]:
        blocks = self.stream.blocks
        for number in range(blocks.row_blocks):
            group = step // blocks.cadence * blocks.groups
            offset = number * blocks.groups * blocks.block_bytes
            yield self.box.map, offset, (0, group, outer[0] + number, *outer[1:])

    def _slices(self, outer: tuple[Int, ...], step: Int) -> Iterator[_Copy]:
        """The CTAs that need a tile each load some slices of it for all."""
        k, b, box, tile, side = self.k, self.b, self.box, self.stream.tile, self.stream.side
        sharers, fewest, turn = (
            k.peers.of_shape(lambda shape: shape.sharers(side)),
            (k.plan.fallback or k.plan.cluster).sharers(side),
            k.peers.turn(side),
        )
        if not box.multicast:
            sharers, fewest, turn = 1, 1, 0
        even = isinstance(sharers, int) and box.slices % sharers == 0
        for number in range(-(-box.slices // fewest)):
            piece = turn + b.scaled(number, sharers)
            with b.when(even or piece < box.slices, f"{self.stream.name}_slice"):
                lines = tile.lines // box.slices
                yield from self._panels(box.map, outer, step, piece * lines)
                if box.rest:
                    head = k.integer(f"lines_{side.value}", box.map.box[1])
                    with b.when(head < lines, f"{self.stream.name}_rest"):
                        yield from self._panels(box.rest, outer, step, piece * lines + head)

    def _panels(self, tiling: TensorMap, outer: tuple[Int, ...], step: Int, line: Int) -> Iterator[_Copy]:
        tile = self.stream.tile
        for offset, along, across in panels(tile, self.box, outer[0], step * self.k.geometry.k, line):
            inner = (self._inside(along), across) if tile.transposed else (along, self._inside(across))
            yield tiling, offset, (*inner, *outer[1:])

    def _inside(self, row: Int) -> Int:
        """TMA fills a row past the edge more slowly than it loads one, and its sums go nowhere. So a box that
        lies wholly outside loads the first rows instead."""
        return self.b.select(self.b.within(row, self.k.size(self.stream.side)), row, 0)

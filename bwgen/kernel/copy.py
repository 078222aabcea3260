"""Fills stages by threads, with what TMA cannot reach: gathered rows, odd strides, plain scales."""

from __future__ import annotations

from collections.abc import Iterator

from bwgen.fuse.problem import Axis
from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, Type, at
from bwgen.kernel import codec
from bwgen.kernel.context import Kernel
from bwgen.kernel.expressions import Position
from bwgen.kernel.load import first_row, stage_address
from bwgen.kernel.ring import Ring
from bwgen.kernel.shared import operand_offset
from bwgen.kernel.tiles import Tile
from bwgen.kernel.work import each_tile
from bwgen.plan.memory import Box
from bwgen.plan.operands import Copies, Elements, Stream
from bwgen.plan.roles import Step
from bwgen.plan.shared import Blocks, power_dividing

_THREADS = 128
_UNROLLED_COPIES = 16  # beyond this many, their addresses would not stay in registers


def copy(k: Kernel) -> None:
    stages = Ring.producer(k, "operands", Step.COPY)
    streams = [stream for stream in k.plan.operands.streams if not isinstance(stream.transport, Box)]
    with each_tile(k, Step.COPY) as tile:
        copiers = [_Copier(k, tile, stream) for stream in streams]
        with tile.steps() as step, stages.next() as slot:
            for copier in copiers:
                copier.fetch(step * k.geometry.k, stage_address(k, slot) + copier.stream.offset)
    stages.drain()


class _Copier:
    def __init__(self, k: Kernel, tile: Tile, stream: Stream) -> None:
        self.k, self.b, self.tile, self.stream = k, k.b, tile, stream
        self.member, self.row = k.member(Step.COPY), first_row(k, tile, stream)
        if isinstance(stream.transport, Copies) and not stream.tile.transposed:
            size = stream.transport.size
            if self._unrolls(size):  # so that a gather reads its indices once for each tile
                for line, _ in self._pieces(size):
                    tile.at({stream.side: self.row + line, Axis.K: 0}).locate(stream.read)

    def fetch(self, depth: Int, place: Reg) -> None:
        match self.stream.transport:
            case Copies(size):
                self._copies(depth, place, size)
            case Elements() if isinstance(self.stream.layout, Blocks):
                self._scales(depth, place)
            case Elements(rounds):
                self._elements(depth, place, rounds)

    def _unrolls(self, size: int) -> bool:
        tile = self.stream.tile
        whole_passes = tile.panel_bytes % (_THREADS * size) == 0
        return whole_passes and tile.bytes <= _UNROLLED_COPIES * _THREADS * size

    def _pieces(self, size: int, unroll: bool = True) -> Iterator[tuple[Int, Int]]:
        """This thread's pieces, as a line and a byte. Neighbouring threads take neighbouring bytes."""
        tile = self.stream.tile
        if unroll and self._unrolls(size):
            across = tile.width // size
            for line in range(0, tile.lines, _THREADS // across):
                for panel in range(tile.panels):
                    yield self.member // across + line, self.member % across * size + panel * tile.width
            return
        across, pieces = tile.line_bytes // size, tile.bytes // size
        some = pieces >= _THREADS or self.member < pieces
        with self.b.when(some, "has_piece"), self.b.count("piece", self.member, pieces, _THREADS) as piece:
            yield piece // across, piece % across * size

    def _position(self, depth: Int, line: Int, along: Int) -> Position:
        row, column = (along, line) if self.stream.tile.transposed else (line, along)
        return self.tile.at({self.stream.side: self.row + row, Axis.K: depth + column})

    def _summed(self, position: Position) -> Condition:
        """An index computed from k may lie within its tensor though k is past the sum's end."""
        return self.b.within(position.places[Axis.K], self.k.size(Axis.K))

    def _copies(self, depth: Int, place: Reg, size: int) -> None:
        k, b, stream, tile = self.k, self.b, self.stream, self.stream.tile
        axis = stream.side if tile.transposed else Axis.K
        for line, byte in self._pieces(size):
            position = self._position(depth, line, byte * 8 // tile.bits)
            source, _, inside = position.locate(stream.read)
            left = b.least(k.size(axis) - position.places[axis], size * 8 // tile.bits) * tile.bits // 8
            valid = b.select(b.all(inside, self._summed(position)), left, 0)  # with 0, nothing is read
            b.emit(ops.CopyAsync(at(place + operand_offset(tile, line, byte)), at(source), size, valid))

    def _elements(self, depth: Int, place: Reg, rounds: bool) -> None:
        b, read, tile = self.b, self.stream.read, self.stream.tile
        size = power_dividing(tile.width, 16)
        count = size * 8 // tile.bits
        for line, byte in self._pieces(size, unroll=False):
            positions = [
                self._position(depth, line, byte // size * count + number) for number in range(count)
            ]
            codes = [position.code(read, self._summed(position)) for position in positions]
            if rounds:
                codes = [b.compute("cvt.rn.tf32.f32", Type.F32, code) for code in codes]
            words = codec.pack(b, codes, self.stream.packed_bits)
            padding = [0] * (size // 4 - len(words))
            b.store("shared", place + operand_offset(tile, line, byte), *words, *padding)

    def _scales(self, depth: Int, place: Reg) -> None:
        """Lays them as `blocked` scales lie: four of a row to a word, and rows 32 apart side by side."""
        b, stream, blocks = self.b, self.stream, self.stream.blocks
        for number in range(blocks.bytes // blocks.groups // (4 * _THREADS)):
            lane, column = self.member // 4, self.member % 4
            within = column * 32 + lane
            # Folded, the lower 32 lines of a block hold the first half of the rows, and the upper the second.
            row = within + number * (blocks.rows // 2 if blocks.folded else 128)
            first = number * (4 * _THREADS if blocks.folded else blocks.groups * blocks.block_bytes)
            for group in range(blocks.groups):
                places = (depth + (4 * group + scale) * blocks.depth // 4 for scale in range(4))
                positions = [self.tile.at({stream.side: self.row + row, Axis.K: place}) for place in places]
                (word,) = codec.pack(b, [at_.code(stream.read, self._summed(at_)) for at_ in positions], 8)
                b.store("shared", place + self.member * 4 + first + group * blocks.block_bytes, word)

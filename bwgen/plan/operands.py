"""Each operand's way: as a stream from global memory into a stage, then as a feed of the tensor cores."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

from bwgen.errors import ArgumentError
from bwgen.fuse.problem import Axis, Operand, Read
from bwgen.ir.launch import extent
from bwgen.isa.formats import TF32, Format
from bwgen.isa.mma import K_BYTES, METADATA_DEPTH
from bwgen.isa.targets import Target
from bwgen.plan.cluster import Cluster
from bwgen.plan.geometry import Geometry
from bwgen.plan.memory import Box, Memory
from bwgen.plan.method import Conversion, Method, Side
from bwgen.plan.schedule import Refusal, Schedule
from bwgen.plan.shared import Allocator, Blocks, SharedTile


@dataclass(frozen=True, slots=True)
class Copies:
    """A transport by `cp.async`, of `size` bytes at a time."""

    size: int


@dataclass(frozen=True, slots=True)
class Elements:
    """A transport by plain loads, which suits any layout."""

    rounds: bool = False  # f32 to tf32


@dataclass(frozen=True)
class Stream:
    name: str
    read: Read
    side: Axis
    first_row: int  # within the tile
    peer_row: int  # how much further on the second CTA of a pair starts
    layout: SharedTile | Blocks
    offset: int  # within a stage
    transport: Box | Copies | Elements
    streaming: bool = False  # L2 is told to drop it first, in calls that read it only once
    packed_bits: int = 8  # from one element to the next; the tensor cores take padding after each sixteen

    @property
    def tile(self) -> SharedTile:
        assert isinstance(self.layout, SharedTile)
        return self.layout

    @property
    def blocks(self) -> Blocks:
        assert isinstance(self.layout, Blocks)
        return self.layout

    @property
    def cadence(self) -> int:
        return self.layout.cadence if isinstance(self.layout, Blocks) else 1

    @property
    def bytes(self) -> int:
        """What a barrier counts, which leaves out the padding of 4- and 6-bit elements."""
        if isinstance(self.layout, Blocks):
            return self.layout.bytes
        return self.layout.bytes * self.read.tensor.format.bits // self.layout.bits

    @property
    def carrier(self) -> str:
        match self.transport:
            case Box(multicast=multicast):
                return "TMA multicast" if multicast else "TMA"
            case Copies(size):
                return f"cp.async of {size} bytes"
        return "plain loads"


class Place(Enum):
    """Where the tensor cores find an operand."""

    STAGE = "in its stage"
    PIECES = "in shared memory, written by threads"
    TMEM_STORED = "in tensor memory, written by threads"
    TMEM_COPIED = "in tensor memory, copied from its stage"
    REGISTERS = "in registers"


@dataclass(frozen=True, slots=True)
class Companion:
    """Scales or metadata, and the first column of their copy in tensor memory."""

    stream: Stream
    column: int


@dataclass(frozen=True)
class Feed:
    """One operand of one instruction."""

    stream: Stream
    format: Format
    conversion: Conversion
    scale: Read | None  # applied while widening
    block: int  # elements along K to a scale; 0 for all
    place: Place
    tile: SharedTile  # of each piece
    offsets: tuple[int, ...]  # of each piece: bytes within a slot of its ring, or columns
    companion: Companion | None

    @property
    def transformed(self) -> bool:
        return self.place in (Place.PIECES, Place.TMEM_STORED)


@dataclass(frozen=True)
class Operands:
    a: Feed
    b: tuple[Feed, ...]  # by product, then by part
    joined: bool  # the B feeds lie end to end, and one wgmma reads them all
    stage_bytes: int
    piece_bytes: int  # of one slot of transformed operands
    piece_columns: int
    copied_columns: int  # that the multiplying thread refills at each stage

    @property
    def feeds(self) -> tuple[Feed, ...]:
        return (self.a, *self.b)

    @property
    def streams(self) -> tuple[Stream, ...]:
        return (*(f.stream for f in self.feeds), *(f.companion.stream for f in self.feeds if f.companion))

    @property
    def multicast_sides(self) -> frozenset[Axis]:
        return frozenset(
            s.side for s in self.streams if isinstance(s.transport, Box) and s.transport.multicast
        )

    @property
    def transformed(self) -> tuple[Feed, ...]:
        return tuple(feed for feed in self.feeds if feed.transformed)


class OperandPlanner:
    def __init__(
        self,
        target: Target,
        method: Method,
        geometry: Geometry,
        cluster: Cluster,
        memory: Memory,
        schedule: Schedule,
    ) -> None:
        self.target, self.method, self.geometry, self.cluster = target, method, geometry, cluster
        self.memory, self.schedule = memory, schedule
        self.stage, self.pieces = Allocator(), Allocator()
        self.stored, self.copied = Allocator(), Allocator()

    def plan(self) -> Operands:
        problem, geometry = self.memory.problem, self.geometry
        width, parts = geometry.instruction_n, geometry.fragment.parts
        slabs = [(operand, part * width) for operand in problem.b for part in range(parts)]
        feeds = [self._feed("a", problem.a, self.method.a, Axis.M, 0, geometry.rows)]
        for number, (operand, first) in enumerate(slabs):
            name = f"b{number}" if len(slabs) > 1 else "b"
            feeds.append(self._feed(name, operand, self.method.b, Axis.N, first, width // geometry.cta_group))
        operands = (problem.a, *(operand for operand, _ in slabs))
        a, *b = (
            replace(f, companion=self._companion(f.stream, o)) for f, o in zip(feeds, operands, strict=True)
        )
        sizes = self.stage.pitch, self.pieces.pitch, self.stored.end, self.copied.end
        return Operands(a, tuple(b), self._joins(b), *sizes)

    def _joins(self, feeds: list[Feed]) -> bool:
        tile, start = feeds[0].tile, feeds[0].offsets[0]
        return (
            self.target.unit == "wgmma"
            and not self.geometry.run_steps
            and len(feeds) * tile.rows <= self.geometry.widest
            and (tile.transposed or tile.panels == 1)
            and all((f.tile, f.offsets) == (tile, (start + n * tile.bytes,)) for n, f in enumerate(feeds))
        )

    def _place(self, side: Side, axis: Axis, transposed: bool) -> Place:
        source = self.schedule.a_source if axis is Axis.M else "smem"
        kept = side.conversion is Conversion.KEEP
        if source == "smem":
            return Place.STAGE if kept else Place.PIECES
        if (source == "tmem") != (self.target.unit == "tcgen05"):
            cause = "A comes from `tmem` on Blackwell, from `registers` on Hopper, and from `smem` on both"
            raise Refusal("target-lacks", f"{self.target} cannot take A from {source}", cause, a_source="")
        if source == "registers":
            return Place.REGISTERS
        if kept and self.geometry.rows == 128 and not transposed:
            return Place.TMEM_COPIED
        if side.format.bits < 8:
            raise Refusal(
                "a-source",
                f"an {side.format} A reaches tensor memory only with 128 rows to a CTA",
                "it takes `tcgen05.cp` to unpack it",
                a_source="",
                tile=f"{self.geometry.rows} rows to a CTA",
            )
        return Place.TMEM_STORED

    def _readable_transposed(self, format: Format, rows: int) -> bool:
        """Whether the tensor cores take an MN-major tile of that many rows from shared memory."""
        if format.bits == 16:
            return True
        if self.target.unit == "wgmma" or format.bits < 8:
            return False
        return rows % 32 == 0 and (self.schedule.swizzle or 128) == 128 if format is TF32 else rows % 16 == 0

    def _feed(self, name: str, operand: Operand, side: Side, axis: Axis, first: int, rows: int) -> Feed:
        read, method = operand.read, self.method
        bits, widest = read.tensor.format.bits, self.schedule.swizzle or 128
        depth = self.geometry.k // (2 if read.tensor.sparse else 1)
        run = self.memory.problem.run
        aligned = (
            bits >= 8 and rows * bits % 128 == 0 and not (run and run.axis is axis)
        )  # a run starts anywhere
        transposed = aligned and self.memory.along(read) is axis and not read.tensor.sparse
        place = self._place(side, axis, transposed)
        if place is Place.STAGE:
            transposed = transposed and self._readable_transposed(side.format, rows)
        if method.sparse and axis is Axis.N and not transposed and widest < 2 * K_BYTES:
            cause = f"a sparse instruction reads {2 * K_BYTES} bytes of each row of B"
            raise Refusal("swizzle", "a sparse product cannot have `swizzle = 32`", cause, swizzle="")
        fed = SharedTile.of(rows, depth, method.kind.slot_bits, transposed, widest)
        if side.conversion is Conversion.KEEP:
            loaded = fed = replace(fed, atom32=transposed and side.format is TF32 and place is Place.STAGE)
        else:  # 6-bit elements, and too few 4-bit ones to fill 16 bytes, get a byte each
            slot_bits = 8 if bits == 6 or depth * bits % 128 else bits
            loaded = SharedTile.of(rows, depth, slot_bits, transposed, widest)
        offset = self.stage.take(name, loaded.bytes, loaded.alignment)
        spread = side.conversion is not Conversion.KEEP and loaded.bits != bits
        transport = Elements() if spread else self._transport(read, loaded, axis, side.format)
        packed_bits = bits if side.conversion is Conversion.KEEP else loaded.bits
        streaming = self.schedule.l2_hint != "none"
        stream = Stream(name, read, axis, first, rows, loaded, offset, transport, streaming, packed_bits)
        columns = self.geometry.steps * K_BYTES // 4
        offsets = tuple(
            self.pieces.take(name, fed.bytes, fed.alignment)
            if place is Place.PIECES
            else self.stored.take(name, columns)
            if place is Place.TMEM_STORED
            else self.copied.take(name, columns)
            if place is Place.TMEM_COPIED
            else offset
            for _ in range(side.pieces)
        )
        scale = operand.scale if side.conversion is Conversion.WIDEN else None
        return Feed(stream, side.format, side.conversion, scale, operand.block, place, fed, offsets, None)

    def _transport(self, read: Read, tile: SharedTile, side: Axis, format: Format) -> Box | Copies | Elements:
        """The fastest that is legal."""
        memory, sharers = self.memory, self.cluster.sharers(side)
        # Rounding on the way in would also round what a reduction along K reads.
        rounds = format is TF32 and not any(r.over is Axis.K for r in memory.problem.reductions)
        # A slice starts where the swizzle does, and each CTA that shares the tile must have one to load.
        whole = tile.alignment // tile.width
        cuts = [n for n in range(1, tile.lines + 1) if n == 1 or tile.lines % (whole * n) == 0]
        multicast = 1 < sharers <= cuts[-1]
        takers = sharers if multicast else 1
        slices = min(
            (n for n in cuts if n >= takers and tile.lines // n <= 256), key=lambda n: (n % takers > 0, n)
        )
        if box := memory.box(read, tile, (side, Axis.K), tile.lines // slices, rounds=rounds):
            run = memory.problem.run  # which starts anywhere, so that the edge may fall anywhere in a slice
            if self.schedule.edge == "cut" and not tile.transposed and not (run and run.axis is side):
                box = box.cut_at_edge(extent(memory.problem.sizes[side]))
            return replace(box, slices=slices, multicast=multicast)
        if read.tensor.sparse:
            raise ArgumentError(
                f"the values of `{read.tensor.name}` are not in contiguous rows aligned to 16 bytes",
                fix="pass what `bwgen.formats.compress` returns",
            )
        along = side if tile.transposed else Axis.K
        if memory.along(read) is along and not rounds and memory.whole_bytes(read, tile, along):
            size = memory.alignment(read.tensor, 16)
            if size >= 4:
                return Copies(size)
        return Elements(rounds)

    def _companion(self, stream: Stream, operand: Operand) -> Companion | None:
        geometry = self.geometry
        if stream.read.tensor.sparse:
            name, read, blocks = f"{stream.name}_metadata", stream.read, self._metadata()
            box = self.memory.blocks(read, blocks, stream.side)
            assert box, "a sparse operand has plain indices"
        elif self.method.hardware_scale and operand.scale:
            name, read, depth = f"{stream.name}_scales", operand.scale, 4 * operand.block
            # Each CTA of a pair holds half of B, but the scales of all of it.
            rows = geometry.rows if stream.side is Axis.M else geometry.instruction_n
            folded = geometry.folded and stream.side is Axis.N
            row_blocks = 1 if folded else -(-rows // 128)
            blocks = Blocks(rows, row_blocks, geometry.k // depth, depth, 64 if folded else 32, folded=folded)
            whole = read.tensor.blocked and not geometry.folded
            box = self.memory.blocks(read, blocks, stream.side) if whole else None
        else:
            return None
        offset = self.stage.take(name, blocks.bytes, blocks.alignment)
        peer_row = stream.peer_row if stream.side is Axis.M else 0
        carried = Stream(
            name, read, stream.side, stream.first_row, peer_row, blocks, offset, box or Elements()
        )
        return Companion(carried, self.copied.take(name, blocks.tmem_columns))

    def _metadata(self) -> Blocks:
        k, depth = self.geometry.k, METADATA_DEPTH[self.method.kind.name]
        if 4 * depth % k:
            message = f"the K of a sparse tile must divide {4 * depth}, and {k} does not"
            raise Refusal("tile-shape", message, f"metadata travels in images {depth} deep", tile="")
        return Blocks(128, 1, max(k // depth, 1), depth, 128, cadence=max(depth // k, 1))

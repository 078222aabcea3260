"""Each operand's way: from global memory into a stage, and from there to the tensor cores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from math import gcd
from typing import Any

from bwgen import tile
from bwgen.errors import ArgumentError
from bwgen.fuse import problem as mathematics
from bwgen.fuse.problem import LEAST_BLOCK, Axis, Coordinate, Problem, Read, block_along_k
from bwgen.isa.formats import TF32
from bwgen.isa.mma import K_BYTES, METADATA_DEPTH
from bwgen.isa.targets import Target
from bwgen.kernels.common.matrices import matrix_of, with_shifts, with_wraps
from bwgen.kernels.gemm.geometry import Geometry
from bwgen.kernels.gemm.mma_config import Conversion, MmaConfig, OperandType
from bwgen.kernels.gemm.schedule import Refusal, Schedule
from bwgen.signature import Size
from bwgen.tile import BlockLayout, Buffer, GlobalTensor, Matrix, SharedLayout, Side, TmemLayout

AXES = (Axis.M, Axis.N)  # by side of the result
_MOST_DIVISOR = 128  # of a size, that a plan can learn


@dataclass(frozen=True)
class Load:
    """What each step brings into one buffer: part of an operand, of its scales or of its metadata."""

    buffer: Buffer[Any]
    read: Read
    matrix: Matrix
    via: tile.Transport
    side: Side  # of the result, that its rows lie along
    first_row: int  # within the tile
    half_rows: int  # how much further on the second CTA of a pair starts
    block: int = 1  # elements of K to a column
    partial_via: tile.Transport | None = None  # for a step of which only a part counts, if TMA cannot cut it
    segment: int = 0  # 0 for the first product, and then each addend
    host: Buffer[Any] | None = None  # of the stage, if `buffer` is only an addend's view of that

    def tile_in(self, stage: tile.Slot) -> Any:
        return stage[self.host].alias(self.buffer.layout) if self.host else stage[self.buffer]

    @property
    def in_tmem(self) -> Buffer[BlockLayout]:
        return Buffer(self.buffer.name, self.buffer.layout.copied)

    @property
    def cadence(self) -> int:
        """The steps that share one load."""
        return self.buffer.layout.cadence if isinstance(self.buffer.layout, BlockLayout) else 1

    @property
    def is_factor(self) -> bool:
        """Whether threads apply it to a weight. Its buffer then holds aligned columns, for a step or more."""
        return self.block > 1 and isinstance(self.buffer.layout, SharedLayout)

    @property
    def gathers_steps(self) -> bool:
        """Whether its lines come whole from places along K that must be looked up."""
        return (
            isinstance(self.via, tile.CpAsync | tile.Gather) and self.matrix.walks[Side.COLUMNS].axis is None
        )

    def row(self, work: tile.Work) -> tile.Int:
        return (
            (work.row, work.column)[self.side] + tile.times(tile.cta().half, self.half_rows) + self.first_row
        )

    def is_due(self, work: tile.Work, step: tile.Int) -> tile.Condition:
        """A range of K may start between two steps that load."""
        return self.cadence == 1 or tile.any_of(step % self.cadence == 0, step == work.first_step)


class Home(Enum):
    """Where the tensor cores find an operand."""

    STAGE = "in its stage"
    SHARED = "in shared memory, written by threads"
    TMEM_STORED = "in tensor memory, written by threads"
    TMEM_COPIED = "in tensor memory, copied from its stage"
    REGISTERS = "in registers"


@dataclass(frozen=True)
class Operand:
    """Of one instruction."""

    load: Load
    type: OperandType
    home: Home
    pieces: tuple[Buffer[Any], ...]  # in its home
    weight: mathematics.Operand  # with what is applied while widening
    copied: tuple[Load, ...]  # on into tensor memory: its scales, then its metadata, where it has those
    addends: tuple[Load, ...] = ()  # into the same buffer
    factors: tuple[Load, ...] = ()  # those of the weight's that come in the stage
    ends_within: int = 0  # if K may end inside a factor's block: a power of two that divides K

    @property
    def is_rewritten(self) -> bool:
        return self.home in (Home.SHARED, Home.TMEM_STORED)

    @property
    def blocks(self) -> Load | None:
        """Its metadata, or else its scales."""
        return self.copied[-1] if self.copied else None


def ends_with_a_step(problem: Problem, layouts: Iterable[SharedLayout]) -> bool:
    """Where every line runs across K, steps can start anywhere. The last then ends where the bounds do."""
    return bool(problem.exact_bounds) and all(layout.transposed for layout in layouts)


def _is_in_words(scales: Read, tensor: GlobalTensor) -> bool:
    """Whether each four of a row's scales are one aligned word."""
    along = [axis for axis, index in enumerate(scales.indices) if Axis.K in index.axes]
    if along != [tensor.adjacent] or tensor.declared.blocked:
        return False
    column = scales.indices[along[0]]
    return (
        isinstance(column, Coordinate) and (column.times, column.plus) == (1, 0) and tensor.alignment(4) == 4
    )


class OperandPlanner:
    def __init__(
        self,
        problem: Problem,
        tensors: Mapping[str, GlobalTensor],
        target: Target,
        mma: MmaConfig,
        geometry: Geometry,
        schedule: Schedule,
    ) -> None:
        assert schedule.cluster
        self.problem, self.tensors, self.target, self.mma = problem, tensors, target, mma
        self.geometry, self.schedule = geometry, schedule
        self.cluster = tile.Cluster(*schedule.cluster, geometry.cta_group)
        self._lines_left = 32 * tile.WARPGROUP

    def plan(self) -> tuple[Operand, ...]:
        """Each A, and then B by product and by part."""
        geometry, width = self.geometry, self.geometry.instruction_n
        slabs = [(operand, part * width) for operand in self.problem.b for part in range(geometry.parts)]
        operands = [
            self._operand(
                f"a{number}" if self.problem.more_a else "a", a, self.mma.a, Side.ROWS, 0, geometry.rows
            )
            for number, a in enumerate((self.problem.a, *self.problem.more_a))
        ]
        for number, (operand, first) in enumerate(slabs):
            name = f"b{number}" if len(slabs) > 1 else "b"
            operands.append(
                self._operand(name, operand, self.mma.b, Side.COLUMNS, first, width // geometry.cta_group)
            )
        only_starts = ends_with_a_step(self.problem, (operand.load.buffer.layout for operand in operands))
        return tuple(self._routed(operand, only_starts) for operand in operands)

    def _shifted(self, read: Read, side: Side, segment: int = 0) -> Matrix:
        matrix, axes = self._matrix(read, side, segment=segment), (AXES[side], Axis.K)
        return with_shifts(with_wraps(matrix, read, axes), read, axes)

    def _matrix(self, read: Read, side: Side, block: int = 1, segment: int = 0) -> Matrix:
        depth = self.problem.depths[segment]
        columns = (
            Size(depth.dim, depth.times, depth.over * block)
            if depth.dim
            else Size(None, -(-depth.times // block))
        )
        sizes = self.problem.sizes[AXES[side]], columns
        return matrix_of(self.tensors[read.tensor.name], read, (AXES[side], Axis.K), sizes)

    def _has_runs(self, side: Side) -> bool:
        """A run starts at any row."""
        return bool(self.problem.run and self.problem.run.axis is AXES[side])

    def _operand(
        self,
        name: str,
        operand: mathematics.Operand,
        type: OperandType,
        side: Side,
        first: int,
        rows: int,
        segment: int = 0,
    ) -> Operand:
        """As threads could load it. `_routed` finds the fastest way."""
        read, swizzle = operand.read, self.schedule.swizzle or 128
        matrix = self._shifted(read, side, segment)
        stored, kept, slot_bits = (
            read.tensor.format,
            type.conversion is Conversion.KEEP,
            self.mma.kind.slot_bits,
        )
        depth = self.geometry.k // (2 if read.tensor.sparse else 1)
        aligned = stored.bits >= 8 and rows * stored.bits % 128 == 0 and not self._has_runs(side)
        transposed = aligned and matrix.adjacent is Side.ROWS and not read.tensor.sparse
        home = self._home(type, side, transposed)

        def layout(format: tile.Format, bits: int) -> SharedLayout:
            return SharedLayout.of(format, rows, depth, transposed=transposed, swizzle=swizzle, bits=bits)

        if home is Home.STAGE:
            transposed = transposed and tile.reads_transposed(self.target, layout(stored, slot_bits))
        if self.mma.sparse and side is Side.COLUMNS and not transposed and swizzle < 2 * K_BYTES:
            cause = f"a sparse instruction reads {2 * K_BYTES} bytes of each row of B"
            raise Refusal("swizzle", "a sparse product cannot have `swizzle = 32`", cause, swizzle="")
        loaded = fed = layout(stored if kept else type.format, slot_bits)
        if home is Home.STAGE:
            loaded = tile.as_operand(fed)
        elif not kept:  # 6-bit elements, and too few 4-bit ones to fill 16 bytes, get a byte each
            spread = stored.bits < 8 and (stored.bits == 6 or depth * stored.bits % 128 > 0)
            loaded = replace(layout(stored, 8 if spread else stored.bits), spread=spread)
        buffer, half_rows = Buffer(name, loaded), rows if side is Side.COLUMNS else 0
        load = Load(buffer, read, matrix, tile.Elements(), side, first, half_rows, segment=segment)
        own: Any = fed
        if home in (Home.TMEM_STORED, Home.TMEM_COPIED):
            own = TmemLayout.operand(
                fed.format, rows, depth, paired=self.geometry.cta_group == 2, bits=slot_bits
            )
        names = [f"{name}_piece{n}" for n in range(type.pieces)] if type.pieces > 1 else [name]
        pieces = (buffer,) if home is Home.STAGE else tuple(Buffer(each, own) for each in names)
        weight = operand if type.is_scaled else mathematics.Operand(read, zero=operand.zero)
        staged = (self._staged(load, name, x) for name, x in weight.factors.items() if isinstance(x, Read))
        factors, blocks = tuple(filter(None, staged)), tuple(self._blocks(load, operand))
        return Operand(load, type, home, pieces, weight, blocks, (), factors, self._ends_within(weight))

    def _staged(self, weight: Load, name: str, read: Read) -> Load | None:
        """A weight's factor, if each step has whole blocks or lies in one. Threads read any other."""
        block, k, format, side = block_along_k(read), self.geometry.k, read.tensor.format, weight.side
        count, rows = max(k // max(block, 1), 1), weight.buffer.layout.rows
        if block < LEAST_BLOCK or not (block % k == 0 or (k.bit_count() == 1 and k % block == 0)):
            return None
        columns = [replace(x, over=1) if Axis.K in x.axes else x for x in read.indices]  # type: ignore[call-arg]
        matrix = self._matrix(replace(read, indices=tuple(columns)), side, block)
        matrix, bits = with_shifts(matrix, read, (AXES[side], Axis.K)), max(format.bits, 8)
        transposed = (
            matrix.adjacent is Side.ROWS and rows * format.bits % 128 == 0 and not self._has_runs(side)
        )
        transposed &= format.bits >= 8
        # TMA moves lines of 16 bytes, and swizzles eight of them. Threads move words.
        for least in (8, 1) if transposed else (128 // bits, 32 // bits):
            layout = SharedLayout.of(format, rows, max(count, least), transposed=transposed, bits=bits)
            layout = replace(layout, spread=format.bits < 8)
            via = tile.plan_load(matrix, layout, until=least * bits < 128 and least < 8)
            if isinstance(via, tile.Tma):
                break
        buffer = Buffer(f"{weight.buffer.name}_{name}", layout)
        return replace(weight, buffer=buffer, read=read, matrix=matrix, via=via, block=block)

    def _ends_within(self, weight: mathematics.Operand) -> int:
        """The zeros past the end of K must not meet an infinite scale, which would make NaN of them."""
        blocks = [
            block_along_k(factor) or self.geometry.k for factor in (weight.scale, weight.offset) if factor
        ]
        if not blocks:
            return 0
        most = tile.power_dividing(max(blocks), _MOST_DIVISOR)
        divisor = self.tensors[weight.read.tensor.name].arguments.divisor(self.problem.sizes[Axis.K], most)
        return divisor if any(divisor % block for block in blocks) else 0

    def _home(self, type: OperandType, side: Side, transposed: bool) -> Home:
        source = self.schedule.a_source if side is Side.ROWS else "smem"
        kept = type.conversion is Conversion.KEEP
        if source == "smem":
            return Home.STAGE if kept else Home.SHARED
        if (source == "tmem") != self.target.has_tmem:
            cause = "A comes from `tmem` on Blackwell, from `registers` on Hopper, and from `smem` on both"
            raise Refusal("target-lacks", f"{self.target} cannot take A from {source}", cause, a_source="")
        if source == "registers":
            return Home.REGISTERS
        if kept and self.geometry.rows == 128 and not transposed:
            return Home.TMEM_COPIED
        if type.format.bits < 8:
            raise Refusal(
                "a-source",
                f"an {type.format} A reaches tensor memory only with 128 rows to a CTA",
                "it takes `tcgen05.cp` to unpack it",
                a_source="",
                tile=f"{self.geometry.rows} rows to a CTA",
            )
        return Home.TMEM_STORED

    def _routed(self, operand: Operand, only_starts: bool) -> Operand:
        """With its addends' loads, and a transport for each load."""
        addends = (self._addend(operand, number + 1) for number in range(len(self.problem.addends)))
        first, *others = (self._carried(load, operand.type, only_starts) for load in (operand.load, *addends))
        is_shared = any(isinstance(load.via, tile.Tma) and load.via.multicast for load in (first, *others))
        buffer = replace(first.buffer, multicast=first.side if is_shared else None)
        return replace(
            operand,
            load=replace(first, buffer=buffer),
            pieces=(buffer,) if operand.home is Home.STAGE else operand.pieces,
            addends=tuple(replace(load, host=buffer) for load in others),
        )

    def _addend(self, operand: Operand, segment: int) -> Load:
        """It has its own layout if only the tensor cores read it, and else the first product's."""
        first, layout = operand.load, operand.load.buffer.layout
        name, read = (
            f"{first.buffer.name}_addend{segment}",
            self.problem.operands_along(AXES[first.side])[segment],
        )
        own = self._operand(name, read, operand.type, first.side, first.first_row, layout.rows, segment)
        if operand.home is own.home is Home.STAGE and own.load.buffer.layout.alignment <= layout.alignment:
            return own.load
        return replace(own.load, buffer=Buffer(name, layout))

    def _carried(self, load: Load, type: OperandType, only_starts: bool) -> Load:
        read, exact, layout = load.read, self.problem.exact_bounds, load.buffer.layout
        # Rounding on the way in would also round what a reduction along K reads.
        rounds = type.format is TF32 and not any(r.over is Axis.K for r in self.problem.reductions)
        if (layout.transposed or not exact) and (gather := self._gather(load, rounds)):
            return replace(load, via=gather)
        # Threads that load a step write every line, and a pair's leader expects the same bytes for both CTAs.
        is_partial = bool(exact) or self._overruns(load.matrix)
        is_cut = self.schedule.edge == "cut" and self.geometry.cta_group == 1
        cuts = is_cut and not (is_partial or self._has_runs(load.side))
        plan = partial(
            tile.plan_load,
            load.matrix,
            layout,
            sharers=self.cluster.sharers(load.side),
            edge="cut" if cuts else "skip",
            rounds=rounds,
            l2_promotion=self.schedule.promotion_bytes,
        )
        if only_starts and isinstance(via := plan(since=True), tile.Tma):
            return replace(load, via=via)
        via = plan()
        if read.tensor.sparse and not isinstance(via, tile.Tma):
            raise ArgumentError(
                f"the values of `{read.tensor.name}` are not in contiguous rows aligned to 16 bytes",
                fix="pass what `bwgen.formats.compress` returns",
            )
        needs_threads = isinstance(via, tile.Tma) and is_partial
        return replace(load, via=via, partial_via=plan(until=True) if needs_threads else None)

    def _gather(self, load: Load, rounds: bool) -> tile.Gather | None:
        """A warp holds its lines' indices for all of a tile, and has registers for those of 32."""
        layout = load.buffer.layout
        if self.schedule.gather == "threads" or not self.target.has_tmem or layout.lines > self._lines_left:
            return None
        gather = tile.plan_gather(load.matrix, layout, tile.WARPGROUP, rounds, self.schedule.promotion_bytes)
        self._lines_left -= layout.lines * bool(gather)
        return gather

    def _overruns(self, matrix: Matrix) -> bool:
        """Whether TMA would fill the last step with what follows K in the tensor."""
        walk, k = matrix.walks[Side.COLUMNS], self.geometry.k
        if not walk.shifted or (walk.size.dim is None and walk.size.times % k == 0):
            return False
        return matrix.tensor.arguments.divisor(walk.size, tile.power_dividing(k, _MOST_DIVISOR)) < k

    def _blocks(self, load: Load, operand: mathematics.Operand) -> Iterator[Load]:
        geometry, side, promotion = self.geometry, load.side, self.schedule.promotion_bytes

        def beside(name: str, layout: BlockLayout, read: Read, matrix: Matrix, via: tile.Transport) -> Load:
            buffer = Buffer(f"{load.buffer.name}_{name}", layout)
            return Load(buffer, read, matrix, via, side, load.first_row, 0, layout.block or 1)

        if self.mma.hardware_scale and (read := operand.scale):
            # Each CTA of a pair holds half of B, but the scales of all of it.
            (format, block), rows = self.mma.hardware_scale, (geometry.rows, geometry.instruction_n)[side]
            layout = BlockLayout.scales(
                format, rows, geometry.k, block, folded=self._folds and side is Side.COLUMNS
            )
            layout = replace(layout, repeats=gcd(operand.block // block, geometry.k // block))
            matrix = self._matrix(read, side, block)
            via: tile.Transport = tile.Elements()
            if operand.block == block and self._is_in_whole_blocks(read, matrix, side):
                paired = side is Side.COLUMNS and geometry.cta_group == 2
                via = tile.plan_block_load(matrix.tensor, layout, promotion, paired)
            if (
                operand.block == block
                and isinstance(via, tile.Elements)
                and _is_in_words(read, matrix.tensor)
            ):
                via = tile.CpAsync(4)
            yield beside("scales", layout, read, matrix, via)
        if load.read.tensor.sparse:
            depth, matrix = METADATA_DEPTH[self.mma.kind.name], self._matrix(load.read, side)
            if 4 * depth % geometry.k:
                message = f"the K of a sparse tile must divide {4 * depth}, and {geometry.k} does not"
                raise Refusal("tile-shape", message, f"metadata travels in images {depth} deep", tile="")
            layout = BlockLayout.metadata(geometry.k, depth)
            yield beside(
                "metadata", layout, load.read, matrix, tile.plan_block_load(matrix.tensor, layout, promotion)
            )

    @property
    def _folds(self) -> bool:
        return self.geometry.cta_group == 2 and self.geometry.rows == 64

    def _is_in_whole_blocks(self, read: Read, matrix: Matrix, side: Side) -> bool:
        rank, rows = len(read.indices), matrix.walks[0]
        if (rows.axis, rows.times, rows.plus, len(matrix.outer)) != (rank - 2, 1, 0, rank - 2):
            return False
        column = read.indices[-1]
        plain = isinstance(column, Coordinate) and (column.times, column.plus) == (1, 0)
        return plain and not self._has_runs(side) and not self._folds

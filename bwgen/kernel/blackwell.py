"""Blackwell's placement: one thread multiplies into a ring in tensor memory, and other warps finish."""

from __future__ import annotations

from contextlib import nullcontext

from bwgen.ir import ops
from bwgen.ir.values import Address, Condition, Int, Reg, at
from bwgen.isa.descriptors import INSTRUCTION_DESCRIPTORS, Swizzle
from bwgen.isa.mma import K_BYTES
from bwgen.kernel.context import Kernel
from bwgen.kernel.epilogue import Finisher
from bwgen.kernel.load import first_row, is_due
from bwgen.kernel.multiply import Issue, Supply, runs
from bwgen.kernel.ring import Ring
from bwgen.kernel.shared import Descriptors
from bwgen.kernel.sums import RegisterSums, Seat, TmemSums
from bwgen.kernel.tiles import Tile
from bwgen.kernel.work import each_tile
from bwgen.plan.memory import Box
from bwgen.plan.operands import Companion, Feed, Place
from bwgen.plan.roles import Step
from bwgen.plan.shared import power_dividing

_A_COLUMNS = K_BYTES // 4  # of tensor memory, that one instruction reads of A
_PROMOTED_COLUMNS = 32  # loaded at once, beside the totals


def multiply(k: Kernel) -> None:
    """Yields one sum for each run of K steps. Without promotion, a tile is a single run."""
    b, promotes = k.b, bool(k.geometry.run_steps)
    with b.when(k.peers.is_leader, "leader"):
        core, sums = _Tcgen05(k), Ring.producer(k, "sums", Step.MULTIPLY)
        with (
            each_tile(k, Step.MULTIPLY) as tile,
            b.elected(),
            nullcontext(0) if promotes else sums.next() as tile_slot,
            tile.steps() as step,
        ):
            slots = core.supply.acquire()
            core.copy_to_tmem(tile, step, slots)
            continues = not promotes and b.named("continues", b.negation(b.equals(step, tile.share.first)))
            for issues in runs(k):
                with sums.next() if promotes else nullcontext(tile_slot) as accumulator:
                    for issue in issues:
                        core.issue(tile, step, slots, accumulator, issue, continues if issue.opens else True)
            core.supply.release(slots)


def epilogue(k: Kernel) -> None:
    seat, sums, lanes = Seat(k), Ring.consumer(k, "sums", Step.EPILOGUE), k.own_lanes("sums")
    finisher = Finisher(k, seat, Step.EPILOGUE)
    with each_tile(k, Step.EPILOGUE) as tile:
        finisher.prepare(tile)
        if k.geometry.run_steps:
            finisher.finish(tile, _promote(k, seat, tile, sums, lanes))
        else:
            _finish_from_tmem(k, seat, tile, sums, lanes, finisher)
    finisher.close()


def _finish_from_tmem(k: Kernel, seat: Seat, tile: Tile, sums: Ring, lanes: Reg, finisher: Finisher) -> None:
    slot, holds = sums.acquire(), k.b.variable("holds_sums", True)

    def release() -> None:
        sums.release(slot)
        k.b.assign(holds, False)

    finisher.finish(tile, TmemSums(k, seat, lanes + slot * k.plan.accumulator_columns, release))
    if not finisher.reads_every_tile:
        with k.b.when(holds, "unread"):  # the warp lies outside the result, or another finishes its sums
            sums.release(slot)


def _promote(k: Kernel, seat: Seat, tile: Tile, sums: Ring, lanes: Reg) -> RegisterSums:
    totals, geometry, span = RegisterSums.zeros(k, seat), k.geometry, seat.fragment.span
    columns = power_dividing(span, _PROMOTED_COLUMNS)
    per_stage = geometry.steps // geometry.run_steps
    with (
        k.b.count("run", tile.share.first * per_stage, tile.share.end * per_stage) as run,
        sums.next() as slot,
    ):
        partial = TmemSums(k, seat, lanes + slot * k.plan.accumulator_columns)
        for feed in range(len(k.plan.operands.b)):
            for first in range(0, span, columns):
                factors = totals.factors(tile, run * (geometry.k // per_stage), 0, feed, first, columns)
                totals.promote(0, feed, first, partial.load([feed], first, columns)[0], factors)
    return totals


class _Tcgen05:
    def __init__(self, k: Kernel) -> None:
        self.k, self.b, self.method, self.geometry = k, k.b, k.plan.method, k.geometry
        self.a, self.feeds, self.supply = k.plan.operands.a, k.plan.operands.b, Supply(k, Step.MULTIPLY)
        self.table = INSTRUCTION_DESCRIPTORS[self.method.kind.name]
        self.sums = k.tmem("sums")
        self.blocks = Descriptors(k, "blocks", 16, 128, Swizzle.NONE)
        self.instructions = {
            (feed, step): self._instruction(feed, step)
            for feed in self.feeds
            for step in range(k.geometry.steps)
        }

    def _scale_number(self, step: int) -> int:
        """Of an instruction's first scale, within the stage."""
        assert self.method.hardware_scale
        return step * self.method.k // self.method.hardware_scale[1]

    def _instruction(self, feed: Feed, step: int) -> Reg:
        method, in_shared = self.method, self.a.place in (Place.STAGE, Place.PIECES)
        fields: dict[str, object] = {"d_type": method.sums}
        if method.hardware_scale:
            byte = self._scale_number(step) % 4
            fields = {"scale_type": method.hardware_scale[0], "a_scale_id": byte, "b_scale_id": byte}
        return self.b.descriptor(
            "instruction",
            f"instruction descriptor, kind {method.kind.name}",
            self.table,
            sparse=int(method.sparse),
            a_type=method.a.format,
            b_type=method.b.format,
            a_mn_major=int(in_shared and self.a.tile.transposed),
            b_mn_major=int(feed.tile.transposed),
            n=self.geometry.instruction_n,
            m=self.geometry.m,
            **fields,
        )

    def copy_to_tmem(self, tile: Tile, step: Int, slots: dict[str, Int]) -> None:
        """One thread's copies and MMAs keep their order, so one set of columns serves every stage."""
        k, b, group = self.k, self.b, self.geometry.cta_group
        if self.a.place is Place.TMEM_COPIED:
            unpack = {4: ".b8x16.b4x16_p64", 6: ".b8x16.b6x16_p32"}.get(self.a.format.bits, "")
            shape = "128x256b" + (unpack if self.a.tile.bits == 8 else "")
            for number in range(self.geometry.steps):
                source = self.supply.descriptor(slots, self.a, 0, number)
                b.emit(ops.CopyToTmem(self._a_in_tmem(slots, 0, number), source, shape, group))
        for companion in (feed.companion for feed in k.plan.operands.feeds if feed.companion):
            stream, blocks = companion.stream, companion.stream.blocks
            with b.when(is_due(k, tile, stream, step), stream.name):
                for number in range(blocks.row_blocks * blocks.groups):
                    # The blocks of one group along K must be neighbours, though they are not in the stage.
                    row_block, depth = divmod(number, blocks.groups)
                    column = k.tmem("copies") + companion.column + 4 * (depth * blocks.row_blocks + row_block)
                    offset = stream.offset + number * blocks.block_bytes
                    source = self.blocks.at(self.supply.start(slots, "operands"), offset)
                    b.emit(ops.CopyToTmem(at(column), source, blocks.copy_shape, group))

    def _a_in_tmem(self, slots: dict[str, Int], piece: int, step: int) -> Address:
        column = self.a.offsets[piece] + step * _A_COLUMNS
        if self.a.place is Place.TMEM_COPIED:
            return at(self.k.tmem("copies") + column)
        return at(self.k.tmem("pieces") + slots["pieces"] * self.k.plan.operands.piece_columns + column)

    def _scales(self, tile: Tile, companion: Companion | None, step: int) -> Address:
        assert companion
        stream = companion.stream
        column: Int = companion.column + self._scale_number(step) // 4 * 4 * stream.blocks.row_blocks
        if isinstance(stream.transport, Box) and stream.blocks.rows % 128:  # TMA brought whole blocks
            column += first_row(self.k, tile, stream) % 128 // 32
        return at(self.k.tmem("copies") + column)

    def _metadata(self, step: Int, number: int) -> tuple[Address, Int]:
        """Its address, which is even, and the selector. An instruction reads one column, or two if 8-bit."""
        assert self.a.companion
        column = step % self.a.companion.stream.cadence * self.geometry.steps + number
        if self.method.kind.slot_bits == 8:
            column *= 2
        odd = column % 2 if self.geometry.steps % 2 else number % 2 * (self.method.kind.slot_bits > 8)
        return at(self.k.tmem("copies") + self.a.companion.column + (column - odd)), odd

    def issue(
        self,
        tile: Tile,
        step: Int,
        slots: dict[str, Int],
        accumulator: Int,
        issue: Issue,
        accumulate: Condition,
    ) -> None:
        k, method, scale = self.k, self.method, self.method.hardware_scale
        a: Reg | Address
        if self.a.place in (Place.STAGE, Place.PIECES):
            a = self.supply.descriptor(slots, self.a, issue.a_piece, issue.step)
        else:
            a = self._a_in_tmem(slots, issue.a_piece, issue.step)
        metadata, selector = self._metadata(step, issue.step) if method.sparse else (None, 0)
        for number, feed in enumerate(self.feeds):
            instruction = self.instructions[feed, issue.step]
            if method.sparse:
                instruction |= selector << self.table.fields["selector"].low
            self.b.emit(
                ops.Mma(
                    self.geometry.cta_group,
                    method.kind.name,
                    at(
                        self.sums
                        + accumulator * k.plan.accumulator_columns
                        + number * self.geometry.tmem_columns
                    ),
                    a,
                    self.supply.descriptor(slots, feed, issue.b_piece, issue.step),
                    instruction,
                    self.b.held(accumulate),
                    metadata,
                    tuple(self._scales(tile, each.companion, issue.step) for each in (self.a, feed))
                    if scale
                    else (),
                    scale[1] if scale else 0,
                    issue.rescale,
                )
            )

"""A stage as the tensor cores see it: where each operand is, and the order of its MMAs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from math import gcd
from typing import Any

from bwgen import tile
from bwgen.kernels.gemm.convert import WIDENED_TOGETHER, Converter
from bwgen.kernels.gemm.mma_config import Conversion
from bwgen.kernels.gemm.operands import Home, Operand
from bwgen.kernels.gemm.plan import Plan
from bwgen.tile import Accumulator, BlockTile, Condition, Int, Pipeline, RegisterTile, Slot, Work


@dataclass(frozen=True)
class Batch:
    """MMAs that are waited for together. Their accumulator has just these rows and pairs of operands."""

    k_blocks: range
    rows: range
    operands: range
    is_last: bool = False


def batches_of(plan: Plan, share: int = 0) -> list[Batch]:
    """Promotion on Hopper has registers for the result of only one instruction."""
    geometry, narrow = plan.geometry, plan.geometry.promote_every and not plan.target.has_tmem
    own = geometry.k_blocks // geometry.inner_split
    k_blocks = _cut(own, plan.batch_blocks, share * own)
    rows = _cut(geometry.rows, geometry.pass_rows if narrow else geometry.rows)
    operands = _cut(len(plan.pairs), 1 if narrow else len(plan.pairs))
    *others, last = (Batch(*each) for each in product(k_blocks, rows, operands))
    return [*others, replace(last, is_last=True)]


def _cut(whole: int, size: int, start: int = 0) -> list[range]:
    return [range(first, first + size) for first in range(start, start + whole, size)]


@dataclass(frozen=True)
class Sources:
    """Where a role takes operands: the stages, what threads have rewritten, and tensor memory's copies."""

    operands: Pipeline | None
    converted: Pipeline | None
    copies: Slot | None

    @contextmanager
    def consume(self, plan: Plan, work: Work, step: Int, segment: int) -> Iterator[Stage]:
        with ExitStack() as held:
            pipelines = self.operands, self.converted
            slots = [
                pipeline and held.enter_context(pipeline.consume(overlap=True)) for pipeline in pipelines
            ]
            yield Stage(plan, work, step, segment, slots[0], slots[1], self.copies)

    def skip(self, steps: Int) -> None:
        for pipeline in filter(None, (self.operands, self.converted)):
            pipeline.skip(steps)


class Stage:
    def __init__(
        self, plan: Plan, work: Work, step: Int, segment: int, loaded: Any, converted: Any, copies: Any
    ) -> None:
        """One thread's copies and MMAs keep their order, so one set of columns serves every stage."""
        self.plan, self.work, self.step, self._loaded, self._copies = plan, work, step, loaded, copies
        self._segment = segment
        self._slots = {
            Home.STAGE: loaded,
            Home.SHARED: converted,
            Home.TMEM_STORED: converted,
            Home.TMEM_COPIED: copies,
        }
        self._fragments: dict[tuple[str, range, range], dict[int, list[RegisterTile]]] = {}
        self._parts: dict[tuple[str, range], Iterator[tuple[int, RegisterTile]]] = {}
        self._converters = {
            a.load.buffer.name: Converter(plan, a, work, step, loaded) for a in plan.along(tile.ROWS)
        }
        for operand in plan.operands:
            if operand.home is Home.TMEM_COPIED:
                tile.copy_to_tmem(copies[operand.pieces[0]], loaded[operand.load.buffer])
            for blocks in operand.copied:
                with tile.when(blocks.is_due(work, step), blocks.buffer.name):
                    tile.copy_to_tmem(copies[blocks.in_tmem], loaded[blocks.buffer])

    def release(self) -> None:
        for slot in filter(None, (self._loaded, self._slots[Home.SHARED])):
            slot.release()

    def multiply(self, batch: Batch, accumulator: Accumulator, accumulate: Condition) -> None:
        """Orders of magnitude are the outer loop, so that small products meet before large ones come."""
        plan, mma = self.plan, self.plan.mma
        operands = [plan.pairs[number] for number in batch.operands[: 1 if plan.joined else None]]
        width = accumulator.shape[1] // len(operands)
        parts = [accumulator[:, n * width : (n + 1) * width] for n in range(len(operands))]
        every_a = [self._a(a, batch) for a, _ in operands]
        metadata = self._copies[plan.a.copied[-1].in_tmem].for_step(self.step) if mma.sparse else None
        with tile.mma_group():
            for order, pairs in enumerate(mma.orders):
                for term, (block, (a_piece, b_piece)) in enumerate(product(batch.k_blocks, pairs)):
                    for part, a, pair in zip(parts, every_a, operands, strict=True):
                        tile.mma(
                            part,
                            a[block][a_piece],
                            self._b(pair[1], b_piece)[:, block * mma.k : (block + 1) * mma.k],
                            accumulate=order > 0 or term > 0 or accumulate,
                            scales=(self._scales(pair[0]), self._scales(pair[1]))
                            if mma.hardware_scale
                            else None,
                            metadata=metadata,
                            rescale=mma.gain if order and not term else 0,
                        )
        if plan.widens_in_registers and not batch.is_last:
            tile.mma_wait(but=1)  # which frees the registers of the batch before

    def _a(self, a: Operand, batch: Batch) -> dict[int, list[Any]]:
        """Its pieces, for each instruction along K."""
        depth, rows = self.plan.mma.kind.k, slice(batch.rows.start, batch.rows.stop)
        columns = {block: slice(block * depth, (block + 1) * depth) for block in batch.k_blocks}
        if a.home is not Home.REGISTERS:
            return {
                block: [self._piece(a, piece)[rows, cut] for piece in range(len(a.pieces))]
                for block, cut in columns.items()
            }
        if (key := (a.load.buffer.name, batch.k_blocks, batch.rows)) not in self._fragments:
            converter, self._fragments[key] = self._converters[a.load.buffer.name], {}
            widens = a.type.conversion is Conversion.WIDEN
            count = gcd(len(columns), WIDENED_TOGETHER // depth) if widens else 1

            def layout_of(width: int) -> tile.Layout:
                return tile.fragment_layout(len(batch.rows), width, a.type.format)

            parts = self._parts.setdefault(
                (key[0], batch.rows),
                converter.parts(batch.rows, layout_of, count * depth, batch.k_blocks.start * depth),
            )
            for first in batch.k_blocks[::count]:
                pieces = (
                    [next(parts)[1]] if widens else converter.pieces((rows, columns[first]), layout_of(depth))
                )
                for n in range(count):
                    self._fragments[key][first + n] = [x[:, n * depth : (n + 1) * depth] for x in pieces]
        return self._fragments[key]

    def _piece(self, operand: Operand, piece: int) -> Any:
        if self._segment and operand.home is Home.STAGE:
            return operand.addends[self._segment - 1].tile_in(self._loaded)
        return self._slots[operand.home][operand.pieces[piece]]

    def _b(self, operand: Operand, piece: int) -> tile.SharedTile:
        own: tile.SharedTile = self._piece(operand, piece)
        return (
            own.alias(replace(own.layout, rows=own.layout.rows * len(self.plan.b)))
            if self.plan.joined
            else own
        )

    def _scales(self, operand: Operand) -> BlockTile:
        load = operand.copied[0]
        scales: BlockTile = self._copies[load.in_tmem]
        return scales.from_row(load.row(self.work)) if isinstance(load.via, tile.Tma) else scales

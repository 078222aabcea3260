"""Threads make of an operand in its stage what the tensor cores take: widened and scaled, or in pieces."""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd
from typing import Any

from bwgen import tile
from bwgen.fuse.problem import LEAST_BLOCK, Axis, Expr, Number, Read, block_along_k
from bwgen.kernels.gemm.mma_config import Conversion
from bwgen.kernels.gemm.operands import AXES, Home, Load, Operand
from bwgen.kernels.gemm.plan import Plan
from bwgen.tile import Int, Layout, RegisterTile, SharedTile

WIDENED_TOGETHER = 64  # columns


class Converter:
    """Of one operand in one stage."""

    def __init__(self, plan: Plan, operand: Operand, work: tile.Work, step: Int, stage: tile.Slot) -> None:
        self.plan, self.operand, self.work, self.step, self.stage = plan, operand, work, step, stage
        self._loaded: dict[tuple[object, ...], RegisterTile] = {}

    def pieces(self, cut: tuple[slice, slice], layout: Layout) -> list[RegisterTile]:
        """Each piece is what the ones before left over. The subtraction is exact."""
        type, source = self.operand.type, self.stage[self.operand.load.buffer][cut]
        if type.conversion is Conversion.WIDEN:
            return [self._widened(source, layout)]
        loaded = source.load(layout)
        if type.conversion is Conversion.KEEP:
            return [loaded.to(loaded.format)]
        values = loaded.to(tile.F32)
        pieces = [values.to(type.format)]
        while len(pieces) < type.pieces:
            if gain := self.plan.mma.gain:
                values = tile.packed_multiply(
                    tile.packed_fma(pieces[-1].to(tile.F32), -1.0, values), 2.0**gain
                )
            else:
                values = values - pieces[-1]
            pieces.append(values.to(type.format))
        return pieces

    def _widened(self, source: SharedTile, layout: Layout) -> RegisterTile:
        operand, weight = self.operand, self.operand.weight
        factors: dict[str, Any] = {
            name: self._factor(factor, source, layout) for name, factor in weight.factors.items()
        }
        if operand.ends_within:
            coarse, span = _coarsened(layout, operand.ends_within)
            left = self.plan.size(Axis.K) - self.step * self.plan.geometry.k - source.corner[1]
            inside = [column * span < left for _, column in tile.coordinates(coarse)]
            factors["where"] = RegisterTile.of(coarse, inside)
        table = self.plan.tensors[weight.table.name] if weight.table else None
        format = operand.type.format
        return tile.widened(source, layout, format, table=table, subtracts=weight.subtracts, **factors)

    def _factor(self, factor: Expr, source: SharedTile, layout: Layout) -> RegisterTile | float:
        if isinstance(factor, Number):
            return factor.value
        assert isinstance(factor, Read)
        if load := next((load for load in self.operand.factors if load.read is factor), None):
            return self._staged(load, source, layout)
        k, (row, column) = self.plan.geometry.k, source.corner
        coarse, span = _coarsened(layout, gcd(block_along_k(factor), k))
        cells = [(top, self.step * k + column + left * span) for top, left in tile.coordinates(coarse, row)]
        return _read(self.plan, self.operand, self.work, factor, coarse, cells)

    def _staged(self, load: Load, source: SharedTile, layout: Layout) -> RegisterTile:
        """Its buffer may hold the factors of several steps."""
        (row, column), k, width = source.corner, self.plan.geometry.k, load.buffer.layout.columns
        coarse, _ = _coarsened(layout, load.block)
        own = 0 if load.block >= k else column // load.block
        first = own if k // load.block == width else self.step * k // load.block % width + own
        (rows, columns), key = coarse.shape, (load.buffer, row, own, coarse)
        if key not in self._loaded or not layout.lanes:
            self._loaded[key] = self.stage[load.buffer][row : row + rows, first : first + columns].load(
                coarse
            )
        return self._loaded[key]


def _coarsened(layout: Layout, block: int) -> tuple[Layout, int]:
    """For a factor of each block of columns, and the columns of the layout that must share one."""
    span = gcd(block, layout.shape[1])
    span = 1 if span % LEAST_BLOCK else span
    return layout.coarsened(span), span


def _read(
    plan: Plan, operand: Operand, work: tile.Work, factor: Read, layout: Layout, cells: list[tuple[Int, Int]]
) -> RegisterTile:
    """From global memory. It goes back to its own type, which says whether it can be applied to pairs."""
    origin, load, format = plan.origin(work), operand.load, factor.tensor.format
    places = ({AXES[load.side]: load.row(work) + row, Axis.K: depth} for row, depth in cells)
    values = RegisterTile.of(layout, [origin.at(place).value(factor) for place in places])
    return values.to(format) if format.bits == 16 or not format.is_float else values


def read_ahead(plan: Plan, work: tile.Work, operand: Operand, layout: Layout) -> None:
    """The factors of whole rows, once for a tile. Asking for them again in a step gives these registers."""
    rows = layout.coarsened(layout.shape[1])
    for factor in operand.weight.factors.values():
        if isinstance(factor, Read) and not block_along_k(factor):
            _read(plan, operand, work, factor, rows, tile.coordinates(rows))


def rewrite(
    plan: Plan, scheduler: tile.Scheduler, operands: tile.Pipeline, converted: tile.Pipeline | None
) -> None:
    assert converted
    rewritten = [operand for operand in plan.operands if operand.is_rewritten]
    for work in scheduler:
        for operand in (each for each in rewritten if each.home is Home.TMEM_STORED and each.weight.factors):
            read_ahead(plan, work, operand, operand.pieces[0].layout.spread(True, plan.converting_warps))
        for step in work.steps:
            with operands.consume() as stage, converted.produce() as slot:
                for operand in rewritten:
                    homes = [slot[piece] for piece in operand.pieces]
                    tile.comment(f"{operand.load.buffer.name}, {operand.type.conversion.value}")
                    converter, is_shared = (
                        Converter(plan, operand, work, step, stage),
                        operand.home is Home.SHARED,
                    )
                    for cut, layout in _chunks(plan, homes[0]) if is_shared else _blocks(plan, homes[0]):
                        for home, piece in zip(homes, converter.pieces(cut, layout), strict=True):
                            home[cut].store(piece)


def _blocks(plan: Plan, home: tile.TmemTile) -> Iterator[tuple[tuple[slice, slice], Layout]]:
    """What one instruction reads, or a few if they are widened, with a row to each thread."""
    widens = plan.mma.a.conversion is Conversion.WIDEN
    width = gcd(home.shape[1], WIDENED_TOGETHER) if widens else plan.mma.kind.k
    for first in range(0, home.shape[1], width):
        cut = slice(None), slice(first, first + width)
        yield cut, home[cut].by_row()


def _chunks(plan: Plan, home: SharedTile) -> Iterator[tuple[tuple[slice, slice], Layout]]:
    """Neighbouring threads take 16 bytes of neighbouring lines, which the swizzle puts in different banks."""
    member, lines, chunks = tile.thread_index(), home.layout.lines, home.layout.line_bytes // 16
    threads = 32 * plan.converting_warps
    count, abreast = 128 // home.layout.bits, threads // lines if threads % lines == 0 else 1
    for first_line in range(0, lines, threads):
        line = member % lines if abreast > 1 else member + first_line
        with tile.when(abreast > 1 or first_line + threads <= lines or line < lines, "has_line"):
            for first in range(0, chunks, abreast):
                chunk = member // lines + first if abreast > 1 else first
                with tile.when(first + abreast <= chunks or chunk < chunks, "has_chunk"):
                    across, along = slice(line, line + 1), slice(chunk * count, chunk * count + count)
                    yield (
                        (along, across) if home.layout.transposed else (across, along),
                        Layout.vector(count, home.layout.along),
                    )

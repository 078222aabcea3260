"""Threads make of an operand in its stage what the tensor cores take: widened and scaled, or in pieces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd

from bwgen import tile
from bwgen.fuse.problem import Axis
from bwgen.kernels.gemm.mma_config import Conversion
from bwgen.kernels.gemm.operands import AXES, Home, Operand
from bwgen.kernels.gemm.plan import Plan
from bwgen.tile import Int, Layout, Reg, RegisterTile, SharedTile

_THREADS = 32 * tile.WARPGROUP


class Converter:
    def __init__(self, plan: Plan, operand: Operand, work: tile.Work, step: Int, spread: int) -> None:
        """Threads' columns differ only within an aligned `spread` of them."""
        self.plan, self.operand, self.work, self.step, self.spread = plan, operand, work, step, spread

    def cases(self) -> Iterator[bool]:
        """Zeros past the end of K times an infinite scale are NaN, so that step has code of its own."""
        whole = not self.operand.scale or self.step < self.plan.size(Axis.K) // self.plan.geometry.k
        with tile.when(whole, "whole_step"):
            yield False
        if whole is not True:
            with tile.when(tile.is_not(whole), "last_step"):
                yield True

    def in_registers(self, sources: Sequence[SharedTile], layout: Layout) -> list[list[RegisterTile]]:
        if not self.operand.scale:
            return [self.pieces(source, layout, False) for source in sources]
        fragments = [tile.full(layout, None, self.operand.type.format, "fragment") for _ in sources]
        for is_last in self.cases():
            for fragment, source in zip(fragments, sources, strict=True):
                fragment.set(*self.pieces(source, layout, is_last))
        return [[fragment] for fragment in fragments]

    def pieces(self, source: SharedTile, layout: Layout, is_last: bool) -> list[RegisterTile]:
        """Each piece is what the ones before left over. The subtraction is exact."""
        type, loaded = self.operand.type, source.load(layout)
        if type.conversion is Conversion.KEEP:
            return [loaded.to(loaded.format)]
        values = loaded.to(tile.F32)
        if self.operand.scale:
            cells = tile.coordinates(layout, *source.corner)
            values = values * RegisterTile.of(
                layout, [self._scale(*cell, layout.adjacent(tile.COLUMNS)) for cell in cells]
            )
            if is_last:
                left = self.plan.size(Axis.K) - self.step * self.plan.geometry.k
                values = tile.where(
                    RegisterTile.of(layout, [column < left for _, column in cells]), values, 0.0
                )
        pieces = [values.to(type.format)]
        while len(pieces) < type.pieces:
            values = values - pieces[-1]
            values = values * 2.0**self.plan.mma.gain if self.plan.mma.gain else values
            pieces.append(values.to(type.format))
        return pieces

    def _scale(self, row: Int, column: Int, vector: int) -> Reg:
        """Columns that must share a scale ask for the same one, so that it is loaded once."""
        load, depth, (moving, fixed) = self.operand.load, self.plan.geometry.k, tile.split(column)
        assert self.operand.scale
        shared = gcd(self.operand.block, depth)
        if shared % self.spread == 0:
            moving = 0
        elif isinstance(moving, Reg):
            shared = gcd(shared, vector)
        places = {
            AXES[load.side]: load.row(self.work) + row,
            Axis.K: self.step * depth + moving + fixed // shared * shared,
        }
        return self.plan.origin(self.work).at(places).value(self.operand.scale)


def rewrite(
    plan: Plan, scheduler: tile.Scheduler, operands: tile.Pipeline, converted: tile.Pipeline | None
) -> None:
    assert converted
    for work in scheduler:
        for step in work.steps:
            with operands.consume() as stage, converted.produce() as slot:
                for operand in (operand for operand in plan.operands if operand.is_rewritten):
                    source, homes = stage[operand.load.buffer], [slot[piece] for piece in operand.pieces]
                    tile.comment(f"{source.place.name}, {operand.type.conversion.value}")
                    converter = Converter(plan, operand, work, step, plan.geometry.k)
                    for is_last in converter.cases():
                        for cut, layout in (
                            _chunks(homes[0]) if operand.home is Home.SHARED else _blocks(plan, homes[0])
                        ):
                            for home, piece in zip(
                                homes, converter.pieces(source[cut], layout, is_last), strict=True
                            ):
                                home[cut].store(piece)


def _blocks(plan: Plan, home: tile.TmemTile) -> Iterator[tuple[tuple[slice, slice], Layout]]:
    """What one instruction reads, with a row to each thread."""
    for first in range(0, home.shape[1], plan.mma.kind.k):
        cut = slice(None), slice(first, first + plan.mma.kind.k)
        yield cut, home[cut].by_row()


def _chunks(home: SharedTile) -> Iterator[tuple[tuple[slice, slice], Layout]]:
    """Neighbouring threads take 16 bytes of neighbouring lines, which the swizzle puts in different banks."""
    member, lines, chunks = tile.thread_index(), home.layout.lines, home.layout.line_bytes // 16
    count, abreast = 128 // home.layout.bits, _THREADS // lines if _THREADS % lines == 0 else 1
    for first_line in range(0, lines, _THREADS):
        line = member % lines if abreast > 1 else member + first_line
        with tile.when(abreast > 1 or first_line + _THREADS <= lines or line < lines, "has_line"):
            for first in range(0, chunks, abreast):
                chunk = member // lines + first if abreast > 1 else first
                with tile.when(first + abreast <= chunks or chunk < chunks, "has_chunk"):
                    across, along = slice(line, line + 1), slice(chunk * count, chunk * count + count)
                    yield (
                        (along, across) if home.layout.transposed else (across, along),
                        Layout.vector(count, home.layout.along),
                    )

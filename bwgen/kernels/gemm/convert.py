"""Threads make of an operand in its stage what the tensor cores take: widened and scaled, or in pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import count
from math import gcd
from typing import Any

from bwgen import tile
from bwgen.fuse.problem import LEAST_BLOCK, Axis, Expr, Number, Read, block_along_k
from bwgen.kernels.gemm.mma_config import Conversion
from bwgen.kernels.gemm.operands import AXES, Home, Load, Operand
from bwgen.kernels.gemm.plan import Plan
from bwgen.tile import Int, Layout, RegisterTile, SharedTile

WIDENED_TOGETHER = 64  # columns
_STORED_TOGETHER = 32  # columns of a warp, which go to tensor memory while it widens the next
_MOST_STRETCH, _MOST_FACTORS = 256, 8  # columns whose factors are loaded at once; of those in a row


class Converter:
    """Of one operand in one stage."""

    def __init__(self, plan: Plan, operand: Operand, work: tile.Work, step: Int, stage: tile.Slot) -> None:
        self.plan, self.operand, self.work, self.step, self.stage = plan, operand, work, step, stage
        self._loaded: dict[tuple[object, ...], RegisterTile] = {}

    def pieces(self, cut: tuple[slice, slice], layout: Layout) -> list[RegisterTile]:
        """Each piece is what the ones before left over. The subtraction is exact."""
        type, source = self.operand.type, self.stage[self.operand.load.buffer][cut]
        if type.conversion is Conversion.WIDEN:
            return [*self._widened(source, layout, layout.shape[1])]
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

    def parts(
        self, rows: range, layout_of: Callable[[int], Layout], columns: int, start: int = 0
    ) -> Iterator[tuple[int, RegisterTile]]:
        """Of a weight, widened so many of each warp's columns at a time, with the first of each."""
        source, width = self.stage[self.operand.load.buffer], _stretch(self.plan, self.operand)
        for first in range(start, source.shape[1], width):
            own = source[rows.start : rows.stop, first : first + width]
            yield from zip(count(first, columns), self._widened(own, layout_of(width), columns))

    def _widened(self, source: SharedTile, layout: Layout, columns: int) -> Iterator[RegisterTile]:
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
        return tile.widened_parts(
            source, layout, format, columns, table=table, subtracts=weight.subtracts, **factors
        )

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
        first = own if k // load.block == width else _place(self.step, k, load.block, width) + own
        (rows, columns), key = coarse.shape, (load.buffer, row, own, coarse)
        if key not in self._loaded or not layout.lanes:
            self._loaded[key] = self.stage[load.buffer][row : row + rows, first : first + columns].load(
                coarse
            )
        return self._loaded[key]


def _place(step: Int, k: int, block: int, width: int) -> Int:
    """Of a step's first factor, in a buffer of that width."""
    if block >= k:
        return step // (block // k) % width
    return step % (width * block // k) * (k // block)


def _stretch(plan: Plan, operand: Operand) -> int:
    """The columns of a weight whose factors a thread loads together, and prepares in pairs."""
    blocks = [block_along_k(factor) for factor in operand.weight.factors.values()]
    finest = gcd(_MOST_STRETCH, operand.ends_within, *blocks)
    return gcd(
        plan.geometry.k // plan.geometry.inner_split,
        _MOST_STRETCH,
        max(_MOST_FACTORS * finest, WIDENED_TOGETHER),
    )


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
            with operands.consume() as stage, ExitStack() as held:
                slot = cache(lambda: held.enter_context(converted.produce()))
                for operand in rewritten:
                    _fill(Converter(plan, operand, work, step, stage), slot)


def _fill(converter: Converter, slot: Callable[[], tile.Slot]) -> None:
    """The slot is taken only once there is something to store, so that it is held for less time."""
    plan, operand, warps = converter.plan, converter.operand, converter.plan.converting_warps
    home = operand.pieces[0].layout

    def by_row(columns: int) -> Layout:
        layout: Layout = replace(home, columns=columns).spread(True, warps)
        return layout

    homes = [slot()[piece] for piece in operand.pieces if operand.home is Home.SHARED]
    tile.comment(f"{operand.load.buffer.name}, {operand.type.conversion.value}")
    if homes:
        for cut, layout in _chunks(plan, homes[0]):
            for own, piece in zip(homes, converter.pieces(cut, layout), strict=True):
                own[cut].store(piece)
    elif operand.type.conversion is Conversion.WIDEN:
        for first, part in converter.parts(range(home.rows), by_row, _STORED_TOGETHER):
            slot()[operand.pieces[0]][:, first : first + part.shape[1]].store(part)
    else:
        width = gcd(home.columns, plan.mma.kind.k * warps // tile.WARPGROUP)
        for cut in ((slice(None), slice(n, n + width)) for n in range(0, home.columns, width)):
            for buffer, piece in zip(operand.pieces, converter.pieces(cut, by_row(width)), strict=True):
                slot()[buffer][cut].store(piece)


def _chunks(plan: Plan, home: SharedTile) -> Iterator[tuple[tuple[slice, slice], Layout]]:
    """Neighbouring threads take 16 bytes of neighbouring lines, which the swizzle puts in different banks."""
    member, lines, chunks = tile.thread_index(), home.layout.lines, home.layout.line_bytes // 16
    threads = 32 * plan.converting_warps
    length, abreast = 128 // home.layout.bits, threads // lines if threads % lines == 0 else 1
    for first_line in range(0, lines, threads):
        line = member % lines if abreast > 1 else member + first_line
        with tile.when(abreast > 1 or first_line + threads <= lines or line < lines, "has_line"):
            for first in range(0, chunks, abreast):
                chunk = member // lines + first if abreast > 1 else first
                with tile.when(first + abreast <= chunks or chunk < chunks, "has_chunk"):
                    across, along = slice(line, line + 1), slice(chunk * length, chunk * length + length)
                    yield (
                        (along, across) if home.layout.transposed else (across, along),
                        Layout.vector(length, home.layout.along),
                    )

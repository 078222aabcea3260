"""Promotion: partial results move from the tensor cores to totals in registers, times their scales."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import gcd

from bwgen import tile
from bwgen.fuse.problem import Axis, Coordinate, Read
from bwgen.kernels.gemm.loop import NOWHERE
from bwgen.kernels.gemm.plan import Plan
from bwgen.tile import F32, I32, Int, RegisterTile, Slice

_TMEM_COLUMNS = 32  # loaded at once, beside the totals
Piece = tuple[Slice, RegisterTile | None]  # with its scales


class Totals:
    def __init__(self, plan: Plan, work: tile.Work) -> None:
        self.plan, self.work = plan, work
        format = I32 if plan.mma.accumulator is I32 and not plan.mma.promoted_blocks else F32
        self.tiles = [tile.full(plan.geometry.layout, 0, format, "total") for _ in plan.problem.products]

    def pieces(self, partial: tile.Accumulator, operand: int, row: int, depth: Int) -> Iterator[Piece]:
        """Of one instruction's result, which has the rows from `row` on, and K from `depth` on."""
        plan, geometry = self.plan, self.plan.geometry
        product, part = divmod(operand, geometry.parts)
        column, span = part * geometry.instruction_n, geometry.warp_columns
        total = self.tiles[product][row : row + partial.shape[0], column : column + geometry.instruction_n]
        scales = [each.scale for each in plan.mma.promoted_scales[product] if each.scale]
        if geometry.promote_every * plan.mma.k < min(geometry.k, max(plan.mma.promoted_blocks, default=0)):
            # What lies past the end of K is zeros, which an infinite scale would make NaN: it reads none.
            depth = tile.choose(depth < plan.size(Axis.K), depth, NOWHERE)
        columns = tile.power_dividing(span, _TMEM_COLUMNS) if plan.target.has_tmem else span
        for piece in tile.slices(partial, total, columns=columns, layout=total.layout):
            corner = self.work.row + piece.row + row, self.work.column + piece.column + column
            yield piece, self._factors(scales, piece.layout, corner, depth) if scales else None

    def add(self, pieces: Iterable[Piece]) -> None:
        for piece, factors in pieces:
            partial, total = piece.load()
            total.add(partial, times=factors)

    def _factors(
        self, scales: list[Read], layout: tile.Layout, corner: tuple[Int, Int], depth: Int
    ) -> RegisterTile:
        """Columns that must share a scale ask for the same one, so that it is loaded once."""
        origin, shared, (left, first) = (
            self.plan.origin(self.work),
            self._columns_sharing(scales),
            tile.split(corner[1]),
        )
        factors = []
        for (row, column), (_, across) in zip(tile.coordinates(layout, *corner), layout.cells, strict=True):
            column = column if shared == 1 else left + (first + across) // shared * shared
            point = origin.at({Axis.M: row, Axis.N: column, Axis.K: depth})
            values = [point.value(scale) for scale in scales]
            factors.append(values[0] * values[1] if values[1:] else values[0])
        return RegisterTile.of(layout, factors)

    def _columns_sharing(self, scales: list[Read]) -> int:
        """How many adjacent columns must have the same scales, if that is whole groups of eight; else 1."""
        run, shared = self.plan.problem.run, self.plan.geometry.warp_columns
        for expr in (expr for scale in scales for expr in scale.walk()):
            if isinstance(expr, Coordinate) and expr.axis is Axis.N:
                is_even = expr.times == 1 and not (run and run.axis is Axis.N)
                shared = gcd(shared, expr.over, expr.plus) if is_even else 1
        return shared if shared % 8 == 0 else 1

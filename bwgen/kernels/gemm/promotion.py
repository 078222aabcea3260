"""Promotion: partial results move from the tensor cores to totals in registers, times their scales."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from math import gcd

from bwgen import tile
from bwgen.fuse.problem import Axis, Coordinate, Operand, Problem, Read
from bwgen.kernels.common.formulas import Point
from bwgen.kernels.gemm.geometry import Geometry
from bwgen.kernels.gemm.loop import NOWHERE
from bwgen.kernels.gemm.plan import Plan
from bwgen.tile import F32, I32, Int, Reg, RegisterTile, Slice

_TMEM_COLUMNS = 32  # loaded at once, beside the totals
_MOST_AHEAD = 8  # scales, which each take a register for a whole step
Piece = tuple[Slice, RegisterTile | None]  # with its scales
Reader = Callable[[Point, Read], Reg]


class Totals:
    def __init__(self, plan: Plan, work: tile.Work) -> None:
        self.plan, self.work = plan, work
        self.staged: list[Reg] = []  # the factors of the promotion at hand, if another warp reads the scales
        format = I32 if plan.mma.accumulator is I32 and not plan.mma.promoted_blocks else F32
        self.tiles = [tile.full(plan.geometry.layout, 0, format, "total") for _ in plan.problem.products]

    def pieces(
        self,
        partial: tile.Accumulator,
        operand: int,
        row: int,
        depth: Int,
        read: Reader = Point.value,
        release: bool = False,
    ) -> Iterator[Piece]:
        """Of one instruction's result, which has the rows from `row` on, and K from `depth` on."""
        plan, geometry = self.plan, self.plan.geometry
        product, part = divmod(operand, geometry.parts)
        column = part * geometry.instruction_n
        total = self.tiles[product][row : row + partial.shape[0], column : column + geometry.instruction_n]
        scales = [each.scale for each in plan.mma.promoted_scales[product] if each.scale]
        depth, columns = _within_k(plan, depth), _slice_columns(plan)
        for piece in tile.slices(partial, total, columns=columns, layout=total.layout, release=release):
            corner = self.work.row + piece.row + row, self.work.column + piece.column + column
            if self.staged:
                assert isinstance(piece.index, int)
                factor = self.staged[operand * len(piece.slicing) + piece.index]
                yield piece, RegisterTile.of(piece.layout, [factor] * len(piece.layout.cells))
            else:
                yield piece, self._factors(scales, piece.layout, corner, depth, read) if scales else None

    def add(self, pieces: Iterable[Piece]) -> None:
        for piece, factors in pieces:
            partial, total = piece.load()
            if not self.plan.target.has_tmem or total.format is not F32:
                total.add(partial, times=factors)
            elif factors is None:
                total.set(tile.packed_add(total, partial.to(F32)))
            else:
                total.set(tile.packed_fma(partial.to(F32), factors, total))

    def _factors(
        self, scales: list[Read], layout: tile.Layout, corner: tuple[Int, Int], depth: Int, read: Reader
    ) -> RegisterTile:
        """Columns that must share a scale ask for the same one, so that it is loaded once."""
        origin, shared, (left, first) = (
            self.plan.origin(self.work),
            columns_sharing(self.plan.problem, self.plan.geometry, scales),
            tile.split(corner[1]),
        )
        factors = []
        for (row, column), (_, across) in zip(tile.coordinates(layout, *corner), layout.cells, strict=True):
            column = column if shared == 1 else left + (first + across) // shared * shared
            point = origin.at({Axis.M: row, Axis.N: column, Axis.K: depth})
            values = [read(point, scale) for scale in scales]
            factors.append(values[0] * values[1] if values[1:] else values[0])
        return RegisterTile.of(layout, factors)


class Ahead:
    """A step's scales, read during the step before if they are few: L2 takes longer than a batch of MMAs.

    `visit` reads those of a step, always in the same order.
    """

    def __init__(self, first: Int, visit: Callable[[Int, Reader], object]) -> None:
        self._visit = visit
        self._order = self._read(tile.held(first))
        own = dict.fromkeys(self._order)
        self._kept = {x: tile.variable(x, "scale") for x in own} if len(own) <= _MOST_AHEAD else {}
        # What all lanes share, ptxas moves to a uniform register at once, which waits for the load.
        self._one = (
            tile.from_lane(tile.lane_index() + 1, tile.lane_index()) - tile.lane_index() if self._kept else 1
        )

    def _read(self, step: Int) -> list[Reg]:
        values: list[Reg] = []

        def noted(point: Point, scale: Read) -> Reg:
            values.append(point.value(scale))
            return values[-1]

        self._visit(step, noted)
        return values

    def advance(self, step: Int) -> None:
        """Before the step's wait, past which ptxas sinks no load."""
        if self._kept:
            now = {first: tile.held(variable) for first, variable in self._kept.items()}
            self._taken = (now[first] for first in self._order)
            for first, value in dict(zip(self._order, self._read(step + self._one), strict=True)).items():
                self._kept[first].set(value)

    def read(self, point: Point, scale: Read) -> Reg:
        return next(self._taken) if self._kept else point.value(scale)


def columns_sharing(problem: Problem, geometry: Geometry, scales: list[Read]) -> int:
    """How many adjacent columns must have the same scales, if that is whole groups of eight; else 1."""
    run, shared = problem.run, geometry.warp_columns
    for expr in (expr for scale in scales for expr in scale.walk()):
        if isinstance(expr, Coordinate) and expr.axis is Axis.N:
            is_even = expr.times == 1 and not (run and run.axis is Axis.N)
            shared = gcd(shared, expr.over, expr.plus) if is_even else 1
    return shared if shared % 8 == 0 else 1


def factor_columns(plan: Plan) -> int:
    """That share a factor."""
    scales = [each.scale for operands in plan.mma.promoted_scales for each in operands if each.scale]
    return columns_sharing(plan.problem, plan.geometry, scales)


def factors_buffer(plan: Plan) -> tile.Buffer[tile.SharedLayout] | None:
    """For one promotion: each row's factor for each block of columns of each product."""
    if not (plan.geometry.by_row and plan.mma.promoted_blocks):
        return None
    count = len(plan.mma.promoted_scales) * plan.geometry.n // factor_columns(plan)
    return tile.Buffer(
        "factors", tile.SharedLayout.of(F32, plan.geometry.rows, 1 << (count - 1).bit_length())
    )


def promotions(plan: Plan, work: tile.Work) -> Iterator[Int]:
    """A loop on the GPU. Each lap is the place along K at which a partial result starts."""
    per_step = plan.geometry.k_blocks // plan.geometry.promote_every
    for number in tile.loop(
        work.split.first * per_step, work.split.end * per_step, name="partial", empty=False
    ):
        yield number * (plan.geometry.k // per_step)


def stage_factors(plan: Plan, scheduler: tile.Scheduler, factors: tile.Pipeline) -> None:
    """One warp waits for the scales' loads, so that those which promote need not."""
    geometry, layout = plan.geometry, tile.Layout.by_row(1)
    for work in scheduler:
        origin, rows = plan.origin(work), range(0, geometry.rows, 32)
        for depth in promotions(plan, work):
            places = [
                (operands, {Axis.N: work.column + column, Axis.K: _within_k(plan, depth)})
                for operands in plan.mma.promoted_scales
                for column in range(0, geometry.n, factor_columns(plan))
            ]
            values = {
                (row, number): _factor(
                    operands, origin.at(place | {Axis.M: work.row + row + tile.lane_index()})
                )
                for row in rows
                for number, (operands, place) in enumerate(places)
            }
            with factors.produce() as (slot,):
                for (row, number), value in values.items():
                    slot[row : row + 32, number : number + 1].store(RegisterTile.of(layout, [value]))


def _factor(operands: Sequence[Operand], point: Point) -> Reg | float:
    values = [point.value(each.scale) for each in operands if each.scale]
    return reduce(operator.mul, values) if values else 1.0


def take_factors(plan: Plan, factors: tile.Pipeline) -> list[Reg]:
    """This thread's, for each slice of each product."""
    whole, shared = plan.geometry.layout, factor_columns(plan)
    layout, count = whole.coarsened(shared), plan.geometry.n // shared
    firsts = (whole.cells[cells[0]] for cells in tile.slicing_of(whole, _slice_columns(plan)).cells)
    numbers, taken = [layout.cells.index((row, column // shared)) for row, column in firsts], []
    with factors.consume() as (slot,):
        for product in range(len(plan.mma.promoted_scales)):
            values = slot[:, product * count : (product + 1) * count].load(layout).values
            taken += [values[number] for number in numbers]
    return taken


def _slice_columns(plan: Plan) -> int:
    span = (
        factor_columns(plan)
        if plan.geometry.by_row and plan.mma.promoted_blocks
        else plan.geometry.warp_columns
    )
    return tile.power_dividing(span, _TMEM_COLUMNS) if plan.target.has_tmem else span


def _within_k(plan: Plan, depth: Int) -> Int:
    """What lies past the end of K is zeros, which an infinite scale would make NaN: it reads none."""
    geometry = plan.geometry
    if geometry.promote_every * plan.mma.k < min(geometry.k, max(plan.mma.promoted_blocks, default=0)):
        return tile.choose(depth < plan.size(Axis.K), depth, NOWHERE)
    return depth

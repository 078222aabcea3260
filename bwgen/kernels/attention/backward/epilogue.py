"""The sums, on their way to global memory."""

from __future__ import annotations

from bwgen import tile
from bwgen.fuse.attention import Computed
from bwgen.fuse.backward.problem import Weighted
from bwgen.fuse.problem import Axis
from bwgen.kernels.attention.backward.formulas import largest
from bwgen.kernels.attention.backward.laps import Laps
from bwgen.kernels.attention.backward.parts import Parts
from bwgen.kernels.common.formulas import Point
from bwgen.tile import Int, Layout, RegisterTile


def add(parts: Parts, laps: Laps, lap: Point, share: RegisterTile, corner: tuple[Int, Int] = (0, 0)) -> None:
    """This step's share of the sum along the tile's own rows, or the part of it from a corner on."""
    total = parts.plan.problem.added
    assert total
    output = parts.plan.output_of(total)
    for piece in tile.slices(share, columns=output.buffer.layout.columns):
        row, column = corner[0] + piece.row, corner[1] + piece.column
        place = lap.places[Axis.K] + row, laps.column_of(total) + column
        window = lap.at({}).window(total.store.target, output.matrix, (Axis.K, Axis.N), place)
        (values,) = piece.load()
        if parts.plan.problem.first or parts.plan.problem.end:
            values = _within(values, row, *laps.stepped_rows_used(lap))
        parts.stagings[total].store((window, values))


def _within(values: RegisterTile, top: Int, first: Int, end: Int) -> RegisterTile:
    """The other rows may be another sequence's, which a NaN of this one must not reach."""
    values, flat = tile.variable(values, "share"), values.layout.collapsed(tile.COLUMNS)
    with tile.when(tile.any_of(first > top, end < top + values.shape[0]), "other_rows"):
        rows = RegisterTile.of(flat, [row for row, _ in tile.coordinates(flat, top)])
        values.set(tile.where((rows >= first) & (rows < end), values, 0.0))
    return values


def prepare(laps: Laps, total: Weighted) -> None:
    """Works out what all of a sum's slices share, so that `finish` finds it done."""
    store = total.store
    for each in largest([store.value, *store.target.indices], lambda x: x.axes.isdisjoint((Axis.M, Axis.N))):
        laps.own.origin.at({}).value(each)


def finish(parts: Parts, laps: Laps, total: Weighted, accumulator: tile.Accumulator, layout: Layout) -> None:
    """The spec's formula of a sum along the loop."""
    own, store, output = laps.own, total.store, parts.plan.output_of(total)
    results = [x for x in store.value.walk() if isinstance(x, Computed)]
    columns = output.buffer.layout.columns
    is_last = total is parts.plan.problem.kept[-1]
    for piece in tile.slices(accumulator, columns=columns, layout=layout, release=is_last):
        corner, (sums,) = (own.row + piece.row, laps.column_of(total) + piece.column), piece.load()
        points = (
            own.origin.at({Axis.M: row, Axis.N: column}, known=dict.fromkeys(results, value))
            for (row, column), value in zip(
                tile.coordinates(piece.layout, *corner), sums.held().values, strict=True
            )
        )
        values = RegisterTile.of(piece.layout, [point.value(store.value) for point in points])
        window = own.origin.at({}).window(store.target, output.matrix, (Axis.M, Axis.N), corner)
        window = (
            window.until(own.end, tile.extent(total.operand.columns)) if parts.plan.problem.run else window
        )
        if staging := parts.stagings.get(total):
            is_round = layout.of_warp.shape[1] // columns % staging.depth == 0  # so no register has to count
            is_round &= not parts.plan.shares_slices
            staging.store((window, values), turn=piece.column // columns if is_round else None)
        else:
            tile.store(window, values)

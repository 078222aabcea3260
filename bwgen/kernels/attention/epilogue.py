"""The spec's formulas of a tile's weighted values and of its rows' statistics."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from bwgen import tile
from bwgen.fuse.attention import Computed, Kind
from bwgen.fuse.problem import Axis, Expr, Store
from bwgen.kernels.attention.plan import Plan
from bwgen.kernels.attention.softmax import Statistics
from bwgen.kernels.attention.steps import Queries
from bwgen.tile import Int, Layout, Reg, RegisterTile


def finish(
    plan: Plan,
    queries: Queries,
    start: tuple[Int, int],
    output: tile.Accumulator,
    layout: Layout,
    statistics: Statistics | None,
    staging: tile.Staging | None,
) -> None:
    """`start` is the output's first row, and its first column in the tile."""
    flat, stores, (first_row, first_column) = layout.collapsed(tile.COLUMNS), plan.problem.stores, start
    by_row: dict[int, dict[Kind, Reg]] = {down: {} for down, _ in flat.cells}
    scales: dict[int, Reg] = {}
    if statistics:
        base, total = statistics.base, statistics.total
        lse, scale = base + tile.log(total), tile.where(total == 0.0, 0.0, tile.reciprocal(total))
        peak = tile.where(total == 0.0, -inf, tile.fma(total, 0.0, base))  # if it is wanted, it is the base
        scales = dict(zip(by_row, scale.values, strict=True))
        for own, *pair in zip(by_row.values(), lse.values, peak.values, strict=True):
            own |= zip((Kind.LSE, Kind.PEAK), pair, strict=True)
    is_writer = tile.all_of(*flat.holds_first_copy(tile.lane_index(), 0), queries.column == 0)
    for own, (row, _) in zip(by_row.values(), tile.coordinates(flat, first_row), strict=True):
        point = queries.origin.at(queries.places(row), known=_known(stores, own))
        for store in (store for store in stores if Axis.N not in store.target.axes and not first_column):
            point.write(store.target, point.value(store.value), tile.all_of(is_writer, row < queries.end))
    is_last = first_column + plan.own_width == plan.width
    for piece in tile.slices(output, columns=plan.schedule.slice, layout=layout, release=is_last):
        corner, (values,) = (
            (first_row + piece.row, queries.column + first_column + piece.column),
            piece.load(),
        )
        points = []
        for (down, _), (row, column), value in zip(
            piece.layout.cells, tile.coordinates(piece.layout, *corner), values.held().values, strict=True
        ):
            known = _known(stores, {**by_row[down], Kind.VALUES: value * scales[down] if scales else value})
            points.append(queries.origin.at({**queries.places(row), Axis.N: column}, known=known))
        pairs = []
        for store, destination in plan.outputs:
            window = queries.window(store.target, destination.matrix, *corner)
            window = window.until(queries.end, plan.size(Axis.N)) if plan.problem.run else window
            pairs.append(
                (window, RegisterTile.of(piece.layout, [point.value(store.value) for point in points]))
            )
        with tile.when(corner[0] < queries.end if pairs else False, "has_rows"):
            if staging:
                staging.store(*pairs)
            for window, results in () if staging else pairs:
                tile.store(window, results)


def _known(stores: Sequence[Store], values: dict[Kind, Reg]) -> dict[Expr, Reg]:
    nodes = (x for store in stores for x in store.value.walk() if isinstance(x, Computed))
    return {node: values[node.what] for node in nodes if node.what in values}

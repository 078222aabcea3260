"""Loads a tile's queries once, and then the keys and the values of each step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from bwgen import tile
from bwgen.fuse.problem import Axis
from bwgen.kernels.attention.plan import Load, Plan
from bwgen.kernels.attention.steps import Queries, Steps
from bwgen.tile import Int


def fill_stages(plan: Plan, scheduler: tile.Scheduler, pipelines: Mapping[Load, tile.Pipeline]) -> None:
    for work in scheduler:
        steps = Steps(plan, work)
        queries = steps.queries
        for load, key in steps.loads(plan, pipelines):
            if load is plan.q:
                with _produced(load, pipelines[load]) as slot:
                    for number, part in enumerate(slot):
                        row = queries.row + number * part.shape[0]
                        tile.load(part, queries.window(load.read, load.matrix, row, 0), load.via)
                continue
            windows = _windows(plan, load, queries, key)  # ahead of the wait: it may read a table of pages
            with _produced(load, pipelines[load]) as (whole,):
                for first, window in windows:
                    part = whole[first : first + (load.page or whole.shape[0]), :]
                    tile.load(part, window, load.via, evict_first=plan.is_streamed)
            if plan.is_shared_out and load is plan.k:
                _prefetch(plan.values, _windows(plan, plan.values, queries, key))


def _prefetch(load: Load, windows: Iterable[tuple[int, tile.Window]]) -> None:
    """For a slot that falls free too shortly before it is needed to wait for DRAM."""
    layout = replace(load.buffer.layout, rows=load.page or load.buffer.layout.rows)
    if isinstance(load.via, tile.Tma):
        for _, window in windows:
            tile.prefetch(layout, window, load.via, load.buffer.multicast)


@contextmanager
def _produced(load: Load, pipeline: tile.Pipeline) -> Iterator[tile.Slot]:
    is_alone = isinstance(load.via, tile.Tma) and not load.page
    with tile.elected() if is_alone else nullcontext(), pipeline.produce() as slot:
        yield slot


def _windows(plan: Plan, load: Load, queries: Queries, key: Int) -> Iterable[tuple[int, tile.Window]]:
    """Each with its first row in the buffer. Each lane looks up one page, which takes few registers."""
    origin, column = queries.origin, queries.column if load is plan.v else load.first_column
    if plan.cta_group == 2:  # each CTA has half of each product's B
        if load is plan.v:
            column = column + queries.cta * load.buffer.layout.columns
        else:
            key = key + queries.cta * load.buffer.layout.rows
    if not load.page:
        window = origin.at({}).window(load.read, load.matrix, (Axis.K, Axis.N), (key, column))
        return [(0, window)]
    own = key + tile.lane_index() % (plan.keys // load.page) * load.page
    own_indices = origin.at({Axis.K: own, Axis.N: column}).indices(load.read)

    def page(first: int) -> tuple[int, tile.Window]:
        indices = [
            tile.from_lane(index, first // load.page) if Axis.K in subscript.axes else index
            for index, subscript in zip(own_indices, load.read.indices, strict=True)
        ]
        outer = tuple(indices[each] for each in load.matrix.outer)
        walk = load.matrix.walks[0]
        row = 0 if walk.size.times == load.page else indices[walk.axis or 0]
        return first, tile.Window(load.matrix, (row, column), outer)

    return map(page, range(0, plan.keys, load.page))

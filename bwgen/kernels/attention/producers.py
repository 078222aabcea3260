"""Loads a tile's queries once, and then the keys and the values of each step."""

from __future__ import annotations

from collections.abc import Mapping

from bwgen import tile
from bwgen.fuse.problem import Axis
from bwgen.kernels.attention.plan import Load, Plan
from bwgen.kernels.attention.steps import Steps
from bwgen.tile import Int


def fill_stages(plan: Plan, scheduler: tile.Scheduler, pipelines: Mapping[Load, tile.Pipeline]) -> None:
    """The keys run one step ahead of the values, as their products do."""

    def fill(load: Load | None, key: Int) -> None:
        if load and load in pipelines:
            windows = _windows(
                load, steps, key, load is plan.v
            )  # ahead of the wait, since it may read a table of pages
            with pipelines[load].produce() as (whole,):
                for first, window in windows.items():
                    tile.load(whole[first : first + (load.page or plan.keys), :], window, load.via)

    for work in scheduler:
        steps = Steps(plan, work)
        fill(plan.k, steps.key)
        if plan.q in pipelines:
            with pipelines[plan.q].produce() as slot:
                for number, part in enumerate(slot):
                    row = steps.queries.row + number * part.shape[0]
                    tile.load(part, steps.queries.window(plan.q.read, plan.q.matrix, row, 0), plan.q.via)
        for before in steps.rest() if pipelines.keys() - {plan.q} else ():
            fill(plan.k, steps.key)
            fill(plan.v, before)
        fill(plan.v, steps.key)


def _windows(load: Load, steps: Steps, key: Int, is_cut: bool) -> dict[int, tile.Window]:
    """By their first rows in the buffer. If it `is_cut`, the buffer has only the tile's columns."""
    origin, column = steps.queries.origin, steps.queries.column if is_cut else 0
    if not load.page:
        return {0: origin.window(load.read, load.matrix, (Axis.K, Axis.N), (key, column))}
    windows, axis = {}, load.matrix.walks[0].axis
    for first in range(0, steps.plan.keys, load.page):
        indices = origin.at({Axis.K: key + first, Axis.N: column}).indices(load.read)
        outer = tuple(indices[each] for each in load.matrix.outer)
        windows[first] = tile.Window(load.matrix, (indices[axis or 0], column), outer)
    return windows

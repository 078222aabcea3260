"""Fills stages. Scales and sparse metadata are loads like A and B."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from bwgen import tile
from bwgen.fuse.problem import Axis
from bwgen.kernels.gemm.operands import AXES, Load
from bwgen.kernels.gemm.plan import Plan


def fill_stages(
    plan: Plan, loads: Sequence[Load], scheduler: tile.Scheduler, operands: tile.Pipeline
) -> None:
    """One thread issues the loads if they are TMA's, and a warpgroup if they are not."""
    by_tma = isinstance(loads[0].via, tile.Tma)
    hints = [by_tma and _is_read_once(plan, load, scheduler) for load in loads]
    for work in scheduler:
        with tile.elected() if by_tma else nullcontext():
            windows = [_window(plan, load, work) for load in loads]
            for step in work.steps:
                with operands.produce() as stage:
                    for load, window, hint in zip(loads, windows, hints, strict=True):
                        with tile.when(load.is_due(work, step), load.buffer.name):
                            source = window.moved(across=step * (plan.geometry.k // load.block))
                            tile.load(stage[load.buffer], source, load.via, evict_first=hint)


def _window(plan: Plan, load: Load, work: tile.Work) -> tile.Window:
    axes = AXES[load.side], Axis.K
    window = plan.origin(work).window(load.read, load.matrix, axes, (load.row(work), 0), load.block)
    tile.prepare_load(load.buffer.name, load.buffer.layout, window, load.via)
    return window


def _is_read_once(plan: Plan, load: Load, scheduler: tile.Scheduler) -> tile.Condition:
    """An operand that only one unit reads would push out of L2 the one that they all do."""
    if plan.schedule.l2_hint == "none" or isinstance(load.buffer.layout, tile.BlockLayout):
        return False
    other = load.side.other
    readers = scheduler.units_along[other] * scheduler.batches_along(other)
    return tile.integer(readers, f"units_{AXES[other].value}") == 1

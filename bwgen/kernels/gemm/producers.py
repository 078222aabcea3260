"""Fills stages. Scales and sparse metadata are loads like A and B."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace

from bwgen import tile
from bwgen.fuse.problem import Axis
from bwgen.kernels.gemm.loop import Place, Stretch, first_step, step_count, steps_of
from bwgen.kernels.gemm.operands import AXES, Load
from bwgen.kernels.gemm.plan import Plan

_COPIED_AT_ONCE = 128 * 16  # bytes, by a warpgroup
_USUAL_ROWS = 8


@dataclass(frozen=True, eq=False)
class Duty:
    """A load, and the way in which one role makes it."""

    load: Load
    via: tile.Transport


def _duties(plan: Plan, by_tma: bool) -> list[Duty]:
    ways = (Duty(load, via) for load in plan.loads for via in (load.via, load.partial_via) if via)
    return [duty for duty in ways if isinstance(duty.via, tile.Tma) == by_tma]


def access_of(plan: Plan, by_tma: bool) -> tile.Access:
    access = tile.Access(0)
    for duty in _duties(plan, by_tma):
        access |= tile.access_of(duty.via)
        starts = any(not bound.is_end for bound in plan.problem.exact_bounds)
        if starts and not by_tma and not duty.load.buffer.layout.transposed:
            access |= tile.THREADS  # for the piece of each line in which the stretch starts
    return access


def further_addresses(plan: Plan) -> int:
    """A thread keeps two registers for each of its gathered rows. On Hopper, it has room for eight rows."""
    copied = (
        x for x in plan.loads if isinstance(x.via, tile.CpAsync) and not (x.segment or x.matrix.is_strided)
    )
    layouts = (load.buffer.layout for load in copied if not load.gathers_steps)
    rows = sum(each.size for each in layouts) // _COPIED_AT_ONCE
    return 0 if plan.target.has_tmem else 2 * max(rows - _USUAL_ROWS, 0)


def fill_stages(plan: Plan, by_tma: bool, scheduler: tile.Scheduler, operands: tile.Pipeline) -> None:
    """One thread issues TMA's whole boxes, and a warpgroup all other loads."""
    hints = {duty: by_tma and _is_read_once(plan, duty.load, scheduler) for duty in _duties(plan, by_tma)}
    for work in scheduler:
        for segment in range(len(plan.problem.depths)):
            own = {duty: hint for duty, hint in hints.items() if duty.load.segment == segment}
            if any(isinstance(duty.via, tile.Tma) and duty.via.rest for duty in hints):
                _clear_edges(plan, work, segment, own, operands)
            with tile.elected() if by_tma else nullcontext():
                stretch = Stretch(plan, work, segment)
                gathers = [duty for duty in own if duty.load.gathers_steps]
                _prepare(
                    stretch,
                    [duty for duty in own if duty not in gathers],
                    Place(dict.fromkeys(plan.problem.outer_axes, 0), 0),
                )
                ahead = {
                    duty: tile.variable(_look_up(stretch, duty, first_step(plan, work, segment)), "next_line")
                    for duty in gathers
                    if tile.looks_ahead(duty.load.buffer.layout, duty.load.matrix, duty.via)
                }
                for step in steps_of(plan, work, segment):
                    found = {duty: tile.held(line) for duty, line in ahead.items()}
                    for duty, line in ahead.items():  # so that its indices travel for a whole step
                        line.set(_look_up(stretch, duty, step + 1))
                    if waiting := [duty for duty in gathers if duty not in ahead]:  # or while the role waits
                        _prepare(stretch, waiting, stretch.place(step))
                    with operands.produce() as stage:
                        for duty, hint in own.items():
                            _load(stretch, duty, step, stage, hint, found.get(duty))


def _clear_edges(
    plan: Plan, work: tile.Work, segment: int, duties: Iterable[Duty], operands: tile.Pipeline
) -> None:
    cuts = [
        tile.Cut(load.host or load.buffer, load.buffer.layout, load.matrix, load.row(work), via)
        for load, via in ((duty.load, duty.via) for duty in duties)
        if isinstance(via, tile.Tma) and via.rest
    ]
    tile.clear_edges(operands, step_count(plan, work, segment), cuts)


def _look_up(stretch: Stretch, duty: Duty, step: tile.Int) -> tile.Reg:
    return tile.look_up(duty.load.buffer.layout, _window(stretch, duty.load, stretch.place(step)), duty.via)


def _prepare(stretch: Stretch, duties: Iterable[Duty], place: Place) -> None:
    for load in (duty.load for duty in duties if duty.via is duty.load.via):
        tile.prepare_load(load.buffer.name, load.buffer.layout, _window(stretch, load, place), load.via)


def _load(
    stretch: Stretch,
    duty: Duty,
    step: tile.Int,
    stage: tile.Slot,
    hint: tile.Condition,
    found: tile.Reg | None,
) -> None:
    load, due = duty.load, duty.load.is_due(stretch.work, step)
    if load.partial_via:
        whole = stretch.is_whole(stretch.place(step).depth)
        due = whole if duty.via is load.via else tile.is_not(whole)
    with tile.when(due, load.buffer.name):
        place = stretch.place(step, load.block)
        if load.is_factor:
            width = load.buffer.layout.columns
            place = replace(place, depth=step * stretch.k // (load.block * width) * width)
        source = _window(stretch, load, place)
        source = source if found is None else source.looked_up(found)
        tile.load(load.tile_in(stage), source, duty.via, evict_first=hint)


def _window(stretch: Stretch, load: Load, place: Place) -> tile.Window:
    axes, origin = (AXES[load.side], Axis.K), stretch.plan.origin(stretch.work).at(place.outer)
    corner = load.row(stretch.work), place.depth
    return stretch.masking(origin.window(load.read, load.matrix, axes, corner, load.block))


def _is_read_once(plan: Plan, load: Load, scheduler: tile.Scheduler) -> tile.Condition:
    """An operand that only one unit reads would push out of L2 the one that they all do."""
    if plan.schedule.l2_hint == "none" or load.is_factor or isinstance(load.buffer.layout, tile.BlockLayout):
        return False
    other = load.side.other
    readers = scheduler.units_along[other] * scheduler.batches_along(other)
    return tile.integer(readers, f"units_{AXES[other].value}") == 1

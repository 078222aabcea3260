"""The mainloop, and the roles that run it.

On Blackwell one thread multiplies into a pipeline of accumulators in tensor memory, and other warps finish
them. On Hopper the warpgroups that multiply also finish, so the accumulators stay in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

from bwgen import tile
from bwgen.kernels.gemm.convert import read_ahead
from bwgen.kernels.gemm.epilogue import Epilogue
from bwgen.kernels.gemm.loop import steps_of
from bwgen.kernels.gemm.operands import Home
from bwgen.kernels.gemm.plan import Plan
from bwgen.kernels.gemm.promotion import (
    Ahead,
    Piece,
    Reader,
    Totals,
    factor_columns,
    promotions,
    take_factors,
)
from bwgen.kernels.gemm.stages import Batch, Sources, Stage, batches_of
from bwgen.tile import Accumulator, Condition, Int, Pipeline, RegisterTile, Scheduler, Work

__all__ = ["Sources", "assist", "finish", "issue", "math", "sums_buffers"]

A = TypeVar("A", RegisterTile, tile.TmemTile)
# Gives the accumulator that a batch of MMAs goes into, and whether they add to what it holds.
Destination = Callable[[Stage, Batch], AbstractContextManager[tuple[Accumulator, Condition]]]


def mainloop(
    plan: Plan,
    work: Work,
    sources: Sources,
    destination: Destination,
    share: int = 0,
    ahead: Ahead | None = None,
) -> None:
    """Without promotion, a stage is one batch of MMAs and a tile has one accumulator.

    An addend's steps are like any others, unless its operands lie another way in the stage.
    """
    alike = all(load.buffer.layout == load.host.layout for load in plan.loads if load.host)
    for segment in range(1 if alike else len(plan.problem.depths)):
        for step in work.steps if alike else steps_of(plan, work, segment):
            if ahead:
                ahead.advance(step)
            with sources.consume(plan, work, step, segment) as stage:
                for batch in batches_of(plan, share):
                    with destination(stage, batch) as (accumulator, accumulate):
                        stage.multiply(batch, accumulator, accumulate)


def issue(plan: Plan, scheduler: Scheduler, sources: Sources, accumulators: Pipeline) -> None:
    @contextmanager
    def fresh(stage: Stage, batch: Batch) -> Iterator[tuple[Accumulator, Condition]]:
        with accumulators.produce() as (partial,):
            yield partial, False

    side = tile.variable(0, "side")
    for work in scheduler.without_runs():
        with tile.elected():
            if plan.geometry.promote_every:
                mainloop(plan, work, sources, fresh)
                continue
            with accumulators.produce() as (both,):
                total = _at_side(plan, both, side)
                mainloop(
                    plan,
                    work,
                    sources,
                    lambda stage, _: nullcontext((total, stage.step != stage.work.first_step)),  # noqa: B023
                )
        side.set(side ^ 1)


def _at_side(plan: Plan, both: tile.TmemTile, side: tile.Reg) -> tile.TmemTile:
    """Accumulators that overlap are one slot, whose left and right ends take turns."""
    width = (both.shape[1] + plan.overlap) // 2
    first = side * (width - plan.overlap)
    return both[:, first : first + width] if plan.overlap else both


def finish(
    plan: Plan, scheduler: Scheduler, accumulators: Pipeline, factors: Pipeline | None, epilogue: Epilogue
) -> None:
    side = tile.variable(0, "side")
    for work in scheduler:
        epilogue.prepare(work, backwards=plan.overlap > 0 and side == 0)
        if plan.geometry.promote_every:
            epilogue.finish(work, _promoted(plan, work, accumulators, factors))
            continue
        with accumulators.consume() as (both,):
            epilogue.finish(work, _by_product(plan, _at_side(plan, both, side)))
        side.set(side ^ 1)


def _promoted(
    plan: Plan, work: Work, accumulators: Pipeline, factors: Pipeline | None
) -> list[tile.RegisterTile]:
    totals = Totals(plan, work)
    for depth in promotions(plan, work):
        totals.staged = take_factors(plan, factors) if factors else []
        with accumulators.consume() as (partial,):
            parts = _columns(partial, plan.geometry.instruction_n)
            for operand, part in enumerate(parts):
                totals.add(totals.pieces(part, operand, 0, depth, release=part is parts[-1]))
    return totals.tiles


def math(
    plan: Plan,
    scheduler: Scheduler,
    sources: Sources,
    epilogue: Epilogue,
    turns: tile.Turns | None,
    sums: Pipeline | None,
) -> None:
    """In ping-pong, each warpgroup multiplies its tile while the other finishes one."""
    turn = tile.variable(0, "turn")
    for work in scheduler:
        mine = turn == turns.own if turns else True
        turn.set(turn ^ 1)
        with tile.when(mine, "own_tile"):
            epilogue.prepare(work)
            products = _in_registers(plan, work, sources)
            if turns:
                turns.pass_on()
            if sums:
                _add_shares(plan, products, sums)
            epilogue.finish(work, products)
        if turns:
            with tile.when(tile.is_not(mine), "other_tile"):
                sources.skip(work.split.end - work.split.first)
                turns.wait()  # a wait that began two laps early would pass on the wrong phase


def sums_buffers(plan: Plan, share: int) -> list[tile.Buffer[tile.SharedLayout]]:
    """Through which a further set of warpgroups hands over its products."""
    format = tile.I32 if plan.mma.accumulator is tile.I32 and not plan.mma.promoted_blocks else tile.F32
    layout = tile.SharedLayout.of(format, plan.geometry.rows, plan.geometry.n)
    return [tile.Buffer(f"sums{share}_{n}", layout) for n in range(len(plan.problem.products))]


def assist(plan: Plan, scheduler: Scheduler, sources: Sources, share: int, sums: Pipeline) -> None:
    """More warps to each of the SM's schedulers hide each other's waits for their MMAs."""
    for work in scheduler:
        products = _in_registers(plan, work, sources, share)
        with sums.produce() as slot:
            for buffer, product in zip(sums_buffers(plan, share), products, strict=True):
                slot[buffer].store(product)


def _add_shares(plan: Plan, products: Sequence[RegisterTile], sums: Pipeline) -> None:
    with sums.consume() as slot:
        for share in range(1, plan.geometry.inner_split):
            for buffer, product in zip(sums_buffers(plan, share), products, strict=True):
                product.set(product + slot[buffer].load(product.layout))


def _in_registers(plan: Plan, work: Work, sources: Sources, share: int = 0) -> list[RegisterTile]:
    geometry, format = plan.geometry, plan.mma.accumulator
    for a in (a for a in plan.along(tile.ROWS) if a.home is Home.REGISTERS and a.weight.factors):
        read_ahead(plan, work, a, tile.fragment_layout(geometry.rows, plan.mma.kind.k, a.type.format))
    if not geometry.promote_every:
        # Starting from zeros frees each register as soon as the epilogue has read it.
        total = tile.accumulator(geometry.rows, geometry.n * len(plan.problem.products), format)
        mainloop(plan, work, sources, lambda *_: nullcontext((total, True)), share)
        return _by_product(plan, total)
    totals = Totals(plan, work)
    partial = tile.full(
        tile.fragment_layout(geometry.pass_rows, geometry.instruction_n), None, format, "partial"
    )

    batches = batches_of(plan, share)

    def pieces_of(step: Int, batch: Batch, read: Reader) -> list[Piece]:
        depth = step * geometry.k + batch.k_blocks.start * plan.mma.k
        return [*totals.pieces(partial, batch.operands.start, batch.rows.start, depth, read)]

    # Scales for each column are never few, and a look at them would keep their addresses in registers.
    early = batches if factor_columns(plan) > 1 else []
    ahead = Ahead(work.first_step, lambda step, read: [pieces_of(step, batch, read) for batch in early])

    @contextmanager
    def promoted(stage: Stage, batch: Batch) -> Iterator[tuple[Accumulator, Condition]]:
        """While one warpgroup adds to its totals, the tensor cores serve the other."""
        pieces = pieces_of(stage.step, batch, ahead.read)
        yield partial, False
        if batch.is_last:
            stage.release()
        totals.add(pieces)

    mainloop(plan, work, sources, promoted, share, ahead)
    return [*totals.tiles]


def _by_product(plan: Plan, accumulator: A) -> list[A]:
    return _columns(accumulator, plan.geometry.n)


def _columns(accumulator: A, width: int) -> list[A]:
    return [accumulator[:, first : first + width] for first in range(0, accumulator.shape[1], width)]

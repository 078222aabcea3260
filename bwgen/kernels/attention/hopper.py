"""Hopper's mainloop. The scores, the weights and the output all stay in a warpgroup's registers.

A step's scores are issued together with the step before's product with V, so its softmax overlaps that. And
the warpgroups take turns to issue, so one's softmax overlaps another's products.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bwgen import tile
from bwgen.kernels.attention.epilogue import Statistics, finish
from bwgen.kernels.attention.parts import Parts
from bwgen.kernels.attention.softmax import Softmax
from bwgen.kernels.attention.steps import Steps
from bwgen.tile import COLUMNS, RegisterTile


@dataclass(frozen=True)
class Handover:
    """To the warpgroup that has the other half of a wide output."""

    weights: tile.Pipeline  # with what the output shrinks by
    statistics: tile.Pipeline


def math(
    parts: Parts, staging: tile.Staging | None, turns: tile.Turns | None, handover: Handover | None
) -> None:
    plan, format = parts.plan, parts.plan.values.buffer.layout.format

    @contextmanager
    def turn() -> Iterator[None]:
        if turns:
            turns.wait()
        yield
        if turns:
            turns.pass_on()

    def take(shrink: RegisterTile | None, new: RegisterTile) -> None:
        weights.set(new)
        if shrink is not None:
            output.set(output * shrink)

    def overlapped() -> None:
        with parts.queries.consume() as (q,):
            with parts.keys.consume() as (k,), turn():
                parts.score(scores, q, k)
            weights.set(*softmax.step(scores, steps.key)[1])
            for before in steps.rest():
                with parts.values.consume() as (v,):
                    parts.clear_unused(steps, v, before)
                    with parts.keys.consume() as (k,), turn():
                        parts.score(scores, q, k)
                        tile.mma(output, weights, parts.operand(steps, v))
                    shrink, (new,) = softmax.step(scores, steps.key)
                take(shrink, new)
        with parts.values.consume() as (v,):
            parts.clear_unused(steps, v, steps.key)
            tile.mma(output, weights, parts.operand(steps, v))

    def in_turn() -> None:
        """Only two stages fit that hold both keys and values, and one of them must be loading."""
        with parts.queries.consume() as (q,):
            for key in steps.all():
                with parts.keys.consume() as (k,):
                    with turn():
                        parts.score(scores, q, k)
                    shrink, (new,) = softmax.step(scores, key)
                    parts.clear_unused(steps, k, key)
                    take(shrink, new)
                    if handover and shrink is not None:
                        with handover.weights.produce() as (shared, factors):
                            shared.store(weights)
                            factors.store(shrink)
                    tile.mma(output, weights, parts.operand(steps, k))

    if turns:
        with tile.when(turns.own == plan.groups - 1, "first_turn"):
            turns.pass_on()
    for work in parts.scheduler:
        steps, output = parts.steps_of(work), tile.accumulator(plan.rows, plan.own_width)
        scores = tile.full(tile.fragment_layout(plan.rows, plan.keys), None, name="scores")
        weights = tile.full(scores.layout, None, format, "weights")
        softmax = Softmax(plan, steps, scores.layout, work.column)
        (overlapped if plan.v else in_turn)()
        statistics = (softmax.peak.held(), softmax.total()) if plan.problem.is_softmax else None
        if handover and statistics:
            with handover.statistics.produce() as (peak, total):
                peak.store(statistics[0])
                total.store(statistics[1])
        finish(plan, steps.queries, (work.column, 0), output, output.layout, statistics, staging)
    if turns:
        with tile.when(turns.own == 0, "last_turn"):
            turns.wait()


def other_half(parts: Parts, staging: tile.Staging | None, handover: Handover) -> None:
    plan = parts.plan
    for work in parts.scheduler:
        steps, output = Steps(plan, work), tile.accumulator(plan.rows, plan.own_width)
        flat = output.layout.collapsed(COLUMNS)
        for _ in tile.loop(steps.count, name="step", empty=False):
            with parts.keys.consume() as (k,), handover.weights.consume() as (weights, factors):
                output.set(output * factors.load(flat))
                tile.mma(output, weights, parts.operand(steps, k, plan.own_width))
        with handover.statistics.consume() as (peak, total):
            statistics: Statistics = peak.load(flat), total.load(flat)
        finish(plan, steps.queries, (work.column, plan.own_width), output, output.layout, statistics, staging)

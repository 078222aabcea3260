"""Blackwell's mainloop. Scores, weights and output lie in tensor memory.

A CTA has up to two tiles of 128 queries, each with a warpgroup for its softmax. That takes the scores into
registers at once, so the next are made meanwhile. A third warpgroup rescales the outputs, and finishes them.
A tile of 64 queries leaves half of the lanes empty, and those can hold the other half of a wide output.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from bwgen import tile
from bwgen.kernels.attention.epilogue import finish
from bwgen.kernels.attention.parts import Parts
from bwgen.kernels.attention.plan import Plan
from bwgen.kernels.attention.softmax import Softmax, Statistics
from bwgen.kernels.attention.steps import Steps
from bwgen.tile import COLUMNS, Int, Layout, Pipeline, RegisterTile, SharedTile, Slot, TmemTile

_PIECE = 32  # columns that pass between tensor memory and registers at once, where registers are short


@dataclass(frozen=True)
class Half:
    """The pipelines of one tile of queries."""

    first_row: int
    scores: Pipeline
    weights: Pipeline
    output: Pipeline
    statistics: Pipeline | None  # what the output shrinks by at each step; at the end, bases and sums


def _with_upper(plan: Plan, lower: TmemTile) -> list[TmemTile]:
    """The weights have a copy there, since an A must lie in the lanes of its accumulator."""
    return [lower, lower.upper()] if plan.own_width < plan.width else [lower]


def _layout(plan: Plan, columns: int) -> Layout:
    """A row to each thread, if there are enough."""
    return tile.TmemLayout.accumulator(plan.group_rows, columns).spread(by_row=plan.group_rows == 128)


def issue(parts: Parts, halves: Sequence[Half]) -> None:
    """A half's scores go a step ahead of its product with the values."""
    plan = parts.plan

    def score(half: Half, q: SharedTile, k: SharedTile) -> None:
        for other in halves if plan.shares_scores else ():
            if other is not half:
                other.scores.returned()
        with half.scores.produce() as (scores,):
            parts.score(scores, q, k)

    def attend(half: Half, v: SharedTile) -> None:
        with half.weights.consume() as (lower,), half.output.produce() as (output,):
            for first, weights, own in zip(
                (0, plan.own_width), _with_upper(plan, lower), _with_upper(plan, output), strict=False
            ):
                tile.mma(own, weights, parts.operand(steps, v, first), accumulate=tile.held(has_begun))

    def attend_all(v: SharedTile) -> None:
        for half in halves:
            attend(half, v)
        has_begun.set(True)

    def score_all(queries: Slot, k: SharedTile) -> None:
        for half, q in zip(halves, queries, strict=True):
            score(half, q, k)

    def step(queries: Slot, before: Int) -> None:
        with parts.keys.consume() as slot, ExitStack() as held:
            for half, q in zip(halves, queries, strict=True):
                score(half, q, *slot)
                if half is halves[-1]:
                    slot.release()
                if half is halves[0]:
                    (v,) = held.enter_context(parts.values.consume())
                    parts.clear_unused(steps, v, before)
                attend(half, v)
        has_begun.set(True)

    for work in parts.scheduler:
        steps, has_begun = parts.steps_of(work), tile.variable(False, "has_begun")
        with parts.queries.consume() as queries:
            for key in () if plan.v else steps.all():
                with parts.keys.consume() as (k,):
                    parts.clear_unused(steps, k, key)
                    score_all(queries, k)
                    attend_all(k)
            if plan.v:
                with parts.keys.consume() as (k,):
                    score_all(queries, k)
                for _, before in steps.rest():
                    step(queries, before)
        if plan.v:
            with parts.values.consume() as (v,):
                parts.clear_unused(steps, v, steps.key)
                attend_all(v)


def soften(parts: Parts, half: Half) -> None:
    """Given the first half. The role's twin has the second."""
    plan, layout = parts.plan, _layout(parts.plan, parts.plan.keys)
    for work in parts.scheduler:
        steps, is_first = Steps(plan, work), tile.variable(True, "is_first")
        softmax = Softmax(plan, steps, layout, steps.queries.row + tile.twin_index() * plan.group_rows)
        for key in steps.all():
            with half.scores.consume() as (scores,):
                products = scores.load(layout)
            rescaling, weights = softmax.step(tile.variable(products, "scores"), key)
            if half.statistics and rescaling:
                with tile.when(~is_first, "shrinks"), half.statistics.produce() as (first, _):
                    first.store(rescaling.shrink)
            (rounded,) = [each.to(plan.weights) for each in weights]
            with half.weights.produce() as (lower,):
                for place in _with_upper(plan, lower):
                    place.store(rounded)
            is_first.set(False)
        if half.statistics:
            statistics = softmax.statistics()
            with half.statistics.produce() as (first, second):
                first.store(statistics.base)
                second.store(statistics.total)


def correct(parts: Parts, staging: tile.Staging | None, halves: Sequence[Half]) -> None:
    plan, layout = parts.plan, _layout(parts.plan, parts.plan.own_width)
    flat = layout.collapsed(COLUMNS)
    for work in parts.scheduler:
        steps = Steps(plan, work)
        for _ in tile.loop(1, steps.count, name="step"):
            for half in halves:
                _rescale(plan, half, layout)
        for half in halves:
            statistics = None
            if half.statistics:
                with half.statistics.consume() as (first, second):
                    statistics = Statistics(first.load(flat), second.load(flat))
            with half.output.consume() as (output,):
                for number, own in enumerate(_with_upper(plan, output)):
                    corner = steps.queries.row + half.first_row, number * plan.own_width
                    finish(plan, steps.queries, corner, own, layout, statistics, staging)


def _rescale(plan: Plan, half: Half, layout: Layout) -> None:
    """Most steps change no row's peak by enough to matter, and then the output is not touched."""
    shrink = None
    if half.statistics:
        with half.statistics.consume() as (first, _):
            shrink = first.load(layout.collapsed(COLUMNS))
    with half.output.consume() as (output,):
        if shrink is None:
            return
        with tile.when(tile.in_any_lane(tile.any_of(*(shrink != 1.0).values)), "rescale"):
            columns = tile.power_dividing(output.shape[1], _PIECE)
            for piece in tile.slices(*_with_upper(plan, output), columns=columns, layout=layout):
                own = RegisterTile.of(piece.layout.collapsed(COLUMNS), shrink.values)
                piece.store([tile.packed_multiply(values, own) for values in piece.load()])

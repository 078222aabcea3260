"""Blackwell's mainloop. Scores, weights and output lie in tensor memory.

A CTA has up to two tiles of 128 queries, each with a warpgroup for its softmax. That takes the scores into
registers at once, so the next are made meanwhile. A third warpgroup rescales the outputs, and finishes them.
A lone tile of 128 may have two as well, each with half of a step's keys; their outputs are merged at the end.
A tile of 64 queries leaves half of the lanes empty, and those can hold the other half of a wide output.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
    """The pipelines of one softmax."""

    number: int
    scores: Pipeline
    weights: Pipeline
    output: Pipeline
    statistics: Pipeline | None  # what the output shrinks by at each step; at the end, bases and sums


def _corner(plan: Plan, number: Int) -> tuple[Int, Int]:
    """A half's first row in the tile, and its first key in a step."""
    return (0, number * plan.own_keys) if plan.own_keys < plan.keys else (number * plan.group_rows, 0)


def _with_upper(plan: Plan, lower: TmemTile) -> list[TmemTile]:
    """The weights have a copy there, since an A must lie in the lanes of its accumulator."""
    return [lower, lower.upper()] if plan.own_width < plan.width else [lower]


def _layout(plan: Plan, columns: int) -> Layout:
    """A row to each thread, if there are enough."""
    return tile.TmemLayout.accumulator(plan.group_rows, columns).spread(by_row=plan.group_rows == 128)


def issue(parts: Parts, halves: Sequence[Half]) -> None:
    """A half's scores go a step ahead of its product with the values."""
    plan = parts.plan

    def own_keys(half: Half, whole: SharedTile) -> SharedTile:
        _, first = _corner(plan, half.number)
        return whole[first : first + plan.own_keys, :] if plan.own_keys < plan.keys else whole

    def score(half: Half, queries: Slot, k: SharedTile) -> None:
        q = [*queries][half.number * (plan.own_keys == plan.keys)]
        for other in halves if plan.shares_scores else ():
            if other is not half:
                other.scores.returned()
        with half.scores.produce() as (scores,):
            parts.score(scores, q, own_keys(half, k))

    def attend(half: Half, v: SharedTile) -> None:
        with half.weights.consume() as (lower,), half.output.produce() as (output,):
            for first, weights, own in zip(
                (0, plan.own_width), _with_upper(plan, lower), _with_upper(plan, output), strict=False
            ):
                b = parts.operand(steps, own_keys(half, v), first)
                tile.mma(own, weights, b, accumulate=tile.held(has_begun))

    def attend_all(v: SharedTile) -> None:
        for half in halves:
            attend(half, v)
        has_begun.set(True)

    def score_all(queries: Slot, k: SharedTile) -> None:
        for half in halves:
            score(half, queries, k)

    def step(queries: Slot, before: Int) -> None:
        with parts.keys.consume() as slot, ExitStack() as held:
            for half in halves:
                score(half, queries, *slot)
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
    plan, layout = parts.plan, _layout(parts.plan, parts.plan.own_keys)
    for work in parts.scheduler:
        steps, is_first = Steps(plan, work), tile.variable(True, "is_first")
        row, first_key = _corner(plan, tile.twin_index())
        softmax = Softmax(plan, steps, layout, steps.queries.row + row, first_key)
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

    def statistics_of(half: Half) -> Statistics | None:
        if not half.statistics:
            return None
        with half.statistics.consume() as (first, second):
            return Statistics(first.load(flat), second.load(flat))

    def merge(statistics: Statistics | None, output: TmemTile, half: Half) -> Statistics:
        other = statistics_of(half)
        assert statistics and other
        statistics, shrinks = statistics.merged(other)
        with half.output.consume() as (added,):
            for piece in _pieces([output, added], layout):
                (own, more), (by, more_by) = piece.load(), (_spread(each, piece) for each in shrinks)
                total = tile.packed_fma(own, by, tile.packed_multiply(more, more_by))
                place = output[:, piece.column : piece.column + total.shape[1]]
                place.store(total.pick(place.by_row(), range(total.shape[1])))
        return statistics

    for work in parts.scheduler:
        steps, merges = Steps(plan, work), plan.own_keys < plan.keys
        for _ in tile.loop(1, steps.count, name="step"):
            for half in halves:
                _rescale(plan, half, layout)
        for half in halves[:1] if merges else halves:
            statistics, (row, _) = statistics_of(half), _corner(plan, half.number)
            with half.output.consume() as (output,):
                statistics = merge(statistics, output, halves[1]) if merges else statistics
                for number, own in enumerate(_with_upper(plan, output)):
                    corner = steps.queries.row + row, number * plan.own_width
                    finish(plan, steps.queries, corner, own, layout, statistics, staging)


def _pieces(outputs: Sequence[TmemTile], layout: Layout) -> Iterator[tile.Slice]:
    return tile.slices(*outputs, columns=tile.power_dividing(outputs[0].shape[1], _PIECE), layout=layout)


def _spread(by_row: RegisterTile, piece: tile.Slice) -> RegisterTile:
    return RegisterTile.of(piece.layout.collapsed(COLUMNS), by_row.values)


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
            for piece in _pieces(_with_upper(plan, output), layout):
                piece.store([tile.packed_multiply(values, _spread(shrink, piece)) for values in piece.load()])

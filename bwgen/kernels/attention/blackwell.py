"""Blackwell's mainloop. Scores, weights and output lie in tensor memory, the weights over their own scores.

A CTA has up to two tiles of 128 queries, each with a warpgroup for its softmax, so that the tensor cores work
on one while the other's exponentials are taken. A third warpgroup rescales the outputs, and finishes them.
A tile of 64 queries leaves half of the lanes empty, and those can hold the other half of a wide output.
"""

from __future__ import annotations

from collections.abc import Sequence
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
    scores: Pipeline  # a slot comes back with the weights in it
    output: Pipeline
    statistics: Pipeline | None  # what the output shrinks by at each step; at the end, bases and sums


def _with_upper(plan: Plan, lower: TmemTile) -> list[TmemTile]:
    return [lower, lower.upper()] if plan.own_width < plan.width else [lower]


def _weights_in(plan: Plan, scores: TmemTile) -> list[TmemTile]:
    """An A must lie in the lanes of its accumulator."""
    return _with_upper(plan, scores.alias(tile.TmemLayout.operand(plan.weights, *scores.shape)))


def _layout(plan: Plan, columns: int) -> Layout:
    """A row to each thread, if there are enough."""
    return tile.TmemLayout.accumulator(plan.group_rows, columns).spread(by_row=plan.group_rows == 128)


def issue(parts: Parts, halves: Sequence[Half]) -> None:
    """New scores overwrite weights that an earlier product reads; the order of issue protects those."""
    plan = parts.plan

    def score(half: Half, q: SharedTile, k: SharedTile) -> None:
        with half.scores.produce() as (scores,):
            parts.score(scores, q, k)

    def attend(half: Half, scores: TmemTile, v: SharedTile) -> None:
        with half.output.produce() as (output,):
            for first, weights, own in zip(
                (0, plan.own_width), _weights_in(plan, scores), _with_upper(plan, output), strict=False
            ):
                tile.mma(own, weights, parts.operand(steps, v, first), accumulate=tile.held(has_begun))

    def attend_all(v: SharedTile, key: Int, ago: int = 1) -> None:
        for half in halves:
            (scores,) = half.scores.returned(ago)
            if half is halves[0]:
                parts.clear_unused(steps, v, key)
            attend(half, scores, v)
        has_begun.set(True)

    def score_all(queries: Slot, k: SharedTile) -> None:
        for half, q in zip(halves, queries, strict=True):
            score(half, q, k)

    def step(queries: Slot, before: Int) -> None:
        if len(halves) == 1:  # it has two slots for scores
            with parts.keys.consume() as (k,):
                score_all(queries, k)
            with parts.values.consume() as (v,):
                attend_all(v, before, ago=2)
            return
        with parts.values.consume() as (v,), parts.keys.consume() as (k,):
            parts.clear_unused(steps, v, before)
            for half, q in zip(halves, queries, strict=True):
                with half.scores.produce() as (scores,):
                    attend(half, scores, v)
                    parts.score(scores, q, k)
        has_begun.set(True)

    for work in parts.scheduler:
        steps, has_begun = parts.steps_of(work), tile.variable(False, "has_begun")
        with parts.queries.consume() as queries:
            for key in () if plan.v else steps.all():
                with parts.keys.consume() as (k,):
                    score_all(queries, k)
                    attend_all(k, key)
            if plan.v:
                with parts.keys.consume() as (k,):
                    score_all(queries, k)
                for _, before in steps.rest():
                    step(queries, before)
        if plan.v:
            with parts.values.consume() as (v,):
                attend_all(v, steps.key)


def soften(parts: Parts, half: Half) -> None:
    """Given the first half. The role's twin has the second."""
    plan, layout = parts.plan, _layout(parts.plan, parts.plan.keys)
    columns = tile.power_dividing(plan.keys, _PIECE)
    for work in parts.scheduler:
        steps, is_first = Steps(plan, work), tile.variable(True, "is_first")
        softmax = Softmax(plan, steps, layout, steps.queries.row + tile.twin_index() * plan.group_rows)
        for key in steps.all():
            with half.scores.consume() as slot:
                (scores,) = slot
                rescaling, weights = softmax.step(tile.variable(scores.load(layout), "scores"), key)
                if half.statistics and rescaling:
                    with tile.when(~is_first, "shrinks"), half.statistics.produce() as (first, _):
                        first.store(rescaling.shrink)
                for each in weights:
                    for column in range(0, plan.keys, columns):
                        cut = slice(None), slice(column, column + columns)
                        for place in _weights_in(plan, scores):
                            place[cut].store(each[cut])
                    slot.release()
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

"""Hopper's mainloop. The scores, the weights and the output all stay in a warpgroup's registers.

A step's scores are issued together with the step before's product with V, so its softmax overlaps that. And
the warpgroups take turns to issue, so one's softmax overlaps another's products.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from bwgen import tile
from bwgen.kernels.attention.epilogue import finish
from bwgen.kernels.attention.heuristics import up
from bwgen.kernels.attention.parts import Parts
from bwgen.kernels.attention.plan import Plan
from bwgen.kernels.attention.softmax import OVER_KEYS, Rescaling, Softmax, Statistics
from bwgen.kernels.attention.steps import Steps
from bwgen.tile import COLUMNS, Condition, Int, RegisterTile, SharedTile

_VECTOR = 8  # of bf16
_NARROW = 128  # columns of an output
_ROOMY = 64  # the deepest head that leaves registers to spare


@dataclass(frozen=True)
class Handover:
    """To the warpgroup that has the other half of a wide output."""

    weights: tile.Pipeline  # with what the output shrinks by
    statistics: tile.Pipeline


class Output:
    """8-bit MMAs add in 14 bits, and would lose whole keys of a long row.

    So every few steps the accumulator's leading bits move to shared memory, and only the rest stays.
    """

    def __init__(self, plan: Plan, leading: tile.Slot | None = None) -> None:
        self.accumulator, self._period = (
            tile.accumulator(plan.rows, plan.own_width),
            plan.schedule.promote_every,
        )
        self._leading = leading
        for own, place in self._pieces():
            place.store(own)

    def rescale(self, rescaling: Rescaling | None, step: Int = 1) -> None:
        if rescaling is None:
            return
        is_due: Condition = tile.any_of(rescaling.is_due, bool(self._period) and step % self._period == 0)
        with tile.when(is_due, "rescale"):
            self.complete()
            self.accumulator.set(self.accumulator * rescaling.shrink)
            for own, place in self._pieces():
                place.store(leading := own.to(place.format))
                own.set(own - leading)

    def complete(self) -> None:
        for own, place in self._pieces():
            own.add(place.load(own.layout))

    def _pieces(self) -> Iterator[tuple[RegisterTile, SharedTile]]:
        """A thread has a row of the buffer to itself."""
        for whole in self._leading or ():
            row = tile.thread_index()
            for first in range(0, whole.shape[1], _VECTOR):
                own = self.accumulator.pick(tile.Layout.vector(_VECTOR), range(first, first + _VECTOR))
                yield own, whole[row : row + 1, first : first + _VECTOR]


class Math:
    """One tile, in the warpgroups that take its softmax."""

    def __init__(
        self,
        parts: Parts,
        work: tile.Work,
        turns: tile.Turns | None,
        leading: tile.Slot | None,
        handover: Handover | None,
    ) -> None:
        self.leading, self.handover = leading, handover
        self.parts, self.plan, self.work, self.turns = parts, parts.plan, work, turns
        plan = parts.plan
        self.scores = tile.full(tile.fragment_layout(plan.rows, plan.keys), None, name="scores")
        layout = tile.fragment_layout(plan.rows, plan.keys, plan.weights)
        self.weights = tile.full(layout, None, plan.weights, "weights")

    def overlapped(self) -> None:
        """Weights can be rounded amid their exponentials only once the step before's have been read.

        So those wait for the product with V, unless that is long.
        """
        parts, plan = self.parts, self.plan
        with self._queries() as q:
            if plan.is_shared_out:
                self._begin()
            with parts.keys.consume() as (k,):
                with self._turn():
                    self._score(q, k)
                if not plan.is_shared_out:
                    self._begin()
            steps = self.steps
            rescaling, weights = self.softmax.step(self.scores, steps.key)
            self._take(*weights)
            self._hand_over(rescaling)
            for step, before in steps.rest():
                with parts.values.consume() as (v,):
                    parts.clear_unused(steps, v, before)
                    with parts.keys.consume() as (k,), self._turn():
                        self._score(self._unhoisted(q), k)
                        self._attend(v)
                    rescaling, weights = self.softmax.step(self.scores, steps.key)
                    made = [*weights] if plan.own_width > _NARROW else []
                    tile.mma_wait()
                self._take(*made, *weights)
                self._hand_over(rescaling)
                self.output.rescale(rescaling, step)
        with parts.values.consume() as (v,):
            parts.clear_unused(steps, v, steps.key)
            self._attend(v)

    def in_turn(self) -> None:
        """One product at a time, where registers or stages are too few to overlap them."""
        parts, plan = self.parts, self.plan
        self._begin()
        with self._queries() as q:
            for step, key in self.steps.numbered():
                with parts.keys.consume() as slot:
                    (k,) = slot
                    parts.score(self.scores, q, k)
                    if plan.v:
                        slot.release()
                    rescaling, weights = self.softmax.step(self.scores, key)
                    self.output.rescale(rescaling, step)
                    self._take(*weights)
                    with parts.values.consume() if plan.v else nullcontext(slot) as (v,):
                        parts.clear_unused(self.steps, v, key)
                        self._attend(v)
                        self._hand_over(rescaling)

    def _score(self, q: SharedTile | RegisterTile, k: SharedTile) -> None:
        """Where a cache's columns are shared out, the first ones are in the slot of the values."""
        parts, plan, border = self.parts, self.plan, self.plan.k.first_column
        if not plan.is_shared_out:
            parts.score(self.scores, q, k)
            return
        parts.clear_unused(self.steps, k, self.steps.key)
        tile.mma(self.scores, q[:, border:], k[:, : plan.depth - border], accumulate=False)
        (v,) = parts.values.upcoming()
        tile.mma(self.scores, q[:, :border], v)

    def _hand_over(self, rescaling: Rescaling | None) -> None:
        if self.handover and rescaling:
            with self.handover.weights.produce() as (shared, factors):
                shared.store(self.weights)
                factors.store(rescaling.shrink)

    def _begin(self) -> None:
        self.steps, self.output = self.parts.steps_of(self.work), Output(self.plan, self.leading)
        self.softmax = Softmax(self.plan, self.steps, self.scores.layout, self.steps.queries.row)

    @contextmanager
    def _queries(self) -> Iterator[SharedTile | RegisterTile]:
        """In registers they cost shared memory no reads, and the next tile's can be loaded meanwhile."""
        plan = self.plan
        with self.parts.queries.consume() as slot:
            (whole,) = slot
            q = whole[:, : plan.depth]
            if plan.schedule.a_source == "registers":
                q = q.load(tile.fragment_layout(plan.rows, plan.depth, q.format))
                slot.release()
            yield q

    def _unhoisted(self, q: SharedTile | RegisterTile) -> SharedTile | RegisterTile:
        """ptxas keeps each of its descriptors in two registers, unless they seem to change with the step.

        A formula on the scores of a deep head, or a wide output, needs those registers.
        """
        is_crowded = (self.plan.problem.score.children or self.handover) and self.plan.depth > _ROOMY
        if not (is_crowded and isinstance(q, SharedTile)):
            return q
        zero = tile.least(self.steps.key, 0)  # no key is negative
        return q[zero : zero + self.plan.rows, :]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self.turns:
            self.turns.wait()
        yield
        if self.turns:
            self.turns.pass_on()

    def _take(self, weights: RegisterTile) -> None:
        self.weights.set(tile.reordered(weights) if self.plan.weights.bits == 8 else weights)

    def _attend(self, v: SharedTile) -> None:
        tile.mma(self.output.accumulator, self.weights, self.parts.operand(self.steps, v))


def math(
    parts: Parts,
    staging: tile.Staging | None,
    turns: tile.Turns | None,
    leading: tile.Slot | None,
    handover: Handover | None,
) -> None:
    plan = parts.plan
    if turns:
        with tile.when(turns.own == plan.groups - 1, "first_turn"):
            turns.pass_on()
    for work in parts.scheduler:
        own = Math(parts, work, turns, leading, handover)
        own.overlapped() if plan.overlaps else own.in_turn()
        statistics = own.softmax.statistics() if plan.problem.is_softmax else None
        if handover and statistics:
            with handover.statistics.produce() as (base, total):
                base.store(statistics.base)
                total.store(statistics.total)
        own.output.complete()
        _finish(parts, work, own.steps, 0, own.output.accumulator, statistics, staging)
    if turns:
        with tile.when(turns.own == 0, "last_turn"):
            turns.wait()


def other_half(parts: Parts, staging: tile.Staging | None, handover: Handover) -> None:
    plan = parts.plan
    for work in parts.scheduler:
        steps, output = Steps(plan, work), Output(plan)
        accumulator, flat = output.accumulator, output.accumulator.layout.collapsed(COLUMNS)
        for _ in tile.loop(steps.count, name="step", empty=False):
            with parts.keys.consume() as (k,), handover.weights.consume() as (weights, factors):
                shrink = factors.load(flat)
                output.rescale(Rescaling(tile.in_any_lane(tile.any_of(*(shrink != 1.0).values)), shrink))
                tile.mma(accumulator, weights, parts.operand(steps, k, plan.own_width - plan.k.first_column))
        with handover.statistics.consume() as (base, total):
            statistics = Statistics(base.load(flat), total.load(flat))
        _finish(parts, work, steps, plan.own_width, accumulator, statistics, staging)


def _finish(
    parts: Parts,
    work: tile.Work,
    steps: Steps,
    column: int,
    output: RegisterTile,
    statistics: Statistics | None,
    staging: tile.Staging | None,
) -> None:
    """Where a tile is cut, the last of its parts to end finishes it."""
    plan, queries = parts.plan, steps.queries
    if not plan.is_cut:
        finish(plan, queries, (queries.row, column), output, output.layout, statistics, staging)
        return
    is_crowded = plan.groups > 2 or plan.own_width > _NARROW  # registers cannot hold the output twice
    columns = up(_NARROW // (1 + is_crowded), plan.schedule.slice)
    by_row, rule = ((statistics.base, statistics.total), OVER_KEYS) if statistics else ((), tile.ADD)
    tile.mma_wait()
    with tile.when(queries.row + 16 * tile.warp_index() < queries.end, "has_rows"):
        for first in range(0, plan.own_width, columns):
            own = output[:, first : min(first + columns, plan.own_width)]
            state = [tile.variable(each, "by_row") for each in by_row]
            with tile.combined(parts.scheduler, work, *state, own, merge=rule):
                whole = Statistics(*(each.held() for each in state)) if state else None
                finish(plan, queries, (queries.row, column + first), own, own.layout, whole, staging)

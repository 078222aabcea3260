"""Blackwell's mainloop. Products and sums lie in tensor memory, and weights over their own product.

One thread issues, for attention: the next scores, dK, dQ, the next dP, and dV. So the tensor cores have work
while two warpgroups make either kind of weights. A third sends off dQ, and finishes dK and dV.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from math import gcd

from bwgen import tile
from bwgen.fuse.problem import Expr
from bwgen.kernels.attention.backward import epilogue
from bwgen.kernels.attention.backward.formulas import needs_second
from bwgen.kernels.attention.backward.laps import Laps
from bwgen.kernels.attention.backward.parts import Parts, Tiles, consumed
from bwgen.kernels.attention.backward.plan import GROUPS, Plan
from bwgen.kernels.attention.backward.weights import Weigher
from bwgen.kernels.attention.plan import Load
from bwgen.kernels.common.formulas import Point
from bwgen.tile import Pipeline, RegisterTile, TmemTile


@dataclass(frozen=True)
class Accumulators:
    scores: Sequence[Pipeline]  # for each product; a slot comes back with weights in it
    kept: Pipeline | None
    added: Pipeline | None
    is_added_over_scores: bool


class Phases:
    """The weights that are made from the first product alone are `early`, if one value carries the rest."""

    def __init__(self, plan: Plan) -> None:
        formulas = plan.formulas
        kept = [*dict.fromkeys(formulas.of[total] for total in plan.problem.kept)]
        added = [formulas.of[plan.problem.added]] if plan.problem.added else []
        self.early = [each for each in kept if not needs_second(each) and each not in added]
        others = [each for each in formulas.weights if each not in self.early]
        self.carried = formulas.carried([*others, *formulas.of_scalars])
        self.are_two = len(plan.problem.products) > 1 and len(self.carried) <= 1
        self.early = self.early if self.are_two else []
        self.late = [each for each in kept if each not in self.early]


def _weights_in(plan: Plan, scores: TmemTile, formulas: Sequence[Expr]) -> dict[Expr, TmemTile]:
    """A warpgroup's lie over its own products, so neither waits for the other. Between them is a gap."""
    whole = scores.alias(tile.TmemLayout.operand(plan.format, plan.rows, 2 * plan.keys))
    own = plan.keys // GROUPS
    return {each: whole[:, n * own : (n + 1) * own + plan.keys] for n, each in enumerate(formulas)}


def drained(plan: Plan) -> int:
    """The columns of the added sum that are loaded at once.

    They fill every slot, so tensor memory is free for the next product before any wait for TMA.
    """
    if not (total := plan.problem.added):
        return 0
    return gcd(plan.width_of(total), plan.output_of(total).buffer.layout.columns * plan.room.added_depth)


def issue(parts: Parts, accumulators: Accumulators) -> None:
    """New products overwrite weights that an earlier MMA reads; the order of issue protects those."""
    plan, problem, phases, scores = parts.plan, parts.plan.problem, Phases(parts.plan), accumulators.scores
    first = plan.load_of(problem.products[0][1])
    lasting = {
        plan.load_of(total.operand) for total in problem.kept if plan.formulas.of[total] in phases.late
    }
    overlaps = len(scores) > 1 and (first not in lasting or parts.stepped[first].stages > 1)

    def upcoming(*loads: Load) -> Tiles:
        return {load: parts.stepped[load].upcoming()[load.buffer] for load in loads}

    def score(number: int, tiles: Tiles) -> None:
        if accumulators.added and accumulators.is_added_over_scores and number == len(scores) - 1:
            accumulators.added.returned()
        with scores[number].produce() as (product,):
            parts.score(number, product, {**own, **tiles})

    def begin(lap: Point) -> None:
        parts.clear_stepped(laps, lap, tiles := upcoming(first))
        score(0, tiles)

    def keep(number: int, formulas: Sequence[Expr], tiles: Tiles, has_begun: tile.Reg) -> None:
        (product,) = scores[number].returned()
        weights, own = _weights_in(plan, product, formulas), plan.keys // GROUPS
        for total, accumulator in zip(problem.kept, totals, strict=True):
            if (a := weights.get(plan.formulas.of[total])) is not None:
                b = parts.operand(laps, total, tiles)
                tile.mma(accumulator, a[:, :own], b[:, :own], accumulate=tile.held(has_begun))
                tile.mma(accumulator, a[:, plan.keys :], b[:, own:])
        has_begun.set(True)

    def end(following: Point | None) -> None:
        """The MMAs of a lap's late weights."""
        with ExitStack() as held:
            tiles = {
                x: held.enter_context(y.consume())[x.buffer] for x, y in parts.stepped.items() if x in lasting
            }
            if following:
                begin(following)
            keep(-1, phases.late, tiles, has_late)
        if problem.added and accumulators.added:
            with consumed(parts.weights) as (weights,), accumulators.added.produce() as (share,):
                tile.mma(share, weights.T, parts.operand(laps, problem.added, own), accumulate=False)

    def step(lap: Point) -> None:
        with tile.when(has_early, "after_first"):
            end(lap if overlaps else None)
        with tile.when(~has_early if overlaps else True, "first"):
            begin(lap)
        parts.clear_stepped(laps, lap, others := upcoming(*(x for x in parts.stepped if x is not first)))
        tiles = {**others, **upcoming(first)}
        if len(scores) > 1:
            score(1, tiles)
        if phases.early:
            keep(0, phases.early, tiles, has_early)
        has_early.set(True)
        for load in (load for load in parts.stepped if load not in lasting):
            with parts.stepped[load].consume():
                pass

    for work in parts.scheduler:
        laps, has_early, has_late = Laps(plan, work), *(tile.variable(False, "has_begun") for _ in range(2))
        kept = accumulators.kept.produce() if accumulators.kept else nullcontext(())
        with kept as totals, parts.own.consume() as slot:
            own = parts.own_tiles(laps, slot)
            for lap in laps:
                step(lap)
            end(None)


def weigh(parts: Parts, accumulators: Accumulators) -> None:
    """A warpgroup has half of each row."""
    plan, phases, formulas = parts.plan, Phases(parts.plan), parts.plan.formulas
    layout = tile.Layout.by_row(plan.keys // GROUPS).over_warps(tile.WARPGROUP, GROUPS)
    apart = replace(layout, warps=(*layout.warps[:-1], layout.warps[-1]._replace(across=plan.keys)))

    def store(scores: TmemTile, own: Sequence[Expr], weights: Mapping[Expr, RegisterTile]) -> None:
        for formula, place in _weights_in(plan, scores, own).items():
            place.store(weights[formula].pick(apart, range(len(apart.cells))))

    def first_phase() -> dict[Expr, RegisterTile]:
        with accumulators.scores[0].consume() as (scores,):
            known = weigher.scores(0, scores.load(layout))
            if not phases.are_two:
                return known
            own = [*dict.fromkeys([*phases.early, *phases.carried])]
            values = weigher.evaluated(own, weigher.points(own, known))
            store(scores, phases.early, weigher.rounded({each: values[each] for each in phases.early}))
        return {each: values[each] for each in phases.carried}

    def last_phase(known: dict[Expr, RegisterTile]) -> None:
        own = [each for each in formulas.weights if each not in phases.early]
        with accumulators.scores[-1].consume() as (scores,):
            known |= weigher.scores(len(accumulators.scores) - 1, scores.load(layout))
            weights = weigher.last_weights(own, known)
            store(scores, phases.late, weights)
        parts.share(weights)

    for work in parts.scheduler:
        weigher = Weigher(laps := Laps(plan, work), layout)
        for lap in laps:
            with consumed(parts.vectors) as vectors:
                weigher.start(lap, vectors)
                last_phase(first_phase() if len(accumulators.scores) > 1 else {})
        weigher.finish()


def finish(parts: Parts, accumulators: Accumulators) -> None:
    for work in parts.scheduler:
        laps = Laps(parts.plan, work)
        if accumulators.added:
            for lap in laps:
                with accumulators.added.consume() as (share,):
                    layout = share.by_row() if share.shape[0] > 64 else share.fragments()
                    for piece in tile.slices(share, columns=drained(parts.plan), layout=layout, release=True):
                        epilogue.add(parts, laps, lap, piece.load()[0], (piece.row, piece.column))
        if accumulators.kept:  # the next tile's sums wait for these
            for total in parts.plan.problem.kept:
                epilogue.prepare(laps, total)
            with accumulators.kept.consume() as totals:
                for total, accumulator in zip(parts.plan.problem.kept, totals, strict=True):
                    epilogue.finish(parts, laps, total, accumulator, accumulator.by_row())

"""Hopper's mainloop. The weights stay in registers as the next MMAs' A, unless they are transposed.

The two warpgroups take turns to issue: one makes its weights, or sends off its share of the added sum, while
the tensor cores work for the other.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from bwgen import tile
from bwgen.fuse.problem import Expr
from bwgen.kernels.attention.backward.epilogue import add, finish
from bwgen.kernels.attention.backward.laps import Laps
from bwgen.kernels.attention.backward.parts import Parts, Tiles, consumed
from bwgen.kernels.attention.backward.plan import GROUPS
from bwgen.kernels.attention.backward.weights import Weigher
from bwgen.kernels.common.formulas import Point
from bwgen.tile import RegisterTile


def math(parts: Parts, turns: tile.Turns) -> None:
    plan, problem, formulas = parts.plan, parts.plan.problem, parts.plan.formulas

    @contextmanager
    def turn() -> Iterator[None]:
        turns.wait()
        yield
        turns.pass_on()

    def weigh(lap: Point, tiles: Tiles) -> dict[Expr, RegisterTile]:
        """If the first product comes down to one value for a pair, that is made while the second runs."""
        first, *others = (tile.full(weigher.layout, None, name="scores") for _ in problem.products)
        with turn():
            for number, scores in enumerate((first, *others)):
                parts.score(number, scores, tiles)
        with consumed(parts.vectors) as vectors:
            weigher.start(lap, vectors)
            roots, known = [*formulas.weights, *formulas.of_scalars], weigher.scores(0, first)
            if others and len(carried := formulas.carried(roots)) == 1:
                known = weigher.evaluated(carried, weigher.points(carried, known))
            known |= weigher.scores(1, others[0]) if others else {}
            return weigher.last_weights(formulas.weights, known)

    def multiply(weights: Mapping[Expr, RegisterTile], tiles: Tiles, held: ExitStack) -> RegisterTile | None:
        """What needs the other warpgroup's weights comes last."""
        share = None
        with turn():
            shared = parts.shared(held.enter_context(consumed(parts.weights))) if plan.shares_rows else {}
            with tile.mma_group():
                for total, accumulator in accumulators.items():
                    a = (shared or weights)[formulas.of[total]]
                    tile.mma(accumulator, a, parts.operand(laps, total, tiles))
            if added := problem.added:
                shared = shared or parts.shared(held.enter_context(consumed(parts.weights)))
                share = tile.full(tile.fragment_layout(plan.keys, plan.width_of(added)), None, name="share")
                tile.mma(
                    share, shared[formulas.of[added]].T, parts.operand(laps, added, tiles), accumulate=False
                )
        return share

    def step(lap: Point, own: Tiles) -> None:
        with ExitStack() as held:
            slot = held.enter_context(parts.stepped[plan.stepped[0]].consume())
            tiles = {load: slot[load.buffer] for load in plan.stepped}
            parts.clear_stepped(laps, lap, tiles)
            weights = weigh(lap, {**own, **tiles})
            parts.share(weights)
            share = multiply(weights, {**own, **tiles}, held) if weights else None
        if share is not None:
            add(parts, laps, lap, share)

    with tile.when(turns.own == GROUPS - 1, "first_turn"):
        turns.pass_on()
    for work in parts.scheduler:
        laps = Laps(plan, work)
        weigher = Weigher(laps, tile.fragment_layout(plan.rows, plan.keys))
        accumulators = {total: tile.accumulator(plan.rows, plan.width_of(total)) for total in problem.kept}
        with parts.own.consume() as slot:
            own = parts.own_tiles(laps, slot)
            for lap in laps:
                step(lap, own)
        weigher.finish()
        for total, accumulator in accumulators.items():
            finish(parts, laps, total, accumulator, accumulator.layout)
    with tile.when(turns.own == 0, "last_turn"):
        turns.wait()

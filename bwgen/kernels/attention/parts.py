"""What the roles of an attention kernel share on either chip."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen import tile
from bwgen.kernels.attention.plan import Plan
from bwgen.kernels.attention.steps import Steps
from bwgen.tile import Int, RegisterTile, SharedTile


@dataclass(frozen=True)
class Parts:
    plan: Plan
    scheduler: tile.Scheduler
    queries: tile.Pipeline
    keys: tile.Pipeline
    values: tile.Pipeline  # the keys', where the plan has no load for them
    barrier: tile.Barrier | None  # of the role that multiplies, if it may have to clear rows of the values

    def steps_of(self, work: tile.Work) -> Steps:
        """For the role that multiplies."""
        return Steps(self.plan, work, clears=bool(self.barrier))

    def score(self, scores: tile.Accumulator, q: SharedTile | RegisterTile, k: SharedTile) -> None:
        tile.mma(scores, q[:, : self.plan.depth], k[:, : self.plan.depth], accumulate=False)

    def operand(self, steps: Steps, values: SharedTile, first: int = 0) -> SharedTile:
        """The B of the second product, for an accumulator that starts at the tile's column `first`."""
        start = first if self.plan.v else steps.queries.column + first
        return values[:, start : start + self.plan.own_width // self.plan.cta_group].T

    def clear_unused(self, steps: Steps, values: SharedTile, key: Int) -> None:
        if self.barrier:
            steps.clear_unused(values, key, self.barrier)

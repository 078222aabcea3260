"""How K is divided among the units of work."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.ir.values import Condition, Int
from bwgen.kernel.context import Kernel
from bwgen.plan.work import HANDOVER_STEPS


@dataclass(frozen=True)
class Share:
    """A range of a tile's steps along K, and where the parts of that tile meet."""

    first: Int
    end: Int
    part: Int = 0
    parts: Int = 1
    meeting: Int = 0
    first_slot: Int = 0


class Split:
    """Every tile in the same number of parts, which may be one."""

    def __init__(self, k: Kernel, whole_units: Int, steps: Int, parts: Int) -> None:
        self.b, self.steps, self.parts = k.b, steps, parts
        self.limit = whole_units * parts

    def share(self, unit: Int) -> tuple[Int, Share, Condition]:
        """The whole unit that this one is a part of, which part, and whether there is anything in it."""
        whole, part = unit // self.parts, unit % self.parts
        first, end = (self.b.scaled(n, self.steps) // self.parts for n in (part, part + 1))
        return whole, Share(first, end, part, self.parts, whole, unit - part), True


class Stream:
    """Whole waves, and then a last one whose tiles are all cut at the same steps.

    Only tiles that are at the same step share their loads in L2. If there are clusters enough, each takes one
    equal part. Otherwise each tile has its own cluster, and the spare ones go round doing the tiles' endings.
    """

    def __init__(self, k: Kernel, whole_units: Int, steps: Int, parts: Int) -> None:
        b = k.b
        self.b, self.steps = b, steps
        self.clusters = clusters = b.named("clusters", b.special("nctaid.x") // k.plan.cluster.x)
        self.cluster = b.special("ctaid.x") // k.plan.cluster.x
        self.left_over = whole_units % clusters
        self.in_waves, self.spares = whole_units - self.left_over, clusters - self.left_over
        self.cuts = b.least(clusters // b.most(self.left_over, 1), parts)
        turns = b.named("turns", (clusters - 1) // self.spares)
        balanced = b.most(steps - turns * HANDOVER_STEPS, 0) // (turns + 1)
        ending: Int = b.select(b.all(b.equals(self.cuts, 1), parts > 1), balanced, 0)
        self.quota = b.named("quota", (steps + self.cuts - 1) // self.cuts - ending)
        self.is_spare = b.all(ending > 0, self.cluster >= self.left_over)
        self.limit = self.in_waves + clusters * b.select(self.is_spare, turns, 1)

    def share(self, unit: Int) -> tuple[Int, Share, Condition]:
        b, steps, quota = self.b, self.steps, self.quota
        in_waves, turn = unit < self.in_waves, (unit - self.in_waves) // self.clusters
        visited = self.cluster - self.left_over + turn * self.spares
        tile = b.select(self.is_spare, visited, self.cluster // self.cuts)
        part, parts = b.select(self.is_spare, 1, self.cluster % self.cuts), (steps + quota - 1) // quota
        share = Share(
            b.select(in_waves, 0, part * quota),
            b.select(in_waves, steps, b.least((part + 1) * quota, steps)),
            b.select(in_waves, 0, part),
            b.select(in_waves, 1, parts),
            tile,
            tile * parts,
        )
        exists = b.any(in_waves, b.all(tile < self.left_over, part < parts))
        return b.select(in_waves, unit, self.in_waves + tile), share, exists

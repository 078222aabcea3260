"""How the steps along K are divided among the units of work."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from bwgen.ir.launch import Term
from bwgen.ir.values import Condition, Int
from bwgen.tile.scalars import all_of, any_of, ceil_div, choose, divided, integer, least, most, named, times
from bwgen.tile.trace import trace

N = TypeVar("N", int, Int)
_HANDOVER_STEPS = 6  # along K, that take as long as storing a tile's partial sums; measured on an H100


@dataclass(frozen=True, eq=False)
class Split:
    """A range of a tile's steps, and where the parts of that tile meet."""

    first: Int
    end: Int
    part: Int = 0
    parts: Int = 1
    meeting: Int = 0
    first_slot: Int = 0

    def among(self, first: Int, count: Int) -> tuple[Split, Condition]:
        """The same part of a tile that has only these steps, and whether it gets any."""
        if isinstance(self.parts, int) and self.parts == 1:
            return replace(self, first=first, end=first + count), True
        parts = least(self.parts, count)
        start, end = (first + n * count // parts for n in (self.part, self.part + 1))
        return replace(self, first=start, end=end, parts=parts), self.part < parts


class SplitK:
    """Every tile in the same number of parts, which may be one."""

    def __init__(self, whole_units: Int, steps: Int, parts: Term) -> None:
        self.steps, self.parts, self.limit = steps, parts, whole_units * integer(parts, "parts")

    def split(self, unit: Int) -> tuple[Int, Split, Condition]:
        """The whole unit that this one is a part of, which part, and whether there is anything in it."""
        whole, part = divided(unit, self.parts, "parts")
        first, end = (divided(times(n, self.steps), self.parts, "parts")[0] for n in (part, part + 1))
        return whole, Split(first, end, part, integer(self.parts, "parts"), whole, unit - part), True


class LastWave(Generic[N]):
    """How stream K cuts `left` tiles among more clusters: on the GPU, or as numbers for a cost model.

    Only tiles that are at the same step share their loads in L2. If there are clusters enough, each takes one
    of a tile's equal `cuts`. Otherwise each tile has its own cluster, and the spare ones take `turns` at
    doing a tile's last steps, its `ending`.
    """

    def __init__(self, left: N, clusters: N, steps: N, most_parts: N) -> None:
        self.cuts: N = least(clusters // most(left, 1), most_parts)
        self.turns: N = named("turns", (clusters - 1) // (clusters - left))
        balanced = most(steps - self.turns * _HANDOVER_STEPS, 0) // (self.turns + 1)
        self.ending: N = choose((self.cuts == 1) & (most_parts > 1), balanced, 0)
        self.quota: N = named(
            "quota", ceil_div(steps, self.cuts) - self.ending
        )  # of a cluster that is not spare


class StreamK:
    """Whole waves, and then a last one whose tiles are all cut at the same steps."""

    def __init__(self, whole_units: Int, steps: Int, most_parts: Term) -> None:
        t, parts = trace(), integer(most_parts, "parts")
        self.steps, width = steps, t.program.cluster.x
        self.clusters = clusters = named("clusters", t.b.special("nctaid.x") // width)
        self.cluster, self.left = t.b.special("ctaid.x") // width, whole_units % clusters
        self.in_waves, self.wave = whole_units - self.left, LastWave[Int](self.left, clusters, steps, parts)
        self.is_spare = all_of(self.wave.ending > 0, self.cluster >= self.left)
        self.limit = self.in_waves + clusters * choose(self.is_spare, self.wave.turns, 1)

    def split(self, unit: Int) -> tuple[Int, Split, Condition]:
        steps, quota, cuts = self.steps, self.wave.quota, self.wave.cuts
        in_waves, turn = unit < self.in_waves, (unit - self.in_waves) // self.clusters
        visited = self.cluster - self.left + turn * (self.clusters - self.left)
        tile = choose(self.is_spare, visited, self.cluster // cuts)
        part, parts = choose(self.is_spare, 1, self.cluster % cuts), ceil_div(steps, quota)
        split = Split(
            choose(in_waves, 0, part * quota),
            choose(in_waves, steps, least((part + 1) * quota, steps)),
            choose(in_waves, 0, part),
            choose(in_waves, 1, parts),
            tile,
            tile * parts,
        )
        exists = any_of(in_waves, all_of(tile < self.left, part < parts))
        return choose(in_waves, unit, self.in_waves + tile), split, exists

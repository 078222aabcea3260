"""The shape of a cluster, which of its CTAs share what, and this CTA's place in it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import IntEnum

from bwgen.ir.builder import Builder
from bwgen.ir.values import Condition, Int, Reg, Type
from bwgen.isa.targets import CLUSTER_CTAS, Target
from bwgen.tile.origin import misuse


class Side(IntEnum):
    """An axis of a tile."""

    ROWS = 0
    COLUMNS = 1

    @property
    def other(self) -> Side:
        return Side(1 - self)


@dataclass(frozen=True, slots=True)
class Cluster:
    """`x` CTAs down the result by `y` across it. Ranks run along x first, and so does a pair."""

    x: int = 1
    y: int = 1
    cta_group: int = 1

    @property
    def size(self) -> int:
        return self.x * self.y

    @property
    def tiles(self) -> tuple[int, int]:
        """That it works on at once, along each side. A pair has one."""
        return self.x // self.cta_group, self.y

    def sharers(self, side: Side) -> int:
        """How many CTAs have the same rows of the result, or the same columns, and so of one operand."""
        return self.tiles[side.other]

    def mask(self, side: Side) -> int:
        """Of those that share with rank 0. Every other CTA's is the same, shifted."""
        pitch = self.x if side is Side.ROWS else self.cta_group
        return sum(1 << pitch * place for place in range(self.sharers(side)))

    def neighbours(self, multicast: Collection[Side]) -> int:
        """How many CTAs load into one, itself included.

        Only these hear when it frees a stage. It waits for no other, and could lap that one's barrier.
        """
        return 1 + sum(self.sharers(side) - 1 for side in multicast)

    def check(self, target: Target) -> None:
        if self.cta_group == 2 and not target.has_tmem:
            raise misuse("target-lacks", f"{target} has no CTA pairs", cause="sm_100a has them")
        if self.size > CLUSTER_CTAS:
            message = f"a cluster of {self} has {self.size} CTAs, and the limit is {CLUSTER_CTAS}"
            raise misuse("cluster-size", message)
        if self.x % self.cta_group:
            cause = "a pair is two CTAs along M, so their number must be even"
            raise misuse("cluster-shape", f"a cluster of {self} cannot hold CTA pairs", cause=cause)

    def check_fallback(self, target: Target, preferred: Cluster) -> None:
        if not target.has_tmem:
            raise misuse("target-lacks", f"{target} has no fallback cluster", cause="sm_100a has it")
        self.check(target)
        if preferred.x % self.x or preferred.y % self.y:
            message = f"a fallback cluster of {self} does not divide the cluster of {preferred}"
            cause = "the GPU replaces one cluster by a whole number of smaller ones"
            raise misuse("cluster-shape", message, cause=cause)

    def __str__(self) -> str:
        return f"{self.x} x {self.y}"


class Cta:
    """One CTA of a cluster. With a fallback cluster, the shape too is known only on the GPU."""

    def __init__(
        self, b: Builder, cluster: Cluster, fallback: Cluster | None, rank: int | None = None
    ) -> None:
        """With a `rank` it is that CTA, and all comes out as numbers. Otherwise it is the one that runs."""
        self.b, self.cluster, self.fallback = b, cluster, fallback
        self.x: Int = (rank or 0) % cluster.x
        self.y: Int = (rank or 0) // cluster.x
        self.rank: Int = rank or 0
        if rank is None:
            self.x = b.special("cluster_ctaid.x") if cluster.x > 1 else 0
            self.y = b.special("cluster_ctaid.y") if cluster.y > 1 else 0
            self.rank = b.special("cluster_ctarank") if cluster.size > 1 else 0
        self.half = b.named("half_of_pair", self.x % cluster.cta_group)
        self.is_leader: Condition = b.named("is_leader", self.half == 0)
        self._preferred = b.special("cluster_nctarank") == cluster.size if fallback else True

    def of_shape(self, measure: Callable[[Cluster], int]) -> Int:
        return self.b.select(self._preferred, measure(self.cluster), measure(self.fallback or self.cluster))

    @property
    def leader(self) -> Int:
        return self.rank - self.half

    def turn(self, side: Side) -> Int:
        """This CTA's number among those that share a side."""
        return self.y if side is Side.ROWS else self.x // self.cluster.cta_group

    def sharers(self, side: Side) -> Int:
        """The mask of those CTAs."""
        first = self.x if side is Side.ROWS else self.rank - self.x + self.half
        return self.of_shape(lambda shape: shape.mask(side)) << first

    def neighbours(self, multicast: Collection[Side]) -> Int:
        """The mask of the CTAs that load into this one."""
        masks = [self.sharers(side) for side in sorted(multicast)] or [1 << self.rank]
        return masks[0] | masks[-1]

    def with_partners(self, mask: Int) -> Int:
        """A mask of leaders, and the second CTA of each."""
        return mask | mask << 1 if self.cluster.cta_group == 2 else mask

    def operand(self, name: str, mask: Int) -> Reg:
        return self.b.named(name, self.b.compute("cvt.u16.u32", Type.B16, self.b.held(mask)))

    def address_in(self, rank: Int, address: Reg) -> Reg:
        return self.b.compute("mapa.shared::cluster.u32", Type.I32, address.base, rank) + address.offset

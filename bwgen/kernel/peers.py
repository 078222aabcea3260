"""This CTA's place in its cluster. With a fallback cluster, the shape too is known only on the GPU."""

from __future__ import annotations

from collections.abc import Callable

from bwgen.fuse.problem import Axis
from bwgen.ir.builder import Builder
from bwgen.ir.values import Condition, Int, Reg, Type
from bwgen.plan.cluster import Cluster


class Peers:
    def __init__(self, b: Builder, cluster: Cluster, fallback: Cluster | None) -> None:
        self.b, self.cluster, self.fallback = b, cluster, fallback
        self.x: Int = b.special("cluster_ctaid.x") if cluster.x > 1 else 0
        self.y: Int = b.special("cluster_ctaid.y") if cluster.y > 1 else 0
        self.rank: Int = b.special("cluster_ctarank") if cluster.size > 1 else 0
        self.parity = b.named("second_of_pair", self.x % cluster.cta_group)
        self.is_leader: Condition = b.named("is_leader", b.equals(self.parity, 0))
        self._preferred = b.equals(b.special("cluster_nctarank"), cluster.size) if fallback else True

    def of_shape(self, measure: Callable[[Cluster], int]) -> Int:
        return self.b.select(self._preferred, measure(self.cluster), measure(self.fallback or self.cluster))

    @property
    def leader(self) -> Int:
        return self.rank - self.parity

    def turn(self, side: Axis) -> Int:
        """This CTA's number among those that need the same rows of one operand."""
        return self.y if side is Axis.M else self.x // self.cluster.cta_group

    def sharers(self, side: Axis) -> Int:
        """The mask of those CTAs."""
        first = self.x if side is Axis.M else self.rank - self.x + self.parity
        first = first if side in self.cluster.multicast else self.rank
        return self.of_shape(lambda shape: shape.mask(side)) << first

    def neighbours(self) -> Int:
        """The mask of the CTAs that load into this one."""
        return self.sharers(Axis.M) | self.sharers(Axis.N)

    def with_partners(self, mask: Int) -> Int:
        """A mask of leaders, and the second CTA of each."""
        return mask | mask << 1 if self.cluster.cta_group == 2 else mask

    def operand(self, name: str, mask: Int) -> Reg:
        return self.b.named(name, self.b.compute("cvt.u16.u32", Type.B16, self.b.held(mask)))

    def address_in(self, rank: Int, address: Reg) -> Reg:
        return self.b.compute("mapa.shared::cluster.u32", Type.I32, address.base, rank) + address.offset

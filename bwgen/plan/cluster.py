"""The shape of a cluster, and which of its CTAs share what."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.fuse.problem import Axis
from bwgen.isa.targets import CLUSTER_CTAS, Target
from bwgen.plan.schedule import Refusal, Schedule


@dataclass(frozen=True, slots=True)
class Cluster:
    """`x` CTAs along M by `y` along N. Rank is `x + self.x * y`; a pair is two neighbours along x.

    The masks are those of rank 0; every other CTA's are the same, shifted.
    """

    x: int
    y: int
    cta_group: int
    multicast: frozenset[Axis] = frozenset({Axis.M, Axis.N})  # the sides whose operand is loaded once for all

    @property
    def size(self) -> int:
        return self.x * self.y

    @property
    def pairs(self) -> int:
        """Tiles along M."""
        return self.x // self.cta_group

    def sharers(self, side: Axis) -> int:
        """How many CTAs load the same rows of the operand on that side together."""
        return 1 if side not in self.multicast else self.y if side is Axis.M else self.pairs

    def mask(self, side: Axis) -> int:
        pitch = self.x if side is Axis.M else self.cta_group
        return sum(1 << pitch * place for place in range(self.sharers(side)))

    @property
    def neighbours(self) -> int:
        """The CTAs that load into one CTA, itself included.

        Only these hear when it frees a stage. It waits for no other, and could lap that one's barrier.
        """
        return self.sharers(Axis.M) + self.sharers(Axis.N) - 1

    def __str__(self) -> str:
        return f"{self.x} x {self.y}"


def plan_clusters(target: Target, schedule: Schedule) -> tuple[Cluster, Cluster | None]:
    assert schedule.cluster and schedule.cta_group
    if target.unit == "wgmma":
        if schedule.cta_group == 2:
            raise Refusal("target-lacks", f"{target} has no CTA pairs", "sm_100a has them", cta_group="")
        if schedule.fallback_cluster:
            raise Refusal(
                "target-lacks", f"{target} has no fallback cluster", "sm_100a has it", fallback_cluster=""
            )
    cluster = _checked("cluster", Cluster(*schedule.cluster, schedule.cta_group))
    if schedule.fallback_cluster in (None, schedule.cluster):
        return cluster, None
    assert schedule.fallback_cluster
    fallback = _checked("fallback_cluster", Cluster(*schedule.fallback_cluster, schedule.cta_group))
    if cluster.x % fallback.x or cluster.y % fallback.y:
        raise Refusal(
            "cluster-shape",
            f"a fallback cluster of {fallback} does not divide the cluster of {cluster}",
            "the GPU replaces one cluster by a whole number of smaller ones",
            fallback_cluster="",
            cluster="",
        )
    return cluster, fallback


def _checked(key: str, cluster: Cluster) -> Cluster:
    if cluster.size > CLUSTER_CTAS:
        message = f"a cluster of {cluster} has {cluster.size} CTAs, and the limit is {CLUSTER_CTAS}"
        raise Refusal("cluster-size", message, **{key: ""})
    if cluster.x % cluster.cta_group:
        raise Refusal(
            "cluster-shape",
            f"a cluster of {cluster} cannot hold CTA pairs",
            "a pair is two CTAs along M, so their number must be even",
            **{key: f"{cluster.x} along M", "cta_group": "pairs"},
        )
    return cluster

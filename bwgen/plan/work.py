"""Where tiles come from."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from bwgen.isa.targets import Target
from bwgen.plan.cluster import Cluster
from bwgen.plan.schedule import Refusal, Schedule

DEFAULT_RASTER = 8
HANDOVER_STEPS = 6  # along K, that take as long as storing a tile's partial sums; measured on an H100
_STREAM_K_PARTS = 8


class Source(Enum):
    STRIDED = "each cluster takes every n-th unit"
    STREAM_K = "whole waves, then the last wave's K steps shared evenly"
    COUNTER = "an atomic counter hands out units"
    LAUNCH_CONTROL = "a cluster cancels one that has not started, and does its unit"


@dataclass(frozen=True, slots=True)
class Work:
    """A *unit* is what a cluster does at once: one tile for each pair or CTA, over a range of K."""

    source: Source
    parts: int  # of K; under stream K, the most that one tile is cut into
    band: int  # units along M that are visited together
    max_clusters: int | None

    @property
    def combines(self) -> bool:
        return self.parts > 1


def plan_work(target: Target, schedule: Schedule, cluster: Cluster, fallback: Cluster | None) -> Work:
    if schedule.max_sms and schedule.max_sms < cluster.size:
        message = f"one cluster takes {cluster.size} SMs, more than `max_sms = {schedule.max_sms}`"
        raise Refusal("max-sms", message, max_sms="", cluster=f"{cluster.size} CTAs", cta_group="")
    source = {"static": Source.STRIDED, "stream_k": Source.STREAM_K}.get(
        schedule.scheduler or "", Source.COUNTER
    )
    # Launch control needs the whole grid launched, and the GPU would then fill every SM.
    if source is Source.COUNTER and target.unit == "tcgen05" and not schedule.max_sms:
        source = Source.LAUNCH_CONTROL
    if source is Source.COUNTER and fallback:
        raise Refusal(
            "scheduler",
            "a dynamic scheduler cannot have both `max_sms` and `fallback_cluster`",
            "`max_sms` takes a counter in place of launch control, and a counter hands out whole clusters",
            scheduler="",
            fallback_cluster="",
        )
    return Work(
        source,
        schedule.split_k or (_STREAM_K_PARTS if source is Source.STREAM_K else 1),
        max((schedule.raster or DEFAULT_RASTER) // cluster.pairs, 1),
        schedule.max_sms // cluster.size if schedule.max_sms else None,
    )

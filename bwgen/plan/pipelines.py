"""Rings of full and empty barriers. Counts, fences and draining follow from the agents at the two ends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, Flag, auto

from bwgen.plan.cluster import Cluster
from bwgen.plan.roles import Step


class Signal(Enum):
    """How an agent says that it is done with a slot."""

    BYTES = "one arrival that expects the bytes"
    COPIES = "every thread, when its cp.async copies land"
    WARP = "one lane of each warp"
    COMMIT = "tcgen05.commit"


class Reach(Enum):
    """Whose barrier it tells."""

    OWN = "its own CTA"
    LEADER = "the leader of its pair"
    PAIR = "both CTAs of its pair"
    NEIGHBOURS = "every CTA that loads into it"
    FIRST = "the first CTA of the cluster"
    EVERY = "every CTA of the cluster"


class Touch(Flag):
    """How it reaches the slot's contents."""

    NOTHING = 0
    THREADS = auto()  # ld.shared and st.shared
    ASYNC = auto()  # TMA and the tensor cores, which see shared memory through the async proxy
    TMEM_LOAD = auto()
    TMEM_STORE = auto()
    TMEM_MMA = auto()
    TMEM = TMEM_LOAD | TMEM_STORE | TMEM_MMA


@dataclass(frozen=True, slots=True)
class End:
    step: Step
    signal: Signal
    reach: Reach
    touch: Touch
    warps: int = 1

    def arrivals(self, cluster: Cluster) -> int:
        """On one barrier in one phase, from this agent in all the CTAs."""
        if self.signal is Signal.BYTES:
            return 1
        senders = {
            Reach.LEADER: cluster.cta_group,
            Reach.NEIGHBOURS: cluster.neighbours,
            # Of a pair, only the leader multiplies.
            Reach.FIRST: cluster.size // (cluster.cta_group if self.step is Step.MULTIPLY else 1),
        }.get(self.reach, 1)
        return senders * self.warps * (32 if self.signal is Signal.COPIES else 1)

    def is_remote(self, cluster: Cluster) -> bool:
        if self.reach in (Reach.LEADER, Reach.PAIR):
            return cluster.cta_group == 2
        if self.reach is Reach.NEIGHBOURS:
            return cluster.neighbours > 1 or (self.signal is Signal.COMMIT and cluster.cta_group == 2)
        return self.reach is not Reach.OWN and cluster.size > 1


@dataclass(frozen=True, slots=True)
class Pipeline:
    name: str
    depth: int
    producers: tuple[End, ...]
    consumers: tuple[End, ...]
    # Stands between the full barriers and the agent that multiplies, which then waits on `ready` instead.
    relay: End | None = None
    # More than one: each warp has a ring to itself, and being both of its ends needs no empty barriers.
    rings: int = 1
    # Holds the producer back: a slot is filled only when this agent has said that it will soon be `wanted`.
    throttle: End | None = None

    @property
    def barriers(self) -> dict[str, tuple[End, ...]]:
        """Each array of barriers, and who arrives on it."""
        arrays = {"full": self.producers}
        if self.relay:
            arrays["ready"] = (self.relay,)
        if self.throttle:
            arrays["wanted"] = (self.throttle,)
        if self.rings == 1:
            arrays["empty"] = self.consumers
        return arrays

    def counter(self, barrier: str) -> Callable[[Cluster], int]:
        """The arrivals that complete a phase, in a cluster of any shape."""
        return lambda cluster: sum(end.arrivals(cluster) for end in self.barriers[barrier])

    def is_read_by(self, step: Step) -> bool:
        return any(end.step is step for end in self.consumers)

    def opposite(self, end: End) -> Touch:
        """How the other end reaches a slot."""
        touch = Touch.NOTHING
        for other in self.consumers if end in self.producers or end == self.relay else self.producers:
            touch |= other.touch
        return touch

    def fences_proxy(self, end: End) -> bool:
        """Threads fence before they hand a slot to the async proxy. For cp.async, the relay does."""
        if end == self.relay:
            return any(producer.signal is Signal.COPIES for producer in self.producers)
        return end.signal is Signal.WARP and Touch.THREADS in end.touch and Touch.ASYNC in self.opposite(end)

    def fences_tmem(self, end: End) -> bool:
        return bool(end.touch & Touch.TMEM and self.opposite(end) & Touch.TMEM)

    def drains(self, cluster: Cluster) -> bool:
        """Whether a release could otherwise arrive after its CTA has gone.

        Pairs meet at a cluster barrier before they free tensor memory, which covers what threads signal.
        """
        return self.rings == 1 and any(
            end.signal is Signal.COMMIT or (end.is_remote(cluster) and cluster.cta_group == 1)
            for end in self.consumers
        )

"""Rings of full and empty barriers. Counts, fences and draining follow from the roles at the two ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, Flag, auto

from bwgen.ir import ops
from bwgen.ir.values import at
from bwgen.tile.cluster import Cluster, Side
from bwgen.tile.program import Part, declaring
from bwgen.tile.regions import Region, Space
from bwgen.tile.roles import Role
from bwgen.tile.trace import trace


class Signal(Enum):
    """How a role says that it is done with a slot."""

    BYTES = "one arrival from each warp, which expects its bytes"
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
    TMEM = auto()


@dataclass(frozen=True, eq=False, slots=True)
class End:
    role: Role
    signal: Signal
    reach: Reach
    touch: Touch
    warps: int = 1

    @property
    def expects_for_pair(self) -> bool:
        """A pair's leader expects the bytes of both, unless whole warps wait and so must arrive."""
        return self.signal is Signal.BYTES and self.reach is Reach.LEADER and self.warps == 1


class Ring(Part):
    """Each kind of ring gives its ends to `join`."""

    name: str
    stages: int
    producers: Sequence[End]
    consumers: Sequence[End]
    multicast: frozenset[Side] = frozenset()
    # Stands between the full barriers and the role that multiplies, which then waits on `ready` instead.
    notifier: End | None = None
    # Holds the producer back: a slot is filled only when this role has said that it will soon be `wanted`.
    throttle: End | None = None
    # More than one: each warp has a ring to itself, and being both of its ends needs no empty barriers.
    copies: int = 1

    def join(self, producers: Sequence[End], consumers: Sequence[End]) -> None:
        self.producers, self.consumers, program = producers, consumers, declaring()
        arrays = {"full": producers, "ready": [self.notifier], "wanted": [self.throttle], "empty": consumers}
        self.barriers = {name: [end for end in ends if end] for name, ends in arrays.items() if any(ends)}
        """Each array of barriers, and who arrives on it."""
        if self.copies > 1:
            del self.barriers["empty"]
        self.regions = {
            name: program.reserve(
                Region(f"{self.name}.{name}", Space.SHARED, 8, self.stages * self.copies, 8)
            )
            for name in self.barriers
        }
        program.barriers += self.regions.values()

    def senders(self, end: End, cluster: Cluster) -> int:
        """The CTAs from which one barrier hears of this end."""
        return {
            Reach.LEADER: 1 if end.expects_for_pair else cluster.cta_group,
            Reach.NEIGHBOURS: cluster.neighbours(self.multicast),
            Reach.FIRST: cluster.size // (cluster.cta_group if end.role.ctas == "leader" else 1),
        }.get(end.reach, 1)

    def arrivals(self, end: End, cluster: Cluster) -> int:
        """On one barrier in one phase, from this end in all the CTAs."""
        return self.senders(end, cluster) * end.warps * (32 if end.signal is Signal.COPIES else 1)

    def count(self, barrier: str, cluster: Cluster) -> int:
        """The arrivals that complete a phase."""
        return sum(self.arrivals(end, cluster) for end in self.barriers[barrier])

    def is_remote(self, end: End) -> bool:
        cluster = self.program.cluster
        if end.reach in (Reach.LEADER, Reach.PAIR):
            return cluster.cta_group == 2
        if end.reach is Reach.NEIGHBOURS:
            return cluster.neighbours(self.multicast) > 1
        return end.reach is not Reach.OWN and cluster.size > 1

    def _opposite(self, end: End) -> Touch:
        """How the other end reaches a slot."""
        touch = Touch.NOTHING
        for other in self.consumers if end in self.producers or end is self.notifier else self.producers:
            touch |= other.touch
        return touch

    def fences_proxy(self, end: End) -> bool:
        """Threads fence before they hand a slot to the async proxy. For cp.async, the notifier does."""
        if end is self.notifier:
            return any(producer.signal is Signal.COPIES for producer in self.producers)
        return end.signal is Signal.WARP and Touch.THREADS in end.touch and Touch.ASYNC in self._opposite(end)

    def fences_tmem(self, end: End) -> bool:
        return Touch.TMEM in end.touch and Touch.TMEM in self._opposite(end)

    @property
    def drains(self) -> bool:
        """Whether a release could otherwise arrive after its CTA has gone.

        Pairs meet at a cluster barrier before they free tensor memory, which covers what threads signal.
        """
        return self.copies == 1 and any(
            end.signal is Signal.COMMIT or (self.is_remote(end) and self.program.cluster.cta_group == 1)
            for end in self.consumers
        )

    def set_up(self) -> None:
        t = trace()
        for name, ends in self.barriers.items():
            t.b.comment(f"{self.name}.{name}: from {', '.join(dict.fromkeys(end.role.name for end in ends))}")
            count = t.cta.of_shape(lambda shape, name=name: self.count(name, shape))  # type: ignore[misc]
            for slot in range(self.regions[name].slots):
                t.b.emit(ops.InitBarrier(at(t.address(self.regions[name]) + 8 * slot), count))

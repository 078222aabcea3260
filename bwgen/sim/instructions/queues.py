"""Asynchronous work that a thread or a warp issues in order, and waits for by groups."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from bwgen.sim.clocks import ORDER, VISIBLE, Clock
from bwgen.sim.faults import Site
from bwgen.sim.machine import Task, Warp
from bwgen.sim.mbarrier import Barrier
from bwgen.sim.ordering import Access, Effect


class Queue:
    """Its column of the clocks counts the operations that are known to be complete."""

    def __init__(self, warp: Warp) -> None:
        self.warp = warp
        self.column = warp.cluster.column(self)
        self.issued = 0
        self.last: Access | None = None
        self.groups: deque[int] = deque()  # the count at each commit that has not been waited for
        self.completions: deque[Task] = deque()

    def issue(self, site: Site, *effects: Effect) -> list[Access]:
        """One operation, with an access for each of its effects."""
        self.issued += 1
        accesses = [self.warp.access(effect, site, self.column, self.issued) for effect in effects]
        self.last = accesses[0]
        return accesses

    def commit(self) -> None:
        self.groups.append(self.issued)

    def wait(self, allowed: int, lanes: int) -> None:
        """Until at most that many groups are pending."""
        if done := [self.groups.popleft() for _ in range(len(self.groups) - allowed)]:
            self.warp.lane_order.acquire(lanes, lambda clock: clock.learn(self.column, done[-1]))

    def arrive_later(
        self, barriers: list[Barrier], access: Access, rows: tuple[int, ...], arrivals: int
    ) -> None:
        """Arrive on the barriers when everything issued so far is complete."""
        clock = self.warp.clock.copy()
        clock.learn(self.column, self.issued, (ORDER, VISIBLE, *rows))
        self.warp.tick()
        for barrier in barriers:
            barrier.admit(access, self.warp)
            self.warp.trace("commit", access.site, barrier.named)

        def arrive() -> None:
            for barrier in barriers:
                barrier.signal(access, clock, arrivals)

        later(self.warp, access, arrive, self.completions)


def later(warp: Warp, access: Access, task: Callable[[], None], queue: deque[Task] | None = None) -> None:
    """Leave a task to the scheduler. A fault in it is laid at the statement that issued it."""

    def run() -> None:
        with warp.gpu.findings.at(access.site, access.who):
            task()

    warp.gpu.complete_later(run, queue)


def land(warp: Warp, barrier: Barrier, accesses: list[Access], size: int, move: Task, clock: Clock) -> None:
    """Later, move some data and count its bytes on a barrier. Its accesses end with that phase."""
    barrier.admit(accesses[0], warp)
    barrier.cta.visit(accesses[0], clock)

    def complete() -> None:
        barrier.cta.require_running(accesses[0].doer)
        for access in accesses:
            access.time = barrier.phase + 1
        barrier.signal(accesses[0], clock, 0, size, relaxed=True)
        move()

    later(warp, accesses[0], complete)

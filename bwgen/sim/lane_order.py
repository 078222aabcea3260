"""Order between the lanes of one warp.

For races a warp is one agent, as it is on a GPU while its lanes stay together. The PTX ISA asks for
`bar.warp.sync` all the same, wherever one lane speaks for the others, and this finds where it is missing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np

from bwgen.sim.clocks import EVERY_LANE, Clock
from bwgen.sim.ordering import Access, Path
from bwgen.sim.values import ALL_LANES, lanes_of


class ClockedLanes(Protocol):
    """A warp, as far as order goes: the lanes that have not exited, and the clock that they share."""

    lanes: int
    clock: Clock
    column: int
    time: int

    def tick(self) -> None: ...


class LaneOrder:
    __slots__ = ("busy", "new_clock", "private", "synchronised", "warp")

    def __init__(self, warp: ClockedLanes, new_clock: Callable[[], Clock]) -> None:
        self.warp, self.new_clock = warp, new_clock
        self.busy = 0  # lanes with accesses that the warp's releases do not cover yet
        self.synchronised = 0  # the warp's time at its last barrier
        self.private: dict[int, Clock] = {}  # what each set of lanes has learnt since

    def accessed(self, access: Access, lanes: int) -> Access:
        access.lanes = lanes
        if lanes & lanes - 1:
            self.busy |= lanes
        return access

    def release(self, lanes: int) -> None:
        """These lanes are about to pass on what they have done."""
        if self.busy and not self.busy & self.warp.lanes & ~lanes:
            self.busy = 0
            self.warp.clock.learn(self.warp.column, self.warp.time, (EVERY_LANE,))
            self.warp.tick()

    def acquire(self, lanes: int, learn: Callable[[Clock], None]) -> None:
        warp = self.warp
        if self.private or warp.lanes & ~lanes:
            if not self.private:
                self.private[ALL_LANES] = warp.clock.copy()
            if lanes not in self.private:
                self.private[lanes] = self.new_clock()
            learn(self.private[lanes])
        learn(warp.clock)

    def synchronise(self) -> None:
        self.release(ALL_LANES)
        self.synchronised, self.private = self.warp.time, {}
        self.warp.tick()

    def lacks_barrier(self, earlier: Access, later: Access, clock: Clock) -> bool:
        """For two accesses that are in order between warps."""
        one_warp = earlier.who is later.who
        if one_warp and earlier.effect.path is Path.THREAD and later.effect.path in _BY_LANES:
            return earlier.time > self.synchronised and _cross(earlier, later)
        if earlier.lanes & earlier.lanes - 1 and not earlier.known(clock, EVERY_LANE):
            return True
        if not (self.private and later.lanes):
            return False
        informed = 0
        for lanes, learnt in self.private.items():
            informed |= lanes * earlier.known(learnt)
        return bool(informed and later.lanes & ~informed)


_BY_LANES = (Path.THREAD, Path.CP_ASYNC)


def _cross(a: Access, b: Access) -> bool:
    """Whether some byte of shared memory is touched by one lane and then by another."""
    if a.footprint is None or b.footprint is None:
        return False
    (a_offsets, a_size), (b_offsets, b_size) = a.footprint, b.footprint
    a_lanes, b_lanes = lanes_of(a.lanes), lanes_of(b.lanes)
    if len(a_offsets) not in (1, len(a_lanes)) or len(b_offsets) not in (1, len(b_lanes)):
        return True  # a matrix, whose rows are spread over the lanes
    distance = b_offsets - a_offsets[:, None]
    return bool(((distance < a_size) & (distance > -b_size) & np.not_equal.outer(a_lanes, b_lanes)).any())

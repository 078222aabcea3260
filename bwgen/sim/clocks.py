"""Vector clocks: what a warp, or a barrier's phase, is known to come after.

A column belongs to something that counts its own progress: a warp, a barrier's phases, one thread's tensor
core queue or its bulk groups. Each row is a different strength of "after".
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from bwgen.sim.values import Array

ORDER = 0  # it has executed; even relaxed synchronisation passes this on
FENCED = 1  # and then came fence.mbarrier_init, tcgen05.fence::before_thread_sync or tcgen05.commit
VISIBLE = 2  # by release and acquire
SHARED_PROXY = 3  # and then came a proxy fence for shared memory
GLOBAL_PROXY = 4  # or one for global memory
MAP_RELEASED = 5  # or a tensor-map proxy fence that releases
MAP_ACQUIRED = 6  # and after that one that acquires
EVERY_LANE = 7  # it is visible, and each lane that made the access took part in the release
ROWS = 8

NEVER = 1 << 30  # the time of work that is still in flight

Knowledge = Mapping[int, Array]  # times by cluster. Neither it nor its arrays ever change.
NOTHING: Knowledge = {}


def _widened(times: Array, columns: int) -> Array:
    return times if times.shape[1] >= columns else np.pad(times, ((0, 0), (0, columns - times.shape[1])))


def merged(a: Knowledge, b: Knowledge) -> Knowledge:
    """Both together. It is `a` or `b` itself where that says everything, which keeps later merges free."""
    if a is b or not b:
        return a
    both = dict(b)
    for cluster, times in a.items():
        other = both.setdefault(cluster, times)
        if other is not times:
            columns = max(times.shape[1], other.shape[1])
            ours, theirs = _widened(times, columns), _widened(other, columns)
            if (ours > theirs).any():
                both[cluster] = np.maximum(ours, theirs) if (theirs > ours).any() else times
    for known in (b, a):
        if len(known) == len(both) and all(known[cluster] is times for cluster, times in both.items()):
            return known
    return both


class Clock:
    """Times within one cluster, and what has been learnt of other clusters through global memory."""

    __slots__ = ("cluster", "foreign", "times")

    def __init__(self, cluster: int, times: Array, foreign: Knowledge = NOTHING) -> None:
        self.cluster = cluster
        self.times = times
        self.foreign = foreign

    @staticmethod
    def zero(cluster: int, columns: int) -> Clock:
        return Clock(cluster, np.zeros((ROWS, columns), np.int32))

    def copy(self) -> Clock:
        return Clock(self.cluster, self.times.copy(), self.foreign)

    def time(self, row: int, cluster: int, column: int) -> int:
        times = self.times if cluster == self.cluster else self.foreign.get(cluster)
        return 0 if times is None or column >= times.shape[1] else times.item(row, column)

    def learn(self, column: int, time: int, rows: tuple[int, ...] = (ORDER, VISIBLE)) -> None:
        if column >= self.times.shape[1]:
            self.times = _widened(self.times, 1 << column.bit_length())
        if time > self.times.item(rows[-1], column):
            for row in rows:
                self.times[row, column] = time

    def _aligned(self, times: Array) -> Array:
        if times.shape == self.times.shape:
            return times
        self.times = _widened(self.times, times.shape[1])
        return _widened(times, self.times.shape[1])

    def join(self, other: Clock, relaxed: bool = False) -> None:
        times = self._aligned(other.times)
        if relaxed:
            np.maximum(self.times[:VISIBLE], times[:VISIBLE], out=self.times[:VISIBLE])
            return
        np.maximum(self.times, times, out=self.times)
        if other.foreign is not self.foreign:
            self.foreign = merged(self.foreign, other.foreign)

    def meet(self, other: Clock) -> None:
        """Keep what both know of this cluster."""
        times = self._aligned(other.times)
        np.minimum(self.times, times, out=self.times)

    def fence(self, row: int, source: int = VISIBLE) -> None:
        """Everything that is known in the row `source` has now passed a fence."""
        np.maximum(self.times[row], self.times[source], out=self.times[row])
        if row != SHARED_PROXY and self.foreign:
            self.foreign = {cluster: times.copy() for cluster, times in self.foreign.items()}
            for times in self.foreign.values():
                np.maximum(times[row], times[source], out=times[row])

    def export(self) -> Knowledge:
        return {**self.foreign, self.cluster: self.times.copy()}

    def absorb(self, knowledge: Knowledge) -> None:
        if self.cluster in knowledge:
            self.join(Clock(self.cluster, knowledge[self.cluster]))
            knowledge = {cluster: times for cluster, times in knowledge.items() if cluster != self.cluster}
        self.foreign = merged(self.foreign, knowledge)

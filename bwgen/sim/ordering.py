"""Accesses, and the verdict on two that conflict: in order, worth a note, or a race."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from bwgen.sim.clocks import FENCED, GLOBAL_PROXY, NEVER, ORDER, SHARED_PROXY, VISIBLE, Clock
from bwgen.sim.faults import Site
from bwgen.sim.values import Array


class Path(Enum):
    """The way by which an access reaches memory."""

    THREAD = auto()
    CP_ASYNC = auto()  # asynchronous, but in the generic proxy
    ASYNC_PROXY = auto()
    TENSOR_MEMORY = auto()


@dataclass(frozen=True, slots=True, eq=False)
class Effect:
    """A kind of access. `awaited_by` is what must come between it and a later access that conflicts."""

    noun: str
    writes: bool
    path: Path
    awaited_by: str
    strong: bool = False  # atomic, so it does not conflict with another that is


_BARRIER = "a barrier, or a release and an acquire"
_MBARRIER = "a wait on the mbarrier phase that counts its bytes"
_COMMIT = "tcgen05.commit by the same thread and a wait on that mbarrier"
_GROUP = "cp.async.wait_group, or cp.async.mbarrier.arrive and a wait, and a barrier for other warps"
_BULK = "cp.async.bulk.commit_group and wait_group{} by the same thread, and a barrier for other warps"

LOAD = Effect("load", False, Path.THREAD, _BARRIER)
STORE = Effect("store", True, Path.THREAD, _BARRIER)
ATOMIC_LOAD = Effect("atomic load", False, Path.THREAD, _BARRIER, strong=True)
ATOMIC_STORE = Effect("atomic update", True, Path.THREAD, _BARRIER, strong=True)
BARRIER_INIT = Effect("mbarrier.init", True, Path.THREAD, _BARRIER)
BARRIER_INVAL = Effect("mbarrier.inval", True, Path.THREAD, _BARRIER)
ARRIVAL = Effect("arrival", False, Path.THREAD, _BARRIER)
JOINT_ARRIVAL = Effect("arrival", False, Path.THREAD, _BARRIER)  # its lanes go to several CTAs
WAIT = Effect("wait", False, Path.THREAD, _BARRIER)
CP_ASYNC_READ = Effect("cp.async read", False, Path.CP_ASYNC, _GROUP)
CP_ASYNC_WRITE = Effect("cp.async write", True, Path.CP_ASYNC, _GROUP)
ST_ASYNC = Effect("st.async", True, Path.CP_ASYNC, _MBARRIER)
RED_ASYNC = Effect("asynchronous reduction", True, Path.CP_ASYNC, _MBARRIER, strong=True)
COPY_READ = Effect("TMA read", False, Path.ASYNC_PROXY, _MBARRIER)
COPY_WRITE = Effect("TMA load", True, Path.ASYNC_PROXY, _MBARRIER)
RESPONSE = Effect("launch-control response", True, Path.ASYNC_PROXY, _MBARRIER)
BULK_READ = Effect("TMA store's read", False, Path.ASYNC_PROXY, _BULK.format(".read"))
BULK_WRITE = Effect("TMA store", True, Path.ASYNC_PROXY, _BULK.format(" (without .read)"))
BULK_REDUCE = Effect("TMA reduction", True, Path.ASYNC_PROXY, _BULK.format(" (without .read)"), strong=True)
WGMMA_READ = Effect(
    "wgmma read", False, Path.ASYNC_PROXY, "wgmma.commit_group and wait_group, then a barrier"
)
TENSOR_READ = Effect("tensor core read", False, Path.ASYNC_PROXY, _COMMIT)
COMMIT = Effect("tcgen05.commit", False, Path.ASYNC_PROXY, "a wait on the mbarrier that it signals")
MMA_RESULT = Effect("MMA", True, Path.TENSOR_MEMORY, _COMMIT)
MMA_OPERAND = Effect("MMA's read", False, Path.TENSOR_MEMORY, _COMMIT)
TMEM_COPY = Effect("tcgen05.cp", True, Path.TENSOR_MEMORY, _COMMIT)
TMEM_LOAD = Effect("tcgen05.ld", False, Path.TENSOR_MEMORY, "tcgen05.wait::ld, then a barrier")
TMEM_STORE = Effect("tcgen05.st", True, Path.TENSOR_MEMORY, "tcgen05.wait::st, then a barrier")
TMEM_FREE = Effect("tcgen05.dealloc", True, Path.TENSOR_MEMORY, _BARRIER)

_PIPELINED = {  # pairs that keep their order within one warp; PTX ISA, "Pipelined tcgen05 Instructions"
    (TMEM_COPY, MMA_OPERAND),
    (TMEM_COPY, MMA_RESULT),
    (TMEM_COPY, TMEM_COPY),  # through the MMA that reads the first
    (MMA_OPERAND, MMA_RESULT),
    (MMA_OPERAND, TMEM_COPY),
    (TMEM_STORE, TMEM_LOAD),
    (TMEM_STORE, TMEM_STORE),
    (TMEM_LOAD, TMEM_STORE),
}


@dataclass(slots=True, eq=False)
class Access:
    """It is over for any clock that has reached `time` in its column."""

    effect: Effect
    site: Site
    who: str
    cluster: int
    column: int
    time: int
    accumulator: object = None  # an MMA's address and shape
    issue: Access | None = None  # the place of a tcgen05.ld or commit in its own warp's time
    tracked: Access | None = None  # the last MMA or copy before a tcgen05.commit
    lanes: int = 0  # that made a plain load or store
    footprint: tuple[Array, int] | None = None  # its offsets in the CTA's shared memory, and their size

    def known(self, clock: Clock, row: int = ORDER) -> bool:
        return clock.time(row, self.cluster, self.column) >= self.time

    def has_only_to_arrive(self, clock: Clock) -> bool:
        """Whether it is a tcgen05.commit that has been issued, and whose work is known to be over."""
        steps = self.issue, self.tracked
        return self.effect is COMMIT and all(step.known(clock) for step in steps if step)

    @property
    def doer(self) -> str:
        return f"the {self.effect.noun} by {self.who}"


@dataclass(frozen=True, slots=True)
class Verdict:
    """Why two accesses are not in order. With a `note` code it is tolerated; without, it is a race."""

    reason: str
    note: str = ""


def judge(earlier: Access, later: Access, clock: Clock, fenced: Clock | None, space: str) -> Verdict | None:
    """`clock` is that of the later access; `fenced` was its warp's at the last fence::after_thread_sync."""
    before, after = earlier.effect, later.effect
    if before.path is Path.TENSOR_MEMORY:
        return _judge_tensor_memory(earlier, later, clock, fenced)
    if not earlier.known(clock, VISIBLE if before.path is Path.THREAD or space == "global" else ORDER):
        return _unordered(earlier, clock)
    if after.path is not Path.ASYNC_PROXY or before.path is Path.ASYNC_PROXY:
        return None
    if earlier.known(clock, GLOBAL_PROXY if space == "global" else SHARED_PROXY):
        return None
    reason = f"no fence.proxy.async for {space} memory comes between the {before.noun} and the {after.noun}"
    fatal = before.path is Path.THREAD and before.writes and not after.writes
    return Verdict(reason, "" if fatal else "proxy-fence")


def _unordered(earlier: Access, clock: Clock) -> Verdict:
    noun = earlier.effect.noun
    if earlier.known(clock):
        return Verdict(f"only relaxed synchronisation follows the {noun}, and that does not order memory")
    state = "is still in flight" if earlier.time == NEVER else "need not have finished"
    return Verdict(f"the {noun} {state}; ordering it takes {earlier.effect.awaited_by}")


def _judge_tensor_memory(
    earlier: Access, later: Access, clock: Clock, fenced: Clock | None
) -> Verdict | None:
    pair, one_warp = (earlier.effect, later.effect), earlier.who is later.who
    chained = pair == (MMA_RESULT, MMA_RESULT) and earlier.accumulator == later.accumulator
    if one_warp and (chained or pair in _PIPELINED):
        return None
    if not earlier.known(clock):
        if later.effect is TMEM_FREE and earlier.issue and earlier.issue.known(clock):
            return Verdict("no tcgen05.wait::ld follows the last tcgen05.ld", "tcgen05-wait")  # as in CUTLASS
        return _unordered(earlier, clock)
    by_threads = earlier.effect in (TMEM_LOAD, TMEM_STORE)
    if (one_warp and by_threads) or later.effect is TMEM_FREE:
        return None
    if by_threads and not earlier.known(clock, FENCED):
        return Verdict(f"no tcgen05.fence::before_thread_sync follows the {pair[0].noun}", "tcgen05-fence")
    if fenced is None or not earlier.known(fenced):
        return Verdict(f"no tcgen05.fence::after_thread_sync precedes the {pair[1].noun}", "tcgen05-fence")
    return None

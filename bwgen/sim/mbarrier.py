"""An mbarrier: its phases, the knowledge that they pass on, and the diagnosis of one that is misused."""

from __future__ import annotations

from collections import Counter

from bwgen.sim.accesses import find
from bwgen.sim.clocks import EVERY_LANE, FENCED, ORDER, VISIBLE, Clock
from bwgen.sim.decoding import Pointer
from bwgen.sim.faults import Fault
from bwgen.sim.machine import Cluster, Cta, CtaRegion, Strand, Warp, wake_all
from bwgen.sim.ordering import COMMIT, JOINT_ARRIVAL, Access, Path
from bwgen.sim.values import WORD, Value

LIMIT = (1 << 20) - 1  # of the counts

Signal = tuple[Access, Clock, int, int, bool]  # the arguments of `Barrier.signal`


class Barrier:
    """In a run that goes on after races, a signal that comes too early is held until it can count."""

    def __init__(self, cta: Cta, offset: int) -> None:
        self.cta, self.offset, self.race = cta, offset, cta.gpu.findings.race
        self.by_offset = barriers_of(cta)  # it stays among them until it is invalidated
        self.init: Access | None = None
        self.invalidated: Clock | None = None  # what mbarrier.inval came after
        self.held: list[Signal] = []
        self.column = cta.cluster.column(self)
        self.phase = self.expected = self.pending = 0
        self.bytes_expected = self.bytes_landed = 0
        self.gathered = cta.cluster.new_clock()
        self.completed: Clock | None = None  # what a wait for the last phase learns
        self.sleepers: list[Strand] = []
        self.watchers: dict[Warp, Access] = {}  # the waits that passed since the last phase completed
        self.seen: dict[Warp, int] = {}  # how many phases each warp has seen complete
        self.waits: Counter[Warp] = Counter()  # how many of each warp's have passed
        self.excused: set[Warp] = set()  # whose next wait passes at any parity
        self.signals: list[tuple[Access, int, int]] = []  # this phase's: arrivals, bytes
        self.last_signals = self.signals

    def initialise(self, expected: int, init: Access) -> None:
        if not 1 <= expected <= LIMIT:
            raise Fault("illegal", f"an mbarrier's count must be from 1 to {LIMIT}, not {expected}")
        self.init, self.expected, self.pending = init, expected, expected
        self._release_held()

    @property
    def name(self) -> str:
        return self.cta.name_of(self.offset, barrier=True)

    def named(self) -> str:
        return self.name

    @property
    def title(self) -> str:
        return f"the mbarrier {self.name} of {self.cta.name}"

    def admit(self, access: Access, warp: Warp) -> None:
        """Check that an operation is sure to find the barrier there."""
        init, clock = self.init, warp.clock
        if init and not (init.known(clock, VISIBLE) or init.known(clock, FENCED)):
            if init.known(clock):
                lack = (
                    "no fence.mbarrier_init comes between an mbarrier.init and the relaxed barrier after it"
                )
                warp.gpu.report.note("mbarrier-init", lack, (init.site, init.who))
            else:
                message = f"{access.doer} races with the initialisation of {self.title}"
                self.race(Fault("race", message).at(init.site, init.who))
        if self.cta is not warp.cta:
            self.cta.visit(access, clock)

    def expect(self, size: int) -> None:
        self.bytes_expected += size
        if abs(self.bytes_expected - self.bytes_landed) > LIMIT:
            raise Fault("illegal", f"{self.title} is told to expect more than {LIMIT} bytes")

    def signal(
        self, access: Access, clock: Clock, arrivals: int, size: int = 0, relaxed: bool = False
    ) -> None:
        """Some arrivals, or bytes that land. `clock` is what the signal comes after."""
        if self.by_offset.get(self.offset) is not self:
            if self.invalidated and access.has_only_to_arrive(self.invalidated):
                return self._note_unseen(access)
            return self.race(Fault("race", f"{access.doer} reaches {self.title} after mbarrier.inval"))
        if self.init and arrivals and not self.pending:
            message = (
                f"{access.doer} is meant for a later phase of {self.title}: phase {self.phase} has all its"
            )
            self.race(
                Fault("race", f"{message} arrivals and still waits for bytes{self._history(self.signals)}")
            )
        elif arrivals <= self.pending and clock.time(ORDER, clock.cluster, self.column) < self.phase:
            self._unordered(access, clock, arrivals)
        self._count(access, clock, arrivals, size, relaxed)

    def _count(self, access: Access, clock: Clock, arrivals: int, size: int, relaxed: bool) -> None:
        if not self.init or (arrivals and not self.pending):
            return self.held.append((access, clock.copy(), arrivals, size, relaxed))
        if arrivals > self.pending:
            message = (
                f"{arrivals} arrivals reach {self.title}, and phase {self.phase} lacks only {self.pending}"
            )
            raise Fault("illegal", f"{message} of its {self.expected}{self._history(self.signals)}")
        self.gathered.join(clock, relaxed)
        self.signals.append((access, arrivals, size))
        self.pending -= arrivals
        self.bytes_landed += size
        self.cta.gpu.progress += 1
        if not self.pending and self.bytes_landed == self.bytes_expected:
            self._complete(access)

    def _release_held(self) -> None:
        held, self.held = self.held, []
        for signal in held:
            self._count(*signal)

    def _unordered(self, access: Access, clock: Clock, arrivals: int) -> None:
        """A signal by a warp that has not seen the last phase complete, not even through others."""
        earlier = [signal for signal, _, _ in self.last_signals]
        if all(signal.effect is JOINT_ARRIVAL and signal.known(clock) for signal in earlier):
            message = (
                "one instruction arrives at the mbarriers of several CTAs, and only a wait on another of "
                f"them orders the next arrival at {self.title}"
            )
            return self.cta.gpu.report.note("joint-arrive", message, (access.site, access.who))
        last, what = self.phase - 1, "arrivals" if arrivals else "bytes"
        message = (
            f"{access.doer} may count toward phase {last} or phase {self.phase} of {self.title}\n"
            f"  nothing orders it after phase {last}: that expects too few {what}, or a wait is missing"
        )
        self.race(Fault("race", message + self._history(self.last_signals, f"phase {last} was completed by")))

    def _complete(self, last: Access) -> None:
        for wait in self.watchers.values():
            if not wait.known(self.gathered):
                seen = f"has seen phase {self.phase - 1}" if self.phase else "for a fresh barrier has passed"
                message = (
                    f"{wait.who} can be lapped on {self.title}: phase {self.phase} may complete before "
                    f"that warp's wait {seen}, and then the parity is wrong"
                )
                self.race(Fault("race", message).at(wait.site, wait.who))
            elif wait.lanes & wait.lanes - 1 and not wait.known(self.gathered, EVERY_LANE):
                message = "no bar.warp.sync keeps the lanes that do not arrive from being lapped in this wait"
                self.cta.gpu.report.note("warp-sync", message, (wait.site, wait.who))
        self.phase += 1
        self.pending, self.bytes_expected, self.bytes_landed = self.expected, 0, 0
        self.gathered.learn(self.column, self.phase)
        self.completed = self.gathered.copy()
        self.watchers, self.signals, self.last_signals = {}, [], self.signals
        wake_all(self.sleepers)
        self._release_held()

    def observe(self, warp: Warp, lanes: int, wait: Access, relaxed: bool, loops: bool) -> None:
        """A wait has passed. One that does not loop only peeks, and loses nothing by coming late."""
        if completed := self.completed:
            warp.lane_order.acquire(lanes, lambda clock: clock.join(completed, relaxed))
        self.seen[warp] = self.phase
        self.waits[warp] += 1
        self.excused.discard(warp)
        if loops:
            self.watchers[warp] = warp.lane_order.accessed(wait, lanes)
        warp.trace("wait", wait.site, self.named, self.phase - 1)

    def excuse_lapped(self) -> bool:
        """Wake the warps whose phase has long completed. Says whether there were any."""
        lapped = {strand.warp for strand in self.sleepers if self.waits[strand.warp] < self.phase}
        if lapped:
            self.excused |= lapped
            wake_all(self.sleepers)
        return bool(lapped)

    def invalidate(self, access: Access, warp: Warp) -> None:
        self.admit(access, warp)
        observed = warp.clock.time(ORDER, warp.clock.cluster, self.column) == self.phase
        unobserved = [signal for signal, _, _ in self.signals + ([] if observed else self.last_signals)]
        for use in [*self.watchers.values(), *(signal for signal, _, _ in self.last_signals + self.signals)]:
            # An arrival that no wait has seen may still be on its way, unless a release follows it.
            row = VISIBLE if use.effect.path is Path.THREAD and use in unobserved else ORDER
            if not (use.known(warp.clock, row) or use.has_only_to_arrive(warp.clock)):
                message = f"{access.doer} races with {use.doer}, on {self.title}"
                self.race(Fault("race", message).at(use.site, use.who))
        if commit := next((use for use in unobserved if use.effect is COMMIT), None):
            self._note_unseen(commit)
        if self.sleepers:
            waiter = self.sleepers[0].warp.name
            return self.race(Fault("race", f"{access.doer} reaches {self.title} while {waiter} waits on it"))
        del self.by_offset[self.offset]
        self.invalidated = warp.clock.copy()

    def _note_unseen(self, commit: Access) -> None:
        """Another commit has shown that the MMAs are over. The ISA does not order the two arrivals."""
        message = "no wait has seen this tcgen05.commit arrive before its mbarrier is invalidated"
        self.cta.gpu.report.note("commit-wait", message, (commit.site, commit.who))

    def explain(self, warp: Warp, parity: int) -> str:
        """Why a wait does not pass."""
        text = f"waits for phase {self.phase} (parity {parity}) of {self.title}, which "
        if not self.init:
            return text + "is not initialised"
        lacks = [f"lacks {self.pending} of its {self.expected} arrivals"] if self.pending else []
        missing = self.bytes_expected - self.bytes_landed
        if missing > 0:
            lacks.append(f"lacks {missing} of the {self.bytes_expected} bytes that it expects")
        elif missing:
            lacks.append(f"has got {-missing} bytes more than the {self.bytes_expected} that it expects")
        text += " and ".join(lacks) + self._history(self.signals)
        if not self.signals:
            text += self._history(self.last_signals, "the phase before was completed by")
            text += f"\n      it was initialised at line {self.init.site.line}"
        if self.phase >= self.seen.get(warp, 0) + 2:
            text += f"\n      this warp has seen only {self.seen.get(warp, 0)} phases: it may be lapped"
        return text

    @staticmethod
    def _history(signals: list[tuple[Access, int, int]], title: str = "so far") -> str:
        totals: Counter[tuple[str, str, int]] = Counter()
        for access, arrivals, size in signals:
            totals["arrival" if arrivals else "byte", access.who, access.site.line] += arrivals or size
        found = [
            f"{count} {unit}{'s' * (count != 1)} from {who} at line {line}"
            for (unit, who, line), count in totals.items()
        ]
        return f"\n      {title}: {'; '.join(found[:8])}{'; ...' * (len(found) > 8)}" if found else ""


class BarrierTables:
    """Each CTA's mbarriers, by offset. The cluster holds them, as a signal can come after a CTA's exit."""

    def __init__(self, cluster: Cluster) -> None:
        self.by_rank: list[dict[int, Barrier]] = [{} for _ in cluster.ctas]


def barriers_of(cta: Cta) -> dict[int, Barrier]:
    return cta.cluster.unit(BarrierTables).by_rank[cta.rank]


def barrier_place(s: Strand, r: list[Value], pointer: Pointer, lane: int) -> tuple[Cta, int]:
    address = s.at(r[pointer.slot], lane, "an mbarrier's address") + pointer.offset
    space = pointer.space or (
        "cluster" if address <= WORD else ""
    )  # Triton widens a shared address for these
    region, offset = find(s.warp, space, address)
    if not isinstance(region, CtaRegion):
        raise Fault("illegal", f"an mbarrier must be in shared memory, not at {region.describe(offset)}")
    if offset not in barriers_of(region.cta):
        region.check_bounds(offset, offset + 8, "mbarrier")
        if offset % 8:
            raise Fault("bounds", f"the mbarrier is misaligned: {region.describe(offset)} is not on 8 bytes")
    return region.cta, offset


def barrier_at(cta: Cta, offset: int) -> Barrier:
    cta.require_running("a signal")
    barriers = barriers_of(cta)
    if offset not in barriers:
        place = f"{cta.name_of(offset, barrier=True)} of {cta.name}"
        message = f"{place} is not an mbarrier: no mbarrier.init comes before this use, or an inval does"
        cta.gpu.findings.race(Fault("race", message))
        barriers[offset] = Barrier(cta, offset)
    return barriers[offset]

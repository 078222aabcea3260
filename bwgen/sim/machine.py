"""The state of a running kernel: clusters, CTAs, warps, and the strands of a warp that has diverged."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from random import Random
from typing import Any, TypeVar

from bwgen.sim.clocks import ORDER, Clock
from bwgen.sim.faults import Event, Fault, Report, Site
from bwgen.sim.findings import Findings
from bwgen.sim.grid import Grid, Triple
from bwgen.sim.kernel import Kernel
from bwgen.sim.lane_order import LaneOrder
from bwgen.sim.memory import RANK_SHIFT, SHARED_START, GlobalMemory, Region, Sleeper, Spares
from bwgen.sim.ordering import Access, Effect
from bwgen.sim.shadow import Shadow
from bwgen.sim.values import ALL_LANES, Poisoned, Value, flags_of, lanes_of, same

T = TypeVar("T")
Task = Callable[[], None]
Rank = int | Callable[[], int]
Sleepers = list["Strand"] | list[Sleeper]

# A step runs one instruction on a strand's registers. It returns None to go on, the index of an instruction
# to jump to, or one of the codes below.
Step = Callable[["Strand", list[Value]], int | None]
BLOCK = -1  # the strand sleeps, and runs this instruction again when it is woken
SWITCH = -2  # it is done, and the warp's strands have changed
PAST_RUN = -3  # it has done the whole run of arithmetic that starts here

FOR_LANES = 3  # the rank of a wait for other lanes of the same warp
GRID_COLUMN = 0  # reaches time 1 at griddepcontrol.wait


@dataclass(eq=False)
class Gpu:
    """What the clusters of one launch share."""

    kernel: Kernel
    live: Callable[[int], list[int]]  # the slots that may still be read when an instruction is reached
    memory: GlobalMemory
    parameters: Region
    grid: Grid
    random: Random
    tracing: bool
    findings: Findings
    report: Report = field(default_factory=Report)
    spares: Spares = field(default_factory=Spares)
    runnable: list[Warp] = field(default_factory=list)
    in_flight: list[deque[Task]] = field(default_factory=list)  # each queue completes in order
    progress: int = 0  # counts what could end another warp's polling
    stores: int = 0
    time: int = 0

    def complete_later(self, task: Task, queue: deque[Task] | None = None) -> None:
        queue = deque() if queue is None else queue
        if not queue:
            self.in_flight.append(queue)
        queue.append(task)


class Holder:
    """Each instruction family keeps its own state here, made on first use."""

    def __init__(self) -> None:
        self.units: dict[type, Any] = {}

    def unit(self, kind: type[T]) -> T:
        if kind not in self.units:
            self.units[kind] = kind(self)  # type: ignore[call-arg]
        return self.units[kind]  # type: ignore[no-any-return]

    def retire(self) -> None:
        """Let each unit judge how it was left."""
        for unit in list(self.units.values()):
            if hasattr(unit, "retire"):
                unit.retire()


class Cluster(Holder):
    def __init__(self, gpu: Gpu, corner: Triple, shape: Triple) -> None:
        super().__init__()
        self.gpu, self.corner, self.shape = gpu, corner, shape
        gpu.report.clusters += 1
        self.serial = gpu.report.clusters
        self.columns: dict[Hashable, int] = {"grid": GRID_COLUMN}
        self.ctas: list[Cta] = []
        self.capacity = shape[0] * shape[1] * shape[2] * (2 * gpu.grid.warps + 32)

    def column(self, key: Hashable) -> int:
        return self.columns.setdefault(key, len(self.columns))

    def new_clock(self) -> Clock:
        return Clock.zero(self.serial, self.capacity)

    @property
    def running(self) -> list[Warp]:
        return [warp for cta in self.ctas for warp in cta.running]

    def cta(self, rank: int) -> Cta:
        if rank >= len(self.ctas):
            raise Fault("bounds", f"CTA {rank} is addressed, and the cluster has only {len(self.ctas)}")
        return self.ctas[rank]

    def masked(self, mask: int) -> list[Cta]:
        if not mask:
            raise Fault("illegal", "the multicast mask is empty")
        return [self.cta(rank) for rank in lanes_of(mask)]


@dataclass(eq=False, slots=True, kw_only=True)
class CtaRegion(Region):
    """Shared or tensor memory, which is there only while its CTA runs."""

    cta: Cta


class Cta(Holder):
    def __init__(self, cluster: Cluster, rank: int, position: Triple) -> None:
        super().__init__()
        self.cluster, self.rank, self.position, self.gpu = cluster, rank, position, cluster.gpu
        self.id = tuple(corner + offset for corner, offset in zip(cluster.corner, position, strict=True))
        grid, layout = self.gpu.grid, self.gpu.kernel.layout
        self.index = self.id[0] + grid.size[0] * (self.id[1] + grid.size[1] * self.id[2])
        axes = 3 if grid.size[2] > 1 else 2 if grid.size[1] > 1 else 1
        self.name = f"CTA {self.id[:axes] if axes > 1 else self.id[0]}"
        self.base = rank << RANK_SHIFT
        end = layout.dynamic_start + grid.shared_bytes if grid.shared_bytes else layout.sizes["shared"]
        data, undefined = self.gpu.spares.unwritten(end)
        self.shared = CtaRegion(
            "shared",
            f"the shared memory of {self.name}",
            data,
            SHARED_START,
            end,
            undefined=undefined,
            shadow=Shadow(len(data) // 16),
            namer=self.name_of,
            cta=self,
        )
        self.running: list[Warp] = []
        self.started = cluster.column(("started", rank))
        self.visits: dict[int, Access] = {}  # by column: the last that must be over before this CTA exits
        self.departed = cluster.new_clock()  # what its warps knew when they exited
        self.exit: tuple[Site, str] | None = None

    @property
    def peer(self) -> Cta:
        if len(self.cluster.ctas) % 2:
            raise Fault(
                "illegal", f"cta_group::2 needs pairs, and the cluster has {len(self.cluster.ctas)} CTAs"
            )
        return self.cluster.ctas[self.rank ^ 1]

    def name_of(self, offset: int, barrier: bool = False) -> str:
        """A place in shared memory, in the PTX's own words."""
        kernel = self.gpu.kernel
        start = kernel.layout.dynamic_start
        spans = [(start + low, start + high, name) for low, high, name in kernel.entry.shared_names]
        spans.sort(key=lambda span: span[1] - span[0])
        for low, high, name in spans:
            if low <= offset < high and barrier:
                return name if high - low == 8 else f"{name}[{(offset - low) // 8}]"
            if low <= offset < high:
                return f"{name}+{offset - low:#x}"
        below = [
            (low, v.name) for v, low in kernel.layout.offsets.items() if v.space == "shared" and low <= offset
        ]
        low, name = max(below, default=(0, "shared"))
        return f"{name}+{offset - low:#x}"

    def visit(self, access: Access, clock: Clock) -> None:
        """Another CTA, or asynchronous work, uses this one: it must have started, and must stay."""
        if not clock.time(ORDER, self.cluster.serial, self.started):
            message = f"{access.doer} addresses {self.name}, which need not have started yet"
            self.gpu.findings.race(Fault("race", f"{message}; a cluster barrier must come first"))
        self.require_running(access.who)
        self.visits[access.column] = access

    def require_running(self, who: str) -> None:
        if self.exit and not self.running:
            message = f"{who} addresses {self.name}, which has exited"
            self.gpu.findings.race(Fault("race", message).at(*self.exit))


class Warp(Holder):
    """Its lanes share a clock: what one of them has done is in order for the others."""

    def __init__(self, cta: Cta, index: int, lanes: int) -> None:
        super().__init__()
        self.cta, self.index, self.lanes = cta, index, lanes
        self.cluster, self.gpu = cta.cluster, cta.gpu
        self.name = f"warp {index} of {cta.name}"
        self.column = self.cluster.column(self.name)
        self.clock = self.cluster.new_clock()
        self.clock.learn(cta.started, 1)
        self.fenced: Clock | None = None  # the clock at the last tcgen05.fence::after_thread_sync
        self.time = 0
        self.tick()
        self.lane_order = LaneOrder(self, self.cluster.new_clock)
        self.strands: list[Strand] = []
        self.queued = False
        self.loose = False  # its strands may run ahead of one that sleeps

    def tick(self) -> None:
        """Follows every release and fence, which must not cover what the warp does next."""
        self.time += 1
        self.clock.learn(self.column, self.time)

    def access(self, effect: Effect, site: Site, column: int | None = None, time: int = 0) -> Access:
        if column is None:
            column, time = self.column, self.time
        return Access(effect, site, self.name, self.cluster.serial, column, time)

    def trace(self, kind: Any, site: Site, name: Callable[[], str] = str, phase: int | None = None) -> None:
        gpu = self.gpu
        if gpu.tracing:
            gpu.time += 1
            event = Event(gpu.time, kind, site.line, site.label, name(), phase)
            gpu.report.events.setdefault((self.cta.index, self.index), []).append(event)


def wake_all(sleepers: Sleepers) -> None:
    for strand in sleepers:
        strand.wake()
    sleepers.clear()


@dataclass(frozen=True, slots=True)
class Waiting:
    """Why a strand sleeps. One that polls could run, and is left asleep only while others can."""

    explain: Callable[[], str]
    pc: int | None = None  # where it polls, if that is not where it sleeps
    rank: Rank = 1  # the lower, the likelier to be the cause of a deadlock
    polls: str = ""  # the space that it polls
    stuck: bool = True  # its registers were the same at the last two polls


class Strand:
    """Lanes of a warp that are at one instruction. Its registers mean nothing in other lanes."""

    __slots__ = ("active", "lanes", "meeting", "pc", "polls", "registers", "ticket", "waiting", "warp")

    def __init__(self, warp: Warp, lanes: int, pc: int, registers: list[Value]) -> None:
        self.warp, self.lanes, self.pc, self.registers = warp, lanes, pc, registers
        self.active = lanes  # less those that the present instruction's guard leaves out
        self.waiting: Waiting | None = None
        self.meeting: Hashable = None  # a barrier at which it waits for the warp's other strands
        self.ticket: Any = None  # proof that it has arrived at the barrier that it waits on
        self.polls: dict[int, tuple[Hashable, list[Value]]] = {}

    def access(self, effect: Effect, site: Site) -> Access:
        """A load or a store by the active lanes."""
        access = self.warp.access(effect, site)
        return access if effect.strong else self.warp.lane_order.accessed(access, self.active)

    def defined(self, value: Value, use: str) -> Value:
        if type(value) is not Poisoned:
            return value
        if value.lanes & self.active:
            raise value.reaching(use)
        return value.value

    def datum(self, value: Value, use: str) -> Value:
        """Like `defined`, for a value that steers nothing, so that a run can go on with junk."""
        if type(value) is not Poisoned:
            return value
        if value.lanes & self.active:
            self.warp.gpu.findings.unwritten(value.reaching(use))
        return value.value

    def at(self, value: Value, lane: int, use: str = "an operand") -> int:
        if type(value) is not int:
            value = self.defined(value, use)
        return value if type(value) is int else value.item(lane)

    def uniform(self, value: Value, use: str) -> int:
        """An operand that every active lane must give alike."""
        if type(value) is int:
            return value
        value = self.defined(value, use)
        found = {value} if type(value) is int else set(value[flags_of(self.active)].tolist())
        if len(found) > 1:
            raise Fault("illegal", f"{use} differs between the lanes of the warp")
        return found.pop()

    def block(self, explain: Callable[[], str], sleepers: Sleepers | None = None, rank: Rank = 1) -> int:
        self.waiting = Waiting(explain, rank=rank)
        if sleepers is not None and self not in sleepers:
            sleepers.append(self)
        return BLOCK

    def wake(self) -> None:
        self.waiting = None
        if not self.warp.queued:
            self.warp.queued = True
            self.warp.gpu.runnable.append(self.warp)

    def lacks(self, members: int = -1) -> bool:
        """Whether a collective instruction must wait for more lanes. If so, the strand is put to sleep."""
        missing = members & self.warp.lanes & ~self.active
        if missing & self.lanes:
            raise Fault(
                "illegal", f"the guard leaves out lanes {missing:#010x}, which must run this together"
            )
        if missing:
            self.block(
                lambda: f"waits for lanes {missing:#010x} of its warp to reach this instruction",
                rank=FOR_LANES,
            )
        return bool(missing)

    def lacks_whole_warp(self) -> bool:
        """Like `lacks`, for an instruction that no lane may have left by exiting."""
        if self.active != ALL_LANES and not self.lacks():
            raise Fault("illegal", "this instruction needs all 32 lanes of the warp")
        return self.active != ALL_LANES

    def poll(
        self, pc: int, seen: Hashable, explain: Callable[[], str], space: str, sleepers: Sleepers
    ) -> bool:
        """Fall asleep if this instruction saw the same the last time that it ran. Says whether it did."""
        values = [self.registers[slot] for slot in self.warp.gpu.live(pc)]
        last, self.polls[pc] = self.polls.get(pc), (seen, values)
        if last is None or last[0] != seen:
            return False
        self.block(explain, sleepers)
        self.waiting = Waiting(explain, pc, 0, space, all(map(same, values, last[1])))
        return True

    def sleep_if_circling(self) -> None:
        """Fall asleep if nothing has changed, in registers or elsewhere, since the last time here."""
        gpu, key = self.warp.gpu, ~self.pc
        values = [self.registers[slot] for slot in gpu.live(self.pc)]
        last, self.polls[key] = self.polls.get(key), (gpu.progress + gpu.stores, values)
        if last and last[0] == gpu.progress + gpu.stores and all(map(same, values, last[1])):
            self.waiting = Waiting(lambda: "goes round a loop in which nothing changes", polls="global")

    def branch(self, pc: int) -> None:
        """The active lanes leave for another instruction."""
        self.warp.strands.append(Strand(self.warp, self.active, pc, self.registers.copy()))
        self.lanes &= ~self.active
        self.active = self.lanes

    def exit(self) -> None:
        self.warp.lanes &= ~self.active
        self.lanes &= ~self.active
        self.active = self.lanes
        for strand in self.warp.strands:  # they may have been waiting for these lanes
            strand.waiting = None

"""The barriers of a warp, a CTA and a cluster."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from bwgen.sim.clocks import Clock
from bwgen.sim.decoding import Decoding, family
from bwgen.sim.faults import Fault, Site
from bwgen.sim.instructions.fences import release_clock
from bwgen.sim.machine import BLOCK, FOR_LANES, Cluster, Cta, Step, Strand, Warp, wake_all
from bwgen.sim.values import ALL_LANES, Value


@dataclass(eq=False, slots=True)
class Round:
    """One use of a barrier."""

    clock: Clock
    threads: int | None = None  # None for every warp that has not exited
    arrived: dict[Warp, Site] = field(default_factory=dict)
    sleepers: list[Strand] = field(default_factory=list)
    votes: int = 0
    voters: int = 0
    over: bool = False

    def has(self, warps: list[Warp]) -> bool:
        return len(self.arrived) >= len(warps) and all(warp in self.arrived for warp in warps)

    def end(self, ctas: list[Cta]) -> None:
        """It could not end before the warps that never arrived had exited."""
        for cta in ctas:
            if cta.exit:
                self.clock.join(cta.departed, relaxed=True)
        self.over = True
        wake_all(self.sleepers)

    def explain(self, title: str, candidates: list[Warp]) -> str:
        absent = [warp for warp in candidates if warp not in self.arrived]
        expected = 32 * (len(self.arrived) + len(absent)) if self.threads is None else self.threads
        lines = ", ".join(map(str, sorted({site.line for site in self.arrived.values()})))
        text = (
            f"waits at {title}, which has {32 * len(self.arrived)} of its {expected} threads (line {lines})"
        )
        if self.threads is None:
            text += f"; missing: {', '.join(warp.name for warp in absent[:4])}{', ...' * (len(absent) > 4)}"
        return text


def _converge(s: Strand, place: Hashable, members: int, arrive: Callable[[], object]) -> bool:
    """A warp arrives once, when all those lanes have come, by whichever statements. Each gets the ticket."""
    if s.ticket is not None:
        return True
    s.meeting = place
    present = [other for other in s.warp.strands if other.meeting == place]
    missing = members & s.warp.lanes & ~sum(other.active for other in present)
    if missing & s.lanes:
        raise Fault("illegal", f"the guard leaves out lanes {missing:#010x}, which the barrier waits for")
    if missing:
        s.block(lambda: f"waits for lanes {missing:#010x} of its warp to reach the barrier", rank=FOR_LANES)
        return False
    ticket = arrive()
    for other in present:
        other.meeting, other.ticket, other.waiting = None, ticket, None
    return True


@family("bar.warp.sync")
def _warp_barrier(d: Decoding) -> Step:
    slot = d.source(d.take(1)[0])

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.active != s.warp.lanes or s.ticket:
            members = s.uniform(r[slot], "the member mask")
            if not _converge(s, ("warp", members), members, object):
                return BLOCK
        s.ticket = s.meeting = None
        s.warp.lane_order.synchronise()
        return None

    return step


class NamedBarriers:
    def __init__(self, cta: Cta) -> None:
        self.cta = cta
        self.rounds: dict[int, Round] = {}

    def arrive(self, warp: Warp, site: Site, number: int, threads: int | None, votes: int) -> Round:
        if number >= 16 or (threads is not None and (threads % 32 or not threads)):
            raise Fault(
                "illegal", f"barrier {number} of {threads} threads: there are 16, and they count whole warps"
            )
        if number not in self.rounds:
            self.rounds[number] = Round(warp.cluster.new_clock(), threads)
        current, everyone = self.rounds[number], 32 * warp.gpu.grid.warps
        if (current.threads or everyone) != (threads or everyone):
            first, first_site = next(iter(current.arrived.items()))
            message = (
                f"barrier {number} counts {current.threads or everyone} threads, then {threads or everyone}"
            )
            raise Fault("illegal", message).at(first_site, first.name)
        current.arrived[warp] = site
        current.votes += votes.bit_count()
        current.voters += warp.lanes.bit_count()
        warp.lane_order.synchronise()
        current.clock.join(warp.clock)
        warp.tick()
        warp.trace("arrive", site, lambda: f"barrier {number}")
        self.release_ready()
        return current

    def release_ready(self) -> None:
        for number, current in list(self.rounds.items()):
            if 32 * len(current.arrived) == current.threads:
                self.rounds.pop(number).end([])
            elif current.threads in (None, 32 * self.cta.gpu.grid.warps) and current.has(self.cta.running):
                self.rounds.pop(number).end([self.cta])


@family("bar", "barrier")
def _named_barrier(d: Decoding) -> Step:
    d.has("cta", "aligned")
    action, site = d.pick("sync", "arrive", "red"), d.site
    operands, target, predicate, reduction = d.operands, 0, None, ""
    if action == "red":
        reduction = d.pick("popc", "and", "or")
        destination, *middle, last = d.take(3, 4)
        target, predicate, operands = (
            d.target(destination, d.type()[0]),
            d.source(last, "pred"),
            tuple(middle),
        )
    else:
        d.take(1 + (action == "arrive"), 2)
    number, *count = map(d.source, operands)

    def step(s: Strand, r: list[Value]) -> int | None:
        warp, index = s.warp, s.uniform(r[number], "the barrier's number")

        def arrive() -> Round:
            threads = s.uniform(r[count[0]], "the barrier's count") if count else None
            votes = 0 if predicate is None else s.defined(r[predicate], "a vote") & s.active
            return warp.cta.unit(NamedBarriers).arrive(warp, site, index, threads, votes)

        last = warp.cta.unit(NamedBarriers).rounds.get(index)
        if s.ticket is None and last and warp in last.arrived:
            message = f"{warp.name} arrives twice at barrier {index} before the others have come"
            warp.gpu.findings.race(Fault("race", message).at(last.arrived[warp], warp.name))
            return s.block(lambda: last.explain(f"barrier {index}", warp.cta.running), last.sleepers, 2)
        if (reduction and s.ticket is None and s.lacks()) or not _converge(s, index, ALL_LANES, arrive):
            return BLOCK
        current: Round = s.ticket
        if action != "arrive":
            if not current.over:
                return s.block(
                    lambda: current.explain(f"barrier {index}", warp.cta.running), current.sleepers, 2
                )
            warp.clock.join(current.clock)
            warp.trace("wait", site, lambda: f"barrier {index}")
        if reduction:
            holds = current.votes == current.voters if reduction == "and" else current.votes > 0
            r[target] = current.votes if reduction == "popc" else ALL_LANES * holds
        s.ticket = None
        return None

    return step


class ClusterBarrier:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.current = Round(cluster.new_clock())
        self.joined: dict[Warp, Round] = {}  # the round that each warp has yet to wait for

    def arrive(self, warp: Warp, site: Site, relaxed: bool) -> Round:
        if warp in self.joined:
            message = "barrier.cluster.arrive comes twice with no barrier.cluster.wait between"
            raise Fault("illegal", message).at(self.joined[warp].arrived[warp], warp.name)
        current = self.joined[warp] = self.current
        current.arrived[warp] = site
        warp.lane_order.synchronise()
        current.clock.join(release_clock(warp, "cluster") if relaxed else warp.clock)
        warp.tick()
        warp.trace("arrive", site, lambda: "cluster barrier")
        self.release_if_ready()
        return current

    def release_if_ready(self) -> None:
        if self.current.arrived and self.current.has(self.cluster.running):
            self.current.end(self.cluster.ctas)
            self.current = Round(self.cluster.new_clock())

    def leave(self, warp: Warp) -> Round:
        if warp not in self.joined:
            raise Fault(
                "deadlock", "barrier.cluster.wait has no barrier.cluster.arrive before it in this warp"
            )
        return self.joined.pop(warp)


@family("barrier.cluster.arrive")
def _cluster_arrive(d: Decoding) -> Step:
    d.has("aligned", "release")
    relaxed, site = d.has("relaxed"), d.site

    def step(s: Strand, r: list[Value]) -> int | None:
        barrier = s.warp.cluster.unit(ClusterBarrier)
        if not _converge(s, "cluster arrive", ALL_LANES, lambda: barrier.arrive(s.warp, site, relaxed)):
            return BLOCK
        s.ticket = None
        return None

    return step


@family("barrier.cluster.wait")
def _cluster_wait(d: Decoding) -> Step:
    d.has("aligned", "acquire")
    site = d.site

    def step(s: Strand, r: list[Value]) -> int | None:
        warp = s.warp
        if not _converge(s, "cluster wait", ALL_LANES, lambda: warp.cluster.unit(ClusterBarrier).leave(warp)):
            return BLOCK
        current: Round = s.ticket
        if not current.over:
            return s.block(
                lambda: current.explain("the cluster barrier", warp.cluster.running), current.sleepers, 2
            )
        warp.clock.join(current.clock)
        warp.trace("wait", site, lambda: "cluster barrier")
        s.ticket = None
        return None

    return step

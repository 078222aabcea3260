"""Starts clusters, and picks by seed which warp runs and which asynchronous work completes next."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from math import prod

import numpy as np

from bwgen.sim.faults import Fault, Site
from bwgen.sim.grid import tiles
from bwgen.sim.instructions.barriers import ClusterBarrier, NamedBarriers
from bwgen.sim.machine import FOR_LANES, PAST_RUN, SWITCH, Cluster, Cta, Gpu, Step, Strand, Warp
from bwgen.sim.mbarrier import barriers_of
from bwgen.sim.memory import SHARED_START
from bwgen.sim.program import Program
from bwgen.sim.syntax import Variable
from bwgen.sim.values import ALL_LANES, LANE, Value, blend, lanes_of, ones

MAX_IDLE_JUMPS = 1_000_000  # of all warps, with no store, arrival or completion anywhere
SUSPECT_JUMPS = 1000  # after so many, a warp may be spinning by means that do not look like polls
MAX_POLLS = 2000  # of loops that count, once nothing else can run
STUCK_POLLS = 8  # of loops whose registers repeat; more than one, since a loop may poll several places
MAX_REPORTED = 10


class Scheduler:
    def __init__(
        self, gpu: Gpu, program: Program, addresses: dict[Variable, int], advance: Callable[[int], None]
    ) -> None:
        self.gpu, self.program, self.advance = gpu, program, advance
        self.addresses = gpu.kernel.layout.offsets | addresses
        self.clusters: list[Cluster] = []
        self.suspicion: Fault | None = None
        self.stored = False  # since the last stall: a loop may keep its count in memory
        self.haste = gpu.random.choice((0.0, 0.0, 0.05, 0.4))  # how often work completes before it must
        self.steps = self.program.steps
        if gpu.findings.keep_going:
            self.haste = 0.0  # so that a warp which could be lapped keeps up, as it does on a GPU
            self.steps = list(map(self._placing, self.steps, self.program.sites))
        self.progress = self.stores = self.idle_jumps = self.idle_polls = 0

    def _placing(self, step: Step, site: Site) -> Step:
        findings = self.gpu.findings

        def placing(s: Strand, r: list[Value]) -> int | None:
            try:
                return step(s, r)
            finally:
                if findings.unplaced:
                    findings.place(site, _who(s))

        return placing

    def run(self) -> None:
        """A read that comes too early finds uninitialised data, and the race is the better diagnosis.

        So a warp that finds such data is stopped, and the others go on in case one of them then writes it.
        """
        try:
            self._loop()
        except Fault as fault:
            raise fault if fault.kind == "race" or self.suspicion is None else self.suspicion from None

    def _loop(self) -> None:
        gpu, random = self.gpu, self.gpu.random.random
        runnable, in_flight = gpu.runnable, gpu.in_flight
        self._fill()
        for turn in count():
            if not self.clusters:
                return
            if turn % 64 == 0:
                self.advance(gpu.grid.remaining + sum(len(cluster.ctas) for cluster in self.clusters))
            if gpu.progress != self.progress:
                self.progress, self.idle_jumps, self.idle_polls = gpu.progress, 0, 0
            if gpu.stores != self.stores:
                self.stores, self.idle_jumps, self.stored = gpu.stores, 0, True
            if in_flight and (not runnable or random() < self.haste or self.idle_jumps > SUSPECT_JUMPS):
                index = int(random() * len(in_flight))
                task = in_flight[index].popleft()
                if not in_flight[index]:
                    del in_flight[index]
                gpu.progress += 1
                task()
            elif runnable:
                self._run_warp(runnable.pop(int(random() * len(runnable))), 1 + int(random() * 32))
            else:
                self._stall()

    def _fill(self) -> None:
        while self.gpu.grid.remaining and len(self.clusters) < self.gpu.grid.resident and not self.suspicion:
            self._start()

    def _start(self) -> None:
        grid = self.gpu.grid
        cluster = Cluster(self.gpu, *grid.start())
        cluster.ctas = [Cta(cluster, rank, at) for rank, at in enumerate(tiles(cluster.shape, (1, 1, 1)))]
        for cta in cluster.ctas:
            for index in range(grid.warps):
                warp = Warp(cta, index, (1 << min(32, prod(grid.block) - 32 * index)) - 1)
                warp.strands = [Strand(warp, warp.lanes, 0, self._registers(warp))]
                cta.running.append(warp)
                warp.strands[0].wake()
        self.clusters.append(cluster)
        self.gpu.progress += 1

    def _registers(self, warp: Warp) -> list[Value]:
        file = self.program.file
        registers, specials = file.initial.copy(), _special_registers(warp)
        for slot, name in file.specials.items():
            registers[slot] = specials[name]
        for slot, place in file.addresses.items():
            base = warp.cta.base if place.variable.space == "shared" else 0
            registers[slot] = base + self.addresses.get(place.variable, 0) + place.offset & ones(
                file.widths[slot]
            )
        return registers

    def _run_warp(self, warp: Warp, jumps: int) -> None:
        """Run it until it sleeps or has taken that many jumps."""
        self.idle_jumps += jumps
        while jumps > 0 and (strand := self._next_strand(warp)):
            jumps = self._run_strand(strand, jumps)
            if not jumps and self.idle_jumps > SUSPECT_JUMPS:
                strand.sleep_if_circling()
        self.idle_jumps -= jumps
        warp.queued = self._next_strand(warp) is not None
        if warp.queued:
            self.gpu.runnable.append(warp)
            if self.idle_jumps > MAX_IDLE_JUMPS:
                message = (
                    f"a loop does not end: {MAX_IDLE_JUMPS} jumps have changed nothing outside registers"
                )
                raise Fault("deadlock", message).at(self.program.sites[warp.strands[0].pc], warp.name)

    def _next_strand(self, warp: Warp) -> Strand | None:
        """The one furthest behind, so that lanes converge where they can.

        While it sleeps the others are held, as at a GPU's point of reconvergence: what they learnt by running
        ahead would pass to it through the warp's clock. Only a stall sets them loose.
        """
        strands = warp.strands
        if len(strands) == 1:
            warp.loose = False
            return None if strands[0].waiting else strands[0]
        candidates = [s for s in strands if not (s.waiting and (warp.loose or s.waiting.rank == FOR_LANES))]
        first = min(candidates, key=lambda s: (s.pc, s.waiting is not None), default=None)
        if first is None or first.waiting:
            return None
        for other in strands.copy():
            if other is not first and other.pc == first.pc and other.ticket is first.ticket:
                self._merge(first, other)
        return first

    def _merge(self, strand: Strand, other: Strand) -> None:
        ours, theirs, widths = strand.registers, other.registers, self.program.file.widths
        for slot in self.program.live(strand.pc):
            if ours[slot] is not theirs[slot]:
                ours[slot] = blend(strand.lanes, ours[slot], theirs[slot], widths[slot])
        strand.lanes = strand.active = strand.lanes | other.lanes
        strand.warp.strands.remove(other)

    def _run_strand(self, strand: Strand, jumps: int) -> int:
        steps, registers, pc, warp = self.steps, strand.registers, strand.pc, strand.warp
        others = [other.pc for other in warp.strands if other is not strand]
        try:
            while True:
                outcome = steps[pc](strand, registers)
                if outcome is None:
                    pc += 1
                elif outcome == PAST_RUN:
                    pc = self.program.run_ends[pc]
                elif outcome < 0:
                    break
                else:
                    pc, jumps = outcome, jumps - 1
                    if others or not jumps:
                        break
                if others and pc in others:
                    break
        except Fault as fault:
            fault.at(self.program.sites[pc], _who(strand))
            if fault.kind != "uninitialized":
                raise
            self.suspicion, warp.strands = self.suspicion or fault, []
            return jumps
        strand.pc = pc + (outcome == SWITCH)
        if not strand.lanes:
            warp.strands.remove(strand)
            if not warp.strands:
                self._retire(warp, pc)
        return jumps

    def _retire(self, warp: Warp, pc: int) -> None:
        cta, cluster, site = warp.cta, warp.cluster, self.program.sites[pc]
        self.gpu.progress += 1
        warp.trace("exit", site)
        warp.retire()
        cta.running.remove(warp)
        cta.departed.join(warp.clock)
        cta.exit = site, warp.name
        cta.unit(NamedBarriers).release_ready()  # an exited warp counts as having arrived
        cluster.unit(ClusterBarrier).release_if_ready()
        if not cta.running:
            self._retire_cta(cta)
        if not cluster.running:
            cluster.retire()
            self.clusters.remove(cluster)
            self._fill()

    def _retire_cta(self, cta: Cta) -> None:
        assert cta.exit
        findings = self.gpu.findings
        for visit in cta.visits.values():
            if not visit.known(cta.departed):
                message = f"{cta.name} exits without waiting for {visit.doer}, which addresses it"
                with findings.at(*cta.exit):
                    findings.race(Fault("race", message).at(visit.site, visit.who))
        cta.retire()
        if barriers := barriers_of(cta):
            barrier = next(iter(barriers.values()))
            message = f"a CTA exits without mbarrier.inval for {barrier.name}, of {len(barriers)} in all"
            self.gpu.report.note("mbarrier-inval", message, cta.exit)
        cta.units.clear()  # a cluster is a reference cycle, so its memories would wait for the collector
        if findings.keep_going:  # a peer or a copy may still come
            return
        self.gpu.spares.give(cta.shared.data, cta.shared.undefined)
        cta.shared.shadow = cta.shared.undefined = None
        cta.shared.data = cta.shared.data[:0].copy()

    def _stall(self) -> None:
        """All sleep, and nothing is in flight: only more clusters, or a loop that gives up, can help."""
        if self.suspicion:
            raise self.suspicion
        grid = self.gpu.grid
        strands = [s for cluster in self.clusters for warp in cluster.running for s in warp.strands]
        polling = [(s, s.waiting) for s in strands if s.waiting and s.waiting.polls]
        occupied = sum(len(cluster.ctas) for cluster in self.clusters)
        has_room = grid.most_resident is None and occupied + prod(grid.cluster) <= grid.sms
        if grid.remaining and has_room and any(waiting.polls == "global" for _, waiting in polling):
            return self._start()
        if held := [s for s in strands if not s.waiting]:
            held[0].warp.loose = True
            return held[0].wake()
        if all(waiting.stuck for _, waiting in polling):
            self.idle_polls += 1 if self.stored else MAX_POLLS // STUCK_POLLS
        else:  # a loop that both counts and stores is at work
            self.idle_polls = 0 if self.stored else self.idle_polls + 1
        self.stored = False
        if not polling or self.idle_polls > MAX_POLLS:
            ctas = [cta for cluster in self.clusters for cta in cluster.ctas]
            barriers = [barrier for cta in ctas for barrier in barriers_of(cta).values()]
            if not (self.gpu.findings.races and sum(barrier.excuse_lapped() for barrier in barriers)):
                raise self._deadlock(strands)
            self.gpu.progress += 1
        for strand, _ in polling:
            strand.wake()

    def _deadlock(self, strands: list[Strand]) -> Fault:
        groups: dict[tuple[int, int, int, str], list[Strand]] = {}
        for s in strands:
            assert s.waiting
            place = s.pc if s.waiting.pc is None else s.waiting.pc
            rank = s.waiting.rank() if callable(s.waiting.rank) else s.waiting.rank
            groups.setdefault((rank, place, s.warp.cta.index, s.waiting.explain()), []).append(s)
        by_place: dict[int, list[tuple[int, int, int, str]]] = {}
        for key in sorted(groups):
            by_place.setdefault(key[1], []).append(key)
        fault = Fault("deadlock", "no warp can go on, and no asynchronous work is left to complete")
        for place, keys in list(by_place.items())[:MAX_REPORTED]:
            for key in keys[:2]:
                group = groups[key]
                warps = ", ".join(map(str, sorted({s.warp.index for s in group})))
                who = f"warps {warps} of {group[0].warp.cta.name}" if "," in warps else _who(group[0])
                fault.at(self.program.sites[place], who).adding(f"\n    {key[3]}")
            if len(keys) > 2:
                fault.adding(
                    f"\n    and {sum(len(groups[key]) for key in keys[2:])} more warps wait at this line"
                )
        if self.gpu.grid.remaining:
            fault.adding(f"\n  {self.gpu.grid.remaining} CTAs have not started")
        return fault


def _who(strand: Strand) -> str:
    lanes = lanes_of(strand.active)
    return f"lane {lanes[0]} of {strand.warp.name}" if len(lanes) == 1 else strand.warp.name


def _special_registers(warp: Warp) -> dict[str, Value]:
    cta, cluster, grid = warp.cta, warp.cluster, warp.gpu.grid
    thread, (width, height, _) = LANE + 32 * warp.index, grid.block
    tid = [thread % width, thread // width % height, thread // (width * height)]
    vectors = {
        "tid": [axis if axis.min() != axis.max() else int(axis[0]) for axis in tid],
        "ntid": grid.block,
        "ctaid": cta.id,
        "nctaid": grid.size,
        "clusterid": [a // b for a, b in zip(cluster.corner, cluster.shape, strict=True)],
        "nclusterid": [a // b for a, b in zip(grid.size, cluster.shape, strict=True)],
        "cluster_ctaid": cta.position,
        "cluster_nctaid": cluster.shape,
    }
    own = np.uint32(1) << LANE
    below = own - 1
    return {
        **{f"%{name}.{axis}": vector[i] for name, vector in vectors.items() for i, axis in enumerate("xyz")},
        "%laneid": LANE,
        "%warpid": warp.index,
        "%nwarpid": 64,
        "%smid": cta.index % grid.sms,
        "%nsmid": grid.sms,
        "%cluster_ctarank": cta.rank,
        "%cluster_nctarank": len(cluster.ctas),
        "%lanemask_eq": own,
        "%lanemask_lt": below,
        "%lanemask_le": below | own,
        "%lanemask_gt": (below | own) ^ ALL_LANES,
        "%lanemask_ge": below ^ ALL_LANES,
        "%dynamic_smem_size": grid.shared_bytes,
        "%total_smem_size": cta.shared.high - SHARED_START,
    }

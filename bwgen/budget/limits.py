"""A job's budget: each role's, pipe's and pipeline's cycles for a tile, and the time that follows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil
from statistics import fmean

from bwgen.budget.chips import COPIES, SCHEDULERS, SHARED, TENSOR_CORES, TMEM, Chip, chip_of
from bwgen.budget.job import Job, Ring, Warps
from bwgen.budget.walk import Event, Walked, Walker
from bwgen.kernels.gemm.cost import IN_LARGE_CLUSTERS, reachable_sms

DRAM, L2, INTO_SM = "DRAM", "L2", "loads into an SM"
MEMORY = (DRAM, L2, INTO_SM)
_OF_AN_SM = (SHARED, TMEM, COPIES)  # the other units are of each scheduler
_PROBES, _SAMPLES = 4, 48  # units of work
_GOLDEN = 0.6180339887  # steps of it fall evenly on any pattern of units
_EVEN = 1.05
_LAST_LAP = 0.3  # of a unit, by which the last SM ends after the mean where units differ


@dataclass(frozen=True)
class Budget:
    """A prediction for one kernel. Its cycles are for a typical tile, on one SM."""

    seconds: float
    limits: Mapping[str, float]  # cycles of the tensor cores, each unit, each pipeline and memory
    roles: Mapping[str, float]  # cycles of one warp, if it never waited for another
    instructions: Mapping[str, int]  # of that warp
    cycles: float  # of all those together
    steps: int  # of the tile's mainloop
    tiles: float  # that the busiest SM does
    filled: float  # the share of the SMs' turns that have a tile
    overhead: float  # seconds of the launch, the first load and the last epilogue
    spills: int  # instructions, in a tile
    is_least: bool  # a loop's length depends on data that is not known, and it was taken to end at once

    @property
    def needs(self) -> dict[str, float]:
        """The cycles of the limits and of the roles together."""
        return {**self.limits, **{f"the role `{role}`": cycles for role, cycles in self.roles.items()}}

    @property
    def bound(self) -> str:
        """What needs the most cycles."""
        return max(self.needs, key=self.needs.__getitem__)

    @property
    def most(self) -> float:
        return self.needs[self.bound]

    @property
    def tensor_use(self) -> float:
        """The share of a tile's time for which the tensor cores work."""
        return self.limits.get(TENSOR_CORES, 0) / self.cycles


@dataclass(frozen=True)
class Sample:
    """A typical unit of a job's work, walked by each of its roles."""

    job: Job
    walks: Mapping[Warps, Walked]
    mean: float  # of all the units' lengths, over this one's
    longest: float

    @staticmethod
    def of(job: Job) -> Sample:
        """The first role alone is walked for many units, to find how they differ."""
        walker = Walker(job.code, chip_of(job.target), job.memory, job.is_persistent, job.boxes)
        spread = (int((n + 0.5) * _GOLDEN % 1 * job.units) for n in range(_SAMPLES))
        units = [*spread] if job.units > _SAMPLES else [*range(job.units)]

        def length(unit: int) -> int:
            walked = walker.walk(job.registers(unit, job.warps[0].first), 1)
            return max(len(walked.events) if job.rings else walked.instructions, 1)

        lengths = {unit: length(unit) for unit in {0, job.units - 1, *units[: _PROBES - 2]}}
        if max(lengths.values()) <= _EVEN * min(lengths.values()):
            lengths, units = {0: 1}, [0]
        lengths |= {unit: length(unit) for unit in {*units} - lengths.keys()}
        mean = fmean(lengths[unit] for unit in units)
        typical = min((unit for unit in lengths if lengths[unit] >= mean), key=lengths.__getitem__)
        abreast = Counter[str]()
        for each in job.warps:
            abreast[each.role] += each.count
        walks = {
            each: walker.walk(job.registers(typical, each.first), abreast[each.role]) for each in job.warps
        }
        return Sample(job, walks, mean / lengths[typical], max(lengths.values()) / lengths[typical])

    def budget(self, chip: Chip | None = None) -> Budget:
        job, chip = self.job, chip or chip_of(self.job.target)
        room = max(reachable_sms(job.sms, job.size, job.has_fallback) // job.size, 1)
        work = job.units * self.mean
        shared_out = work / room + _LAST_LAP if job.units > room else 0
        tiles = ceil(work / room) if self.mean == self.longest == 1 else max(shared_out, self.longest)
        filled = work * job.size / (tiles * job.sms)
        memory, missing = self._memory(chip, work * job.size, tiles)
        latency = chip.tma_latency + (chip.dram_latency - chip.l2_latency) * missing
        limits = self._units()
        laps = {f"the pipeline `{ring.name}`": self._lap(ring, chip, latency) for ring in job.rings}
        roles, instructions, tail = self._roles(tiles)
        tensor = limits.pop(TENSOR_CORES, 0)
        # On Hopper the warps that multiply also finish, and the tensor cores wait unless they take turns.
        exposed = tail + latency * (not job.is_persistent) if self._is_exposed else 0
        threads, cycle, cycles = max(*limits.values(), *roles.values()), chip.cycle, 1.0
        for _ in range(8):
            parts = max([tensor + exposed, *laps.values()]), threads, max(memory.values()) / cycle
            cycles = sum(part**chip.overlap for part in parts) ** (1 / chip.overlap)
            cycle = chip.cycle + chip.hot_cycle * filled * tensor / cycles
        overhead = chip.launch + chip.cycle * (latency * bool(job.rings) + tail * (not exposed))
        limits = (
            {TENSOR_CORES: tensor} | limits | laps | {name: time / cycle for name, time in memory.items()}
        )
        return Budget(
            (overhead + tiles * cycles * cycle) / 1e9,
            {name: each for name, each in limits.items() if each},
            roles,
            instructions,
            cycles,
            max((self._laps(ring) for ring in job.rings), default=1),
            tiles,
            filled,
            overhead / 1e9,
            sum(walked.spills for walked in self.walks.values()),
            any(walked.has_guessed for walked in self.walks.values()),
        )

    @property
    def _is_exposed(self) -> bool:
        multiplying = [warps for warps, walked in self.walks.items() if walked.busy[TENSOR_CORES]]
        if not self.job.is_persistent:
            return bool(multiplying)
        return not self.job.target.has_tmem and any(not warps.takes_turns for warps in multiplying)

    def _units(self) -> dict[str, float]:
        total = defaultdict[str, float](float)
        for warps, walked in self.walks.items():
            for unit, cycles in walked.busy.items():
                share = 1 if unit == TENSOR_CORES else warps.count / (1 if unit in _OF_AN_SM else SCHEDULERS)
                total[unit] += cycles * share
        return dict(total)

    def _roles(self, tiles: float) -> tuple[dict[str, float], dict[str, int], float]:
        """And the longest that any works on after its last stage. CTAs of one SM hide each other's waits."""
        cycles, instructions, tail = dict[str, float](), dict[str, int](), 0.0
        together = tiles / ceil(tiles / self.job.ctas_per_sm) if self.job.ctas_per_sm > 1 else 1
        for warps, walked in self.walks.items():
            turns = (
                min(sum(each.role == warps.role for each in self.walks), tiles) if warps.takes_turns else 1
            )
            cycles[warps.role] = max(cycles.get(warps.role, 0), walked.cycles / turns / together)
            instructions[warps.role] = max(instructions.get(warps.role, 0), walked.instructions)
            waits = [
                x.cycle for ring in self.job.rings for _, _, x in _within(ring, walked) if x.kind == "wait"
            ]
            if waits and (walked.stores_boxes or walked.stored_bytes):
                tail = max(tail, walked.cycles - max(*waits, walked.multiplying[1]) + walked.multiplying[0])
        return cycles, instructions, tail

    def _memory(self, chip: Chip, ctas: float, tiles: float) -> tuple[dict[str, float], float]:
        """Nanoseconds for a tile, and the share of loads that go on to DRAM."""
        job, walks = self.job, self.walks.items()
        by_threads = sum(walked.loaded_bytes * warps.count for warps, walked in walks)
        loaded = by_threads + sum(walked.box_bytes * warps.count for warps, walked in walks)
        asked = by_threads + sum(walked.box_bytes * walked.box_share * warps.count for warps, walked in walks)
        asked += (loaded - asked) * (1 - IN_LARGE_CLUSTERS) * job.has_fallback
        written = float(job.written_bytes)
        if not any(walked.stores_boxes for _, walked in walks):
            written = min(
                written, ctas * sum(walked.stored_bytes * warps.count for warps, walked in walks) or written
            )
        read = min(job.read_bytes, ctas * loaded)
        times = {
            DRAM: (read + written) * chip.dram_byte / tiles,
            L2: (ctas * asked + written) * chip.l2_byte / tiles,
            INTO_SM: loaded * chip.sm_byte,
        }
        return times, min(read / max(ctas * asked, 1), 1)

    def _lap(self, ring: Ring, chip: Chip, latency: float) -> float:
        """A slot is held by each end in turn, so a ring goes round no faster than the sum of their holds."""
        holds = defaultdict[int, float](float)
        delays = {"arrive": chip.handoff, "load": latency, "commit": chip.commit_latency}
        for walked in self.walks.values():
            taken, own = dict[int, Event](), defaultdict[int, float](float)
            for array, slot, event in _within(ring, walked):
                if event.kind == "wait":
                    taken[slot] = event
                elif since := taken.pop(slot, None):
                    multiplied = (event.multiplied - since.multiplied) * (event.kind == "commit")
                    own[array] += max(event.cycle - since.cycle, multiplied) + delays[event.kind]
            holds.update({array: max(held, holds[array]) for array, held in own.items()})
        return sum(holds.values()) / ring.stages

    def _laps(self, ring: Ring) -> int:
        signals = (
            [x for x in _within(ring, walked) if x[2].kind != "wait"] for walked in self.walks.values()
        )
        return max(max(map(len, signals)), 1)


def _within(ring: Ring, walked: Walked) -> Iterator[tuple[int, int, Event]]:
    """A warp's events on a ring, each with its array of barriers and its slot."""
    places = {start + 8 * slot: (start, slot) for start in ring.barriers for slot in range(ring.stages)}
    return ((*places[event.barrier], event) for event in walked.events if event.barrier in places)

"""A model of a kernel's time in nanoseconds, to rank schedules by. `python -m benchmarks.fit` fits it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil, gcd

from bwgen.isa.mma import K_BYTES, MAX_N
from bwgen.isa.targets import SHARED_BYTES
from bwgen.kernels.gemm.mma_config import Conversion
from bwgen.kernels.gemm.schedule import Schedule
from bwgen.kernels.gemm.workload import LINE, WHOLE, Rows, Workload, units_of
from bwgen.tile import MEETING, LastWave

_SHARED_BYTES_PER_CYCLE = 128
LEAST_TCGEN05_CYCLES = 28  # of an MMA, however narrow
IN_LARGE_CLUSTERS = 10 / 11  # of the SMs, since a cluster lies within one GPC
_SURE_IN_LARGE_CLUSTERS = 0.88  # on any Hopper card, each of whose 8 GPCs may have a TPC left over
MOST_STAGES = 8  # more hide no more latency
_MOST_PARTS = 16
_MOST_LONG_PARTS, _LONG_STEPS = 256, 32  # a part of that many steps is worth a longer meeting
_WIDEST_SLICE = 64  # columns
_STAGING_BYTES = 1 << 14  # about what the epilogue takes of shared memory
_TAIL_PARTS = 4
_PROMOTION_CYCLES = 100  # for each batch of MMAs that a warpgroup waits for
_HANDOVER_CYCLES = 380  # the least for a scaled partial result in tensor memory, as its budget predicts
_WIDENED_PER_CYCLE, _WIDENING_CYCLES = (50, 58), 100  # weights, on each chip; for each stage
_WGMMA_SLOTS, _SLOTS_PER_COLUMN = 9, 0.22  # that a scheduler loses to a wgmma with its A in registers
_STALLS = {1: 1.55, 2: 1.12, 3: 1.03}  # a factor on its issue slots, by the warps that it has to choose from
_WIDENING_DIVIDED = 0.96  # an H200 gained more than this model says from widening on more SMs
_DIVIDED_HANDICAP = 1.04  # dividing K takes a kernel of its own, which a near tie is not worth


@dataclass(frozen=True, slots=True)
class Costs:
    """In nanoseconds, for one of whatever the name says."""

    launch: float = 1690.0
    crowded_launch: float = 180.0  # on over half of the SMs, where the next kernel cannot set up beside it
    clustered_launch: float = 205.0
    mma_cycle: float = 0.471
    hot_cycle: float = 0.266  # more, if every SM multiplies: the clock then drops to the power limit
    cool_zeros: float = 0.798  # a factor: the share of that which rows past the edge are spared
    sm_byte: float = 0.00627  # that comes into an SM
    asked_byte: float = 0.0036  # that its own TMA asks for
    filled_byte: float = 0.00511  # past a tensor's edge, where boxes are not cut
    part_line: float = 3.47  # more, for a line that ends past K, or past the rows of a transposed operand
    same_line: float = 4.7  # of L2, for each unit that reads it
    copied_piece: float = 0.2  # of an operand that threads load, since its rows are not aligned
    l2_byte: float = 4.9e-05
    straddle: float = 2.04  # a factor: the extra cost of a row that lies across two lines of L2
    refill: float = 984.0  # from the release of a stage until it is full again
    gathering_step: float = 350.0  # the least that a step takes, if threads gather an operand
    gathered_byte: float = 0.009  # more
    dram_byte: float = 0.000265  # between an H100's 0.00031 and an H200's 0.00022
    own_dram_byte: float = 0.00813  # that one SM takes of it
    twice: float = 0.305  # a factor: that of bytes which several clusters fetch at once
    thrice: float = 0.329  # more, if over two do
    uneven_dram: float = 0.24  # a factor: on just over half of the SMs, loads are slower than on half or all
    uneven_l2: float = 0.383
    overlap: float = 4.92  # the exponent with which these times are added
    next_tile: float = 496.0
    exposed_sum: float = 0.0257
    swapped_sum: float = 0.00405  # more, for a store of short rows
    narrow_slice: float = 0.347  # a factor: for each further slice in 64 columns
    lone_finish: float = 2.38  # a factor: in ping-pong, one warpgroup finishes a whole tile
    meeting: float = 888.0
    shared_sum: float = 0.0595
    gathered_sum: float = 0.0376


HOPPER = Costs()
# Fewer terms, as fitted on an H100. The cycles of widening were set against these.
WIDENING = Costs(
    launch=864.0,
    crowded_launch=390.0,
    clustered_launch=288.0,
    mma_cycle=0.412,
    hot_cycle=0.252,
    cool_zeros=0,
    sm_byte=0.00918,
    asked_byte=0,
    part_line=0,
    same_line=0,
    copied_piece=0,
    dram_byte=0.00031,
    own_dram_byte=0,
    l2_byte=5.91e-05,
    straddle=2.05,
    refill=0,
    gathering_step=500.0,
    gathered_byte=0,
    twice=0.166,
    thrice=0,
    uneven_dram=0.204,
    uneven_l2=0.511,
    overlap=4.52,
    next_tile=0,
    exposed_sum=0.0319,
    swapped_sum=0.031,
    narrow_slice=0,
    lone_finish=1,
    meeting=1120.0,
    shared_sum=0.119,
    gathered_sum=0.0361,
)
# `python -m benchmarks.fit_b200` fits the first three, and the next three are published rates.
BLACKWELL = replace(
    WIDENING,
    launch=1700.0,
    hot_cycle=0.229,
    dram_byte=0.000161,
    mma_cycle=1 / 1.965,
    l2_byte=1 / 16_900,
    sm_byte=1 / (128 * 1.31),
    gathering_step=WIDENING.gathering_step / 2,
    uneven_dram=0,
    uneven_l2=0,
    overlap=8,
)


def reachable_sms(sms: int, cluster_size: int, has_fallback: bool) -> int:
    return sms if cluster_size <= 2 or has_fallback else int(sms * IN_LARGE_CLUSTERS)


class Estimate:
    """One tile and cluster on one workload, under any division of the work."""

    def __init__(self, load: Workload, schedule: Schedule, costs: Costs | None = None) -> None:
        assert schedule.tile and schedule.cluster and schedule.cta_group
        self.load, self.schedule = load, schedule
        widens = Conversion.WIDEN in (load.mma.a.conversion, load.mma.b.conversion)
        self.costs = costs = costs or (BLACKWELL if load.in_tmem else WIDENING if widens else HOPPER)
        (m, n, k), (x, y), group = schedule.tile, schedule.cluster, schedule.cta_group
        pairs, self.size = max(x // group, 1), x * y
        self.units = load.batches * units_of(load.m, m * pairs) * units_of(load.n, n * y)
        reachable = reachable_sms(load.sms, self.size, bool(schedule.fallback_cluster))
        if self.size > 2 and not load.in_tmem:
            reachable = int(load.sms * _SURE_IN_LARGE_CLUSTERS)
        self.clusters = max(min(reachable, schedule.max_sms or reachable) // self.size, 1)
        self.steps = load.steps(k)
        self.idles = load.m.count <= m * (pairs - 1) or load.n.count <= n * (y - 1)  # some CTA of a cluster
        rows, columns = m // group, n * load.products
        self.sums, self.slices = rows * columns, _WIDEST_SLICE // gcd(n, _WIDEST_SLICE)
        self.cycles = self._cycles(rows, columns, k, group)
        a, b = rows * load.counts[0] * k * load.m.bytes, n * load.counts[1] // group * k * load.n.bytes
        self.stages = max(min((SHARED_BYTES - _STAGING_BYTES) // (a + b), MOST_STAGES), 2)
        self.gathered = a * load.m.gathered + b * load.n.gathered
        self.filled_bytes = 0.0
        if load.in_tmem:
            waves = -(-self.units // self.clusters)
            self.filled_bytes = max(
                size * _filled(side, extent // sharers) / min(waves, units_of(side, extent))
                for size, side, extent, sharers in (
                    (a / y, load.m, rows, y),
                    (b / pairs, load.n, n // group, pairs),
                )
            )
        self.sm_bytes = self.asked_bytes = self.l2_bytes = 0.0
        self.fullness, self.part_lines, self.pieces, self.readers = 1.0, 0.0, 0.0, 0.0
        for size, side, extent, abreast, sharers in ((a, load.m, m, pairs, y), (b, load.n, n, y, pairs)):
            most, mean = (1.0, 1.0) if load.in_tmem else _loaded(side, extent, abreast)
            asked = size * (1 + costs.straddle * side.straddling) / (1 if side.gathered else sharers)
            self.sm_bytes += size * most
            # TMA takes as long over a short line as over a whole one.
            self.asked_bytes += asked * (
                LINE / gcd(int(extent * side.bytes), LINE) if side.transposed else most
            )
            self.l2_bytes += asked * mean
            self.fullness *= mean
            if side.piece < WHOLE:
                self.pieces += size / side.piece
            else:
                self.part_lines += _part_lines(side, extent, k, load.depths[0]) / sharers
            self.readers = max(self.readers, units_of(side, extent * abreast) * side.batches)
        of_a = load.m.count * load.m.bytes * load.counts[0] * max(load.n.run_ends, 1) / load.n.batches
        of_b = load.n.count * load.n.bytes * load.counts[1] * max(load.m.run_ends, 1) / load.m.batches
        of_a *= _again(costs, load.n, n * y)
        of_b *= _again(costs, load.m, m * pairs)
        self.dram_bytes = load.batches * ((of_a + of_b) * load.k + 2 * load.m.count * load.n.count)

    def _cycles(self, rows: int, columns: int, k: int, group: int) -> float:
        """Of one stage. An instruction is as slow as the tensor core, or as reading its operands."""
        load, mma = self.load, self.load.mma
        height = 128 if load.in_tmem else 64
        width = min(columns // load.products if load.in_tmem else columns, MAX_N)
        reading = (height * (not load.m.converted) + width / group) * K_BYTES / _SHARED_BYTES_PER_CYCLE
        each = max(width / 2, reading, LEAST_TCGEN05_CYCLES * load.in_tmem)
        cycles = each * -(-rows // height) * columns / width * k / mma.k * mma.terms
        if load.promotes and not load.in_tmem:
            alone = rows == 64 or self.schedule.accumulators == 2  # so that nobody multiplies while it adds
            cycles = cycles * (1.6 if alone else 1) + _PROMOTION_CYCLES * -(-columns // 192)
        if mma.promoted_blocks and load.in_tmem:
            cycles = max(cycles, _HANDOVER_CYCLES * k / gcd(k, *mma.promoted_blocks))
        if mma.a.conversion is Conversion.WIDEN:
            widening = rows * load.counts[0] * k / _WIDENED_PER_CYCLE[load.in_tmem]
            if load.in_tmem:
                return max(cycles, widening) + _WIDENING_CYCLES
            warps = 1 if self.schedule.accumulators == 2 else 2 if rows == 256 else rows // 64
            wgmmas = rows // 64 * load.counts[0] * k / mma.k
            slots = widening + wgmmas * (_WGMMA_SLOTS + _SLOTS_PER_COLUMN * columns / load.counts[0])
            warps *= self.schedule.inner_split or 1
            slots *= _STALLS.get(warps, 1)
            return float((cycles**4 + slots**4) ** 0.25 + _WIDENING_CYCLES * max(warps / 3, 1))
        rows = max(rows, height)  # the lanes that 64 rows leave empty convert as long as the others
        converted = (rows * load.m.converted / 2 + columns / group * load.n.converted) * k
        return max(cycles, converted / 12) + converted / 48

    def time(self, parts: int, streamed: bool) -> float:
        costs, load, units, clusters = self.costs, self.load, self.units, self.clusters
        parts = min(parts, self.steps)
        if streamed:
            waves, left = divmod(units, clusters)
            tail, parts, working = self._last_wave(left, parts)
            steps, waves = waves * self.steps + tail, waves + bool(left)
            busy, sharing = clusters if units > clusters else working, working / clusters
        else:
            waves, busy = -(-units * parts // clusters), min(units * parts, clusters)
            steps, sharing = waves * -(-self.steps // parts), busy / clusters * waves
        all_steps = units * self.size * self.steps
        heat = all_steps / (steps * load.sms) * (1 - costs.cool_zeros * (1 - self.fullness))
        share = busy * self.size / load.sms
        uneven = 2 * (1 - share) if share > 0.5 else 0
        l2_factor = 1 + costs.uneven_l2 * uneven
        ping_pong = not load.in_tmem and self.schedule.accumulators == 2
        each_sum = costs.exposed_sum + (costs.swapped_sum if self.schedule.swap else 0)
        finish = self.sums * each_sum * load.finishing * (costs.lone_finish if ping_pong else 1)
        finish *= 1 + costs.narrow_slice * (self.slices - 1)
        between = 0 if load.in_tmem else (waves - 1) * (finish + costs.next_tile)
        multiplying = steps * self.cycles * (costs.mma_cycle + costs.hot_cycle * heat)
        bounds = (
            max(multiplying, (multiplying + between) / 2 * ping_pong),
            steps * (self.sm_bytes * costs.sm_byte + self.filled_bytes * costs.filled_byte),
            steps * (self.asked_bytes * costs.asked_byte + self.part_lines * costs.part_line),
            steps * self.pieces * costs.copied_piece,
            self.readers * costs.same_line * (1 + max(load.m.straddling, load.n.straddling)),
            self.dram_bytes * steps / all_steps * costs.own_dram_byte,
            steps * costs.refill / (self.stages - 1),
            steps * (costs.gathering_step * bool(self.gathered) + self.gathered * costs.gathered_byte),
            all_steps * self.l2_bytes * costs.l2_byte * l2_factor,
            self.dram_bytes * costs.dram_byte * (1 + costs.uneven_dram * uneven),
        )
        time: float = sum(bound**costs.overlap for bound in bounds) ** (1 / costs.overlap)
        time += finish + between * (not ping_pong) + self.sums * each_sum * load.gathering * waves
        time += costs.launch + costs.crowded_launch * (2 * busy * self.size > load.sms)
        time += costs.clustered_launch * (self.size > 1)
        if parts > 1:
            groups = -(-parts // MEETING)
            levels, gathered = (2, MEETING + groups) if groups > 1 else (1, parts)
            time += costs.meeting * levels
            time += self.sums * (costs.shared_sum * sharing + costs.gathered_sum * gathered)
        return time

    def _last_wave(self, left: int, most_parts: int) -> tuple[int, int, int]:
        """Its steps, a tile's parts and the clusters at work."""
        if not left:
            return 0, 1, 0
        wave = LastWave(left, self.clusters, self.steps, most_parts)
        return (wave.quota, 2, self.clusters) if wave.ending else (wave.quota, wave.cuts, left * wave.cuts)

    def divisions(self) -> Iterator[tuple[str, int, float]]:
        schedule = self.schedule
        plain = schedule.scheduler or ("dynamic" if self.load.in_tmem or self.load.is_uneven else "static")
        yield plain, schedule.split_k or (_TAIL_PARTS if plain == "stream_k" else 1), 1
        if schedule.split_k is None and plain != "stream_k":
            most = max(min(self.steps // _LONG_STEPS, _MOST_LONG_PARTS), _MOST_PARTS)
            filling = min(self.clusters // self.units, _MOST_PARTS if self.idles else most, self.steps // 2)
            # Rows that are so long lie in pages of their own, and it takes every SM to hide those misses.
            counts = (filling,) if filling > 2 * _MOST_PARTS else (filling, filling // 2)
            widens = self.load.mma.a.conversion is Conversion.WIDEN and not self.load.in_tmem
            handicap = _WIDENING_DIVIDED if widens else _DIVIDED_HANDICAP
            yield from ((plain, parts, handicap) for parts in counts if parts > 1)
            if schedule.scheduler is None and not self.load.is_uneven and self.units > self.clusters:
                yield "stream_k", _TAIL_PARTS, _DIVIDED_HANDICAP

    def best_division(self) -> tuple[float, dict[str, object]]:
        time, scheduler, parts = min(
            (self.time(parts, scheduler == "stream_k") * handicap, scheduler, parts)
            for scheduler, parts, handicap in self.divisions()
        )
        return time, {"scheduler": scheduler, "split_k": parts}


def _again(costs: Costs, other: Rows, extent: int) -> float:
    """The factor on an operand's bytes from memory, by the units along the other side."""
    readers = 1 if other.run_ends else units_of(other, extent) * other.batches
    return 1 + costs.twice * (readers > 1) + costs.thrice * (readers > 2)


def _filled(rows: Rows, lines: int) -> float:
    """The share of the last slice's lines that TMA has to fill."""
    return -rows.count % max(lines, 1) / max(lines, 1)


def _part_lines(rows: Rows, extent: int, k: int, depth: int) -> float:
    """How many of a step's lines TMA fills in part or in whole, on average."""
    steps, panel = -(-depth // k), LINE / rows.bytes
    if not rows.transposed:
        return min(rows.count, extent) * ceil((steps * k - depth) / min(k, panel)) / steps
    width = gcd(extent, int(panel))
    ragged = extent // width if rows.count < width else (rows.count % width > 0) / units_of(rows, extent)
    return (depth * ragged + (steps * k - depth) * extent / width) / steps


def _loaded(rows: Rows, extent: int, abreast: int) -> tuple[float, float]:
    """The share of a tile's lines that boxes bring which stop at the edge: at most, and on average."""
    if rows.run_ends or rows.gathered:
        return 1, 1
    return min(rows.count / extent, 1), rows.count / (units_of(rows, extent * abreast) * extent * abreast)

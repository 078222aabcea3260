"""A model of a kernel's time in nanoseconds, to rank schedules by. `python -m benchmarks.fit` fits it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd, prod

from bwgen.fuse.columns import Moved, Periodic
from bwgen.fuse.problem import Apply, Axis, Expr, Operand, Problem, Read
from bwgen.isa.mma import K_BYTES, MAX_N
from bwgen.isa.targets import Target
from bwgen.kernels.gemm.mma_config import Conversion, MmaConfig
from bwgen.kernels.gemm.schedule import Schedule
from bwgen.signature import Call
from bwgen.tile import LastWave

_OPERATORS = ("+", "-", "*", "/", "<", "<=", ">", ">=", "==", "!=", "or")  # the rest cost more
_LINE = 128  # bytes of L2
_SHARED_BYTES_PER_CYCLE = 128
LEAST_TCGEN05_CYCLES = 28  # of an MMA, however narrow
IN_LARGE_CLUSTERS = 10 / 11  # of the SMs, since a cluster lies within one GPC
_MOST_PARTS = 16
_MOST_LONG_PARTS, _LONG_STEPS = 64, 32  # a part of that many steps is worth a longer meeting
_THIN = 16
_TAIL_PARTS = 4
_WAIT, _GATHER = 4, 2  # in plain stores of a tile
_PROMOTION_CYCLES = 100  # for each batch of MMAs that a warpgroup waits for
_HANDOVER_CYCLES = 380  # the least for a scaled partial result in tensor memory, as its budget predicts
_WIDENED_PER_CYCLE, _WIDENING_CYCLES = (50, 58), 100  # weights, on each chip; for each stage
_WGMMA_SLOTS, _SLOTS_PER_COLUMN = 9, 0.22  # that a scheduler loses to a wgmma with its A in registers
_STALLS = {1: 1.55, 2: 1.12, 3: 1.03}  # a factor on its issue slots, by the warps that it has to choose from
_DIVIDED_HANDICAP = 1.04  # dividing K takes a kernel of its own, which a near tie is not worth


@dataclass(frozen=True, slots=True)
class Costs:
    """In nanoseconds, for one of whatever the name says."""

    launch: float = 864.0
    crowded_launch: float = 390.0  # on over half of the SMs, where the next kernel cannot set up beside it
    clustered_launch: float = 288.0
    mma_cycle: float = 0.412
    hot_cycle: float = 0.252  # more, if every SM multiplies: the clock then drops to the power limit
    sm_byte: float = 0.00918
    filled_byte: float = 0.00511  # past a tensor's edge
    l2_byte: float = 5.91e-05
    straddle: float = 2.05  # a factor: the extra cost of a row that lies across two lines of L2
    gathering_step: float = 500.0  # the least that a step takes, if threads gather an operand
    dram_byte: float = 0.00031
    twice: float = 0.166  # a factor: that of bytes which several clusters fetch at once
    uneven_dram: float = 0.204  # a factor: on just over half of the SMs, loads are slower than on half or all
    uneven_l2: float = 0.511
    overlap: float = 4.52  # the exponent with which these times are added
    exposed_sum: float = 0.0319
    swapped_sum: float = 0.031  # more, for a store of short rows
    meeting: float = 1120.0
    shared_sum: float = 0.119
    gathered_sum: float = 0.0361


HOPPER = Costs()
# `python -m benchmarks.fit_b200` fits the first three, and the next three are published rates.
BLACKWELL = replace(
    HOPPER,
    launch=1700.0,
    hot_cycle=0.229,
    dram_byte=0.000161,
    mma_cycle=1 / 1.965,
    l2_byte=1 / 16_900,
    sm_byte=1 / (128 * 1.31),
    gathering_step=HOPPER.gathering_step / 2,
    uneven_dram=0,
    uneven_l2=0,
    overlap=8,
)


@dataclass(frozen=True, slots=True)
class Rows:
    """One side of the product."""

    count: int
    bytes: float  # of an element
    straddling: float  # the share of 128-byte loads that touch two lines
    converted: bool
    run_ends: int  # how many runs may have rows, and so stop short of a tile's end
    gathered: bool = False  # so that the CTAs of a cluster cannot share a load
    batches: int = 1  # that only this side has, and that so share the other's rows


@dataclass(frozen=True, slots=True)
class Workload:
    m: Rows
    n: Rows
    depths: tuple[int, ...]  # of the first product, as far as a tile is likely to go, and of each addend
    laps: int  # along the first, for the outer indices
    is_uneven: bool  # tiles differ in their steps, or in how long memory takes over their additions
    batches: int
    products: int
    finishing: float  # the epilogue's work for each sum, where a plain store is 1
    sms: int
    mma: MmaConfig
    in_tmem: bool
    gathering: float = 0  # as `finishing`, for reads that compete with the MMAs for L1, and so never hide
    shares_b: bool = False  # so that each product has an A of its own

    @property
    def k(self) -> int:
        return self.depths[0] * self.laps + sum(self.depths[1:])

    @property
    def counts(self) -> tuple[int, int]:
        """Of the As and of the Bs."""
        return (self.products, 1) if self.shares_b else (1, self.products)

    def steps(self, k: int) -> int:
        first, *others = (-(-depth // k) for depth in self.depths)
        return first * self.laps + sum(others)

    @property
    def straddles(self) -> bool:
        return self.m.straddling + self.n.straddling > 0

    @property
    def thin(self) -> int:
        """If the result has few columns: the height of a tile that gives every SM one. Otherwise 0."""
        height = 128 if self.m.count * self.batches >= 128 * self.sms else 64
        return height if self.n.count <= _THIN < self.m.count else 0

    @staticmethod
    def of(problem: Problem, mma: MmaConfig, target: Target, call: Call) -> Workload:
        def rows(operand: Operand, axis: Axis, conversion: Conversion) -> Rows:
            tensor, run, batches = operand.read.tensor, problem.run, problem.batch_axes
            count = max(call.size(problem.sizes[axis]), 1)
            return Rows(
                count,
                tensor.format.bits / (16 if tensor.sparse else 8),
                1 - min(call.layout(tensor).alignment, _LINE) / _LINE,
                conversion is not Conversion.KEEP,
                min(call.size(run.ends.shape[0]), count) if run and run.axis is axis else 0,
                any(
                    isinstance(node, Read)
                    for index in operand.read.indices
                    if index.axes & {axis, Axis.K}
                    for node in index.walk()
                ),
                max(prod(call.size(problem.sizes[b]) for b in batches if problem.side_of(b) is axis), 1),
            )

        values = [store.value for store in problem.stores] + [each.value for each in problem.reductions]
        functions = {x for value in values for x in value.walk() if isinstance(x, Apply) and x.axes}
        stored = sum(store.target.tensor.format.bits for store in problem.stores) / 16
        # In each tile, a reduction waits for a fence and an atomic, and an adding store for L2.
        slow = [each.function in ("logsumexp", "argmax") or not problem.stores for each in problem.reductions]
        waits = _WAIT * (sum(slow) + sum(store.adds for store in problem.stores))
        depth, *others = map(call.size, problem.depths)
        return Workload(
            rows(problem.a, Axis.M, mma.a.conversion),
            rows(problem.b[0], Axis.N, mma.b.conversion),
            (max(round(depth * _share(problem, call)), 1), *others),
            max(prod(call.size(problem.sizes[axis]) for axis in problem.outer_axes), 1),
            any(bound.value.axes for bound in problem.bounds) or bool(problem.scattered),
            max(prod(call.size(problem.sizes[axis]) for axis in problem.batch_axes), 1),
            len(problem.products),
            (stored + waits + sum(map(_expense, functions))) / len(problem.products),
            call.sms,
            mma,
            target.has_tmem,
            _GATHER
            * len({x for value in values for x in value.walk() if _is_gathered(x)})
            / len(problem.products),
            bool(problem.more_a),
        )


def _expense(call: Apply) -> float:
    """A choice by the place in a block takes no instruction, and nor does the sign of what it chooses."""
    if isinstance(call.operands[0], Periodic) or (
        call.function == "neg" and isinstance(call.operands[0], Moved)
    ):
        return 0
    return 0.25 if call.function in _OPERATORS else 1.5


def _is_gathered(expr: Expr) -> bool:
    is_whole = isinstance(expr, Read) and expr.axes >= {Axis.M, Axis.N}
    return is_whole and any(
        isinstance(index, Periodic | Read) and index.axes & {Axis.M, Axis.N} for index in expr.children
    )


def _share(problem: Problem, call: Call) -> float:
    """Of K, that a tile is likely to sum: its batch's part of a partition, or half for a triangle."""
    ends = [
        {axis for b in problem.exact_bounds if b.is_end == is_end for axis in b.value.axes}
        for is_end in (False, True)
    ]
    parts = prod(call.size(problem.sizes[axis]) for axis in ends[0] & ends[1])
    return (0.5 if any(bound.side for bound in problem.bounds) else 1) / max(parts, 1)


def reachable_sms(sms: int, cluster_size: int, has_fallback: bool) -> int:
    return sms if cluster_size <= 2 or has_fallback else int(sms * IN_LARGE_CLUSTERS)


class Estimate:
    """One tile and cluster on one workload, under any division of the work."""

    def __init__(self, load: Workload, schedule: Schedule, costs: Costs | None = None) -> None:
        assert schedule.tile and schedule.cluster and schedule.cta_group
        self.load, self.schedule = load, schedule
        self.costs = costs = costs or (BLACKWELL if load.in_tmem else HOPPER)
        (m, n, k), (x, y), group = schedule.tile, schedule.cluster, schedule.cta_group
        pairs, self.size = max(x // group, 1), x * y
        self.units = load.batches * _units(load.m, m * pairs) * _units(load.n, n * y)
        reachable = reachable_sms(load.sms, self.size, bool(schedule.fallback_cluster))
        self.clusters = max(min(reachable, schedule.max_sms or reachable) // self.size, 1)
        self.steps = load.steps(k)
        rows, columns = m // group, n * load.products
        self.sums = rows * columns
        self.cycles = self._cycles(rows, columns, k, group)
        a, b = rows * load.counts[0] * k * load.m.bytes, n * load.counts[1] // group * k * load.n.bytes
        self.sm_bytes = a + b
        waves = -(-self.units // self.clusters)
        self.filled_bytes = max(
            size * _filled(side, extent // sharers, not load.in_tmem) / min(waves, _units(side, extent))
            for size, side, extent, sharers in (
                (a / y, load.m, rows, y),
                (b / pairs, load.n, n // group, pairs),
            )
        )
        a, b = (size * (1 + costs.straddle * side.straddling) for size, side in ((a, load.m), (b, load.n)))
        self.l2_bytes = a / (1 if load.m.gathered else y) + b / (1 if load.n.gathered else pairs)
        of_a = load.m.count * load.m.bytes * load.counts[0] * max(load.n.run_ends, 1) / load.n.batches
        of_b = load.n.count * load.n.bytes * load.counts[1] * max(load.m.run_ends, 1) / load.m.batches
        if (m * pairs < load.m.count or load.m.batches > 1) and not load.m.run_ends:
            of_b *= 1 + costs.twice
        if (n * y < load.n.count or load.n.batches > 1) and not load.n.run_ends:
            of_a *= 1 + costs.twice
        self.dram_bytes = load.batches * ((of_a + of_b) * load.k + 2 * load.m.count * load.n.count)

    def _cycles(self, rows: int, columns: int, k: int, group: int) -> float:
        """Of one stage. An instruction is as slow as the tensor core, or as reading its operands."""
        load, mma = self.load, self.load.mma
        height = 128 if load.in_tmem else 64
        width = min(columns // load.products if load.in_tmem else columns, MAX_N)
        reading = (height * (not load.m.converted) + width / group) * K_BYTES / _SHARED_BYTES_PER_CYCLE
        each = max(width / 2, reading, LEAST_TCGEN05_CYCLES * load.in_tmem)
        cycles = each * -(-rows // height) * columns / width * k / mma.k * mma.terms
        promotes = mma.promoted_blocks or mma.terms > 1 or mma.kind.name == "f8"
        if promotes and not load.in_tmem:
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
        heat = all_steps / (steps * load.sms)
        share = busy * self.size / load.sms
        uneven = 2 * (1 - share) if share > 0.5 else 0
        l2_factor = 1 + costs.uneven_l2 * uneven
        bounds = (
            steps * self.cycles * (costs.mma_cycle + costs.hot_cycle * heat),
            steps * (self.sm_bytes * costs.sm_byte + self.filled_bytes * costs.filled_byte),
            steps * costs.gathering_step * (load.m.gathered or load.n.gathered),
            all_steps * self.l2_bytes * costs.l2_byte * l2_factor,
            self.dram_bytes * costs.dram_byte * (1 + costs.uneven_dram * uneven),
        )
        time: float = sum(bound**costs.overlap for bound in bounds) ** (1 / costs.overlap)
        hidden = load.in_tmem or self.schedule.accumulators == 2
        exposed = costs.exposed_sum + (costs.swapped_sum if self.schedule.swap else 0)
        time += self.sums * exposed * (load.finishing * (1 if hidden else waves) + load.gathering * waves)
        time += costs.launch + costs.crowded_launch * (2 * busy * self.size > load.sms)
        time += costs.clustered_launch * (self.size > 1)
        if parts > 1:
            time += costs.meeting + self.sums * (costs.shared_sum * sharing + costs.gathered_sum * parts)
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
            filling = min(self.clusters // self.units, most, self.steps // 2)
            yield from ((plain, parts, _DIVIDED_HANDICAP) for parts in (filling, filling // 2) if parts > 1)
            if schedule.scheduler is None and not self.load.is_uneven and self.units > self.clusters:
                yield "stream_k", _TAIL_PARTS, _DIVIDED_HANDICAP

    def best_division(self) -> tuple[float, dict[str, object]]:
        time, scheduler, parts = min(
            (self.time(parts, scheduler == "stream_k") * handicap, scheduler, parts)
            for scheduler, parts, handicap in self.divisions()
        )
        return time, {"scheduler": scheduler, "split_k": parts}


def _filled(rows: Rows, lines: int, cuts: bool) -> float:
    """The share of the last slice's lines that TMA has to fill."""
    past = -rows.count % (lines := max(lines, 1))
    return 0 if cuts else past / lines


def _units(rows: Rows, extent: int) -> int:
    """A run wastes half a unit on average, and takes one at least."""
    return max(-(-rows.count // extent) + rows.run_ends // 2, rows.run_ends)

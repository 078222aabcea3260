"""How a tile is cut into instructions, and its accumulator shared out among warps."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import gcd

from bwgen.fuse.problem import Problem, Product
from bwgen.isa.formats import F32
from bwgen.isa.mma import MAX_N, legal_m, legal_n
from bwgen.isa.targets import Target
from bwgen.kernels.gemm.mma_config import Conversion, MmaConfig
from bwgen.kernels.gemm.schedule import Refusal, Schedule, one_of
from bwgen.tile import WARPGROUP, Layout

_MOST_HELD = 192  # registers of one thread
_LEAST_SHARE = 32  # columns of a warp, that are worth its while
_MOST_K_BLOCKS = 32  # of a stage, which are unrolled
_MOST_WARPGROUPS = 6  # that multiply, beside those that load and copy


@dataclass(frozen=True, slots=True)
class Geometry:
    m: int
    n: int
    k: int
    cta_group: int
    k_blocks: int  # instructions along K in a stage
    promote_every: int  # of those; 0 for never
    ping_pong: bool  # two warpgroups take tiles in turn
    parts: int  # instructions across the tile
    warps: tuple[int, int]  # of the epilogue, down and across one instruction's result
    warp_rows: int
    by_row: bool = False  # a thread of the epilogue has a row to itself
    inner_split: int = 1  # sets of those warps, which each multiply a share of every stage's K

    @property
    def rows(self) -> int:
        """Of one CTA."""
        return self.m // self.cta_group

    @property
    def instruction_n(self) -> int:
        return self.n // self.parts

    @property
    def pass_rows(self) -> int:
        """That the warps cover at once."""
        return self.warp_rows * self.warps[0]

    @property
    def warp_columns(self) -> int:
        """In one instruction's result."""
        return self.instruction_n // self.warps[1]

    @property
    def registers(self) -> int:
        """That one product's accumulator takes in a thread."""
        return self.rows * self.n // (32 * self.warps[0] * self.warps[1])

    @property
    def layout(self) -> Layout:
        """Of that accumulator. Hopper gives it in MMA fragments, and tensor memory so or by row."""
        columns = self.warp_columns
        warp = Layout.by_row(columns) if self.by_row else Layout.fragment(self.warp_rows, columns)
        return (
            warp.over_warps(*self.warps)
            .repeated(across=self.parts)
            .repeated(down=self.rows // self.pass_rows)
        )


def plan_geometry(
    target: Target, mma: MmaConfig, problem: Problem, schedule: Schedule, widest: int
) -> Geometry:
    assert schedule.tile and schedule.cta_group
    (m, n, k), products = schedule.tile, len(problem.products)
    n //= problem.heads
    multiple = max(mma.k, 4 * mma.hardware_scale[1] if mma.hardware_scale else 0)
    shares = _inner_split(target, schedule)
    multiple, most = multiple * shares, _MOST_K_BLOCKS * mma.k * shares
    if k % multiple or k > most:
        reason = f"one instruction sums {mma.k}" + ", and scales travel in fours" * bool(mma.hardware_scale)
        reason += f", and {shares} sets of warps share a stage" * (shares > 1)
        message = f"the tile's K must be a multiple of {multiple} up to {most}, not {k}"
        raise Refusal("tile-shape", message, reason, tile="")
    interval = _promote_every(mma, k // mma.k // shares, schedule.promote_every)
    if target.has_tmem:
        ping_pong, spread = False, _quarters(mma, m, n, problem, schedule, interval)
    else:
        ping_pong = (schedule.accumulators or 1) > 1
        spread = _warpgroups(mma, m, n, products, schedule.accumulators or 1, interval, widest)
    return Geometry(m, n, k, schedule.cta_group, k // mma.k, interval, ping_pong, *spread, inner_split=shares)


def _inner_split(target: Target, schedule: Schedule) -> int:
    assert schedule.tile
    shares, warpgroups = schedule.inner_split or 1, 2 if schedule.tile[0] == 256 else schedule.tile[0] // 64
    if shares > 1 and target.has_tmem:
        cause = "one thread issues all the MMAs of a tile there"
        raise Refusal("target-lacks", f"{target} has no `inner_split`", cause, inner_split="")
    if shares > 1 and ((schedule.accumulators or 1) > 1 or shares * warpgroups > _MOST_WARPGROUPS):
        cause = f"it takes one accumulator, and at most {_MOST_WARPGROUPS} warpgroups multiply"
        message = f"this tile cannot have `inner_split = {shares}`"
        raise Refusal("tile-shape", message, cause, inner_split="", tile="", accumulators="")
    return shares


def with_more_warps(geometry: Geometry, mma: MmaConfig, problem: Problem) -> Geometry | None:
    """Blackwell's epilogue with a second warpgroup, where one might fall behind the tensor cores."""
    computes = bool(problem.reductions) or any(not isinstance(s.value, Product) for s in problem.stores)
    is_fast = mma.kind.slot_bits < 16 or mma.sparse
    converts = {mma.a.conversion, mma.b.conversion} != {Conversion.KEEP}
    halves = geometry.warp_columns % (2 * max(problem.block, _LEAST_SHARE)) == 0
    if geometry.warps != (WARPGROUP, 1) or geometry.warp_rows < 32 or converts or not halves:
        return None
    return replace(geometry, warps=(WARPGROUP, 2)) if computes or is_fast else None


def _promote_every(mma: MmaConfig, k_blocks: int, wanted: int | None) -> int:
    longest = gcd(k_blocks, *(block // mma.k for block in mma.promoted_blocks))
    if wanted is None:
        if mma.promoted_blocks:
            return longest
        is_coarse = mma.kind.name == "f8" and mma.accumulator is F32  # Hopper sums fp8 in about 14 bits
        return (
            gcd(k_blocks, 4) if is_coarse or Conversion.SPLIT in (mma.a.conversion, mma.b.conversion) else 0
        )
    # Scaling the accumulator back between orders of magnitude would also scale what earlier stages added.
    if longest % wanted if wanted else mma.promoted_blocks or mma.gain:
        raise Refusal(
            "promotion",
            f"`promote_every` must divide {longest}, and {wanted} does not",
            f"a promotion covers part of one stage, of {k_blocks} instructions of {mma.k}"
            + ", and of one block of each scale" * bool(mma.promoted_blocks),
            promote_every="",
            tile=f"{k_blocks} instructions",
        )
    return wanted


def _check_n(n: int, parts: int, legal: tuple[int, ...], **keys: str) -> None:
    if n % parts or n // parts not in legal:
        step = legal[-1] - legal[-2]
        cause = f"an instruction's N is a multiple of {step} up to {legal[-1]} here, and a tile has 1 or 2"
        raise Refusal("tile-shape", f"a tile cannot be {n} wide", cause, tile="", **keys)


def _warpgroups(
    mma: MmaConfig, m: int, n: int, products: int, accumulators: int, interval: int, widest: int
) -> tuple[int, tuple[int, int], int]:
    if accumulators > 2:
        message = "sm_90a has at most 2 accumulators"
        raise Refusal("accumulators", message, "each is the registers of one warpgroup", accumulators="")
    heights = (64, 128, 192, 256) if accumulators == 1 else (64, 128)
    if m not in heights:
        cause = "a wgmma has 64 rows" + (
            ", and with two accumulators one warpgroup takes a tile" * (accumulators - 1)
        )
        message = f"the tile's M must be {one_of(heights)} on sm_90a, not {m}"
        raise Refusal("tile-shape", message, cause, tile="", accumulators="")
    groups = 1 if accumulators == 2 else 2 if m == 256 else m // 64
    passes = m // 64 // groups
    # Promotion needs registers for the result of one instruction too, so narrower ones leave room.
    crowded = interval and (passes * products + 1) * n // 2 > _MOST_HELD and n % 16 == 0
    parts = 2 if n > widest or crowded else 1
    _check_n(n, parts, tuple(legal for legal in legal_n(mma.kind) if legal <= widest))
    return parts, (WARPGROUP * groups, 1), 16


def _quarters(
    mma: MmaConfig, m: int, n: int, problem: Problem, schedule: Schedule, interval: int
) -> tuple[int, tuple[int, int], int]:
    """A warp reaches only its own 32 lanes of tensor memory."""
    assert schedule.cta_group
    heights = legal_m(mma.kind, schedule.cta_group, mma.sparse)
    if m not in heights:
        message = f"the tile's M must be {one_of(heights)} with `cta_group = {schedule.cta_group}`, not {m}"
        raise Refusal("tile-shape", message, "it is the M of one instruction", tile="", cta_group="")
    parts, rows = 2 if n > MAX_N else 1, m // schedule.cta_group
    coarse = schedule.a_source == "tmem" or (mma.sparse and mma.kind.slot_bits == 8)
    _check_n(n, parts, legal_n(mma.kind, schedule.cta_group, coarse), cta_group="", a_source="")
    if rows == 64 and schedule.cta_group == 2:
        return parts, (2, 2), 32
    # A second warpgroup takes half of the columns when promoted totals would not fit in one's registers.
    crowded = interval and rows * n * len(problem.products) > 128 * 128
    halves = 2 if crowded and n // parts % (2 * max(problem.block, 8)) == 0 else 1
    return parts, (WARPGROUP, halves), rows // WARPGROUP

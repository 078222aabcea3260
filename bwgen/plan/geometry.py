"""How a tile is cut into instructions, and its sums shared out among warps."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd

from bwgen.isa.formats import F32
from bwgen.isa.mma import MAX_N, legal_m, legal_n
from bwgen.isa.targets import Target
from bwgen.plan.method import Conversion, Method
from bwgen.plan.schedule import Refusal, Schedule, one_of

_MOST_SUMS = 208  # registers of one thread
_MOST_STEPS = 32  # instructions along K in a stage, which are unrolled


@dataclass(frozen=True, slots=True)
class Fragment:
    """Which sums of a CTA's tile each warp finishes.

    On both targets lane l holds rows `l // 4` and `l // 4 + 8` of each block of 16 rows, and columns
    `2 * (l % 4)` and the next of every eight, so one epilogue serves both.
    """

    row_warps: int  # warps that take different rows
    column_warps: int  # and different columns of each instruction
    blocks: int  # adjacent blocks of rows in a warp
    bands: int  # times that the warps cover the tile's height
    parts: int  # instructions across the tile
    span: int  # a warp's columns in each

    @property
    def warps(self) -> int:
        return self.row_warps * self.column_warps

    @property
    def rows(self) -> int:
        """Of one warp in one band."""
        return 16 * self.blocks

    @property
    def band_rows(self) -> int:
        return self.rows * self.row_warps

    @property
    def part_sums(self) -> int:
        """Of one thread, in one band and one part of one product."""
        return self.rows * self.span // 32

    @property
    def sums(self) -> int:
        return self.part_sums * self.bands * self.parts


@dataclass(frozen=True, slots=True)
class Geometry:
    m: int
    n: int
    k: int
    cta_group: int
    steps: int  # instructions along K in a stage
    run_steps: int  # of those, between promotions; 0 for none
    fragment: Fragment
    teams: int  # sets of warps that finish tiles in turn
    widest: int  # the greatest N of one instruction

    @property
    def rows(self) -> int:
        """Of one CTA."""
        return self.m // self.cta_group

    @property
    def instruction_n(self) -> int:
        return self.n // self.fragment.parts

    @property
    def folded(self) -> bool:
        """A pair with 64 rows each puts the right half of the columns in the upper 64 lanes."""
        return self.cta_group == 2 and self.rows == 64

    @property
    def tmem_columns(self) -> int:
        """Of the sums of one instruction."""
        return self.instruction_n // (2 if self.folded else 1)


def plan_geometry(target: Target, method: Method, products: int, schedule: Schedule, widest: int) -> Geometry:
    assert schedule.tile and schedule.cta_group
    m, n, k = schedule.tile
    multiple = max(method.k, 4 * method.hardware_scale[1] if method.hardware_scale else 0)
    if k % multiple or k > _MOST_STEPS * method.k:
        reason = f"one instruction sums {method.k}" + (
            ", and scales travel in fours" if multiple > method.k else ""
        )
        message = f"the tile's K must be a multiple of {multiple} up to {_MOST_STEPS * method.k}, not {k}"
        raise Refusal("tile-shape", message, reason, tile="")
    steps = k // method.k
    run_steps = _run_steps(target, method, steps, schedule.promote_every)
    if target.unit == "wgmma":
        teams = schedule.accumulators or 1
        fragment = _warpgroups(method, m, n, products, teams, run_steps, widest)
    else:
        teams, fragment = 1, _quarters(method, m, n, products, schedule, run_steps)
    return Geometry(m, n, k, schedule.cta_group, steps, run_steps, fragment, teams, widest)


def _run_steps(target: Target, method: Method, steps: int, wanted: int | None) -> int:
    longest = gcd(steps, *(block // method.k for block in method.promoted_blocks))
    if wanted is None:
        if method.promoted_blocks:
            return longest
        if Conversion.SPLIT in (method.a.conversion, method.b.conversion):
            return gcd(steps, 4)
        # Hopper sums fp8 products in about 14 bits.
        return gcd(steps, 4) if method.kind.name == "f8" and method.sums is F32 else 0
    # Scaling the sum back between bands would also scale what earlier stages added.
    if longest % wanted if wanted else method.promoted_blocks or method.gain:
        raise Refusal(
            "promotion",
            f"`promote_every` must divide {longest}, and {wanted} does not",
            f"a run lies within one stage, of {steps} steps of {method.k}"
            + (", and within one block of each scale" if method.promoted_blocks else ""),
            promote_every="",
            tile=f"{steps} steps",
        )
    return wanted


def _check_n(n: int, parts: int, legal: tuple[int, ...], **keys: str) -> None:
    if n % parts or n // parts not in legal:
        step = legal[-1] - legal[-2]
        cause = f"an instruction's N is a multiple of {step} up to {legal[-1]} here, and a tile has 1 or 2"
        raise Refusal("tile-shape", f"a tile cannot be {n} wide", cause, tile="", **keys)


def _warpgroups(
    method: Method, m: int, n: int, products: int, teams: int, run_steps: int, widest: int
) -> Fragment:
    if teams > 2:
        message = "sm_90a has at most 2 accumulators"
        raise Refusal("accumulators", message, "each is the registers of one warpgroup", accumulators="")
    heights = (64, 128, 192, 256) if teams == 1 else (64, 128)
    if m not in heights:
        cause = "a wgmma has 64 rows" + (
            ", and with two accumulators one warpgroup takes a tile" * (teams - 1)
        )
        message = f"the tile's M must be {one_of(heights)} on sm_90a, not {m}"
        raise Refusal("tile-shape", message, cause, tile="", accumulators="")
    groups = 1 if teams == 2 else 2 if m == 256 else m // 64
    bands = m // 64 // groups
    # Promotion needs registers for the sums of one instruction too, so narrower ones leave room.
    crowded = run_steps and (bands * products + 1) * n // 2 > _MOST_SUMS - 16 and n % 16 == 0
    parts = 2 if n > widest or crowded else 1
    _check_n(n, parts, tuple(legal for legal in legal_n(method.kind) if legal <= widest))
    return Fragment(4 * groups, 1, 1, bands, parts, n // parts)


def _quarters(method: Method, m: int, n: int, products: int, schedule: Schedule, run_steps: int) -> Fragment:
    """A warp reaches only its own 32 lanes of tensor memory."""
    assert schedule.cta_group
    heights = legal_m(method.kind, schedule.cta_group, method.sparse)
    if m not in heights:
        message = f"the tile's M must be {one_of(heights)} with `cta_group = {schedule.cta_group}`, not {m}"
        raise Refusal("tile-shape", message, "it is the M of one instruction", tile="", cta_group="")
    parts, rows = 2 if n > MAX_N else 1, m // schedule.cta_group
    coarse = schedule.a_source == "tmem" or (method.sparse and method.kind.slot_bits == 8)
    _check_n(n, parts, legal_n(method.kind, schedule.cta_group, coarse), cta_group="", a_source="")
    if rows == 64 and schedule.cta_group == 2:
        return Fragment(2, 2, 2, 1, parts, n // parts // 2)
    blocks = rows // 64
    # A second warpgroup takes half of the columns when promoted sums would not fit in one's registers.
    halves = 2 if run_steps and blocks * n * products // 2 > 128 and n // parts % 16 == 0 else 1
    return Fragment(4, halves, blocks, 1, parts, n // parts // halves)

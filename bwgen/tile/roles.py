"""Which warps play which role, and with how many registers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from bwgen.errors import ProgramError
from bwgen.isa.targets import MOST_THREADS, REGISTERS
from bwgen.tile.origin import Origin, caller, misuse
from bwgen.tile.regions import Region, round_up

WARPGROUP = 4  # warps
_MOST = 248  # registers of a thread
_LIGHT = (40, 32, 24)  # of a warpgroup whose warps only issue and wait
_HELPER = 56  # of one that computes, but holds no tile for long
_LEAST_SPARE, _AMPLE_SPARE = 32, 88  # beside what a thread holds, for addresses and passing values


@dataclass(frozen=True)
class Twin:
    role: Role
    regions: Callable[
        [], Mapping[Region, Region]
    ]  # its own for each of the first role's, once all are reserved


@dataclass(eq=False)
class Role:
    """A function, and the warps that run it."""

    name: str
    function: Callable[[], None]
    warps: int = 1  # fewer than a warpgroup, or whole ones
    purpose: str = ""
    holds: int | None = None  # registers of tiles in a thread; None counts the tiles that it makes
    ping_pong: bool = False  # its warpgroups take tiles in turn, so only one of them takes each slot
    ctas: Literal["every", "leader", "first"] = "every"  # that run it: of each pair, or of the cluster
    first_warp: int = 0  # once the warps are placed
    origin: Origin = field(default_factory=caller)
    addresses: int = (
        0  # registers that a role without tiles would like beyond the usual, if others can spare them
    )
    twin: Twin | None = None  # the next role, if it runs this one's code

    @property
    def is_light(self) -> bool:
        return self.warps < WARPGROUP

    @property
    def width(self) -> int:
        """The warps that work on one tile."""
        return WARPGROUP if self.ping_pong else self.warps

    @property
    def warp_numbers(self) -> str:
        return f"{self.first_warp}" + f"-{self.first_warp + self.warps - 1}" * (self.warps > 1)

    def __str__(self) -> str:
        return f"{self.name}, warp{'s' * (self.warps > 1)} {self.warp_numbers}" + f": {self.purpose}" * bool(
            self.purpose
        )


def place_warps(roles: Sequence[Role]) -> list[Role]:
    """The light roles share the first warpgroups, since registers are given to whole ones."""
    ordered, warp = sorted(roles, key=lambda role: not role.is_light), 0
    for role in ordered:
        role.first_warp = warp if role.is_light else round_up(warp, WARPGROUP)
        warp = role.first_warp + role.warps
        if 32 * warp > MOST_THREADS:
            message = f"with `{role.name}` this kernel has {warp} warps, and a CTA has {MOST_THREADS // 32}"
            raise misuse("too-many-warps", message, at=role.origin)
    return ordered


def threads_of(roles: Sequence[Role]) -> int:
    return 32 * round_up(roles[-1].first_warp + roles[-1].warps, WARPGROUP)


def registers_at_launch(roles: Sequence[Role]) -> int:
    return min(REGISTERS // threads_of(roles) // 8 * 8, _MOST)


def most_operands(roles: Sequence[Role]) -> int:
    """ptxas wants one instruction to fit in the launch's registers, whatever `setmaxnreg` adds."""
    return registers_at_launch(roles) - _LEAST_SPARE


def widest_wgmma(roles: Sequence[Role]) -> int:
    return 2 * most_operands(roles)


def share_registers(roles: Sequence[Role], holds: Mapping[Role, int]) -> dict[Role, int]:
    """How many each role's threads get. Those that hold tiles get all that the others can spare."""
    plain = _shared(roles, holds)
    if wishes := {role: role.addresses for role in roles if role.addresses and not holds[role]}:
        with suppress(ProgramError):
            wished = _shared(roles, {**holds, **wishes})
            return wished if all(wished[role] > plain[role] for role in wishes) else plain
    return plain


def _shared(roles: Sequence[Role], holds: Mapping[Role, int]) -> dict[Role, int]:
    launch, groups = registers_at_launch(roles), threads_of(roles) // 128
    even = dict.fromkeys(roles, launch)
    if all(held + _AMPLE_SPARE <= launch for held in holds.values() if held):
        return even
    heavy = {role: role.warps // WARPGROUP for role in roles if holds[role] and not role.is_light}
    helpers = sum(role.warps // WARPGROUP for role in roles if not holds[role] and not role.is_light)
    lights = groups - helpers - sum(heavy.values())
    needed = max((round_up(holds[r] + _LEAST_SPARE, 8) for r in roles if r.is_light and holds[r]), default=0)
    for light in (max(each, needed) for each in _LIGHT):
        pool = launch * groups - light * lights
        spare = pool - _HELPER * helpers - sum(holds[role] * count for role, count in heavy.items())
        spare = min(spare // max(sum(heavy.values()), 1), _AMPLE_SPARE + 7 if helpers else _MOST)
        shares = {role: min(holds[role] + spare, _MOST) // 8 * 8 for role in heavy}
        shares |= {role: min(light, _MOST) for role in roles if role.is_light}
        short = [role for role in shares if holds[role] and shares[role] < holds[role] + _LEAST_SPARE]
        if not short:
            break
    else:
        raise _overflow(short[0], holds[short[0]], shares[short[0]], 128 * groups)
    if max(shares.values()) <= launch:
        return even
    left = pool - sum(shares[role] * count for role, count in heavy.items())
    return {role: shares.get(role, min(left // max(helpers, 1) // 8 * 8, launch)) for role in roles}


def _overflow(role: Role, held: int, most: int, threads: int) -> ProgramError:
    return misuse(
        "register-overflow",
        f"`{role.name}` needs {held + _LEAST_SPARE} registers in a thread, and {most} can be had",
        cause=f"its tiles take {held}, and addresses {_LEAST_SPARE}; "
        f"{threads} threads share an SM's {REGISTERS:,}",
        fix="give it more warps, or smaller tiles",
        at=role.origin,
    )

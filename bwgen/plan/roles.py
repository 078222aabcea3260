"""Which warps do which steps, and with how many registers."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from bwgen.isa.targets import REGISTERS
from bwgen.plan.schedule import Refusal

WARPGROUP = 4  # warps
_LIGHT, _LIGHTEST = 40, 24  # registers of the warpgroup whose warps only issue and wait
_HELPER = 56
_LEAST_SPARE, _AMPLE_SPARE = 32, 88  # beside the sums, for addresses and the epilogue's values


class Step(StrEnum):
    LOAD = "load"
    MULTIPLY = "multiply"
    SCHEDULE = "schedule"
    RELAY = "relay"
    COPY = "copy"
    TRANSFORM = "transform"
    TALLY = "tally"
    EPILOGUE = "epilogue"
    MATH = "math"


PURPOSES = {
    Step.LOAD: "fills stages by TMA",
    Step.MULTIPLY: "issues the MMAs, from one thread",
    Step.SCHEDULE: "fetches the cluster's next tile",
    Step.RELAY: "tells the tensor cores that a stage which threads touch is full",
    Step.COPY: "fills stages with what TMA cannot reach",
    Step.TRANSFORM: "rewrites operands for the tensor cores",
    Step.TALLY: "reduces an operand along K, from the stages",
    Step.EPILOGUE: "turns sums from tensor memory into results",
    Step.MATH: "issues the MMAs, and turns their sums into results",
}
_ONE_WARP = (Step.LOAD, Step.MULTIPLY, Step.SCHEDULE, Step.RELAY)
_HELPERS = (Step.COPY, Step.TRANSFORM, Step.TALLY)


@dataclass(frozen=True, slots=True)
class Role:
    step: Step
    first_warp: int
    warps: int
    registers: int

    def __str__(self) -> str:
        last = self.first_warp + self.warps - 1
        warps = f"warps {self.first_warp}-{last}" if self.warps > 1 else f"warp {last}"
        return f"{self.step}, {warps}: {PURPOSES[self.step]}"


@dataclass(frozen=True)
class Roles:
    """The first warpgroup holds the roles of one warp; every other role has whole warpgroups."""

    all: tuple[Role, ...]
    launch_registers: int
    light_registers: int

    @property
    def threads(self) -> int:
        return 32 * (self.all[-1].first_warp + self.all[-1].warps)

    @property
    def widest_wgmma(self) -> int:
        """ptxas wants one instruction to fit in the launch's registers, whatever `setmaxnreg` adds."""
        return 2 * (self.launch_registers - _LEAST_SPARE)

    def __contains__(self, step: Step) -> bool:
        return any(role.step is step for role in self.all)

    def __getitem__(self, step: Step) -> Role:
        return next(role for role in self.all if role.step is step)


def plan_roles(steps: set[Step], finisher: Step, finishing_warps: int, held: int) -> Roles:
    """`held` is how many registers a finishing thread needs for sums and operands."""
    helpers = [step for step in _HELPERS if step in steps]
    finishing = finishing_warps // WARPGROUP
    groups = 1 + finishing + len(helpers)
    launch = min(REGISTERS // (128 * groups) // 8 * 8, 248)
    light = heavy = helper = launch
    if held + _AMPLE_SPARE > launch:
        pool = launch * groups - _HELPER * len(helpers)
        light = _LIGHT if (pool - _LIGHT) // finishing // 8 * 8 >= held + _LEAST_SPARE else _LIGHTEST
        heavy = min((pool - light) // finishing, 248, held + _AMPLE_SPARE + 7 if helpers else 248) // 8 * 8
        if held + _LEAST_SPARE > heavy:
            raise Refusal(
                "register-overflow",
                f"this schedule needs {held + _LEAST_SPARE} registers in a thread, and {heavy} can be had",
                f"sums and operands take {held}, and addresses {_LEAST_SPARE}; {128 * groups} threads share "
                f"an SM's {REGISTERS:,}",
                tile=f"{held} registers in each of {32 * finishing_warps} threads",
                accumulators="",
                promote_every="",
                a_source="",
            )
        if helpers:
            helper = min((launch * groups - light - heavy * finishing) // len(helpers) // 8 * 8, launch)
        if heavy <= launch:
            light = heavy = helper = launch
    roles = [Role(step, warp, 1, light) for warp, step in enumerate(s for s in _ONE_WARP if s in steps)]
    roles.append(Role(finisher, WARPGROUP, finishing_warps, heavy))
    roles += [
        Role(step, WARPGROUP * (1 + finishing + n), WARPGROUP, helper) for n, step in enumerate(helpers)
    ]
    return Roles(tuple(roles), launch, light)

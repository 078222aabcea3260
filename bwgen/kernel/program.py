"""The one builder: set-up, a branch for each role, teardown, and the launch that goes with them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from bwgen.ir import ops
from bwgen.ir.launch import Launch
from bwgen.ir.prune import prune
from bwgen.ir.values import Condition, Reg, at
from bwgen.kernel import blackwell, hopper
from bwgen.kernel.context import Kernel, identifier
from bwgen.kernel.copy import copy
from bwgen.kernel.load import load, relay
from bwgen.kernel.ring import init_barriers, retire_barriers
from bwgen.kernel.tally import tally
from bwgen.kernel.tiles import Grid
from bwgen.kernel.transform import transform
from bwgen.kernel.work import schedule
from bwgen.plan.memory import Box
from bwgen.plan.plan import Plan
from bwgen.plan.roles import WARPGROUP, Role, Step

_STEPS: dict[Step, Callable[[Kernel], None]] = {
    Step.LOAD: load,
    Step.COPY: copy,
    Step.RELAY: relay,
    Step.TRANSFORM: transform,
    Step.TALLY: tally,
    Step.MULTIPLY: blackwell.multiply,
    Step.EPILOGUE: blackwell.epilogue,
    Step.MATH: hopper.math,
    Step.SCHEDULE: schedule,
}
_MAP_WARP, _BARRIER_WARP, _TMEM_WARP = range(3)


@dataclass(frozen=True)
class Program:
    body: list[ops.Op]
    shared: Reg  # the start of shared memory
    inputs: tuple[Reg, ...]  # one for each parameter of the launch
    launch: Launch


def build_program(plan: Plan) -> Program:
    k = Kernel(plan)
    b = k.b
    with b.section("setup", "set-up, which overlaps the end of the kernel before"):
        _set_up(k)
    with b.block("roles") as done:
        with b.when(k.warp < WARPGROUP, "first_warpgroup"):
            _set_registers(k, plan.roles.light_registers)
            for role in plan.roles.all:
                if role.warps == 1:
                    _play(k, role, done)
            b.leave(done, True)
        for role in plan.roles.all:
            if role.warps > 1:
                _play(k, role, done)
    with b.section("teardown", "teardown"):
        _tear_down(k)

    live = prune(b.body)
    used = [(parameter, register) for parameter, register in k.parameters.values() if register in live]
    cluster, fallback = plan.cluster, plan.fallback
    launch = Launch(
        f"bwk_{identifier(plan.problem.name)}",
        tuple(parameter for parameter, _ in used),
        (Grid(k).clusters * cluster.x, cluster.y),
        plan.roles.threads,
        plan.shared_bytes,
        (cluster.x, cluster.y),
        (fallback.x, fallback.y) if fallback else None,
        k.counter_bytes,
        k.scratch_bytes,
        plan.requirements,
    )
    return Program(b.body, k.shared, tuple(register for _, register in used), launch)


def _is_warp(k: Kernel, warp: int) -> Condition:
    return k.b.equals(k.warp, warp)


def _set_up(k: Kernel) -> None:
    b, plan = k.b, k.plan
    transports = [s.transport for s in plan.operands.streams] + [
        s.box for s in plan.epilogue.inputs + plan.epilogue.outputs
    ]
    with b.when(_is_warp(k, _MAP_WARP), "maps"), b.elected():
        maps = (each for box in transports if isinstance(box, Box) for each in (box.map, box.rest) if each)
        for tensor_map in dict.fromkeys(maps):
            b.emit(ops.PrefetchMap(k.tensor_map(tensor_map)))
    with b.when(_is_warp(k, _BARRIER_WARP), "barriers"), b.elected():
        init_barriers(k)
        if plan.cluster.size > 1:
            b.emit(ops.FenceBarrierInit())
    if plan.cluster.size > 1:
        b.emit(ops.SyncCluster("relaxed"))
    if plan.tmem:
        with b.when(_is_warp(k, _TMEM_WARP), "allocate"):
            b.emit(ops.Allocate(at(k.region("tmem_address")), plan.tmem_columns, k.geometry.cta_group))
    if plan.tmem or plan.cluster.size == 1:
        b.emit(ops.SyncThreads(0, plan.roles.threads))


def _set_registers(k: Kernel, count: int) -> None:
    if count != k.plan.roles.launch_registers:
        k.b.emit(ops.SetRegisters("inc" if count > k.plan.roles.launch_registers else "dec", count))


def _play(k: Kernel, role: Role, done: str) -> None:
    """Earlier roles have left by now, so a warp is in this one unless it comes later."""
    b, last = k.b, role is k.plan.roles.all[-1]
    with b.section(role.step, str(role)), b.when(last or k.warp < role.first_warp + role.warps, "role"):
        if role.warps > 1:
            _set_registers(k, role.registers)
            k.follow_earlier_kernel()
        _STEPS[role.step](k)
        b.leave(done, not last)


def _tear_down(k: Kernel) -> None:
    """A pair frees its columns together, once both CTAs are done with them."""
    b, plan, group = k.b, k.plan, k.geometry.cta_group
    b.emit(ops.SyncCluster("release") if group == 2 else ops.SyncThreads(0, plan.roles.threads))
    retire_barriers(k)
    if plan.tmem:
        with b.when(_is_warp(k, _TMEM_WARP), "free"):
            b.emit(ops.Deallocate(k.tmem("sums"), plan.tmem_columns, group))

"""From a declared program to a module: set-up, a branch for each role, and teardown."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.ir import ops
from bwgen.ir.emitter import identifier
from bwgen.ir.launch import Launch, TensorMap
from bwgen.ir.module import Module
from bwgen.ir.prune import prune
from bwgen.ir.values import at
from bwgen.tile.origin import misuse
from bwgen.tile.program import Program
from bwgen.tile.regions import check_fit, round_up
from bwgen.tile.roles import WARPGROUP, Role, registers_at_launch, share_registers, threads_of
from bwgen.tile.trace import Trace

_MAP_WARP, _BARRIER_WARP, _TMEM_WARP = range(3)


@dataclass(frozen=True, eq=False)
class Built:
    program: Program
    module: Module
    registers: dict[Role, int]  # of each role's threads
    sum_bits: int  # the least precision in which its tensor cores add

    def summary(self, *middle: str) -> list[str]:
        """For the head of the PTX. The simulator takes the names of barriers and buffers from these lines."""
        program = self.program
        return [
            *map(str, program.roles),
            *(["", *middle] if middle else []),
            "",
            *(f"shared {region.start:#07x}..{region.end:#07x} {region.name}" for region in program.shared),
            *(
                f"tensor memory, columns {region.start}..{region.end}: {region.name}"
                for region in program.tmem
            ),
        ]


def build(program: Program) -> Built:
    if not program.roles or program.grid is None:
        fix = "declare them with `@tile.role`, and a `tile.Scheduler` or `tile.set_grid`"
        raise misuse("empty-kernel", f"`{program.name}` needs a role and a grid", fix=fix)
    check_fit(program.shared)
    check_fit(program.tmem)
    t = Trace(program)
    with t.active():
        registers = _play_roles(t)
        roles = t.b.root.body.pop()  # they are written first, as set-up must know their tensor maps
        with t.b.section("setup", "set-up, which overlaps the end of the kernel before"):
            _set_up(t)
        t.b.emit(roles)
        with t.b.section("teardown", "teardown"):
            _tear_down(t)
            for part in program.parts:
                part.leave()
    live = prune(t.b.root.body)
    used = [(parameter, register) for parameter, register in t.b.parameters.values() if register in live]
    used.sort(key=lambda entry: not isinstance(entry[0].value, TensorMap))  # whose alignment would leave gaps
    cluster, fallback = program.cluster, program.fallback
    launch = Launch(
        f"bwk_{identifier(program.name)}",
        tuple(parameter for parameter, _ in used),
        (program.grid * cluster.x, cluster.y),
        threads_of(program.roles),
        program.shared_bytes,
        (cluster.x, cluster.y),
        (fallback.x, fallback.y) if fallback else None,
        t.workspace_bytes["counters"],
        t.workspace_bytes["scratch"],
        tuple(program.arguments.requirements),
        program.starts_early,
    )
    inputs = [register for _, register in used]
    module = Module(program.target, launch, t.b.root.body, t.shared, inputs, program.ctas_per_sm)
    return Built(program, module, registers, t.sum_bits)


def _play_roles(t: Trace) -> dict[Role, int]:
    """Registers are shared out last, when it is known what each role holds."""
    b, roles = t.b, t.program.roles
    twins = [role.twin.role for role in roles if role.twin]
    light = [role for role in roles if role.is_light]
    heavy = [role for role in roles if not (role.is_light or role in twins)]
    holds: dict[Role, int] = {}
    starts: dict[Role, tuple[list[ops.Op], int]] = {}  # where each `setmaxnreg` goes

    def play(role: Role) -> None:
        """Earlier roles have left by now, so a warp is in this one unless it comes later."""
        last = bool(heavy) and role is heavy[-1]
        players = [role, role.twin.role] if role.twin else [role]
        title, end = "; and ".join(map(str, players)), players[-1].first_warp + role.warps
        with b.section(role.name, title), b.when(last or t.warp < end, "role"):
            if not role.is_light:
                starts[role] = b.scope.body, len(b.scope.body)
            _run(t, role, launches=role is (heavy or light)[0])
            holds.update(dict.fromkeys(players, t.most_held if role.holds is None else role.holds))
            b.leave(done, not last)

    with b.block("roles") as done:
        if light:
            with b.when(t.warp < round_up(light[-1].first_warp + light[-1].warps, WARPGROUP), "light_roles"):
                starts[light[0]] = b.scope.body, 0
                for role in light:
                    play(role)
                b.leave(done, True)
        for role in heavy:
            play(role)
    registers, at_launch = share_registers(roles, holds), registers_at_launch(roles)
    for role, (body, index) in starts.items():
        if registers[role] != at_launch:
            body.insert(
                index, ops.SetRegisters("inc" if registers[role] > at_launch else "dec", registers[role])
            )
    return registers


def _run(t: Trace, role: Role, launches: bool) -> None:
    b = t.b
    runs_here = t.cta.is_leader if role.ctas == "leader" else role.ctas == "every" or t.cta.rank == 0
    with b.when(runs_here, role.ctas), b.inline(role.name):
        t.start_role(role)
        if not role.is_light:
            t.follow_earlier_kernel()
        if launches:
            b.emit(ops.GridDependency("launch_dependents"))
        role.function()
        if t.broken_loop:
            raise misuse(
                "broken-loop",
                "Python left this loop early, but it runs on the GPU",
                cause="its body is written once, for every lap, so `break` and `return` cannot end it",
                fix="leave it with `tile.block`",
                at=t.broken_loop,
            )
        t.flight.wait(lambda group: True)
        for part in t.program.parts:
            part.end_role(role)


def _set_up(t: Trace) -> None:
    b, program, threads = t.b, t.program, threads_of(t.program.roles)
    if maps := [register for value, (_, register) in b.parameters.items() if isinstance(value, TensorMap)]:
        with b.when(t.warp == _MAP_WARP, "maps"), b.elected():
            for tensor_map in maps:
                b.emit(ops.PrefetchMap(tensor_map))
    if program.barriers:
        with b.when(t.warp == _BARRIER_WARP, "barriers"), b.elected():
            for part in program.parts:
                part.set_up()
            if program.cluster.size > 1:
                b.emit(ops.FenceBarrierInit())
    if program.cluster.size > 1:
        b.emit(ops.SyncCluster("relaxed"))
    if program.tmem_address:
        with b.when(t.warp == _TMEM_WARP, "allocate"):
            b.emit(ops.Allocate(at(t.address(program.tmem_address)), program.tmem_columns, t.cta_group))
    if program.tmem or (program.barriers and program.cluster.size == 1):
        b.emit(ops.SyncThreads(0, threads))


def _tear_down(t: Trace) -> None:
    """A pair frees its columns together, once both CTAs are done with them."""
    b, program, threads = t.b, t.program, threads_of(t.program.roles)
    if program.barriers or program.tmem:
        b.emit(ops.SyncCluster("release") if t.cta_group == 2 else ops.SyncThreads(0, threads))
    count = sum(region.slots for region in program.barriers)  # they lie end to end
    for first in range(0, count, threads):
        with b.when(t.thread < count - first, "barrier"):
            b.emit(ops.InvalidateBarrier(at(t.address(program.barriers[0]) + (t.thread + first) * 8)))
    if program.tmem:
        with b.when(t.warp == _TMEM_WARP, "free"):
            b.emit(ops.Deallocate(t.tmem(), program.tmem_columns, t.cta_group))

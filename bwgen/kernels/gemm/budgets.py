"""Makes a plan of a schedule. The chip's budgets decide how deep its pipelines are."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from bwgen import tile
from bwgen.fuse.problem import Axis, Problem
from bwgen.isa.mma import MAX_N
from bwgen.isa.targets import SHARED_BYTES, TMEM_COLUMNS, Target
from bwgen.kernels.gemm.cost import MOST_STAGES
from bwgen.kernels.gemm.crowding import is_crowded, roomier_keys
from bwgen.kernels.gemm.geometry import Geometry, plan_geometry, with_more_warps
from bwgen.kernels.gemm.mma_config import Conversion, MmaConfig
from bwgen.kernels.gemm.operands import Operand, OperandPlanner
from bwgen.kernels.gemm.plan import EpiloguePlan, Plan
from bwgen.kernels.gemm.program import declare
from bwgen.kernels.gemm.schedule import KEYS, Refusal, Schedule
from bwgen.kernels.gemm.slices import EpiloguePlanner
from bwgen.signature import Call

_WEIGHTS_IN_FLIGHT, _FEW_COLUMNS = 48 << 10, 64  # bytes of an SM, beside a tile of up to so many
_RASTER, _STREAM_K_PARTS = 8, 8
_MOST_DIVISOR = 128
_FEW_RUNS = 256
_OVERLAP_STEP = 16  # columns
_BLAMED = {  # by the code of an error, the likeliest first
    "target-lacks": ("cta_group",),
    "cluster-size": ("cluster",),
    "cluster-shape": ("cluster", "cta_group"),
    "max-sms": ("max_sms", "cluster", "cta_group"),
    "scheduler": ("scheduler", "fallback_cluster"),
    "register-overflow": ("tile", "accumulators", "promote_every", "a_source"),
}


def call_facts(problem: Problem, call: Call) -> Hashable:
    """All that a plan can learn of a call."""
    sizes = map(call.size, problem.operand_sizes)
    divisors = (tile.power_dividing(size, _MOST_DIVISOR) for size in sizes)
    return *map(call.layout, problem.tensors), *divisors, _has_many_runs(problem, call)


def _has_many_runs(problem: Problem, call: Call) -> bool:
    return problem.run is not None and call.size(problem.run.ends.shape[0]) > _FEW_RUNS


def make_plan(
    problem: Problem, mma: MmaConfig, target: Target, call: Call, schedule: Schedule, widest: int = MAX_N
) -> Plan:
    """The schedule has its tile, CTA group, cluster and scheduler. Raises Refusal."""
    near = "tmem" if target.has_tmem else "registers"
    assert schedule.tile
    is_bound_by_widening = mma.a.conversion is Conversion.WIDEN and schedule.tile[1] <= _FEW_COLUMNS // 4
    defaults = {
        "a_source": "smem" if mma.a.conversion is Conversion.KEEP else near,
        # Cutting was measured only on Hopper, and does not pay where widening is far slower than TMA.
        "edge": "fill" if target.has_tmem or is_bound_by_widening else "cut",
        "swizzle": 128,
        "raster": _RASTER // 2 if problem.scattered else _RASTER,  # so that L2 keeps what it adds to
        "split_k": _STREAM_K_PARTS if schedule.scheduler == "stream_k" else 1,
    }
    schedule = schedule.updated(defaults | schedule.keys())
    _check_clusters(target, schedule)
    geometry = plan_geometry(target, mma, problem, schedule, widest)
    if target.has_tmem and (shared_out := with_more_warps(geometry, mma, problem)):
        with suppress(Refusal):
            return _plan(problem, mma, target, call, schedule, shared_out, widest)
    return _plan(problem, mma, target, call, schedule, geometry, widest)


def _plan(
    problem: Problem,
    mma: MmaConfig,
    target: Target,
    call: Call,
    schedule: Schedule,
    geometry: Geometry,
    widest: int,
) -> Plan:
    arguments = tile.Arguments(problem.tensors, call)
    tensors = {tensor.name: tile.GlobalTensor(tensor, arguments) for tensor in problem.tensors}
    tensors |= {name: tensors[name].contended() for name in problem.contended}
    operands = OperandPlanner(problem, tensors, target, mma, geometry, schedule).plan()
    may_join = not (target.has_tmem or geometry.promote_every or problem.more_a)
    joined = may_join and _lie_end_to_end(operands[1:], widest)
    chosen = {
        "stages": schedule.stages or MOST_STAGES,
        "accumulators": schedule.accumulators or (2 if target.has_tmem else 1),
        "promote_every": geometry.promote_every,
    }
    if EpiloguePlanner(problem, tensors, target, geometry, schedule).suits_rows(mma):
        geometry = replace(geometry, by_row=True)
    epilogues = EpiloguePlanner(problem, tensors, target, geometry, schedule).plans()
    plan = Plan(
        problem,
        target,
        schedule.updated(chosen),
        mma,
        geometry,
        operands,
        next(epilogues),
        joined,
        _has_many_runs(problem, call),
        (),
        arguments,
        tensors,
    )
    with _blaming():
        program = declare(plan)
        shares = tile.share_registers(program.roles, {role: role.holds or 0 for role in program.roles})
    if keys := roomier_keys(plan, shares):
        with suppress(Refusal):
            return _plan(problem, mma, target, call, schedule.updated(keys), geometry, widest)
    plan = replace(plan, is_crowded=is_crowded(plan, shares))
    if not target.has_tmem and tile.widest_wgmma(program.roles) < widest:
        return make_plan(problem, mma, target, call, schedule, tile.widest_wgmma(program.roles))
    if program.tmem:
        plan, program = _fit_tmem(plan, program, schedule.accumulators)
    plan = _fit_shared(plan, program, epilogues, schedule.stages)
    return replace(
        plan, facts=(*arguments.adjacent.items(), *sorted(arguments.int64), *arguments.requirements)
    )


@contextmanager
def _blaming(*keys: str) -> Iterator[None]:
    """What the tile layer refuses is the fault of a schedule's keys."""
    try:
        yield
    except tile.ProgramError as error:
        blamed = dict.fromkeys(keys or _BLAMED[error.code], "")
        raise Refusal(error.code, error.message, error.cause, **blamed) from None


def _check_clusters(target: Target, schedule: Schedule) -> None:
    assert schedule.cluster and schedule.cta_group
    cluster = tile.Cluster(*schedule.cluster, schedule.cta_group)
    with _blaming():
        cluster.check(target)
    if schedule.fallback_cluster:
        with _blaming("fallback_cluster", *["cluster"] * target.has_tmem):
            tile.Cluster(*schedule.fallback_cluster, schedule.cta_group).check_fallback(target, cluster)


def _lie_end_to_end(operands: tuple[Operand, ...], widest: int) -> bool:
    layouts = [piece.layout for operand in operands for piece in operand.pieces]
    first = layouts[0]
    alike = (
        layouts == [first] * len(operands)
        and len({piece.multicast for o in operands for piece in o.pieces}) == 1
    )
    return alike and len(operands) * first.rows <= widest and (first.transposed or first.panels == 1)


def _fit_tmem(plan: Plan, program: tile.Program, wanted: int | None) -> tuple[Plan, tile.Program]:
    accumulators, *others = program.tmem
    if program.tmem[-1].end <= TMEM_COLUMNS:
        return plan, program
    overlap = -(-(program.tmem[-1].end - TMEM_COLUMNS) // _OVERLAP_STEP) * _OVERLAP_STEP
    if plan.schedule.accumulators == 2 and _can_overlap(plan, overlap):
        return (plan := replace(plan, overlap=overlap)), declare(plan)
    if wanted is None:
        plan = replace(plan, schedule=plan.schedule.updated({"accumulators": 1}))
        return _fit_tmem(plan, declare(plan), 1)
    tenants = ", ".join(name for region in others for name, *_ in region.parts)
    raise Refusal(
        "tmem-overflow",
        f"this schedule {tile.Space.TMEM.shortage(program.tmem[-1].end)}",
        f"{wanted} x {accumulators.pitch} columns hold accumulators"
        + f", and {sum(region.size for region in others)} more hold {tenants}" * bool(others),
        accumulators=f"{wanted} of them take {accumulators.size}",
        tile=f"each accumulator takes {accumulators.pitch} columns",
        a_source="",
    )


def _can_overlap(plan: Plan, columns: int) -> bool:
    """Every second tile is then finished from right to left, which would reorder a reduction's terms."""
    geometry, reduces = plan.geometry, any(each.over is not Axis.K for each in plan.problem.reductions)
    is_plain = (geometry.rows, geometry.parts, plan.epilogue.rows) == (128, 1, geometry.warp_rows)
    return is_plain and not (reduces or geometry.promote_every) and columns <= min(geometry.warp_columns, 128)


def _useful_stages(plan: Plan) -> int:
    """DRAM serves together all that is asked of a row, and weights that arrive in bursts are widened late."""
    if not plan.widens_in_registers or plan.geometry.n > _FEW_COLUMNS:
        return MOST_STAGES
    size = sum(a.load.buffer.layout.size for a in plan.along(tile.ROWS))
    return min(max(_WEIGHTS_IN_FLIGHT // size, 3), MOST_STAGES)


def _fit_shared(
    plan: Plan, program: tile.Program, smaller: Iterator[EpiloguePlan], wanted: int | None
) -> Plan:
    """Stages come first up to four, then roomy slices, then more stages."""
    pitch = next(region.pitch for region in program.shared if region.name == "operands")
    options: list[tuple[int, int, int, int, Plan]] = []
    while True:
        rest = program.shared_bytes - (wanted or MOST_STAGES) * pitch
        fitting = (SHARED_BYTES - rest) // pitch
        options.append((min(fitting, wanted or 4), -len(options), fitting, rest, plan))
        if fitting >= (wanted or 4) or (epilogue := next(smaller, None)) is None:
            break
        program = declare(plan := replace(plan, epilogue=epilogue))
    _, _, fitting, rest, plan = max(options)
    stages = wanted or max(min(fitting, _useful_stages(plan)), 1)
    if stages > fitting:
        raise Refusal(
            "smem-overflow",
            f"this schedule {tile.Space.SHARED.shortage(rest + stages * pitch)}",
            f"{stages} x {pitch:,} bytes hold operands, and {rest:,} more hold everything else",
            stages=f"{stages} of them take {stages * pitch:,}",
            tile=f"each stage takes {pitch:,} bytes",
            slice="",
        )
    columns = plan.epilogue.columns if KEYS["slice"].accepts(plan.epilogue.columns) else None  # or a block's
    return replace(plan, schedule=plan.schedule.updated({"stages": stages, "slice": columns}))

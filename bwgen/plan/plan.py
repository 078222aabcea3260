"""The plan, and the budgets that decide how deep its rings are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from bwgen.fuse.problem import Axis, Problem
from bwgen.ir.launch import Requirement
from bwgen.isa.formats import F16
from bwgen.isa.mma import MAX_N
from bwgen.isa.targets import SHARED_BYTES, TMEM_COLUMNS, Target
from bwgen.plan.cluster import Cluster, plan_clusters
from bwgen.plan.epilogue import Epilogue, plan_epilogue
from bwgen.plan.geometry import Geometry, plan_geometry
from bwgen.plan.memory import Memory
from bwgen.plan.method import Conversion, Method
from bwgen.plan.operands import OperandPlanner, Operands, Place
from bwgen.plan.pipelines import Pipeline
from bwgen.plan.roles import Roles, Step, plan_roles
from bwgen.plan.schedule import Refusal, Schedule
from bwgen.plan.shared import Allocator, Region
from bwgen.plan.wiring import Wiring
from bwgen.plan.work import DEFAULT_RASTER, Work, plan_work
from bwgen.signature import Call

RESPONSE_BYTES = 16  # of one slot of the work pipeline
_MOST_STAGES = 8  # more hide no more latency
_PIECES_DEPTH = 2
_L2_PROMOTION = 128


@dataclass(frozen=True)
class Plan:
    problem: Problem  # with M and N exchanged, if the schedule swaps them
    target: Target
    schedule: Schedule  # with the compiler's choices filled in
    method: Method
    geometry: Geometry
    cluster: Cluster
    fallback: Cluster | None
    work: Work
    operands: Operands
    epilogue: Epilogue
    roles: Roles
    pipelines: tuple[Pipeline, ...]
    shared: tuple[Region, ...]  # in bytes
    tmem: tuple[Region, ...]  # in columns
    adjacent: tuple[tuple[str, int | None], ...]  # each tensor's contiguous axis
    requirements: tuple[Requirement, ...]

    def __hash__(self) -> int:
        return hash(self.schedule)  # the whole is slow to hash, and few plans share a schedule

    def pipeline(self, name: str) -> Pipeline:
        return next(pipeline for pipeline in self.pipelines if pipeline.name == name)

    @cached_property
    def shared_at(self) -> dict[str, int]:
        return {region.name: region.start for region in self.shared}

    @cached_property
    def tmem_at(self) -> dict[str, int]:
        return {region.name: region.start for region in self.tmem}

    @property
    def shared_bytes(self) -> int:
        return self.shared[-1].end

    @property
    def tmem_columns(self) -> int:
        """As allocated: a power of two from 32."""
        return max(32, 1 << (self.tmem[-1].end - 1).bit_length()) if self.tmem else 0

    @property
    def accumulator_columns(self) -> int:
        return self.geometry.tmem_columns * len(self.operands.b)

    @property
    def sum_bits(self) -> int:
        """The precision in which the tensor cores add."""
        return 11 if self.method.sums is F16 else 14 if self.method.kind.name == "f8" else 24


def make_plan(
    problem: Problem, method: Method, target: Target, call: Call, schedule: Schedule, widest: int = MAX_N
) -> Plan:
    """The schedule has its tile, CTA group, cluster and scheduler. Raises Refusal."""
    in_tmem = target.unit == "tcgen05"
    if schedule.a_source is None:
        near = "tmem" if in_tmem else "registers"
        schedule = schedule.updated({"a_source": "smem" if method.a.conversion is Conversion.KEEP else near})
    if schedule.edge is None:  # cutting was measured only on Hopper
        schedule = schedule.updated({"edge": "fill" if in_tmem else "cut"})
    cluster, fallback = plan_clusters(target, schedule)
    geometry = plan_geometry(target, method, len(problem.b), schedule, widest)
    work = plan_work(target, schedule, cluster, fallback)
    l2_promotion = _L2_PROMOTION if schedule.l2_promotion is None else schedule.l2_promotion
    memory = Memory(problem, call, l2_promotion)
    operands = OperandPlanner(target, method, geometry, cluster, memory, schedule).plan()
    cluster = replace(cluster, multicast=operands.multicast_sides)
    fallback = fallback and replace(fallback, multicast=operands.multicast_sides)
    wiring = Wiring(geometry, operands, work, any(r.over is Axis.K for r in problem.reductions), in_tmem)
    warps = geometry.fragment.warps * geometry.teams
    roles = plan_roles(wiring.steps, wiring.finisher, warps, _held_registers(wiring, len(problem.b)))
    if not in_tmem and roles.widest_wgmma < widest:
        return make_plan(problem, method, target, call, schedule, roles.widest_wgmma)

    fixed = [wiring.pieces(_PIECES_DEPTH)] if operands.transformed else []
    accumulators, tmem = (
        _fit_tmem(geometry, operands, schedule.accumulators) if in_tmem else (geometry.teams, ())
    )
    if in_tmem:
        fixed.append(wiring.sums(accumulators))
    if Step.SCHEDULE in roles:
        fixed.append(wiring.tiles(roles, cluster.size > 1))
    epilogue, pipelines, shared = _fit_shared(wiring, memory, fixed, schedule)

    chosen = {
        "stages": pipelines[0].depth,
        "accumulators": accumulators,
        "swizzle": schedule.swizzle or 128,
        "split_k": work.parts,
        "raster": schedule.raster or DEFAULT_RASTER,
        "promote_every": geometry.run_steps,
        "slice": epilogue.columns,
    }
    return Plan(
        problem,
        target,
        schedule.updated(chosen),
        method,
        geometry,
        cluster,
        fallback,
        work,
        operands,
        epilogue,
        roles,
        pipelines,
        shared,
        tmem,
        tuple(memory.adjacent.items()),
        tuple(memory.requirements),
    )


def _held_registers(wiring: Wiring, products: int) -> int:
    geometry, a = wiring.geometry, wiring.operands.a
    sums = geometry.fragment.sums * products
    if wiring.in_tmem:
        return sums + 16 if geometry.run_steps else 32 * min(products, 2)
    steps = geometry.run_steps or geometry.steps
    bands = 1 if geometry.run_steps else geometry.fragment.bands
    fragments = 4 * steps * bands * len(a.offsets) if a.place is Place.REGISTERS else 0
    return sums + fragments + (geometry.fragment.part_sums if geometry.run_steps else 0)


def _fit_tmem(geometry: Geometry, operands: Operands, wanted: int | None) -> tuple[int, tuple[Region, ...]]:
    each = geometry.tmem_columns * len(operands.b)
    others = operands.piece_columns * _PIECES_DEPTH + operands.copied_columns
    count = wanted or (2 if 2 * each + others <= TMEM_COLUMNS else 1)
    columns = Allocator()
    columns.take("sums", count * each)
    columns.take("pieces", operands.piece_columns * _PIECES_DEPTH)
    columns.take("copies", operands.copied_columns)
    if columns.end > TMEM_COLUMNS:
        tenants = [f.companion.stream.name for f in operands.feeds if f.companion]
        tenants += ["a"] if operands.a.place in (Place.TMEM_COPIED, Place.TMEM_STORED) else []
        raise Refusal(
            "tmem-overflow",
            f"this schedule needs {columns.end} columns of tensor memory, and an SM has {TMEM_COLUMNS}",
            f"{count} x {each} columns hold sums"
            + (f", and {others} more hold {', '.join(tenants)}" if others else ""),
            accumulators=f"{count} of them take {count * each}",
            tile=f"each accumulator takes {each} columns",
            a_source="",
        )
    return count, tuple(columns.regions)


def _epilogues(wiring: Wiring, memory: Memory, wanted: int | None) -> Iterator[Epilogue]:
    """From the roomiest down."""
    fragment, problem = wiring.geometry.fragment, memory.problem
    if wanted and fragment.span % wanted:
        message = f"a slice of {wanted} columns does not divide a warp's {fragment.span}"
        raise Refusal("slice", message, slice="", tile="")
    # A slice of tensor memory comes into registers whole.
    plain = len(problem.b) == 1 and len(problem.stores) == 1 and not problem.reductions
    widest = (
        64
        if not wiring.in_tmem or (plain and not wiring.geometry.run_steps)
        else 32 // -(-len(problem.b) // 2)
    )
    widths = [wanted] if wanted else [w for w in (64, 32, 16, 8) if w <= widest and fragment.span % w == 0]
    for columns, depth in ((64, 2), (32, 2), (64, 1), (32, 1), (16, 2), (16, 1), (8, 2), (8, 1)):
        if columns in widths:
            yield plan_epilogue(memory, fragment, columns, depth)


def _fit_shared(
    wiring: Wiring, memory: Memory, fixed: list[Pipeline], schedule: Schedule
) -> tuple[Epilogue, tuple[Pipeline, ...], tuple[Region, ...]]:
    """Stages come first up to four, then roomy slices, then more stages."""
    stage_bytes = wiring.operands.stage_bytes

    def lay_out(epilogue: Epilogue, stages: int) -> tuple[tuple[Pipeline, ...], tuple[Region, ...]]:
        pipelines = (
            wiring.stages(stages),
            *fixed,
            *([wiring.inputs(epilogue.depth)] if epilogue.inputs else []),
        )
        return pipelines, _shared_regions(wiring, epilogue, pipelines)

    options: list[tuple[int, int, int, Epilogue]] = []
    for epilogue in _epilogues(wiring, memory, schedule.slice):
        others = lay_out(epilogue, _MOST_STAGES)[1][-1].end - _MOST_STAGES * stage_bytes
        fitting = (SHARED_BYTES - others) // stage_bytes
        options.append((min(fitting, schedule.stages or 4), -len(options), fitting, epilogue))
        if fitting >= (schedule.stages or 4):
            break
    _, _, fitting, epilogue = max(options)
    stages = schedule.stages or max(min(fitting, _MOST_STAGES), 1)
    pipelines, regions = lay_out(epilogue, stages)
    if regions[-1].end > SHARED_BYTES:
        rest = regions[-1].end - stages * stage_bytes
        raise Refusal(
            "smem-overflow",
            f"this schedule needs {regions[-1].end:,} bytes of shared memory, and a CTA has {SHARED_BYTES:,}",
            f"{stages} x {stage_bytes:,} bytes hold operands, and {rest:,} more hold everything else",
            stages=f"{stages} of them take {stages * stage_bytes:,}",
            tile=f"each stage takes {stage_bytes:,} bytes",
            slice="",
        )
    return epilogue, pipelines, regions


def _shared_regions(
    wiring: Wiring, epilogue: Epilogue, pipelines: tuple[Pipeline, ...]
) -> tuple[Region, ...]:
    operands, depths = wiring.operands, {pipeline.name: pipeline.depth for pipeline in pipelines}
    slots = wiring.geometry.fragment.warps * wiring.geometry.teams * epilogue.depth
    shared = Allocator()
    shared.take("operands", depths["operands"] * operands.stage_bytes)
    shared.take("pieces", depths.get("pieces", 0) * operands.piece_bytes, 1024)
    shared.take("outputs", slots * epilogue.output_bytes, 1024)
    shared.take("inputs", slots * epilogue.input_bytes, 1024)
    shared.take("work", depths.get("work", 0) * RESPONSE_BYTES, RESPONSE_BYTES)
    for pipeline in pipelines:
        for barrier in pipeline.barriers:
            shared.take(f"{pipeline.name}.{barrier}", 8 * pipeline.depth * pipeline.rings, 8)
    shared.take("tmem_address", 4 if wiring.in_tmem else 0, 4)
    return tuple(shared.regions)

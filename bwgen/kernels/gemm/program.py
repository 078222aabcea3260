"""A plan as a program on the tile layer: the roles that it needs, and the pipelines between them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from string import digits
from typing import Any

from bwgen import tile
from bwgen.fuse.problem import Axis
from bwgen.isa.targets import TMEM_COLUMNS
from bwgen.kernels.gemm import convert, epilogue, loop, mainloop, producers, promotion, reduction
from bwgen.kernels.gemm.mma_config import Conversion
from bwgen.kernels.gemm.operands import AXES, Home
from bwgen.kernels.gemm.plan import Plan
from bwgen.tile import MMA, THREADS, WARPGROUP, Access, Buffer, Pipeline, Role

_PURPOSES = {
    "load": "fills stages by TMA",
    "mma": "issues the MMAs, from one thread",
    "epilogue": "turns accumulators in tensor memory into results",
    "math": "issues the MMAs, and turns their accumulators into results",
    "assist": "multiplies a further share of each stage, and hands `math` the sums",
    "copy": "fills stages with what TMA cannot reach",
    "convert": "rewrites operands for the tensor cores",
    "scale": "stages the factors by which partial results are promoted",
    "reduce": "reduces an operand along K, from the stages",
}
_CONVERTED_STAGES, _MOST_WIDENED_STAGES = 2, 4
_SMALL_PIECES = 4096  # bytes of B's in a slot, of which more slots take no stage from the operands
_FACTOR_STAGES = 2


def declare(plan: Plan) -> tile.Program:
    with tile.Program(plan.problem.name, plan.target, plan.arguments).declared() as program:
        _declare(plan, program)
    return program


def _declare(plan: Plan, program: tile.Program) -> None:
    """Roles run later, so they can name the pipelines that are made after them."""
    geometry, schedule = plan.geometry, plan.schedule
    assert schedule.cluster and schedule.stages and schedule.accumulators
    fallback = None if schedule.fallback_cluster == schedule.cluster else schedule.fallback_cluster
    tile.set_cluster(*schedule.cluster, pairs=geometry.cta_group == 2, fallback=fallback)

    # A gather fills the uniform registers, and the ptxas of CUDA 13.0 then spills what all roles share.
    program.roles_own_addresses = any(isinstance(load.via, tile.Gather) for load in plan.loads)

    def role(
        name: str, function: Callable[[], None], warps: int, holds: int = 0, ping_pong: bool = False
    ) -> Role:
        return program.add_role(Role(name, function, warps, _PURPOSES[name.rstrip(digits)], holds, ping_pong))

    def producer(name: str, by_tma: bool, warps: int) -> dict[Role, Access]:
        access = producers.access_of(plan, by_tma)
        fill = partial(producers.fill_stages, plan, by_tma)
        return {role(name, lambda: fill(scheduler, operands), warps): access} if access else {}

    def results() -> epilogue.Epilogue:
        return epilogue.Epilogue(plan, scheduler, inputs, outputs)

    def sources() -> mainloop.Sources:
        return mainloop.Sources(operands if multiplier in readers else None, converted, copies)

    fillers = producer("load", True, 1)
    warps, holds = geometry.warps[0] * geometry.warps[1] * (1 + geometry.ping_pong), _held_registers(plan)
    if plan.target.has_tmem:
        multiplier = role("mma", lambda: mainloop.issue(plan, scheduler, sources(), accumulators), 1)
        finisher = role(
            "epilogue",
            lambda: mainloop.finish(plan, scheduler, accumulators, factors, results()),
            warps,
            holds,
        )
    else:
        multiplier = finisher = role(
            "math",
            lambda: mainloop.math(plan, scheduler, sources(), results(), turns, sums),
            warps,
            holds,
            geometry.ping_pong,
        )
        turns = tile.Turns(multiplier) if geometry.ping_pong else None

    def assist(share: int) -> None:
        assert sums
        mainloop.assist(plan, scheduler, sources(), share, sums)

    shares = range(1, geometry.inner_split)
    assistants = [role(f"assist{share}", partial(assist, share), warps, holds) for share in shares]
    multipliers = [multiplier, *assistants]
    for copier, access in producer("copy", False, WARPGROUP).items():
        fillers[copier], copier.addresses = access, producers.further_addresses(plan)
    scheduler = _scheduler(plan)

    reads = [
        THREADS if o.home is Home.REGISTERS else MMA for o in plan.operands if o.copied or not o.is_rewritten
    ]
    readers = dict.fromkeys(multipliers, reduce(or_, reads)) if reads else {}
    rewritten = [piece for operand in plan.operands if operand.is_rewritten for piece in operand.pieces]
    if rewritten:
        converter = role(
            "convert", lambda: convert.rewrite(plan, scheduler, operands, converted), plan.converting_warps
        )
        readers[converter] = THREADS
    if any(each.over is Axis.K for each in plan.problem.reductions):
        readers[role("reduce", lambda: reduction.along_k(plan, scheduler, operands), WARPGROUP)] = THREADS
    buffers = [load.buffer for load in plan.loads if not load.host]
    operands = Pipeline(
        "operands", schedule.stages, *buffers, producers=fillers, consumers=readers, laps=scheduler.each_step
    )

    if plan.target.has_tmem:
        n, paired = geometry.instruction_n, geometry.cta_group == 2
        width = n * len(plan.pairs)
        width = 2 * width - plan.overlap if plan.overlap else width
        layout = tile.TmemLayout.accumulator(geometry.rows, width, plan.mma.accumulator, paired=paired, n=n)
        accumulators = Pipeline(
            "accumulators",
            1 if plan.overlap else schedule.accumulators,
            Buffer("d", layout),
            producers={multiplier: MMA},
            consumers={finisher: THREADS},
        )
    converted = copies = inputs = outputs = None
    factors: Pipeline | None = None
    sums: Pipeline | None = None
    if assistants:
        sums = Pipeline(
            "sums",
            1,
            *(buffer for share in shares for buffer in mainloop.sums_buffers(plan, share)),
            producers=dict.fromkeys(assistants, THREADS),
            consumers={finisher: THREADS},
        )
    if buffer := promotion.factors_buffer(plan):
        scaler = role("scale", lambda: promotion.stage_factors(plan, scheduler, staged), 1)
        factors = staged = Pipeline(
            "factors", _FACTOR_STAGES, buffer, producers={scaler: THREADS}, consumers={finisher: THREADS}
        )
    if rewritten:
        converted = Pipeline(
            "converted",
            _converted_stages(plan, rewritten),
            *rewritten,
            producers={converter: THREADS},
            consumers=dict.fromkeys(multipliers, MMA),
        )
    copied = [
        *(o.pieces[0] for o in plan.operands if o.home is Home.TMEM_COPIED),
        *(load.in_tmem for o in plan.operands for load in o.copied),
    ]
    if copied:
        copies = tile.allocate("copies", *copied)
    if plan.epilogue.outputs:
        outputs = tile.Staging(finisher, *plan.epilogue.outputs, depth=plan.epilogue.depth)
    if buffers := [each.buffer for each in plan.epilogue.inputs]:
        inputs = Pipeline(
            "inputs",
            plan.epilogue.depth,
            *buffers,
            producers={finisher: tile.TMA},
            consumers={finisher: THREADS},
        )


def _converted_stages(plan: Plan, buffers: list[Buffer[Any]]) -> int:
    """An A that threads store takes the columns that the accumulators leave, to hide handing it over."""
    if plan.a.home is not Home.TMEM_STORED or plan.a.type.conversion is Conversion.KEEP:
        return _CONVERTED_STAGES
    taken = (plan.schedule.accumulators or 1) * plan.geometry.instruction_n * len(plan.pairs)
    sizes = {space: sum(each.layout.size for each in buffers if each.space is space) for space in tile.Space}
    if sizes[tile.Space.SHARED] > _SMALL_PIECES:
        return _CONVERTED_STAGES
    fitting: int = (TMEM_COLUMNS - taken) // sizes[tile.Space.TMEM]
    return max(min(fitting, _MOST_WIDENED_STAGES), _CONVERTED_STAGES)


def _scheduler(plan: Plan) -> tile.Scheduler:
    problem, schedule = plan.problem, plan.schedule
    assert schedule.tile and schedule.scheduler and schedule.split_k and schedule.raster
    m, n, *batches = (tile.size_of(problem.sizes[axis]) for axis in (*AXES, *problem.batch_axes))
    run = problem.run
    return tile.Scheduler(
        (m, n, loop.whole_depth(plan)),
        schedule.tile,
        schedule.scheduler,
        batches=batches,
        batch_sides=[
            side and tile.Side(AXES.index(side)) for side in map(problem.side_of, problem.batch_axes)
        ],
        split_k=schedule.split_k,
        raster=schedule.raster,
        raster_side=tile.COLUMNS if problem.scattered is Axis.M else tile.ROWS,
        max_sms=schedule.max_sms,
        runs=(plan.tensors[run.ends.name], tile.Side(AXES.index(run.axis))) if run else None,
        many_runs=plan.has_many_runs,
        uncounted=not any(each.blocked and each.role == "out" for each in problem.tensors),  # tiles pad those
        never_empty=bool(problem.reductions),  # a reduction over nothing still has a result to write
        narrow=(lambda work: loop.Stretch(plan, work).all_steps()) if problem.bounds else None,
    )


def _held_registers(plan: Plan) -> int:
    """Of the threads that finish a tile. The plan must know before any role has run."""
    geometry, products, finishing = plan.geometry, len(plan.problem.products), plan.epilogue.registers
    totals, promotes = geometry.registers * products, geometry.promote_every
    if plan.target.has_tmem and promotes:
        return totals + max(16, finishing)
    if plan.target.has_tmem:
        sliced = plan.epilogue.rows * plan.epilogue.columns // 32 if plan.problem.block > 1 else 0
        return max(32 * min(products, 2), products * sliced) + finishing
    in_flight = min(2 * plan.batch_blocks, geometry.k_blocks // geometry.inner_split)
    a_blocks = promotes or in_flight * geometry.rows // geometry.pass_rows
    fragments = (
        4 * a_blocks * plan.mma.a.pieces * len(plan.along(tile.ROWS)) if plan.a.home is Home.REGISTERS else 0
    )
    return totals + max(fragments + (geometry.instruction_n // 2 if promotes else 0), finishing)

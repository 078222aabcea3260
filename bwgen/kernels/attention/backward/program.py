"""A plan as a program on the tile layer: the roles that it needs, and the pipelines between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from bwgen import tile
from bwgen.fuse.backward.problem import Weighted
from bwgen.fuse.problem import Axis, Expr, Read
from bwgen.isa.targets import TMEM_COLUMNS
from bwgen.kernels.attention.backward import blackwell, hopper
from bwgen.kernels.attention.backward.parts import Parts, shared_weights
from bwgen.kernels.attention.backward.plan import GROUPS, Plan
from bwgen.kernels.attention.plan import Load
from bwgen.tile import F32, I32, MMA, THREADS, TMA, WARPGROUP, Buffer, Pipeline, Role, SharedLayout

_PURPOSES = {
    "load": "loads the operands by TMA",
    "vectors": "evaluates what varies only along the loop, such as each query's logsumexp",
    "math": "issues the MMAs, makes the weights between them, and stores the sums",
    "mma": "issues the MMAs, from one thread",
    "weights": "turns products into weights, with half a row to each thread",
    "epilogue": "adds each step's share of one sum to global memory, and finishes the others",
}
_VECTOR_STAGES = 2


class _Roles(NamedTuple):
    multiplies: Role
    weighs: Role
    stores: Role


def declare(plan: Plan) -> tile.Program:
    with tile.Program(plan.problem.name, plan.target, plan.arguments).declared() as program:
        program.roles_own_addresses = True
        _declare(plan, program)
    return program


def _declare(plan: Plan, program: tile.Program) -> None:
    """Roles run later, so they can name the parts that are made after them."""
    parts: Parts
    loader = _role(program, "load", lambda: parts.fill_stages(), 1)

    def loaded(name: str, stages: int, *buffers: Buffer[SharedLayout]) -> Pipeline:
        return Pipeline(name, stages, *buffers, producers={loader: TMA}, consumers={roles.multiplies: MMA})

    def passed(
        name: str, stages: int, layouts: list[SharedLayout], source: Role, to: dict[Role, tile.Access]
    ) -> Pipeline:
        buffers = (Buffer(f"{name}{number}", layout) for number, layout in enumerate(layouts))
        return Pipeline(name, stages, *buffers, producers={source: THREADS}, consumers=to)

    accumulators: blackwell.Accumulators
    if plan.target.has_tmem:
        roles = _blackwell_roles(plan, program, lambda: (parts, accumulators))
    else:
        roles = _hopper_roles(plan, program, lambda: parts)
    own = loaded("own", 1, *(load.buffer for load in plan.loads if load not in plan.stepped))
    # Hopper is done with all of a step's operands at once.
    rings = [(load,) for load in plan.stepped] if plan.target.has_tmem else [plan.stepped]
    stepped: dict[Load, Pipeline] = {}
    for loads in rings:
        stages = plan.room.later_stages if stepped else plan.schedule.stages
        name = "stepped" if loads[1:] else loads[0].buffer.name
        stepped |= dict.fromkeys(loads, loaded(name, stages, *(load.buffer for load in loads)))
    vectors = weights = None
    if formats := [F32 if each.kind == "f32" else I32 for each in plan.formulas.vectors]:
        lines = [SharedLayout.of(format, 1, plan.keys, swizzle=16) for format in formats]
        filler = _role(program, "vectors", lambda: parts.fill_vectors(), 1)
        vectors = passed("vectors", _VECTOR_STAGES, lines, filler, {roles.weighs: THREADS})
    if layouts := [SharedLayout.of(plan.format, plan.rows, plan.keys) for _ in shared_weights(plan)]:
        weights = passed("weights", 1, layouts, roles.weighs, {roles.multiplies: MMA})
    if plan.target.has_tmem:
        accumulators = _accumulators(plan, roles)
    stagings = _stagings(plan, roles.stores)
    parts = Parts(
        plan, _scheduler(plan), own, stepped, vectors, weights, stagings, tile.Barrier(roles.multiplies)
    )


def _stagings(plan: Plan, role: Role) -> dict[Weighted, tile.Staging]:
    stagings: dict[Weighted, tile.Staging] = {}
    for total, output in sorted(
        zip(plan.problem.sums, plan.outputs, strict=True),
        key=lambda pair: plan.shares_slices and pair[0] is not plan.problem.added,
    ):
        if depth := plan.room.added_depth if total is plan.problem.added else plan.room.kept_depth:
            over = next(iter(stagings.values()), None) if plan.shares_slices else None
            stagings[total] = tile.Staging(role, output, depth=depth, name=output.buffer.name, over=over)
    return stagings


def _role(program: tile.Program, name: str, function: Callable[[], None], warps: int, holds: int = 0) -> Role:
    return program.add_role(Role(name, function, warps, _PURPOSES[name], holds))


def _hopper_roles(plan: Plan, program: tile.Program, parts: Callable[[], Parts]) -> _Roles:
    """The added sum's share takes the registers of the products, beside weights that stay in them."""
    problem, threads = plan.problem, 32 * WARPGROUP * GROUPS
    weights = 0 if plan.shares_rows else len(plan.formulas.weights) * plan.rows * plan.keys // 2
    share = plan.keys * plan.width_of(problem.added) if problem.added else 0
    passing = max(len(problem.products) * plan.rows * plan.keys, weights + share)
    holds = (plan.rows * sum(map(plan.width_of, problem.kept)) + passing) // threads
    math = _role(program, "math", lambda: hopper.math(parts(), turns), WARPGROUP * GROUPS, holds)
    turns: tile.Turns = tile.Turns(math)
    return _Roles(math, math, math)


def _blackwell_roles(
    plan: Plan, program: tile.Program, parts: Callable[[], tuple[Parts, blackwell.Accumulators]]
) -> _Roles:
    multiplier = _role(program, "mma", lambda: blackwell.issue(*parts()), 1)
    holds = len(plan.problem.products) * plan.keys // GROUPS + plan.keys // 8
    weigher = _role(program, "weights", lambda: blackwell.weigh(*parts()), WARPGROUP * GROUPS, holds)
    if not plan.problem.sums:
        return _Roles(multiplier, weigher, weigher)
    holds = max(plan.schedule.slice, blackwell.drained(plan))
    finisher = _role(program, "epilogue", lambda: blackwell.finish(*parts()), WARPGROUP, holds)
    return _Roles(multiplier, weigher, finisher)


def _accumulators(plan: Plan, roles: _Roles) -> blackwell.Accumulators:
    """Where tensor memory is short, the added sum lies over the last product, whose weights are spent."""

    def pipeline(name: str, reader: Role, *shapes: tuple[int, int], over: Pipeline | None = None) -> Pipeline:
        buffers = (
            Buffer(f"{name}{n}", tile.TmemLayout.accumulator(*shape)) for n, shape in enumerate(shapes)
        )
        ends = {roles.multiplies: MMA}, {reader: THREADS}
        return Pipeline(name, 1, *buffers, producers=ends[0], consumers=ends[1], over=over)

    problem, names = plan.problem, ("scores", "second")[: len(plan.problem.products)]
    scores = [pipeline(name, roles.weighs, (plan.rows, plan.keys)) for name in names]
    shapes = [(plan.rows, plan.width_of(total)) for total in problem.kept]
    kept, added = pipeline("kept", roles.stores, *shapes) if shapes else None, None
    is_short = len(scores) * plan.keys + sum(plan.widths) > TMEM_COLUMNS
    if problem.added:
        over = scores[-1] if is_short else None
        added = pipeline("added", roles.stores, (plan.keys, plan.width_of(problem.added)), over=over)
    return blackwell.Accumulators(scores, kept, added, is_short)


def _scheduler(plan: Plan) -> tile.Scheduler:
    """Heads are its rows, so that a strip of them shares L2. A causal mask's longest tiles go first."""
    problem, schedule = plan.problem, plan.schedule
    batches = {axis: tile.size_of(problem.sizes[axis]) for axis in problem.batch_axes}
    if problem.sharing:
        batches[problem.sharing[0]] = tile.ceil_div(
            batches[problem.sharing[0]], tile.size_of(problem.sharing[1])
        )
    sizes = [*batches.values(), *[plan.value_tiles] * (plan.value_tiles > 1)]
    return tile.Scheduler(
        (1, tile.size_of(problem.sizes[Axis.M]), 1),
        (1, plan.rows, 1),
        schedule.scheduler,
        batches=sizes,
        batch_sides=[tile.ROWS] * len(sizes),
        raster=schedule.raster,
        runs=(plan.tensors[problem.run.ends.name], tile.COLUMNS) if problem.run else None,
        last_first=bool(problem.end and _follows_rows(problem.end)),
        asks_late=True,
        closing=plan.closing,
    )


def _follows_rows(bound: Expr) -> bool:
    """Other than through a table, which says nothing of where the long tiles are."""
    if isinstance(bound, Read) or Axis.M not in bound.axes:
        return False
    return not bound.children or any(map(_follows_rows, bound.children))

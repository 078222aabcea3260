"""A plan as a program on the tile layer: the roles that it needs, and the pipelines between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from bwgen import tile
from bwgen.fuse.problem import Axis
from bwgen.kernels.attention import blackwell, hopper
from bwgen.kernels.attention.convert import convert
from bwgen.kernels.attention.parts import Parts
from bwgen.kernels.attention.plan import Load, Plan, rows_of
from bwgen.kernels.attention.producers import fill_stages
from bwgen.kernels.attention.steps import Steps, about_how_many, may_hold_nan
from bwgen.tile import BF16, F32, MMA, THREADS, WARPGROUP, Buffer, Pipeline, Role

_PURPOSES = {
    "load": "loads queries, keys and values by TMA",
    "load_values": "loads the values' pages, beside the role that loads the keys'",
    "copy": "loads what TMA cannot reach",
    "convert": "makes of 8-bit keys and values what the tensor cores take",
    "math": "issues the MMAs, takes the softmax between them, and finishes the output",
    "other_half": "multiplies the same weights by the other half of the values, and finishes that",
    "mma": "issues the MMAs, from one thread",
    "softmax": "turns scores into weights, with a row to each thread",
    "correction": "rescales the output when a row's peak rises, and finishes it",
}
_STATISTICS_STAGES = _CONVERTED_STAGES = 2
_PAGE_REGISTERS = 32  # for the places of a step's pages, where a short tile leaves them
_TRANSPOSERS = 2  # warps, so that they share the loader's warpgroup and leave the others their registers
_MOST_PARTS = 16  # of a tile that is cut: one warp reads them one after another


def declare(plan: Plan) -> tile.Program:
    with tile.Program(plan.problem.name, plan.target, plan.arguments).declared() as program:
        # On Hopper, a window and a formula on the scores together leave no uniform register to spare.
        # On Blackwell, the warps that look up pages have none.
        is_crowded = plan.problem.first and plan.problem.score.children
        is_long = plan.is_cut or plan.is_shared_out  # and so has many addresses to keep
        program.roles_own_addresses = bool(is_crowded) or is_long or plan.target.has_tmem
        _declare(plan, program)
    return program


def _declare(plan: Plan, program: tile.Program) -> None:
    """Roles run later, so they can name the parts that are made after them."""
    parts: Parts
    filled: dict[Load, Pipeline] = {}
    multiplied: dict[Load, Pipeline] = {}

    def fill(own: list[Load]) -> None:
        fill_stages(plan, parts.scheduler, {load: filled[load] for load in own})

    def rewrite() -> None:
        convert(
            plan, parts.scheduler, {load: (filled[load], multiplied[load]) for load in rewritten}, barrier
        )

    def laps(load: Load) -> Iterator[object]:
        for work in parts.scheduler:
            yield from [work] if load is plan.q else tile.loop(Steps(plan, work).count, empty=False)

    tile.set_cluster(plan.ctas, pairs=plan.cta_group == 2)
    fillers: dict[Load, Role] = {}
    for name in ("load", "load_values", "copy"):
        if own := [load for load in plan.loads if _filler_of(plan, load) == name]:
            warps = WARPGROUP if name == "copy" and own != [plan.q] else 1
            holds = _PAGE_REGISTERS * (name == "load_values")
            fillers |= dict.fromkeys(own, _role(program, name, partial(fill, own), warps, holds))
    if rewritten := [load for load in plan.loads if load.converted]:
        converter = _role(program, "convert", rewrite, _TRANSPOSERS if plan.weights.bits == 8 else WARPGROUP)
    roles = _blackwell_roles if plan.target.has_tmem else _hopper_roles
    multipliers = roles(plan, program, lambda: parts)
    scheduler = _scheduler(plan)
    for load, name in zip(plan.loads, ("queries", "keys", "values"), strict=False):
        stages, producers = plan.schedule.stages, {fillers[load]: tile.access_of(load.via)}
        consumers, buffers = dict.fromkeys(multipliers, MMA), [load.converted or load.buffer]
        if load is plan.v:  # which holds no columns of another warpgroup's
            consumers = {multipliers[0]: MMA}
        if load is plan.q:
            stages = 2 if plan.depth <= 64 else 1  # small heads have room, and short tiles to start
            if isinstance(load.via, tile.CpAsync):  # waiting once for each tile spares a warp that notifies
                producers = {fillers[load]: THREADS}
            consumers = {multipliers[0]: THREADS if plan.schedule.a_source == "registers" else MMA}
            count = plan.rows // load.buffer.layout.rows
            buffers = [replace(load.buffer, name=f"q{n}") for n in range(count)] if count > 1 else buffers
        if load.converted:
            filled[load] = Pipeline(
                f"stored_{name}", stages, load.buffer, producers=producers, consumers={converter: THREADS}
            )
            stages, producers = min(stages, _CONVERTED_STAGES), {converter: THREADS}
        multiplied[load] = Pipeline(
            name, stages, *buffers, producers=producers, consumers=consumers, laps=partial(laps, load)
        )
        filled.setdefault(load, multiplied[load])
    # Whoever reads the values first clears those that their sequence does not have.
    clearer = converter if plan.values.converted else multipliers[0]
    clearing = tile.Barrier(clearer) if may_hold_nan(plan) else None
    barrier, own_barrier = (clearing, None) if plan.values.converted else (None, clearing)
    parts = Parts(
        plan, scheduler, multiplied[plan.q], multiplied[plan.k], multiplied[plan.values], own_barrier
    )


def _filler_of(plan: Plan, load: Load) -> str:
    """One warp issues small pages at half of the rate at which a short tile could take them."""
    if not isinstance(load.via, tile.Tma):
        return "copy"
    is_apart = load is plan.v and load.page and plan.rows == 64 and not plan.is_shared_out
    return "load_values" if is_apart else "load"


def _role(program: tile.Program, name: str, function: Callable[[], None], warps: int, holds: int = 0) -> Role:
    return program.add_role(Role(name, function, warps, _PURPOSES[name], holds))


def _staging(plan: Plan, role: Role) -> tile.Staging | None:
    outputs = [output for _, output in plan.outputs]
    return tile.Staging(role, *outputs, depth=plan.output_depth) if outputs and plan.output_depth else None


def _by_row(name: str, rows: int) -> Buffer[tile.SharedLayout]:
    return Buffer(name, tile.SharedLayout.of(F32, rows, 1, transposed=True, swizzle=16))


def _hopper_roles(plan: Plan, program: tile.Program, parts: Callable[[], Parts]) -> list[Role]:
    def math() -> None:
        hopper.math(parts(), staging, turns, leading, handover if is_wide else None)

    def other_half() -> None:
        hopper.other_half(parts(), other_staging, handover)

    is_wide, schedule = plan.own_width < plan.width, plan.schedule
    bits = (plan.own_width + plan.keys) * 32 + plan.keys * plan.weights.bits * plan.overlaps  # of one row
    bits += plan.depth * plan.q.buffer.layout.bits * (schedule.a_source == "registers")
    holds = bits // 64  # a thread has a quarter of two rows
    first = _role(program, "math", math, WARPGROUP * plan.groups, holds)
    staging: tile.Staging | None = _staging(plan, first)
    turns: tile.Turns | None = tile.Turns(first) if plan.groups > 1 and plan.overlaps else None
    kept = Buffer("leading", tile.SharedLayout.of(BF16, 32 * first.warps, plan.width // 2))
    leading: tile.Slot | None = tile.allocate("leading", kept) if schedule.promote_every else None
    if not is_wide:
        return [first]
    second = _role(program, "other_half", other_half, WARPGROUP, plan.own_width // 2)
    other_staging: tile.Staging | None = _staging(plan, second)
    weights = Buffer("weights", tile.SharedLayout.of(plan.weights, plan.rows, plan.keys))
    shrink, base, total = (_by_row(name, plan.rows) for name in ("shrink", "base", "total"))
    handover: hopper.Handover = hopper.Handover(
        Pipeline(
            "weights", 1, weights, shrink, producers={first: THREADS}, consumers={second: THREADS | MMA}
        ),
        Pipeline("statistics", 1, base, total, producers={first: THREADS}, consumers={second: THREADS}),
    )
    return [first, second]


def _blackwell_roles(plan: Plan, program: tile.Program, parts: Callable[[], Parts]) -> list[Role]:
    def soften() -> None:
        blackwell.soften(parts(), halves[0])

    def correct() -> None:
        blackwell.correct(parts(), staging, halves)

    halves: list[blackwell.Half] = []
    held = plan.own_keys * plan.group_rows // 128 + 16 * bool(
        plan.problem.score.children
    )  # for a formula too
    multiplier = _role(program, "mma", lambda: blackwell.issue(parts(), halves), 1)
    softeners = [_role(program, "softmax", soften, WARPGROUP, held + 32) for _ in range(plan.groups)]
    finisher = _role(program, "correction", correct, WARPGROUP, plan.schedule.slice)
    for softener in softeners:
        halves.append(_half(plan, halves, multiplier, softener, finisher))
    if len(halves) == 2:
        first, second = ([x for x in (half.scores, half.weights, half.statistics) if x] for half in halves)
        tile.set_twin(softeners[0], softeners[1], *zip(first, second, strict=True))
    staging: tile.Staging | None = _staging(plan, finisher)
    return [multiplier]


def _half(
    plan: Plan, earlier: list[blackwell.Half], multiplier: Role, softener: Role, finisher: Role
) -> blackwell.Half:
    def accumulator(name: str, columns: int, reader: Role, over: Pipeline | None = None) -> Pipeline:
        buffer, ends = Buffer(name, tile.TmemLayout.accumulator(plan.group_rows, columns)), {reader: THREADS}
        return Pipeline(f"{name}{number}", 1, buffer, producers={multiplier: MMA}, consumers=ends, over=over)

    number = len(earlier)
    statistics = None
    if plan.problem.is_softmax:
        statistics = Pipeline(
            *(f"statistics{number}", _STATISTICS_STAGES),
            *(_by_row(name, plan.group_rows) for name in ("first", "second")),
            producers={softener: THREADS},
            consumers={finisher: THREADS},
        )
    over = earlier[0].scores if earlier and plan.shares_scores else None
    scores = accumulator("scores", plan.own_keys, softener, over)
    output = accumulator("output", plan.own_width, finisher)
    operand = Buffer("weights", tile.TmemLayout.operand(plan.weights, plan.group_rows, plan.own_keys))
    weights = Pipeline(
        f"weights{number}", 1, operand, producers={softener: THREADS}, consumers={multiplier: MMA}
    )
    return blackwell.Half(number, scores, weights, output, statistics)


def _scheduler(plan: Plan) -> tile.Scheduler:
    """Heads are its rows, so that a strip of them shares L2. The last queries see most keys, and go first."""
    problem, schedule = plan.problem, plan.schedule
    batches = {axis: tile.size_of(problem.sizes[axis]) for axis in problem.batch_axes}
    if plan.packing:
        heads = tile.size_of(plan.packing[1])
        batches[plan.packing[0]] = tile.ceil_div(batches[plan.packing[0]], heads)
    sizes = [*batches.values(), *[plan.value_tiles] * (plan.value_tiles > 1)]
    keys = tile.size_of(problem.sizes[Axis.K]) if plan.is_cut else 1
    is_weighed = plan.is_cut and (problem.first or problem.end)
    return tile.Scheduler(
        (plan.ctas, tile.size_of(rows_of(problem, plan.is_packed)), keys),
        (plan.cta_group, plan.rows * plan.ctas, plan.keys if plan.is_cut else 1),
        schedule.scheduler,
        batches=sizes,
        batch_sides=[tile.ROWS] * len(sizes),
        raster=schedule.raster * plan.ctas // plan.cta_group,
        runs=(plan.tensors[problem.run.ends.name], tile.COLUMNS) if problem.run else None,
        last_first=True,
        asks_late=plan.asks_late,
        closing=plan.closing,
        split_k=_MOST_PARTS if plan.is_cut else 1,
        weigh=partial(about_how_many, plan) if is_weighed else None,
    )

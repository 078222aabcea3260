"""Where the shared memory, the tensor memory and the registers go, and what limits the stages."""

from __future__ import annotations

from collections.abc import Iterator

from bwgen.compiler import Compiled
from bwgen.errors import DeviceError
from bwgen.explain.document import Map, Part, Section, Table, counted, joined
from bwgen.isa.targets import REGISTERS, SHARED_BYTES, TMEM_COLUMNS
from bwgen.plan.operands import Place
from bwgen.plan.plan import Plan, make_plan
from bwgen.plan.roles import WARPGROUP
from bwgen.plan.schedule import KEYS, Refusal, Schedule
from bwgen.plan.shared import Region
from bwgen.runtime.cuda.nvrtc import assemble
from bwgen.signature import Call


def shared_memory(plan: Plan) -> Section:
    parts = [Part(r.name, r.start, r.size, _slots(plan, r)) for r in plan.shared]
    rows = [(f"`{p.name}`", f"`{p.start:#07x}`", p.size, _product(p, "byte")) for p in parts]
    stage = [Part(s.name, s.offset, s.layout.bytes) for s in plan.operands.streams]
    return Section(
        "Shared memory",
        [
            Map("A CTA", "bytes", SHARED_BYTES, parts),
            Map("One stage", "bytes", plan.operands.stage_bytes, stage),
            Table(("Region", "Start", "Bytes", "Made of"), rows),
        ],
    )


def _slots(plan: Plan, region: Region) -> int:
    if region.name == "outputs":
        return region.size // plan.epilogue.output_bytes
    owner = region.name.partition(".")[0]
    return next((p.depth * p.rings for p in plan.pipelines if p.name == owner), 1)


def _product(part: Part, unit: str) -> str:
    return f"{part.slots} x {counted(part.size // part.slots, unit)}" if part.slots > 1 else ""


def stages(plan: Plan, call: Call, wanted: Schedule) -> Section:
    """Asks the planner for one more, and then for as many as it will give."""
    count, deeper, refusal = plan.pipeline("operands").depth, [plan], None
    while refusal is None and KEYS["stages"].accepts(count + len(deeper)):
        schedule = plan.schedule.updated({"stages": count + len(deeper), "slice": wanted.slice})
        try:
            deeper.append(make_plan(plan.problem, plan.method, plan.target, call, schedule))
        except Refusal as refused:
            refusal = refused
    most, text = count + len(deeper) - 1, f"The operand ring has {counted(count, 'stage')}"
    if most == count:
        text += ", the most that fit." if refusal else ", the most that a schedule can have."
    elif wanted.stages:
        text += f" because you set `stages = {count}`; up to {most} fit."
    elif _buffers(deeper[1]) == _buffers(plan):
        text += f", past which the compiler expects no gain; up to `stages = {most}` fit."
    else:
        text += (
            f". `stages = {count + 1}` fits only if each warp's buffers for results shrink "
            f"from {_buffers(plan)} to {_buffers(deeper[1])}, which the compiler does not choose."
        )
    limit = [f"With `stages = {most + 1}`, {refusal.message}: {refusal.cause}."] if refusal else []
    return Section("What limits the stages", [text, *limit])


def _buffers(plan: Plan) -> str:
    return f"{plan.epilogue.depth} x {plan.epilogue.columns} columns"


def tensor_memory(plan: Plan) -> Section | None:
    if not plan.tmem:
        return None
    feeds = plan.operands.feeds
    copied = [feed.stream for feed in feeds if feed.place is Place.TMEM_COPIED]
    copied += [feed.companion.stream for feed in feeds if feed.companion]
    holds = {
        "sums": "accumulators",
        "pieces": "A, from threads",
        "copies": joined(f"`{s.name}`" for s in copied),
    }
    parts = [Part(r.name, r.start, r.size, _slots(plan, r)) for r in plan.tmem]
    rows = [(f"`{p.name}`", p.start, p.size, _product(p, "column"), holds[p.name]) for p in parts]
    overlap = (
        "so the MMAs go on while the epilogue reads earlier sums"
        if plan.pipeline("sums").depth > 1
        else "so the MMAs wait while the epilogue reads it"
    )
    return Section(
        "Tensor memory",
        [
            Map("An SM", "columns", TMEM_COLUMNS, parts),
            Table(("Region", "Start", "Columns", "Made of", "Holds"), rows),
            f"The kernel allocates {plan.tmem_columns} columns, as an allocation is a power of two from 32. "
            f"It has {counted(plan.pipeline('sums').depth, 'accumulator')}, {overlap}.",
        ],
    )


def registers(compiled: Compiled) -> Section:
    roles = compiled.plan.roles
    groups = [("first warpgroup", WARPGROUP, roles.light_registers)]
    groups += [(str(role.step), role.warps, role.registers) for role in roles.all if role.warps > 1]
    parts, rows, start = [], [], 0
    for name, warps, each in groups:
        parts.append(Part(name, start, 32 * warps * each, warps // WARPGROUP))
        rows.append((name, 32 * warps, each, parts[-1].size))
        start += parts[-1].size
    text = f"At launch, each thread can have {roles.launch_registers}"
    moved = any(each != roles.launch_registers for *_, each in groups)
    text += (
        "; `setmaxnreg` then moves them to the warps that hold sums."
        if moved
        else ", which is enough for every role."
    )
    return Section(
        "Registers",
        [
            Map("The budget of an SM", "registers", REGISTERS, parts),
            Table(("Warps", "Threads", "Most in each", "In all"), rows),
            " ".join([text, *_assembled(compiled)]),
        ],
    )


def _assembled(compiled: Compiled) -> Iterator[str]:
    try:
        assembled = assemble(compiled.kernel_source, compiled.target)
    except DeviceError as error:
        yield f"Spills were not checked: {error.message}."
        return
    spills = f"{assembled.spill_bytes:,} bytes" if assembled.spill_bytes else "nothing"
    yield f"ptxas spills {spills}, and reports {assembled.registers} registers used."
    yield from assembled.notes

"""Where the shared memory, the tensor memory and the registers go."""

from __future__ import annotations

from collections.abc import Iterator

from bwgen.compiler import Compiled
from bwgen.errors import DeviceError
from bwgen.explain.document import Map, Part, Section, Table, code, counted, joined, printable
from bwgen.explain.structure import parts_of
from bwgen.isa.targets import REGISTERS, SHARED_BYTES, TMEM_COLUMNS
from bwgen.runtime.cuda.nvrtc import assemble
from bwgen.tile import WARPGROUP, Pipeline, Program, Space
from bwgen.tile.regions import Region
from bwgen.tile.rings import Signal
from bwgen.tile.roles import registers_at_launch, threads_of


def shared_memory(program: Program) -> Section | None:
    if not program.shared:
        return None
    rows = [(f"`{r.name}`", f"`{r.start:#07x}`", r.size, _product(r, "byte")) for r in program.shared]
    staged = [pipeline.slots.regions.get(Space.SHARED) for pipeline in parts_of(program, Pipeline)]
    return Section(
        "Shared memory",
        [
            Map("A CTA", "bytes", SHARED_BYTES, list(map(_part, program.shared))),
            *(_stage(region) for region in staged if region and len(region.parts) > 1),
            Table(("Region", "Start", "Bytes", "Made of"), rows),
        ],
    )


def _stage(region: Region) -> Map:
    parts = [Part(printable(name), offset, size) for name, offset, size in region.parts]
    return Map(f"One stage of {region.name}", "bytes", region.pitch, parts)


def _part(region: Region) -> Part:
    return Part(region.name, region.start, region.size, region.slots)


def _product(region: Region, unit: str) -> str:
    return f"{region.slots} x {counted(region.pitch, unit)}" if region.slots > 1 else ""


def tensor_memory(program: Program) -> Section | None:
    if not program.tmem:
        return None
    holds = {region: joined(code(name) for name, *_ in region.parts) for region in program.tmem}
    text = f"The kernel allocates {program.tmem_columns} columns, as an allocation is a power of two from 32."
    for pipeline in parts_of(program, Pipeline):
        if region := pipeline.slots.regions.get(Space.TMEM):
            by_mma = any(end.signal is Signal.COMMIT for end in pipeline.producers)
            holds[region] += ", from the tensor cores" if by_mma else ", from threads"
            text += f" {_overlap(pipeline)}" * by_mma
    rows = [(f"`{r.name}`", r.start, r.size, _product(r, "column"), holds[r]) for r in program.tmem]
    return Section(
        "Tensor memory",
        [
            Map("An SM", "columns", TMEM_COLUMNS, list(map(_part, program.tmem))),
            Table(("Region", "Start", "Columns", "Made of", "Holds"), rows),
            text,
        ],
    )


def _overlap(pipeline: Pipeline) -> str:
    readers = joined(f"`{end.role.name}`" for end in pipeline.consumers)
    outcome = (
        f"go on while an earlier one is read by {readers}"
        if pipeline.stages > 1
        else f"wait while it is read by {readers}"
    )
    return f"`{pipeline.name}` has {counted(pipeline.stages, 'accumulator')}, so its MMAs {outcome}."


def registers(compiled: Compiled) -> Section:
    roles, shares = compiled.built.program.roles, compiled.built.registers
    groups = [(role.name, role.warps, shares[role]) for role in roles if not role.is_light]
    if light := threads_of(roles) // 32 - sum(warps for _, warps, _ in groups):
        name = "first warpgroup" if light == WARPGROUP else f"first {light // WARPGROUP} warpgroups"
        groups.insert(0, (name, light, shares[roles[0]]))
    parts, rows, start = [], [], 0
    for name, warps, each in groups:
        parts.append(Part(name, start, 32 * warps * each, warps // WARPGROUP))
        rows.append((name, 32 * warps, each, parts[-1].size))
        start += parts[-1].size
    at_launch = registers_at_launch(roles)
    text = f"At launch, each thread can have {at_launch}"
    moved = any(each != at_launch for *_, each in groups)
    text += (
        "; `setmaxnreg` then moves them to the warps that hold accumulators or other tiles."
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

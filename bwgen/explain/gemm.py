"""What only a spec's GEMM has: its schedule, the way of each tensor, and what limits its stages."""

from __future__ import annotations

from collections.abc import Mapping

from bwgen import tile
from bwgen.explain.document import Section, Table, counted, joined
from bwgen.kernels.gemm.budgets import make_plan
from bwgen.kernels.gemm.mma_config import Conversion
from bwgen.kernels.gemm.operands import Load, Operand
from bwgen.kernels.gemm.plan import Plan
from bwgen.kernels.gemm.schedule import KEYS, Refusal, Schedule, written
from bwgen.signature import Call


def schedule(plan: Plan, wanted: Schedule) -> Section:
    return Section("Schedule", [*who_chose(plan.schedule.keys(), wanted.keys()), _multiplication(plan)])


def who_chose(keys: Mapping[str, object], given: Mapping[str, object]) -> list[str]:
    settings = {
        "You set": [key for key in keys if key in given],
        "The compiler chose": [key for key in keys if key not in given],
    }
    return [
        f"{who} {joined(f'`{key} = {written(keys[key])}`' for key in chosen)}."
        for who, chosen in settings.items()
        if chosen
    ]


def _multiplication(plan: Plan) -> str:
    mma, geometry = plan.mma, plan.geometry
    owner = "a pair of CTAs" if geometry.cta_group == 2 else "a CTA"
    swapped = "The operands are swapped, so the tile's M is the spec's N. " if plan.schedule.swap else ""
    text = (
        f"{swapped}A tile of {geometry.m} x {geometry.n} belongs to {owner}. A stage has {geometry.k} of K, "
        f"which `{plan.target.unit}` multiplies in {counted(geometry.k_blocks, 'k block')} of {mma.k} "
        f"({mma.a.format} by {mma.b.format} into {mma.accumulator}, kind `{mma.kind.name}`"
        f"{', sparse' if mma.sparse else ''})."
    )
    if geometry.parts > 1:
        text += f" The tile is {geometry.parts} instructions wide."
    if mma.terms > 1:
        orders = f"{len(mma.orders)} orders of magnitude"
        text += f" Each k block is {mma.terms} products, in {orders}, smallest first."
    if geometry.promote_every:
        blocks = counted(geometry.promote_every, "k block")
        text += f" The accumulator is promoted: after each run of {blocks}, it is added to registers."
    return text


def loads(plan: Plan) -> Section:
    filled = [
        (f"`{load.buffer.name}`", *carried(load.matrix, load.buffer.layout), _transport(load))
        for load in plan.loads
    ]
    slices = [
        *((*carried(each.matrix, each.buffer.layout), "TMA load") for each in plan.epilogue.inputs),
        *((*carried(each.matrix, each.buffer.layout), store_of(each)) for each in plan.epilogue.outputs),
    ]
    blocks: list[str | Table] = [
        Table(("Buffer", "Tensor", "Layout", "Bytes", "Transport"), filled, "Into each stage of each CTA"),
        f"The tensor cores find {'; '.join(map(_home, plan.operands))}.",
    ]
    if slices:
        headers = ("Tensor", "Layout", "Bytes", "Transport")
        blocks.append(Table(headers, slices, "One warp's slice of the epilogue"))
    return Section("Loads", blocks, formerly="Streams")


def carried(matrix: tile.Matrix, layout: tile.SharedLayout | tile.BlockLayout) -> tuple[str, str, int]:
    return f"`{matrix.tensor.name}`: {matrix.tensor.format}", str(layout), layout.payload


def _transport(load: Load) -> str:
    text = str(load.via)
    if isinstance(load.via, tile.Tma) and load.via.slices > 1:
        text += f", in {load.via.slices} slices"
    if load.cadence > 1:
        text += f", once in {load.cadence} stages"
    return text


def store_of(output: tile.Output) -> str:
    return "TMA store" if output.tma else f"threads store {counted(output.vector, 'byte')} each"


def _home(operand: Operand) -> str:
    conversion = operand.type.conversion
    change = "" if conversion is Conversion.KEEP else f", {conversion.value}"
    copied = "".join(f", and `{load.buffer.name}` in tensor memory" for load in operand.copied)
    return f"`{operand.load.buffer.name}` {operand.home.value}{change}{copied}"


def stages(plan: Plan, call: Call, wanted: Schedule) -> Section:
    """Asks the planner for one more, and then for as many as it will give."""
    count, deeper, refusal = plan.schedule.stages, [plan], None
    assert count
    while refusal is None and KEYS["stages"].accepts(count + len(deeper)):
        keys = plan.schedule.updated({"stages": count + len(deeper), "slice": wanted.slice})
        try:
            deeper.append(make_plan(plan.problem, plan.mma, plan.target, call, keys))
        except Refusal as refused:
            refusal = refused
    most, text = count + len(deeper) - 1, f"The operand pipeline has {counted(count, 'stage')}"
    if most == count:
        text += ", the most that fit." if refusal else ", the most that a schedule can have."
    elif wanted.stages:
        text += f" because you set `stages = {count}`; up to {most} fit."
    elif _buffers(deeper[1]) == _buffers(plan):
        text += f", past which the compiler expects no gain; up to `stages = {most}` fit."
    else:
        text += (
            f". `stages = {count + 1}` fits only if each warp's epilogue buffers shrink "
            f"from {_buffers(plan)} to {_buffers(deeper[1])}, which the compiler does not choose."
        )
    limit = [f"With `stages = {most + 1}`, {refusal.message}: {refusal.cause}."] if refusal else []
    return Section("What limits the stages", [text, *limit])


def _buffers(plan: Plan) -> str:
    return f"{plan.epilogue.depth} x {plan.epilogue.columns} columns"

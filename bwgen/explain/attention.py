"""What only an attention pass has: its two products, the order of its tiles, and the way of each tensor."""

from __future__ import annotations

from bwgen.compiler.attention import AttentionPlan
from bwgen.explain.document import Section, Table, code, counted, joined
from bwgen.explain.gemm import carried, store_of, who_chose
from bwgen.explain.structure import scheduler_of
from bwgen.kernels.attention.backward.plan import Plan as BackwardPlan
from bwgen.kernels.attention.plan import Plan
from bwgen.kernels.gemm.schedule import Schedule
from bwgen.tile import Program


def schedule(plan: AttentionPlan, wanted: Schedule) -> Section:
    text = _forward(plan) if isinstance(plan, Plan) else _backward(plan)
    if plan.value_tiles > 1:
        text += f" The result is {plan.value_tiles} tiles wide, and each computes the scores."
    return Section("Schedule", [*who_chose(plan.schedule.keys(), wanted.keys()), text])


def _backward(plan: BackwardPlan) -> str:
    problem = plan.problem
    products = " and ".join(" by ".join(code(x.read.tensor.name) for x in pair) for pair in problem.products)
    text = (
        f"This is the backward kernel. A CTA owns {plan.rows} rows, and meets {plan.keys} of the others in a "
        f"step. It multiplies {products}, and makes weights of the scores, which are never stored."
    )
    if problem.kept:
        kept = joined(code(each.store.target.tensor.name) for each in problem.kept)
        text += f" Its accumulators hold the tile's rows of {kept}."
    if problem.added:
        text += f" Each step adds its share of {code(problem.added.store.target.tensor.name)} to memory."
    return text


def _forward(plan: Plan) -> str:
    between = "an online softmax" if plan.problem.is_softmax else "the spec's formula"
    text = (
        f"A tile has {plan.rows} queries and {plan.width} columns of the output, and takes {plan.keys} keys "
        f"in a step. `{plan.target.unit}` multiplies the queries by the keys over {plan.depth} columns, "
        f"{between} makes weights of the scores, and those multiply the values. The scores are never stored."
    )
    if plan.is_packed:
        text += " The heads that share keys are packed: a tile's rows are those heads, query after query."
    if parts := plan.problem.parts:
        count = plan.problem.sizes[parts].times
        text += f" There are few tiles, so the keys are cut into {count} parts, which a later pass merges."
    return text


def scheduler(plan: AttentionPlan, program: Program) -> Section:
    found = scheduler_of(program)
    assert found
    text = (
        f"A unit of work is {counted(program.cluster.size, 'tile')} of {plan.rows} rows, with all its steps. "
        f"The tiles of {counted(plan.schedule.raster, 'head')} are taken together, to share operands in "
        f"L2. Scheduler: {found.source.value}."
    )
    if found.weigh:
        text = (
            f"A unit of work is {counted(program.cluster.size, 'tile')} of {plan.rows} rows. The kernel "
            f"counts all their steps, and gives each team of {counted(found.team, 'cluster')} an equal share."
        )
    if plan.is_cut:
        text += " Where that cuts a tile, the last of its parts to end merges them, in a fixed order."
    return Section("Scheduler", [text + " No tile spans two sequences." * bool(plan.problem.run)])


def loads(plan: AttentionPlan) -> Section:
    filled = [
        (
            f"`{load.buffer.name}`",
            *carried(load.matrix, load.buffer.layout),
            f"{load.via}" + f", {load.page} keys at a time" * bool(load.page),
        )
        for load in plan.loads
    ]
    blocks: list[str | Table] = [Table(("Buffer", "Tensor", "Layout", "Bytes", "Transport"), filled)]
    if not isinstance(plan, Plan):
        return Section("Loads", blocks)
    if not plan.v:
        blocks.append("The values are columns of the keys, so one load serves both.")
    if plan.outputs and plan.output_depth:
        slices = [(*carried(each.matrix, each.buffer.layout), store_of(each)) for _, each in plan.outputs]
        blocks.append(
            Table(("Tensor", "Layout", "Bytes", "Transport"), slices, "One warp's slice of the output")
        )
    elif plan.outputs:
        blocks.append("Shared memory has no room for slices of the output, so threads store from registers.")
    return Section("Loads", blocks)

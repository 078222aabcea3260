"""Why a kernel is as it is, read from its program and its IR. `terminal` prints that, and `page` draws it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from bwgen.compiler import Compiler, HandCompiler, compiler_for, find_target
from bwgen.compiler.compiled import Compiled, CompiledAttention, CompiledPasses, CompiledRows
from bwgen.explain import attention, budgets, descriptors, gemm, passes, pipelines, structure, tiles
from bwgen.explain.document import Explanation, Listing, Section
from bwgen.explain.prediction import prediction
from bwgen.handwritten import KernelSource, load_kernel
from bwgen.signature import Call

__all__ = ["Explanation", "explain"]


def explain(
    spec: KernelSource,
    arch: str = "sm_100a",
    schedule: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
) -> Explanation:
    """Of what `bwgen.compile` gives for the same arguments."""
    checked, target = load_kernel(spec), find_target(arch)
    compiler, call = compiler_for(checked, target, schedule), Call(checked.with_dims(dims), target.sms)
    compiled = compiler.compile(call)
    predict = partial(prediction, compiled, call)
    if not isinstance(compiled, CompiledPasses):
        return replace(_kernel(compiler, compiled, call), predict=predict)
    each = [_kernel(compiler, kernel, call) for kernel in compiled.passes]
    return Explanation(compiled, call.dims, [passes.passes(compiled, call)], each, predict)


def _kernel(compiler: Compiler | HandCompiler, compiled: Compiled, call: Call) -> Explanation:
    program = compiled.built.program
    opening: list[Section] = [structure.scheduler(program)]
    loads = stages = None
    if isinstance(compiled, CompiledRows):
        opening = [Section("Plan", [Listing("\n".join(compiled.plan.rows.describe()))])]
    elif isinstance(compiled, CompiledAttention) and isinstance(compiler, Compiler):
        chain, wanted = compiled.plan, compiler.planner_of(call, compiled.name)[0].wanted
        opening = [attention.schedule(chain, wanted), attention.scheduler(chain, program)]
        opening += [tiles.tiles(compiler.spec, compiler.cut(call), chain, call)]
        loads = attention.loads(chain)
    elif compiled.family == "gemm" and isinstance(compiler, Compiler):
        plan, (planner, inner) = compiled.plan, compiler.planner_of(call, compiled.name)
        opening.insert(0, gemm.schedule(plan, planner.wanted))
        loads, stages = gemm.loads(plan), gemm.stages(plan, inner, planner.wanted)
    sections = (
        *opening,
        structure.warps(program),
        loads,
        pipelines.pipelines(program),
        pipelines.masks(program),
        budgets.shared_memory(program),
        stages,
        budgets.tensor_memory(program),
        budgets.registers(compiled),
        descriptors.descriptors(compiled.built.module),
    )
    return Explanation(compiled, call.dims, tuple(section for section in sections if section))

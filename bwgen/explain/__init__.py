"""Why a kernel is as it is, read from its program and its IR. `terminal` prints that, and `page` draws it."""

from __future__ import annotations

from collections.abc import Mapping

from bwgen.compiler import Compiler, compiler_for, find_target
from bwgen.explain import budgets, descriptors, gemm, pipelines, structure
from bwgen.explain.document import Explanation
from bwgen.handwritten import KernelSource, load_kernel
from bwgen.signature import Call

__all__ = ["Explanation", "explain"]


def explain(
    spec: KernelSource,
    arch: str = "sm_100a",
    schedule: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
) -> Explanation:
    """Of the kernel that `bwgen.compile` gives for the same arguments."""
    checked, target = load_kernel(spec), find_target(arch)
    compiler, call = compiler_for(checked, target, schedule), Call(checked.with_dims(dims), target.sms)
    compiled = compiler.compile(call)
    program = compiled.built.program
    keys = loads = stages = None
    if isinstance(compiler, Compiler):
        plan, wanted = compiled.plan, compiler.planner_of(call)[0].wanted
        keys, loads, stages = gemm.schedule(plan, wanted), gemm.loads(plan), gemm.stages(plan, call, wanted)
    sections = (
        keys,
        structure.scheduler(program),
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

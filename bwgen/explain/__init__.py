"""Why a kernel is as it is, read from its plan and its IR. `terminal` prints that, and `page` draws it."""

from __future__ import annotations

import os
from collections.abc import Mapping

from bwgen.compiler import Compiler, find_target
from bwgen.explain import budgets, descriptors, pipelines, structure
from bwgen.explain.document import Explanation
from bwgen.lang import Spec, load
from bwgen.signature import Call

__all__ = ["Explanation", "explain"]


def explain(
    spec: str | os.PathLike[str] | Spec,
    arch: str = "sm_100a",
    schedule: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
) -> Explanation:
    """Of the kernel that `bwgen.compile` gives for the same arguments."""
    checked, target = load(spec), find_target(arch)
    compiler, call = Compiler(checked, target, schedule), Call(checked.with_dims(dims), target.sms)
    compiled = compiler.compile(call)
    plan, wanted = compiled.plan, compiler.planner.wanted
    sections = (
        structure.schedule(plan, wanted),
        structure.warps(plan),
        structure.streams(plan),
        pipelines.pipelines(plan),
        pipelines.masks(plan),
        budgets.shared_memory(plan),
        budgets.stages(plan, call, wanted),
        budgets.tensor_memory(plan),
        budgets.registers(compiled),
        descriptors.descriptors(compiled),
    )
    return Explanation(compiled, call.dims, tuple(section for section in sections if section))

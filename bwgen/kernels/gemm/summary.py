"""A plan in a few lines, as the head of its PTX has it."""

from __future__ import annotations

from typing import Any

from bwgen.kernels.gemm.plan import Plan
from bwgen.kernels.gemm.schedule import written


def schedule_lines(plan: Any, name: str = "") -> list[str]:
    """A block to paste into a spec, of any family. `name` is that of the pass, if there are several."""
    keys = plan.schedule.keys()
    width = max(map(len, keys))
    return [
        " ".join(filter(None, ("schedule", name, plan.target.name, "{"))),
        *(f"  {key:{width}} = {written(v)}" for key, v in keys.items()),
        "}",
    ]


def load_lines(plan: Plan) -> list[str]:
    return [f"load {load.buffer.name}: {load.buffer.layout}, by {load.via}" for load in plan.loads]

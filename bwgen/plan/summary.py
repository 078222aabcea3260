"""A plan in a few lines, as the head of its PTX has it."""

from __future__ import annotations

from bwgen.plan.plan import Plan
from bwgen.plan.schedule import written


def schedule_lines(plan: Plan) -> list[str]:
    """A block to paste into a spec."""
    keys = plan.schedule.keys()
    width = max(map(len, keys))
    return [
        f"schedule {plan.target} {{",
        *(f"  {key:{width}} = {written(v)}" for key, v in keys.items()),
        "}",
    ]


def structure_lines(plan: Plan) -> list[str]:
    """The simulator's reports take the names of barriers and buffers from the `shared` lines."""
    return [
        *(str(role) for role in plan.roles.all),
        "",
        *(f"stream {stream.name}: {stream.layout}, by {stream.carrier}" for stream in plan.operands.streams),
        "",
        *(f"shared {region.start:#07x}..{region.end:#07x} {region.name}" for region in plan.shared),
        *(f"tensor memory, columns {region.start}..{region.end}: {region.name}" for region in plan.tmem),
    ]

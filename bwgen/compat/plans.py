"""What it takes to plan again a kernel that the first release pickled with its plan."""

from __future__ import annotations

import re
from typing import Any

from bwgen.compat.imports import Relic
from bwgen.signature import Call, MemoryLayout, Signature

_KEYS = (
    *("tile", "cta_group", "cluster", "fallback_cluster", "stages", "accumulators", "swizzle", "scheduler"),
    *("split_k", "raster", "a_source", "max_sms", "promote_every", "swap", "slice", "edge", "l2_promotion"),
    "l2_hint",
)
_ALIGNMENT = re.compile(r"`(\w+)` (?:and its strides are multiples of|is aligned to) (\d+) bytes")
_DIVISOR = re.compile(r"(\w+) is a multiple of (\d+)")


def schedule_of(plan: Any) -> dict[str, Any]:
    if isinstance(plan.schedule, Relic):
        return dict(zip(_KEYS, plan.schedule.fields, strict=True))
    return {key: getattr(plan.schedule, key) for key in _KEYS}


def call_of(plan: Any, spec: Signature) -> Call:
    """The plan kept no call. This one offers what the plan required of its own, and no more."""
    required: dict[str, int] = {}
    for requirement in plan.requirements:
        if found := _ALIGNMENT.fullmatch(requirement.text) or _DIVISOR.fullmatch(requirement.text):
            required[found[1]] = max(int(found[2]), required.get(found[1], 1))
    dims = {dim: (size // required.get(dim, 1) | 1) * required.get(dim, 1) for dim, size in spec.dims.items()}
    adjacent = dict(plan.adjacent)
    layouts = {
        tensor.name: MemoryLayout(
            adjacent.get(tensor.name, len(tensor.shape) - 1), required.get(tensor.name, 1)
        )
        for tensor in spec.tensors
        if tensor.shape
    }
    return Call(dims, plan.target.sms, layouts)

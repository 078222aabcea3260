"""The plan of an attention pass, from the keys that were set or stored for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bwgen.errors import ScheduleError
from bwgen.fuse.attention import Attention
from bwgen.fuse.backward.problem import Backward
from bwgen.isa.targets import Target
from bwgen.kernels.attention.backward.choose import plan_backward
from bwgen.kernels.attention.backward.plan import Plan as BackwardPlan
from bwgen.kernels.attention.choose import KEYS, plan_attention
from bwgen.kernels.attention.plan import Plan
from bwgen.kernels.gemm.schedule import Schedule, labels, read_schedule
from bwgen.lang import Setting, Spec
from bwgen.signature import Call

AttentionPlan = Plan | BackwardPlan


@dataclass(frozen=True)
class AttentionPlanner:
    """It answers as a product's `Planner` does."""

    spec: Spec
    problem: Attention | Backward
    target: Target
    settings: Mapping[str, Setting]

    @property
    def wanted(self) -> Schedule:
        return read_schedule(self.settings)

    def given(self, settings: Mapping[str, Setting]) -> AttentionPlanner:
        return replace(self, settings=settings)

    def plan(self, call: Call, tuned: Mapping[str, Any] | None = None) -> AttentionPlan:
        wanted = self.wanted.keys()
        try:
            if isinstance(self.problem, Backward):
                return plan_backward(self.problem, self.target, call, wanted or tuned or {})
            return plan_attention(self.problem, self.target, call, wanted or tuned or {})
        except ScheduleError as error:
            unknown = [self.settings[key].key_span for key in wanted if key not in KEYS]
            spans = unknown[:1] or [self.settings[key].span for key in wanted]
            error.labels = error.labels or tuple(label for span in spans for label in labels(span))
            raise

    def attempt(self, call: Call, keys: Mapping[str, Any]) -> AttentionPlan | None:
        """The plan with these keys over the user's, if they work."""
        try:
            return self.given({**self.settings, **{k: Setting(k, v) for k, v in keys.items()}}).plan(call)
        except ScheduleError:
            return None

"""Checked mathematics to the passes that compute it."""

from __future__ import annotations

from bwgen.fuse.cutting import Cutter
from bwgen.fuse.passes import Pass, Passes
from bwgen.fuse.problems import problem_of, transposed_of
from bwgen.fuse.questions import Questions
from bwgen.lang import Spec
from bwgen.signature import Call

__all__ = ["Pass", "Passes", "passes_of", "problem_of", "transposed_of"]


def passes_of(spec: Spec, call: Call, deterministic: bool = False) -> Passes:
    """They are right for a call of any size, and the same object for each call that is cut alike."""
    cuts: list[tuple[bool, Questions, Passes]] = spec.derived.setdefault(passes_of, [])
    for was_deterministic, questions, passes in cuts:
        if was_deterministic == deterministic and questions.hold_for(call):
            return passes
    spec.require_equations()
    questions = Questions(call)
    cuts.append((deterministic, questions, Cutter(spec, questions, deterministic).passes()))
    return cuts[-1][2]

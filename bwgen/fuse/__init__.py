"""Checked mathematics to the passes that compute it."""

from __future__ import annotations

from functools import lru_cache

from bwgen.fuse.passes import Pass, Passes
from bwgen.fuse.problems import problem_of, transposed_of
from bwgen.lang import Spec
from bwgen.signature import Call

__all__ = ["Pass", "Passes", "passes_of", "problem_of", "transposed_of"]


def passes_of(spec: Spec, call: Call, deterministic: bool = False) -> Passes:
    return _whole(spec)


@lru_cache(maxsize=256)
def _whole(spec: Spec) -> Passes:
    problem_of(spec)
    return Passes((Pass(spec, None, spec.mathematics.equations[0].tensor.name, ""),), ())

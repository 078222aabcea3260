"""The Problem of a spec that is one gemm. Problems compare by identity, so each spec keeps its own."""

from __future__ import annotations

from bwgen.fuse import analysis
from bwgen.fuse.problem import Problem
from bwgen.lang import Spec


def problem_of(spec: Spec) -> Problem:
    """Raises SpecError if no one gemm can compute the spec."""
    if problem_of not in spec.derived:
        spec.require_equations()
        spec.derived.setdefault(problem_of, analysis.analyse(spec.mathematics))
    problem: Problem = spec.derived[problem_of]
    return problem


def transposed_of(spec: Spec) -> Problem | None:
    """The same problem with M and N exchanged, or None if it cannot be."""
    if transposed_of not in spec.derived:
        spec.derived.setdefault(transposed_of, analysis.transposed(problem_of(spec)))
    problem: Problem | None = spec.derived[transposed_of]
    return problem

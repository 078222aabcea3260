"""Checked mathematics to the Problem that a kernel solves."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from bwgen.fuse import analysis
from bwgen.fuse.problem import Problem
from bwgen.lang import Spec

# Problems compare by identity, so each spec keeps its own for as long as it lives.
_problems: WeakKeyDictionary[Spec, Problem] = WeakKeyDictionary()
_transposed: WeakKeyDictionary[Spec, Problem | None] = WeakKeyDictionary()


def problem_of(spec: Spec) -> Problem:
    """Raises SpecError if no kernel can compute the spec."""
    if spec not in _problems:
        spec.require_equations()
        _problems.setdefault(spec, analysis.analyse(spec.mathematics))
    return _problems[spec]


def transposed_of(spec: Spec) -> Problem | None:
    """The same problem with M and N exchanged, or None if it has several products."""
    if spec not in _transposed:
        _transposed.setdefault(spec, analysis.transposed(problem_of(spec)))
    return _transposed[spec]

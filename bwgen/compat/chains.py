"""A sum of a formula of a product was once a single product's kernel, and took a product's schedule."""

from __future__ import annotations

from bwgen.errors import SpecError
from bwgen.fuse import problem_of
from bwgen.lang import Spec
from bwgen.lang.nodes import Extent
from bwgen.lang.terms import Reduce, outermost_reductions


def took_gemm_schedule(spec: Spec) -> bool:
    """Whether the first release compiled it: one gemm, no dim as a value, each reduction a whole equation."""
    equations = spec.mathematics.equations
    if any(isinstance(node, Extent) for each in equations for node in each.walk()):
        return False
    bodies = (each.value.body if isinstance(each.value, Reduce) else each.value for each in equations)
    if any(outermost_reductions(x.body) for body in bodies for x in outermost_reductions(body)):
        return False
    try:
        problem_of(spec)
    except SpecError:
        return False
    return True

"""A sum of a formula of a product was once a single product's kernel, and took a product's schedule."""

from __future__ import annotations

from bwgen.lang import Spec
from bwgen.lang.terms import Reduce, outermost_reductions


def took_gemm_schedule(spec: Spec) -> bool:
    """Whether each reduction of a product was a whole equation, as none that is normalised can be."""
    values = (each.value for each in spec.mathematics.equations)
    bodies = (value.body if isinstance(value, Reduce) else value for value in values)
    return not any(outermost_reductions(x.body) for body in bodies for x in outermost_reductions(body))

"""How much of an output can be judged in a few seconds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from bwgen.lang import Spec
from bwgen.lang.terms import Reduce, free_indices
from bwgen.signature import Tensor, extent

_MOST_VALUES = 1 << 22


def affordable(spec: Spec, dims: Mapping[str, int], tensor: Tensor, counts: Sequence[int]) -> list[int]:
    """At most these counts of positions along each axis: fewer where each needs a whole row of logits."""
    counts = list(counts)
    for equation in spec.mathematics.equations:
        if equation.tensor is tensor and equation.is_plain:
            totals = [node for node in equation.walk() if isinstance(node, Reduce)]
            bound = {total.index: extent(total.size, dims) for total in totals}
            for free in map(free_indices, totals):
                axes = [axis for axis, index in enumerate(equation.indices) if index in free]
                each = math.prod(bound.get(index, 1) for index in free)
                while (sampled := math.prod(counts[a] for a in axes)) > 1 and sampled * each > _MOST_VALUES:
                    counts[max(axes, key=counts.__getitem__)] //= 2
    return counts

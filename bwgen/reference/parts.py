"""How a large reduction is cut along an outer index, so that no array of its terms fills the memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np

from bwgen.lang.nodes import Expr
from bwgen.lang.terms import Index, Position, Reduce, free_indices
from bwgen.reference.context import Context
from bwgen.reference.numbers import Values
from bwgen.reference.patterns import reads_outside_reductions
from bwgen.signature import extent

MOST_ELEMENTS = 1 << 22


def cut_of(
    total: Reduce, context: Context, grid: Mapping[Index, Values], value: Callable[[Expr], Values]
) -> tuple[Index, list[Values]] | None:
    """An outer index, and sets of its positions. None if the reduction is best taken whole."""
    bound, product, spans = context.bound_by(total), context.product(total), context.spans(total)
    lengths = {index: positions.size for index, positions in grid.items()}
    lengths |= {index: extent(size, context.dims) for index, size in bound.items()}
    largest = max(range(len(spans)), key=lambda at: math.prod(lengths[index] for index in spans[at]))
    elements = math.prod(lengths[index] for index in spans[largest])
    outer = sorted(index for index in spans[largest] if index not in bound and lengths[index] > 1)
    if elements <= MOST_ELEMENTS or not outer:
        return None
    shared = [index for index in outer if product and all(index in span for span in spans)]
    for index in shared:
        assert product
        runs = _runs(product.sides[largest].value, index, lengths[index], value)
        if len(runs) > 1:
            return index, runs
        if runs:
            outer.remove(index)
            elements //= lengths[index]
    if elements <= MOST_ELEMENTS or not outer:
        return None
    condition = context.condition(total)
    narrowing = [index for index in outer if condition and index in free_indices(condition)]
    index = max(narrowing or [i for i in outer if i in shared] or outer, key=lambda index: lengths[index])
    return index, np.array_split(
        np.arange(lengths[index]), min(lengths[index], -(-elements // MOST_ELEMENTS))
    )


def _runs(side: Expr, index: Index, length: int, value: Callable[[Expr], Values]) -> list[Values]:
    """Sets of positions along which the side is constant, as an expert's weight is along its rows."""
    subscripts = (each for read in reads_outside_reductions(side) for each in read.indices)
    keys = [
        x for x in dict.fromkeys(subscripts) if free_indices(x) == {index} and not isinstance(x, Position)
    ]
    if not keys or _varies_despite(side, index, keys):
        return []
    rows = np.stack([np.broadcast_to(value(key).ravel(), length) for key in keys], 1)
    distinct, run = np.unique(rows, axis=0, return_inverse=True)
    return [np.flatnonzero(run.ravel() == number) for number in range(len(distinct))]


def _varies_despite(expr: Expr, index: Index, constant: Collection[Expr]) -> bool:
    seen, pending = set(constant), [expr]
    while pending:
        node = pending.pop()
        if node not in seen and index in free_indices(node):
            if not node.children:
                return True
            seen.add(node)
            pending += node.children
    return False

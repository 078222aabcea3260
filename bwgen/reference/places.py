"""Where an equation with computed subscripts writes, among some positions along each of its tensor's axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bwgen.lang.terms import Equation, Index
from bwgen.reference.bounds import Bounds
from bwgen.reference.context import Context
from bwgen.reference.numbers import Values
from bwgen.reference.scope import Scope
from bwgen.signature import extent

Grid = list[Values]  # rising positions along each axis


class Writes(NamedTuple):
    """One entry for each value and each place that it may go to."""

    places: Values  # in the flattened grid
    values: Values
    low: Values
    high: Values
    is_sure: Values  # false if rounding may send it elsewhere

    @classmethod
    def joined(cls, writes: Iterable[Writes]) -> Writes:
        return cls(*map(np.concatenate, zip(*writes, strict=True)))


def reaching(context: Context, equation: Equation, grid: Grid) -> dict[Index, Values]:
    """The values of each index at which the equation may write to the grid."""
    if equation.is_plain:
        return dict(zip(equation.indices, grid, strict=True))
    every = {index: np.arange(extent(size, context.dims)) for index, size in equation.indices.items()}
    scope, needed = Scope.over(context, every), [np.ones(len(axis), bool) for axis in every.values()]
    for subscript, positions in zip(equation.subscripts, grid, strict=True):
        if all(node.kind != "f32" for node in subscript.walk()):
            hits = np.isin(scope.value(subscript), positions)
            hits = hits.reshape((1,) * (len(every) - hits.ndim) + hits.shape)
            for axis, kept in enumerate(needed):
                kept &= hits.any(tuple(other for other in range(hits.ndim) if other != axis))
    return {index: axis[kept] for (index, axis), kept in zip(every.items(), needed, strict=True)}


def places_of(subscripts: Sequence[Values], grid: Grid, shape: tuple[int, ...]) -> Values:
    """In the flattened grid, or -1 outside it."""
    places, is_inside = np.zeros((), np.int64), np.ones((), bool)
    for subscript, positions in zip(subscripts, grid, strict=True):
        places = places * len(positions) + np.searchsorted(positions, subscript)
        is_inside = is_inside & np.isin(subscript, positions)
    return np.broadcast_to(np.where(is_inside, places, -1), shape)


def writes_of(equation: Equation, bounds: Bounds, grid: Grid) -> Writes:
    scope = bounds.scope
    spans = [[np.broadcast_to(end, scope.shape) for end in bounds.of(each)] for each in equation.subscripts]
    interval = bounds.of(equation.value)
    terms = [np.broadcast_to(x, scope.shape) for x in (scope.value(equation.value), *interval)]
    is_sure = np.ones(scope.shape, bool)
    for low, high in spans:
        is_sure &= low == high
    places = places_of([scope.value(each) for each in equation.subscripts], grid, scope.shape)
    lands = is_sure & (places >= 0)
    writes = [Writes(places[lands], terms[0][lands], terms[1][lands], terms[2][lands], is_sure[lands])]
    for at in map(tuple, np.argwhere(~is_sure)):
        choices = (x[(low[at] <= x) & (x <= high[at])] for x, (low, high) in zip(grid, spans, strict=True))
        box = np.array(list(itertools.product(*choices)), np.int64).reshape(-1, len(grid))
        value, low, high = (np.full(len(box), term[at]) for term in terms)
        writes.append(
            Writes(places_of(list(box.T), grid, (len(box),)), value, low, high, np.zeros(len(box), bool))
        )
    return Writes.joined(writes)

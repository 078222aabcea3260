"""Which keys each query of an attention pass sees, on given inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bwgen.fuse.attention import Attention, Computed
from bwgen.fuse.backward.problem import Backward, Score
from bwgen.fuse.passes import Pass, Passes
from bwgen.fuse.problem import Axis, Coordinate, Expr, Read, Run
from bwgen.lang.terms import Group, Index
from bwgen.reference.context import Context
from bwgen.reference.numbers import Values
from bwgen.reference.reference import Scope, elements, reference
from bwgen.signature import Size, Tensor, extent

Places = Mapping[Axis, Any]  # arrays that broadcast together


class Mask:
    """A condition on the scores themselves is left out, since it would take the whole product to know."""

    def __init__(self, cut: Passes, problem: Attention | Backward, dims: Mapping[str, int]) -> None:
        self.problem, self.dims, self._arrays = problem, dims, dict[str, Values]()
        self.conditions = [
            each
            for each in problem.conditions
            if not any(isinstance(x, Computed | Score) for x in each.walk())
        ]
        parts = problem.first, problem.end, problem.run, problem.anywhere, problem.everywhere
        formulas = [x for x in (*parts, *self.conditions) if x]
        self.axes = [axis for axis in problem.batch_axes if any(axis in x.axes for x in formulas)]
        self._tensors = _tensors_in(formulas)
        self.inputs, self._makers = {tensor.name for tensor in self._tensors}, list[Pass]()
        for each in reversed(cut.passes[: [other.attention for other in cut.passes].index(problem)]):
            if any(tensor.name in self.inputs and tensor.role != "in" for tensor in each.spec.tensors):
                self._makers.insert(0, each)
                self.inputs |= {tensor.name for tensor in each.spec.tensors}

    def given(self, inputs: Mapping[str, Any]) -> Mask:
        """It needs those that `self.inputs` names. What earlier passes make of them, the reference does."""
        known = dict(inputs)
        for each in self._makers:
            known |= reference(each.spec, self.dims, known)
        self._arrays = {each.name: elements(each, self.dims, known[each.name]) for each in self._tensors}
        return self

    @property
    def is_transposed(self) -> bool:
        """Whether a tile's own rows are keys and its loop is over queries, as for the keys' gradients."""
        return isinstance(self.problem, Backward) and len(self.problem.sums) > 1

    def size(self, axis: Axis) -> int:
        return self.extent(self.problem.sizes[axis])

    def extent(self, size: Size) -> int:
        return extent(size, self.dims)

    def value(self, expr: Expr, places: Places) -> Values:
        grid = {Index(axis.value): np.asarray(at) for axis, at in places.items()}
        return _Placed(Context(self._arrays, self.dims, False), grid).value(expr)

    def stretch(self, places: Places) -> list[Values]:
        """The first key that each may see, and the end of those."""
        keys, shape = self.size(Axis.K), np.broadcast_shapes(*map(np.shape, places.values()))
        bounds = ((self.problem.first, 0), (self.problem.end, keys))
        values = (self.value(bound, places) if bound else np.asarray(edge) for bound, edge in bounds)
        return [np.broadcast_to(each.clip(0, keys), shape) for each in values]

    def sees(self, places: Places) -> Values:
        """With the keys along a last axis."""
        keys, places = np.arange(self.size(Axis.K)), {axis: at[..., None] for axis, at in places.items()}
        first, end = self.stretch(places)
        sees = (first <= keys) & (keys < end)
        for condition in self.conditions:
            sees = sees & self.value(condition, {**places, Axis.K: keys})
        return np.asarray(sees)


class _Placed(Scope):
    def _evaluated(self, expr: Expr) -> Any:
        match expr:
            case Coordinate():
                return (self.grid[Index(expr.axis.value)] * expr.times + expr.plus) // expr.over
            case Run():
                expr = Group(kind="i32", index=Index(expr.axis.value), ends=expr.ends, span=expr.span)
        return super()._evaluated(expr)


def _tensors_in(formulas: Iterable[Expr]) -> set[Tensor]:
    nodes = (node for formula in formulas for node in formula.walk())
    return {x.tensor if isinstance(x, Read) else x.ends for x in nodes if isinstance(x, Read | Run)}

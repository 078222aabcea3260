"""Expressions evaluated by NumPy, in float64 and int64, over a spec's own indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from bwgen.isa.formats import F32
from bwgen.lang.factors import is_widened
from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Kind, Number, Read
from bwgen.lang.products import MatrixProduct, Side
from bwgen.lang.terms import Group, Index, Position, Reduce, free_indices
from bwgen.reference.arrays import contracted, gathered, reduced, zero_unless_selected
from bwgen.reference.context import Context
from bwgen.reference.numbers import Values, applied, rounded, wrapped
from bwgen.reference.parts import cut_of
from bwgen.reference.patterns import is_softmax, runs_of
from bwgen.signature import extent

_TYPES: dict[Kind, type] = {"f32": np.float64, "i32": np.int64, "bool": np.bool_}


class Scope:
    """The values of expressions for every combination of some indices, each along an axis of its own.

    An index's axis is the first of its positions. An expression that has none of the indices that this scope
    adds, or narrows, is its parent's.
    """

    def __init__(self, context: Context, own: Mapping[Index, Values], parent: Scope | None = None) -> None:
        self.context, self.own, self.parent = context, own, parent
        self.grid: dict[Index, Values] = {**(parent.grid if parent else {}), **own}
        self.rank = max((positions.ndim for positions in self.grid.values()), default=0)
        self._values: dict[Expr, Values] = {}

    @classmethod
    def over(cls, context: Context, positions: Mapping[Index, Values]) -> Scope:
        last = len(positions) - 1
        return cls(
            context, {i: x.reshape(-1, *[1] * (last - at)) for at, (i, x) in enumerate(positions.items())}
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(positions.shape for positions in self.grid.values()))

    def is_parents(self, expr: Expr) -> bool:
        return free_indices(expr).isdisjoint(self.own)

    def value(self, expr: Expr) -> Values:
        if self.parent and self.is_parents(expr):
            return self.parent.value(expr)
        if expr not in self._values:
            self._values[expr] = np.asarray(self._evaluated(expr), _TYPES[expr.kind])
        return self._values[expr]

    def keep(self, expr: Expr, value: Values) -> None:
        self._values.setdefault(expr, np.asarray(value, _TYPES[expr.kind]))

    def inside(self, total: Reduce) -> Scope:
        """The scope of a reduction's terms. Its indices lie along new first axes."""
        sizes = self.context.bound_by(total)
        own = {
            index: np.arange(extent(size, self.context.dims)).reshape(-1, *[1] * (self.rank + inner))
            for inner, (index, size) in enumerate(reversed(list(sizes.items())))
        }
        inside, condition = Scope(self.context, own, self), self.context.condition(total)
        if condition is None or len(own) > 1:
            return inside
        holds = inside.terms(inside.value(condition))
        needed = holds.any(tuple(range(1, holds.ndim)))
        return Scope(self.context, {index: positions[needed] for index, positions in own.items()}, self)

    def terms(self, values: Values) -> Values:
        """Values of a reduction's scope, with one first axis that has every term."""
        values = values.reshape((1,) * (self.rank - values.ndim) + values.shape)
        lengths = [positions.size for positions in reversed(list(self.own.values()))]
        rest = values.shape[len(lengths) :]
        return np.broadcast_to(values, (*lengths, *rest)).reshape(math.prod(lengths), *rest)

    def operands(self, product: MatrixProduct) -> tuple[Values, Values, list[Values]]:
        """In a product's scope: its sides, and the masks that select its terms."""
        sides = product.sides
        x, y = self._operand(sides[0], sides[1]), self._operand(sides[1], sides[0])
        conditions = (product.condition, *(side.mask for side in sides))
        masks = [self.terms(self.value(condition)) for condition in conditions if condition]
        return x, y, masks + masked_keys(product, x, y)

    def in_runs(self, total: Reduce, values: Values) -> Values:
        for group in runs_of(total):
            values = np.where(self.value(group) < len(self.context.arrays[group.ends.name]), values, 0)
        return values

    def in_parts(self, total: Reduce, evaluate: Callable[[Scope], Iterable[Values]]) -> list[Values] | None:
        """`evaluate` on parts of this scope, joined. None if the reduction is small enough as it is."""
        cut = cut_of(total, self.context, self.grid, self.value)
        if cut is None:
            return None
        index, parts = cut
        positions = self.grid[index]
        shape = np.broadcast_shapes(*(self.grid[free].shape for free in free_indices(total)))
        joined: list[Values] = []
        for part in parts:
            results = list(evaluate(Scope(self.context, {index: positions[part]}, self)))
            joined = joined or [np.empty(shape, result.dtype) for result in results]
            for whole, result in zip(joined, results, strict=True):
                result = result.reshape(result.shape[max(0, result.ndim - len(shape)) :])
                place: Any = (..., part, *[slice(None)] * (positions.ndim - 1))
                whole[place] = result
        return joined

    def _evaluated(self, expr: Expr) -> Any:
        arrays = self.context.arrays
        match expr:
            case Number():
                return expr.value
            case Extent():
                return extent(expr.size, self.context.dims)
            case Position():
                return self.grid[expr.index]
            case Group():
                ends = np.maximum.accumulate(arrays[expr.ends.name])
                return np.searchsorted(ends, self.grid[expr.index], side="right")
            case Read():
                return gathered(arrays[expr.tensor.name], [self.value(index) for index in expr.indices])
            case Apply():
                return applied(expr.function, *map(self.value, expr.operands))
            case Cast():
                return rounded(self.value(expr.operand), expr.format)
        assert isinstance(expr, Reduce)
        if joined := self.in_parts(expr, lambda part: [part.value(expr)]):
            return joined[0]
        return self.reduction(expr, self.inside(expr))

    def reduction(self, total: Reduce, inside: Scope) -> Values:
        product = self.context.product(total)
        if product is None:
            return self.in_runs(total, reduced(total.function, inside.terms(inside.value(total.body))))
        x, y, masks = inside.operands(product)
        return self.scaled(total, contracted(x, y, masks), masks)

    def scaled(self, total: Reduce, value: Values, masks: list[Values]) -> Values:
        """A product, from the sum of its sides' products."""
        product = self.context.product(total)
        assert product
        if total.kind == "i32":
            value = wrapped(value.astype(np.int64))
        for function, others in (("*", product.multipliers), ("/", product.divisors)):
            for other in others:
                value = applied(function, value, self.value(other))
        return self.in_runs(total, zero_unless_selected(value, masks))

    def _operand(self, side: Side, other: Side) -> Values:
        if side.operand is None:
            return self.terms(self.value(side.value).astype(np.float64, copy=False))
        values = self.value(side.operand.read).astype(np.float64, copy=False)
        if side.operand.scale:
            values = values * self.value(side.operand.scale)
            if other.operand and is_widened(side.operand.read, other.operand.read):
                values = rounded(rounded(values, F32), other.operand.read.tensor.format)
        return self.terms(values)


def masked_keys(product: MatrixProduct, x: Values, y: Values) -> list[Values]:
    """A key to which a softmax gives no weight may hold anything."""
    pairs = zip(product.sides, (x, y), (y, x), strict=True)
    return [own != 0 for side, own, other in pairs if is_softmax(side.value) and not np.isfinite(other).all()]

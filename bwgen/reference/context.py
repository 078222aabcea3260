"""The arrays and sizes of one evaluation, and what is known of its sums."""

from __future__ import annotations

from collections.abc import Mapping

from bwgen.lang.conditions import guarded
from bwgen.lang.nodes import Expr
from bwgen.lang.products import MatrixProduct
from bwgen.lang.terms import Index, Reduce, free_indices
from bwgen.reference.numbers import Values
from bwgen.reference.patterns import product_or_dot
from bwgen.signature import Size


class Context:
    def __init__(self, arrays: dict[str, Values], dims: Mapping[str, int], tf32: bool) -> None:
        self.arrays, self.dims, self.tf32 = arrays, dims, tf32
        self._products: dict[Reduce, MatrixProduct | None] = {}

    def product(self, total: Reduce) -> MatrixProduct | None:
        if total not in self._products:
            self._products[total] = product_or_dot(total, self.tf32)
        return self._products[total]

    def bound_by(self, total: Reduce) -> Mapping[Index, Size]:
        product = self.product(total)
        return product.summed if product else {total.index: total.size}

    def condition(self, total: Reduce) -> Expr | None:
        """On integers alone, which a sum's terms must meet."""
        product = self.product(total)
        condition = product.condition if product else guarded(total)[0] if total.function == "sum" else None
        return None if condition and any(node.kind == "f32" for node in condition.walk()) else condition

    def spans(self, total: Reduce) -> list[frozenset[Index]]:
        """The indices of each array that the reduction is made from."""
        product = self.product(total)
        if product is None:
            return [free_indices(total.body) | {total.index}]
        x, y = (free_indices(side.value) | set(product.summed) for side in product.sides)
        masked = free_indices(product.condition) if product.condition else frozenset()
        return [x, y | masked] if len(masked - y) < len(masked - x) else [x | masked, y]

"""A product's gradient as one operand, which the two products of its backward pass share."""

from __future__ import annotations

from dataclasses import replace

from bwgen.autodiff.algebra import Algebra, Term, is_random
from bwgen.autodiff.values import Value, Values
from bwgen.fuse.temporaries import Scope
from bwgen.isa.formats import BF16, F32, Format
from bwgen.lang.nodes import Apply, Expr, Read
from bwgen.lang.terms import Index, Reduce, free_indices, positions_in


class Operands:
    def __init__(self, values: Values, algebra: Algebra) -> None:
        self.values, self.algebra = values, algebra

    def prepared(self, expr: Expr, scope: Scope, term: Term) -> Term:
        """Where a bias is added to the product, its gradient is the sum of that same operand."""
        if isinstance(expr, Reduce):
            read = self.values.known(expr, scope)
        elif isinstance(expr, Apply) and expr.function in ("+", "-"):
            read, bias = sorted(expr.operands, key=lambda x: -len(free_indices(x)))
            if free_indices(bias) == free_indices(read) or not isinstance(bias, Read) or self.values.of(bias):
                return term
        else:
            return term
        value = self.values.of(read)
        if not (value and value.product and isinstance(read, Read)) or (
            value.is_scores and read in expr.children
        ):
            return term
        name = self.algebra.temporaries.name_of(expr) or self._name_above(value)
        return self._operand(value, read, term, f"d_{name or ('scores' if value.is_scores else value.kind)}")

    def _name_above(self, value: Value) -> str | None:
        users = (x for x in self.values.all.values() if value in self.values.read_by(x.definition))
        names = (
            self.algebra.temporaries.name_of(x.definition) for x in users if len(x.axes) == len(value.axes)
        )
        return next(filter(None, names), None)

    def _operand(self, value: Value, read: Read, term: Term, name: str) -> Term:
        algebra, (rows, columns) = self.algebra, self._sides(value, read)

        def is_full(expr: Expr) -> bool:
            return bool(free_indices(expr) & rows and free_indices(expr) & columns)

        full, outer = term.split(is_full)
        masks = [x for x in full.conditions if self._is_structural(x)]
        if not (rows and columns):
            return term
        if len(full.factors) == 1 and not full.divisors and len(masks) == len(full.conditions):
            (only,) = full.factors
            if isinstance(only, Read) and only.tensor.role == "in":
                return algebra.times(replace(full, factors=(self._stored(only, value),)), outer)
            if (
                not (outer.factors or outer.divisors)
                and outer.scale == 1
                and self._is_cast(only, value.format)
            ):
                return term
        outside = tuple(
            x for x in term.conditions if x in masks or (x in outer.conditions and self._is_structural(x))
        )
        operand = algebra.expr(
            replace(term, conditions=tuple(x for x in term.conditions if not (masks and x in outside)))
        )
        is_implied = value.is_scores and value.format is not F32
        operand = operand if is_implied else algebra.cast(value.format, operand)
        return Term((algebra.temporaries.called(name, operand),), conditions=outside)

    def _is_cast(self, expr: Expr, format: Format) -> bool:
        return getattr(expr, "format", None) is format

    def _sides(self, value: Value, read: Read) -> tuple[frozenset[Index], frozenset[Index]]:
        """The indices of the read that only one operand has, and that only the other has."""
        assert value.product
        x, y = (positions_in(side.value) for side in value.product.sides)
        pairs = list(zip(value.axes, read.indices, strict=True))
        rows, columns = (
            frozenset(i for axis, at in pairs if axis in own for i in free_indices(at))
            for own in (x - y, y - x)
        )
        return rows, columns

    def _is_structural(self, condition: Expr) -> bool:
        """Whether it follows from indices and integer inputs, so that it may narrow a loop."""
        return not is_random(condition) and all(x.kind != "f32" for x in condition.walk())

    def _stored(self, gradient: Read, value: Value) -> Expr:
        """In a type that multiplies with the operands, and no more slowly than the forward pass did."""
        own, format = gradient.tensor.format, value.format
        fits = own is format or (format is F32 and own is BF16)
        return gradient if fits else self.algebra.cast(format, gradient)

"""Which index of each equation is M, N, K or a batch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from bwgen.errors import SpecError
from bwgen.fuse.contraction import Contraction, contraction_of, goes_by_ones, is_contraction
from bwgen.fuse.problem import BATCH_AXES, Axis, Coordinate, Expr, Operand, Read
from bwgen.lang import limits
from bwgen.lang.check import Mathematics
from bwgen.lang.factors import not_an_output
from bwgen.lang.refusal import refusal
from bwgen.lang.terms import Equation, Index, Reduce, indices_in, scaled
from bwgen.signature import Size

ONE = Size(None)

Placement = Mapping[Index, Coordinate]


@dataclass(frozen=True)
class Anchor:
    """The product whose indices define the axes."""

    equation: Equation
    total: Reduce
    contraction: Contraction

    @property
    def indices(self) -> dict[Index, Size]:
        """Those that the product is computed for."""
        outer = self.equation.value
        reduced = {outer.index: outer.size} if isinstance(outer, Reduce) and outer is not self.total else {}
        return {**self.equation.indices, **reduced}

    @property
    def merit(self) -> tuple[int, int, float, int]:
        """A matrix before a vector, and `w[2 * n, k]` before the `w[j, k]` that it is part of.

        Then a store before a reduction, since it says which way round the tiles should lie.
        """
        a, b = (indices_in(operand.read) for operand in self.contraction.factors.operands)
        return (
            bool(a - b) + bool(b - a),
            len(a | b),
            -math.prod(s.times / s.over for s in self.indices.values()),
            len(self.equation.indices),
        )


@dataclass(frozen=True)
class Frame:
    """The axes of the problem, given which of the anchor's operands is A."""

    anchor: Anchor
    a: Operand
    axes: dict[Index, Axis]
    sizes: dict[Axis, Size]

    def placements(self, indices: Mapping[Index, Size], reduced: Index | None) -> Iterator[dict[Index, Axis]]:
        """Each way to lay the indices along axes of their sizes, the likeliest first."""
        names = {axis: index.name for index, axis in self.axes.items()}
        present = [axis for axis in self.sizes if axis in names]
        found = []
        for axes in itertools.permutations(present, len(indices)):
            placed = dict(zip(indices, axes, strict=True))
            fits = all(self.parts(indices[index], axis) for index, axis in placed.items())
            if fits and all(axis != Axis.K or index == reduced for index, axis in placed.items()):
                found.append(placed)
        if list(indices) == list(self.anchor.indices):
            found.sort(key=lambda placed: placed != {index: self.axes[index] for index in indices})
        yield from sorted(found, key=lambda placed: sum(names[a] != i.name for i, a in placed.items()))

    def parts(self, size: Size, axis: Axis) -> int:
        """How many interleaved copies of the axis make up `size`, or 0."""
        counts = range(1, limits.PRODUCTS.most + 1) if axis == Axis.N else [1]
        return next((count for count in counts if scaled(self.sizes[axis], count, 1) == size), 0)


def reductions_in(expr: Expr) -> list[Reduce]:
    return sorted(
        (node for node in expr.walk() if isinstance(node, Reduce)), key=lambda node: node.span.start
    )


def find_anchor(mathematics: Mathematics) -> Anchor:
    anchors, errors = [], []
    for equation in mathematics.equations:
        totals = reductions_in(equation.value)
        nested = {total.body for total in totals if isinstance(total.body, Reduce) and is_contraction(total)}
        for total in (total for total in totals if total not in nested):
            if total is not equation.value and reductions_in(total.body) and total.body not in nested:
                raise not_an_output(total)
            try:
                anchors.append(Anchor(equation, total, contraction_of(total)))
            except SpecError as error:
                errors.append(error)
    if anchors:
        return max(anchors, key=lambda anchor: anchor.merit)
    if near_miss := next((error for error in errors if error.code != "reduction-feeds"), None):
        raise near_miss
    place = errors[0].labels[0] if errors else mathematics.equations[0].value.span
    fix = "a kernel is built round a sum of products of two tensors, such as `sum(k, a[m, k] * b[n, k])`"
    raise refusal("no-product", "this kernel has no matrix product", place, fix=fix)


def frames(anchor: Anchor) -> list[Frame]:
    """A frame for each choice of A and of each operand's rows, the best first.

    The innermost index makes the best rows, but runs or a reduction may need another.
    """
    x, y = anchor.contraction.factors.operands
    last = list(anchor.indices)[-1:]  # along N, stores are widest and reductions take the fewest shuffles
    choices = []
    for of_x, of_y in itertools.product(_row_indices(x.read, y.read), _row_indices(y.read, x.read)):
        both = [_frame(anchor, x, of_x, of_y), _frame(anchor, y, of_y, of_x)]
        choices += sorted(both, key=lambda frame: [frame.axes[index] for index in last] == [Axis.M])
    return sorted(choices, key=lambda frame: not frame.a.read.tensor.sparse)


def _frame(anchor: Anchor, a: Operand, m: Index | None, n: Index | None) -> Frame:
    indices = anchor.indices
    axes, sizes = (
        {anchor.contraction.index: Axis.K},
        {Axis.M: ONE, Axis.N: ONE, Axis.K: anchor.contraction.size},
    )
    batch = [index for index in indices if index not in (m, n)]
    limits.BATCH_INDICES.check(len(batch), anchor.total.span)
    for index, axis in zip((m, n, *batch), (Axis.M, Axis.N, *BATCH_AXES), strict=False):
        if index:
            axes[index], sizes[axis] = axis, indices[index]
    return Frame(anchor, a, axes, sizes | anchor.contraction.sizes)


def _row_indices(own: Read, other: Read) -> list[Index | None]:
    """The indices that only this operand has, the innermost first. A vector has none."""
    ordered = [
        index
        for subscript in own.indices
        for _, index in sorted((goes_by_ones(subscript, each), each) for each in indices_in(subscript))
    ]
    return [index for index in dict.fromkeys(reversed(ordered)) if index not in indices_in(other)] or [None]

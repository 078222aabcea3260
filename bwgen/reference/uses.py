"""What a spec does with its tensors, which decides the values that make sense in them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from bwgen.isa.formats import Format
from bwgen.lang import Spec
from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Number, Read
from bwgen.lang.products import product_of
from bwgen.lang.terms import Group, Position, Reduce
from bwgen.reference.patterns import factors_in, is_softmax
from bwgen.signature import Tensor, extent


class Uses:
    def __init__(self, spec: Spec, dims: Mapping[str, int]) -> None:
        self.dims = dims
        self.indexes: dict[Tensor, int] = {}  # the length of the axis that its values point into
        self.slots: set[Tensor] = set()  # those of them that say where to write
        self.optional: set[Tensor] = set()  # and those whose sign is tested
        self.lengths: dict[Tensor, int] = {}  # the range of the index that it bounds
        self.ends: dict[Tensor, int] = {}  # the length of the axis that it cuts into runs
        self.summed: dict[Tensor, int] = {}  # one operand of each product, and the length of the sum
        self.factors: set[Tensor] = set()  # scales, divisors and what must be positive
        self.masks: set[Tensor] = set()
        self.zero_points: dict[Tensor, Format] = {}  # the type that it is subtracted from
        for equation in spec.mathematics.equations:
            nodes = list(equation.walk())
            sizes = {**equation.indices, **{n.index: n.size for n in nodes if isinstance(n, Reduce)}}
            self._ranges = {index: extent(size, dims) for index, size in sizes.items()}
            self._averaged = {total for node in nodes for total in _divided_by_a_dim(node)}
            self._note_subscripts(equation.tensor, equation.subscripts)
            if not equation.adds:
                self.slots |= {x.tensor for x in equation.subscripts if isinstance(x, Read)}
            for node in nodes:
                self._note(node)

    def _note(self, node: Expr) -> None:
        match node:
            case Group():
                self.ends[node.ends] = self._ranges[node.index]
            case Read():
                self._note_subscripts(node.tensor, node.indices)
            case Apply(function="log" | "log2" | "sqrt" | "rsqrt" | "/", operands=(*_, Read() as read)):
                self.factors.add(read.tensor)
            case Apply(function="!=", operands=(Read() as read, Number(value=0))):
                self.masks.add(read.tensor)
            case Apply(function=">=" | "<", operands=(Read() as read, Number(value=0))):
                self.optional.add(read.tensor)
            case Apply(function="-", operands=(Read(kind="i32") as code, Read() as read)) if (
                code.tensor.format.bits < 8
            ):
                self.zero_points[read.tensor] = code.tensor.format
            case Apply(
                function="==" | "!=",
                operands=(Position() as at, Read() as read) | (Read() as read, Position() as at),
            ):
                self._point(read.tensor, self._ranges[at.index])
            case Apply(function="<" | "<=" | ">" | ">=", operands=(Expr(kind="i32"), _)):
                self._note_bound(node)
            case Reduce():
                self._note_product(node)

    def _point(self, tensor: Tensor, length: int) -> None:
        self.indexes[tensor] = min(length, self.indexes.get(tensor, length))

    def _note_subscripts(self, tensor: Tensor, subscripts: tuple[Expr, ...]) -> None:
        for subscript, size in zip(subscripts, tensor.shape, strict=True):
            for leaf, times in _addends(subscript):
                if isinstance(leaf, Read):
                    self._point(leaf.tensor, extent(size, self.dims) // times)

    def _note_bound(self, comparison: Apply) -> None:
        leaves = [leaf for side in comparison.operands for leaf, _ in _addends(side)]
        if ranges := [self._ranges[leaf.index] for leaf in leaves if isinstance(leaf, Position)]:
            self.lengths |= {leaf.tensor: max(ranges) for leaf in leaves if isinstance(leaf, Read)}

    def _note_product(self, total: Reduce) -> None:
        product = product_of(total)
        if product is None:
            return
        operands = [side.operand for side in reversed(product.sides) if side.operand]
        self.factors |= {operand.scale.tensor for operand in operands if operand.scale}
        if operands and total not in self._averaged and not any(is_softmax(s.value) for s in product.sides):
            widest = max((operand.read.tensor for operand in operands), key=lambda tensor: tensor.format.bits)
            self.summed[widest] = math.prod(extent(size, self.dims) for size in product.summed.values())


def _addends(expr: Expr, times: int = 1, depth: int = 8) -> Iterator[tuple[Expr, int]]:
    """The terms of a short sum of integers, each with the size of its coefficient."""
    match expr:
        case Apply(function="+" | "-" | "neg") if depth:
            for operand in expr.operands:
                yield from _addends(operand, times, depth - 1)
        case Apply(function="*", operands=(Number(value=by), term) | (term, Number(value=by))) if (
            depth and by
        ):
            yield from _addends(term, times * abs(int(by)), depth - 1)
        case _:
            yield expr, times


def _divided_by_a_dim(node: Expr) -> list[Expr]:
    """The factors of `x` in `x / sqrt(D)` or `x / D`, where the spec itself keeps a sum small."""
    match node:
        case Apply(
            function="/",
            operands=(x, Cast(operand=Extent()) | Apply(function="sqrt", operands=(Cast(operand=Extent()),))),
        ):
            return factors_in(x)
    return []

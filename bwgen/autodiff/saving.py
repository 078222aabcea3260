"""Which values of the forward pass the backward pass reads from memory, and which it computes again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from math import prod

from bwgen.autodiff.algebra import Algebra
from bwgen.autodiff.values import Value, Values
from bwgen.fuse.temporaries import Scope
from bwgen.isa.formats import F32, Format
from bwgen.lang.calls import ROUNDINGS
from bwgen.lang.folding import constant
from bwgen.lang.nodes import Apply, Cast, Expr, Read
from bwgen.lang.terms import Equation, Reduce
from bwgen.signature import Size, Tensor, extent

# Storing an element and loading it again takes about as long as this many multiplications on tensor cores.
_SHALLOW = 256
_LARGEST = 16  # times all of the spec's tensors together
_SIGNED = ("*", "/", "neg", "relu", "silu", "gelu", "gelu_tanh", "tanh")
_JUMPS = ("<", "<=", ">", ">=", "==", "!=", "//", "%", "relu_grad", *ROUNDINGS)


class Saving:
    def __init__(
        self, values: Values, algebra: Algebra, tensors: Iterable[Tensor], dims: Mapping[str, int]
    ) -> None:
        self.values, self.algebra, self.dims = values, algebra, dims
        self._everything = sum(self._volume(tensor.shape) for tensor in tensors)

    def chosen(self, equations: list[Equation]) -> dict[Value, Format]:
        """What to save for these equations, and in which type."""
        roots = [root for each in equations for root in each.roots]
        needed = self._needed(roots)
        saved = [
            value
            for value in needed
            if not (value.output or self._is_recomputed(value))
            and (isinstance(value.definition, Reduce) or not self._follows(value, needed))
        ]
        recomputed = [each.definition for each in needed if not (each.output or each in saved)]
        exact = {value for root in (*roots, *recomputed) for value in self._under_jumps(root)}
        return {value: value.tensor.format if value in exact else self._format(value) for value in saved}

    def _needed(self, roots: list[Expr]) -> list[Value]:
        """Those that are read, or that are needed to compute again one which is."""
        needed = list(dict.fromkeys(value for root in roots for value in self.values.read_by(root)))
        for value in needed:
            if not value.output and self._is_recomputed(value):
                needed += [each for each in self.values.read_by(value.definition) if each not in needed]
        return sorted(needed, key=[*self.values.all.values()].index)

    def _follows(self, value: Value, needed: list[Value]) -> bool:
        """Whether a formula has all that it reads at hand anyway."""
        return all(each.output or each in needed for each in self.values.read_by(value.definition))

    def _is_recomputed(self, value: Value) -> bool:
        if value.is_scores or self._volume(value.axes.values()) > _LARGEST * self._everything:
            return True
        if not isinstance(value.definition, Reduce):
            return any(not x.output and self._is_recomputed(x) for x in self.values.read_by(value.definition))
        is_search = all(node.kind != "f32" for node in value.source.walk()) and not value.product
        return is_search or self._stays_on_chip(value)

    def _stays_on_chip(self, value: Value) -> bool:
        """A shallow product that is larger than its operands, and that the forward pass only sums over."""
        if not value.product or self._volume(value.product.summed.values()) > _SHALLOW:
            return False
        operands = {x.tensor for x in value.definition.walk() if isinstance(x, Read)}
        is_large = self._volume(value.axes.values()) > sum(self._volume(each.shape) for each in operands)
        users = list(self._users(value))
        is_alone = all(sum(bool(x.product) for x in self._inputs(user)) == 1 for user in users)
        return (
            is_large
            and is_alone
            and bool(users)
            and not any(value in self._inputs_of(x.value) for x in self.values.equations)
        )

    def _users(self, value: Value) -> Iterator[Value]:
        totals = (each for each in self.values.all.values() if isinstance(each.definition, Reduce))
        return (each for each in totals if value in self._inputs(each))

    def _inputs(self, value: Value) -> list[Value]:
        return self._inputs_of(value.definition)

    def _inputs_of(self, expr: Expr) -> list[Value]:
        """The reductions that it reads, directly or through formulas."""
        found = self.values.read_by(expr)
        for value in found:
            if not isinstance(value.definition, Reduce):
                found += [each for each in self.values.read_by(value.definition) if each not in found]
        return [value for value in found if isinstance(value.definition, Reduce)]

    def _volume(self, sizes: Iterable[Size]) -> int:
        return prod(max(extent(size, self.dims), 1) for size in sizes)

    def _format(self, value: Value) -> Format:
        """A product is saved in the type of its operands, as any layer's result is."""
        totals = [value] if isinstance(value.definition, Reduce) else self._inputs(value)
        whole = [each for each in totals if each.product and len(each.axes) == len(value.axes) > 1]
        return whole[0].format if whole and value.tensor.format is F32 else value.tensor.format

    def _under_jumps(self, root: Expr) -> Iterator[Value]:
        """The values whose rounding could choose another branch, or another number of a narrow type."""
        for node in root.walk():
            is_narrow = isinstance(node, Cast) and (node.kind == "i32" or node.format.bits <= 8)
            is_jump = isinstance(node, Apply) and node.function in _JUMPS
            if is_narrow or (
                is_jump and not (constant(node.children[-1]) == 0 and _keeps_sign(node.children[0]))
            ):
                yield from (*self.values.read_by(node), *self._inputs_of(node))

    def resolved(self, equation: Equation, stored: Mapping[Value, Read]) -> Equation:
        """With each value read from where it is stored, or else written out."""

        def rule(expr: Expr, scope: Scope) -> Expr | None:
            if not (isinstance(expr, Read) and (value := self.values.of(expr))):
                return None
            return rewrite(self.values.at(value, stored.get(value, value.definition), expr), scope)

        rewrite = self.algebra.temporaries.rewriter(rule)
        return equation.with_roots(lambda root: rewrite(root, equation.indices))


def _keeps_sign(expr: Expr) -> bool:
    """Whether rounding what it reads leaves its sign as it is."""
    reads = {node for read in expr.walk() if isinstance(read, Read) for node in read.walk()}
    return all(node in reads or getattr(node, "function", "*") in _SIGNED for node in expr.walk())

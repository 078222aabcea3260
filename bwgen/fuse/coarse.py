"""What a condition on a query and a key says of whole blocks of them, by interval arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from bwgen.fuse.attention import BLOCK
from bwgen.fuse.masks import bounds_of
from bwgen.fuse.questions import Questions
from bwgen.fuse.temporaries import Scope, quotient_of
from bwgen.isa.formats import F32
from bwgen.lang.conditions import all_of, applied
from bwgen.lang.nodes import Apply, Cast, Expr, Read
from bwgen.lang.terms import (
    Graph,
    Group,
    Index,
    Position,
    Reduce,
    affine,
    free_indices,
    outermost_reductions,
    positions_in,
)
from bwgen.signature import Size

_Ends = tuple[Expr, Expr]  # the least and the greatest value in a block
_Truth = tuple[Expr | None, Expr | None]  # whether it holds all over a block, and anywhere; None if unknown
_MIRRORED = {">": "<", ">=": "<="}
_FEWEST_BLOCKS = 4  # along the loop; with no more, looking for blocks to skip does not pay


def by_blocks(
    graph: Graph,
    questions: Questions,
    mask: Sequence[Expr],
    pair: tuple[Index, Index],
    scope: Scope,
    run: Group | None,
) -> _Truth:
    """Whether what the bounds leave of a mask holds all over a block, and whether anywhere."""
    own, looped = pair
    rest = all_of(bounds_of(graph, mask, looped, scope[looped])[2])
    if not rest or (run and own in free_indices(rest)):  # a run's tiles start at any row
        return None, None
    least = {looped: _FEWEST_BLOCKS * BLOCK, own: BLOCK // 2 * (own in free_indices(rest))}
    pays = questions.ask(lambda call: all(call.size(scope[x]) > least[x] for x in pair))
    return Coarse(graph, pair).truth(rest) if pays else (None, None)


def stated(parts: Sequence[Expr], everywhere: Expr | None, anywhere: Expr | None) -> Expr | None:
    """The same mask, which also reads the tables that its blocks are looked up in."""
    mask = all_of(parts)
    tables = [x for x in (anywhere, everywhere) if x and any(map(_is_stored, x.walk()))]
    if everywhere in tables and everywhere and mask:
        mask = all_of([mask, Graph().apply("or", everywhere, mask, span=mask.span)])
    return all_of(x for x in (anywhere if anywhere in tables else None, mask) if x)


def _is_stored(expr: Expr) -> bool:
    return isinstance(expr, Read) and expr.tensor.role == "out"


class Coarse:
    """Its results depend on the two indices only through their blocks' numbers.

    They may have reductions, for the least and the greatest element of each block of a tensor.
    """

    def __init__(self, graph: Graph, indices: tuple[Index, Index]) -> None:
        self.graph, self.indices = graph, indices
        self.truth, self._ends = cache(self._truth), cache(self._ends_of)

    def _of(self, function: str, *operands: Expr | int) -> Expr:
        return applied(self.graph, next(x.span for x in operands if isinstance(x, Expr)), function, *operands)

    def _strides(self, expr: Expr) -> Mapping[Index, int]:
        """Along each index that it follows within a block: how many neighbours have one value."""
        own = {index: quotient_of(expr, index)[0] for index in self.indices if index in positions_in(expr)}
        return {index: 1 if BLOCK % each else each for index, each in own.items() if each % BLOCK}

    def _truth(self, condition: Expr) -> _Truth:
        if outermost_reductions(condition) and getattr(condition, "function", "") not in ("and", "or", "not"):
            return None, None
        if not self._strides(condition):
            return condition, condition
        if not isinstance(condition, Apply):
            return None, None
        function, operands = condition.function, condition.operands
        if function == "not":
            return self._negated(self.truth(operands[0]))
        if function in ("and", "or"):
            truths = [self.truth(x) for x in operands]
            if function == "and":
                return self._both(*truths)
            return self._negated(self._both(*map(self._negated, truths)))
        if function in _MIRRORED:
            function, operands = _MIRRORED[function], operands[::-1]
        if not ((x := self._ends(operands[0])) and (y := self._ends(operands[1]))):
            return None, None
        if function in ("<", "<="):
            return self._compared(function, x, y)
        equal = self._both(self._compared("<=", x, y), self._compared("<=", y, x))
        return equal if function == "==" else self._negated(equal)

    def _compared(self, relation: str, x: _Ends, y: _Ends) -> _Truth:
        return self._of(relation, x[1], y[0]), self._of(relation, x[0], y[1])

    def _negated(self, truth: _Truth) -> _Truth:
        everywhere, anywhere = truth
        return anywhere and self._of("not", anywhere), everywhere and self._of("not", everywhere)

    def _both(self, x: _Truth, y: _Truth) -> _Truth:
        return x[0] and y[0] and self._of("and", x[0], y[0]), all_of(each for each in (x[1], y[1]) if each)

    def _start(self, index: Index, like: Expr) -> Expr:
        return self._of("*", self._of("//", self.graph.position(index, like.span), BLOCK), BLOCK)

    def _ends_of(self, value: Expr) -> _Ends | None:
        if not self._strides(value):
            return value, value
        if isinstance(value, Position):
            start = self._start(value.index, value)
            return start, self._of("+", start, BLOCK - 1)
        if isinstance(value, Read):
            is_plain = value.kind == "i32" and not any(isinstance(x, Group) for x in value.walk())
            return (self._extreme("min", value), self._extreme("max", value)) if is_plain else None
        if not isinstance(value, Apply | Cast) or any(x.kind == "bool" for x in value.children):
            return None
        ends = [own for child in value.children if (own := self._ends(child))]
        if len(ends) < len(value.children):
            return None
        if isinstance(value, Apply):
            return self._applied(value, ends[0], ends[-1])
        low, high = (self.graph.convert(end, "f32") for end in ends[0])
        return (low, high) if value.format is F32 else None

    def _applied(self, value: Apply, x: _Ends, y: _Ends) -> _Ends | None:
        function, of = value.function, self._of
        if function in ("+", "minimum", "maximum"):
            return of(function, x[0], y[0]), of(function, x[1], y[1])
        if function == "-":
            return of("-", x[0], y[1]), of("-", x[1], y[0])
        if function == "neg":
            return of("neg", x[1]), of("neg", x[0])
        if function == "abs" and value.kind == "i32":
            return of("maximum", of("maximum", x[0], of("neg", x[1])), 0), of(
                "maximum", x[1], of("neg", x[0])
            )
        is_scaled = function == "*" and any(
            (form := affine(each)) and not form.index for each in value.operands
        )
        if is_scaled or (function == "//" and value.kind == "i32" and y[0] is y[1]):
            ends = of(function, x[0], y[0]), of(function, x[1], y[1])
            return of("minimum", *ends), of("maximum", *ends)
        return None

    def _extreme(self, function: str, read: Read) -> Expr:
        """Past the tensor's edge a read gives 0, which only widens the interval."""
        graph, value, span = self.graph, read, read.span
        offsets = {index: (graph.fresh("n"), stride) for index, stride in self._strides(read).items()}
        places = tuple(
            (index, self._of("+", self._start(index, read), self._of("*", graph.position(own, span), stride)))
            for index, (own, stride) in offsets.items()
        )
        result = graph.substitute(value, places)
        for own, stride in reversed(offsets.values()):
            size = Size(None, BLOCK // stride)
            result = graph.add(
                Reduce(kind="i32", function=function, index=own, size=size, body=result, span=span)
            )
        return result

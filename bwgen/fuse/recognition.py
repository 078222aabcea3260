"""Which index of a sum is the query, which tensors are Q, K and V, and what must be stored for them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from bwgen.fuse.attention import ATTENTION_BATCH_AXES
from bwgen.fuse.coarse import by_blocks, stated
from bwgen.fuse.operands import as_read
from bwgen.fuse.questions import Questions
from bwgen.fuse.reshaping import at_least_one, by_owner, divisor_of
from bwgen.fuse.rows import name_of
from bwgen.fuse.scatters import Scatters
from bwgen.fuse.temporaries import Scope, inside
from bwgen.fuse.weights import Weights, scaled
from bwgen.isa.formats import BF16, E4M3, E5M2, F16, F32, I8, Format
from bwgen.lang.conditions import conjuncts
from bwgen.lang.nodes import Cast, Expr, Read
from bwgen.lang.products import MatrixProduct, Side, product_of
from bwgen.lang.terms import (
    Graph,
    Group,
    Index,
    Reduce,
    free_indices,
    outermost_reductions,
    positions_in,
)
from bwgen.signature import Size

WIDEST = {True: (576, 512), False: (256, 256)}  # under a softmax or not: the depth, and the values' columns

_STREAMED = (E4M3, E5M2, I8)  # keys and values that the kernel widens: a pass would triple their traffic
_ONE = Size(None)


@dataclass(frozen=True, eq=False, kw_only=True)
class Chain:
    """In the spec's own indices. Its formulas have no reduction in them but `product`."""

    scope: dict[Index, Size]  # the batches, the query and the column
    query: Index
    key: tuple[Index, Size]
    column: Index
    product: Reduce
    q: Read
    k: Read
    v: Read
    format: Format  # of the weights
    is_softmax: bool
    score: Expr
    factor: Expr | None
    mask: tuple[Expr, ...]
    anywhere: Expr | None  # these two are as `Attention` has them
    everywhere: Expr | None
    run: Group | None
    sharing: tuple[Index, Size] | None
    parts: Index | None = None

    @property
    def stated_mask(self) -> Expr | None:
        return stated(self.mask, self.everywhere, self.anywhere)


class Term(NamedTuple):
    weights: Weights
    values: Side
    format: Format  # that the weights are rounded to
    formula: Expr  # of the weights, as it is written


def terms_of(graph: Graph, total: Reduce) -> Iterator[Term]:
    """Each way to read a sum as weights by values."""
    product = product_of(total)
    if not product or len(product.summed) > 1 or total.kind != "f32":
        return
    for formula, values in (product.sides, product.sides[::-1]):
        if formula.format not in (BF16, F16, E4M3) or values.mask or not outermost_reductions(formula.value):
            continue
        own = Weights(graph, total)
        own.conditions = [graph.replaced(part, {}) for part in conjuncts(product.condition)]
        value = formula.value
        own.add(value.operand if isinstance(value, Cast) and value.format is formula.format else value)
        if not own.scores:  # only a softmax's weights may be rounded before they are scaled
            own.factors, own.outside = own.factors + own.outside, []
        own.outside += _factors_of(product)
        if formula.format is not E4M3 or own.scores:  # only a softmax's weights may keep more bits
            yield Term(own, values, BF16 if formula.format is E4M3 else formula.format, value)


class Recogniser:
    def __init__(self, scatters: Scatters, questions: Questions) -> None:
        self.temporaries, self.graph = scatters.temporaries, scatters.graph
        self.scatters, self.questions = scatters, questions

    def chain(self, term: Term, scope: dict[Index, Size]) -> Chain | None:
        graph, weights, total, values = self.graph, term.weights, term.weights.total, term.values
        key, (mask, score, factor) = total.index, weights.formulas()
        formulas = [score, *mask, *([factor] if factor else [])]
        varying = frozenset().union(*map(free_indices, formulas)) - {key}
        totals = dict.fromkeys(x for formula in formulas for x in outermost_reductions(formula))
        found = [(x, p) for x in totals if key in free_indices(x) and (p := product_of(x))]
        columns = [*(free_indices(values.value) - varying - {key})]
        if len(found) != 1 or len(columns) != 1:
            return None
        (inner, product), (column,) = found[0], columns
        q, k = sorted(product.sides, key=lambda side: key in free_indices(side.value))
        queries = positions_in(q.value) - positions_in(k.value) - positions_in(values.value)
        is_plain = len(product.summed) == 1 and not (product.condition or q.mask or k.mask)
        if not (
            (formats := _formats(q, k))
            and (queries or weights.scores)
            and len(varying) - bool(queries) <= len(ATTENTION_BATCH_AXES)
            and (is_plain and key not in free_indices(q.value) and inner in {*score.walk()})
            and self._fits(inner.size, scope[column], bool(weights.scores), varying - free_indices(inner))
        ):
            return None
        query = self._query(sorted(queries), mask, scope) if queries else graph.fresh("i")
        axes = {index: size for index, size in scope.items() if index in varying}
        axes |= {query: scope.get(query, _ONE), column: scope[column]}
        within = {**axes, key: total.size}
        mask = [bound for part in mask for bound in self.scatters.in_run(part, key, within)]
        groups = (
            x for root in (*formulas, k.value, values.value) for x in root.walk() if isinstance(x, Group)
        )
        run = next((group for group in groups if group.index == query), None)
        reads = (
            self._operand(q, formats[0], inside(within, inner), inner.index, run, ()),
            self._operand(k, formats[1], inside(within, inner), inner.index, run, _STREAMED),
            self._operand(values, term.format, within, column, run, _STREAMED),
        )
        if any(query in positions_in(read) for read in reads[1:]):
            return None
        factors = (graph.convert(read, "f32") for read in reads[:2])
        bare = graph.add(replace(inner, kind="f32", body=graph.apply("*", *factors, span=inner.span)))
        whole = scaled(graph, bare, _factors_of(product))
        own = graph.replaced(inner, {})
        products = {own: graph.convert(whole, own.kind), graph.convert(own, "f32"): whole}

        def settled(expr: Expr) -> Expr:
            return self._settled(graph.replaced(graph.replaced(expr, {}), products), within, run, bare)

        mask = [*map(settled, mask)]
        coarse = by_blocks(graph, self.questions, mask, (query, key), within, run)
        everywhere, anywhere = (x and settled(x) for x in coarse)
        batches = (index for index in axes if index not in (query, column))
        shares = (self._sharing(index, axes[index], reads[1:]) for index in batches)
        return Chain(
            scope=axes,
            query=query,
            key=(key, total.size),
            column=column,
            product=bare,
            q=reads[0],
            k=reads[1],
            v=reads[2],
            format=term.format,
            is_softmax=bool(weights.scores),
            score=settled(score),
            factor=factor and settled(factor),
            mask=tuple(mask),
            anywhere=anywhere,
            everywhere=everywhere,
            run=run,
            sharing=None if run else next(filter(None, shares), None),
        )

    def _fits(self, depth: Size, width: Size, is_softmax: bool, repeats: frozenset[Index]) -> bool:
        """A product that is repeated along some indices must not cost more than the second one."""
        deepest, widest = WIDEST[is_softmax]
        return self.questions.ask(
            lambda call: (
                call.size(depth) <= (call.size(width) if repeats else deepest) and call.size(width) <= widest
            )
        )

    def _query(self, indices: list[Index], mask: list[Expr], scope: Scope) -> Index:
        """Of the indices that share every key: one that the mask follows, or else the longest."""
        masked = [index for index in indices if any(index in free_indices(part) for part in mask)]
        best, *others = masked or indices
        for other in others:
            best = other if self._is_longer(scope[other], scope[best]) else best
        return best

    def _is_longer(self, first: Size, second: Size) -> bool:
        return self.questions.ask(lambda call: call.size(first) > call.size(second))

    def _operand(
        self,
        side: Side,
        format: Format,
        scope: Scope,
        last: Index,
        run: Group | None,
        narrow: Sequence[Format],
    ) -> Read:
        value = side.value
        value = value.operand if isinstance(value, Cast) and value.format is format else value
        is_widened = isinstance(value, Cast) and value.format is F32
        read = value.children[0] if is_widened else value
        if isinstance(read, Read) and read.tensor.format in (format, *narrow) and not read.tensor.sparse:
            return cast(Read, self._settled(read, scope, run))
        value, own, back = by_owner(self.graph, value, scope)
        axes = as_read(value, {index: own[index] for index in sorted(own, key=lambda index: index == last)})
        reason = "It is an operand of attention, and the tensor cores multiply what is stored."
        read = self.temporaries.store(value, axes, "operand", reason, format, whole=True, like=side.value)
        return cast(Read, self._settled(self.graph.substitute(read, back), scope, run))

    def _settled(self, expr: Expr, scope: Scope, run: Group | None, product: Expr | None = None) -> Expr:
        """With its other reductions stored, and every `group` but that of the tile's own run."""

        def stored(node: Expr, within: Scope) -> Expr | None:
            is_own = isinstance(node, Group) and run and (node.index, node.ends) == (run.index, run.ends)
            if node is product or is_own:
                return node
            if not isinstance(node, Reduce | Group):
                return None
            name = name_of(node) if isinstance(node, Reduce) else "runs"
            return self.temporaries.store(node, within, name, "Attention needs it for each tile of scores.")

        return self.temporaries.rewriter(stored)(expr, scope)

    def _sharing(self, index: Index, size: Size, reads: Sequence[Read]) -> tuple[Index, Size] | None:
        """How many neighbours along an index read the same keys and values, if that is several."""
        subscripts = (x for read in reads for x in read.indices if index in free_indices(x))
        uses = {divisor_of(x, index) for x in subscripts}
        divisor = uses.pop() if uses else size
        if uses or not divisor:
            return None
        return index, at_least_one(divisor)


def _factors_of(product: MatrixProduct) -> list[tuple[str, Expr]]:
    return [*(("*", x) for x in product.multipliers), *(("/", x) for x in product.divisors)]


def _formats(q: Side, k: Side) -> tuple[Format, Format] | None:
    """In which the tensor cores take them. A narrow one is widened to the other's."""
    is_scaled = [bool(side.operand and side.operand.scale) for side in (q, k)]
    if {q.format, k.format} <= {E4M3, E5M2}:
        return None if any(is_scaled) else (q.format, k.format)
    if q.format is k.format is I8:  # whose sums are exact in f32, at any depth that fits
        return None if any(is_scaled) else (BF16, BF16)
    wide, other = sorted((q, k), key=lambda side: -side.format.bits)
    is_plain = not is_scaled[wide is k]
    fits = wide.format in (BF16, F16) and is_plain and (other.format is wide.format or other.format.bits <= 8)
    return (wide.format, wide.format) if fits else None

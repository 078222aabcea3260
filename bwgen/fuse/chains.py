"""Finds each product that feeds a second one through a formula, and gives both to one attention pass.

What such a pass computes is a temporary that the spec then reads, so the equations round it join the pass, or
not, as they would any other.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from bwgen.fuse.attention import Kind
from bwgen.fuse.problem import BATCH_AXES
from bwgen.fuse.questions import Questions, volume
from bwgen.fuse.rows import name_of
from bwgen.fuse.scatters import Scatters
from bwgen.fuse.temporaries import Scope, Temporaries, inside, own_scope
from bwgen.fuse.weights import Weights, scaled, unmasked
from bwgen.isa.formats import BF16, E4M3, E5M2, F16, I8, Format
from bwgen.lang.conditions import all_of, conjuncts, stretch_of
from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Read
from bwgen.lang.products import Side, product_of
from bwgen.lang.reductions import reduction, softmax
from bwgen.lang.terms import (
    Equation,
    Group,
    Index,
    Reduce,
    affine,
    free_indices,
    outermost_reductions,
    positions_in,
)
from bwgen.signature import Call, Compound, Size, Tensor

_WIDEST = {True: (576, 512), False: (256, 256)}  # under a softmax or not: the depth, and the values' columns
_BLOCK = 128  # rows of a tile, and keys that a part starts at a multiple of
_FEWEST_KEYS = 256  # of a part
_WAVES, _LIGHT = (
    4,
    128,
)  # of uneven parts; and their keys for each row, at which results add 3% to the traffic
_PARTS = (64, 32, 16, 8, 4, 2)
_ONE = Size(None)


@dataclass(frozen=True, eq=False)
class Chain:
    """In the spec's own indices. `score`, `factor` and `mask` have no reduction in them but `product`."""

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
    run: Group | None
    sharing: tuple[Index, Size] | None
    parts: Index | None = None


class Chains:
    def __init__(self, temporaries: Temporaries, scatters: Scatters, questions: Questions) -> None:
        self.temporaries, self.graph, self.scatters = temporaries, temporaries.graph, scatters
        self.questions = questions
        self.results: dict[Tensor, tuple[Chain, Kind]] = {}  # the temporaries that the passes write
        self._found: dict[tuple[object, ...], tuple[Expr, tuple[Index, ...]] | None] = {}
        self._rewrite = temporaries.rewriter(self._rule)

    def find(self, equations: Iterable[Equation]) -> None:
        """Ahead of any rewriting, since one equation may need the logsumexp of another's softmax."""
        pending = [(root, each.indices) for each in equations for root in each.roots]
        for expr, scope in pending:
            for total in outermost_reductions(expr):
                if (key := self._key(total, scope)) not in self._found:
                    self._found[key] = None
                    self._register(total, own_scope(total, scope))
                    pending.append((total.body, inside(scope, total)))

    def rewritten(self, equation: Equation) -> Equation:
        if equation.tensor in self.results or not any(self._found.values()):
            return equation
        return equation.with_roots(lambda root: self._rewrite(root, equation.indices))

    def _key(self, total: Expr, scope: Scope) -> tuple[object, ...]:
        pattern, free = self.temporaries.patterns.of(total)
        return pattern, *(scope[index] for index in free)

    def _value(self, total: Reduce, scope: Scope) -> Expr | None:
        if not (found := self._found.get(self._key(total, scope))):
            return None
        value, free = found
        own = (
            self.graph.position(index, total.span) for index in self.temporaries.patterns.of(total).indices
        )
        return self.graph.substitute(value, tuple(zip(free, own, strict=True)))

    def _rule(self, expr: Expr, scope: Scope) -> Expr | None:
        if not isinstance(expr, Reduce):
            return None
        if value := self._value(expr, scope):
            return self._rewrite(value, scope)
        if expr.function == "sum" and isinstance(expr.body, Apply) and expr.body.function == "exp":
            scores, shift = Weights(expr.index).shifted(expr.body.operands[0])
            if lse := self._value(replace(expr, function="logsumexp", body=scores), scope):
                return self._rewrite(self._exp(lse, shift), scope)
        return None

    def _exp(self, exponent: Expr, shift: Expr | None) -> Expr:
        shifted = self.graph.apply("-", exponent, shift, span=exponent.span) if shift else exponent
        return self.graph.apply("exp", shifted, span=exponent.span)

    def _register(self, total: Reduce, scope: dict[Index, Size]) -> None:
        product = product_of(total)
        if not product or len(product.summed) > 1 or total.kind != "f32":
            return
        for formula, values in (product.sides, product.sides[::-1]):
            if formula.format not in (BF16, F16) or values.mask or not outermost_reductions(formula.value):
                continue
            weights, value = Weights(total.index), formula.value
            weights.add(value.operand if isinstance(value, Cast) else value, self.graph)
            weights.conditions += conjuncts(product.condition)
            weights.outside += [
                *(("*", x) for x in product.multipliers),
                *(("/", x) for x in product.divisors),
            ]
            if chain := self._chain(total, scope, weights, values, formula.format):
                self._note(total, scope, weights, self._results(chain, total))
                return

    def _note(self, total: Reduce, scope: Scope, weights: Weights, results: dict[Kind, Expr]) -> None:
        """What stands for the sum, and for the reductions of its scores."""
        patterns, value = self.temporaries.patterns, results[Kind.VALUES]
        if weights.scores:
            plain = softmax(self.graph, total.index, total.size, weights.scores, total.span)
            if patterns.of(plain) != patterns.of(self._exp(weights.scores, weights.shift)):
                value = scaled(self.graph, value, [("*", self._exp(results[Kind.LSE], weights.shift))])
            for function, kind in (("logsumexp", Kind.LSE), ("max", Kind.PEAK)):
                own = replace(total, function=function, body=weights.scores)
                self._found[self._key(own, scope)] = results[kind], patterns.of(own).indices
        self._found[self._key(total, scope)] = (
            scaled(self.graph, value, weights.outside),
            patterns.of(total).indices,
        )

    def _chain(
        self, total: Reduce, scope: dict[Index, Size], weights: Weights, values: Side, format: Format
    ) -> Chain | None:
        graph, key, one = self.graph, total.index, self.graph.number(1.0, total.span)
        factor = (
            scaled(graph, graph.convert(weights.factors[0][1], "f32"), weights.factors[1:])
            if weights.factors
            else None
        )
        if weights.scores:
            mask, score = unmasked(graph, weights.scores)
            factor = graph.masked(all_of(weights.conditions), factor or one) if weights.conditions else factor
        else:
            mask, score, factor = weights.conditions, factor or one, None
        formulas = [score, *mask, *([factor] if factor else [])]
        varying = frozenset().union(*map(free_indices, formulas)) - {key}
        totals = dict.fromkeys(x for formula in formulas for x in outermost_reductions(formula))
        found = [(x, p) for x in totals if key in free_indices(x) and (p := product_of(x))]
        columns = [*(free_indices(values.value) - varying - {key})]
        if len(found) != 1 or len(columns) != 1 or len(varying) > len(BATCH_AXES) + 1:
            return None
        (inner, product), (column,) = found[0], columns
        q, k = sorted(product.sides, key=lambda side: key in free_indices(side.value))
        queries = positions_in(q.value) - positions_in(k.value) - positions_in(values.value)
        formats = _formats(q, k)
        if (
            not (queries and formats and free_indices(inner) == varying | {key} and inner in {*score.walk()})
            or (
                len(product.summed) > 1
                or product.condition
                or q.mask
                or k.mask
                or key in free_indices(q.value)
            )
            or not self._fits(inner.size, scope[column], bool(weights.scores))
        ):
            return None
        within = {**scope, key: total.size}
        query = self._query(sorted(queries), mask, scope)
        mask = [bound for part in mask for bound in self.scatters.in_run(part, key, within)]
        groups = (
            x for root in (*formulas, k.value, values.value) for x in root.walk() if isinstance(x, Group)
        )
        run = next((group for group in groups if group.index == query), None)
        reads = [
            self._operand(side, own, inside(within, inner), run, is_streamed=side is k)
            for side, own in zip((q, k), formats, strict=True)
        ]
        bare = graph.add(replace(inner, body=graph.apply("*", *reads, span=inner.span)))
        others = [*(("*", x) for x in product.multipliers), *(("/", x) for x in product.divisors)]

        def settled(expr: Expr) -> Expr:
            return self._settled(
                graph.replaced(expr, {inner: scaled(graph, bare, others)}), within, run, bare
            )

        v = self._operand(values, format, within, run, is_streamed=True)
        if any(query in positions_in(read) for read in (reads[1], v)):
            return None
        axes = {index: size for index, size in scope.items() if index in varying} | {column: scope[column]}
        shares = (
            _sharing(index, axes[index], (reads[1], v)) for index in axes if index not in (query, column)
        )
        return Chain(
            *(
                axes,
                query,
                (key, total.size),
                column,
                bare,
                reads[0],
                reads[1],
                v,
                format,
                bool(weights.scores),
            ),
            *(settled(score), factor and settled(factor), tuple(map(settled, mask))),
            *(run, None if run else next(filter(None, shares), None)),
        )

    def _fits(self, depth: Size, width: Size, is_softmax: bool) -> bool:
        deepest, widest = _WIDEST[is_softmax]
        return self.questions.ask(lambda call: call.size(depth) <= deepest and call.size(width) <= widest)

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
        self, side: Side, format: Format, scope: Scope, run: Group | None, is_streamed: bool
    ) -> Read:
        """The kernel itself widens 8-bit keys and values, since a pass would triple their traffic."""
        operand, value = side.operand, side.value
        is_taken = side.format is format or (is_streamed and side.format in (E4M3, E5M2, I8))
        if operand and not operand.scale and is_taken and not operand.read.tensor.sparse:
            read = self._settled(operand.read, scope, run)
            assert isinstance(read, Read)
            return read
        value = value.operand if isinstance(value, Cast) and value.format is format else value
        reason = "It is an operand of attention, and the tensor cores multiply what is stored."
        return self.temporaries.store(value, scope, "operand", reason, format, whole=True, like=side.value)

    def _settled(self, expr: Expr, scope: Scope, run: Group | None, product: Expr | None = None) -> Expr:
        """With its other reductions stored, and every `group` but that of the tile's own run."""

        def stored(node: Expr, within: Scope) -> Expr | None:
            if node is product or (
                isinstance(node, Group) and run and (node.index, node.ends) == (run.index, run.ends)
            ):
                return node
            if not isinstance(node, Reduce | Group):
                return None
            name = name_of(node) if isinstance(node, Reduce) else "runs"
            return self.temporaries.store(node, within, name, "Attention needs it for each tile of scores.")

        return self.temporaries.rewriter(stored)(expr, scope)

    def _results(self, chain: Chain, total: Reduce) -> dict[Kind, Expr]:
        """Reads of what the pass stores. If it shares out the keys, the parts' results merged in order."""
        graph, span, count = self.graph, total.span, self._parts(chain)
        if count == 1:
            return self._stored(chain, total)
        part, size = graph.fresh("part"), Size(None, count)
        mask = (*chain.mask, *self._part_bounds(chain, graph.position(part, span), count))
        own = self._stored(replace(chain, scope={part: size, **chain.scope}, mask=mask, parts=part), total)
        terms = {Kind.VALUES: ("sum", own[Kind.VALUES])}
        if chain.is_softmax:
            weighted = scaled(
                graph, softmax(graph, part, size, own[Kind.LSE], span), [("*", own[Kind.VALUES])]
            )
            terms = {
                Kind.VALUES: ("sum", weighted),
                Kind.LSE: ("logsumexp", own[Kind.LSE]),
                Kind.PEAK: ("max", own[Kind.PEAK]),
            }
        return {
            kind: reduction(graph, function, part, size, x, span) for kind, (function, x) in terms.items()
        }

    def _parts(self, chain: Chain) -> int:
        """Enough to fill the GPU once. More even out lengths that only it knows, if they cost little."""
        if chain.run or len(chain.scope) > len(BATCH_AXES) + 1:
            return 1
        shared = chain.sharing or (None, _ONE)
        batches = {i: size for i, size in chain.scope.items() if i not in (chain.query, chain.column)}
        reads = (x for part in chain.mask for x in part.walk() if isinstance(x, Read))
        uneven = [batches[index] for index in batches.keys() & {i for x in reads for i in free_indices(x)}]

        def best(call: Call) -> int:
            heads, keys = volume(call, [shared[1]]), call.size(chain.key[1])
            rows = volume(call, [chain.scope[chain.query]]) * heads
            height = _BLOCK // 2 if call.size(chain.scope[chain.column]) > _WIDEST[False][1] else _BLOCK
            tiles = max(volume(call, batches.values()) // heads, 1) * -(-rows // height)
            room = min(call.sms // tiles, keys // _FEWEST_KEYS)
            if volume(call, uneven) > 1:
                room = max(
                    room, min(_WAVES * call.sms // tiles, keys // _FEWEST_KEYS, keys // (_LIGHT * rows))
                )
            return next((count for count in _PARTS if count <= room), 1)

        def is_best(count: int) -> bool:
            return self.questions.ask(lambda call: best(call) == count)

        return next(filter(is_best, (1, *_PARTS)))

    def _part_bounds(self, chain: Chain, part: Expr, count: int) -> list[Expr]:
        """Equal shares of the keys from the first query's first to the last query's last."""
        graph, span, (key, size) = self.graph, part.span, chain.key

        def of(function: str, *operands: Expr | int) -> Expr:
            values = [graph.number(x, span) if isinstance(x, int) else x for x in operands]
            return graph.apply(
                function, *values, kind="bool" if function in ("<", "<=", "==") else None, span=span
            )

        first, end, _ = stretch_of(all_of(chain.mask), key)
        keys, last = graph.extent(size, span), of("-", graph.extent(chain.scope[chain.query], span), 1)
        first = first and graph.substitute(first, ((chain.query, graph.number(0, span)),))
        start = (
            of("*", of("//", of("minimum", of("maximum", first, 0), keys), _BLOCK), _BLOCK) if first else 0
        )
        stop = (
            of("maximum", of("minimum", graph.substitute(end, ((chain.query, last),)), keys), start)
            if end
            else keys
        )
        share = of("*", of("+", of("//", of("-", of("-", stop, start), 1), _BLOCK * count), 1), _BLOCK)
        begins, place = of("+", start, of("*", part, share)), graph.position(key, span)
        return [
            of("<=", of("where", of("==", part, 0), 0, begins), place),
            of("<", place, of("where", of("==", part, count - 1), keys, of("+", begins, share))),
        ]

    def _stored(self, chain: Chain, total: Reduce) -> dict[Kind, Expr]:
        graph, span, (key, size), mask = self.graph, total.span, chain.key, all_of(chain.mask)
        values, weights = {}, graph.masked(mask, chain.score)
        if chain.is_softmax:
            lowest = graph.number(-math.inf, span)
            scores = graph.apply("where", mask, chain.score, lowest, span=span) if mask else chain.score
            weights = scaled(
                graph, softmax(graph, key, size, scores, span), [("*", chain.factor)] if chain.factor else []
            )
            values = {
                kind: graph.add(replace(total, function=function, body=scores))
                for kind, function in ((Kind.LSE, "logsumexp"), (Kind.PEAK, "max"))
            }
        values[Kind.VALUES] = graph.add(replace(total, body=scaled(graph, weights, [("*", chain.v)])))
        reason = "Each part of the keys has a result of its own, which are merged in a fixed order."
        reason = reason if chain.parts else "What uses it needs more than one tile of attention."
        names = {Kind.VALUES: "attended", Kind.LSE: "lse", Kind.PEAK: "peaks"}
        reads = {
            kind: self.temporaries.store(x, chain.scope, names[kind], reason, whole=True)
            for kind, x in values.items()
        }
        for kind, read in reads.items():
            self.results.setdefault(read.tensor, (chain, kind))
        return dict(reads)


def _formats(q: Side, k: Side) -> tuple[Format, Format] | None:
    """In which the tensor cores take them. A narrow one is widened to the other's."""
    if {q.format, k.format} <= {E4M3, E5M2}:
        is_scaled = any(side.operand and side.operand.scale for side in (q, k))
        return None if is_scaled else (q.format, k.format)
    wide, other = sorted((q, k), key=lambda side: -side.format.bits)
    is_plain = not (wide.operand and wide.operand.scale)
    fits = wide.format in (BF16, F16) and is_plain and (other.format is wide.format or other.format.bits <= 8)
    return (wide.format, wide.format) if fits else None


def _sharing(index: Index, size: Size, reads: tuple[Read, Read]) -> tuple[Index, Size] | None:
    """How many neighbours along an index read the same keys and values, if that is several."""
    uses = {
        divisor_of(subscript, index)
        for read in reads
        for subscript in read.indices
        if index in free_indices(subscript)
    }
    divisor = uses.pop() if uses else size
    return (
        (index, Size(Compound("+", Size(Compound("-", divisor, _ONE)), _ONE)))
        if divisor and not uses
        else None
    )


def divisor_of(subscript: Expr, index: Index) -> Size | None:
    if not (isinstance(subscript, Apply) and subscript.function == "//"):
        return None
    own = affine(subscript.operands[0])
    return (
        _size(subscript.operands[1])
        if own and (own.index, own.times, own.plus, own.over) == (index, 1, 0, 1)
        else None
    )


def _size(expr: Expr) -> Size | None:
    """A number, a dim, or a quotient of those."""
    if isinstance(expr, Extent):
        return expr.size
    if (form := affine(expr)) and form.index is None:
        return Size(None, form.plus) if form.plus > 1 else None
    if isinstance(expr, Apply) and expr.function == "//" and all(sizes := [_size(x) for x in expr.operands]):
        whole, part = (size for size in sizes if size)
        above = Size(Compound("/", Size(Compound("+", whole, _ONE)), part))  # as a size's `/` rounds up
        return Size(Compound("-", above, _ONE))
    return None

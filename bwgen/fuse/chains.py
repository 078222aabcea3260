"""Finds each product that feeds a second one through a formula, and gives both to one attention pass.

What such a pass computes is a temporary that the spec then reads, so the equations round it join the pass, or
not, as they would any other.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

from bwgen.fuse.attention import ATTENTION_BATCH_AXES, FEW_KEYS, FEW_ROWS, Kind
from bwgen.fuse.masks import bounds_of, is_positive
from bwgen.fuse.questions import Questions, volume
from bwgen.fuse.recognition import WIDEST, Chain, Recogniser, Term, terms_of
from bwgen.fuse.reshaping import Reshaped, concatenated, remainders, split
from bwgen.fuse.scatters import Scatters
from bwgen.fuse.slow_paths import SlowPaths
from bwgen.fuse.temporaries import Scope, inside, own_scope
from bwgen.fuse.weights import Scaling, Weights, gains_of, masked_scores, scaled
from bwgen.isa.targets import Target
from bwgen.lang.conditions import all_of, applied, stretch_of
from bwgen.lang.folding import constant
from bwgen.lang.nodes import Apply, Cast, Expr, Read
from bwgen.lang.products import product_of
from bwgen.lang.reductions import reduction, softmax
from bwgen.lang.terms import Equation, Index, Reduce, free_indices, outermost_reductions
from bwgen.signature import Call, Size, Tensor

_BLOCK = 128  # rows of a tile, and keys that a part starts at a multiple of
_FEWEST_KEYS = 256  # of a part
_WAVES = 8  # of uneven parts
_LIGHT = 128  # a part's keys for each row, at which its results add 3% to the traffic
_FEWEST_MERGED = 4
_MANY_WEIGHTS = 1 << 24
_PARTS = (64, 32, 16, 8, 4, 2)
_ONE = Size(None)
_Key = tuple[object, ...]  # a pattern, and the sizes of its indices


class Chains:
    def __init__(self, scatters: Scatters, questions: Questions, slow: SlowPaths, target: Target) -> None:
        self.temporaries, self.graph, self.questions = scatters.temporaries, scatters.graph, questions
        self.recogniser, self.slow, self.target = Recogniser(scatters, questions), slow, target
        self.results: dict[Tensor, tuple[Chain, Kind]] = {}  # the temporaries that the passes write
        self._found: dict[_Key, tuple[Expr, tuple[Index, ...]]] = {}  # a reduction's value, and its indices
        self._normalised: set[_Key] = set()  # the scores of which the spec takes any statistic
        self._shared: set[int] = set()  # the patterns of the casts that several products take

    def find(self, equations: Iterable[Equation]) -> None:
        """Ahead of any rewriting, since one equation may need the logsumexp of another's softmax."""
        totals: dict[_Key, tuple[Reduce, Scope]] = {}

        def visit(expr: Expr, scope: Scope) -> None:
            for total in outermost_reductions(expr):
                if (key := self.temporaries.key(total, scope)) not in totals:
                    visit(total.body, inside(scope, total))
                    totals[key] = total, own_scope(total, scope)

        for equation in equations:
            for root in equation.roots:
                visit(root, equation.indices)
        statistics = ((self._statistic(total), scope) for total, scope in totals.values())
        self._normalised = {
            self.temporaries.key(self._lse(each), scope) for each, scope in statistics if each
        }
        sides = (side for total, _ in totals.values() if (p := product_of(total)) for side in p.sides)
        casts = Counter(
            self.temporaries.patterns.of(x.value).pattern for x in sides if isinstance(x.value, Cast)
        )
        self._shared = {pattern for pattern, count in casts.items() if count > 1}
        for total, scope in totals.values():
            self._register(total, scope)

    def value(self, expr: Expr, scope: Scope) -> Expr | None:
        """What stands for a reduction that a pass computes: its sum, or any statistic of its scores."""
        if not (self._found and isinstance(expr, Reduce)):
            return None
        if (value := self._value(expr, scope)) or not (weights := self._statistic(expr)):
            return value
        if expr.function == "max":
            peak, gains = self._peak(weights)
            return (value := self._value(peak, scope)) and scaled(self.graph, value, gains)
        lse = self._value(self._lse(weights), scope)
        if lse and expr.function == "sum":
            return scaled(self.graph, self._exp(lse, weights.shift), weights.outside)
        return lse

    def _value(self, total: Reduce, scope: Scope) -> Expr | None:
        if not (found := self._found.get(self.temporaries.key(total, scope))):
            return None
        value, free = found
        own = (
            self.graph.position(index, total.span) for index in self.temporaries.patterns.of(total).indices
        )
        return self.graph.substitute(value, tuple(zip(free, own, strict=True)))

    def _statistic(self, total: Reduce) -> Weights | None:
        """The scores of which it is the greatest, the logsumexp, or the sum of the exponentials."""
        weights = Weights(self.graph, total)
        if total.kind != "f32" or not any(map(weights.varies, outermost_reductions(total.body))):
            return None
        if total.function == "sum":
            weights.add(total.body)
        elif total.function in ("max", "logsumexp"):
            weights.set_scores(total.body)
        return weights.masking() if weights.scores and not weights.factors else None

    def _lse(self, weights: Weights) -> Reduce:
        return replace(weights.total, function="logsumexp", body=weights.masked_scores)

    def _peak(self, weights: Weights) -> tuple[Reduce, Scaling]:
        """The greatest score without its positive factors, and those."""
        assert weights.scores
        scores, gains = gains_of(weights.scores, weights.total.index)
        positive = [gain for gain in gains if is_positive(gain[1])]
        scores = scaled(self.graph, scores, [gain for gain in gains if gain not in positive])
        return replace(self._lse(replace(weights, scores=scores)), function="max"), positive

    def _exp(self, exponent: Expr, shift: Expr | None) -> Expr:
        shifted = self.graph.apply("-", exponent, shift, span=exponent.span) if shift else exponent
        return self.graph.apply("exp", shifted, span=exponent.span)

    def _register(self, total: Reduce, scope: Scope) -> None:
        inner = (x for x in outermost_reductions(total.body) if total.index in free_indices(x))
        if any(self._value(x, inside(scope, total)) for x in inner):
            return  # its first product is the second of another chain
        for number, term in enumerate(terms_of(self.graph, total)):
            weights = term.weights
            if not weights.scores and self.temporaries.patterns.of(term.formula).pattern in self._shared:
                continue  # it is stored for the others anyway
            masks = (
                bool(weights.scores)
                and self.temporaries.key(self._lse(weights), scope) not in self._normalised
            )
            for form in self._forms(term, scope):
                terms = [term] if form.total is total else [*terms_of(self.graph, form.total)][number:]
                own = terms and (terms[0]._replace(weights=terms[0].weights.masking()) if masks else terms[0])
                if own and (chain := self.recogniser.chain(own, form.scope)):
                    results = self._results(chain, form.total)
                    results = {kind: self.graph.substitute(x, form.back) for kind, x in results.items()}
                    return self._note(weights.masking() if masks else weights, scope, results)
        if self._stores_many_weights(total, scope):
            self.slow.scores(total.span)

    def _stores_many_weights(self, total: Reduce, scope: Scope) -> bool:
        """Whether it weighs values no wider than a head's by a large softmax of products."""
        product = product_of(total)
        for side in product.sides if product else ():
            weights, own = Weights(self.graph, total), free_indices(side.value)
            weights.add(side.value.operand if isinstance(side.value, Cast) else side.value)
            if weights.scores and any(map(product_of, outermost_reductions(weights.scores))):
                pairs = [total.size, *(size for index, size in scope.items() if index in own)]
                columns = [size for index, size in scope.items() if index not in own]
                return self.questions.ask(
                    lambda call, pairs=pairs, columns=columns: (  # type: ignore[misc]
                        volume(call, pairs) >= _MANY_WEIGHTS and volume(call, columns) <= WIDEST[False][1]
                    )
                )
        return False

    def _forms(self, term: Term, scope: Scope) -> Iterator[Reshaped]:
        """An index is split if it has the columns, or if that lets few queries share their keys' tile."""
        graph, total = self.graph, term.weights.total
        total = cast(Reduce, concatenated(graph, total, total.index))
        remainder = next(iter(remainders(term.values.value, scope)), None)
        apart = remainder and split(graph, total, scope, remainder)
        rows = [size for index, size in scope.items() if index not in free_indices(term.values.value)]
        is_short = apart and self.questions.ask(lambda call: volume(call, rows) < _BLOCK)
        forms = [Reshaped(total, dict(scope)), *([apart] if apart else [])]
        return reversed(forms) if is_short else iter(forms)

    def _note(self, weights: Weights, scope: Scope, results: dict[Kind, Expr]) -> None:
        """What stands for the sum, and for the statistics of its scores."""
        graph, value, values = self.graph, results[Kind.VALUES], {}
        if weights.scores:
            if not self._is_softmax(weights, scope):
                value = scaled(graph, value, [("*", self._exp(results[Kind.LSE], weights.shift))])
            peak, gains = self._peak(weights)
            undone = [("/" if function == "*" else "*", gain) for function, gain in gains]
            values = {self._lse(weights): results[Kind.LSE], peak: scaled(graph, results[Kind.PEAK], undone)}
        for total, own in {**values, weights.total: scaled(graph, value, weights.outside)}.items():
            if free_indices(own) <= free_indices(total):
                self._found[self.temporaries.key(total, scope)] = (
                    own,
                    self.temporaries.patterns.of(total).indices,
                )

    def _is_softmax(self, weights: Weights, scope: Scope) -> bool:
        """Whether the shift is that of `softmax`, so that the weights sum to 1."""
        match weights.shift:
            case Apply(function="where", operands=(Apply(function="==") as test, zero, Reduce() as lse)):
                own = lse.function == "logsumexp" and self._statistic(lse)
                is_guard = test.operands[0] is lse and (constant(test.operands[1]), constant(zero)) == (
                    -math.inf,
                    0,
                )
                return bool(
                    own
                    and is_guard
                    and self.temporaries.key(self._lse(own), scope)
                    == self.temporaries.key(self._lse(weights), scope)
                )
        return False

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
        if chain.run or len(chain.scope) > len(ATTENTION_BATCH_AXES) + 1:
            return 1
        shared = chain.sharing or (None, _ONE)
        batches = {i: size for i, size in chain.scope.items() if i not in (chain.query, chain.column)}
        reads = (x for part in chain.mask for x in part.walk() if isinstance(x, Read))
        uneven = [batches[index] for index in batches.keys() & {i for x in reads for i in free_indices(x)}]

        is_bounded = not bounds_of(self.graph, chain.mask, *chain.key)[2]

        def best(call: Call) -> int:
            heads, keys = volume(call, [shared[1]]), call.size(chain.key[1])
            rows = volume(call, [chain.scope[chain.query]]) * heads
            height = _BLOCK // 2 if call.size(chain.scope[chain.column]) > WIDEST[False][1] else _BLOCK
            tiles = max(volume(call, batches.values()) // heads, 1) * -(-rows // height)
            room = min(call.sms // tiles, keys // _FEWEST_KEYS)
            is_cut = is_bounded and not self.target.has_tmem and rows <= FEW_ROWS and keys > FEW_KEYS
            if volume(call, uneven) > 1 and is_cut:  # the kernel merges a few parts sooner than a pass does
                room = room if room >= _FEWEST_MERGED else 1
            elif volume(call, uneven) > 1:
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

        of = partial(applied, graph, span)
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
        graph, span, (key, size), mask = self.graph, total.span, chain.key, chain.stated_mask
        values, weights = {}, graph.masked(mask, chain.score)
        if chain.is_softmax:
            scores = masked_scores(graph, mask, chain.score)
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

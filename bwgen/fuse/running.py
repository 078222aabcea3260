"""A running sum, maximum or minimum by blocks, so that each value takes a few terms and not all before it."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from bwgen.fuse.questions import Questions, volume
from bwgen.fuse.temporaries import Scope, Temporaries, own_scope
from bwgen.lang.conditions import applied, guarded, stretch_of
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.terms import Index, Reduce, free_indices, outermost_reductions, scaled
from bwgen.signature import Call, Compound, Size

_JOINS = {"sum": ("+", 0.0), "max": ("maximum", -math.inf), "min": ("minimum", math.inf)}
_FEWEST_TERMS = 1 << 26  # that take longer than two further kernels do to start
_REASON = "A running total is that of the whole blocks before it, and of a part of its own."


def by_blocks(temporaries: Temporaries, questions: Questions, total: Reduce, scope: Scope) -> Expr | None:
    """Of one whose terms are the same for many values of its one bound."""
    graph, span, index = temporaries.graph, total.span, total.index
    condition, term = guarded(total)
    first, end, rest = stretch_of(condition, index)
    if total.function not in _JOINS or (first and end) or not (bound := first or end):
        return None
    moving = free_indices(bound) - free_indices(term) - (free_indices(rest) if rest else frozenset())
    sizes, others = [scope[x] for x in moving], [*own_scope(total, scope).values(), total.size]
    if not moving or outermost_reductions(bound):
        return None
    if not (block := questions.ask(partial(_block, total.size, sizes, others))):
        return None
    (join, identity), of = _JOINS[total.function], partial(applied, graph, span)
    nothing = graph.number(identity if total.kind == "f32" else 0, span)
    own, whole, inner = (graph.position(graph.fresh(name), span) for name in "gpi")
    count, size = scaled(total.size, 1, block), graph.extent(total.size, span)

    def stored(value: Expr, along: Index, length: Size, name: str) -> Read:
        """That index takes the place of the bound's, so that the user reads it as it lies."""
        axes = dict((along, length) if x in moving else (x, each) for x, each in scope.items())
        return temporaries.store(value, axes, name, _REASON, whole=True)

    def reduced(along: Index, length: Size, holds: Expr, value: Expr) -> Expr:
        return graph.add(replace(total, index=along, size=length, body=of("where", holds, value, nothing)))

    def within(number: Expr, low: Expr | None, high: Expr) -> Expr:
        place = of("+", of("*", number, block), inner)
        holds = of("and", of("<=", low, place), of("<", place, high)) if low else of("<", place, high)
        return reduced(inner.index, Size(None, block), holds, graph.substitute(term, ((index, place),)))

    term = of("where", rest, term, nothing) if rest else term
    term = term if isinstance(term, Read) else stored(term, index, total.size, "terms")
    totals = stored(within(own, None, size), own.index, count, "blocks")
    passed = reduced(own.index, count, of(">" if first else "<", own, whole), totals)
    before = stored(passed, whole.index, Size(Compound("+", count, Size(None))), "running")
    bound = of("maximum", of("minimum", bound, size), 0)
    number = of("//", bound, block)
    part = within(number, bound, size) if first else within(number, None, bound)
    return of(join, graph.substitute(before, ((whole.index, number),)), part)


def _block(length: Size, bounds: list[Size], whole: list[Size], call: Call) -> int:
    """Its length, or 0 if blocks do not pay."""
    terms = call.size(length)
    if min(terms, volume(call, bounds)) < 48 or volume(call, whole) < _FEWEST_TERMS:
        return 0
    return 8 if terms <= 256 else 32

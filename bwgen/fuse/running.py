"""A running sum, maximum or minimum by blocks, so that each value takes a few terms and not all before it."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from bwgen.fuse.questions import Questions, volume
from bwgen.fuse.temporaries import Scope, Temporaries, own_scope
from bwgen.lang.conditions import applied, guarded, stretch_of
from bwgen.lang.nodes import Apply, Expr, Number, Read
from bwgen.lang.terms import Index, Reduce, free_indices, outermost_reductions, scaled
from bwgen.signature import LARGEST_I32, Call, Compound, Size

_JOINS = {"sum": ("+", 0.0), "max": ("maximum", -math.inf), "min": ("minimum", math.inf)}
_BLOCK = 8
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
    if not questions.ask(partial(_pays, total.size, sizes, others)):
        return None
    (join, identity), of = _JOINS[total.function], partial(applied, graph, span)
    nothing = graph.number(identity if total.kind == "f32" else 0, span)
    own, whole, inner = (graph.position(graph.fresh(name), span) for name in "gpi")
    count, size = scaled(total.size, 1, _BLOCK), graph.extent(total.size, span)

    def stored(value: Expr, along: Index, length: Size, name: str) -> Read:
        """That index takes the place of the bound's, so that the user reads it as it lies."""
        axes = dict((along, length) if x in moving else (x, each) for x, each in scope.items())
        return temporaries.store(value, axes, name, _REASON, whole=True)

    def reduced(along: Index, length: Size, holds: Expr, value: Expr) -> Expr:
        return graph.add(replace(total, index=along, size=length, body=of("where", holds, value, nothing)))

    def at(number: Expr, offset: Expr | int) -> tuple[Expr, Expr, Expr]:
        """A place in a block, whether there is a term at it, and that term."""
        place = of("+", of("*", number, _BLOCK), offset)
        return place, of("<", place, size), graph.substitute(term, ((index, place),))

    term = of("where", rest, term, nothing) if rest else term
    term = term if isinstance(term, Read) else stored(term, index, total.size, "terms")
    totals = stored(reduced(inner.index, Size(None, _BLOCK), *at(own, inner)[1:]), own.index, count, "blocks")
    passed = reduced(own.index, count, of(">" if first else "<", own, whole), totals)
    before = stored(passed, whole.index, Size(Compound("+", count, Size(None))), "running")
    number = of("maximum", of("minimum", of("//", _compared(bound), _BLOCK), of("//", size, _BLOCK)), 0)
    value = graph.substitute(before, ((whole.index, number),))
    for offset in range(_BLOCK):  # written out, so that neighbours share the loads
        place, is_inside, each = at(number, offset)
        counts = of(">=" if first else "<", place, bound)
        value = of(join, value, of("where", of("and", counts, is_inside), each, nothing))
    return value


def _compared(bound: Expr) -> Expr:
    """The `s` of `j <= s`. At an edge either block will do, and its block is that of a whole vector."""
    match bound:
        case Apply(
            function="+",
            operands=(Apply(function="minimum", operands=(last, Number(value=most))), Number(value=1)),
        ) if most == LARGEST_I32 - 1:
            return last
    return bound


def _pays(length: Size, bounds: list[Size], whole: list[Size], call: Call) -> bool:
    return min(call.size(length), volume(call, bounds)) >= 48 and volume(call, whole) >= _FEWEST_TERMS

"""Bounds on the loop, for a mask that bounds only the other index, as `start[i] <= j` does."""

from __future__ import annotations

from collections.abc import Sequence

from bwgen.fuse.temporaries import Scope, Temporaries
from bwgen.lang.conditions import all_of, stretch_of
from bwgen.lang.nodes import Expr
from bwgen.lang.terms import Index, Reduce, free_indices, outermost_reductions, scaled

_BLOCK = 32  # rows that share their bounds
_REASON = (
    "The mask cannot be solved for the loop's index, so the rows that each block meets are searched for."
)


def hull_of(
    temporaries: Temporaries, mask: Sequence[Expr], own: Index, looped: Index, scope: Scope
) -> list[Expr]:
    """Conditions that the mask implies, from an earlier pass. None if it gives no such bound on `own`."""
    unsolved = [
        part
        for part in mask
        if {own, looped} <= free_indices(part)
        and not (outermost_reductions(part) or stretch_of(part, own).rest)
        and stretch_of(part, looped).rest
    ]
    if not unsolved:
        return []
    graph, span, block = temporaries.graph, unsolved[0].span, temporaries.graph.fresh("block")

    def of(function: str, left: Expr, right: Expr | int) -> Expr:
        right = graph.number(right, span) if isinstance(right, int) else right
        return graph.apply(function, left, right, kind="bool" if "<" in function else None, span=span)

    solved = [part for part in mask if not (outermost_reductions(part) or stretch_of(part, own).rest)]
    first, end, _ = stretch_of(all_of(solved), own)
    top, row = of("*", graph.position(block, span), _BLOCK), graph.position(looped, span)
    first, end = (
        of("maximum", top, first or 0),
        of("minimum", of("+", top, _BLOCK), end or of("+", top, _BLOCK)),
    )
    meets, size = graph.replaced(of("<", first, end), {}), scope[looped]

    def searched(function: str, found: Expr, otherwise: Expr) -> Expr:
        body = graph.apply("where", meets, found, otherwise, span=span)
        best = graph.add(Reduce(kind="i32", function=function, index=looped, size=size, body=body, span=span))
        axes = {**scope, block: scaled(scope[own], 1, _BLOCK)}
        read = temporaries.store(best, axes, f"{function}_row", _REASON, whole=True)
        return graph.substitute(read, ((block, of("//", graph.position(own, span), _BLOCK)),))

    least = searched("min", row, graph.extent(size, span))
    return [of("<=", least, row), of("<", row, searched("max", of("+", row, 1), graph.number(0, span)))]

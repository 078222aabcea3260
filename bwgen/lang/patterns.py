"""Which expressions differ only in the names of their indices, so that one `let` can stand for them all."""

from __future__ import annotations

from typing import NamedTuple, cast

from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Number, Read
from bwgen.lang.terms import Graph, Group, Index, Position, Reduce, free_indices


class Instance(NamedTuple):
    """An expression, as a pattern applied to the indices that it does not bind itself."""

    pattern: int
    indices: tuple[Index, ...]  # in the order of their first use


class Patterns:
    """Numbers each distinct pattern."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[object, ...], int] = {}
        self._instances: dict[Expr, Instance] = {}

    def of(self, expr: Expr) -> Instance:
        if expr not in self._instances:
            children = [self.of(child) for child in expr.children]
            own = [expr.index] if isinstance(expr, Position | Group | Reduce) else []
            used = [*dict.fromkeys([*own, *(index for child in children for index in child.indices)])]
            links = ((child.pattern, *map(used.index, child.indices)) for child in children)
            key = (type(expr), expr.kind, _label(expr), *links)
            free = used[1:] if isinstance(expr, Reduce) else used
            self._instances[expr] = Instance(self._numbers.setdefault(key, len(self._numbers)), tuple(free))
        return self._instances[expr]


def subscripts_of(value: Expr, use: Expr, patterns: Patterns) -> dict[Index, Expr] | None:
    """What stands in `use` for each index of a `let`, if it is that `let`'s value written out."""
    if (type(value), _label(value)) != (type(use), _label(use)):
        return None
    graph, free, found = Graph(), free_indices(value), dict[Index, Expr]()
    seen, pending = {value}, [(value, use)]
    for own, other in pending:
        if isinstance(own, Group) and not isinstance(other, Group):
            own = graph.searched(graph.position(own.index, own.span), own.ends, own.span)
        if isinstance(own, Position | Group):
            place = graph.position(cast(Group, other).index, own.span) if isinstance(own, Group) else other
            found |= {own.index: place} if own.index in free else {}
        elif (type(own), _label(own), len(own.children)) != (type(other), _label(other), len(other.children)):
            return None
        else:
            pending += [
                pair for pair in zip(own.children, other.children, strict=True) if pair[0] not in seen
            ]
            seen.update(own.children)
    is_same = patterns.of(graph.substitute(value, tuple(found.items()))) == patterns.of(use)
    return found if is_same else None


def _label(expr: Expr) -> object:
    match expr:
        case Number():
            return repr(expr.value)  # tells -0.0 from 0.0
        case Extent():
            return expr.size
        case Read():
            return expr.tensor.name
        case Group():
            return expr.ends.name
        case Apply():
            return expr.function
        case Cast():
            return expr.format.name
        case Reduce():
            return expr.function, expr.size
    return None

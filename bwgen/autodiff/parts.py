"""Products that are used in parts, as `h[m, i]` and `h[m, I + i]` are, or whole and at one place.

The gradients of the parts make up one gradient of the whole, which is multiplied once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bwgen.autodiff.algebra import Algebra
from bwgen.fuse.temporaries import Scope, inside, own_scope
from bwgen.lang.conditions import guarded
from bwgen.lang.nodes import Apply, Cast, Expr, Read
from bwgen.lang.products import nest_of, product_of
from bwgen.lang.terms import (
    Equation,
    Index,
    Position,
    Reduce,
    free_indices,
    outermost_reductions,
    positions_in,
)
from bwgen.signature import Size


@dataclass(frozen=True)
class _Use:
    total: Reduce
    scope: Scope
    kind: int  # the pattern of the product over all of its operands' rows
    places: list[tuple[Expr, Size]]  # where this one lies along each axis of that


class Parts:
    def __init__(self, equations: Sequence[Equation], algebra: Algebra) -> None:
        self.algebra = algebra
        kinds: dict[int, list[_Use]] = defaultdict(list)
        for use in filter(None, (self._use(*each) for each in _reductions(equations))):
            kinds[use.kind].append(use)
        self._axes = {kind: self._to_widen(uses) for kind, uses in kinds.items()}

    def whole_of(self, total: Reduce, scope: Scope) -> tuple[Expr, Scope, dict[Index, Expr]] | None:
        """The whole, its axes, and where along them this part lies."""
        use = self._use(total, scope)
        places = [use.places[number] for number in self._axes.get(use.kind, ())] if use else []
        rows = {subscript: size for subscript, size in places if not _is_whole(subscript, size, scope)}
        return self._widened(total, scope, rows) if rows else None

    def _widened(
        self, total: Reduce, scope: Scope, rows: dict[Expr, Size]
    ) -> tuple[Expr, Scope, dict[Index, Expr]]:
        places = {self.algebra.graph.fresh(index_name(size)): subscript for subscript, size in rows.items()}
        whole = self.algebra.graph.replaced(total, {x: self.algebra.position(i) for i, x in places.items()})
        axes = dict(scope)
        for index, subscript in places.items():  # a window's axis lies where its own index did
            is_window = _is_window(subscript, rows[subscript], scope)
            own = next(
                (i for i in sorted(free_indices(subscript)) if is_window and scope[i] == rows[subscript]),
                None,
            )
            at = [*axes].index(own) if own else len(axes)
            axes = dict([*[*axes.items()][:at], (index, rows[subscript]), *[*axes.items()][at:]])
        return whole, own_scope(whole, axes), places

    def _use(self, total: Reduce, scope: Scope) -> _Use | None:
        rows = {subscript: size for subscript, size in _rows(total) if not _is_whole(subscript, size, scope)}
        whole, axes, places = self._widened(total, scope, rows)
        if not (isinstance(whole, Reduce) and product_of(whole)):
            return None
        kind, free = self.algebra.key(whole)
        return _Use(total, scope, kind, [(places.get(i) or self.algebra.position(i), axes[i]) for i in free])

    def _to_widen(self, uses: list[_Use]) -> list[int]:
        """The axes along which the uses differ, unless they leave most of those unused, and of windows."""

        def form(use: _Use, number: int) -> tuple[object, ...]:
            pattern, free = self.algebra.key(use.places[number][0])
            return pattern, *(use.scope[index] for index in free)

        axes = [n for n in range(len(uses[0].places)) if len({form(use, n) for use in uses}) > 1]
        has_whole = any(all(_is_whole(*use.places[n], use.scope) for n in axes) for use in uses)
        are_dense = all(_is_dense(*use.places[n], use.scope) for use in uses for n in axes)
        windows = {n for use in uses for n, place in enumerate(use.places) if _is_window(*place, use.scope)}
        return sorted(windows.union(axes if has_whole or are_dense else ()))


def index_name(size: Size) -> str:
    return size.dim[0].lower() if isinstance(size.dim, str) and size == Size(size.dim) else "j"


def _is_whole(subscript: Expr, size: Size, scope: Scope) -> bool:
    return isinstance(subscript, Position) and scope[subscript.index] == size


def _is_dense(subscript: Expr, size: Size, scope: Scope) -> bool:
    """Whether one index takes it over a fixed share of the axis."""
    is_gathered = any(isinstance(node, Read) for node in subscript.walk())
    return not is_gathered and [scope[index].dim for index in free_indices(subscript)] == [size.dim]


def _is_window(subscript: Expr, size: Size, scope: Scope) -> bool:
    """As `s + j - 3`, which takes each row once for each `j`."""
    sizes = [scope[index] for index in free_indices(subscript)]
    return len(sizes) > 1 and size in sizes and not any(isinstance(x, Read) for x in subscript.walk())


def _reductions(equations: Sequence[Equation]) -> Iterator[tuple[Reduce, Scope]]:
    seen, pending = set(), [(root, each.indices) for each in equations for root in each.roots]
    for expr, scope in pending:
        for total in outermost_reductions(expr):
            if (key := (total, *own_scope(total, scope).items())) not in seen:
                seen.add(key)
                yield total, scope
                pending.append((total.body, inside(scope, total)))


def _rows(total: Reduce) -> Iterator[tuple[Expr, Size]]:
    """The subscripts that choose a stored operand's rows, past whose end the product is 0."""
    nest = nest_of(total)
    summed, pending = {each.index for each in nest}, [guarded(nest[-1])[1]] * (total.function == "sum")
    for node in pending:
        if isinstance(node, Read):
            for subscript, size in zip(node.indices, node.tensor.shape, strict=True):
                free = free_indices(subscript)
                if free and free == positions_in(subscript) and free.isdisjoint(summed):
                    yield subscript, size
        elif isinstance(node, Cast) or (isinstance(node, Apply) and node.function == "*"):
            pending += [child for child in node.children if child not in pending]

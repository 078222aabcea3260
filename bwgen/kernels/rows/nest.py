"""A pass as a nest of loops.

Indices lose their names here. Those that run over the same sizes at the same depth become one loop, so that
`x[m, c]` in a row's mean and `x[m, n]` in its output are one expression, which is read once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

from bwgen.fuse.rows import Rows
from bwgen.lang.conditions import guarded, stretch_of
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.terms import Equation, Graph, Index, Position, Reduce, free_indices
from bwgen.signature import Size


@dataclass(eq=False)
class Loop:
    """One index, or several that are visited together. The outermost loop is the grid's."""

    parent: Loop | None
    axes: tuple[Axis, ...] = ()
    children: dict[tuple[Size, ...], Loop] = field(default_factory=dict)

    @property
    def path(self) -> list[Loop]:
        """From the outermost loop to this one."""
        return [*(self.parent.path if self.parent else ()), self]


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    size: Size
    loop: Loop


@dataclass(frozen=True, eq=False, kw_only=True)
class Place(Expr):
    axis: Axis

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset({self.axis})


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduction(Expr):
    """Its terms count for nothing before `first` and from `end` on."""

    function: str
    loop: Loop
    body: Expr
    first: Expr | None
    end: Expr | None

    @property
    def children(self) -> tuple[Expr, ...]:
        return tuple(child for child in (self.body, self.first, self.end) if child)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.body.axes - {*self.loop.axes}


@dataclass(frozen=True, eq=False)
class Store:
    loop: Loop
    target: Read
    value: Expr
    adds: bool
    is_contended: bool  # whether two points may write one element


def under(roots: Iterable[Expr], enter: Callable[[Expr], bool] = lambda expr: True) -> list[Expr]:
    """Each expression once, but none that lies only in those which are not to be entered."""
    found = dict.fromkeys(roots)
    pending = [*found]
    for expr in pending:
        fresh = [child for child in dict.fromkeys(expr.children) if child not in found and enter(expr)]
        found |= dict.fromkeys(fresh)
        pending += fresh
    return pending


class Nest:
    def __init__(self, rows: Rows) -> None:
        self.name, self.tensors = rows.name, rows.tensors
        self._graph = Graph()
        self._rewritten: dict[tuple[object, ...], Expr] = {}
        self.loops: list[Loop] = []
        outer = rows.indices or {Index("all"): Size(None)}
        self.grid = self._loop(None, outer)
        axes = dict(zip(outer, self.grid.axes, strict=True))
        self.column = self._loop(self.grid, dict([rows.column])) if rows.column else None
        if rows.column and self.column:
            axes[rows.column[0]] = self.column.axes[0]
        self.stores = [self._store(equation, axes) for equation in rows.equations]
        values = under(root for store in self.stores for root in (store.value, *store.target.indices))
        self.operations = len(values)
        self.reads = [expr for expr in values if isinstance(expr, Read) and expr.indices]
        self.reductions = [expr for expr in values if isinstance(expr, Reduction)]
        self.outputs_read = {x.tensor for x in values if isinstance(x, Read) and x.tensor.role != "in"}

    @cached_property
    def chase(self) -> int:
        """The most loads of which each needs the one before it for its address."""
        depth: Callable[[Expr], int] = cache(
            lambda expr: isinstance(expr, Read) + max(map(depth, expr.children), default=0)
        )
        return max(map(depth, self.reads), default=0)

    @cached_property
    def revisited(self) -> list[Loop]:
        """The loops along a row that run again with the result of a reduction."""
        later = [(r.loop, r.body) for r in self.reductions] + [(s.loop, s.value) for s in self.stores]
        pairs = ((loop, r) for loop, body in later for r in body.walk() if isinstance(r, Reduction))
        return [loop for loop, earlier in pairs if loop is earlier.loop and loop.parent is self.grid]

    def _loop(self, parent: Loop | None, indices: Mapping[Index, Size]) -> Loop:
        siblings, sizes = parent.children if parent else {}, tuple(indices.values())
        if sizes not in siblings:
            siblings[sizes] = loop = Loop(parent)
            loop.axes = tuple(Axis(index.name, size, loop) for index, size in indices.items())
            self.loops.append(loop)
        return siblings[sizes]

    def _store(self, equation: Equation, axes: Mapping[Index, Axis]) -> Store:
        *subscripts, value = (self._rewrite(root, axes) for root in equation.roots)
        target = Read(kind=value.kind, span=equation.span, tensor=equation.tensor, indices=tuple(subscripts))
        loop = self.column if any(axes[index].loop is self.column for index in equation.indices) else None
        return Store(
            loop or self.grid,
            target,
            value,
            equation.adds,
            target.tensor.role == "inout" and not equation.is_plain,
        )

    def _rewrite(self, expr: Expr, axes: Mapping[Index, Axis]) -> Expr:
        key = expr, *(axes[index] for index in sorted(free_indices(expr)))
        if key not in self._rewritten:
            new: Expr
            if isinstance(expr, Position):
                new = Place(kind=expr.kind, span=expr.span, axis=axes[expr.index])
            elif isinstance(expr, Reduce):
                new = self._reduction(expr, axes)
            else:
                new = expr.with_children(lambda child: self._rewrite(child, axes))
            self._rewritten[key] = self._graph.add(new)
        return self._rewritten[key]

    def _reduction(self, total: Reduce, axes: Mapping[Index, Axis]) -> Reduction:
        """It lies in the innermost loop that it depends on. A sum of sums is one loop."""
        around = [self.grid, *(axes[index].loop for index in free_indices(total))]
        indices, body = {total.index: total.size}, total.body
        while (
            isinstance(body, Reduce)
            and body.function == total.function != "argmax"
            and free_indices(body) >= {*indices}
            and not any(_bounds(body))
        ):
            indices[body.index], body = body.size, body.body
        loop = self._loop(max(around, key=lambda each: len(each.path)), indices)
        first, end = (bound and self._rewrite(bound, axes) for bound in _bounds(total))
        body = self._rewrite(body, {**axes, **dict(zip(indices, loop.axes, strict=True))})
        function = total.function
        return Reduction(
            kind=total.kind, span=total.span, function=function, loop=loop, body=body, first=first, end=end
        )


def _bounds(total: Reduce) -> tuple[Expr | None, Expr | None]:
    return stretch_of(guarded(total)[0], total.index)[:2]

"""Expressions as a spec writes them: over named indices, before any is known to be M, N or K."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TypeVar, cast
from weakref import WeakKeyDictionary

from bwgen.errors import Span
from bwgen.isa.formats import F32, I32, Format
from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Kind, Number, Read
from bwgen.signature import Size, Tensor

E = TypeVar("E", bound=Expr)

_LARGEST_COEFFICIENT = 2**20  # larger ones stay as i32 arithmetic, where they may wrap


@dataclass(frozen=True, slots=True, order=True)
class Index:
    """`binder` tells one reduction's index from another's; it is 0 for an index left of `=`."""

    name: str
    binder: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Position(Expr):
    index: Index


@dataclass(frozen=True, eq=False, kw_only=True)
class Group(Expr):
    """`group(index, ends)`."""

    index: Index
    ends: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Expr):
    """`function(index < size, body)`, for sum, max, min, logsumexp or argmax."""

    function: str
    index: Index
    size: Size
    body: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body,)

    def with_children(self, rewrite: Callable[[Expr], Expr]) -> Reduce:
        return replace(self, body=rewrite(self.body))


@dataclass(frozen=True, eq=False)
class Equation:
    """`tensor[subscripts] = value`, or `+=`, for all values of `indices`. Every `let` is written out."""

    tensor: Tensor
    indices: Mapping[Index, Size]
    value: Expr
    span: Span  # of the left side
    subscripts: tuple[Expr, ...]
    adds: bool = False
    is_folded: bool = field(default=False, kw_only=True)  # it was plain, until some indices were made one

    @property
    def is_plain(self) -> bool:
        """Whether it defines each element of its tensor once."""
        return (
            not self.adds
            and [isinstance(each, Position) and each.index for each in self.subscripts] == [*self.indices]
            and tuple(self.indices.values()) == self.tensor.shape
        )

    @property
    def roots(self) -> tuple[Expr, ...]:
        """All that it evaluates."""
        return (*self.subscripts, self.value)

    def with_roots(self, rewrite: Callable[[Expr], Expr]) -> Equation:
        return replace(self, subscripts=tuple(map(rewrite, self.subscripts)), value=rewrite(self.value))

    def walk(self) -> Iterator[Expr]:
        return iter(dict.fromkeys(node for root in self.roots for node in root.walk()))


def kind_of(format: Format) -> Kind:
    return "f32" if format.is_float else "i32"


def indices_in(expr: Expr) -> frozenset[Index]:
    """The indices that appear as values or as subscripts. That of a `group` does not count."""
    return frozenset(node.index for node in expr.walk() if isinstance(node, Position))


_free: WeakKeyDictionary[Expr, tuple[frozenset[Index], frozenset[Index]]] = WeakKeyDictionary()


def _unbound(expr: Expr) -> tuple[frozenset[Index], frozenset[Index]]:
    """All the indices that it depends on, and those of them that it has as values or subscripts."""
    if expr not in _free:
        own = frozenset([expr.index] if isinstance(expr, Position | Group | Reduce) else [])
        children = [_unbound(child) for child in expr.children]
        if isinstance(expr, Reduce):
            _free[expr] = children[0][0] - own, children[0][1] - own
        else:
            positions = frozenset[Index]() if isinstance(expr, Group) else own
            _free[expr] = own.union(*(c[0] for c in children)), positions.union(*(c[1] for c in children))
    return _free[expr]


def free_indices(expr: Expr) -> frozenset[Index]:
    """Those that the value depends on."""
    return _unbound(expr)[0]


def positions_in(expr: Expr) -> frozenset[Index]:
    """The free indices, but for those that only a `group` has."""
    return _unbound(expr)[1]


def outermost_reductions(expr: Expr) -> list[Reduce]:
    """Those that lie in no other, from left to right."""
    found, seen, pending = [], {expr}, [expr]
    while pending:
        if isinstance(node := pending.pop(), Reduce):
            found.append(node)
            continue
        fresh = [child for child in dict.fromkeys(node.children[::-1]) if child not in seen]
        seen.update(fresh)
        pending += fresh
    return found


_binders = itertools.count(-2, -1)  # a spec's own are places in its text
Substitution = tuple[tuple[Index, Expr], ...]


class Graph:
    """Keeps one object for each distinct expression."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[object, ...], Expr] = {}
        self._substituted: dict[tuple[Expr, Substitution], Expr] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, expr: E) -> E:
        if isinstance(expr, Number):
            key: tuple[object, ...] = (expr.kind, repr(expr.value))  # tells -0.0 from 0.0
        else:
            key = (type(expr), *(getattr(expr, f.name) for f in fields(expr) if f.name != "span"))
        return cast(E, self._nodes.setdefault(key, expr))

    def number(self, value: int | float, span: Span) -> Number:
        return self.add(Number(kind="i32" if isinstance(value, int) else "f32", value=value, span=span))

    def position(self, index: Index, span: Span) -> Position:
        return self.add(Position(kind="i32", index=index, span=span))

    def extent(self, size: Size, span: Span) -> Expr:
        return (
            self.add(Extent(kind="i32", size=size, span=span)) if size.dim else self.number(size.times, span)
        )

    def read(self, tensor: Tensor, *indices: Expr, span: Span) -> Read:
        return self.add(Read(kind=kind_of(tensor.format), tensor=tensor, indices=indices, span=span))

    def group(self, row: Expr, ends: Tensor, span: Span) -> Expr:
        if isinstance(row, Position):
            return self.add(Group(kind="i32", index=row.index, ends=ends, span=span))
        return self.searched(row, ends, span)

    def searched(self, row: Expr, ends: Tensor, span: Span) -> Expr:
        """`group`, as a search for the first end that lies past the row."""
        index, (size,) = Index("run", -1), ends.shape
        run, count = self.position(index, span), self.extent(size, span)
        is_past = self.apply(">", self.read(ends, run, span=span), row, kind="bool", span=span)
        body = self.apply("where", is_past, run, count, span=span)
        first = self.add(Reduce(kind="i32", function="min", index=index, size=size, body=body, span=span))
        return self.apply("minimum", first, count, span=span)

    def masked(self, condition: Expr | None, value: Expr) -> Expr:
        """0 where the condition fails."""
        if condition is None:
            return value
        zero = self.number(0.0 if value.kind == "f32" else 0, value.span)
        return self.apply("where", condition, value, zero, span=value.span)

    def fresh(self, name: str) -> Index:
        """An index that nothing has yet."""
        return Index(name, next(_binders))

    def substitute(self, expr: Expr, values: Substitution) -> Expr:
        if (expr, values) not in self._substituted:
            value = dict(values).get(expr.index) if isinstance(expr, Position | Group) else None
            if isinstance(expr, Reduce):
                value = self._substitute_inside(expr, values)
            elif value is None:
                value = self.add(expr.with_children(lambda child: self.substitute(child, values)))
            elif isinstance(expr, Group):
                value = self.group(value, expr.ends, expr.span)
            self._substituted[expr, values] = value
        return self._substituted[expr, values]

    def _substitute_inside(self, total: Reduce, values: Substitution) -> Expr:
        index, values = total.index, tuple(pair for pair in values if pair[0] != total.index)
        if any(index in free_indices(value) for _, value in values):
            index = self.fresh(index.name)
            values += ((total.index, self.position(index, total.span)),)
        return self.add(replace(total, index=index, body=self.substitute(total.body, values)))

    def replaced(self, expr: Expr, nodes: Mapping[Expr, Expr]) -> Expr:
        """With other expressions in place of these."""
        done = dict(nodes)

        def rewrite(node: Expr) -> Expr:
            if node not in done:
                done[node] = self.add(node.with_children(rewrite))
            return done[node]

        return rewrite(expr)

    def apply(self, function: str, *operands: Expr, span: Span, kind: Kind | None = None) -> Apply:
        return self.add(
            Apply(kind=kind or operands[-1].kind, function=function, operands=operands, span=span)
        )

    def convert(self, expr: Expr, kind: Kind) -> Expr:
        if expr.kind == kind:
            return expr
        if kind == "bool":
            zero = self.number(0 if expr.kind == "i32" else 0.0, expr.span)
            return self.apply("!=", expr, zero, kind="bool", span=expr.span)
        return self.add(Cast(kind=kind, format=F32 if kind == "f32" else I32, operand=expr, span=expr.span))


@dataclass(frozen=True, slots=True)
class Affine:
    """`(index * times + plus) // over`; without an index, the constant `plus`."""

    index: Index | None
    times: int = 1
    plus: int = 0
    over: int = 1


def affine(expr: Expr, known: dict[Expr, Affine | None] | None = None) -> Affine | None:
    """The expression as a constant or a rising function of one index, if it is one."""
    known = {} if known is None else known
    if expr not in known:
        form = None
        match expr:
            case Number(kind="i32"):
                form = Affine(None, 0, int(expr.value))
            case Position():
                form = Affine(expr.index)
            case Apply(kind="i32", function="+" | "-" | "*" | "//" | "%" | "neg"):
                forms = [form for operand in expr.operands if (form := affine(operand, known))]
                form = _combined(expr.function, forms) if len(forms) == len(expr.operands) else None
        known[expr] = form
    return known[expr]


def _combined(function: str, operands: list[Affine]) -> Affine | None:
    if function == "neg":
        return _combined("-", [Affine(None, 0), *operands])
    x, y = operands
    if function in ("+", "*") and x.index is None:
        x, y = y, x
    if x.index is None and y.index is None:
        exact = {"+": x.plus + y.plus, "-": x.plus - y.plus, "*": x.plus * y.plus}
        exact["//"], exact["%"] = divmod(x.plus, y.plus) if y.plus else (0, 0)
        return Affine(None, 0, (exact[function] + 2**31) % 2**32 - 2**31)
    sign = -1 if function == "-" else 1
    if function in ("+", "-") and (y.index is None or (y.index == x.index and x.over == y.over == 1)):
        times, plus, over = x.times + sign * y.times, x.plus + sign * y.plus * x.over, x.over
    elif function == "*" and y.index is None and x.over == 1:
        times, plus, over = x.times * y.plus, x.plus * y.plus, 1
    elif function == "//" and y.index is None and y.plus > 0:
        times, plus, over = x.times, x.plus, x.over * y.plus
    else:
        return None
    if times <= 0 or max(times, abs(plus), over) > _LARGEST_COEFFICIENT:
        return None
    common = math.gcd(times, over)
    return Affine(x.index, times // common, plus // common, over // common)


def scaled(size: Size, times: int, over: int) -> Size:
    if size.dim is None:
        return Size(None, -(-size.times * times // over))
    common = math.gcd(size.times * times, size.over * over)
    return Size(size.dim, size.times * times // common, size.over * over // common)


def is_within(size: Size, other: Size) -> bool:
    """Whether it is no larger than the other in every call."""
    return size.dim == other.dim and size.times * other.over <= other.times * size.over

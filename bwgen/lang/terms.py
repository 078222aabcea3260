"""Expressions as a spec writes them: over named indices, before any is known to be M, N or K."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import TypeVar, cast

from bwgen.errors import Span
from bwgen.isa.formats import F32, I32, Format
from bwgen.lang.nodes import Apply, Cast, Expr, Kind, Number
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
    """`sum(index, body)` or `max(index, body)`."""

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
    """`tensor[indices] = value`, with every `let` written out."""

    tensor: Tensor
    indices: Mapping[Index, Size]
    value: Expr
    span: Span  # of the left side


def kind_of(format: Format) -> Kind:
    return "f32" if format.is_float else "i32"


def indices_in(expr: Expr) -> frozenset[Index]:
    """The indices that appear as values or as subscripts. That of a `group` does not count."""
    return frozenset(node.index for node in expr.walk() if isinstance(node, Position))


class Graph:
    """Keeps one object for each distinct expression."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[object, ...], Expr] = {}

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

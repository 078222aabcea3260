"""The expressions that mean the same in a spec and in a kernel.

They compare by identity, and equal subexpressions are one object, so that a chain of `let`s stays as small
as its text.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from bwgen.errors import Span
from bwgen.isa.formats import Format
from bwgen.signature import Size, Tensor

Kind = Literal["f32", "i32", "bool"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Expr:
    kind: Kind
    span: Span

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    def with_children(self, rewrite: Callable[[Expr], Expr]) -> Expr:
        return self

    @cached_property
    def axes(self) -> frozenset[Any]:
        """The axes of a kernel along which the value varies; none until its indices are given axes."""
        return frozenset().union(*(child.axes for child in self.children))

    def walk(self) -> Iterator[Expr]:
        """This expression and each one under it, once."""
        seen, pending = {self}, [self]
        while pending:
            yield (expr := pending.pop())
            fresh = [child for child in dict.fromkeys(expr.children) if child not in seen]
            seen.update(fresh)
            pending += fresh


@dataclass(frozen=True, eq=False, kw_only=True)
class Number(Expr):
    value: int | float


@dataclass(frozen=True, eq=False, kw_only=True)
class Extent(Expr):
    """A dim, as the i32 that it is in each call."""

    size: Size


@dataclass(frozen=True, eq=False, kw_only=True)
class Read(Expr):
    """An element, or zero where an index is out of range."""

    tensor: Tensor
    indices: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices

    def with_children(self, rewrite: Callable[[Expr], Expr]) -> Read:
        return replace(self, indices=tuple(map(rewrite, self.indices)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Apply(Expr):
    """A function of the language by its name, or one of `+ - * / // % neg < <= > >= == != and or not`.

    The operands have one kind, the condition of `where` aside.
    """

    function: str
    operands: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands

    def with_children(self, rewrite: Callable[[Expr], Expr]) -> Apply:
        return replace(self, operands=tuple(map(rewrite, self.operands)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Cast(Expr):
    """The value that storing `operand` in `format` and reading it back gives. Every change of kind is one."""

    format: Format
    operand: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.operand,)

    def with_children(self, rewrite: Callable[[Expr], Expr]) -> Cast:
        return replace(self, operand=rewrite(self.operand))

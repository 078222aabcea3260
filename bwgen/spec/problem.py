"""A spec as a kernel sees it: matrix products over M, N and K, and what is done with their sums.

Expressions compare by identity, and equal subexpressions are one object, so that a chain of `let`s stays
as small as its text.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Literal

from bwgen.errors import Span
from bwgen.isa.formats import Format


@dataclass(frozen=True, slots=True)
class Size:
    """`ceil(dim * times / over)`; without a dim, the constant `times`."""

    dim: str | None
    times: int = 1
    over: int = 1


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    role: Literal["in", "out", "inout"]
    format: Format
    shape: tuple[Size, ...]
    span: Span = field(compare=False)
    by_value: bool = False
    blocked: bool = False
    sparse: bool = False


class Axis(Enum):
    M = "m"
    N = "n"
    K = "k"
    BATCH0 = "batch0"
    BATCH1 = "batch1"
    BATCH2 = "batch2"


BATCH_AXES = (Axis.BATCH0, Axis.BATCH1, Axis.BATCH2)

Kind = Literal["f32", "i32", "bool"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Expr:
    kind: Kind
    span: Span

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """The axes along which the value varies."""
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
class Coordinate(Expr):
    """`(position * times + plus) // over` along an axis, with `times` and `over` positive."""

    axis: Axis
    times: int = 1
    plus: int = 0
    over: int = 1

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset({self.axis})


@dataclass(frozen=True, eq=False, kw_only=True)
class Run(Expr):
    """`group(m, ends)`: the number of the run, or the count of runs for a row that is in none."""

    axis: Axis
    ends: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class InRun(Expr):
    """A sum whose weights `run` chooses, or 0 for a row in no run: it meets zeros, but it may hold NaN."""

    operand: Expr
    run: Run

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operand, self.run


@dataclass(frozen=True, eq=False, kw_only=True)
class Read(Expr):
    """An element, or zero where an index is out of range."""

    tensor: Tensor
    indices: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices


@dataclass(frozen=True, eq=False, kw_only=True)
class Apply(Expr):
    """A function of the language by its name, or one of `+ - * / // neg < <= > >= == != and or not`.

    The operands have one kind, the condition of `where` aside. `//` is the floor of i32 by a positive Number.
    """

    function: str
    operands: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands


@dataclass(frozen=True, eq=False, kw_only=True)
class Cast(Expr):
    """The value that storing `operand` in `format` and reading it back gives. Every change of kind is one."""

    format: Format
    operand: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.operand,)


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Expr):
    """The sum over K of `a` times `b[number]`, each with its scales."""

    number: int

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset({Axis.M, Axis.N})


@dataclass(frozen=True)
class Operand:
    """One side of a product. Its scale has one index `k / block`."""

    read: Read
    scale: Read | None = None
    block: int = 0


@dataclass(frozen=True)
class Store:
    """`target = value`. The target's indices are Coordinates with `over == 1`, one for each axis."""

    target: Read
    value: Expr


@dataclass(frozen=True)
class Reduction:
    """`target = sum(over, value)` or `max`.

    Over M or N, the value is an epilogue expression. Over K, it reads nothing but one operand's `read`.
    """

    target: Read
    function: Literal["sum", "max"]
    over: Axis
    value: Expr


@dataclass(frozen=True, eq=False)
class Problem:
    name: str
    span: Span  # of the first product
    tensors: tuple[Tensor, ...]  # in the order of the call
    sizes: dict[Axis, Size]  # M, N, K, then the batch axes, outermost first
    a: Operand  # varies along M and K, and is shared by every product
    b: tuple[Operand, ...]  # each varies along N and K
    stores: tuple[Store, ...]
    reductions: tuple[Reduction, ...]
    run: Run | None  # along M or N; the only `group` in the spec
    precision: Literal["bf16x9", "bf16x8", "bf16x6", "tf32"]
    accumulate: Format  # F32, F16 or I32

    @property
    def batch_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in BATCH_AXES if axis in self.sizes)


@dataclass(frozen=True, slots=True)
class Setting:
    """One key of a schedule as it was written: a number, numbers joined by `x`, or a word in lower case."""

    key: str
    value: int | tuple[int, ...] | str
    key_span: Span | None = field(default=None, compare=False)  # None when it came from Python
    span: Span | None = field(default=None, compare=False)

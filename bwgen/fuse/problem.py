"""A spec as a kernel sees it: matrix products over M, N and K, and what is done with their sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Literal, TypeVar, cast

from bwgen.errors import Span
from bwgen.isa.formats import Format
from bwgen.lang.factors import Operand
from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Kind, Number, Read
from bwgen.signature import Size, Tensor

__all__ = [
    "BATCH_AXES",
    "LEAST_BLOCK",
    "OUTER_AXES",
    "Addend",
    "Apply",
    "Axis",
    "Bound",
    "Cast",
    "Coordinate",
    "Expr",
    "Extent",
    "InRun",
    "Kind",
    "Number",
    "Operand",
    "Problem",
    "Product",
    "Read",
    "Reduction",
    "Run",
    "Store",
    "block_along_k",
]

T = TypeVar("T")
LEAST_BLOCK = 8  # elements along K: the lanes of an MMA's fragment share a factor only for multiples of it


class Axis(Enum):
    M = "m"
    N = "n"
    K = "k"
    BATCH0 = "batch0"
    BATCH1 = "batch1"
    BATCH2 = "batch2"
    BATCH3 = "batch3"  # only attention has it
    OUTER0 = "outer0"
    OUTER1 = "outer1"


BATCH_AXES = (Axis.BATCH0, Axis.BATCH1, Axis.BATCH2)
OUTER_AXES = (Axis.OUTER0, Axis.OUTER1)  # summed over like K, and the same throughout a step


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


def block_along_k(factor: Expr) -> int:
    """The elements of K that share one of a weight's factor, or 0 for all."""
    return next((x.over for x in factor.children if isinstance(x, Coordinate) and x.axis is Axis.K), 0)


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

    def with_children(self, rewrite: Callable[[Expr], Expr]) -> InRun:
        return replace(self, operand=rewrite(self.operand), run=cast(Run, rewrite(self.run)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Expr):
    """The sum over K of `a` times `b[number]`, each with its scales, and of every addend."""

    number: int

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset({Axis.M, Axis.N})


@dataclass(frozen=True)
class Store:
    """`target = value`, or atomically `+=`, at the first of `every` columns. Out of range it is dropped."""

    target: Read
    value: Expr
    adds: bool = False
    every: int = 1


@dataclass(frozen=True)
class Reduction:
    """`target = function(over, value)`, or atomically `+=`.

    Over M or N, the value is an epilogue expression. Over K, it reads nothing but one operand's `read`.
    """

    target: Read
    function: str
    over: Axis
    value: Expr
    adds: bool = False


@dataclass(frozen=True)
class Addend:
    """A product over a K of its own, whose steps go into the same accumulator."""

    a: Operand
    b: Operand
    depth: Size


@dataclass(frozen=True)
class Bound:
    """Only `k < value` counts if it `is_end`, and otherwise only `value <= k`.

    One that varies along M or N only rises or only falls, and an operand holds zeros beyond it.
    """

    value: Expr
    is_end: bool

    @property
    def side(self) -> Axis | None:
        return next((axis for axis in (Axis.M, Axis.N) if axis in self.value.axes), None)


@dataclass(frozen=True, eq=False)
class Problem:
    name: str
    span: Span  # of the first product
    tensors: tuple[Tensor, ...]  # in the order of the call
    sizes: dict[Axis, Size]  # M, N, K, then the batch axes and the outer ones, outermost first
    a: Operand  # varies along M and K, and is shared by every product
    b: tuple[Operand, ...]  # each varies along N and K
    stores: tuple[Store, ...]
    reductions: tuple[Reduction, ...]
    run: Run | None  # along M or N; the only `group` in the spec
    precision: Literal["bf16x9", "bf16x8", "bf16x6", "tf32"]
    accumulate: Format  # F32, F16 or I32
    addends: tuple[Addend, ...] = ()  # with any, there is one B, and no outer axis or bound
    bounds: tuple[Bound, ...] = ()
    block: int = 1  # aligned columns that the epilogue takes together; see `columns`
    heads: int = 1  # that lie side by side in a tile, each with its own B, stores and reductions
    contended: frozenset[str] = frozenset()  # tensors in which two stores may meet
    more_a: tuple[Operand, ...] = ()  # with any, each product has its own A, and they share the one B

    @property
    def products(self) -> list[tuple[Operand, Operand]]:
        return [(a, b) for a in (self.a, *self.more_a) for b in self.b]

    def of_head(self, items: Sequence[T], head: int) -> Sequence[T]:
        count = len(items) // self.heads
        return items[head * count :][:count]

    @property
    def epilogue(self) -> list[Expr]:
        """What is evaluated at each element of the result."""
        reduced = (each.value for each in self.reductions if each.over is not Axis.K)
        return [*(store.value for store in self.stores), *reduced]

    @property
    def targets(self) -> list[Read]:
        return [*(store.target for store in self.stores), *(each.target for each in self.reductions)]

    @property
    def scattered(self) -> Axis | None:
        """M or N, if a store adds at places that are looked up along it, and so returns to each often."""
        indices = (index for store in self.stores if store.adds for index in store.target.indices)
        axes = {axis for index in indices for x in index.walk() if isinstance(x, Read) for axis in x.axes}
        return next((axis for axis in (Axis.M, Axis.N) if axis in axes), None)

    @property
    def batch_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in BATCH_AXES if axis in self.sizes)

    @property
    def outer_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in OUTER_AXES if axis in self.sizes)

    @property
    def depths(self) -> tuple[Size, ...]:
        """The K of the first product, and of each addend."""
        return self.sizes[Axis.K], *(addend.depth for addend in self.addends)

    @cached_property
    def operand_sizes(self) -> tuple[Size, ...]:
        """Those that decide how the operands' tiles are aligned, and where they stop."""
        reads = [operand.read for side in (Axis.M, Axis.N) for operand in self.operands_along(side)]
        offsets = (node.size for read in reads for node in read.walk() if isinstance(node, Extent))
        shapes = (size for read in reads for size in read.tensor.shape)
        return tuple(dict.fromkeys((self.sizes[Axis.M], self.sizes[Axis.N], *self.depths, *offsets, *shapes)))

    @property
    def exact_bounds(self) -> tuple[Bound, ...]:
        """Those beyond which the operands may hold anything."""
        return tuple(bound for bound in self.bounds if bound.side is None)

    def operands_along(self, side: Axis) -> tuple[Operand, ...]:
        """Every A, or every B."""
        if side is Axis.M:
            return self.a, *self.more_a, *(addend.a for addend in self.addends)
        return *self.b, *(addend.b for addend in self.addends)

    def side_of(self, batch: Axis) -> Axis | None:
        """M or N, if only its operands have this batch axis, which is then like more rows of theirs."""
        sides = [s for s in (Axis.M, Axis.N) if any(batch in o.read.axes for o in self.operands_along(s))]
        return sides[0] if len(sides) == 1 else None

"""Sums of formulas over a tile of one or two products, as the backward kernel sees them.

A CTA owns rows along M, and loops along K. For attention's gradients M is the key, and K the query.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from bwgen.fuse.attention import Pairs
from bwgen.fuse.problem import Axis, Expr, Read, Store
from bwgen.signature import Size


@dataclass(frozen=True, eq=False, kw_only=True)
class Score(Expr):
    """An element of one of the products."""

    number: int

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset({Axis.M, Axis.K})


@dataclass(frozen=True)
class Operand:
    """Rows along M or along K that TMA can load, with their columns along N."""

    read: Read
    columns: Size


@dataclass(frozen=True, eq=False)
class Weighted:
    """The sum of an operand's rows, each times its weight. `store` has it as `Kind.VALUES`."""

    weights: Expr
    operand: Operand
    store: Store


@dataclass(frozen=True, eq=False)
class Backward(Pairs):
    """With `sharing`, the neighbours have the same rows along M, and `kept` sums over them too."""

    products: tuple[tuple[Operand, Operand], ...]  # the rows along M, and those along K
    kept: tuple[Weighted, ...]  # along K, in accumulators
    added: Weighted | None  # along M, so each CTA adds its share to global memory
    scalars: tuple[Store, ...]  # every pair adds its value

    @property
    def sums(self) -> tuple[Weighted, ...]:
        return (*self.kept, self.added) if self.added else self.kept

    @property
    def operands(self) -> tuple[Operand, ...]:
        multiplied = (operand for pair in self.products for operand in pair)
        return tuple(dict.fromkeys([*multiplied, *(each.operand for each in self.sums)]))

    @property
    def depths(self) -> list[Size]:
        """The multiplications of one pair, in each matrix product."""
        return [*(own.columns for own, _ in self.products), *(each.operand.columns for each in self.sums)]

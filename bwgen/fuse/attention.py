"""A product that feeds a second one through a formula, as the attention family sees it.

Axis M is the query and K the key. N is the depth in the reads of Q and K, and the value's column elsewhere.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from bwgen.fuse.problem import BATCH_AXES, Axis, Expr, Read, Run, Store
from bwgen.isa.formats import Format
from bwgen.signature import Size, Tensor

ATTENTION_BATCH_AXES = (*BATCH_AXES, Axis.BATCH3)  # one more than a product has, for the parts of the keys
BLOCK = 128  # queries and keys, that a mask is summarised over
# With no more rows and more keys, Hopper's kernel evens out the lengths of a batch itself.
FEW_ROWS, FEW_KEYS = 128, 512


class Kind(Enum):
    PRODUCT = "a query by a key"
    VALUES = "the weighted sum of the values; under a softmax, with weights that sum to 1"
    LSE = "the logsumexp of a query's scores"
    PEAK = "the greatest of them"


@dataclass(frozen=True, eq=False, kw_only=True)
class Computed(Expr):
    """What the mainloop gives to a formula."""

    what: Kind

    @cached_property
    def axes(self) -> frozenset[Axis]:
        others = {Kind.PRODUCT: [Axis.K], Kind.VALUES: [Axis.N]}.get(self.what, [])
        return frozenset({Axis.M, *others})


@dataclass(frozen=True, eq=False)
class Pairs:
    """A key counts for a query if `first <= key < end` and all of `conditions` hold."""

    name: str
    tensors: tuple[Tensor, ...]
    sizes: dict[Axis, Size]  # M, N, K, then the batch axes
    first: Expr | None
    end: Expr | None
    conditions: tuple[Expr, ...]
    # Of a block of queries and keys: whether the conditions may hold anywhere in it, and do all over.
    anywhere: Expr | None = field(default=None, kw_only=True)
    everywhere: Expr | None = field(default=None, kw_only=True)
    run: Run | None  # along M
    sharing: tuple[Axis, Size] | None  # a batch axis, and how many neighbours along it have one K and V
    parts: Axis | None  # a batch axis that shares out the keys

    @property
    def batch_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in ATTENTION_BATCH_AXES if axis in self.sizes)


@dataclass(frozen=True, eq=False)
class Attention(Pairs):
    """A key weighs `score`, or under a softmax `exp(gain * score)` over the sum of those, times `factor`."""

    depth: Size
    q: Read
    k: Read
    v: Read  # it and `k` may have 8 bits, whatever they meet
    format: Format  # of 16 bits, that the weights are rounded to
    is_softmax: bool
    score: Expr
    gain: Expr | None  # it does not vary along K
    is_gain_positive: bool
    factor: Expr | None
    stores: tuple[Store, ...]  # one whose target lacks N has a value for each query

    @property
    def depths(self) -> list[Size]:
        """The multiplications of one pair, in each matrix product."""
        return [self.depth, self.sizes[Axis.N]]

    def needs(self, what: Kind) -> bool:
        return any(getattr(x, "what", None) is what for store in self.stores for x in store.value.walk())

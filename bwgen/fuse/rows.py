"""A pass with no matrix product, as the rows family sees it."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.lang.terms import Equation, Index
from bwgen.signature import Size, Tensor


@dataclass(frozen=True, eq=False)
class Rows:
    """Equations over shared indices, with no `group` in them.

    A reduction that does not depend on the column, or on the index of the reduction round it, is to be
    evaluated once, and before anything in its row is stored. Without a column, all the indices are alike.
    """

    name: str
    tensors: tuple[Tensor, ...]
    equations: tuple[Equation, ...]
    indices: dict[Index, Size]  # of every equation
    column: tuple[Index, Size] | None  # which an equation may have besides

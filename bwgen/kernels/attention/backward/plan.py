"""Every decision about one backward kernel, as one frozen value."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from bwgen import tile
from bwgen.fuse.backward.problem import Backward, Operand, Weighted
from bwgen.kernels.attention.backward.formulas import Formulas
from bwgen.kernels.attention.plan import Load, Tiling

GROUPS = 2  # warpgroups that turn products into weights


class Room(NamedTuple):
    """What the schedule's keys leave open of how shared memory is used."""

    later_stages: int  # of each step's operands but the first
    kept_depth: int  # slots for slices; 0 where threads store from their registers
    added_slice: int
    added_depth: int


@dataclass(frozen=True)
class Plan(Tiling):
    """`rows` are those that a CTA owns, and `keys` those of a step."""

    problem: Backward
    operands: tuple[Load, ...]  # for each of the problem's
    depths: tuple[int, ...]  # for each product, with zeros past the spec's
    widths: tuple[int, ...]  # for each sum: the columns of a tile
    outputs: tuple[tile.Output, ...]  # for each sum
    room: Room

    __hash__ = Tiling.__hash__

    @property
    def loads(self) -> tuple[Load, ...]:
        return self.operands

    def load_of(self, operand: Operand) -> Load:
        return self.operands[self.problem.operands.index(operand)]

    def width_of(self, total: Weighted) -> int:
        return self.widths[self.problem.sums.index(total)]

    def output_of(self, total: Weighted) -> tile.Output:
        return self.outputs[self.problem.sums.index(total)]

    @cached_property
    def formulas(self) -> Formulas:
        return Formulas(self.problem, self.skips, defers=bool(self.clear))

    @property
    def format(self) -> tile.Format:
        return self.operands[0].buffer.layout.format

    @property
    def shares_slices(self) -> bool:
        """Whether the kept sums leave through the added one's slots, which are idle when a tile ends."""
        is_alike = self.room.kept_depth == self.room.added_depth
        return self.target.has_tmem and bool(self.problem.added) and is_alike

    @property
    def shares_rows(self) -> bool:
        """Whether Hopper's warpgroups each have half the columns of all the rows, and not half the rows."""
        return self.rows == 64

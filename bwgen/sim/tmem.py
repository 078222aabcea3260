"""A CTA's tensor memory: 128 lanes of 512 columns of 32 bits."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from bwgen.sim.accesses import touch_cells
from bwgen.sim.faults import Fault, Site
from bwgen.sim.layouts import Cells
from bwgen.sim.machine import Cta, CtaRegion, Strand, Warp
from bwgen.sim.ordering import Access
from bwgen.sim.shadow import Shadow
from bwgen.sim.values import WORD, Array

LANES, COLUMNS = 128, 512
# The PTX ISA gives no alignment of columns, yet a GPU stops on a "misaligned address". These are the least
# that CUTLASS and Triton keep to (triton-lang/triton#6205 and #10321).
MATRIX_ALIGN = 4  # of D, of A, and of what tcgen05.cp fills
SIDE_ALIGN = 2  # of scales and sparsity metadata
_BAND = 16  # lanes in one cell of the shadow: no instruction works on a finer division


@dataclass(frozen=True, slots=True, eq=False)
class Pattern:
    """The cells that an instruction uses, relative to its address."""

    index: Array  # into the flat memory
    bands: Array  # into the shadow
    lanes: int
    columns: int
    dense: bool  # it is simply [:lanes, :columns]

    @staticmethod
    def of(cells: Cells) -> Pattern:
        index = cells.lane * COLUMNS + cells.column
        lanes, columns = int(cells.lane.max()) + 1, int(cells.column.max()) + 1
        dense = np.array_equal(index, np.add.outer(np.arange(lanes) * COLUMNS, np.arange(columns)))
        return Pattern(index, np.unique(cells.lane // _BAND * COLUMNS + cells.column), lanes, columns, dense)


@lru_cache(maxsize=1024)
def pattern(layout: Any, *arguments: object) -> Pattern:
    return Pattern.of(layout(*arguments))


def _describe(offset: int) -> str:
    band, column = divmod(offset // 16, COLUMNS)
    return f"column {column}, lanes {_BAND * band}..{_BAND * band + _BAND - 1}"


class TensorMemory:
    def __init__(self, cta: Cta) -> None:
        self.cta = cta
        self.data, self.undefined = (
            cta.gpu.spares.take(4 * LANES * COLUMNS).view(np.uint32).reshape(LANES, COLUMNS) for _ in range(2)
        )
        shadow = Shadow(LANES // _BAND * COLUMNS)
        name = f"the tensor memory of {cta.name}"
        self.region = CtaRegion("tensor", name, self.data, 0, 0, shadow=shadow, cta=cta, namer=_describe)
        self.allocations: dict[int, tuple[int, Site, str]] = {}  # by first column: how many, and who asked
        self.allocated = 0  # a bit for each column
        self.freed: list[tuple[int, Access]] = []  # those bits for each tcgen05.dealloc
        self.smallest = COLUMNS
        self.relinquished: tuple[Site, str] | None = None
        self.sleepers: list[Strand] = []
        self.chain: tuple[Access, int] | None = None  # the last MMA and its columns, until more touches them
        self.wrong: Array | None = None  # all bits are set in a sum that lost the sign of a scale

    def retire(self) -> None:
        for first, (count, site, who) in self.allocations.items():
            message = f"{self.cta.name} exits without tcgen05.dealloc for {count} columns from column {first}"
            raise Fault("leak", message).at(site, who)
        self.cta.gpu.spares.give(self.data, self.undefined)

    def touch(self, warp: Warp, address: int, cells: Pattern, access: Access, align: int) -> None:
        """Check and record an access, whose first column must be a multiple of `align`."""
        lane, column = divmod(address, 1 << 16)
        if column % align:
            place = f"column {column} of {self.region.name} is not on {align} columns"
            raise Fault("bounds", f"the {access.effect.noun} is misaligned: {place}")
        if lane + cells.lanes > LANES or lane % _BAND:
            raise Fault(
                "bounds", f"the {access.effect.noun} spans {cells.lanes} lanes, and starts at lane {lane}"
            )
        columns = (1 << cells.columns) - 1 << column
        if self.chain and self.chain[1] & columns:
            self.chain = None
        if columns & ~self.allocated and not self._freed_early(columns, warp, access):
            held = ", ".join(
                f"{first}..{first + count - 1}" for first, (count, *_) in self.allocations.items()
            )
            raise Fault(
                "bounds",
                f"the {access.effect.noun} reaches columns {column}..{column + cells.columns - 1} of "
                f"{self.region.name}, which has {held or 'none'} allocated",
            )
        touch_cells(warp, self.region, cells.bands + (lane // _BAND * COLUMNS + column), access)

    def _freed_early(self, columns: int, warp: Warp, access: Access) -> bool:
        """Whether the columns are gone only because a tcgen05.dealloc has overtaken the access: a race."""
        for freed, dealloc in self.freed:
            if not (columns & ~freed or dealloc.known(warp.clock)):
                message = f"{access.doer} races with {dealloc.doer}, on {self.region.name}"
                fault = Fault("race", f"{message}\n  nothing keeps the columns allocated until then")
                warp.gpu.findings.race(fault.at(dealloc.site, dealloc.who))
                return True
        return False

    def continues(self, mma: Access) -> bool:
        """Whether an MMA only adds to the last one. If so it takes that one's place, and needs no check."""
        last = self.chain[0] if self.chain else None
        if last is None or last.column != mma.column or last.accumulator != mma.accumulator:
            return False
        last.time, last.site = mma.time, mma.site
        return True

    def words(self, address: int, cells: Pattern) -> Array:
        return self._at(self.data, address >> 16, address & 0xFFFF, cells)

    def _at(self, memory: Array, lane: int, column: int, cells: Pattern) -> Array:
        if cells.dense:
            return memory[lane : lane + cells.lanes, column : column + cells.columns]
        return memory.ravel()[lane * COLUMNS + column :].take(cells.index)

    def read(self, address: int, cells: Pattern) -> tuple[Array, Array]:
        """The words, and their undefined bits. Either may be a view."""
        lane, column = divmod(address, 1 << 16)
        return self._at(self.data, lane, column, cells), self._at(self.undefined, lane, column, cells)

    def load(self, address: int, cells: Pattern) -> tuple[Array, Array]:
        """As `read`, for registers, where a wrong sum is as bad as an undefined one."""
        words, undefined = self.read(address, cells)
        if self.wrong is not None:
            undefined = undefined | self._at(self.wrong, address >> 16, address & 0xFFFF, cells)
        return words, undefined

    def spoil(self, address: int, cells: Pattern, chosen: Array) -> None:
        if self.wrong is None:
            self.wrong = np.zeros_like(self.data)
        self.wrong.ravel()[(address >> 16) * COLUMNS + (address & 0xFFFF) + cells.index[chosen]] = WORD

    def require(self, address: int, cells: Pattern, use: str, bits: Any = WORD) -> Array:
        """The words, of which those bits must have been written."""
        words, undefined = self.read(address, cells)
        if undefined.any() and (undefined & bits).any():
            lane, column = divmod(address, 1 << 16)
            lane, column = divmod(
                lane * COLUMNS + column + int(cells.index[(undefined & bits) != 0][0]), COLUMNS
            )
            place = f"lane {lane}, column {column} of {self.region.name}"
            fault = Fault("uninitialized", f"uninitialised data reaches {use}, from {place}")
            self.cta.gpu.findings.unwritten(fault)
        return words

    def write(self, address: int, cells: Pattern, words: Array, undefined: Array | int | None) -> None:
        """With None, what is undefined or wrong stays so."""
        lane, column = divmod(address, 1 << 16)
        wrong = None if undefined is None else 0
        for memory, values in ((self.data, words), (self.undefined, undefined), (self.wrong, wrong)):
            if memory is None or values is None:
                continue
            if cells.dense:
                self._at(memory, lane, column, cells)[...] = values
            else:
                memory.ravel()[lane * COLUMNS + column :][cells.index] = values

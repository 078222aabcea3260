"""Every decision about one kernel, as one frozen value."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from math import gcd

from bwgen import tile
from bwgen.fuse.problem import Axis, Expr, Problem, Read
from bwgen.isa.targets import Target
from bwgen.kernels.common.formulas import Point
from bwgen.kernels.gemm.geometry import Geometry
from bwgen.kernels.gemm.mma_config import Conversion, MmaConfig
from bwgen.kernels.gemm.operands import Home, Load, Operand, ends_with_a_step
from bwgen.kernels.gemm.schedule import Schedule

_FEW_TOTALS = 32  # registers of a thread that promotes, which leave enough for another warpgroup


@dataclass(frozen=True)
class Input:
    """A slice of a tensor of the result's shape, which TMA brings to the epilogue."""

    read: Read
    matrix: tile.Matrix
    buffer: tile.Buffer[tile.SharedLayout]
    via: tile.Tma


@dataclass(frozen=True)
class EpiloguePlan:
    """Each warp works through its own share of the accumulator in slices, with buffers of its own."""

    columns: int  # of a slice
    depth: int  # slots of each kind, for each warp
    outputs: tuple[tile.Output, ...]  # for the stores of one head that have a value for each column
    inputs: tuple[Input, ...]  # every other read goes straight to global memory
    rows: int  # of a slice
    paired: tuple[Read, ...]  # which take two columns at once
    masks: bool  # a block may reach past N
    registers: int  # that a thread is likely to need for a slice, beside its products and the usual addresses
    vectors: tuple[Expr, ...] = ()  # that lanes fetch by column, and share


@dataclass(frozen=True)
class Plan:
    problem: Problem  # with M and N exchanged, if the schedule swaps them
    target: Target
    schedule: Schedule  # with the compiler's choices filled in
    mma: MmaConfig
    geometry: Geometry
    operands: tuple[Operand, ...]
    epilogue: EpiloguePlan
    joined: bool  # the B operands lie end to end, and one wgmma reads them all
    has_many_runs: bool
    facts: tuple[object, ...]  # of the call, that the kernel relies on
    arguments: tile.Arguments = field(compare=False, repr=False)
    tensors: Mapping[str, tile.GlobalTensor] = field(compare=False, repr=False)
    overlap: int = 0  # columns of tensor memory that its two accumulators share
    is_crowded: bool = False  # so that it is likely to spill

    def __hash__(self) -> int:
        return hash(self.schedule)  # the whole is slow to hash, and few plans share a schedule

    @property
    def a(self) -> Operand:
        return self.operands[0]

    @property
    def b(self) -> tuple[Operand, ...]:
        return self.along(tile.COLUMNS)

    def along(self, side: tile.Side) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.operands if operand.load.side is side)

    @property
    def pairs(self) -> list[tuple[Operand, Operand]]:
        """The A and the B of each instruction across a tile, by product and by part."""
        return [(a, b) for a in self.along(tile.ROWS) for b in self.b]

    @property
    def widens_in_registers(self) -> bool:
        return self.a.home is Home.REGISTERS and self.a.type.conversion is Conversion.WIDEN

    @property
    def batch_blocks(self) -> int:
        """Instructions along K that are waited for together. Weights are widened during the batch before."""
        geometry = self.geometry
        own = geometry.k_blocks // geometry.inner_split
        if geometry.promote_every or not self.widens_in_registers:
            return geometry.promote_every or own
        is_one_a = len(self.along(tile.ROWS)) * geometry.rows == geometry.pass_rows
        return gcd(own, 4 if is_one_a else 2)

    @property
    def converting_warps(self) -> int:
        """One warp to each scheduler cannot convert weights as fast as a B200's memory brings them."""
        converts = self.a.home is Home.TMEM_STORED and self.a.type.conversion is not Conversion.KEEP
        totals = self.geometry.registers * len(self.problem.products) if self.geometry.promote_every else 0
        return tile.WARPGROUP * (2 if converts and totals <= _FEW_TOTALS else 1)

    @property
    def loads(self) -> list[Load]:
        blocks, addends = (o.copied for o in self.operands), (o.addends for o in self.operands)
        return [
            *(o.load for o in self.operands),
            *chain(*blocks, *addends, *(o.factors for o in self.operands)),
        ]

    @property
    def ends_with_a_step(self) -> bool:
        return ends_with_a_step(self.problem, (operand.load.buffer.layout for operand in self.operands))

    @property
    def sum_bits(self) -> int:
        """The precision in which the tensor cores add."""
        return self.mma.kind.sum_bits(self.mma.accumulator)

    def origin(self, work: tile.Work) -> Point:
        """The first element of a CTA's tile."""
        places = {
            Axis.M: work.row,
            Axis.N: work.column,
            **dict(zip(self.problem.batch_axes, work.batch, strict=True)),
        }
        return Point(self.tensors, places, work.run)

    def size(self, axis: Axis) -> tile.Int:
        return tile.extent(self.problem.sizes[axis])

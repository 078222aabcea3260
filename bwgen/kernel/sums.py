"""A warp's share of a tile's sums, in registers or in tensor memory, and their promotion."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import gcd
from typing import Protocol

from bwgen.fuse.problem import Axis, Coordinate, Read
from bwgen.ir import ops
from bwgen.ir.values import Int, Reg, Type, at
from bwgen.isa.formats import F16, F32, I32
from bwgen.kernel import codec
from bwgen.kernel.context import Kernel
from bwgen.kernel.tiles import Tile
from bwgen.plan.roles import WARPGROUP

_NOWHERE = -(1 << 30)


def cells(blocks: int, columns: int) -> list[tuple[int, int]]:
    """The row and column of each of a thread's sums, from the first."""
    return [
        (16 * block + 8 * half, column + pair)
        for block in range(blocks)
        for column in range(0, columns, 8)
        for half in range(2)
        for pair in range(2)
    ]


def total_type(k: Kernel) -> Type:
    return Type.I32 if k.plan.method.sums is I32 and not k.plan.method.promoted_blocks else Type.F32


class Seat:
    """Where a finishing warp and its lanes sit in a tile."""

    def __init__(self, k: Kernel) -> None:
        b, self.k, self.fragment = k.b, k, k.geometry.fragment
        self.number = b.named("finisher", b.binary("sub", k.warp, WARPGROUP))  # among all the teams
        self.warp = self.number % self.fragment.warps if k.geometry.teams > 1 else self.number
        halves = self.fragment.column_warps > 1
        self.row_warp = self.warp % self.fragment.row_warps if halves else self.warp
        self.column_warp = self.warp // self.fragment.row_warps if halves else 0
        self.lane_row, self.lane_column = (
            b.named("lane_row", k.lane // 4),
            b.named("lane_column", k.lane % 4 * 2),
        )
        self.slices = self.fragment.span // k.plan.epilogue.columns  # in one part

    @property
    def all_slices(self) -> int:
        return self.slices * self.fragment.parts * self.fragment.bands

    def corner(self, tile: Tile, band: Int = 0, part: Int = 0) -> tuple[Int, Int]:
        """The warp's first row and column in one instruction's sums."""
        k, fragment = self.k, self.fragment
        row = tile.origin[Axis.M] + k.peers.parity * k.geometry.rows + self.row_warp * fragment.rows
        column = tile.origin[Axis.N] + self.column_warp * fragment.span
        return row + band * fragment.band_rows, column + part * k.geometry.instruction_n

    def place(self, index: Int) -> tuple[Int, Int, Int]:
        """A slice's band, its part, and its first column there."""
        parts, bands = self.fragment.parts, self.fragment.bands
        band = index // (self.slices * parts) if bands > 1 else 0
        within = index % self.slices if parts * bands > 1 else index
        return band, index // self.slices % parts, within * self.k.plan.epilogue.columns

    def slice_corner(self, tile: Tile, index: Int) -> tuple[Int, Int]:
        band, part, column = self.place(index)
        row, first = self.corner(tile, band, part)
        return row, first + column


@dataclass(frozen=True)
class Slice:
    index: Int
    band: int
    values: list[list[Reg]]  # by product, in the order of `cells`


class Sums(Protocol):
    def slices(self, last_time: bool = False) -> Iterator[Slice]: ...

    def replace(self, slice: Slice, values: list[list[Reg]]) -> None: ...

    def widened(self) -> Sums:
        """The same sums, where `replace` can put 32 bits in each."""


class RegisterSums:
    def __init__(self, k: Kernel, seat: Seat, registers: Sequence[Sequence[Sequence[Reg]]]) -> None:
        """`registers` is by band, then by B feed, in the order of `cells`."""
        self.k, self.seat, self.registers = k, seat, registers

    @staticmethod
    def zeros(k: Kernel, seat: Seat) -> RegisterSums:
        fragment, zero = seat.fragment, 0 if total_type(k) is Type.I32 else 0.0
        each = range(fragment.part_sums)
        bands = [
            [[k.b.variable("total", zero) for _ in each] for _ in k.plan.operands.b]
            for _ in range(fragment.bands)
        ]
        return RegisterSums(k, seat, bands)

    def _of(self, band: int, feed: int, first: int, columns: int) -> list[Reg]:
        held = zip(
            cells(self.seat.fragment.blocks, self.seat.fragment.span), self.registers[band][feed], strict=True
        )
        return [register for (_, column), register in held if first <= column < first + columns]

    def slices(self, last_time: bool = False) -> Iterator[Slice]:
        columns, parts = self.k.plan.epilogue.columns, self.seat.fragment.parts
        for index in range(self.seat.all_slices):
            band, part, first = self.seat.place(index)
            assert isinstance(band, int) and isinstance(part, int) and isinstance(first, int)
            feeds = range(part, len(self.k.plan.operands.b), parts)
            yield Slice(index, band, [self._of(band, feed, first, columns) for feed in feeds])

    def replace(self, slice: Slice, values: list[list[Reg]]) -> None:
        for olds, news in zip(slice.values, values, strict=True):
            for old, new in zip(olds, news, strict=True):
                self.k.b.assign(old, new)

    def widened(self) -> Sums:
        return self

    def factors(
        self, tile: Tile, depth: Int, band: int, feed: int, first: int, columns: int
    ) -> list[Reg | None]:
        """The product of the scales of each sum in some columns of a run that starts at `depth`."""
        k, seat = self.k, self.seat
        product, part = divmod(feed, seat.fragment.parts)
        scales = [operand.scale for operand in k.plan.method.promoted_scales[product] if operand.scale]
        top, left = seat.corner(tile, band, part)
        shared = self._columns_sharing(scales)
        length = k.geometry.run_steps * k.plan.method.k
        if length < min(k.geometry.k, max(k.plan.method.promoted_blocks, default=0)):
            # A run past the end of K is zeros, which an infinite scale would make NaN: it reads none.
            depth = k.b.select(depth < k.size(Axis.K), depth, _NOWHERE)
        factors: list[Reg | None] = []
        for row, column in cells(seat.fragment.blocks, columns):
            across = left + (first + column) // shared * shared + (seat.lane_column if shared == 1 else 0)
            position = tile.at({Axis.M: top + seat.lane_row + row, Axis.N: across, Axis.K: depth})
            values = [position.value(scale) for scale in scales]
            factors.append(values[0] * values[1] if len(values) == 2 else values[0] if values else None)
        return factors

    def _columns_sharing(self, scales: list[Read]) -> int:
        """How many adjacent columns must have the same scales, if that is whole groups of eight; else 1."""
        run, shared = self.k.problem.run, self.seat.fragment.span
        for expr in (expr for scale in scales for expr in scale.walk()):
            if isinstance(expr, Coordinate) and expr.axis is Axis.N:
                shared = (
                    gcd(shared, expr.over, expr.plus)
                    if expr.times == 1 and not (run and run.axis is Axis.N)
                    else 1
                )
        return shared if shared % 8 == 0 else 1

    def promote(
        self, band: int, feed: int, first: int, values: Sequence[Reg], factors: Sequence[Reg | None]
    ) -> None:
        """Adds the sums of one run, for the columns from `first` on."""
        b = self.k.b
        totals = self._of(band, feed, first, 2 * len(values) // self.seat.fragment.blocks)
        for total, value, factor in zip(totals, values, factors, strict=True):
            if total.type is Type.I32:
                b.update(total, "add.s32", total, value)
            elif factor is None:
                b.update(total, "add.rn.f32", total, codec.to_float(b, value))
            else:
                b.update(total, "fma.rn.f32", codec.to_float(b, value), factor, total)


class TmemSums:
    """Slices of tensor memory are a loop on the GPU, since it has addresses and registers have none."""

    def __init__(
        self, k: Kernel, seat: Seat, accumulator: Reg, release: Callable[[], None] | None = None
    ) -> None:
        """`release` is called as soon as the last slice has been read for the last time."""
        self.k, self.seat, self.format, self.release = k, seat, k.plan.method.sums, release
        # Folded sums have the right half in other lanes; otherwise it is in other columns.
        self.start = accumulator + (0 if k.geometry.folded else seat.column_warp * seat.fragment.span)

    def _addresses(self, feed: Int, first: Int) -> list[Reg]:
        corner = self.start + feed * self.k.geometry.tmem_columns + first
        return [corner + (16 * block << 16) for block in range(self.seat.fragment.blocks)]

    def load(self, feeds: Sequence[Int], first: Int, columns: int) -> list[list[Reg]]:
        b, loaded = self.k.b, []
        for feed in feeds:
            words: list[Reg] = []
            for address in self._addresses(feed, first):
                block = b.registers(columns // 2, Type.I32 if self.format is I32 else Type.F32)
                b.emit(ops.LoadTmem(block, at(address), f"16x256b.x{columns // 8}"))
                words += block
            loaded.append(words)
        b.emit(ops.WaitTmem("ld"))
        return [[codec.decode(b, self.format, word) for word in words] for words in loaded]

    def _feeds(self, part: Int) -> list[Int]:
        return [part + first for first in range(0, len(self.k.plan.operands.b), self.seat.fragment.parts)]

    def slices(self, last_time: bool = False) -> Iterator[Slice]:
        with self.k.b.count("slice", 0, self.seat.all_slices) as index:
            _, part, first = self.seat.place(index)
            values = self.load(self._feeds(part), first, self.k.plan.epilogue.columns)
            if last_time and self.release:
                with self.k.b.when(self.k.b.equals(index, self.seat.all_slices - 1), "last_slice"):
                    self.release()
            yield Slice(index, 0, values)

    def replace(self, slice: Slice, values: list[list[Reg]]) -> None:
        _, part, first = self.seat.place(slice.index)
        count = self.k.plan.epilogue.columns // 2
        for feed, words in zip(self._feeds(part), values, strict=True):
            for block, address in enumerate(self._addresses(feed, first)):
                share = tuple(words[block * count : (block + 1) * count])
                self.k.b.emit(ops.StoreTmem(at(address), share, f"16x256b.x{count // 4}"))
        self.k.b.emit(ops.WaitTmem("st"))

    def widened(self) -> Sums:
        if self.format is F16:
            for slice in self.slices():
                self.replace(slice, slice.values)
            self.format = F32
        return self

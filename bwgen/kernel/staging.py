"""Moves a slice between a warp's registers and its buffer in shared memory, without bank conflicts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, Type, at
from bwgen.kernel import codec
from bwgen.kernel.context import Kernel
from bwgen.kernel.shared import element_offset
from bwgen.kernel.sums import cells
from bwgen.plan.epilogue import Staged
from bwgen.plan.shared import SharedTile

# With 32-bit elements, two rows that one access serves can fall in the same banks in spite of the swizzle.
# So half of the lanes visit their columns in another order. By (transposed, width): the bit of the lane
# that says which half, and what is XORed into the column.
_DETOURS = {(False, 128): (4, 16), (False, 64): (8, 8), (True, 64): (1, 1)}


def matrix_accesses(k: Kernel, tile: SharedTile) -> Iterator[tuple[Int, int]]:
    """For each ldmatrix or stmatrix: the offset of this lane's line, and how many 8 x 8 it moves."""
    lane, wide = k.lane, tile.columns > 8
    right = lane // 16 * 8 if wide else 0
    down, across = (lane & 8, lane % 8 + right) if tile.transposed else (lane % 16, right)
    for row in range(0, tile.rows, 16):
        for column in range(0, tile.columns, 16):
            yield element_offset(tile, down + row, across + column), 4 if wide else 2


def plain_accesses(k: Kernel, tile: SharedTile) -> Iterator[tuple[Int, range, Condition, int]]:
    """For each plain access: its offset, its sums, and when it moves instead those so many further on."""
    places, count = cells(tile.rows // 16, tile.columns), 1 if tile.transposed else 2
    bit, flip = _DETOURS.get((tile.transposed, tile.width), (0, 0)) if tile.bits == 32 else (0, 0)
    detours = k.b.equals(k.lane & bit, bit) if bit else False
    for first in range(0, len(places), count):
        row, column = places[first]
        across = k.lane % 4 * 2 + k.b.select(detours, column ^ flip, column)
        distance = places.index((row, column ^ flip)) - first
        yield element_offset(tile, k.lane // 4 + row, across), range(first, first + count), detours, distance


def write(k: Kernel, staged: Staged, buffer: Reg, values: Sequence[Reg]) -> None:
    b, tile, format = k.b, staged.tile, staged.read.tensor.format
    if format.bits == 16:
        words = iter(codec.encode(b, format, values))
        for offset, count in matrix_accesses(k, tile):
            b.emit(
                ops.StoreMatrices(
                    at(buffer + offset), tuple(next(words) for _ in range(count)), tile.transposed
                )
            )
        return
    for offset, numbers, detours, distance in plain_accesses(k, tile):
        chosen = [b.select(detours, values[n + distance], values[n]) for n in numbers]
        b.store(
            "shared", buffer + offset, *codec.encode(b, format, chosen), size=len(numbers) * format.bits // 8
        )


def read(k: Kernel, staged: Staged, buffer: Reg) -> list[Reg]:
    b, tile, format = k.b, staged.tile, staged.read.tensor.format
    values: list[Reg] = []
    if format.bits == 16:
        for offset, count in matrix_accesses(k, tile):
            words = b.registers(count, Type.I32)
            b.emit(ops.LoadMatrices(words, at(buffer + offset), tile.transposed))
            values += [codec.decode(b, format, word, shift) for word in words for shift in (0, 16)]
        return values
    accesses = list(plain_accesses(k, tile))
    for offset, numbers, _, _ in accesses:
        words = b.load("shared", buffer + offset, len(numbers) * format.bits // 8)
        bits = range(0, len(numbers) * format.bits, format.bits)
        values += [codec.decode(b, format, words[bit // 32], bit % 32) for bit in bits]
    return [
        b.select(detours, values[n + far], values[n])
        for _, numbers, detours, far in accesses
        for n in numbers
    ]

"""How things lie in shared memory, and how a memory is shared out."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.isa.descriptors import Swizzle

TMA_ALIGNMENT = 128


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def power_dividing(number: int, most: int) -> int:
    """The largest power of two, up to `most`, that divides the number."""
    return (number | most) & -(number | most)


@dataclass(frozen=True, slots=True)
class SharedTile:
    """A matrix as TMA writes it and the tensor cores read it.

    A *line* runs along the adjacent elements: a row, or with `transposed` a column. The lines are cut into
    *panels* of `width` bytes; each panel holds its part of every line, swizzled.
    """

    rows: int
    columns: int
    bits: int  # that an element takes here
    transposed: bool
    width: int
    atom32: bool = False  # the swizzle of an MN-major tf32 operand

    @staticmethod
    def of(rows: int, columns: int, bits: int, transposed: bool = False, widest: int = 128) -> SharedTile:
        line_bytes = (rows if transposed else columns) * bits // 8
        return SharedTile(rows, columns, bits, transposed, power_dividing(line_bytes, widest))

    @property
    def lines(self) -> int:
        return self.columns if self.transposed else self.rows

    @property
    def line_bytes(self) -> int:
        return self.bytes // self.lines

    @property
    def panels(self) -> int:
        return self.line_bytes // self.width

    @property
    def panel_bytes(self) -> int:
        return self.lines * self.width

    @property
    def bytes(self) -> int:
        return self.rows * self.columns * self.bits // 8

    @property
    def swizzle(self) -> Swizzle:
        return Swizzle.B128_ATOM32 if self.atom32 else Swizzle.of_width(max(self.width, 16))

    @property
    def alignment(self) -> int:
        """The swizzle works on whole addresses, and repeats every eight lines."""
        return max(8 * self.width, TMA_ALIGNMENT)

    def __str__(self) -> str:
        return (
            f"{self.rows} x {self.columns}{', transposed' if self.transposed else ''}, swizzle {self.swizzle}"
        )


@dataclass(frozen=True, slots=True)
class Blocks:
    """Scales or metadata, in blocks that one `tcgen05.cp` turns into four columns of tensor memory."""

    rows: int
    row_blocks: int
    groups: int  # along K
    depth: int  # elements of K to a group
    block_rows: int  # of 16 bytes
    cadence: int = 1  # stages that share one load
    folded: bool = False  # the two halves of the rows go to the two halves of the lanes

    alignment = TMA_ALIGNMENT

    @property
    def block_bytes(self) -> int:
        return 16 * self.block_rows

    @property
    def bytes(self) -> int:
        return self.row_blocks * self.groups * self.block_bytes

    @property
    def tmem_columns(self) -> int:
        return 4 * self.row_blocks * self.groups

    @property
    def copy_shape(self) -> str:
        return {32: "32x128b.warpx4", 64: "64x128b.warpx2::01_23", 128: "128x128b"}[self.block_rows]

    def __str__(self) -> str:
        return f"{self.row_blocks} x {self.groups} blocks of {self.block_bytes} bytes"


@dataclass(frozen=True, slots=True)
class Region:
    name: str
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


class Allocator:
    """Lays things end to end."""

    def __init__(self) -> None:
        self.regions: list[Region] = []
        self.end = 0
        self.alignment = 1

    def take(self, name: str, size: int, alignment: int = 1) -> int:
        start = round_up(self.end, alignment)
        if size:
            self.regions.append(Region(name, start, size))
            self.end, self.alignment = start + size, max(self.alignment, alignment)
        return start

    @property
    def pitch(self) -> int:
        """From one copy of the whole to the next."""
        return round_up(self.end, self.alignment)

"""Which element of a tile each address of shared memory holds."""

from __future__ import annotations

from dataclasses import dataclass, replace

from bwgen.ir.values import Int, split
from bwgen.isa.descriptors import Swizzle
from bwgen.isa.formats import Format
from bwgen.tile.cluster import Side
from bwgen.tile.origin import check_count, misuse
from bwgen.tile.regions import power_dividing

TMA_ALIGNMENT = 128


@dataclass(frozen=True, slots=True)
class SharedLayout:
    """A matrix as TMA writes it and the tensor cores read it.

    A *line* runs along the adjacent elements: a row, or with `transposed` a column. The lines are cut into
    *panels* of `width` bytes; each panel holds its part of every line, swizzled.
    """

    format: Format
    rows: int
    columns: int
    bits: int  # that an element takes here
    transposed: bool
    width: int
    atom32: bool = False  # the swizzle of an MN-major tf32 operand
    spread: bool = False  # 4- and 6-bit elements have a byte each; the tensor cores take padding after 16

    @staticmethod
    def of(
        format: Format,
        rows: int,
        columns: int,
        *,
        transposed: bool = False,
        swizzle: int = 128,
        bits: int = 0,
    ) -> SharedLayout:
        """With the widest swizzle, up to `swizzle` bytes, that its lines allow."""
        bits = bits or (8 if format.bits == 6 else format.bits)
        check_count("rows", rows, 1 << 16)
        check_count("columns", columns, 1 << 16, multiple=max(8 // bits, 1))
        if swizzle not in (16, 32, 64, 128):
            raise misuse(
                "bad-value", f"a swizzle is 16 (none), 32, 64 or 128 bytes wide, and not {swizzle!r}"
            )
        line_bytes = (rows if transposed else columns) * bits // 8
        return SharedLayout(format, rows, columns, bits, transposed, power_dividing(line_bytes, swizzle))

    @property
    def T(self) -> SharedLayout:
        """The same bytes, with rows and columns exchanged."""
        return replace(self, rows=self.columns, columns=self.rows, transposed=not self.transposed)

    @property
    def along(self) -> Side:
        """The side whose number grows along a line."""
        return Side.ROWS if self.transposed else Side.COLUMNS

    @property
    def lines(self) -> int:
        return self.columns if self.transposed else self.rows

    @property
    def line_bytes(self) -> int:
        return self.size // self.lines

    @property
    def panels(self) -> int:
        return self.line_bytes // self.width

    @property
    def panel_bytes(self) -> int:
        return self.lines * self.width

    @property
    def size(self) -> int:
        return self.rows * self.columns * self.bits // 8

    @property
    def payload(self) -> int:
        """The bytes that a barrier counts, which leave out the padding of 4- and 6-bit elements."""
        return self.size * self.format.bits // self.bits

    @property
    def swizzle(self) -> Swizzle:
        return Swizzle.B128_ATOM32 if self.atom32 else Swizzle.of_width(max(self.width, 16))

    @property
    def alignment(self) -> int:
        """The swizzle works on whole addresses, and repeats every eight lines."""
        return max(8 * self.width, TMA_ALIGNMENT)

    def byte_offset(self, line: Int, byte: Int) -> Int:
        """Whole repeats of the swizzle are kept apart as a constant, which costs an access nothing."""
        if self.atom32:
            return line * 128 + (byte % 128 ^ line % 4 * 32) + byte // 128 * self.panel_bytes
        (line, more_lines), (byte, more_bytes) = split(line), split(byte)
        if self.panels == 1 and not 0 <= more_bytes < self.width:  # the other part makes up for it
            byte, more_bytes = byte + more_bytes, 0
        constant = more_lines // 8 * 8 * self.width + more_bytes // self.width * self.panel_bytes
        line, byte = line + more_lines % 8, byte + more_bytes % self.width
        panel, within = (byte // self.width, byte % self.width) if self.panels > 1 else (0, byte)
        if self.width > 16:
            within = within ^ (line * self.width >> 7 & self.width // 16 - 1) << 4
        return line * self.width + panel * self.panel_bytes + within + constant

    def offset(self, row: Int, column: Int) -> Int:
        return self.byte_offset(*self._line_and_byte(row, column))

    def unswizzled_offset(self, row: Int, column: Int) -> Int:
        """What a descriptor adds to reach a corner. The tensor cores apply the swizzle themselves."""
        line, byte = self._line_and_byte(row, column)
        return byte // self.width * self.panel_bytes + line * self.width + byte % self.width

    def _line_and_byte(self, row: Int, column: Int) -> tuple[Int, Int]:
        line, along = (column, row) if self.transposed else (row, column)
        return line, along * (self.bits // 8) if self.bits >= 8 else along // 2

    def __str__(self) -> str:
        return f"{self.rows} x {self.columns}{', transposed' * self.transposed}, swizzle {self.swizzle}"

"""Block scales and sparse metadata, which the tensor cores read from tensor memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from bwgen.ir.values import Int
from bwgen.isa.formats import U8, Format
from bwgen.tile.origin import check_count
from bwgen.tile.places import Place
from bwgen.tile.shared_layouts import TMA_ALIGNMENT


@dataclass(frozen=True, slots=True)
class BlockLayout:
    """Blocks that one `tcgen05.cp` turns into four columns of tensor memory."""

    format: Format
    rows: int
    row_blocks: int
    groups: int  # along K
    group_columns: int  # of the tensor that they come from
    block_rows: int  # of 16 bytes
    block: int = 0  # elements of K to a scale; metadata has none
    cadence: int = 1  # steps that share one load
    folded: bool = False  # the two halves of the rows go to the two halves of the lanes
    in_tmem: bool = False
    repeats: int = 1  # neighbours along K that are one scale of the tensor, and that threads load once

    @staticmethod
    def scales(format: Format, rows: int, depth: int, block: int, *, folded: bool = False) -> BlockLayout:
        """For a stage of `rows` by `depth`. `folded` is for B's, where a pair has 64 rows to a CTA."""
        check_count("depth", depth, 1 << 16, multiple=4 * block)
        row_blocks, block_rows = (1, 64) if folded else (-(-rows // 128), 32)
        return BlockLayout(format, rows, row_blocks, depth // block // 4, 4, block_rows, block, folded=folded)

    @staticmethod
    def metadata(depth: int, image_depth: int) -> BlockLayout:
        """For a stage of 128 rows by `depth`, from images of 2,048 bytes that are `image_depth` deep."""
        groups, cadence = max(depth // image_depth, 1), max(image_depth // depth, 1)
        return BlockLayout(U8, 128, 1, groups, image_depth, 128, cadence=cadence)

    @property
    def copied(self) -> BlockLayout:
        """The same blocks in tensor memory."""
        return replace(self, in_tmem=True)

    @property
    def block_bytes(self) -> int:
        return 16 * self.block_rows

    @property
    def size(self) -> int:
        return self.row_blocks * self.groups * (4 if self.in_tmem else self.block_bytes)

    @property
    def payload(self) -> int:
        return self.size

    @property
    def alignment(self) -> int:
        return 1 if self.in_tmem else TMA_ALIGNMENT

    @property
    def copy_shape(self) -> str:
        return {32: "32x128b.warpx4", 64: "64x128b.warpx2::01_23", 128: "128x128b"}[self.block_rows]

    def __str__(self) -> str:
        return f"{self.row_blocks} x {self.groups} blocks of {self.block_bytes} bytes"


@dataclass(frozen=True, eq=False)
class BlockTile:
    layout: BlockLayout
    place: Place
    row: Int = 0  # within a block, at which the MMA's rows start
    step: Int = 0  # among those that share one load

    def from_row(self, row: Int) -> BlockTile:
        """For a tile that starts at this row of a tensor, where TMA has brought whole blocks of 128."""
        return replace(self, row=row % 128) if self.layout.rows % 128 else self

    def for_step(self, step: Int) -> BlockTile:
        return replace(self, step=step % self.layout.cadence)

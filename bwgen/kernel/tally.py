"""One load, two readers: threads reduce an operand along K from the stages that the tensor cores read."""

from __future__ import annotations

from bwgen.fuse.problem import Axis, Expr, Reduction
from bwgen.ir.values import Condition, Int, Reg
from bwgen.kernel import codec
from bwgen.kernel.combine import PAST_L1
from bwgen.kernel.context import Kernel
from bwgen.kernel.convert import read_fields
from bwgen.kernel.expressions import Position
from bwgen.kernel.load import first_row, stage_address
from bwgen.kernel.reductions import Tree
from bwgen.kernel.ring import Ring
from bwgen.kernel.tiles import Grid, Tile
from bwgen.kernel.work import each_tile
from bwgen.plan.operands import Stream
from bwgen.plan.roles import Step

_THREADS = 128
_UNROLLED_LOADS = 8


def tally(k: Kernel) -> None:
    b, stages = k.b, Ring.consumer(k, "operands", Step.TALLY)
    tallies = [
        _Tally(k, reduction, feed.stream, first)
        for reduction in k.problem.reductions
        for feed in k.plan.operands.feeds
        if reduction.over is Axis.K and feed.stream.read in set(reduction.value.walk())
        for first in range(0, feed.stream.tile.rows, _THREADS)
    ]
    with each_tile(k, Step.TALLY) as tile:
        due = [each.start(tile) for each in tallies]
        with tile.steps() as step, stages.next() as slot:
            for each, now in zip(tallies, due, strict=True):
                with b.when(b.all(now, each.has_rows), "add"):
                    each.add(tile, step, stage_address(k, slot))
        for each, now in zip(tallies, due, strict=True):
            with b.when(now, "finish"):
                each.finish(tile)


class _Tally:
    """Up to 128 rows of one stream.

    A thread loads 16 bytes at a time: of one row along K, or, from a transposed tile, of `width` rows, whose
    K it then shares with as many lanes.
    """

    def __init__(self, k: Kernel, reduction: Reduction, stream: Stream, first: int) -> None:
        self.k, self.b, self.reduction, self.stream, grid = k, k.b, reduction, stream, Grid(k)
        self.rows, self.first, self.member = (
            min(stream.tile.rows - first, _THREADS),
            first,
            k.member(Step.TALLY),
        )
        self.count = 128 // stream.tile.bits
        self.width = self.count if stream.tile.transposed else 1
        self.has_rows: Condition = self.rows == _THREADS or self.member < self.rows
        self.warps = k.geometry.cta_group * _THREADS // 32
        self.tree = Tree(
            k, reduction, grid.batches * grid.tiles_along(stream.side) * self.warps, grid.parts, 32
        )

    def start(self, tile: Tile) -> Condition:
        """Of the tiles that load these rows, the first does the work."""
        self.totals = [self.b.variable("tally", self.tree.identity) for _ in range(self.width)]
        return self.b.equals(tile.index[Axis.N if self.stream.side is Axis.M else Axis.M], 0)

    def add(self, tile: Tile, step: Int, stage: Reg) -> None:
        k, b, stream, down = self.k, self.b, self.stream, self.stream.tile.transposed
        row, lane = self.member // self.width * self.width + self.first, self.member % self.width
        loads = stream.tile.columns // self.count
        together = max(n for n in range(1, _UNROLLED_LOADS + 1) if loads % n == 0)
        with b.count("column", 0, stream.tile.columns, together * self.count) as start:
            for column in (start + lane + load * self.count for load in range(together)):
                for number, field in enumerate(read_fields(k, stream, stage, row, column, self.count, down)):
                    depth = step * k.geometry.k + column + number * (not down)
                    places = {stream.side: first_row(k, tile, stream) + row + number * down, Axis.K: depth}
                    known: dict[Expr, Reg] = {stream.read: codec.decode(b, stream.read.tensor.format, *field)}
                    value = Position(k, tile.origin | places, tile.run, known=known).value(
                        self.reduction.value
                    )
                    # Past the end of K a stage holds zeros, which a plain sum does not mind.
                    plain = self.reduction.value is stream.read and self.reduction.function == "sum"
                    total = self.totals[number * down]
                    b.assign(
                        total, self.tree.join(total, self.tree.masked(value, plain or depth < k.size(Axis.K)))
                    )

    def finish(self, tile: Tile) -> None:
        k, b, tree, side = self.k, self.b, self.tree, self.stream.side
        distances = [1 << bit for bit in range(self.width.bit_length() - 1)]
        own = tree.across_lanes(self.totals[0], distances)
        for number, total in enumerate(self.totals[1:], 1):
            own = b.select(
                b.equals(self.member % self.width, number), tree.across_lanes(total, distances), own
            )
        tile_number = b.scaled(tile.batch, tile.count[side]) + tile.index[side]
        group = tile_number * self.warps + k.peers.parity * (_THREADS // 32) + self.member // 32
        b.store("global", tree.element(group, tile.share.part, k.lane), own, cache=PAST_L1)
        row = b.select(
            self.has_rows, first_row(k, tile, self.stream) + self.member + self.first, tile.end[side]
        )
        tree.climb(tile, group, tile.share.part, tile.share.parts, lambda _: (side, row))

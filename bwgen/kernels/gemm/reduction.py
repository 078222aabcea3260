"""One load, two readers: threads reduce an operand along K from the stages that the tensor cores read."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bwgen import tile
from bwgen.fuse.problem import Axis, Reduction
from bwgen.kernels.common.formulas import MERGES, Point
from bwgen.kernels.gemm.operands import AXES, Load
from bwgen.kernels.gemm.plan import Plan
from bwgen.tile import Condition, Int, Reg, Work

_THREADS = 32 * tile.WARPGROUP
_UNROLLED_LOADS = 8


def rule_of(reduction: Reduction) -> tuple[tile.Merge, tile.Format]:
    return MERGES[reduction.function], tile.I32 if reduction.value.kind == "i32" else tile.F32


def sink_of(
    reduction: Reduction, origin: Point, axis: Axis
) -> Callable[[Int, Sequence[Reg], Condition], None]:
    def write(place: Int, state: Sequence[Reg], guard: Condition) -> None:
        target, value = reduction.target, MERGES[reduction.function].result(state)
        indices = origin.at({axis: place}).indices(target)
        origin.tensors[target.tensor.name].write(indices, value, guard, reduction.adds)

    return write


def along_k(plan: Plan, scheduler: tile.Scheduler, operands: tile.Pipeline) -> None:
    reducers = [
        _Rows(plan, scheduler, reduction, operand.load, first)
        for reduction in plan.problem.reductions
        for operand in plan.operands
        if reduction.over is Axis.K and operand.load.read in set(reduction.value.walk())
        for first in range(0, operand.load.buffer.layout.rows, _THREADS)
    ]
    for work in scheduler:
        due = [each.start(work) for each in reducers]
        for step in work.steps:
            with operands.consume() as stage:
                for each, now in zip(reducers, due, strict=True):
                    with tile.when(tile.all_of(now, each.has_work), "add"):
                        each.add(work, step, stage[each.load.buffer])
        for each, now in zip(reducers, due, strict=True):
            with tile.when(now, "finish"):
                each.finish(work)


class _Rows:
    """Up to 128 rows of one operand.

    A thread loads 16 bytes at a time: of one row along K, or, from a transposed tile, of `width` rows, whose
    K it then shares with as many lanes. Lanes that few rows leave idle take `shares` of K too.
    """

    def __init__(
        self, plan: Plan, scheduler: tile.Scheduler, reduction: Reduction, load: Load, first: int
    ) -> None:
        self.plan, self.reduction, self.load, self.first, layout = (
            plan,
            reduction,
            load,
            first,
            load.buffer.layout,
        )
        self.member, self.count = tile.thread_index(), 128 // layout.bits
        self.width = self.count if layout.transposed else 1
        self.has_rows = layout.rows - first >= _THREADS or self.member < layout.rows - first
        is_few = 32 % layout.rows == 0 and layout.columns % (self.count * 32 // layout.rows) == 0
        self.shares = 32 // layout.rows if is_few else 1
        self.has_work = self.has_rows if self.shares == 1 else self.member < 32
        self.warps = plan.geometry.cta_group * tile.WARPGROUP
        groups = tile.product(scheduler.batches) * scheduler.tiles_along(load.side) * self.warps
        self.tree = tile.Tree(groups, scheduler.parts, 32, *rule_of(reduction))

    def start(self, work: Work) -> Condition:
        """Of the tiles that load these rows, the first does the work."""
        self.totals = [tile.variable(self.tree.identity[0], "total") for _ in range(self.width)]
        return work.index[self.load.side.other] == 0

    def add(self, work: Work, step: Int, source: tile.SharedTile) -> None:
        plan, load, merge, origin = self.plan, self.load, self.tree.merge, self.plan.origin(work)
        share: Int = 0
        member, stride = self.member, self.count * self.shares
        if self.shares > 1:
            member, share = member % source.shape[0], member // source.shape[0] * self.count
        row = member // self.width * self.width + self.first
        layout, loads = tile.Layout.vector(self.count, source.layout.along), source.shape[1] // stride
        together = max(n for n in range(1, _UNROLLED_LOADS + 1) if loads % n == 0)
        # Past the end of K a stage holds zeros, which a plain sum does not mind.
        plain = self.reduction.value is load.read and merge is tile.ADD
        for start in tile.loop(0, source.shape[1], together * stride, name="column"):
            for column in (
                start + member % self.width + share + number * stride for number in range(together)
            ):
                elements = source[row : row + layout.shape[0], column : column + layout.shape[1]].load(layout)
                for (down, across), element in zip(layout.cells, elements.values, strict=True):
                    depth = step * plan.geometry.k + column + across
                    point = origin.at(
                        {AXES[load.side]: load.row(work) + row + down, Axis.K: depth},
                        known={load.read: element},
                    )
                    value = merge.masked(
                        [point.value(self.reduction.value)], plain or depth < plan.size(Axis.K)
                    )
                    self.totals[down].set(*merge.join([self.totals[down]], value))

    def finish(self, work: Work) -> None:
        side, distances = self.load.side, [1 << bit for bit in range(self.width.bit_length() - 1)]
        distances += [32 >> bit for bit in range(1, self.shares.bit_length())]
        own, *others = (tile.across_lanes([total], distances, self.tree.merge)[0] for total in self.totals)
        for number, other in enumerate(others, 1):
            own = tile.where(self.member % self.width == number, other, own)
        tile_number = tile.times(work.batch_number, work.count[side]) + work.index[side]
        group = tile_number * self.warps + tile.cta().half * tile.WARPGROUP + self.member // 32
        self.tree.put(group, work.split.part, tile.lane_index(), [own])
        row, sink = (
            self.load.row(work) + self.member + self.first,
            sink_of(self.reduction, self.plan.origin(work), AXES[side]),
        )
        inside = tile.all_of(self.has_rows, row < work.end[side])
        self.tree.climb(
            group,
            work.split.part,
            work.split.parts,
            lambda _, state, top: sink(row, state, tile.all_of(top, inside)),
        )

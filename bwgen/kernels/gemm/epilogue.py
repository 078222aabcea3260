"""The spec's formulas, slice by slice, between its inputs and its outputs. No warp waits for another here."""

from __future__ import annotations

from collections.abc import Sequence

from bwgen import tile
from bwgen.fuse.problem import Axis, Expr
from bwgen.kernels.gemm.operands import AXES
from bwgen.kernels.gemm.plan import Plan
from bwgen.kernels.gemm.reduction import rule_of, sink_of
from bwgen.tile import Int, Reg, RegisterTile, Slice, Work


class Epilogue:
    def __init__(
        self,
        plan: Plan,
        scheduler: tile.Scheduler,
        inputs: tile.Pipeline | None,
        outputs: tile.Staging | None,
    ) -> None:
        self.plan, self.scheduler, self.inputs, self.outputs = plan, scheduler, inputs, outputs
        self.layout, self.columns = plan.geometry.layout, plan.epilogue.columns
        self.slicing = tile.slicing_of(self.layout, self.columns)
        self.reducers = {
            each: tile.Reducer(
                scheduler, self.layout, self.columns, tile.Side(AXES.index(each.over)), *rule_of(each)
            )
            for each in plan.problem.reductions
            if each.over is not Axis.K
        }

    def prepare(self, work: Work) -> None:
        """Asks for the first inputs before the mainloop, if this warp is sure to finish the tile."""
        if self.inputs and self.scheduler.most_parts == 1:
            with tile.when(self._has_work(work), "prefetch"):
                self._request_first(work)

    def finish(self, work: Work, products: Sequence[tile.Accumulator]) -> None:
        with (
            tile.when(self._has_work(work), "finish"),
            tile.combined(self.scheduler, work, *products, columns=self.columns, layout=self.layout) as whole,
        ):
            if self.inputs and self.scheduler.most_parts > 1:
                self._request_first(work)
            for reducer in self.reducers.values():
                reducer.start(work)
            for piece in tile.slices(*whole, columns=self.columns, layout=self.layout, release=True):
                self._slice(work, piece)
            for reduction, reducer in self.reducers.items():
                reducer.finish(sink_of(reduction, self.plan.origin(work), AXES[reducer.kept]))

    def _has_work(self, work: Work) -> tile.Condition:
        """A reduction counts on every warp, even one that lies outside the result."""
        row, column = self.slicing.corner(0)
        return bool(self.reducers) or tile.all_of(
            work.row + row < work.end[0], work.column + column < work.end[1]
        )

    def _slice(self, work: Work, piece: Slice) -> None:
        plan, origin, corner = (
            self.plan,
            self.plan.origin(work),
            (work.row + piece.row, work.column + piece.column),
        )
        products, loaded = [product.held().values for product in piece.load()], self._take(work, piece)
        points = []
        for number, (row, column) in enumerate(tile.coordinates(piece.layout, *corner)):
            # Past the end of a run, or of an axis that a tensor lacks, lie elements that others write.
            owned = tile.all_of(tile.within(row, work.end[0]), tile.within(column, work.end[1]))
            known = {read: values[number] for read, values in loaded.items()}
            points.append(
                origin.at({Axis.M: row, Axis.N: column}, [each[number] for each in products], known, owned)
            )

        def evaluated(formula: Expr) -> RegisterTile:
            return RegisterTile.of(piece.layout, [point.value(formula) for point in points])

        stores = []
        for store, output in zip(plan.problem.stores, plan.epilogue.outputs, strict=True):
            window = origin.window(store.target, output.matrix, AXES, corner)
            stores.append((window if output.tma else window.until(*work.end), evaluated(store.value)))
        for reduction, reducer in self.reducers.items():
            reducer.add(piece, evaluated(reduction.value))
        if self.outputs:
            self.outputs.store(*stores, turn=None if len(self.slicing) % plan.epilogue.depth else piece.index)

    def _request_first(self, work: Work) -> None:
        for index in range(min(self.plan.epilogue.depth, len(self.slicing))):
            self._request(work, index)

    def _request(self, work: Work, index: Int) -> None:
        assert self.inputs
        row, column = self.slicing.corner(index)
        with tile.elected(), self.inputs.produce() as slot:
            for each in self.plan.epilogue.inputs:
                window = self.plan.origin(work).window(
                    each.read, each.matrix, AXES, (work.row + row, work.column + column)
                )
                tile.load(slot[each.buffer], window, each.via)

    def _take(self, work: Work, piece: Slice) -> dict[Expr, Sequence[Reg]]:
        """The inputs come a pipeline's depth ahead of the slice at hand."""
        if not self.inputs:
            return {}
        with self.inputs.consume() as slot:
            tiles = {each.read: slot[each.buffer].load(piece.layout) for each in self.plan.epilogue.inputs}
        ahead = piece.index + self.plan.epilogue.depth
        with tile.when(ahead < len(self.slicing), "next_input"):
            self._request(work, ahead)
        return {read: loaded.values for read, loaded in tiles.items()}

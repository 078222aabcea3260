"""The spec's formulas, slice by slice, between its inputs and its outputs. No warp waits for another here."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from bwgen import tile
from bwgen.fuse.problem import Axis, Expr, Product
from bwgen.kernels.gemm.cells import Cells, Pairs
from bwgen.kernels.gemm.operands import AXES, Home
from bwgen.kernels.gemm.plan import Plan
from bwgen.kernels.gemm.reduction import rule_of, sink_of
from bwgen.kernels.gemm.vectors import Vectors
from bwgen.tile import Int, Reg, Slice, Work

_COMBINED_COLUMNS = 32  # of a slice that has whole blocks


class Epilogue:
    def __init__(
        self,
        plan: Plan,
        scheduler: tile.Scheduler,
        inputs: tile.Pipeline | None,
        outputs: tile.Staging | None,
    ) -> None:
        self.plan, self.scheduler, self.inputs, self.outputs = plan, scheduler, inputs, outputs
        self.layout, self.rows, self.columns = plan.geometry.layout, plan.epilogue.rows, plan.epilogue.columns
        self.slicing = tile.slicing_of(self.layout, self.columns, self.rows)
        self.fetched: Pairs = {}
        self.reducers = {
            each: tile.Reducer(
                scheduler,
                self.layout,
                self.columns,
                tile.Side(AXES.index(each.over)),
                *rule_of(each),
                self.rows,
            )
            for each in plan.problem.reductions
            if each.over is not Axis.K
        }

    def prepare(self, work: Work, backwards: tile.Condition = False) -> None:
        """Asks for the first inputs before the mainloop, if this warp is sure to finish the tile."""
        self.backwards = backwards
        self.vectors = Vectors(self.plan, work, self.slicing.layout, lambda turn: self._corner(turn)[1])
        if self.inputs and self.scheduler.most_parts == 1:
            with tile.when(self._has_work(work), "prefetch"):
                self._request_first(work)
        if self._is_exposed():
            self._read_ahead(work)
        for tensor in self.plan.tensors.values():
            if tensor.declared.blocked and tensor.declared.role == "out":
                self._clear_padding(work, tensor)

    def _is_exposed(self) -> bool:
        """Whether the tensor cores wait for the epilogue, and the mainloop has registers to spare."""
        plan, geometry = self.plan, self.plan.geometry
        by_tma = all(isinstance(load.via, tile.Tma) for load in plan.loads)
        is_lean = by_tma and all(operand.home is Home.STAGE for operand in plan.operands)
        return is_lean and not (plan.target.has_tmem or geometry.ping_pong or geometry.promote_every)

    def _read_ahead(self, work: Work) -> None:
        """The first slice's scattered rows and gathered values, so that the mainloop hides their wait."""
        plan = self.plan
        scatters = any(not output.matrix.is_strided for output in plan.epilogue.outputs)
        reads = [
            read for read in plan.epilogue.paired if not any(isinstance(x, Product) for x in read.walk())
        ]
        if not (scatters or reads):
            return
        down, across = self.slicing.corner(0)
        corner = work.row + down, work.column + across
        if self.outputs and scatters:
            self.outputs.prepare(*self._windows(work, corner, 0))
        cells = Cells(plan, work, self.slicing.layout, corner, [], {}, {})
        for read in reads if plan.problem.block > 1 else ():  # whose registers the plan has counted
            cells.evaluated(read)
        self.fetched = cells.pairs

    def _clear_padding(self, work: Work, tensor: tile.GlobalTensor) -> None:
        group, (down, across) = self.plan.geometry.cta_group, work.count
        number = (tile.times(work.batch_number, down) + work.index[0]) * across + work.index[1]
        shares = down * across * tile.integer(tile.product(self.scheduler.batches), "batches") * group
        with tile.when(work.split.part == 0, "padding"):
            tile.clear_padding(tensor, number * group + tile.cta().half, shares)

    def finish(self, work: Work, products: Sequence[tile.Accumulator]) -> None:
        columns = self.columns if self.plan.problem.block == 1 else gcd(self.columns, _COMBINED_COLUMNS)
        with (
            tile.when(self._has_work(work), "finish"),
            tile.combined(self.scheduler, work, *products, columns=columns, layout=self.layout) as whole,
        ):
            if self.inputs and self.scheduler.most_parts > 1:
                self._request_first(work)
            for reducer in self.reducers.values():
                reducer.start(work)
            for piece in tile.slices(
                *whole,
                columns=self.columns,
                rows=self.rows,
                layout=self.layout,
                release=True,
                overlap=self.plan.overlap,
                backwards=self.backwards,
            ):
                with self.vectors.taken(piece.turn) as vectors:
                    self._slice(work, piece, vectors)
            for reduction, reducer in self.reducers.items():
                reducer.finish(sink_of(reduction, self.plan.origin(work), AXES[reducer.kept]))

    def _has_work(self, work: Work) -> tile.Condition:
        """A reduction counts on every warp, even one that lies outside the result."""
        row, column = self.slicing.corner(0)
        return bool(self.reducers) or tile.all_of(
            work.row + row < work.end[0], work.column + column < work.end[1]
        )

    def _slice(self, work: Work, piece: Slice, vectors: dict[Expr, Sequence[Reg]]) -> None:
        plan, corner = self.plan, (work.row + piece.row, work.column + piece.column)
        products = [each.held().values for each in piece.load()]
        loaded = self._take(work, piece) | vectors
        cells = Cells(plan, work, piece.layout, corner, products, loaded, self.fetched)
        heads = plan.problem.heads
        for head in range(heads):
            stores = plan.problem.of_head(plan.problem.stores, head)
            windows = self._windows(work, corner, head)
            values = [cells.evaluated(store.value) for store in stores if store.every == 1]
            for reduction in plan.problem.of_head([*self.reducers], head):
                self.reducers[reduction].add(piece, cells.evaluated(reduction.value))
            for store in (store for store in stores if store.every > 1):
                cells.write(store)
            if self.outputs:
                turn = None if len(self.slicing) * heads % plan.epilogue.depth else piece.turn * heads + head
                self.outputs.store(*zip(windows, values, strict=True), turn=turn)

    def _corner(self, turn: Int) -> tuple[Int, Int]:
        return self.slicing.corner(self.slicing.index_at(turn, self.backwards))

    def _windows(self, work: Work, corner: tuple[Int, Int], head: int) -> list[tile.Window]:
        problem, origin, windows = self.plan.problem, self.plan.origin(work), []
        stores = (store for store in problem.of_head(problem.stores, head) if store.every == 1)
        for store, output in zip(stores, self.plan.epilogue.outputs, strict=True):
            window = origin.window(store.target, output.matrix, AXES, corner)
            windows.append(window if output.tma else window.until(*work.end))
        return windows

    def _request_first(self, work: Work) -> None:
        for index in range(min(self.plan.epilogue.depth, len(self.slicing))):
            self._request(work, index)

    def _request(self, work: Work, turn: Int) -> None:
        assert self.inputs
        row, column = self._corner(turn)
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
        ahead = piece.turn + self.plan.epilogue.depth
        with tile.when(ahead < len(self.slicing), "next_input"):
            self._request(work, ahead)
        return {read: loaded.values for read, loaded in tiles.items()}

"""The spec's expression, slice by slice, between sources and sinks. Warps never wait for each other here."""

from __future__ import annotations

from bwgen.fuse.problem import Axis, Expr
from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, at
from bwgen.kernel import staging
from bwgen.kernel.combine import Combiner
from bwgen.kernel.context import Kernel
from bwgen.kernel.expressions import Position
from bwgen.kernel.reductions import ResultReducer
from bwgen.kernel.ring import Ring
from bwgen.kernel.shared import byte_offset, panels
from bwgen.kernel.sums import Seat, Slice, Sums, cells
from bwgen.kernel.tiles import SIDES, Tile
from bwgen.plan.epilogue import Staged
from bwgen.plan.memory import STORED_PIECE, Box
from bwgen.plan.roles import Step


class Finisher:
    def __init__(self, k: Kernel, seat: Seat, step: Step) -> None:
        self.k, self.b, self.seat, self.plan = k, k.b, seat, k.plan.epilogue
        k.b.emit(ops.GridDependency("launch_dependents"))
        self.inputs = _Inputs(k, seat, step) if self.plan.inputs else None
        self.outputs = _Outputs(k, seat)
        self.combiner = Combiner(k, seat) if k.plan.work.combines else None
        self.reducers = [ResultReducer.of(k, seat, r) for r in k.problem.reductions if r.over is not Axis.K]

    @property
    def reads_every_tile(self) -> bool:
        return bool(self.reducers) and not self.combiner

    def _has_work(self, tile: Tile) -> Condition:
        """A reduction counts on every warp, even one that lies outside the result."""
        row, column = self.seat.corner(tile)
        return bool(self.reducers) or self.b.all(row < tile.end[Axis.M], column < tile.end[Axis.N])

    def prepare(self, tile: Tile) -> None:
        """Asks for the first inputs before the sums exist, if this warp is sure to finish the tile."""
        if self.inputs and not self.combiner:
            with self.b.when(self._has_work(tile), "prefetch"):
                self.inputs.start(tile)

    def finish(self, tile: Tile, sums: Sums) -> None:
        b = self.b
        with b.when(self._has_work(tile), "finish"), b.block("finished") as finished:
            if self.combiner:
                sums = sums.widened()
                self.combiner.combine(tile, sums, finished)
                if self.inputs:
                    self.inputs.start(tile)
            for reducer in self.reducers:
                reducer.start(tile)
            for slice in sums.slices(last_time=True):
                self._slice(tile, slice)
            for reducer in self.reducers:
                reducer.finish(tile)

    def close(self) -> None:
        self.outputs.wait(0)

    def _slice(self, tile: Tile, slice: Slice) -> None:
        k, b, seat = self.k, self.b, self.seat
        top, left = seat.slice_corner(tile, slice.index)
        loaded = self.inputs.take(tile, slice.index) if self.inputs else {}
        first_row, first_column = top + seat.lane_row, left + seat.lane_column
        positions = []
        for number, (row, column) in enumerate(cells(seat.fragment.blocks, self.plan.columns)):
            places = tile.origin | {Axis.M: first_row + row, Axis.N: first_column + column}
            # Past the end of a run, or of an axis that a tensor lacks, lie elements that others write.
            owned = b.all(*(b.within(places[axis], tile.end[axis]) for axis in SIDES))
            known = {read: values[number] for read, values in loaded.items()}
            products = [b.held(values[number]) for values in slice.values]
            positions.append(Position(k, places, tile.run, products, known, owned))
        values = [[position.value(store.value) for position in positions] for store in k.problem.stores]
        for reducer in self.reducers:
            reducer.add(tile, slice, positions)
        self.outputs.put(tile, slice.index, values)


def _boxes(
    k: Kernel, tile: Tile, staged: Staged, box: Box, slot: Reg, corner: tuple[Int, Int]
) -> list[tuple[Reg, tuple[Int, ...]]]:
    outer = tuple(map(tile.at().index, box.outer))
    return [
        (slot + staged.offset + offset, (*inner, *outer))
        for offset, *inner in panels(staged.tile, box, *corner)
    ]


class _Inputs:
    """Tensors of the result's shape come by TMA, a ring's depth ahead of the slice at hand."""

    def __init__(self, k: Kernel, seat: Seat, step: Step) -> None:
        self.k, self.seat, self.plan = k, seat, k.plan.epilogue
        self.requests = Ring.producer(k, "inputs", step, seat.number)
        self.arrivals = Ring.consumer(k, "inputs", step, seat.number)

    def _buffer(self, slot: Int) -> Reg:
        return self.k.region("inputs") + slot * self.plan.input_bytes

    def start(self, tile: Tile) -> None:
        for index in range(min(self.plan.depth, self.seat.all_slices)):
            self._request(tile, index)

    def _request(self, tile: Tile, index: Int) -> None:
        k, corner = self.k, self.seat.slice_corner(tile, index)
        with (
            k.b.elected(),
            self.requests.next(expect=sum(staged.tile.bytes for staged in self.plan.inputs)) as slot,
        ):
            for staged in self.plan.inputs:
                assert staged.box
                tensor_map, barrier = k.tensor_map(staged.box.map), at(self.requests.filling(slot))
                for place, coordinates in _boxes(k, tile, staged, staged.box, self._buffer(slot), corner):
                    k.b.emit(ops.LoadBox(at(place), tensor_map, coordinates, barrier))

    def take(self, tile: Tile, index: Int) -> dict[Expr, list[Reg]]:
        with self.arrivals.next() as slot:
            buffer = self._buffer(slot)
            values: dict[Expr, list[Reg]] = {
                s.read: staging.read(self.k, s, buffer + s.offset) for s in self.plan.inputs
            }
        with self.k.b.when(index < self.seat.all_slices - self.plan.depth, "next_input"):
            self._request(tile, index + self.plan.depth)
        return values


class _Outputs:
    def __init__(self, k: Kernel, seat: Seat) -> None:
        self.k, self.b, self.seat, self.plan = k, k.b, seat, k.plan.epilogue
        self.by_tma = any(staged.box for staged in self.plan.outputs)
        self.stored = k.b.variable("slices_stored", 0)

    def wait(self, pending: int) -> None:
        if self.by_tma:
            with self.b.elected():
                self.b.emit(ops.WaitBoxes(pending))

    def put(self, tile: Tile, index: Int, values: list[list[Reg]]) -> None:
        k, b, plan = self.k, self.b, self.plan
        if not plan.outputs:
            return
        turn = (index if self.seat.all_slices % plan.depth == 0 else self.stored) % plan.depth
        slot = k.region("outputs") + (self.seat.number * plan.depth + turn) * plan.output_bytes
        b.update(self.stored, "add.s32", self.stored, 1)
        self.wait(plan.depth - 1)
        b.sync_warp()
        for staged, results in zip(plan.outputs, values, strict=True):
            staging.write(k, staged, slot + staged.offset, results)
        if self.by_tma:
            b.emit(ops.FenceProxy())
        b.sync_warp()
        corner = self.seat.slice_corner(tile, index)
        with b.when(self.by_tma, "store"), b.elected():
            for staged in plan.outputs:
                if staged.box:
                    for place, coordinates in _boxes(k, tile, staged, staged.box, slot, corner):
                        b.emit(ops.StoreBox(k.tensor_map(staged.box.map), coordinates, at(place)))
            b.emit(ops.CommitBoxes())
        for staged in plan.outputs:
            buffer = slot + staged.offset
            if not staged.box:
                self._store_by_threads(tile, staged, buffer, corner, 0, staged.tile.line_bytes)
            elif staged.box.ragged_at != -1:
                edge = k.integer(f"ragged_{staged.read.tensor.name}", staged.box.ragged_at)
                first, size = edge - corner[not staged.tile.transposed], staged.tile.bits // 8
                with b.when(b.within(first, staged.tile.line_bytes // size), "ragged_edge"):
                    self._store_by_threads(tile, staged, buffer, corner, first * size, STORED_PIECE)

    def _store_by_threads(
        self, tile: Tile, staged: Staged, buffer: Reg, corner: tuple[Int, Int], first: Int, width: int
    ) -> None:
        """`width` bytes of each line, from the `first`. Neighbouring lanes store neighbouring vectors."""
        k, b, layout, size = self.k, self.b, staged.tile, staged.vector
        across, vectors = width // size, layout.lines * width // size
        with (
            b.when(vectors >= 32 or k.lane < vectors, "has_vector"),
            b.count("vector", k.lane, vectors, 32) as vector,
        ):
            line, byte = vector // across, vector % across * size + first
            along = byte // (layout.bits // 8)
            row, column = (along, line) if layout.transposed else (line, along)
            places = {Axis.M: corner[0] + row, Axis.N: corner[1] + column}
            address, _, inside = tile.at(places).locate(staged.read)
            guard = b.all(inside, *(place < tile.end[axis] for axis, place in places.items()))
            words = b.load("shared", buffer + byte_offset(layout, line, byte), size)
            b.store("global", address, *words, size=size, guard=guard)

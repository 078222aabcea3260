"""How wide the epilogue's slices can be, and each tensor's way into them or out of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import ceil

from bwgen import tile
from bwgen.fuse.columns import Periodic
from bwgen.fuse.lowerable import footprint
from bwgen.fuse.problem import Axis, Coordinate, Problem, Read, Store
from bwgen.isa.targets import Target
from bwgen.kernels.common.matrices import matrix_of, with_wraps
from bwgen.kernels.gemm.geometry import Geometry
from bwgen.kernels.gemm.mma_config import MmaConfig
from bwgen.kernels.gemm.operands import AXES
from bwgen.kernels.gemm.plan import EpiloguePlan, Input
from bwgen.kernels.gemm.promotion import columns_sharing
from bwgen.kernels.gemm.schedule import Refusal, Schedule
from bwgen.kernels.gemm.vectors import column_vectors

_BUFFERS = ((64, 2), (32, 2), (64, 1), (32, 1), (16, 2), (16, 1), (8, 2), (8, 1))  # columns and depth
_FRAGMENT_ROWS = 16
_MOST_LOADED = 64  # registers of a thread, for a slice of tensor memory
_MOST_FACTORS = 4  # of a row in one promotion, for one warp to stage
_PLACES = 12  # registers for the addresses of a scatter's rows


class EpiloguePlanner:
    def __init__(
        self,
        problem: Problem,
        tensors: Mapping[str, tile.GlobalTensor],
        target: Target,
        geometry: Geometry,
        schedule: Schedule,
    ) -> None:
        self.problem, self.tensors, self.target = problem, tensors, target
        self.geometry, self.schedule = geometry, schedule
        self.uneven = tile.Side(AXES.index(problem.run.axis)) if problem.run else None
        nodes = (node for formula in problem.epilogue for node in formula.walk())
        self.reads = list(dict.fromkeys(node for node in nodes if isinstance(node, Read)))

    def plans(self) -> Iterator[EpiloguePlan]:
        """From the roomiest down."""
        problem, block = self.problem, self.problem.block
        for padded in (each for each in problem.tensors if each.blocked and each.role == "out"):
            self.tensors[padded.name].alignment(4)  # on which clearing its padding relies
        masks = block > 1 and not self._divides_n(block)
        staged = [store for store in problem.of_head(problem.stores, 0) if store.every == 1]
        vectors = (
            tuple(column_vectors(problem)) if self.target.has_tmem and block == problem.heads == 1 else ()
        )
        paired = tuple(filter(self._is_paired, self.reads))
        for columns, depth in self._buffers():
            is_large = block > 1 and (len(problem.products) + footprint(problem)) * columns > _MOST_LOADED
            rows = _FRAGMENT_ROWS if is_large else self.geometry.warp_rows
            outputs = tuple(self._output(number, store, rows, columns) for number, store in enumerate(staged))
            inputs = tuple(self._inputs(rows, columns))
            registers = self._registers(rows, columns, outputs)
            yield (
                plan := EpiloguePlan(columns, depth, outputs, inputs, rows, paired, masks, registers, vectors)
            )
        if block > 1 and inputs:  # its slices can be no narrower
            yield replace(plan, inputs=())

    def suits_rows(self, mma: MmaConfig) -> bool:
        """Whether each thread had better take a row, which tensor memory gives four times as fast.

        It would need a shuffle for each element of a column vector, and would scatter any other access.
        """
        problem, geometry = self.problem, self.geometry
        if not self.target.has_tmem or geometry.warp_rows < 32 or problem.block > 1:
            return False
        scales = [each.scale for operands in mma.promoted_scales for each in operands if each.scale]
        reads = [self._matrix(read) for read in self.reads if read.axes >= set(AXES)]
        stores = [self._matrix(store.target) for store in problem.stores]
        return (
            all(each.over is not Axis.M for each in problem.reductions)
            and (
                geometry.promote_every > 0
                or all(Axis.M in x.axes or Axis.N not in x.axes for x in self.reads)
            )
            and (
                not scales
                or geometry.n * len(problem.products)
                <= _MOST_FACTORS * columns_sharing(problem, geometry, scales)
            )
            and all(matrix.adjacent is not tile.ROWS for matrix in stores)
            and all(
                x.adjacent is tile.COLUMNS and x.is_strided and x.tensor.format.bits >= 8 and not problem.run
                for x in reads
            )
        )

    def _buffers(self) -> list[tuple[int, int]]:
        problem, geometry, wanted, block = (
            self.problem,
            self.geometry,
            self.schedule.slice,
            self.problem.block,
        )
        span = geometry.warp_columns
        if span % block and geometry.warps[1] == 1:
            span = geometry.n  # a warp has its rows of both instructions
        if span % block:
            message = f"the epilogue works on blocks of {block} columns, and a warp has {span}"
            raise Refusal("tile-shape", message, tile="", cta_group="")
        if wanted and wanted % block:
            raise Refusal("slice", f"a slice of {wanted} columns would cut blocks of {block}", slice="")
        if wanted and span % wanted:
            message = f"a slice of {wanted} columns does not divide a warp's {span}"
            raise Refusal("slice", message, slice="", tile="")
        # A slice of tensor memory comes into registers whole.
        plain = (
            len(problem.products) == len(problem.stores) == 1
            and not problem.reductions
            and not geometry.promote_every
        )
        buffers = [*_BUFFERS]
        widest = 64 if plain or not self.target.has_tmem else 32 // -(-len(problem.products) // 2)
        if widest == 64 and geometry.warps == (tile.WARPGROUP, 2):  # two warps hide each other's stores
            buffers.remove((64, 2))
            buffers.sort(key=lambda buffer: -buffer[0])
        return [
            (columns, depth)
            for columns, depth in buffers
            if columns == wanted
            or (not wanted and columns <= widest and span % columns == 0 == columns % block)
        ] or [(block, 2), (block, 1)]

    def _registers(self, rows: int, columns: int, outputs: tuple[tile.Output, ...]) -> int:
        problem = self.problem
        scatters = sum(not output.matrix.is_strided for output in outputs)
        searches = sum(each.function == "argmax" for each in problem.reductions)
        places = min(scatters * (1 + bool(problem.run)) + 2 * searches, 4) * _PLACES
        return max(places, ceil(footprint(problem) * rows * columns / 32) if problem.block > 1 else 0)

    def _divides_n(self, block: int) -> bool:
        size = self.problem.sizes[Axis.N]
        if size.over == 1 and size.times % block == 0:
            return True
        return (
            block.bit_count() == 1
            and next(iter(self.tensors.values())).arguments.divisor(size, block) == block
        )

    def _matrix(self, read: Read) -> tile.Matrix:
        sizes = self.problem.sizes[Axis.M], self.problem.sizes[Axis.N]
        return with_wraps(matrix_of(self.tensors[read.tensor.name], read, AXES, sizes), read, AXES)

    def _output(self, number: int, store: Store, rows: int, columns: int) -> tile.Output:
        target = store.target
        # Threads read an `inout` vector, so a store through another proxy would need a fence.
        tma = target.tensor.role != "inout" or target.axes >= set(AXES)
        # TMA stores to no negative coordinate, and races with any other store.
        tma &= target.tensor.name not in self.problem.contended
        matrix = self._matrix(target)
        wrapped = {w.axis - n for w in matrix.walks if w.axis and w.wraps for n in range(w.wraps + 1)}
        indices = (index for axis, index in enumerate(target.indices) if axis not in wrapped)
        tma &= all(isinstance(index, Coordinate) and index.plus >= 0 for index in indices)
        return tile.Output.of(
            matrix,
            rows,
            columns,
            add=store.adds,
            tma=tma,
            uneven=self.uneven,
            name=f"out{number}",
        )

    def _inputs(self, rows: int, columns: int) -> Iterator[Input]:
        whole = (read for read in self.reads if read.tensor.format.bits >= 8 and read.axes >= set(AXES))
        for number, read in enumerate(whole):
            source, uneven = self._matrix(read), self.uneven
            if uneven is not None and (read.tensor.role == "inout" or source.adjacent is uneven):
                continue  # a box would reach into rows that another CTA writes, or start unaligned
            if self.problem.block > 1 and not source.spans_axis(tile.COLUMNS):
                continue  # a block may reach past N, where TMA stops
            layout = tile.SharedLayout.of(
                read.tensor.format, rows, columns, transposed=source.adjacent is tile.ROWS
            )
            via = tile.plan_load(source, layout, l2_promotion=self.schedule.promotion_bytes)
            if isinstance(via, tile.Tma):
                yield Input(read, source, tile.Buffer(f"in{number}", layout), via)

    def _is_paired(self, read: Read) -> bool:
        """Whether a thread loads its two neighbouring columns at once, where TMA does not bring them."""
        tensor, problem = self.tensors[read.tensor.name], self.problem
        along = [axis for axis, index in enumerate(read.indices) if Axis.N in index.axes]
        if along != [tensor.adjacent] or read.tensor.role != "in" or self.uneven is tile.COLUMNS:
            return False
        is_plain = tensor.format.bits >= 8 and self._matrix(read).is_strided
        if problem.block == 1 and (is_plain or Axis.M not in read.axes):
            return False
        match read.indices[along[0]]:
            case Coordinate(times=1, over=1, plus=plus) if plus % 2 == 0:
                pass
            case Periodic(table=(values, slope)) if slope % 2 == 0 and all(
                even % 2 == 0 and odd == even + 1 for even, odd in zip(values[::2], values[1::2], strict=True)
            ):
                pass
            case _:
                return False
        size = read.tensor.shape[along[0]]
        if tensor.is_int64 or (size.dim and size != problem.sizes[Axis.N]):
            return False
        tensor.alignment(8), tensor.arguments.divisor(size, 2)  # on which those loads will rely
        return True

"""From a problem, a call and the keys that the user set to a plan of the backward kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import astuple, replace
from math import gcd
from typing import Any

from bwgen import tile
from bwgen.fuse.backward.problem import Backward, Operand, Weighted
from bwgen.fuse.problem import Axis, Expr, Read
from bwgen.isa.targets import Target
from bwgen.kernels.attention.backward.formulas import Formulas
from bwgen.kernels.attention.backward.plan import GROUPS, Plan, Room
from bwgen.kernels.attention.backward.program import declare
from bwgen.kernels.attention.choose import check_budgets, first_that_fits
from bwgen.kernels.attention.heuristics import is_uniform, up
from bwgen.kernels.attention.plan import Load, Schedule
from bwgen.kernels.common.matrices import matrix_of
from bwgen.signature import Call, Size

_PANEL = 64  # elements of a line that has the widest swizzle
_L2_BYTES = 16 << 20
_FILLING = 1 << 14  # rows of a head that give about every SM a tile
_DEPTH = 16  # of one MMA
_STORED_BITS = 128  # that TMA writes at once
# Slices of the kept sums and their slots, and the same of the added one, from the fastest.
_SLICES = {
    "wgmma": ((32, 2, 64, 1), (32, 1, 64, 1), (32, 1, 32, 1), (32, 0, 32, 1), (32, 0, 16, 1)),
    "tcgen05": (
        (64, 2, 32, 2),
        (32, 2, 32, 2),
        (32, 1, 32, 2),
        (32, 0, 32, 2),
        (32, 1, 32, 1),
        (32, 0, 32, 1),
    ),
}


def plan_backward(problem: Backward, target: Target, call: Call, wanted: Mapping[str, Any]) -> Plan:
    planner = _Planner(problem, target, call)
    return first_that_fits(planner.plan, planner.candidates(wanted), wanted)


class _Planner:
    def __init__(self, problem: Backward, target: Target, call: Call) -> None:
        self.problem, self.target, self.call = problem, target, call
        self.columns = up(max((call.size(each.operand.columns) for each in problem.sums), default=0), _DEPTH)

    def candidates(self, wanted: Mapping[str, Any]) -> Iterator[tuple[Schedule, Room]]:
        """From the fastest."""
        problem, has_tmem = self.problem, self.target.has_tmem
        is_even = not (problem.first or problem.end or problem.conditions or problem.run)
        scheduler = "static" if is_even and not has_tmem else "dynamic"
        raster = 1 if is_even else self._section()
        for stages in (2, 1):
            for shape in [wanted["tile"]] if "tile" in wanted else sorted(self._tiles(), key=self._unskipped):
                schedule = replace(Schedule(shape, stages, scheduler, raster, 0), **wanted)
                for later in dict.fromkeys([schedule.stages, 1] if has_tmem else [schedule.stages]):
                    for columns, *room in _SLICES[self.target.unit]:
                        yield replace(schedule, slice=schedule.slice or columns), Room(later, *room)

    def _section(self) -> int:
        """The heads whose loops stay in L2 together. The more there are, the more evenly the SMs end."""
        problem, size = self.problem, self.call.size
        row = sum(2 * size(each.columns) for each in problem.operands if Axis.K in each.read.axes)
        row += 4 * size(problem.added.operand.columns) if problem.added else 0
        head = row * size(problem.sizes[Axis.K]) * (size(problem.sharing[1]) if problem.sharing else 1)
        fewest = 1 if size(problem.sizes[Axis.M]) >= _FILLING else 2
        return next((heads for heads in (16, 4, 2) if heads * head <= _L2_BYTES), fewest)

    def _tiles(self) -> Iterator[tuple[int, int, int]]:
        """Threads have no registers to spare for a long step of a formula that needs many."""
        problem = self.problem
        formulas = Formulas(problem, self._skips(64, 64), defers=bool(problem.everywhere))
        is_plain = (
            len(formulas.carried([*formulas.weights, *formulas.of_scalars])) <= 1 and not formulas.is_heavy
        )
        has_room = self.target.has_tmem or not (problem.scalars or formulas.has_distances)
        steps = (128, 64) if is_plain and has_room else (64,)
        shorter = (*steps, *[32] * (not problem.added))
        if not self.target.has_tmem:
            spills = formulas.is_heavy and problem.scalars and self.columns > _PANEL
            yield from ((128, step, self.columns) for step in shorter if not spills)
            yield from ((64, step, self.columns) for step in steps)
        for columns in dict.fromkeys((self.columns, min(self.columns, 128))):
            yield from ((128, step, columns) for step in shorter)

    def _skips(self, rows: int, step: int) -> tuple[Expr, ...]:
        return self._uniform(rows, step, *self.problem.conditions, self.problem.anywhere)

    def _uniform(self, rows: int, step: int, *conditions: Expr | None) -> tuple[Expr, ...]:
        blocks = {Axis.K: step, Axis.M: 0 if self.problem.run else rows}
        return tuple(each for each in dict.fromkeys(conditions) if each and is_uniform(each, blocks))

    def _unskipped(self, shape: tuple[int, int, int]) -> int:
        return len(self.problem.conditions) - len(self._skips(*shape[:2]))

    def plan(self, schedule: Schedule, room: Room) -> Plan:
        problem, (rows, step, columns) = self.problem, schedule.tile
        self._check(schedule)
        self.schedule, self.value_tiles = schedule, tile.ceil_div(self.columns, columns)
        self.arguments = arguments = tile.Arguments(problem.tensors, self.call)
        self.tensors = {each.name: tile.GlobalTensor(each, arguments) for each in problem.tensors}
        depths = tuple(self._limited(own.columns, _DEPTH) for own, _ in problem.products)
        widths = tuple(map(self._width, problem.sums))
        loads = tuple(self._load(number, operand) for number, operand in enumerate(problem.operands))
        outputs = tuple(self._output(number, total, room) for number, total in enumerate(problem.sums))
        skips = self._skips(rows, step)
        facts = (*arguments.adjacent.items(), *sorted(arguments.int64), *arguments.requirements)
        plan = Plan(
            *(problem, self.target, schedule, self.value_tiles, False, skips, facts, arguments, self.tensors),
            *(loads, depths, widths, outputs, room),
            clear=next(iter(self._uniform(rows, step, problem.everywhere)), None),
        )
        check_budgets(declare(plan))
        return plan

    def _check(self, schedule: Schedule) -> None:
        rows, step, columns = schedule.tile
        heights = (128,) if self.target.has_tmem else (64, 128)
        steps = (64, 128) if self.problem.added else (32, 64, 128)
        if rows not in heights or step not in steps or (columns < self.columns and columns % _PANEL):
            cause = (
                f"it has {' or '.join(map(str, heights))} rows of its own, steps of "
                f"{' or '.join(map(str, steps))} rows, and all the columns or a multiple of {_PANEL}"
            )
            message = f"a tile of attention's backward kernel cannot be {rows} x {step} x {columns}"
            raise tile.ProgramError(message, code="tile-shape", cause=cause)
        if schedule != Schedule(*astuple(schedule)[:5]):
            message = "attention's backward kernel takes no `cluster`, `a_source` or `promote_every`"
            raise tile.ProgramError(message, code="unknown-key")
        if schedule.scheduler == "stream_k":
            raise tile.ProgramError("attention's scheduler is static or dynamic", code="scheduler")

    def _limited(self, size: Size, multiple: int) -> int:
        self.arguments.limit(size, padded := up(self.call.size(size), multiple))
        return padded

    def _rows_of(self, total: Weighted) -> int:
        return self.schedule.tile[total is self.problem.added]

    def _abreast(self, total: Weighted) -> int:
        """The warpgroups that share out its columns."""
        return GROUPS if self._rows_of(total) == 64 and not self.target.has_tmem else 1

    def _width(self, total: Weighted) -> int:
        """A tile's columns, and a warpgroup's, start where a panel of the operand does."""
        size, is_narrow = total.operand.columns, self.call.size(total.operand.columns) <= _PANEL // 2
        unit = _DEPTH if self._abreast(total) == 1 else _PANEL // 2 if is_narrow else _PANEL
        return (
            self._limited(size, self.value_tiles * (_PANEL if self.value_tiles > 1 else unit))
            // self.value_tiles
        )

    def _matrix(self, read: Read, columns: Size) -> tile.Matrix:
        axis = Axis.K if Axis.K in read.axes else Axis.M
        return matrix_of(
            self.tensors[read.tensor.name], read, (axis, Axis.N), (self.problem.sizes[axis], columns)
        )

    def _load(self, number: int, operand: Operand) -> Load:
        read, sums = operand.read, [each for each in self.problem.sums if each.operand == operand]
        widths = [self.value_tiles * self._width(each) for each in sums]
        columns = max([up(self.call.size(operand.columns), _DEPTH), *widths])
        columns = up(columns, _PANEL) if columns > _PANEL else 1 << (columns - 1).bit_length()
        halves = (self._width(each) // GROUPS for each in sums if self._abreast(each) > 1)
        rows, swizzle = self.schedule.tile[Axis.K in read.axes], 2 * gcd(_PANEL, *halves)
        layout = tile.SharedLayout.of(read.tensor.format, rows, columns, swizzle=swizzle)
        matrix, is_first = (
            self._matrix(read, operand.columns),
            self._names().index(read.tensor.name) == number,
        )
        name = read.tensor.name if is_first else f"{read.tensor.name}_{number}"
        return Load(read, matrix, tile.Buffer(name, layout), tile.plan_load(matrix, layout))

    def _names(self) -> list[str]:
        return [operand.read.tensor.name for operand in self.problem.operands]

    def _output(self, number: int, total: Weighted, room: Room) -> tile.Output:
        is_added, size = total is self.problem.added, total.operand.columns
        rows = self._rows_of(total) // tile.WARPGROUP if self.target.has_tmem else 16
        columns = gcd(
            room.added_slice if is_added else self.schedule.slice, self._width(total) // self._abreast(total)
        )
        uneven = tile.ROWS if self.problem.run and not is_added else None
        matrix = self._matrix(total.store.target, size)
        output = tile.Output.of(matrix, rows, columns, add=is_added, uneven=uneven, name=f"sum{number}")
        piece = _STORED_BITS // matrix.tensor.format.bits
        if output.tma and self.arguments.divisor(size, piece) == piece:  # TMA leaves nothing to threads
            return replace(output, tma=replace(output.tma, ragged_at=-1))
        return output

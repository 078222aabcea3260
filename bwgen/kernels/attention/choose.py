"""From a problem, a call and the keys that the user set to a plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from math import gcd
from typing import Any, TypeVar

from bwgen import tile
from bwgen.errors import ScheduleError
from bwgen.fuse.attention import Attention
from bwgen.fuse.problem import Apply, Axis, Coordinate, Expr, Number, Read, Store
from bwgen.isa.targets import SHARED_BYTES, TMEM_COLUMNS, Target
from bwgen.kernels.attention.plan import GROUP_ROWS, WIDEST, Load, Plan, Schedule, rows_of
from bwgen.kernels.attention.program import declare
from bwgen.kernels.common.matrices import matrix_of
from bwgen.signature import Call, Size

P = TypeVar("P")
KEYS = ("tile", "stages", "scheduler", "raster", "slice")

_L2_BYTES = 32 << 20  # that the keys and values of the heads at work may take
_PANEL = 64  # elements of a line that has the widest swizzle
_LEAST_PAGE = 8  # keys: a box starts where the swizzle does
_DECODE_STAGES = 3


def plan_attention(problem: Attention, target: Target, call: Call, wanted: Mapping[str, Any]) -> Plan:
    planner = _Planner(problem, target, call)
    return first_that_fits(planner.plan, planner.candidates(wanted), wanted)


def first_that_fits(
    plan: Callable[..., P], candidates: Iterable[tuple[Any, ...]], wanted: Collection[str]
) -> P:
    if unknown := [key for key in wanted if key not in KEYS]:
        message, cause = f"attention takes no `{unknown[0]}`", f"its keys are {', '.join(KEYS)}"
        raise ScheduleError(message, code="unknown-key", cause=cause, fix="remove it")
    refusal = None
    for candidate in candidates:
        try:
            return plan(*candidate)
        except tile.ProgramError as error:
            refusal = refusal or error
    assert refusal
    fix = "leave the schedule to the compiler" if wanted else "use fewer outputs"
    raise ScheduleError(refusal.message, code=refusal.code, cause=refusal.cause, fix=fix)


def _up(number: int, multiple: int) -> int:
    return tile.ceil_div(max(number, 1), multiple) * multiple


def _padded(columns: int) -> int:
    return _up(columns, _PANEL) if columns > _PANEL else 1 << (columns - 1).bit_length()


class _Planner:
    def __init__(self, problem: Attention, target: Target, call: Call) -> None:
        self.problem, self.target, self.call, self.unit = problem, target, call, GROUP_ROWS[target.unit]
        self.depth = _up(call.size(problem.depth), 256 // problem.q.tensor.format.bits)
        self.columns = call.size(problem.sizes[Axis.N])
        self.queries, self.keys = (max(call.size(problem.sizes[axis]), 1) for axis in (Axis.M, Axis.K))
        self.heads = call.size(problem.sharing[1]) if problem.sharing else 1
        apart, together = _up(self.queries, 128) * self.heads, _up(self.queries * self.heads, 128)
        self.is_packed = apart > 1.1 * together
        self.is_latent = problem.k is problem.v and self.depth > WIDEST and self.columns <= self.depth
        self.widest = WIDEST * (2 if self.is_latent and not target.has_tmem else 1)

    def candidates(self, wanted: Mapping[str, Any]) -> Iterator[tuple[Schedule, int]]:
        """From the fastest, each with its slots for slices."""
        problem, rows = self.problem, self.queries * self.heads if self.is_packed else self.queries
        count = _up(self.columns, self.widest) // self.widest
        width = _up(tile.ceil_div(self.columns, count), self._column_unit(self.columns))
        bytes_of_a_head = 2 * self.keys * (self.depth + width) // (1 if self.is_packed else self.heads)
        is_even = not (problem.first or problem.end or problem.conditions or problem.run)
        scheduler = "static" if is_even and not self.target.has_tmem else "dynamic"
        raster = 1 if is_even else section_of(bytes_of_a_head)
        for height, keys in self._tiles(rows, width):
            for stages in (_DECODE_STAGES, 2) if rows <= self.unit else (2,) if keys > 32 else (2, 1):
                for columns, depth in ((64, 2), (32, 2), (32, 1), (16, 1), (32, 0)):
                    schedule = Schedule((height, keys, width), stages, scheduler, raster, columns)
                    schedule = replace(schedule, slice=gcd(columns, replace(schedule, **wanted).tile[2]))
                    yield replace(schedule, **wanted), depth

    def _column_unit(self, width: int) -> int:
        """A part of the keys' buffer starts where a panel does."""
        if not self.is_latent or self.columns <= WIDEST:
            return 16
        return _PANEL * (2 if min(width, self.widest) > WIDEST else 1)

    def _tiles(self, rows: int, width: int) -> Iterator[tuple[int, int]]:
        """On Hopper the scores, the weights and the output all lie in registers."""
        problem, has_tmem = self.problem, self.target.has_tmem
        is_plain = not (problem.factor or problem.conditions or problem.score.children)
        groups = (2 if width <= 128 else 1) if has_tmem else 3 if width <= 64 and is_plain else 2
        groups = 1 if width > WIDEST else groups
        keys = 128 if has_tmem or width <= 128 else 96 if width <= 192 and is_plain else 64
        for count in range(min(groups, tile.ceil_div(rows, self.unit)), 0, -1):
            yield from (
                (count * self.unit, each)
                for each in (128, 96, 64, 32)
                if each in (keys, 64) or each < keys == 64
            )
        yield self.unit, 32

    def plan(self, schedule: Schedule, output_depth: int) -> Plan:
        problem, (rows, keys, width) = self.problem, schedule.tile
        self._check(schedule)
        self.arguments = arguments = tile.Arguments(problem.tensors, self.call)
        self.tensors = {each.name: tile.GlobalTensor(each, arguments) for each in problem.tensors}
        value_tiles = _up(self.columns, width) // width
        arguments.limit(problem.depth, self.depth)
        arguments.limit(problem.sizes[Axis.N], value_tiles * width)
        q = self._load(
            "q",
            problem.q,
            self._by_query(problem.q, problem.depth),
            self.unit if self.target.has_tmem else rows,
            self.depth,
        )
        columns = max(self.depth, value_tiles * width * self.is_latent)
        k = self._by_key("k", problem.k, problem.depth, keys, columns)
        v = None if self.is_latent else self._by_key("v", problem.v, problem.sizes[Axis.N], keys, width)
        if self.is_latent:
            arguments.limit(problem.sizes[Axis.N], problem.depth)
        stores = [store for store in problem.stores if Axis.N in store.target.axes]
        outputs = tuple(
            (store, self._output(number, store, schedule.slice)) for number, store in enumerate(stores)
        )
        skips = tuple(each for each in problem.conditions if self._is_uniform(each, rows, keys))
        facts = (*arguments.adjacent.items(), *sorted(arguments.int64), *arguments.requirements)
        plan = Plan(
            *(problem, self.target, schedule, value_tiles, self.is_packed, skips, facts, arguments),
            *(self.tensors, self.depth, q, k, v, outputs, output_depth),
        )
        check_budgets(declare(plan))
        return plan

    def _check(self, schedule: Schedule) -> None:
        rows, keys, width = schedule.tile
        heights = [self.unit * groups for groups in ((1, 2) if self.target.has_tmem else (1, 2, 3))]
        heights, unit = heights[: 1 if width > WIDEST else None], self._column_unit(width)
        is_whole = keys % 16 == width % unit == width // (1 + (width > WIDEST)) % schedule.slice == 0
        if not (rows in heights and is_whole and keys <= WIDEST and width <= self.widest):
            cause = (
                f"it has {' or '.join(map(str, heights))} queries, a multiple of 16 keys up to {WIDEST}, and "
                f"a multiple of {unit} columns up to {self.widest}, which `slice` divides"
            )
            raise tile.ProgramError(
                f"a tile of attention cannot be {rows} x {keys} x {width}", code="tile-shape", cause=cause
            )
        if schedule.scheduler == "stream_k":
            raise tile.ProgramError("attention's scheduler is static or dynamic", code="scheduler")

    def _by_query(self, read: Read, columns: Size) -> tile.Matrix:
        rows = rows_of(self.problem, self.is_packed)
        matrix = matrix_of(self.tensors[read.tensor.name], read, (Axis.M, Axis.N), (rows, columns))
        return (
            replace(matrix, walks=(tile.Walk(rows), matrix.walks[1]), outer=()) if self.is_packed else matrix
        )

    def _load(self, name: str, read: Read, matrix: tile.Matrix, rows: int, columns: int) -> Load:
        format = read.tensor.format
        is_uneven = name == "q" and self.problem.run
        transposed = matrix.adjacent is tile.ROWS and format.bits == 16 and not is_uneven
        layout = tile.SharedLayout.of(format, rows, _padded(columns), transposed=transposed)
        return Load(read, matrix, tile.Buffer(name, layout), tile.plan_load(matrix, layout))

    def _by_key(self, name: str, read: Read, size: Size, keys: int, columns: int) -> Load:
        """TMA takes a page at a time, if pages are whole repeats of the swizzle."""
        tensor = self.tensors[read.tensor.name]
        matrix = matrix_of(tensor, read, (Axis.K, Axis.N), (self.problem.sizes[Axis.K], size))
        load = self._load(name, read, matrix, keys, columns)
        axis, page = _page_of(read)
        if gcd(page, keys) < _LEAST_PAGE or not page or matrix.walks[1].axis is None:
            return load
        outer = tuple(each for each in range(len(read.indices)) if each not in (axis, matrix.walks[1].axis))
        paged = tile.Matrix(tensor, (tile.Walk(Size(None, page), axis), matrix.walks[1]), outer)
        via = tile.plan_load(paged, replace(load.buffer.layout, rows=gcd(page, keys)))
        return (
            replace(load, matrix=paged, via=via, page=gcd(page, keys)) if isinstance(via, tile.Tma) else load
        )

    def _output(self, number: int, store: Store, columns: int) -> tile.Output:
        matrix = self._by_query(store.target, self.problem.sizes[Axis.N])
        uneven = tile.ROWS if self.problem.run else None
        return tile.Output.of(
            matrix, self.unit // tile.WARPGROUP, columns, uneven=uneven, name=f"out{number}"
        )

    def _is_uniform(self, condition: Expr, rows: int, keys: int) -> bool:
        """Whether it has one value for all the queries and keys of a step."""
        blocks = {Axis.K: keys, Axis.M: 0 if self.is_packed or self.problem.run else rows}
        blocks |= {self.problem.sharing[0]: 0} if self.is_packed and self.problem.sharing else {}
        return is_uniform(condition, blocks)


def is_uniform(condition: Expr, blocks: Mapping[Axis, int]) -> bool:
    """Whether it has one value all over each aligned block of these sizes. A size of 0 is no such block."""
    return all(
        isinstance(x, Coordinate)
        and blocks[x.axis]
        and (x.times, x.plus, x.over % blocks[x.axis]) == (1, 0, 0)
        for x in condition.walk()
        if not x.children and x.axes & blocks.keys()
    )


def check_budgets(program: tile.Program) -> None:
    tile.share_registers(program.roles, {role: role.holds or 0 for role in program.roles})
    used = {
        tile.Space.SHARED: program.shared_bytes,
        tile.Space.TMEM: program.tmem[-1].end if program.tmem else 0,
    }
    for space, most in ((tile.Space.SHARED, SHARED_BYTES), (tile.Space.TMEM, TMEM_COLUMNS)):
        if used[space] > most:
            code = "smem-overflow" if space is tile.Space.SHARED else "tmem-overflow"
            raise tile.ProgramError(f"this schedule {space.shortage(used[space])}", code=code)


def section_of(bytes_of_a_head: int) -> int:
    """One of few values, so that calls of many lengths share a kernel."""
    return next((heads for heads in (64, 16, 4) if heads * bytes_of_a_head <= _L2_BYTES), 1)


def _page_of(read: Read) -> tuple[int, int]:
    """The axis and the size of a page, for a read such as `k[table[j / 16], j % 16, d]`; else a size of 0."""
    for axis, index in enumerate(read.indices):
        match index:
            case Apply(
                function="%",
                operands=(Coordinate(axis=Axis.K, times=1, plus=0, over=1), Number(value=int(page))),
            ):
                others = (x for other in read.indices if other is not index for x in other.walk())
                keys = (x for x in others if isinstance(x, Coordinate) and x.axis is Axis.K)
                if page > 0 and all((x.times, x.plus, x.over % page) == (1, 0, 0) for x in keys):
                    return axis, page
    return 0, 0

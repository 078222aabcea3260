"""From a problem, a call and the keys that the user set to a plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from math import gcd
from typing import Any, TypeVar

from bwgen import tile
from bwgen.errors import ScheduleError
from bwgen.fuse.attention import Attention
from bwgen.fuse.problem import Apply, Axis, Coordinate, Number, Read, Store
from bwgen.isa.formats import Format
from bwgen.isa.targets import SHARED_BYTES, TMEM_COLUMNS, Target
from bwgen.kernels.attention.heuristics import PANEL, Heuristics, up
from bwgen.kernels.attention.plan import WIDEST, Load, Plan, Schedule, group_rows, rows_of
from bwgen.kernels.attention.program import declare
from bwgen.kernels.common.matrices import matrix_of
from bwgen.signature import Call, Size

P = TypeVar("P")
KEYS = ("tile", "stages", "scheduler", "raster", "slice", "cluster", "a_source", "promote_every")

_PAGE_FETCH = (
    64  # bytes that L2 reads at once. More would reach into the next head, where heads are 80 or 96.
)
_LEAST_PAGE = 8  # keys: a box starts where the swizzle does
_POLYNOMIAL_PERIOD = 8  # on Blackwell, where exponentials would take as long as the products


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


def _padded(columns: int) -> int:
    return up(columns, PANEL) if columns > PANEL else 1 << (columns - 1).bit_length()


class _Planner(Heuristics):
    def plan(self, schedule: Schedule, output_depth: int) -> Plan:
        problem, (rows, keys, width) = self.problem, schedule.tile
        self._check(schedule)
        self.arguments = arguments = tile.Arguments(problem.tensors, self.call)
        self.tensors = {each.name: tile.GlobalTensor(each, arguments) for each in problem.tensors}
        value_tiles = up(self.columns, width) // width
        arguments.limit(problem.depth, self.depth)
        arguments.limit(problem.sizes[Axis.N], value_tiles * width)
        q = self._load(
            "q",
            problem.q,
            self._by_query(problem.q, problem.depth),
            group_rows(self.target, rows) if self.target.has_tmem else rows,
            self.depth,
        )
        columns = max(self.depth, value_tiles * width * self.is_latent)
        group = schedule.cluster[0] if self.target.has_tmem else 1
        self.sharers = schedule.cluster[0] // group
        border = width // 2 * self._shares_out(schedule)
        k = self._by_key("k", problem.k, problem.depth, keys // group, columns - border)
        k = replace(k, first_column=border)
        k = self._converted(
            k, k.buffer.layout.format if q.buffer.layout.bits == 8 else q.buffer.layout.format
        )
        v = self._by_key("v", problem.k, problem.depth, keys, border) if border else None
        if not self.is_latent:
            v = self._by_key("v", problem.v, problem.sizes[Axis.N], keys, width // group)
            v = self._converted(v, self.weights, transposed=self.is_promoted)
        self._check_cluster(schedule, k, v)
        if self.is_latent:
            arguments.limit(problem.sizes[Axis.N], problem.depth)
        stores = [store for store in problem.stores if Axis.N in store.target.axes]
        outputs = tuple((store, self._output(number, store, schedule)) for number, store in enumerate(stores))
        facts = (*arguments.adjacent.items(), *sorted(arguments.int64), *arguments.requirements)
        plan = Plan(
            problem=problem,
            target=self.target,
            schedule=schedule,
            depth=self.depth,
            value_tiles=value_tiles,
            weights=self.weights,
            polynomial_period=_POLYNOMIAL_PERIOD * self.target.has_tmem,
            overlaps=bool(v),
            is_streamed=self.rows <= rows * self.sharers
            and value_tiles == 1
            and (self.is_packed or self.heads == 1),
            is_packed=self.is_packed,
            q=q,
            k=k,
            v=v,
            outputs=outputs,
            output_depth=output_depth,
            skips=self.skips(schedule.tile),
            clear=next(iter(self.uniform(schedule.tile, problem.everywhere)), None),
            facts=facts,
            arguments=arguments,
            tensors=self.tensors,
        )
        if problem.score.children and plan.groups > 1:  # the formula then keeps the FMA pipe busy
            plan = replace(plan, polynomial_period=2 * plan.polynomial_period)
        try:
            check_budgets(declare(plan))
        except tile.ProgramError as error:
            if error.code != "register-overflow" or self.target.has_tmem:
                raise
            plan = replace(plan, overlaps=False)  # so that the weights take the scores' registers
            check_budgets(declare(plan))
        return plan

    def _shares_out(self, schedule: Schedule) -> bool:
        """It pays where several tiles read a cache. Under one, memory is the bound."""
        _, keys, width = schedule.tile
        has_room = keys <= 64 and schedule.stages > 1 and schedule.a_source == "smem"
        is_as_stored = self.problem.k.tensor.format is self.problem.q.tensor.format
        is_whole = width > WIDEST and width >= self.columns and self.rows > 64
        return is_whole and has_room and is_as_stored and not self.target.has_tmem

    def _check(self, schedule: Schedule) -> None:
        rows, keys, width = schedule.tile
        heights, unit = self.heights[: 1 if width > WIDEST else None], self.column_unit(width)
        depth = 256 // self.weights.bits
        is_whole = keys % depth == width % unit == width // (1 + (width > WIDEST)) % schedule.slice == 0
        if not (rows in heights and is_whole and keys <= WIDEST and width <= self.widest):
            cause = (
                f"it has {' or '.join(map(str, heights))} queries, a multiple of {depth} keys up to {WIDEST},"
                f" and a multiple of {unit} columns up to {self.widest}, which `slice` divides"
            )
            raise tile.ProgramError(
                f"a tile of attention cannot be {rows} x {keys} x {width}", code="tile-shape", cause=cause
            )
        if schedule.scheduler == "stream_k" and not self.can_cut:
            cause = "stream_k takes Hopper, and neither packed sequences nor blocks to skip"
            raise tile.ProgramError(
                "this attention's scheduler is static or dynamic", code="scheduler", cause=cause
            )
        if schedule.a_source not in ("smem", *["registers"] * (not self.target.has_tmem)):
            message = f"on {self.target} the queries cannot come from {schedule.a_source}"
            raise tile.ProgramError(message, code="a-source", cause="on Hopper registers can hold them")
        if schedule.promote_every and not self.is_promoted:
            raise tile.ProgramError(
                "only Hopper's products with 8-bit weights are promoted", code="promotion"
            )

    def _check_cluster(self, schedule: Schedule, k: Load, v: Load | None) -> None:
        pages = (0,) if self.target.has_tmem else (0, schedule.tile[1])
        loads = [x for x in (k, v) if x]
        are_plain = all(isinstance(x.via, tile.Tma) and x.page in pages and not x.converted for x in loads)
        can_pair = self.is_even and v and schedule.tile[0] > 64
        can_share = are_plain and (can_pair if self.target.has_tmem else self.are_rows_alike)
        if schedule.cluster != (1, 1) and not (schedule.cluster == (2, 1) and can_share):
            cause = "two tiles can share keys and values that all queries see, and that TMA loads as they are"
            cause += "; in a pair each has 128 queries or more" * self.target.has_tmem
            message = f"this attention cannot have a cluster of {tile.Cluster(*schedule.cluster)}"
            raise tile.ProgramError(message, code="cluster-shape", cause=cause)

    def _converted(self, load: Load, format: Format, transposed: bool = False) -> Load:
        stored = load.buffer.layout
        if stored.format is format and not transposed:
            return load
        transposed |= stored.transposed
        layout = tile.SharedLayout.of(format, stored.rows, stored.columns, transposed=transposed)
        return replace(load, converted=tile.Buffer(f"{load.buffer.name}_converted", layout))

    def _by_query(self, read: Read, columns: Size) -> tile.Matrix:
        rows = rows_of(self.problem, self.is_packed)
        matrix = matrix_of(self.tensors[read.tensor.name], read, (Axis.M, Axis.N), (rows, columns))
        return (
            replace(matrix, walks=(tile.Walk(rows), matrix.walks[1]), outer=()) if self.is_packed else matrix
        )

    def _load(self, name: str, read: Read, matrix: tile.Matrix, rows: int, columns: int) -> Load:
        format = read.tensor.format
        is_uneven = name == "q" and self.problem.run
        is_narrow_operand = name != "v" and self.problem.q.tensor.format.bits == 8  # must run along its depth
        transposed = matrix.adjacent is tile.ROWS and not (is_uneven or is_narrow_operand)
        layout = tile.SharedLayout.of(format, rows, _padded(columns), transposed=transposed)
        via = tile.plan_load(matrix, layout, sharers=1 if name == "q" else self.sharers)
        is_shared = isinstance(via, tile.Tma) and via.multicast
        return Load(read, matrix, tile.Buffer(name, layout, tile.COLUMNS if is_shared else None), via)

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
        box = replace(load.buffer.layout, rows=gcd(page, keys))
        via = tile.plan_load(paged, box, sharers=self.sharers, l2_promotion=_PAGE_FETCH)
        if not isinstance(via, tile.Tma):
            return load
        buffer = replace(load.buffer, multicast=tile.COLUMNS if via.multicast else None)
        return replace(load, matrix=paged, buffer=buffer, via=via, page=gcd(page, keys))

    def _output(self, number: int, store: Store, schedule: Schedule) -> tile.Output:
        matrix = self._by_query(store.target, self.problem.sizes[Axis.N])
        uneven = tile.ROWS if self.problem.run else None
        rows = group_rows(self.target, schedule.tile[0]) // tile.WARPGROUP
        return tile.Output.of(matrix, rows, schedule.slice, uneven=uneven, name=f"out{number}")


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

"""From a problem, a call and the keys that the user set to a plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import gcd, prod
from typing import Any, TypeVar

from bwgen import tile
from bwgen.errors import ScheduleError
from bwgen.fuse.attention import Attention
from bwgen.fuse.problem import Apply, Axis, Coordinate, Expr, Number, Read, Store
from bwgen.isa.formats import E4M3, Format
from bwgen.isa.targets import SHARED_BYTES, TMEM_COLUMNS, Target
from bwgen.kernels.attention.plan import GROUP_ROWS, WIDEST, Load, Plan, Schedule, rows_of
from bwgen.kernels.attention.program import declare
from bwgen.kernels.common.matrices import matrix_of
from bwgen.signature import Call, Size

P = TypeVar("P")
Shape = tuple[int, int, int]
KEYS = ("tile", "stages", "scheduler", "raster", "slice", "cluster", "a_source", "promote_every")

_L2_BYTES = 32 << 20  # that the keys and values of the heads at work may take
_PANEL = 64  # elements of a line that has the widest swizzle
_LEAST_PAGE = 8  # keys: a box starts where the swizzle does
_POLYNOMIAL_PERIOD = 8  # on Blackwell, where exponentials would take as long as the products
_GAIN_OF_THREE = 1.07  # warpgroups over two on Hopper: a softmax then has two others' products to hide behind
_LONG = 8192  # queries, from which a tall tile wastes little along a mask's edge
_PROMOTION = 16  # steps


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
        self.rows = self.queries * self.heads if self.is_packed else self.queries
        self.is_plain = not (problem.factor or problem.conditions or problem.score.children)
        self.is_latent = (
            problem.k is problem.v
            and self.columns <= self.depth > WIDEST
            and problem.q.tensor.format is problem.format
        )
        self.is_even = not (problem.first or problem.end or problem.conditions or problem.run)
        is_narrow = (
            problem.q.tensor.format.bits == 8 and problem.v.tensor.format is E4M3 and not self.is_latent
        )
        self.weights = E4M3 if is_narrow and problem.is_softmax and not problem.factor else problem.format
        self.is_promoted = self.weights is E4M3 and not target.has_tmem
        self.widest = WIDEST * (2 if self.is_latent and not target.has_tmem else 1) // (1 + self.is_promoted)

    def candidates(self, wanted: Mapping[str, Any]) -> Iterator[tuple[Schedule, int]]:
        """From the fastest, each with its slots for slices."""
        count = _up(self.columns, self.widest) // self.widest
        width = _up(tile.ceil_div(self.columns, count), self._column_unit(self.columns))
        bytes_of_a_head = 2 * self.keys * (self.depth + width) // (1 if self.is_packed else self.heads)
        scheduler = "static" if self.is_even and not self.target.has_tmem else "dynamic"
        raster = 1 if self.is_even else section_of(bytes_of_a_head)
        shapes = sorted(((*each, width) for each in self._tiles(width)), key=lambda x: -len(self._skips(x)))
        for shape in [wanted["tile"]] if "tile" in wanted else shapes:
            common = Schedule(shape, 2, scheduler, raster, 0, promote_every=_PROMOTION * self.is_promoted)
            common = replace(common, a_source=self._source_of_queries(shape))
            for cluster, stages in product(self._clusters(shape), self._stages(shape)):
                for columns, depth in ((64, 2), (32, 2), (32, 1), (16, 1), (32, 0)):
                    schedule = replace(common, cluster=cluster, stages=stages, slice=gcd(columns, shape[2]))
                    yield replace(schedule, **wanted), depth

    def _stages(self, shape: Shape) -> tuple[int, ...]:
        """Short steps need a third to cover a load's latency."""
        rows, keys, width = shape
        is_short = rows == self.unit or keys * width < 128 * 128
        return (*[3] * is_short, 2, *[1] * (keys <= 32))

    def _source_of_queries(self, shape: Shape) -> str:
        """On Hopper, two warpgroups have registers to spare for them if the scores need none."""
        rows, keys, width = shape
        has_room = rows <= 2 * self.unit and max(keys, width, self.depth) <= 128 and self.is_plain
        is_wide = self.problem.q.tensor.format.bits == 16
        return "registers" if has_room and is_wide and not self.target.has_tmem else "smem"

    def _clusters(self, shape: Shape) -> tuple[tuple[int, int], ...]:
        """A pair halves what each SM loads, and reads from shared memory, of the keys and values."""
        is_full = _up(self.rows, 2 * shape[0]) <= 1.05 * _up(self.rows, shape[0])
        pays = self.target.has_tmem and self.is_even and is_full and shape[2] >= 128
        return ((2, 1), (1, 1)) if pays else ((1, 1),)

    def _column_unit(self, width: int) -> int:
        """A part of the keys' buffer starts where a panel does."""
        if not self.is_latent or self.columns <= WIDEST:
            return 16
        return _PANEL * (2 if min(width, self.widest) > WIDEST else 1)

    def _tiles(self, width: int) -> Iterator[tuple[int, int]]:
        """On Hopper the scores, the weights and the output all lie in registers."""
        has_tmem, is_plain = self.target.has_tmem, self.is_plain
        if is_plain and not has_tmem and self._time_with(3) < _GAIN_OF_THREE * self._time_with(2):
            if width <= 64 or (width <= 128 and self.is_promoted):
                yield 3 * self.unit, 128
            elif width <= 128 and (self.is_even or (self.queries >= _LONG and not self.problem.first)):
                yield 3 * self.unit, 80
        groups = 1 if width > (128 if has_tmem else WIDEST) else 2
        is_wide = width > 128 or self.rows <= self.unit  # or bound by memory, where more in flight is slower
        keys = 128 if has_tmem or not is_wide else 96 if 128 < width <= 192 and is_plain else 64
        for count in range(min(groups, tile.ceil_div(self.rows, self.unit)), 0, -1):
            yield from ((count * self.unit, each) for each in dict.fromkeys((keys, 64, min(keys, 64) // 2)))

    def _time_with(self, groups: int) -> int:
        """In warpgroups' tiles, for the SM that has most."""
        batches = prod(self.call.size(self.problem.sizes[axis]) for axis in self.problem.batch_axes)
        tiles = (
            tile.ceil_div(self.rows, groups * self.unit) * batches // (self.heads if self.is_packed else 1)
        )
        return groups * tile.ceil_div(tiles, self.call.sms)

    def _skips(self, shape: Shape) -> tuple[Expr, ...]:
        """The conditions that have one value for all the queries and keys of a step."""
        blocks = {Axis.K: shape[1], Axis.M: 0 if self.is_packed or self.problem.run else shape[0]}
        blocks |= {self.problem.sharing[0]: 0} if self.is_packed and self.problem.sharing else {}
        return tuple(each for each in self.problem.conditions if is_uniform(each, blocks))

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
        group = schedule.cluster[0] if self.target.has_tmem else 1
        self.sharers = schedule.cluster[0] // group
        k = self._by_key("k", problem.k, problem.depth, keys // group, columns)
        k = self._converted(
            k, k.buffer.layout.format if q.buffer.layout.bits == 8 else q.buffer.layout.format
        )
        v = None
        if not self.is_latent:
            v = self._by_key("v", problem.v, problem.sizes[Axis.N], keys, width // group)
            v = self._converted(v, self.weights, transposed=self.is_promoted)
        self._check_cluster(schedule, k, v)
        if self.is_latent:
            arguments.limit(problem.sizes[Axis.N], problem.depth)
        stores = [store for store in problem.stores if Axis.N in store.target.axes]
        outputs = tuple(
            (store, self._output(number, store, schedule.slice)) for number, store in enumerate(stores)
        )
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
            is_streamed=self.rows <= rows and value_tiles == 1 and (self.is_packed or self.heads == 1),
            is_packed=self.is_packed,
            q=q,
            k=k,
            v=v,
            outputs=outputs,
            output_depth=output_depth,
            skips=self._skips(schedule.tile),
            facts=facts,
            arguments=arguments,
            tensors=self.tensors,
        )
        try:
            check_budgets(declare(plan))
        except tile.ProgramError as error:
            if error.code != "register-overflow" or self.target.has_tmem:
                raise
            plan = replace(plan, overlaps=False)  # so that the weights take the scores' registers
            check_budgets(declare(plan))
        return plan

    def _check(self, schedule: Schedule) -> None:
        rows, keys, width = schedule.tile
        heights = [self.unit * groups for groups in ((1, 2) if self.target.has_tmem else (1, 2, 3))]
        heights, unit = heights[: 1 if width > WIDEST else None], self._column_unit(width)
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
        if schedule.scheduler == "stream_k":
            raise tile.ProgramError("attention's scheduler is static or dynamic", code="scheduler")
        if schedule.a_source not in ("smem", *["registers"] * (not self.target.has_tmem)):
            message = f"on {self.target} the queries cannot come from {schedule.a_source}"
            raise tile.ProgramError(message, code="a-source", cause="on Hopper registers can hold them")
        if schedule.promote_every and not self.is_promoted:
            raise tile.ProgramError(
                "only Hopper's products with 8-bit weights are promoted", code="promotion"
            )

    def _check_cluster(self, schedule: Schedule, k: Load, v: Load | None) -> None:
        are_plain = v and all(isinstance(x.via, tile.Tma) and not (x.page or x.converted) for x in (k, v))
        if schedule.cluster != (1, 1) and not (schedule.cluster == (2, 1) and self.is_even and are_plain):
            cause = "two tiles can share keys and values that all queries see, and that TMA loads as they are"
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

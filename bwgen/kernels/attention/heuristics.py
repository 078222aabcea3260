"""Which schedules suit one call of attention, from the fastest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import gcd, prod
from typing import Any

from bwgen.fuse.attention import Attention
from bwgen.fuse.problem import Axis, Coordinate, Expr, Read
from bwgen.isa.formats import E4M3
from bwgen.isa.targets import Target
from bwgen.kernels.attention.plan import HEIGHTS, WIDEST, Schedule
from bwgen.signature import Call
from bwgen.tile import ceil_div

Shape = tuple[int, int, int]

PANEL = 64  # elements of a line that has the widest swizzle
_L2_BYTES = 32 << 20  # that the keys and values of the heads at work may take
_GAIN_OF_THREE = 1.07  # warpgroups over two on Hopper: a softmax then has two others' products to hide behind
_LONG = 8192  # queries, from which a tall tile wastes little along a mask's edge
_PROMOTION = 16  # steps


def up(number: int, multiple: int) -> int:
    return ceil_div(max(number, 1), multiple) * multiple


class Heuristics:
    """Its attributes hold whatever the schedule."""

    def __init__(self, problem: Attention, target: Target, call: Call) -> None:
        self.problem, self.target, self.call = problem, target, call
        q, v = problem.q.tensor.format, problem.v.tensor.format
        self.depth = up(call.size(problem.depth), 256 // q.bits)
        self.columns = call.size(problem.sizes[Axis.N])
        self.queries, self.keys = (max(call.size(problem.sizes[axis]), 1) for axis in (Axis.M, Axis.K))
        self.heads = call.size(problem.sharing[1]) if problem.sharing else 1
        self.is_packed = up(self.queries, 128) * self.heads > 1.1 * up(self.queries * self.heads, 128)
        self.rows = self.queries * self.heads if self.is_packed else self.queries
        self.is_plain = not (problem.factor or problem.conditions or problem.score.children)
        self.is_even = not (problem.first or problem.end or problem.conditions or problem.run)
        self.is_latent = (
            problem.k is problem.v and self.columns <= self.depth > WIDEST and q is problem.format
        )
        is_narrow = q.bits == 8 and v is E4M3 and not self.is_latent
        self.weights = E4M3 if is_narrow and problem.is_softmax and not problem.factor else problem.format
        self.is_promoted = self.weights is E4M3 and not target.has_tmem
        # On Blackwell, 64 rows leave a thread too few neighbouring weights to fill a word of bytes.
        self.heights = HEIGHTS[target.unit][self.weights is E4M3 and target.has_tmem :]
        self.widest = 2 * WIDEST if self.is_latent else WIDEST // (1 + self.is_promoted)

    def candidates(self, wanted: Mapping[str, Any]) -> Iterator[tuple[Schedule, int]]:
        """Each with its slots for slices."""
        count = up(self.columns, self.widest) // self.widest
        width = up(ceil_div(self.columns, count), self.column_unit(self.columns))
        bytes_of_a_head = 2 * self.keys * (self.depth + width) // (1 if self.is_packed else self.heads)
        scheduler = "static" if self.is_even and not self.target.has_tmem else "dynamic"
        raster = 1 if self.is_even else section_of(bytes_of_a_head)
        shapes = sorted(((*each, width) for each in self._tiles(width)), key=lambda x: -len(self.skips(x)))
        for shape in [wanted["tile"]] if "tile" in wanted else shapes:
            common = Schedule(shape, 2, scheduler, raster, 0, promote_every=_PROMOTION * self.is_promoted)
            common = replace(common, a_source=self._source_of_queries(shape))
            for cluster, stages in product(self._clusters(shape), self._stages(shape)):
                for columns, depth in ((64, 2), (32, 2), (32, 1), (16, 1), (32, 0)):
                    schedule = replace(common, cluster=cluster, stages=stages, slice=gcd(columns, shape[2]))
                    yield replace(schedule, **wanted), depth

    def column_unit(self, width: int) -> int:
        """A part of the keys' buffer starts where a panel does."""
        if not self.is_latent or self.columns <= WIDEST:
            return 16
        return PANEL * (2 if width > WIDEST else 1)

    def skips(self, shape: Shape) -> tuple[Expr, ...]:
        return self.uniform(shape, *self.problem.conditions, self.problem.anywhere)

    def uniform(self, shape: Shape, *conditions: Expr | None) -> tuple[Expr, ...]:
        """Those that have one value for all the queries and keys of a step."""
        blocks = {Axis.K: shape[1], Axis.M: 0 if self.is_packed or self.problem.run else shape[0]}
        blocks |= {self.problem.sharing[0]: 0} if self.is_packed and self.problem.sharing else {}
        return tuple(each for each in dict.fromkeys(conditions) if each and is_uniform(each, blocks))

    def _tiles(self, width: int) -> Iterator[tuple[int, int]]:
        """Registers bound a tile on Hopper, and tensor memory on Blackwell."""
        has_tmem = self.target.has_tmem
        yield from () if has_tmem else self._tiles_of_three(width)
        tallest = 64 if width > WIDEST else 256 if has_tmem and width <= 128 else 128
        enough = max(2 * up(self.rows, 64) - 1, self.heights[0])
        heights = [rows for rows in self.heights if rows <= min(tallest, enough)]
        keys = 128 if has_tmem or width <= 128 else 96 if width <= 192 and self.is_plain else 64
        if self.rows <= 64 and not has_tmem:  # memory bounds it, and is slower with more bytes in flight
            keys = 64
        yield from product(heights[::-1], dict.fromkeys((keys, 64, 32)))

    def _tiles_of_three(self, width: int) -> Iterator[tuple[int, int]]:
        """They leave no registers for a formula on the scores, or for a loader that looks up pages."""
        is_paged = any(isinstance(x, Read) for index in self.problem.k.indices for x in index.walk())
        if is_paged or not self.is_plain or self._time_with(192) >= _GAIN_OF_THREE * self._time_with(128):
            return
        if width <= 64 or (width <= 128 and self.is_promoted):
            yield 192, 128
        elif width <= 128 and (self.is_even or (self.queries >= _LONG and not self.problem.first)):
            yield 192, 80

    def _time_with(self, height: int) -> int:
        """In rows, for the SM that has most."""
        batches = prod(self.call.size(self.problem.sizes[axis]) for axis in self.problem.batch_axes)
        tiles = ceil_div(self.rows, height) * batches // (self.heads if self.is_packed else 1)
        return height * ceil_div(tiles, self.call.sms)

    def _stages(self, shape: Shape) -> tuple[int, ...]:
        """Short steps need a third to cover a load's latency."""
        rows, keys, width = shape
        is_short = rows == 64 or keys * width < 128 * 128
        return (*[3] * is_short, 2, *[1] * (keys <= 32))

    def _source_of_queries(self, shape: Shape) -> str:
        """On Hopper, two warpgroups have registers to spare for them if the scores need none."""
        has_room = (
            max(*shape, self.depth) <= 128 and self.is_plain and self.problem.q.tensor.format.bits == 16
        )
        return "registers" if has_room and not self.target.has_tmem else "smem"

    def _clusters(self, shape: Shape) -> tuple[tuple[int, int], ...]:
        """A pair halves what each SM loads, and reads from shared memory, of the keys and values."""
        rows, _, width = shape
        is_full = rows > 64 and up(self.rows, 2 * rows) <= 1.05 * up(self.rows, rows)
        pays = self.target.has_tmem and self.is_even and is_full and width >= 128
        return ((2, 1), (1, 1)) if pays else ((1, 1),)


def is_uniform(condition: Expr, blocks: Mapping[Axis, int]) -> bool:
    """Whether it has one value all over each aligned block of these sizes. A size of 0 is no such block."""
    return all(
        isinstance(x, Coordinate)
        and blocks[x.axis]
        and (x.times, x.plus, x.over % blocks[x.axis]) == (1, 0, 0)
        for x in condition.walk()
        if not x.children and x.axes & blocks.keys()
    )


def section_of(bytes_of_a_head: int) -> int:
    """One of few values, so that calls of many lengths share a kernel."""
    return next((heads for heads in (64, 16, 4) if heads * bytes_of_a_head <= _L2_BYTES), 1)

"""Which schedules suit one call of attention, from the fastest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product, takewhile
from math import gcd, prod
from typing import Any

from bwgen.fuse.attention import FEW_KEYS, FEW_ROWS, Attention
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
_FINEST = 64, 16  # queries and keys of a step
_TEAM = 8  # tiles that go in step where they are cut: so many heads of a key fill a page of DRAM
_MOST_CUT = 32  # tiles for each SM, since each must count the steps of all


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
        self.batches = {axis: call.size(problem.sizes[axis]) for axis in problem.batch_axes}  # in tiles
        if self.is_packed and problem.sharing:
            self.batches[problem.sharing[0]] = ceil_div(self.batches[problem.sharing[0]], self.heads)
        tables = (
            x for each in (problem.first, problem.end) if each for x in each.walk() if isinstance(x, Read)
        )
        self.uneven = self.batches.keys() & {axis for table in tables for axis in table.axes}
        self.is_plain = not (problem.factor or problem.conditions or problem.score.children)
        self.is_even = not (problem.first or problem.end or problem.conditions or problem.run)
        masks = (each for each in (problem.first, problem.end, *problem.conditions) if each)
        along = {Axis.M, *([problem.sharing[0]] if self.is_packed and problem.sharing else [])}
        self.are_rows_alike = not problem.run and all(each.axes.isdisjoint(along) for each in masks)
        self.is_latent = (
            problem.k is problem.v and self.columns <= self.depth > WIDEST and q is problem.format
        )
        is_narrow = q.bits == 8 and v is E4M3 and not self.is_latent
        self.weights = E4M3 if is_narrow and problem.is_softmax and not problem.factor else problem.format
        self.is_promoted = self.weights is E4M3 and not target.has_tmem
        # On Blackwell, 64 rows leave a thread too few neighbouring weights to fill a word of bytes.
        self.heights = HEIGHTS[target.unit][self.weights is E4M3 and target.has_tmem :]
        self.can_cut = not (target.has_tmem or problem.run or self.skips((*_FINEST, 0)))
        self.widest = 2 * WIDEST if self.is_latent else WIDEST // (1 + self.is_promoted)

    def candidates(self, wanted: Mapping[str, Any]) -> Iterator[tuple[Schedule, int]]:
        """Each with its slots for slices."""
        count = up(self.columns, self.widest) // self.widest
        width = up(ceil_div(self.columns, count), self.column_unit(self.columns))
        bytes_of_a_head = 2 * self.keys * (self.depth + width) // (1 if self.is_packed else self.heads)
        scheduler = "static" if self.is_even and not self.target.has_tmem else "dynamic"
        if self.can_cut and self.rows <= FEW_ROWS and self._tiles_of(64) <= self.call.sms:
            scheduler = "static"  # it starts sooner, and there is nothing to hand out
        scheduler = wanted.get("scheduler", "stream_k" if self._cuts_pay() else scheduler)
        raster = 1 if self.is_even else section_of(bytes_of_a_head)
        shapes = sorted(((*each, width) for each in self._tiles(width)), key=lambda x: -len(self.skips(x)))
        for shape in [wanted["tile"]] if "tile" in wanted else shapes:
            common = Schedule(shape, 2, scheduler, raster, 0, promote_every=_PROMOTION * self.is_promoted)
            common = replace(common, a_source=self._source_of_queries(shape))
            for cluster, stages in product(self._clusters(shape), self._stages(shape)):
                if scheduler == "stream_k" and not self.is_even:
                    common = replace(common, raster=self._team(shape[0] * wanted.get("cluster", cluster)[0]))
                for columns, depth in ((64, 2), (32, 2), (32, 1), (16, 1), (32, 0)):
                    schedule = replace(common, cluster=cluster, stages=stages, slice=gcd(columns, shape[2]))
                    yield replace(schedule, **wanted), depth

    def _cuts_pay(self) -> bool:
        """As in decoding: few rows, which see as many keys as a table says."""
        return (
            self.can_cut
            and prod(self.batches[axis] for axis in self.uneven) > 1
            and self.rows <= FEW_ROWS
            and self.keys > FEW_KEYS
            and self._tiles_of(FEW_ROWS) <= _MOST_CUT * self.call.sms
        )

    def _team(self, height: int) -> int:
        """Of the neighbouring tiles that have the same keys."""
        alike = takewhile(lambda axis: axis not in (*self.uneven, self.problem.parts), reversed(self.batches))
        tiles = ceil_div(self.rows, height) * prod(self.batches[axis] for axis in alike)
        return gcd(tiles, _TEAM if self.call.sms >= 8 * _TEAM else 2)

    def _tiles_of(self, height: int) -> int:
        return ceil_div(self.rows, height) * prod(self.batches.values())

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
            keys = 128 if (self.depth + width) * self.problem.k.tensor.format.bits <= 2048 else 64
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
        return height * ceil_div(self._tiles_of(height), self.call.sms)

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
        # Two tiles of latent heads load so much that L2 costs them power.
        pays |= not self.target.has_tmem and width > WIDEST and ceil_div(self.rows, rows) % 2 == 0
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

"""A tile's queries, and the blocks of keys that any of them sees, from the last block to the first."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import reduce

from bwgen import tile
from bwgen.fuse.problem import Apply, Axis, Coordinate, Expr, Read
from bwgen.kernels.attention.plan import Load, Plan, Tiling
from bwgen.kernels.common.formulas import Point
from bwgen.tile import Condition, Int, Reg, Work


class Queries:
    """The scheduler's columns are the rows of attention, so that heads and a cluster can be its rows."""

    def __init__(self, plan: Tiling, work: Work) -> None:
        self.plan, self.end, self.cta = plan, work.end[1], work.row
        self.row = work.column + work.row * plan.rows if plan.ctas > 1 else work.column
        places = dict(zip(plan.problem.batch_axes, work.batch, strict=False))
        if plan.packing:
            places[plan.packing[0]] = places[plan.packing[0]] * tile.extent(plan.packing[1])
        self.origin = Point(plan.tensors, {**places, Axis.M: self.row}, work.run)
        self.column = work.batch[-1] * plan.width if plan.value_tiles > 1 else 0

    def places(self, row: Int) -> dict[Axis, Int]:
        if not self.plan.packing:
            return {Axis.M: row}
        axis, heads = self.plan.packing
        query, head = tile.divided(row, tile.size_of(heads), "packed_heads")
        return {Axis.M: query, axis: self.origin.places[axis] + head}

    def window(self, read: Read, matrix: tile.Matrix, row: Int, column: Int) -> tile.Window:
        def lookup(down: Int, across: Int) -> list[Int]:
            return self.origin.at({**self.places(down), Axis.N: across}).indices(read)

        outer = tuple(self.origin.index(read.indices[axis]) for axis in matrix.outer)
        return tile.Window(matrix, (row, column), outer, lookup)

    def stretch(self, row: Int) -> tuple[Int, Int]:
        """The first key that a row may see, and the end of those. A row past the last stands for the last."""
        problem, keys = self.plan.problem, self.plan.size(Axis.K)
        point = self.origin.at(self.places(tile.least(row, self.end - 1)))
        first = tile.least(tile.most(point.index(problem.first), 0), keys) if problem.first else 0
        return first, tile.most(tile.least(point.index(problem.end), keys), 0) if problem.end else keys


class Steps:
    """Every role makes its own, with the whole warp. A tile that sees no key has one step, all masked."""

    def __init__(self, plan: Tiling, work: Work, clears: bool = False) -> None:
        self.plan, self.queries, keys = plan, Queries(plan, work), plan.size(Axis.K)
        # Every row sees all of the keys between the inner two.
        self.first, self.end, self._inner = (
            self._of_corners() if _has_rising_bounds(plan) else self._of_rows()
        )
        start = self.first // plan.alignment * plan.alignment
        self.count = tile.named("steps", tile.most(tile.ceil_div(self.end - start, plan.keys), 1))
        self.is_empty: Condition = False
        if plan.is_cut:  # by the steps of its neighbour, which may have more
            passed, self.is_empty = (
                tile.least(work.split.first, self.count - 1),
                work.split.first >= self.count,
            )
            start, self.count = start + passed * plan.keys, tile.least(work.split.end, self.count) - passed
        self._key = tile.variable(start + (self.count - 1) * plan.keys, "key")
        if plan.skips:
            self._skip_to_first(start)
        self.owned = self._owned() if clears else (0, keys)

    def _of_corners(self) -> tuple[Int, Int, list[Int]]:
        rows = self.queries.row, self.queries.row + (self.plan.rows - 1)
        (first, inner_end), (inner_first, end) = (map(_uniform, self.queries.stretch(row)) for row in rows)
        return tile.least(first, end) if self.plan.problem.first else 0, end, [inner_first, inner_end]

    def _of_rows(self) -> tuple[Int, Int, list[Int]]:
        stretches, keys = self._stretches(), self.plan.size(Axis.K)
        sees = [first < end for first, end in stretches]
        ends = [tile.choose(x, end, 0) for x, (_, end) in zip(sees, stretches, strict=True)]
        end = over_rows(ends, tile.MAX)
        firsts = [tile.choose(x, first, keys) for x, (first, _) in zip(sees, stretches, strict=True)]
        first = tile.least(over_rows(firsts, tile.MIN), end) if self.plan.problem.first else 0
        rules = zip(zip(*stretches, strict=True), (tile.MAX, tile.MIN), strict=True)
        return first, end, [over_rows(bounds, rule) for bounds, rule in rules]

    def _stretches(self) -> list[tuple[Int, Int]]:
        """Of the rows that this lane looks at."""
        problem, queries = self.plan.problem, self.queries
        axes = {axis for bound in (problem.first, problem.end) if bound for axis in bound.axes}
        if axes.isdisjoint(queries.places(0)):
            return [queries.stretch(queries.row)]
        return [
            queries.stretch(queries.row + tile.lane_index() + down) for down in range(0, self.plan.rows, 32)
        ]

    @property
    def key(self) -> Reg:
        """The first of the step at hand."""
        return tile.held(self._key)

    def rest(self) -> Iterator[tuple[Int, Reg]]:
        """A loop on the GPU over the steps after the first: its number, and the key of the step before."""
        for step in tile.loop(1, self.count, name="step"):
            before = self.key
            self._advance()
            yield step, before

    def loads(self, plan: Plan, own: Collection[Load]) -> Iterator[tuple[Load, Reg]]:
        """Those of `own`, each with its key. The keys run one step ahead of the values, as their MMAs do."""
        q, k, v = plan.q, plan.k, plan.v
        if plan.is_shared_out:  # the values are keys too
            yield from ((load, self.key) for load in (k, v, q) if load and load in own)
            for _ in self.rest() if k in own or v in own else ():
                yield from ((load, self.key) for load in (k, v) if load and load in own)
            return
        yield from ((load, self.key) for load in (k, q) if load in own)
        for _, before in self.rest() if k in own or v in own else ():
            yield from ((load, key) for load, key in ((k, self.key), (v, before)) if load and load in own)
        if v and v in own:
            yield v, self.key

    def clear_unused(self, values: tile.SharedTile, key: Int, barrier: tile.Barrier) -> None:
        """A weight of 0 does not stop a NaN in the tensor cores, so the rows that nobody owns are zeroed."""
        first, end = (bound - key for bound in self.owned)
        with tile.when(tile.any_of(first > 0, end < self.plan.keys), "unused_keys"):
            values.keep_rows(first, end)
            barrier.sync()

    def all(self) -> Iterator[Reg]:
        return (key for _, key in self.numbered())

    def numbered(self) -> Iterator[tuple[Int, Reg]]:
        for step in tile.loop(self.count, name="step", empty=False):
            with tile.when(step > 0, "advance"):
                self._advance()
            yield step, self.key

    def _advance(self) -> None:
        self._key.set(self._key - self.plan.keys)
        if self.plan.skips:
            self._find_kept()

    def _is_kept(self, key: Int) -> Condition:
        point = self.queries.origin.at({Axis.K: key})
        return tile.all_of(*(point.value(condition) for condition in self.plan.skips))

    def _find_kept(self) -> None:
        """Each lane looks at one of the next 32 blocks."""
        keys = self.plan.keys
        with tile.block("kept") as leave:
            for _ in tile.loop(self.key // (32 * keys) + 1, name="blocks", empty=False):
                own = self.key - tile.lane_index() * keys
                found = over_rows([tile.choose(tile.all_of(own >= 0, self._is_kept(own)), own, -1)], tile.MAX)
                self._key.set(tile.choose(found >= 0, found, self.key - 32 * keys))
                leave.when(found >= 0)

    def _skip_to_first(self, start: Int) -> None:
        kept = tile.variable(0, "kept")
        for first in tile.loop(0, self.count, 32, name="blocks", empty=False):
            number = first + tile.lane_index()
            kept += tile.choose(
                tile.all_of(number < self.count, self._is_kept(start + number * self.plan.keys)), 1, 0
            )
        count = over_rows([tile.held(kept)], tile.ADD)
        self.count, self.is_empty = tile.most(count, 1), count == 0
        with tile.when(count > 0, "first_kept"):
            self._find_kept()

    def is_mixed(self, key: Int) -> Condition:
        """Whether a condition other than the bounds may fail in the step."""
        if not (self.plan.by_element and self.plan.clear):
            return bool(self.plan.by_element)
        return tile.is_not(self.queries.origin.at({Axis.K: key}).value(self.plan.clear))

    def is_edge(self, key: Int) -> Condition:
        """Whether some row does not see all of the step's keys."""
        starts_late = key < self._inner[0] if self.plan.problem.first else False
        return tile.any_of(starts_late, key + self.plan.keys > self._inner[1], self.is_empty)

    def _first_of_sequence(self) -> Int:
        """For a tile that sees no key, and so takes its one step anywhere."""
        problem, queries = self.plan.problem, self.queries
        assert problem.first
        places = queries.places(queries.row if problem.run else 0) | (
            {problem.parts: 0} if problem.parts else {}
        )
        return tile.most(queries.origin.at(places).index(problem.first), 0)

    def _owned(self) -> tuple[Int, Int]:
        """Keys outside these may be no part of the sequence, and hold anything."""
        queries, keys, load = self.queries, self.plan.size(Axis.K), self.plan.stepped[-1]
        first, end = self.first, tile.most(self.end, queries.stretch(queries.end - 1)[1])
        if self.plan.problem.first and not self.plan.problem.run:
            first = tile.least(first, queries.stretch(0)[0])
        if self.plan.problem.first:
            first = tile.choose(self.first < self.end, first, self._first_of_sequence())
        if not load.page:  # past its last key a load gives zeros
            end = tile.choose(end == keys, end + self.plan.keys, end)
        return (tile.from_first_lane(first), tile.from_first_lane(end))


def about_how_many(plan: Plan, work: Work) -> Int:
    """Of a tile's steps. Each lane may ask about a tile of its own."""
    queries = Queries(plan, work)
    (first, _), (_, end) = map(queries.stretch, (queries.row, queries.row + (plan.rows - 1)))
    return tile.ceil_div(tile.most(end - first // plan.alignment * plan.alignment, 1), plan.keys)


def _has_rising_bounds(plan: Tiling) -> bool:
    """Whether a tile's first and last rows bound its keys. It spares each lane several rows.

    The backward kernel must also know which rows see nothing.
    """

    def rises(expr: Expr) -> bool:
        match expr:
            case Apply(function="+" | "minimum" | "maximum", operands=operands):
                return all(map(rises, operands))
            case Apply(function="-", operands=(left, right)) if Axis.M not in right.axes:
                return rises(left)
            case Apply(function="where", operands=(condition, yes, no)) if Axis.M not in condition.axes:
                return rises(yes) and rises(no)
        return isinstance(expr, Coordinate) or Axis.M not in expr.axes

    bounds = [each for each in (plan.problem.first, plan.problem.end) if each]
    axes = {axis for each in bounds for axis in each.axes}
    by_query_alone = Axis.M in axes and not (plan.packing and plan.packing[0] in axes)
    return isinstance(plan, Plan) and by_query_alone and all(map(rises, bounds))


def _uniform(value: Int) -> Int:
    """So that ptxas knows it to be the same in all lanes."""
    return over_rows([value], tile.MAX)


def may_hold_nan(plan: Tiling) -> bool:
    """Whether a step can load values that its sequence does not have."""
    return bool(plan.problem.first or plan.problem.end or plan.stepped[-1].page)


def over_rows(values: Sequence[Int], rule: tile.Merge) -> Int:
    """Of all of these, in all lanes."""
    if rule is tile.ADD:
        return tile.from_first_lane(tile.across_lanes([sum(values)], (1, 2, 4, 8, 16), rule)[0])
    own, of_warp = (tile.least, tile.least_of_warp) if rule is tile.MIN else (tile.most, tile.most_of_warp)
    return of_warp(reduce(own, values))

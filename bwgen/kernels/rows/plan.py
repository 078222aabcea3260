"""Which threads take which points of a nest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from weakref import WeakKeyDictionary

from bwgen import tile
from bwgen.fuse.rows import Rows
from bwgen.isa.targets import MOST_THREADS, Target
from bwgen.kernels.rows.nest import Axis, Loop, Nest
from bwgen.kernels.rows.vectors import Vector, Vectors
from bwgen.lang.nodes import Read
from bwgen.signature import Call, spelled
from bwgen.tile import ceil_div

_LEAST_THREADS, _USUAL_THREADS, _MANY_THREADS = 128, 256, 512
_POINTS = 32  # of a thread, at most. Half as many keep enough bytes in flight, and leave room for more CTAs.
_HELD_BITS = 64 * 32  # that a thread loads before it uses any
_OPERATIONS = 8192  # on all of a thread's points, beyond which the code would not stay in cache
_FEW_POINTS = 4096  # for each SM. The time is then one thread's, so each takes a single vector.
_LOADS = 16  # of one tensor in a lap, each of which may need an address of its own
_LONG_CHASE = (
    6  # loads, as in a bisection. ptxas runs one point's after another's, so only more warps hide them.
)
_SERIAL = 32  # vectors that one thread reduces sooner than a team could
_SMALL_TEAM, _MANY_ROWS = 64, 32  # threads; for each SM
_MANY_MOVED = 1 << 18  # elements
_CTAS_PER_SM = 8  # enough to even out, however they are placed

_nests: WeakKeyDictionary[Rows, Nest] = WeakKeyDictionary()


@dataclass(frozen=True)
class Spread:
    """A thread has `vector` adjacent places, then its neighbours have theirs, and all that `repeats`."""

    vector: int = 1
    threads: int = 1
    repeats: int = 1
    stride: int = 1  # between the numbers of those threads
    together: int = 1  # places of a vector that the axis cannot end among

    @property
    def points(self) -> int:
        return self.vector * self.repeats

    @property
    def span(self) -> int:
        return self.points * self.threads


@dataclass(frozen=True)
class RowsPlan:
    nest: Nest
    target: Target
    threads: int
    ctas_per_sm: int  # that ptxas must leave registers for
    team: tuple[int, int]  # how many threads share a row, and the stride between them
    spread_items: tuple[tuple[Axis, Spread], ...]
    vector_items: tuple[tuple[Read, Vector], ...]
    whole: tuple[Loop, ...]  # that take one lap, so that their values stay in registers
    ctas: int  # if not 0, rows are cut into parts until the grid has this many
    starts_early: bool
    answers: tuple[object, ...] = field(repr=False)  # all else that the kernel takes from a call
    arguments: tile.Arguments = field(compare=False, repr=False)

    @cached_property
    def spreads(self) -> dict[Axis, Spread]:
        return dict(self.spread_items)

    @cached_property
    def vectors(self) -> dict[Read, Vector]:
        return dict(self.vector_items)

    def team_of(self, loop: Loop) -> tuple[int, int]:
        """The threads that share a loop along a row: how many, and the stride between them."""
        spreads = [self.spreads[axis] for axis in loop.axes if self.spreads[axis].threads > 1]
        return prod(s.threads for s in spreads), min((s.stride for s in spreads), default=1)

    def describe(self) -> list[str]:
        lines = [f"{self.threads} threads in a CTA, {self.team[0]} to a row"]
        for axis, s in self.spread_items:
            where = "a CTA" if axis.loop is self.nest.grid else "a lap"
            where = "registers" if axis.loop in self.whole else where
            places = f"{s.repeats} x {s.threads} threads x {s.vector}"
            lines.append(f"{axis.name} < {spelled(axis.size)}: {places} in {where}")
        if self.ctas:
            lines.append("several CTAs may share a row")
        widths = dict.fromkeys(f"{read.tensor.name} by {v.width}" for read, v in self.vector_items if v.step)
        return [*lines, f"vectors: {', '.join(widths) or 'none'}"]


def plan_rows(rows: Rows, target: Target, call: Call) -> RowsPlan:
    if rows not in _nests:
        _nests[rows] = Nest(rows)
    return _Planner(_nests[rows], call).plan(target)


def _power_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _power_below(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


class _Planner:
    """`across` has the axes of the grid that run along memory. Without any, a row's own axes do."""

    def __init__(self, nest: Nest, call: Call) -> None:
        self.nest, self.call, self.arguments = nest, call, tile.Arguments(nest.tensors, call)
        self.vectors = Vectors(nest, self.arguments)
        self.streams = self.vectors.streams
        self.rows = list(nest.grid.children.values())
        self.across = [axis for axis in self.streams if axis.loop is nest.grid]
        self.bits = bits = sum(
            r.tensor.format.bits for reads in self.streams.values() for r in reads if r in nest.reads
        )
        self.points = _power_below(min(_POINTS, _HELD_BITS // max(bits, 1), _OPERATIONS // nest.operations))
        if nest.chase > _LONG_CHASE:
            self.points = min(self.points, 4)
        most = max(prod(self._length(each) for each in loop.path) for loop in nest.loops)
        self.usual_points = self.points // 4 * (1 if most <= call.sms * _FEW_POINTS else 3)
        self.vectors.choose(self.points)
        self.spreads = {
            axis: Spread(length, together=self.arguments.divisor(axis.size, length))
            for axis, length in self.vectors.lengths.items()
        }
        self.whole: list[Loop] = []

    def plan(self, target: Target) -> RowsPlan:
        """From the lowest, a thread's digits are for the first axis across, its team, and the rest."""
        grid, (team, lanes), is_transpose = self.nest.grid, self._team(), len(self.across) > 1
        threads = max(team * lanes, _USUAL_THREADS if is_transpose else _LEAST_THREADS)
        for loop in self.rows:  # so many threads have 64 registers each
            self._spread_row(loop, team, self.points // 2 if threads >= _MANY_THREADS else self.points)
        axes = [*self.across, *(axis for axis in grid.axes[::-1] if axis not in self.across)]
        repeats = 1 if threads >= _MANY_THREADS else _power_below(self.usual_points // self._held(grid))
        self._fill(axes, threads // team, repeats, lanes if is_transpose else threads)
        stride = self.spreads[axes[0]].threads if self.across else 1
        self._number(axes[1:] if self.across else axes, stride * team)
        for loop in self.nest.loops[1:]:
            inner = prod(
                self.spreads[a].threads for child in [*loop.children.values()][:1] for a in child.axes
            )
            self._number(self._fastest_first(loop), stride * inner)
        vectors = self.vectors.of_accesses()
        for tensor in self.nest.tensors:
            if tensor.blocked and tensor.role == "out":
                self.arguments.alignment(tensor, 4)  # of the words that clear its padding
        answers = (
            *self.arguments.adjacent.values(),
            *sorted(self.arguments.int64),
            *self.arguments.requirements,
        )
        items = tuple(self.spreads.items()), tuple(vectors.items())
        shape = threads, self._ctas_per_sm(threads), (team, stride), *items, tuple(self.whole), self._ctas()
        return RowsPlan(self.nest, target, *shape, self._starts_early(), answers, self.arguments)

    def _starts_early(self) -> bool:
        """Not if it transposes or gathers many elements, which takes every SM's L1.

        Early CTAs crowd onto the first SMs to be free, and find most of L1 taken for a gemm's shared memory.
        """
        lines = [(x, self.arguments.adjacent.get(x.tensor.name)) for x in self.nest.reads]
        gathers = any(
            isinstance(node, Read) and not node.axes.isdisjoint(self.across) and read.axes > node.axes
            for read, axis in lines
            if axis is not None
            for node in read.indices[axis].walk()
        )
        return not (gathers or len(self.across) > 1) or self._length(self.nest.grid) < _MANY_MOVED

    def _vectors(self, axis: Axis) -> int:
        return max(ceil_div(self.call.size(axis.size), self.spreads[axis].vector), 1)

    def _length(self, loop: Loop) -> int:
        """The points of one run of it. Stretches are guessed to share the loop out among them."""
        whole = prod(self.call.size(axis.size) for axis in loop.axes)
        shares = [
            prod(self.call.size(axis.size) for axis in r.first.axes | r.end.axes) if r.first and r.end else 1
            for r in self.nest.reductions
            if r.loop is loop
        ]
        return max(whole // max(min(shares, default=1), 1) if loop is not self.nest.column else whole, 1)

    def _held(self, loop: Loop) -> int:
        """The most points that a thread has in this loop and those inside it."""
        own = prod(self.spreads[axis].points for axis in loop.axes)
        return own * max(map(self._held, loop.children.values()), default=1)

    def _held_through(self, loop: Loop) -> int:
        return self._held(loop) * prod(self.spreads[a].points for each in loop.path[:-1] for a in each.axes)

    def _team(self) -> tuple[int, int]:
        """The threads along a row, and those across rows that must be neighbours."""
        longest = max(self.rows, key=self._work, default=None)
        work = self._work(longest) if longest else 1
        is_wide = prod(self.spreads[axis].vector for axis in self.across) > 8  # in totals, for 64 registers
        most = MOST_THREADS if longest in self.nest.revisited and not is_wide else _USUAL_THREADS
        if self.across:
            lanes = min(max(64 // self.spreads[self.across[0]].vector, 8), 32)
            lanes = min(lanes, _power_above(self._vectors(self.across[0])))
            return min(_power_above(work // 4), max(most // lanes, 16)) if work > _SERIAL else 1, lanes
        if longest is None:
            return 1, 1
        vector = self._held_through(longest)
        if vector == 1 or work * vector <= self.points * _MANY_THREADS:  # L2 has room for two to an SM
            most = min(most, _MANY_THREADS)
        are_many = self._length(self.nest.grid) >= self.call.sms * _MANY_ROWS and work <= MOST_THREADS
        if len(self.rows) > 1 and are_many and not self.nest.revisited:
            most = min(most, _SMALL_TEAM)  # whose CTA has other rows to load while one is reduced
        coalesced = min(work, 8 if vector > 2 else 32)
        return min(_power_above(max(ceil_div(work, max(self.usual_points // vector, 1)), coalesced)), most), 1

    def _work(self, loop: Loop) -> int:
        """The most threads that a loop along a row could keep busy."""
        vector = prod(self.spreads[axis].vector for axis in loop.axes)
        return ceil_div(self._length(loop), vector) * self._lanes(loop)

    def _lanes(self, loop: Loop) -> int:
        """That share the loops inside it, if only those run along memory. Its laps must be the warp's."""
        is_narrowed = any(r.loop is loop and (r.first or r.end) for r in self.nest.reductions)
        if self.across or is_narrowed or loop.parent is not self.nest.grid or {*loop.axes} & {*self.streams}:
            return 1
        inner = [self._work(child) for child in loop.children.values() if {*child.axes} & {*self.streams}]
        return min(_power_above(max(inner, default=1)), 32)

    def _fastest_first(self, loop: Loop) -> list[Axis]:
        return sorted(loop.axes, key=lambda axis: axis in self.streams)[::-1]

    def _spread_row(self, loop: Loop, threads: int, points: int) -> None:
        lanes, axes = min(self._lanes(loop), threads), self._fastest_first(loop)
        for child in loop.children.values():
            self._spread_row(child, lanes, points)
        most = _power_below(points // self._held_through(loop))
        if loop not in self.nest.revisited:
            most = min(most, _LOADS)
        needed = ceil_div(prod(map(self._vectors, axes)), threads // lanes)
        grain = _power_above(needed) if axes[1:] else _power_above(ceil_div(needed, 4))
        if self.across and axes[0].size.dim is not None and loop not in self.nest.revisited:
            grain = most  # it is likely a number of rows, which changes from call to call
        self._fill(axes, threads // lanes, min(ceil_div(needed, grain) * grain, most))
        fits = all(self.call.size(axis.size) <= self.spreads[axis].span for axis in axes)
        if fits and (loop in self.nest.revisited or all(axis.size.dim is None for axis in axes)):
            self.whole.append(loop)
            for axis in axes:
                self.arguments.limit(axis.size, self.spreads[axis].span)

    def _fill(self, axes: Sequence[Axis], threads: int, repeats: int, first: int = MOST_THREADS) -> None:
        """Shares them out, the fastest axis first. The last takes the rest, so its size does not matter."""
        for axis in axes:
            own, again = threads, repeats
            if axis is not axes[-1]:
                vectors, is_capped = self._vectors(axis), axis is axes[0] and first < threads
                slots = min(first if is_capped else threads * repeats, _power_above(vectors))
                while slots > 32 and -vectors % slots > vectors // 4:
                    slots //= 2
                own, again = min(slots, threads), max(slots // threads, 1)
            self.spreads[axis] = replace(self.spreads[axis], threads=own, repeats=again)
            threads, repeats = threads // own, repeats // again

    def _number(self, axes: Sequence[Axis], stride: int) -> None:
        for axis in axes:
            self.spreads[axis] = replace(self.spreads[axis], stride=stride)
            stride *= self.spreads[axis].threads

    def _ctas_per_sm(self, threads: int) -> int:
        """A large CTA alone would leave memory idle while it reduces. Two fit if each thread holds little."""
        words = self._held(self.nest.grid) * (32 + self.bits) // 32  # an f32 for each point, and its loads
        is_light = words <= 40 and self.nest.operations <= 64 and not self.across
        return 2 if threads == _MANY_THREADS and is_light else 1

    def _ctas(self) -> int:
        """A row is cut if it is long, and rows are few. Each part of a column repeats its reductions."""
        nest, wanted = self.nest, self.call.sms * _CTAS_PER_SM
        laps = {x: self._length(x) // prod(self.spreads[axis].span for axis in x.axes) for x in self.rows}
        groups = prod(ceil_div(self.call.size(axis.size), self.spreads[axis].span) for axis in nest.grid.axes)
        if nest.column:
            repeated = [laps[r.loop] for r in nest.reductions if r.loop in laps]
            stored = {store.target.tensor for store in nest.stores if repeated or store.loop is nest.grid}
            if max(repeated, default=0) > 1 or stored & nest.outputs_read:
                return 0
        return wanted if max(laps.values(), default=0) >= 4 and groups < wanted // 2 else 0

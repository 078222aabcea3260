"""Who takes which points of a nest, and how many of them one access moves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from weakref import WeakKeyDictionary

from bwgen import tile
from bwgen.fuse.rows import Rows
from bwgen.isa.targets import MOST_THREADS, Target
from bwgen.kernels.rows.nest import Axis, Loop, Nest, Place
from bwgen.kernels.rows.subscripts import Lines
from bwgen.lang.nodes import Read
from bwgen.signature import Call, spelled
from bwgen.tile import ceil_div, power_dividing

_LEAST_THREADS, _USUAL_THREADS = 128, 256
_POINTS, _MOST_POINTS = 32, 64  # of a thread: the first keeps enough bytes in flight, and the second fits
_HELD_BITS = 64 * 32  # that a thread loads before it uses any
_OPERATIONS = 8192  # on all of a thread's points, beyond which the code would not stay in cache
_FEW_POINTS = 4096  # for each SM. The time is then one thread's, so each takes a single vector.
_LONGEST_STEP = 4  # elements between points, beyond which a vector would be mostly gaps
_SERIAL = 32  # vectors that one thread reduces sooner than a team could
_HALVE = 1
CTAS_PER_SM = 4  # that keep its loads in flight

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
class Vector:
    """Each `group` of points has elements `step` apart, from `skip` elements into an access of `width`."""

    axis: Axis
    group: int
    step: int
    skip: int
    width: int


@dataclass(frozen=True)
class RowsPlan:
    nest: Nest
    target: Target
    threads: int
    team: tuple[int, int]  # how many threads share a row, and the stride between them
    spread_items: tuple[tuple[Axis, Spread], ...]
    vector_items: tuple[tuple[Read, Vector], ...]
    whole: tuple[Loop, ...]  # that take one lap, so that their values stay in registers
    ctas: int  # if not 0, rows are cut into parts until the grid has this many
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
    def __init__(self, nest: Nest, call: Call) -> None:
        self.nest, self.call, self.arguments = nest, call, tile.Arguments(nest.tensors, call)
        self.tensors = {tensor.name: tile.GlobalTensor(tensor, self.arguments) for tensor in nest.tensors}
        self.targets = [store.target for store in nest.stores if store.target.indices]
        self.accesses = [*self.targets, *nest.reads]
        self.rows = list(nest.grid.children.values())
        self.spreads = {axis: Spread() for loop in nest.loops for axis in loop.axes}
        self.whole: list[Loop] = []
        # An access that lacks an index of another is a small part of the traffic, or comes from cache.
        self.streams: dict[Axis, list[Read]] = {}
        for access in self.accesses:
            if not any(access.axes < other.axes for other in self.accesses) and (axis := self._along(access)):
                self.streams.setdefault(axis, []).append(access)
        self.across = [axis for axis in self.streams if axis.loop is nest.grid]
        bits = sum(r.tensor.format.bits for reads in self.streams.values() for r in reads if r in nest.reads)
        self.points = _power_below(min(_POINTS, _HELD_BITS // max(bits, 1), _OPERATIONS // nest.operations))
        most = max(prod(self._length(each) for each in loop.path) for loop in nest.loops)
        self.is_small = most <= call.sms * _FEW_POINTS

    def plan(self, target: Target) -> RowsPlan:
        self._choose_vectors()
        team, lanes = self._team()
        threads = max(team * lanes, _LEAST_THREADS)
        axes = [*self.across, *(axis for axis in self.nest.grid.axes[::-1] if axis not in self.across)]
        # Both sides of a transpose need neighbouring lanes, so the first cannot have all.
        first = lanes if self.across[1:] else threads
        for loop in self.rows:
            self._spread_row(loop, team)
        held = self.points if team == MOST_THREADS else self._held(self.nest.grid)
        self._fill(axes, threads // team, 1 if self.is_small else _power_below(self.points // held), first)
        position = 1 if self.across else team
        for axis in axes:
            self.spreads[axis] = replace(self.spreads[axis], stride=position)
            position *= self.spreads[axis].threads * (team if axis in self.across[:1] else 1)
        stride = self.spreads[axes[0]].threads if self.across else 1
        for loop in self.nest.loops[1:]:
            for axis in loop.axes:
                self.spreads[axis] = replace(self.spreads[axis], stride=self.spreads[axis].stride * stride)
        vectors = tuple((access, vector) for access in self.accesses if (vector := self._vector(access)))
        for tensor in self.tensors.values():
            if tensor.declared.blocked and tensor.declared.role == "out":
                tensor.alignment(4)  # of the words that clear its padding
        layouts = (*self.arguments.adjacent.values(), *sorted(self.arguments.int64))
        return RowsPlan(
            self.nest,
            target,
            threads,
            (team, stride),
            tuple(self.spreads.items()),
            vectors,
            tuple(self.whole),
            self._ctas(),
            (*layouts, *self.arguments.requirements),
            self.arguments,
        )

    # Sizes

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

    # Vectors

    def _along(self, access: Read) -> Axis | None:
        """The axis along which it visits neighbours, or nearly."""
        adjacent = self.tensors[access.tensor.name].adjacent
        subscript = access.indices[-1 if adjacent is None else adjacent]
        lines = {a: Lines(a, 2, self.arguments.divisor).of(subscript) for a in self._inner_first(access)}
        steps = {
            a: abs(line.step) for a, line in lines.items() if line and 0 < abs(line.step) <= _LONGEST_STEP
        }
        return min(steps, key=steps.__getitem__, default=None)

    def _inner_first(self, access: Read) -> list[Axis]:
        return [axis for axis in reversed(self.spreads) if axis in access.axes]

    def _choose_vectors(self) -> None:
        least = {  # a thread writes whole bytes
            axis: 8 // power_dividing(target.tensor.format.bits, 8)
            for target in sorted(
                self.targets, key=lambda target: -power_dividing(target.tensor.format.bits, 8)
            )
            if (axis := self._along(target))
        }
        for axis, accesses in self.streams.items():
            bits = [access.tensor.format.bits for access in accesses]
            wanted = max(128 // _power_above(max(bits)), *(32 // power_dividing(each, 32) for each in bits))
            wanted = self.arguments.divisor(axis.size, min(wanted, self.points))
            # Where a store is narrower than a thread's vector, each instruction leaves gaps in its sectors.
            widths = {access: self._width(access, axis, wanted) for access in accesses}
            stored = [2 * width for access, width in widths.items() if access in self.targets]
            self._set_vector(axis, min(max(widths.values()), wanted, *stored))
        for loop in self.nest.loops:
            axes = [axis for each in loop.path for axis in each.axes]
            while prod(self.spreads[axis].vector for axis in axes) > min(2 * self.points, _MOST_POINTS):
                longest = max(reversed(axes), key=lambda axis: self.spreads[axis].vector)
                self._set_vector(longest, self.spreads[longest].vector // 2)
        for axis, count in least.items():
            self._set_vector(axis, max(self.spreads[axis].vector, count))

    def _set_vector(self, axis: Axis, count: int) -> None:
        self.spreads[axis] = Spread(count, together=self.arguments.divisor(axis.size, count))

    def _width(self, access: Read, axis: Axis, group: int) -> int:
        """The elements that one instruction would move."""
        vector, tensor = self._vector_along(access, axis, group), self.tensors[access.tensor.name]
        if vector is None or vector.width * tensor.format.bits % 8:
            return 1
        size = tensor.access_size(vector.width)[0]
        return min(size * 8 // power_dividing(tensor.format.bits, 32), vector.width)

    def _vector(self, access: Read) -> Vector | None:
        found = [self._vector_along(access, a, self.spreads[a].vector) for a in self._inner_first(access)]
        best = max(filter(None, found), key=lambda vector: (vector.width, vector.group), default=None)
        if best:
            self._width(access, best.axis, best.group)  # so that its questions are among the plan's answers
        return best

    def _vector_along(self, access: Read, axis: Axis, group: int) -> Vector | None:
        if group == 1:
            return None
        tensor, lines = self.tensors[access.tensor.name], Lines(axis, group, self.arguments.divisor)
        moving = [number for number, index in enumerate(access.indices) if not lines.is_constant(index)]
        if not moving and access not in self.targets:
            return Vector(axis, group, 0, 0, 1)
        if moving == [tensor.adjacent] and not tensor.declared.sparse:
            subscript, size = access.indices[moving[0]], access.tensor.shape[moving[0]]
            line = lines.of(subscript)
            if line and access.tensor.role == "in" and abs(line.step) <= _LONGEST_STEP and line.power > 1:
                width = min(line.power, group)
                return Vector(axis, group, line.step, line.first % width, width)
            # Any other tensor's neighbouring elements may be another thread's.
            ends_alike = isinstance(subscript, Place) and size == axis.size
            is_exact = line and line.step == 1 and line.divisor >= group
            if is_exact and (ends_alike or self.arguments.divisor(axis.size, group) == group):
                return Vector(axis, group, 1, 0, group)
        return self._vector_along(access, axis, group // 2)

    # Threads

    def _team(self) -> tuple[int, int]:
        """The threads along a row, and those across rows that must be neighbours."""
        longest = max(self.rows, key=self._work, default=None)
        work = self._work(longest) if longest else 1
        is_revisited = longest in self.nest.revisited
        if self.across:
            vector = self.spreads[self.across[0]].vector
            lanes = min(
                32 if vector < 4 else 16 if vector < 8 else 8, _power_above(self._vectors(self.across[0]))
            )
            most = max((MOST_THREADS if is_revisited else _USUAL_THREADS) // lanes, 16)
            return min(_power_above(work // 4), most) if work > _SERIAL else 1, lanes
        if longest is None:
            return 1, 1
        vector = self._held_through(longest)
        repeats = max((8 if self.is_small else self.points) // vector, 1)
        team = max(_power_above(ceil_div(work, repeats)), min(_power_above(work), 8 if vector > 2 else 32))
        return min(team, MOST_THREADS if is_revisited else _USUAL_THREADS), 1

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

    def _spread_row(self, loop: Loop, threads: int) -> None:
        lanes = min(self._lanes(loop), threads)
        for child in loop.children.values():
            self._spread_row(child, lanes)
        most_threads = threads == MOST_THREADS  # which leaves each half as many registers
        repeats = _power_below(self.points // (1 + most_threads * _HALVE) // self._held_through(loop))
        axes = sorted(loop.axes, key=lambda axis: axis in self.streams)[::-1]
        needed = ceil_div(prod(map(self._vectors, axes)), threads // lanes)
        grain = max(repeats // 4, 1) if needed > 4 else 1
        self._fill(
            axes,
            threads // lanes,
            min(repeats, _power_above(needed) if axes[1:] else ceil_div(needed, grain) * grain),
        )
        for axis in axes:
            self.spreads[axis] = replace(self.spreads[axis], stride=lanes)
            lanes *= self.spreads[axis].threads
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

    def _ctas(self) -> int:
        """A row is cut if it is long, and rows are few. Its column and its reductions cannot both be."""
        nest, wanted = self.nest, self.call.sms * CTAS_PER_SM
        spans = {loop: prod(self.spreads[axis].span for axis in loop.axes) for loop in self.rows}
        laps = max((self._length(loop) // spans[loop] for loop in self.rows), default=0)
        groups = prod(ceil_div(self.call.size(axis.size), self.spreads[axis].span) for axis in nest.grid.axes)
        reduces = any(reduction.loop.parent is nest.grid for reduction in nest.reductions)
        is_shared = reduces or any(
            s.loop is nest.grid and s.target.tensor in nest.outputs_read for s in nest.stores
        )
        return wanted if laps >= 4 and groups < wanted and not (nest.column and is_shared) else 0

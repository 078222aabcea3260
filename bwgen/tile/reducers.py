"""Reductions across warps and tiles, with the same bits on every run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from math import prod

from bwgen.ir.launch import Term, product
from bwgen.ir.values import Condition, Int, Reg
from bwgen.isa.formats import F32, Format
from bwgen.tile.cluster import Side
from bwgen.tile.combine import PAST_L1, arrives_last
from bwgen.tile.layouts import Layout, digits_of, offset_of
from bwgen.tile.merges import ADD, Merge, State, reduce_together
from bwgen.tile.regions import round_up
from bwgen.tile.registers import RegisterTile, coordinates, lane_corner, register_type, warp_corner
from bwgen.tile.scalars import integer, least, times
from bwgen.tile.scheduler import Scheduler, Work
from bwgen.tile.slicing import Slice, slicing_of
from bwgen.tile.trace import trace

# Takes where an element is, its merged values, and whether this thread has one to write.
Sink = Callable[[Int, State, Condition], None]

_FAN_IN_BITS = 4
_FAN_IN = 1 << _FAN_IN_BITS
_LEVELS = 8  # enough for 2 ** 32 parts


class Tree:
    """Groups of vectors of partial results. Those of a group meet sixteen at a time until one is left."""

    def __init__(
        self, groups: Term, most_parts: Term, length: int, merge: Merge = ADD, format: Format = F32
    ) -> None:
        self.t = t = trace()
        self.b, self.length, self.merge, self.type = t.b, length, merge, register_type(format)
        self.identity = [merge.identity_of(number, self.type) for number in range(len(merge.identity))]
        self._pitch, self._vector_bytes = integer(most_parts, "most_parts"), 4 * round_up(length, 4)
        self._part_bytes = self._vector_bytes * len(merge.identity)
        t.follow_earlier_kernel()
        self._counters = t.workspace("counters", groups * (most_parts + _LEVELS) * 4)
        self._scratch = t.workspace("scratch", groups * most_parts * self._part_bytes)

    def _places(self, group: Int, part: Int, number: Int) -> list[Reg]:
        first = (
            self._scratch
            + self.b.widen(group * self._pitch + part, self._part_bytes)
            + self.b.widen(number, 4)
        )
        return [first + offset for offset in range(0, self._part_bytes, self._vector_bytes)]

    def put(self, group: Int, part: Int, number: Int, state: State, guard: Condition = True) -> None:
        for place, value in zip(self._places(group, part, number), state, strict=True):
            self.b.store("global", place, value, guard=guard, cache=PAST_L1)

    def get(self, group: Int, part: Int, number: Int, guard: Condition) -> State:
        words = zip(self._places(group, part, number), self.merge.types(self.type), strict=True)
        return [
            self.b.load("global", place, guard=guard, type=type, cache=PAST_L1)[0] for place, type in words
        ]

    def climb(self, group: Int, part: Int, parts: Int, sink: Sink) -> None:
        """Called once this warp's vector is put. The warp at the top hands the sink each element."""
        b = self.b
        level = b.variable("level", 0)
        with b.loop("climb") as done:
            shift = b.held(level) * _FAN_IN_BITS
            first = part >> shift + _FAN_IN_BITS << shift + _FAN_IN_BITS
            members = least((parts - first - 1 >> shift) + 1, _FAN_IN)
            counter = self._counters + b.widen(group * (self._pitch + _LEVELS) + first + level, 4)
            b.leave(done, b.negation(arrives_last(counter, members)))
            top = (parts - 1 >> shift + _FAN_IN_BITS) == 0
            with b.count("element", self.t.lane, self.length, 32, empty=self.length < 32) as number:
                states = [
                    self.merge.masked(
                        self.get(group, first + (member << shift), number, member < members), member < members
                    )
                    for member in range(_FAN_IN)
                ]
                total = reduce(self.merge.join, states)
                self.put(group, first, number, total, b.negation(top))
                sink(b.held(number), total, top)
            b.leave(done, top)
            b.update(level, "add.s32", level, 1)


class Reducer:
    """Merges a result along all of one side. Each warp reduces its own slices, and then they meet in a tree.

    Make it in the role, ahead of the loop over tiles. Every warp must `start`, `add` each slice and `finish`
    for every tile, so the scheduler is `never_empty`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        layout: Layout,
        columns: int,
        side: Side,
        merge: Merge = ADD,
        format: Format = F32,
        rows: int = 0,
    ) -> None:
        self.t, self.side, self.kept = trace(), side, side.other
        self.slicing = slicing_of(layout, columns, rows)
        counts = [prod(mode.size for mode in layout.warps if mode.step(each)) for each in Side]
        self._warps = [counts[0] * scheduler.program.cluster.cta_group, counts[1]]
        most = [scheduler.tiles_along(each) * self._warps[each] for each in Side]
        length = prod(mode.size for mode in self.slicing.covered[self.kept])
        self.tree = Tree(product(scheduler.batches) * most[self.kept], most[side], length, merge, format)

    def start(self, work: Work) -> None:
        t, kept, layout = self.t, self.kept, self.slicing.whole
        within = [sum(digits_of(layout.warps, t.warp_in_tile, side)) for side in Side]
        within[0] = within[0] + times(t.cta.half, self._warps[0] // t.program.cluster.cta_group)
        owner = [work.index[side] * self._warps[side] + within[side] for side in Side]
        self._work, self._part = work, owner[self.side]
        self._group = times(work.batch_number, work.count[kept] * self._warps[kept]) + owner[kept]
        # Each row comes in many slices, so its total stays in a register.
        rows = dict.fromkeys(row for row, _ in layout.cells) if kept is Side.ROWS else {}
        self._totals = {
            row: [t.b.variable("row_total", value) for value in self.tree.identity] for row in rows
        }

    def add(self, piece: Slice, *tiles: RegisterTile) -> None:
        """A state for each element, or plain values if the rule has a `start`."""
        work, tree, side, down = self._work, self.tree, self.side, piece.down
        cells = coordinates(piece.layout, work.row + piece.row, work.column + piece.column)
        counts = RegisterTile.of(piece.layout, [cell[side] < work.end[side] for cell in cells])
        states = tree.merge.masked(tiles, counts)
        if len(states) < len(tree.identity):
            states = self._started(states[0], [cell[side] for cell in cells])
        reduced = reduce_together(states, side, tree.merge, lanes=side is Side.ROWS)
        for (row, column), *state in zip(
            reduced[0].layout.cells, *(tile.values for tile in reduced), strict=True
        ):
            if self._totals:
                for total, value in zip(
                    totals := self._totals[down + row], tree.merge.join(totals, state), strict=True
                ):
                    total.set(value)
                continue
            across = piece.index % (tree.length // piece.layout.shape[1]) * piece.layout.shape[1]
            self._put(
                reduced[0].layout, lane_corner(piece.layout)[1] + across + column, state, again=down > 0
            )

    def _started(self, values: RegisterTile, positions: Sequence[Int]) -> list[RegisterTile]:
        """One state for all that a thread has of a line, so that a logsumexp takes one exp for each value."""
        layout, lines = values.layout, dict[int, list[tuple[Reg, Int]]]()
        for cell, value, position in zip(layout.cells, values.values, positions, strict=True):
            lines.setdefault(cell[self.kept], []).append((value, position))
        states = [self.tree.merge.state_of(*zip(*line, strict=True)) for line in lines.values()]
        firsts = replace(layout, cells=layout.collapsed(self.side).cells)
        return [RegisterTile.of(firsts, words) for words in zip(*states, strict=True)]

    def _put(self, layout: Layout, number: Int, state: Sequence[Reg], again: bool = False) -> None:
        tree, writes = self.tree, self.t.b.all(*layout.holds_first_copy(self.t.lane, 0))
        if again:
            state = tree.merge.join(state, tree.get(self._group, self._part, number, writes))
        tree.put(self._group, self._part, number, state, writes)

    def finish(self, sink: Sink) -> None:
        """The sink gets each row's, or column's, number in the result."""
        work, kept, covered, lanes = (
            self._work,
            self.kept,
            self.slicing.covered[self.kept],
            self.slicing.layout.lanes,
        )
        for row, totals in self._totals.items():
            partial = [RegisterTile.of(Layout(((0, 0),), lanes), [total]) for total in totals]
            reduced = reduce_together(partial, self.side, self.tree.merge)
            height, pitch = covered[0].size, covered[-1].down if covered[1:] else covered[0].size
            number = lane_corner(partial[0].layout)[0] + (row // pitch * height + row % pitch)
            self._put(reduced[0].layout, number, [tile.values[0] for tile in reduced])
        first = (work.row, work.column)[kept] + warp_corner(self.slicing.whole)[kept]

        def place(number: Int, state: State, guard: Condition) -> None:
            position = first + offset_of(covered, number, kept)
            sink(position, state, self.t.b.all(guard, position < work.end[kept]))

        self.tree.climb(self._group, self._part, work.count[self.side] * self._warps[self.side], place)

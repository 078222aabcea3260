"""The parts of a tile meet in global memory. The last warp to arrive merges them, always in the same order.

Nobody waits for anybody, so it does not matter which CTAs are resident or what else the GPU is running.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, at
from bwgen.isa.formats import F32
from bwgen.tile.layouts import Layout
from bwgen.tile.merges import ADD, Merge
from bwgen.tile.origin import misuse
from bwgen.tile.regions import round_up
from bwgen.tile.registers import RegisterTile, variable
from bwgen.tile.roles import registers_at_launch
from bwgen.tile.scalars import ceil_div, choose, least, loop, times
from bwgen.tile.scheduler import Scheduler, Source, Work
from bwgen.tile.slicing import Accumulator, layout_of, slices
from bwgen.tile.tmem import TmemTile
from bwgen.tile.trace import trace

PAST_L1: ops.Cache = ".cg"
_VECTOR = 4  # words
_LOADS_IN_FLIGHT = 64  # words of one thread; twice as many where it has the registers
MEETING = 16  # parts, at most, in a group


def arrives_last(counter: Reg, members: Int) -> Condition:
    """Publishes this warp's stores. The last of `members` warps sees them all, and resets the counter."""
    t = trace()
    b, earlier = t.b, t.b.variable("earlier", 0)
    b.sync_warp()
    with b.when(t.lane == 0, "arrive"):
        b.emit(ops.CountUp((earlier,), at(counter), members - 1, "acq_rel"))
    b.sync_warp()
    return b.shuffle("idx", earlier, 0) == members - 1


@contextmanager
def combined(
    scheduler: Scheduler,
    work: Work,
    *tiles: Accumulator,
    merge: Merge = ADD,
    columns: int = 0,
    layout: Layout | None = None,
) -> Iterator[Sequence[Accumulator]]:
    """Runs its block only in the warps that end up with a whole result, which it gives them in 32 bits.

    Each warp meets those with the same share of the other parts. The tiles are variables or tensor memory.
    They go `columns` at a time if they have one shape, and otherwise whole.
    """
    if scheduler.most_parts == 1:
        yield tiles
        return
    t = trace()
    if len(tiles) % len(merge.identity):
        raise misuse(
            "bad-value", f"this rule merges {len(merge.identity)} tiles at once, and not {len(tiles)}"
        )
    t.follow_earlier_kernel()
    t.flight.wait(lambda group: True)
    with t.b.block("finished") as finished:
        parts = _Parts(tiles, merge, columns, layout)
        parts.meet(scheduler, work, finished)
        yield parts.tiles


class _Parts:
    def __init__(
        self, tiles: Sequence[Accumulator], merge: Merge, columns: int, layout: Layout | None
    ) -> None:
        self.t, self.b, self.merge, self.tiles = trace(), trace().b, merge, tiles
        self.layout = layout or layout_of(tiles)
        self.columns = columns or (32 if isinstance(tiles[0], TmemTile) else 0)
        if any(tile.format.bits < 32 for tile in tiles):
            self._widen()
        cells = [len((self.layout if self.columns else layout_of([tile])).cells) for tile in tiles]
        self.words = round_up(sum(cells), _VECTOR)

    def _widen(self) -> None:
        narrow = self.tiles
        self.tiles = [
            variable(tile.to(F32), "wide")
            if isinstance(tile, RegisterTile)
            else replace(tile, layout=replace(tile.layout, format=F32))
            for tile in narrow
        ]
        if isinstance(narrow[0], TmemTile):
            for piece in slices(*narrow, columns=self.columns, layout=self.layout):
                replace(piece, _tiles=self.tiles).store(piece.load())

    def _pieces(self) -> Iterator[tuple[Int, list[RegisterTile], list[RegisterTile]]]:
        """Each slice's number and values, and a list for what is to replace those."""
        new: list[RegisterTile]
        if not self.columns:
            whole = [tile for tile in self.tiles if isinstance(tile, RegisterTile)]
            yield 0, whole, (new := [])
            for tile, value in zip(whole, new, strict=False):
                tile.set(value)
            return
        for piece in slices(*self.tiles, columns=self.columns, layout=self.layout):
            yield piece.index, piece.load(), (new := [])
            if new:
                piece.store(new)

    def meet(self, scheduler: Scheduler, work: Work, finished: str) -> None:
        """Leaves by `finished`, unless this warp now has the whole result.

        One warp would take long over many parts, so those meet in groups, and then the groups' totals do.
        """
        t, b, split = self.t, self.b, work.split
        seats, warp_bytes = t.program.cluster.size * t.role.width, 32 * 4 * self.words
        is_stream_k = scheduler.source is Source.STREAM_K
        has_groups = scheduler.most_parts > MEETING and not is_stream_k
        with t.hoisted():
            meetings = scheduler.slots if has_groups else scheduler.meetings
            counters = t.workspace("counters", meetings * (seats * 4))
            scratch = t.workspace("scratch", scheduler.slots * (seats * warp_bytes))
        seat = work.cta * t.role.width + t.warp_in_tile

        def gather(meeting: Int, slot: Int, pitch: Int, part: Int, parts: Int) -> None:
            counter = counters + b.widen(meeting * seats + seat, 4)
            first = scratch + b.widen(slot * seats + seat, warp_bytes) + b.widen(t.lane, 16)

            def place(number: Int) -> Reg:
                return first + b.widen(times(number, pitch), seats * warp_bytes)

            with b.when(parts > 1, "combine"):
                self._gather(counter, place, part, parts, is_stream_k, finished)

        if not has_groups:
            gather(split.meeting, split.first_slot, 1, split.part, split.parts)
            return
        for level in loop(0, choose(split.parts > MEETING, 2, 1), name="level", empty=False):
            pitch = choose(level == 0, 1, MEETING)
            start = choose(level == 0, split.part & -MEETING, 0)
            parts = choose(level == 0, least(split.parts - start, MEETING), ceil_div(split.parts, MEETING))
            part = choose(level == 0, split.part % MEETING, split.part // MEETING)
            gather(split.first_slot + start + level, split.first_slot + start, pitch, part, parts)

    def _gather(
        self, counter: Reg, place: Callable[[Int], Reg], part: Int, parts: Int, looks: bool, finished: str
    ) -> None:
        """If it `looks`, it first sees whether the other parts are long done, as is usual in stream K."""
        b = self.b
        needless: Condition = False
        # The first two parts merge the same either way round, so their warps need not read their own back.
        keeps = part < 2
        if looks:
            arrived = b.shuffle("idx", b.load("global", counter, cache=".relaxed.gpu")[0], 0)
            needless = b.all(keeps, arrived == parts - 1)
        with b.when(b.negation(needless), "share"):
            self._share(place(part))
        b.leave(finished, b.negation(arrives_last(counter, parts)))
        with b.when(b.negation(keeps), "restart"):
            for _, tiles, new in self._pieces():
                new += self._masked(tiles, False)
        is_roomy = registers_at_launch(self.t.program.roles) >= self.words + 3 * _LOADS_IN_FLIGHT
        together = min(max(_LOADS_IN_FLIGHT * (1 + is_roomy) // self.words, 1), 8)
        with b.count("part", 0, parts, together, empty=False) as start:
            others = [start + number for number in range(together)]
            wanted = [b.all(p < parts, b.negation(b.all(keeps, p == part))) for p in others]
            with b.when(together > 1 or wanted[0], "add_part"):
                self._merge(list(zip(map(place, others), wanted if together > 1 else [True], strict=True)))

    def _states(self, tiles: Sequence[RegisterTile]) -> list[Sequence[RegisterTile]]:
        width = len(self.merge.identity)
        return [tiles[first : first + width] for first in range(0, len(tiles), width)]

    def _masked(self, tiles: Sequence[RegisterTile], counts: Condition) -> list[RegisterTile]:
        return [tile for state in self._states(tiles) for tile in self.merge.masked(state, counts)]

    def _vectors(self, index: Int, tiles: Sequence[RegisterTile], place: Reg) -> list[Reg]:
        count = -(-sum(len(tile.registers) for tile in tiles) // _VECTOR)
        first = place + self.b.widen(index, count * 32 * 4 * _VECTOR)
        return [first + number * 32 * 4 * _VECTOR for number in range(count)]

    def _share(self, place: Reg) -> None:
        for index, tiles, _ in self._pieces():
            words: list[Int] = [value for tile in tiles for value in tile.values]
            words += [0] * (_VECTOR - 1)
            for number, address in enumerate(self._vectors(index, tiles, place)):
                self.b.store("global", address, *words[number * _VECTOR :][:_VECTOR], cache=PAST_L1)

    def _merge(self, parts: list[tuple[Reg, Condition]]) -> None:
        for index, totals, new in self._pieces():
            for place, guard in parts:
                others = self._load(self._vectors(index, totals, place), totals, guard)
                if any(self.merge.identity):  # and not the zeros that a load gives where it is skipped
                    others = self._masked(others, guard)
                pairs = zip(self._states(totals), self._states(others), strict=True)
                totals = [tile for pair in pairs for tile in self.merge.join(*pair)]
            new += totals

    def _load(
        self, addresses: list[Reg], like: Sequence[RegisterTile], guard: Condition
    ) -> list[RegisterTile]:
        types = [register.type for tile in like for register in tile.registers]
        words = [self.b.register(type) for type in types + types[:1] * (_VECTOR - 1)]
        for number, address in enumerate(addresses):
            vector = tuple(words[number * _VECTOR :][:_VECTOR])
            self.b.emit(ops.Load(vector, "global", at(address), 32, self.b.guard(guard), PAST_L1))
        taken = iter(words)
        return [
            RegisterTile(tile.layout, tile.format, [next(taken) for _ in tile.registers]) for tile in like
        ]

"""Partial results meet in global memory. The last warp to arrive adds them, always in the same order.

Nobody waits for anybody, so it does not matter which CTAs are resident or what else the GPU is running.
"""

from __future__ import annotations

from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, Type, at
from bwgen.kernel.context import Kernel
from bwgen.kernel.sums import Seat, Slice, Sums, total_type
from bwgen.kernel.tiles import Grid, Tile
from bwgen.plan.work import Source

PAST_L1 = ".cg"
_VECTOR = 4  # words
_LOADS_IN_FLIGHT = 64  # words of one thread


def arrives_last(k: Kernel, counter: Reg, members: Int) -> Condition:
    """Publishes this warp's stores. The last of `members` warps sees them all, and resets the counter."""
    b = k.b
    earlier = b.variable("earlier", 0)
    b.sync_warp()
    with b.when(b.equals(k.lane, 0), "arrive"):
        b.emit(ops.CountUp((earlier,), at(counter), members - 1, "acq_rel"))
    b.sync_warp()
    return b.equals(b.shuffle("idx", earlier, 0), members - 1)


class Combiner:
    """Adds up the parts of K, in 32 bits. Each warp meets the warps in the same seat."""

    def __init__(self, k: Kernel, seat: Seat) -> None:
        self.k, self.b, self.seat, grid = k, k.b, seat, Grid(k)
        self.seats = k.plan.cluster.size * seat.fragment.warps
        self.words = seat.fragment.sums * len(k.problem.b)
        self.warp_bytes = 32 * 4 * self.words
        self.counters = k.counters(grid.meetings * self.seats)
        self.scratch = k.scratch(grid.slots * (self.seats * self.warp_bytes))

    def combine(self, tile: Tile, sums: Sums, finished: str) -> None:
        """Leaves by `finished`, unless this warp now has the whole sums."""
        k, b, share = self.k, self.b, tile.share
        seat = tile.seat * self.seat.fragment.warps + self.seat.warp
        counter = self.counters + b.widen(share.meeting * self.seats + seat, 4)
        first = (
            self.scratch
            + b.widen(share.first_slot * self.seats + seat, self.warp_bytes)
            + b.widen(k.lane, 16)
        )
        # The first two parts add up the same either way round, so their warps need not read their own back.
        keeps = share.part < 2
        with b.when(share.parts > 1, "combine"):
            needless: Condition = False
            if k.plan.work.source is Source.STREAM_K:  # where the other parts are often long done
                arrived = b.shuffle("idx", b.load("global", counter, cache=".relaxed.gpu")[0], 0)
                needless = b.all(keeps, b.equals(arrived, share.parts - 1))
            with b.when(b.negation(needless), "share"):
                self._share(sums, first + b.widen(share.part, self.seats * self.warp_bytes))
            b.leave(finished, b.negation(arrives_last(k, counter, share.parts)))
            with b.when(b.negation(keeps), "restart"):
                zero = b.held(0 if total_type(k) is Type.I32 else 0.0)
                for slice in sums.slices():
                    sums.replace(slice, [[zero] * len(values) for values in slice.values])
            together = min(max(_LOADS_IN_FLIGHT // self.words, 1), 8)
            with b.count("part", 0, share.parts, together) as start:
                parts = [start + number for number in range(together)]
                wanted = [
                    b.all(p < share.parts, b.negation(b.all(keeps, b.equals(p, share.part)))) for p in parts
                ]
                places = [first + b.widen(part, self.seats * self.warp_bytes) for part in parts]
                with b.when(together > 1 or wanted[0], "add_part"):
                    self._add(sums, list(zip(places, wanted if together > 1 else [True], strict=True)))

    def _vectors(self, slice: Slice, place: Reg) -> list[Reg]:
        count = sum(map(len, slice.values)) // _VECTOR
        first = place + self.b.widen(slice.index, count * 32 * 4 * _VECTOR)
        return [first + number * 32 * 4 * _VECTOR for number in range(count)]

    def _share(self, sums: Sums, place: Reg) -> None:
        for slice in sums.slices():
            words = [value for values in slice.values for value in values]
            for number, address in enumerate(self._vectors(slice, place)):
                self.b.store(
                    "global", address, *words[number * _VECTOR : (number + 1) * _VECTOR], cache=PAST_L1
                )

    def _add(self, sums: Sums, parts: list[tuple[Reg, Condition]]) -> None:
        b, type = self.b, total_type(self.k)
        for slice in sums.slices():
            totals = slice.values
            for place, guard in parts:
                vectors = [
                    b.load("global", a, 16, guard=guard, type=type, cache=PAST_L1)
                    for a in self._vectors(slice, place)
                ]
                words = (word for vector in vectors for word in vector)
                totals = [[total + next(words) for total in each] for each in totals]
            sums.replace(slice, totals)

"""Threads that share a reduction. They merge by shuffles, then in shared memory, then across CTAs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice

from bwgen.ir import ops
from bwgen.ir.launch import Term
from bwgen.ir.values import Condition, Int, Reg, Type
from bwgen.isa.formats import F32, I32, Format
from bwgen.tile.combine import PAST_L1, arrives_last
from bwgen.tile.merges import Merge, State, across_lanes
from bwgen.tile.origin import misuse
from bwgen.tile.program import declaring
from bwgen.tile.regions import Region, Space
from bwgen.tile.registers import variable
from bwgen.tile.roles import Role
from bwgen.tile.scalars import Exit, integer, loop
from bwgen.tile.trace import trace

_WORDS = 8  # of each thread, that pass through shared memory at once
_LOADS_IN_FLIGHT = 32


@dataclass(frozen=True)
class Partial:
    """A partial result, and the rule by which it merges."""

    merge: Merge
    state: State

    @staticmethod
    def variable(merge: Merge, format: Format = F32) -> Partial:
        """Of no values yet, of f32 or i32."""
        return Partial(merge, [variable(value, "total") for value in merge.identities(format)])

    def add(self, other: Partial) -> None:
        for own, value in zip(self.state, self.merge.join(self.state, other.state), strict=True):
            own.set(value)

    def where(self, counts: Condition) -> Partial:
        return Partial(self.merge, self.merge.masked(self.state, counts))


class Team:
    """Each `size` threads of a role whose numbers are `stride` apart. All of the role must call it alike."""

    def __init__(self, role: Role, size: int, stride: int = 1, *, meets: bool = False) -> None:
        """With `meets`, it may also merge with teams of other CTAs."""
        self._threads, self.size, self._stride = 32 * role.warps, size, stride
        if size.bit_count() != 1 or stride.bit_count() != 1 or self._threads % (size * stride):
            message = f"`{role.name}` cannot be cut into teams of {size} threads that are {stride} apart"
            raise misuse("bad-value", message, fix="give powers of two, whose product divides its threads")
        self._lanes = min(max(32 // stride, 1), size)  # of a team in one warp
        self._warps, self._seats = size // self._lanes, self._threads // size
        self._word_bytes, self._uses = 4 * self._seats * self._warps, 0
        self._barrier = declaring().named_barriers(1) if meets or self._warps > 1 else 0
        self._verdict = declaring().reserve(Region("is_last", Space.SHARED, 4, 1, 4)) if meets else None
        if self._warps > 1:
            self._region = declaring().reserve(Region("team", Space.SHARED, _WORDS * self._word_bytes, 2, 4))

    @property
    def member(self) -> Int:
        """This thread's number in its team."""
        return trace().member // self._stride % self.size

    @property
    def _seat(self) -> Int:
        """The team's number in the role."""
        thread = trace().member
        return thread // (self._stride * self.size) * self._stride + thread % self._stride

    def sync(self) -> None:
        """What a member has read or written comes before what any does next."""
        if self._warps > 1:
            trace().b.emit(ops.SyncThreads(self._barrier, self._threads))
        elif self.size > 1:
            trace().b.sync_warp()

    def merged(self, partials: Sequence[Partial]) -> list[Partial]:
        """Gives every member the team's totals. A team of several warps cannot call it in a loop."""
        partials = [self._across_lanes(partial, self._lanes) for partial in partials]
        if self._warps == 1:
            return partials
        count = _WORDS // max(len(partial.state) for partial in partials)
        batches = [partials[first : first + count] for first in range(0, len(partials), count)]
        return [total for batch in batches for total in self._across_warps(batch)]

    def _across_lanes(self, partial: Partial, lanes: int) -> Partial:
        distances = [self._stride << bit for bit in range(lanes.bit_length() - 1)]
        return Partial(partial.merge, across_lanes(partial.state, distances, partial.merge))

    def _across_warps(self, partials: Sequence[Partial]) -> Iterator[Partial]:
        """The two slots take turns, so one barrier both fills a slot and frees the other."""
        t, lanes, pitch = trace(), min(self._lanes, self._warps), 4 * self._seats
        if t.b.is_looping_since(t.role_scope):
            raise misuse("invalid-operation", "a team of several warps cannot merge in a loop")
        first = t.address(self._region) + self._seat * 4 + self._uses % 2 * self._region.pitch
        self._uses += 1
        own, leads = first + self.member // self._lanes * pitch, self.member % self._lanes == 0
        for number, word in enumerate(_words(partials)):
            t.b.store("shared", own + number * self._word_bytes, word, guard=leads)
        self.sync()
        shares = [
            self._loaded(partials, "shared", first + (self.member % lanes + warp) * pitch, self._word_bytes)
            for warp in range(0, self._warps, lanes)
        ]
        for alike in zip(*shares, strict=True):
            state = reduce(alike[0].merge.join, (partial.state for partial in alike))
            yield self._across_lanes(Partial(alike[0].merge, state), lanes)

    @staticmethod
    def _loaded(
        like: Sequence[Partial], space: ops.Space, first: Reg, pitch: int, guard: Condition = True
    ) -> list[Partial]:
        b, cache = trace().b, PAST_L1 if space == "global" else ""
        words = (
            b.load(space, first + number * pitch, guard=guard, type=word.type, cache=cache)[0]
            for number, word in enumerate(_words(like))
        )
        return [Partial(partial.merge, list(islice(words, len(partial.state)))) for partial in like]

    def met(
        self, totals: Sequence[Partial], group: Int, groups: Term, part: Int, parts: Term, leave: Exit
    ) -> list[Partial]:
        """Merges the totals of a group's `parts` CTAs. The last to arrive gets them, and the others leave.

        The whole team reads the parts, in a fixed order, and nobody waits for another CTA.
        """
        t, words, count = trace(), _words(totals), integer(parts, "parts")
        b, pitch = t.b, 4 * self._seats
        size = pitch * len(words)
        counter = t.workspace("counters", groups * 4) + b.widen(group, 4)
        first = t.workspace("scratch", groups * parts * size) + b.widen(group * count, size)
        first = first + b.widen(self._seat, 4)
        for number, word in enumerate(words):
            b.store(
                "global",
                first + b.widen(part, size) + number * pitch,
                word,
                guard=self.member == 0,
                cache=PAST_L1,
            )
        leave.when(b.negation(self._arrives_last(counter, count)))
        formats = [F32 if total.state[0].type is Type.F32 else I32 for total in totals]
        wholes = [
            Partial.variable(total.merge, format) for total, format in zip(totals, formats, strict=True)
        ]
        together = min(max(_LOADS_IN_FLIGHT // len(words), 1), 4)
        for start in loop(self.member, count, together * self.size, name="part"):
            for each in (start + number * self.size for number in range(together)):
                loaded = self._loaded(totals, "global", first + b.widen(each, size), pitch, each < count)
                for whole, other in zip(wholes, loaded, strict=True):
                    whole.add(other.where(each < count))
        return self.merged(wholes)

    def _arrives_last(self, counter: Reg, members: Int) -> Condition:
        """One warp arrives for the role, whose stores the first barrier makes its own."""
        if self._verdict is None:
            raise misuse("undeclared-access", "this team cannot meet others", fix="make it with `meets=True`")
        t, barrier = trace(), ops.SyncThreads(self._barrier, self._threads)
        t.b.emit(barrier)
        with t.b.when(t.warp_in_role == 0, "first_warp"):
            is_last = t.b.select(arrives_last(counter, members), 1, 0)
            t.b.store("shared", t.address(self._verdict), is_last, guard=t.lane == 0)
        t.b.emit(barrier)
        return t.b.load("shared", t.address(self._verdict))[0] == 1


def _words(partials: Sequence[Partial]) -> list[Reg]:
    return [word for partial in partials for word in partial.state]

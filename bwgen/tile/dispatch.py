"""The queue by which a dynamic scheduler tells every role of a cluster its next unit of work."""

from __future__ import annotations

from collections.abc import Callable

from bwgen.ir import ops
from bwgen.ir.launch import Term
from bwgen.ir.values import Condition, Int, Reg, Type, at
from bwgen.tile.cursors import Cursor, cursor
from bwgen.tile.pipelines import Pipeline
from bwgen.tile.regions import Region, Space
from bwgen.tile.rings import End, Reach, Ring, Signal, Touch
from bwgen.tile.roles import Role
from bwgen.tile.scalars import integer, most
from bwgen.tile.trace import trace

_RESPONSE_BYTES = 16


class WorkQueue(Ring):
    """Its role asks for the next unit when the loader starts on this one, and stops at the first refusal.

    Any sooner, and a cluster that starts early would take tiles from SMs that are about to be free. With
    `is_late` it asks when the loader ends this one, so that no long tile has to wait behind another.
    """

    name, stages = "work", 2

    def __init__(self, function: Callable[[], None], units: Term | None, is_late: bool) -> None:
        """An atomic counter hands out `units`. With None, cluster launch control hands out the grid."""
        super().__init__()
        self._units, self._is_late = units, is_late
        role = Role("scheduler", function, 1, "fetches the cluster's next tile", ctas="first")
        self.role = self.program.add_role(role)
        self.expected = {"the response": _RESPONSE_BYTES if units is None else 4}

    def complete(self) -> None:
        program = self.program
        self._responses = program.reserve(
            Region("work", Space.SHARED, _RESPONSE_BYTES, self.stages, _RESPONSE_BYTES)
        )
        loaders = [part.producers[0].role for part in program.parts if isinstance(part, Pipeline)]
        loader = next(role for role in (*loaders, *program.roles, self.role) if role is not self.role)
        self.throttle = End(loader, Signal.WARP, Reach.OWN, Touch.NOTHING, loader.warps)
        signal = Signal.BYTES if self._units is None or program.cluster.size > 1 else Signal.WARP
        self.join(
            [End(self.role, signal, Reach.EVERY, Touch.ASYNC if self._units is None else Touch.THREADS)],
            [
                End(
                    role,
                    Signal.WARP,
                    Reach.OWN if role is self.role else Reach.FIRST,
                    Touch.THREADS,
                    role.warps,
                )
                for role in program.roles
            ],
        )

    def start_unit(self) -> None:
        if not self._is_late:
            self._want_next()

    def _want_next(self) -> None:
        t = trace()
        assert self.throttle
        if t.role in (self.role, self.throttle.role):
            says = t.role is not self.role
            wanted = cursor(self, [self.throttle], "", "wanted") if says else cursor(self, [], "wanted", "")
            with t.b.when(t.b.all(t.cta.rank == 0, t.twin_index == 0), "throttle"):
                wanted.release(wanted.acquire())

    def next_unit(self, x: Reg, y: Reg, found: Int | None) -> Condition:
        """Sets the CTA of the grid that names it, and says whether there is one.

        If only the GPU knows how many units there are, a counter stops at the number `found`.
        """
        t = trace()
        if self._is_late:
            self._want_next()
        if t.role is self.role and self._units is None:
            self._cancel(self._requests())
        elif t.role is self.role:
            self._count(self._requests(), found)
        responses = cursor(self, [end for end in self.consumers if end.role is t.role], "full", "empty")
        slot = responses.acquire()
        more = self._read(self._response(slot), x, y, found)
        responses.release(slot)
        return more

    def end_role(self, role: Role) -> None:
        if role is self.role:
            self._requests().drain()

    def _requests(self) -> Cursor:
        return cursor(self, [*self.producers], "empty", "full")

    def _response(self, slot: Int) -> Reg:
        return trace().address(self._responses) + slot * _RESPONSE_BYTES

    def _limit(self, found: Int | None) -> Int:
        """Every cluster starts with a unit, even one that is past the last."""
        t = trace()
        assert self._units is not None
        if found is None:
            return integer(self._units, "units")
        return most(found, t.b.special("nctaid.x") // t.program.cluster.x)

    def _read(self, response: Reg, x: Reg, y: Reg, found: Int | None) -> Condition:
        t = trace()
        b = t.b
        if self._units is not None:
            unit = b.shuffle("idx", b.load("shared", response)[0], 0)
            x.set(unit * t.program.cluster.x)
            return unit < self._limit(found)
        cancelled, first_x, first_y = b.register(Type.PRED, "cancelled"), *b.registers(2, Type.I32)
        b.emit(
            ops.ReadResponse((b.register(Type.B128, "response"), cancelled, first_x, first_y), at(response))
        )
        x.set(first_x + t.cta.x)
        y.set(first_y + t.cta.y)
        return cancelled

    def _cancel(self, requests: Cursor) -> None:
        b, slot = trace().b, requests.acquire()
        requests.expect(slot, _RESPONSE_BYTES)
        with b.elected():
            b.emit(ops.CancelCluster(at(self._response(slot)), at(requests.filling(slot)[0])))

    def _count(self, requests: Cursor, found: Int | None) -> None:
        """Each cluster is refused once, so a launch counts to its number of units, and there it wraps."""
        t, slot = trace(), requests.acquire()
        b, cluster, by_bytes = t.b, t.program.cluster, self.producers[0].signal is Signal.BYTES
        counter, taken = (
            t.for_role("work counter", lambda: t.workspace("counters", 4)),
            b.variable("taken", 0),
        )
        if by_bytes:
            requests.expect(slot, 4)
        with b.when(t.lane == 0, "count"):
            b.emit(ops.CountUp((taken,), at(counter), self._limit(found) - 1, "relaxed"))
        unit = b.shuffle("idx", taken, 0) + b.special("nctaid.x") // cluster.x
        with b.when(t.lane < cluster.size, "announce"):
            if by_bytes:
                place, barrier = (
                    t.cta.address_in(t.lane, a) for a in (self._response(slot), requests.filling(slot)[0])
                )
                b.emit(ops.SendWord(at(place), unit, at(barrier)))
            else:
                b.store("shared", self._response(slot), unit)
        requests.release(slot)

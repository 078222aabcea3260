"""Pipelines: the way that roles hand each other buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from bwgen.ir.values import Int
from bwgen.tile.buffers import Buffer, Slot, Slots
from bwgen.tile.cursors import Cursor, cursor
from bwgen.tile.origin import caller, check_count, misuse
from bwgen.tile.places import Access, Lease
from bwgen.tile.regions import Space
from bwgen.tile.rings import End, Reach, Ring, Signal, Touch
from bwgen.tile.roles import Role
from bwgen.tile.scalars import Index, integer
from bwgen.tile.trace import trace

Ends = Mapping[Role, Access]


class Pipeline(Ring):
    """A ring of `stages` slots, each with one of every buffer. Each end says how its roles reach a slot.

    A role that fills it by TMA for its own threads has a ring in each warp. `laps` goes round once for
    each slot, as `Scheduler.each_step` does. It is needed only if the tensor cores read what cp.async
    brings, or what a pair's threads read too, since a warp must then tell them of each slot.
    With `over`, it has the memory of another pipeline, and the producer of both must keep them apart.
    """

    def __init__(
        self,
        name: str,
        stages: int,
        *buffers: Buffer[Any],
        producers: Ends,
        consumers: Ends,
        laps: Callable[[], Iterable[object]] | None = None,
        over: Pipeline | None = None,
    ) -> None:
        super().__init__()
        check_count("stages", stages, 64)
        self.origin, self.stages, self._access = caller(), stages, {"full": consumers, "empty": producers}
        self._check(producers, consumers)
        if _feeds_itself(producers, consumers):
            self.copies = next(iter(producers)).warps
        self.slots: Slots = Slots(name, buffers, stages * self.copies, over.slots if over else None)
        self.name = name if over else next(iter(self.slots.regions.values())).name
        self.multicast = frozenset(buffer.multicast for buffer in buffers if buffer.multicast is not None)
        self.expected: dict[str, int] = {}
        """The bytes that TMA brings into each buffer, once the producers have run."""
        paired = self.program.cluster.cta_group == 2
        fills, reads = (_joined(ends.values()) for ends in (producers, consumers))
        for role, access in (*producers.items(), *consumers.items()):
            role.ctas = "leader" if paired and Access.MMA in access else role.ctas
        # Unless threads must know that their own CTA's slot is full, only the leader that multiplies does.
        local = Access.THREADS in reads or Access.CP_ASYNC in fills
        if Access.MMA in reads and (Access.CP_ASYNC in fills or (paired and local)):
            self.notifier = self._notifier(laps)
        frees = Reach.LEADER if Access.MMA in fills else Reach.NEIGHBOURS
        self.join(
            [
                end
                for pair in producers.items()
                for end in self._ends(*pair, Reach.OWN if local else Reach.LEADER)
            ],
            [end for pair in consumers.items() for end in self._ends(*pair, frees)],
        )

    def _check(self, producers: Ends, consumers: Ends) -> None:
        tensor_cores = Access.MMA if self.program.target.has_tmem else Access(0)
        fills = Access.TMA | Access.CP_ASYNC | Access.THREADS | tensor_cores
        for name, ends, allowed in (
            ("producers", producers, fills),
            ("consumers", consumers, Access.THREADS | Access.MMA),
        ):
            if (
                not ends
                or not isinstance(ends, Mapping)
                or not all(role in self.program.roles for role in ends)
            ):
                raise misuse(
                    "bad-value",
                    f"`{name}` maps roles to how they reach a slot",
                    fix="write `{load: tile.TMA}`",
                )
            for role, access in ends.items():
                if not (isinstance(access, Access) and access and access in allowed):
                    ways = ", ".join(f"tile.{way.name}" for way in allowed)
                    raise misuse(
                        "bad-value",
                        f"`{role.name}` cannot be among the {name} by {access}",
                        fix=f"use {ways}",
                    )

    def _notifier(self, laps: Callable[[], Iterable[object]] | None) -> End:
        if laps is None:
            raise misuse(
                "needs-laps",
                f"`{self.name}` needs a warp that tells the tensor cores when each slot is full",
                cause="cp.async cannot fence for them, and a pair's threads need barriers in their own CTA",
                fix="pass `laps=scheduler.each_step`",
            )

        def notify() -> None:
            for _ in laps():
                slots = cursor(self, [end], "full", "ready")
                slots.release(slots.acquire())

        purpose = "tells the tensor cores that a stage which threads touch is full"
        end = End(
            self.program.add_role(Role("notify", notify, 1, purpose)),
            Signal.WARP,
            Reach.LEADER,
            Touch.NOTHING,
        )
        return end

    def _ends(self, role: Role, access: Access, reach: Reach) -> Iterator[End]:
        tmem = Touch.TMEM if Space.TMEM in self.slots.regions else Touch.NOTHING
        threads, asynchronous = (
            (Touch.THREADS, Touch.ASYNC) if Space.SHARED in self.slots.regions else (tmem, tmem)
        )
        warps, touch = role.width if self.copies == 1 else 1, Touch.NOTHING
        if self.copies > 1:
            reach = Reach.OWN
        if Access.TMA in access:
            yield End(role, Signal.BYTES, reach, Touch.ASYNC, warps)
        if Access.CP_ASYNC in access:
            yield End(role, Signal.COPIES, reach, Touch.THREADS, warps)
        if Access.MMA in access and self.program.target.has_tmem:
            sharing = reach is Reach.NEIGHBOURS and self.program.cluster.neighbours(self.multicast) > 1
            yield End(role, Signal.COMMIT, reach if sharing else Reach.PAIR, asynchronous | tmem)
        elif Access.MMA in access:  # a warp releases the slot after `wgmma.wait_group`
            touch = asynchronous
        if touch := touch | (threads | tmem if Access.THREADS in access else Touch.NOTHING):
            yield End(role, Signal.WARP, reach, touch, warps)

    def produce(self) -> AbstractContextManager[Slot]:
        """Waits for a free slot. At the end of the `with` it is full, once what was begun on it completes."""
        return self._take("empty", overlap=False)

    def consume(self, *, overlap: bool = False) -> AbstractContextManager[Slot]:
        """Waits for a full slot. At the end of the `with` it is free, once the MMAs that read it complete.

        Hopper must wait for those there. With `overlap`, in a loop, it lets them run on into the next lap.
        """
        return self._take("full", overlap)

    def returned(self, ago: int = 1) -> Slot:
        """Waits for the slot that a producer filled last, or `ago` times ago, to read what was left in it."""
        check_count("ago", ago, self.stages)
        return Slot(self.slots, self._cursor("empty").look_ahead(self.stages - ago))

    def upcoming(self) -> Slot:
        """Waits for the slot that a consumer takes next, to start on it while it holds others."""
        return Slot(self.slots, self._cursor("full").look_ahead(0))

    def skip(self, slots: Index) -> None:
        """Steps a consumer over slots that the role's other warpgroup takes."""
        self._cursor("full").skip(integer(slots))

    def _cursor(self, waits_on: str) -> Cursor:
        role, fills = trace().role, waits_on == "empty"
        access = self._access[waits_on].get(role)
        if access is None:
            name = "producers" if fills else "consumers"
            raise misuse("undeclared-access", f"`{role.name}` is not among the {name} of `{self.name}`")
        trace().state[self, "used", waits_on] = True
        ends = [end for end in (self.producers if fills else self.consumers) if end.role is role]
        notified = not fills and self.notifier and Access.MMA in access
        return cursor(self, ends, "ready" if notified else waits_on, "full" if fills else "empty")

    @contextmanager
    def _take(self, waits_on: str, overlap: bool) -> Iterator[Slot]:
        t, slots = trace(), self._cursor(waits_on)
        t.flight.wait(lambda group: slots in group.reads)  # an earlier loop may still hold a slot
        index = slots.acquire()

        def give_back() -> None:
            t.flight.wait(lambda group: lease in group.reads)
            lease.finish_stores()
            brought = lease.bytes - lease.missing
            slots.release(index, brought if lease.more_bytes is None else lease.more_bytes + brought)

        access = self._access[waits_on][t.role]
        lease = Lease(
            self.name,
            access,
            t.b.scope,
            waits_on == "empty",
            give_back,
            lambda: slots.filling(index),
            slots.ends[0].warps,
        )
        t.leases.append(lease)
        yield Slot(self.slots, index, lease)
        self.expected |= lease.loaded
        if lease.is_held is not None:
            with t.b.when(lease.is_held, "unreleased"):
                give_back()
        elif lease.open and overlap and self.stages > 1 and t.flight.can_lag():
            self._release_late(slots, index)
        elif lease.open:
            give_back()
        lease.open = False

    def _release_late(self, slots: Cursor, index: Int) -> None:
        t = trace()
        assert t.b.scope.counter and t.b.scope.parent
        counter, first = t.b.scope.counter
        with t.b.outside(t.b.scope.parent):
            held = t.b.variable(f"{self.name}_held", 0)
        t.flight.lag(slots, lambda: slots.release(held))
        with t.b.when(counter > first, "release"):
            slots.release(held)
        held.set(index)

    def end_role(self, role: Role) -> None:
        for waits_on, verb in (("empty", "produce"), ("full", "consume")):
            if role in self._access[waits_on] and (self, "used", waits_on) not in trace().state:
                message = f"`{role.name}` is declared to {verb} `{self.name}`, and never does"
                raise misuse("unused-end", message, cause="the other end would wait for ever", at=self.origin)
        if role in self._access["empty"]:
            self._cursor("empty").drain()


def _feeds_itself(producers: Ends, consumers: Ends) -> bool:
    return [*producers.values(), *consumers.values()] == [Access.TMA, Access.THREADS] and [*producers] == [
        *consumers
    ]


def _joined(accesses: Iterable[Access]) -> Access:
    joined = Access(0)
    for access in accesses:
        joined |= access
    return joined

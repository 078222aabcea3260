"""One role's end of a ring: its slot and phase, its waits and its signals."""

from __future__ import annotations

from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, Type, at
from bwgen.tile.origin import misuse
from bwgen.tile.rings import End, Reach, Ring, Signal, Touch
from bwgen.tile.trace import trace


def cursor(ring: Ring, ends: list[End], waits_on: str, tells: str) -> Cursor:
    """The same one wherever the role asks."""
    return trace().for_role((ring, waits_on), lambda: Cursor(ring, ends, waits_on, tells))


class Cursor:
    def __init__(self, ring: Ring, ends: list[End], waits_on: str, tells: str) -> None:
        self.t = t = trace()
        self.b, self.ring, self.ends, self._waits_on, self._tells = t.b, ring, ends, waits_on, tells
        self._first = t.warp_in_role * ring.stages if ring.copies > 1 else 0
        self._slot = t.b.variable(f"{ring.name}_slot", 0)
        # A fresh barrier lets a wait for parity 1 through, so a producer finds every slot free.
        self._parity = t.b.variable(f"{ring.name}_parity", int(waits_on == "empty"))
        self._one_thread: bool | None = None
        self._masks = {end: self._mask(end) for end in ends if end.signal is Signal.COMMIT}
        self._targets = {end: self._target(end) for end in ends if tells in ring.barriers}

    def acquire(self, touches: bool = True) -> Int:
        """Waits for the next slot, and returns its number."""
        b, stages = self.b, self.ring.stages
        slot = self._first + (b.named("slot", b.held(self._slot)) if stages > 1 else 0)
        self._wait(slot, self._parity, touches)
        if stages == 1:
            b.update(self._parity, "xor.b32", self._parity, 1)
        else:
            wraps = self._slot == stages - 1
            b.update(self._parity, "selp.b32", self._parity ^ 1, self._parity, wraps)
            b.update(self._slot, "selp.b32", 0, self._slot + 1, wraps)
        return slot

    def look_ahead(self, slots: int) -> Int:
        """Waits as `acquire` would after that many others, and takes nothing."""
        b, stages = self.b, self.ring.stages
        slot, parity = b.held(self._slot + slots) if stages > 1 else 0, self._parity
        if slots:
            wraps = slot >= stages
            slot, parity = b.select(wraps, slot - stages, slot), b.select(wraps, parity ^ 1, parity)
        self._wait(self._first + slot, parity, touches=True)
        return self._first + slot

    def _wait(self, slot: Int, parity: Reg, touches: bool) -> None:
        b = self.b
        self._check_threads()
        if self._waits_on in self.ring.barriers:
            barrier, passed = self._barrier(self._waits_on, slot), b.register(Type.PRED)
            with b.loop(f"wait_{self.ring.name}_{self._waits_on}", until=passed, unroll=True):
                b.emit(ops.TryWait((passed,), at(barrier), parity))
            if touches and any(map(self.ring.fences_tmem, self.ends)):
                b.emit(ops.FenceTmem("after"))

    def _check_threads(self) -> None:
        """Each thread counts slots for itself, so the same ones must come each time."""
        alone = self.b.scope.one_thread
        by_all = any(end.signal is Signal.COPIES or Touch.THREADS in end.touch for end in self.ends)
        if self._one_thread not in (None, alone) or (alone and by_all):
            raise misuse(
                "elected",
                f"only one thread comes to `{self.ring.name}` here, and the whole warp must"
                if alone
                else f"the whole warp comes to `{self.ring.name}` here, and only one thread did before",
                fix="move it out of `with tile.elected()`"
                if alone
                else "put it in `with tile.elected()` too",
            )
        self._one_thread = alone

    def skip(self, slots: Int) -> None:
        """Steps over slots that another warpgroup takes."""
        reached = self.b.held(self._slot + slots)
        self.b.update(self._parity, "xor.b32", self._parity, reached // self.ring.stages & 1)
        self.b.assign(self._slot, reached % self.ring.stages)

    def release(self, slot: Int, expected: Int | None = None) -> None:
        """Copies bring `expected` bytes, if `expect` has not said so."""
        b = self.b
        if expected is not None and all(end.signal in (Signal.BYTES, Signal.COMMIT) for end in self.ends):
            b.sync_warp()  # or the lanes that do not signal could be lapped in their wait
        for end in self.ends:
            if end.signal is Signal.BYTES and expected is not None:
                self.expect(slot, expected)
            elif end.signal is Signal.COPIES:
                b.emit(ops.ArriveAfterCopies(at(self._barrier(self._tells, slot))))
            elif end.signal is Signal.COMMIT:
                with b.elected():
                    b.emit(
                        ops.Commit(at(self._barrier(self._tells, slot)), self.t.cta_group, self._masks[end])
                    )
            elif end.signal is Signal.WARP:
                self._publish(end)
                if self._tells in self.ring.barriers:
                    self._arrive(end, slot)

    def drain(self) -> None:
        """The first producer stays until every slot has come back."""
        b = self.b
        if self.ring.drains and self.ring.producers[0] in self.ends:
            with b.elected() if self._one_thread else b.when(True, ""), b.count("drain", 0, self.ring.stages):
                self.acquire(touches=False)

    def filling(self, slot: Int) -> tuple[Reg, ops.CtaGroup]:
        """The barrier on which a copy into this slot counts its bytes, and the CTAs whose copies do."""
        barrier, cta = self._barrier("full", slot), self.t.cta
        if self.ends[0].reach is Reach.LEADER and self.ring.is_remote(self.ends[0]):
            return cta.address_in(cta.leader, barrier), 2
        return barrier, 1

    def expect(self, slot: Int, size: Int) -> None:
        end = self.ends[0]
        if end.reach is Reach.EVERY or end.warps > 1:
            self._arrive(end, slot, size)
            return
        both = end.expects_for_pair and self.ring.is_remote(end)
        with self.b.elected():
            barrier, guard = at(self._barrier("full", slot)), self.t.cta.is_leader if both else True
            self.b.emit(ops.Arrive(barrier, expect=size * 2 if both else size, guard=guard))

    def _barrier(self, array: str, slot: Int) -> Reg:
        return self.t.address(self.ring.regions[array]) + slot * 8

    def _publish(self, end: End) -> None:
        """Makes all that the warp did to the slot come before one lane's arrival."""
        if self.ring.fences_tmem(end):
            self.b.emit(ops.FenceTmem("before"))
        if self.ring.fences_proxy(end):
            self.b.emit(ops.FenceProxy())
        # A warp waits for a wgmma as one. And a throttle, which neither waits nor touches, must do without:
        # a barrier there makes ptxas take the whole loop for divergent.
        if end.touch is not Touch.ASYNC and self._waits_on:
            self.b.sync_warp()

    def _arrive(self, end: End, slot: Int, expect: Int | None = None) -> None:
        barriers, guard = self._targets[end]
        guard = self.b.scope.one_thread or guard
        self.b.emit(ops.Arrive(at(barriers + slot * 8), self.ring.is_remote(end), expect, guard))

    def _target(self, end: End) -> tuple[Reg, Condition]:
        """The barriers on which this lane arrives, and whether it does."""
        b, cta, lane, own = self.b, self.t.cta, self.t.lane, self.t.address(self.ring.regions[self._tells])
        if not self.ring.is_remote(end):
            return own, b.named("is_first_lane", lane == 0)
        name = f"{own.name}_there"
        if end.reach in (Reach.LEADER, Reach.FIRST):
            rank = cta.leader if end.reach is Reach.LEADER else 0
            return b.named(name, cta.address_in(rank, own)), b.named("is_first_lane", lane == 0)
        size = cta.of_shape(lambda shape: shape.size)
        tells = (
            lane < size
            if end.reach is Reach.EVERY
            else (cta.neighbours(self.ring.multicast) >> lane & 1) == 1
        )
        return b.named(name, cta.address_in(b.binary("min", lane, size - 1), own)), tells

    def _mask(self, end: End) -> Reg | None:
        if not self.ring.is_remote(end):
            return None
        cta = self.t.cta
        return cta.operand(
            f"{end.reach.name.lower()}_mask", cta.with_partners(cta.neighbours(self.ring.multicast))
        )

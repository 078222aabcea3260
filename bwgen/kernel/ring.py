"""One agent's end of a pipeline: its cursor, its waits and its signals."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, Type, at
from bwgen.kernel.context import Kernel
from bwgen.plan.pipelines import End, Pipeline, Reach, Signal, Touch
from bwgen.plan.roles import Step


def init_barriers(k: Kernel) -> None:
    for pipeline in k.plan.pipelines:
        for array, ends in pipeline.barriers.items():
            name = f"{pipeline.name}.{array}"
            k.b.comment(f"{name}: from {', '.join(dict.fromkeys(end.step for end in ends))}")
            count = k.peers.of_shape(pipeline.counter(array))
            for slot in range(pipeline.depth * pipeline.rings):
                k.b.emit(ops.InitBarrier(at(k.region(name) + 8 * slot), count))


def retire_barriers(k: Kernel) -> None:
    """They lie end to end, and a thread takes each."""
    pipelines = k.plan.pipelines
    count = sum(len(pipeline.barriers) * pipeline.depth * pipeline.rings for pipeline in pipelines)
    with k.b.when(k.thread < count, "barrier"):
        k.b.emit(ops.InvalidateBarrier(at(k.region(f"{pipelines[0].name}.full") + k.thread * 8)))


class Ring:
    def __init__(
        self, k: Kernel, pipeline: Pipeline, ends: list[End], waits_on: str, tells: str, ring: Int
    ) -> None:
        self.k, self.b, self.pipeline, self.ends = k, k.b, pipeline, ends
        self._waits_on, self._tells, self._first = waits_on, tells, ring * pipeline.depth
        self._slot = k.b.variable(f"{pipeline.name}_slot", 0)
        # A fresh barrier lets a wait for parity 1 through, so a producer finds every slot free.
        self._parity = k.b.variable(f"{pipeline.name}_parity", int(waits_on == "empty"))
        for end in ends:  # here, so that no loop holds the arithmetic
            self._mask(end) if end.signal is Signal.COMMIT else self._target(end)

    @staticmethod
    def producer(k: Kernel, name: str, step: Step, ring: Int = 0) -> Ring:
        pipeline = k.plan.pipeline(name)
        return Ring(
            k, pipeline, [end for end in pipeline.producers if end.step is step], "empty", "full", ring
        )

    @staticmethod
    def consumer(k: Kernel, name: str, step: Step, ring: Int = 0) -> Ring:
        pipeline = k.plan.pipeline(name)
        waits_on = "ready" if pipeline.relay and step in (Step.MULTIPLY, Step.MATH) else "full"
        return Ring(
            k, pipeline, [end for end in pipeline.consumers if end.step is step], waits_on, "empty", ring
        )

    @staticmethod
    def relay(k: Kernel, pipeline: Pipeline) -> Ring:
        assert pipeline.relay
        return Ring(k, pipeline, [pipeline.relay], "full", "ready", 0)

    @staticmethod
    def throttle(k: Kernel, pipeline: Pipeline, step: Step) -> Ring | None:
        """The end that says when a slot is wanted, or the producer's, which waits for that."""
        assert pipeline.throttle
        if step is pipeline.throttle.step:
            return Ring(k, pipeline, [pipeline.throttle], "", "wanted", 0)
        return Ring(k, pipeline, [], "wanted", "", 0) if step is pipeline.producers[0].step else None

    @contextmanager
    def next(self, expect: Int = 0) -> Iterator[Int]:
        """Waits for the next slot, yields its number, and passes it on. Copies will bring `expect` bytes."""
        slot = self.acquire()
        for end in self.ends:
            if end.signal is Signal.BYTES:
                self._expect(end, slot, expect)
        yield slot
        self.release(slot)

    def acquire(self, touches: bool = True) -> Int:
        b, depth = self.b, self.pipeline.depth
        slot = self._first + (b.named("slot", b.held(self._slot)) if depth > 1 else 0)
        if self._waits_on in self.pipeline.barriers:
            barrier, passed = self._barrier(self._waits_on, slot), b.register(Type.PRED)
            with b.loop(f"wait_{self.pipeline.name}_{self._waits_on}", until=passed, unroll=True):
                b.emit(ops.TryWait((passed,), at(barrier), self._parity))
            if touches and any(map(self.pipeline.fences_tmem, self.ends)):
                b.emit(ops.FenceTmem("after"))
        if depth == 1:
            b.update(self._parity, "xor.b32", self._parity, 1)
        else:
            wraps = b.equals(self._slot, depth - 1)
            b.update(self._parity, "selp.b32", self._parity ^ 1, self._parity, wraps)
            b.update(self._slot, "selp.b32", 0, self._slot + 1, wraps)
        return slot

    def skip(self, slots: Int) -> None:
        """Steps over slots that another agent takes."""
        reached = self.b.held(self._slot + slots)
        self.b.update(self._parity, "xor.b32", self._parity, reached // self.pipeline.depth & 1)
        self.b.assign(self._slot, reached % self.pipeline.depth)

    def release(self, slot: Int) -> None:
        b = self.b
        for end in self.ends:
            if end.signal is Signal.COPIES:
                b.emit(ops.ArriveAfterCopies(at(self._barrier(self._tells, slot))))
            elif end.signal is Signal.COMMIT:
                with b.elected():
                    barrier = at(self._barrier(self._tells, slot))
                    b.emit(ops.Commit(barrier, self.k.geometry.cta_group, self._mask(end)))
            elif end.signal is Signal.WARP:
                self._publish(end)
                if self._tells in self.pipeline.barriers:
                    self._arrive(end, slot)

    def drain(self) -> None:
        """The first producer stays until every slot has come back."""
        if self.pipeline.drains(self.k.plan.cluster) and self.pipeline.producers[0] in self.ends:
            with self.b.count("drain", 0, self.pipeline.depth):
                self.acquire(touches=False)

    def filling(self, slot: Int) -> Reg:
        """The barrier on which a copy into this slot counts its bytes."""
        (end,) = self.ends
        barrier = self._barrier("full", slot)
        return self.k.peers.address_in(self.k.peers.leader, barrier) if self.fills_leader(end) else barrier

    def fills_leader(self, end: End) -> bool:
        return end.reach is Reach.LEADER and end.is_remote(self.k.plan.cluster)

    def _barrier(self, array: str, slot: Int) -> Reg:
        return self.k.region(f"{self.pipeline.name}.{array}") + slot * 8

    def _publish(self, end: End) -> None:
        """Makes all that the warp did to the slot come before one lane's arrival."""
        if Touch.TMEM_STORE in end.touch:
            self.b.emit(ops.WaitTmem("st"))
        if self.pipeline.fences_tmem(end):
            self.b.emit(ops.FenceTmem("before"))
        if self.pipeline.fences_proxy(end):
            self.b.emit(ops.FenceProxy())
        # A warp waits for a wgmma as one. And a throttle, which neither waits nor touches, must do without:
        # a barrier there makes ptxas take the whole loop for divergent.
        if end.touch is not Touch.ASYNC and self._waits_on:
            self.b.sync_warp()

    def _expect(self, end: End, slot: Int, size: Int) -> None:
        if end.reach is Reach.EVERY:
            self._arrive(end, slot, size)
            return
        both = self.fills_leader(end)
        with self.b.elected():
            barrier, guard = at(self._barrier("full", slot)), self.k.peers.is_leader if both else True
            self.b.emit(ops.Arrive(barrier, expect=size * 2 if both else size, guard=guard))

    def _arrive(self, end: End, slot: Int, expect: Int | None = None) -> None:
        base, guard = self._target(end)
        guard = self.b.one_thread or guard
        barrier = base + self.k.plan.shared_at[f"{self.pipeline.name}.{self._tells}"] + slot * 8
        self.b.emit(ops.Arrive(at(barrier), end.is_remote(self.k.plan.cluster), expect, guard))

    def _target(self, end: End) -> tuple[Reg, Condition]:
        """The shared memory in which this lane arrives, and whether it does."""
        k, b, peers = self.k, self.b, self.k.peers
        if not end.is_remote(k.plan.cluster):
            return k.shared, b.named("is_first_lane", b.equals(k.lane, 0))
        if end.reach in (Reach.LEADER, Reach.FIRST):
            rank = peers.leader if end.reach is Reach.LEADER else 0
            return peers.address_in(rank, k.shared), b.named("is_first_lane", b.equals(k.lane, 0))
        size = peers.of_shape(lambda shape: shape.size)
        tells = k.lane < size if end.reach is Reach.EVERY else b.equals(peers.neighbours() >> k.lane & 1, 1)
        return b.named("peer_shared", peers.address_in(b.least(k.lane, size - 1), k.shared)), tells

    def _mask(self, end: End) -> Reg | None:
        if not end.is_remote(self.k.plan.cluster):
            return None
        peers = self.k.peers
        leaders = peers.neighbours() if end.reach is Reach.NEIGHBOURS else 1 << peers.rank
        return peers.operand(f"{end.reach.name.lower()}_mask", peers.with_partners(leaders))

"""The loop over tiles that every role runs, and the scheduler that feeds a dynamic one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, Type, at
from bwgen.kernel.context import Kernel
from bwgen.kernel.ring import Ring
from bwgen.kernel.tiles import Decoder, Grid, Tile
from bwgen.plan.pipelines import Signal
from bwgen.plan.plan import RESPONSE_BYTES
from bwgen.plan.roles import Step
from bwgen.plan.work import Source


@contextmanager
def each_tile(k: Kernel, step: Step, before_waiting: Callable[[], None] = lambda: None) -> Iterator[Tile]:
    """The whole warp runs this. Work is named by a CTA of the grid, whichever cluster shape came of it."""
    b, cluster, decoder = k.b, k.plan.cluster, Decoder(k, Grid(k))
    responses = Ring.consumer(k, "work", step) if Step.SCHEDULE in k.plan.roles else None
    throttle = responses and Ring.throttle(k, responses.pipeline, step)
    x, y = b.variable("work_x", b.special("ctaid.x")), b.variable("work_y", b.special("ctaid.y"))
    with b.loop("tiles") as done:
        if throttle:
            with b.when(b.equals(k.peers.rank, 0), "throttle"):
                throttle.release(throttle.acquire())
        column = b.held(x)
        unit = b.named("unit", column // cluster.x)
        if responses is None:
            b.leave(done, unit >= decoder.division.limit)
        whole, share, exists = decoder.division.share(unit)
        if responses and k.problem.run:  # the grid is then an upper bound
            exists = unit < decoder.division.limit
        place = (column % cluster.x, b.held(y)) if k.plan.fallback else (k.peers.x, k.peers.y)
        with b.when(exists, "tile"):
            yield decoder.tile(whole, share, *place)
        if responses is None:
            b.assign(x, column + b.special("nctaid.x"))
        else:
            before_waiting()
            with responses.next() as slot:
                more = _read_response(k, _response(k, slot), x, y)
            b.leave(done, b.negation(more))


def _response(k: Kernel, slot: Int) -> Reg:
    return k.region("work") + slot * RESPONSE_BYTES


def _read_response(k: Kernel, response: Reg, x: Reg, y: Reg) -> Condition:
    b = k.b
    if k.plan.work.source is Source.COUNTER:
        unit = b.shuffle("idx", b.load("shared", response)[0], 0)
        b.assign(x, unit * k.plan.cluster.x)
        return unit < k.integer("units", Grid(k).units)
    cancelled, first_x, first_y = b.register(Type.PRED, "cancelled"), *b.registers(2, Type.I32)
    b.emit(ops.ReadResponse((b.register(Type.B128, "response"), cancelled, first_x, first_y), at(response)))
    b.assign(x, first_x + k.peers.x)
    b.assign(y, first_y + k.peers.y)
    return cancelled


def schedule(k: Kernel) -> None:
    """Asks for the next unit when the loader starts on this one, and stops at the first refusal.

    Any sooner, and a cluster that starts early would take tiles from SMs that are about to be free.
    """
    with k.b.when(k.b.equals(k.peers.rank, 0), "first_cta"):
        k.follow_earlier_kernel()
        requests = Ring.producer(k, "work", Step.SCHEDULE)
        ask = _count if k.plan.work.source is Source.COUNTER else _cancel
        with each_tile(k, Step.SCHEDULE, lambda: ask(k, requests)):
            pass
        requests.drain()


def _cancel(k: Kernel, requests: Ring) -> None:
    with requests.next(expect=RESPONSE_BYTES) as slot, k.b.elected():
        k.b.emit(ops.CancelCluster(at(_response(k, slot)), at(requests.filling(slot))))


def _count(k: Kernel, requests: Ring) -> None:
    """Each cluster is refused once, so a launch counts to its number of units, where the counter wraps."""
    b, size, counter = k.b, k.plan.cluster.size, k.counters(1)
    with requests.next(expect=4) as slot:
        taken = b.variable("taken", 0)
        with b.when(b.equals(k.lane, 0), "count"):
            b.emit(ops.CountUp((taken,), at(counter), k.integer("units", Grid(k).units) - 1, "relaxed"))
        unit = b.shuffle("idx", taken, 0) + b.special("nctaid.x") // k.plan.cluster.x
        with b.when(k.lane < size, "announce"):
            if requests.ends[0].signal is Signal.WARP:
                b.store("shared", _response(k, slot), unit)
            else:
                there = [
                    at(k.peers.address_in(k.lane, own))
                    for own in (_response(k, slot), requests.filling(slot))
                ]
                b.emit(ops.SendWord(there[0], unit, there[1]))

"""Cluster launch control: a running cluster takes the place of one that has not started."""

from __future__ import annotations

from functools import partial

import numpy as np

from bwgen.sim.accesses import locate, touch_cells
from bwgen.sim.clocks import NEVER, ORDER
from bwgen.sim.decoding import Decoding, family
from bwgen.sim.faults import Fault, Site
from bwgen.sim.instructions.moves import resized
from bwgen.sim.instructions.queues import land
from bwgen.sim.machine import GRID_COLUMN, Cluster, Cta, Step, Strand
from bwgen.sim.mbarrier import barrier_at, barrier_place
from bwgen.sim.ordering import RESPONSE
from bwgen.sim.values import ALL_LANES, WORD, Array, Poisoned, Value, blend, lanes_of, mask_of

_CANCELLED = 0x600D_C1C0  # a response is x, y, z and one of these
_REFUSED = 0xBAD0_C1C0


class Requests:
    def __init__(self, cta: Cta) -> None:
        self.refusal_seen: tuple[Site, str] | None = None


def _respond(cluster: Cluster) -> Array:
    """The hardware may refuse although clusters are waiting, and then starts them itself."""
    gpu = cluster.gpu
    refuses = gpu.grid.remaining > 0 and gpu.random.random() < 0.25
    corner = None if refuses else gpu.grid.cancel(cluster.shape)
    gpu.report.refusals += refuses
    gpu.report.steals += corner is not None
    return np.array([*corner, _CANCELLED] if corner else [0, 0, 0, _REFUSED], np.uint32).view(np.uint8)


def _deliver(cta: Cta, offset: int, response: Array) -> None:
    assert cta.shared.undefined is not None
    cta.shared.data[offset : offset + 16], cta.shared.undefined[offset : offset + 16] = response, 0


@family("clusterlaunchcontrol.try_cancel")
def _try_cancel(d: Decoding) -> Step:
    d.require_target("sm_10")
    d.has("async", "mbarrier::complete_tx::bytes", "b128")
    to_all, space, site = d.has("multicast::cluster::all"), d.space(), d.site
    pointer, barrier_pointer = (d.address(operand, space) for operand in d.take(2))

    def step(s: Strand, r: list[Value]) -> None:
        warp = s.warp
        if seen := warp.cta.unit(Requests).refusal_seen:
            raise Fault(
                "illegal", f"{warp.cta.name} asks for another cluster after it has seen a refusal"
            ).at(*seen)
        if warp.gpu.kernel.waits_for_grid and not warp.clock.time(ORDER, warp.clock.cluster, GRID_COLUMN):
            message = "a cluster is claimed before griddepcontrol.wait, while its SMs may be about to be free"
            warp.gpu.report.note("early-claim", message, (site, warp.name))
        for lane in lanes_of(s.active):
            _, offset = locate(s, r, pointer, lane, 16, 16, "launch-control response")
            _, barrier_offset = barrier_place(s, r, barrier_pointer, lane)
            response, clock = _respond(warp.cluster), warp.clock.copy()
            warp.trace("copy", site, partial(warp.cta.name_of, offset))
            for cta in warp.cluster.ctas if to_all else [warp.cta]:
                barrier = barrier_at(cta, barrier_offset)
                access = warp.access(RESPONSE, site, barrier.column, NEVER)
                touch_cells(warp, cta.shared, np.array([offset // 16]), access)
                land(warp, barrier, [access], 16, partial(_deliver, cta, offset, response), clock)
        warp.tick()

    return step


@family("clusterlaunchcontrol.query_cancel")
def _query(d: Decoding) -> Step:
    d.require_target("sm_10")
    d.has("b128", "b32", "v4", "pred")
    asks_status, axis = d.has("is_canceled"), d.prefixed("get_first_ctaid").removeprefix("::")
    destination, source = d.take(2)
    targets, slot, site = (
        d.targets(destination, "pred" if asks_status else "b32"),
        d.source(source, "b128"),
        d.site,
    )
    if len(targets) != (1 if asks_status or axis else 4):
        raise Fault("illegal", f"`{d.spelling}` is given {len(targets)} destinations")
    first = "xyz".find(axis)
    undefined = Poisoned(0, WORD, ALL_LANES, f"the CTA id in a refusal (queried at line {site.line})")

    def step(s: Strand, r: list[Value]) -> None:
        response = s.defined(r[slot], "a launch-control query")
        cancelled, refused = (mask_of(np.full(32, response >> 96 == code)) for code in (_CANCELLED, _REFUSED))
        if s.active & ~(cancelled | refused):
            raise Fault("illegal", "the operand is not a response of clusterlaunchcontrol.try_cancel")
        if asks_status:
            r[targets[0]] = cancelled
            if refused & s.active:
                s.warp.cta.unit(Requests).refusal_seen = site, s.warp.name
            return
        for index, target in enumerate(targets, max(first, 0)):
            value = resized(response >> 32 * index, 32)
            r[target] = blend(refused, undefined, value, 32) if refused & s.active else value

    return step

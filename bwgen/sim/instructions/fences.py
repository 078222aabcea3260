"""Fences, and the release and acquire patterns of the PTX memory model."""

from __future__ import annotations

from functools import partial

from bwgen.sim.clocks import (
    FENCED,
    GLOBAL_PROXY,
    MAP_ACQUIRED,
    MAP_RELEASED,
    NOTHING,
    SHARED_PROXY,
    VISIBLE,
    Clock,
    Knowledge,
    merged,
)
from bwgen.sim.decoding import Decoding, family
from bwgen.sim.machine import Step, Strand, Warp, wake_all
from bwgen.sim.memory import Region
from bwgen.sim.values import Value

SCOPES = ("cta", "cluster", "gpu")


def scope_of(d: Decoding, default: str) -> str:
    return d.pick(*SCOPES, "sys", default=default).replace("sys", "gpu")


def _within(scope: str) -> tuple[str, ...]:
    return SCOPES[: SCOPES.index(scope) + 1]


def _domain(warp: Warp, scope: str) -> object:
    """What two threads must have in common for a scope to hold both."""
    return {"cta": (warp.cluster.serial, warp.cta.rank), "cluster": warp.cluster.serial, "gpu": None}[scope]


class Fences:
    """The halves of a pattern that a warp has begun with a fence, or will end with one. Both are by scope."""

    def __init__(self, warp: Warp) -> None:
        self.released: dict[str, Knowledge] = {}  # what a relaxed write will publish
        self.observed: dict[str, Knowledge] = {}  # what relaxed reads have seen published


def release_clock(warp: Warp, scope: str) -> Clock:
    """What a relaxed arrive passes on: the order of execution, and what an earlier fence released."""
    clock = Clock(warp.clock.cluster, warp.clock.times.copy())
    clock.times[VISIBLE:] = 0
    clock.absorb(warp.unit(Fences).released.get(scope, NOTHING))
    return clock


def observe_relaxed(warp: Warp, scope: str, knowledge: Knowledge) -> None:
    observed = warp.unit(Fences).observed
    observed[scope] = merged(observed.get(scope, NOTHING), knowledge)


def publish(
    s: Strand,
    region: Region,
    offsets: list[int],
    scope: str,
    releases: bool,
    updates: bool,
    changed: bool = True,
) -> None:
    """A strong write. An atomic update carries on the release sequence that a store would end."""
    warp, fenced = s.warp, s.warp.unit(Fences).released
    if releases:
        warp.lane_order.release(s.active)
    own = warp.clock.export() if releases else NOTHING
    for offset in offsets:
        if not updates:
            region.released.pop(offset, None)
        for level in _within(scope):
            if knowledge := own or fenced.get(level):
                by_domain, domain = region.released.setdefault(offset, {}), _domain(warp, level)
                by_domain[domain] = merged(by_domain.get(domain, NOTHING), knowledge)
    if releases:
        warp.tick()
    if changed:
        warp.gpu.progress += 1
        wake_all(region.sleepers)


def subscribe(s: Strand, region: Region, offsets: list[int], scope: str, acquires: bool) -> None:
    """A strong read."""
    warp = s.warp
    for offset in region.released.keys() & offsets:
        for level in _within(scope):
            if knowledge := region.released[offset].get(_domain(warp, level)):
                if acquires:
                    warp.lane_order.acquire(s.active, partial(Clock.absorb, knowledge=knowledge))
                else:
                    observe_relaxed(warp, level, knowledge)


@family("fence", "membar")
def _fence(d: Decoding) -> Step:
    order = d.pick("sc", "acq_rel", "acquire", "release", default="acq_rel")
    levels = _within("gpu" if d.has("gl") else scope_of(d, "gpu"))
    d.prefixed("sync_restrict::")

    def step(s: Strand, r: list[Value]) -> None:
        warp, fences = s.warp, s.warp.unit(Fences)
        for level in levels if order != "release" else ():
            warp.clock.absorb(fences.observed.pop(level, NOTHING))
        if order != "acquire":
            warp.lane_order.release(s.active)
            fences.released |= dict.fromkeys(levels, warp.clock.export())
            warp.tick()

    return step


@family("fence.mbarrier_init")
def _init_fence(d: Decoding) -> Step:
    d.has("release", "cluster")

    def step(s: Strand, r: list[Value]) -> None:
        s.warp.clock.learn(s.warp.column, s.warp.time, (FENCED,))
        s.warp.tick()

    return step


@family("fence.proxy")
def _proxy_fence(d: Decoding) -> Step:
    proxy = d.pick("async", "async::generic", "tensormap::generic")
    acquires = d.pick("acquire", "release", default="") == "acquire"
    scope_of(d, "gpu")
    space = "shared" if d.prefixed("sync_restrict::") else d.space()
    if proxy == "tensormap::generic":
        rows = [(MAP_ACQUIRED, MAP_RELEASED) if acquires else (MAP_RELEASED, VISIBLE)]
    else:
        rows = [(SHARED_PROXY, VISIBLE)] * (space != "global") + [(GLOBAL_PROXY, VISIBLE)] * (
            space in ("", "global")
        )

    def step(s: Strand, r: list[Value]) -> None:
        for row, source in rows:
            s.warp.clock.fence(row, source)
        s.warp.tick()

    return step

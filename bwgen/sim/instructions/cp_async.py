"""Asynchronous copies and stores by threads: cp.async, st.async and red.async."""

from __future__ import annotations

import numpy as np

from bwgen.sim.accesses import locate, locate_lanes, touch
from bwgen.sim.clocks import NEVER
from bwgen.sim.decoding import Decoding, family
from bwgen.sim.faults import Fault
from bwgen.sim.instructions.atomics import REDUCTIONS, apply, updater
from bwgen.sim.instructions.loads import Elements, write
from bwgen.sim.instructions.mbarriers import lane_groups
from bwgen.sim.instructions.queues import Queue, land
from bwgen.sim.machine import Step, Strand
from bwgen.sim.mbarrier import barrier_at, barrier_place
from bwgen.sim.ordering import CP_ASYNC_READ, CP_ASYNC_WRITE, RED_ASYNC, ST_ASYNC
from bwgen.sim.syntax import Not, Register
from bwgen.sim.values import ALL_LANES, Value, flags_of, lanes_of, mask_of, spread


class Copies(Queue):
    """A warp's cp.async operations."""


@family("cp.async")
def _copy(d: Decoding) -> Step:
    d.pick("ca", "cg")
    hinted = d.has("L2::cache_hint")
    d.prefixed("L2::")
    destination, source, amount, *rest = d.take(3 + hinted, 4 + hinted)
    to, origin, size = d.address(destination, d.space()), d.address(source, d.space()), d.constant(amount)
    if size not in (4, 8, 16):
        raise Fault("illegal", f"cp.async copies 4, 8 or 16 bytes, not {size}")
    limit = rest[0] if len(rest) > hinted else size
    ignores = isinstance(limit, Not) or (isinstance(limit, Register) and limit.bits == 1)
    slot, site, steps = d.source(limit, "pred" if ignores else "b32"), d.site, np.arange(size)

    def step(s: Strand, r: list[Value]) -> None:
        warp, given = s.warp, s.defined(r[slot], "the size of a copy")
        lengths = ~flags_of(given) * size if ignores else spread(given, 32)
        if mask_of(lengths > size) & s.active:
            raise Fault("illegal", f"cp.async is told to read more than the {size} bytes that it copies")
        written, read = warp.unit(Copies).issue(site, CP_ASYNC_WRITE, CP_ASYNC_READ)
        data, whole = np.zeros((32, size), np.uint8), mask_of(lengths == size) & s.active
        for region, offsets, mask in locate_lanes(s, r, origin, size, "cp.async", whole) if whole else ():
            touch(warp, region, offsets, size, read)
            data[flags_of(mask)] = region.data.reshape(-1, size)[offsets // size]
        for lane in lanes_of(mask_of(lengths > 0) & s.active & ~whole):
            length = int(lengths[lane])
            region, offset = locate(s, r, origin, lane, length, size, "cp.async")
            touch(warp, region, offset + steps[:length], 1, read)
            data[lane, :length] = region.data[offset : offset + length]
        for region, offsets, mask in locate_lanes(s, r, to, size, "cp.async", s.active):
            write(s, region, offsets, data if mask == ALL_LANES else data[flags_of(mask)], None, written, "")

    return step


@family("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
def _groups(d: Decoding) -> Step:
    action = d.instruction.opcode[2]
    allowed = d.constant(*d.take(1)) if action == "wait_group" else 0

    def step(s: Strand, r: list[Value]) -> None:
        if action != "wait_group":
            s.warp.unit(Copies).commit()
        if action != "commit_group":
            s.warp.unit(Copies).wait(max(allowed, 0), s.active)

    return step


@family("cp.async.mbarrier.arrive")
def _arrive(d: Decoding) -> Step:
    d.has("b64")
    counted, pointer, site = d.has("noinc"), d.address(d.take(1)[0], d.space()), d.site

    def step(s: Strand, r: list[Value]) -> None:
        queue = s.warp.unit(Copies)
        s.warp.lane_order.release(s.active)
        for lane, mask in lane_groups(s, r, pointer.slot):
            barrier = barrier_at(*barrier_place(s, r, pointer, lane))
            barrier.pending += 0 if counted else mask.bit_count()
            queue.arrive_later([barrier], queue.issue(site, CP_ASYNC_WRITE)[0], (), mask.bit_count())

    return step


@family("st.async", "red.async")
def _store(d: Decoding) -> Step:
    d.has("weak", "relaxed", "cluster")
    d.pick("mbarrier::complete_tx::bytes")
    address, operand, signalled = d.take(3)
    space, moved, site = d.space(), Elements.decode(d, operand), d.site
    pointer, barrier_pointer = d.address(address, space), d.address(signalled, space)
    sources, size = d.sources(operand, moved.name), moved.size
    update = updater(d.pick(*REDUCTIONS), moved.name, False) if d.mnemonic == "red" else None

    def step(s: Strand, r: list[Value]) -> None:
        warp, active = s.warp, s.active
        data, undefined = moved.to_bytes([r[slot] for slot in sources])
        clock = warp.clock.copy()
        for lane, lanes in lane_groups(s, r, barrier_pointer.slot):
            barrier = barrier_at(*barrier_place(s, r, barrier_pointer, lane))
            access = warp.access(RED_ASYNC if update else ST_ASYNC, site, barrier.column, NEVER)
            for region, offsets, mask in locate_lanes(
                s, r, pointer, size, access.effect.noun, lanes & active
            ):
                if region is not barrier.cta.shared:
                    raise Fault(
                        "illegal", f"the data goes to {region.name}, and its bytes to {barrier.title}"
                    )
                chosen = flags_of(mask)
                if update:
                    touch(warp, region, offsets, size, access)
                    apply(region, offsets, update, [data[chosen]])
                else:
                    write(
                        s,
                        region,
                        offsets,
                        data[chosen],
                        None if undefined is None else undefined[chosen],
                        access,
                        "",
                    )
            land(warp, barrier, [access], size * lanes.bit_count(), lambda: None, clock)
        warp.tick()

    return step

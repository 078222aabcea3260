"""The mbarrier instructions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from bwgen.sim.accesses import touch
from bwgen.sim.decoding import Decoding, Pointer, family
from bwgen.sim.faults import Fault
from bwgen.sim.instructions.fences import observe_relaxed, release_clock, scope_of
from bwgen.sim.machine import SWITCH, Cta, Step, Strand
from bwgen.sim.mbarrier import Barrier, barrier_at, barrier_place, barriers_of
from bwgen.sim.ordering import ARRIVAL, BARRIER_INIT, BARRIER_INVAL, JOINT_ARRIVAL, WAIT
from bwgen.sim.syntax import SINK, Name, Not, Operand
from bwgen.sim.values import ALL_LANES, Value, blend, lanes_of


def lane_groups(s: Strand, r: list[Value], *slots: int) -> Iterator[tuple[int, int]]:
    """The active lanes, grouped by these operands' values: one lane of each group, and the group's mask."""
    lanes = lanes_of(s.active)
    varying = [s.defined(r[slot], "an operand") for slot in slots if type(r[slot]) is not int]
    columns = [value.tolist() for value in varying if type(value) is not int]
    if not columns or len(lanes) == 1:
        yield lanes[0], s.active
        return
    masks: Counter[tuple[int, ...]] = Counter()
    keys = list(zip(*columns, strict=True))
    for lane in lanes:
        masks[keys[lane]] |= 1 << lane
    for mask in masks.values():
        yield lanes_of(mask)[0], mask


def _own(s: Strand, r: list[Value], pointer: Pointer, lane: int, action: str) -> tuple[Cta, int]:
    cta, offset = barrier_place(s, r, pointer, lane)
    if cta is not s.warp.cta:
        raise Fault("illegal", f"{action} cannot reach an mbarrier of another CTA, here {cta.name}")
    return cta, offset


@family("mbarrier.init")
def _init(d: Decoding) -> Step:
    d.has("b64")
    address, count = d.take(2)
    pointer, slot, site = d.address(address, d.space()), d.source(count), d.site

    def step(s: Strand, r: list[Value]) -> None:
        for lane, _ in lane_groups(s, r, pointer.slot, slot):
            cta, offset = _own(s, r, pointer, lane, "mbarrier.init")
            access = s.warp.access(BARRIER_INIT, site)
            touch(s.warp, cta.shared, np.array([offset]), 8, access)
            barriers_of(cta).setdefault(offset, Barrier(cta, offset)).initialise(s.at(r[slot], lane), access)

    return step


@family("mbarrier.inval")
def _inval(d: Decoding) -> Step:
    d.has("b64")
    pointer, site = d.address(d.take(1)[0], d.space()), d.site

    def step(s: Strand, r: list[Value]) -> None:
        for lane, _ in lane_groups(s, r, pointer.slot):
            cta, offset = _own(s, r, pointer, lane, "mbarrier.inval")
            barrier, access = barrier_at(cta, offset), s.warp.access(BARRIER_INVAL, site)
            barrier.invalidate(access, s.warp)
            touch(s.warp, cta.shared, np.array([offset]), 8, access)

    return step


@family("mbarrier.arrive", "mbarrier.arrive_drop", "mbarrier.expect_tx", "mbarrier.complete_tx")
def _signal(d: Decoding) -> Step:
    action, site = d.instruction.opcode[1], d.site
    arrives, expects = action.startswith("arrive"), d.has("expect_tx") or action == "expect_tx"
    d.has("b64", "release", "noComplete")
    relaxed, scope = d.has("relaxed") or not arrives, scope_of(d, "cta")
    state, address, *number = d.take(2 + expects, 3) if arrives else (SINK, *d.take(2))
    target, pointer = d.target(state, "b64"), d.address(address, d.space())
    slot = d.source(number[0] if number else 1)

    def step(s: Strand, r: list[Value]) -> None:
        warp, states = s.warp, 0
        warp.lane_order.release(s.active)
        groups = [
            (lane, mask, barrier_at(*barrier_place(s, r, pointer, lane)))
            for lane, mask in lane_groups(s, r, pointer.slot, slot)
        ]
        joint = len({barrier.cta for *_, barrier in groups}) > 1
        access = warp.access(JOINT_ARRIVAL if joint else ARRIVAL, site)
        clock = release_clock(warp, scope) if relaxed else warp.clock
        for lane, mask, barrier in groups:
            threads = mask.bit_count()
            barrier.admit(access, warp)
            amount = s.at(r[slot], lane) * threads
            arrivals = 0 if not arrives else threads if expects else amount
            states = barrier.phase if mask == s.active else blend(mask, barrier.phase, states, 64)
            if expects:
                barrier.expect(amount)
            if action == "arrive_drop":
                barrier.expected -= arrivals
            warp.trace("arrive", site, barrier.named, barrier.phase)
            barrier.signal(access, clock, arrivals, amount * (action == "complete_tx"))
        r[target] = states
        warp.tick()

    return step


def _only_repeats(d: Decoding) -> bool:
    """Whether a wait that fails is run again straight away, so that the strand may as well sleep."""
    known: dict[Operand | None, bool] = {None: True, d.operands[0]: False, Not(d.operands[0]): True}
    index: int | None = d.index + 1
    for _ in range(8):
        if index is None or index == d.index or index == len(d.body) or d.body[index].guard not in known:
            break
        each, index = d.body[index], index + 1
        if not known[each.guard] or each.opcode[0] == "nanosleep":
            continue
        match each.opcode[0], each.operands:
            case "bra", [Name(label)]:
                index = each.scope.label(label)
            case "not", [result, operand] if operand in known and result is not d.instruction.guard:
                known |= {result: not known[operand], Not(result): known[operand]}
            case _:
                return False
    return index == d.index


@family("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(d: Decoding) -> Step:
    d.has("b64", "acquire")
    by_parity, relaxed, scope, site = d.has("parity"), d.has("relaxed"), scope_of(d, "cta"), d.site
    result, address, phase, *_ = d.take(3, 4)
    target, pointer = d.target(result, "pred"), d.address(address, d.space())
    slot, loops, pc = d.source(phase, "b32" if by_parity else "b64"), _only_repeats(d), d.index

    def step(s: Strand, r: list[Value]) -> int | None:
        warp, passed, closed = s.warp, 0, None
        access = warp.access(WAIT, site)
        for lane, mask in lane_groups(s, r, pointer.slot, slot):
            barrier = barrier_at(*_own(s, r, pointer, lane, "a wait"))
            barrier.admit(access, warp)
            parity = s.at(r[slot], lane, "a parity") & 1
            if barrier.phase & 1 == parity and warp not in barrier.excused:
                closed = barrier, parity
                continue
            passed |= mask
            barrier.observe(warp, mask, access, relaxed, loops or pc in s.polls)
            if relaxed and barrier.completed:
                observe_relaxed(warp, scope, barrier.completed.export())
        r[target] = passed if closed else ALL_LANES
        if closed is None:
            s.polls.pop(pc, None)
            return None
        barrier, parity = closed
        if loops:
            warp.trace("block", site, barrier.named, barrier.phase)
            return s.block(
                lambda: barrier.explain(warp, parity), barrier.sleepers, lambda: not barrier.signals
            )
        seen = barrier, barrier.phase
        return (
            SWITCH
            if s.poll(pc, seen, lambda: barrier.explain(warp, parity), "shared", barrier.sleepers)
            else None
        )

    return step

"""From an address to a place in a memory, and the checks that every access passes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bwgen.sim.clocks import ORDER, Clock
from bwgen.sim.decoding import Pointer
from bwgen.sim.faults import Fault
from bwgen.sim.machine import GRID_COLUMN, CtaRegion, Strand, Warp
from bwgen.sim.memory import RANK_SHIFT, WIDEST, WINDOW_BITS, WINDOWS, Region
from bwgen.sim.ordering import BARRIER_INIT, BARRIER_INVAL, STORE, TMEM_FREE, Access, Path, Verdict, judge
from bwgen.sim.shadow import Check
from bwgen.sim.values import ALL_LANES, LANE, WORD, Array, Value, flags_of, mask_of

Places = list[tuple[Region, Array, int]]

_SPACE_OF_WINDOW = {base >> WINDOW_BITS: name.replace("shared", "cluster") for name, base in WINDOWS.items()}
_NO_WARP_BARRIER = Verdict("no bar.warp.sync orders these for all the lanes concerned", "warp-sync")
_STEPS = {size: np.arange(size) for size in (1, 2, 4, 8, 16, 32)}


class LocalMemory:
    """The private memory of a warp's threads, one after another."""

    def __init__(self, warp: Warp) -> None:
        self.size = warp.gpu.kernel.layout.sizes["local"]
        self.pitch = -(-self.size // WIDEST) * WIDEST
        data, undefined = warp.gpu.spares.unwritten(32 * self.pitch)
        self.region = Region("local", "local memory", data, 0, self.size, undefined=undefined)


def find(warp: Warp, space: str, address: int) -> tuple[Region, int]:
    """The memory that an address is in, and the offset there."""
    address &= (1 << 64) - 1
    if not space:
        space = _SPACE_OF_WINDOW.get(address >> WINDOW_BITS, "global")
        address -= WINDOWS.get("shared" if space == "cluster" else space, 0)
    if space == "global":
        region = warp.gpu.memory.find(address)
        return region, address - region.origin
    if space == "param":
        return warp.gpu.parameters, address
    if space == "local":
        return warp.unit(LocalMemory).region, address
    rank, offset = divmod(address & WORD, 1 << RANK_SHIFT)
    if rank == warp.cta.rank:
        return warp.cta.shared, offset
    if space == "shared":
        raise Fault(
            "bounds", f"{address & WORD:#x} is not in the shared memory of this CTA, of rank {warp.cta.rank}"
        )
    target = warp.cluster.cta(rank)
    target.require_running(warp.name)
    return target.shared, offset


def locate(
    s: Strand, r: list[Value], pointer: Pointer, lane: int, size: int, align: int, what: str
) -> tuple[Region, int]:
    """One lane's address, checked."""
    region, offset = find(s.warp, pointer.space, s.at(r[pointer.slot], lane, "an address") + pointer.offset)
    region.check_bounds(offset, offset + size, what)
    if (offset + region.origin) % align:
        raise _misaligned(region, offset, align, what)
    return region, offset


def _misaligned(region: Region, offset: int, align: int, what: str) -> Fault:
    return Fault("bounds", f"the {what} is misaligned: {region.describe(offset)} is not on {align} bytes")


def locate_lanes(s: Strand, r: list[Value], pointer: Pointer, size: int, what: str, lanes: int) -> Places:
    """The lanes' addresses, checked: each memory, the offsets there, and the mask of those lanes."""
    base = r[pointer.slot]
    if type(base) is not np.ndarray:
        active, s.active = s.active, lanes
        base, s.active = s.defined(base, "an address"), active
    addresses = np.full(32, base, np.uint64) if type(base) is int else base
    addresses = addresses.astype(np.int64)
    found = []
    while lanes:
        chosen = addresses if lanes == ALL_LANES else addresses[flags_of(lanes)]
        numbers, mask = chosen.tolist(), lanes
        first, last = min(numbers), max(numbers)
        region, offset = find(s.warp, pointer.space, first + pointer.offset)
        if offset + last - first + size > region.high:  # some lanes are in another memory, or in none
            shift = RANK_SHIFT if region.space == "shared" else WINDOW_BITS
            mask &= mask_of(addresses + pointer.offset >> shift == first + pointer.offset >> shift)
            chosen = addresses[flags_of(mask)]
            last = int(chosen.max())
        region.check_bounds(offset, offset + last - first + size, what)
        offsets = chosen + (offset - first)
        if size > 1 and np.count_nonzero(offsets & size - 1):
            raise _misaligned(region, int(offsets[offsets % size > 0][0]), size, what)
        if region.space == "local":
            offsets += LANE[flags_of(mask)] * s.warp.unit(LocalMemory).pitch
        found.append((region, offsets, mask))
        lanes &= ~mask
    return found


def _checker(
    warp: Warp, region: Region, access: Access, clock: Clock, unchanged: Callable[[int], bool] | None
) -> Check:
    """Do what does not depend on earlier accesses, and give the check for each that does."""
    effect, gpu = access.effect, warp.gpu
    if effect.writes:
        gpu.stores += 1
        if not region.writable:
            raise Fault("illegal", f"the {effect.noun} writes to {region.name}, which is read-only")
    if (
        region.space == "global"
        and gpu.kernel.waits_for_grid
        and not clock.time(ORDER, clock.cluster, GRID_COLUMN)
    ):
        message = f"the {effect.noun} reaches {region.name} before griddepcontrol.wait"
        gpu.findings.race(Fault("race", f"{message}, while the previous kernel may still be using it"))
    if isinstance(region, CtaRegion) and region.cta is not warp.cta and effect is not TMEM_FREE:
        region.cta.visit(access, clock)
    own = access.who if effect.path is Path.THREAD else None

    def check(earlier: Access, where: Callable[[], int]) -> None:
        if earlier.effect is BARRIER_INIT and effect is not BARRIER_INVAL:
            message = (
                f"the {effect.noun} touches {region.describe(where())}, an mbarrier with no mbarrier.inval"
            )
            raise Fault("illegal", message).at(earlier.site, earlier.who)
        in_program_order = earlier.who is own and earlier.effect.path is Path.THREAD
        verdict = None if in_program_order else judge(earlier, access, clock, warp.fenced, region.space)
        if verdict is None:
            if not (
                (earlier.lanes or access.lanes) and warp.lane_order.lacks_barrier(earlier, access, clock)
            ):
                return
            verdict = _NO_WARP_BARRIER
        places = (earlier.site, earlier.who), (access.site, access.who)
        if verdict.note:
            gpu.report.note(verdict.note, verdict.reason, *places)
        elif effect is TMEM_FREE and isinstance(region, CtaRegion) and region.cta is not warp.cta:
            gpu.report.note(
                "pair-dealloc", "one CTA frees a pair's tensor memory before its peer is done", *places
            )
        elif unchanged and earlier.effect is STORE and unchanged(where()):
            gpu.report.note(
                "same-value", "two warps store the same value with no order between them", *places
            )
        else:
            message = f"{access.doer} races with {earlier.doer}, on {region.describe(where())}"
            fault = Fault("race", f"{message}\n  {verdict.reason}")
            if effect.writes and not earlier.effect.writes and not earlier.known(clock):
                fault.adding(
                    f"\n  or, if it was meant to see the {effect.noun}, it lacks {effect.awaited_by}"
                )
            early = effect.writes != earlier.effect.writes and region.may_be_unwritten(where())
            gpu.findings.race(fault.at(earlier.site, earlier.who), early)

    return check


def touch_cells(warp: Warp, region: Region, cells: Array, access: Access, clock: Clock | None = None) -> None:
    """Check and record an access to whole 16-byte cells."""
    check = _checker(warp, region, access, clock or warp.clock, None)
    if region.shadow and len(cells):
        region.shadow.touch(cells, access, check)


def touch(
    warp: Warp,
    region: Region,
    offsets: Array,
    size: int,
    access: Access,
    unchanged: Callable[[int], bool] | None = None,
) -> None:
    """Check and record an access to `size` bytes at each offset."""
    check = _checker(warp, region, access, warp.clock, unchanged)
    if region.shadow is None or not len(offsets):
        return
    if access.lanes and region is warp.cta.shared:
        access.footprint = offsets, size
    if size < 16:
        region.shadow.touch_bytes((offsets[:, None] + _STEPS[size]).ravel(), access, check)
    elif size == 16:
        region.shadow.touch(offsets >> 4, access, check)
    else:
        region.shadow.touch(((offsets >> 4)[:, None] + np.arange(size // 16)).ravel(), access, check)


def check_against(warp: Warp, region: Region, cells: Array, access: Access) -> None:
    """Check an access without recording it."""
    if region.shadow:
        region.shadow.touch(cells, access, _checker(warp, region, access, warp.clock, None), record=False)


def require_written(region: Region, cells: Array, use: str, lengths: Array | None = None) -> None:
    """Fault unless those 16-byte cells, or the first `lengths` bytes of each, have been written."""
    if region.undefined is None or not isinstance(region, CtaRegion):
        return
    undefined = region.undefined.reshape(-1, 16).take(cells, axis=0)
    if lengths is not None:
        undefined = undefined * (_STEPS[16] < lengths[:, None])
    if np.count_nonzero(undefined):
        index, byte = np.argwhere(undefined)[0]
        place = region.describe(16 * int(cells[index]) + int(byte))
        fault = Fault("uninitialized", f"uninitialised data reaches {use}, from {place}")
        for write in region.shadow.last_writes(cells[index : index + 1])[:1] if region.shadow else ():
            fault.adding("\n  the last write to those 16 bytes comes first below").at(write.site, write.who)
        region.cta.gpu.findings.unwritten(fault)

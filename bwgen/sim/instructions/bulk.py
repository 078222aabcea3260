"""The TMA engine: bulk copies in 16-byte pieces, and the groups by which its stores are waited for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from bwgen.sim.accesses import locate, require_written, touch, touch_cells
from bwgen.sim.clocks import NEVER
from bwgen.sim.decoding import Decoding, family, nothing
from bwgen.sim.faults import Fault, Site
from bwgen.sim.instructions.atomics import REDUCTIONS, updater
from bwgen.sim.instructions.mbarriers import lane_groups
from bwgen.sim.instructions.queues import Queue, land
from bwgen.sim.machine import Cta, CtaRegion, Step, Strand, Warp
from bwgen.sim.mbarrier import barrier_at, barrier_place
from bwgen.sim.memory import JUNK, Region
from bwgen.sim.ordering import BULK_READ, BULK_REDUCE, BULK_WRITE, COPY_READ, COPY_WRITE, RED_ASYNC, Access
from bwgen.sim.syntax import Operand
from bwgen.sim.values import Array, Value, lanes_of

Update = Callable[..., Array]

_BYTES = np.arange(16)


class Pieces:
    """The far end of a copy. Of each piece, the first `lengths` bytes are there.

    None means all 16, and that the first piece is the lowest and the last the highest.
    """

    def __init__(self, region: Region, offsets: Array, lengths: Array | None, what: str) -> None:
        self.region, self.count, self.lengths = region, len(offsets), lengths
        self.bytes = None
        if lengths is None:
            self.cells = offsets >> 4
            region.check_bounds(offsets.item(0), offsets.item(-1) + 16, what)
            return
        inside = lengths > 0
        if inside.any():
            region.check_bounds(int(offsets[inside].min()), int((offsets + lengths)[inside].max()), what)
        self.whole = lengths == 16
        self.cells = offsets[self.whole] >> 4
        self.partial = np.flatnonzero(inside & ~self.whole)
        if len(self.partial):
            self.present = lengths[self.partial, None] > _BYTES
            self.bytes = (offsets[self.partial, None] + _BYTES)[self.present]

    def touch(self, warp: Warp, access: Access) -> None:
        touch_cells(warp, self.region, self.cells, access)
        if self.bytes is not None:
            touch(warp, self.region, self.bytes, 1, access)

    def read(self, fill: int = 0) -> Array:
        found = self.region.data.reshape(-1, 16).take(self.cells, axis=0)
        if self.lengths is None:
            return found
        data = np.empty((self.count, 16), np.uint8)
        data[:], data[self.whole] = fill, found
        if self.bytes is not None:
            edge = data[self.partial]
            edge[self.present] = self.region.data[self.bytes]
            data[self.partial] = edge
        return data

    def write(self, data: Array) -> None:
        put(self.region.data, self.cells, data if self.lengths is None else data[self.whole])
        if self.bytes is not None:
            self.region.data[self.bytes] = data[self.partial][self.present]


def put(memory: Array, cells: Array, data: Array) -> None:
    """memory.reshape(-1, 16)[cells] = data, several times faster."""
    memory.view(np.complex128)[cells] = data.view(np.complex128).ravel()


def reduction(action: str, type_name: str, flushes: bool = False) -> Update:
    """The ISA says that a bulk sum of f32 flushes subnormals. On a GPU only a tensor map's type can."""
    update = updater(action, type_name, flushes)

    def keeping_nans(old: Array, operand: Array) -> Array:
        result = update(old, operand).view(np.uint64)
        result[np.isnan(result.view(np.float64))] = 0xFFF8 << 48
        for source in (old, operand):
            result = np.where(np.isnan(source.view(np.float64)), source.view(np.uint64), result)
        return result.view(np.uint8)

    return keeping_nans if type_name == "f64" else update


class Signal:
    """Where a load's data and its count of bytes go."""

    def __init__(self, d: Decoding, barrier: Operand, rest: tuple[Operand, ...], pairs: bool) -> None:
        self.pointer = d.address(barrier, "cluster")
        multicast = d.has("multicast::cluster")
        if len(rest) != multicast + d.has("L2::cache_hint"):
            raise Fault("illegal", f"`{d.spelling}` has the wrong number of operands")
        self.mask = d.source(rest[0], "b16") if multicast else None
        self.pairs, self.site = pairs, d.site


@dataclass(frozen=True, slots=True)
class Load:
    source: Pieces
    target: Cta
    cells: Array  # of shared memory, one for each piece
    size: int  # what complete_tx counts
    fetch: Callable[[], Array]
    update: Update | None = None


def start_load(s: Strand, r: list[Value], lane: int, load: Load, signal: Signal) -> None:
    warp, site = s.warp, signal.site
    named, offset = barrier_place(s, r, signal.pointer, lane)
    if signal.mask is None:
        if named is not load.target and not (signal.pairs and named is load.target.peer):
            raise Fault(
                "illegal", f"the data goes to {load.target.name}, and the mbarrier is in {named.name}"
            )
        routes = [(load.target, named)]
    else:
        targets = warp.cluster.masked(s.at(r[signal.mask], lane, "a multicast mask") & 0xFFFF)
        routes = [(t, t.peer if signal.pairs and (t.rank ^ named.rank) & 1 else t) for t in targets]
    clock = warp.clock.copy()
    warp.tick()
    warp.trace("copy", site, lambda: load.target.name_of(16 * int(load.cells.min())))
    for target, counter in routes:
        barrier = barrier_at(counter, offset)
        effects = RED_ASYNC if load.update else COPY_WRITE, COPY_READ
        written, read = (warp.access(effect, site, barrier.column, NEVER) for effect in effects)
        target.visit(written, clock)
        load.source.touch(warp, read)
        if isinstance(load.source.region, CtaRegion):
            load.source.region.cta.visit(read, clock)
        touch_cells(warp, target.shared, load.cells, written)
        land(warp, barrier, [written, read], load.size, partial(_deliver, load, target.shared), clock)


def _deliver(load: Load, shared: Region) -> None:
    for region in (shared, load.source.region):
        if isinstance(region, CtaRegion):
            region.cta.require_running("a copy in flight")
    assert shared.undefined is not None
    data, source = load.fetch(), load.source.region.undefined
    if load.update:
        require_written(shared, load.cells, "a bulk reduction")
        data = load.update(shared.data.reshape(-1, 16)[load.cells], data)
    put(shared.data, load.cells, data)
    shared.undefined.view(np.complex128)[load.cells] = (
        0 if source is None else source.view(np.complex128)[load.source.cells]
    )


def issuers(s: Strand, r: list[Value], slots: list[int], once: bool) -> Sequence[int]:
    """The lanes that issue a copy. CUTLASS has a whole warp issue one store, and `once` is as good."""
    s.warp.lane_order.release(s.active)
    return [lane for lane, _ in lane_groups(s, r, *slots)] if once else lanes_of(s.active)


class BulkGroups:
    """Each thread's stores, twice over: the reading of the source ends before the writing does."""

    def __init__(self, warp: Warp) -> None:
        self.warp = warp
        self.threads: dict[int, tuple[Queue, Queue]] = {}

    def retire(self) -> None:
        for reading, _ in self.threads.values():
            if reading.last and not reading.last.known(self.warp.clock):
                message = "a warp exits with a TMA store that it has not waited for"
                self.warp.gpu.report.note("bulk-wait", message, (reading.last.site, self.warp.name))


def store(
    s: Strand, lane: int, site: Site, cells: Array, to: Pieces, update: Update | None, pack: Update | None
) -> None:
    warp, shared = s.warp, s.warp.cta.shared
    threads = warp.unit(BulkGroups).threads
    if lane not in threads:
        threads[lane] = Queue(warp), Queue(warp)
    reading, writing = threads[lane]
    touch_cells(warp, shared, cells, reading.issue(site, BULK_READ)[0])
    require_written(shared, cells, "a TMA store", to.lengths)
    to.touch(warp, *writing.issue(site, BULK_REDUCE if update else BULK_WRITE))
    data = shared.data.reshape(-1, 16).take(cells, axis=0)
    data = pack(data) if pack else data
    to.write(update(to.read(JUNK), data) if update else data)
    warp.trace("store", site, lambda: warp.cta.name_of(16 * int(cells.min())))


@family("cp.async.bulk.commit_group", "cp.async.bulk.wait_group")
def _groups(d: Decoding) -> Step:
    waits, only_reads = d.instruction.opcode[3] == "wait_group", d.has("read")
    allowed = max(0, d.constant(*d.take(1))) if waits else 0

    def step(s: Strand, r: list[Value]) -> None:
        for lane, queues in s.warp.unit(BulkGroups).threads.items():
            for queue in queues[: 2 - only_reads] if s.active >> lane & 1 else ():
                queue.wait(allowed, 1 << lane) if waits else queue.commit()

    return step


@family("cp.async.bulk.prefetch")
def _prefetch(d: Decoding) -> Step:
    d.has("L2", "global", "L2::cache_hint", "tensor", "tile", "tile::gather4", "1d", "2d", "3d", "4d", "5d")
    return nothing


@family("cp.async.bulk", "cp.reduce.async.bulk")
def _copy(d: Decoding) -> Step:
    destination, source, amount, *rest = d.take(3, 6)
    to, origin, slot = d.address(destination, d.space()), d.address(source, d.space()), d.source(amount)
    d.has("noftz")
    update = reduction(d.pick(*REDUCTIONS), d.type()[0]) if d.instruction.opcode[1] == "reduce" else None
    site, signal = d.site, None
    if to.space == "global":
        d.has("bulk_group", "L2::cache_hint")
    else:
        d.pick("mbarrier::complete_tx::bytes")
        signal = Signal(d, d.take(4, 6)[3], tuple(rest[1:]), pairs=False)

    def step(s: Strand, r: list[Value]) -> None:
        for lane in issuers(s, r, [to.slot, origin.slot, slot], once=not (signal or update)):
            size = s.at(r[slot], lane, "the size of a copy")
            if size % 16:  # a GPU quietly drops the rest
                raise Fault("illegal", f"a bulk copy moves a multiple of 16 bytes, not {size}")
            if not size:
                continue
            target, at = locate(s, r, to, lane, size, 16, "bulk copy")
            region, start = locate(s, r, origin, lane, size, 16, "bulk copy")
            steps = np.arange(0, size, 16)
            if signal and isinstance(target, CtaRegion):
                pieces = Pieces(region, start + steps, None, "bulk copy")
                start_load(
                    s, r, lane, Load(pieces, target.cta, at + steps >> 4, size, pieces.read, update), signal
                )
            elif region is s.warp.cta.shared and not signal:
                store(
                    s,
                    lane,
                    site,
                    start + steps >> 4,
                    Pieces(target, at + steps, None, "bulk copy"),
                    update,
                    None,
                )
            else:
                raise Fault("illegal", f"no bulk copy goes from {region.name} to {target.name}")

    return step

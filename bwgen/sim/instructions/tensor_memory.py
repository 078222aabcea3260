"""The tcgen05 instructions that allocate tensor memory, and move data between it and registers."""

from __future__ import annotations

from functools import reduce

import numpy as np

from bwgen.sim import alu, layouts
from bwgen.sim.accesses import check_against, locate
from bwgen.sim.clocks import FENCED, ORDER
from bwgen.sim.decoding import Decoding, Pointer, elements, family
from bwgen.sim.faults import Fault, Site
from bwgen.sim.grid import MAX_SHARED_BYTES
from bwgen.sim.instructions.loads import write
from bwgen.sim.instructions.queues import Queue
from bwgen.sim.machine import BLOCK, Cluster, Cta, Step, Strand, wake_all
from bwgen.sim.ordering import STORE, TMEM_FREE, TMEM_LOAD, TMEM_STORE, Access
from bwgen.sim.syntax import Operand
from bwgen.sim.tmem import COLUMNS, LANES, Pattern, TensorMemory, pattern
from bwgen.sim.values import WORD, Array, Value, poison, stack


class Loads(Queue):
    """A warp's tcgen05.ld operations."""


class Stores(Queue):
    """A warp's tcgen05.st operations."""


def cta_group(d: Decoding) -> int:
    d.require_target("sm_100a", "sm_100f", "sm_103a", "sm_103f")
    return int(d.pick("cta_group::1", "cta_group::2")[-1])


class Pairings:
    """The allocations and releases that one CTA of a pair has made, and its peer has yet to match."""

    def __init__(self, cluster: Cluster) -> None:
        self.waits = cluster.gpu.random.random() < 0.5  # whether the first to come waits for the other
        self.open: dict[tuple[str, int], list[tuple[int, int, Access]]] = {}  # by action and rank
        self.sleepers: list[Strand] = []

    def match(self, action: str, cta: Cta, first: int, count: int, access: Access) -> int:
        """The first column that the pair agrees on."""
        theirs = self.open.get((action, cta.peer.rank))
        if not theirs:
            self.open.setdefault((action, cta.rank), []).append((first, count, access))
            return first
        agreed, their_count, other = theirs.pop(0)
        if their_count != count or (action == "dealloc" and agreed != first):
            raise Fault("illegal", f"the CTAs of a pair disagree on tcgen05.{action}").at(
                other.site, other.who
            )
        wake_all(self.sleepers)
        return agreed

    def finish(self, s: Strand, action: str) -> int | None:
        cta = s.warp.cta
        s.ticket = action if self.waits and self.open.get((action, cta.rank)) else None
        if s.ticket:
            return s.block(lambda: f"waits for the tcgen05.{action} of {cta.peer.name}", self.sleepers)
        return None

    def retire(self) -> None:
        for (action, _), unmatched in self.open.items():
            for _, _, access in unmatched:
                message = f"only one CTA of a pair runs this tcgen05.{action}.cta_group::2"
                raise Fault("illegal", message).at(access.site, access.who)


def _column_count(s: Strand, value: Value) -> int:
    count = s.uniform(value, "the number of columns")
    if count not in (32, 64, 128, 256, 512):
        raise Fault("illegal", f"tensor memory comes in 32, 64, 128, 256 or 512 columns, not {count}")
    return count


def _free_place(memory: TensorMemory, count: int) -> int | None:
    """Where two CTAs fit on an SM, another may hold the low columns."""
    free = [first for first in range(0, COLUMNS, count) if not memory.allocated >> first & (1 << count) - 1]
    alone = 2 * memory.cta.shared.high > MAX_SHARED_BYTES + 1024 or memory.allocated
    return None if not free else free[0] if alone else memory.cta.gpu.random.choice(free)


@family("tcgen05.alloc")
def _alloc(d: Decoding) -> Step:
    pairs, site = cta_group(d) == 2, d.site
    d.has("sync", "aligned", "b32")
    address, columns = d.take(2)
    pointer, slot = d.address(address, d.space()), d.source(columns)

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks_whole_warp():
            return BLOCK
        warp, cta, pairings = s.warp, s.warp.cta, s.warp.cluster.unit(Pairings)
        if s.ticket is None:
            memory, count, access = (
                cta.unit(TensorMemory),
                _column_count(s, r[slot]),
                warp.access(STORE, site),
            )
            if memory.relinquished:
                raise Fault("illegal", "tcgen05.alloc follows relinquish_alloc_permit").at(
                    *memory.relinquished
                )
            if count > memory.smallest:
                raise Fault(
                    "illegal", f"a request for {count} columns follows one for only {memory.smallest}"
                )
            first = _free_place(memory, count)
            if first is None:
                held = memory.allocated.bit_count()
                return s.block(
                    lambda: f"asks for {count} columns while its CTA holds {held}", memory.sleepers, 0
                )
            if pairs and not warp.clock.time(ORDER, warp.cluster.serial, cta.peer.started):
                message = "no cluster barrier comes before a pair's tcgen05.alloc"
                warp.gpu.report.note("pair-alloc", message, (site, warp.name))
            first = pairings.match("alloc", cta, first, count, access) if pairs else first
            memory.allocations[first], memory.smallest = (count, site, warp.name), count
            memory.allocated |= (1 << count) - 1 << first
            memory.undefined[:, first : first + count] = WORD
            region, offset = locate(s, r, pointer, 0, 4, 4, "address from tcgen05.alloc")
            write(
                s, region, np.array([offset]), np.array([[first]], np.uint32).view(np.uint8), None, access, ""
            )
        return pairings.finish(s, "alloc")

    return step


@family("tcgen05.dealloc")
def _dealloc(d: Decoding) -> Step:
    pairs, site = cta_group(d) == 2, d.site
    d.has("sync", "aligned", "b32")
    address, slot = map(d.source, d.take(2))

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks_whole_warp():
            return BLOCK
        warp, cta, pairings = s.warp, s.warp.cta, s.warp.cluster.unit(Pairings)
        if s.ticket is None:
            memory, access = cta.unit(TensorMemory), warp.access(TMEM_FREE, site)
            first, count = s.uniform(r[address], "the address to free"), _column_count(s, r[slot])
            if memory.allocations.get(first, (0,))[0] != count:
                raise Fault("illegal", f"no allocation has the address {first:#x} and {count} columns")
            for owner in [cta, cta.peer] if pairs else [cta]:
                if used := owner.units.get(TensorMemory):
                    check_against(warp, used.region, pattern(_whole_columns, count).bands + first, access)
            if pairs:
                pairings.match("dealloc", cta, first, count, access)
            del memory.allocations[first]
            memory.chain = None
            memory.freed.append(((1 << count) - 1 << first, access))
            memory.allocated ^= memory.freed[-1][0]
            wake_all(memory.sleepers)
        return pairings.finish(s, "dealloc")

    return step


def _whole_columns(count: int) -> layouts.Cells:
    return layouts.Cells(*np.indices((LANES, count)))


@family("tcgen05.relinquish_alloc_permit")
def _relinquish(d: Decoding) -> Step:
    cta_group(d)
    d.has("sync", "aligned")
    site = d.site

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks_whole_warp():
            return BLOCK
        s.warp.cta.unit(TensorMemory).relinquished = site, s.warp.name
        return None

    return step


def _access_cells(shape: str, repeats: int, packed: bool, split: int) -> layouts.Cells:
    """[registers, 32], with the low halves and then the high halves in front of that when packed."""
    lane, column = layouts.access_cells(shape, repeats, packed, split)
    return (
        layouts.Cells(np.stack([lane, lane]), np.stack([column, column + 1]))
        if packed
        else layouts.Cells(lane, column)
    )


def _shape(d: Decoding, packing: str, registers: Operand, rest: tuple[Operand, ...]) -> tuple[Pattern, bool]:
    d.require_target("sm_100a", "sm_100f", "sm_103a", "sm_103f")
    d.has("sync", "aligned", "b32")
    shape, packed = d.pick(*layouts.ACCESS_SHAPES), d.has(packing)
    repeats = int(d.pick(*(f"x{1 << power}" for power in range(8)))[1:])
    if len(rest) != (shape == "16x32bx2"):
        raise Fault("illegal", "the shape 16x32bx2, and no other, takes a column offset")
    split = d.constant(rest[0]) if rest else 0
    count = len(layouts.access_cells(shape, repeats).lane)
    if len(elements(registers)) != count or count > 128 or not 0 <= split < COLUMNS:
        raise Fault(
            "illegal", f"`{d.spelling}` moves {count} registers, and is given {len(elements(registers))}"
        )
    if packed and split % 2:
        raise Fault("bounds", f"the second half is misaligned: its offset, {split}, is not on 2 columns")
    return pattern(_access_cells, shape, repeats, packed, split), packed


def _own_quarter(s: Strand, r: list[Value], pointer: Pointer, cells: Pattern, site: Site) -> int:
    """The address as the hardware takes it: a warp reaches one quarter of the lanes, whatever it asks for."""
    lane, column = divmod(
        s.uniform(r[pointer.slot], "a tensor-memory address") + pointer.offset & WORD, 1 << 16
    )
    quarter = s.warp.index % 4
    if s.warp.cta.rank & 1 and lane // 32 == quarter + LANES // 32:
        message = (
            f"the second CTA of a pair numbers its lanes from {LANES}, and the ISA has only 0 to {LANES - 1}"
        )
        s.warp.gpu.report.note("pair-lanes", message, (site, s.warp.name))
        lane -= LANES
    if lane // 32 not in (0, quarter) or lane % 32 + cells.lanes > 32:
        raise Fault(
            "illegal",
            f"{s.warp.name} addresses lanes {lane}..{lane + cells.lanes - 1} of tensor memory, "
            f"and can reach only lanes {32 * quarter}..{32 * quarter + 31}",
        )
    return 32 * quarter + lane % 32 << 16 | column


@family("tcgen05.ld")
def _load(d: Decoding) -> Step:
    destination, address, *rest = d.take(2, 3)
    cells, packed = _shape(d, "pack::16b", destination, tuple(rest))
    targets, pointer, site = d.targets(destination), d.address(address), d.site

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks_whole_warp():
            return BLOCK
        warp, memory = s.warp, s.warp.cta.unit(TensorMemory)
        at = _own_quarter(s, r, pointer, cells, site)
        (access,) = warp.unit(Loads).issue(site, TMEM_LOAD)
        access.issue = warp.access(TMEM_LOAD, site)
        memory.touch(warp, at, cells, access, align=1 + packed)
        words, undefined = (a[0] & 0xFFFF | a[1] << 16 if packed else a for a in memory.load(at, cells))
        values: list[Value] = list(words)
        if undefined.any():
            origin = f"{memory.region.name} near column {at & 0xFFFF} (read at line {site.line})"
            values = [poison(*pair, 32, origin) for pair in zip(words, undefined, strict=True)]
        for target, value in zip(targets, values, strict=True):
            r[target] = value
        warp.trace("tmem", site, lambda: f"column {at & 0xFFFF}")
        return None

    return step


@family("tcgen05.ld.red")
def _load_and_reduce(d: Decoding) -> Step:
    d.require_target("sm_103")
    destination, result, *rest = d.take(3, 4)
    action, name = d.pick("min", "max"), d.pick("f32", "u32", "s32")
    operation = alu.lookup(action, ["NaN"] * d.has("NaN") + [name], 2, 1)
    if operation is None:
        raise Fault("illegal", "only .f32 takes .NaN")
    keep, d.operands = WORD >> d.has("abs"), (destination, *rest)
    load, targets, target = _load(d), d.targets(destination), d.target(result)

    def step(s: Strand, r: list[Value]) -> int | None:
        if load(s, r) == BLOCK:
            return BLOCK
        values = [s.defined(r[slot], "a reduction") & keep for slot in targets]
        r[target] = reduce(lambda a, b: operation.run(a, b)[0], values)
        return None

    return step


def _halves(words: Array) -> Array:
    return np.stack([words & 0xFFFF, words >> 16])


@family("tcgen05.st")
def _store(d: Decoding) -> Step:
    address, *rest, operand = d.take(2, 3)
    cells, packed = _shape(d, "unpack::16b", operand, tuple(rest))
    sources, pointer, site = d.sources(operand), d.address(address), d.site

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks_whole_warp():
            return BLOCK
        warp, memory = s.warp, s.warp.cta.unit(TensorMemory)
        at = _own_quarter(s, r, pointer, cells, site)
        memory.touch(warp, at, cells, warp.unit(Stores).issue(site, TMEM_STORE)[0], align=1 + packed)
        words, undefined = stack([r[slot] for slot in sources], np.uint32)
        if packed:  # the upper half of each cell is left undefined
            memory.write(
                at, cells, _halves(words), (0 if undefined is None else _halves(undefined)) | 0xFFFF_0000
            )
        else:
            memory.write(at, cells, words, 0 if undefined is None else undefined)
        warp.trace("tmem", site, lambda: f"column {at & 0xFFFF}")
        return None

    return step


@family("tcgen05.wait::ld", "tcgen05.wait::st")
def _wait(d: Decoding) -> Step:
    d.require_target("sm_10")
    d.has("sync", "aligned")
    kind = Loads if d.instruction.opcode[1] == "wait::ld" else Stores

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks_whole_warp():
            return BLOCK
        queue: Queue = s.warp.unit(kind)
        s.warp.clock.learn(queue.column, queue.issued)
        return None

    return step


@family("tcgen05.fence::before_thread_sync")
def _fence_before(d: Decoding) -> Step:
    d.require_target("sm_10")

    def step(s: Strand, r: list[Value]) -> None:
        for kind in (Loads, Stores):
            if queue := s.warp.units.get(kind):
                s.warp.clock.learn(queue.column, queue.issued, (FENCED,))

    return step


@family("tcgen05.fence::after_thread_sync")
def _fence_after(d: Decoding) -> Step:
    d.require_target("sm_10")

    def step(s: Strand, r: list[Value]) -> None:
        s.warp.fenced = s.warp.clock.copy()

    return step

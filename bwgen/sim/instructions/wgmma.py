"""Hopper's warpgroup MMA.

The four warps each issue their part, and the product is formed when the last has. The result reaches the
registers only at a wait, and until then any other instruction that names them is a race.
A `mov` out of them is the exception: ptxas gives both names one register, so the copy is in flight too.
"""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from bwgen.isa.descriptors import WGMMA_DESCRIPTOR
from bwgen.isa.formats import BF16, E4M3, E5M2, F16, F32, I8, I32, TF32, U8, Format
from bwgen.sim import layouts
from bwgen.sim.clocks import Clock
from bwgen.sim.decoding import Decoding, family
from bwgen.sim.faults import Fault, Site
from bwgen.sim.instructions.operands import Tile, read_tile, selected_k
from bwgen.sim.machine import BLOCK, Cta, Step, Strand, Warp, wake_all
from bwgen.sim.ordering import WGMMA_READ
from bwgen.sim.sums import multiply_accumulate
from bwgen.sim.values import ALL_LANES, Array, Value, stack

_TYPES = {"f16": F16, "bf16": BF16, "tf32": TF32, "e4m3": E4M3, "e5m2": E5M2, "s8": I8, "u8": U8}
_SUMS = {"f32": F32, "f16": F16, "s32": I32}
_TOUCHED = "a register is touched under a wgmma, before wgmma.commit_group and wait_group"


@dataclass(frozen=True, slots=True, eq=False)
class Form:
    """What the text of one wgmma says."""

    site: Site
    a: Tile
    b: Tile
    types: tuple[Format, Format, Format]  # of A, B and D
    negates: tuple[bool, bool]
    saturates: bool
    selector: int | None  # if sparse
    sums: tuple[int, ...]  # the accumulator's slots
    inputs: frozenset[int]  # the slots of A and of the metadata
    slots: frozenset[int]  # both


@dataclass(slots=True, eq=False)
class Product:
    """One wgmma of a warpgroup."""

    form: Form
    number: int
    operands: tuple[int, int, bool]  # A's descriptor, B's, and whether it accumulates
    previous: Product | None  # the one whose result it continues, without the registers between
    parts: dict[int, tuple[Clock, Array | None, Array | None]] = field(
        default_factory=dict
    )  # by warp: sums, inputs
    result: Array | None = None
    issued: Clock | None = None  # what the four warps knew


@dataclass(frozen=True, slots=True)
class Copy:
    """A register that a `mov` has made another name for one of a product's sums."""

    product: Product
    source: int
    site: Site


class Warpgroup:
    def __init__(self, warp: Warp) -> None:
        self.column = warp.cluster.column(self)
        self.gathering: dict[int, Product] = {}
        self.sleepers: list[Strand] = []


class Warpgroups(dict[int, Warpgroup]):
    def __init__(self, cta: Cta) -> None:
        super().__init__()


class Flights:
    """One warp's view of its warpgroup's products."""

    def __init__(self, warp: Warp) -> None:
        groups = warp.cta.unit(Warpgroups)
        if warp.index // 4 not in groups:
            groups[warp.index // 4] = Warpgroup(warp)
        self.warp, self.group = warp, groups[warp.index // 4]
        self.issued = 0
        self.pending: deque[Product] = deque()
        self.latest: dict[tuple[int, ...], Product] = {}  # by accumulator
        self.commits: deque[int] = deque()
        self.fenced = False
        self.touched: dict[int, Site] = {}  # since the last wgmma.fence
        self.copies: dict[int, Copy] = {}

    def copy(self, target: int, source: int, site: Site) -> bool:
        """Put off a `mov` until its source has been waited for. Says whether it had to be, and can be."""
        source = self.copies[source].source if source in self.copies else source
        product = next((each for sums, each in self.latest.items() if source in sums), None)
        if product is None or any(target in each.form.slots for each in self.pending):
            return False
        self.copies[target] = Copy(product, source, site)
        message = (
            "an accumulator is copied while a wgmma is in flight, and the copy is valid only after a wait"
        )
        self.warp.gpu.report.note("wgmma-wait", message, (product.form.site, self.warp.name))
        return True

    def touch_if_free(self, names: dict[int, Site]) -> bool:
        """Record accesses to these registers, unless some may be in flight. Says whether it did."""
        if self.copies or not all(names.keys().isdisjoint(each.form.slots) for each in self.pending):
            return False
        self.touched.update(names)
        return True

    def spoil_copies(self, slots: frozenset[int]) -> None:
        """These registers are used, so no copy in flight may be one of them or come from one."""
        for target, copy in list(self.copies.items()):
            if target in slots or copy.source in slots:
                del self.copies[target]
                who = self.warp.name
                fault = Fault("race", _TOUCHED).at(copy.product.form.site, who).at(copy.site, who)
                self.warp.gpu.findings.race(fault, reads_early=True)


def _is_copy(d: Decoding) -> bool:
    widths = [d.file.widths[slot] for slot in d.writes + d.reads]
    return d.mnemonic == "mov" and d.instruction.guard is None and len(d.writes) == 1 and widths == [32, 32]


def watched_slots(decodings: list[Decoding]) -> set[int]:
    """The registers that some wgmma names, and their copies."""
    slots = {slot for d in decodings for slot in d.in_flight}
    copies = [(d.writes[0], d.reads[0]) for d in decodings if slots and _is_copy(d)]
    while more := {target for target, source in copies if source in slots} - slots:
        slots |= more
    return slots


def watching(step: Step, d: Decoding) -> Step:
    """Wrap an instruction that names one of the `watched_slots`."""
    reads, writes, site = frozenset(d.reads), frozenset(d.writes), d.site
    names, unpacks = dict.fromkeys(reads | writes, site), d.mnemonic == "mov" and len(writes) == 2
    copy = (d.writes[0], d.reads[0]) if _is_copy(d) else None

    def watched(s: Strand, r: list[Value]) -> int | None:
        flights = s.warp.unit(Flights)
        if copy and s.active == ALL_LANES and flights.copy(*copy, site):
            return None
        for product in flights.pending:
            form = product.form
            if unpacks and form.types[2] is F16 and not reads.isdisjoint(form.sums):
                # Triton splits f16 sums before it waits for them, and ptxas then waits in its place.
                message = "an f16 accumulator is unpacked while a wgmma is in flight"
                s.warp.gpu.report.note("wgmma-wait", message, (form.site, s.warp.name))
                if _finish(s, r, flights.pending[-1].number, site):
                    return BLOCK
                break
            if not (writes.isdisjoint(form.slots) and (reads & form.slots) <= form.inputs):
                s.warp.gpu.findings.race(Fault("race", _TOUCHED).at(form.site, s.warp.name), reads_early=True)
        if flights.copies:
            flights.spoil_copies(reads | writes)
        flights.touched.update(names)
        return step(s, r)

    return watched


def _form(d: Decoding) -> tuple[Form, list[int], list[int]]:
    """The form, the slots of A's and B's descriptors and of scale-d, and those of A and the metadata."""
    d.has("sync", "aligned")
    sparse, saturates = d.has("sp"), d.has("satfinite")
    shape = re.fullmatch(r"(\d{1,3})k(\d{1,3})", d.prefixed("m64n"))
    sum_type, a_type, b_type = _SUMS[d.pick(*_SUMS)], _TYPES[d.pick(*_TYPES)], _TYPES[d.pick(*_TYPES)]
    (n, k), bits = map(int, shape.groups()) if shape else (0, 0), a_type.bits
    in_registers = len(d.operands) > 1 and isinstance(d.operands[1], tuple)
    flags = 0 if sum_type is I32 else 2 + (bits == 16) * (2 - in_registers)
    sums, a, b, *rest = d.take(4 + 2 * sparse + flags)
    targets = d.targets(sums)
    legal_types = a_type is b_type if bits > 8 else a_type.is_float == b_type.is_float and b_type.bits == 8
    legal_types &= sum_type in (
        (I32,) if not a_type.is_float else (F32,) if a_type in (BF16, TF32) else (F32, F16)
    )
    legal_n = n % 8 == 0 and 8 <= n <= 256 and (a_type.is_float or n <= 32 or n % 16 == 0)
    if not (legal_types and legal_n and k * bits == 256 << sparse and len(targets) * 64 == n * sum_type.bits):
        raise Fault(
            "illegal", f"`{d.spelling}` with {len(targets)} accumulator registers is not a form of wgmma"
        )
    d.sources(sums)
    inputs = (d.sources(a) if in_registers else []) + ([d.source(rest[0])] if sparse else [])
    if in_registers and len(inputs) != 4 + sparse:
        raise Fault("illegal", "an A in registers takes four of them")
    scale_a, scale_b, *transposes = [*map(d.constant, rest[2 * sparse + 1 :])] or [1, 1]
    a_mn, b_mn = map(bool, [0, 0, *transposes][-2:])
    tiles = Tile("A", 64, k >> sparse, bits, bits, a_mn), Tile("B", n, k, bits, bits, b_mn)
    selector = d.constant(rest[1]) if sparse else None
    if selector not in (None, 0, bits >= 16) or {abs(scale_a), abs(scale_b)} != {1}:
        raise Fault("illegal", "an immediate operand of the wgmma is out of range")
    d.in_flight = targets + inputs
    form = Form(
        d.site,
        *tiles,
        (a_type, b_type, sum_type),
        (scale_a < 0, scale_b < 0),
        saturates,
        selector,
        tuple(targets),
        frozenset(inputs),
        frozenset(d.in_flight),
    )
    uniforms = [
        d.source(0 if in_registers else a, "b64"),
        d.source(b, "b64"),
        d.source(rest[2 * sparse], "pred"),
    ]
    return form, uniforms, inputs


@family("wgmma.mma_async")
def _mma(d: Decoding) -> Step:
    d.require_target("sm_90a")
    form, (a, b, scale), inputs = _form(d)

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks():
            return BLOCK
        warp, flights = s.warp, s.warp.unit(Flights)
        accumulates = s.defined(r[scale], "scale-d")
        if accumulates not in (0, ALL_LANES) or s.active != ALL_LANES:
            raise Fault("illegal", "a wgmma is run by whole warps, with one value of scale-d")
        operands = s.uniform(r[a], "A's descriptor"), s.uniform(r[b], "B's descriptor"), bool(accumulates)
        previous = flights.latest.get(form.sums)
        _check_registers(flights, form, previous)
        flights.issued += 1
        product = flights.group.gathering.get(flights.issued) or Product(
            form, flights.issued, operands, previous
        )
        flights.group.gathering[flights.issued] = product
        in_a = 0 if len(inputs) >= 4 else 1
        if (
            product.form is not form
            or product.operands[1:] != operands[1:]
            or product.operands[:in_a] != operands[:in_a]
        ):
            message = "the warps of a warpgroup disagree on a wgmma or its descriptors"
            raise Fault("illegal", message).at(product.form.site, "another warp")
        sums = form.sums if accumulates and previous is None else ()
        warp.lane_order.release(ALL_LANES)
        product.parts[warp.index % 4] = warp.clock.copy(), _gather(s, r, sums), _gather(s, r, inputs)
        flights.pending.append(product)
        flights.latest[form.sums] = product
        warp.tick()
        warp.trace("mma", form.site)
        if len(product.parts) == 4:
            _multiply(warp, flights.group, flights.group.gathering.pop(flights.issued))
        return None

    return step


def _check_registers(flights: Flights, form: Form, previous: Product | None) -> None:
    who, race = flights.warp.name, flights.warp.gpu.findings.race
    flights.spoil_copies(form.slots)
    if not flights.fenced:
        race(Fault("race", "no wgmma.fence comes before this warp's first wgmma"))
    if flights.touched and not form.slots.isdisjoint(flights.touched):
        site = flights.touched[min(form.slots.intersection(flights.touched))]
        message = "no wgmma.fence comes between an access to a register and the wgmma that uses it"
        if site.text.startswith("mov"):  # compilers move copies past the fence, and ptxas moves them back
            flights.warp.gpu.report.note("wgmma-fence", message, (site, who), (form.site, who))
        else:
            race(Fault("race", message).at(site, who))
    for other in flights.latest.values():
        chained = other is previous and other.form.b.rows == form.b.rows
        if not (form.inputs if chained else form.slots).isdisjoint(other.form.sums):
            message = "two wgmmas in flight share registers, and are not a chain on one accumulator"
            race(Fault("race", message).at(other.form.site, who), reads_early=True)


def _gather(s: Strand, r: list[Value], slots: tuple[int, ...] | list[int]) -> Array | None:
    return stack([s.datum(r[slot], "a wgmma") for slot in slots], np.uint32)[0] if slots else None


def _multiply(warp: Warp, group: Warpgroup, product: Product) -> None:
    form, (a_word, b_word, accumulates) = product.form, product.operands
    clocks, sums, inputs = zip(*(product.parts[index] for index in range(4)), strict=True)
    common, product.issued = clocks[0].copy(), clocks[0]
    for clock in clocks[1:]:  # each warp reads the operands for itself, and the product ends after all have
        common.meet(clock)
        product.issued.join(clock)
    access = warp.access(WGMMA_READ, form.site, group.column, product.number)
    registers = None if inputs[0] is None else np.concatenate(inputs, axis=1)
    a_type, b_type, sum_type = form.types
    if registers is not None and len(registers) >= 4:
        a = layouts.unpack_words(registers.take(layouts.wgmma_a_words()), a_type.bits, a_type.bits)
    else:
        a = read_tile(warp, warp.cta, WGMMA_DESCRIPTOR, a_word, form.a, access, common)
    b = read_tile(warp, warp.cta, WGMMA_DESCRIPTOR, b_word, form.b, access, common)
    selected = c = None
    if form.selector is not None and registers is not None:
        fields = layouts.wgmma_metadata_fields(a_type.bits, form.selector)
        selected = selected_k(registers[-1][fields.row] >> fields.shift & 15, a_type.bits)
    if accumulates:
        c = product.previous.result if product.previous else _to_matrix(np.concatenate(sums, axis=1), form)
    product.result = multiply_accumulate(
        a,
        b,
        c,
        unit="wgmma",
        a_type=a_type,
        b_type=b_type,
        d_type=sum_type,
        selected=selected,
        negate_a=form.negates[0],
        negate_b=form.negates[1],
        saturate=form.saturates,
    )
    product.previous, product.parts = None, {}
    warp.gpu.progress += 1
    wake_all(group.sleepers)


def _to_matrix(registers: Array, form: Form) -> Array:
    if form.types[2] is F16:
        registers = np.stack([registers & 0xFFFF, registers >> 16], axis=1).reshape(-1, 128)
    matrix = np.empty(64 * form.b.rows, np.uint32)
    matrix[layouts.wgmma_accumulator(form.b.rows)] = registers
    return matrix.reshape(64, -1)


def _to_registers(matrix: Array, form: Form, quarter: int) -> Array:
    values = matrix.take(layouts.wgmma_accumulator(form.b.rows)[:, 32 * quarter : 32 * quarter + 32])
    return values[0::2] & 0xFFFF | values[1::2] << 16 if form.types[2] is F16 else values


@family("wgmma.fence", "wgmma.commit_group")
def _mark(d: Decoding) -> Step:
    d.require_target("sm_90a")
    d.has("sync", "aligned")
    fences = d.instruction.opcode[1] == "fence"

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks():
            return BLOCK
        flights = s.warp.unit(Flights)
        if fences:
            flights.fenced, flights.touched = True, {}
        else:
            flights.commits.append(flights.issued)
        return None

    return step


@family("wgmma.wait_group")
def _wait(d: Decoding) -> Step:
    d.require_target("sm_90a")
    d.has("sync", "aligned")
    allowed, site = max(0, d.constant(*d.take(1))), d.site

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks():
            return BLOCK
        commits = s.warp.unit(Flights).commits
        if len(commits) > allowed and _finish(s, r, commits[-allowed - 1], site):
            return BLOCK
        while len(commits) > allowed:
            commits.popleft()
        return None

    return step


def _finish(s: Strand, r: list[Value], last: int, site: Site) -> int | None:
    """Wait for the products up to that one, and hand back the registers that no later one uses."""
    warp, flights = s.warp, s.warp.unit(Flights)
    if lagging := flights.group.gathering.get(last):
        line, parts = lagging.form.site.line, lagging.parts
        return s.block(
            lambda: f"waits for the wgmma at line {line}, which {len(parts)} of the 4 warps have issued",
            flights.group.sleepers,
            rank=2,
        )
    issued = None
    while flights.pending and flights.pending[0].number <= last:
        product = flights.pending.popleft()
        form, issued = product.form, product.issued
        if flights.latest[form.sums] is product and product.result is not None:
            for slot, value in zip(
                form.sums, _to_registers(product.result, form, warp.index % 4), strict=True
            ):
                r[slot] = value
            del flights.latest[form.sums]
            for target in [slot for slot, copy in flights.copies.items() if copy.product is product]:
                r[target] = r[flights.copies.pop(target).source]
    if issued:
        warp.clock.join(issued)
    warp.clock.learn(flights.group.column, last)
    warp.trace("wait", site, lambda: "wgmma")
    return None

"""The tcgen05 instructions that one thread issues to the tensor core: mma, cp and commit."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from bwgen.isa.descriptors import INSTRUCTION_DESCRIPTORS, SMEM_DESCRIPTOR
from bwgen.isa.formats import BF16, E4M3, E8M0, F16, F32, I32
from bwgen.sim import layouts
from bwgen.sim.clocks import FENCED
from bwgen.sim.decoding import Decoding, Pointer, family
from bwgen.sim.faults import Fault
from bwgen.sim.instructions.operands import Tile, read_bytes, read_tile, selected_k
from bwgen.sim.instructions.queues import Queue
from bwgen.sim.instructions.tensor_memory import cta_group
from bwgen.sim.machine import Cta, Step, Strand, Warp
from bwgen.sim.mbarrier import barrier_at, barrier_place
from bwgen.sim.ordering import COMMIT, MMA_OPERAND, MMA_RESULT, TENSOR_READ, TMEM_COPY, Access
from bwgen.sim.sums import multiply_accumulate
from bwgen.sim.syntax import Address
from bwgen.sim.tmem import MATRIX_ALIGN, SIDE_ALIGN, Pattern, TensorMemory, pattern
from bwgen.sim.values import WORD, Array, Value, lanes_of

_SLOT_BITS = {"f16": 16, "tf32": 32, "f8f6f4": 8, "i8": 8, "mxf8f6f4": 8, "mxf4": 4, "mxf4nvf4": 4}
_SUM_TYPES = {"f16": (F32, F16), "f8f6f4": (F32, F16), "i8": (I32,)}
_SCALE_COUNTS = {  # scales for each row in one instruction, by the qualifier that gives their size
    "mxf8f6f4": {"": 1, "scale_vec::1X": 1, "block32": 1},
    "mxf4": {"": 2, "scale_vec::2X": 2, "block32": 2},
    "mxf4nvf4": {"scale_vec::2X": 2, "block32": 2, "scale_vec::4X": 4, "block16": 4},
}


class Queues(dict[int, Queue]):
    """By lane: a commit covers the operations of its own thread alone."""

    def __init__(self, warp: Warp) -> None:
        super().__init__()
        self.warp = warp

    def __missing__(self, lane: int) -> Queue:
        return self.setdefault(lane, Queue(self.warp))


class Form(NamedTuple):
    """What the text of one MMA says."""

    kind: str
    group: int
    sparse: bool
    a_in_tmem: bool
    scales: int


@dataclass(frozen=True, slots=True)
class Shape:
    """What its instruction descriptor adds."""

    m: int
    n: int
    a: Tile
    b: Tile
    fields: dict[str, Any]
    options: dict[str, Any]  # for the arithmetic


def _size_problem(form: Form, m: int, n: int, b_is_mn_bytes: bool) -> str | None:
    only_full = form.scales and (form.group == 1 or form.sparse)
    legal_m = [rows * form.group for rows in ((128,) if only_full else (64, 128))]
    if m not in legal_m:
        return f"M is {m}, and must be one of {legal_m}"
    wide_steps = b_is_mn_bytes or (form.kind == "i8" and (n > 32 or form.group == 2))
    step = 8 * form.group << wide_steps
    return f"N is {n}, and must be a multiple of {step} up to 256" if n % step or not 0 < n <= 256 else None


def _problem(form: Form, f: dict[str, Any]) -> str | None:
    a, b, d = f["a_type"], f["b_type"], f.get("d_type", F32)
    if None in (a, b) or (form.kind == "f16" and a is not b):
        return f"its type fields are not a pair of kind::{form.kind}"
    if d not in _SUM_TYPES.get(form.kind, (F32,)) or (d, a) == (F16, BF16):
        return f"{a} operands cannot sum into {d}"
    if f["sparse"] != form.sparse:
        return "its sparsity bit disagrees with the instruction"
    if f.get("selector", 0) > (form.sparse and a.bits >= 16):
        return f"the sparsity selector cannot be {f['selector']}"
    if f.get("saturate") if form.kind != "i8" else f["negate_a"] or f["negate_b"]:
        return "only kind::i8 saturates, and it cannot negate"
    if (f["a_mn_major"] and form.a_in_tmem) or (
        _SLOT_BITS[form.kind] == 4 and (f["a_mn_major"] or f["b_mn_major"])
    ):
        return "packed fp4, and an A in tensor memory, cannot be MN-major"
    if form.scales and (f["a_scale_id"] % form.scales or f["b_scale_id"] % form.scales):
        return f"with {form.scales} scales for each row, the scale ids must be multiples of that"
    if form.scales in (1, 2) and f["scale_type"] is not E8M0:
        return "only blocks of 16 take ue4m3 scales"
    return _size_problem(form, f["m"], f["n"], bool(f["b_mn_major"]) and b.bits <= 8)


@lru_cache(maxsize=512)
def _shape(form: Form, word: int) -> Shape:
    layout, slot_bits = INSTRUCTION_DESCRIPTORS[form.kind], _SLOT_BITS[form.kind]
    f = layout.decode(word)
    if problem := "it sets reserved bits" if word & layout.reserved else _problem(form, f):
        raise Fault("illegal", f"the instruction descriptor {word:#010x} is illegal: {problem}")
    m, n, k = f["m"], f["n"], 256 // slot_bits
    if form.sparse and m // form.group == 64:
        raise Fault("unsupported", "the layout of sparsity metadata with 64 rows in a CTA is not known")
    a = Tile("A", m // form.group, k, f["a_type"].bits, slot_bits, bool(f["a_mn_major"]))
    b = Tile("B", n // form.group, k << form.sparse, f["b_type"].bits, slot_bits, bool(f["b_mn_major"]))
    options: dict[str, Any] = {name: f[name] for name in ("a_type", "b_type", "scale_type") if name in f}
    options |= {name: bool(f.get(name)) for name in ("negate_a", "negate_b", "saturate")}
    return Shape(m, n, a, b, f, options | {"unit": "tcgen05", "d_type": f.get("d_type", F32)})


def _ctas(warp: Warp, group: int) -> list[Cta]:
    cta = warp.cta
    return [cta] if group == 1 else [cta.peer, cta] if cta.rank & 1 else [cta, cta.peer]


def _tmem_address(s: Strand, r: list[Value], pointer: Pointer, lane: int) -> int:
    return s.at(r[pointer.slot], lane, "a tensor-memory address") + pointer.offset & WORD


def _metadata_cells(slot_bits: int, selector: int) -> layouts.Cells:
    return layouts.Cells(*layouts.metadata_fields(slot_bits, selector)[:2])


@dataclass(slots=True)
class Reader:
    """Reads one MMA's operands from one CTA's tensor memory."""

    warp: Warp
    memory: TensorMemory
    access: Access
    form: Form
    shape: Shape

    def words(self, address: int, cells: Pattern, name: str, align: int, bits: Any = WORD) -> Array:
        self.memory.touch(self.warp, address, cells, self.access, align)
        return self.memory.require(address, cells, f"the operand {name}", bits)

    def agreed(self, copies: Array, name: str) -> Array:
        if len(copies) > 1 and (copies != copies[0]).any():
            raise Fault(
                "illegal", f"the copies of {name} in the quarters of {self.memory.region.name} differ"
            )
        return copies[0]  # type: ignore[no-any-return]

    def a(self, address: int) -> Array:
        copies = self.words(
            address, pattern(layouts.a_cells, self.form.group, self.shape.m), "A", MATRIX_ALIGN
        )
        return layouts.unpack_words(self.agreed(copies, "A"), self.shape.a.bits, self.shape.a.slot_bits)

    def selected(self, address: int) -> Array:
        key = self.shape.a.slot_bits, self.shape.fields.get("selector", 0)
        words = self.words(address, pattern(_metadata_cells, *key), "metadata", SIDE_ALIGN)
        return selected_k(words >> layouts.metadata_fields(*key).shift & 15, key[0])

    def scales(self, address: int, side: str) -> Array:
        """CUTLASS leaves the scale id in the address's top two bits too, and the hardware ignores them."""
        form, shape, first = self.form, self.shape, self.shape.fields[f"{side}_scale_id"]
        if side == "a":
            cells = pattern(layouts.a_scale_cells, form.group, shape.m)
        else:
            cells = pattern(layouts.b_scale_cells, form.group, shape.m, shape.n)
        name, used = f"SF{side.upper()}", (1 << 8 * form.scales) - 1 << 8 * first
        words = self.words(address & WORD >> 2, cells, name, SIDE_ALIGN, used)
        return self.agreed(layouts.scale_bytes(words, first, form.scales), name)


def _form(d: Decoding) -> Form:
    group, sparse, kind = cta_group(d), d.has("sp"), d.pick(*(f"kind::{kind}" for kind in _SLOT_BITS))[6:]
    d.prefixed("collector::a::")  # a hint that A is the same as last time
    if kind == "i8":
        d.require_target("sm_100a")
    scales = 0
    if kind in _SCALE_COUNTS:
        d.pick("block_scale")
        sizes = _SCALE_COUNTS[kind]
        scales = sizes[d.pick(*sizes, default="" if "" in sizes else None)]
    return Form(kind, group, sparse, isinstance(d.take(5, 9)[1], Address), scales)


@family("tcgen05.mma")
def _mma(d: Decoding) -> Step:
    form, site = _form(d), d.site
    sums, a_operand, b_operand, *rest = d.operands
    d_pointer, b_slot = d.address(sums), d.source(b_operand, "b64")
    a_pointer = d.address(a_operand) if form.a_in_tmem else Pointer(d.source(a_operand, "b64"), 0, "")
    metadata = d.address(rest.pop(0)) if form.sparse else None
    descriptor = d.source(rest.pop(0))
    scales = {side: d.address(rest.pop(0)) for side in "ab" if form.scales and rest}
    masks = d.sources(rest.pop(0)) if rest and isinstance(rest[0], tuple) and not form.scales else []
    scale_d = d.constant(rest.pop()) if len(rest) == 2 and form.kind in ("f16", "tf32") else 0
    if len(rest) != 1 or len(masks) not in (0, 4 * form.group) or not 0 <= scale_d <= 15:
        raise Fault("illegal", f"the operands of `{d.spelling}` are not those of its form")
    enable = d.source(rest[0], "pred")

    def issue(s: Strand, r: list[Value], lane: int) -> None:
        warp, word = s.warp, s.at(r[descriptor], lane, "the instruction descriptor")
        if word >> 31 and form.kind.startswith("mxf4") and d.module.target == "sm_103a":
            raise Fault("unsupported", "fp4 with K = 96 is not simulated")
        shape = _shape(form, word)
        read, operand, result = warp.unit(Queues)[lane].issue(site, TENSOR_READ, MMA_OPERAND, MMA_RESULT)
        address, ctas = _tmem_address(s, r, d_pointer, lane), _ctas(warp, form.group)
        result.accumulator = address, shape.m, shape.n, shape.b.k, shape.options["d_type"].bits
        accumulates = s.defined(r[enable], "enable-input-d") >> lane & 1
        b_word = s.at(r[b_slot], lane, "B's descriptor")
        halves = [read_tile(warp, cta, SMEM_DESCRIPTOR, b_word, shape.b, read) for cta in ctas]
        b = halves[0] if form.group == 1 else np.concatenate(halves)
        for index, cta in enumerate(ctas):
            reader = Reader(warp, cta.unit(TensorMemory), operand, form, shape)
            if form.a_in_tmem:
                a_address = _tmem_address(s, r, a_pointer, lane)
                if a_address >> 16 != address >> 16:
                    raise Fault("illegal", "A and D start at different lanes of tensor memory")
                a = reader.a(a_address)
            else:
                a = read_tile(
                    warp, cta, SMEM_DESCRIPTOR, s.at(r[a_pointer.slot], lane, "A's descriptor"), shape.a, read
                )
            options = {
                f"{x}_scales": reader.scales(_tmem_address(s, r, p, lane), x) for x, p in scales.items()
            }
            if metadata:
                options["selected"] = reader.selected(_tmem_address(s, r, metadata, lane))
            disabled = [s.at(r[slot], lane, "a lane mask") for slot in masks[4 * index : 4 * index + 4]]
            _accumulate(
                reader, address, result, a, b, bool(accumulates), disabled, scale_d=scale_d, **options
            )
            if shape.options.get("scale_type") is E4M3:
                _drop_signs(reader, address, a, b, **options)
        warp.trace("mma", site, lambda: f"column {address & 0xFFFF}")

    def step(s: Strand, r: list[Value]) -> None:
        for lane in lanes_of(s.active):
            issue(s, r, lane)

    return step


def _drop_signs(
    reader: Reader, address: int, a: Array, b: Array, a_scales: Array, b_scales: Array, **_: Array
) -> None:
    """The tensor core ignores a scale's sign. Padding may hold anything, so only using the sum is a fault."""
    shape, warp = reader.shape, reader.warp
    for name, sides in (("A", ((a, a_scales), (b, b_scales))), ("B", ((b, b_scales), (a, a_scales)))):
        scales = sides[0][1]
        negative = (scales > 0x80) & (scales < 0xFF)  # zero and NaN lose nothing
        if not negative.any():
            continue
        ours, theirs = ((codes & 7).reshape(*x.shape, -1).any(axis=2) for codes, x in sides)
        negative &= ours & theirs.any(axis=0)  # nor does a block of e2m1 zeros, on either side
        if not negative.any():
            continue
        cells = pattern(layouts.accumulator_cells, reader.form.group, shape.m, shape.n)
        reader.memory.spoil(address, cells, negative @ theirs.T if name == "A" else theirs @ negative.T)
        row, block = np.argwhere(negative)[0]
        message = (
            "a result depends on a negative e4m3 block scale, whose sign the tensor cores ignore\n"
            f"  the first such scale is {scales[row, block]:#x}, in row {row} of this MMA's {name}; "
            "move the sign to the block's elements"
        )
        findings = warp.gpu.findings
        findings.lost_sign = findings.lost_sign or Fault("illegal", message).at(reader.access.site, warp.name)


def _accumulate(
    reader: Reader,
    address: int,
    access: Access,
    a: Array,
    b: Array,
    adds: bool,
    disabled: list[int],
    **options: Any,
) -> None:
    shape, memory = reader.shape, reader.memory
    cells = pattern(layouts.accumulator_cells, reader.form.group, shape.m, shape.n)
    if adds and not any(disabled) and memory.continues(access):
        sums = multiply_accumulate(a, b, memory.words(address, cells), **shape.options, **options)
        return memory.write(address, cells, sums, None)
    memory.touch(reader.warp, address, cells, access, MATRIX_ALIGN)
    used = 0xFFFF if shape.options["d_type"] is F16 else WORD
    if not any(disabled):
        c = (
            memory.require(address, cells, "the accumulator of an MMA that adds to it", used)
            if adds
            else None
        )
        sums = multiply_accumulate(a, b, c, **shape.options, **options)
        memory.write(address, cells, sums, None if adds else WORD ^ used)
        memory.chain = access, (1 << cells.columns) - 1 << (address & 0xFFFF)
        return
    lanes = layouts.accumulator_cells(reader.form.group, shape.m, shape.n).lane + (address >> 16)
    kept = np.unpackbits(np.array(disabled, np.uint32).view(np.uint8), bitorder="little").astype(bool)[lanes]
    old, undefined = memory.read(address, cells)
    if adds:
        memory.require(address, cells, "the accumulator of an MMA that adds to it", ~kept * used)
    sums = multiply_accumulate(a, b, old if adds else None, **shape.options, **options)
    memory.write(address, cells, np.where(kept, old, sums), np.where(kept, undefined, WORD ^ used))


@family("tcgen05.cp")
def _copy(d: Decoding) -> Step:
    group, shape = cta_group(d), d.pick(*(shape for shape, _ in layouts.COPY_SHAPES))
    multicast = d.pick("warpx4", "warpx2::02_13", "warpx2::01_23", default="") or None
    if (shape, multicast) not in layouts.COPY_SHAPES:
        raise Fault("illegal", f"the shape {shape} does not go with the multicast {multicast}")
    bits = int(d.pick("b4x16_p64", "b6x16_p32")[1]) if d.has("b8x16") else 8
    cells, site = pattern(layouts.copy_cells, shape, multicast), d.site
    _, rows, words = cells.index.shape
    destination, source = d.take(2)
    pointer, slot, tile = (
        d.address(destination),
        d.source(source, "b64"),
        Tile("tcgen05.cp", rows, 4 * words, 8, 8),
    )

    def step(s: Strand, r: list[Value]) -> None:
        warp = s.warp
        for lane in lanes_of(s.active):
            read, written = warp.unit(Queues)[lane].issue(site, TENSOR_READ, TMEM_COPY)
            address, word = _tmem_address(s, r, pointer, lane), s.at(r[slot], lane, "a descriptor")
            for cta in _ctas(warp, group):
                both = read_bytes(warp, cta, word, tile, read)
                data, undefined = (
                    (layouts.decompress(x, bits) if bits < 8 else x).view(np.uint32) for x in both
                )
                cta.unit(TensorMemory).touch(warp, address, cells, written, MATRIX_ALIGN)
                cta.unit(TensorMemory).write(address, cells, data, undefined)
            warp.trace("copy", site, f"column {address & 0xFFFF}".__str__)

    return step


@family("tcgen05.commit")
def _commit(d: Decoding) -> Step:
    cta_group(d)
    d.pick("mbarrier::arrive::one")
    d.has("b64")
    address, *mask = d.take(1 + d.has("multicast::cluster"))
    pointer, slots, site = d.address(address, d.space()), d.sources(tuple(mask), "b16"), d.site

    def step(s: Strand, r: list[Value]) -> None:
        for lane in lanes_of(s.active):
            cta, offset = barrier_place(s, r, pointer, lane)
            ctas = (
                s.warp.cluster.masked(s.at(r[slots[0]], lane, "a multicast mask") & 0xFFFF)
                if slots
                else [cta]
            )
            queue = s.warp.unit(Queues)[lane]
            last, (commit,) = queue.last, queue.issue(site, COMMIT)
            commit.issue = s.warp.access(COMMIT, site)
            commit.tracked = last.tracked if last and last.effect is COMMIT else last
            queue.arrive_later([barrier_at(cta, offset) for cta in ctas], commit, (FENCED,), 1)

    return step

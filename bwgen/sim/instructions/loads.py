"""Loads and stores by threads, ldmatrix and stmatrix among them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from bwgen.sim import layouts
from bwgen.sim.accesses import Places, locate, locate_lanes, touch
from bwgen.sim.decoding import Decoding, Pointer, elements, family
from bwgen.sim.faults import Fault, Site
from bwgen.sim.instructions.fences import publish, scope_of, subscribe
from bwgen.sim.machine import BLOCK, SWITCH, Step, Strand
from bwgen.sim.memory import Region
from bwgen.sim.ordering import ATOMIC_LOAD, ATOMIC_STORE, LOAD, STORE, Access
from bwgen.sim.syntax import Operand
from bwgen.sim.values import (
    ALL_LANES,
    DTYPES,
    Array,
    Value,
    flags_of,
    lanes_of,
    ones,
    origin_of,
    parts,
    poison,
    stack,
)

_CACHE_OPERATORS = ("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak", "mmio")


@dataclass(frozen=True, slots=True)
class Elements:
    """What one thread moves: `count` elements of a type."""

    name: str
    bits: int
    count: int

    @staticmethod
    def decode(d: Decoding, operand: Operand) -> Elements:
        count, (name, bits) = int(d.pick("v2", "v4", "v8", default="v1")[1:]), d.type()
        if len(elements(operand)) != count or bits < 8 or bits * count > 256:
            raise Fault("illegal", f"`{d.spelling}` does not move {len(elements(operand))} registers")
        return Elements(name, bits, count)

    @property
    def size(self) -> int:
        return self.bits * self.count // 8

    def to_registers(self, data: Array, width: int) -> list[Value]:
        """Bytes [lanes, size], of one lane or of 32, as one value for each element."""
        if self.bits == 128:
            halves = data.view(np.uint64).astype(object)
            words = halves[:, 0::2] | halves[:, 1::2] << 64
        else:
            kind = "i" if self.name[0] == "s" else "u"
            words = data.view(f"{kind}{self.bits // 8}").astype(DTYPES[width], copy=False)
        return words[0].tolist() if len(words) == 1 else list(words.T.copy())

    def to_bytes(self, values: list[Value]) -> tuple[Array, Array | None]:
        """Registers as bytes [32, size], and their undefined bits if they have any."""
        if self.bits == 128:
            pairs = [(parts(value), origin_of(value)) for value in values]
            values = [
                poison(v >> shift & ones(64), u >> shift & ones(64), 64, origin)
                for (v, u), origin in pairs
                for shift in (0, 64)
            ]
        words, undefined = stack(values, f"u{min(self.bits, 64) // 8}")
        return words.T.copy().view(np.uint8), None if undefined is None else undefined.T.copy().view(np.uint8)


def _ordering(d: Decoding, synchronising: str) -> tuple[str, str]:
    """The memory order, which is "" for a weak access, and the scope."""
    d.has(*_CACHE_OPERATORS)
    d.prefixed("L1::", "L2::")
    return d.pick("volatile", "relaxed", synchronising, default=""), scope_of(d, "gpu")


def unwritten(region: Region, offset: int, site: Site) -> str:
    return f"{region.describe(offset)} (read at line {site.line})"


def _read(region: Region, offsets: Array, size: int) -> tuple[Array, Array | None]:
    rows = offsets // size
    undefined = None if region.undefined is None else region.undefined.reshape(-1, size).take(rows, axis=0)
    data = region.data.reshape(-1, size).take(rows, axis=0)
    return data, undefined if undefined is not None and np.count_nonzero(undefined) else None


def _places(s: Strand, r: list[Value], pointer: Pointer, size: int) -> Places:
    """Like `locate_lanes`, but one address for all lanes stays one, so that the value is uniform too."""
    lanes = lanes_of(s.active)
    if type(r[pointer.slot]) is int or len(lanes) == 1:
        region, offset = locate(s, r, pointer, lanes[0], size, size, "load")
        if region.space != "local":
            return [(region, np.array([offset]), ALL_LANES)]
    return locate_lanes(s, r, pointer, size, "load", s.active)


def _gather(places: Places, size: int, site: Site) -> tuple[Array, Array | None, str]:
    """Each lane's bytes, their undefined bits if they have any, and where those come from."""
    data, undefined, origin = np.zeros((32, size), np.uint8), None, ""
    for region, offsets, mask in places:
        found, missing = _read(region, offsets, size)
        if missing is not None:
            origin = unwritten(region, int(offsets[missing.any(axis=1)][0]), site)
        if mask == ALL_LANES:
            return found, missing, origin
        data[flags_of(mask)] = found
        if missing is not None:
            undefined = np.zeros_like(data) if undefined is None else undefined
            undefined[flags_of(mask)] = missing
    return data, undefined, origin


@family("ld", "ldu")
def _load(d: Decoding) -> Step:
    destination, address, *_ = d.take(2, 3)
    order, scope = _ordering(d, "acquire")
    pointer, moved = d.address(address, d.space()), Elements.decode(d, destination)
    targets, site, size, pc = d.targets(destination, moved.name), d.site, moved.size, d.index
    width = max(d.file.widths[target] for target in targets)

    def step(s: Strand, r: list[Value]) -> int | None:
        places, access = _places(s, r, pointer, size), s.access(ATOMIC_LOAD if order else LOAD, site)
        for region, offsets, _ in places:
            touch(s.warp, region, offsets, size, access)
            if order:
                subscribe(s, region, offsets.tolist(), scope, order == "acquire")
        data, undefined, origin = _gather(places, size, site)
        values = moved.to_registers(data, width)
        if undefined is not None:
            pairs = zip(values, moved.to_registers(undefined, width), strict=True)
            values = [poison(value, bits, width, origin) for value, bits in pairs]
        for target, value in zip(targets, values, strict=True):
            r[target] = value
        return polled(s, pc, region, offsets, data) if order else None

    return step


def polled(s: Strand, pc: int, region: Region, offsets: Array, data: Array) -> int | None:
    """A strong read that sees what it saw last time is a spin, and sleeps until the memory is written."""

    def explain() -> str:
        value = int.from_bytes(data[lanes_of(s.lanes)[0] % len(data)].tobytes(), "little")
        return f"spins on {region.describe(int(offsets[0]))}, which stays at {value}"

    seen = region, offsets.tobytes(), data.tobytes()
    return SWITCH if s.poll(pc, seen, explain, region.space, region.sleepers) else None


def write(
    s: Strand,
    region: Region,
    offsets: Array,
    data: Array,
    undefined: Array | None,
    access: Access,
    origin: str,
) -> None:
    """Store bytes [lanes, size]. Poison may rest in shared memory, and may not reach the caller's."""
    size = data.shape[1]
    rows, memory = offsets // size, region.data.reshape(-1, size)
    if region.undefined is None and undefined is not None and undefined.any():
        place = region.describe(int(offsets[undefined.any(axis=1)][0]))
        message = f"the value stored to {place} depends on {origin}, which nothing has written"
        s.warp.gpu.findings.unwritten(Fault("uninitialized", message))

    def unchanged(_: int) -> bool:
        return bool((memory[rows] == data).all())

    touch(s.warp, region, offsets, size, access, unchanged)
    memory[rows] = data
    if region.undefined is not None:
        region.undefined.reshape(-1, size)[rows] = 0 if undefined is None else undefined


@family("st")
def _store(d: Decoding) -> Step:
    address, operand, *_ = d.take(2, 3)
    order, scope = _ordering(d, "release")
    pointer, moved = d.address(address, d.space()), Elements.decode(d, operand)
    sources, site, size = d.sources(operand, moved.name), d.site, moved.size

    def step(s: Strand, r: list[Value]) -> None:
        values = [r[slot] for slot in sources]
        data, undefined = moved.to_bytes(values)
        access, origin = s.access(ATOMIC_STORE if order else STORE, site), origin_of(*values)
        for region, offsets, mask in locate_lanes(s, r, pointer, size, "store", s.active):
            lanes: Any = slice(None) if mask == ALL_LANES else flags_of(mask)
            write(
                s,
                region,
                offsets,
                data[lanes],
                None if undefined is None else undefined[lanes],
                access,
                origin,
            )
            if order:
                publish(s, region, offsets.tolist(), scope, order == "release", updates=False)
            for offset in offsets.tolist() if region.released and not order else ():
                region.released.pop(offset, None)

    return step


def _matrix_layout(d: Decoding, registers: Operand) -> tuple[Array, int]:
    """Where each register's bytes are among the rows, and the lanes that give a row's address."""
    d.has("sync", "aligned")
    shape, transposed = d.pick("m8n8", "m8n16", "m16n8", "m16n16"), d.has("trans")
    count = int(d.pick("x1", "x2", "x4")[1:])
    if (shape, transposed) not in layouts.MATRIX_SHAPES:
        raise Fault("illegal", f"`{d.spelling}` is not a shape that the PTX ISA defines")
    index = layouts.matrix_bytes(shape, count, transposed)
    if len(elements(registers)) != len(index) or len(index) > 4:
        raise Fault("illegal", f"`{d.spelling}` moves {len(index)} registers")
    return index, (1 << 8 * len(index)) - 1


def _rows(s: Strand, places: Places) -> tuple[Region, Array]:
    region, offsets, _ = places[0]
    if len(places) > 1 or region is not s.warp.cta.shared or s.active != ALL_LANES:
        raise Fault("illegal", "a matrix is moved by all 32 lanes, and lies in the CTA's own shared memory")
    return region, offsets


@family("ldmatrix")
def _ldmatrix(d: Decoding) -> Step:
    destination, address = d.take(2)
    (index, suppliers), pointer = _matrix_layout(d, destination), d.address(address, d.space())
    d.has("b16", "b8", "b8x16")
    packed_bits = int(d.pick("b4x16_p64", "b6x16_p32", default="b0")[1])
    targets, site = d.targets(destination), d.site

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks():
            return BLOCK
        region, offsets = _rows(s, locate_lanes(s, r, pointer, 16, "ldmatrix", suppliers))
        touch(s.warp, region, offsets, 16, s.access(LOAD, site))
        read = [rows for rows in _read(region, offsets, 16) if rows is not None]
        read = [layouts.unpack_padded(rows, packed_bits) for rows in read] if packed_bits else read
        values, *undefined = (rows.take(index).view(np.uint32)[..., 0] for rows in read)
        origin = unwritten(region, int(offsets[read[1].any(axis=1).argmax()]), site) if undefined else ""
        for i, target in enumerate(targets):
            r[target] = poison(values[i], undefined[0][i], 32, origin) if undefined else values[i]
        return None

    return step


@family("stmatrix")
def _stmatrix(d: Decoding) -> Step:
    address, operand = d.take(2)
    (index, suppliers), pointer = _matrix_layout(d, operand), d.address(address, d.space())
    d.pick("b16", "b8")
    sources, site, order = d.sources(operand), d.site, np.argsort(index.ravel()).reshape(-1, 16)

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks():
            return BLOCK
        region, offsets = _rows(s, locate_lanes(s, r, pointer, 16, "stmatrix", suppliers))
        words, undefined = stack([r[slot] for slot in sources], np.uint32)
        undefined = None if undefined is None else undefined.view(np.uint8).take(order)
        write(s, region, offsets, words.view(np.uint8).take(order), undefined, s.access(STORE, site), "")
        return None

    return step

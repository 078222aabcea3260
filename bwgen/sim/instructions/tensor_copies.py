"""TMA through tensor maps, and the editing of a map on the device."""

from __future__ import annotations

from functools import lru_cache, partial

import numpy as np

from bwgen.isa.descriptors import Swizzle
from bwgen.sim import layouts, tensormaps
from bwgen.sim.accesses import locate, require_written, touch_cells
from bwgen.sim.clocks import MAP_ACQUIRED, MAP_RELEASED
from bwgen.sim.decoding import Decoding, Pointer, family
from bwgen.sim.faults import Fault
from bwgen.sim.instructions.atomics import REDUCTIONS
from bwgen.sim.instructions.bulk import Load, Pieces, Signal, Update, issuers, reduction, start_load, store
from bwgen.sim.instructions.fences import scope_of
from bwgen.sim.machine import BLOCK, CtaRegion, Step, Strand
from bwgen.sim.memory import JUNK
from bwgen.sim.ordering import LOAD, STORE
from bwgen.sim.syntax import Address
from bwgen.sim.tensormaps import IMAGE, Tiling
from bwgen.sim.values import Array, Value, lanes_of, signed

_INTEGER_TYPES = ("u32", "s32", "u64")
_REDUCIBLE = {
    "add": (*_INTEGER_TYPES, "f16", "bf16", "tf32", "f32", "f64"),
    **dict.fromkeys(("min", "max"), (*_INTEGER_TYPES, "s64", "f16", "bf16")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(("and", "or", "xor"), _INTEGER_TYPES),
}
_FLUSHING = (10, 12)  # CUtensorMapDataType: f32 and tf32 whose sums lose subnormals
_NAN_FILL = np.full(8, 0x7FF7, np.uint16).view(np.uint8)  # a NaN in every floating-point type
_MAP_CELLS = np.arange(8)


def _tiling(s: Strand, r: list[Value], pointer: Pointer, lane: int, rank: int) -> Tiling:
    region, offset = locate(s, r, pointer, lane, 128, 64, "tensor map")
    if region.space not in ("param", "global"):
        raise Fault("illegal", f"a tensor map cannot be used from {region.name}")
    for write in region.shadow.last_writes(offset // 16 + _MAP_CELLS) if region.shadow else ():
        if not write.known(s.warp.clock, MAP_ACQUIRED):
            message = "the tensor map was written on the device, and needs fence.proxy.tensormap::generic"
            fault = Fault("race", f"{message}: a release, then an acquire")
            s.warp.gpu.findings.race(fault.at(write.site, write.who))
    tiling = tensormaps.decode(region.data[offset : offset + 128].tobytes())
    if len(tiling.dims) != rank:
        raise Fault("illegal", f"a {rank}-D copy is given a tensor map of rank {len(tiling.dims)}")
    return tiling


def _box(s: Strand, tiling: Tiling, corner: list[int], four: bool, loads: bool) -> Pieces:
    offsets, lengths = tiling.four_rows(corner[0], corner[1:]) if four else tiling.footprint(corner)
    if lengths is None and tiling.padded:
        lengths = np.full(len(offsets), tiling.piece_bytes)
    if lengths is not None and not loads:  # a store stops only at the end of the piece that the edge is in
        lengths = np.where(lengths, tiling.piece_bytes, 0)
    region = s.warp.gpu.memory.find(tiling.address)
    what = "TMA load" if loads else "TMA store, which writes whole 16 bytes,"
    return Pieces(region, offsets + (tiling.address - region.origin), lengths, what)


@lru_cache(maxsize=1024)
def _shared_cells(offset: int, rows: int, pieces: int, pitch: int, mode: Swizzle) -> Array:
    cells = np.add.outer(pitch * np.arange(rows), np.arange(pieces)).ravel()
    return layouts.swizzle(offset + 16 * cells, mode) >> 4


def _fetch(pieces: Pieces, tiling: Tiling) -> Array:
    data = pieces.read()
    if tiling.padded:
        data[:, tiling.piece_bytes :] = JUNK
    elif tiling.element == "tf32":  # rounds to nearest even
        words = data.view(np.uint32)
        is_nan = words & 0x7FFF_FFFF > 0x7F80_0000
        words[:] = np.where(is_nan, 0x7FFF_E000, words + 0xFFF + (words >> 13 & 1) & 0xFFFF_E000)
    if tiling.fill and pieces.lengths is not None:
        return np.where(np.arange(16) < pieces.lengths[:, None], data, _NAN_FILL)
    return data


def _pack_sixes(data: Array) -> Array:
    """A store of 6-bit elements reads one from each byte."""
    bits = np.unpackbits(data[..., None], axis=-1, count=6, bitorder="little").reshape(len(data), 96)
    return np.pad(np.packbits(bits, axis=-1, bitorder="little"), ((0, 0), (0, 4)))


def _reduction(action: str, tiling: Tiling) -> Update:
    if tiling.element not in _REDUCIBLE[action]:
        raise Fault("illegal", f"a TMA reduction cannot {action} elements of type {tiling.element}")
    return reduction(action, tiling.element.replace("tf32", "f32"), tiling.dtype in _FLUSHING)


@family("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _copy(d: Decoding) -> Step:
    rank = int(d.pick("1d", "2d", "3d", "4d", "5d")[0])
    four = d.pick("tile", "tile::gather4", "tile::scatter4", default="tile") != "tile"
    spaces, site, signal = (d.space(), d.space()), d.site, None
    action = d.pick(*REDUCTIONS) if d.instruction.opcode[1] == "reduce" else ""
    if four or any(qualifier.startswith("cta_group") for qualifier in d.qualifiers):
        d.require_target("sm_10")
    if spaces[0] == "global":
        d.pick("bulk_group")
        tensor, tile, *_ = d.take(2 + d.has("L2::cache_hint"))
    else:
        d.pick("mbarrier::complete_tx::bytes")
        tile, tensor, barrier, *rest = d.take(3, 5)
        signal = Signal(d, barrier, tuple(rest), pairs=d.prefixed("cta_group::") == "2")
    map_pointer, pointer = d.address(tensor), d.address(tile, spaces[signal is None] or "shared")
    coordinates = d.sources(tensor.coordinates) if isinstance(tensor, Address) else []
    if len(coordinates) != (5 if four else rank):
        raise Fault("illegal", f"`{d.spelling}` is given {len(coordinates)} coordinates")
    what, slots = "TMA load" if signal else "TMA store", d.reads.copy()

    def step(s: Strand, r: list[Value]) -> None:
        for lane in issuers(s, r, slots, once=not (signal or action)):
            tiling = _tiling(s, r, map_pointer, lane, rank)
            corner = [signed(s.at(r[slot], lane, "a coordinate")) for slot in coordinates]
            pieces = _box(s, tiling, corner, four, loads=signal is not None)
            rows = pieces.count // tiling.pieces
            shared, offset = locate(s, r, pointer, lane, 16 * rows * tiling.pitch, 128, what)
            cells = _shared_cells(offset, rows, tiling.pieces, tiling.pitch, tiling.mode)
            if signal and isinstance(shared, CtaRegion):
                size, fetch = pieces.count * tiling.piece_bytes, partial(_fetch, pieces, tiling)
                start_load(s, r, lane, Load(pieces, shared.cta, cells, size, fetch), signal)
            elif min(corner) < 0 or tiling.element == "b4_padded" or shared is not s.warp.cta.shared:
                message = (
                    f"a TMA store of {tiling.element} cannot go from {shared.name} to coordinates {corner}"
                )
                raise Fault("illegal", message)
            else:
                update = _reduction(action, tiling) if action else None
                store(s, lane, site, cells, pieces, update, _pack_sixes if tiling.padded else None)

    return step


@family("tensormap.replace")
def _replace(d: Decoding) -> Step:
    d.has("tile", "b1024")
    field, (name, _), site = d.pick(*IMAGE.names or ()), d.type(), d.site
    address, *ordinal, value = d.take(2 + bool(IMAGE[field].shape))
    pointer, slot = d.address(address, d.space()), d.source(value, name)
    index = tuple(map(d.constant, ordinal))
    if any(not 0 <= i < 5 for i in index):
        raise Fault("illegal", "a tensor map has five dimensions at most")

    def step(s: Strand, r: list[Value]) -> None:
        for lane in lanes_of(s.active):
            region, offset = locate(s, r, pointer, lane, 128, 128, "tensor map")
            touch_cells(s.warp, region, offset // 16 + _MAP_CELLS, s.warp.access(STORE, site))
            number = s.at(r[slot], lane)
            if field == "elemtype":  # this instruction has its own order of the types
                number = {8: 10, 9: 8, 10: 9}.get(number, number)
            image = region.data[offset : offset + 128].view(IMAGE)
            image[field][(0, *index)] = min(number, np.iinfo(IMAGE[field].base).max)

    return step


@family("tensormap.cp_fenceproxy")
def _publish(d: Decoding) -> Step:
    d.has("tensormap::generic", "release", "sync", "aligned")
    scope_of(d, "gpu")
    destination, source, _ = d.take(3)
    to, origin, site = d.address(destination, d.space()), d.address(source, d.space()), d.site

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks():
            return BLOCK
        warp, lane = s.warp, lanes_of(s.active)[0]
        (target, at), (region, start) = (locate(s, r, p, lane, 128, 128, "tensor map") for p in (to, origin))
        touch_cells(warp, region, start // 16 + _MAP_CELLS, warp.access(LOAD, site))
        require_written(region, start // 16 + _MAP_CELLS, "the copy of a tensor map")
        touch_cells(warp, target, at // 16 + _MAP_CELLS, warp.access(STORE, site))
        target.data[at : at + 128] = region.data[start : start + 128]
        warp.clock.fence(MAP_RELEASED)
        warp.tick()
        return None

    return step

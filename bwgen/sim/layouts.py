"""Where the hardware finds each element: index arrays for shared memory, tensor memory and registers.

Every function is pure. Cached results are shared between callers, and so are read-only. Lanes and columns
of tensor memory are relative to the address that the instruction was given. Legality is the caller's to
judge: a shape that the PTX ISA does not define raises `KeyError` or `ValueError`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bwgen.isa.descriptors import Swizzle

Array = NDArray[Any]

CHUNK = 16  # bytes: every swizzle and every operand layout moves whole chunks


class Cells(NamedTuple):
    """32-bit cells of tensor memory: `tmem[lane, column]` reads them. Both arrays have one shape."""

    lane: Array
    column: Array


class Fields(NamedTuple):
    """Parts of 32-bit words: each is `words[row, column] >> shift`, cut to its width."""

    row: Array
    column: Array
    shift: Array


def _frozen(*arrays: Array | int) -> list[Array]:
    copies = [np.array(array, np.intp) for array in np.broadcast_arrays(*arrays)]
    for copy in copies:
        copy.flags.writeable = False
    return copies


def _grid(*sizes: int) -> tuple[Array, ...]:
    return np.ix_(*map(np.arange, sizes))


# Shared memory. PTX ISA, "Swizzling Modes" and "Canonical Layouts".


def swizzle(address: Array, mode: Swizzle, base_offset: int = 0) -> Array:
    """Where the byte meant for an absolute shared address really is. TMA and the tensor cores agree on it."""
    mask, shift = (3, 5) if mode is Swizzle.B128_ATOM32 else (mode.width // CHUNK - 1, 4)
    return np.asarray(address ^ ((address >> 7) - base_offset & mask) << shift)


def _k_major(leading: int, stride: int, mode: Swizzle, rows: int, row_bytes: int) -> Array:
    row, chunk = _grid(rows, row_bytes // CHUNK)
    step = leading if mode is Swizzle.NONE else CHUNK
    return np.asarray(row // 8 * stride + row % 8 * mode.width + chunk * step)


def _mn_major(leading: int, stride: int, mode: Swizzle, depth: int, run_bytes: int) -> Array:
    k, chunk = _grid(depth, -(-run_bytes // CHUNK))
    along, across = (stride, leading) if mode is Swizzle.NONE else (leading, stride)
    group = 4 if mode is Swizzle.B128_ATOM32 else 8
    run, byte = np.divmod(chunk * CHUNK, mode.width)
    return np.asarray(run * along + byte + k // group * across + k % group * mode.width)


@lru_cache(maxsize=8192)
def operand_chunks(
    start: int,
    leading: int,
    stride: int,
    mode: Swizzle,
    rows: int,
    k: int,
    slot_bits: int,
    mn_major: bool = False,
    base_offset: int = 0,
) -> Array:
    """The 16-byte chunks (byte address // 16) that a descriptor names: [rows, along K], or [k, along MN].

    `rows` is this CTA's share of M or N, and `k` counts stored elements. `slot_bits` is the room that one
    element takes: its width, but 8 for the padded fp4 and fp6 of the f8f6f4 kinds. For `tcgen05.cp`, pass
    the bytes of a row as `k`, and 8.
    """
    if mn_major:
        offsets = _mn_major(leading, stride, mode, k, rows * slot_bits // 8)
    else:
        offsets = _k_major(leading, stride, mode, rows, k * slot_bits // 8)
    return _frozen(swizzle(start + offsets, mode, base_offset) // CHUNK)[0]


def read_operand(memory: Array, chunks: Array, bits: int, slot_bits: int, mn_major: bool = False) -> Array:
    """The element codes, [rows, k], that `operand_chunks` finds in a CTA's shared memory (flat uint8)."""
    data = memory.reshape(-1, CHUNK).take(chunks, axis=0).reshape(len(chunks), -1)
    codes = unpack_padded(data, bits) if bits < slot_bits else unpack(data, bits)
    return codes.T if mn_major else codes


# Sub-byte elements. PTX ISA, "Packing formats of elements in Tensor and Shared memory".


def unpack(data: Array, bits: int) -> Array:
    """Split the last axis of densely packed bytes into codes; the lower index is in the lower bits."""
    if bits >= 8:
        return np.ascontiguousarray(data).view(f"u{bits // 8}")
    if bits == 4:
        return np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], -1)
    low, middle, high = data[..., 0::3], data[..., 1::3], data[..., 2::3]
    codes = np.stack([low, low >> 6 | middle << 2, middle >> 4 | high << 4, high >> 2], axis=-1)
    return np.asarray(codes & 63).reshape(*data.shape[:-1], -1)


def unpack_padded(data: Array, bits: int) -> Array:
    """Like `unpack`, where each 16 bytes hold 16 packed elements and then a gap."""
    return unpack(data.reshape(-1, CHUNK)[:, : 2 * bits], bits).reshape(data.shape)


_CONTAINER_SHIFT = {4: 2, 6: 0}  # where fp4 and fp6 sit when each has a byte of its own


def decompress(data: Array, bits: int) -> Array:
    """What `.b8x16.b4x16_p64` (4 bits) and `.b8x16.b6x16_p32` (6 bits) make of padded bytes."""
    return unpack_padded(data, bits) << _CONTAINER_SHIFT[bits]


def unpack_words(words: Array, bits: int, slot_bits: int) -> Array:
    """The codes, [rows, k], of an A that was read as uint32[rows, 8] from tensor memory or registers."""
    codes = unpack(np.ascontiguousarray(words).view(np.uint8), slot_bits)
    return codes >> _CONTAINER_SHIFT[bits] & (1 << bits) - 1 if bits < slot_bits else codes


# Operands in tensor memory. PTX ISA, "Data Path Layout Organization". In a pair, CTA c holds the rows from
# c * m / 2, at the same cells as its peer, so these functions describe one CTA: m // cta_group rows.


def _row_lanes(cta_group: int, m: int) -> Array:
    row = np.arange(m // cta_group)
    return 32 * (row // 16) + row % 16 if (cta_group, m) == (1, 64) else row


@cache
def accumulator_cells(cta_group: int, m: int, n: int) -> Cells:
    """The cell of each element of D: [m // cta_group, n]. An f16 takes the low half of a cell."""
    lane, column = _row_lanes(cta_group, m)[:, None], np.arange(n)
    if (cta_group, m) == (2, 128):  # 64 rows fill 128 lanes, with the second half of N below the first
        return Cells(*_frozen(lane + 64 * (column // (n // 2)), column % (n // 2)))
    return Cells(*_frozen(lane, column))


@cache
def a_cells(cta_group: int, m: int) -> Cells:
    """The words of A: [copies, m // cta_group, 8]. The copies must agree; `unpack_words` takes one."""
    copy, row, word = _grid(2 if (cta_group, m) == (2, 128) else 1, m // cta_group, 8)
    return Cells(*_frozen(_row_lanes(cta_group, m)[row] + 64 * copy, word))


@cache
def a_scale_cells(cta_group: int, m: int) -> Cells:
    """The word that holds each row's scales: [copies, m // cta_group]. The copies must agree."""
    quarter, row = _grid(4, m // cta_group)
    return Cells(*_frozen(32 * quarter + row % 32, row // 32))


@cache
def b_scale_cells(cta_group: int, m: int, n: int) -> Cells:
    """The word that holds each column's scales: [copies, n]. Each CTA of a pair holds all n."""
    halves = 2 if (cta_group, m) == (2, 128) else 1
    copy, column = _grid(4 // halves, n)
    half, within = np.divmod(column, n // halves)
    return Cells(*_frozen(32 * (2 * half + copy) + within % 32, within // 32))


def scale_bytes(words: Array, scale_id: int, count: int) -> Array:
    """The `count` scales that one instruction takes from each word: uint8[..., count]."""
    return np.ascontiguousarray(words)[..., None].view(np.uint8)[..., scale_id : scale_id + count]


# Sparse A. PTX ISA, "Sparse Matrices". One 4-bit code places the stored elements of one group.


@cache
def metadata_fields(slot_bits: int, selector: int) -> Fields:
    """The codes of a CTA's 128 rows, [128, groups]: `tmem[row, column] >> shift & 15`."""
    if slot_bits >= 16:
        row, group = _grid(128, 8)
        lane = 16 * (row // 16) + 8 * (group // 4) + row % 8
        return Fields(*_frozen(lane, selector, 16 * (row // 8 % 2) + 4 * (group % 4)))
    row, group = _grid(128, 16)
    return Fields(*_frozen(row, group // 8, 4 * (group % 8)))


@cache
def wgmma_metadata_fields(slot_bits: int, selector: int) -> Fields:
    """The codes of `wgmma.sp`, [64, groups]: `register[row] >> shift & 15`, where `row` is the thread."""
    row, group = _grid(64, 8 if slot_bits >= 16 else 16)
    quad, lower = 32 * (row // 16) + 4 * (row % 8), row // 8 % 2
    if slot_bits >= 16:
        return Fields(*_frozen(quad + 2 * selector + group // 4, 0, 16 * lower + 4 * (group % 4)))
    return Fields(*_frozen(quad + lower + 2 * (group // 8), 0, 4 * (group % 8)))


def legal_codes(codes: Array, slot_bits: int) -> Array:
    """Which metadata codes the ISA defines."""
    legal = (0x4, 0xE) if slot_bits == 32 else (0x4, 0x6, 0x8, 0x9, 0xC, 0xD, 0xE)
    return np.isin(codes, legal)


def selected_k(codes: Array, slot_bits: int) -> Array:
    """For codes [rows, groups], the logical k of each stored element of A: uint8[rows, stored]."""
    first = 4 * np.arange(codes.shape[1])
    places = np.stack([first + (codes & 3), first + (codes >> 2 & 3)], axis=-1).astype(np.uint8)
    if slot_bits == 32:  # the two indices name the halves of one tf32
        places = places[..., 0] // 2
    elif slot_bits == 4:  # each index names a pair
        places = np.stack([2 * places, 2 * places + 1], axis=-1)
    return places.reshape(len(codes), -1)


# tcgen05.ld, tcgen05.st and tcgen05.cp. PTX ISA, "Data Movement Shape".

_Place = Callable[[Array, Array], tuple[Array, Array]]
_ACCESS_SHAPES: dict[str, tuple[int, _Place]] = {  # registers per repeat; (thread, register) -> lane, column
    "32x32b": (1, lambda t, i: (t, i)),
    "16x32bx2": (1, lambda t, i: (t % 16, i)),
    "16x64b": (1, lambda t, i: (t // 4 + 8 * (t % 2), 2 * i + t // 2 % 2)),
    "16x128b": (2, lambda t, i: (t // 4 + 8 * (i % 2), 4 * (i // 2) + t % 4)),
    "16x256b": (4, lambda t, i: (t // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (t % 4) + i % 2)),
}
ACCESS_SHAPES = frozenset(_ACCESS_SHAPES)


@cache
def access_cells(shape: str, repeats: int, packed: bool = False, split_offset: int = 0) -> Cells:
    """The cell of each register of `tcgen05.ld` or `st`: [registers, 32 threads].

    When `packed` (`.pack::16b`, `.unpack::16b`), the register's low half is the low half of that cell, and
    its high half is the low half of the next column. `split_offset` is the immediate of `16x32bx2`.
    """
    per_repeat, place = _ACCESS_SHAPES[shape]
    register, thread = _grid(per_repeat * repeats, 32)
    lane, column = place(thread, register)
    return Cells(*_frozen(lane, column * (2 if packed else 1) + split_offset * (thread // 16)))


_COPY_LANES: dict[tuple[str, str | None], Callable[[Array], list[Array]]] = {
    ("128x256b", None): lambda r: [r],
    ("128x128b", None): lambda r: [r],
    ("64x128b", "warpx2::02_13"): lambda r: [r, r + 64],
    ("64x128b", "warpx2::01_23"): lambda r: [64 * (r // 32) + r % 32 + 32 * copy for copy in range(2)],
    ("32x128b", "warpx4"): lambda r: [r + 32 * copy for copy in range(4)],
    ("4x256b", None): lambda r: [32 * r],
}
COPY_SHAPES = frozenset(_COPY_LANES)  # (shape, multicast)


@cache
def copy_cells(shape: str, multicast: str | None = None) -> Cells:
    """The cells that `tcgen05.cp` fills from a K-major uint32[rows, words]: [copies, rows, words]."""
    lanes = _COPY_LANES[shape, multicast]
    rows, bits = map(int, shape.removesuffix("b").split("x"))
    return Cells(*_frozen(np.stack(lanes(np.arange(rows)))[..., None], np.arange(bits // 32)))


# Fragments in registers. PTX ISA, wgmma "Register Fragments", and "ldmatrix".


@cache
def wgmma_accumulator(n: int) -> Array:
    """Each accumulator element's index in a flat D[64, n]: [n // 2 elements, 128 threads].

    An f32 or s32 register holds one element; an f16x2 register j holds elements 2j (low) and 2j + 1.
    """
    i, t = _grid(n // 2, 128)
    row = 16 * (t // 32) + t % 32 // 4 + 8 * (i // 2 % 2)
    return _frozen(row * n + 8 * (i // 4) + 2 * (t % 4) + i % 2)[0]


@cache
def wgmma_a_words() -> Array:
    """Each word of A, [64, 8], as an index into flat registers[4, 128 threads]. Every type shares it."""
    row, word = _grid(64, 8)
    register = row // 8 % 2 + 2 * (word // 4)
    return _frozen(128 * register + 32 * (row // 16) + 4 * (row % 8) + word % 4)[0]


@cache
def fragment_words(rows: int, words: int) -> Array:
    """Each word of an `mma.sync` A or B, [rows, words along K], as an index into flat registers[:, 32]."""
    row, word = _grid(rows, words)
    return _frozen(32 * (row // 8 + rows // 8 * (word // 4)) + 4 * (row % 8) + word % 4)[0]


_MatrixPlace = Callable[[Array, Array, Array], tuple[Array, Array]]
_MATRIX_SHAPES: dict[tuple[str, bool], tuple[int, _MatrixPlace]] = {
    # registers per matrix; (register, thread, byte) -> row in memory, byte of that row
    ("m8n8", False): (1, lambda r, t, b: (8 * r + t // 4, 4 * (t % 4) + b)),
    ("m8n8", True): (1, lambda r, t, b: (8 * r + 2 * (t % 4) + b // 2, 2 * (t // 4) + b % 2)),
    ("m8n16", False): (1, lambda r, t, b: (8 * r + t // 4, 4 * (t % 4) + b)),
    ("m16n8", True): (1, lambda r, t, b: (8 * r + 2 * (t % 4) + b % 2, t // 4 + 8 * (b // 2))),
    ("m16n16", True): (2, lambda r, t, b: (16 * (r // 2) + 4 * (t % 4) + b, t // 4 + 8 * (r % 2))),
}
MATRIX_SHAPES = frozenset(_MATRIX_SHAPES)  # (shape, transposed)


@cache
def matrix_bytes(shape: str, count: int, transposed: bool) -> Array:
    """Each register byte of `ldmatrix` or `stmatrix` `.x{count}`: [registers, 32 threads, 4 bytes].

    It indexes flat rows[thread, 16]: the 16 bytes at the address that each of the first threads supplies.
    """
    per_matrix, place = _MATRIX_SHAPES[shape, transposed]
    row, byte = place(*_grid(per_matrix * count, 32, 4))
    return _frozen(CHUNK * row + byte)[0]

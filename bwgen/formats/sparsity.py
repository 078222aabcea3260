"""2:4 sparsity (1:2 for f32, in pairs for e2m1): the elements that are kept, and codes for their places.

PTX ISA, "Sparse Matrices". A code's low two bits place the first kept element of a group, and its high two
the second; for f32 they count halves of an element. The codes are stored as images of tensor memory.
"""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.formats.arrays import (
    Array,
    array_of,
    bad_argument,
    blocks_of,
    checked,
    converted,
    dtype_name,
    format_of,
    library_of,
    padded,
    rearranged,
    refuse,
    viewed,
)
from bwgen.formats.packing import pack
from bwgen.isa.formats import E2M1, U8, Format

_IMAGE_ROWS, _IMAGE_GROUPS, _IMAGE_BYTES = 128, 32, 2048
_IMAGES_TOGETHER = 4  # the most that one stage loads
_ROW_BYTES = 128
_PAIR_MAGNITUDES = 0x77
_FIRST_TWO = 0x4  # also the padding, since 0 is no code
# By the bit mask of a group's non-zeros; 0 where there are too many.
_CODES = {4: (4, 4, 4, 4, 8, 8, 9, 0, 12, 12, 13, 0, 14, 0, 0, 0), 2: (4, 4, 14, 0)}


@dataclass(frozen=True, eq=False)
class Compressed:
    values: Array  # [..., M, K / 2], in rows that start every 128 bytes
    metadata: Array  # uint8 [..., ceil(M / 128), images, 2048]
    shape: tuple[int, ...]  # of the dense array


def compress(a: Array, format: str | None = None) -> Compressed:
    """The argument for a `sparse` tensor. At most two of every four along the last axis may be non-zero.

    For e2m1 that is two of every four pairs. `format="e2m1"` says that `pack` has made bytes of it.
    """
    a = checked(a, "compress", 2)
    own, shape = format_of(a), tuple(a.shape)
    if own is E2M1:
        return _compressed(pack(a), U8, _PAIR_MAGNITUDES, shape)
    if a.itemsize == 1 and ((format, own) == ("e2m1", U8) or dtype_name(a) == "float4_e2m1fn_x2"):
        return _compressed(viewed(a, "uint8"), U8, _PAIR_MAGNITUDES, (*shape[:-1], 2 * shape[-1]))
    if own is None or own.bits < 8 or own.name in ("i32", "e8m0") or format not in (None, own.name):
        message = f"{dtype_name(a)} cannot be sparse" + f" {format}" * bool(format)
        raise bad_argument(message, "convert it to the type that the spec declares")
    return _compressed(a, own, (1 << own.bits - 1) - 1 if own.is_float else -1, shape)  # -0.0 is a zero


def _compressed(a: Array, format: Format, magnitude: int, shape: tuple[int, ...]) -> Compressed:
    xp, group = library_of(a), format.sparse_group
    groups = blocks_of(a.shape[-1], group)
    bits = padded(viewed(a, f"int{format.bits}"), groups * group)
    magnitudes = bits & magnitude
    mask = sum(converted(magnitudes[..., i::group] != 0, "int32") << i for i in range(group))
    codes = array_of(_CODES[group], "uint8", a)[mask]
    _check_codes(codes, group, magnitude == _PAIR_MAGNITUDES)
    kept = group // 2
    pitch = blocks_of(groups * kept * a.itemsize, _ROW_BYTES) * _ROW_BYTES // a.itemsize
    values = padded(bits[..., :0], pitch)[..., : groups * kept]
    for slot, position in enumerate(_positions(codes, group)):
        for i in range(group):
            values[..., slot::kept] |= xp.where(position == i, bits[..., i::group], 0)
    return Compressed(values.view(a.dtype), _images(codes, format.bits), shape)


def decompress(compressed: Compressed, format: str | None = None) -> Array:
    """The dense array, or for e2m1 its packed bytes. Only rows of under five need to be told the `format`."""
    *leading, rows, length = compressed.shape
    values = checked(compressed.values, "decompress", 2)
    xp, width = library_of(values), values.itemsize * 8
    group = 2 if width == 32 else 4
    if format == "e2m1" or (width == 8 and values.shape[-1] < blocks_of(length, group) * 2):
        length = blocks_of(length, 2)
    groups, bits = blocks_of(length, group), viewed(values, f"int{width}")
    down, across = _image_counts(rows, groups)
    images = compressed.metadata.reshape(*leading, down, across * _IMAGE_BYTES)
    split, order = _layout(down, across, width)
    nibbles = xp.stack([images & 15, images >> 4], -1)
    inverse = [order.index(axis) for axis in range(len(order))]
    stored = [split[axis] for axis in order]
    codes = rearranged(nibbles, stored, inverse, down * _IMAGE_ROWS, across * _IMAGE_GROUPS, axes=3)
    dense = padded(bits[..., :0], groups * group)
    for slot, position in enumerate(_positions(codes[..., :rows, :groups], group)):
        for i in range(group):
            dense[..., i::group] |= xp.where(position == i, bits[..., slot :: group // 2], 0)
    return dense[..., :length].view(values.dtype)


def _positions(codes: Array, group: int) -> list[Array]:
    return [codes & 3, codes >> 2] if group == 4 else [(codes & 3) >> 1]


def _check_codes(codes: Array, group: int, in_pairs: bool) -> None:
    span, what = (2 * group, "pairs") if in_pairs else (group, "elements")

    def detail(index: tuple[int, ...]) -> str:
        *row, first = index
        place = ", ".join([*map(str, row), f"{first * span}:{(first + 1) * span}"])
        return f"[{place}] has more than {group // 2} of {group} {what} that are not zero"

    fix = f"prune it first, for instance by keeping the largest {group // 2} of every {group} {what}"
    refuse(codes == 0, f"the array is not {group // 2}:{group} sparse", detail, fix)


def _image_counts(rows: int, groups: int) -> tuple[int, int]:
    across = max(1, blocks_of(groups, _IMAGE_GROUPS * _IMAGES_TOGETHER)) * _IMAGES_TOGETHER
    return max(1, blocks_of(rows, _IMAGE_ROWS)), across


def _layout(down: int, across: int, bits: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How rows and groups are split, and the order of the pieces in memory.

    A lane of an image holds one row's codes for 8-bit types. For wider ones, rows r and r + 8 share two
    lanes: the first has groups 0 to 3 of each instruction, and the second has groups 4 to 7.
    """
    if bits == 8:
        return (down, _IMAGE_ROWS, across, _IMAGE_GROUPS), (0, 2, 1, 3)
    return (down, 8, 2, 8, across, 4, 2, 4), (0, 4, 1, 6, 3, 5, 2, 7)


def _images(codes: Array, bits: int) -> Array:
    down, across = _image_counts(*codes.shape[-2:])
    whole = padded(codes, down * _IMAGE_ROWS, across * _IMAGE_GROUPS, fill=_FIRST_TWO)
    nibbles = rearranged(whole, *_layout(down, across, bits), down, across, 2 * _IMAGE_BYTES)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4

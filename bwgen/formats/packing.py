"""4- and 6-bit elements, densely packed along the last axis with the lower index in the lower bits."""

from __future__ import annotations

from bwgen.formats.arrays import (
    Array,
    bad_argument,
    blocks_of,
    checked,
    dtype_name,
    format_of,
    library_of,
    padded,
    refuse,
    stored,
    viewed,
)
from bwgen.isa.formats import FORMATS, I4, I8, U8, Format

_NARROW = {name: format for name, format in FORMATS.items() if format.bits < 8}


def pack(elements: Array, format: str | None = None) -> Array:
    """Elements that lie one to a byte, as bytes. Each row is padded with zero bits to a whole byte.

    `format` is needed only when the elements are plain bytes, as in torch. Those hold codes, except that
    int8 holds the values of i4.
    """
    elements = checked(elements, "pack", 1)
    own = format_of(elements)
    narrow = _narrow(format or (own.name if own else dtype_name(elements)))
    if own not in (narrow, U8, I8):
        raise bad_argument(f"an array of {dtype_name(elements)} does not hold codes of {narrow.name}")
    if own != narrow:
        least = -8 if own == I8 and narrow == I4 else 0
        most = least + (1 << narrow.bits) - 1
        refuse(
            (elements < least) | (elements > most),
            f"{narrow.name} in an array of {dtype_name(elements)} runs from {least} to {most}",
            lambda index: f"{list(index)} holds {int(elements[index])}, which does not fit",
            "give one element to a byte: its code in uint8, or for i4 its value in int8",
        )
    return packed_codes(viewed(elements, "uint8") & (1 << narrow.bits) - 1, narrow)


def packed_codes(codes: Array, format: Format) -> Array:
    """`pack`, for uint8 codes that are known to fit."""
    return _regrouped(codes, format.bits, 8, format.bytes_of(codes.shape[-1]))


def unpack(packed: Array, format: str, length: int | None = None) -> Array:
    """The first `length` elements of each packed row: of that type in NumPy, and their codes in torch."""
    packed, narrow = checked(packed, "unpack", 1), _narrow(format)
    if packed.itemsize != 1:
        raise bad_argument(f"`unpack` takes bytes, not {dtype_name(packed)}")
    most = packed.shape[-1] * 8 // narrow.bits
    if length is not None and not 0 <= length <= most:
        raise bad_argument(
            f"a row of {packed.shape[-1]} bytes holds {most} elements of {format}, not {length}"
        )
    codes = _regrouped(viewed(packed, "uint8"), 8, narrow.bits, most if length is None else length)
    return viewed(codes, narrow.dtype_name) if library_of(codes).__name__ == "numpy" else codes


def _narrow(name: str) -> Format:
    if name not in _NARROW:
        raise bad_argument(f"{name} is not a 4- or 6-bit type", f"name one of {', '.join(_NARROW)}")
    return _NARROW[name]


def _regrouped(fields: Array, bits: int, new_bits: int, length: int) -> Array:
    """Rows of `bits`-bit fields, cut instead into `length` fields of `new_bits`."""
    span = 8 if 4 in (bits, new_bits) else 24  # the least number of bits that both divide
    count, new_count = span // bits, span // new_bits
    groups = blocks_of(fields.shape[-1], count)
    leading, columns = fields.shape[:-1], []
    fields = padded(fields, groups * count).reshape(*leading, groups, count)
    for new in range(new_count):
        column: Array = 0
        for old in range(count):
            shift, field = old * bits - new * new_bits, fields[..., old]
            if -bits < shift < new_bits:
                column = column | (field << shift if shift >= 0 else field >> -shift)
        columns.append(column)
    result = library_of(fields).stack(columns, -1).reshape(*leading, groups * new_count)
    return stored(result)[..., :length] & (1 << new_bits) - 1

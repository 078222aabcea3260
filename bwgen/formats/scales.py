"""Scales in the 512-byte blocks that the tensor cores, cuBLAS and `torch._scaled_mm` read.

A block holds 4 scales of each of 128 rows: scale s of row r is byte `16 * (r % 32) + 4 * (r // 32) + s`.
"""

from __future__ import annotations

import math

from bwgen.formats.arrays import (
    Array,
    bad_argument,
    blocks_of,
    checked,
    dtype_name,
    padded,
    rearranged,
    stored,
    viewed,
)

_ORDER = (0, 3, 2, 1, 4)  # exchanges (rows, quarter, lane, scales, scale) with (rows, scales, lane, ...)


def block_scales(scales: Array) -> Array:
    """Scales of shape [..., rows, S] as [..., ceil(rows / 128), ceil(S / 4), 512].

    The padding is zero bytes. It must never be NaN, which would survive a multiplication by zero.
    """
    scales = checked(scales, "block_scales", 2)
    if scales.itemsize != 1:
        message = f"only scales of one byte are blocked, not {dtype_name(scales)}"
        raise bad_argument(message, "convert them to e8m0 or e4m3; wider scales are passed as they are")
    down, across = blocks_of(scales.shape[-2], 128), blocks_of(scales.shape[-1], 4)
    whole = padded(viewed(scales, "uint8"), down * 128, across * 4)
    return stored(rearranged(whole, (down, 4, 32, across, 4), _ORDER, down, across, 512)).view(scales.dtype)


def unblock_scales(blocked: Array, shape: tuple[int, ...]) -> Array:
    """The scales of that shape which `block_scales` was given."""
    blocked = checked(blocked, "unblock_scales", 1)
    *leading, rows, count = shape
    down, across = blocks_of(rows, 128), blocks_of(count, 4)
    size, needed = math.prod(blocked.shape), math.prod(leading) * down * across * 512
    if blocked.itemsize != 1 or size != needed:
        raise bad_argument(f"blocked scales of shape {list(shape)} are {needed} single bytes, not {size}")
    blocks = viewed(blocked, "uint8").reshape(*leading, down, across * 512)
    whole = rearranged(blocks, (down, across, 32, 4, 4), _ORDER, down * 128, across * 4)
    return stored(whole)[..., :rows, :count].view(blocked.dtype)

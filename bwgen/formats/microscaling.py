"""Quantization to the OCP microscaling formats and to NVFP4, in blocks along the last axis."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from bwgen.diagnostics import suggest
from bwgen.formats.arrays import (
    Array,
    bad_argument,
    blocks_of,
    checked,
    converted,
    dtype_name,
    library_of,
    padded,
    table,
    viewed,
)
from bwgen.formats.packing import pack
from bwgen.isa.formats import E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, Format

_ELEMENTS = {
    "mxfp8": E4M3,
    "mxfp6": E3M2,
    "mxfp4": E2M1,
    "nvfp4": E2M1,
    "mxfp8_e5m2": E5M2,
    "mxfp6_e2m3": E2M3,
}
_NAN = {E8M0: 0xFF, E4M3: 0x7F}


class Quantized(NamedTuple):
    values: Array  # torch has no type for one 4- or 6-bit element, so there these are packed bytes
    scales: Array  # in plain rows; `block_scales` makes the `blocked` form


def quantize(x: Array, format: str, *, global_scale: float | Array = 1.0) -> Quantized:
    """Values and scales whose product, times `global_scale`, is close to `x`.

    Elements round to nearest even and saturate. A block that holds Inf or NaN gets a scale of NaN.
    """
    x = _floats(x, "quantize")
    if format not in _ELEMENTS:
        raise bad_argument(f"there is no format `{format}`", suggest(str(format), _ELEMENTS))
    if isinstance(global_scale, int | float) and not 0 < global_scale < np.inf:
        raise bad_argument(f"`global_scale` must be positive and finite, not {global_scale}")
    xp, element, length = library_of(x), _ELEMENTS[format], x.shape[-1]
    block, scale_format = (16, E4M3) if format == "nvfp4" else (32, E8M0)
    count = blocks_of(length, block)
    blocks = padded(x, count * block).reshape(*x.shape[:-1], count, block) / global_scale
    finite = xp.isfinite(blocks).all(-1)
    blocks = xp.where(finite[..., None], blocks, 0)
    largest = xp.amax(xp.abs(blocks), -1)
    if scale_format == E8M0:  # OCP: the exponent of the largest magnitude, less that of the largest element
        top = int(np.log2(_magnitudes(element)[-1]))
        codes = xp.clip((viewed(largest, "int32") >> 23) - top, 0, 254)
    else:
        codes = xp.clip(_nearest(largest / _magnitudes(element)[-1], E4M3), 1, None)
    scaled = blocks / table(_magnitudes(scale_format), "float32", x)[codes][..., None]
    scaled = scaled.reshape(*x.shape[:-1], count * block)[..., :length]
    signs = converted(xp.signbit(scaled), "uint8") << element.bits - 1
    values = converted(_nearest(xp.abs(scaled), element), "uint8") | signs
    scales = converted(xp.where(finite, codes, _NAN[scale_format]), "uint8")
    values = (
        pack(values, element.name)
        if xp is not np and element.bits < 8
        else viewed(values, element.dtype_name)
    )
    return Quantized(values, viewed(scales, scale_format.dtype_name))


def nvfp4_global_scale(x: Array) -> Array:
    """The `global_scale` with which the largest block of `x` gets the largest scale, as an f32 scalar."""
    x = _floats(x, "nvfp4_global_scale")
    xp = library_of(x)
    finite = xp.where(xp.isfinite(x), xp.abs(x), 0).reshape(-1)
    scale = xp.amax(padded(finite, len(finite) + 1)) / (_magnitudes(E2M1)[-1] * _magnitudes(E4M3)[-1])
    return xp.where(scale > 0, scale, 1)


def _floats(x: Array, function: str) -> Array:
    x = checked(x, function, 1)
    if "float" not in dtype_name(x):
        raise bad_argument(f"`{function}` takes floating-point numbers, not {dtype_name(x)}")
    return converted(x, "float32")


@cache
def _magnitudes(format: Format) -> list[float]:
    """The finite values that are not negative, by their codes."""
    values = np.arange(1 << format.bits - format.signed, dtype=np.uint8).view(format.dtype_name)
    return [value for value in values.astype(np.float32).tolist() if value < np.inf]


def _nearest(magnitudes: Array, format: Format) -> Array:
    """The code of the nearest value, or the even one of two."""
    xp, steps = library_of(magnitudes), np.array(_magnitudes(format))
    halfway = table(((steps[:-1] + steps[1:]) / 2).tolist(), "float32", magnitudes)
    below, above = (xp.searchsorted(halfway, magnitudes, side=side) for side in ("left", "right"))
    return xp.where(below % 2 == 0, below, above)

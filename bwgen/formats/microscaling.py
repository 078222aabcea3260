"""Quantization to the OCP microscaling formats, NVFP4, int4 and fp8, in blocks along the last axis."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bwgen.diagnostics import suggest
from bwgen.formats.arrays import (
    Array,
    array_of,
    bad_argument,
    blocks_of,
    checked,
    converted,
    divided,
    dtype_name,
    first_of,
    is_readable,
    library_of,
    padded,
    stored,
    viewed,
)
from bwgen.formats.packing import packed_codes
from bwgen.isa.formats import BF16, E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, F16, F32, I4, Format

_ELEMENTS = {
    "mxfp8": E4M3,
    "mxfp6": E3M2,
    "mxfp4": E2M1,
    "nvfp4": E2M1,
    "mxfp8_e5m2": E5M2,
    "mxfp6_e2m3": E2M3,
    "int4": I4,
    "fp8": E4M3,
}
_LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "e3m2": 28.0, "e2m3": 7.5, "e2m1": 6.0, "i4": 7.0}
_NAN = {"e8m0": 0xFF, "e4m3": 0x7F}
_OF_ANY_BLOCK, _USUAL_BLOCK = ("int4", "fp8"), 128
_SMALLEST = {"float16": 2.0**-24, "bfloat16": 2.0**-126, "float32": 2.0**-126}  # of those formats' scales
_ROUNDINGS = ("standard", "up")


class Quantized(NamedTuple):
    values: Array  # torch has no type for one 4- or 6-bit element, so there these are packed bytes
    scales: Array  # in plain rows; `block_scales` makes the `blocked` form


def quantize(
    x: Array,
    format: str,
    *,
    global_scale: float | Array = 1.0,
    rounding: str = "standard",
    block: int | None = None,
) -> Quantized:
    """Values and scales whose product, times `global_scale`, is close to `x`.

    `global_scale` is a number, or an array that broadcasts to `x` and has a last axis of 1. An array may hold
    zero where `x` does. Elements round to nearest even and saturate, and no scale is negative. A block that
    holds Inf or NaN gets a scale of NaN, as does one whose `global_scale` proves wrong inside a graph.
    With `rounding="up"` a scale is the least with which no element saturates, as in cuBLAS.
    """
    x = _floats(x, "quantize")
    if format not in _ELEMENTS:
        raise bad_argument(f"there is no format `{format}`", suggest(str(format), _ELEMENTS))
    if rounding not in _ROUNDINGS:
        raise bad_argument(f"there is no rounding `{rounding}`", suggest(str(rounding), _ROUNDINGS))
    xp, element, length, up = library_of(x), _ELEMENTS[format], x.shape[-1], rounding == "up"
    block = _block(format, block, length)
    count, scale_format = blocks_of(length, block), _scale_format(format, dtype_name(x))
    type, is_rounded = scale_format.dtype_name, up and scale_format not in (E8M0, F32)
    has_kernel = not is_rounded and xp is not np and x.is_cuda and x.numel()
    if has_kernel and (result := _by_kernel(x, element, block, scale_format, global_scale, up)):
        return result
    blocks = _blocks(x, block)
    divisors, usable = _divisors(global_scale, blocks)
    usable = usable & xp.isfinite(blocks).all(-1)
    blocks = divided(xp.where(usable[..., None], blocks, 0), divisors)
    if format not in _OF_ANY_BLOCK:
        fit = _by_e4m3 if scale_format is E4M3 else _by_power_of_two
        codes, scaled = fit(blocks, _LARGEST[element.name], up)
        codes = stored(converted(xp.where(usable, codes, _NAN[scale_format.name]), "uint8"))
        scales = viewed(codes, type)
    else:
        scales, scaled = _by_float(blocks, _LARGEST[element.name], up, type)
        scales = converted(xp.where(usable, scales, math.nan), type)
    values = _codes(scaled, element).reshape(*x.shape[:-1], count * block)
    if length < count * block:
        values = padded(stored(values)[..., :length], length)
    is_packed = xp is not np and element.bits < 8
    return Quantized(
        packed_codes(values, element) if is_packed else viewed(values, element.dtype_name), scales
    )


def _scale_format(format: str, type: str) -> Format:
    if format not in _OF_ANY_BLOCK:
        return E4M3 if format == "nvfp4" else E8M0
    return {"float16": F16, "bfloat16": BF16}.get(type, F32) if format == "int4" else F32


def _block(format: str, wanted: int | None, length: int) -> int:
    own = _USUAL_BLOCK if format in _OF_ANY_BLOCK else 16 if format == "nvfp4" else 32
    if wanted in (None, own):
        return own
    if format not in _OF_ANY_BLOCK:
        raise bad_argument(f"{format} has blocks of {own}, not {wanted}", "leave `block` out")
    if not isinstance(wanted, int) or wanted < 1:
        raise bad_argument(f"`block` is a number of elements, not {wanted!r}")
    return min(wanted, max(length, 1))


def _peaks(blocks: Array) -> Array:
    return library_of(blocks).amax(abs(blocks), -1)


def _by_power_of_two(blocks: Array, largest: float, up: bool) -> tuple[Array, Array]:
    """The scales' codes and the scaled blocks. OCP's rule is the peak's exponent less that of `largest`."""
    xp = library_of(blocks)
    if up:
        least = xp.clip(divided(_peaks(blocks), largest), None, 2.0**127)
        exponents = xp.where(least > 2.0**-127, (viewed(least, "int32") + (1 << 23) - 1 >> 23) - 127, -127)
    else:
        exponents = xp.clip(_exponents(_peaks(blocks)) - int(math.log2(largest)), -127, None)
    return exponents + 127, blocks * _powers_of_two(-exponents)[..., None]


def _by_e4m3(blocks: Array, largest: float, up: bool) -> tuple[Array, Array]:
    smallest = 2.0 ** (E4M3.least_exponent - E4M3.fraction_bits)
    least = library_of(blocks).clip(divided(_peaks(blocks), largest), smallest, None)
    codes, rounded = _rounded(least, E4M3, up)
    return codes, divided(blocks, rounded[..., None])


def _by_float(blocks: Array, largest: float, up: bool, type: str) -> tuple[Array, Array]:
    """Scales in f32 that the type holds exactly, and the scaled blocks."""
    xp = library_of(blocks)
    least = xp.clip(divided(_peaks(blocks), largest), _SMALLEST[type], None)
    scales = converted(least, type)
    if up and type != "float32":
        scales = viewed(viewed(scales, "int16") + (converted(scales, "float32") < least), type)
    scales = converted(scales, "float32")
    return scales, xp.where(xp.isfinite(scales)[..., None], divided(blocks, scales[..., None]), 0)


def _codes(scaled: Array, element: Format) -> Array:
    xp = library_of(scaled)
    if element is I4:
        return converted(converted(xp.clip(xp.round(scaled), -8, 7), "int32") & 15, "uint8")
    signs = converted(xp.signbit(scaled), "uint8") << element.bits - 1
    return converted(_rounded(xp.abs(scaled), element)[0], "uint8") | signs


def _by_kernel(
    x: Array, element: Format, block: int, scale: Format, global_scale: float | Array, up: bool
) -> Quantized | None:
    """None on a GPU that bwgen cannot compile for."""
    from bwgen.torch import quantizing

    if not quantizing.has_kernels(x.device.index):
        return None
    is_number, scales = isinstance(global_scale, int | float), None
    if not is_number or global_scale != 1:
        scales = _global_scales(global_scale, x, (*x.shape[:-1], blocks_of(x.shape[-1], block)))
        if not is_number and is_readable(scales) and not _is_positive(scales).all():
            _divisors(global_scale, _blocks(x, block))  # which refuses all but a zero for zeros
    return Quantized(
        *quantizing.quantized(x, scales, element.name, _LARGEST[element.name], block, scale.name, up)
    )


def nvfp4_global_scale(x: Array) -> Array:
    """The `global_scale` with which the largest block of `x` gets the largest scale, as an f32 scalar."""
    x = converted(_floats(x, "nvfp4_global_scale"), "float32")
    xp = library_of(x)
    finite = xp.where(xp.isfinite(x), xp.abs(x), 0).reshape(-1)
    largest = xp.amax(padded(finite, finite.shape[0] + 1), 0, keepdims=True)
    scale = divided(largest, _LARGEST["e2m1"] * _LARGEST["e4m3"])
    return xp.where(scale > 0, scale, 1).reshape(())


def _floats(x: Array, function: str) -> Array:
    x = checked(x, function, 1)
    if "float" not in dtype_name(x):
        raise bad_argument(f"`{function}` takes floating-point numbers, not {dtype_name(x)}")
    return x


def _blocks(x: Array, block: int) -> Array:
    count = blocks_of(x.shape[-1], block)
    return padded(converted(x, "float32"), count * block).reshape(*x.shape[:-1], count, block)


def _global_scales(global_scale: float | Array, beside: Array, shape: tuple[int, ...]) -> Array:
    if isinstance(global_scale, int | float) and not 2.0**-150 < global_scale < 2.0**128 - 2.0**103:
        raise bad_argument(f"`global_scale` must be positive and finite as an f32, not {global_scale}")
    try:
        given = array_of(global_scale, "float32", beside)
    except (TypeError, ValueError):
        raise bad_argument(f"`global_scale` takes a number or an array, not {global_scale!r}") from None
    return _for_each_block(given, shape)


def _is_positive(scales: Array) -> Array:
    return (scales > 0) & library_of(scales).isfinite(scales)


def _divisors(global_scale: float | Array, blocks: Array) -> tuple[Array, Array]:
    """`global_scale` as what to divide the blocks by, and which blocks it can stand for."""
    xp, scales = library_of(blocks), _global_scales(global_scale, blocks, blocks.shape[:-1])
    positive = _is_positive(scales)
    if isinstance(global_scale, int | float):
        return scales, positive
    usable = positive | ((scales == 0) & (blocks == 0).all(-1))  # a row of zeros has no other magnitude
    if is_readable(usable) and (index := first_of(~usable)) is not None:
        value = float(xp.broadcast_to(scales, usable.shape)[index])
        place = ", ".join([*map(str, index[:-1]), ":"])
        raise bad_argument(
            f"`global_scale` must be positive and finite, and for x[{place}] it is {value}",
            "give 0 only where `x` is all zeros" if value == 0 else "",
        )
    return xp.where(positive, scales, 1)[..., None], usable


def _for_each_block(given: Array, shape: tuple[int, ...]) -> Array:
    """`global_scale` in a shape that broadcasts to that of the block scales."""
    scales = given[..., 0] if given.ndim == len(shape) + 1 and given.shape[-1] == 1 else given
    aligned = zip(scales.shape[::-1], shape[::-1], strict=False)
    if (
        scales.ndim > len(shape)
        or (given.ndim > 0 and given.shape[-1] != 1)
        or any(own != 1 and own != length for own, length in aligned)
    ):
        rows = [*shape[:-1], 1]
        experts = f", or {[*shape[:-2], 1, 1]} for each matrix" if len(shape) > 2 else ""
        raise bad_argument(
            f"a `global_scale` of shape {list(given.shape)} does not broadcast to {rows}",
            f"give it the shape {rows} for each row{experts}",
        )
    return scales


def _rounded(magnitudes: Array, format: Format, up: bool = False) -> tuple[Array, Array]:
    """The code of the nearest value, or the even one of two, or with `up` the next; and that value."""
    xp = library_of(magnitudes)
    magnitudes = xp.clip(magnitudes, None, _LARGEST[format.name])
    exponents = xp.clip(_exponents(magnitudes), format.least_exponent, None)
    steps = (xp.ceil if up else xp.round)(magnitudes * _powers_of_two(format.fraction_bits - exponents))
    codes = (exponents - format.least_exponent << format.fraction_bits) + converted(steps, "int32")
    return codes, steps * _powers_of_two(exponents - format.fraction_bits)


def _exponents(magnitudes: Array) -> Array:
    return (viewed(magnitudes, "int32") >> 23) - 127


def _powers_of_two(exponents: Array) -> Array:
    return viewed(exponents + 127 << 23, "float32")

"""Floating-point values from bits, and bits from values under each of PTX's roundings."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from bwgen.isa.formats import BF16, E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, F16, F32, TF32, Format
from bwgen.sim.alu.spelling import Array, Function, register_dtype, then

F64 = Format("f64", 64, "float64", 11, 52)
FORMATS = {f.name: f for f in (F64, F32, TF32, F16, BF16, E4M3, E5M2, E3M2, E2M3, E2M1)} | {"ue8m0": E8M0}

TO_INTEGER: dict[str, Function] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
ROUNDINGS = ("rn", "rz", "rm", "rp")


def format_of(type_: str) -> Format:
    """The format of a type's elements."""
    return FORMATS[type_.removesuffix("x2")]


def _largest(format_: Format) -> float:
    if format_ is TF32:
        return (2 - 2.0**-10) * 2.0**127
    return float(ml_dtypes.finfo(format_.dtype_name).max)  # type: ignore[no-untyped-call]


def _flushed(values: Array, least: float) -> Any:
    return values * (np.abs(values) >= least)  # keeps the sign of a zero, and a NaN


def decoder(format_: Format, flush: object = False) -> Function:
    """Bits to float32, or to float64 for an f64. With `flush`, subnormals read as zero."""
    dtype, least = np.dtype(format_.dtype_name), 2.0**format_.least_exponent
    if flush:
        return then(decoder(format_), lambda values: _flushed(values, least))
    if format_.bits >= 32:
        return lambda bits: bits.view(dtype)
    if format_.bits == 16:
        return lambda bits: bits.view(dtype).astype(np.float32)
    table = np.arange(1 << format_.bits, dtype=np.uint8).view(dtype).astype(np.float32)
    return lambda bits: table[bits & len(table) - 1]


def _rounded(values: Array, format_: Format, rounding: str) -> Any:
    """The format's values next to these in the given direction, as float64."""
    wide, largest = values.astype(np.float64), _largest(format_)
    exponent = np.frexp(np.maximum(np.abs(wide), 2.0**format_.least_exponent))[1]
    unit = np.ldexp(1.0, exponent - 1 - format_.fraction_bits)
    result = TO_INTEGER[rounding](wide / unit) * unit
    low, high = (
        (-largest if rounding in ("rz", "rp") else -np.inf),
        (largest if rounding in ("rz", "rm") else np.inf),
    )
    return np.where(np.isinf(wide), wide, np.clip(result, low, high))


def encoder(
    format_: Format, rounding: str = "rn", *, flush: object = False, clamp: str = "", finite: object = False
) -> Function:
    """Values to bits, rounded once. `clamp` is "sat" (to [0, 1]) or "relu"; `finite` is `.satfinite`."""
    dtype, least, largest = np.dtype(format_.dtype_name), 2.0**format_.least_exponent, _largest(format_)
    codes = np.dtype(f"u{dtype.itemsize}")
    # The canonical NaN is all ones after the sign. Where there is no NaN, that is the largest number.
    nan = register_dtype(f"b{8 * dtype.itemsize}").type((1 << format_.bits - format_.signed) - 1)
    if format_ is TF32:
        nan &= 0xFFFFE000
    # A cast rounds to nearest even, but ml_dtypes casts a float64 in two steps.
    casts_doubles = format_ in (F64, F32, F16)
    casts = format_ is F64 or (rounding == "rn" and format_ is not TF32)

    def encode(values: Array) -> Any:
        if clamp:
            values = (np.fmin(np.fmax(values, 0), 1) if clamp == "sat" else np.maximum(values, 0)) + 0
        if finite:
            values = np.minimum(np.maximum(values, -largest if format_.signed else least), largest)
        if not (casts and (casts_doubles or values.dtype == np.float32)):
            values = _rounded(values, format_, rounding)
        result = values.astype(dtype, copy=False)
        if flush:
            result = _flushed(result, least).astype(dtype)
        is_nan = values != values
        if 1 in is_nan.tobytes() or dtype.itemsize == 1:  # np.where is slow, but also widens a byte
            return np.where(is_nan, nan, result.view(codes))
        return result.view(codes)

    return encode


def odd_sum(x: Array, y: Array, rounding: str) -> Any:
    """x + y in float64, its last bit set if inexact. Rounding that again is as good as rounding once."""
    if rounding == "rm":  # only this rounding makes x - x a negative zero
        return -odd_sum(-x, -y, "rp")
    total = np.add(x, y, dtype=np.float64)
    part = total - x
    outward = ((x - (total - part)) + (y - part)) * total  # positive if the true sum is further from zero
    return (total.view(np.int64) - (outward < 0) | (np.abs(outward) > 0)).view(np.float64)


def _nearest_double(exact: Fraction, rounding: str) -> float:
    sign = -1.0 if exact < 0 else 1.0
    nearest = float(exact) if abs(exact) < 2**1024 - 2**970 else sign * math.inf
    toward = {"rn": nearest, "rz": 0.0, "rm": -math.inf, "rp": math.inf}[rounding]
    overshot = nearest > exact if toward < nearest else nearest < exact
    return math.nextafter(nearest, toward) if overshot else nearest


def exact_double(formula: Function, rounding: str) -> Function:
    """A formula of f64 values, rounded once. The host has no wider type, so this goes through fractions."""

    def evaluate(*values: float) -> float:
        plain = float(formula(*map(np.float64, values)))
        try:
            exact = formula(*map(Fraction, values))
        except (ValueError, OverflowError, ZeroDivisionError):  # a NaN, an infinity, a zero divisor
            return plain
        if exact == 0:
            cancelled = rounding == "rm" and formula(*[math.copysign(1, value) for value in values]) == 0
            return -0.0 if cancelled else plain
        return _nearest_double(exact, rounding)

    return np.vectorize(evaluate, otypes=[np.float64])

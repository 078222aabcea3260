"""PTX ISA, "cvt" and "cvt.pack". Stochastic rounding (`.rs`) is left out."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np

from bwgen.isa.formats import F32
from bwgen.sim.alu.rounding import (
    F64,
    ROUNDINGS,
    TO_INTEGER,
    decoder,
    encoder,
    exact_double,
    format_of,
    odd_sum,
)
from bwgen.sim.alu.spelling import (
    INTEGERS,
    Array,
    Families,
    Function,
    Operation,
    Spelling,
    integer_dtype,
    register_dtype,
    require,
    single,
    then,
    width,
)

_INTEGERS = ("u8", "s8", *INTEGERS)
_FLOATS = ("f16", "bf16", "f32", "f64")
_HALF_PAIRS = ("f16x2", "bf16x2")
_NARROW_PAIRS = ("e4m3x2", "e5m2x2", "e3m2x2", "e2m3x2", "e2m1x2")
_PAIRS = (*_HALF_PAIRS, *_NARROW_PAIRS, "ue8m0x2")
_INTEGER_ROUNDINGS = ("rni", "rzi", "rmi", "rpi")


def _between_integers(s: Spelling, result: str, source: str) -> Operation:
    values, narrowed, bits = integer_dtype(source), integer_dtype(result), register_dtype(result)
    if s.maybe("sat"):
        limits = np.iinfo(values), np.iinfo(narrowed)
        low, high = max(limit.min for limit in limits), min(limit.max for limit in limits)
        return single(result, [source], lambda a: np.clip(a.astype(values), low, high).astype(bits))
    if min(width(source), width(result)) == 8:
        return single(result, [source], lambda a: a.astype(values).astype(narrowed).astype(bits))
    return Operation((source,), (result,), lambda a: (a.view(values).astype(bits),))


def _integer_to_float(s: Spelling, result: str, source: str) -> Operation:
    values, format_, rounding = integer_dtype(source), format_of(result), s.one_of(*ROUNDINGS)
    encode = encoder(format_, rounding, flush=format_ is F32 and s.maybe("ftz"), clamp=s.maybe("sat"))
    if width(source) < 64:
        return single(result, [source], lambda a: encode(a.astype(values).astype(np.float64)))
    add: Function = (
        exact_double(operator.add, rounding) if format_ is F64 else partial(odd_sum, rounding="rn")
    )
    return single(
        result, [source], lambda a: encode(add((a.view(values) >> 32) * 2.0**32, (a & 0xFFFFFFFF) * 1.0))
    )


def _float_to_integer(s: Spelling, result: str, source: str) -> Operation:
    decode = decoder(format_of(source), source == "f32" and s.maybe("ftz"))
    to_integer = TO_INTEGER[s.one_of(*_INTEGER_ROUNDINGS)[:-1]]
    s.maybe("sat")  # it always saturates
    values, bits = integer_dtype(result), register_dtype(result)
    low, high = np.iinfo(values).min, np.iinfo(values).max
    nan = bits.type(1 << width(result) - 1 if 64 in (width(source), width(result)) else 0).astype(values)

    def run(a: Array) -> Any:
        whole = to_integer(decode(a).astype(np.float64))
        clamped = np.where(whole >= high, values.type(high), np.maximum(whole, low).astype(values))
        return np.where(whole != whole, nan, clamped).astype(bits)

    return single(result, [source], run)


def _between_floats(s: Spelling, result: str, source: str) -> Operation:
    flush = s.maybe("ftz") if "f32" in (result, source) else ""
    decode = decoder(format_of(source), flush and source == "f32")
    if result == source and (whole := s.maybe(*_INTEGER_ROUNDINGS)):
        decode = then(decode, TO_INTEGER[whole[:-1]])
    rounding = s.maybe("rn", "rz", "rna") if result == "tf32" else s.maybe(*ROUNDINGS)
    require(rounding or (width(result) >= width(source) and result != "tf32"))
    narrows_f32 = source == "f32" and result in ("f16", "bf16", "tf32")
    clamp = s.maybe("sat", "relu") if narrows_f32 else s.maybe("sat")
    finite = narrows_f32 and s.maybe("satfinite")
    encode = encoder(
        format_of(result), rounding or "rn", flush=result == "f32" and flush, clamp=clamp, finite=finite
    )
    convert = then(decode, encode)
    if rounding == "rna":  # a GPU only cuts a NaN here, and does not make it canonical
        return single(result, [source], lambda a: np.where(np.isnan(decode(a)), a & 0xFFFFE000, convert(a)))
    return single(result, [source], convert)


def _to_pair(s: Spelling, result: str, source: str) -> Operation:
    """The first of two f32 sources goes to the high half."""
    if result == "ue8m0x2":
        require(source in ("f32", "bf16x2"))
        encode = encoder(format_of(result), s.one_of("rz", "rp"), finite=s.maybe("satfinite"))
        encode = then(lambda values: np.maximum(np.abs(values), 2.0**-127), encode)  # no sign, and no zero
    elif result in _NARROW_PAIRS:
        require(source in ("f32", *_HALF_PAIRS))
        encode = encoder(
            format_of(result), s.one_of("rn"), clamp=s.maybe("relu"), finite=s.one_of("satfinite")
        )
    else:
        require(source == "f32" or source in (_NARROW_PAIRS if result == "f16x2" else ("ue8m0x2",)))
        rounding, finite = (
            (s.one_of("rn", "rz"), s.maybe("satfinite")) if source == "f32" else (s.one_of("rn"), "")
        )
        encode = encoder(format_of(result), rounding, clamp=s.maybe("relu"), finite=finite)
    decode, bits, shift = decoder(format_of(source)), register_dtype(result), width(result) // 2

    def join(high: Array, low: Array) -> Any:
        return encode(decode(high)).astype(bits) << shift | encode(decode(low))

    if source == "f32":
        return single(result, [source] * 2, join)
    half = width(source) // 2
    return single(result, [source], lambda a: join((a >> half).astype(np.uint16), a.astype(np.uint16)))


def _pack(s: Spelling) -> Operation:
    s.one_of("sat")
    part = s.type("u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2")
    bits = width(part)
    sources = [s.type("s32")] * 2 + ([s.type("b32")] if bits < 16 else [])
    low = -(1 << bits - 1) if part[0] == "s" else 0
    mask = (1 << bits) - 1

    def run(a: Array, b: Array, *rest: Array) -> Any:
        high_part, low_part = (
            np.clip(x.view(np.int32), low, low + mask).view(np.uint32) & mask for x in (a, b)
        )
        packed = high_part << bits | low_part
        return rest[0] << 2 * bits | packed if rest else packed

    return single("b32", sources, run)


def _convert(s: Spelling) -> Operation:
    if s.maybe("pack"):
        return _pack(s)
    result = s.type(*_INTEGERS, *_FLOATS, *_PAIRS, "tf32")
    if result in _PAIRS:
        return _to_pair(s, result, s.type("f32", *_PAIRS))
    source = s.type("f32") if result == "tf32" else s.type(*_INTEGERS, *_FLOATS)
    if source in _INTEGERS:
        return (_between_integers if result in _INTEGERS else _integer_to_float)(s, result, source)
    return (_float_to_integer if result in _INTEGERS else _between_floats)(s, result, source)


FAMILIES: Families = {"cvt": _convert}

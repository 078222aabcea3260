"""The sums of the tensor cores, to the bit.

A term is c, with its exponent e(c), or an exact product a·b, with the exponent e(a) + e(b). With E the
largest exponent of a nonzero term, every term is cut toward zero to a multiple of 2^(E − F). Their exact sum
is rounded once: toward zero for an f32, to nearest even for an f16.

The model is that of Khattak and Mikaitis (arXiv 2512.07004), of MMA-Sim (Xie, Wang, Yang and Yang, arXiv
2511.10909) and of the San Francisco Tensor Company (github.com/sf-tensor/tcgen05).
"""

from __future__ import annotations

from functools import cache
from typing import Any

import ml_dtypes  # noqa: F401 (it gives NumPy the narrow dtypes)
import numpy as np
from numpy.typing import NDArray

from bwgen.isa.formats import E2M1, E4M3, F16, F32, TF32, Format
from bwgen.sim.sums.native import ABSENT, LANES, Rule, compiled

Array = NDArray[Any]


def multiply_accumulate(
    a: Array,
    b: Array,
    c: Array | None,
    *,
    unit: str,
    a_type: Format,
    b_type: Format,
    d_type: Format,
    a_scales: Array | None = None,
    b_scales: Array | None = None,
    scale_type: Format | None = None,
    selected: Array | None = None,
    scale_d: int = 0,
    negate_a: bool = False,
    negate_b: bool = False,
    saturate: bool = False,
) -> Array:
    """One instruction of `unit` ("tcgen05", "wgmma" or "wmma"): c · 2^-scale_d + a @ b.T, as uint32[M, N].

    a[M, K] and b[N, K] hold element codes, and c[M, N] words (an f16 in the low half) or None for no c. The
    scales are codes too, [rows, count], each for an equal run of K. A sparse a holds only its stored
    elements, and selected[M, stored] gives the k of each.
    """
    if not d_type.is_float:
        return _integer_sums(_values(a_type)[a], _values(b_type)[b], c, selected, saturate)
    (m, depth), (n, b_depth) = a.shape, b.shape
    if (b_depth != depth if selected is None else selected.shape != a.shape or selected.max() >= b_depth) or (
        c is not None and c.shape != (m, n)
    ):
        raise ValueError("the shapes of a, b, c and selected do not agree")
    grouped = scale_type is not None and a_type is b_type is E2M1 and depth == 64  # kinds mxf4 and mxf4nvf4
    rule = _rule(unit, a_type.bits, d_type, grouped)
    a_values, a_exponents = _operand(a, a_type, a_scales, scale_type, grouped, 1)
    b_values, b_exponents = _operand(b, b_type, b_scales, scale_type, grouped, LANES)
    d = np.zeros((m, len(b_values) * LANES), np.uint32)
    if c is not None:
        d[:, :n] = _half_words().take(c & 0xFFFF) if d_type is F16 else c
    arrays = [-a_values if negate_a != negate_b else a_values, a_exponents, b_values, b_exponents, d]
    if selected is not None:
        arrays.append(np.ascontiguousarray(selected, np.uint8))
    compiled(rule, depth, b_depth, selected is not None)(
        m, d.shape[1], scale_d, *[x.ctypes.data for x in arrays]
    )
    if d_type is F16:
        with np.errstate(all="ignore"):  # exact, but for overflow to infinity
            d = d.view(np.float32).astype(np.float16).view(np.uint16).astype(np.uint32)
    return d[:, :n]


def warp_sums(
    a: Array, b: Array, c: Array, a_type: Format, b_type: Format, d_type: Format, saturate: bool = False
) -> Array:
    """One `mma.sync`. It has no unit for fp8: ptxas widens to f16, sums in two steps, and adds c last."""
    if not d_type.is_float or a_type.bits > 8:
        return multiply_accumulate(
            a, b, c, unit="wmma", a_type=a_type, b_type=b_type, d_type=d_type, saturate=saturate
        )
    a, b = (_values(t)[x].astype(np.float16).view(np.uint16) for x, t in ((a, a_type), (b, b_type)))
    first = np.arange(a.shape[1]) % 4 < 2
    sums = warp_sums(a[:, first], b[:, first], np.zeros_like(c), F16, F16, d_type)
    sums = warp_sums(a[:, ~first], b[:, ~first], sums, F16, F16, d_type)
    word = np.dtype(f"u{d_type.bits // 8}")
    total = sums.astype(word).view(d_type.dtype_name) + c.astype(word).view(d_type.dtype_name)
    return np.where(np.isnan(total), np.iinfo(word).max >> 1, total.view(word)).astype(np.uint32)


@cache
def _rule(unit: str, input_bits: int, d_type: Format, grouped: bool) -> Rule:
    if grouped:
        return Rule(group=16, alignment=35, least_exponent=-139, result=F32, result_fraction=23)
    alignment = 13 if (unit, input_bits) == ("wgmma", 8) else 25
    return Rule(
        group=1,
        alignment=alignment,
        least_exponent=-21 if d_type is F16 else -133,
        result=d_type,
        result_fraction=min(alignment, d_type.fraction_bits),
    )


@cache
def _values(format_: Format) -> Array:
    """The value of every code; a tf32's code is its upper 19 bits."""
    codes = np.arange(1 << 19, dtype="u4") << 13 if format_ is TF32 else np.arange(1 << format_.bits)
    dtype = np.dtype(format_.dtype_name)
    with np.errstate(invalid="ignore"):
        return codes.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float64)


@cache
def _exponents(format_: Format) -> Array:
    """The exponent of every code. A subnormal has the least normal one."""
    values = _values(format_)
    least = 2.0**format_.least_exponent
    exponents = np.frexp(np.maximum(np.abs(np.nan_to_num(values, posinf=1, neginf=1)), least))[1] - 1
    return np.where(values == 0, ABSENT, exponents).astype(np.int16)


@cache
def _half_words() -> Array:
    with np.errstate(invalid="ignore"):
        return _values(F16).astype(np.float32).view(np.uint32)


def _blocked(codes: Array, lanes: int) -> Array:
    """Indices [rows, k] as [blocks, k, lanes], padded with zeros to whole blocks of rows."""
    if spare := -len(codes) % lanes:
        codes = np.concatenate([codes, np.zeros((spare, codes.shape[1]), codes.dtype)])
    return codes.reshape(-1, lanes, codes.shape[1]).transpose(0, 2, 1).astype(np.intp, order="C")


def _operand(
    codes: Array, format_: Format, scales: Array | None, scale_type: Format | None, grouped: bool, lanes: int
) -> tuple[Array, Array]:
    """Values and exponents with the scales folded in. In a group, only the scale has an exponent."""
    index = _blocked(codes >> 13 if format_ is TF32 else codes, lanes)
    values, exponents = _values(format_).take(index), _exponents(format_).take(index)
    if scales is None or scale_type is None:
        return values, exponents
    index = _blocked(scales & 0x7F if scale_type is E4M3 else scales, lanes)
    index = index.repeat(codes.shape[1] // scales.shape[1], axis=1)
    if grouped:
        exponents = (values == 0) * np.int16(ABSENT)
    return values * _values(scale_type).take(index), exponents + _exponents(scale_type).take(index)


def _integer_sums(a: Array, b: Array, c: Array | None, selected: Array | None, saturate: bool) -> Array:
    if selected is not None:
        stored, a = a, np.zeros((len(a), b.shape[1]))
        np.put_along_axis(a, selected, stored, axis=1)
    total = (a @ b.T).astype(np.int64)  # far below 2^53, so exact
    if c is not None:
        total += c.view(np.int32)
    return np.array(np.clip(total, -(2**31), 2**31 - 1) if saturate else total).astype(np.uint32)

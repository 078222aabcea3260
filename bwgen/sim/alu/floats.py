"""PTX ISA, "Floating-Point Instructions", with their half-precision, packed and mixed forms.

An `.approx` instruction gives the nearest value here. A GPU's differs from it within the ISA's bounds.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from bwgen.isa.formats import BF16, F16, F32, Format
from bwgen.sim.alu.rounding import F64, ROUNDINGS, decoder, encoder, exact_double, format_of, odd_sum
from bwgen.sim.alu.spelling import (
    Array,
    Families,
    Function,
    Operation,
    Spelling,
    paired,
    register_dtype,
    require,
    single,
    width,
)

HALVES = ("f16", "f16x2", "bf16", "bf16x2")
_FORMULAS: dict[str, tuple[int, Function]] = {
    "add": (2, operator.add),
    "sub": (2, operator.sub),
    "mul": (2, operator.mul),
    "fma": (3, lambda a, b, c: a * b + c),
    "mad": (3, lambda a, b, c: a * b + c),
    "div": (2, operator.truediv),
    "rcp": (1, lambda a: 1 / a),
    "sqrt": (1, np.sqrt),
    "rsqrt": (1, lambda a: 1 / np.sqrt(a)),
    "sin": (1, np.sin),
    "cos": (1, np.cos),
    "lg2": (1, np.log2),
    "ex2": (1, np.exp2),
    "tanh": (1, np.tanh),
}


def _operation(
    type_: str, sources: Sequence[str], compute: Function, encode: Function, flush: str
) -> Operation:
    decoders = [decoder(format_of(source), flush) for source in sources]

    def run(*registers: Array) -> Any:
        return encode(compute(*map(operator.call, decoders, registers)))

    return single(type_, sources, paired(run, type_))


def _in_doubles(formula: Function) -> Function:
    return lambda first, *rest: formula(first.astype(np.float64), *rest)


def _roundable(mnemonic: str, format_: Format, rounding: str) -> Function:
    """A function whose result, rounded to the format, is the true result rounded."""
    count, formula = _FORMULAS[mnemonic]
    if rounding == "rn" and count < 3 and format_ is not BF16:
        return formula  # NumPy's own rounding, or one with over twice the format's precision
    if format_ is F64:
        require(mnemonic != "sqrt")
        return exact_double(formula, rounding)
    if count == 3:
        return lambda a, b, c: odd_sum(np.multiply(a, b, dtype=np.float64), c, rounding)
    if mnemonic in ("add", "sub"):
        return lambda a, b: odd_sum(a, b if mnemonic == "add" else -b, rounding)
    return _in_doubles(formula)


def _arithmetic(s: Spelling) -> Operation:
    type_, count = s.type("f32", "f32x2", "f64", *HALVES), _FORMULAS[s.mnemonic][0]
    format_, sources = format_of(type_), [type_] * count
    if type_ == "f32" and s.types and s.mnemonic in ("add", "sub", "fma"):
        sources[:-1] = [s.type("f16", "bf16")] * (count - 1)
    rounding = s.maybe(*ROUNDINGS) if type_ not in HALVES else s.maybe("rn")
    require(rounding or count == 2)
    flush = s.maybe("ftz") if format_ in (F32, F16) and sources[0] == type_ else ""
    clamp = s.maybe("sat") if type_ in ("f32", "f16", "f16x2") else ""
    if not clamp and s.mnemonic == "fma" and type_ in HALVES:
        clamp = s.maybe("relu")
    encode = encoder(format_, rounding or "rn", flush=flush, clamp=clamp)
    return _operation(type_, sources, _roundable(s.mnemonic, format_, rounding or "rn"), encode, flush)


def _fast_quotient(a: Array, b: Array) -> Any:
    return a * np.where(np.abs(b) > 2.0**126, np.copysign(0, b), 1 / b.astype(np.float64))


def _function(s: Spelling) -> Operation:
    count, formula = _FORMULAS[s.mnemonic]
    modes = {
        "div": ("approx", "full", *ROUNDINGS),
        "rcp": ("approx", *ROUNDINGS),
        "sqrt": ("approx", *ROUNDINGS),
    }
    mode = s.one_of(*modes.get(s.mnemonic, ["approx"]))
    doubles = ("f64",) if mode in ROUNDINGS or s.mnemonic in ("rcp", "rsqrt") else ()
    type_ = s.type("f32", *doubles, *(HALVES if s.mnemonic in ("ex2", "tanh") else ()))
    format_, rounding = format_of(type_), mode if mode in ROUNDINGS else "rn"
    flush = s.maybe("ftz") if s.mnemonic != "tanh" else ""
    if mode in ROUNDINGS:
        compute = _roundable(s.mnemonic, format_, rounding)
    else:
        compute = _fast_quotient if (s.mnemonic, mode) == ("div", "approx") else _in_doubles(formula)
    return _operation(type_, [type_] * count, compute, encoder(format_, rounding, flush=flush), flush)


def _extreme(s: Spelling) -> Operation:
    type_ = s.type("f32", "f64", *HALVES)
    require(s.sources == 2 or (s.sources, type_) == (3, "f32"))
    flush, keeps_nan, magnitudes = s.maybe("ftz"), s.maybe("NaN"), s.maybe("abs")
    xor_sign = magnitudes and s.sources == 2 and s.one_of("xorsign")
    least = s.mnemonic == "min"
    pick = (np.minimum if least else np.maximum) if keeps_nan else (np.fmin if least else np.fmax)

    def pair(a: Array, b: Array) -> Any:  # -0 is below +0, which NumPy does not promise
        if 1 not in (equal := a == b).tobytes():
            return pick(a, b)
        return np.where(equal, np.where(np.signbit(a) == least, a, b), pick(a, b))

    def compute(*values: Array) -> Any:
        result = reduce(pair, map(np.abs, values) if magnitudes else values)
        return (
            np.where(np.signbit(values[0]) ^ np.signbit(values[1]), -result, result) if xor_sign else result
        )

    return _operation(type_, [type_] * s.sources, compute, encoder(format_of(type_)), flush)


def _sign_bits(type_: str) -> Any:
    return register_dtype(type_).type(1 << width(type_) - 1)


def _sign(s: Spelling) -> Operation:
    type_ = s.type("f32", "f64", *HALVES)
    if (flush := s.maybe("ftz")) or type_ in HALVES:  # these are arithmetic: a NaN comes out canonical
        compute = np.abs if s.mnemonic == "abs" else np.negative
        return _operation(type_, [type_], compute, encoder(format_of(type_)), flush)
    signs = _sign_bits(type_)
    return single(type_, [type_], (lambda a: a & ~signs) if s.mnemonic == "abs" else lambda a: a ^ signs)


def _copy_sign(s: Spelling) -> Operation:
    type_ = s.type("f32", "f64")
    sign = _sign_bits(type_)
    return single(type_, [type_] * 2, lambda a, b: a & sign | b & ~sign)


def _is_subnormal(values: Array) -> Any:
    return (values != 0) & (np.abs(values) < np.finfo(values.dtype).smallest_normal)


_CLASSES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda values: values == values,
    "notanumber": np.isnan,
    "normal": lambda values: np.isfinite(values) & ~_is_subnormal(values),  # the ISA counts zeros in
    "subnormal": _is_subnormal,
}


def _test(s: Spelling) -> Operation:
    type_, test = s.type("f32", "f64"), _CLASSES[s.one_of(*_CLASSES)]
    decode = decoder(format_of(type_))
    return single("pred", [type_], lambda a: test(decode(a)))


FAMILIES: Families = {
    **dict.fromkeys(_FORMULAS, _function),
    **dict.fromkeys(["add", "sub", "mul", "fma", "mad"], _arithmetic),
    **dict.fromkeys(["min", "max"], _extreme),
    **dict.fromkeys(["abs", "neg"], _sign),
    "copysign": _copy_sign,
    "testp": _test,
}

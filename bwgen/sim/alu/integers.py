"""PTX ISA, "Integer Arithmetic Instructions", but for those on bit fields."""

from __future__ import annotations

from typing import Any

import numpy as np

from bwgen.sim.alu.spelling import (
    INTEGERS,
    SIGNED,
    Array,
    Families,
    Function,
    Operation,
    Spelling,
    integer_dtype,
    paired,
    register_dtype,
    single,
    then,
    width,
)


def _on_values(function: Function, type_: str) -> Function:
    """Make a function of signed or unsigned values into one of bits."""
    if type_[0] == "u":
        return function
    values, bits = integer_dtype(type_), register_dtype(type_)
    return lambda *registers: function(*[register.view(values) for register in registers]).view(bits)


def _s32(register: Array) -> Array:
    return register.view(np.int32).astype(np.int64)


def _saturated(value: Array) -> Any:
    return np.clip(value, -(2**31), 2**31 - 1).astype(np.uint32)


def _add(s: Spelling) -> Operation:
    function = np.add if s.mnemonic == "add" else np.subtract
    type_ = s.type(*INTEGERS, "u16x2", "s16x2")
    if type_ == "s32" and s.maybe("sat"):
        return single(type_, [type_] * 2, lambda a, b: _saturated(function(_s32(a), _s32(b))))
    return single(type_, [type_] * 2, paired(function, type_))


def _high_64(a: Array, b: Array, signed: bool) -> Any:
    a_low, a_high, b_low, b_high = a & 0xFFFFFFFF, a >> 32, b & 0xFFFFFFFF, b >> 32
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & 0xFFFFFFFF)
    high = a_high * b_high + (first >> 32) + (second >> 32)
    return high - (a >> 63) * b - (b >> 63) * a if signed else high


def _product(type_: str, part: str) -> tuple[str, Function]:
    """The type and the function of a product's `lo`, `hi` or `wide` part."""
    bits = width(type_)
    if part == "lo":
        return type_, np.multiply
    if bits == 64:
        return type_, lambda a, b: _high_64(a, b, type_[0] == "s")
    wide_type = f"{type_[0]}{2 * bits}"
    values, wide_values, wide_bits = integer_dtype(type_), integer_dtype(wide_type), register_dtype(wide_type)

    def wide(a: Array, b: Array) -> Any:
        return np.multiply(a.view(values), b.view(values), dtype=wide_values).view(wide_bits)

    narrow_bits = register_dtype(type_)
    return (
        (wide_type, wide)
        if part == "wide"
        else (type_, lambda a, b: (wide(a, b) >> bits).astype(narrow_bits))
    )


def _product_24(type_: str, part: str) -> tuple[str, Function]:
    values, shift = integer_dtype(type_), 16 if part == "hi" else 0

    def cut(register: Array) -> Any:
        return ((register << 8).view(values) >> 8).astype(np.int64)

    return type_, lambda a, b: (cut(a) * cut(b) >> shift).astype(np.uint32)


def _multiply(s: Spelling) -> Operation:
    short = s.mnemonic.endswith("24")
    type_ = s.type("u32", "s32") if short else s.type(*INTEGERS)
    part = s.one_of("lo", "hi") if short or width(type_) == 64 else s.one_of("lo", "hi", "wide")
    result, product = (_product_24 if short else _product)(type_, part)
    if s.mnemonic.startswith("mul"):
        return single(result, [type_] * 2, product)
    if (type_, part) == ("s32", "hi") and s.maybe("sat"):
        return single(result, [type_] * 3, lambda a, b, c: _saturated(_s32(product(a, b)) + _s32(c)))
    return single(result, [type_, type_, result], lambda a, b, c: product(a, b) + c)


def _divide(s: Spelling) -> Operation:
    """Quotients round toward zero. The ISA leaves a zero divisor open: here the result is all ones."""
    type_ = s.type(*INTEGERS)
    function: Function = np.fmod
    if s.mnemonic == "div":
        function = np.floor_divide if type_[0] == "u" else lambda a, b: (a - np.fmod(a, b)) // b
    divide, ones = _on_values(function, type_), ~register_dtype(type_).type(0)
    return single(type_, [type_] * 2, lambda a, b: np.where(b, divide(a, b), ones))


def _extreme(s: Spelling) -> Operation:
    type_ = s.type(*INTEGERS, "u16x2", "s16x2")
    function: Function = np.minimum if s.mnemonic == "min" else np.maximum
    if type_ in ("s32", "s16x2") and s.maybe("relu"):
        function = then(function, lambda value: np.maximum(value, 0))
    return single(type_, [type_] * 2, paired(_on_values(function, type_.removesuffix("x2")), type_))


def _sign(s: Spelling) -> Operation:
    type_ = s.type(*SIGNED)
    return single(type_, [type_], np.negative if s.mnemonic == "neg" else _on_values(np.abs, type_))


def _sad(s: Spelling) -> Operation:
    type_ = s.type(*INTEGERS)
    distance = _on_values(lambda a, b: np.maximum(a, b) - np.minimum(a, b), type_)
    return single(type_, [type_] * 3, lambda a, b, c: distance(a, b) + c)


def _dot(s: Spelling) -> Operation:
    a_type, b_type = s.type("u32", "s32"), s.type("u32", "s32")
    count = int(s.mnemonic[2])
    skipped = 2 if count == 2 and s.one_of("lo", "hi") == "hi" else 0
    a_part, b_part = integer_dtype(f"{a_type[0]}{32 // count}"), integer_dtype(f"{b_type[0]}8")

    def run(a: Array, b: Array, total: Array) -> Array:
        for i in range(count):
            x, y = (a >> 32 // count * i).astype(a_part), (b >> 8 * (skipped + i)).astype(b_part)
            total = total + x.astype(np.uint32) * y.astype(np.uint32)
        return total

    result = "u32" if a_type == b_type == "u32" else "s32"
    return single(result, [a_type, b_type, result], run)


FAMILIES: Families = {
    **dict.fromkeys(["add", "sub"], _add),
    **dict.fromkeys(["mul", "mad", "mul24", "mad24"], _multiply),
    **dict.fromkeys(["div", "rem"], _divide),
    **dict.fromkeys(["min", "max"], _extreme),
    **dict.fromkeys(["abs", "neg"], _sign),
    **dict.fromkeys(["dp2a", "dp4a"], _dot),
    "sad": _sad,
}

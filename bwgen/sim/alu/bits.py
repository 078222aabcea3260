"""Moves, logic, shifts and bit fields. NumPy's shifts clamp their amount to the width, as PTX's do."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from bwgen.sim.alu.spelling import (
    BITS,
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
    width,
)

LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_FIELD_TYPES = ("u32", "u64", "s32", "s64")


def _move(s: Spelling) -> Operation:
    parts = max(s.sources, s.destinations)
    if parts == 1:
        type_ = s.type("pred", *BITS, *INTEGERS, "f32", "f64")
        return Operation((type_,), (type_,), lambda a: (a,))
    type_ = s.type(*BITS)
    step = width(type_) // parts
    require(parts in (2, 4) and step >= 8)
    part_type = f"b{step}"
    whole, part, mask = register_dtype(type_), register_dtype(part_type), (1 << step) - 1

    def split(a: Array) -> tuple[Array, ...]:
        return tuple((a >> step * i & mask).astype(part) for i in range(parts))

    def join(*pieces: Array) -> Any:
        kept = [piece & mask for piece in pieces] if step == 8 else pieces
        return reduce(lambda high, low: high << step | low, kept[-2::-1], kept[-1].astype(whole))

    if s.sources == 1:
        return Operation((type_,), (part_type,) * parts, split)
    return single(type_, [part_type] * parts, join)


def _logic(s: Spelling) -> Operation:
    type_ = s.type("pred", *BITS)
    return single(type_, [type_] * 2, LOGIC[s.mnemonic])


def _not(s: Spelling) -> Operation:
    if s.mnemonic == "not":
        type_ = s.type("pred", *BITS)
        return single(type_, [type_], np.invert)
    type_ = s.type(*BITS)
    return single(type_, [type_], lambda a: (a == 0).astype(a.dtype))


def _truth_table(a: Array, b: Array, c: Array, table: Array) -> Any:
    rows = [row for row in range(8) if int(table.flat[0]) >> row & 1]
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    return reduce(LOGIC["or"], terms, np.uint32(0))


def _lop3(s: Spelling) -> Operation:
    sources = (s.type("b32"),) * 4
    if not (logic := s.maybe("and", "or")):
        return single("b32", sources, _truth_table)

    def run(a: Array, b: Array, c: Array, table: Array, q: Array) -> tuple[Array, ...]:
        result = _truth_table(a, b, c, table)
        return result, LOGIC[logic](result != 0, q)

    return Operation((*sources, "pred"), ("b32", "pred"), run)


def _shift(s: Spelling) -> Operation:
    type_ = s.type(*BITS) if s.mnemonic == "shl" else s.type(*BITS, *INTEGERS)
    shift = np.left_shift if s.mnemonic == "shl" else np.right_shift
    if type_[0] != "s" and width(type_) >= 32:
        return single(type_, [type_, "u32"], shift)
    values, bits = integer_dtype(type_), register_dtype(type_)
    return single(type_, [type_, "u32"], lambda a, amount: shift(a.view(values), amount).astype(bits))


def _amount(s: Spelling) -> Function:
    return (lambda n: np.minimum(n, 32)) if s.one_of("clamp", "wrap") == "clamp" else lambda n: n & 31


def _funnel_shift(s: Spelling) -> Operation:
    type_, left, amount = s.type("b32"), s.one_of("l", "r") == "l", _amount(s)

    def run(low: Array, high: Array, n: Array) -> Any:
        n = amount(n)
        return high << n | low >> 32 - n if left else high << 32 - n | low >> n

    return single(type_, [type_, type_, "u32"], run)


def _low_bits(count: Array, dtype: np.dtype[Any]) -> Any:
    return ~(~dtype.type(0) << count)


def _extended(field: Array, length: Array, type_: str) -> Any:
    """The low `length` bits, extended with zeros or with the highest of them."""
    dtype = register_dtype(type_)
    mask = _low_bits(length, dtype)
    if type_[0] == "u":
        return field & mask
    sign = mask ^ mask >> 1
    return (field & mask ^ sign) - sign


def _extract(s: Spelling) -> Operation:
    type_ = s.type(*_FIELD_TYPES)
    values, bits = integer_dtype(type_), register_dtype(type_)

    def run(a: Array, start: Array, length: Array) -> Any:
        return _extended((a.view(values) >> (start & 255)).astype(bits), length & 255, type_)

    return single(type_, [type_, "u32", "u32"], run)


def _insert(s: Spelling) -> Operation:
    type_ = s.type("b32", "b64")

    def run(field: Array, base: Array, start: Array, length: Array) -> Any:
        mask = _low_bits(length & 255, base.dtype) << (start & 255)
        return base & ~mask | field << (start & 255) & mask

    return single(type_, [type_, type_, "u32", "u32"], run)


def _extend(s: Spelling) -> Operation:
    type_, amount = s.type("u32", "s32"), _amount(s)
    return single(type_, [type_, "u32"], lambda a, length: _extended(a, amount(length), type_))


def _mask(s: Spelling) -> Operation:
    type_, amount = s.type("b32"), _amount(s)
    return single(type_, ["u32"] * 2, lambda start, n: _low_bits(amount(n), start.dtype) << amount(start))


def _count_ones(a: Array) -> Any:
    return np.bitwise_count(a).astype(np.uint32)


def _bit_length(a: Array) -> Any:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return _count_ones(a)


def _count(s: Spelling) -> Operation:
    type_ = s.type("b32", "b64")
    bits = width(type_)
    return single("u32", [type_], _count_ones if s.mnemonic == "popc" else lambda a: bits - _bit_length(a))


def _find(s: Spelling) -> Operation:
    type_, as_shift = s.type(*_FIELD_TYPES), s.maybe("shiftamt")
    bits, values = width(type_), integer_dtype(type_)

    def run(a: Array) -> Any:
        length = _bit_length(np.where(a.view(values) < 0, ~a, a))
        return np.where(length, bits - length, np.uint32(0xFFFFFFFF)) if as_shift else length - 1

    return single("u32", [type_], run)


def _reverse(s: Spelling) -> Operation:
    type_ = s.type("b32", "b64")
    top = width(type_) - 1
    return single(type_, [type_], lambda a: sum((a >> bit & 1) << top - bit for bit in range(top + 1)))


_PERMUTE_MODES = {  # the selector that each value of c[1:0] stands for
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
_NIBBLES = np.array([0, 4, 8, 12], np.uint32)


def _permuted(a: Array, b: Array, selector: Array) -> Any:
    nibbles = np.asarray(selector)[..., None] >> _NIBBLES
    pool = np.asarray(b.astype(np.uint64) << 32 | a)[..., None]
    chosen = (pool >> (nibbles << 3 & 56)).astype(np.int8, order="C")
    if (signs := nibbles & 8).any():  # the byte's sign, in all its bits
        chosen >>= signs.astype(np.int8)
    return chosen.view(np.uint32)[..., 0]


def _permute(s: Spelling) -> Operation:
    sources = [s.type("b32")] * 3
    if not (mode := s.maybe(*_PERMUTE_MODES)):
        return single("b32", sources, _permuted)
    selectors = np.array(_PERMUTE_MODES[mode], np.uint32)
    return single("b32", sources, lambda a, b, c: _permuted(a, b, selectors[c & 3]))


FAMILIES: Families = {
    **dict.fromkeys(LOGIC, _logic),
    **dict.fromkeys(["not", "cnot"], _not),
    **dict.fromkeys(["shl", "shr"], _shift),
    **dict.fromkeys(["popc", "clz"], _count),
    "mov": _move,
    "lop3": _lop3,
    "shf": _funnel_shift,
    "bfe": _extract,
    "bfi": _insert,
    "szext": _extend,
    "bmsk": _mask,
    "bfind": _find,
    "brev": _reverse,
    "prmt": _permute,
}

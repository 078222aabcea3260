"""PTX ISA, "Comparison and Selection Instructions", with their half-precision forms."""

from __future__ import annotations

from typing import Any

import numpy as np

from bwgen.sim.alu.bits import LOGIC
from bwgen.sim.alu.floats import HALVES
from bwgen.sim.alu.rounding import decoder, encoder, format_of
from bwgen.sim.alu.spelling import (
    BITS,
    INTEGERS,
    Array,
    Families,
    Function,
    Operation,
    Spelling,
    integer_dtype,
    paired,
    register_dtype,
    require,
    single,
)

_WORDS = (*BITS, *INTEGERS, "f32", "f64")
_EQUALITIES: dict[str, Function] = {"eq": np.equal, "ne": np.not_equal}
_ORDERS = _EQUALITIES | {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_UNSIGNED_ORDERS = _ORDERS | {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_FLOAT_ORDERS: dict[str, Function] = _ORDERS | {  # a final u: true of a NaN too
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


def _comparison(s: Spelling, type_: str) -> Function:
    """The test of two elements' bits."""
    if type_ in BITS:
        return _EQUALITIES[s.one_of(*_EQUALITIES)]
    if type_[0] == "u":
        return _UNSIGNED_ORDERS[s.one_of(*_UNSIGNED_ORDERS)]
    if type_[0] == "s":
        order, values = s.one_of(*_ORDERS), integer_dtype(type_)
        test = _ORDERS[order]
        return test if order in _EQUALITIES else lambda a, b: test(a.view(values), b.view(values))
    test, decode = _FLOAT_ORDERS[s.one_of(*_FLOAT_ORDERS)], decoder(format_of(type_), s.maybe("ftz"))
    return lambda a, b: test(decode(a), decode(b))


def _set_predicate(s: Spelling) -> Operation:
    type_ = s.type(*_WORDS, *HALVES)
    test, logic = _comparison(s, type_), LOGIC.get(s.maybe(*LOGIC))
    packed, count = type_.endswith("x2"), s.destinations
    require(count == 2 or (count == 1 and not packed))
    if count == 1 and not logic:
        return Operation((type_, type_), ("pred",), lambda a, b: (test(a, b),))

    def run(a: Array, b: Array, *c: Array) -> tuple[Array, ...]:
        if packed:
            tests = [
                test((a >> shift).astype(np.uint16), (b >> shift).astype(np.uint16)) for shift in (0, 16)
            ]
        else:
            tests = [result := test(a, b), ~result][:count]
        return tuple(logic(result, *c) if logic else result for result in tests)

    return Operation((type_, type_, "pred")[: 3 if logic else 2], ("pred",) * count, run)


def _set(s: Spelling) -> Operation:
    result, type_ = s.type("u16", "s16", "u32", "s32", "f32", *HALVES), s.type(*_WORDS, *HALVES)
    test, logic = _comparison(s, type_), LOGIC.get(s.maybe(*LOGIC))
    packed = type_.endswith("x2")
    require(result in (type_, "u32", "s32") if packed else not result.endswith("x2"))
    false = (np.uint16 if packed else register_dtype(result).type)(0)
    true = ~false if result[0] in "us" else encoder(format_of(result))(np.float32(1))

    def run(a: Array, b: Array, *c: Array) -> Any:
        def element(x: Array, y: Array) -> Any:
            return np.where(logic(test(x, y), *c) if logic else test(x, y), true, false)

        return paired(element, type_)(a, b)

    return single(result, (type_, type_, "pred")[: 3 if logic else 2], run)


def _select(s: Spelling) -> Operation:
    type_ = s.type(*_WORDS)

    def run(a: Array, b: Array, c: Array) -> tuple[Array]:
        return (np.where(c, a, b),)

    return Operation((type_, type_, "pred"), (type_,), run)


def _select_by_sign(s: Spelling) -> Operation:
    type_, sign_type = s.type(*_WORDS), s.type("s32", "f32")
    value: Function = (
        decoder(format_of("f32"), s.maybe("ftz")) if sign_type == "f32" else lambda c: c.view(np.int32)
    )
    return single(type_, [type_, type_, sign_type], lambda a, b, c: np.where(value(c) >= 0, a, b))


FAMILIES: Families = {"setp": _set_predicate, "set": _set, "selp": _select, "slct": _select_by_sign}

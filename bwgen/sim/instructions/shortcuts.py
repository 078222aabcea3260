"""Integer instructions on Python ints, for the values that a whole warp shares.

Most of a GEMM's instructions are loop counters and descriptors, and this is twenty times faster than arrays.
Each function gives exactly what `bwgen.sim.alu` does, or raises `ArithmeticError` to leave a case to it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

from bwgen.sim.values import ALL_LANES

Function = Callable[..., Any]

_INTEGERS = {f"{kind}{bits}" for kind in "bsu" for bits in (16, 32, 64)}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_LOGIC: dict[str, Function] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


@cache
def shortcut(opcode: tuple[str, ...]) -> tuple[Function, bool] | None:
    """The function, and whether it is right for arrays as well."""
    *words, type_name = opcode
    name = ".".join(words)
    if type_name == "pred":
        function = (_LOGIC | {"not": lambda a: a ^ ALL_LANES}).get(name)
        return function and (function, False)
    if type_name not in _INTEGERS:
        return None
    bits = int(type_name[1:])
    mask, sign = (1 << bits) - 1, (type_name[0] == "s") << bits - 1  # a value is (raw ^ sign) - sign
    if function := _wrapping(mask).get(name):
        return function, True
    if words[0] == "setp" and len(words) == 2 and words[1] in _COMPARISONS:
        compare = _COMPARISONS[words[1]]
        return (lambda a, b: ALL_LANES if compare(a ^ sign, b ^ sign) else 0), False
    if words[0] == "cvt" and len(words) == 2 and words[1] in _INTEGERS:
        result = (1 << int(words[1][1:])) - 1
        return (lambda a: (a ^ sign) - sign & result), False
    function = _exact(bits, mask, sign).get(name)
    return function and (function, False)


def _wrapping(mask: int) -> dict[str, Function]:
    return _LOGIC | {
        "add": lambda a, b: a + b & mask,
        "sub": lambda a, b: a - b & mask,
        "mul.lo": lambda a, b: a * b & mask,
        "mad.lo": lambda a, b, c: (a * b & mask) + c & mask,
        "not": lambda a: a ^ mask,
    }


def _exact(bits: int, mask: int, sign: int) -> dict[str, Function]:
    wide = (1 << 2 * bits) - 1

    def product(a: int, b: int) -> int:
        return ((a ^ sign) - sign) * ((b ^ sign) - sign)

    def divide(a: int, b: int) -> tuple[int, int]:
        if (a | b) & sign:
            raise ArithmeticError
        return divmod(a, b)

    return {
        "neg": lambda a: -a & mask,
        "shl": lambda a, b: a << b & mask if b < bits else 0,
        "shr": lambda a, b: (a ^ sign) - sign >> b & mask,
        "min": lambda a, b: a if a ^ sign < b ^ sign else b,
        "max": lambda a, b: a if a ^ sign > b ^ sign else b,
        "mul.hi": lambda a, b: product(a, b) >> bits & mask,
        "mul.wide": lambda a, b: product(a, b) & wide,
        "mad.wide": lambda a, b, c: product(a, b) + c & wide,
        "div": lambda a, b: divide(a, b)[0],
        "rem": lambda a, b: divide(a, b)[1],
    }

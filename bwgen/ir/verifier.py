"""Checks an operation as it is made, so that a mistake is reported from the line that made it.

An operation's annotations say what its fields may be, and a PTX opcode what its operands may be. What relates
several fields is in the operation's own `verify`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin, get_type_hints

from bwgen.errors import ProgramError
from bwgen.ir.values import Address, Reg, Type

_Test = Callable[[Any], bool]
_Accepted = frozenset[object]  # types of registers, and of Python's numbers


def require(condition: object, message: str, fix: str = "") -> None:
    if not condition:
        raise ProgramError(message, code="invalid-operation", fix=fix)


def _named(kind: object) -> str:
    name = kind.__name__ if isinstance(kind, type) else str(kind)
    return f"{'an' if re.match(r'i|f[0-9]', name) else 'a'} {name}"


def described(value: object) -> str:
    if isinstance(value, Reg):
        return _named(value.type)
    if isinstance(value, Address):
        return f"an address in {described(value.base)}"
    return f"({', '.join(map(described, value))})" if isinstance(value, tuple) else repr(value)


def check_fields(op: Any) -> None:
    for name, test in _tests(op.__class__):
        if not test(value := getattr(op, name)):
            problem = "is missing" if value is ... else f"cannot be {described(value)}"
            require(False, f"the `{name}` of {type(op).__name__} {problem}")


@cache
def _tests(kind: Any) -> list[tuple[str, _Test]]:
    hints = get_type_hints(kind, include_extras=True)
    return [(name, _test(hint)) for name, hint in hints.items() if get_origin(hint) is not ClassVar]


def _test(hint: Any) -> _Test:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:  # a register, or an address in one, of some types
        kind, *types = arguments
        return lambda value: type(value) is kind and value.base.type in types
    if origin is Literal:
        return lambda value: type(value) is type(arguments[0]) and value in arguments
    if origin in (Union, UnionType):
        choices = list(map(_test, arguments))
        return lambda value: any(test(value) for test in choices)
    if origin is tuple and arguments[-1] is ...:
        each = _test(arguments[0])
        return lambda value: type(value) is tuple and all(map(each, value))
    if origin is tuple:
        tests = list(map(_test, arguments))
        return lambda value: (
            type(value) is tuple
            and len(value) == len(tests)
            and all(test(part) for test, part in zip(tests, value, strict=True))
        )
    return lambda value: isinstance(value, origin or hint)


_INTEGER, _WIDE = frozenset({Type.I32, int}), frozenset({Type.I64, int})
_FLOAT, _HALF, _PRED = frozenset({Type.F32, float}), frozenset({Type.B16}), frozenset({Type.PRED, bool})
_ACCEPTS: dict[str, _Accepted] = {
    "pred": _PRED,
    "b32": _INTEGER | _FLOAT,
    **dict.fromkeys(("f32", "tf32"), _FLOAT),
    **dict.fromkeys(("s32", "u32", "f16x2", "bf16x2"), _INTEGER),
    **dict.fromkeys(("s64", "u64", "b64", "f32x2"), _WIDE),
    **dict.fromkeys(("b16", "u16", "f16", "e4m3x2", "e5m2x2"), _HALF),
    **dict.fromkeys(("b8", "e2m1x2"), frozenset({Type.B8})),
}
# The result, then the operands. T is the opcode's last type, D its first, P a predicate and I an i32.
_FORMS = {
    name: form
    for form, names in {
        "TT": "mov abs neg not ex2 lg2 rcp sqrt rsqrt tanh sin cos popc",
        "TTT": "add sub mul div rem min max and or xor copysign mapa",
        "TTTT": "fma prmt",
        "TTTTI": "lop3",
        "TTI": "shl shr",
        "TTII": "bfe",
        "PTT": "setp",
        "TTTP": "selp",
        "DT": "cvt",
        "TF": "createpolicy",
    }.items()
    for name in names.split()
}
_HALVES = {"mov.b64": _INTEGER | _FLOAT, "mov.b32": _HALF}


@cache
def _form(opcode: str) -> tuple[_Accepted, ...]:
    name, *suffixes = opcode.split(".")
    types = [suffix for suffix in suffixes if suffix in _ACCEPTS]
    require(name in _FORMS and types, f"there is no instruction `{opcode}`")
    form = _FORMS[name]
    if "wide" in suffixes:
        form = "WTT"
    elif name == "cvt" and types[0].endswith("x2") and types[-1] == "f32":
        form = "DTT"
    letters = {"T": _ACCEPTS[types[-1]], "D": _ACCEPTS[types[0]], "P": _PRED, "I": _INTEGER}
    return tuple((letters | {"F": _FLOAT, "W": _WIDE})[letter] for letter in form)


def check_instruction(opcode: str, results: Sequence[Reg], operands: Sequence[Any]) -> None:
    values = (*results, *operands)
    if opcode in _HALVES and type(operands[0]) is tuple:
        values = (*results, *operands[0])
    kinds: Any = tuple([value.type if value.__class__ is Reg else value.__class__ for value in values])
    for number in _narrow_numbers(opcode, len(results), kinds):
        if not -(1 << 31) <= values[number] < 1 << 32:
            require(False, f"{values[number]} does not fit in the 32 bits of `{opcode}`")


@cache
def _narrow_numbers(opcode: str, results: int, kinds: tuple[Any, ...]) -> list[int]:
    """Checks the kinds of an instruction's values, and says which are whole numbers that get 32 bits."""
    form = _form(opcode)
    if opcode in _HALVES and len(kinds) == 3:  # it unpacks, or packs
        halves = _HALVES[opcode], _HALVES[opcode]
        form = (*halves, form[1]) if results == 2 else (form[0], *halves)
    elif opcode == "mov.b32" and results == 4:
        form = (*[_ACCEPTS["b8"]] * 4, form[1])
    elif opcode == "mov.u32" and kinds[1:] == (str,):  # a special register
        form = (form[0], frozenset({str}))
    require(len(kinds) == len(form), f"`{opcode}` takes {len(form) - 1} operands")
    for kind, accepted in zip(kinds, form, strict=True):
        require(kind in accepted, f"`{opcode}` cannot take {_named(kind)}")
    return [number for number, kind in enumerate(kinds) if kind is int and form[number] is not _WIDE]

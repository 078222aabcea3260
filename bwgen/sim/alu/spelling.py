"""Types, operations, and the reading of an instruction's qualifiers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Function = Callable[..., Any]

BITS = ("b16", "b32", "b64")
SIGNED = ("s16", "s32", "s64")
INTEGERS = ("u16", "u32", "u64", *SIGNED)

_WIDTHS = {
    "pred": 1,
    "bf16": 16,
    "tf32": 32,
    "f16x2": 32,
    "bf16x2": 32,
    "f32x2": 64,
    "u16x2": 32,
    "s16x2": 32,
}
_WIDTHS |= {"e4m3x2": 16, "e5m2x2": 16, "e2m3x2": 16, "e3m2x2": 16, "ue8m0x2": 16, "e2m1x2": 8}
_PLAIN_TYPE = re.compile(r"[bsuf](2|4|8|16|32|64)")


def width(type_: str) -> int:
    return _WIDTHS.get(type_) or int(type_[1:])


def register_dtype(type_: str) -> np.dtype[Any]:
    """What holds the bits of a type. There are no 8-bit registers: a byte is the low half of a uint16."""
    return np.dtype(bool if type_ == "pred" else f"u{max(width(type_), 16) // 8}")


def integer_dtype(type_: str) -> np.dtype[Any]:
    """The dtype in which an integer or bit type has its value."""
    return np.dtype(f"{'i' if type_[0] == 's' else 'u'}{width(type_) // 8}")


@dataclass(frozen=True, slots=True)
class Operation:
    source_types: tuple[str, ...]
    result_types: tuple[str, ...]
    run: Callable[..., tuple[Array, ...]]


def single(result: str, sources: Iterable[str], function: Function) -> Operation:
    return Operation(tuple(sources), (result,), lambda *registers: (function(*registers),))


def paired(function: Function, type_: str) -> Function:
    """Apply a function to both halves of a packed type such as f16x2. Other types pass through."""
    if not type_.endswith("x2"):
        return function
    shift, whole = width(type_) // 2, register_dtype(type_)
    half = np.dtype(f"u{shift // 8}")

    def run(*registers: Array) -> Any:
        low = function(*[register.astype(half) for register in registers])
        high = function(*[(register >> shift).astype(half) for register in registers])
        return high.astype(whole) << shift | low

    return run


def then(first: Function, second: Function) -> Function:
    return lambda *registers: second(first(*registers))


class Unknown(Exception):
    """The spelling is not one of this family's."""


def require(condition: object) -> None:
    if not condition:
        raise Unknown


class Spelling:
    """An instruction whose family takes the qualifiers it understands. One left over makes it unknown."""

    def __init__(self, mnemonic: str, qualifiers: Sequence[str], sources: int, destinations: int) -> None:
        self.mnemonic = mnemonic
        self.sources = sources
        self.destinations = destinations
        self.types = [q for q in qualifiers if q in _WIDTHS or _PLAIN_TYPE.fullmatch(q)]
        self._modifiers = [q for q in qualifiers if q not in self.types]

    def type(self, *allowed: str) -> str:
        """Take the next type."""
        require(self.types and self.types[0] in allowed)
        return self.types.pop(0)

    def maybe(self, *choices: str) -> str:
        """Take one of these modifiers, or give "" if there is none."""
        found = next((modifier for modifier in self._modifiers if modifier in choices), "")
        if found:
            self._modifiers.remove(found)
        return found

    def one_of(self, *choices: str) -> str:
        found = self.maybe(*choices)
        require(found)
        return found

    def finish(self, operation: Operation) -> Operation:
        require(not self.types and not self._modifiers)
        require(len(operation.source_types) == self.sources)
        require(len(operation.result_types) == self.destinations)
        return operation


Families = dict[str, Callable[[Spelling], Operation]]

"""What a register holds.

A value that all lanes share is a Python int, and any other is an array of 32, never changed in place; both
hold raw bits. A predicate is always an int, with one bit for each lane. `Poisoned` wraps any of these.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwgen.sim.faults import Fault
from bwgen.sim.syntax import type_bits
from bwgen.sim.tokens import Real

Array = NDArray[Any]
Value = Any

ALL_LANES = 0xFFFF_FFFF
WORD = 0xFFFF_FFFF
DTYPES: dict[int, Any] = {1: np.bool_, 8: np.uint16, 16: np.uint16, 32: np.uint32, 64: np.uint64, 128: object}
LANE = np.arange(32, dtype=np.uint32)


@lru_cache(maxsize=4096)
def flags_of(mask: int) -> Array:
    return (np.uint32(mask) >> LANE & 1).astype(bool)


@lru_cache(maxsize=4096)
def lanes_of(mask: int) -> tuple[int, ...]:
    return tuple(lane for lane in range(32) if mask >> lane & 1)


@lru_cache(maxsize=4096)
def _mask_of(flags: bytes) -> int:
    return sum(1 << lane for lane, flag in enumerate(flags) if flag)


def mask_of(flags: Array) -> int:
    return _mask_of(flags.tobytes())


def signed(value: int, bits: int = 32) -> int:
    return value - (value >> bits - 1 << bits)


def literal_bits(literal: int | Real, type_name: str) -> int:
    """A literal as an operand of that type."""
    bits = type_bits(type_name) or 64
    if bits == 1:
        return ALL_LANES if literal else 0
    if isinstance(literal, int):
        return literal & (1 << bits) - 1
    if bits == 32 and literal.single is not None:
        return literal.single
    size = min(max(bits // 8, 2), 8)
    with np.errstate(over="ignore"):
        return int(np.array(literal.value, f"f{size}").view(f"u{size}")) & (1 << bits) - 1


@dataclass(frozen=True, slots=True, eq=False)
class Poisoned:
    """A value with bits that nothing has written. `bits` is a value of the same kind, set where they are."""

    value: Value
    bits: Value
    lanes: int
    origin: str

    __array_ufunc__ = None  # so that arithmetic raises TypeError, which sends an instruction the slow way

    def reaching(self, use: str) -> Fault:
        return Fault("uninitialized", f"{use} depends on {self.origin}, which nothing has written")


def poison(value: Value, bits: Value, width: int, origin: str) -> Value:
    """The value, wrapped if any of `bits` is set."""
    lanes = bits if width == 1 else (ALL_LANES if bits else 0) if type(bits) is int else mask_of(bits != 0)
    return Poisoned(value, bits, lanes, origin) if lanes else value


def parts(value: Value) -> tuple[Value, Value]:
    """A value without its wrapper, and its undefined bits."""
    return (value.value, value.bits) if type(value) is Poisoned else (value, 0)


def origin_of(*values: Value) -> str:
    return next((value.origin for value in values if type(value) is Poisoned), "")


def ones(width: int) -> int:
    return ALL_LANES if width == 1 else (1 << width) - 1


def spread(value: Value, width: int) -> Array:
    """An array of 32, whatever the value's form."""
    return np.full(32, value & ones(width), DTYPES[width]) if type(value) is int else value


def blend(mask: int, chosen: Value, other: Value, width: int) -> Value:
    """`chosen` in the lanes of the mask, and `other` elsewhere."""
    if type(chosen) is Poisoned or type(other) is Poisoned:
        value, bits = (blend(mask, a, b, width) for a, b in zip(parts(chosen), parts(other), strict=True))
        return poison(value, bits, width, origin_of(chosen, other))
    if width == 1:
        return chosen & mask | other & ~mask
    if type(chosen) is int and type(other) is int and chosen == other:
        return chosen
    return np.where(flags_of(mask), spread(chosen, width), spread(other, width))


def same(a: Value, b: Value) -> bool:
    return a is b or bool(np.all(parts(a)[0] == parts(b)[0]))


def stack(values: list[Value], dtype: Any) -> tuple[Array, Array | None]:
    """Registers as [registers, 32], and their undefined bits if they have any."""
    rows = np.empty((len(values), 32), dtype)
    limit, undefined = (1 << 8 * rows.itemsize) - 1, None
    for index, value in enumerate(values):
        if type(value) is Poisoned:
            undefined = np.zeros_like(rows) if undefined is None else undefined
            undefined[index] = value.bits & limit if type(value.bits) is int else value.bits
            value = value.value
        rows[index] = value & limit if type(value) is int else value
    return rows, undefined

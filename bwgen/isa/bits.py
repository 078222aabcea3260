"""Bit layouts: one table encodes, decodes, range-checks and explains a descriptor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Bits:
    """Bits `low` to `high`, both included."""

    low: int
    high: int

    @property
    def mask(self) -> int:
        return (1 << (self.high - self.low + 1)) - 1

    def code(self, value: Any) -> int:
        """What the bits hold for a value, or for None where the field was left out."""
        raise NotImplementedError

    def value(self, code: int) -> Any:
        return code


@dataclass(frozen=True)
class Field(Bits):
    """A number, stored in multiples of `unit`."""

    unit: int = 1
    default: int | None = None

    def code(self, value: int | None) -> int:
        number = self.default if value is None else value
        if number is None or number % self.unit or not 0 <= number // self.unit <= self.mask:
            raise ValueError(f"{number} is not a multiple of {self.unit} up to {self.mask * self.unit}")
        return number // self.unit

    def value(self, code: int) -> int:
        return code * self.unit


@dataclass(frozen=True)
class Fixed(Bits):
    """A constant. It decodes to whatever the bits hold, for the reader to judge."""

    constant: int

    def code(self, value: None) -> int:
        return self.constant


@dataclass(frozen=True)
class Choice(Bits):
    """One of a few values. A code that names none of them decodes to None."""

    codes: Mapping[Any, int]

    def code(self, value: Any) -> int:
        if value not in self.codes:
            raise ValueError(f"{value} is not one of {list(self.codes)}")
        return self.codes[value]

    def value(self, code: int) -> Any:
        return next((value for value, known in self.codes.items() if known == code), None)


@dataclass(frozen=True, slots=True)
class Entry:
    """One field of one descriptor."""

    name: str
    low: int
    high: int
    code: int
    value: Any


class BitLayout:
    def __init__(self, width: int, /, **fields: Bits) -> None:
        self.width = width
        self.fields = fields

    @property
    def reserved(self) -> int:
        """The bits that belong to no field."""
        return (1 << self.width) - 1 - sum(bits.mask << bits.low for bits in self.fields.values())

    def encode(self, **values: Any) -> int:
        if unknown := values.keys() - self.fields.keys():
            raise ValueError(f"no such fields: {sorted(unknown)}")
        return sum(bits.code(values.get(name)) << bits.low for name, bits in self.fields.items())

    def decode(self, word: int) -> dict[str, Any]:
        return {entry.name: entry.value for entry in self.explain(word)}

    def explain(self, word: int) -> list[Entry]:
        coded = ((name, bits, word >> bits.low & bits.mask) for name, bits in self.fields.items())
        return [Entry(name, bits.low, bits.high, code, bits.value(code)) for name, bits, code in coded]

"""Registers and addresses. Arithmetic on a register emits the instruction, and on Python numbers nothing."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bwgen.ir.builder import Builder


class Type(Enum):
    PRED = "pred"
    B16 = "b16"
    I32 = "s32"
    F32 = "f32"
    I64 = "s64"
    B128 = "b128"

    @property
    def storage(self) -> str:
        """Registers are declared as plain bits, so reading an f32 as an integer takes no instruction."""
        return "pred" if self is Type.PRED else "b" + self.value[1:]


class Reg:
    """A register. Unless it is `mutable`, it keeps one value for as long as it is in scope.

    `//`, `%` and `>>` are for numbers that are not negative. `==` is identity; `equals` compares on the GPU.
    """

    __slots__ = ("base", "builder", "mutable", "name", "offset", "type")

    def __init__(self, builder: Builder, type: Type, name: str = "", mutable: bool = False) -> None:
        self.builder = builder
        self.type = type
        self.name = name
        self.mutable = mutable
        self.base, self.offset = self, 0  # the value is base + offset, which an address takes for free

    def __repr__(self) -> str:
        return f"%{self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no value in the compiler: branch with Builder.when")

    def __add__(self, other: Value) -> Reg:
        return self.builder.add(self, other)

    def __sub__(self, other: Value) -> Reg:
        return self.builder.binary("sub", self, other) if isinstance(other, Reg) else self + -other

    def __rsub__(self, other: Value) -> Reg:
        return self.builder.binary("sub", other, self)

    def __mul__(self, other: Value) -> Reg:
        return self.builder.multiply(self, other)

    def __floordiv__(self, other: Int) -> Reg:
        if isinstance(other, int) and other.bit_count() == 1:
            return self >> other.bit_length() - 1
        return self.builder.compute("div.u32", Type.I32, self, other)

    def __rfloordiv__(self, other: int) -> Reg:
        return self.builder.compute("div.u32", Type.I32, other, self)

    def __mod__(self, other: Int) -> Int:
        if isinstance(other, int) and other.bit_count() == 1:
            return self & other - 1 if other > 1 else 0
        return self - self // other * other

    def __rmod__(self, other: int) -> Int:
        return other - other // self * self

    def __lshift__(self, other: Int) -> Reg:
        return self if other == 0 else self.builder.bitwise("shl", self, other)

    def __rlshift__(self, other: int) -> Reg:
        return self.builder.compute("shl.b32", Type.I32, other, self)

    def __rshift__(self, other: Int) -> Reg:
        return self if other == 0 else self.builder.bitwise("shr", self, other)

    def __rrshift__(self, other: int) -> Reg:
        return self.builder.compute("shr.b32", Type.I32, other, self)

    def __and__(self, other: Int) -> Reg:
        return self.builder.bitwise("and", self, other)

    def __or__(self, other: Int) -> Reg:
        return self if other in (0, self) else self.builder.bitwise("or", self, other)

    def __xor__(self, other: Int) -> Reg:
        return self if other == 0 else self.builder.bitwise("xor", self, other)

    def __lt__(self, other: Value) -> Reg:
        return self.builder.compare("lt", self, other)

    def __le__(self, other: Value) -> Reg:
        return self.builder.compare("le", self, other)

    def __gt__(self, other: Value) -> Reg:
        return self.builder.compare("gt", self, other)

    def __ge__(self, other: Value) -> Reg:
        return self.builder.compare("ge", self, other)

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__


Int = Reg | int
Value = Reg | int | float
Condition = Reg | bool


def split(value: Int) -> tuple[Int, int]:
    """The part that is known only on the GPU, and the constant that is added to it."""
    return (value.base, value.offset) if isinstance(value, Reg) else (0, value)


@dataclass(frozen=True, slots=True)
class Address:
    base: Reg
    offset: int


def at(address: Int) -> Address:
    assert isinstance(address, Reg), "every address starts from a register"
    return Address(address.base, address.offset)

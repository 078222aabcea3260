"""Registers and addresses. Arithmetic on a register emits the instruction, and on Python numbers nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from operator import add, and_, floordiv, lshift, mod, mul, or_, rshift, sub, truediv, xor
from typing import Any, Protocol

from bwgen.errors import ProgramError
from bwgen.ir.launch import Formula


class Type(Enum):
    PRED = "pred"
    B8 = "b8"
    B16 = "b16"
    I32 = "s32"
    F32 = "f32"
    I64 = "s64"
    B128 = "b128"

    @cached_property
    def storage(self) -> str:
        """Registers are declared as plain bits, so reading an f32 as an integer takes no instruction."""
        return "pred" if self is Type.PRED else "b" + self.value[1:]

    def __str__(self) -> str:
        return {"pred": "condition", "s32": "i32", "s64": "i64"}.get(self.value, self.value)

    __hash__ = object.__hash__  # Enum's own is written in Python, and types are in every key of the builder


class Arithmetic(Protocol):
    """What a register's operators ask of its builder."""

    def apply(self, symbol: str, left: Value, right: Value) -> Any: ...

    def unary(self, name: str, value: Reg) -> Reg: ...

    def inverse(self, value: Reg) -> Reg: ...

    def assign(self, variable: Reg, value: Value) -> None: ...

    def is_looping_since(self, scope: Scope) -> bool: ...


@dataclass(eq=False, slots=True)
class Scope:
    """A body of operations. Its registers hold a value only while it is `open`."""

    name: str
    parent: Scope | None
    one_thread: bool = False
    body: list[Any] = field(default_factory=list)
    open: bool = True
    repeats: bool = False
    closing: list[Callable[[], None]] = field(default_factory=list)  # these emit its last operations
    counter: tuple[Reg, Int] | None = None  # of a counted loop, and its first value


def _operator(symbol: str, reflected: bool = False) -> Callable[[Reg, Any], Reg]:
    def method(self: Reg, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return self.builder.apply(symbol, *((other, self) if reflected else (self, other)))

    return method


def in_place(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`x += y` sets a variable. For anything else Python just rebinds the name, which no later lap sees."""

    def method(self: Any, other: Any) -> Any:
        register = self if isinstance(self, Reg) else self.registers[0]
        if register.mutable:
            self.set(operation(self, other))
            return self
        if register.builder.is_looping_since(register.scope):
            raise ProgramError(
                "this value is older than the loop and no variable, so the next lap would not see it change",
                code="out-of-scope",
                fix="make it with `tile.variable`; or, if it is not to be carried, write `y = x + ...`",
            )
        return operation(self, other)

    return method


class Reg:
    """A number or a condition in a register. Unless it is `mutable`, it keeps one value in all its scope.

    `//`, `%` and `>>` are for integers that are not negative.
    """

    __slots__ = ("base", "builder", "mutable", "name", "offset", "scope", "type")

    def __init__(
        self, builder: Arithmetic, scope: Scope, type: Type, name: str = "", mutable: bool = False
    ) -> None:
        self.builder = builder
        self.scope = scope
        self.type = type
        self.name = name
        self.mutable = mutable
        self.base, self.offset = self, 0  # the value is base + offset, which an address takes for free

    def __repr__(self) -> str:
        return f"%{self.name}"

    def __bool__(self) -> bool:
        raise ProgramError(
            "this value is known only on the GPU, so Python cannot branch on it",
            code="gpu-value",
            fix="branch with `with tile.when(...)`, choose with `tile.where`, and join conditions by & | ~",
        )

    def __index__(self) -> int:
        raise ProgramError(
            "this value is known only on the GPU, so Python cannot count with it",
            code="gpu-value",
            fix="loop with `tile.loop`",
        )

    def set(self, value: Value) -> None:
        """Gives a variable a new value."""
        self.builder.assign(self, value)

    def __abs__(self) -> Reg:
        return self.builder.unary("abs", self)

    def __neg__(self) -> Reg:
        return self.builder.unary("neg", self)

    def __invert__(self) -> Reg:
        return self.builder.inverse(self)

    __hash__ = object.__hash__
    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __xor__ = __rxor__ = _operator("^")
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", reflected=True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", reflected=True)
    __iadd__, __isub__, __imul__, __itruediv__ = map(in_place, (add, sub, mul, truediv))
    __ifloordiv__, __imod__, __ilshift__, __irshift__ = map(in_place, (floordiv, mod, lshift, rshift))
    __iand__, __ior__, __ixor__ = map(in_place, (and_, or_, xor))
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__ = _operator("==")  # type: ignore[assignment]
    __ne__ = _operator("!=")  # type: ignore[assignment]


Int = Reg | int
Value = Reg | int | float
Condition = Reg | bool
_OPERANDS = (Reg, int, float, Formula)


def split(value: Int) -> tuple[Int, int]:
    """The part that is known only on the GPU, and the constant that is added to it."""
    return (value.base, value.offset) if isinstance(value, Reg) else (0, value)


def is_number(value: object, number: int) -> bool:
    """Whether the compiler knows that a value is this number."""
    return isinstance(value, int) and value == number


@dataclass(frozen=True, slots=True, eq=False)
class Address:
    base: Reg
    offset: int


def at(address: Int) -> Address:
    assert isinstance(address, Reg), "every address starts from a register"
    return Address(address.base, address.offset)

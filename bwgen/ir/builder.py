"""Arithmetic and memory accesses as operations.

Constants fold, and asking twice for one value gives one register, so each part of a kernel works out what it
needs without knowing what the others have.
"""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any, Literal, TypeVar

from bwgen.errors import ProgramError
from bwgen.ir import ops
from bwgen.ir.emitter import Emitter
from bwgen.ir.launch import Formula
from bwgen.ir.values import Condition, Int, Reg, Type, Value, at, is_number
from bwgen.ir.verifier import described, require
from bwgen.isa.bits import BitLayout

T = TypeVar("T")
_LITERALS = {bool: Type.PRED, int: Type.I32, float: Type.F32}
_RELATIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_BITWISE = {"&": "and", "|": "or", "^": "xor", "<<": "shl", ">>": "shr"}
_FOR_FLOATS = {"+": "add.rn", "-": "sub.rn", "*": "mul.rn"}  # without .rn, ptxas may fuse them
_FOR_FLOATS["/"] = "div.full"  # div.rn calls a subroutine, around which ptxas serialises every wgmma
_INTEGRAL = ("+", "-", "*", "//", "%")
_FAR = 1 << 30  # no constant this large is left to an address


def type_of(*values: Value) -> Type:
    for value in values:
        if isinstance(value, Reg):
            return value.type
    require(all(type(value) in _LITERALS for value in values), f"{values[0]!r} is no number")
    return Type.F32 if any(isinstance(value, float) for value in values) else _LITERALS[type(values[0])]


def as_type(type: Type, value: Value) -> Value:
    """A whole number in Python may stand for a float. Nothing else changes its type unasked."""
    if isinstance(value, Reg):
        if value.type is type:
            return value
    elif type is Type.F32 and isinstance(value, int | float):
        return float(value)
    elif isinstance(value, int) and (type is Type.PRED) == isinstance(value, bool):
        return value
    raise ProgramError(
        f"{described(value)} is used with a value of type {type}",
        code="mixed-types",
        fix="convert one of them with `tile.cast`",
    )


class Builder(Emitter):
    # Registers

    def variable(self, name: str, initial: Value | None = None, type: Type | None = None) -> Reg:
        type = type or type_of(0 if initial is None else initial)
        variable = self.register(type, name, mutable=True)
        if initial is not None:
            self.assign(variable, initial)
        return variable

    def assign(self, variable: Reg, value: Value) -> None:
        require(variable.mutable, "only a variable can be set", "make it with `tile.variable`")
        value = self.integer(value) if isinstance(value, Formula) else value
        self.update(variable, f"mov.{variable.type.storage}", as_type(variable.type, value))

    def held(self, value: Value) -> Reg:
        """The value as it is now, in a register."""
        if isinstance(value, Reg) and not value.mutable:
            return value
        return self.compute(f"mov.{type_of(value).storage}", type_of(value), value)

    def anchor(self, name: str, base: Reg, offset: int) -> Reg:
        """`base + offset` under a name, which the addresses that follow from it keep."""
        anchor = self.register(base.type, name)
        if offset:
            self.update(anchor, "add.s32", base, offset)
        else:
            self.update(anchor, "mov.b32", base)
        return anchor

    def special(self, name: str) -> Reg:
        return self.named("my_" + name.replace(".", "_"), self.compute("mov.u32", Type.I32, f"%{name}"))

    def descriptor(self, name: str, title: str, layout: BitLayout, **fields: object) -> Reg:
        def make() -> Reg:
            result = self.register(Type.I64 if layout.width == 64 else Type.I32, name)
            entries = tuple(layout.explain(layout.encode(**fields)))
            self.emit(ops.Descriptor((result,), title, 64 if layout.width == 64 else 32, entries))
            return result

        return self.once((name, layout, *fields.items()), make)

    # Arithmetic

    def compute(self, opcode: str, type: Type, *operands: Value | str | tuple[Value, ...]) -> Reg:
        # A float is keyed by its text, since 0.0 == -0.0.
        key = (opcode, type, *[repr(x) if x.__class__ is float else x for x in operands])
        result: Reg | None = self.recalled(key)
        if result is None:
            op = ops.Compute(opcode, (result := self.register(type),), operands)
            self.emit(op)
            if True not in [register.mutable for register in op.reads]:
                self.remember(key, result)
        return result

    def halves(self, value: Reg, words: Type = Type.I32) -> tuple[Reg, ...]:
        def make() -> tuple[Reg, ...]:
            results = self.registers(2, words if value.type is Type.I64 else Type.B16)
            if not value.mutable:
                self.remember(("whole", *results), value)
            self.emit(ops.Compute(f"mov.{value.type.storage}", results, (value,)))
            return results

        return make() if value.mutable else self.once(("halves", value), make)

    def bytes_of(self, word: Reg) -> tuple[Reg, ...]:
        def make() -> tuple[Reg, ...]:
            self.emit(ops.Compute("mov.b32", results := self.registers(4, Type.B8), (word,)))
            return results

        return make() if word.mutable else self.once(("bytes", word), make)

    def binary(self, name: str, left: Value, right: Value) -> Reg:
        type = type_of(left, right)
        return self.compute(f"{name}.{type.value}", type, as_type(type, left), as_type(type, right))

    def apply(self, symbol: str, left: Any, right: Any) -> Value:
        """An operator of Python, with a register on at least one side."""
        if left.__class__ is Reg and right.__class__ is int and left.type is Type.I32 and symbol in _INTEGRAL:
            return self._integral(symbol, left, right)  # most of a kernel's arithmetic, which needs no checks
        left, right = self.integer(left), self.integer(right)
        type = type_of(left, right)
        if symbol in _BITWISE:
            return self._bitwise(symbol, left, right)
        left, right = as_type(type, left), as_type(type, right)
        if symbol in _RELATIONS:
            relation = "neu" if symbol == "!=" and type is Type.F32 else _RELATIONS[symbol]
            require(type is not Type.PRED, "conditions cannot be compared", "use `^`")
            return self.compute(f"setp.{relation}.{type.value}", Type.PRED, left, right)
        if type is Type.F32 and symbol in _FOR_FLOATS:
            return self.compute(f"{_FOR_FLOATS[symbol]}.f32", type, left, right)
        if type in (Type.I32, Type.I64) and symbol in _INTEGRAL:
            return self._integral(symbol, left, right)
        raise ProgramError(f"`{symbol}` does not take a value of type {type}", code="mixed-types")

    def _integral(self, symbol: str, left: Any, right: Any) -> Int:
        if symbol == "+":
            return self._add(left, right)
        if symbol == "-":
            return self.binary("sub", left, right) if isinstance(right, Reg) else self._add(left, -right)
        is_power = isinstance(right, int) and right > 0 and right.bit_count() == 1
        result: Int
        if symbol == "*" and isinstance(right, int) and left.offset and abs(left.offset * right) < _FAR:
            result = left.base * right + left.offset * right
        elif symbol == "*":
            result = left << right.bit_length() - 1 if is_power else self.binary("mul.lo", left, right)
        elif isinstance(right, int) and right <= 0:
            raise ProgramError(f"a divisor is positive, and this is {right}", code="invalid-operation")
        elif symbol == "//":
            result = (
                left >> right.bit_length() - 1 if is_power else self.compute("div.u32", Type.I32, left, right)
            )
        elif is_power:
            result = left & right - 1 if right > 1 else 0
        else:
            result = left - left // right * right
        return result

    def _add(self, left: Reg, right: Int) -> Reg:
        if isinstance(right, Reg):
            return self._add(self.binary("add", left.base, right.base), left.offset + right.offset)
        if left.offset + right == 0:
            return left.base
        if abs(left.offset + right) >= _FAR:
            return self.binary("add", left, right)
        total = self.binary("add", left.base, left.offset + right)
        if not left.mutable:
            total.base, total.offset = left.base, left.offset + right
        return total

    def _bitwise(self, symbol: str, left: Value, right: Value) -> Value:
        type = type_of(left)
        require(Type.F32 not in (type, type_of(right)), f"`{symbol}` takes integers, and not an f32")
        if type is Type.PRED and symbol in "&|":
            joined = self.all if symbol == "&" else self.any
            if isinstance(right, bool):
                return joined(left, right)  # type: ignore[arg-type]
        elif (is_number(right, 0) and symbol != "&") or (right is left and symbol == "|"):
            return left
        return self.compute(f"{_BITWISE[symbol]}.{type.storage}", type, left, right)

    def unary(self, name: str, value: Reg) -> Reg:
        require(value.type is not Type.PRED, f"`{name}` takes a number, and not a condition")
        return self.compute(f"{name}.{value.type.value}", value.type, value)

    def inverse(self, value: Reg) -> Reg:
        require(value.type is not Type.F32, "`~` takes a condition or an integer, and not an f32")
        return self.compute(f"not.{value.type.storage}", value.type, value)

    def scaled(self, value: Int, factor: Int) -> Int:
        """The product, which is no register if either number is 0."""
        return 0 if is_number(value, 0) or is_number(factor, 0) else value * factor

    def widen(self, value: Int, factor: Int = 1) -> Int:
        """`value * factor` in 64 bits."""
        if isinstance(value, int):
            return self.scaled(value, factor)
        if isinstance(factor, int):
            return self.compute("mul.wide.s32", Type.I64, value.base, factor) + value.offset * factor
        return self.compute("cvt.s64.s32", Type.I64, value) * factor

    def fma(self, a: Value, b: Value, c: Value) -> Reg:
        return self.compute("fma.rn.f32", Type.F32, *(as_type(Type.F32, x) for x in (a, b, c)))

    def within(self, index: Int, size: Int) -> Condition:
        """Whether `0 <= index < size`."""
        if isinstance(index, int) and isinstance(size, int):
            return 0 <= index < size
        return self.compute("setp.lt.u32", Type.PRED, index, size)

    def all(self, *conditions: Condition) -> Condition:
        if any(condition is False for condition in conditions):
            return False
        unknown = list(dict.fromkeys(c for c in conditions if isinstance(c, Reg)))
        return reduce(operator.and_, unknown) if unknown else True

    def any(self, *conditions: Condition) -> Condition:
        if any(condition is True for condition in conditions):
            return True
        unknown = [condition for condition in conditions if isinstance(condition, Reg)]
        return reduce(operator.or_, unknown) if unknown else False

    def negation(self, condition: Condition) -> Condition:
        return self.inverse(condition) if isinstance(condition, Reg) else not condition

    def select(self, condition: Condition, yes: T, no: T) -> T | Reg:
        if isinstance(condition, bool):
            return yes if condition else no
        assert isinstance(yes, Value) and isinstance(no, Value)
        if isinstance(yes, int) and is_number(no, yes):
            return yes
        type = type_of(yes, no)
        first, second = as_type(type, yes), as_type(type, no)
        if type is Type.PRED:  # which selp does not take
            return self.held(condition & first | ~condition & second)
        return self.compute(f"selp.{type.storage}", type, first, second, condition)

    # Warps and memory

    def sync_warp(self) -> None:
        if not self.scope.one_thread:
            self.emit(ops.SyncWarp())

    def needs_warp(self, what: str) -> None:
        fix = "move it out of `with tile.elected()`"
        require(not self.scope.one_thread, f"{what} takes a whole warp, and only one thread is here", fix)

    def shuffle(self, mode: Literal["idx", "up", "bfly"], value: Value, lane: Int) -> Reg:
        self.needs_warp("a shuffle")
        result = self.register(type_of(value))
        self.emit(ops.Shuffle((result,), mode, value, lane))
        return result

    def extreme_of_warp(self, name: Literal["min", "max"], value: Reg) -> Reg:
        self.needs_warp("a reduction over lanes")
        self.emit(ops.ReduceLanes((result := self.register(Type.I32),), name, value))
        return result

    def load(
        self,
        space: ops.Space,
        address: Int,
        size: int = 4,
        *,
        guard: Condition = True,
        type: Type = Type.I32,
        cache: ops.Cache = "",
    ) -> tuple[Reg, ...]:
        """`size` bytes as 32-bit words; fewer than four are extended with zeros."""
        results = self.registers(max(size // 4, 1), type)
        self.emit(ops.Load(results, space, at(address), _bits(size), self.guard(guard), cache))
        return results

    def store(
        self,
        space: ops.Space,
        address: Int,
        *words: Value,
        size: int = 4,
        guard: Condition = True,
        cache: ops.Cache = "",
    ) -> None:
        """Words, or the low `size` bytes of one."""
        self.emit(ops.Store(space, at(address), words, _bits(size), self.guard(guard), cache))

    def guard(self, condition: Condition) -> Condition:
        return self.held(False) if condition is False else condition


def _bits(size: int) -> Any:
    return min(size * 8, 32)

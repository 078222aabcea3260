"""Makes operations. `with` is control flow on the GPU; `for` and `if` run in the compiler.

Constants fold, and asking twice for one value gives one register, so each step of a kernel works out what it
needs without knowing what the others have.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, Literal, TypeVar

from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, Type, Value, at
from bwgen.isa.bits import BitLayout

T = TypeVar("T")


def type_of(*values: Value) -> Type:
    for value in values:
        if isinstance(value, Reg):
            return value.type
    return {bool: Type.PRED, int: Type.I32, float: Type.F32}[type(values[0])]


class Builder:
    def __init__(self) -> None:
        self.body: list[ops.Op] = []
        self.one_thread = False  # inside `elected`
        self._known: dict[Hashable, Any] = {}
        self._labels: Counter[str] = Counter()
        self._section = ""

    def emit(self, op: ops.Op) -> None:
        self.body.append(op)

    def comment(self, text: str) -> None:
        self.emit(ops.Comment(text))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for this key on every path to here, or else what it gives now."""
        if key not in self._known:
            self._known[key] = make()
        result: T = self._known[key]
        return result

    # Registers

    def register(self, type: Type, name: str = "") -> Reg:
        return Reg(self, type, name)

    def registers(self, count: int, type: Type) -> tuple[Reg, ...]:
        return tuple(Reg(self, type) for _ in range(count))

    def variable(self, name: str, initial: Value | None = None, type: Type | None = None) -> Reg:
        variable = Reg(self, type or type_of(0 if initial is None else initial), name, mutable=True)
        if initial is not None:
            self.assign(variable, initial)
        return variable

    def assign(self, variable: Reg, value: Value) -> None:
        self.update(variable, f"mov.{variable.type.storage}", value)

    def update(self, variable: Reg, opcode: str, *operands: Value) -> None:
        self.emit(ops.Compute(opcode, (variable,), operands))

    def named(self, name: str, value: T) -> T:
        if isinstance(value, Reg) and not value.name:
            value.name = name
        return value

    def held(self, value: Value) -> Reg:
        """The value as it is now, in a register."""
        if isinstance(value, Reg) and not value.mutable:
            return value
        return self.compute(f"mov.{type_of(value).storage}", type_of(value), value)

    def special(self, name: str) -> Reg:
        return self.named("my_" + name.replace(".", "_"), self.compute("mov.u32", Type.I32, f"%{name}"))

    def descriptor(self, name: str, title: str, layout: BitLayout, **fields: object) -> Reg:
        def make() -> Reg:
            result = self.register(Type.I64 if layout.width == 64 else Type.I32, name)
            entries = tuple(layout.explain(layout.encode(**fields)))
            self.emit(ops.Descriptor((result,), title, layout.width, entries))
            return result

        return self.once((name, layout, *fields.items()), make)

    # Arithmetic

    def compute(self, opcode: str, type: Type, *operands: Value | str | tuple[Value, ...]) -> Reg:
        # A float is keyed by its text, since 0.0 == -0.0.
        key = (opcode, type, *(repr(x) if isinstance(x, float) else x for x in operands))
        result: Reg | None = self._known.get(key)
        if result is None:
            result = Reg(self, type)
            op = ops.Compute(opcode, (result,), operands)
            self.emit(op)
            if not any(register.mutable for register in op.reads):
                self._known[key] = result
        return result

    def halves(self, value: Reg) -> tuple[Reg, ...]:
        def make() -> tuple[Reg, ...]:
            results = self.registers(2, Type.I32 if value.type is Type.I64 else Type.B16)
            self.emit(ops.Compute(f"mov.{value.type.storage}", results, (value,)))
            return results

        return make() if value.mutable else self.once(("halves", value), make)

    def binary(self, name: str, left: Value, right: Value) -> Reg:
        type = type_of(left, right)
        if type is Type.F32:
            left, right = (x if isinstance(x, Reg) else float(x) for x in (left, right))
            name += (
                ".rn" if name in ("add", "sub", "mul") else ""
            )  # or ptxas may fuse them, and change the bits
        return self.compute(f"{name}.{type.value}", type, left, right)

    def add(self, left: Reg, right: Value) -> Reg:
        if left.type is Type.F32:
            return self.binary("add", left, right)
        assert not isinstance(right, float)
        if isinstance(right, Reg):
            return self.binary("add", left.base, right.base) + (left.offset + right.offset)
        if left.offset + right == 0:
            return left.base
        if abs(left.offset + right) >= 1 << 30:
            return self.binary("add", left, right)
        total = self.binary("add", left.base, left.offset + right)
        if not left.mutable:
            total.base, total.offset = left.base, left.offset + right
        return total

    def multiply(self, left: Reg, right: Value) -> Reg:
        if left.type is Type.F32:
            return self.binary("mul", left, right)
        if isinstance(right, int) and left.offset and abs(left.offset * right) < 1 << 30:
            return left.base * right + left.offset * right
        if isinstance(right, int) and right > 0 and right.bit_count() == 1:
            return left << right.bit_length() - 1
        return self.binary("mul.lo", left, right)

    def scaled(self, value: Int, factor: Int) -> Int:
        """The product, which is no register if either number is 0."""
        return 0 if value == 0 or factor == 0 else value * factor

    def widen(self, value: Int, factor: Int = 1) -> Int:
        """`value * factor` in 64 bits."""
        if isinstance(value, int):
            return self.scaled(value, factor)
        if isinstance(factor, int):
            return self.compute("mul.wide.s32", Type.I64, value.base, factor) + value.offset * factor
        return self.compute("cvt.s64.s32", Type.I64, value) * factor

    def bitwise(self, name: str, left: Reg, right: Int) -> Reg:
        type = Type.I32 if left.type is Type.F32 else left.type
        return self.compute(f"{name}.{type.storage}", type, left, right)

    def fma(self, a: Value, b: Value, c: Value) -> Reg:
        return self.compute("fma.rn.f32", Type.F32, a, b, c)

    def least(self, a: Int, b: Int) -> Int:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.binary("min", a, b)

    def most(self, a: Int, b: Int) -> Int:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.binary("max", a, b)

    def compare(self, relation: str, left: Value, right: Value) -> Reg:
        type = type_of(left, right)
        return self.compute(f"setp.{relation}.{type.value}", Type.PRED, left, right)

    def equals(self, a: Int, b: Int) -> Condition:
        return self.compare("eq", a, b) if isinstance(a, Reg) or isinstance(b, Reg) else a == b

    def within(self, index: Int, size: Int) -> Condition:
        """Whether `0 <= index < size`."""
        if isinstance(index, int) and isinstance(size, int):
            return 0 <= index < size
        return self.compute("setp.lt.u32", Type.PRED, index, size)

    def all(self, *conditions: Condition) -> Condition:
        if any(condition is False for condition in conditions):
            return False
        unknown = list(dict.fromkeys(c for c in conditions if isinstance(c, Reg)))
        return reduce(Reg.__and__, unknown) if unknown else True

    def any(self, *conditions: Condition) -> Condition:
        if any(condition is True for condition in conditions):
            return True
        unknown = [condition for condition in conditions if isinstance(condition, Reg)]
        return reduce(Reg.__or__, unknown) if unknown else False

    def negation(self, condition: Condition) -> Condition:
        return self.compute("not.pred", Type.PRED, condition) if isinstance(condition, Reg) else not condition

    def select(self, condition: Condition, yes: T, no: T) -> T | Reg:
        if isinstance(condition, bool):
            return yes if condition else no
        assert isinstance(yes, Value) and isinstance(no, Value)
        if isinstance(yes, int) and yes == no:
            return yes
        type = type_of(yes, no)
        return self.compute(f"selp.{type.storage}", type, yes, no, condition)

    def shuffle(self, mode: Literal["idx", "up", "bfly"], value: Value, lane: Int) -> Reg:
        result = self.register(type_of(value))
        self.emit(ops.Shuffle((result,), mode, value, lane))
        return result

    def load(
        self,
        space: ops.Space,
        address: Int,
        size: int = 4,
        *,
        guard: Condition = True,
        type: Type = Type.I32,
        cache: str = "",
    ) -> tuple[Reg, ...]:
        """`size` bytes as 32-bit words; fewer than four are extended with zeros."""
        results = self.registers(max(size // 4, 1), type)
        self.emit(ops.Load(results, space, at(address), min(size * 8, 32), self._guard(guard), cache))
        return results

    def store(
        self,
        space: ops.Space,
        address: Int,
        *words: Value,
        size: int = 4,
        guard: Condition = True,
        cache: str = "",
    ) -> None:
        """Words, or the low `size` bytes of one."""
        self.emit(ops.Store(space, at(address), words, min(size * 8, 32), self._guard(guard), cache))

    def _guard(self, condition: Condition) -> Condition:
        return self.held(False) if condition is False else condition

    # Control flow

    def _label(self, name: str) -> str:
        label = f"{self._section}_{name}" if self._section else name
        self._labels[label] += 1
        return label if self._labels[label] == 1 else f"{label}_{self._labels[label]}"

    @contextmanager
    def _nested(self) -> Iterator[list[ops.Op]]:
        outer, known = self.body, self._known
        self.body, self._known = [], dict(known)
        yield self.body
        self.body, self._known = outer, known

    @contextmanager
    def section(self, name: str, title: str) -> Iterator[None]:
        """A heading, whose name starts the labels under it."""
        self.emit(ops.Heading(title))
        self._section = name
        yield
        self._section = ""

    @contextmanager
    def block(self, name: str) -> Iterator[str]:
        """Yields the label that `leave` takes."""
        label = self._label(name)
        with self._nested() as body:
            yield label
        self.emit(ops.Block(label, body))

    @contextmanager
    def when(self, condition: Condition, name: str) -> Iterator[None]:
        if condition is True:
            yield
            return
        with self._nested() as body:
            yield
        if isinstance(condition, Reg):
            self.emit(ops.When(self._label(name), condition, body))

    @contextmanager
    def elected(self) -> Iterator[None]:
        """One thread of the warp, and always the same one."""
        outer, chosen = self.one_thread, self.register(Type.PRED)
        if not outer:
            self.emit(ops.Elect((chosen,)))
        self.one_thread = True
        with self.when(outer or chosen, "elected"):
            yield
        self.one_thread = outer

    def sync_warp(self) -> None:
        if not self.one_thread:
            self.emit(ops.SyncWarp())

    @contextmanager
    def loop(self, name: str, until: Condition = False, unroll: bool = False) -> Iterator[str]:
        """Repeats until the body makes `until` true, or else until it leaves by the label yielded."""
        label = self._label(name)
        with self._nested() as body:
            yield label
        self.emit(ops.Loop(label, body, until, unroll))

    def leave(self, label: str, condition: Condition) -> None:
        if condition is not False:
            self.emit(ops.Leave(label, condition))

    @contextmanager
    def count(self, name: str, start: Int, stop: Int, step: Int = 1) -> Iterator[Int]:
        """Like `for name in range(start, stop, step)`, for a range that is not empty."""
        if (
            isinstance(start, int)
            and isinstance(stop, int)
            and isinstance(step, int)
            and start + step >= stop
        ):
            yield start
            return
        counter, done = self.register(Type.I32, name), self.register(Type.PRED)
        self.assign(counter, start)
        with self.loop(name, until=done):
            yield counter
            self.update(counter, "add.s32", counter, step)
            self.update(done, "setp.ge.s32", counter, stop)

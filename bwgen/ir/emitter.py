"""Collects operations. `with` is control flow on the GPU; `for` and `if` run in the compiler."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from typing import Any, TypeVar

from bwgen.errors import ProgramError
from bwgen.ir import launch, ops
from bwgen.ir.launch import Formula, Parameter, Term
from bwgen.ir.values import Condition, Int, Reg, Scope, Type, Value
from bwgen.ir.verifier import require
from bwgen.isa.targets import Target

T = TypeVar("T")
Argument = launch.Integer | launch.Pointer | launch.Scalar | launch.TensorMap
_UNITS = ("wgmma", "tcgen05")


def identifier(name: str) -> str:
    """A user's name, in the letters that both PTX and C allow. It needs a prefix to be no keyword."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[:64]


class Emitter:
    """Scopes, registers, parameters and control flow. `Builder` adds arithmetic and memory."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.root = self.scope = Scope("kernel", None)
        self.parameters: dict[Argument, tuple[Parameter, Reg]] = {}
        self._known: dict[Hashable, tuple[Scope, Any]] = {}
        self._labels: set[str] = set()
        self._section = ""

    def emit(self, op: ops.Op) -> None:
        if op.family in _UNITS and op.family != self.target.unit:
            raise ProgramError(f"{self.target} has no `{op.family}` instructions", code="target-lacks")
        for register in op.reads:
            if not register.scope.open:
                raise _out_of_scope(register)
        self.scope.body.append(op)

    def comment(self, text: str) -> None:
        self.emit(ops.Comment(one_line(text)))

    def recalled(self, key: Hashable) -> Any:
        """What was remembered under this key on every path to here, or None."""
        known = self._known.get(key)
        return known[1] if known and known[0].open else None

    def remember(self, key: Hashable, value: T) -> T:
        self._known[key] = self.scope, value
        return value

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        known: T | None = self.recalled(key)
        return self.remember(key, make()) if known is None else known

    def register(self, type: Type, name: str = "", mutable: bool = False) -> Reg:
        return Reg(self, self.scope, type, name, mutable)  # type: ignore[arg-type]

    def registers(self, count: int, type: Type) -> tuple[Reg, ...]:
        return tuple(self.register(type) for _ in range(count))

    def named(self, name: str, value: T) -> T:
        if isinstance(value, Reg) and not value.name:
            value.name = name
        return value

    def update(self, variable: Reg, opcode: str, *operands: Value) -> None:
        if not variable.scope.open:
            raise _out_of_scope(variable)
        self.emit(ops.Compute(opcode, (variable,), operands))

    def is_looping_since(self, scope: Scope) -> bool:
        """Whether a loop has begun since that scope's registers were made."""
        inner: Scope | None = self.scope
        while inner and inner is not scope and not inner.repeats:
            inner = inner.parent
        return inner is not None and inner is not scope

    # What the host passes

    def parameter(self, name: str, value: Argument, type: Type) -> Reg:
        if value not in self.parameters:
            stem, taken = identifier(name), {parameter.name for parameter, _ in self.parameters.values()}
            name = next(n for n in chain([stem], (f"{stem}_{i}" for i in count(2))) if n not in taken)
            register = self.register(type, name)
            register.scope = self.root
            self.parameters[value] = Parameter(name, value), register
        return self.parameters[value][1]

    def integer(self, value: Term | Reg, name: str = "") -> Int:
        """A formula becomes a parameter."""
        if not isinstance(value, Formula):
            return value
        value = value.plain()
        name = f"dim_{value.name}" if isinstance(value, launch.Dim) else name or "size"
        return self.parameter(name, launch.Integer(value, 32), Type.I32)

    # Control flow

    def _label(self, name: str) -> str:
        stem = identifier(f"{self._section}_{name}" if self._section else name)
        numbered = chain([stem], (f"{stem}_{number}" for number in count(2)))
        label = next(each for each in numbered if self._labels.isdisjoint((each, f"{each}_end")))
        self._labels |= {label, f"{label}_end"}
        return label

    @contextmanager
    def nested(self, name: str) -> Iterator[Scope]:
        outer = self.scope
        self.scope = scope = Scope(name, outer, outer.one_thread)
        yield scope
        while scope.closing:
            scope.closing.pop(0)()
        self.scope, scope.open = outer, False

    @contextmanager
    def inline(self, name: str) -> Iterator[None]:
        """A scope that is no branch and no loop."""
        with self.nested(name) as scope:
            yield
        self.scope.body += scope.body

    @contextmanager
    def outside(self, scope: Scope) -> Iterator[None]:
        """Emits into an enclosing scope, ahead of the branch or loop that is being written there."""
        inner, between = self.scope, []
        while self.scope is not scope:
            assert self.scope.parent
            between.append(self.scope)
            self.scope.open, self.scope = False, self.scope.parent
        yield
        self.scope = inner
        for each in between:
            each.open = True

    @contextmanager
    def section(self, name: str, title: str) -> Iterator[None]:
        """A heading, whose name starts the labels under it."""
        self.emit(ops.Heading(one_line(title)))
        self._section = name
        yield
        self._section = ""

    @contextmanager
    def block(self, name: str) -> Iterator[str]:
        """Yields the label that `leave` takes."""
        label = self._label(name)
        with self.nested(name) as scope:
            yield label
        self.emit(ops.Block(label, scope.body))

    @contextmanager
    def when(self, condition: Condition, name: str) -> Iterator[None]:
        if condition is True:
            yield
            return
        is_condition = condition is False or (isinstance(condition, Reg) and condition.type is Type.PRED)
        require(is_condition, "a branch takes a condition", "compare the value, as in `x != 0`")
        with self.nested(name) as scope:
            yield
        if isinstance(condition, Reg):
            self.emit(ops.When(self._label(name), condition, scope.body))

    @contextmanager
    def elected(self) -> Iterator[None]:
        """One thread of the warp, and always the same one."""
        if self.scope.one_thread:
            yield
            return
        self.emit(ops.Elect((chosen := self.register(Type.PRED),)))
        with self.when(chosen, "elected"):
            self.scope.one_thread = True
            yield

    @contextmanager
    def loop(self, name: str, until: Condition = False, unroll: bool = False) -> Iterator[str]:
        """Repeats until the body makes `until` true, or else until it leaves by the label yielded."""
        label = self._label(name)
        with self.nested(name) as scope:
            scope.repeats = True
            yield label
        self.emit(ops.Loop(label, scope.body, until, unroll))

    def leave(self, label: str, condition: Condition) -> None:
        if condition is not False:
            self.emit(ops.Leave(label, condition))

    @contextmanager
    def count(self, name: str, start: Int, stop: Int, step: Int = 1, empty: bool = True) -> Iterator[Int]:
        """Like `for name in range(start, stop, step)`. The test of whether it is `empty` can be spared."""
        require(isinstance(step, Reg) or step > 0, f"a loop counts up, so its step cannot be {step}")
        known = isinstance(start, int) and isinstance(stop, int)
        with self.when(start < stop if empty or known else True, f"has_{name}"):
            if known and isinstance(step, int) and start + step >= stop:
                yield start
                return
            counter, done = self.register(Type.I32, name), self.register(Type.PRED)
            self.update(counter, "mov.b32", start)
            with self.loop(name, until=done):
                counter.scope, self.scope.counter = self.scope, (counter, start)
                yield counter
                self.update(counter, "add.s32", counter, step)
                self.update(done, "setp.ge.s32", counter, stop)


def one_line(text: str) -> str:
    """Text that stays inside a comment, in PTX and in the C++ string round it."""
    return re.sub(r'[^ -~]|["\\]', " ", text)


def _out_of_scope(register: Reg) -> ProgramError:
    return ProgramError(
        f"this value was made inside `{register.scope.name}`, and has none outside it",
        code="out-of-scope",
        cause="a branch may not be taken, a loop may not run, and each role has registers of its own",
        fix="make a `tile.variable` first, and `set` it there",
    )

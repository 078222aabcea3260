"""Control flow on the GPU, and the arithmetic of indices.

`least`, `most`, `ceil_div`, `choose` and the conditions take Python's numbers, the host's formulas and
registers alike, so that a cost model, a launch and a kernel can share one piece of arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar, overload

from bwgen.ir import launch, ops
from bwgen.ir.launch import Formula, Term
from bwgen.ir.values import Condition, Int, Reg, Type, Value
from bwgen.signature import LARGEST_I32
from bwgen.tile.origin import misuse
from bwgen.tile.sizes import LaunchSize, at_launch
from bwgen.tile.trace import trace

T = TypeVar("T")
Index = Int | Term
SCAN_DISTANCES = (1, 2, 4, 8, 16)  # between the lanes that each step of a warp's scan combines


def integer(value: Index, name: str = "") -> Int:
    """A formula of the host's becomes a parameter of the kernel, under this name."""
    return trace().b.integer(value, name)


def divided(value: Int, divisor: Term | Reg, name: str) -> tuple[Int, Int]:
    """The quotient and the remainder of a number that is not negative.

    A division is a chain of about 200 cycles, so the host gives the reciprocal of a divisor that it knows.
    The product with that is the quotient, or one less.
    """
    b, size = trace().b, integer(divisor, name)
    if not (isinstance(divisor, Formula) and isinstance(value, Reg)):
        return value // size, value % size
    reciprocal = integer(LARGEST_I32 // launch.most(divisor, 1), f"{name}_reciprocal")
    low = b.compute("mul.hi.u32", Type.I32, b.held(value << 1), reciprocal)
    left = value - low * size
    return b.select(left >= size, low + 1, low), b.select(left >= size, left - size, left)


def named(name: str, value: T) -> T:
    """Gives a register a name in the PTX."""
    return trace().b.named(name, value) if isinstance(value, Reg) else value


def held(value: Value) -> Reg:
    """A number, or a variable as it is now, in a register that keeps it."""
    return trace().b.held(value)


def from_lane(value: Int, lane: Int) -> Int:
    return trace().b.shuffle("idx", value, lane) if isinstance(value, Reg) else value


def from_first_lane(value: Int) -> Int:
    """It also tells ptxas that the lanes agree, even on what they loaded, so loops on it stay uniform."""
    return from_lane(value, 0)


def least_of_warp(value: Int) -> Int:
    return trace().b.extreme_of_warp("min", value) if isinstance(value, Reg) else value


def most_of_warp(value: Int) -> Int:
    return trace().b.extreme_of_warp("max", value) if isinstance(value, Reg) else value


def running_sum_of_warp(value: Int) -> Int:
    """The sum over this lane and those before it."""
    t = trace()
    for distance in SCAN_DISTANCES:
        value = value + choose(t.lane >= distance, t.b.shuffle("up", value, distance), 0)
    return value


def in_any_lane(condition: Condition) -> Condition:
    if not isinstance(condition, Reg):
        return condition
    b = trace().b
    b.needs_warp("a vote")
    b.emit(ops.Ballot((lanes := b.register(Type.I32),), condition))
    return lanes != 0


def comment(text: str) -> None:
    trace().b.comment(text)


def when(condition: Condition, name: str = "when") -> AbstractContextManager[None]:
    """A branch. Its name is its label in the PTX."""
    return trace().b.when(condition, name)


def elected() -> AbstractContextManager[None]:
    """One thread of each warp runs the block, and always the same one."""
    return trace().b.elected()


def loop(
    start: Index, stop: Index | None = None, step: Index = 1, *, name: str = "i", empty: bool = True
) -> Iterator[Int]:
    """`range` on the GPU: Python runs the body once. `empty=False` promises one lap, and spares the test."""
    t = trace()
    bounds = (0, start, step) if stop is None else (start, stop, step)
    first, end, stride = map(t.b.integer, bounds)
    with t.unbroken(), t.b.count(name, first, end, stride, empty) as counter:
        yield counter


class Exit:
    def __init__(self, label: str) -> None:
        self._label, self._leases = label, len(trace().leases)

    def when(self, condition: Condition) -> None:
        t = trace()
        if held := [lease.pipeline for lease in t.leases[self._leases :] if lease.open]:
            message = f"leaving here would never pass on the slot of `{held[0]}`"
            raise misuse("broken-loop", message, fix="leave after its `with`")
        t.flight.wait(lambda group: True)
        t.b.leave(self._label, condition)


@contextmanager
def block(name: str = "block") -> Iterator[Exit]:
    """`with block() as leave: ... leave.when(condition)` skips the rest of the block, as `break` would."""
    with trace().b.block(name) as label:
        yield Exit(label)


def within(index: Index, size: Index) -> Condition:
    """Whether `0 <= index < size`."""
    return trace().b.within(integer(index), integer(size))


def all_of(*conditions: Condition) -> Condition:
    return all(conditions) if _known(conditions) else trace().b.all(*conditions)


def any_of(*conditions: Condition) -> Condition:
    return any(conditions) if _known(conditions) else trace().b.any(*conditions)


def is_not(condition: Condition) -> Condition:
    return ~condition if isinstance(condition, Reg) else not condition


@overload
def choose(condition: bool, yes: int, no: int) -> int: ...
@overload
def choose(condition: Condition, yes: Int, no: Int) -> Int: ...
def choose(condition: Condition, yes: Int, no: Int) -> Int:
    return trace().b.select(condition, yes, no) if isinstance(condition, Reg) else yes if condition else no


def times(a: Int, b: Int) -> Int:
    """The product, which takes no instruction if either is known to be 0."""
    return trace().b.scaled(a, b)


class _OfAnyKind(Protocol):
    @overload
    def __call__(self, a: int, b: int) -> int: ...
    @overload
    def __call__(self, a: Int, b: Int) -> Int: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, a: Term, b: Term) -> Term: ...


def _of_any_kind(function: Callable[..., Any]) -> _OfAnyKind:
    return function


@_of_any_kind
def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


@_of_any_kind
def least(a: Any, b: Any) -> Any:
    return _extreme("min", a, b)


@_of_any_kind
def most(a: Any, b: Any) -> Any:
    return _extreme("max", a, b)


def _known(values: tuple[object, ...]) -> bool:
    return Reg not in map(type, values)


def _extreme(name: str, *operands: Any) -> Any:
    if _known(operands):
        extreme = (launch.least if name == "min" else launch.most)(*operands)
        return at_launch(extreme) if LaunchSize in map(type, operands) else extreme
    b = trace().b
    left, right = (
        unfused(x) if isinstance(x, Reg) and b.recalled((name, x)) else integer(x) for x in operands
    )
    result = b.binary(name, left, right)
    b.remember((name, result), True)
    return result


def unfused(extreme: Reg) -> Reg:
    """ptxas drops an operand's negation when it fuses two integer extremes (pytorch/pytorch#190973).

    A prmt that moves nothing keeps them apart.
    """
    return trace().b.compute("prmt.b32", Type.I32, extreme, extreme, 0x3210)

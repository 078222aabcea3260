"""What the host does to launch a kernel, as integer formulas over a call's arguments.

The runtime evaluates them and the CUDA export prints them as C, so neither knows how a kernel works.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from bwgen.isa.descriptors import Swizzle
from bwgen.signature import Compound, Size


class Formula:
    """A 64-bit integer that the host works out at each call."""

    def plain(self) -> Formula:
        """Without anything that it is dressed in."""
        return self

    def __add__(self, other: Term) -> Term:
        return _binary("+", self, other)

    def __sub__(self, other: Term) -> Term:
        return _binary("-", self, other)

    def __mul__(self, other: Term) -> Term:
        return _binary("*", self, other)

    def __floordiv__(self, other: Term) -> Term:
        return _binary("/", self, other)

    def __mod__(self, other: Term) -> Term:
        return _binary("%", self, other)

    def __rsub__(self, other: int) -> Term:
        return _binary("-", other, self)

    def __rfloordiv__(self, other: int) -> Term:
        return _binary("/", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Term = Formula | int
Operator = Literal["+", "-", "*", "/", "%", "min", "max"]  # `/` and `%` never see a negative number


@dataclass(frozen=True)
class Dim(Formula):
    name: str


@dataclass(frozen=True)
class Address(Formula):
    """Of a tensor's first element. A sparse tensor's kept values are the tensor; its codes lie apart."""

    tensor: str
    metadata: bool = False


@dataclass(frozen=True)
class Stride(Formula):
    """In bytes. It is 0 for an axis of one element or none."""

    tensor: str
    axis: int


@dataclass(frozen=True)
class Resident(Formula):
    """How many of the kernel's clusters the GPU runs at once, at one CTA to an SM."""


@dataclass(frozen=True)
class Workspace(Formula):
    """The address of memory that no launch running at the same time has.

    The counters are zero when a launch starts, and it leaves them so. The scratch holds anything.
    """

    part: Literal["counters", "scratch"]


@dataclass(frozen=True)
class Binary(Formula):
    operator: Operator
    left: Term
    right: Term


def plain(term: Term) -> Term:
    return term.plain() if isinstance(term, Formula) else term


_NEUTRAL, _ZEROING = {"+": 0, "-": 0, "*": 1, "/": 1}, {"*": 0, "%": 1}


def _binary(operator: Operator, left: Term, right: Term) -> Term:
    if isinstance(right, Formula):
        return Binary(operator, plain(left), right.plain())
    if not isinstance(right, int):  # such as a register, which takes a formula as a parameter
        return NotImplemented
    if right == _NEUTRAL.get(operator):
        return left
    return 0 if right == _ZEROING.get(operator) else Binary(operator, plain(left), right)


def least(a: Term, b: Term) -> Term:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _binary("min", a, b)


def most(a: Term, b: Term) -> Term:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else _binary("max", a, b)


def product(terms: Iterable[Term]) -> Term:
    result: Term = 1
    for term in terms:
        result = result * plain(term)
    return result


def ceiling(a: Term, b: int) -> Term:
    return (a + (b - 1)) // b


def extent(size: Size) -> Term:
    if size.dim is None:
        return size.times
    whole = _compound(size.dim) if isinstance(size.dim, Compound) else Dim(size.dim)
    return ceiling(whole * size.times, size.over)


def _compound(formula: Compound) -> Term:
    x, y = extent(formula.left), extent(formula.right)
    if formula.operator == "/":
        return (x + most(y, 1) - 1) // most(y, 1) * least(y, 1)
    return x + y if formula.operator == "+" else x * y if formula.operator == "*" else most(x - y, 0)


@dataclass(frozen=True)
class Integer:
    value: Term
    bits: Literal[32, 64]


@dataclass(frozen=True)
class Pointer:
    value: Address | Workspace


@dataclass(frozen=True)
class Scalar:
    """An argument passed by value, rounded to its declared type and widened to an f32 or an i32."""

    tensor: str
    type: Literal["f32", "s32"]


@dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`, innermost axis first.

    A map cannot be empty. If a size is 0, the host maps a spare buffer instead, with 128 elements along the
    first axis and one along the others; it holds zeros unless the map is `written`.
    """

    base: Address
    offset: Term  # bytes from `base`
    data_type: int
    sizes: tuple[Term, ...]
    strides: tuple[Term, ...]
    box: tuple[Term, ...]
    swizzle: Swizzle
    l2_promotion: int
    written: bool = False


@dataclass(frozen=True)
class Parameter:
    name: str  # a valid identifier in PTX and C
    value: Integer | Pointer | Scalar | TensorMap


@dataclass(frozen=True)
class Requirement:
    """Something that the plan took from its `Call`. It holds when `zero` is."""

    zero: Term
    text: str


@dataclass(frozen=True)
class Launch:
    """One whose grid is empty is skipped."""

    entry: str
    parameters: tuple[Parameter, ...]
    grid: tuple[Term, Term]  # in CTAs
    threads: int
    shared_bytes: int
    cluster: tuple[int, int]
    fallback_cluster: tuple[int, int] | None  # if set, `cluster` is the preferred shape
    counter_bytes: Term
    scratch_bytes: Term
    requirements: tuple[Requirement, ...]
    starts_early: bool = True  # by programmatic stream serialization

"""What a kernel takes and gives, and the sizes and strides of one call to it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from numbers import Integral
from typing import Any, Literal

from bwgen.diagnostics import suggest
from bwgen.errors import ArgumentError, Source, Span
from bwgen.isa.formats import Format

LARGEST_I32 = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Size:
    """`ceil(dim * times / over)`; without a dim, the constant `times`."""

    dim: str | Compound | None
    times: int = 1
    over: int = 1


@dataclass(frozen=True, slots=True)
class Compound:
    """A formula of sizes, which no argument's axis has. It is never below 0.

    `/` rounds up, and gives 0 for a divisor of 0.
    """

    operator: Literal["+", "-", "*", "/"]
    left: Size
    right: Size

    def __str__(self) -> str:
        right = spelled(self.right)
        is_atom = self.right.dim is None or self.right == Size(self.right.dim)
        return f"({spelled(self.left)} {self.operator} {right if is_atom else f'({right})'})"


def joined(sizes: Iterable[Size]) -> Size:
    """Of one axis that stands for all of these."""
    return reduce(lambda x, y: Size(Compound("*", x, y)), sizes)


def extent(size: Size, dims: Mapping[str, int]) -> int:
    if size.dim is None:
        return size.times
    whole = _compound(size.dim, dims) if isinstance(size.dim, Compound) else dims[size.dim]
    return -(-whole * size.times // size.over)


def _compound(formula: Compound, dims: Mapping[str, int]) -> int:
    x, y = extent(formula.left, dims), extent(formula.right, dims)
    return {"+": x + y, "-": max(x - y, 0), "*": x * y, "/": y and -(-x // y)}[formula.operator]


def spelled(size: Size) -> str:
    if size.dim is None:
        return str(size.times)
    return f"{size.times} * " * (size.times != 1) + str(size.dim) + f" / {size.over}" * (size.over != 1)


def unpickle(self: Any, state: list[Any]) -> None:
    """A field that is newer than the pickle takes its default."""
    self.__init__(*state)


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    role: Literal["in", "out", "inout"]
    format: Format
    shape: tuple[Size, ...]
    span: Span = field(compare=False)
    by_value: bool = False
    blocked: bool = False
    sparse: bool = False
    is_bool: bool = False  # a kernel sees it as u8 that is 0 or 1

    __setstate__ = unpickle

    @property
    def type_name(self) -> str:
        return "bool" if self.is_bool else self.format.name

    @property
    def dtype_name(self) -> str:
        """That of its arrays, in NumPy."""
        return "bool" if self.is_bool else self.format.dtype_name


@dataclass(frozen=True, slots=True)
class Chunks:
    """These passes of a call run `count` times in turn, and are told which time it is."""

    passes: range
    number: str  # the i32 that they take by value
    count: Size


class Signature:
    """All that the runtime needs to check a call's arguments and make its outputs."""

    def __init__(self, source: Source, name: str, dims: dict[str, int], tensors: tuple[Tensor, ...]) -> None:
        self.source = source
        self.name = name
        self.dims = dims  # with their example sizes
        self.tensors = tensors  # in the order of the call

    def with_dims(self, dims: Mapping[str, object] | None) -> dict[str, int]:
        """The example sizes, with these in their place."""
        sizes = dict(self.dims)
        if not isinstance(dims, Mapping | None):
            raise ArgumentError(
                f"`dims` must be a dict, not {dims!r}", code="bad-size", fix='write `{"M": 512}`'
            )
        for name, size in (dims or {}).items():
            if name not in sizes:
                fix = suggest(str(name), sizes)
                raise ArgumentError(f"`{self.name}` has no dim `{name}`", code="unknown-name", fix=fix)
            if isinstance(size, bool) or not isinstance(size, Integral) or not 0 <= int(size) <= LARGEST_I32:
                fix = f"give a whole number from 0 to {LARGEST_I32:,}"
                raise ArgumentError(f"the size `{name}` cannot be {size!r}", code="bad-size", fix=fix)
            sizes[name] = int(size)
        return sizes


@dataclass(frozen=True, slots=True)
class MemoryLayout:
    """How an argument lies in memory.

    `axis` is the one whose elements are adjacent (for 4- and 6-bit types, packed), or None. An axis of one
    element counts only if no longer one is adjacent. `alignment` is the largest power of two, up to 128, that
    divides the address and the byte stride of every other axis longer than one; a stride that is zero or
    negative lowers it to the element's size. An i32 input may be held as int64, and then has no such axis.
    `is_nested` says that all axes but the last step as those of a dense tensor do, and so could be one.
    """

    axis: int | None
    alignment: int
    is_int64: bool = False
    is_nested: bool = True

    __setstate__ = unpickle


@dataclass(frozen=True)
class Call:
    """All that a plan may know about a call."""

    dims: Mapping[str, int]
    sms: int
    layouts: Mapping[str, MemoryLayout] = field(default_factory=dict)  # a tensor left out is dense, in order

    def size(self, size: Size) -> int:
        return extent(size, self.dims)

    def layout(self, tensor: Tensor) -> MemoryLayout:
        if tensor.name in self.layouts:
            return self.layouts[tensor.name]
        if not tensor.shape:
            return MemoryLayout(None, 128)
        padded = tensor.sparse or all(self.size(size) == 1 for size in tensor.shape[:-1])
        pitch = 128 if padded else tensor.format.bytes_of(self.size(tensor.shape[-1])) | 128
        return MemoryLayout(len(tensor.shape) - 1, pitch & -pitch)

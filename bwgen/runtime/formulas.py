"""The values of a launch's formulas for one call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bwgen.errors import ArgumentError
from bwgen.ir.launch import Address, Binary, Dim, Integer, Launch, Resident, Stride, TensorMap, Term

if TYPE_CHECKING:
    from bwgen.runtime.arrays.views import View

SPARE_ELEMENTS = 128  # in the buffer that stands for an empty tensor in a tensor map
SPARE_BYTES = SPARE_ELEMENTS * 8
SMALL_TENSOR_BYTES = 128 * 1024  # a Blackwell's map of a smaller tensor needs mending
ELEMENT_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6)  # by CUtensorMapDataType

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Extents:
    """The numbers of a tensor map that change with the call."""

    offset: int | None  # None if the tensor is empty, and the map is of a spare buffer
    sizes: list[int]
    strides: list[int]
    box: list[int]


@dataclass(frozen=True)
class Evaluator:
    dims: Mapping[str, int]
    views: Mapping[Address, View]
    resident: int

    def __call__(self, term: Term) -> int:
        match term:
            case Binary(symbol, left, right):
                return _OPERATORS[symbol](self(left), self(right))
            case Dim(name):
                return self.dims[name]
            case Address():
                return self.views[term].address
            case Stride(tensor, axis):
                view = self.views[Address(tensor)]
                return view.strides[axis] if view.shape[axis] > 1 else 0
            case Resident():
                return self.resident
        assert isinstance(term, int), term
        return term

    def grid(self, launch: Launch) -> tuple[int, int] | None:
        """None if there is nothing to launch. Otherwise the launch's requirements hold."""
        x, y = map(self, launch.grid)
        if not x * y:
            return None
        for requirement in launch.requirements:
            if self(requirement.zero):
                raise unmet(requirement.text)
        return x, y

    def integer(self, name: str, integer: Integer) -> int:
        """Its bits, as an unsigned number."""
        value = self(integer.value)
        if not -(1 << integer.bits - 1) <= value < 1 << integer.bits:
            raise too_large(name, value, integer.bits)
        return value % (1 << integer.bits)

    def extents(self, tensor_map: TensorMap) -> Extents:
        sizes, box = list(map(self, tensor_map.sizes)), list(map(self, tensor_map.box))
        if all(sizes) and self.views[tensor_map.base].size:
            return Extents(self(tensor_map.offset), sizes, list(map(self, tensor_map.strides)), box)
        return Extents(None, *spare_extents(len(sizes)), box)


def spare_extents(rank: int) -> tuple[list[int], list[int]]:
    """The sizes and strides of the map that stands for an empty tensor's."""
    return [SPARE_ELEMENTS] + [1] * (rank - 1), [SPARE_BYTES] * (rank - 1)


def unmet(requirement: str) -> ArgumentError:
    return ArgumentError(f"this kernel requires that {requirement}", code="argument-layout")


def too_large(name: str, value: int, bits: int) -> ArgumentError:
    message = f"the call is too large: `{name}` would be {value}, and has {bits} bits"
    return ArgumentError(message, code="argument-shape")

"""A call's dims, worked out from the shapes of its arguments."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from bwgen.errors import ArgumentError, Label
from bwgen.isa.formats import F32
from bwgen.signature import LARGEST_I32, Tensor, extent, spelled


@dataclass(frozen=True)
class Shaped:
    """An argument's shape. Along `packed`, it counts the bytes of 4- or 6-bit elements."""

    tensor: Tensor
    shape: tuple[int, ...]
    packed: int | None = None
    leading: tuple[int, ...] = ()  # the axes that were folded into the first

    def dims_allowed(self, axis: int) -> range:
        """The values of the axis's dim that give this shape. A constant size has the dim 1."""
        size, least = self.tensor.shape[axis], self.shape[axis]
        most = least
        if axis == self.packed:
            least, most = (least - 1) * 8 // self.tensor.format.bits + 1, most * 8 // self.tensor.format.bits
        return range(max(0, (least - 1) * size.over // size.times + 1), most * size.over // size.times + 1)

    def __str__(self) -> str:
        if self.leading:
            given = [*self.leading, *self.shape[1:]]
            return f"`{self.tensor.name}` has the shape {given}, which folds to {list(self.shape)}"
        return f"`{self.tensor.name}` has the shape {list(self.shape)}" + " in bytes" * (
            self.packed is not None
        )


def refusal(tensor: Tensor, code: str, message: str, *, cause: str = "", fix: str = "") -> ArgumentError:
    labels = [Label(tensor.span, "declared here")]
    return ArgumentError(message, code=f"argument-{code}", labels=labels, cause=cause, fix=fix)


def shape_of(tensor: Tensor, dims: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(extent(size, dims) for size in tensor.shape)


def host_memory() -> int:
    """In bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else sys.maxsize


def check_room(tensors: Sequence[Tensor], dims: Mapping[str, int]) -> None:
    """Refuse examples that the system would end the process for. Each is drawn as f32."""
    needed = sum(F32.bytes_of(prod(shape_of(tensor, dims))) for tensor in tensors)
    if needed > (memory := host_memory()):
        message = (
            f"examples of these sizes need {needed / 2**30:,.0f} GiB of memory, and there are {memory >> 30}"
        )
        raise ArgumentError(message, code="memory", fix="choose smaller dims")


def solve(arguments: Sequence[Shaped], examples: Mapping[str, int]) -> dict[str, int]:
    """Where the shapes leave a choice the dim is the largest, and where they say nothing, its example."""
    allowed: dict[str | None, range] = {None: range(1, 2)}
    witnesses: dict[str, Shaped] = {}
    for argument in arguments:
        tensor = argument.tensor
        if len(argument.shape) != len(tensor.shape):
            raise _mismatch(argument)
        for axis, size in enumerate(tensor.shape):
            dim = str(size.dim) if size.dim else None
            own = argument.dims_allowed(axis) if size.times else range(1, 1 if argument.shape[axis] else 2)
            before = allowed.get(dim, own)
            allowed[dim] = range(max(own.start, before.start), min(own.stop, before.stop))
            if not allowed[dim]:
                raise _mismatch(argument, _disagreement(dim, before, witnesses))
            if dim is not None and (dim not in witnesses or allowed[dim] != before):
                witnesses[dim] = argument
    dims = {name: allowed[name][-1] if name in allowed else example for name, example in examples.items()}
    for name, argument in witnesses.items():
        if dims[name] > LARGEST_I32:
            raise refusal(argument.tensor, "shape", f"{argument}, and {name} can be at most {LARGEST_I32}")
    return dims


def _disagreement(dim: str | None, before: range, witnesses: Mapping[str, Shaped]) -> str:
    if dim is None or dim not in witnesses:
        return ""
    value = before[0] if len(before) == 1 else f"{before[0]} to {before[-1]}"
    return f", and `{witnesses[dim].tensor.name}` makes {dim} {value}"


def _mismatch(argument: Shaped, reason: str = "") -> ArgumentError:
    declared = ", ".join(map(spelled, argument.tensor.shape))
    return refusal(argument.tensor, "shape", f"{argument}, but it must be [{declared}]{reason}")

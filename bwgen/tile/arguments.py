"""What a call's tensors allow, and what a kernel that relies on that then requires of every call."""

from __future__ import annotations

from collections.abc import Sequence

from bwgen.ir.launch import Address, Requirement, Stride, Term, ceiling, extent, least, most, product
from bwgen.signature import Call, Size, Tensor, spelled
from bwgen.tile.regions import power_dividing


class Arguments:
    """Answers questions about one call, and notes each answer."""

    def __init__(self, tensors: Sequence[Tensor], call: Call) -> None:
        self._call = call
        self.requirements: dict[Requirement, None] = {}
        self.adjacent = {t.name: call.layout(t).axis for t in tensors if t.shape and not t.blocked}
        self.int64 = {t.name for t in tensors if call.layout(t).is_int64}
        self._axes = [(tensor, call.layout(tensor).axis) for tensor in tensors]
        self._alignments: dict[tuple[Tensor, int], int] = {}
        self._divisors: dict[tuple[Size, int], int] = {}
        self._nested: dict[Tensor, bool] = {}
        for tensor in tensors:
            axis = self.adjacent.get(tensor.name)
            if axis is not None and tensor.format.bits >= 8:
                several = _has_several(stored_extent(tensor, axis))
                gap = Stride(tensor.name, axis) - tensor.format.bits // 8
                self._require(gap * several, f"axis {axis} of `{tensor.name}` is contiguous")

    def _require(self, zero: Term, text: str) -> None:
        if zero != 0:
            self.requirements[Requirement(zero, text)] = None

    def alignment(self, tensor: Tensor, most_bytes: int) -> int:
        """Of every line of the tensor. A `blocked` one is dense, and so has just its address to align."""
        layout = self._call.layout(tensor)
        alignment = self._alignments[tensor, most_bytes] = min(layout.alignment, most_bytes)
        axes = [axis for axis in range(len(tensor.shape)) if axis != layout.axis and not tensor.blocked]
        for term in (Address(tensor.name), *(Stride(tensor.name, axis) for axis in axes)):
            self._require(
                term % alignment, f"`{tensor.name}` and its strides are multiples of {alignment} bytes"
            )
        return alignment

    def divisor(self, size: Size, most_elements: int) -> int:
        """A power of two that divides a size."""
        divisor = self._divisors[size, most_elements] = power_dividing(self._call.size(size), most_elements)
        self._require(extent(size) % divisor, f"{size.dim} is a multiple of {divisor}")
        return divisor

    def are_nested(self, tensor: Tensor, axes: range) -> bool:
        """Whether these axes step as one, whose stride is `nested_stride`."""
        self._nested[tensor] = is_nested = self._call.layout(tensor).is_nested
        if not is_nested or axes.stop == len(tensor.shape):
            return False
        for axis in axes[:-1]:
            inner = range(axis + 1, axes.stop)
            count = product(extent(tensor.shape[each]) for each in inner)
            gap = Stride(tensor.name, axis) - count * nested_stride(tensor, inner)
            self._require(
                gap * _has_several(extent(tensor.shape[axis])) * _has_several(count),
                f"axis {axis} of `{tensor.name}` leaves no gap after axis {axis + 1}",
            )
        return True

    def limit(self, size: Size, bound: Size | int) -> None:
        """Requires that a size is no greater. Only a planner, which plans each call afresh, can know that."""
        bound = Size(None, bound) if isinstance(bound, int) else bound
        self._require(most(extent(size) - extent(bound), 0), f"{spelled(size)} is at most {spelled(bound)}")

    def hold_for(self, call: Call) -> bool:
        """Whether another call gives every answer that this one has."""
        return (
            all(call.layout(tensor).axis == axis for tensor, axis in self._axes)
            and self.int64 == {t.name for t, _ in self._axes if call.layout(t).is_int64}
            and all(min(call.layout(t).alignment, n) == found for (t, n), found in self._alignments.items())
            and all(call.layout(t).is_nested == found for t, found in self._nested.items())
            and all(power_dividing(call.size(s), n) == found for (s, n), found in self._divisors.items())
        )


def _has_several(count: Term) -> Term:
    return least(most(count - 1, 0), 1)


def nested_stride(tensor: Tensor, axes: range) -> Term:
    """That of the innermost that has several elements, since the stride of any other is 0."""
    stride: Term = Stride(tensor.name, axes[0])
    for axis in axes[1:]:
        stride = Stride(tensor.name, axis) + stride * (1 - _has_several(extent(tensor.shape[axis])))
    return stride


def stored_extent(tensor: Tensor, axis: int) -> Term:
    """A sparse tensor keeps half of each whole group along its last axis."""
    size = extent(tensor.shape[axis])
    if tensor.sparse and axis == len(tensor.shape) - 1:
        group = tensor.format.sparse_group
        return ceiling(size, group) * (group // 2)
    return size

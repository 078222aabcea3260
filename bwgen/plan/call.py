"""All that a plan may know about a call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from bwgen.spec.problem import Size, Tensor


@dataclass(frozen=True, slots=True)
class Layout:
    """How an argument lies in memory.

    `axis` is the one whose elements are adjacent (for 4- and 6-bit types, packed), or None. An axis of one
    element counts only if no longer one is adjacent. `alignment` is the largest power of two, up to 128, that
    divides the address and the byte stride of every other axis longer than one; a stride that is zero or
    negative lowers it to the element's size.
    """

    axis: int | None
    alignment: int


@dataclass(frozen=True)
class Call:
    dims: Mapping[str, int]
    sms: int
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # a tensor left out is dense, in order

    def size(self, size: Size) -> int:
        return size.times if size.dim is None else -(-self.dims[size.dim] * size.times // size.over)

    def layout(self, tensor: Tensor) -> Layout:
        if tensor.name in self.layouts:
            return self.layouts[tensor.name]
        if not tensor.shape:
            return Layout(None, 128)
        padded = tensor.sparse or all(self.size(size) == 1 for size in tensor.shape[:-1])
        pitch = 128 if padded else tensor.format.bytes_of(self.size(tensor.shape[-1])) | 128
        return Layout(len(tensor.shape) - 1, pitch & -pitch)

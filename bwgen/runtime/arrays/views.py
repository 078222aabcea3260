"""An array of any library as an address, a shape and strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import Any

import numpy as np

from bwgen.signature import MemoryLayout

Array = np.ndarray[Any, Any]

ALIGNMENT = 128  # the most that a kernel may know of an address
GARBAGE = 0xFF  # for memory that nothing has written: a NaN in most formats
_OVERLAP_WORK = 100_000  # whether two views share a byte is NP-complete, so NumPy's search gets a budget


@dataclass(frozen=True)
class View:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str  # NumPy's name for it
    itemsize: int
    gpu: int | None = None  # None in host memory
    writable: bool = True
    owner: object = field(default=None, repr=False, compare=False)  # keeps the memory alive

    @staticmethod
    def of(array: Array) -> View:
        address, read_only = array.__array_interface__["data"]
        return View(
            address, array.shape, array.strides, str(array.dtype), array.itemsize, None, not read_only, array
        )

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def reach(self) -> tuple[int, int]:
        """From the address to the first byte, and to just past the last."""
        if not self.size:
            return 0, 0
        steps = [(count - 1) * stride for count, stride in zip(self.shape, self.strides, strict=True)]
        return sum(step for step in steps if step < 0), sum(
            step for step in steps if step > 0
        ) + self.itemsize

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape, self.itemsize), strict=True)
        return not self.size or all(count == 1 or stride == dense for count, stride, dense in axes)

    @property
    def adjacent_axis(self) -> int | None:
        long = [axis for axis, count in enumerate(self.shape) if count > 1]
        adjacent = [axis for axis in long if self.strides[axis] == self.itemsize]
        return max(adjacent or set(range(len(self.shape))) - set(long), default=None)

    def layout(self, axis: int | None) -> MemoryLayout:
        others = [stride for at, stride in enumerate(self.strides) if at != axis and self.shape[at] > 1]
        bits = self.address | ALIGNMENT
        for stride in others:
            bits |= stride if stride > 0 else self.itemsize
        is_int64 = self.dtype == "int64"
        return MemoryLayout(None if is_int64 else axis, bits & -bits, is_int64, self._is_nested)

    @property
    def _is_nested(self) -> bool:
        long = [axis for axis, count in enumerate(self.shape[:-1]) if count > 1]
        return all(
            self.strides[outer] == self.shape[inner] * self.strides[inner] for outer, inner in pairwise(long)
        )

    def as_bytes(self, shape: Sequence[int]) -> View:
        """The memory of a dense view in another shape."""
        return replace(self, shape=tuple(shape), strides=dense_strides(shape, 1), dtype="uint8", itemsize=1)

    def span(self) -> View:
        """Every byte from the first to the last, gaps included."""
        low, high = self.reach
        return replace(self.as_bytes([high - low]), address=self.address + low)

    def array(self) -> Array:
        """The elements' bits, in place. Those of a view on a GPU must not be read."""
        return (
            np.asarray(self) if self.size else aligned_bytes(0).view(f"u{self.itemsize}").reshape(self.shape)
        )

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {
            "version": 3,
            "data": (self.address, not self.writable),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"<u{self.itemsize}",
        }

    def overlaps(self, other: View) -> bool:
        """Whether they share a byte. Views too tangled to tell count as sharing one."""
        try:
            return bool(np.shares_memory(self.array(), other.array(), max_work=_OVERLAP_WORK))  # type: ignore[arg-type,unused-ignore]
        except (np.exceptions.TooHardError, OverflowError):
            return True

    def overlaps_itself(self) -> bool:
        """Two elements at one place first differ on some axis, and moving both keeps them together."""
        if self.is_dense:
            return False
        for axis, count in enumerate(self.shape):
            strides, inner = self.strides[axis:], self.shape[axis + 1 :]
            first = replace(self, shape=(1, *inner), strides=strides)
            if first.overlaps(replace(first, address=self.address + strides[0], shape=(count - 1, *inner))):
                return True
        return False


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(accumulate(reversed(shape), mul, initial=itemsize))[-2::-1]


def aligned_bytes(size: int, offset: int = 0) -> Array:
    """Host memory that starts `offset` bytes past a multiple of `ALIGNMENT`."""
    room = np.empty(size + ALIGNMENT, np.uint8)
    return room[(offset - room.ctypes.data) % ALIGNMENT :][:size]

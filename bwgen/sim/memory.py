"""The memories of the machine, and where they lie in the generic address space."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds

from bwgen.sim.clocks import Knowledge
from bwgen.sim.faults import Fault
from bwgen.sim.shadow import Shadow
from bwgen.sim.values import Array

WINDOW_BITS = 44  # each memory has a window of its own, so that a stray address cannot land in another
WINDOWS = {"shared": 1 << WINDOW_BITS, "local": 2 << WINDOW_BITS, "param": 3 << WINDOW_BITS}
FIRST_GLOBAL_WINDOW = 4
RANK_SHIFT = 24  # a shared address is (cluster rank << 24) + offset
SHARED_START = 0x400  # the system keeps the first KiB
JUNK = 0xFF  # what unwritten memory holds: a NaN in most formats
WIDEST = 32  # bytes in the widest access


class Spares:
    """The memories of CTAs that have exited. Fresh pages cost more than a small CTA's whole run."""

    def __init__(self) -> None:
        self.by_size: dict[int, list[Array]] = {}

    def take(self, size: int) -> Array:
        """Bytes that hold junk, or what another CTA left."""
        return self.by_size[size].pop() if self.by_size.get(size) else np.full(size, JUNK, np.uint8)

    def unwritten(self, size: int) -> tuple[Array, Array]:
        """The bytes of a new memory, and their undefined bits, which are all set."""
        data, undefined = (self.take(-(-size // WIDEST) * WIDEST) for _ in range(2))
        undefined.fill(0xFF)
        return data, undefined

    def give(self, *arrays: Array | None) -> None:
        for array in arrays:
            if array is not None:
                self.by_size.setdefault(array.nbytes, []).append(array.view(np.uint8).ravel())


class Sleeper(Protocol):
    """Lanes that wait for something to change."""

    def wake(self) -> None: ...


@dataclass(eq=False, slots=True)
class Region:
    """Bytes, of which `data[low:high]` may be used. Aliases share all but their names and limits."""

    space: str
    name: str
    data: Array
    low: int
    high: int
    origin: int = 0  # the generic address of data[0], for global memory
    undefined: Array | None = None  # the bits of each byte that nothing has written
    shadow: Shadow | None = None  # None where no race is possible
    writable: bool = True
    namer: Callable[[int], str] | None = None
    start: int = 0  # the offset at which the kernel's pointer points
    released: dict[int, dict[object, Knowledge]] = field(default_factory=dict)  # by offset, then by scope
    sleepers: list[Sleeper] = field(default_factory=list)  # that poll it

    def describe(self, offset: int) -> str:
        if self.namer:
            return f"{self.namer(offset)} in {self.name}"
        return f"byte {offset - self.start} of {self.name}"

    def may_be_unwritten(self, offset: int) -> bool:
        """Of the 16 bytes from there. Tensor memory keeps its own record, so it always may."""
        if self.undefined is None:
            return self.space == "tensor"
        return bool(self.undefined[offset : offset + 16].any())

    def check_bounds(self, first: int, end: int, what: str) -> None:
        if first < self.low or end > self.high:
            stray = first if first < self.low else max(first, self.high)
            if self.space == "shared":
                extent = f"{self.low:#x}..{self.high:#x}"
                place = f"offset {stray:#x} of {self.name}"
            else:
                extent, place = (
                    f"bytes {self.low - self.start}..{self.high - self.start}",
                    self.describe(stray),
                )
            raise Fault("bounds", f"the {what} reaches {place}, which has only {extent}")


class GlobalMemory:
    """The caller's arrays, in place.

    The start of a NumPy allocation lies on 256 bytes, as the start of a GPU's does. Any other pointer keeps
    its host address modulo 256.
    """

    def __init__(self, arrays: Sequence[tuple[str, Array]]) -> None:
        self.arrays = arrays  # held, because the regions borrow their memory
        self.regions: dict[int, Region] = {}
        self.pointers: dict[int, int] = {}  # by id(array)
        extents = {id(array): (*_extent(array), name, array) for name, array in reversed(arrays)}
        group: list[tuple[int, int, str, Array]] = []
        for extent in sorted(extents.values(), key=lambda extent: extent[:3]):
            if group and extent[0] >= max(high for _, high, _, _ in group):
                self._map(group)
                group = []
            group.append(extent)
        if group:
            self._map(group)

    def _map(self, views: list[tuple[int, int, str, Array]]) -> None:
        """Give overlapping views one set of bytes and one shadow."""
        lowest = views[0][0]
        shift = lowest % 256 if lowest % 16 == 0 and lowest == _allocation(views[0][3]) else 0
        first = lowest - (lowest - shift) % WIDEST
        size = -((first - max(high for _, high, _, _ in views)) // WIDEST) * WIDEST
        data = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(first)), np.uint8)
        shadow = Shadow(size // 16) if any(array.flags.writeable for *_, array in views) else None
        common = Region("global", "", data, 0, 0)
        for low, high, name, array in views:
            window = FIRST_GLOBAL_WINDOW + len(self.regions)
            origin = (2 * window + 1 << WINDOW_BITS - 1) + (first - shift) % 256
            start = array.ctypes.data - first
            self.pointers[id(array)] = origin + start
            self.regions[window] = Region(
                "global",
                name,
                data,
                low - first,
                high - first,
                origin,
                shadow=shadow,
                writable=array.flags.writeable,
                start=start,
                released=common.released,
                sleepers=common.sleepers,
            )

    def pointer(self, array: Array) -> int:
        return self.pointers[id(array)]

    def find(self, address: int) -> Region:
        region = self.regions.get(address >> WINDOW_BITS)
        if region is None:
            raise Fault(
                "bounds", f"the address {address:#x} is in none of the arrays that the kernel was given"
            )
        return region


def _allocation(array: Array) -> int:
    return _allocation(array.base) if isinstance(array.base, np.ndarray) else array.ctypes.data


def _extent(array: Array) -> tuple[int, int]:
    return byte_bounds(array) if array.size else (array.ctypes.data, array.ctypes.data)

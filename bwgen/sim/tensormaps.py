"""Tensor maps: their rules, their 128 bytes, and which bytes of a tensor a box covers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from bwgen.isa.descriptors import Swizzle
from bwgen.sim.faults import Fault
from bwgen.sim.values import Array


@dataclass(frozen=True)
class TensorMap:
    """A tiled tensor map over `array`. The numbers are `cuTensorMapEncodeTiled`'s, innermost first."""

    array: Array
    dtype: int
    dims: Sequence[int]
    strides: Sequence[int]  # in bytes, for dimensions 1 and up
    box: Sequence[int]
    swizzle: int = 0
    element_strides: Sequence[int] | None = None
    interleave: int = 0
    l2_promotion: int = 0
    oob_fill: int = 0


ELEMENTS = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32", "tf32", "tf32"]
ELEMENTS += ["b4", "b4_padded", "b6_padded"]
_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6)

# The real bytes are opaque, so these are the simulator's own. They hold everything, so a kernel may copy and
# edit them. The names are those of `tensormap.replace`.
IMAGE = np.dtype(
    {
        "names": [
            *("global_address", "global_stride", "global_dim", "box_dim", "element_stride"),
            *("rank", "elemtype", "swizzle_mode", "swizzle_atomicity", "interleave_layout", "fill_mode"),
        ],
        "formats": ["u8", "5u8", "5u8", "5u2", "5u2", *["u1"] * 6],
        "itemsize": 128,
    }
)


class Footprint(NamedTuple):
    """A box as 16-byte pieces, in the order that shared memory holds them."""

    offsets: Array  # of each piece, from the tensor's base
    lengths: Array | None  # its bytes that lie inside the tensor; None if all of them do


@dataclass(frozen=True)
class Tiling:
    """A tensor map that is known to be legal."""

    address: int
    dtype: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]
    swizzle: int
    interleave: int
    fill: int

    def __post_init__(self) -> None:
        if problem := self._shape_problem() or self._format_problem():
            raise Fault("illegal", f"illegal tensor map: {problem}")
        if self.interleave or self.swizzle > Swizzle.B128_ATOM32.value:
            raise Fault("unsupported", "interleaved tensor maps and swizzles 5 and 6 are not simulated")
        if self.mode is Swizzle.B128_ATOM32 and self.pitch != self.pieces:
            raise Fault("unsupported", "a box narrower than a swizzle of 32-byte atoms is not simulated")

    def _shape_problem(self) -> str | None:
        rank = len(self.dims)
        if not 1 <= rank <= 5 or (len(self.strides) + 1, len(self.box), len(self.steps)) != (rank,) * 3:
            return "it needs 1 to 5 dims, as many box sizes and element strides, and one stride fewer"
        if not all(1 <= dim <= 1 << 32 for dim in self.dims):
            return f"the dims {list(self.dims)} must be from 1 to 2^32"
        if not all(0 <= stride < 1 << 40 and stride % 16 == 0 for stride in self.strides):
            return f"the strides {list(self.strides)} must be multiples of 16 bytes, below 2^40"
        if not all(1 <= size <= 256 for size in self.box):
            return f"the box {list(self.box)} must have sizes from 1 to 256"
        if not all(1 <= step <= 8 for step in self.steps):
            return f"the element strides {list(self.steps)} must be from 1 to 8"
        return f"its base is {self.address % 16} bytes past a multiple of 16" if self.address % 16 else None

    def _format_problem(self) -> str | None:
        if not (0 <= self.dtype < len(_BITS) and 0 <= self.swizzle <= 6 and self.fill in (0, 1)):
            return f"type {self.dtype}, swizzle {self.swizzle} and fill {self.fill} are not all defined"
        if self.box[0] * self.bits % 128:
            return f"a row of the box has {self.box[0] * self.bits / 8:g} bytes, not a multiple of 16"
        if self.swizzle and 16 * self.pieces > (width := 16 << min(self.swizzle, 3)):
            return f"a row of the box has {16 * self.pieces} bytes, more than the swizzle's {width}"
        if self.fill and self.element[0] != "f" and self.element not in ("bf16", "tf32"):
            return "only floating-point types can be filled with NaN"
        if self.element == "b4" and self.dims[0] % 2:
            return "packed 4-bit elements need an even dims[0]"
        if self.padded and (self.box[0] != 128 or self.dims[0] % 128 or self.swizzle in (1, 2)):
            return "padded elements need box[0] = 128, dims[0] a multiple of 128, and a 128B swizzle or none"
        if self.padded and any(number % 32 for number in (self.address, *self.strides)):
            return "padded elements need a base and strides that are multiples of 32 bytes"
        return None

    @property
    def element(self) -> str:
        return ELEMENTS[self.dtype]

    @property
    def bits(self) -> int:
        return _BITS[self.dtype]

    @cached_property
    def padded(self) -> bool:
        return self.element.endswith("padded")

    @cached_property
    def mode(self) -> Swizzle:
        return Swizzle(self.swizzle)

    @cached_property
    def piece_bytes(self) -> int:
        """The bytes of global memory that make 16 of shared memory."""
        return 2 * self.bits if self.padded else 16

    @cached_property
    def pieces(self) -> int:
        """In one row of the box."""
        return self.box[0] * self.bits // 8 // self.piece_bytes

    @cached_property
    def pitch(self) -> int:
        """Pieces from one row to the next in shared memory. A narrow row still takes the swizzle's width."""
        return self.mode.width // 16 if self.swizzle else self.pieces

    @cached_property
    def count(self) -> int:
        """Pieces in the box."""
        return self.pieces * prod(map(len, self._axes))

    @cached_property
    def _axes(self) -> list[Array]:
        return [np.arange(0, size, step) for size, step in zip(self.box[1:], self.steps[1:], strict=True)]

    @cached_property
    def _offsets(self) -> Array:
        offsets = np.arange(self.pieces) * self.piece_bytes
        for axis, stride in zip(self._axes, self.strides, strict=True):
            offsets = np.add.outer(axis * stride, offsets)
        return offsets.ravel()

    def footprint(self, corner: Sequence[int]) -> Footprint:
        if corner[0] * self.bits % 128 or (self.padded and corner[0] % 128):
            rule = "a multiple of 128" if self.padded else "at a multiple of 16 bytes"
            raise Fault("illegal", f"the box starts at coordinate {corner[0]}, which is not {rule}")
        first = corner[0] * self.bits // 8
        offsets = self._offsets + (first + sum(c * s for c, s in zip(corner[1:], self.strides, strict=True)))
        if all(0 <= c <= dim - size for c, dim, size in zip(corner, self.dims, self.box, strict=True)):
            return Footprint(offsets, None)
        starts = first + np.arange(self.pieces) * self.piece_bytes
        lengths = np.clip(self.dims[0] * self.bits // 8 - starts, 0, self.piece_bytes) * (starts >= 0)
        for axis, c, dim in zip(self._axes, corner[1:], self.dims[1:], strict=True):
            lengths = np.multiply.outer((axis >= -c) & (axis < dim - c), lengths)
        return Footprint(offsets, lengths.ravel())

    def four_rows(self, column: int, rows: Sequence[int]) -> Footprint:
        """For gather4 and scatter4."""
        if len(self.dims) != 2 or self.box[1] != 1:
            raise Fault("illegal", "gather4 and scatter4 need a 2-D tensor map with box[1] = 1")
        offsets, lengths = zip(*(self.footprint((column, row)) for row in rows), strict=True)
        whole = np.full(self.pieces, self.piece_bytes)
        return Footprint(
            np.concatenate(offsets), np.concatenate([whole if n is None else n for n in lengths])
        )


def encode(tensor_map: TensorMap, address: int) -> bytes:
    m = tensor_map
    steps = [1] * len(m.dims) if m.element_strides is None else m.element_strides
    lists = [tuple(map(int, numbers)) for numbers in (m.dims, m.strides, m.box, steps)]
    Tiling(address, int(m.dtype), lists[0], lists[1], lists[2], lists[3], m.swizzle, m.interleave, m.oob_fill)
    image = np.zeros((), IMAGE)
    for name, numbers in zip(
        ("global_dim", "global_stride", "box_dim", "element_stride"), lists, strict=True
    ):
        image[name][: len(numbers)] = numbers
    image["global_address"], image["rank"], image["elemtype"] = address, len(m.dims) - 1, m.dtype
    image["swizzle_mode"], image["swizzle_atomicity"] = min(m.swizzle, 3), max(m.swizzle - 3, 0)
    image["fill_mode"] = m.oob_fill
    return image.tobytes()


@lru_cache(maxsize=256)
def decode(data: bytes) -> Tiling:
    image = np.frombuffer(data, IMAGE)[0]
    rank = int(image["rank"]) + 1
    if rank > 5 or not image["global_address"]:
        raise Fault("illegal", "these 128 bytes are not a tensor map")
    return Tiling(
        int(image["global_address"]),
        int(image["elemtype"]),
        tuple(image["global_dim"][:rank].tolist()),
        tuple(image["global_stride"][: rank - 1].tolist()),
        tuple(image["box_dim"][:rank].tolist()),
        tuple(image["element_stride"][:rank].tolist()),
        int(image["swizzle_mode"]) + int(image["swizzle_atomicity"]),
        int(image["interleave_layout"]),
        int(image["fill_mode"]),
    )

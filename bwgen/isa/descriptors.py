"""The descriptors that the tensor cores read. No bit position is written anywhere else."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum

from bwgen.isa.bits import BitLayout, Bits, Choice, Field, Fixed
from bwgen.isa.formats import BF16, E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, F16, F32, I8, I32, TF32, U8, Format


class Swizzle(Enum):
    """How shared memory is permuted. The values are those of `cuTensorMapEncodeTiled`."""

    NONE = 0
    B32 = 1
    B64 = 2
    B128 = 3
    B128_ATOM32 = 4

    @property
    def width(self) -> int:
        """Bytes in one row of the pattern."""
        return 16 << min(self.value, 3)

    @staticmethod
    def of_width(width: int) -> Swizzle:
        return Swizzle(width.bit_length() - 5)

    def __str__(self) -> str:
        return ("none", "32B", "64B", "128B", "128B in 32B atoms")[self.value]


SMEM_DESCRIPTOR = BitLayout(  # PTX ISA, tcgen05, "Shared memory descriptor"
    64,
    start=Field(0, 13, unit=16),
    leading=Field(16, 29, unit=16),
    stride=Field(32, 45, unit=16),
    version=Fixed(46, 48, constant=1),
    base_offset=Field(49, 51, default=0),
    swizzle=Choice(
        61, 63, {Swizzle.NONE: 0, Swizzle.B128_ATOM32: 1, Swizzle.B128: 2, Swizzle.B64: 4, Swizzle.B32: 6}
    ),
)

WGMMA_DESCRIPTOR = BitLayout(  # PTX ISA, wgmma, "Matrix Descriptor Format"
    64,
    start=Field(0, 13, unit=16),
    leading=Field(16, 29, unit=16),
    stride=Field(32, 45, unit=16),
    base_offset=Field(49, 51, default=0),
    swizzle=Choice(62, 63, {Swizzle.NONE: 0, Swizzle.B128: 1, Swizzle.B64: 2, Swizzle.B32: 3}),
)


def _flag(bit: int) -> Field:
    return Field(bit, bit, default=0)


def _operands(types: Mapping[Format, int]) -> dict[str, Bits]:
    return {
        "a_type": Choice(7, 9, types),
        "b_type": Choice(10, 12, types),
        "negate_a": _flag(13),
        "negate_b": _flag(14),
        "a_mn_major": _flag(15),
        "b_mn_major": _flag(16),
        "n": Field(17, 22, unit=8),
    }


def _plain(types: Mapping[Format, int]) -> BitLayout:
    return BitLayout(
        32,
        selector=Field(0, 1, default=0),
        sparse=_flag(2),
        saturate=_flag(3),
        d_type=Choice(4, 5, {F16: 0, F32: 1, I32: 2}),
        **_operands(types),
        m=Field(24, 28, unit=16),
    )


def _scaled(types: Mapping[Format, int]) -> BitLayout:
    return BitLayout(
        32,
        sparse=_flag(2),
        b_scale_id=Field(4, 5, default=0),
        **_operands(types),
        scale_type=Choice(23, 23, {E4M3: 0, E8M0: 1}),
        m=Field(24, 28, unit=16),
        a_scale_id=Field(29, 30, default=0),
    )


_NARROW_FLOATS = {E4M3: 0, E5M2: 1, E2M3: 3, E3M2: 4, E2M1: 5}

INSTRUCTION_DESCRIPTORS = {  # by `.kind`; PTX ISA, tcgen05, "Instruction descriptor"
    "f16": _plain({F16: 0, BF16: 1}),
    "tf32": _plain({TF32: 2}),
    "f8f6f4": _plain(_NARROW_FLOATS),
    "i8": _plain({U8: 0, I8: 1}),
    "mxf8f6f4": _scaled(_NARROW_FLOATS),
    "mxf4": _scaled({E2M1: 1}),
    "mxf4nvf4": _scaled({E2M1: 1}),
}

"""The number formats of the language and of the tensor cores."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, repr=False)
class Format:
    name: str
    bits: int
    dtype_name: str  # in NumPy, once ml_dtypes is imported
    exponent_bits: int = 0  # 0 for an integer
    fraction_bits: int = 0
    signed: bool = True

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def least_exponent(self) -> int:
        """That of the least normal number. e8m0 has no subnormals, and so reaches one lower."""
        return 1 - (1 << self.exponent_bits - 1) + (self.fraction_bits > 0)

    @property
    def sparse_group(self) -> int:
        """The elements of which a sparse operand keeps half. 4-bit ones are kept or dropped in pairs."""
        return {32: 2, 4: 8}.get(self.bits, 4)

    def bytes_of(self, elements: int) -> int:
        """The size of that many densely packed elements."""
        return -(-elements * self.bits // 8)

    def __repr__(self) -> str:
        return self.name


F32 = Format("f32", 32, "float32", 8, 23)
F16 = Format("f16", 16, "float16", 5, 10)
BF16 = Format("bf16", 16, "bfloat16", 8, 7)
E4M3 = Format("e4m3", 8, "float8_e4m3fn", 4, 3)
E5M2 = Format("e5m2", 8, "float8_e5m2", 5, 2)
E3M2 = Format("e3m2", 6, "float6_e3m2fn", 3, 2)
E2M3 = Format("e2m3", 6, "float6_e2m3fn", 2, 3)
E2M1 = Format("e2m1", 4, "float4_e2m1fn", 2, 1)
E8M0 = Format("e8m0", 8, "float8_e8m0fnu", 8, 0, signed=False)
I4 = Format("i4", 4, "int4")
U4 = Format("u4", 4, "uint4", signed=False)
I8 = Format("i8", 8, "int8")
U8 = Format("u8", 8, "uint8", signed=False)
I32 = Format("i32", 32, "int32")
TF32 = Format("tf32", 32, "float32", 8, 10)  # how a tensor core reads an f32; no tensor has this type

FORMATS = {f.name: f for f in (F32, F16, BF16, E4M3, E5M2, E3M2, E2M3, E2M1, E8M0, I4, U4, I8, U8, I32)}

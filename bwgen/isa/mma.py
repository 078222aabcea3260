"""The matrix instructions, as a table. PTX ISA, "Matrix Shape" under wgmma and under tcgen05."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.isa.formats import BF16, E2M1, E2M3, E3M2, E4M3, E5M2, F16, F32, I8, I32, TF32, U8, Format

K_BYTES = 32  # what one instruction reads of each row of A
MAX_N = 256


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    operands: tuple[Format, ...]
    accumulators: tuple[Format, ...]
    slot_bits: int  # what an element takes in shared memory, with its padding
    scaled: bool = False

    @property
    def k(self) -> int:
        """Of a dense instruction. A sparse one covers twice as much."""
        return K_BYTES * 8 // self.slot_bits

    def sum_bits(self, accumulator: Format) -> int:
        """The precision in which it adds."""
        return 11 if accumulator is F16 else 14 if self.name == "f8" else 24

    def multiplies(self, a: Format, b: Format, accumulator: Format | None = None) -> bool:
        if accumulator and (accumulator not in self.accumulators or (accumulator is F16 and a is BF16)):
            return False
        return a in self.operands and b in self.operands and {a, b} != {F16, BF16}


_NARROW_FLOATS = (E4M3, E5M2, E3M2, E2M3, E2M1)

KINDS = (
    Kind("f16", (F16, BF16), (F32, F16), 16),
    Kind("tf32", (TF32,), (F32,), 32),
    Kind("f8", (E4M3, E5M2), (F32, F16), 8),
    Kind("f8f6f4", _NARROW_FLOATS, (F32, F16), 8),
    Kind("i8", (I8, U8), (I32,), 8),
    Kind("mxf4", (E2M1,), (F32,), 4, scaled=True),
    Kind("mxf4nvf4", (E2M1,), (F32,), 4, scaled=True),
    Kind("mxf8f6f4", _NARROW_FLOATS, (F32,), 8, scaled=True),
)

# For each kind with scales: the scale's format, and how many elements share one (twice that if sparse).
BLOCK_SCALES = {
    "mxf4": {("e8m0", 32)},
    "mxf4nvf4": {("e4m3", 16), ("e8m0", 16)},
    "mxf8f6f4": {("e8m0", 32)},
}

# How deep along K one 2,048-byte image of sparse metadata reaches, by the kinds that have a sparse form.
METADATA_DEPTH = {"f16": 128, "tf32": 64, "f8f6f4": 128, "i8": 128}
METADATA_DEPTH |= {"mxf8f6f4": 128, "mxf4": 256, "mxf4nvf4": 256}


def as_multiplied(format: Format) -> Format:
    """How the tensor cores read what is stored in a format."""
    return TF32 if format is F32 else format


def kinds_for(a: Format, b: Format, scale: tuple[str, int] | None = None, sparse: bool = False) -> list[Kind]:
    """The kinds of any target that multiply two formats, under such block scales or none, the best first."""
    if scale and sparse:
        halved = kinds_for(a, b, (scale[0], scale[1] // 2)) if scale[1] % 2 == 0 else []
        return [kind for kind in halved if kind.slot_bits == a.bits]
    return [
        kind
        for kind in KINDS
        if kind.multiplies(a, b) and (scale in BLOCK_SCALES[kind.name] if kind.scaled else scale is None)
    ]


def legal_m(kind: Kind, cta_group: int, sparse: bool) -> tuple[int, ...]:
    """Of tcgen05. The place of sparse metadata is documented only for 128 rows to a CTA."""
    if sparse or (kind.scaled and cta_group == 1):
        return (128 * cta_group,)
    return (64 * cta_group, 128 * cta_group)


def legal_n(kind: Kind, cta_group: int = 1, coarse: bool = False) -> tuple[int, ...]:
    """`coarse` doubles the step, as A in tensor memory and sparse 8-bit operands need."""
    if kind.scaled:
        return (64, 128, 192, 256)
    step = 8 * cta_group * (2 if coarse or kind.name == "i8" else 1)
    narrowest = (8,) if kind.name == "i8" and cta_group == 1 and not coarse else ()
    return (*narrowest, *range(step, MAX_N + 1, step))

"""Between the bits of a format and the f32 or i32 that expressions compute with."""

from __future__ import annotations

from collections.abc import Sequence

from bwgen.ir.builder import Builder
from bwgen.ir.values import Condition, Int, Reg, Type, is_number
from bwgen.isa.formats import BF16, E4M3, E5M2, E8M0, F16, F32, I32, TF32, Format

_F32_BIAS, _F32_FRACTION = 127, 23
_SIGN, _EXPONENT = 0x8000_0000, 0x7F80_0000


def _bias(format: Format) -> int:
    return (1 << format.exponent_bits - 1) - 1


def decode(b: Builder, format: Format, word: Reg, shift: Int = 0) -> Reg:
    """The element at bit `shift` of a word, whatever the other bits hold."""
    if format.bits == 32:
        return word if format is I32 or word.type is Type.F32 else b.compute("mov.b32", Type.F32, word)
    if not format.is_float:
        return b.compute(f"bfe.{'s' if format.signed else 'u'}32", Type.I32, word, shift, format.bits)
    if format is BF16:
        high = is_number(shift, 16)
        return b.compute("and.b32" if high else "shl.b32", Type.F32, word, 0xFFFF_0000 if high else 16)
    if format is F16:
        return _from_half(b, word, int(is_number(shift, 16)))
    if format in (E4M3, E5M2):
        pair = b.halves(word)[shift // 16] if isinstance(shift, int) else b.halves(word >> shift)[0]
        both = b.compute(f"cvt.rn.f16x2.{format}x2", Type.I32, pair)
        return _from_half(b, both, int(isinstance(shift, int) and shift % 16 == 8))
    code = b.compute("bfe.u32", Type.I32, word, shift, format.bits)
    if format is E8M0:  # 0 is 2 ** -127, an f32 subnormal; 255 is NaN
        extreme = b.any(code == 0, code == 255)
        power = b.compute("or.b32", Type.F32, code << _F32_FRACTION, b.select(extreme, 1 << 22, 0))
        b.remember((E8M0, power), code)  # so that a copy need not round it
        return power
    # At the low end of an f32's exponent, the code is the value over a power of two, subnormals included.
    magnitude = (code & (1 << format.bits - 1) - 1) << _F32_FRACTION - format.fraction_bits
    tiny = b.compute("or.b32", Type.F32, magnitude, code << 32 - format.bits & _SIGN)
    return tiny * 2.0 ** (_F32_BIAS - _bias(format))


def zero_unless(b: Builder, condition: Condition, value: Reg) -> Reg:
    result = b.held(b.select(condition, value, 0))
    if (code := b.recalled((E8M0, value))) is not None:
        b.remember((E8M0, result), b.held(b.select(condition, code, 0)))
    return result


def _from_half(b: Builder, word: Reg, half: int) -> Reg:
    return b.compute("cvt.f32.f16", Type.F32, b.halves(word)[half])


def to_float(b: Builder, value: Reg) -> Reg:
    if value.type is Type.PRED:
        return b.held(b.select(value, 1.0, 0.0))
    return value if value.type is Type.F32 else b.compute("cvt.rn.f32.s32", Type.F32, value)


def _to_integer(b: Builder, format: Format, value: Reg) -> Reg:
    if value.type is Type.PRED:
        return b.held(b.select(value, 1, 0))
    whole = value if value.type is Type.I32 else b.compute("cvt.rni.s32.f32", Type.I32, value)
    if format is I32:
        return whole
    lowest = -(1 << format.bits - 1) if format.signed else 0
    return b.binary("max", b.binary("min", whole, lowest + (1 << format.bits) - 1), lowest)


def encode(b: Builder, format: Format, values: Sequence[Reg]) -> tuple[Reg, ...]:
    """Values rounded to nearest even, or up for e8m0, and packed into words."""
    if format is TF32:
        return tuple(b.compute("cvt.rn.tf32.f32", Type.F32, to_float(b, value)) for value in values)
    if format.bits == 32:
        return tuple(
            to_float(b, value) if format is F32 else _to_integer(b, format, value) for value in values
        )
    if not format.is_float:
        mask = (1 << format.bits) - 1
        return tuple(pack(b, [_to_integer(b, format, value) & mask for value in values], format.bits))
    floats = [to_float(b, value) for value in values]
    if format is E8M0:
        return tuple(pack(b, [_power_above(b, value) for value in floats], 8))
    if format.bits < 8:
        return tuple(pack(b, [_narrow_code(b, format, value) for value in floats], format.bits))
    pairs = [(floats[min(low + 1, len(floats) - 1)], floats[low]) for low in range(0, len(floats), 2)]
    if format.bits == 16:
        return tuple(b.compute(f"cvt.rn.{format}x2.f32", Type.I32, *pair) for pair in pairs)
    codes = [b.compute(f"cvt.rn.satfinite.{format}x2.f32", Type.B16, *pair) for pair in pairs]
    # ptxas merges a conversion into the other half of a word only if a `mov` joins them.
    halves = [tuple(codes[first : first + 2]) for first in range(0, len(codes), 2)]
    return tuple(
        b.compute("mov.b32", Type.I32, x) if x[1:] else b.compute("cvt.u32.u16", Type.I32, *x) for x in halves
    )


def _power_above(b: Builder, value: Reg) -> Reg:
    """The e8m0 code of the least power of two that is no smaller. It saturates at both ends."""
    if (code := b.recalled((E8M0, value))) is not None:
        return b.held(code)
    exponent = b.compute("add.s32", Type.I32, _bits_of(b, value), (1 << _F32_FRACTION) - 1) >> _F32_FRACTION
    other = b.select(value != value, 255, 0)
    return b.held(b.select(value > 2.0**-_F32_BIAS, b.binary("min", exponent, 254), other))


def _bits_of(b: Builder, value: Reg) -> Reg:
    return b.compute("mov.b32", Type.I32, value)


def _size_and_binade(b: Builder, format: Format, value: Reg) -> tuple[Reg, Reg]:
    """Its saturated magnitude, and the power of two that sets its last place in a 4- or 6-bit float."""
    bias = _bias(format)
    largest = (2 - 2.0**-format.fraction_bits) * 2.0 ** ((1 << format.exponent_bits) - 1 - bias)
    size = b.binary("min", b.compute("abs.f32", Type.F32, value), largest)
    return size, b.binary("max", b.compute("and.b32", Type.F32, size, _EXPONENT), 2.0 ** (1 - bias))


def _narrow_code(b: Builder, format: Format, value: Reg) -> Reg:
    """As in `cast`, an addition rounds it. The sum's low bits then count last places."""
    size, binade = _size_and_binade(b, format, value)
    spare, sign = _F32_FRACTION - format.fraction_bits, 1 << format.bits - 1
    places = _bits_of(b, b.fma(binade, 2.0**spare, size))
    code = places + (_bits_of(b, binade) >> spare) - (_F32_BIAS + 1 - _bias(format) << format.fraction_bits)
    return code & sign - 1 | _bits_of(b, value) >> 32 - format.bits & sign


def pack(b: Builder, codes: Sequence[Reg], bits: int) -> list[Reg]:
    """Codes whose other bits are zero, end to end from the lowest bit."""
    words: list[Reg] = []
    for number, code in enumerate(codes):
        shift = number * bits % 32
        if shift == 0:
            words.append(code)
            continue
        words[-1] = words[-1] | code << shift
        if shift + bits > 32:
            words.append(code >> 32 - shift)
    return words


def unpack(b: Builder, format: Format, pieces: Sequence[Reg], bits: int, count: int) -> list[Reg]:
    """The first elements of some pieces, which have `bits` each and zeros above those."""
    words, values = pieces if bits == 32 else pack(b, pieces, bits), []
    for number in range(count):
        word, shift = divmod(number * format.bits, 32)
        if shift + format.bits > 32:
            values.append(decode(b, format, words[word] >> shift | words[word + 1] << 32 - shift))
        else:
            values.append(decode(b, format, words[word], shift))
    return values


def cast(b: Builder, format: Format, value: Reg) -> Reg:
    if not format.is_float:
        return _to_integer(b, format, value)
    if format.bits >= 8:
        return decode(b, format, encode(b, format, [value])[0])
    # Hopper has no instruction for these. Adding a number whose last place is the format's rounds to it.
    value = to_float(b, value)
    size, binade = _size_and_binade(b, format, value)
    shifter = binade * 2.0 ** (_F32_FRACTION - format.fraction_bits)
    return b.compute("copysign.f32", Type.F32, value, size + shifter - shifter)

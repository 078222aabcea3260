"""Arithmetic on two neighbouring f32 at once, which saves Blackwell an issue slot. Hopper does one by one."""

from __future__ import annotations

from collections.abc import Sequence

from bwgen.ir.values import Reg, Type
from bwgen.tile.functions import maximum, minimum, polynomial, reciprocal
from bwgen.tile.registers import RegisterTile, apply, broadcast
from bwgen.tile.trace import trace

Operand = RegisterTile | Reg | float

_SHIFTER = 1.5 * 2.0**23  # a sum with it has a whole number in its low bits
# 2 ** x on [0, 1], with the least relative error. A lower degree would show in a logsumexp.
_POWER = (1.0, 0.6931513, 0.24016444, 0.055799913, 0.009017031, 0.0018671302)
# tanh(x) / x as a ratio in x², with the least relative error up to where it is 1 within three ulps.
_TANH_ABOVE = (1.0, 0.1295182, 0.0029790981, 1.1733053e-05)
_TANH_BELOW = (1.0, 0.4628509, 0.023930417, 0.00024264203, 2.5570353e-07)
_TANH_REACH = 7.75


def _in_pairs(opcode: str, x: RegisterTile, *others: Operand) -> RegisterTile:
    b, count = trace().b, len(x.layout.cells)
    if not b.target.has_tmem or count % 2:
        return apply(lambda *values: b.compute(f"{opcode}.f32", Type.F32, *values), x, *others)
    columns = [
        broadcast(each, x.layout) if isinstance(each, RegisterTile) else [b.held(each)] * count
        for each in (x, *others)
    ]
    results: list[Reg] = []
    for first in range(0, count, 2):
        pairs = (paired(column[first : first + 2]) for column in columns)
        results += b.halves(b.compute(f"{opcode}.f32x2", Type.I64, *pairs), Type.F32)
    return RegisterTile.of(x.layout, results)


def paired(values: Sequence[Reg]) -> Reg:
    b = trace().b
    pair: Reg | None = b.recalled(("whole", *values))
    return b.compute("mov.b64", Type.I64, tuple(values)) if pair is None else pair


def packed_add(x: RegisterTile, y: Operand) -> RegisterTile:
    return _in_pairs("add.rn", x, y)


def packed_multiply(x: RegisterTile, y: Operand) -> RegisterTile:
    return _in_pairs("mul.rn", x, y)


def packed_fma(x: RegisterTile, y: Operand, z: Operand) -> RegisterTile:
    return _in_pairs("fma.rn", x, y, z)


def tanh_by_ratio(x: RegisterTile) -> RegisterTile:
    """As close as `tanh`, which takes the special function unit twice where this takes it once."""
    b, square = trace().b, minimum(packed_multiply(x, x), _TANH_REACH**2)
    above = packed_multiply(polynomial(_TANH_ABOVE, square, packed_fma), x)
    ratio = packed_multiply(above, reciprocal(polynomial(_TANH_BELOW, square, packed_fma)))
    return apply(lambda each: b.compute("min.NaN.xorsign.abs.f32", Type.F32, each, 1.0), ratio)


def exp2_by_polynomial(x: RegisterTile) -> RegisterTile:
    """For x under 128, as close as `exp2`, and 0 for -inf. It spares the unit that `exp2` takes."""
    b, x = trace().b, maximum(x, -127.0)
    shifted = _in_pairs("add.rm", x, _SHIFTER + 127)
    fraction = _in_pairs("sub.rn", x, packed_add(shifted, -_SHIFTER - 127))
    power = polynomial(_POWER, fraction, packed_fma)
    # A multiplication keeps a NaN, which an addition to the exponent would not.
    return packed_multiply(power, apply(lambda each: b.compute("shl.b32", Type.F32, each, 23), shifted))

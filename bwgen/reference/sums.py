"""How far a sum may be off: by its accumulation, and by the errors in its operands.

None of these is a worst case, which would let a missing step of K pass. Errors add as a random walk, and
drift where the signs of the terms agree.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from bwgen.isa.formats import BF16, E4M3, F16, F32, Format
from bwgen.lang.nodes import Apply, Cast, Expr, Read
from bwgen.lang.products import MatrixProduct, Side
from bwgen.reference.arrays import contracted
from bwgen.reference.numbers import Values, range_of
from bwgen.reference.patterns import is_softmax

TF32_LOSS = 2.0**-10  # of an operand that is cut to 10 fraction bits
_LONGEST_DRIFT = 8192  # sums that round to nearest drift only along one thread's share of the terms
_DEVIATIONS = 4  # of errors that all take their whole radius; a rounding's deviation is under 0.6 of that


def summation_error(
    terms: Any, magnitudes: Values, total: Values, sum_bits: int, drifting: Any = None
) -> Values:
    """`u * ((4 + √n / 2) * Σ|t| + n / 2 * |Σt|)` for n terms t, where `u = 2^(1 - sum_bits)`.

    Tensor cores cut each term toward zero at the last place of the running sum. Where signs are mixed the
    losses add as a random walk (the first part); where they agree the sum drifts (the second).
    """
    drift = (terms if drifting is None else drifting) / 2 * np.abs(total)
    underflow = terms * (2.0**-25 if sum_bits <= 11 else 2.0**-149)
    spread = (4 + np.sqrt(terms) / 2) * magnitudes + drift
    return np.asarray(spread * 2.0 ** (1 - sum_bits) + underflow * (magnitudes > 0))


def f32_sum_error(terms: Any, magnitudes: Values, total: Values) -> Values:
    return summation_error(terms, magnitudes, total, 24, np.minimum(terms, _LONGEST_DRIFT))


def operand_error(
    x: Values, y: Values, x_radius: Values | None, y_radius: Values | None, masks: Sequence[Values]
) -> Values:
    """Of `Σ x * y`, where each element may be off by its radius."""
    error = np.zeros(())
    if x_radius is not None:
        error = error + _one_sided(x, x_radius, y, masks)
    if y_radius is not None:
        error = error + _one_sided(y, y_radius, x, masks)
    if x_radius is not None and y_radius is not None:
        error = error + contracted(x_radius, y_radius, masks)
    return error


def _one_sided(own: Values, radius: Values, other: Values, masks: Sequence[Values]) -> Values:
    """The errors may all lean one way, or all toward zero, as those of equal values do."""
    worst = contracted(radius, np.abs(other), masks)
    walk = np.sqrt(contracted(radius * radius, other * other, masks))
    drifts = (np.abs(contracted(leaning, other, masks)) for leaning in (radius, np.copysign(radius, own)))
    return np.asarray(np.fmin(worst, _DEVIATIONS * walk + np.maximum(*drifts)))


def rounding_of(product: MatrixProduct, number: int, values: Values, factors: list[Values]) -> Values | None:
    """The most that rounding moves each element of a side, which some of `factors` may multiply first."""
    side, other = product.sides[number], product.sides[1 - number]
    format = _rounded_to(side, other, bool(factors))
    if format is None:
        return None
    magnitudes = np.where(np.isfinite(values), np.abs(values), 0)
    least = np.asarray(2.0**format.least_exponent)  # the subnormals below it are evenly spaced
    is_cast = _is_cast(side) and is_softmax(side.value)
    if format.bits <= 8 and not is_cast:  # weights that are not yet normalised reach 1
        least = least * magnitudes.max(0, initial=0, keepdims=True)
    elif format == F16:
        own = (x for x in factors if np.broadcast(x, values).size == values.size)
        least = reduce(np.multiply, (1 / np.where((x > 0) & (x < 1), x, 1) for x in own), least)
    radius = np.maximum(magnitudes, least) * (magnitudes > 0) * 2.0 ** -(format.fraction_bits + 1)
    if is_cast:  # the reference has rounded too, and at another place
        return np.asarray(2 * np.maximum(radius, least * 2.0 ** -(format.fraction_bits + 1)))
    return np.where(magnitudes > range_of(format)[1], np.inf, radius)


def _rounded_to(side: Side, other: Side, has_factors: bool) -> Format | None:
    """None if the reference's value of the side is the very one that is multiplied."""
    if is_softmax(side.value) and side.format.is_float and side.format != F32:
        return E4M3 if other.format == E4M3 else side.format
    value = _unmasked(side)
    if side.operand or _is_cast(side) or (isinstance(value, Read) and value.tensor.format == side.format):
        is_scaled = has_factors or bool(side.operand and side.operand.scale)
        is_widened = side.format.bits <= 8 and other.format in (BF16, F16)
        return other.format if is_scaled and is_widened and not (side.operand and other.operand) else None
    return None if side.format == F32 else side.format


def _unmasked(side: Side) -> Expr:
    return side.value.operands[1] if side.mask and isinstance(side.value, Apply) else side.value


def _is_cast(side: Side) -> bool:
    value = _unmasked(side)
    return isinstance(value, Cast) and value.format == side.format

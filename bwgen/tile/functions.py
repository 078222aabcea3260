"""Functions of registers and of register tiles, in f32.

`tanh.approx` is not used: its 11 bits would lose the small negative tails of the activations.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from bwgen.ir.builder import as_type, type_of
from bwgen.ir.values import Condition, Reg, Type, Value
from bwgen.isa.formats import F32, Format
from bwgen.tile import codec
from bwgen.tile.registers import RegisterTile, elementwise
from bwgen.tile.scalars import unfused
from bwgen.tile.trace import trace

X = TypeVar("X", Reg, RegisterTile)

_LOG2_E = math.log2(math.e)
_GELU_SLOPE, _GELU_CUBE = 2 * math.sqrt(2 / math.pi), 0.044715

# Chebyshev interpolants, lowest power first, each within 1e-7.
# Φ(-a) exp(a² / 2) / t, in t = 1 / (1 + 0.3 a), for a up to 14:
_TAIL = (
    0.119614435,
    0.120995561,
    0.0983277682,
    0.134021148,
    -0.0643743031,
    0.218315458,
    -0.164318517,
    0.0374184819,
)
# erf(x) / x and tanh(x) / x, in x², for |x| up to _NEAR_ZERO:
_ERF = (1.12837916, -0.376125151, 0.112810264, -0.0266485141, 0.00451446762)
_TANH = (1.0, -0.333332828, 0.133316796, -0.0537679835, 0.0207513491, -0.00584964391)
_NEAR_ZERO = 0.6

# Taylor series in x²: sin(x) / x for |x| up to 1/4, and 2 atanh(x) / x for |x| up to 1/3.
_SINE = (1.0, -1 / 6, 1 / 120)
_ATANH = tuple(2 / odd for odd in range(1, 15, 2))
_TURN = 6.2831854820251465  # 2 π as an f32


def _each(function: Callable[..., Reg], like: X, *others: object) -> X:
    result: Any = elementwise(function)(like, *others)
    return result  # type: ignore[no-any-return]


def _instruction(opcode: str, x: X, *others: X | Value) -> X:
    b = trace().b
    return _each(
        lambda *values: b.compute(opcode, Type.F32, *(as_type(Type.F32, v) for v in values)), x, *others
    )


def _extreme(name: str, x: Value, y: Value) -> Reg:
    b = trace().b
    return b.binary(f"{name}.NaN", x, y) if type_of(x, y) is Type.F32 else unfused(b.binary(name, x, y))


def maximum(x: X, y: X | Value) -> X:
    """NaN if either is."""
    return _each(partial(_extreme, "max"), x, y)


def minimum(x: X, y: X | Value) -> X:
    return _each(partial(_extreme, "min"), x, y)


def where(condition: Condition | RegisterTile, yes: X | float, no: X | float) -> X:
    b = trace().b
    chosen: Any = elementwise(lambda *values: b.held(b.select(*values)))(condition, yes, no)
    return chosen  # type: ignore[no-any-return]


def cast(x: X, format: Format) -> X:
    """The f32 or i32 that storing a value in a format, and reading it back, gives."""
    return _each(lambda value: codec.cast(trace().b, format, trace().b.held(value)), x)


def fma(x: X, y: X | Value, z: X | Value) -> X:
    """`x * y + z`, rounded once. Operators are never fused, so that the bits do not depend on ptxas."""
    return _instruction("fma.rn.f32", x, y, z)


def divide(x: X, y: X) -> X:
    """Correctly rounded, unlike `/`. It calls a subroutine, round which ptxas serialises every wgmma."""
    is_zero = x == 0.0  # which would take the subroutine's slow path
    return where(is_zero, x * (0.0 / y), _instruction("div.rn.f32", where(is_zero, 1.0, x), y))


def exp2(x: X) -> X:
    """One instruction. A result below 2 ** -126 is 0."""
    return _instruction("ex2.approx.ftz.f32", x)


def exp(x: X) -> X:
    return _instruction("ex2.approx.f32", x * _LOG2_E)


def log2(x: X) -> X:
    return _instruction("lg2.approx.f32", x)


def log(x: X) -> X:
    return log2(x) * math.log(2)


def reciprocal(x: X) -> X:
    return _instruction("rcp.approx.ftz.f32", x)


def sqrt(x: X) -> X:
    return _instruction("sqrt.approx.f32", x)


def rsqrt(x: X) -> X:
    return _instruction("rsqrt.approx.f32", x)


def rint(x: X) -> X:
    """The nearest whole f32; a tie goes to the even one."""
    return _instruction("cvt.rni.f32.f32", x)


def floor(x: X) -> X:
    return _instruction("cvt.rmi.f32.f32", x)


def ceil(x: X) -> X:
    return _instruction("cvt.rpi.f32.f32", x)


def floor_divide(x: X, divisor: X | Value) -> X:
    """Python's `//`, for any signs. A divisor of 0 gives 0."""
    return _each(partial(_divided, 0), x, divisor)


def remainder(x: X, divisor: X | Value) -> X:
    """Python's `%`, for any signs. A divisor of 0 gives 0."""
    return _each(partial(_divided, 1), x, divisor)


def _divided(part: int, x: Reg, divisor: Value) -> Reg:
    """That part of `divmod`."""
    b = trace().b
    if type_of(x, divisor) is Type.I32 and isinstance(divisor, int) and divisor > 0:
        sign = b.compute("shr.s32", Type.I32, x, 31)
        quotient = (x ^ sign) // divisor ^ sign
        return x - quotient * divisor if part else quotient
    y = b.held(as_type(x.type, divisor))
    return where(y == 0, 0, (_float_divmod if x.type is Type.F32 else _integer_divmod)(x, y)[part])


def _integer_divmod(x: Reg, y: Reg) -> tuple[Reg, Reg]:
    size = where(y == 0, 1, abs(y))
    whole = abs(x) // size
    quotient = where((x ^ y) >= 0, whole, where(whole * size == abs(x), -whole, ~whole))
    return quotient, x - quotient * y


def _float_divmod(x: Reg, y: Reg) -> tuple[Reg, Reg]:
    """Exact while the quotient is under 2 ** 21: the nearest whole one is then the floor, or one above it."""
    nearest = rint(x / y)
    rest = where(nearest == 0.0, x, fma(-nearest, y, x))  # y may be infinite
    above = (rest != 0.0) & ((rest < 0.0) ^ (y < 0.0))
    quotient = where(above, nearest - 1.0, nearest)
    return where(abs(x) == math.inf, rest, quotient), where(above, rest + y, rest)


def polynomial(coefficients: Sequence[float], x: X, step: Callable[..., X] = fma) -> X:
    total = step(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = step(total, x, coefficient)
    return total


def _logistic(exponent: X) -> X:
    """1 / (1 + 2 ** exponent)"""
    return reciprocal(exp2(exponent) + 1.0)


def _bell(x: X) -> X:
    """exp(-x² / 2)"""
    return exp2(x * x * (-_LOG2_E / 2))


def _normal_tail(x: X) -> X:
    """Φ(-|x|)"""
    t = reciprocal(fma(abs(x), 0.3, 1.0))
    return polynomial(_TAIL, t) * t * _bell(x)


def _normal(x: X) -> X:
    tail = _normal_tail(x)
    return where(x < 0.0, tail, 1.0 - tail)


def _odd(x: X, series: Sequence[float], tail: X) -> X:
    """An odd function that is 1 - 2 * tail for large x. Near zero that difference would cancel."""
    far = _instruction("copysign.f32", x, fma(tail, -2.0, 1.0))
    return where(abs(x) < _NEAR_ZERO, polynomial(series, x * x) * x, far)


def _gelu_gate(x: X) -> X:
    """(1 + tanh(u)) / 2, as sigmoid(2 u)."""
    return _logistic(fma(x * x, -_LOG2_E * _GELU_SLOPE * _GELU_CUBE, -_LOG2_E * _GELU_SLOPE) * x)


def _gated_grad(gate: X, x_slope: X) -> X:
    """The derivative of x * sigmoid(u), given sigmoid(u) and x u'."""
    return fma(gate * (1.0 - gate), x_slope, gate)


def _within_a_turn(angle: X) -> X:
    """`sin.approx` and `cos.approx` lose a bit for each doubling of the angle."""
    turns = rint(angle * (1 / math.tau))
    return fma(turns, _TURN - math.tau, fma(turns, -_TURN, angle))


@elementwise
def sin(x: X) -> X:
    angle = _within_a_turn(x)
    near_zero = polynomial(_SINE, angle * angle) * angle
    return where(abs(angle) < 0.25, near_zero, _instruction("sin.approx.f32", angle))


@elementwise
def cos(x: X) -> X:
    return _instruction("cos.approx.f32", _within_a_turn(x))


@elementwise
def softplus(x: X) -> X:
    """log(1 + e) is 2 atanh(e / (2 + e)), which keeps its precision for a small e."""
    small = exp2(abs(x) * -_LOG2_E)
    ratio = small * reciprocal(small + 2.0)
    return fma(polynomial(_ATANH, ratio * ratio), ratio, relu(x))


@elementwise
def tanh(x: X) -> X:
    return _odd(x, _TANH, _logistic(abs(x) * (2 * _LOG2_E)))


@elementwise
def erf(x: X) -> X:
    return _odd(x, _ERF, _normal_tail(x * math.sqrt(2)))


@elementwise
def sigmoid(x: X) -> X:
    return _logistic(x * -_LOG2_E)


def relu(x: X) -> X:
    return maximum(x, 0)


@elementwise
def gelu(x: X) -> X:
    return x * _normal(x)


@elementwise
def gelu_tanh(x: X) -> X:
    return x * _gelu_gate(x)


@elementwise
def silu(x: X) -> X:
    return x * sigmoid(x)


def relu_grad(x: X) -> X:
    return cast(x > 0.0, F32)


@elementwise
def gelu_grad(x: X) -> X:
    return fma(x * (1 / math.sqrt(2 * math.pi)), _bell(x), _normal(x))


@elementwise
def gelu_tanh_grad(x: X) -> X:
    return _gated_grad(_gelu_gate(x), fma(x * x, 3 * _GELU_SLOPE * _GELU_CUBE, _GELU_SLOPE) * x)


@elementwise
def silu_grad(x: X) -> X:
    return _gated_grad(sigmoid(x), x)

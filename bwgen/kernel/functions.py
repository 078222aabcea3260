"""The functions of the language, in f32.

`tanh.approx` is not used: its 11 bits would lose the small negative tails of the activations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import e, log, log2, pi, sqrt

from bwgen.ir.builder import Builder
from bwgen.ir.values import Reg, Type, Value

_LOG2_E = log2(e)
_GELU_SLOPE, _GELU_CUBE = 2 * sqrt(2 / pi), 0.044715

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


def _instruction(opcode: str) -> Callable[..., Reg]:
    """`{}` in the opcode stands for the operands' type."""
    return lambda b, *operands: b.compute(opcode.format(operands[0].type.value), operands[0].type, *operands)


def _extreme(name: str) -> Callable[[Builder, Reg, Value], Reg]:
    def emit(b: Builder, x: Reg, y: Value) -> Reg:
        if x.type is Type.F32:
            return b.binary(f"{name}.NaN", x, y)
        # ptxas drops an operand's negation when it fuses two of these (pytorch/pytorch#190973).
        # A prmt that moves nothing keeps them apart.
        extreme = b.binary(name, x, y)
        return b.compute("prmt.b32", Type.I32, extreme, extreme, 0x3210)

    return emit


def _comparison(relation: str) -> Callable[[Builder, Reg, Reg], Reg]:
    return lambda b, x, y: b.compare("neu" if relation == "ne" and x.type is Type.F32 else relation, x, y)


_abs = _instruction("abs.{}")
_exp2 = _instruction("ex2.approx.ftz.f32")
_reciprocal = _instruction("rcp.approx.ftz.f32")
maximum = _extreme("max")


def floor_divide(b: Builder, x: Reg, divisor: Reg | int) -> Reg:
    sign = b.compute("shr.s32", Type.I32, x, 31)
    return (x ^ sign) // divisor ^ sign


def _polynomial(b: Builder, coefficients: Sequence[float], x: Reg) -> Reg:
    total = b.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = b.fma(total, x, coefficient)
    return total


def _logistic(b: Builder, exponent: Reg) -> Reg:
    """1 / (1 + 2 ** exponent)"""
    return _reciprocal(b, _exp2(b, exponent) + 1.0)


def _sigmoid(b: Builder, x: Reg) -> Reg:
    return _logistic(b, x * -_LOG2_E)


def _bell(b: Builder, x: Reg) -> Reg:
    """exp(-x² / 2)"""
    return _exp2(b, x * x * (-_LOG2_E / 2))


def _normal_tail(b: Builder, x: Reg) -> Reg:
    """Φ(-|x|)"""
    t = _reciprocal(b, b.fma(_abs(b, x), 0.3, 1.0))
    return _polynomial(b, _TAIL, t) * t * _bell(b, x)


def _normal(b: Builder, x: Reg) -> Reg:
    tail = _normal_tail(b, x)
    return b.select(x < 0.0, tail, 1.0 - tail)


def _odd(b: Builder, x: Reg, series: Sequence[float], tail: Reg) -> Reg:
    """An odd function that is 1 - 2 * tail for large x. Near zero that difference would cancel."""
    far = b.compute("copysign.f32", Type.F32, x, b.fma(tail, -2.0, 1.0))
    return b.select(_abs(b, x) < _NEAR_ZERO, _polynomial(b, series, x * x) * x, far)


def _gelu_gate(b: Builder, x: Reg) -> Reg:
    """(1 + tanh(u)) / 2, as sigmoid(2 u)."""
    return _logistic(b, b.fma(x * x, -_LOG2_E * _GELU_SLOPE * _GELU_CUBE, -_LOG2_E * _GELU_SLOPE) * x)


def _gated_grad(b: Builder, gate: Reg, x_slope: Reg) -> Reg:
    """The derivative of x * sigmoid(u), given sigmoid(u) and x u'."""
    return b.fma(gate * (1.0 - gate), x_slope, gate)


FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "+": lambda b, x, y: x + y,
    "-": lambda b, x, y: x - y,
    "*": lambda b, x, y: x * y,
    "/": _instruction("div.full.f32"),  # div.rn calls a subroutine, around which ptxas serialises every wgmma
    "//": floor_divide,
    "neg": _instruction("neg.{}"),
    "<": _comparison("lt"),
    "<=": _comparison("le"),
    ">": _comparison("gt"),
    ">=": _comparison("ge"),
    "==": _comparison("eq"),
    "!=": _comparison("ne"),
    "and": _instruction("and.pred"),
    "or": _instruction("or.pred"),
    "not": _instruction("not.pred"),
    "where": Builder.select,
    "maximum": maximum,
    "minimum": _extreme("min"),
    "abs": _abs,
    "exp": lambda b, x: b.compute("ex2.approx.f32", Type.F32, x * _LOG2_E),
    "log": lambda b, x: b.compute("lg2.approx.f32", Type.F32, x) * log(2),
    "sqrt": _instruction("sqrt.approx.f32"),
    "rsqrt": _instruction("rsqrt.approx.f32"),
    "tanh": lambda b, x: _odd(b, x, _TANH, _logistic(b, _abs(b, x) * (2 * _LOG2_E))),
    "erf": lambda b, x: _odd(b, x, _ERF, _normal_tail(b, x * sqrt(2))),
    "sigmoid": _sigmoid,
    "relu": lambda b, x: maximum(b, x, 0.0),
    "gelu": lambda b, x: x * _normal(b, x),
    "gelu_tanh": lambda b, x: x * _gelu_gate(b, x),
    "silu": lambda b, x: x * _sigmoid(b, x),
    "relu_grad": lambda b, x: b.select(x > 0.0, 1.0, 0.0),
    "gelu_grad": lambda b, x: b.fma(x * (1 / sqrt(2 * pi)), _bell(b, x), _normal(b, x)),
    "gelu_tanh_grad": lambda b, x: _gated_grad(
        b, _gelu_gate(b, x), b.fma(x * x, 3 * _GELU_SLOPE * _GELU_CUBE, _GELU_SLOPE) * x
    ),
    "silu_grad": lambda b, x: _gated_grad(b, _sigmoid(b, x), x),
}

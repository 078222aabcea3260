"""The functions and the roundings of the language, in float64 and int64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bwgen.isa.formats import E8M0, Format

Values = NDArray[Any]

_CUBIC = 0.044715
_TANH_SCALE = math.sqrt(2 / math.pi)


def _each(function: Callable[[float], float], x: Values) -> Values:
    return np.fromiter(map(function, np.ravel(x)), np.float64, np.size(x)).reshape(np.shape(x))


def _sigmoid(x: Values) -> Any:
    return 1 / (1 + np.exp(-x))


def _normal_cdf(x: Values) -> Any:
    return _each(math.erfc, -x / math.sqrt(2)) / 2


def gelu_tanh_logit(x: Values) -> Any:
    """`(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, which keeps its precision in the negative tail."""
    return 2 * _TANH_SCALE * x * (1 + _CUBIC * x * x)


def _gelu_tanh_grad(x: Values) -> Any:
    logit, slope = gelu_tanh_logit(x), 2 * _TANH_SCALE * (1 + 3 * _CUBIC * x * x)
    return _sigmoid(logit) * (1 + x * slope * _sigmoid(-logit))


def _mixed(x: Values) -> Any:
    """The finaliser of MurmurHash3."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _uniform(*keys: Values) -> Any:
    state = np.zeros((), np.uint32)
    for key in keys:
        state = _mixed(state ^ _mixed((key + 0x9E3779B9).astype(np.uint32)))
    return (state >> 8) * 2.0**-24


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": lambda x, y: np.where(y == 0, 0, np.floor_divide(x, y)),
    "%": lambda x, y: np.where(y == 0, 0, np.remainder(x, y)),
    "neg": np.negative,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "abs": np.abs,
    "round": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "uniform": _uniform,
    "softplus": lambda x: np.logaddexp(x, 0.0),
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "erf": lambda x: _each(math.erf, x),
    "sigmoid": _sigmoid,
    "relu": lambda x: np.maximum(x, 0.0),
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_tanh": lambda x: x * _sigmoid(gelu_tanh_logit(x)),
    "silu": lambda x: x * _sigmoid(x),
    "relu_grad": lambda x: np.where(x > 0, 1.0, 0.0),
    "gelu_grad": lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    "gelu_tanh_grad": _gelu_tanh_grad,
    "silu_grad": lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x)),
}


def applied(function: str, *operands: Values) -> Values:
    result = np.asarray(FUNCTIONS[function](*operands))
    return wrapped(result) if result.dtype == np.int64 else result


def wrapped(integers: Values) -> Values:
    return integers.astype(np.int32).astype(np.int64)


def _facts(format: Format) -> Any:
    describe: Any = ml_dtypes.finfo if format.is_float else ml_dtypes.iinfo
    return describe(format.dtype_name)


def range_of(format: Format) -> tuple[float, float]:
    """The least and the greatest finite value."""
    return float(_facts(format).min), float(_facts(format).max)


def saturated(values: Values, format: Format) -> Values:
    return np.clip(values, *range_of(format)) if format.bits <= 8 else values


def unit_in_last_place(values: Values, format: Format) -> Values:
    least = float(_facts(format).smallest_normal)
    _, exponent = np.frexp(np.maximum(np.abs(values), least))
    return np.asarray(np.ldexp(1.0, exponent - 1 - format.fraction_bits))


def rounded(values: Values, format: Format) -> Values:
    """What storing the values in `format` and reading them back gives."""
    least, greatest = range_of(format)
    values = np.asarray(values, np.float64)
    if not format.is_float:
        return np.asarray(np.clip(np.rint(np.nan_to_num(values)), least, greatest), np.int64)
    if format == E8M0:  # up, so that what a scale divides stays within its range
        fraction, exponent = np.frexp(np.clip(values, least, greatest))
        return np.where(np.isnan(values), np.nan, np.ldexp(1.0, exponent - (fraction == 0.5)))
    if format.bits == 32:
        with np.errstate(over="ignore"):
            return values.astype(np.float32).astype(np.float64)
    if format.bits < 8:  # these have no NaN, and `cvt` gives their largest value for it
        values = np.where(np.isnan(values), greatest, values)
    values = saturated(values, format)
    unit = unit_in_last_place(values, format)
    nearest = np.rint(values / unit) * unit
    return np.where(np.abs(nearest) > greatest, np.copysign(np.inf, nearest), nearest)

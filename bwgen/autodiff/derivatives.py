"""The derivative of each function and operator by each of its operands."""

from __future__ import annotations

import math
from functools import cache

from bwgen.lang import load
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.terms import Graph

_ROOT, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_SLOPE = f"({2 * _ROOT} * (1 + {3 * _CUBIC} * x * x))"  # of the logit of `gelu_tanh`
_GATE = f"sigmoid({2 * _ROOT} * x * (1 + {_CUBIC} * x * x))"

# In the operands `x` and `z`, and the result `y`. A function that is missing is constant almost everywhere.
DERIVATIVES: dict[str, tuple[str, ...]] = {
    "+": ("1", "1"),
    "-": ("1", "-1"),
    "*": ("z", "x"),
    "/": ("1 / z", "-x / z / z"),
    "%": ("z != 0", "-(x // z)"),
    "neg": ("-1",),
    "abs": ("where(x > 0, 1.0, where(x < 0, -1.0, 0))",),
    "relu": ("where(x > 0, 1.0, 0)",),
    "exp": ("y",),
    "exp2": (f"{math.log(2)} * y",),
    "log": ("1 / x",),
    "log2": (f"{1 / math.log(2)} / x",),
    "sqrt": ("0.5 / y",),
    "rsqrt": ("-0.5 * y * y * y",),
    "sin": ("cos(x)",),
    "cos": ("-sin(x)",),
    "tanh": ("1 - y * y",),
    "erf": (f"{2 / math.sqrt(math.pi)} * exp(-x * x)",),
    "sigmoid": ("y * (1 - y)",),
    "softplus": ("sigmoid(x)",),
    "gelu": ("gelu_grad(x)",),
    "gelu_tanh": ("gelu_tanh_grad(x)",),
    "silu": ("silu_grad(x)",),
    "gelu_grad": (f"{_ROOT / 2} * exp(-0.5 * x * x) * (2 - x * x)",),
    "gelu_tanh_grad": (
        f"{_GATE} * (1 - {_GATE})"
        f" * (2 * {_SLOPE} + x * x * {12 * _ROOT * _CUBIC} + x * {_SLOPE} * {_SLOPE} * (1 - 2 * {_GATE}))",
    ),
    "silu_grad": ("sigmoid(x) * (1 - sigmoid(x)) * (2 + x * (1 - 2 * sigmoid(x)))",),
    # As in torch, operands that tie take half each.
    "maximum": ("where(x >= z, where(x == z, 0.5, 1), 0)", "where(z >= x, where(x == z, 0.5, 1), 0)"),
    "minimum": ("where(x <= z, where(x == z, 0.5, 1), 0)", "where(z <= x, where(x == z, 0.5, 1), 0)"),
}
# As `torch.clamp` does, a value that lies on its bound takes all.
CLAMPED = {
    "maximum": ("where(x >= z, 1.0, 0)", "where(z >= x, 1.0, 0)"),
    "minimum": ("where(x <= z, 1.0, 0)", "where(z <= x, 1.0, 0)"),
}


@cache
def _parsed(formula: str) -> Expr:
    text = f"kernel derivative {{\n in x: f32; in z: f32; in y: f32; out d: f32[]; d[] = {formula} }}"
    return Graph().convert(load(text).mathematics.equations[0].value, "f32")


def evaluated(graph: Graph, formula: str, operands: tuple[Expr, ...], result: Expr) -> Expr:
    values, expr = {"x": operands[0], "z": operands[-1], "y": result}, _parsed(formula)
    return graph.replaced(expr, {x: values[x.tensor.name] for x in expr.walk() if isinstance(x, Read)})

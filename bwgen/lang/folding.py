"""Operations on numbers alone, done by the compiler in the arithmetic that the kernel would use."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from functools import cache

from bwgen.isa.formats import F32
from bwgen.lang.nodes import Apply, Cast, Expr, Number
from bwgen.lang.terms import Affine, affine

_FUNCTIONS: dict[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "exp": math.exp,
    "exp2": math.exp2,
    "log": math.log,
    "log2": math.log2,
    "sqrt": math.sqrt,
    "rsqrt": lambda x: 1 / math.sqrt(x),
}


def without_idle_casts(expr: Expr) -> Expr:
    """`f32(x)` of an f32 says only what an operand is rounded to."""
    while isinstance(expr, Cast) and expr.format == F32 and expr.operand.kind == "f32":
        expr = expr.operand
    return expr


def folded(expr: Expr) -> Expr:
    """`expr` as a Number if it is f32 and has only Numbers under it. Integers are folded by `affine`."""
    expr = without_idle_casts(expr)
    values = [child.value for child in expr.children if isinstance(child, Number)]
    if expr.kind != "f32" or len(values) != len(expr.children):
        return expr
    if isinstance(expr, Number):
        value = expr.value
    elif isinstance(expr, Cast) and expr.format == F32:
        value = values[0]
    elif isinstance(expr, Apply) and expr.function in _FUNCTIONS:
        try:
            value = _FUNCTIONS[expr.function](*values)
        except (ArithmeticError, ValueError):  # Python raises where the kernel gives Inf or NaN
            return expr
    else:
        return expr
    return Number(kind="f32", value=_nearest_f32(value), span=expr.span)


def constant(expr: Expr) -> int | float | None:
    """The value of a formula of numbers alone."""
    forms: dict[Expr, Affine | None] = {}

    @cache
    def simplest(node: Expr) -> Expr:
        if (form := affine(node, forms)) and form.index is None:
            return Number(kind="i32", value=form.plus, span=node.span)
        return folded(node.with_children(simplest))

    value = simplest(expr)
    return value.value if isinstance(value, Number) else None


def _nearest_f32(value: float) -> float:
    try:
        return float(struct.unpack("<f", struct.pack("<f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)

"""`**`, written with the other operations, so that nothing after the checker needs to know it."""

from __future__ import annotations

from functools import partial

from bwgen.diagnostics import quoted
from bwgen.errors import Span
from bwgen.lang.folding import constant
from bwgen.lang.nodes import Expr
from bwgen.lang.refusal import refusal
from bwgen.lang.terms import Graph
from bwgen.signature import LARGEST_I32

_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}


def power(graph: Graph, base: Expr, exponent: Expr, span: Span) -> Expr:
    """An i32 only for an i32 to a whole exponent that is not negative, as in Python."""
    apply = partial(graph.apply, span=span)
    count = constant(exponent)
    if isinstance(count, int) and count >= 0 and base.kind != "f32":
        return _repeated(graph, graph.convert(base, "i32"), count, span)
    base = graph.convert(base, "f32")
    if count is not None and abs(count) <= LARGEST_I32 and count == int(count):
        product = _repeated(graph, base, abs(int(count)), span)
        return product if count >= 0 else apply("/", graph.number(1.0, span), product)
    if count in _ROOTS:
        return apply(_ROOTS[count], base)
    if count is None and not (constant(base) or 0) > 0:
        message = (
            f"an exponent is a number, unless the base is a positive one, and {quoted(exponent.span)} varies"
        )
        raise refusal("bad-power", message, exponent.span, fix="for a positive x, write `exp(y * log(x))`")
    return apply("exp2", apply("*", graph.convert(exponent, "f32"), apply("log2", base)))


def _repeated(graph: Graph, base: Expr, count: int, span: Span) -> Expr:
    """By squaring."""
    if count == 0:
        return graph.number(1.0 if base.kind == "f32" else 1, span)
    product = base
    for bit in f"{count:b}"[1:]:
        product = graph.apply("*", product, product, span=span)
        if bit == "1":
            product = graph.apply("*", product, base, span=span)
    return product

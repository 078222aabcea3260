"""The masks in a formula, however they are written: the conditions without which it is -inf, or 0.

Each condition in it is taken to be false in turn, and the formula is simplified to see what is left.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache

from bwgen.isa.formats import BF16, F16, F32
from bwgen.lang.conditions import all_of, applied, conjuncts, stretch_of
from bwgen.lang.folding import constant
from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Number, Read
from bwgen.lang.terms import Graph, Index, Reduce, free_indices, outermost_reductions
from bwgen.signature import Size

_HUGE = 1e9  # a score that is this far below the others has no weight
_LIMITS: dict[tuple[str, float], float] = {
    **{(function, -math.inf): 0.0 for function in ("sigmoid", "relu", "softplus")},
    **{(function, 0): 0.0 for function in ("relu", "tanh", "silu", "gelu", "gelu_tanh")},
    **{(function, 0): -math.inf for function in ("log", "log2")},
}


def unmasked(graph: Graph, value: Expr, otherwise: float = -math.inf) -> tuple[list[Expr], Expr]:
    """The conditions outside which it is that number, and its value inside them."""
    mask: list[Expr] = []
    for condition in _conditions_in(value):
        for holds in (True, False):
            assumption = _Assumption(graph, condition, not holds)
            if _number(assumption.simplest(value)) != otherwise:
                continue
            own = condition if holds else graph.apply("not", condition, span=condition.span)
            if proviso := all_of(assumption.provisos):
                mask += [_unless(graph, part, proviso) for part in conjuncts(own)]
            else:
                mask += conjuncts(own)
                value = _Assumption(graph, condition, holds).simplest(value)
            break
    return [graph.replaced(part, {}) for part in mask], value


def outweighed(graph: Graph, scores: Expr, mask: list[Expr], key: Index, keys: Size) -> list[Expr]:
    """The mask that a softmax gets from -1e9 in place of -inf, in the rows that it leaves any key to."""
    huge: dict[Expr, Expr] = {
        x: graph.number(math.copysign(math.inf, x.value), x.span)
        for x in _outside_reductions(scores)
        if isinstance(x, Number) and x.kind == "f32" and _HUGE <= abs(x.value) < math.inf
    }
    own, left = unmasked(graph, graph.replaced(scores, huge)) if huge else ([], scores)
    first, end, rest = stretch_of(all_of([*mask, *own]), key)
    is_in_doubt = any(  # whether the keys that are left may have such a score too
        (isinstance(x, Read) and x.kind == "f32" and key in free_indices(x)) or x in huge.values()
        for x in _outside_reductions(left)
    )
    if rest or is_in_doubt or not own:
        return []
    span, count = scores.span, graph.extent(keys, scores.span)
    sees = applied(
        *(graph, span, "<"),
        applied(graph, span, "maximum", first, 0) if first else 0,
        applied(graph, span, "minimum", end, count) if end else count,
    )
    return [graph.replaced(_unless(graph, part, sees), {}) for part in own]


def bounds_of(
    graph: Graph, mask: Sequence[Expr], key: Index, keys: Size
) -> tuple[Expr | None, Expr | None, list[Expr]]:
    """The first key that a mask leaves, the end of those, and its other conditions."""
    by_score = [part for part in mask if outermost_reductions(part)]
    first, end, rest = stretch_of(all_of(part for part in mask if part not in by_score), key)
    if whole_rows := all_of(part for part in conjuncts(rest) if key not in free_indices(part)):
        end = graph.masked(whole_rows, end or graph.extent(keys, whole_rows.span))
    return first, end, [*by_score, *(part for part in conjuncts(rest) if key in free_indices(part))]


def is_positive(expr: Expr, depth: int = 8) -> bool:
    """In every call that has anything to compute."""
    if isinstance(expr, Apply) and expr.function in ("*", "/", "sqrt", "rsqrt"):
        return depth > 0 and all(is_positive(operand, depth - 1) for operand in expr.operands)
    if isinstance(expr, Apply) and expr.function == "exp2":  # as a power of a dim is
        return all(isinstance(x, Number | Extent) for x in expr.walk() if not isinstance(x, Apply | Cast))
    if isinstance(expr, Cast) and expr.format is F32:
        return is_positive(expr.operand, depth)
    return isinstance(expr, Extent) or (not expr.children and 0 < (constant(expr) or 0) < math.inf)


def _unless(graph: Graph, part: Expr, proviso: Expr) -> Expr:
    return graph.apply("or", part, graph.apply("not", proviso, span=part.span), span=part.span)


def _outside_reductions(root: Expr) -> list[Expr]:
    """From the outside in."""
    found = {root: None}
    for node in (pending := [root]):
        fresh = [x for x in dict.fromkeys(node.children) if x not in found and not isinstance(node, Reduce)]
        found |= dict.fromkeys(fresh)
        pending += fresh
    return pending


def _conditions_in(value: Expr) -> Iterator[Expr]:
    users = (x for x in _outside_reductions(value) if x.kind != "bool" and isinstance(x, Apply | Cast))
    return iter(dict.fromkeys(x.children[0] for x in users if x.children[0].kind == "bool"))


def _number(expr: Expr) -> float | None:
    return None if free_indices(expr) or outermost_reductions(expr) else constant(expr)


class _Assumption:
    """Formulas where a condition is known. What a mask hides is taken to be finite."""

    def __init__(self, graph: Graph, condition: Expr, holds: bool) -> None:
        self.graph, self.condition, self.holds = graph, condition, holds
        self.provisos: list[Expr] = []  # that the results also rely on
        self.simplest = cache(self._simplest)

    def _simplest(self, expr: Expr) -> Expr:
        if not isinstance(expr, Apply | Cast) or expr.kind == "bool":
            return expr
        if expr.children[0] is self.condition:
            is_choice = isinstance(expr, Apply)
            return self.simplest(expr.children[2 - self.holds]) if is_choice else self._as(expr, self.holds)
        new = expr.with_children(self.simplest)
        if new.children == expr.children:
            return expr
        numbers = [_number(child) for child in new.children]
        if isinstance(new, Cast):
            is_kept = new.format in (F32, BF16, F16) and numbers[0] in (0, 1, math.inf, -math.inf)
            return self._as(new, numbers[0] or 0) if is_kept else self.graph.add(new)
        if (limit := _LIMITS.get((new.function, numbers[0] or 0))) is not None and numbers[0] is not None:
            return self._as(new, limit)
        if (value := _number(new)) is not None:
            return self._as(new, value)
        return self._absorbed(new, numbers) or self.graph.add(new)

    def _as(self, expr: Expr, value: float) -> Expr:
        return self.graph.number(float(value) if expr.kind == "f32" else int(value), expr.span)

    def _absorbed(self, expr: Apply, numbers: list[float | None]) -> Expr | None:
        function, (x, y) = expr.function, (expr.operands[0], expr.operands[-1])
        if function == "where":
            return y if numbers[1] is not None and numbers[1] == numbers[2] else None
        if function not in ("+", "-", "*", "/"):
            return None
        is_second = numbers[1] is not None and not math.isinf(numbers[0] or 0)
        number, other = (numbers[1], x) if is_second else (numbers[0], y)
        if number is None or (function == "/" and is_second):
            return None
        if function in ("+", "-"):
            if math.isinf(number):
                return self._as(expr, -number if function == "-" and is_second else number)
            return other if number == 0 and (is_second or function == "+") else None
        if math.isinf(number) and outermost_reductions(other):
            return None
        if math.isinf(number) and not is_positive(other):
            self.provisos.append(self.graph.apply(">", other, self._as(other, 0), kind="bool", span=x.span))
        if math.isinf(number) or number == 0:
            return self._as(expr, number)
        return other if number == 1 and function == "*" else None

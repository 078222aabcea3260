"""An equation of the rows family in a form whose loads are vectors along its last index.

A short convolution needs that, whichever of its axes is contiguous.
"""

from __future__ import annotations

from functools import partial, reduce

from bwgen.fuse.questions import Questions, volume
from bwgen.fuse.temporaries import Scope, Temporaries
from bwgen.lang.conditions import applied
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.terms import (
    Equation,
    Graph,
    Index,
    Reduce,
    affine,
    free_indices,
    outermost_reductions,
    positions_in,
)
from bwgen.signature import Call

_MOST_TAPS = 8
_LARGE = 1 << 22  # elements, that take a few times as long as a further kernel does to start
_LEAST_READS = 64  # of each element of a tensor, for its copy to cost next to nothing
_REASON = "It is small and read often, and as it lies each element would take a load of its own."


def with_vectors(temporaries: Temporaries, questions: Questions, equation: Equation) -> Equation:
    if not (equation.is_plain and equation.indices):
        return equation
    graph, (*_, column) = temporaries.graph, equation.indices
    streams = [
        x for x in equation.walk() if isinstance(x, Read) and positions_in(x) >= equation.indices.keys()
    ]

    def runs_along(call: Call, read: Read, *indices: Index) -> bool:
        axis = call.layout(read.tensor).axis
        return axis is not None and {*indices} <= positions_in(read.indices[axis])

    def is_streamed(call: Call, *indices: Index) -> bool:
        is_large = volume(call, equation.indices.values()) >= _LARGE
        return is_large and any(runs_along(call, read, column, *indices) for read in streams)

    def rule(expr: Expr, scope: Scope) -> Expr | None:
        if column not in free_indices(expr):
            return expr
        if (
            isinstance(expr, Reduce)
            and _is_short_sum(expr)
            and _overlaps(graph, expr, column)
            and questions.ask(lambda call: is_streamed(call, expr.index))
        ):
            taps = (((expr.index, graph.number(n, expr.span)),) for n in range(expr.size.times))
            return reduce(
                partial(applied, graph, expr.span, "+"), (graph.substitute(expr.body, x) for x in taps)
            )
        if not (isinstance(expr, Read) and _is_table(expr, column)):
            return None
        others = [size for index, size in equation.indices.items() if index not in free_indices(expr)]
        if questions.ask(
            lambda call: (
                is_streamed(call)
                and volume(call, others) >= _LEAST_READS
                and not runs_along(call, expr, column)
            )
        ):
            axes = dict(sorted(scope.items(), key=lambda axis: axis[0] == column))
            return temporaries.store(
                expr, axes, f"{expr.tensor.name}_copy", _REASON, expr.tensor.format, in_order=True
            )
        return None

    return temporaries.rewritten(equation, rule) if streams else equation


def _is_short_sum(total: Reduce) -> bool:
    is_short = total.size.dim is None and 0 < total.size.times <= _MOST_TAPS
    return is_short and total.function == "sum" and not outermost_reductions(total.body)


def _overlaps(graph: Graph, total: Reduce, column: Index) -> bool:
    """Or else each column has terms of its own, as in pooling, and the vectors had better run along those."""
    first = graph.substitute(total.body, ((total.index, graph.number(0, total.span)),))
    forms = (affine(at) for x in first.walk() if isinstance(x, Read) for at in x.indices)
    return not any(form and form.index == column and form.times >= max(total.size.times, 4) for form in forms)


def _is_table(read: Read, column: Index) -> bool:
    """Whether it is an input of whole bytes, at the column itself and at other plain subscripts."""
    is_plain = len(read.indices) > 1 and not any(subscript.children for subscript in read.indices)
    return (
        is_plain
        and read.tensor.role == "in"
        and read.tensor.format.bits >= 8
        and column in positions_in(read)
    )

"""Rows that each choose their weights, as in `x[m, k] * w[expert[m], n, k]`, sorted into runs by that choice.

As it stands, such a product reads a whole matrix for each row.
"""

from __future__ import annotations

from functools import partial

from bwgen.fuse.folding import as_one
from bwgen.fuse.moved_rows import vanishing_with
from bwgen.fuse.questions import volume
from bwgen.fuse.sorting import Sorter
from bwgen.fuse.temporaries import Rule, Scope, own_scope
from bwgen.lang.conditions import applied
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.products import MatrixProduct, choices_in
from bwgen.lang.terms import Reduce, free_indices, positions_in
from bwgen.signature import LARGEST_I32, Call, Size

_LEAST_SHARING = 4  # rows for each matrix
_FEWEST_SAVED = 1 << 26  # elements of the weights, which take longer to read than the further passes do

_SORTED = "The rows that choose the same weights are sorted into a run, which is one matrix product."
_UNSORTED = "It is the same for whichever weights its rows choose."


def routed(sorter: Sorter, total: Reduce, product: MatrixProduct, scope: Scope, rewrite: Rule) -> Expr | None:
    """A read of the sum, which is stored in the order of the runs. `rewrite` lowers a part of its term."""
    temporaries, graph, span = sorter.temporaries, sorter.temporaries.graph, total.span
    if not (found := choice_of(sorter, product, scope)):
        return None
    key, count = graph.replaced(found[0], {}), found[1]
    rows, row, run = own_scope(key, scope), graph.fresh("r"), graph.fresh("e")
    of, place = partial(applied, graph, span), graph.position(row, span)
    size, parts = as_one(graph, rows, place)
    chosen, end = graph.substitute(key, parts), graph.extent(count, span)
    chosen = of("where", of("<", chosen, 0), end, chosen)  # after every run, as one that is too large
    runs = sorter.sorted(chosen, row, {row: size, run: count}, [count], _SORTED)
    ends, order = runs.count("<=", graph.position(run, span), "ends").tensor, runs.order()

    def by_runs(expr: Expr, within: Scope) -> Expr | None:
        if temporaries.patterns.of(expr) == temporaries.patterns.of(key):
            return graph.group(place, ends, span)
        if isinstance(expr, Reduce) and key not in expr.walk():
            return temporaries.store(rewrite(expr, within) or expr, within, "sums", _UNSORTED)
        return None

    value = temporaries.rewriter(by_runs)(graph.replaced(total, {}), scope)
    value = graph.substitute(value, as_one(graph, rows, order)[1])
    axes = {row: size, **{index: each for index, each in scope.items() if index not in rows}}
    read = temporaries.store(value, axes, "product", _SORTED, like=total)
    first, *others = rows
    whole: Expr = graph.position(first, span)
    for index in others:
        whole = of("+", of("*", whole, graph.extent(rows[index], span)), graph.position(index, span))
    rank = graph.substitute(runs.inverse(), ((row, whole),))
    return graph.substitute(read, ((row, rank),))


def choice_of(sorter: Sorter, product: MatrixProduct, scope: Scope) -> tuple[Expr, Size] | None:
    """A subscript that alone ties one side to the other's rows, and the size of its axis, if sorting pays.

    That side must be 0 for a choice out of range, which no run holds.
    """
    graph, within = sorter.temporaries.graph, {**scope, **product.summed}
    for own, other in (product.sides, product.sides[::-1]):
        value, others = graph.replaced(own.value, {}), free_indices(other.value)
        reads = (x for x in vanishing_with(value) if isinstance(x, Read))
        for key, count in (each for read in reads for each in choices_in(read, product.summed)):
            rest = graph.replaced(value, {key: graph.number(0, key.span)})
            rows, matrix = free_indices(key), free_indices(rest)
            if matrix - others and rows & others and not rows & matrix and matrix == positions_in(rest):
                x, y, z = ([within[i] for i in each] for each in (rows, others - rows - matrix, matrix))
                if sorter.questions.ask(partial(_pays, count, x, y, z)):
                    return key, count
    return None


def _pays(count: Size, rows: list[Size], batches: list[Size], matrix: list[Size], call: Call) -> bool:
    """Unsorted, each row reads a matrix. Sorted, each of the other side's batches reads them all."""
    many, few = volume(call, rows), volume(call, [count, *batches])
    saved = (many - few) * volume(call, matrix)
    return _LEAST_SHARING * few <= many < LARGEST_I32 // 2 and saved >= _FEWEST_SAVED

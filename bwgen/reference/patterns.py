"""The forms of expression to which the language gives a meaning beyond that of their parts."""

from __future__ import annotations

from collections.abc import Iterator

from bwgen.errors import SpecError
from bwgen.lang.factors import Operand, factors_of
from bwgen.lang.nodes import Apply, Cast, Expr, Number, Read
from bwgen.lang.products import MatrixProduct, Side, product_of
from bwgen.lang.terms import Graph, Group, Index, Reduce, free_indices, positions_in


def factors_in(expr: Expr) -> list[Expr]:
    """What a zero in would make the expression zero."""
    found, pending = dict[Expr, None](), [expr]
    while pending:
        if (node := pending.pop()) in found:
            continue
        found[node] = None
        match node:
            case Apply(function="*" | "neg") | Cast():
                pending += node.children
            case Apply(function="/"):
                pending.append(node.operands[0])
            case Apply(function="where", operands=(_, term, other)) if _is_zero(other):
                pending.append(term)
    return list(found)


def _is_zero(expr: Expr) -> bool:
    return _is_zero(expr.operand) if isinstance(expr, Cast) else isinstance(expr, Number) and expr.value == 0


def runs_of(total: Reduce) -> list[Group]:
    """Those that index a factor of a sum or a side of a product, which is 0 for a row in no run."""
    term: Expr = total
    summed = set[Index]()
    while isinstance(term, Reduce) and term.function == "sum":
        summed.add(term.index)
        term = term.body
    reads: list[Expr] = [
        x for x in factors_in(term) if isinstance(x, Read) and not summed.isdisjoint(free_indices(x))
    ]
    for side in product.sides if (product := product_of(total)) else ():
        reads += [x for x in reads_outside_reductions(side.value) if _is_of_a_weight(x, side, summed)]
    groups = (node for read in reads for node in _outside_reductions(read) if isinstance(node, Group))
    return [group for group in dict.fromkeys(groups) if group.index not in summed]


def _is_of_a_weight(read: Read, side: Side, summed: set[Index]) -> bool:
    """Whether the side has a matrix for each run, as `w[group(m, ends), n, k] - 8` has."""
    rows = {x.index for x in _outside_reductions(read) if isinstance(x, Group)}
    return rows.isdisjoint(positions_in(side.value)) and not summed.isdisjoint(free_indices(read))


def is_softmax(side: Expr) -> bool:
    """Whether a factor is `exp(x - where(L == -inf, 0, L))`, with L a logsumexp."""
    for factor in factors_in(side):
        match factor:
            case Apply(function="exp", operands=(Apply(function="-", operands=(_, shift)),)):
                match shift:
                    case Apply(function="where", operands=(_, _, Reduce(function="logsumexp"))):
                        return True
    return False


def product_or_dot(total: Reduce, tf32: bool) -> MatrixProduct | None:
    """A dot of two stored operands widens them as a matrix product does, and may go to the tensor cores."""
    if (product := product_of(total, tf32)) or total.kind != "f32":
        return product
    try:
        factors = factors_of(total)
    except SpecError:
        return None
    x, y = factors.operands
    outside = (*factors.multipliers, *factors.divisors)
    if x.read is y.read or any(total.index in free_indices(each) for each in outside):
        return None
    sides = _stored_side(x), _stored_side(y)
    return MatrixProduct({total.index: total.size}, sides, factors.multipliers, factors.divisors, None)


def _stored_side(operand: Operand) -> Side:
    graph, read, scale = Graph(), operand.read, operand.scale
    value = graph.apply("*", graph.convert(read, "f32"), scale, span=read.span) if scale else read
    return Side(value, operand, read.tensor.format)


def reads_outside_reductions(expr: Expr) -> Iterator[Read]:
    return (node for node in _outside_reductions(expr) if isinstance(node, Read))


def _outside_reductions(expr: Expr) -> Iterator[Expr]:
    seen, pending = {expr}, [expr]
    while pending:
        if not isinstance(node := pending.pop(), Reduce):
            yield node
            fresh = [child for child in dict.fromkeys(node.children) if child not in seen]
            seen.update(fresh)
            pending += fresh

"""A `let` that is read at shifted or permuted places, stored once with a margin for those out of range."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

from bwgen.fuse.temporaries import Scope, Temporaries, tensors_read
from bwgen.lang.check import Mathematics
from bwgen.lang.conditions import applied
from bwgen.lang.nodes import Apply, Expr, Extent, Number
from bwgen.lang.patterns import subscripts_of
from bwgen.lang.terms import Equation, Index, Position, free_indices, outermost_reductions, scaled
from bwgen.signature import Compound, Size

_REASON = "It is read at several places, each of which would compute it again."


class _Reach(NamedTuple):
    """A subscript stays within so many places of an axis's ends."""

    size: Size
    below: int = 0
    above: int = 0


class _Use(NamedTuple):
    subscripts: dict[Index, Expr]  # for each index of the `let`
    reaches: dict[Index, _Reach]

    @property
    def shape(self) -> frozenset[tuple[Index, Size]]:
        return frozenset((index, reach.size) for index, reach in self.reaches.items())


def with_stored_lets(mathematics: Mathematics, temporaries: Temporaries) -> list[Equation] | None:
    """The equations, if any `let` can be stored so. The last goes first, as it may read the others."""
    equations = [*mathematics.equations]
    for _, value in reversed(mathematics.lets):
        if outermost_reductions(value):
            let, groups = _Let(value, temporaries), [equations, *temporaries.equations.values()]
            for equation in (equation for group in groups for equation in group):
                temporaries.rewritten(equation, let.note)
            for group in groups if any(map(_is_moved, let.uses.values())) else ():
                group[:] = map(let.rewritten, group)
    return equations if temporaries.equations else None


class _Let:
    def __init__(self, value: Expr, temporaries: Temporaries) -> None:
        self.value, self.temporaries, self.graph = value, temporaries, temporaries.graph
        self.uses: dict[object, list[_Use]] = defaultdict(list)  # by shape

    def _use(self, expr: Expr, scope: Scope) -> _Use | None:
        subscripts = subscripts_of(self.value, expr, self.temporaries.patterns) or {}
        reaches = {index: reach for index, each in subscripts.items() if (reach := _reach(each, scope))}
        return _Use(subscripts, reaches) if reaches and len(reaches) == len(subscripts) else None

    def note(self, expr: Expr, scope: Scope) -> Expr | None:
        if use := self._use(expr, scope):
            self.uses[use.shape].append(use)
        return use and expr

    def rewritten(self, equation: Equation) -> Equation:
        """A later `let` that only moves this one may be the very value that is to be stored."""
        new = self.temporaries.rewritten(equation, self._read)
        return equation if equation.tensor.role == "out" and equation.tensor in tensors_read([new]) else new

    def _read(self, expr: Expr, scope: Scope) -> Expr | None:
        if not (use := self._use(expr, scope)) or not _is_moved(uses := self.uses[use.shape]):
            return use and expr
        graph, span, axes = self.graph, expr.span, dict[Index, Size]()
        inward, outward = list[tuple[Index, Expr]](), list[tuple[Index, Expr]]()
        of, order = partial(applied, graph, span), [*scope]
        for index, subscript in sorted(use.subscripts.items(), key=lambda x: _last_in(x[1], order)):
            size, own = use.reaches[index].size, graph.position(graph.fresh(index.name), span)
            below = max(each.reaches[index].below for each in uses)
            above = max(each.reaches[index].above for each in uses)
            axes[own.index] = Size(Compound("+", size, Size(None, below + above))) if below + above else size
            inward.append((index, of("-", own, below) if below else own))
            outward.append((own.index, of("+", subscript, below) if below else subscript))
        value = graph.substitute(self.value, tuple(inward))
        read = self.temporaries.store(value, axes, "value", _REASON, whole=True, like=self.value)
        return graph.substitute(read, tuple(outward))


def _last_in(subscript: Expr, order: list[Index]) -> int:
    return max((order.index(x) for x in free_indices(subscript)), default=0)


def _is_moved(uses: list[_Use]) -> bool:
    subscripts = [each for use in uses for each in use.subscripts.values() if each.children]
    return any(len(uses) > 1 or len(free_indices(each)) > 1 for each in subscripts)


def _reach(subscript: Expr, scope: Scope) -> _Reach | None:
    """Of `n + 4`, `N - 1 - n`, `(n + 3) % N`, `32 * g + i`, and `n + j - 3` with `j` up to a number."""
    if isinstance(subscript, Apply) and subscript.function == "%":
        inner, divisor = _reach(subscript.operands[0], scope), subscript.operands[1]
        return _Reach(inner.size) if inner and getattr(divisor, "size", None) == inner.size else None
    terms = _linear(subscript)
    plus = terms.pop(None, 0)
    ranges = {x: scope[x] for x in terms if isinstance(x, Index) and x in scope}
    if not ranges:
        return None
    *short, main = sorted(ranges, key=lambda x: (ranges[x].dim is not None, abs(terms[x]), ranges[x].times))
    (count, margin), step = _without_margin(ranges[main]), terms.pop(main)
    size = scaled(count, abs(step), 1)
    if not step or scaled(size, 1, abs(step)) != count or any(ranges[x].dim for x in short):
        return None
    offsets = [terms.pop(x) * (ranges[x].times - 1) for x in short]
    if terms != ({size: 1} if step < 0 else {}):
        return None
    low, high = (0, margin * step) if step > 0 else (margin * step + 1, 1)  # from the axis's first and last
    low += plus + sum(min(offset, 0) for offset in offsets)
    high += plus + sum(max(offset, 0) for offset in offsets)
    is_every_row = abs(step) <= 1 + sum(map(abs, offsets))
    return _Reach(size, max(-low, 0), max(high, 0)) if is_every_row else None


def _without_margin(size: Size) -> tuple[Size, int]:
    match size:
        case Size(Compound("+", whole, Size(None, margin)), 1, 1):
            return whole, margin
    return size, 0


def _linear(expr: Expr, times: int = 1) -> Counter[object]:
    """The factor of each index and size, of None for the constant, and of whatever else is added."""
    match expr:
        case Number(value=int(number)):
            return Counter({None: times * number})
        case Position() | Extent():
            return Counter({expr.index if isinstance(expr, Position) else expr.size: times})
        case Apply(function="*", operands=(Number(value=int(number)), x) | (x, Number(value=int(number)))):
            return _linear(x, times * number)
        case Apply(function="+" | "-", operands=(x, y)) if sum(1 for _ in expr.walk()) < 16:
            terms = _linear(x, times)
            terms.update(_linear(y, times if expr.function == "+" else -times))
            return terms
    return Counter({expr: times})

"""A `let` that is read at shifted or permuted places, stored once with a margin for those out of range."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from bwgen.fuse.temporaries import Scope, Temporaries
from bwgen.lang.check import Mathematics
from bwgen.lang.conditions import applied
from bwgen.lang.expressions import Let
from bwgen.lang.nodes import Apply, Expr, Extent, Number, Read
from bwgen.lang.terms import Equation, Group, Index, Position, outermost_reductions, scaled
from bwgen.signature import Compound, Size

_REASON = "It is read at several places, each of which would compute it again."


class _Reach(NamedTuple):
    """A subscript stays within so many places of an axis's ends."""

    size: Size
    below: int = 0
    above: int = 0


class _Use(NamedTuple):
    let: Let
    subscripts: list[Expr]
    reaches: list[_Reach]

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(reach.size for reach in self.reaches)


class Lets:
    def __init__(self, mathematics: Mathematics, temporaries: Temporaries) -> None:
        self.temporaries, self.graph, self.equations = temporaries, temporaries.graph, mathematics.equations
        self._readings = {
            temporaries.patterns.of(each.value).pattern: each
            for each in mathematics.readings
            if each.subscripts and outermost_reductions(each.value) and not _may_round(each.let.value)
        }
        self._uses: dict[tuple[object, ...], list[_Use]] = defaultdict(list)

    def rewritten(self) -> list[Equation] | None:
        """The equations, if any `let` can be stored so."""
        for equation in self.equations:
            self.temporaries.rewritten(equation, self._note)
        if not any(map(_is_moved, self._uses.values())):
            return None
        return [self.temporaries.rewritten(equation, self._read) for equation in self.equations]

    def _use(self, expr: Expr, scope: Scope) -> _Use | None:
        pattern, free = self.temporaries.patterns.of(expr)
        if not (reading := self._readings.get(pattern)):
            return None
        written = self.temporaries.patterns.of(reading.value).indices
        names = tuple(
            (old, self.graph.position(new, expr.span)) for old, new in zip(written, free, strict=True)
        )
        subscripts = [self.graph.substitute(each, names) for each in reading.subscripts]
        reaches = [reach for each in subscripts if (reach := _reach(each, scope))]
        return _Use(reading.let, subscripts, reaches) if len(reaches) == len(subscripts) else None

    def _note(self, expr: Expr, scope: Scope) -> Expr | None:
        if use := self._use(expr, scope):
            self._uses[use.let.value, use.shape].append(use)
        return use and expr

    def _read(self, expr: Expr, scope: Scope) -> Expr | None:
        if not (use := self._use(expr, scope)) or not _is_moved(uses := self._uses[use.let.value, use.shape]):
            return use and expr
        graph, span, axes = self.graph, expr.span, dict[Index, Size]()
        inward, outward = list[tuple[Index, Expr]](), list[tuple[Index, Expr]]()
        for number, (index, size) in enumerate(zip(use.let.indices, use.shape, strict=True)):
            below = max(each.reaches[number].below for each in uses)
            above = max(each.reaches[number].above for each in uses)
            own, subscript = graph.position(graph.fresh(index.name), span), use.subscripts[number]
            axes[own.index] = Size(Compound("+", size, Size(None, below + above))) if below + above else size
            inward.append((index, applied(graph, span, "-", own, below) if below else own))
            outward.append((own.index, applied(graph, span, "+", subscript, below) if below else subscript))
        value = graph.substitute(use.let.value, tuple(inward))
        read = self.temporaries.store(value, axes, "value", _REASON, whole=True, like=use.let.value)
        return graph.substitute(read, tuple(outward))


def _may_round(value: Expr) -> bool:
    """Experts' narrow weights are rounded with their scales, but not where a moved row's run is looked up."""
    formats = {
        x.tensor.format.bits <= 8 for x in value.walk() if isinstance(x, Read) and x.tensor.format.bits < 32
    }
    return len(formats) > 1 and any(isinstance(x, Group) for x in value.walk())


def _is_moved(uses: list[_Use]) -> bool:
    return len(uses) > 1 and any(each.children for use in uses for each in use.subscripts)


def _reach(subscript: Expr, scope: Scope) -> _Reach | None:
    """Of `n + 4`, `N - 1 - n`, `(n + 3) % N`, and `32 * g + i`."""
    if isinstance(subscript, Apply) and subscript.function == "%":
        inner, divisor = _reach(subscript.operands[0], scope), subscript.operands[1]
        return _Reach(inner.size) if inner and getattr(divisor, "size", None) == inner.size else None
    terms = _linear(subscript)
    plus = terms.pop(None, 0)
    indices = sorted((x for x in terms if isinstance(x, Index) and x in scope), key=terms.__getitem__)
    if not indices:
        return None
    size, block = scope[indices[-1]], terms[indices[-1]]
    if terms == {indices[0]: -1, size: 1}:
        plus += 1
    elif (
        indices[1:] and terms == {indices[0]: 1, indices[1]: block} and scope[indices[0]] == Size(None, block)
    ):
        whole = scaled(size, block, 1)
        return (
            _Reach(whole, max(-plus, 0), max(plus, 0) + block - 1)
            if scaled(whole, 1, block) == size
            else None
        )
    elif terms != {indices[0]: 1}:
        return None
    return _Reach(size, max(-plus, 0), max(plus, 0))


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

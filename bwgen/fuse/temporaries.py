"""Values that one pass stores for another, and the equations that define them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from bwgen.errors import Span
from bwgen.isa.formats import F32, I32, Format
from bwgen.lang.check import Mathematics
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.patterns import Patterns
from bwgen.lang.syntax import KEYWORDS
from bwgen.lang.terms import Equation, Graph, Index, Reduce, affine, free_indices, scaled
from bwgen.signature import Compound, Size, Tensor

Scope = Mapping[Index, Size]
Rule = Callable[[Expr, Scope], Expr | None]  # what an expression becomes, or None to go on to its operands


def inside(scope: Scope, expr: Expr) -> Scope:
    """The scope of an expression's operands."""
    if not isinstance(expr, Reduce):
        return scope
    return {**{index: size for index, size in scope.items() if index != expr.index}, expr.index: expr.size}


def own_scope(expr: Expr, scope: Scope) -> dict[Index, Size]:
    free = free_indices(expr)
    return {index: size for index, size in scope.items() if index in free}


def tensors_read(equations: Iterable[Equation]) -> list[Tensor]:
    nodes = (node for equation in equations for node in equation.walk())
    found = (getattr(node, "tensor", None) or getattr(node, "ends", None) for node in nodes)
    return list(dict.fromkeys(tensor for tensor in found if tensor))


def quotient_of(expr: Expr, index: Index) -> tuple[int, list[Expr]]:
    """If the value depends on the index only through `index / block`: that block, and those quotients."""
    quotients: dict[Expr, int] = {}
    seen, pending = {expr}, [expr]
    while pending:
        node = pending.pop()
        form = affine(node)
        if form and form.index == index and (form.times, form.plus) == (1, 0) and form.over > 1:
            quotients[node] = form.over
        elif not node.children:
            return 1, []
        else:
            fresh = [x for x in dict.fromkeys(node.children) if x not in seen and index in free_indices(x)]
            seen.update(fresh)
            pending += fresh
    blocks = {*quotients.values()}
    return (blocks.pop(), [*quotients]) if len(blocks) == 1 else (1, [])


class Temporaries:
    def __init__(self, mathematics: Mathematics) -> None:
        self.graph, self.patterns = Graph(), Patterns()
        self.equations: dict[Tensor, list[Equation]] = {}
        self.reasons: dict[Tensor, str] = {}
        self._stored: dict[tuple[object, ...], tuple[Tensor, list[int]]] = {}
        self._names = {self._pattern(value): name for name, value in reversed(mathematics.lets)}
        self._taken = {*KEYWORDS, *mathematics.dims, *(tensor.name for tensor in mathematics.tensors)}

    def _pattern(self, expr: Expr) -> int:
        return self.patterns.of(expr).pattern

    def key(self, expr: Expr, scope: Scope) -> tuple[object, ...]:
        """The same for values that differ only in the names of their indices."""
        pattern, free = self.patterns.of(expr)
        return pattern, *(scope[index] for index in free)

    def name_of(self, expr: Expr) -> str | None:
        return self._names.get(self._pattern(expr))

    def called(self, name: str | None, expr: Expr) -> Expr:
        """The expression, which now has that name unless it had another."""
        if name:
            self._names.setdefault(self._pattern(expr), name)
        return expr

    def rewriter(self, rule: Rule) -> Callable[[Expr, Scope], Expr]:
        """Applies a rule from the top down. A value keeps the name of its `let`."""
        done: dict[tuple[object, ...], Expr] = {}

        def rewrite(expr: Expr, scope: Scope) -> Expr:
            key = expr, *own_scope(expr, scope).items()
            if key not in done:
                within = inside(scope, expr)
                new = rule(expr, scope) or expr.with_children(lambda child: rewrite(child, within))
                done[key] = self.called(self.name_of(expr), self.graph.add(new))
            return done[key]

        return rewrite

    def rewritten(self, equation: Equation, rule: Rule) -> Equation:
        rewrite = self.rewriter(rule)
        return equation.with_roots(lambda root: rewrite(root, equation.indices))

    def declare(
        self, name: str, format: Format, shape: Iterable[Size], span: Span, reason: str, blocked: bool = False
    ) -> Tensor:
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        tensor = Tensor(
            next(n for n in names if n not in self._taken), "out", format, tuple(shape), span, blocked=blocked
        )
        self._taken.add(tensor.name)
        self.equations[tensor], self.reasons[tensor] = [], reason
        return tensor

    def define(self, tensor: Tensor, indices: Scope, value: Expr) -> Equation:
        """`tensor[indices] = value`."""
        subscripts = tuple(self.graph.position(index, value.span) for index in indices)
        return Equation(tensor, dict(indices), value, value.span, subscripts)

    def store(
        self,
        value: Expr,
        scope: Scope,
        name: str,
        reason: str,
        format: Format | None = None,
        *,
        whole: bool = False,
        like: Expr | None = None,
        blocked: bool = False,
        in_order: bool = False,
    ) -> Read:
        """A read of the value, which an earlier pass stores once, with its axes in the order of the scope.

        It is named by its `let`, or by that of `like`. Unless `whole`, equal neighbours take one element.
        Unless `in_order`, a copy that is stored already will do, whatever the order of its axes.
        """
        graph, span, axes = self.graph, value.span, own_scope(value, scope)
        format = format or (F32 if value.kind == "f32" else I32)
        name, places = self._names.get(self._pattern(like or value), name), dict[Index, Expr]()
        for index, size in list(axes.items()):
            places[index] = graph.position(index, span)
            block, quotients = quotient_of(value, index)
            if quotients and not whole:
                value = graph.replaced(value, dict.fromkeys(quotients, places[index]))
                axes[index], places[index] = scaled(size, 1, block), quotients[0]
        pattern, free = self.patterns.of(value)
        sizes = [axes[index] for index in free]
        key: tuple[object, ...] = (
            pattern,
            (format, blocked),
            *sizes,
            *(map(free.index, axes) if in_order else ()),
        )
        longer = (
            (*key[:n], Size(Compound("+", size, Size(None))), *key[n + 1 :])
            for n, size in enumerate(sizes, 2)
        )
        key = next(
            (each for each in (key, *longer) if each in self._stored), key
        )  # a further row does no harm
        if key not in self._stored:
            tensor = self.declare(name, format, axes.values(), span, reason, blocked)
            self.equations[tensor].append(self.define(tensor, axes, value))
            self._stored[key] = tensor, [free.index(index) for index in axes]
        tensor, order = self._stored[key]
        return graph.read(tensor, *(places[free[number]] for number in order), span=span)

    def stored(self, value: Expr, scope: Scope, format: Format) -> Read | None:
        """A read of the value, if it is stored whole in that type already."""
        pattern, free = self.patterns.of(value)
        is_known = (pattern, (format, False), *(scope[index] for index in free)) in self._stored
        return self.store(value, scope, "", "", format, whole=True) if is_known else None

    def renamed(self, equation: Equation, names: Mapping[Index, Index]) -> Equation:
        values = tuple((old, self.graph.position(new, equation.span)) for old, new in names.items())
        indices = {names[index]: size for index, size in equation.indices.items()}
        return replace(equation.with_roots(lambda root: self.graph.substitute(root, values)), indices=indices)

"""Reverse mode: each expression's gradient, from the outputs down to the inputs.

Expressions that differ only in the names of their indices are one, so the gradients of all their uses are
added before they go on. That is how the two ways from a score to a softmax become `p * (dp - delta)`.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from bwgen.autodiff.algebra import Algebra, Term
from bwgen.autodiff.derivatives import CLAMPED, DERIVATIVES, evaluated
from bwgen.autodiff.operands import Operands
from bwgen.autodiff.parts import index_name
from bwgen.autodiff.places import Arrival
from bwgen.autodiff.sums import Sums
from bwgen.autodiff.values import Values
from bwgen.fuse.temporaries import Scope, inside, own_scope
from bwgen.lang.nodes import Apply, Cast, Expr, Read
from bwgen.lang.products import product_of
from bwgen.lang.terms import (
    Equation,
    Group,
    Index,
    Position,
    Reduce,
    affine,
    free_indices,
    outermost_reductions,
)
from bwgen.reference.patterns import runs_of
from bwgen.signature import Size, Tensor


@dataclass
class _Node:
    """An expression, or all of a tensor, and the terms of its gradient so far."""

    subject: Expr | Tensor
    scope: dict[Index, Size]
    terms: list[Term] = field(default_factory=list)


class Adjoints:
    def __init__(self, values: Values, algebra: Algebra, results: Mapping[Tensor, Tensor]) -> None:
        """`results` has the tensor for the gradient of each input that wants one."""
        self.values, self.algebra, self.results = values, algebra, results
        self.sums, self.operands = Sums(values, algebra), Operands(values, algebra)
        self._equations: dict[Tensor, list[Equation]] = {}
        for equation in values.equations:
            self._equations.setdefault(equation.tensor, []).append(equation)
        self._nodes: dict[object, _Node] = {}
        self._queue: list[tuple[int, int, _Node]] = []
        self._order = itertools.count()
        self._scatters: list[Equation] = []
        self._height: Callable[[Expr | Tensor], int] = cache(self._find_height)
        self._is_active: Callable[[Expr | Tensor], bool] = cache(self._find_activity)

    def equations(self, seeds: Mapping[Tensor, Tensor]) -> list[Equation]:
        """`seeds` has the tensor that holds the gradient of each output."""
        algebra = self.algebra
        for output, seed in seeds.items():
            if self._is_active(output):
                node = self._tensor_node(output, self._equations[output][0].subscripts)
                read = algebra.graph.read(seed, *map(algebra.position, node.scope), span=algebra.span)
                node.terms.append(Term((read,)))
        while self._queue:
            node = heapq.heappop(self._queue)[-1]
            if node.subject not in self.results and (term := algebra.added(node.terms)):
                if isinstance(node.subject, Tensor):
                    if node.terms[1:] and node.subject not in self.values.all:
                        algebra.temporaries.called(f"d_{node.subject.name}", algebra.expr(term))
                    self._through_tensor(node.subject, node.scope, term)
                else:
                    self._through(node.subject, node.scope, term)
        return self._without_products([each for x in self.results for each in self._result(x)])

    def _below(self, subject: Expr | Tensor) -> list[Expr | Tensor]:
        """Where its gradient goes."""
        match subject:
            case Tensor() if subject in self.values.all:
                return [self.values.all[subject].definition]
            case Tensor():
                return [each.value for each in self._equations.get(subject, ()) if subject.format.is_float]
            case _ if subject.kind != "f32":
                return []
            case Read():
                return [subject.tensor]
            case Apply() if subject.function not in (*DERIVATIVES, "where"):
                return []
        return list(subject.children)

    def _find_height(self, subject: Expr | Tensor) -> int:
        return 1 + max(map(self._height, self._below(subject)), default=0)

    def _find_activity(self, subject: Expr | Tensor) -> bool:
        return subject in self.results or any(map(self._is_active, self._below(subject)))

    def _node(self, key: object, subject: Expr | Tensor, scope: dict[Index, Size]) -> _Node:
        if key not in self._nodes:
            self._nodes[key] = _Node(subject, scope)
            heapq.heappush(self._queue, (-self._height(subject), next(self._order), self._nodes[key]))
        return self._nodes[key]

    def _tensor_node(self, tensor: Tensor, subscripts: tuple[Expr, ...]) -> _Node:
        names = map(_axis_name, subscripts, tensor.shape)
        axes = {self.algebra.graph.fresh(name): size for name, size in zip(names, tensor.shape, strict=True)}
        return self._node(tensor, tensor, axes)

    def _send(self, expr: Expr, scope: Scope, term: Term) -> None:
        """What an expression does not vary along is summed over."""
        if not self._is_active(expr):
            return
        algebra, own = self.algebra, own_scope(expr, scope)
        term = self.sums.summed(term, {i: size for i, size in scope.items() if i not in own}, scope)
        pattern, free = algebra.key(expr)
        node = self._node((pattern, *(own[index] for index in free)), expr, own)
        assert isinstance(node.subject, Expr)
        names = algebra.renaming(free, algebra.key(node.subject).indices)
        node.terms.append(algebra.substituted(self.sums.with_outputs(term), names))

    def _through_tensor(self, tensor: Tensor, axes: Scope, term: Term) -> None:
        algebra = self.algebra
        if value := self.values.all.get(tensor):
            self._send(
                value.definition, value.axes, algebra.substituted(term, algebra.renaming(axes, value.axes))
            )
        for equation in self._equations.get(tensor, ()):
            pairs = zip(equation.subscripts, tensor.shape, strict=True)
            kept = [x for at, size in pairs for x in self.sums.places.in_range(at, size, equation.indices)]
            gathered = algebra.substituted(term, tuple(zip(axes, equation.subscripts, strict=True)))
            self._send(equation.value, equation.indices, algebra.times(Term(conditions=(*kept,)), gathered))

    def _through(self, expr: Expr, scope: Scope, term: Term) -> None:
        term = self.operands.prepared(expr, scope, self._named(expr, term))
        if isinstance(expr, Read):
            self._to_tensor(expr, scope, term)
        elif isinstance(expr, Reduce):
            within = inside(scope, expr)
            self._send(expr.body, within, self.algebra.times(term, self._by_term(expr, scope)))
        else:
            for operand, slope in self._slopes(expr, scope):
                self._send(operand, scope, self.algebra.times(term, slope))

    def _named(self, expr: Expr, term: Term) -> Term:
        """A sum in the gradient of a named value is named after it."""
        temporaries, name = self.algebra.temporaries, self.algebra.temporaries.name_of(expr)
        own = [x for x in term.factors if isinstance(x, Reduce) and free_indices(x) == free_indices(expr)]
        if name and len(own) == 1 and not isinstance(expr, Reduce):
            temporaries.called(f"d_{name}", own[0])
        return term

    def _slopes(self, expr: Expr, scope: Scope) -> Iterator[tuple[Expr, Term]]:
        algebra = self.algebra
        if isinstance(expr, Cast):
            yield expr.operand, Term()
            return
        assert isinstance(expr, Apply)
        if expr.function == "where":
            condition, yes, no = expr.operands
            if expr is self._shift(no):  # the weights of such a row are 0 anyway
                yield no, Term()
            else:
                yield from ((yes, algebra.where(condition)), (no, algebra.where(condition, False)))
            return
        operands, result = expr.operands, self.values.known(expr, scope)
        is_clamp = expr.function in CLAMPED and not all(map(self._varies, operands))
        formulas = (CLAMPED if is_clamp else DERIVATIVES)[expr.function]
        if expr.function == "relu" and (value := self.values.of(result)) and value.output:
            operands = (result,)  # which has the same sign
        for operand, formula in zip(expr.operands, formulas, strict=True):
            if self._is_active(operand):
                yield operand, algebra.term(evaluated(algebra.graph, formula, operands, result))

    def _varies(self, expr: Expr) -> bool:
        """Whether some choice of inputs could give it a gradient."""
        return any(isinstance(x, Read) and x.kind == "f32" and not x.tensor.by_value for x in expr.walk())

    def _shift(self, lse: Expr) -> Expr:
        """What `softmax` takes from its scores."""
        apply = self.algebra.apply
        return apply("where", apply("==", lse, apply("neg", math.inf)), 0.0, lse)

    def _by_term(self, total: Reduce, scope: Scope) -> Term:
        """The derivative of a reduction by one of its terms."""
        algebra, values, place = self.algebra, self.values, self.algebra.position(total.index)
        result = values.known(total, scope)
        if total.function == "sum":
            return Term(conditions=tuple(map(self.sums.in_a_run, runs_of(total))))
        if total.function == "logsumexp":
            weights = algebra.apply("exp", algebra.apply("-", total.body, self._shift(result)))
            algebra.temporaries.called("p", weights)
            return algebra.term(values.known(weights, inside(scope, total)))
        body = algebra.apply("neg", total.body) if total.function == "min" else total.body
        search = algebra.graph.add(replace(total, kind="i32", function="argmax", body=body))
        return algebra.where(algebra.apply("==", place, values.define(search, search, scope)))

    def _to_tensor(self, read: Read, scope: Scope, term: Term) -> None:
        algebra, node = self.algebra, self._tensor_node(read.tensor, read.indices)
        arrival = self.sums.places.arrival(term, scope, read.indices, node.scope)
        gathers = not all(isinstance(key, Group) for key in arrival.keys) and not self._is_product(arrival)
        repeats = arrival.summed and not arrival.keys and _adds_whole_products(term, read)
        if read.tensor in self.results and (gathers or repeats):
            result = self.results[read.tensor]
            self._scatters.append(
                Equation(result, scope, algebra.expr(term), read.span, read.indices, adds=True)
            )
        else:
            node.terms.append(self.sums.summed(arrival.term, arrival.summed, node.scope))

    def _is_product(self, arrival: Arrival) -> bool:
        """As the gradient of weights that each row looks up is, which atomics would add term by term."""
        total = self.algebra.expr(arrival.term)
        for index, size in arrival.summed.items():
            total = Reduce(kind="f32", function="sum", index=index, size=size, body=total, span=total.span)
        product = product_of(total) if isinstance(total, Reduce) else None
        x, y = (free_indices(side.value) for side in product.sides) if product else (frozenset[Index](),) * 2
        return bool(product and product.summed == arrival.summed and x - y and y - x)

    def _result(self, tensor: Tensor) -> list[Equation]:
        algebra, result = self.algebra, self.results[tensor]
        node = self._nodes.get(tensor) or self._tensor_node(
            tensor, (algebra.apply("neg", 1),) * len(tensor.shape)
        )
        scatters, term = [each for each in self._scatters if each.tensor is result], algebra.added(node.terms)
        value = algebra.expr(term) if term else algebra.graph.number(0.0, algebra.span)
        whole = replace(algebra.temporaries.define(result, node.scope, value), adds=bool(scatters))
        return [whole] * bool(term or not scatters) + scatters

    def _without_products(self, equations: list[Equation]) -> list[Equation]:
        """A gradient that would need a product of the forward pass takes one of its own pass, if it can."""
        algebra = self.algebra

        def exchanged(expr: Expr, scope: Scope) -> Expr | None:
            is_sum = isinstance(expr, Reduce) and expr.function == "sum" and expr.kind == "f32"
            new = self.sums.without_product(expr) if is_sum else None  # type: ignore[arg-type]
            return new and new.with_children(lambda x: rewrite(x, inside(scope, new)))

        rewrite = algebra.temporaries.rewriter(exchanged)
        return [each.with_roots(lambda root, each=each: rewrite(root, each.indices)) for each in equations]  # type: ignore[misc]


def _axis_name(subscript: Expr, size: Size) -> str:
    if isinstance(subscript, Position):
        return subscript.index.name
    if (form := affine(subscript)) and form.index and (form.times, form.over) == (1, 1):
        return form.index.name
    return "g" if size.over > 1 else index_name(size)


def _adds_whole_products(term: Term, read: Read) -> bool:
    """As where heads share keys, or windows overlap, but not where a block of columns shares a scale."""
    forms = [affine(subscript) for subscript in read.indices]
    divided = {form.index for form in forms if form and form.over > 1}
    products = filter(None, (product_of(x) for factor in term.factors for x in outermost_reductions(factor)))
    batches = (free_indices(x.value) & free_indices(y.value) for x, y in (each.sides for each in products))
    return any(not all(forms) or divided & batch for batch in batches)

"""Sums of terms: what stays outside, what is summed first, and when two sums are better exchanged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bwgen.autodiff.algebra import Algebra, Term
from bwgen.autodiff.places import Places
from bwgen.autodiff.values import Value, Values
from bwgen.fuse.temporaries import Scope
from bwgen.lang.conditions import selected
from bwgen.lang.nodes import Apply, Cast, Expr, Read
from bwgen.lang.products import product_of
from bwgen.lang.terms import Group, Index, Reduce, free_indices
from bwgen.reference.patterns import runs_of
from bwgen.signature import Size

_Form = tuple[object, ...]


class Sums:
    def __init__(self, values: Values, algebra: Algebra) -> None:
        self.values, self.algebra, self.places = values, algebra, Places(algebra)
        self._made: dict[_Form, tuple[Reduce, tuple[Index, ...]]] = {}
        self._attended = [value for value in values.all.values() if self._attends(value)]

    def summed(self, term: Term, over: Scope, scope: Scope) -> Term:
        """The index that the fewest others go with comes first, as in a chain of matrices."""
        sizes = {**scope, **over}
        term, over = self.places.without_equalities(term, over, sizes)
        term = self._tidied(term, sizes) if over else term
        while over:
            index = min(reversed(over), key=lambda each: len(term.along(each)[0].indices))
            inside, outside = term.along(index)
            term = self.algebra.times(outside, self._sum(inside, index, over.pop(index)))
        return term

    def _sum(self, term: Term, index: Index, size: Size) -> Term:
        algebra = self.algebra
        if not term.indices:
            return Term((algebra.graph.convert(algebra.extent(size), "f32"),))
        if exchanged := self._through_attention(term, index, size):
            return exchanged
        form, free = self._form(term, index, size)
        if form not in self._made:
            own = algebra.graph.fresh(index.name)
            body = algebra.expr(algebra.substituted(term, algebra.renaming([index], [own])))
            self._made[form] = algebra.sum(own, size, body), free
        return Term((self._made_at(form, free),))

    def _made_at(self, form: _Form, free: tuple[Index, ...]) -> Expr:
        total, own = self._made[form]
        return self.algebra.substitute(total, self.algebra.renaming(own, free))

    def _tidied(self, term: Term, scope: Scope) -> Term:
        """A row whose run is one of those that exist is in some run."""
        equalities = (x.children for x in term.conditions if isinstance(x, Apply) and x.function == "==")
        implied = {
            self.algebra.key(self.in_a_run(group))
            for sides in equalities
            for group, run in (sides, sides[::-1])
            if isinstance(group, Group) and not self.places.in_range(run, group.ends.shape[0], scope)
        }
        return replace(
            term, conditions=tuple(x for x in term.conditions if self.algebra.key(x) not in implied)
        )

    def in_a_run(self, group: Group) -> Expr:
        return self.algebra.apply("<", group, self.algebra.extent(group.ends.shape[0]))

    def _form(self, term: Term, index: Index, size: Size) -> tuple[_Form, tuple[Index, ...]]:
        """The same for sums that differ in the order of their factors and the names of their indices."""
        parts = [sorted(map(self.algebra.key, part), key=lambda x: x.pattern) for part in term.parts]
        order = [*dict.fromkeys([index, *(i for part in parts for each in part for i in each.indices)])]
        links = (tuple((x.pattern, *map(order.index, x.indices)) for x in part) for part in parts)
        return (size, *links), tuple(order[1:])

    def _opened(self, term: Term) -> Term:
        """Without casts, and with every selection as a condition."""
        algebra, opened = self.algebra, replace(term, factors=())
        for factor in term.factors:
            if isinstance(factor, Cast) and factor.operand.kind == "f32":
                own = self._opened(algebra.term(factor.operand))
            elif found := selected(factor, 0):
                own = algebra.times(algebra.where(found[0]), self._opened(algebra.term(found[1])))
            else:
                own = Term((factor,))
            opened = algebra.times(opened, own)
        return opened

    def _attends(self, value: Value) -> bool:
        """Whether it is a product whose weights are a softmax."""
        return bool(value.product) and any(each.is_scores for each in self.values.read_by(value.definition))

    def _exchanged(self, term: Term, index: Index, factor: Expr, inner: Reduce) -> tuple[Term, Term, Index]:
        """`sum(i, x * sum(j, y * z))` is `sum(j, y * sum(i, x * z))`. This gives `x * z`, `y` and `j`."""
        algebra, other = self.algebra, self.algebra.graph.fresh(inner.index.name)
        body = algebra.substitute(inner.body, algebra.renaming([inner.index], [other]))
        return (*algebra.times(term.without(factor), algebra.term(body)).along(index), other)

    def _through_attention(self, term: Term, index: Index, size: Size) -> Term | None:
        """`sum(j, p * sum(e, g * v))` is `sum(e, g * o)`, which needs no second visit to the scores."""
        algebra = self.algebra
        for factor in term.factors if self._attended else ():
            if isinstance(factor, Reduce) and factor.function == "sum":
                inside, outside, other = self._exchanged(term, index, factor, factor)
                if result := next(self._results(self._opened(inside), index, size), None):
                    along, rest = algebra.times(outside, result).along(other)
                    return algebra.times(rest, self._delta(along, other, factor.size))
        return None

    def _delta(self, term: Term, index: Index, size: Size) -> Term:
        return self._sum(term, index, size).mapped(partial(self.algebra.temporaries.called, "delta"))

    def _results(self, term: Term, index: Index, size: Size) -> Iterator[Term]:
        """That sum, as a multiple of a value that the forward pass has."""
        algebra, (term, constant) = self.algebra, term.along(index)
        form, free = self._form(term, index, size)
        for value in self._attended:
            total = value.definition
            assert isinstance(total, Reduce)
            inside, outside = self._opened(algebra.term(total.body)).along(total.index)
            own_form, own = self._form(inside, total.index, total.size)
            if own_form == form and {*own} == value.axes.keys():
                read = algebra.graph.read(value.tensor, *map(algebra.position, value.axes), span=total.span)
                result = Term((read, *outside.divisors), outside.factors, (), 1 / outside.scale)
                yield algebra.times(constant, algebra.substituted(result, algebra.renaming(own, free)))

    def with_outputs(self, term: Term) -> Term:
        """`c * sum(e, g * a)` is `sum(e, g * o)` if `o = c * a` is an output, so `a` need not be saved."""
        algebra = self.algebra
        for total in (x for x in term.factors if isinstance(x, Reduce) and x.function == "sum"):
            body = algebra.term(total.body)
            for read in (
                x for x in body.factors if isinstance(x, Read) and self.values.of(x) in self._attended
            ):
                for output, multiple in self._multiples(read):
                    rest = algebra.quotient(term.without(total), multiple)
                    if rest and total.index not in multiple.indices:
                        inside = algebra.times(body.without(read), Term((output,)))
                        return algebra.times(rest, self._delta(inside, total.index, total.size))
        return term

    def _multiples(self, read: Read) -> Iterator[tuple[Expr, Term]]:
        """Each output that is a multiple of this, and that multiple."""
        algebra, values = self.algebra, self.values
        if values.all[read.tensor].output:
            return
        for value in (each for each in values.all.values() if each.output and each.definition.kind == "f32"):
            whole = algebra.term(value.definition)
            for own in (x for x in whole.factors if algebra.key(x).pattern == algebra.key(read).pattern):
                if free_indices(own) == value.axes.keys():
                    names = algebra.renaming(algebra.key(own).indices, algebra.key(read).indices)
                    output = algebra.graph.read(
                        value.tensor, *map(algebra.position, value.axes), span=read.span
                    )
                    yield algebra.substitute(output, names), algebra.substituted(whole.without(own), names)

    def without_product(self, total: Reduce) -> Expr | None:
        """`sum(n, g * sum(k, x * w))` is `sum(k, x * sum(n, g * w))`, if that product is needed anyway."""
        algebra, term = self.algebra, self.algebra.term(total.body)
        for read in (x for x in term.factors if isinstance(x, Read) and not product_of(total)):
            value = self.values.of(read)
            if not (value and value.product) or value.output or value.is_scores or value in self._attended:
                continue
            inner = self.values.at(value, value.definition, read)
            assert isinstance(inner, Reduce)
            inside, outside, other = self._exchanged(term, total.index, read, inner)
            form, free = self._form(inside, total.index, total.size)
            if form in self._made:
                runs = Term(conditions=tuple(map(self.in_a_run, runs_of(inner))))
                along, rest = algebra.times(runs, outside, Term((self._made_at(form, free),))).along(other)
                return algebra.expr(algebra.times(rest, self._sum(along, other, inner.size)))
        return None

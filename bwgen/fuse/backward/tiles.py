"""The sums that share their products, over one set of indices."""

from __future__ import annotations

from dataclasses import dataclass, replace

from bwgen.fuse.backward.sums import Sum, rows_of
from bwgen.fuse.backward.terms import factors_in, multiplied, parts_of, support
from bwgen.fuse.problem import BATCH_AXES
from bwgen.fuse.questions import Questions
from bwgen.fuse.reshaping import concatenated
from bwgen.fuse.temporaries import Temporaries
from bwgen.isa.formats import BF16, F16, Format
from bwgen.lang.nodes import Apply, Cast, Expr
from bwgen.lang.products import MatrixProduct, product_of
from bwgen.lang.terms import Index, Reduce, free_indices, outermost_reductions
from bwgen.signature import Size

WIDEST = 256  # the columns of an operand
_CHEAP = {
    *[
        "+",
        "-",
        "*",
        "/",
        "neg",
        "where",
        "and",
        "or",
        "not",
        "<",
        "<=",
        ">",
        ">=",
        "==",
        "!=",
        "abs",
        "relu",
        "relu_grad",
    ]
}


@dataclass(frozen=True, eq=False)
class Term:
    """A sum in its tile's indices: `weights` where `conditions` hold, and times any `operand`."""

    sum: Sum
    names: dict[Index, Index]  # the tile's, for each index of the sum
    conditions: list[Expr]
    mask: list[Expr]  # those, and the others outside which the weights are 0
    places: list[Expr]
    weights: Expr
    operand: Expr | None
    along: tuple[Index, ...]  # those of the tile's pair that it can be summed along first

    @property
    def sizes(self) -> dict[Index, Size]:
        return {self.names[index]: size for index, size in (self.sum.summed | self.sum.scope).items()}

    @property
    def summed(self) -> list[Index]:
        return [self.names[index] for index in self.sum.summed]

    @property
    def column(self) -> Index:
        assert self.sum.column
        return self.names[self.sum.column]


class Tile:
    """The products of its first sum. Each has one index of the `pair` in each operand."""

    def __init__(self, temporaries: Temporaries, questions: Questions, first: Sum) -> None:
        self.graph, self.patterns, self.questions = temporaries.graph, temporaries.patterns, questions
        names, sizes = (
            {index: self.graph.fresh(index.name) for index in first.indices},
            first.summed | first.scope,
        )
        self.scope = {names[index]: sizes[index] for index in names}
        renamed = [self.renamed(product, names) for product in first.products]
        self.products = {self.patterns.of(x): x for x in renamed if isinstance(x, Reduce)}
        parts = (*first.conditions, *support(self.graph, first.term))
        masked = {names[index] for part in parts for index in free_indices(part) & names.keys()}
        widest = max(self.products.values(), key=lambda product: len(free_indices(product)))
        self.pair = tuple(self._longest(rows & masked or rows) for rows in rows_of(widest))
        self.terms: list[Term] = []
        self.format = self._format()

    def renamed(self, expr: Expr, names: dict[Index, Index]) -> Expr:
        values = tuple((old, self.graph.position(new, expr.span)) for old, new in names.items())
        return self.graph.substitute(expr, values)

    def _longest(self, indices: frozenset[Index]) -> Index:
        best, *others = sorted(indices)
        for other in others:
            best = other if self._is_longer(self.scope[other], self.scope[best]) else best
        return best

    def _is_longer(self, first: Size, second: Size) -> bool:
        return self.questions.ask(lambda call: call.size(first) > call.size(second))

    def _format(self) -> Format | None:
        """That of every operand, once a narrow one is widened. None if the kernel cannot take them."""
        products = [(total, product) for total in self.products.values() if (product := product_of(total))]
        sides = [side for _, product in products for side in product.sides]
        format, *others = {side.format for side in sides if side.format.bits > 8} or {BF16}
        is_exact = all(
            format in (x.format, y.format) or not any(s.operand and s.operand.scale for s in (x, y))
            for x, y in (product.sides for _, product in products)
        )
        rows = [sorted(len(free_indices(s.value) & {*self.pair}) for s in p.sides) for _, p in products]
        fits = (
            len(self.scope) <= len(BATCH_AXES) + 2
            and rows == [[1, 1]] * len(self.products)
            and all({*self.pair} <= free_indices(total) for total, _ in products)
        )
        is_taken = format in (BF16, F16) and not others and is_exact and fits
        return format if is_taken and all(self._is_narrow(total.size) for total, _ in products) else None

    def _is_narrow(self, size: Size) -> bool:
        return self.questions.ask(lambda call: call.size(size) <= WIDEST)

    def takes(self, found: Sum) -> bool:
        """Adds it to the terms, if it is one."""
        if not (self.format and (names := self._names(found))):
            return False
        names |= {index: self.graph.fresh(index.name) for index in found.scope if index not in names}
        products = (self.renamed(product, names) for product in found.products)
        own: dict[Expr, Expr] = {x: self.products[self.patterns.of(x)] for x in products}

        def laid(expr: Expr) -> Expr:
            return self.graph.replaced(self.renamed(expr, names), own)

        conditions = [part for each in found.conditions for part in parts_of(self.graph, laid(each))]
        places, weights = [*map(laid, found.places)], laid(found.term)
        placed = frozenset().union(*map(free_indices, places))
        along = tuple(names[x] for x in found.summed if names[x] in self.pair and names[x] not in placed)
        term: Term | None = Term(found, names, conditions, [], places, weights, None, along)
        if term and found.column and not (term := self._with_operand(term)):
            return False
        assert term
        mask = [*dict.fromkeys([*conditions, *support(self.graph, term.weights)])]
        self.terms.append(replace(term, mask=mask))
        return True

    def _names(self, found: Sum) -> dict[Index, Index] | None:
        """Under which its products are the tile's."""
        sizes, own = found.summed | found.scope, [*map(self.patterns.of, found.products)]
        widest = max(own, key=lambda instance: len(instance.indices))
        for instance in (each for each in self.products if each.pattern == widest.pattern):
            names = dict(zip(widest.indices, instance.indices, strict=True))
            is_alike = {*names} == {*found.indices} and {names[x]: sizes[x] for x in names} == self.scope
            renamed = (x._replace(indices=tuple(names[index] for index in x.indices)) for x in own)
            if is_alike and all(x in self.products for x in renamed):
                return names
        return None

    def _with_operand(self, term: Term) -> Term | None:
        """The factors that vary along the column are the operand."""
        graph, factors = self.graph, factors_in(self.graph, term.weights)
        own = [each for each in factors if term.column in free_indices(each[1])]
        operand = multiplied(graph, own, term.weights)
        along = tuple(index for index in self.pair if index in free_indices(operand))
        if len(along) != 1 or along[0] not in term.along or not self._is_narrow(term.sizes[term.column]):
            return None
        size, span = self.scope[along[0]], term.weights.span
        total = Reduce(kind="f32", function="sum", index=along[0], size=size, body=term.weights, span=span)
        if not self._is_rounded_alike(product_of(total)):
            return None
        weights = multiplied(graph, [each for each in factors if each not in own], term.weights)
        weights = weights.operand if isinstance(weights, Cast) and weights.format is self.format else weights
        return replace(term, weights=weights, operand=operand, along=along)

    def _is_rounded_alike(self, product: MatrixProduct | None) -> bool:
        sides = product.sides if product else ()
        return bool(sides) and all(
            x.format is self.format or (x.operand and x.format.bits <= 8) for x in sides
        )

    def products_in(self, *roots: Expr) -> list[Reduce]:
        nodes = {node for root in roots for node in root.walk()}
        return [product for product in self.products.values() if product in nodes]

    def is_cheap(self, weights: Expr) -> bool:
        """Whether a pair takes no load, and no more than arithmetic and one exponential."""
        inside = {node for product in self.products.values() for node in product.walk()}
        own = [x for x in weights.walk() if x not in inside and {*self.pair} <= free_indices(x)]
        dear = [
            x for x in own if not isinstance(x, Cast | Apply) or getattr(x, "function", "+") not in _CHEAP
        ]
        return len(dear) <= 1 and all(isinstance(x, Apply) and x.function == "exp" for x in dear)

    @property
    def is_worthwhile(self) -> bool:
        """Whether it has a sum that neither a gemm nor the forward kernel would do as well."""
        sides = (side for x in self.products.values() if (p := product_of(x)) for side in p.sides)
        is_apart = len({self.patterns.of(side.value).pattern for side in sides}) > 3
        return any(
            term.operand or (is_apart and {*term.summed} & {*self.pair})
            if len(self.products_in(concatenated(self.graph, term.weights, self.pair[1]))) > 1
            else term.operand and self._is_normalised(term)
            for term in self.terms
        )

    def _is_normalised(self, term: Term) -> bool:
        """Whether its weights are a softmax across the sum, as those of the values' gradient are."""
        if {*outermost_reductions(term.weights)} - {*self.products.values()}:
            return False
        exponents = (
            x.operands[0] for x in term.weights.walk() if isinstance(x, Apply) and x.function == "exp"
        )
        shifts = (x.operands[1] for x in exponents if isinstance(x, Apply) and x.function == "-")
        return any(free_indices(shift) & {*self.pair} == {*term.along} for shift in shifts)

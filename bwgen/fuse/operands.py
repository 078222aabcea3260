"""Every matrix product as the tensor cores take one: two stored operands, and nothing else inside the sum."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import cast

from bwgen.errors import SpecError
from bwgen.fuse import diagonals
from bwgen.fuse.copies import Copies, deep
from bwgen.fuse.integers import multiplied_out
from bwgen.fuse.interleaved import of_both_halves
from bwgen.fuse.moved_rows import Unmoved, by_own_rows
from bwgen.fuse.problem import LEAST_BLOCK
from bwgen.fuse.products import Products
from bwgen.fuse.routing import routed
from bwgen.fuse.running import by_blocks
from bwgen.fuse.scatters import Scatters
from bwgen.fuse.temporaries import Rule, Scope, inside, own_scope, quotient_of
from bwgen.isa.formats import BF16, Format
from bwgen.lang import limits
from bwgen.lang.conditions import all_of, conjuncts, guarded, selected, stretch_of
from bwgen.lang.factors import Operand, block_of, factors_of, has_weight_formula, is_widened
from bwgen.lang.folding import folded
from bwgen.lang.nodes import Apply, Cast, Expr, Kind, Read
from bwgen.lang.patterns import Instance
from bwgen.lang.products import MatrixProduct, Side, nest_of, product_of
from bwgen.lang.terms import Equation, Group, Index, Reduce, free_indices, positions_in
from bwgen.signature import Size

_FORMULA = "It is an operand of a matrix product, and the tensor cores multiply what is stored."
_COPY = "The tensor cores cannot take this operand as it lies."
_BLOCKED = "TMA brings the tensor cores their scales only in blocks."
_WIDENED = "It is narrow, and widening it once is faster here than doing so in each tile."
_REPEATS = "Neighbours use the same element of it, which is multiplied once."

_Scaled = tuple[list[tuple[str, Expr]], Expr]  # what a value is multiplied or divided by, and the value


class Operands:
    def __init__(self, scatters: Scatters, products: Products, copies: Copies, attended: Rule) -> None:
        """`attended` gives what stands for a reduction that an attention pass computes."""
        self.attended, self.copies = attended, copies
        self.temporaries, self.graph, self.scatters = scatters.temporaries, scatters.graph, scatters
        self.products, self.tf32 = products, products.tf32
        self._rewrite = self.temporaries.rewriter(self._rule)
        self._moved: set[Index] = set()  # along which a stored operand is read at computed places
        self._reductions: dict[Instance, Expr] = {}

    def rewritten(self, equation: Equation) -> Equation:
        return equation.with_roots(lambda root: self._rewrite(root, equation.indices))

    def _rule(self, expr: Expr, scope: Scope) -> Expr:
        if value := self.attended(expr, scope):
            return self._rewrite(value, scope)
        if isinstance(expr, Reduce):
            value = self._reduction(expr, scope)
            return self._reductions.setdefault(self.temporaries.patterns.of(value), value)
        if isinstance(expr, Cast) and (operand := self.temporaries.stored(expr.operand, scope, expr.format)):
            return operand
        if chained := self._chained(expr, scope):
            return chained
        expr = expr.with_children(lambda operand: self._rewrite(operand, scope))
        is_quotient = isinstance(expr, Cast) and getattr(expr.operand, "function", "") == "/"
        return expr if is_quotient else folded(expr)  # rows rounds `f32(x / y)` correctly

    def _reduction(self, total: Reduce, scope: Scope) -> Expr:
        if narrowed := self.scatters.narrowed(total, scope):
            if not isinstance(narrowed, Reduce):
                return narrowed
            total = narrowed
        inner = nest_of(total)[1:]
        is_attention = inner and self.attended(
            inner[-1], {**scope, **{x.index: x.size for x in nest_of(total)}}
        )
        product = None if is_attention else product_of(total, self.tf32)
        if product and (value := routed(self.scatters.sorter, total, product, scope, self._rewrite)):
            return value
        if product and (value := self._product(total, product, scope)):
            return value
        if not product and (value := multiplied_out(self.graph, total)):
            return self._rewrite(value, scope)
        if value := by_blocks(self.temporaries, self.products.questions, total, scope):
            return value
        inexact = (
            not (product or is_attention) and total.kind == "i32" and product_of(replace(total, kind="f32"))
        )
        if (shaped := product or inexact) and self.products.is_large(shaped, scope):
            self.copies.slow.threads(total.span, are_integers=not product)
        within, (condition, term) = inside(scope, total), guarded(total)
        parts = self._bounds(condition, total.index, within)
        if parts != list(conjuncts(condition)) and total.function == "sum":
            total = replace(total, body=self.graph.masked(all_of(parts), term))
        total, run = self._spelt_out(total)
        run = run or (_run_of_weights(product) if product else None)
        value = self.graph.add(replace(total, body=self._rewrite(total.body, within)))
        return self.graph.masked(run and self._is_in_a_run(run), value)

    def _bounds(self, condition: Expr | None, index: Index, scope: Scope) -> list[Expr]:
        return [bound for part in conjuncts(condition) for bound in self.scatters.in_run(part, index, scope)]

    def _is_in_a_run(self, run: Group) -> Expr:
        count = self.graph.extent(run.ends.shape[0], run.span)
        return self.graph.apply("<", run, count, kind="bool", span=run.span)

    def _spelt_out(self, total: Reduce) -> tuple[Reduce, Group | None]:
        """A sum of two operands that threads will compute, with what a gemm does unasked. And its runs."""
        with contextlib.suppress(SpecError):
            factors = factors_of(total)
            sides = [self._widened(*pair) for pair in (factors.operands, factors.operands[::-1])]
            if any(isinstance(side, Cast) for side in sides):
                others = [*(("*", x) for x in factors.multipliers), *(("/", x) for x in factors.divisors)]
                total = replace(total, body=self._scaled((others, self._times(sides)), total.kind))
            return total, factors.group if factors.group and factors.group.index != total.index else None
        return total, None

    def _widened(self, own: Operand, other: Operand) -> Expr:
        value = self._times([read for read in (own.read, own.scale) if read])
        if not (own.scale and is_widened(own.read, other.read)):
            return value
        return self.graph.add(
            Cast(kind="f32", format=other.read.tensor.format, operand=value, span=value.span)
        )

    def _times(self, factors: Sequence[Expr]) -> Expr:
        kind: Kind = "f32" if any(factor.kind == "f32" for factor in factors) else "i32"
        return self._scaled(([("*", factor) for factor in factors[1:]], factors[0]), kind)

    def _scaled(self, scaled: _Scaled, kind: Kind) -> Expr:
        graph, value = self.graph, self.graph.convert(scaled[1], kind)
        for function, other in scaled[0]:
            value = graph.apply(
                function, value, graph.add(folded(graph.convert(other, kind))), span=value.span
            )
        return value

    def _product(self, total: Reduce, product: MatrixProduct, scope: Scope) -> Expr | None:
        if parts := diagonals.in_two(self.products, total, product, scope):
            read = self.temporaries.store(parts.total, parts.scope, "product", diagonals.REASON, like=total)
            return self.graph.substitute(read, parts.back)
        wanted = self.copies.wanted(product, scope)
        if both := of_both_halves(self.products, total, scope, wanted):
            return both
        if product.summed.keys() - {nest_of(total)[-1].index} and wanted:
            total, product = self._deepest_last(total, product)
            wanted = self.copies.wanted(product, scope)
        own = by_own_rows(self.products, Unmoved(total, product, scope, wanted))
        self._moved |= {index for index, _ in own.places}
        for form in self._forms(own.total, own.product, {**own.scope, **own.product.summed}, own.copied):
            bare = self.graph.substitute(form, own.places) if own.places else form
            if self.products.takes(bare, scope):
                self.copies.note_slow(product, scope)
                value = self._once(bare, product, scope)
                others = [*(("*", x) for x in product.multipliers), *(("/", x) for x in product.divisors)]
                return self._scaled(([(f, self._rewrite(x, scope)) for f, x in others], value), total.kind)
        return None

    def _deepest_last(self, total: Reduce, product: MatrixProduct) -> tuple[Reduce, MatrixProduct]:
        """Copies have the innermost index of the sums for their last axis."""
        nest, indices = nest_of(total), self.products.questions.ask(partial(deep, product.summed))
        value = nest[-1].body
        for each in sorted(nest, key=lambda each: each.index in indices)[::-1]:
            value = turned = self.graph.add(replace(each, body=value))
        other = product_of(turned, self.tf32)
        is_alike = other and [x.format for x in other.sides] == [x.format for x in product.sides]
        is_plain = all(not side.operand or not side.operand.scale for side in product.sides)
        return (turned, other) if other and is_alike and is_plain else (total, product)

    def _once(self, total: Expr, product: MatrixProduct, scope: Scope) -> Expr:
        """A large product whose neighbouring rows are equal, as by `w[j / 2, k]`, is stored without those."""
        repeats = any(quotient_of(total, index)[1] for index in own_scope(total, scope))
        if not (repeats and self.products.is_large(product, scope)):
            return total
        in_runs = {x.index for x in total.walk() if isinstance(x, Group)}  # TMA cannot store ragged columns
        axes = dict(sorted(scope.items(), key=lambda axis: axis[0] not in in_runs))
        return self.temporaries.store(total, axes, "product", _REPEATS)

    def _forms(
        self, total: Reduce, product: MatrixProduct, scope: Scope, wanted: list[Read]
    ) -> Iterator[Reduce]:
        """From the one that copies least."""
        index, is_nested = nest_of(total)[-1].index, len(product.summed) > 1
        shared = self._bounds(product.condition, index, scope)
        own = [part for side in product.sides for part in self._bounds(side.mask, index, scope)]
        bounds = [part for part in (*shared, *own) if not (is_nested or stretch_of(part, index).rest)]
        loops = [bounds, [part for part in bounds if part not in own], []]
        for loop in (loop for number, loop in enumerate(loops) if loop not in loops[:number]):
            mask = all_of(part for part in shared if part not in loop)
            for copies in ((False, False), (True, False), (False, True), (True, True)):
                sides = zip(product.sides, product.sides[::-1], copies, strict=True)
                reads = [
                    self._relaid(read, wanted, side, other, index, scope)
                    for side, other, copy in sides
                    for read in self._stored(side, other, copy, mask, index, scope)
                ]
                term = self._times(reads)
                value = self.graph.masked(all_of(self._settled(part, scope) for part in loop), term)
                for each in reversed(nest_of(total)):
                    value = bare = self.graph.add(replace(each, kind=term.kind, body=value))
                yield bare

    def _settled(self, expr: Expr, scope: Scope) -> Expr:
        """With each reduction in it stored, since a gemm's loads cannot reduce."""

        def stored(node: Expr, within: Scope) -> Expr | None:
            reason = "A matrix product needs it to find its operands."
            return (
                self.temporaries.store(node, within, "places", reason) if isinstance(node, Reduce) else None
            )

        return self.temporaries.rewriter(stored)(expr, scope)

    def _stored(
        self, side: Side, other: Side, copy: bool, mask: Expr | None, index: Index, scope: Scope
    ) -> list[Expr]:
        """The operand, and its scale."""
        is_masked, side = side.mask, self._without_idle_masks(side)
        mask = all_of(self._not_implied(conjuncts(mask), side.value))
        operand, reason = side.operand, _COPY if side.operand else _FORMULA
        if not (operand or copy or mask or side.mask) and has_weight_formula(side.value, index):
            return [self._settled(side.value, scope)]
        is_narrow = operand and side.format.bits <= 8 and other.format.bits == 16
        if is_narrow and (copy or (not other.operand and has_weight_formula(other.value, index))):
            side, operand, reason = replace(side, format=other.format), None, _WIDENED
        scale = [self._settled(operand.scale, scope)] if operand and operand.scale else []
        if operand and not (copy or mask):
            return [self._settled(operand.read, scope), *scale]
        value = operand.read if operand else side.value
        if isinstance(value, Cast) and value.format is side.format:
            value = value.operand
        read = self._store(self.graph.masked(mask, value), side.format, side.value, reason, other, scope)
        if is_masked:
            self.products.masked.add(read.tensor.name)
        return [read, *scale]

    def _relaid(
        self, operand: Expr, reads: Sequence[Read], side: Side, other: Side, index: Index, scope: Scope
    ) -> Expr:
        """With copies in place of these, if it still reads them."""
        graph, copies = self.graph, dict[Expr, Expr]()
        for read in reads:
            operand, own = (graph.replaced(x, {}) for x in (operand, self._settled(read, scope)))
            if own in operand.walk() and self.copies.takes_blocks(read, side, other):
                axes, format = as_read(own, own_scope(own, scope)), read.tensor.format
                copies[own] = self.temporaries.store(own, axes, "scales", _BLOCKED, format, blocked=True)
            elif own in operand.walk():
                whole = (block_of(read, index) or 0) < LEAST_BLOCK  # or else a factor of blocks
                copies[own] = self._store(own, read.tensor.format, own, _COPY, other, scope, whole)
        return graph.replaced(operand, copies) if copies else operand

    def _store(
        self,
        value: Expr,
        format: Format,
        like: Expr,
        reason: str,
        other: Side,
        scope: Scope,
        whole: bool = True,
    ) -> Read:
        """A weight that the other operand's runs choose is stored once for each run."""
        graph, groups = self.graph, [x for x in value.walk() if isinstance(x, Group) and x.index in scope]
        runs = {group: graph.fresh("e") for group in groups if group.index not in positions_in(value)}
        value = graph.replaced(value, {group: graph.position(run, value.span) for group, run in runs.items()})
        axes = own_scope(value, {**{run: group.ends.shape[0] for group, run in runs.items()}, **scope})
        order, barred = as_read(value, axes), (positions_in(other.value) | self._moved) - {*[*axes][-1:]}
        if format.bits == 16 and barred.isdisjoint([*order][-1:]):  # its lines may run along its rows too
            axes = order
        read = self.temporaries.store(value, axes, "operand", reason, format, whole=whole, like=like)
        return cast(Read, graph.substitute(read, tuple((run, group) for group, run in runs.items())))

    def _without_idle_masks(self, side: Side) -> Side:
        if not (side.mask and (found := selected(side.value, 0))):
            return side
        value, mask = found[1], all_of(self._not_implied(conjuncts(side.mask), found[1]))
        is_stored = isinstance(value, Read) and not mask and value.tensor.format is side.format
        operand = Operand(value) if isinstance(value, Read) and is_stored else None
        return Side(self.graph.masked(mask, value), operand, side.format, mask)

    def _not_implied(self, conditions: Iterable[Expr], value: Expr) -> list[Expr]:
        """Without those where the value is 0 anyway: it is masked already, or read out of range."""
        graph, implied = self.graph, list[Expr]()
        while (found := selected(value, 0)) or (isinstance(value, Cast) and value.format.signed):
            implied += conjuncts(found[0]) if found else ()
            value = found[1] if found else value.children[0]
        if isinstance(value, Read) and value.tensor.format.signed:
            for at, size in zip(value.indices, value.tensor.shape, strict=True):
                ends = (">=", graph.number(0, at.span)), ("<", graph.extent(size, at.span))
                implied += [graph.apply(sign, at, end, kind="bool", span=at.span) for sign, end in ends]
        known = {*map(self.temporaries.patterns.of, implied)}
        return [each for each in conditions if self.temporaries.patterns.of(each) not in known]

    def _chained(self, expr: Expr, scope: Scope) -> Expr | None:
        """Products that are added come first and bare, so that one accumulator can hold them all."""
        if not (isinstance(expr, Apply) and expr.function in ("+", "-") and expr.kind == "f32"):
            return None
        terms = self._terms(expr, [])
        bare = [self._absorbing(*self._peeled(*term), scope) for term in terms]
        if sum(map(bool, bare)) < 2:
            return None
        values = [self._rewrite(each, scope) for each in bare if each]
        rest = (term for term, each in zip(terms, bare, strict=True) if not each)
        values += [self._rewrite(self._scaled(term, "f32"), scope) for term in rest]
        return reduce(lambda x, y: self.graph.apply("+", x, y, span=expr.span), values)

    def _terms(
        self, expr: Expr, signs: list[tuple[str, Expr]], most: int = limits.FACTORS.most
    ) -> list[_Scaled]:
        if not (isinstance(expr, Apply) and expr.function in ("+", "-") and most > 1):
            return [(signs, expr)]
        negated: list[tuple[str, Expr]] = [] if signs else [("*", self.graph.number(-1.0, expr.span))]
        left = self._terms(expr.operands[0], signs, most - 1)
        return left + self._terms(
            expr.operands[1], signs if expr.function == "+" else negated, most - len(left)
        )

    def _peeled(self, others: list[tuple[str, Expr]], expr: Expr) -> _Scaled:
        match expr:
            case Apply(function="*", operands=(other, Reduce() as value)):
                return [*others, ("*", other)], value
            case Apply(function="*" | "/" as function, operands=(value, other)):
                return self._peeled([*others, (function, other)], value)
        return others, expr

    def _absorbing(self, others: list[tuple[str, Expr]], total: Expr, scope: Scope) -> Expr | None:
        """A product with these factors inside an operand that is stored anyway, in a type of wide range."""
        if not (isinstance(total, Reduce) and (product := product_of(total, self.tf32))):
            return None
        if self.attended(total, scope):
            return None
        others = [*others, *(("*", x) for x in product.multipliers), *(("/", x) for x in product.divisors)]
        if not others:
            return total
        needed = frozenset().union(*(free_indices(other) for _, other in others))
        for side, other in (product.sides, product.sides[::-1]):
            is_open = not (side.operand or side.mask or isinstance(side.value, Cast)) and side.format is BF16
            if is_open and needed <= free_indices(side.value):
                value = self._scaled((others, side.value), "f32")
                operand = self.graph.add(Cast(kind="f32", format=BF16, operand=value, span=value.span))
                value = self.graph.masked(product.condition, self._times([operand, other.value]))
                for each in reversed(nest_of(total)):
                    value = self.graph.add(replace(each, body=value))
                return value
        return None


def _run_of_weights(product: MatrixProduct) -> Group | None:
    """That of a side which has a matrix for each run, even if it is a formula."""
    for side in product.sides:
        reads = (
            x for x in side.value.walk() if isinstance(x, Read) and free_indices(x) & product.summed.keys()
        )
        rows = free_indices(side.value) - positions_in(side.value) - product.summed.keys()
        if run := next(
            (x for read in reads for x in read.walk() if isinstance(x, Group) and x.index in rows), None
        ):
            return run
    return None


def as_read(value: Expr, axes: dict[Index, Size]) -> dict[Index, Size]:
    """The axes in the order of a tensor that has them all, so that storing the value transposes nothing."""
    for read in (node for node in value.walk() if isinstance(node, Read)):
        order = [index for subscript in read.indices for index in sorted(positions_in(subscript))]
        if {*order} == axes.keys() and all(len(positions_in(subscript)) < 2 for subscript in read.indices):
            return {index: axes[index] for index in order}
    return axes

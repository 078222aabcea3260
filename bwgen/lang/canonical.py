"""One text for all the ways to write the same mathematics.

Tuned schedules are stored under its digest, so any change to it loses them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

from bwgen.errors import Span, SpecError
from bwgen.lang.check import Mathematics
from bwgen.lang.factors import Factors, factors_of
from bwgen.lang.folding import folded
from bwgen.lang.nodes import Expr, Kind, Read
from bwgen.lang.patterns import Patterns
from bwgen.lang.printer import text_of
from bwgen.lang.terms import Affine, Equation, Graph, Group, Index, Position, Reduce, affine, indices_in

_DEFAULT_OPTIONS = ("bf16x9", "f32", "i32")  # a product that cannot be summed in one of these is refused


def canonical_text(mathematics: Mathematics) -> str:
    """It keeps the declarations of the tensors, and what each output is.

    It drops the kernel's name, example sizes, the names of indices and `let`s, the order of the equations and
    of a product's operands, and options that state a default. Constants are folded, index arithmetic is
    simplified, and a factor that does not vary along a product's sum stands outside it.
    """
    rewriter = _Rewriter(mathematics)
    equations = sorted(mathematics.equations, key=lambda each: mathematics.tensors.index(each.tensor))
    return text_of(
        replace(
            mathematics,
            name="canonical",
            dims=dict.fromkeys(sorted(mathematics.dims), 1),
            options={key: at for key, at in mathematics.options.items() if at[0] not in _DEFAULT_OPTIONS},
            equations=tuple(map(rewriter.equation, equations)),
        )
    )


class _Rewriter:
    """Names an output's indices by their places, and a reduction's by how deeply reductions nest in it."""

    def __init__(self, mathematics: Mathematics) -> None:
        self._tensors = mathematics.tensors
        self._graph = Graph()
        self._forms: dict[Expr, Affine | None] = {}
        self._patterns = Patterns()
        self._heights: dict[Expr, int] = {}
        self._done: dict[tuple[Expr, frozenset[tuple[Index, Index]]], Expr] = {}

    def equation(self, equation: Equation) -> Equation:
        names = {index: Index(f"i{place}") for place, index in enumerate(equation.indices)}
        indices = {names[index]: size for index, size in equation.indices.items()}
        return replace(equation.with_roots(lambda root: self._rewrite(root, names)), indices=indices)

    def _rewrite(self, expr: Expr, names: Mapping[Index, Index]) -> Expr:
        key = expr, frozenset((index, names[index]) for index in self._patterns.of(expr).indices)
        if key not in self._done:
            self._done[key] = self._graph.add(folded(self._rewritten(expr, names)))
        return self._done[key]

    def _rewritten(self, expr: Expr, names: Mapping[Index, Index]) -> Expr:
        if form := affine(expr, self._forms):
            return self._affine(replace(form, index=form.index and names[form.index]), expr.span)
        if isinstance(expr, Group):
            return replace(expr, index=names[expr.index])
        if not isinstance(expr, Reduce):
            return expr.with_children(lambda child: self._rewrite(child, names))
        height = self._height(expr)
        inside = {**names, expr.index: Index(f"k{height}", height)}
        with contextlib.suppress(SpecError):  # it is no matrix product
            if height == 1:
                return self._product(expr, factors_of(expr), inside)
        return replace(expr, index=inside[expr.index], body=self._rewrite(expr.body, inside))

    def _affine(self, form: Affine, span: Span) -> Expr:
        graph = self._graph
        if form.index is None:
            return graph.number(form.plus, span)
        value: Expr = graph.add(Position(kind="i32", index=form.index, span=span))
        steps = ("*", form.times, 1), ("-" if form.plus < 0 else "+", abs(form.plus), 0), ("//", form.over, 1)
        for function, number, neutral in steps:
            if number != neutral:
                value = graph.apply(function, value, graph.number(number, span), span=span)
        return value

    def _product(self, total: Reduce, factors: Factors, names: Mapping[Index, Index]) -> Expr:
        def place(read: Read) -> tuple[int, list[list[Index]]]:
            indices = [sorted(names[index] for index in indices_in(each)) for each in read.indices]
            return self._tensors.index(read.tensor), indices

        def applied(function: str, kind: Kind, *operands: Expr) -> Expr:
            agreeing = (self._graph.add(folded(self._graph.convert(each, kind))) for each in operands)
            return self._graph.apply(function, *agreeing, span=total.span)

        operands = sorted(factors.operands, key=lambda operand: place(operand.read))
        reads = [self._rewrite(read, names) for each in operands for read in (each.read, each.scale) if read]
        kind: Kind = "f32" if any(read.kind == "f32" for read in reads) else "i32"
        body = reduce(lambda left, right: applied("*", kind, left, right), reads)
        value: Expr = self._graph.add(replace(total, kind=kind, index=names[total.index], body=body))
        for function, others in (("*", factors.multipliers), ("/", factors.divisors)):
            for other in others:
                value = applied(function, total.kind, value, self._rewrite(other, names))
        return self._graph.convert(value, total.kind)

    def _height(self, expr: Expr) -> int:
        if expr not in self._heights:
            self._heights[expr] = isinstance(expr, Reduce) + max(map(self._height, expr.children), default=0)
        return self._heights[expr]

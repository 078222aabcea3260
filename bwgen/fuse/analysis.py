"""Checked mathematics to a Problem: every index becomes a coordinate, and every product a number."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Literal, cast

from bwgen.diagnostics import quoted
from bwgen.errors import Label, Span, SpecError
from bwgen.fuse import lowerable
from bwgen.fuse.axes import Frame, Placement, find_anchor, frames
from bwgen.fuse.columns import BlockEquation, in_blocks
from bwgen.fuse.contraction import Contraction, added_sums, contraction_of, is_monotonic
from bwgen.fuse.problem import (
    OUTER_AXES,
    Addend,
    Axis,
    Bound,
    Coordinate,
    Expr,
    InRun,
    Kind,
    Operand,
    Problem,
    Product,
    Read,
    Reduction,
    Run,
    Store,
)
from bwgen.isa.formats import F32, FORMATS, I32, Format
from bwgen.lang import limits
from bwgen.lang.check import Mathematics
from bwgen.lang.conditions import conjuncts, stretch_of
from bwgen.lang.factors import is_widened
from bwgen.lang.folding import folded
from bwgen.lang.refusal import refusal
from bwgen.lang.terms import Affine, Equation, Graph, Group, Index, Reduce, affine, kind_of, positions_in
from bwgen.signature import Size, spelled

_JOINS = {"sum": "+", "max": "maximum", "min": "minimum"}  # the reductions whose state is one value
_UNSHARED = "unshared-operand"
_OF_THE_FRAME = ("bad-output", "bad-group")  # these may say only that another frame was the right one


def analyse(mathematics: Mathematics) -> Problem:
    """An epilogue works on blocks of columns only where it must, or where that saves products.

    Narrow weights do without, since blocks lie along N, and a weight is widened fastest as an A.
    """
    lowerable.check_equations(mathematics.equations)
    try:
        problem = _analysed(mathematics, 1)
    except SpecError:
        if blocked := _in_blocks(mathematics):
            return blocked
        raise
    if len({b.read.tensor for b in problem.b}) < len(problem.b):
        blocked = _in_blocks(mathematics)
        problem = blocked if blocked and len(blocked.b) < len(problem.b) else problem
    lowerable.check_overlap(problem)
    return problem


def _in_blocks(mathematics: Mathematics) -> Problem | None:
    for block, restated in in_blocks(mathematics):
        with suppress(SpecError):
            problem = _analysed(restated, block)
            lowerable.check_overlap(problem)
            return None if has_narrow_b(problem) else problem
    return None


def _analysed(mathematics: Mathematics, block: int) -> Problem:
    """Products that share an operand run side by side. Failing that, those that are added take turns."""
    errors, anchor = [], find_anchor(mathematics)
    adds = any(anchor.total in added_sums(node) for node in anchor.equation.value.walk())
    for in_turn, frame in itertools.product((False, True)[: 1 + adds], frames(anchor)):
        try:
            problem = replace(_Analysis(mathematics, frame, in_turn).problem(), block=block)
            lowerable.check(problem)
        except SpecError as error:
            errors += [] if in_turn else [error]
        else:
            return problem
    raise min(errors, key=lambda error: (error.code == _UNSHARED, error.code in _OF_THE_FRAME))


class _Analysis:
    def __init__(self, mathematics: Mathematics, frame: Frame, in_turn: bool) -> None:
        self.mathematics, self.frame, self.in_turn = mathematics, frame, in_turn
        self.graph = Graph()
        self.contraction_of = cache(contraction_of)
        self.b: list[Operand] = []
        self.loops: list[tuple[tuple[Addend, ...], tuple[Bound, ...]]] = []  # of each B
        self.stores: list[Store] = []
        self.reductions: list[Reduction] = []
        self.a = _Rewriter(self, self.along(frame.axes | frame.anchor.contraction.axes)).operand(frame.a)

    def problem(self) -> Problem:
        equations = self.mathematics.equations
        for equation in sorted(equations, key=self._reduces_inputs_only):  # those need every B to be known
            self._add(equation)
        written = [equation.tensor for equation in equations]
        self.reductions.sort(key=lambda reduction: written.index(reduction.target.tensor))
        problem = Problem(
            name=self.mathematics.name,
            span=self.frame.anchor.total.span,
            tensors=self.mathematics.tensors,
            sizes=self.frame.sizes,
            a=self.a,
            b=tuple(self.b),
            stores=tuple(self.stores),
            reductions=tuple(self.reductions),
            run=None,
            precision=cast(Literal["bf16x9"], self.mathematics.options.get("precision", ("bf16x9",))[0]),
            accumulate=self._accumulator(),
            addends=self.loops[0][0],
            bounds=self.loops[0][1],
            contended=frozenset(
                each.tensor.name
                for each in equations
                if each.tensor.role == "inout" and not (each.is_plain or each.is_folded or each.adds)
            ),
        )
        return replace(problem, run=lowerable.only_run(problem))

    def along(self, axes: dict[Index, Axis], parts: int = 1, part: int = 0) -> Placement:
        """Coordinates for the indices, where the one along N takes every `parts`th position."""
        span = self.frame.anchor.total.span
        whole = {index: Coordinate(kind="i32", axis=axis, span=span) for index, axis in axes.items()}
        return {i: replace(c, times=parts, plus=part) if c.axis == Axis.N else c for i, c in whole.items()}

    def _reduction_in(self, equation: Equation) -> Reduce | None:
        """The equation's value, if that is a reduction and no product."""
        value = equation.value
        if not isinstance(value, Reduce):
            return None
        try:
            self.contraction_of(value)
        except SpecError:
            return value
        return None if len(equation.indices) >= len(self.frame.anchor.indices) else value

    def _reduces_inputs_only(self, equation: Equation) -> bool:
        total = self._reduction_in(equation)
        return total is not None and not any(isinstance(node, Reduce) for node in total.body.walk())

    def _add(self, equation: Equation) -> None:
        total = self._reduction_in(equation)
        if total and len(equation.indices) >= len(self.frame.anchor.indices):
            self.contraction_of(total)  # it has the result's shape, so say why it is no product
        indices = {**equation.indices, **({total.index: total.size} if total else {})}
        errors = []
        for axes in self.frame.placements(indices, total.index if total else None):
            if not self._covers(axes, total):
                continue
            before = len(self.b), len(self.stores), len(self.reductions)
            try:
                return self._add_placed(equation, total, axes, indices)
            except SpecError as error:
                errors.append(error)
                del (
                    self.b[before[0] :],
                    self.loops[before[0] :],
                    self.stores[before[1] :],
                    self.reductions[before[2] :],
                )
                if len(errors) == 4 or error.code == "limit":
                    break
        raise errors[0] if errors else self._misshapen(equation, total)

    def _covers(self, axes: dict[Index, Axis], total: Reduce | None) -> bool:
        """Whether exactly one thread of the kernel would produce each element."""
        missing = set(self.frame.axes.values()) - set(axes.values())
        if total and axes[total.index] == Axis.K:
            return missing <= {Axis.M} or missing <= {Axis.N}
        return missing == {Axis.K} and (total is None or axes[total.index] in (Axis.M, Axis.N))

    def _add_placed(
        self, equation: Equation, total: Reduce | None, axes: dict[Index, Axis], sizes: dict[Index, Size]
    ) -> None:
        results = list(self._parts(equation, total.body if total else equation.value, axes, sizes))
        if total is None:
            every = equation.every if isinstance(equation, BlockEquation) else 1
            self.stores += [Store(target, value, equation.adds, every) for target, value in results]
            return
        over, function = axes[total.index], total.function
        if function not in _JOINS and (over == Axis.K or (over == Axis.N and results[1:])):
            raise self._misshapen(equation, total)
        if over == Axis.N:
            target, value = results[0]
            for _, other in results[1:]:
                value = self.graph.apply(_JOINS[function], value, other, span=total.span)
            results = [(target, value)]
        for target, value in results:
            if over == Axis.K:
                lowerable.check_operand_reduction(target, value, (self.a, *self.b), total.span)
            self.reductions.append(Reduction(target, function, over, value, equation.adds))

    def _parts(
        self, equation: Equation, value: Expr, axes: dict[Index, Axis], sizes: dict[Index, Size]
    ) -> Iterator[tuple[Read, Expr]]:
        """The target and the value, once for each residue of an index that spans interleaved rows."""
        parts = max((self.frame.parts(sizes[index], axis) for index, axis in axes.items()), default=1)
        tensor, span = equation.tensor, equation.span
        for part in range(parts):
            rewrite = _Rewriter(self, self.along(axes, parts, part)).rewrite
            indices = tuple(map(rewrite, equation.subscripts))
            target = Read(kind=kind_of(tensor.format), tensor=tensor, indices=indices, span=span)
            yield self.graph.add(target), rewrite(value)

    def _misshapen(self, equation: Equation, total: Reduce | None) -> SpecError:
        shape = ", ".join(spelled(size) for size in self.frame.anchor.indices.values())
        return refusal(
            "bad-output",
            f"`{equation.tensor.name}` cannot be computed from tiles of the product",
            total.span if total else equation.span,
            Label(self.frame.anchor.total.span, f"the product is computed over [{shape}]"),
            cause="an output has the product's indices, in any order, or is a `sum` or `max` over "
            "the product's rows, its columns, or the summed axis of one operand",
            fix="give it those indices, or compute it in another kernel",
        )

    def _accumulator(self) -> Format:
        integers = self.a.read.kind == self.b[0].read.kind == "i32"
        if "accumulate" not in self.mathematics.options:
            return I32 if integers else F32
        name, span = self.mathematics.options["accumulate"]
        if integers != (name == "i32"):
            message = f"{'integer' if integers else 'floating-point'} products cannot be summed in {name}"
            raise refusal("bad-option", message, span, fix="delete this line")
        return FORMATS[name]


class _Rewriter:
    """Rewrites expressions for one placement of their indices."""

    def __init__(self, analysis: _Analysis, placement: Placement) -> None:
        self.analysis, self.graph, self.placement = analysis, analysis.graph, placement
        self._done: dict[Expr, Expr] = {}
        self._forms: dict[Expr, Affine | None] = {}

    def rewrite(self, expr: Expr) -> Expr:
        if expr not in self._done:
            self._done[expr] = self.graph.add(self._rewritten(expr))
            _ = self._done[expr].axes  # cached from the leaves up, so that no later use recurses deeply
        return self._done[expr]

    def operand(self, operand: Operand) -> Operand:
        return operand.with_reads(lambda read: cast(Read, self.rewrite(read)))

    def _rewritten(self, expr: Expr) -> Expr:
        if form := affine(expr, self._forms):
            if form.index is None:
                return self.graph.number(form.plus, expr.span)
            outer = self.placement[form.index]
            times, plus = outer.times * form.times, outer.plus * form.times + form.plus
            return _coordinate(outer.axis, times, plus, form.over, expr.span)
        if isinstance(expr, Group):
            return lowerable.run_along(self.placement[expr.index], expr)
        if self.analysis.in_turn and (totals := added_sums(expr)):
            return self._added(totals, expr.span)
        if isinstance(expr, Reduce):
            return self._product(expr)
        return folded(expr.with_children(self.rewrite))

    def _inside(self, contraction: Contraction) -> _Rewriter:
        return _Rewriter(self.analysis, {**self.placement, **self.analysis.along(contraction.axes)})

    def _operands(self, contraction: Contraction) -> tuple[Operand, Operand]:
        """A, and then B."""
        x, y = map(self._inside(contraction).operand, contraction.factors.operands)
        is_a = x == self.analysis.a or (Axis.N not in x.read.axes and Axis.M not in y.read.axes)
        return (x, y) if is_a and (x == self.analysis.a or y != self.analysis.a) else (y, x)

    def _is_first(self, contraction: Contraction) -> bool:
        """Whether it has the anchor's A, and goes over the same K."""
        analysis = self.analysis
        shares = self._operands(contraction)[0] == analysis.a
        return shares and contraction.sizes == analysis.frame.anchor.contraction.sizes

    def _unshared(self, span: Span) -> SpecError:
        first = self.analysis.frame.anchor.total
        return refusal(
            _UNSHARED,
            f"this product shares no operand with {quoted(first.span)}",
            span,
            Label(first.span, "the other product"),
            cause="the products of a kernel run together, from one load of an operand that they share",
            fix="compute one of them in another kernel, and pass its result in",
        )

    def _accumulator(
        self, b: Operand, addends: tuple[Addend, ...], bounds: tuple[Bound, ...], span: Span
    ) -> Product:
        """All of a kernel's products go round one loop."""
        analysis, a = self.analysis, self.analysis.a
        if any(loop != (addends, bounds) for loop in analysis.loops):
            raise self._unshared(span)
        if b not in analysis.b:
            analysis.b.append(b)
            analysis.loops.append((addends, bounds))
            limits.PRODUCTS.check(len(analysis.b), span)
        kind: Kind = "i32" if a.read.kind == b.read.kind == "i32" and not (a.scale or b.scale) else "f32"
        return self.graph.add(Product(kind=kind, number=analysis.b.index(b), span=span))

    def _added(self, totals: list[Reduce], span: Span) -> Expr:
        contractions = [*map(self.analysis.contraction_of, totals)]
        first = next(filter(self._is_first, contractions), None)
        grouped = {each.factors.group is not None for each in contractions}
        if first is None or len(grouped) > 1 or not all(each.is_bare for each in contractions):
            raise self._unshared(span)
        contractions.remove(first)
        addends = tuple(Addend(*self._operands(each), each.size) for each in contractions)
        product = self._accumulator(self._operands(first)[1], addends, (), span)
        return self._in_run(self.graph.convert(product, totals[0].kind), first)

    def _product(self, total: Reduce) -> Expr:
        contraction = self.analysis.contraction_of(total)
        if not self._is_first(contraction):
            raise self._unshared(total.span)
        factors, (a, b) = contraction.factors, self._operands(contraction)
        bounds = tuple(self._inside(contraction).bounds(contraction, a, b))
        value = bare = self.graph.convert(self._accumulator(b, (), bounds, total.span), total.kind)
        for function, others in (("*", factors.multipliers), ("/", factors.divisors)):
            for other in others:
                factor = self.graph.add(folded(self.graph.convert(self.rewrite(other), total.kind)))
                value = self.graph.apply(function, value, factor, span=total.span)
        if bounds and value is not bare:  # an empty sum is 0, even if it is divided by its length
            value = self.graph.apply("where", self._has_terms(bounds), value, bare, span=total.span)
        return self._in_run(value, contraction)

    def _in_run(self, value: Expr, contraction: Contraction) -> Expr:
        if contraction.factors.group is None:
            return value
        run = cast(Run, self.rewrite(contraction.factors.group))
        return InRun(kind=value.kind, operand=value, run=run, span=value.span)

    def bounds(self, contraction: Contraction, a: Operand, b: Operand) -> Iterator[Bound]:
        """The loop masks by what is the same for all of a tile. The rest must be in the operands already."""
        masked = self.analysis.mathematics.masked
        for part in conjuncts(contraction.condition):
            axes = {self.placement[index].axis for index in positions_in(part)}
            *ends, rest = stretch_of(part, contraction.index)
            is_zeroed = any(
                own.tensor.name in masked and axes & (own.axes - other.axes) and axes <= own.axes
                for own, other in ((a.read, b.read), (b.read, a.read))
            )
            if not is_zeroed and (rest or axes & {Axis.M, Axis.N, *OUTER_AXES}):
                fix = "apply it to an operand beforehand"
                raise refusal("bad-condition", "this condition cannot narrow the loop", part.span, fix=fix)
            for end, is_end in zip(ends, (False, True), strict=True):
                if end and axes.isdisjoint(OUTER_AXES):
                    bound = Bound(self.rewrite(end), is_end)
                    yield from [bound] if not bound.side or is_monotonic(bound.value, bound.side) else []

    def _has_terms(self, bounds: tuple[Bound, ...]) -> Expr:
        graph, span = self.graph, bounds[0].value.span
        ends = [graph.number(0, span), graph.extent(self.analysis.frame.sizes[Axis.K], span)]
        for bound in bounds:
            function = "minimum" if bound.is_end else "maximum"
            ends[bound.is_end] = graph.apply(function, ends[bound.is_end], bound.value, span=span)
        return graph.apply("<", *ends, kind="bool", span=span)


def _coordinate(axis: Axis, times: int, plus: int, over: int, span: Span) -> Coordinate:
    common = math.gcd(times, over)
    return Coordinate(
        kind="i32", axis=axis, times=times // common, plus=plus // common, over=over // common, span=span
    )


def has_narrow_b(problem: Problem) -> bool:
    return is_widened(problem.b[0].read, problem.a.read)


def transposed(problem: Problem) -> Problem | None:
    """The same problem with M and N, and A and B, exchanged. Several products then share their B."""
    if problem.a.read.tensor.sparse or problem.block > 1:
        return None
    other = {Axis.M: Axis.N, Axis.N: Axis.M}

    @cache
    def swap(expr: Expr) -> Expr:
        if isinstance(expr, Coordinate | Run):
            return replace(expr, axis=other.get(expr.axis, expr.axis))
        return expr.with_children(swap)

    def read(expr: Read) -> Read:
        return cast(Read, swap(expr))

    def operand(side: Operand) -> Operand:
        return side.with_reads(read)

    return replace(
        problem,
        sizes={axis: problem.sizes[other.get(axis, axis)] for axis in problem.sizes},
        a=operand(problem.b[0]),
        more_a=tuple(map(operand, problem.b[1:])),
        b=(operand(problem.a),),
        stores=tuple(replace(s, target=read(s.target), value=swap(s.value)) for s in problem.stores),
        reductions=tuple(
            replace(r, target=read(r.target), over=other.get(r.over, r.over), value=swap(r.value))
            for r in problem.reductions
        ),
        run=problem.run and cast(Run, swap(problem.run)),
        addends=tuple(Addend(operand(each.b), operand(each.a), each.depth) for each in problem.addends),
        bounds=tuple(Bound(swap(bound.value), bound.is_end) for bound in problem.bounds),
    )

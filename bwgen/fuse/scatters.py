"""Writes and additions at computed places: by atomics, or in a fixed order by sorting the places."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from bwgen.fuse.folding import as_one
from bwgen.fuse.questions import Questions, volume
from bwgen.fuse.sorting import Sorter
from bwgen.fuse.temporaries import Scope, Temporaries, inside, own_scope
from bwgen.isa.formats import BF16, F16, F32, I32
from bwgen.lang.conditions import all_of, applied, conjuncts, guarded, stretch_of
from bwgen.lang.nodes import Apply, Cast, Expr, Kind, Read
from bwgen.lang.products import nest_of, product_of
from bwgen.lang.reductions import arriving
from bwgen.lang.terms import Equation, Group, Index, Position, Reduce, free_indices, outermost_reductions
from bwgen.signature import LARGEST_I32, Tensor

_NARROWEST, _MANY_ATOMICS = 8, 1 << 24  # rows of each side, and terms, for a sort and a product to be faster

_TOTAL = "Terms are added in 32 bits, from any CTA, and rounded once they all have been."
_SORTED = "Sorting the places makes the terms of each one a stretch, which is summed in a fixed order."


class Scatters:
    def __init__(
        self, temporaries: Temporaries, questions: Questions, deterministic: bool, tf32: bool
    ) -> None:
        self.temporaries, self.graph, self.deterministic = temporaries, temporaries.graph, deterministic
        self.sorter, self.questions, self.tf32 = Sorter(temporaries, questions), questions, tf32

    def writes(self, tensor: Tensor, equations: list[Equation], gathers: bool = False) -> list[Equation]:
        """One tensor's equations, as kernels can carry them out: they clear nothing and round no total.

        If it `gathers`, additions become a sum over the terms that arrive at each element.
        """
        if equations[0].is_plain:
            return equations
        graph, span, define = self.graph, equations[0].span, self.temporaries.define
        axes = {graph.fresh(name): size for name, size in zip("mnpqrstu", tensor.shape, strict=False)}
        places = [graph.position(index, span) for index in axes]
        start: Expr = (
            graph.read(tensor, *places, span=span) if tensor.role == "inout" else graph.number(0, span)
        )
        adds, is_float = equations[0].adds, any(each.value.kind == "f32" for each in equations)
        kind: Kind = "f32" if is_float or tensor.format.is_float else "i32"
        if adds:
            start = graph.convert(start, kind)
            equations = [replace(each, value=graph.convert(each.value, kind)) for each in equations]
        collides = not all(replace(each, adds=False).is_plain for each in equations)
        if adds and collides and kind == "f32" and not gathers:
            exact, are_large = zip(*map(self._as_product, equations), strict=True)
            gathers = self.deterministic or any(are_large)
            equations = [*exact] if gathers else equations
        if adds and (not collides or gathers):
            terms = [start] * (tensor.role == "inout")
            terms += [
                arriving(graph, places, each.subscripts, each.indices, each.value) for each in equations
            ]
            while terms[1:]:
                terms[:2] = [graph.apply("+", *terms[:2], span=span)]
            return [define(tensor, axes, terms[0])]
        wide = (F32 if kind == "f32" else I32) if adds or tensor.format.bits < 8 or tensor.blocked else None
        if wide in (None, tensor.format):
            return [define(tensor, axes, start)] * (tensor.role == "out") + equations
        reason = (
            _TOTAL if adds else "Elements that share bytes or blocks are gathered before they are packed."
        )
        total = self.temporaries.declare(f"{tensor.name}_total", wide or F32, tensor.shape, span, reason)
        self.temporaries.equations[total] += [define(total, axes, start)]
        self.temporaries.equations[total] += [replace(each, tensor=total) for each in equations]
        return [define(tensor, axes, graph.read(total, *places, span=span))]

    def _as_product(self, equation: Equation) -> tuple[Equation, bool]:
        """With terms that a matrix product of them would not round, and whether there is a large one."""
        graph, span, plain = (
            self.graph,
            equation.span,
            {getattr(x, "index", None) for x in equation.subscripts},
        )
        if not (summed := {index: size for index, size in equation.indices.items() if index not in plain}):
            return equation, False
        row = graph.position(graph.fresh(min(summed).name), span)
        size, places = as_one(graph, summed, row)
        joined = equation.with_roots(lambda root: graph.substitute(root, places))
        total = Reduce(kind="f32", function="sum", index=row.index, size=size, body=joined.value, span=span)
        if not (product := product_of(total)) or len(product.summed) > 1:
            return equation, False
        indices = {row.index: size, **{i: each for i, each in equation.indices.items() if i in plain}}
        halves = {x.format if x.operand and not x.operand.scale else None for x in product.sides}
        x, y = (
            side.value
            if halves == {F16} or (side.operand and side.format is BF16 and not side.operand.scale)
            else graph.add(Cast(kind="f32", format=F32, operand=side.value, span=span))
            for side in product.sides
        )
        value = graph.masked(product.condition, graph.apply("*", x, y, span=span))
        for function, others in (("*", product.multipliers), ("/", product.divisors)):
            for other in others:
                value = graph.apply(function, value, graph.convert(other, "f32"), span=span)
        own = [[indices[i] for i in free_indices(a) - free_indices(b)] for a, b in ((x, y), (y, x))]
        is_large = not self.tf32 and self.questions.ask(
            lambda call: (
                min(volume(call, each) for each in own) >= _NARROWEST
                and volume(call, equation.indices.values()) >= _MANY_ATOMICS
            )
        )
        return replace(joined, indices=indices, value=value), is_large

    def narrowed(self, total: Reduce, scope: Scope) -> Expr | None:
        """A sum over the terms whose key is some place, without trying every term for every place."""
        if total.function != "sum":
            return None
        nest = nest_of(total)
        condition, term = guarded(nest[-1])
        summed, parts = {each.index: each.size for each in nest}, list(conjuncts(condition))
        keyed = {part: found for part in parts for found in self._keys(part, nest)}
        if not keyed:
            return None
        keys = {
            place.index: (part, key) for part, (key, place) in keyed.items() if isinstance(place, Position)
        }
        rest = all_of(part for part in parts if part not in dict(keys.values()))
        value, is_product = self.graph.masked(rest, term), product_of(total) is not None
        sources = (value, *(key for _, key in keys.values()))
        is_apart = bool(keys) and all(keys.keys().isdisjoint(free_indices(each)) for each in sources)
        if is_apart and not is_product and not (self.deterministic and total.kind == "f32"):
            return self._added(total, scope, summed, {index: key for index, (_, key) in keys.items()}, value)
        part, (key, place) = next(iter(keyed.items()))
        along, *others = (each for each in nest if each.index in free_indices(key))
        if others:
            return self._joined(nest, [along, *others], scope)
        if free_indices(total) <= free_indices(part) and not self.sorter.pays(
            along.size, [*own_scope(part, scope).values()]
        ):
            return None
        if (
            free_indices(term).isdisjoint(free_indices(place))
            and outermost_reductions(term)
            and not is_product
        ):
            term = self.temporaries.store(
                term, {**summed, **scope}, "terms", "They are summed in another order."
            )
        body = self.graph.masked(all_of(other for other in parts if other is not part), term)
        result = self._sorted(replace(along, body=body), key, place, {**scope, **summed})
        for each in reversed([each for each in nest if each is not along]):
            result = self.graph.add(replace(each, body=result))
        return result

    def _joined(self, nest: list[Reduce], keyed: list[Reduce], scope: Scope) -> Expr | None:
        """Narrowed, with one index for all of those that the key depends on."""
        graph, row = self.graph, self.graph.fresh("r")
        size, places = as_one(graph, {x.index: x.size for x in keyed}, graph.position(row, nest[0].span))
        total = graph.add(
            replace(nest[-1], index=row, size=size, body=graph.substitute(nest[-1].body, places))
        )
        for each in reversed([each for each in nest if each not in keyed]):
            total = graph.add(replace(each, body=total))
        return self.narrowed(total, scope)

    def _keys(self, part: Expr, nest: list[Reduce]) -> Iterator[tuple[Expr, Expr]]:
        """Of `key == place`, where only the key varies along the sum, in a way that cannot be solved for."""
        summed = {each.index for each in nest}
        is_equality = isinstance(part, Apply) and part.function == "==" and part.operands[0].kind == "i32"
        if is_equality and all(stretch_of(part, index).rest for index in summed):
            for key, place in (part.children, part.children[::-1]):
                own = free_indices(place)
                if (
                    own
                    and own.isdisjoint(summed)
                    and free_indices(key) & summed
                    and not isinstance(key, Group)
                ):
                    yield key, place

    def _added(self, total: Reduce, scope: Scope, summed: Scope, keys: dict[Index, Expr], term: Expr) -> Read:
        graph, span, axes = self.graph, total.span, own_scope(total, scope)
        tensor = self.temporaries.declare(
            "total", F32 if total.kind == "f32" else I32, axes.values(), span, _TOTAL
        )
        places = [graph.position(index, span) for index in axes]
        indices = {**summed, **{index: size for index, size in axes.items() if index not in keys}}
        subscripts = tuple(keys.get(index, place) for index, place in zip(axes, places, strict=True))
        self.temporaries.equations[tensor] += [
            self.temporaries.define(tensor, axes, graph.convert(graph.number(0, span), total.kind)),
            Equation(tensor, indices, term, span, subscripts, adds=True),
        ]
        return graph.read(tensor, *places, span=span)

    def _sorted(self, total: Reduce, key: Expr, place: Expr, scope: Scope) -> Expr:
        """Over the stretch of the sorted keys that equal the place."""
        graph, span, own = self.graph, total.span, self.graph.position(total.index, total.span)
        places = [scope[index] for index in (free_indices(key) | free_indices(place)) - {total.index}]
        runs = self.sorter.sorted(key, total.index, inside(scope, total), places, _SORTED)
        moved, (condition, term) = ((total.index, runs.order()),), guarded(total)
        first, end = runs.count("<", place, "firsts"), runs.count("<=", place, "lasts")
        parts = [applied(graph, span, "<=", first, own), applied(graph, span, "<", own, end)]
        parts += [graph.substitute(part, moved) for part in conjuncts(condition)]
        return graph.add(replace(total, body=graph.masked(all_of(parts), graph.substitute(term, moved))))

    def in_run(self, part: Expr, index: Index, scope: Scope) -> list[Expr]:
        """`group(index, ends) == run` as two bounds on the index. Any other condition stays as it is."""
        graph, span = self.graph, part.span
        is_equality = isinstance(part, Apply) and part.function == "=="
        for group, run in (part.children, part.children[::-1]) if is_equality else ():
            if isinstance(group, Group) and group.index == index and index not in free_indices(run):
                reached, row = self._reached(group.ends), graph.position(index, span)
                first = graph.read(
                    reached, graph.apply("-", run, graph.number(1, span), span=span), span=span
                )
                end: Expr = graph.read(reached, run, span=span)
                if not (isinstance(run, Position) and scope[run.index] == reached.shape[0]):
                    is_none = graph.apply(
                        "==", run, graph.extent(reached.shape[0], span), kind="bool", span=span
                    )
                    end = graph.apply("where", is_none, graph.number(LARGEST_I32, span), end, span=span)
                starts = graph.apply("<=", first, row, kind="bool", span=span)
                return [starts, graph.apply("<", row, end, kind="bool", span=span)]
        return [part]

    def _reached(self, ends: Tensor) -> Tensor:
        graph, span, (size,) = self.graph, ends.span, ends.shape
        run, earlier = (graph.position(Index(name, -1), span) for name in "ej")
        is_earlier = graph.apply("<=", earlier, run, kind="bool", span=span)
        body = graph.masked(is_earlier, graph.read(ends, earlier, span=span))
        most = graph.add(
            Reduce(kind="i32", function="max", index=earlier.index, size=size, body=body, span=span)
        )
        reason = (
            "An end that lies below an earlier one makes an empty run, so each run's rows are found first."
        )
        return self.temporaries.store(most, {run.index: size}, f"{ends.name}_reached", reason).tensor

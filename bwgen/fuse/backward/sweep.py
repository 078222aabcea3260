"""One pass over a tile: the equations that it computes, and the same as the kernel's problem."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from bwgen.fuse.attention import Computed, Kind
from bwgen.fuse.backward.hulls import hull_of
from bwgen.fuse.backward.operands import Operands
from bwgen.fuse.backward.problem import Backward, Operand, Score, Weighted
from bwgen.fuse.backward.terms import assuming, factors_in, multiplied
from bwgen.fuse.backward.tiles import Term, Tile
from bwgen.fuse.coarse import by_blocks, stated
from bwgen.fuse.masks import bounds_of
from bwgen.fuse.placing import on_axes
from bwgen.fuse.problem import BATCH_AXES, Axis, Run, Store
from bwgen.fuse.questions import volume
from bwgen.fuse.reshaping import divisor_of
from bwgen.fuse.rows import name_of
from bwgen.fuse.scatters import Scatters
from bwgen.fuse.temporaries import Scope, inside, own_scope
from bwgen.fuse.weights import Scaling, scaled
from bwgen.isa.formats import F32
from bwgen.lang.conditions import all_of
from bwgen.lang.nodes import Apply, Expr, Read
from bwgen.lang.products import product_of
from bwgen.lang.terms import Equation, Graph, Group, Index, Position, Reduce, free_indices
from bwgen.signature import Call, Size, Tensor

_ROWS = 128  # that a CTA owns
_FEWEST_STEPPED = 512  # rows of a part
_PARTS = (64, 32, 16, 8, 4, 2)
_FULL = 1.5  # tiles for each SM, with which those of uneven lengths still keep all busy
_MOST_SHARED = 1 << 22  # elements of an operand in the heads that a CTA sums over, as L2 must hold them
_COPIES, _SMALL = 64, 1 << 14  # of a table that has few elements, whose additions would wait for each other
_KEPT = "What uses it needs more than one tile of attention's backward kernel."
_ADDED = "Every CTA adds its share in 32 bits, and the total is rounded once they all have."


class Heads(NamedTuple):
    """A sum over all `count` heads, or over that many neighbours where `place` is `head / count == group`."""

    head: Index
    count: Size  # type: ignore[assignment]
    place: Expr | None = None
    quotient: Expr | None = None
    group: Index | None = None


class Sweep:
    """`values` has what stands for each term's sum. `finished` are the equations that it computes whole."""

    def __init__(
        self, tile: Tile, looped: Index, terms: Sequence[Term], operands: Operands, scatters: Scatters
    ) -> None:
        self.tile, self.terms, self.operands, self.scatters = tile, terms, operands, scatters
        self.temporaries, self.graph, self.span = scatters.temporaries, tile.graph, terms[0].weights.span
        self.looped, (self.own,) = looped, {*tile.pair} - {looped}
        self.scope = dict(tile.scope)
        self._common = [part for part in terms[0].mask if all(part in term.mask for term in terms)]
        self._products = self._bare_products()
        self._find_run()
        self.mask = [self._settled(bound) for part in self._common for bound in self._bounds(part)]
        self.mask += (hull := hull_of(self.temporaries, self.mask, self.own, looped, self.scope))
        pair = self.own, looped
        everywhere, anywhere = by_blocks(self.graph, tile.questions, self.mask, pair, self.scope, self.run)
        self.everywhere, self.anywhere = (
            x and self._settled(x) for x in (everywhere, None if hull else anywhere)
        )
        self._reads = {term: self._operand(term) for term in terms if term.operand}
        self.heads = self._shared_heads()
        self.part = self._share_out()
        self.equations: list[Equation] = []
        self.values: dict[Term, Expr] = {}
        self.finished: list[Equation] = []
        self._placing, self._sums, self._scalars = Graph(), list[Weighted](), list[Store]()

    # The products and the mask

    def _bare_products(self) -> dict[Reduce, tuple[Reduce, Scaling]]:
        """Each as a product of two reads, and its other factors. The one that most depends on comes first."""
        graph, tile, roots = self.graph, self.tile, [x for t in self.terms for x in (t.weights, *t.mask)]
        nodes = {node for root in roots for node in root.walk()}
        bare = {}
        for total in sorted(tile.products_in(*roots), key=lambda x: -sum(x in n.walk() for n in nodes)):
            product, scope = product_of(total), inside(self.scope, total)
            assert product and tile.format
            reads = [
                self.operands.stored(side.value, scope, row, total.index, tile.format)
                for row in (self.own, self.looped)
                for side in product.sides
                if row in free_indices(side.value)
            ]
            others = [*(("*", x) for x in product.multipliers), *(("/", x) for x in product.divisors)]
            bare[total] = graph.add(replace(total, body=graph.apply("*", *reads, span=total.span))), others
        return bare

    def _find_run(self) -> None:
        """Where the mask puts both rows of a pair in one run, that is the tile's own all through the loop."""
        self.run: Group | None = None
        self._in_run: dict[Expr, Expr] = {}
        for part in self._common:
            groups = {x.index: x for x in part.children if isinstance(x, Group)}
            if isinstance(part, Apply) and part.function == "==" and groups.keys() == {*self.tile.pair}:
                self.run = groups[self.own]
                self._in_run = {part: part, groups[self.looped]: self.run}
                return
        groups_of_mask = (x for part in self._common for x in part.walk() if isinstance(x, Group))
        self.run = next((group for group in groups_of_mask if group.index == self.own), None)

    def _bounds(self, part: Expr) -> list[Expr]:
        return self.scatters.in_run(self.graph.replaced(part, self._in_run), self.looped, self.scope)

    def _settled(self, expr: Expr) -> Expr:
        """With no reduction but the bare products, and no `group` but the run. Those are stored."""
        graph, bare = self.graph, [total for total, _ in self._products.values()]

        def stored(node: Expr, scope: Scope) -> Expr | None:
            if node in bare or node is self.run:
                return node
            if not isinstance(node, Reduce | Group):
                return None
            name, axes = name_of(node) if isinstance(node, Reduce) else "runs", own_scope(node, scope)
            axes = dict(sorted(axes.items(), key=lambda axis: axis[0] in self.tile.pair))
            return self.temporaries.store(node, axes, name, "Attention needs it for each tile of scores.")

        products: dict[Expr, Expr] = {total: scaled(graph, *each) for total, each in self._products.items()}
        expr = graph.replaced(graph.replaced(expr, products), self._in_run)
        return self.temporaries.rewriter(stored)(expr, self.scope)

    def _operand(self, term: Term) -> Read:
        assert term.operand and self.tile.format
        return self.operands.stored(term.operand, term.sizes, term.along[0], term.column, self.tile.format)

    # How much one CTA does

    def _shared_heads(self) -> Heads | None:
        """A CTA sums over the heads that share its rows, if that leaves enough tiles and fits in L2."""
        kept = [term for term in self._reads if term.along == (self.looped,)]
        found = [self._heads_of(term) for term in kept]
        if not (found and (heads := found[0]) and all(each and each[:2] == heads[:2] for each in found)):
            return None
        reads = [total.body.children[0] for total, _ in self._products.values()]
        reads += [read for term, read in self._reads.items() if term not in kept]
        zero = {heads.quotient: self.graph.number(0, self.span)} if heads.quotient else {}
        fixed = (*(self.graph.replaced(read, {**zero}) for read in reads), *self.mask)
        has_row_sums = any(self.looped in term.along for term in self.terms if not term.operand)
        is_alike = not (has_row_sums or any(heads.head in free_indices(x) for x in fixed))

        def suits(call: Call) -> bool:
            count, columns = call.size(heads.count), max(call.size(x.sizes[x.column]) for x in kept)
            is_cached = count * call.size(self.scope[self.looped]) * columns <= _MOST_SHARED
            is_enough = self._tiles(call) >= _FULL * call.sms * count
            return self._part_count(call) == 1 if count == 1 else is_enough and is_cached and is_alike

        return heads if self.tile.questions.ask(suits) else None

    def _heads_of(self, term: Term) -> Heads | None:
        for head in (index for index in term.summed if index not in self.tile.pair):
            places = [place for place in term.places if head in free_indices(place)]
            if not places and self._divides(head, self.scope[head], Size(None)):
                return Heads(head, self.scope[head])
            for quotient, group in _keys(places[0], self.scope) if len(places) == 1 else ():
                if (count := divisor_of(quotient, head)) and self._divides(head, count, term.sizes[group]):
                    return Heads(head, count, places[0], quotient, group)
        return None

    def _divides(self, head: Index, count: Size, groups: Size) -> bool:
        size = self.scope[head]
        return self.tile.questions.ask(
            lambda call: 0 < call.size(size) == call.size(count) * call.size(groups)
        )

    def _tiles(self, call: Call) -> int:
        batches = (size for index, size in self.tile.scope.items() if index not in self.tile.pair)
        return volume(call, batches) * -(-volume(call, [self.scope[self.own]]) // _ROWS)

    def _part_count(self, call: Call) -> int:
        room = min(call.sms // self._tiles(call), call.size(self.scope[self.looped]) // _FEWEST_STEPPED)
        return next((count for count in _PARTS if count <= room), 1)

    def _share_out(self) -> Index | None:
        """Where the tiles are too few to fill the GPU, each has a part of the loop."""
        graph, span, length = self.graph, self.span, self.scope[self.looped]

        def is_best(count: int) -> bool:
            return self.tile.questions.ask(lambda call: self._part_count(call) == count)

        def of(function: str, left: Expr, right: Expr | int) -> Expr:
            right = graph.number(right, span) if isinstance(right, int) else right
            return graph.apply(function, left, right, kind="bool" if "<" in function else None, span=span)

        is_open = not (self.run or self.heads) and len(self.scope) < len(BATCH_AXES) + 2
        if not is_open or (count := next(filter(is_best, (1, *_PARTS)))) == 1:
            return None
        part, row = graph.fresh("part"), graph.position(self.looped, span)
        share = of("*", of("+", of("//", of("-", graph.extent(length, span), 1), _ROWS * count), 1), _ROWS)
        first = of("*", graph.position(part, span), share)
        self.scope = {part: Size(None, count), **self.scope}
        self.mask += [of("<=", first, row), of("<", row, of("+", first, share))]
        return part

    # The results

    def compute(self, term: Term, user: Equation | None, deterministic: bool) -> None:
        """`user` is the one equation that has the term, if there is just one."""
        weights, outside = self._weights(term)
        if not term.operand:
            self._add_scalars(term, weights, deterministic)
        elif term.along == (self.looped,):
            self._keep(term, weights, outside, user)
        else:
            self._add(term, weights, outside)

    def _weights(self, term: Term) -> tuple[Expr, Scaling]:
        """Without the factors that are the same all through a CTA, and their product. Alike ones are one."""
        graph, varying = self.graph, {*self.tile.pair, *([self.heads.head] if self.heads else [])}
        factors = factors_in(graph, self._settled(assuming(graph, term.weights, self._common)))
        outside = [each for each in factors if term.operand and varying.isdisjoint(free_indices(each[1]))]
        inner = [each for each in factors if each not in outside]
        inner.sort(key=lambda each: (each[0], self.temporaries.patterns.of(each[1])))
        own = all_of(self._settled(part) for part in term.conditions if part not in self._common)
        scale = [("*", multiplied(graph, outside, term.weights))] if outside else []
        return graph.masked(own, multiplied(graph, inner, term.weights)), scale

    def _summed(self, index: Index, term: Expr, size: Size | None = None) -> Expr:
        size = size or self.scope[index]
        return self.graph.add(
            Reduce(kind="f32", function="sum", index=index, size=size, body=term, span=self.span)
        )

    def _masked(self, value: Expr) -> Expr:
        return self.graph.masked(stated(self.mask, self.everywhere, self.anywhere), value)

    def _weighted(self, term: Term, weights: Expr) -> Expr:
        product = self.graph.apply("*", weights, self.graph.convert(self._reads[term], "f32"), span=self.span)
        return self._summed(term.along[0], self._masked(product))

    def _axes_of(self, term: Term, *without: Index) -> dict[Index, Size]:
        """Of its result: in the order that its user has them, but with the column last."""
        column = [term.column] if term.operand else []
        indices = [index for index in term.sizes if index in self.scope and index not in without]
        return {index: term.sizes[index] for index in (*indices, *column)}

    def _parts(self) -> dict[Index, Size]:
        return {self.part: self.scope[self.part]} if self.part else {}

    def _keep(self, term: Term, weights: Expr, outside: Scaling, user: Equation | None) -> None:
        graph, heads = self.graph, self.heads and self._heads_of(term)
        total, done = self._weighted(term, weights), [self.looped]
        axes, group = {**self._parts(), **self._axes_of(term, self.looped)}, dict[Index, Expr]()
        if heads:
            total, done = self._summed(heads.head, graph.masked(heads.place, total)), [*done, heads.head]
            group = {heads.group: heads.quotient} if heads.group and heads.quotient else {}
            order = (x for index in axes for x in (group if index == heads.head else [index]))
            axes = {index: term.sizes[index] for index in order}
        places = [place for place in term.places if not (heads and place is heads.place)]
        result = graph.add(Computed(kind="f32", what=Kind.VALUES, span=self.span))
        is_whole = not (self.part or places) and {*term.summed} == {*done}
        if user and is_whole and (own := self._finishing(term, user, scaled(graph, result, outside), axes)):
            self.finished.append(user)
        else:
            own = self.temporaries.define(self._declare("sums", axes, _KEPT), axes, result)
            self._use(term, scaled(graph, self._target(own), outside), done, places)
        self.equations.append(own.with_roots(lambda root: graph.replaced(root, {result: total})))
        self.temporaries.equations.get(own.tensor, []).append(self.equations[-1])
        target, value = (graph.substitute(x, tuple(group.items())) for x in (self._target(own), own.value))
        self._sums.append(self._placed_sum(term, weights, target, value, adds=False))

    def _finishing(self, term: Term, user: Equation, value: Expr, axes: Scope) -> Equation | None:
        """The user, if the kernel's epilogue can compute it from a tile of the sum."""
        tensor, hole = user.tensor, self.graph.add(Score(kind="f32", number=-1, span=self.span))
        rest = user.with_roots(lambda root: self.graph.replaced(root, {term.sum.node: hole}))
        reads = (x.tensor for x in rest.walk() if isinstance(x, Read))
        if not (
            user.is_plain
            and tensor.role == "out"
            and tensor.format.bits >= 8
            and not (tensor.blocked or tensor in self.temporaries.equations)
            and {term.names.get(index): size for index, size in user.indices.items()} == axes
            and all(each.role == "in" for each in reads)
            and not any(isinstance(x, Reduce | Group) for x in rest.walk())
        ):
            return None
        own = self.temporaries.renamed(rest, {index: term.names[index] for index in user.indices})
        return own.with_roots(lambda root: self.graph.replaced(root, {hole: value}))

    def _add(self, term: Term, weights: Expr, outside: Scaling) -> None:
        axes = self._axes_of(term, self.own)
        target = self._total(axes, {**self._parts(), **axes}, {}, self._weighted(term, weights))
        self._use(term, scaled(self.graph, target, outside), [self.own], term.places)
        result = self.graph.add(Computed(kind="f32", what=Kind.VALUES, span=self.span))
        self._sums.append(self._placed_sum(term, weights, target, result, adds=True))

    def _add_scalars(self, term: Term, value: Expr, deterministic: bool) -> None:
        """A sum along the loop stays in registers. Any other is atomic, or stored whole and summed later."""
        masked = self._masked(value)
        keys = {index: key for place in term.places for key, index in _keys(place, self.scope)}
        if self.looped in term.along:
            axes = {**self._parts(), **self._axes_of(term, self.looped)}
            target = self._total(axes, axes, {}, self._summed(self.looped, masked))
            self._use(term, target, [self.looped], term.places)
        elif len(keys) == len(term.places) and not deterministic:
            axes = {index: size for index, size in term.sizes.items() if index not in term.summed}
            target, whole = self._table(axes, {x: self._settled(keys[x]) for x in keys}, masked)
            self._use(term, whole, term.summed, [])
        else:
            target = self._total(self._axes_of(term), self.scope, {}, masked)
            self._use(term, target, [], term.places)
        self._scalars.append(Store(cast(Read, self._placed(target)), self._placed(value), adds=True))

    def _table(self, axes: Scope, keys: dict[Index, Expr], value: Expr) -> tuple[Read, Expr]:
        """The element to which a pair adds, and the table's total."""
        graph, span, copies = self.graph, self.span, {}
        if self.tile.questions.ask(lambda call: volume(call, axes.values()) <= _SMALL):
            copies = {graph.fresh("copy"): Size(None, _COPIES)}
        own = graph.apply("%", graph.position(self.own, span), graph.number(_COPIES, span), span=span)
        target = self._total({**copies, **axes}, self.scope, keys | dict.fromkeys(copies, own), value)
        whole: Expr = self._read(target.tensor, {**copies, **axes})
        for index, size in copies.items():
            whole = self._summed(index, whole, size)
        return target, whole

    def _total(self, axes: Scope, scope: Scope, keys: dict[Index, Expr], value: Expr) -> Read:
        """Of a temporary that starts from 0, the element to which each point of the scope adds the value."""
        graph, tensor = self.graph, self._declare("total", axes, _ADDED)
        subscripts = tuple(keys.get(index) or graph.position(index, self.span) for index in axes)
        self.equations.append(Equation(tensor, dict(scope), value, self.span, subscripts, adds=True))
        zeros = self.temporaries.define(tensor, axes, graph.number(0.0, self.span))
        self.temporaries.equations[tensor] += [zeros, self.equations[-1]]
        return self._target(self.equations[-1])

    def _declare(self, name: str, axes: Scope, reason: str) -> Tensor:
        return self.temporaries.declare(name, F32, axes.values(), self.span, reason)

    def _read(self, tensor: Tensor, axes: Scope) -> Read:
        return self.graph.read(tensor, *(self.graph.position(x, self.span) for x in axes), span=self.span)

    def _target(self, equation: Equation) -> Read:
        return self.graph.read(equation.tensor, *equation.subscripts, span=self.span)

    def _use(self, term: Term, value: Expr, done: Sequence[Index], places: Sequence[Expr]) -> None:
        """The term's sum is what is left to do to a value, which has been summed along `done`."""
        if self.part and self.part in free_indices(value):
            value = self._summed(self.part, value)
        heads = self._heads_of(term) if places else None
        bounds = (
            x
            for place in places
            for x in (self._stretch(heads) if heads and place is heads.place else [place])
        )
        value = self.graph.masked(all_of(bounds), value)
        for index in reversed([index for index in term.summed if index not in done]):
            value = self._summed(index, value)
        self.values[term] = self.tile.renamed(value, {new: old for old, new in term.names.items()})

    def _stretch(self, heads: Heads) -> list[Expr]:
        """`h / count == g` as bounds on h, which narrow a loop."""
        assert heads.quotient and heads.group
        graph, span, (head, count) = self.graph, self.span, heads.quotient.children
        first = graph.apply("*", graph.position(heads.group, span), count, span=span)
        end = graph.apply("+", first, count, span=span)
        return [
            graph.apply(r, *x, kind="bool", span=span) for r, x in (("<=", (first, head)), ("<", (head, end)))
        ]

    # The kernel's problem

    @property
    def _axes(self) -> dict[Index, Axis]:
        batches = (index for index in self.scope if index not in self.tile.pair)
        return {self.own: Axis.M, self.looped: Axis.K, **dict(zip(batches, BATCH_AXES, strict=False))}

    def _placed(self, expr: Expr, column: Index | None = None) -> Expr:
        scores: dict[Expr, Expr] = {
            total: self.graph.add(Score(kind="f32", number=number, span=total.span))
            for number, (total, _) in enumerate(self._products.values())
        }
        axes = self._axes | ({column: Axis.N} if column else {})
        return on_axes(self._placing, self.graph.replaced(expr, scores), axes, {})

    def _placed_operand(self, read: Expr, column: Index, size: Size) -> Operand:
        return Operand(cast(Read, self._placed(read, column)), size)

    def _placed_sum(self, term: Term, weights: Expr, target: Expr, value: Expr, adds: bool) -> Weighted:
        operand = self._placed_operand(self._reads[term], term.column, term.sizes[term.column])
        store = Store(cast(Read, self._placed(target, term.column)), self._placed(value, term.column), adds)
        return Weighted(self._placed(weights), operand, store)

    def problem(self) -> Backward:
        """It has no name or tensors yet."""
        first, end, conditions = bounds_of(self.graph, self.mask, self.looped, self.scope[self.looped])
        products = (
            [self._placed_operand(read, total.index, total.size) for read in total.body.children]
            for total, _ in self._products.values()
        )
        return Backward(
            name="",
            tensors=(),
            sizes={axis: self.scope[index] for index, axis in self._axes.items()},
            first=first and self._placed(first),
            end=end and self._placed(end),
            conditions=tuple(map(self._placed, conditions)),
            anywhere=self.anywhere and self._placed(self.anywhere),
            everywhere=self.everywhere and self._placed(self.everywhere),
            run=cast(Run, self._placed(self.run)) if self.run else None,
            sharing=(self._axes[self.heads.head], self.heads.count) if self.heads else None,
            parts=self._axes[self.part] if self.part else None,
            products=tuple((own, looped) for own, looped in products),
            kept=tuple(each for each in self._sums if not each.store.adds),
            added=next((each for each in self._sums if each.store.adds), None),
            scalars=tuple(self._scalars),
        )


def _keys(place: Expr, scope: Scope) -> list[tuple[Expr, Index]]:
    """Of `key == index`, where the key is a formula of the scope's indices and the index is none of them."""
    is_equality = isinstance(place, Apply) and place.function == "=="
    return [
        (key, other.index)
        for key, other in ((place.children, place.children[::-1]) if is_equality else ())
        if isinstance(other, Position) and other.index not in scope and free_indices(key) <= scope.keys()
    ]

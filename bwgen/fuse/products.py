"""The matrix products in some equations: whether one gemm can compute them, and which of them overlap."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from bwgen.errors import SpecError
from bwgen.fuse.analysis import analyse
from bwgen.fuse.passes import multiplications, part_of
from bwgen.fuse.problem import LEAST_BLOCK, Axis, Problem, block_along_k
from bwgen.fuse.questions import Questions, volume
from bwgen.fuse.temporaries import Scope, Temporaries, inside, own_scope
from bwgen.isa.formats import F32
from bwgen.lang.check import Mathematics
from bwgen.lang.conditions import guarded
from bwgen.lang.factors import block_of, is_widened
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.products import MatrixProduct, multiplies, nest_of, product_of
from bwgen.lang.terms import Equation, Index, Reduce, free_indices, outermost_reductions, positions_in
from bwgen.signature import Call, Size, Tensor

_SHORT = 64  # a K that fills less than one stage
_TINY = 8  # rows and terms
_MANY_ROWS = 3072  # that meet each narrow weight
_TILE = 128  # rows
_STORING = 1024  # multiplications that take as long as writing an f32 and reading it again
_LARGE = 1 << 28  # multiplications
_MOST_WIDENED = 5  # axes, of which every choice is weighed
MOST_RECOMPUTED = 1.25  # times the multiplications that are needed; past that, a product is stored


@dataclass(frozen=True, eq=False)
class Use:
    """A product where it stands. Those of one `kind` differ only in which rows of the operands they take."""

    total: Reduce
    scope: Scope
    kind: int
    rows: dict[Expr, Size]  # the subscripts that choose those, and the sizes of their axes

    @property
    def sizes(self) -> list[Size]:
        return [*self.scope.values(), *(each.size for each in nest_of(self.total))]

    @property
    def overlapping(self) -> list[int]:
        """The axes along which it may take a row many times, as `s + j` does."""
        return [number for number, row in enumerate(self.rows) if len(free_indices(row)) > 1]


class Products:
    def __init__(self, mathematics: Mathematics, temporaries: Temporaries, questions: Questions) -> None:
        self.mathematics, self.temporaries, self.questions = mathematics, temporaries, questions
        self.tf32 = mathematics.options.get("precision", ("",))[0] == "tf32"
        self.masked: set[str] = set()  # operands that are 0 where their product's condition fails
        self._taken: dict[tuple[object, ...], bool] = {}
        self._is_cut = False

    def start_cutting(self) -> None:
        """The spec is not one gemm, so none of its products need be one to keep a schedule."""
        self._is_cut, self._taken = True, {}

    def problem(self, equations: Sequence[Equation]) -> Problem | None:
        try:
            return analyse(replace(part_of(self.mathematics, equations), masked=frozenset(self.masked)))
        except SpecError as error:
            if error.code == "bad-option" or "batch indices" in error.message:
                raise
            return None

    def takes(self, total: Expr, scope: Scope) -> bool:
        """Whether it is a product that a gemm can compute as it stands."""
        product = product_of(total, self.tf32) if isinstance(total, Reduce) else None
        if not product or any(outermost_reductions(side.value) for side in product.sides):
            return False
        formats = (side.format for side in product.sides)
        is_own = any(x.operand and x.operand.read.tensor in self.temporaries.equations for x in product.sides)
        if is_own and not multiplies(*formats):  # only the spec's own tensors are refused for their types
            return False
        axes, key = own_scope(total, scope), self.temporaries.key(total, scope)
        if key not in self._taken:
            result = Tensor("", "out", F32, tuple(axes.values()), total.span)
            problem = self.problem([self.temporaries.define(result, axes, total)])
            self._taken[key] = bool(
                problem
                and not problem.reductions
                and not self._suits_threads(product, problem)
                and not self._is_better_widened_once(problem)
            )
        return self._taken[key]

    def _suits_threads(self, product: MatrixProduct, problem: Problem) -> bool:
        """Matrices by vectors: a rows pass can share its reads, and batches may be short or gathered.

        Many tiny matrices would each take a tile.
        """
        depths, sides = [*product.summed.values()], (problem.sizes[Axis.M], problem.sizes[Axis.N])
        if Size(None) not in sides:
            shared = [problem.sizes[axis] for axis in problem.batch_axes if problem.side_of(axis) is None]
            return bool(shared) and self.questions.ask(
                lambda call: (
                    max(volume(call, depths), min(map(call.size, sides))) <= _TINY
                    and volume(call, shared) >= call.sms * _TINY
                )
            )
        reads = [operand.read for operand in (problem.a, *problem.b)]
        is_by_rows = all(x.tensor.format.bits >= 16 and x.indices[-1].axes == {Axis.K} for x in reads)
        if self._is_cut and is_by_rows and any(x.axes == {Axis.K} for x in reads):
            return True
        if not problem.batch_axes:
            return False
        gathers = (x for read in reads for index in read.indices for x in index.walk() if isinstance(x, Read))
        return any(Axis.K in x.axes for x in gathers) or self.questions.ask(
            lambda call: volume(call, depths) < _SHORT
        )

    def _is_better_widened_once(self, problem: Problem) -> bool:
        """Each tile widens its own copy of a weight, and slowly if each element has its own factor."""
        sides = (Axis.M, problem.b[0], problem.a), (Axis.N, problem.a, problem.b[0])
        side, weight = next(
            ((s, own) for s, own, other in sides if is_widened(own.read, other.read)), (None, None)
        )
        if not (side and weight):
            return False
        axes = [side, *(axis for axis in problem.batch_axes if axis not in weight.read.axes)]
        rows, runs = [problem.sizes[axis] for axis in axes], problem.run.ends.shape if problem.run else ()
        return any(
            block_along_k(factor) % LEAST_BLOCK for factor in weight.factors.values()
        ) or self.questions.ask(lambda call: volume(call, rows) >= _MANY_ROWS * volume(call, runs))

    def is_large(self, product: MatrixProduct, scope: Scope) -> bool:
        """Whether the tensor cores would be many times faster than threads."""
        x, y = (positions_in(side.value) for side in product.sides)
        within = {**scope, **product.summed}
        *sides, whole = ([within[index] for index in each] for each in (x - y, y - x, product.summed, x | y))
        return self.questions.ask(
            lambda call: all(volume(call, each) >= _SHORT for each in sides) and volume(call, whole) >= _LARGE
        )

    def uses(self, equations: Iterable[Equation]) -> list[Use]:
        found: dict[tuple[object, ...], Use] = {}
        seen: set[tuple[object, ...]] = set()
        pending = [(root, each.indices) for each in equations for root in each.roots]
        for expr, scope in pending:
            for total in outermost_reductions(expr):
                if (key := self.temporaries.key(total, scope)) in seen:
                    continue
                seen.add(key)
                if self.takes(total, scope):
                    found[key] = self.use(total, scope)
                else:
                    pending.append((total.body, inside(scope, total)))
        return [*found.values()]

    def use(self, total: Reduce, scope: Scope) -> Use:
        use = Use(total, own_scope(total, scope), 0, dict(_rows(total)))
        general, _ = self.widened(use, range(len(use.rows)))
        return replace(use, kind=self.temporaries.patterns.of(general.total).pattern)

    def widened(self, use: Use, numbers: Iterable[int]) -> tuple[Use, dict[Index, Expr]]:
        """The product over the whole of these axes, and where in them the use lies."""
        graph, rows = self.temporaries.graph, [*use.rows]
        places = {graph.fresh(min(positions_in(rows[number])).name): rows[number] for number in numbers}
        total = graph.replaced(use.total, {x: graph.position(index, x.span) for index, x in places.items()})
        assert isinstance(total, Reduce)
        order = {index: number for number, index in enumerate(use.scope)}
        order |= {index: min(order[i] for i in free_indices(x)) for index, x in places.items()}
        scope = {**use.scope, **{index: use.rows[x] for index, x in places.items()}}
        axes = own_scope(total, dict(sorted(scope.items(), key=lambda item: order[item[0]])))
        return replace(use, total=total, scope=axes), places

    def differing(self, uses: Sequence[Use]) -> list[int]:
        """The axes along which uses of one kind take different rows."""
        keys = ([self.temporaries.key(row, use.scope) for row in use.rows] for use in uses)
        return [number for number, each in enumerate(zip(*keys, strict=True)) if len({*each}) > 1]

    def _ways(self, alike: Sequence[Use]) -> dict[tuple[int, ...], list[list[Size]]]:
        """For each choice of axes to take whole, the most first: the sizes of the products that are left."""
        overlapping = (number for use in alike for number in use.overlapping)
        differing, ways = sorted({*self.differing(alike), *overlapping})[:_MOST_WIDENED], {}
        for count in range(len(differing), -1, -1):
            for numbers in combinations(differing, count):
                wholes = (self.widened(use, numbers)[0] for use in alike)
                ways[numbers] = [
                    *{self.temporaries.key(use.total, use.scope): use.sizes for use in wholes}.values()
                ]
        return ways

    def is_wasteful(self, spent: list[list[Size]], uses: Sequence[Use]) -> bool:
        """Whether products of the `spent` sizes are too much for these uses."""
        kinds = dict.fromkeys(use.kind for use in uses)
        ways = [self._ways([use for use in uses if use.kind == kind]).values() for kind in kinds]
        if (
            len(spent) == len(uses) == 1
            and not uses[0].overlapping
            and sorted(map(str, _proper(spent[0]))) == sorted(map(str, _proper(uses[0].sizes)))
        ):
            return False

        def question(call: Call) -> bool:
            needed = sum(min(_work(call, way) for way in kind) for kind in ways)
            return _work(call, spent) > MOST_RECOMPUTED * needed

        return self.questions.ask(question)

    def best_widening(self, alike: Sequence[Use]) -> tuple[int, ...]:
        """The axes to take whole, so that uses of one kind take the least work."""
        ways = self._ways(alike)

        def is_best(numbers: tuple[int, ...]) -> bool:
            return self.questions.ask(lambda call: min(ways, key=lambda x: _work(call, ways[x])) == numbers)

        return next(filter(is_best, ways)) if len(ways) > 1 else ()

    def fit(self, equations: Sequence[Equation]) -> bool:
        """Whether one gemm can compute them all, and recomputes little."""
        uses = self.uses(equations)
        problem = self.problem(equations) if uses else None
        return bool(
            problem and not (self.is_wasteful(multiplications(problem), uses) or self._is_thin(problem))
        )

    def _is_thin(self, problem: Problem) -> bool:
        """Whether it reduces along so short an index that its narrow tiles cost more than storing would."""
        sides = {each.over for each in problem.reductions} - {Axis.K}
        sizes = [
            (
                problem.sizes[side],
                [problem.sizes[x] for x in problem.batch_axes if problem.side_of(x) is side],
            )
            for side in sides
        ]

        def question(call: Call) -> bool:
            widths = (volume(call, [own]) for own, others in sizes if volume(call, others) >= _TILE)
            idle = max((_TILE / width - 1 for width in widths), default=0)
            depth = volume(call, problem.depths[:1])
            return idle * depth > _STORING and volume(call, problem.sizes.values()) >= _LARGE

        return any(others for _, others in sizes) and self.questions.ask(question)

    def in_stored_order(self, use: Use) -> Scope:
        """Its axes, with no batch and no short one last, since tiles are stored along the last."""
        if len(use.scope) < 3:
            return use.scope
        *others, (last, size) = use.scope.items()
        product = product_of(use.total, self.tf32)
        x, y = (positions_in(side.value) for side in product.sides) if product else (frozenset[Index](),) * 2
        if last in x & y and x - y and y - x:
            return dict(sorted(use.scope.items(), key=lambda axis: axis[0] not in x & y))
        is_short = self.questions.ask(
            lambda call: call.size(size) < _SHORT and call.size(others[-1][1]) >= _TILE
        )
        return dict([(last, size), *others]) if is_short else use.scope


def _proper(sizes: list[Size]) -> list[Size]:
    return [size for size in sizes if size != Size(None)]


def _work(call: Call, products: list[list[Size]]) -> int:
    return sum(volume(call, sizes) for sizes in products)


def _rows(total: Reduce) -> Iterator[tuple[Expr, Size]]:
    """Those subscripts of the operands that vary, but neither along the sum nor by a `group`."""
    nest = nest_of(total)
    summed, (_, term) = {each.index for each in nest}, guarded(nest[-1])
    pending = [term]
    for node in pending:
        if not isinstance(node, Read):
            pending += [child for child in node.children if child not in pending]
        elif block_of(node, nest[-1].index) in (None, 1):
            for subscript, size in zip(node.indices, node.tensor.shape, strict=True):
                free = free_indices(subscript)
                if free and free == positions_in(subscript) and free.isdisjoint(summed):
                    yield subscript, size

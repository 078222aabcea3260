"""The kernel: one role, whose threads reduce their rows and then store them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce

from bwgen import tile
from bwgen.kernels.common.formulas import MERGES
from bwgen.kernels.rows.batch import Batch, Point
from bwgen.kernels.rows.nest import Loop, Reduction, Store, under
from bwgen.kernels.rows.plan import RowsPlan
from bwgen.lang.nodes import Expr
from bwgen.tile import Condition, Int, Partial, Term

_LEAST_LAPS = 2  # of a part of a reduction


def declare(plan: RowsPlan) -> tile.Program:
    with tile.Program(plan.nest.name, plan.target, plan.arguments).declared() as program:
        program.ctas_per_sm, program.starts_early = plan.ctas_per_sm, plan.starts_early
        _Kernel(plan)
    return program


class _Kernel:
    def __init__(self, plan: RowsPlan) -> None:
        self.plan, self.nest = plan, (nest := plan.nest)
        self.tensors = {tensor.name: tile.GlobalTensor(tensor, plan.arguments) for tensor in nest.tensors}
        self.groups: Term = self._laps(nest.grid)
        self.parts: Term = 1
        if plan.ctas:
            most: Term = 1
            for loop in nest.grid.children.values():
                most = tile.most(self._laps(loop) // (1 if nest.column else _LEAST_LAPS), most)
            self.parts = (
                most if nest.column else tile.least(tile.ceil_div(plan.ctas, tile.most(self.groups, 1)), most)
            )
        self.meets = bool(plan.ctas) and nest.column is None
        tile.set_grid(self.groups * self.parts)

        @tile.role(plan.threads // 32, holds=0)
        def rows() -> None:
            """Load, reduce and store."""
            self._run()

        shapes = dict.fromkeys([plan.team, *map(plan.team_of, nest.loops[1:])])
        self.teams = {
            shape: tile.Team(rows, *shape, meets=self.meets and shape == plan.team) for shape in shapes
        }

    def _blocks(self, loop: Loop) -> list[Term]:
        return [tile.ceil_div(tile.size_of(axis.size), self.plan.spreads[axis].span) for axis in loop.axes]

    def _laps(self, loop: Loop) -> Term:
        return 1 if loop in self.plan.whole else tile.product(self._blocks(loop))

    def _corner(self, loop: Loop, lap: Int) -> list[Int]:
        """The axis with the nearest threads changes fastest."""
        if isinstance(lap, int):
            return [0] * len(loop.axes)
        blocks, corner = dict(zip(loop.axes, self._blocks(loop), strict=True)), {}
        slowest, *faster = sorted(loop.axes, key=lambda axis: -self.plan.spreads[axis].stride)
        for axis in faster[::-1]:
            count = tile.integer(tile.most(blocks[axis], 1), f"blocks_{axis.name}")
            lap, corner[axis] = lap // count, lap % count
        corner[slowest] = lap
        return [corner[axis] * self.plan.spreads[axis].span for axis in loop.axes]

    def _run(self) -> None:
        nest, team, cta = self.nest, self.teams[self.plan.team], tile.cluster_index()
        for tensor in self.tensors.values():
            if tensor.declared.blocked and tensor.declared.role == "out":
                tile.clear_padding(tensor)
        groups = tile.integer(self.groups, "groups")
        self.group, self.part = (cta % groups, cta // groups) if self.plan.ctas else (cta, 0)
        self.batch = Batch(self.plan, self.tensors)
        with (
            tile.block("row") as self.done,
            self.batch.at(nest.grid, self._corner(nest.grid, self.group), True),
        ):
            self._prepare(nest.grid, _roots(nest.stores), is_cut=self.meets)
            if nest.outputs_read:
                team.sync()
            first = self.part == 0 if nest.column else True
            self._store(nest.grid, tile.all_of(team.member == 0, first))
            if nest.column:
                self._store_column(nest.column)

    def _store(self, loop: Loop, guard: Condition) -> None:
        for store in self.nest.stores:
            if store.loop is loop:
                self.batch.store(store, guard)

    def _store_column(self, column: Loop) -> None:
        """A row that is read again goes backwards, since L2 is likelier to have its end."""
        laps = tile.integer(self._laps(column), "laps")
        roots = _roots(store for store in self.nest.stores if store.loop is column)
        lanes = next((self.teams[self.plan.team_of(inner)] for inner in column.children.values()), None)
        self.batch.is_last_visit = column in self.nest.revisited and column not in self.plan.whole
        for lap in tile.loop(self.part, laps, self.parts, name="lap"):
            corner = self._corner(column, laps - 1 - lap if self.batch.is_last_visit else lap)
            with self.batch.at(column, corner, column in self.plan.whole):
                self._prepare(column, roots)
                if lanes and self.nest.outputs_read:
                    lanes.sync()
                self._store(column, lanes.member == 0 if lanes else True)

    def _prepare(self, loop: Loop, roots: Sequence[Expr], is_cut: bool = False) -> None:
        """Evaluates all that one lap decides. Loads thus come before stores, which they could not pass."""
        unknown = [x for x in under(roots, lambda expr: not self.batch.has(expr)) if not self.batch.has(x)]
        pending = [x for x in unknown if isinstance(x, Reduction) and x.loop.parent is loop]
        while pending:
            ready = [r for r in pending if {*r.walk()} & {*pending} == {r}]
            sweeps: dict[tuple[object, ...], list[Reduction]] = {}
            for reduction in ready:
                sweeps.setdefault((reduction.loop, reduction.first, reduction.end), []).append(reduction)
            totals = {key: total for each in sweeps.values() for key, total in self._sweep(each, is_cut)}
            if is_cut:
                place = self.group, self.groups, self.part, self.parts
                met = self.teams[self.plan.team].met([*totals.values()], *place, self.done)
                totals = dict(zip(totals, met, strict=True))
            for (reduction, number), total in totals.items():
                point = self.batch.points(reduction.axes)[number]
                self.batch.put(reduction, point, tile.held(total.merge.result(total.state)))
            pending, is_cut = [r for r in pending if r not in ready], False
        self.batch.hoist(roots)

    def _sweep(
        self, reductions: list[Reduction], is_cut: bool
    ) -> Iterator[tuple[tuple[Reduction, int], Partial]]:
        """Reductions that share one run of their loop. Gives each at each of this thread's points."""
        batch, loop, bodies = self.batch, reductions[0].loop, [reduction.body for reduction in reductions]
        batch.hoist([child for reduction in reductions for child in reduction.children])
        wanted = {(r, n): point for r in reductions for n, point in enumerate(batch.points(r.axes))}
        is_single = loop in self.plan.whole and not is_cut
        totals = [] if is_single else [Partial.variable(MERGES[r.function], _format(r)) for r, _ in wanted]
        for corner in self._corners(reductions[0], is_cut):
            with batch.at(loop, corner, is_single):
                self._prepare(loop, bodies)
                partials = [self._terms(reduction, point) for (reduction, _), point in wanted.items()]
            if is_single:
                totals = partials
            else:
                for total, partial in zip(totals, partials, strict=True):
                    total.add(partial)
        return zip(wanted, self.teams[self.plan.team_of(loop)].merged(totals), strict=True)

    def _corners(self, reduction: Reduction, is_cut: bool) -> Iterator[list[Int]]:
        loop, (part, parts) = reduction.loop, (self.part, self.parts) if is_cut else (0, 1)
        if loop in self.plan.whole or not (reduction.first or reduction.end):
            for lap in tile.loop(part, tile.integer(self._laps(loop), "laps"), parts, name="lap"):
                yield self._corner(loop, lap)
            return
        (axis,) = loop.axes
        spread, size = self.plan.spreads[axis], tile.extent(axis.size)
        first = self._bound(reduction.first, size, tile.least) & -spread.vector if reduction.first else 0
        end = self._bound(reduction.end, size, tile.most) if reduction.end else size
        for lap in tile.loop(part, tile.ceil_div(tile.most(end - first, 0), spread.span), parts, name="lap"):
            yield [first + lap * spread.span]

    def _bound(self, bound: Expr, size: Int, widest: Callable[[Int, Int], Int]) -> Int:
        """The widest at any of this thread's points, within the axis."""
        values: list[Int] = [self.batch.value(bound, point) for point in self.batch.points(bound.axes)]
        return tile.least(tile.most(reduce(widest, values), 0), size)

    def _terms(self, reduction: Reduction, outer: Point) -> Partial:
        batch, merge, axes = self.batch, MERGES[reduction.function], reduction.loop.axes
        points = [{**outer, **point} for point in batch.points(axes)]
        nothing = merge.identities(_format(reduction))[0]
        values = [
            tile.where(batch.is_inside(axes, p), batch.value(reduction.body, p), nothing) for p in points
        ]
        return Partial(merge, merge.state_of(values, [batch.position(axes[0], point) for point in points]))


def _format(reduction: Reduction) -> tile.Format:
    return tile.F32 if reduction.body.kind == "f32" else tile.I32


def _roots(stores: Iterable[Store]) -> list[Expr]:
    return [root for store in stores for root in (store.value, *store.target.indices)]

"""The loop along K: how many steps a tile has, and where in the operands each one lies.

Steps are numbered through the first product, outer indices slowest, and then through each addend. A *segment*
is the steps of one product. The scheduler divides those numbers, and knows no more of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from bwgen import tile
from bwgen.fuse.problem import Axis, Bound
from bwgen.kernels.gemm.operands import AXES
from bwgen.kernels.gemm.plan import Plan
from bwgen.tile import Condition, Int, Term, Work, ceil_div, least, most

NOWHERE = -(1 << 30)  # along K, where every read gives zero


def _counts(plan: Plan) -> list[Term]:
    """The steps along each product's K. A sum of nothing takes one, whose operands are zeros."""
    first, *others = (ceil_div(tile.size_of(depth), plan.geometry.k) for depth in plan.problem.depths)
    return [most(first, 1), *others]


def _laps(plan: Plan) -> Term:
    return tile.product(tile.size_of(plan.problem.sizes[axis]) for axis in plan.problem.outer_axes)


def whole_depth(plan: Plan) -> Term:
    """The K of a plain product that has as many steps."""
    if not (plan.problem.addends or plan.problem.outer_axes):
        return tile.size_of(plan.problem.sizes[Axis.K])
    first, *others = _counts(plan)
    return sum(others, first * most(_laps(plan), 1)) * plan.geometry.k


def steps_of(plan: Plan, work: Work, segment: int) -> Iterator[Int]:
    """Those of this unit's steps that lie in a segment."""
    if not plan.problem.addends:
        return work.steps
    return tile.loop(first_step(plan, work, segment), _end_step(plan, work, segment), name="step")


def step_count(plan: Plan, work: Work, segment: int) -> Int:
    count = _end_step(plan, work, segment) - first_step(plan, work, segment)
    return most(count, 0) if plan.problem.addends else count


def _end_step(plan: Plan, work: Work, segment: int) -> Int:
    return least(work.split.end, _start(plan, segment + 1)) if plan.problem.addends else work.split.end


def first_step(plan: Plan, work: Work, segment: int) -> Int:
    return most(work.split.first, _start(plan, segment)) if plan.problem.addends else work.split.first


def _start(plan: Plan, segment: int) -> Int:
    return tile.integer(sum(_counts(plan)[:segment]), f"steps_before_{segment}")


@dataclass(frozen=True, eq=False)
class Place:
    """Of one step."""

    outer: dict[Axis, Int]
    depth: Int


class Stretch:
    """The part of one product's K that counts in a tile: from `first`, if that is not None, up to `end`."""

    def __init__(self, plan: Plan, work: Work, segment: int = 0) -> None:
        self.plan, self.work, self.segment, self.k = plan, work, segment, plan.geometry.k
        self.first: Int | None = None
        self.shift: Int = 0  # from a multiple of the tile's K to where a step starts
        self._end: Int | None = None
        if exact := plan.problem.exact_bounds:
            first, self._end = self._narrowed(0, self.end, exact)
            if plan.ends_with_a_step:
                self.shift = self.end - most(ceil_div(self.end, self.k), 1) * self.k
            if plan.ends_with_a_step or any(not bound.is_end for bound in exact):
                self.first = first

    @property
    def end(self) -> Int:
        return tile.extent(self.plan.problem.depths[self.segment]) if self._end is None else self._end

    def steps(self) -> tuple[Int, Int]:
        """The first along K, and their number."""
        bounds = self.plan.problem.bounds
        if not bounds:
            return 0, tile.integer(_counts(self.plan)[self.segment], "steps_along_k")
        loose = tuple(bound for bound in bounds if bound.side)
        first, end = self._narrowed(0 if self.first is None else self.first, self.end, loose)
        end_step = most(ceil_div(end - self.shift, self.k), 1)
        first_step = least((first - self.shift) // self.k, end_step - 1)
        return first_step, end_step - first_step

    def _narrowed(self, first: Int, end: Int, bounds: tuple[Bound, ...]) -> tuple[Int, Int]:
        if not bounds:
            return first, end
        for bound in bounds:
            if bound.is_end:
                end = least(end, reduce(most, self._at_edges(bound)))
            else:
                first = most(first, reduce(least, self._at_edges(bound)))
        end = most(end, 0)
        return least(first, end), end

    def _at_edges(self, bound: Bound) -> list[Int]:
        """The CTAs of a cluster share their loads, so they all take the steps that any of them needs."""
        origin = self.plan.origin(self.work)
        if bound.side is None:
            return [origin.index(bound.value)]
        edges = self.work.edges(tile.Side(AXES.index(bound.side)))
        return [origin.at({bound.side: edge}).index(bound.value) for edge in edges]

    def all_steps(self) -> tuple[Int, Int]:
        """The first of the tile's steps, and their number."""
        if not self.plan.problem.outer_axes:
            return self.steps()
        return 0, self.steps()[1] * tile.integer(most(_laps(self.plan), 1), "laps")

    def place(self, step: Int, block: int = 1) -> Place:
        """Its depth is in blocks of that many elements."""
        plan, axes, outer = self.plan, self.plan.problem.outer_axes, {}
        if axes:
            first, count = self.steps()
            lap, step = step // count, step % count + first
            for axis in axes[:0:-1]:
                size = most(plan.size(axis), 1)
                outer[axis], lap = lap % size, lap // size
            outer[axes[0]] = lap
        depth = (step - _start(plan, self.segment)) * (self.k // block) + self.shift
        if axes or any(load.matrix.walks[1].shifted for load in plan.loads):
            terms = least(_laps(plan), tile.size_of(plan.problem.depths[self.segment]))
            depth = tile.choose(tile.integer(terms, "has_terms") > 0, depth, NOWHERE)
        return Place(outer, depth)

    def is_whole(self, depth: Int) -> Condition:
        """Whether all of the step at that depth counts."""
        return tile.all_of(self.first is None or depth >= self.first, depth + self.k <= self.end)

    def masking(self, window: tile.Window) -> tile.Window:
        """With zeros outside the stretch."""
        if self._end is not None and not self.plan.ends_with_a_step:
            window = window.until(window.limit(tile.ROWS), self.end)
        return window if self.first is None else window.since(self.first)

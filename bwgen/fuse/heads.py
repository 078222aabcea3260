"""Several heads in one tile, where a head is too narrow for a tile of its own to be fast."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from typing import cast

from bwgen.fuse.problem import Axis, Coordinate, Expr, Problem, Product, Read
from bwgen.lang import limits
from bwgen.lang.terms import scaled
from bwgen.signature import Size


def heads_in(problem: Problem, columns: int) -> int:
    """How many a tile of that width has."""
    size = problem.sizes[Axis.N]
    heads, rest = divmod(columns, size.times)
    return heads if not rest and 1 < heads <= limits.PRODUCTS.most and _head_axis(problem) else 1


def _head_axis(problem: Problem) -> Axis | None:
    """The innermost batch axis of B alone. Every target has it, and so drops the heads past the last."""
    size, is_plain = problem.sizes[Axis.N], len(problem.b) == 1 and not (problem.addends or problem.bounds)
    if not is_plain or problem.block == 1 or size != Size(None, size.times) or size.times % problem.block:
        return None
    if any(each.over is Axis.K for each in problem.reductions):
        return None
    for axis in reversed(problem.batch_axes):
        if problem.side_of(axis) is Axis.N and all(_spans(problem, each, axis) for each in problem.targets):
            return axis
    return None


def _spans(problem: Problem, target: Read, axis: Axis) -> bool:
    return any(
        isinstance(index, Coordinate)
        and (index.axis, index.times, index.plus, index.over, size) == (axis, 1, 0, 1, problem.sizes[axis])
        for index, size in zip(target.indices, target.tensor.shape, strict=True)
    )


def side_by_side(problem: Problem, heads: int) -> Problem:
    """Each head is a product of its own. They share A, and whatever the epilogue reads for all heads."""
    axis = _head_axis(problem)
    assert axis

    @cache
    def at(expr: Expr, head: int) -> Expr:
        if isinstance(expr, Product):
            return replace(expr, number=head)
        if isinstance(expr, Coordinate) and expr.axis is axis:
            return replace(expr, times=expr.times * heads, plus=expr.plus + expr.times * head)
        is_shared = all(at(child, head) is child for child in expr.children)
        return expr if is_shared else expr.with_children(lambda child: at(child, head))

    def read(expr: Read, head: int) -> Read:
        return cast(Read, at(expr, head))

    (b,), numbers = problem.b, range(heads)
    return replace(
        problem,
        sizes=problem.sizes | {axis: scaled(problem.sizes[axis], 1, heads)},
        b=tuple(b.with_reads(partial(read, head=head)) for head in numbers),
        stores=tuple(
            replace(each, target=read(each.target, head), value=at(each.value, head))
            for head in numbers
            for each in problem.stores
        ),
        reductions=tuple(
            replace(each, target=read(each.target, head), value=at(each.value, head))
            for head in numbers
            for each in problem.reductions
        ),
        heads=heads,
    )

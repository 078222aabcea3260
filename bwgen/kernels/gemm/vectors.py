"""An epilogue's value for each column, such as a bias. Lanes fetch one each, a slice ahead, and share it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from bwgen import tile
from bwgen.fuse.problem import Axis, Expr, Problem, Read
from bwgen.kernels.gemm.plan import Plan
from bwgen.tile import Int, Layout, Reg, Work


def column_vectors(problem: Problem) -> list[Expr]:
    """The largest parts of its formulas that read inputs by column, and depend on no row."""
    values = (
        *(store.value for store in problem.stores),
        *(r.value for r in problem.reductions if r.over is not Axis.K),
    )
    found, seen, pending = list[Expr](), set[Expr](), [*values]
    while pending:
        if (expr := pending.pop()) in seen or Axis.N not in expr.axes:
            continue
        seen.add(expr)
        if Axis.M not in expr.axes and expr.kind != "bool" and {*_roles(expr)} == {"in"}:
            found.append(expr)
        else:
            pending += expr.children
    return found


def _roles(expr: Expr) -> Iterator[str]:
    return (node.tensor.role for node in expr.walk() if isinstance(node, Read))


class Vectors:
    """Of one tile. `column_at` says where the slice of each turn starts in it."""

    def __init__(self, plan: Plan, work: Work, layout: Layout, column_at: Callable[[Int], Int]) -> None:
        self.origin, self.work, self.layout, self.column_at = plan.origin(work), work, layout, column_at
        self._ahead = {
            expr: [tile.variable(value, "ahead") for value in self._fetched(expr, 0)]
            for expr in plan.epilogue.vectors
        }

    def _fetched(self, expr: Expr, turn: Int) -> list[Reg]:
        first = self.work.column + self.column_at(turn) + tile.lane_index()
        return [self.origin.at({Axis.N: first + n}).value(expr) for n in range(0, self.layout.shape[1], 32)]

    @contextmanager
    def taken(self, turn: Int) -> Iterator[dict[Expr, Sequence[Reg]]]:
        """For each cell of a slice. The next one's loads have until the end of the block."""
        taken, columns = dict[Expr, Sequence[Reg]](), [column for _, column in self.layout.cells]
        for expr, ahead in self._ahead.items():
            own = self.layout.corner(tile.lane_index())[1]
            values = {
                n: tile.held(tile.from_lane(ahead[n // 32], own + n % 32)) for n in dict.fromkeys(columns)
            }
            taken[expr] = [values[column] for column in columns]
        following = {expr: self._fetched(expr, turn + 1) for expr in self._ahead}
        yield taken
        for expr, ahead in self._ahead.items():
            for variable, value in zip(ahead, following[expr], strict=True):
                variable.set(value)

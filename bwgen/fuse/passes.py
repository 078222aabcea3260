"""A spec as the kernels that compute it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod

from bwgen.fuse.attention import Attention
from bwgen.fuse.backward.problem import Backward
from bwgen.fuse.problem import Axis, Problem
from bwgen.fuse.problems import problem_of
from bwgen.fuse.rows import Rows
from bwgen.fuse.temporaries import Scope, inside, own_scope, tensors_read
from bwgen.lang import Spec
from bwgen.lang.check import Mathematics
from bwgen.lang.conditions import guarded, stretch_of
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.terms import Equation, Group, free_indices, outermost_reductions
from bwgen.signature import Call, Chunks, Size, Tensor


@dataclass(frozen=True, eq=False)
class Pass:
    """One kernel. Its spec has the tensors that it uses, by the call's names, in the roles that it needs."""

    spec: Spec
    rows: Rows | None
    name: str  # of the first tensor that it writes
    reason: str  # why the spec is cut here
    attention: Attention | Backward | None = None

    @property
    def family(self) -> str:
        """A gemm takes `problem_of(spec)`."""
        return "rows" if self.rows else "attention" if self.attention else "gemm"

    def work(self, call: Call) -> int:
        """The multiplications of a product, or else the elements and terms that are visited.

        A loop that a condition narrows counts as whole, unless it takes one run of the terms each time.
        """
        if self.rows:
            scopes = (scope for each in self.rows.equations for scope in _loops(each.roots, each.indices))
            return max(prod(map(call.size, scope.values())) for scope in scopes)
        if chain := self.attention:
            pairs = (size for axis, size in chain.sizes.items() if axis not in (Axis.N, chain.parts))
            return prod(map(call.size, pairs)) * sum(map(call.size, chain.depths))
        problem = problem_of(self.spec)
        whole = sum(prod(map(call.size, sizes)) for sizes in multiplications(problem))
        runs = {axis for bound in problem.exact_bounds for axis in bound.value.axes}
        is_cut = len(problem.exact_bounds) > 1
        return whole // max(prod(call.size(problem.sizes[axis]) for axis in runs if is_cut), 1)


@dataclass(frozen=True, eq=False)
class Passes:
    passes: tuple[Pass, ...]  # in the order of launch
    temporaries: tuple[Tensor, ...]  # which lie in the call's workspace
    slow_paths: tuple[str, ...] = ()  # what to warn of
    chunks: Chunks | None = None

    def work(self, call: Call) -> list[int]:
        laps = dict.fromkeys(self.chunks.passes, call.size(self.chunks.count)) if self.chunks else {}
        return [each.work(call) * laps.get(number, 1) for number, each in enumerate(self.passes)]


def _loops(roots: Sequence[Expr], scope: Scope) -> Iterator[Scope]:
    yield scope
    for total in dict.fromkeys(total for root in roots for total in outermost_reductions(root)):
        first, end, _ = stretch_of(guarded(total)[0], total.index)
        is_run = first and end and any(isinstance(node, Read) for node in end.walk())
        own = {
            i: size
            for i, size in own_scope(total, scope).items()
            if not (is_run and end and i in free_indices(end))
        }
        yield from _loops([total.body], inside(own, total))


def multiplications(problem: Problem) -> list[list[Size]]:
    """The sizes of each product that a gemm computes."""
    others = [size for axis, size in problem.sizes.items() if axis is not Axis.K]
    return [[*others, depth] for depth in problem.depths] * len(problem.b)


def part_of(
    whole: Mathematics, equations: Sequence[Equation], scattered: Collection[Tensor] | None = None
) -> Mathematics:
    """Some equations alone: what they only read is an `in`, and what they write in part is an `inout`."""
    written = dict.fromkeys(each.tensor for each in equations)
    scattered = {each.tensor for each in equations if not each.is_plain} if scattered is None else scattered
    used = dict.fromkeys([*tensors_read(equations), *written])
    roles = {
        tensor: replace(
            tensor, role="inout" if tensor in scattered else tensor.role if tensor in written else "in"
        )
        for tensor in dict.fromkeys([*whole.tensors, *used])
        if tensor in used
    }

    @cache
    def rewrite(expr: Expr) -> Expr:
        expr = expr.with_children(rewrite)
        if isinstance(expr, Group):
            return replace(expr, ends=roles[expr.ends])
        return replace(expr, tensor=roles[expr.tensor]) if isinstance(expr, Read) else expr

    own = (replace(each.with_roots(rewrite), tensor=roles[each.tensor]) for each in equations)
    return replace(whole, tensors=tuple(roles.values()), equations=tuple(own))

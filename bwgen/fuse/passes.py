"""A spec as the kernels that compute it."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from bwgen.fuse.problems import problem_of
from bwgen.fuse.rows import Rows
from bwgen.lang import Spec
from bwgen.lang.terms import Reduce
from bwgen.signature import Call, Tensor


@dataclass(frozen=True, eq=False)
class Pass:
    """One kernel. Its spec has the tensors that it uses, by the call's names, in the roles that it needs."""

    spec: Spec
    rows: Rows | None  # None for gemm, which takes `problem_of(spec)`
    name: str  # of the first tensor that it writes
    reason: str  # why the spec is cut here

    def work(self, call: Call) -> int:
        """The multiplications of a product, or else the elements that are visited."""
        if self.rows is None:
            problem = problem_of(self.spec)
            return prod(map(call.size, problem.sizes.values())) * len(problem.b)
        return max(
            prod(map(call.size, equation.indices.values()))
            * max((call.size(node.size) for node in equation.walk() if isinstance(node, Reduce)), default=1)
            for equation in self.rows.equations
        )


@dataclass(frozen=True, eq=False)
class Passes:
    passes: tuple[Pass, ...]  # in the order of launch
    temporaries: tuple[Tensor, ...]  # which lie in the call's workspace

    def work(self, call: Call) -> list[int]:
        return [each.work(call) for each in self.passes]

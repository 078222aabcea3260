"""Whether ptxas is likely to spill the registers of the threads that finish a tile.

It loads ahead whatever an epilogue reads, while the first slice has yet to free any of the accumulator. The
counts here are set by what it did with random specs. A plan never asks ptxas, which need not be installed.
"""

from __future__ import annotations

from bwgen.fuse.problem import Axis, Read
from bwgen.kernels.gemm.plan import Plan

_USUAL = 16  # for addresses, and one slice on its way out
_FOR_A_READ = {(True, True): 16, (False, True): 12, (True, False): 4, (False, False): 0}  # along M, and N
_FOR_A_REDUCTION = {Axis.M: 16, Axis.N: 4, Axis.K: 0}
_FOR_A_STORE, _FOR_SCALES, _FOR_MANY_RUNS = 4, 20, 16
_FOR_A_FURTHER_TILE = 12  # more, for each read of the result's shape after the first


def is_crowded(plan: Plan, spare: int) -> bool:
    """`spare` is a thread's registers beside those that it holds, which count an epilogue in blocks."""
    problem = plan.problem
    if problem.block > 1:
        return False
    reads = {x for formula in problem.epilogue for x in formula.walk() if isinstance(x, Read)}
    needs = (
        sum(_FOR_A_READ[Axis.M in read.axes, Axis.N in read.axes] for read in reads),
        _FOR_A_FURTHER_TILE * max(sum(read.axes >= {Axis.M, Axis.N} for read in reads) - 1, 0),
        sum(_FOR_A_REDUCTION[each.over] for each in problem.reductions),
        _FOR_A_STORE * len(problem.stores),
        _FOR_SCALES * bool(plan.mma.promoted_blocks),
        _FOR_MANY_RUNS * plan.has_many_runs,
    )
    return _USUAL + sum(needs) > spare

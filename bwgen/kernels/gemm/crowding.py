"""Whether ptxas is likely to spill the registers of the threads that finish a tile.

It loads ahead whatever an epilogue reads, while the first slice has yet to free any of the accumulator. The
counts here are set by what it did with random specs. A plan never asks ptxas, which need not be installed.
"""

from __future__ import annotations

from collections.abc import Mapping

from bwgen.fuse.problem import Axis, Read
from bwgen.kernels.gemm.plan import Plan
from bwgen.kernels.gemm.promotion import factor_columns
from bwgen.tile import Gather, Role

_USUAL = 16  # for addresses, and one slice on its way out
_FOR_A_READ = {(True, True): 16, (False, True): 12, (True, False): 4, (False, False): 0}  # along M, and N
_FOR_A_REDUCTION = {Axis.M: 16, Axis.N: 4, Axis.K: 0}
_FOR_A_STORE, _FOR_SCALES, _FOR_MANY_RUNS = 4, 20, 16
_HEAVY, _MARGIN, _NARROW = 72, 8, 16  # registers; columns of a slice
_FOR_GATHER4 = 64
_FOR_NARROW_PARTS = 40  # that meet, or are scaled, slice by slice
_FOR_A_STRAY_TILE, _FOR_NARROW_STORES = 16, 16  # more, where threads work out each element's address
_FOR_A_FURTHER_TILE = 12  # more, for each read of the result's shape after the first


def roomier_keys(plan: Plan, shares: Mapping[Role, int]) -> dict[str, object]:
    """Those that the schedule leaves open, and that take fewer registers where a role is short of them."""
    keys: dict[str, object] = {}
    needs, is_wide = _needs(plan), plan.epilogue.columns > _NARROW
    if is_wide and needs >= _HEAVY and (plan.target.has_tmem or needs > _spare(shares) - _MARGIN):
        keys["slice"] = _NARROW
    gathers = any(isinstance(load.via, Gather) for load in plan.loads)
    if gathers and any(role.name == "copy" and count < _FOR_GATHER4 for role, count in shares.items()):
        keys["gather"] = "threads"
    return {key: value for key, value in keys.items() if getattr(plan.schedule, key) is None}


def is_crowded(plan: Plan, shares: Mapping[Role, int]) -> bool:
    return _needs(plan) > _spare(shares)


def _spare(shares: Mapping[Role, int]) -> int:
    return min(count - role.holds for role, count in shares.items() if role.holds)


def _needs(plan: Plan) -> int:
    """Beside those that the finishing role holds, which count an epilogue in blocks."""
    problem = plan.problem
    if problem.block > 1:
        return 0
    reads = {x for formula in problem.epilogue for x in formula.walk() if isinstance(x, Read)}
    tiles, brought = [x for x in reads if x.axes >= {Axis.M, Axis.N}], [x.read for x in plan.epilogue.inputs]
    is_sliced_early = plan.schedule.split_k != 1 or bool(plan.mma.promoted_blocks)
    needs = (
        sum(_FOR_A_READ[Axis.M in read.axes, Axis.N in read.axes] for read in reads),
        _FOR_A_FURTHER_TILE * max(len(tiles) - 1, 0),
        sum(_FOR_A_REDUCTION[each.over] for each in problem.reductions),
        _FOR_A_STORE * len(problem.stores),
        _FOR_NARROW_PARTS * (is_sliced_early and plan.geometry.n % 32 > 0),
        _FOR_A_STRAY_TILE * sum(read not in brought for read in tiles),
        _FOR_NARROW_STORES * sum(not each.tma and each.vector < 16 for each in plan.epilogue.outputs),
        _for_factors(plan),
        _FOR_MANY_RUNS * plan.has_many_runs,
    )
    return _USUAL + sum(needs)


def _for_factors(plan: Plan) -> int:
    """On Hopper, those that differ from column to column wait in a register each while the MMAs run."""
    if not plan.mma.promoted_blocks:
        return 0
    differ = not plan.target.has_tmem and factor_columns(plan) == 1
    return _FOR_SCALES + differ * plan.geometry.n * len(plan.problem.products) // 4

"""A simulated run of a compiled kernel, at sizes just large enough to show its rings going round."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from bwgen.compiler import Compiled
from bwgen.errors import ArgumentError
from bwgen.fuse.problem import Axis
from bwgen.plan.plan import Plan
from bwgen.plan.shared import round_up
from bwgen.reference.examples import example_inputs
from bwgen.runtime.arrays.arguments import complete, inspect
from bwgen.runtime.simulated import simulation
from bwgen.signature import Call
from bwgen.sim import Report

_UNITS = 2  # of work, so that one's epilogue meets the next one's MMAs
_SEEDS = 8
_MOST_ELEMENTS, _MOST_PRODUCTS = 2**25, 2**32  # a few seconds


@dataclass(frozen=True)
class Trial:
    dims: Mapping[str, int]
    seed: int
    report: Report


def trial(compiled: Compiled, planned: Mapping[str, int], seed: int = 0) -> Trial | None:
    """On a GPU that holds one cluster, of the preferred shape.

    None if the sizes that the spec fixes are too large, or empty.
    """
    spec, plan = compiled.spec, compiled.plan
    for dims in _sizes(plan, planned):
        call = Call(dims, plan.cluster.size)
        elements = sum(prod(map(call.size, tensor.shape)) for tensor in spec.tensors)
        if elements > _MOST_ELEMENTS or prod(map(call.size, plan.problem.sizes.values())) > _MOST_PRODUCTS:
            return None
        arguments = inspect(spec, dims, example_inputs(spec, dims, seed))
        complete(spec, arguments)
        try:
            launch = simulation(compiled, call, arguments, arguments.views)
        except ArgumentError:  # the plan relies on an alignment that these sizes lack
            continue
        if launch is None:
            break
        # Where launch control refuses a request, a second cluster does the work that the first should show.
        for tried in range(seed, seed + _SEEDS):
            report = launch.run(seed=tried, trace=True, fallback_cluster=None)
            if not report.refusals:
                break
        return Trial(dims, tried, report)
    return None


def _sizes(plan: Plan, planned: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """The smallest that tell, then rounder ones, nearer to those that the plan was made for."""
    geometry, cluster = plan.geometry, plan.cluster
    steps = plan.pipeline("operands").depth // _UNITS + 1
    lengths = {
        Axis.M: geometry.m * cluster.pairs * _UNITS,
        Axis.N: geometry.n * cluster.y,
        Axis.K: geometry.k * steps,
    }
    wanted: dict[str, int] = {}
    for axis, size in plan.problem.sizes.items():
        if size.dim:
            needed = -(-lengths.get(axis, 1) * size.over // size.times)
            wanted[size.dim] = max(needed, wanted.get(size.dim, 0))
    wanted = {name: wanted.get(name, _UNITS) for name in planned}
    yield wanted
    for multiple in (16, 128, 4096):
        yield {
            name: min(round_up(size, multiple), planned[name] or multiple) for name, size in wanted.items()
        }

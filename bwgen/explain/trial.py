"""A simulated run of a compiled kernel, at sizes just large enough to show its pipelines going round."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from bwgen.compiler import Compiled
from bwgen.compiler.compiled import CompiledAttention
from bwgen.errors import ArgumentError
from bwgen.explain.structure import parts_of, scheduler_of
from bwgen.fuse.problem import Axis
from bwgen.ir.launch import Binary, Dim, Term
from bwgen.reference.examples import example_inputs
from bwgen.runtime.arrays.arguments import complete, inspect
from bwgen.runtime.formulas import Evaluator
from bwgen.runtime.simulated import simulation
from bwgen.signature import Call, Size, extent
from bwgen.sim import Report
from bwgen.tile import Pipeline, Program, size_of
from bwgen.tile.regions import round_up

_UNITS = 2  # of work, so that one's epilogue meets the next one's MMAs
_SEEDS = 8
_LONGEST = 512  # of a dim, where no scheduler says what it is for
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
    spec, program = compiled.spec, compiled.built.program
    scheduler = scheduler_of(program)
    lengths = (*scheduler.shape, *scheduler.batches) if scheduler else ()
    least = (
        _for_attention(compiled, planned)
        if isinstance(compiled, CompiledAttention)
        else _least(program, planned)
    )
    for dims in _rounder(least, planned):
        call = Call(dims, program.cluster.size)
        elements = sum(prod(map(call.size, tensor.shape)) for tensor in spec.tensors)
        if elements > _MOST_ELEMENTS or prod(map(Evaluator(dims, {}, 1), lengths)) > _MOST_PRODUCTS:
            return None
        arguments = inspect(spec, dims, example_inputs(spec, dims, seed))
        complete(spec, arguments)
        try:
            launch = simulation(compiled, call, arguments, arguments.views)
        except ArgumentError:  # the kernel relies on an alignment that these sizes lack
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


def _least(program: Program, planned: Mapping[str, int]) -> dict[str, int]:
    """The smallest sizes that tell."""
    wanted = {name: min(size, _LONGEST) or 1 for name, size in planned.items()}
    if scheduler := scheduler_of(program):
        (m, n, k), (down, across) = scheduler.tile, program.cluster.tiles
        stages = max((pipeline.stages for pipeline in parts_of(program, Pipeline)), default=1)
        lengths = (m * down * _UNITS, n * across, k * (stages // _UNITS + 1))
        needed: dict[str, int] = {}
        for term, length in (
            *zip(scheduler.shape, lengths, strict=True),
            *((b, 1) for b in scheduler.batches),
        ):
            for name in _dims(term):
                needed[name] = max(_least_size(term, length), needed.get(name, 0))
        wanted = {name: needed.get(name, _UNITS) for name in planned}
    return wanted


def _for_attention(compiled: CompiledAttention, planned: Mapping[str, int]) -> dict[str, int]:
    """One tile of whole heads, over enough keys for the stages to go round."""
    plan, problem = compiled.plan, compiled.plan.problem
    heads = extent(plan.packing[1], planned) if plan.packing else 1
    lengths = {problem.sizes[axis]: 1 for axis in problem.batch_axes}
    if problem.sharing:
        lengths |= {Size(name): 1 for name in _dims(size_of(problem.sharing[1]))}
        lengths[problem.sizes[problem.sharing[0]]] = (
            extent(problem.sharing[1], planned) if plan.packing else 1
        )
    lengths[problem.sizes[Axis.M]] = max(plan.rows // max(heads, 1), 1)
    lengths[problem.sizes[Axis.K]] = max(plan.keys * (plan.schedule.stages + 1), plan.rows)
    wanted = {name: min(size, _LONGEST) or 1 for name, size in planned.items()}
    wanted |= {
        size.dim: _least_size(size_of(size), n) for size, n in lengths.items() if isinstance(size.dim, str)
    }
    whole = (name for size in problem.depths for name in _dims(size_of(size)))
    return wanted | {name: planned[name] for name in whole}


def _rounder(wanted: dict[str, int], planned: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """These sizes, and then ones that are nearer to those that the kernel was made for."""
    yield wanted
    for multiple in (16, 128, 4096):
        yield {
            name: min(round_up(size, multiple), planned[name] or multiple) for name, size in wanted.items()
        }


def _dims(term: Term) -> set[str]:
    if isinstance(term, Binary):
        return _dims(term.left) | _dims(term.right)
    return {term.name} if isinstance(term, Dim) else set()


def _least_size(term: Term, length: int) -> int:
    """Of every dim in the term, at which it reaches that length."""

    def length_at(size: int) -> int:
        return Evaluator(dict.fromkeys(_dims(term), size), {}, 1)(term)

    return bisect_left(range(_MOST_ELEMENTS), length, lo=1, key=length_at)

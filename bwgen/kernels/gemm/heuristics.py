"""The schedules that the compiler picks among. Few suit a call, so that many sizes share their kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from bwgen.fuse.problem import Axis, Problem, Read
from bwgen.isa.targets import Target
from bwgen.kernels.gemm.mma_config import Conversion, MmaConfig
from bwgen.kernels.gemm.schedule import Schedule
from bwgen.kernels.gemm.workload import Trait


@dataclass(frozen=True, slots=True)
class Shape:
    """`n` counts the columns of all the products together."""

    m: int
    n: int
    cluster: tuple[int, int] = (1, 1)
    cta_group: int = 1
    accumulators: int | None = None
    swap: int = 0
    depth: int = 1  # of a stage, in swizzled rows of 128 bytes
    inner_split: int | None = None
    scheduler: str | None = None
    fallback: tuple[int, int] | None = None  # with one, it is for operands whose MMAs outrun L2
    needs: Trait = Trait.NONE
    handicap: float = 1  # on its predicted time, so that it is compiled only where it is clearly better


def _only_if(trait: Trait, *shapes: Shape) -> list[Shape]:
    return [replace(shape, needs=trait) for shape in shapes]


_SHAPES = {
    "wgmma": (
        Shape(128, 256, (2, 1), handicap=0.99),
        Shape(128, 224, (2, 1)),
        Shape(128, 192, (2, 1), accumulators=2, scheduler="dynamic", handicap=1.01),
        Shape(128, 192, (2, 1), accumulators=2, scheduler="dynamic", needs=Trait.MANY_TILES, handicap=0.976),
        Shape(128, 128, (2, 1), accumulators=2),
        *_only_if(
            Trait.ALIGNED,
            Shape(128, 160, accumulators=2, handicap=0.99),
            Shape(128, 64, handicap=1.02),
            Shape(64, 64, (2, 1), depth=2, handicap=0.99),
            Shape(64, 32, swap=1, depth=2),
        ),
        *_only_if(
            Trait.ALIGNED | Trait.FEW_TILES,  # where those would leave many SMs idle, or tiles half empty
            Shape(128, 160, swap=1, handicap=1.04),
            Shape(128, 128, accumulators=2, handicap=1.06),
            Shape(128, 112, (2, 1), handicap=1.01),
            Shape(128, 96, handicap=1.01),
            Shape(128, 96, accumulators=2, handicap=1.04),
            Shape(128, 96, (2, 1), handicap=1.02),
            Shape(128, 96, (2, 1), swap=1, handicap=1.03),
            Shape(128, 80, handicap=1.01),
            Shape(128, 64, (1, 2), swap=1, handicap=1.01),
            Shape(192, 96, handicap=1.1),
            Shape(192, 80),
            Shape(192, 48, handicap=1.02),
            Shape(64, 128, handicap=1.04),
            Shape(64, 96, depth=2),
            Shape(64, 96, (2, 1), depth=2, handicap=1.09),
            Shape(64, 64, depth=2, handicap=1.04),
            Shape(64, 32, (1, 2), swap=1, depth=2, handicap=1.03),
        ),
        *_only_if(
            Trait.THIN,
            Shape(128, 32, swap=1, depth=2, handicap=1.04),
            Shape(128, 16, swap=1, depth=2, handicap=0.96),
            Shape(64, 16, swap=1, depth=4, handicap=1.02),
            Shape(64, 16, depth=2, handicap=0.92),
            *(
                Shape(128, n, accumulators=2, swap=swap, depth=2, handicap=1.02)
                for n in (16, 32)
                for swap in (0, 1)
            ),
            Shape(64, 32, accumulators=2, depth=2, handicap=1.02),
        ),
        *(Shape(m, 8, swap=swap, depth=2, needs=Trait.SLIVER) for m in (128, 64) for swap in (0, 1)),
        Shape(128, 8, (2, 1), depth=2, needs=Trait.SLIVER),
        *_only_if(
            Trait.SHALLOW,
            Shape(64, 256, accumulators=2, handicap=0.97),
            Shape(128, 128, accumulators=2),
            Shape(128, 128, (1, 2), accumulators=2, handicap=1.03),
            Shape(128, 64, accumulators=2, handicap=1.03),
            Shape(128, 64, (2, 1), accumulators=2, handicap=1.03),
        ),
        *_only_if(
            Trait.STRADDLING,  # which makes L2's traffic the bound; larger tiles and clusters lower that
            Shape(256, 160, (1, 2), handicap=1.06),
            Shape(128, 208, (2, 1), accumulators=2),
            Shape(128, 192, (2, 1), accumulators=2, swap=1, handicap=1.06),
            Shape(128, 176, (2, 1), accumulators=2, handicap=1.01),
            Shape(128, 160, (2, 1), accumulators=2, handicap=0.99),
            Shape(128, 128, (1, 2), handicap=1.02),
            Shape(64, 32, swap=1, depth=2, handicap=1.01),
        ),
        *_only_if(
            Trait.STRADDLING | Trait.FEW_TILES,
            Shape(128, 128, (2, 2)),
            Shape(128, 96, (1, 4)),
            Shape(64, 128, (2, 1), swap=1, handicap=1.01),
            Shape(64, 96, (1, 2)),
            Shape(64, 96, (2, 1), swap=1),
            Shape(64, 96, (4, 1), swap=1, handicap=1.07),
            Shape(64, 64, (2, 2), depth=2, handicap=1.07),
            Shape(64, 32, (1, 2), swap=1, depth=2, handicap=1.09),
        ),
        Shape(256, 128, (1, 2), needs=Trait.GATHERED_COLUMNS, handicap=0.96),
        # For accumulators that are promoted, operands that are converted, and what fits nothing above.
        Shape(128, 192, (2, 1), scheduler="dynamic", needs=Trait.INDIRECT, handicap=0.988),
        Shape(128, 192, (2, 1), swap=1, needs=Trait.INDIRECT | Trait.STRADDLING, handicap=1.02),
        Shape(128, 192, (2, 1), scheduler="dynamic", handicap=1.05),
        Shape(128, 256, handicap=1.1),
        Shape(128, 128, (2, 1), handicap=1.05),
        Shape(128, 128, handicap=1.1),
        Shape(128, 128, swap=1, handicap=1.1),
        Shape(64, 32, handicap=1.2),
    ),
    # What published kernels found fastest on a B200 leads. No public timing tests the order of the others.
    "tcgen05": (
        Shape(256, 256, (2, 1), cta_group=2),
        Shape(256, 256, (4, 1), cta_group=2, scheduler="dynamic", fallback=(2, 1), handicap=0.99),
        Shape(256, 224, (2, 1), cta_group=2, handicap=1.04),
        Shape(256, 192, (2, 1), cta_group=2, handicap=1.04),
        Shape(256, 160, (2, 1), cta_group=2, handicap=1.04),
        Shape(256, 128, (2, 1), cta_group=2, handicap=1.06),
        Shape(128, 256, handicap=1.1),
        Shape(128, 128, handicap=1.1),
        Shape(128, 64, handicap=1.15),
        Shape(128, 16, swap=1, handicap=1.1),
        Shape(128, 64, swap=1, handicap=1.15),
        Shape(64, 16, swap=1, depth=2, handicap=1.08),
        Shape(128, 32, handicap=2),
        Shape(64, 32, handicap=8),  # for wide blocks of columns whose totals are promoted
    ),
}


# Weights that are widened are the MMA's A, whichever way round that is, and the activations' rows its N.
_WIDENING_SHAPES = {
    "wgmma": (
        *(Shape(m, n, inner_split=2) for m in (128, 64) for n in (8, 16, 32)),
        *(Shape(64, n, inner_split=4, handicap=1.02) for n in (8, 16)),
        Shape(64, 64, inner_split=2),
        *(Shape(128, n) for n in (16, 64, 96, 128, 192, 256)),
        *(Shape(192, n, handicap=1.02) for n in (16, 64, 128)),
        Shape(64, 32, handicap=1.1),
    ),
    "tcgen05": (
        Shape(256, 256, (2, 1), cta_group=2),
        *(Shape(128, n, handicap=1.05) for n in (16, 64, 128)),
        Shape(64, 32, handicap=8),
    ),
}
_GATHERING_SHAPE = Shape(256, 128, scheduler="dynamic", handicap=0.85)  # whose rows are gathered less often
_THROUGH_SHARED = 2  # the handicap of widening a B, which must go back to shared memory
_WIDENED_DEPTH = 256
_MOST_STAGED_LINES = 256  # of 128 bytes of the activations; half as many beside weights of a byte
_MOST_STAGE_BYTES = 64 << 10  # so that Hopper has three


def stage_depth(mma: MmaConfig) -> int:
    """The K at which the widest rows fill one 128-byte swizzle, unless that leaves only three stages."""
    return 32 if _splits(mma) else min(4 * mma.k, 256)


def _splits(mma: MmaConfig) -> bool:
    return Conversion.SPLIT in (mma.a.conversion, mma.b.conversion)


@lru_cache(maxsize=1024)
def candidates(
    problem: Problem,
    mma: MmaConfig,
    target: Target,
    wanted: Schedule,
    swap: int,
    traits: Trait = Trait.NONE,
    depth: int | None = None,
) -> dict[Schedule, float]:
    """Schedules with the wanted keys, and their handicaps. The split, and mostly the scheduler, stay open."""
    shapes = [shape for shape in _SHAPES[target.unit] if shape.swap == swap or wanted.swap is not None]
    if mma.a.conversion is Conversion.WIDEN:
        shapes = _widening_shapes(problem, mma, target)
    shapes = [shape for shape in shapes if shape.needs in traits]
    is_open = not (wanted.tile or wanted.cluster or wanted.cta_group or wanted.scheduler or problem.run)
    if not (is_open and (mma.sparse or mma.kind.slot_bits == 4)):
        shapes = [shape for shape in shapes if not shape.fallback]
    shapes.sort(key=lambda shape: -shape.handicap)  # of two that the wanted keys make alike, the last counts
    detour = _THROUGH_SHARED if mma.b.conversion is Conversion.WIDEN else 1
    return {
        _schedule(shape, problem, mma, target, wanted, swap, depth): shape.handicap * detour
        for shape in shapes
    }


def _widening_shapes(problem: Problem, mma: MmaConfig, target: Target) -> list[Shape]:
    shapes = [*_WIDENING_SHAPES[target.unit]]
    if any(isinstance(index, Read) for index in problem.b[0].read.indices):
        # A warpgroup looks up the rows of a gather ahead of the loop only if there are 16 or more.
        shapes = [shape for shape in shapes if shape.n >= 16]
        shapes += [_GATHERING_SHAPE] * (not target.has_tmem and mma.kind.slot_bits == 16)
    if problem.a.read.tensor.format.bits > 4:  # for which memory is the bound, and not issue slots
        shapes = [shape for shape in shapes if shape.inner_split != 4]
    return [_deepened(shape, problem, mma, target.has_tmem) for shape in shapes]


def _deepened(shape: Shape, problem: Problem, mma: MmaConfig, has_tmem: bool) -> Shape:
    """Each stage costs the widening warps a wait, so it is as deep as their registers and its size allow."""
    k = stage_depth(mma)
    if has_tmem:
        filling = _WIDENED_DEPTH // k // (1 + len(problem.more_a))
        fitting = _MOST_STAGED_LINES // (shape.n * (2 if problem.a.read.tensor.format.bits > 4 else 1))
    else:
        is_crowded = mma.kind.slot_bits == 8 and shape.n >= 128  # by totals that are promoted
        filling = 1 if is_crowded else _WIDENED_DEPTH * (2 if shape.inner_split else 1) // k
        weights = shape.m * k * problem.a.read.tensor.format.bits // 8 * (1 + len(problem.more_a))
        fitting = _MOST_STAGE_BYTES // (weights + 128 * shape.n)
    return replace(shape, depth=1 << max(min(filling, fitting), 1).bit_length() - 1)


def _schedule(
    shape: Shape,
    problem: Problem,
    mma: MmaConfig,
    target: Target,
    wanted: Schedule,
    swap: int,
    deepest: int | None,
) -> Schedule:
    # Promoted totals stay in registers, and converting warps leave too few for the widest tile.
    width, depth = (min(shape.n, 128), 1) if _splits(mma) else (shape.n, shape.depth)
    if _splits(mma) and target.has_tmem and width <= 16:
        depth = 2  # so that the converting warps wait half as often
    share = 1 << (len(problem.products) - 1).bit_length()
    n = max(width // share // 8 * 8, 64 if mma.hardware_scale else min(width, 16))
    n = max(n // problem.block, 1) * problem.block
    if n * share > max(width, 64) and not (target.has_tmem or mma.a.conversion is Conversion.WIDEN):
        depth = 1  # or a tile that blocks have widened would leave few stages
    cluster, group = shape.cluster, shape.cta_group
    if wanted.tile and target.has_tmem:
        group = wanted.cta_group or (2 if wanted.tile[0] > 128 else 1)  # a pair only where it is needed
        cluster = (group, 1)
    if problem.run and problem.run.axis is Axis.M and group == 1:
        cluster = cluster[1], cluster[0]  # each run's last unit is part empty, so units are kept short
    if wanted.cta_group == 2 or wanted.fallback_cluster:
        cluster = wanted.fallback_cluster or (2, 1)
    schedule = Schedule(
        (shape.m, n, min(stage_depth(mma) * depth, deepest or 1 << 30)),
        group,
        cluster,
        shape.fallback,
        accumulators=shape.accumulators,
        scheduler=shape.scheduler,
        swap=swap,
        inner_split=None if wanted.tile else shape.inner_split,
    )
    return schedule.updated(wanted.keys())

"""The few schedules that the compiler picks among. Few, so that calls of many sizes share their kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from bwgen.isa.targets import Target
from bwgen.plan.method import Conversion, Method
from bwgen.plan.schedule import Schedule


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
    handicap: float = 1  # on its predicted time, so that it is compiled only where it is clearly better


_SHAPES = {
    "wgmma": (
        Shape(128, 192, (2, 1), accumulators=2),
        Shape(128, 128, accumulators=2),
        Shape(128, 64),
        Shape(64, 64, depth=2),
        Shape(64, 16, swap=1, depth=2),
        Shape(128, 16, swap=1, depth=2),
        Shape(128, 256, (2, 1), handicap=1.01),
        Shape(128, 160, (2, 1), accumulators=2, handicap=1.03),
        Shape(128, 208, (2, 1), accumulators=2, handicap=1.04),
        Shape(128, 128, (2, 1), accumulators=2, handicap=1.06),
        Shape(128, 128, (1, 2), accumulators=2, handicap=1.08),
        Shape(128, 256, (1, 2), handicap=1.08),
        Shape(128, 128, handicap=1.05),
        Shape(128, 64, (2, 1), handicap=1.08),
        Shape(64, 128, depth=2),
        Shape(64, 32, swap=1, depth=2),
        Shape(128, 128, swap=1, handicap=1.1),
        Shape(64, 32, handicap=1.2),
    ),
    # What published kernels found fastest on a B200 leads, and gives way only where it would leave SMs idle.
    "tcgen05": (
        Shape(256, 256, (2, 1), cta_group=2),
        Shape(256, 128, (2, 1), cta_group=2, handicap=1.3),
        Shape(128, 256, handicap=1.35),
        Shape(128, 128, handicap=1.35),
        Shape(128, 64, handicap=1.45),
        Shape(128, 16, swap=1, handicap=1.4),
        Shape(128, 64, swap=1, handicap=1.45),
        Shape(128, 32, handicap=2),
    ),
}


def stage_depth(method: Method) -> int:
    """The K at which the widest operand's rows fill one 128-byte swizzle."""
    return 32 if _splits(method) else 4 * method.k


def _splits(method: Method) -> bool:
    return Conversion.SPLIT in (method.a.conversion, method.b.conversion)


@cache
def candidates(
    target: Target, method: Method, products: int, wanted: Schedule, swap: int
) -> dict[Schedule, float]:
    """Each has the wanted keys, and leaves the scheduler and the split open unless they are among them."""
    return dict(sorted(_candidates(target, method, products, wanted, swap), key=lambda pair: -pair[1]))


def _candidates(
    target: Target, method: Method, products: int, wanted: Schedule, swap: int
) -> Iterator[tuple[Schedule, float]]:
    share = 1 << (products - 1).bit_length()
    least_n = 64 if method.hardware_scale else 16
    for shape in _SHAPES[target.unit]:
        if shape.swap != swap and wanted.swap is None:
            continue
        # Promoted sums stay in registers, and transforming warps leave too few for the widest tile.
        widest = 128 if _splits(method) else shape.n
        n = max(min(shape.n, widest) // share // 8 * 8, least_n)
        tile = shape.m, n, stage_depth(method) * (1 if _splits(method) else shape.depth)
        base = Schedule(tile, shape.cta_group, shape.cluster, accumulators=shape.accumulators, swap=swap)
        schedule = base.updated(wanted.keys())
        if wanted.cluster is None and (wanted.cta_group == 2 or wanted.fallback_cluster):
            x, y = wanted.fallback_cluster or (2, 1)
            schedule = schedule.updated({"cluster": (x, y)})
        yield schedule, shape.handicap

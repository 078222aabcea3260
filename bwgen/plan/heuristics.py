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


_SHAPES = {
    "wgmma": (
        Shape(128, 256, (2, 1)),
        Shape(128, 256, (1, 2)),
        Shape(128, 128, (2, 1), accumulators=2),
        Shape(128, 128),
        Shape(64, 128),
        Shape(64, 64),
        Shape(64, 32),
        Shape(64, 16, swap=1, depth=2),
        Shape(128, 64, swap=1),
    ),
    "tcgen05": (
        Shape(256, 256, (2, 1), cta_group=2),
        Shape(256, 128, (2, 1), cta_group=2),
        Shape(128, 256),
        Shape(128, 128),
        Shape(128, 64),
        Shape(128, 32),
        Shape(128, 16, swap=1),
        Shape(128, 64, swap=1),
    ),
}


def stage_depth(method: Method) -> int:
    """The K at which the widest operand's rows fill one 128-byte swizzle."""
    return 32 if Conversion.SPLIT in (method.a.conversion, method.b.conversion) else 4 * method.k


@cache
def candidates(
    target: Target, method: Method, products: int, wanted: Schedule, swap: int
) -> tuple[Schedule, ...]:
    """Each has the wanted keys, and leaves the scheduler and the split open unless they are among them."""
    return tuple(dict.fromkeys(_candidates(target, method, products, wanted, swap)))


def _candidates(
    target: Target, method: Method, products: int, wanted: Schedule, swap: int
) -> Iterator[Schedule]:
    share = 1 << (products - 1).bit_length()
    least_n = 64 if method.hardware_scale else 16
    for shape in _SHAPES[target.unit]:
        if shape.swap != swap and wanted.swap is None:
            continue
        tile = shape.m, max(shape.n // share, least_n), stage_depth(method) * shape.depth
        base = Schedule(tile, shape.cta_group, shape.cluster, accumulators=shape.accumulators, swap=swap)
        schedule = base.updated(wanted.keys())
        if wanted.cluster is None and (wanted.cta_group == 2 or wanted.fallback_cluster):
            x, y = wanted.fallback_cluster or (2, 1)
            schedule = schedule.updated({"cluster": (x, y)})
        yield schedule

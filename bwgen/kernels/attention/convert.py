"""Threads make of 8-bit keys and values what the tensor cores take: widened, or on Hopper reordered."""

from __future__ import annotations

from collections.abc import Mapping

from bwgen import tile
from bwgen.kernels.attention.plan import Load, Plan
from bwgen.kernels.attention.steps import Steps
from bwgen.tile import Layout, Pipeline, SharedTile

_VECTOR = 16  # bytes
_AT_ONCE = 4  # vectors of a thread, whose loads overlap


def convert(
    plan: Plan,
    scheduler: tile.Scheduler,
    pipelines: Mapping[Load, tuple[Pipeline, Pipeline]],
    barrier: tile.Barrier | None,
) -> None:
    for work in scheduler:
        steps = Steps(plan, work, clears=bool(barrier))
        for load, key in steps.loads(plan, pipelines):
            stored, converted = pipelines[load]
            with stored.consume() as (source,), converted.produce() as (destination,):
                if barrier and load is plan.values:
                    steps.clear_unused(source, key, barrier)
                is_widened = destination.format is not source.format
                (_widen if is_widened else tile.transpose_reordered)(destination, source)


def _widen(destination: SharedTile, source: SharedTile) -> None:
    """Neighbouring threads take neighbouring lines, which the swizzle puts in different banks."""
    shared, threads = source.layout, 32 * tile.WARPGROUP
    vectors, layout = shared.size // _VECTOR, Layout.vector(_VECTOR, shared.along)
    abreast = tile.power_dividing(shared.line_bytes // _VECTOR, _AT_ONCE)
    for number in tile.loop(tile.thread_index(), vectors // abreast, threads, name="piece"):
        line, first = number % shared.lines, number // shared.lines * (abreast * _VECTOR)
        starts = [first + each * _VECTOR for each in range(abreast)]
        cuts = [(slice(line, line + 1), slice(start, start + _VECTOR)) for start in starts]
        cuts = [cut[::-1] for cut in cuts] if shared.transposed else cuts
        for cut, values in [(cut, source[cut].load(layout)) for cut in cuts]:
            destination[cut].store(values)

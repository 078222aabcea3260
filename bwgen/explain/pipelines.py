"""Each pipeline's counts and fences, and each CTA's masks."""

from __future__ import annotations

from collections.abc import Iterator

from bwgen.explain.document import Section, Table, code, counted, joined, printable
from bwgen.explain.structure import parts_of
from bwgen.ir.builder import Builder
from bwgen.tile import BlockLayout, Cluster, Int, Pipeline, Program, Side
from bwgen.tile.cluster import Cta
from bwgen.tile.dispatch import WorkQueue
from bwgen.tile.rings import End, Reach, Ring, Signal


def rings_of(program: Program) -> list[Ring]:
    """Its pipelines, and then the scheduler's."""
    return sorted(parts_of(program, Ring), key=lambda ring: isinstance(ring, WorkQueue))


def pipelines(program: Program) -> Section | None:
    blocks: list[str | Table] = [
        "A pipeline is a ring of stages. Its producers wait on a stage's `empty` barrier and arrive on its "
        "`full` one; its consumers do the reverse. Every count and fence follows from who is at the two ends."
    ]
    for ring in rings_of(program):
        copies = f", in each of {ring.copies} warps" if ring.copies > 1 else ""
        title = f"`{ring.name}`: {counted(ring.stages, 'stage')} for {_contents(ring)}{copies}"
        rows = [row for barrier in ring.barriers for row in _arrivals(ring, barrier)]
        blocks.append(Table(("Barrier", "Count", "From", "Arrivals", "Tells"), rows, title))
        if remarks := [*_bytes(ring), *_fences(ring), *_ending(ring)]:
            blocks.append(" ".join(remarks))
    return Section("Pipelines", blocks) if len(blocks) > 1 else None


def _contents(ring: Ring) -> str:
    if isinstance(ring, Pipeline):
        return joined(code(buffer.name) for buffer in ring.slots.buffers)
    return "the next unit of work"


def _arrivals(ring: Ring, barrier: str) -> Iterator[tuple[str, ...]]:
    """A row for each end. The first has the barrier's count, to which they add up."""
    cluster, fallback, ends = ring.program.cluster, ring.program.fallback, ring.barriers[barrier]
    total = str(count := ring.count(barrier, cluster))
    if len(ends) > 1:
        total += " = " + " + ".join(str(ring.arrivals(end, cluster)) for end in ends)
    if fallback and ring.count(barrier, fallback) != count:
        total += f" ({ring.count(barrier, fallback)} in {fallback})"
    for number, end in enumerate(ends):
        reach = end.reach if ring.is_remote(end) else Reach.OWN
        heading = ("", "") if number else (f"`{barrier}`", total)
        yield *heading, f"`{end.role.name}`", _arithmetic(ring, end), reach.value


def _arithmetic(ring: Ring, end: End) -> str:
    cluster = ring.program.cluster
    senders = ring.senders(end, cluster)
    sender = "pair" if end.signal is Signal.COMMIT and cluster.cta_group == 2 else "CTA"
    own = {
        Signal.BYTES: "1 that expects the bytes",
        Signal.COMMIT: "1 `tcgen05.commit`",
        Signal.COPIES: f"{counted(end.warps, 'warp')} x 32 threads, as their copies land",
        Signal.WARP: f"{counted(end.warps, 'warp')} x 1 lane",
    }[end.signal]
    return f"{senders} {sender}s x {own}" if senders > 1 else own


def expected_bytes(ring: Ring) -> tuple[int, dict[str, int]]:
    """How many CTAs count their bytes on one full barrier, and what each counts when every load is due."""
    end = next((end for end in ring.producers if end.signal is Signal.BYTES), None)
    if end is None or not isinstance(ring, Pipeline | WorkQueue):
        return 0, {}
    return ring.program.cluster.cta_group if end.reach is Reach.LEADER else 1, ring.expected


def _bytes(ring: Ring) -> Iterator[str]:
    ctas, shares = expected_bytes(ring)
    if not shares:
        return
    terms = " + ".join(f"{size:,} of {code(name)}" for name, size in shares.items())
    terms = f"{ctas} CTAs x ({terms})" if ctas > 1 else terms
    yield f"`full` expects {ctas * sum(shares.values()):,} bytes" + (
        f" = {terms}." if len(shares) * ctas > 1 else "."
    )
    for buffer in ring.slots.buffers if isinstance(ring, Pipeline) else ():
        if buffer.name in shares and isinstance(buffer.layout, BlockLayout) and buffer.layout.cadence > 1:
            yield f"{code(buffer.name)} counts only once in {buffer.layout.cadence} stages."


def _fences(ring: Ring) -> Iterator[str]:
    ends = [end for ends in ring.barriers.values() for end in ends]
    ends += [end for end in ring.consumers if end not in ends]
    if proxied := [f"`{end.role.name}`" for end in ends if ring.fences_proxy(end)]:
        yield (
            f"`fence.proxy.async` ends the turn of {joined(proxied)}: "
            "TMA and the tensor cores see shared memory through another proxy than threads do."
        )
    for end in filter(ring.fences_tmem, ends):
        before = "" if end.signal is Signal.COMMIT else " and before it arrives"
        yield f"`{end.role.name}` has a `tcgen05.fence` after it waits{before}."


def _ending(ring: Ring) -> Iterator[str]:
    if ring.copies > 1:
        yield "A warp is both ends of its own pipeline, so it needs no `empty` barrier."
    if ring.notifier:
        yield f"The MMAs wait on `ready`, to which `{ring.notifier.role.name}` passes each full stage."
    if ring.throttle:
        yield f"A unit is asked for only when `{ring.throttle.role.name}` starts on the one before it."
    if ring.drains:
        producer = ring.producers[0].role
        yield f"`{producer.name}` exits only when every stage is back, so no release comes late."


def masks(program: Program) -> Section | None:
    if program.cluster.size == 1:
        return None
    blocks: list[str | Table] = [
        "Bit r of a mask is the CTA of rank r. A CTA loads its slice of an operand for all who need those "
        "rows, so it refills a stage only when they have all released it."
    ]
    for name, cluster in (("Cluster", program.cluster), ("Fallback cluster", program.fallback)):
        if cluster:
            ctas = [_masks_of(program, cluster, rank) for rank in range(cluster.size)]
            blocks.append(Table(list(ctas[0]), [list(cta.values()) for cta in ctas], f"{name} of {cluster}"))
    return Section("Masks", blocks)


def _masks_of(program: Program, cluster: Cluster, rank: int) -> dict[str, str | int]:
    cta = Cta(Builder(program.target), cluster, None, rank=rank)

    def bits(mask: Int) -> str:
        return f"`0b{mask:0{cluster.size}b}`"

    row: dict[str, str | int] = {"Rank": rank, "Place": f"{cta.x}, {cta.y}"}
    buffers = [buffer for pipeline in parts_of(program, Pipeline) for buffer in pipeline.slots.buffers]
    for side in Side:
        if names := joined(printable(buffer.name) for buffer in buffers if buffer.multicast is side):
            row[f"Loads {names} for"] = bits(cta.sharers(side))
    for ring in rings_of(program):
        neighbours = cta.neighbours(ring.multicast)
        for barrier, ends in ring.barriers.items():
            for end in filter(ring.is_remote, ends):
                if end.signal is Signal.COMMIT:  # which only a pair's leader issues
                    mask = bits(cta.with_partners(neighbours)) if cta.is_leader else "-"
                    row[f"Commits {ring.name}.{barrier}"] = mask
                elif end.reach is Reach.NEIGHBOURS:
                    row[f"Arrives {ring.name}.{barrier}"] = bits(neighbours)
    return row

"""Each pipeline's counts and fences, and each CTA's masks."""

from __future__ import annotations

from collections.abc import Iterator

from bwgen.explain.document import Section, Table, counted
from bwgen.fuse.problem import Axis
from bwgen.ir.builder import Builder
from bwgen.ir.values import Int
from bwgen.kernel.peers import Peers
from bwgen.plan.cluster import Cluster
from bwgen.plan.memory import Box
from bwgen.plan.pipelines import End, Pipeline, Reach, Signal
from bwgen.plan.plan import RESPONSE_BYTES, Plan
from bwgen.plan.work import Source

CONTENTS = {
    "operands": "stages of operands",
    "pieces": "rewritten operands",
    "sums": "accumulators",
    "inputs": "slices of the epilogue's inputs",
    "work": "the next unit of work",
}
_ALONE = Cluster(1, 1, 1)


def pipelines(plan: Plan) -> Section:
    blocks: list[str | Table] = [
        "A pipeline is a ring of slots. Its producers wait on a slot's `empty` barrier and arrive on its "
        "`full` one; its consumers do the reverse. Every count and fence follows from who is at the two ends."
    ]
    for pipeline in plan.pipelines:
        rings = f", in each of {pipeline.rings} warps" if pipeline.rings > 1 else ""
        title = f"`{pipeline.name}`: {counted(pipeline.depth, 'slot')} for {CONTENTS[pipeline.name]}{rings}"
        rows = [row for barrier in pipeline.barriers for row in _arrivals(plan, pipeline, barrier)]
        blocks.append(Table(("Barrier", "Count", "From", "Arrivals", "Tells"), rows, title))
        if remarks := [*_bytes(plan, pipeline), *_fences(pipeline), *_ending(plan, pipeline)]:
            blocks.append(" ".join(remarks))
    return Section("Pipelines", blocks)


def _arrivals(plan: Plan, pipeline: Pipeline, barrier: str) -> Iterator[tuple[str, ...]]:
    """A row for each agent. The first has the barrier's count, which is their sum."""
    cluster, ends, count = plan.cluster, pipeline.barriers[barrier], pipeline.counter(barrier)
    total = str(count(cluster))
    if len(ends) > 1:
        total += " = " + " + ".join(str(end.arrivals(cluster)) for end in ends)
    if plan.fallback and count(plan.fallback) != count(cluster):
        total += f" ({count(plan.fallback)} in {plan.fallback})"
    for number, end in enumerate(ends):
        reach = end.reach if end.is_remote(cluster) else Reach.OWN
        heading = ("", "") if number else (f"`{barrier}`", total)
        yield *heading, f"`{end.step}`", arithmetic(end, cluster), reach.value


def arithmetic(end: End, cluster: Cluster) -> str:
    senders = end.arrivals(cluster) // end.arrivals(_ALONE)
    sender = "pair" if end.signal is Signal.COMMIT and cluster.cta_group == 2 else "CTA"
    own = {
        Signal.BYTES: "1 that expects the bytes",
        Signal.COMMIT: "1 `tcgen05.commit`",
        Signal.COPIES: f"{counted(end.warps, 'warp')} x 32 threads, as their copies land",
        Signal.WARP: f"{counted(end.warps, 'warp')} x 1 lane",
    }[end.signal]
    return f"{senders} {sender}s x {own}" if senders > 1 else own


def expected_bytes(plan: Plan, pipeline: Pipeline) -> tuple[int, dict[str, int]]:
    """How many CTAs count their bytes on one full barrier, and what each counts when every stream is due."""
    end = next((end for end in pipeline.producers if end.signal is Signal.BYTES), None)
    if end is None:
        return 0, {}
    shares = {
        "operands": {s.name: s.bytes for s in plan.operands.streams if isinstance(s.transport, Box)},
        "inputs": {staged.name: staged.tile.bytes for staged in plan.epilogue.inputs},
        "work": {"the response": RESPONSE_BYTES if plan.work.source is Source.LAUNCH_CONTROL else 4},
    }
    return plan.cluster.cta_group if end.reach is Reach.LEADER else 1, shares[pipeline.name]


def _bytes(plan: Plan, pipeline: Pipeline) -> Iterator[str]:
    ctas, shares = expected_bytes(plan, pipeline)
    if not shares:
        return
    terms = " + ".join(f"{size:,} of {name}" for name, size in shares.items())
    terms = f"{ctas} CTAs x ({terms})" if ctas > 1 else terms
    yield f"`full` expects {ctas * sum(shares.values()):,} bytes" + (
        f" = {terms}." if len(shares) * ctas > 1 else "."
    )
    for stream in plan.operands.streams:
        if stream.name in shares and stream.cadence > 1:
            yield f"`{stream.name}` counts only once in {stream.cadence} stages."


def _fences(pipeline: Pipeline) -> Iterator[str]:
    ends = [end for ends in pipeline.barriers.values() for end in ends]
    ends += [end for end in pipeline.consumers if end not in ends]
    if proxied := [f"`{end.step}`" for end in ends if pipeline.fences_proxy(end)]:
        yield (
            f"`fence.proxy.async` ends the turn of {', '.join(proxied)}: "
            "TMA and the tensor cores see shared memory through another proxy than threads do."
        )
    for end in filter(pipeline.fences_tmem, ends):
        before = "" if end.signal is Signal.COMMIT else " and before it arrives"
        yield f"`{end.step}` has a `tcgen05.fence` after it waits{before}."


def _ending(plan: Plan, pipeline: Pipeline) -> Iterator[str]:
    if pipeline.rings > 1:
        yield "A warp is both ends of its own ring, so it needs no `empty` barrier."
    if pipeline.relay:
        yield "The MMAs wait on `ready`, to which `relay` passes each full stage."
    if pipeline.throttle:
        yield f"A unit is asked for only when `{pipeline.throttle.step}` starts on the one before it."
    if pipeline.drains(plan.cluster):
        yield f"`{pipeline.producers[0].step}` exits only when every slot is back, so no release comes late."


class _Seated(Builder):
    """A builder that knows which CTA it is in, so that the kernel's own arithmetic folds to numbers."""

    def __init__(self, cluster: Cluster, rank: int) -> None:
        super().__init__()
        y, x = divmod(rank, cluster.x)
        self._place = {"cluster_ctaid.x": x, "cluster_ctaid.y": y, "cluster_ctarank": rank}

    def special(self, name: str) -> int:  # type: ignore[override]
        return self._place[name]


def masks(plan: Plan) -> Section | None:
    if plan.cluster.size == 1:
        return None
    blocks: list[str | Table] = [
        "Bit r of a mask is the CTA of rank r. A CTA loads its slice of an operand for all who need those "
        "rows, so it refills a stage only when they have all released it."
    ]
    for name, cluster in (("Cluster", plan.cluster), ("Fallback cluster", plan.fallback)):
        if cluster:
            seats = [_seat(plan, cluster, rank) for rank in range(cluster.size)]
            blocks.append(
                Table(list(seats[0]), [list(seat.values()) for seat in seats], f"{name} of {cluster}")
            )
    return Section("Masks", blocks)


def _seat(plan: Plan, cluster: Cluster, rank: int) -> dict[str, str | int]:
    peers = Peers(_Seated(cluster, rank), cluster, None)

    def bits(mask: Int) -> str:
        return f"`0b{mask:0{cluster.size}b}`"

    row: dict[str, str | int] = {"Rank": rank, "Place": f"{peers.x}, {peers.y}"}
    for side, operand in ((Axis.M, "A"), (Axis.N, "B")):
        transports = [stream.transport for stream in plan.operands.streams if stream.side is side]
        if any(isinstance(box, Box) and box.multicast for box in transports):
            row[f"Loads {operand} for"] = bits(peers.sharers(side))
    for pipeline in plan.pipelines:
        for barrier, ends in pipeline.barriers.items():
            for end in (end for end in ends if end.is_remote(plan.cluster)):
                if end.signal is Signal.COMMIT:  # which only a pair's leader issues
                    leaders = peers.neighbours() if end.reach is Reach.NEIGHBOURS else 1 << rank
                    mask = bits(peers.with_partners(leaders)) if peers.is_leader else "-"
                    row[f"Commits {pipeline.name}.{barrier}"] = mask
                elif end.reach is Reach.NEIGHBOURS:
                    row[f"Arrives {pipeline.name}.{barrier}"] = bits(peers.neighbours())
    return row

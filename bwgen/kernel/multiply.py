"""What the two tensor cores share: the rings that feed them, and the order of a stage's instructions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from bwgen.ir.values import Int, Reg
from bwgen.kernel.context import Kernel
from bwgen.kernel.ring import Ring
from bwgen.kernel.shared import Descriptors, descriptor_start, unswizzled_offset
from bwgen.plan.operands import Feed, Place
from bwgen.plan.roles import Step


@dataclass(frozen=True, slots=True)
class Issue:
    step: int  # along K, within the stage
    a_piece: int
    b_piece: int
    opens: bool  # its run
    rescale: int


def runs(k: Kernel) -> Iterator[list[Issue]]:
    """Within a run, bands are the outer loop, so that the small products meet before the large ones come."""
    method, steps = k.plan.method, k.geometry.steps
    length = k.geometry.run_steps or steps
    for first in range(0, steps, length):
        issues: list[Issue] = []
        for band in method.bands:
            terms = [(step, *pieces) for step in range(first, first + length) for pieces in band]
            rescale = method.gain if issues else 0
            issues += [
                Issue(*term, not issues and n == 0, 0 if n else rescale) for n, term in enumerate(terms)
            ]
        yield issues


class Supply:
    """The rings from which a role takes operands: the stages, the transformed pieces, or both."""

    def __init__(self, k: Kernel, step: Step) -> None:
        self.k = k
        names = [p.name for p in k.plan.pipelines if p.name in ("operands", "pieces") and p.is_read_by(step)]
        self.rings = {name: Ring.consumer(k, name, step) for name in names}
        self._descriptors = {f: Descriptors.of_tile(k, f.stream.name, f.tile) for f in k.plan.operands.feeds}

    def acquire(self) -> dict[str, Int]:
        return {name: ring.acquire() for name, ring in self.rings.items()}

    def release(self, slots: dict[str, Int]) -> None:
        for name, ring in self.rings.items():
            ring.release(slots[name])

    def start(self, slots: dict[str, Int], ring: str) -> Reg:
        operands = self.k.plan.operands
        return descriptor_start(
            self.k, ring, slots[ring], operands.piece_bytes if ring == "pieces" else operands.stage_bytes
        )

    def descriptor(
        self, slots: dict[str, Int], feed: Feed, piece: int, step: int, row: int = 0, shift: Int = 0
    ) -> Reg:
        """Of one instruction's share of a feed in shared memory, `shift` more units of 16 bytes on."""
        pieces = feed.place is Place.PIECES
        start = self.start(slots, "pieces" if pieces else "operands") + shift
        column = step * feed.tile.columns // self.k.geometry.steps
        offset = feed.offsets[piece] if pieces else feed.stream.offset
        return self._descriptors[feed].at(start, offset + unswizzled_offset(feed.tile, row, column))

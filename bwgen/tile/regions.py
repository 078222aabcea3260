"""How shared memory and tensor memory are shared out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from bwgen.isa.targets import SHARED_BYTES, TMEM_COLUMNS
from bwgen.tile.origin import Origin, caller, misuse


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def power_dividing(number: int, most: int) -> int:
    """The largest power of two, up to `most`, that divides the number."""
    return (number | most) & -(number | most)


class Space(Enum):
    SHARED = ("smem-overflow", "bytes of shared memory", "a CTA", SHARED_BYTES)
    TMEM = ("tmem-overflow", "columns of tensor memory", "an SM", TMEM_COLUMNS)

    def __init__(self, code: str, unit: str, owner: str, capacity: int) -> None:
        self.code, self.unit, self.owner, self.capacity = code, unit, owner, capacity

    def shortage(self, needed: int) -> str:
        return f"needs {needed:,} {self.unit}, and {self.owner} has {self.capacity:,}"


@dataclass(eq=False)
class Region:
    """Slots of one size, in bytes or in columns."""

    name: str
    space: Space
    pitch: int
    slots: int = 1
    alignment: int = 1
    parts: tuple[tuple[str, int, int], ...] = ()  # of a slot: each one's name, offset and size
    start: int = 0  # once it is laid out
    origin: Origin = field(default_factory=caller)

    @staticmethod
    def of(name: str, space: Space, parts: Iterable[tuple[str, int, int]], slots: int) -> Region:
        """Each slot holds the parts, given by name, size and alignment, end to end."""
        laid, end, strictest = [], 0, 1
        for part, size, alignment in parts:
            laid.append((part, start := round_up(end, alignment), size))
            end, strictest = start + size, max(strictest, alignment)
        return Region(name, space, round_up(end, strictest), slots, strictest, tuple(laid))

    @property
    def size(self) -> int:
        return self.pitch * self.slots

    @property
    def end(self) -> int:
        return self.start + self.size


def lay_out(regions: Iterable[Region], space: Space) -> list[Region]:
    """The most strictly aligned come first, which leaves no gaps."""
    ordered, end = sorted((r for r in regions if r.space is space), key=lambda r: -r.alignment), 0
    for region in ordered:
        region.start, end = end, end + region.size
    return ordered


def check_fit(regions: list[Region]) -> None:
    if regions and regions[-1].end > (space := regions[0].space).capacity:
        largest = sorted(regions, key=lambda region: -region.size)[:3]
        raise misuse(
            space.code,
            f"this kernel {space.shortage(regions[-1].end)}",
            cause=", ".join(f"`{region.name}` takes {region.slots} x {region.pitch:,}" for region in largest),
            fix="use fewer stages, or smaller tiles",
            at=largest[0].origin,
        )

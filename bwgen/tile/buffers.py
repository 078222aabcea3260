"""Buffers in shared and tensor memory: declared by their layouts, and placed by this layer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, overload

from bwgen.ir.values import Int
from bwgen.tile.blocks import BlockLayout, BlockTile
from bwgen.tile.cluster import Side
from bwgen.tile.origin import check_kind, misuse
from bwgen.tile.places import Lease, Place
from bwgen.tile.program import declaring
from bwgen.tile.regions import Region, Space
from bwgen.tile.shared import SharedTile
from bwgen.tile.shared_layouts import SharedLayout
from bwgen.tile.tmem import TmemLayout, TmemTile

L = TypeVar("L", SharedLayout, TmemLayout, BlockLayout)


@dataclass(frozen=True)
class Buffer(Generic[L]):
    """With `multicast`, the CTAs of a cluster that share that side of the result load it together."""

    name: str
    layout: L
    multicast: Side | None = None

    def __post_init__(self) -> None:
        fix = "give a `SharedLayout`, as from `x.shared_layout(rows, columns)`, or a `TmemLayout`"
        check_kind("a buffer's layout", self.layout, SharedLayout | TmemLayout | BlockLayout, fix)
        check_kind("`multicast`", self.multicast, Side | None, "give `tile.ROWS` or `tile.COLUMNS`")

    @property
    def space(self) -> Space:
        layout: object = self.layout
        in_tmem = layout.in_tmem if isinstance(layout, BlockLayout) else isinstance(layout, TmemLayout)
        return Space.TMEM if in_tmem else Space.SHARED


class Slots:
    """Copies of some buffers, which lie in one region of each memory."""

    def __init__(
        self, name: str, buffers: Sequence[Buffer[Any]], count: int, over: Slots | None = None
    ) -> None:
        if not buffers or not all(isinstance(buffer, Buffer) for buffer in buffers):
            raise misuse("bad-value", f"`{name}` takes one `tile.Buffer` or more")
        if len({buffer.name for buffer in buffers}) < len(buffers):
            raise misuse("bad-value", f"two buffers of `{name}` have the same name")
        self.buffers = tuple(buffers)
        self.regions: dict[Space, Region] = {}
        self.offsets: dict[str, int] = {}
        for space in dict.fromkeys(buffer.space for buffer in buffers):
            parts = [(b.name, b.layout.size, b.layout.alignment) for b in buffers if b.space is space]
            region = Region.of(name, space, parts, count)
            self.regions[space] = over.holding(region) if over else declaring().reserve(region)
            self.offsets |= {part: offset for part, offset, _ in region.parts}

    def holding(self, other: Region) -> Region:
        """Its own region, in which the other must fit."""
        own = self.regions.get(other.space)
        if not (
            own and own.slots == other.slots and own.pitch >= other.pitch and own.alignment >= other.alignment
        ):
            raise misuse("bad-alias", f"`{other.name}` does not fit in the slots that it lies over")
        return own


class Slot:
    """One copy. It unpacks into a tile for each buffer, and a buffer looks its own up."""

    def __init__(self, slots: Slots, index: Int = 0, lease: Lease | None = None) -> None:
        self._slots, self.index, self._lease = slots, index, lease

    @overload
    def __getitem__(self, buffer: Buffer[SharedLayout]) -> SharedTile: ...
    @overload
    def __getitem__(self, buffer: Buffer[TmemLayout]) -> TmemTile: ...
    @overload
    def __getitem__(self, buffer: Buffer[BlockLayout]) -> BlockTile: ...
    def __getitem__(self, buffer: Buffer[Any]) -> SharedTile | TmemTile | BlockTile:
        slots, layout = self._slots, getattr(buffer, "layout", None)
        if buffer not in slots.buffers:
            raise misuse(
                "bad-value", f"this slot holds {', '.join(b.name for b in slots.buffers)}, and not that"
            )
        region, offset = slots.regions[buffer.space], slots.offsets[buffer.name]
        place = Place(buffer.name, region, self.index, offset, self._lease, buffer.multicast)
        if isinstance(layout, BlockLayout):
            return BlockTile(layout, place)
        return (
            SharedTile.at(layout, place)
            if isinstance(layout, SharedLayout)
            else TmemTile.at(buffer.layout, place)
        )

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, self._slots.buffers)

    def __contains__(self, buffer: Buffer[Any]) -> bool:
        return buffer in self._slots.buffers

    def release(self) -> None:
        """Passes a pipeline's slot on, ahead of the end of its `with`."""
        if self._lease is None:
            raise misuse("invalid-operation", "only a slot of a pipeline can be released")
        self._lease.release()


def allocate(name: str, *buffers: Buffer[Any]) -> Slot:
    """Buffers that no pipeline guards. Roles that share them meet at a `tile.Barrier`."""
    return Slot(Slots(name, buffers, 1))

"""Where a tile lies on the chip, and who may touch it just now."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Flag, auto

from bwgen.ir import ops
from bwgen.ir.values import Int, Reg, Scope
from bwgen.tile.cluster import Side
from bwgen.tile.origin import misuse
from bwgen.tile.regions import Region
from bwgen.tile.trace import trace


class Access(Flag):
    """How a role reaches the slots of a pipeline."""

    TMA = auto()
    CP_ASYNC = auto()
    THREADS = auto()
    MMA = auto()  # the tensor cores, with their copies into tensor memory


@dataclass(eq=False)
class Lease:
    """A role's hold on one slot of a pipeline."""

    pipeline: str
    allowed: Access
    scope: Scope  # in which it was taken
    fills: bool
    give_back: Callable[[], None]
    barrier: Callable[
        [], tuple[Reg, ops.CtaGroup]
    ]  # on which TMA counts its bytes, and that copy's CTA group
    warps: int  # that hold it together
    open: bool = True
    loaded: dict[str, int] = field(default_factory=dict)  # the bytes that TMA brings into each buffer
    bytes: int = 0
    missing: Int = 0  # of those, past an edge
    more_bytes: Reg | None = None  # from loads that are in a branch or a loop
    is_storing: bool = False  # to tensor memory
    is_held: Reg | None = None  # if it has been released on some paths only

    def check(self, access: Access) -> None:
        if not self.open:
            raise misuse(
                "slot-released",
                f"this tile is in a slot of `{self.pipeline}` that has been passed on",
                cause="the other end of the pipeline may be using it",
                fix="use it inside its `with`, or load it into registers there",
            )
        if access not in self.allowed:
            end = "producers" if self.fills else "consumers"
            raise misuse(
                "undeclared-access",
                f"`{trace().role.name}` is not declared to reach `{self.pipeline}` by {access.name}",
                cause="the barriers' counts and fences follow from how each end reaches a slot",
                fix=f"add `tile.{access.name}` for it in `{end}`",
            )

    def expect(self, name: str, size: int, missing: Int = 0) -> None:
        """Each warp brings an equal share, and expects that."""
        b, self.loaded[name] = trace().b, self.loaded.get(name, 0) + size
        size //= self.warps
        if b.scope is self.scope:
            self.bytes, self.missing = self.bytes + size, self.missing + missing
            return
        if self.more_bytes is None:
            with b.outside(self.scope):
                self.more_bytes = b.variable("more_bytes", 0)
        b.update(self.more_bytes, "add.s32", self.more_bytes, size - missing)

    def finish_stores(self) -> None:
        if self.is_storing:
            trace().b.emit(ops.WaitTmem("st"))
            self.is_storing = trace().b.scope is not self.scope

    def release(self, surely: bool = False) -> None:
        """Ahead of the end of its `with`. `surely` says that every path comes here once."""
        b = trace().b
        self.check(Access(0))
        self.give_back()
        self.open = False
        if not surely and b.scope is not self.scope:
            with b.outside(self.scope):
                self.is_held = b.variable(f"holds_{self.pipeline}", True)
            self.is_held.set(False)


@dataclass(frozen=True, eq=False)
class Place:
    name: str
    region: Region
    slot: Int = 0
    offset: int = 0  # within the slot
    lease: Lease | None = None
    multicast: Side | None = None

    @property
    def address(self) -> Reg:
        return trace().address(self.region) + self.slot * self.region.pitch + self.offset

    @property
    def descriptor_start(self) -> Reg:
        """Of the slot."""
        return trace().descriptor_start(self.region) + self.slot * (self.region.pitch // 16)

    def touch(self, access: Access) -> None:
        if self.lease:
            self.lease.check(access)

    def aliased(self, size: int, offset: int, alignment: int) -> Place:
        start = self.offset + offset
        if offset < 0 or start + size > self.region.pitch or start % alignment:
            raise misuse(
                "bad-alias",
                f"{size:,} from {start:,} on, aligned to {alignment}, is not in `{self.region.name}`",
                cause=f"a slot has {self.region.pitch:,} {self.region.space.unit}",
            )
        return replace(self, offset=start)

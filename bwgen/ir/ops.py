"""The operations. Each is spelt by the macro of its name in the template of its `family`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, dataclass_transform

from bwgen.ir.values import Address, Condition, Int, Reg, Value
from bwgen.isa.bits import Entry

Space = Literal["global", "shared"]


@dataclass_transform(frozen_default=True)
class Op:
    """An operation's fields are its operands, but for `results`, which it writes."""

    family: ClassVar[str]
    pure: ClassVar[bool] = False  # it may go if nothing reads its results

    def __init_subclass__(cls, family: str, pure: bool = False) -> None:
        cls.family, cls.pure = family, pure
        dataclass(frozen=True, eq=False, repr=False)(cls)

    @property
    def writes(self) -> tuple[Reg, ...]:
        return getattr(self, "results", ())

    @property
    def reads(self) -> Iterator[Reg]:
        pending = [value for name, value in vars(self).items() if name != "results"]
        for value in pending:
            if isinstance(value, Reg):
                yield value
            elif isinstance(value, Address):
                yield value.base
            elif isinstance(value, tuple):
                pending += value


# Control flow. A `body` is a list, so that it is no operand.


class When(Op, family="control"):
    label: str
    condition: Reg
    body: list[Op]


class Loop(Op, family="control"):
    """Runs `body`, and again unless it has made `until` true."""

    label: str
    body: list[Op]
    until: Condition
    unroll: bool


class Leave(Op, family="control"):
    """Jumps to the end of the loop or block called `label`."""

    label: str
    condition: Condition


class Block(Op, family="control"):
    label: str
    body: list[Op]


class Heading(Op, family="control"):
    title: str


class Comment(Op, family="control"):
    text: str


# Registers and memory


class Compute(Op, family="thread", pure=True):
    """Register arithmetic. A tuple is a vector operand, and a string a special register."""

    opcode: str
    results: tuple[Reg, ...]
    operands: tuple[Value | str | tuple[Value, ...], ...]


class Descriptor(Op, family="descriptors", pure=True):
    results: tuple[Reg]
    title: str
    bits: int
    entries: tuple[Entry, ...]


class Load(Op, family="thread", pure=True):
    """Gives zeros where `guard` is false."""

    results: tuple[Reg, ...]
    space: Space
    address: Address
    bits: int  # of each result
    guard: Condition = True
    cache: str = ""


class Store(Op, family="thread"):
    space: Space
    address: Address
    values: tuple[Value, ...]
    bits: int
    guard: Condition = True
    cache: str = ""


class LoadMatrices(Op, family="thread", pure=True):
    results: tuple[Reg, ...]
    address: Address
    transposed: bool


class StoreMatrices(Op, family="thread"):
    address: Address
    values: tuple[Reg, ...]
    transposed: bool


class CountUp(Op, family="thread"):
    """Atomically adds one to a counter in global memory, which goes from `last` back to zero."""

    results: tuple[Reg]
    address: Address
    last: Int
    order: Literal["relaxed", "acq_rel"]


class Shuffle(Op, family="thread", pure=True):
    results: tuple[Reg]
    mode: Literal["idx", "up", "bfly"]
    value: Value
    lane: Int


class Ballot(Op, family="thread", pure=True):
    results: tuple[Reg]
    condition: Reg


# Synchronisation


class Elect(Op, family="sync"):
    results: tuple[Reg]


class SyncWarp(Op, family="sync"):
    pass


class SyncThreads(Op, family="sync"):
    barrier: Int
    threads: int
    action: Literal["sync", "arrive"] = "sync"


class SyncCluster(Op, family="sync"):
    order: Literal["release", "relaxed"]


class FenceProxy(Op, family="sync"):
    """Orders this thread's own accesses to shared memory with those of TMA and the tensor cores."""


class GridDependency(Op, family="sync"):
    action: Literal["wait", "launch_dependents"]


class SetRegisters(Op, family="sync"):
    action: Literal["inc", "dec"]
    count: int


class InitBarrier(Op, family="mbarrier"):
    barrier: Address
    count: Int


class InvalidateBarrier(Op, family="mbarrier"):
    barrier: Address


class FenceBarrierInit(Op, family="mbarrier"):
    pass


class Arrive(Op, family="mbarrier"):
    barrier: Address
    remote: bool = False
    expect: Int | None = None  # bytes
    guard: Condition = True


class TryWait(Op, family="mbarrier"):
    results: tuple[Reg]
    barrier: Address
    parity: Int


class CancelCluster(Op, family="mbarrier"):
    response: Address
    barrier: Address


class ReadResponse(Op, family="mbarrier"):
    """Gives the response, whether it cancelled a cluster, and that cluster's first CTA."""

    results: tuple[Reg, Reg, Reg, Reg]
    response: Address


# Asynchronous copies


class PrefetchMap(Op, family="copy"):
    map: Reg


class LoadBox(Op, family="copy"):
    destination: Address
    map: Reg
    coordinates: tuple[Int, ...]
    barrier: Address
    multicast: Reg | None = None
    cta_group: int = 1
    policy: Reg | None = None


class StoreBox(Op, family="copy"):
    map: Reg
    coordinates: tuple[Int, ...]
    source: Address


class CommitBoxes(Op, family="copy"):
    pass


class WaitBoxes(Op, family="copy"):
    """Waits until at most `pending` groups of stores have yet to read shared memory."""

    pending: int


class CopyAsync(Op, family="copy"):
    """Copies `valid` bytes and fills the rest of `size` with zeros."""

    destination: Address
    source: Address
    size: int
    valid: Int


class ArriveAfterCopies(Op, family="copy"):
    barrier: Address


class SendWord(Op, family="copy"):
    """Stores in any CTA of the cluster, and counts four bytes on a barrier there."""

    destination: Address
    value: Reg
    barrier: Address


# Hopper's tensor cores


class Wgmma(Op, family="wgmma"):
    sums: tuple[Reg, ...]
    shape: str
    types: tuple[str, str, str]
    a: Reg | tuple[Reg, ...]
    b: Reg
    accumulate: Condition
    immediates: tuple[int, ...]  # the signs of A and B, then their transposes, where the types have them


class WgmmaFence(Op, family="wgmma"):
    pass


class WgmmaCommit(Op, family="wgmma"):
    pass


class WgmmaWait(Op, family="wgmma"):
    pending: int


# Blackwell's tensor cores


class Allocate(Op, family="tcgen05"):
    slot: Address
    columns: int
    cta_group: int


class Deallocate(Op, family="tcgen05"):
    address: Reg
    columns: int
    cta_group: int


class Mma(Op, family="tcgen05"):
    cta_group: int
    kind: str
    sums: Address
    a: Reg | Address
    b: Reg
    instruction: Reg
    accumulate: Condition
    metadata: Address | None = None
    scales: tuple[Address, ...] = ()
    block: int = 0  # elements to a scale
    rescale: int = 0  # the old sums are multiplied by 2 ** -rescale


class Commit(Op, family="tcgen05"):
    """Arrives on `barrier` once this thread's earlier MMAs and copies complete."""

    barrier: Address
    cta_group: int
    multicast: Reg | None = None  # a mask of the cluster's CTAs; None signals one barrier


class CopyToTmem(Op, family="tcgen05"):
    destination: Address
    source: Reg
    shape: str
    cta_group: int


class LoadTmem(Op, family="tcgen05"):
    results: tuple[Reg, ...]
    address: Address
    shape: str


class StoreTmem(Op, family="tcgen05"):
    address: Address
    values: tuple[Reg, ...]
    shape: str


class WaitTmem(Op, family="tcgen05"):
    access: Literal["ld", "st"]


class FenceTmem(Op, family="tcgen05"):
    side: Literal["before", "after"]

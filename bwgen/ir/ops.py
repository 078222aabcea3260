"""The operations. Each is spelt by the macro of its name in the template of its `family`."""

from __future__ import annotations

from dataclasses import FrozenInstanceError
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, Literal, dataclass_transform

from bwgen.ir.values import Address, Reg, Type
from bwgen.ir.verifier import check_fields, check_instruction, require
from bwgen.isa.bits import Entry
from bwgen.isa.descriptors import INSTRUCTION_DESCRIPTORS
from bwgen.isa.formats import Format
from bwgen.isa.mma import BLOCK_SCALES, KINDS, legal_n
from bwgen.isa.targets import MOST_THREADS, NAMED_BARRIERS, SM_90A

Space = Literal["global", "shared"]
Cache = Literal["", ".cg", ".cs", ".relaxed.gpu"]
CtaGroup = Literal[1, 2]
TmemShape = Literal["32x32b", "16x128b", "16x256b"]
Word = Annotated[Reg, Type.I32, Type.F32]
Integer = Annotated[Reg, Type.I32]
Wide = Annotated[Reg, Type.I64]
Mask = Annotated[Reg, Type.B16]
Predicate = Annotated[Reg, Type.PRED]
Int = Integer | int
Value = Word | int | float
Condition = Predicate | bool
OnChip = Annotated[Address, Type.I32]  # in shared or tensor memory
Global = Annotated[Address, Type.I64]

TMEM_SHAPES = {"32x32b": 1, "16x128b": 2, "16x256b": 4}  # the registers of one repeat


@dataclass_transform(frozen_default=True)
class Op:
    """An operation's fields are its operands, but for `results`, which it writes.

    It is a frozen dataclass in all but name: making fifty real ones would slow the start of every process.
    """

    family: ClassVar[str]
    pure: ClassVar[bool] = False  # it may go if nothing reads its results
    reads: ClassVar[list[Reg]]
    _defaults: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, family: str, pure: bool = False) -> None:
        cls.family, cls.pure = family, pure
        cls._defaults = {name: getattr(cls, name, ...) for name in get_annotations(cls)}

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(name)

    def __init__(self, *values: Any, **named: Any) -> None:
        fields = vars(self)
        fields.update(self._defaults, **named)
        fields.update(zip(self._defaults, values, strict=False))
        if not len(values) <= len(fields) == len(self._defaults):
            require(False, f"{type(self).__name__} has the fields {', '.join(self._defaults)}")
        reads, pending = [], [value for name, value in fields.items() if name != "results"]
        for value in pending:
            if (kind := type(value)) is Reg:
                reads.append(value)
            elif kind is Address:
                reads.append(value.base)
            elif kind is tuple:
                pending += value
        if not isinstance(self, Compute):  # whose opcode says more, and sooner
            check_fields(self)
        self.verify()
        fields["reads"] = reads

    def verify(self) -> None:
        """What the annotations cannot say."""

    @property
    def writes(self) -> tuple[Reg, ...]:
        return getattr(self, "results", ())


def _check_access(space: Space, address: Address, words: int, bits: int) -> None:
    wanted = Type.I64 if space == "global" else Type.I32
    require(address.base.type is wanted, f"an address in {space} memory is an {wanted}")
    require(words == 1 or (words in (2, 4) and bits == 32), "a thread moves 1, 2, 4, 8 or 16 bytes at once")


def _check_coordinates(coordinates: tuple[Int, ...]) -> None:
    require(1 <= len(coordinates) <= 5, "a tensor map has from 1 to 5 axes")


def _check_tmem_access(shape: str, registers: int) -> None:
    repeats, rest = divmod(registers, TMEM_SHAPES[shape])
    require(not rest and repeats.bit_count() == 1 and registers <= 128, f"{shape} cannot move {registers}")


def _check_columns(columns: int) -> None:
    require(columns in (32, 64, 128, 256, 512), f"tensor memory cannot be had in {columns} columns")


# Control flow. A `body` is a list, so that it is no operand.


class When(Op, family="control"):
    label: str
    condition: Predicate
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
    operands: tuple[Reg | float | str | tuple[Reg | float, ...], ...]

    def verify(self) -> None:
        check_instruction(self.opcode, self.results, self.operands)


class Descriptor(Op, family="descriptors", pure=True):
    results: tuple[Integer | Wide]
    title: str
    bits: Literal[32, 64]
    entries: tuple[Entry, ...]


class Load(Op, family="thread", pure=True):
    """Gives zeros where `guard` is false."""

    results: tuple[Word, ...]
    space: Space
    address: Address
    bits: Literal[8, 16, 32]  # of each result
    guard: Condition = True
    cache: Cache = ""

    def verify(self) -> None:
        _check_access(self.space, self.address, len(self.results), self.bits)


class Store(Op, family="thread"):
    space: Space
    address: Address
    values: tuple[Value, ...]
    bits: Literal[8, 16, 32]
    guard: Condition = True
    cache: Cache = ""

    def verify(self) -> None:
        _check_access(self.space, self.address, len(self.values), self.bits)


class AddTo(Op, family="thread"):
    """Atomically adds to words of global memory, each on its own, or to half of one."""

    address: Global
    values: tuple[Word | Mask, ...]
    type: Literal["f32", "s32", "noftz.f16", "noftz.bf16", "noftz.f16x2", "noftz.bf16x2"]
    guard: Condition = True

    def verify(self) -> None:
        counts = (1, 2, 4) if self.type == "f32" else (1,)
        require(len(self.values) in counts, f"a thread cannot add {len(self.values)} of {self.type} at once")


class LoadMatrices(Op, family="thread", pure=True):
    results: tuple[Word, ...]
    address: OnChip
    transposed: bool

    def verify(self) -> None:
        require(len(self.results) in (1, 2, 4), "ldmatrix moves 1, 2 or 4 matrices")


class StoreMatrices(Op, family="thread"):
    address: OnChip
    values: tuple[Word, ...]
    transposed: bool

    def verify(self) -> None:
        require(len(self.values) in (1, 2, 4), "stmatrix moves 1, 2 or 4 matrices")


class CountUp(Op, family="thread"):
    """Atomically adds one to a counter in global memory, which goes from `last` back to zero."""

    results: tuple[Integer]
    address: Global
    last: Int
    order: Literal["relaxed", "acq_rel"]


class Shuffle(Op, family="thread", pure=True):
    results: tuple[Word]
    mode: Literal["idx", "up", "bfly"]
    value: Value
    lane: Int


class ReduceLanes(Op, family="thread", pure=True):
    results: tuple[Integer]
    function: Literal["min", "max"]
    value: Integer


class Ballot(Op, family="thread", pure=True):
    results: tuple[Integer]
    condition: Predicate


# Synchronisation


class Elect(Op, family="sync"):
    results: tuple[Predicate]


class SyncWarp(Op, family="sync"):
    pass


class SyncThreads(Op, family="sync"):
    barrier: Int
    threads: int
    action: Literal["sync", "arrive"] = "sync"

    def verify(self) -> None:
        require(isinstance(self.barrier, Reg) or 0 <= self.barrier < NAMED_BARRIERS, "no such named barrier")
        require(0 < self.threads <= MOST_THREADS and self.threads % 32 == 0, "a barrier counts whole warps")


class SyncCluster(Op, family="sync"):
    order: Literal["release", "relaxed"]


class FenceProxy(Op, family="sync"):
    """Orders this thread's own accesses to shared memory with those of TMA and the tensor cores."""


class GridDependency(Op, family="sync"):
    action: Literal["wait", "launch_dependents"]


class SetRegisters(Op, family="sync"):
    action: Literal["inc", "dec"]
    count: int

    def verify(self) -> None:
        require(self.count in range(24, 257, 8), f"a thread cannot have {self.count} registers")


class InitBarrier(Op, family="mbarrier"):
    barrier: OnChip
    count: Int

    def verify(self) -> None:
        require(isinstance(self.count, Reg) or 0 < self.count < 1 << 20, f"no barrier counts to {self.count}")


class InvalidateBarrier(Op, family="mbarrier"):
    barrier: OnChip


class FenceBarrierInit(Op, family="mbarrier"):
    pass


class Arrive(Op, family="mbarrier"):
    barrier: OnChip
    remote: bool = False
    expect: Int | None = None  # bytes
    guard: Condition = True


class TryWait(Op, family="mbarrier"):
    results: tuple[Predicate]
    barrier: OnChip
    parity: Int


class CancelCluster(Op, family="mbarrier"):
    response: OnChip
    barrier: OnChip


class ReadResponse(Op, family="mbarrier"):
    """Gives the response, whether it cancelled a cluster, and that cluster's first CTA."""

    results: tuple[Annotated[Reg, Type.B128], Predicate, Integer, Integer]
    response: OnChip


# Asynchronous copies


class PrefetchMap(Op, family="copy"):
    map: Wide


class PrefetchBox(Op, family="copy"):
    map: Wide
    coordinates: tuple[Int, ...]

    def verify(self) -> None:
        _check_coordinates(self.coordinates)


class LoadBox(Op, family="copy"):
    destination: OnChip
    map: Wide
    coordinates: tuple[Int, ...]
    barrier: OnChip
    multicast: Mask | None = None
    cta_group: CtaGroup = 1
    policy: Wide | None = None
    gathers: bool = False  # the coordinates are then a column and four rows

    def verify(self) -> None:
        _check_coordinates(self.coordinates)
        require(not self.gathers or len(self.coordinates) == 5, "a gather takes a column and four rows")


class StoreBox(Op, family="copy"):
    map: Wide
    coordinates: tuple[Int, ...]
    source: OnChip
    adds: bool = False

    def verify(self) -> None:
        _check_coordinates(self.coordinates)


class CommitBoxes(Op, family="copy"):
    pass


class WaitBoxes(Op, family="copy"):
    """Waits until at most `pending` groups of stores have yet to read shared memory."""

    pending: int


class CopyAsync(Op, family="copy"):
    """Copies `valid` bytes and fills the rest of `size` with zeros. A predicate says whether to copy none."""

    destination: OnChip
    source: Global
    size: Literal[4, 8, 16]
    valid: Int | Predicate


class WaitCopies(Op, family="copy"):
    """For all of this thread's `CopyAsync`."""


class ArriveAfterCopies(Op, family="copy"):
    barrier: OnChip


class SendWord(Op, family="copy"):
    """Stores in any CTA of the cluster, and counts four bytes on a barrier there."""

    destination: OnChip
    value: Word
    barrier: OnChip


# Hopper's tensor cores


class Wgmma(Op, family="wgmma"):
    accumulator: tuple[Word, ...]
    formats: tuple[Format, Format, Format]  # of the accumulator, A and B
    n: int
    k: int
    a: Wide | tuple[Word, Word, Word, Word]
    b: Wide
    accumulate: Condition
    immediates: tuple[int, ...]  # the signs of A and B, then their transposes, where the types have them

    def verify(self) -> None:
        total, a, b = self.formats
        kinds = [kind for kind in KINDS if kind.name in SM_90A.kinds and kind.multiplies(a, b, total)]
        require(kinds, f"wgmma cannot multiply {a} by {b} into {total}")
        require(self.k == kinds[0].k and self.n in legal_n(kinds[0]), f"no wgmma is {self.n} by {self.k}")
        wanted = self.n * total.bits // 64
        require(len(self.accumulator) == wanted, f"this wgmma has {wanted} registers of accumulator")


class WgmmaFence(Op, family="wgmma"):
    pass


class WgmmaCommit(Op, family="wgmma"):
    pass


class WgmmaWait(Op, family="wgmma"):
    pending: int


# Blackwell's tensor cores


class Allocate(Op, family="tcgen05"):
    slot: OnChip
    columns: int
    cta_group: CtaGroup

    def verify(self) -> None:
        _check_columns(self.columns)


class Deallocate(Op, family="tcgen05"):
    address: Integer
    columns: int
    cta_group: CtaGroup

    def verify(self) -> None:
        _check_columns(self.columns)


class Mma(Op, family="tcgen05"):
    cta_group: CtaGroup
    kind: str
    accumulator: OnChip
    a: Wide | OnChip
    b: Wide
    instruction: Integer
    accumulate: Predicate
    metadata: OnChip | None = None
    scales: tuple[OnChip, ...] = ()
    block: int = 0  # elements to a scale
    rescale: int = 0  # the accumulator is first multiplied by 2 ** -rescale

    def verify(self) -> None:
        require(self.kind in INSTRUCTION_DESCRIPTORS, f"tcgen05.mma has no kind `{self.kind}`")
        blocks = {block for _, block in BLOCK_SCALES.get(self.kind, ())}
        scaled = len(self.scales) == 2 and self.block in blocks
        require(scaled if blocks else not self.scales, f"these scales do not suit kind `{self.kind}`")
        rescales = range(16 if self.kind in ("f16", "tf32") else 1)
        require(self.rescale in rescales, f"kind `{self.kind}` cannot rescale by {self.rescale} bits")


class Commit(Op, family="tcgen05"):
    """Arrives on `barrier` once this thread's earlier MMAs and copies complete."""

    barrier: OnChip
    cta_group: CtaGroup
    multicast: Mask | None = None  # a mask of the cluster's CTAs; None signals one barrier


class CopyToTmem(Op, family="tcgen05"):
    destination: OnChip
    source: Wide
    shape: str
    cta_group: CtaGroup


class LoadTmem(Op, family="tcgen05"):
    results: tuple[Word, ...]
    address: OnChip
    shape: TmemShape

    def verify(self) -> None:
        _check_tmem_access(self.shape, len(self.results))

    @property
    def repeats(self) -> int:
        return len(self.results) // TMEM_SHAPES[self.shape]


class StoreTmem(Op, family="tcgen05"):
    address: OnChip
    values: tuple[Word, ...]
    shape: TmemShape

    def verify(self) -> None:
        _check_tmem_access(self.shape, len(self.values))

    @property
    def repeats(self) -> int:
        return len(self.values) // TMEM_SHAPES[self.shape]


class WaitTmem(Op, family="tcgen05"):
    access: Literal["ld", "st"]


class FenceTmem(Op, family="tcgen05"):
    side: Literal["before", "after"]

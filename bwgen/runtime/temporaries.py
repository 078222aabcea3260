"""The values that pass from one kernel of a call to another, and where they lie in its scratch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add

from bwgen.errors import DeviceError, Label
from bwgen.ir.launch import Term, ceiling, extent, least, most
from bwgen.runtime.formulas import Evaluator
from bwgen.signature import Chunks, MemoryLayout, Signature, Tensor

_ALIGNMENT = 256  # of each temporary, as of any allocation
_LINE, _LONG_ROW = 128, 1024  # bytes. A long row starts a line of L2, which costs it an eighth at most.


@dataclass(frozen=True)
class Temporary:
    """Its last axis is contiguous, and its rows are padded so that TMA can move them."""

    tensor: Tensor
    passes: range  # from the first that uses it to the last
    offset: Term = 0

    @cached_property
    def shape(self) -> list[Term]:
        """As it is stored: the last axis is in bytes if it is packed or blocked."""
        shape, bits = [extent(size) for size in self.tensor.shape], self.tensor.format.bits
        if self.tensor.blocked:
            return [*shape[:-2], ceiling(shape[-2], 128), ceiling(shape[-1], 4) * 512]
        return [*shape[:-1], ceiling(shape[-1] * bits, 8)] if shape and bits < 8 else shape

    @property
    def strides(self) -> list[Term]:
        return self._pitches[1:]

    @property
    def size(self) -> Term:
        return self._pitches[0]

    def layout(self, dims: Mapping[str, int]) -> MemoryLayout:
        rank = len(self.shape)
        alignment = Evaluator(dims, {}, 0)(self._row_alignment) if rank > 1 else _LINE
        return MemoryLayout(rank - 1 if rank else None, alignment)

    @property
    def _row_bytes(self) -> Term:
        return self.shape[-1] * self.tensor.format.bytes_of(1)

    @property
    def _row_alignment(self) -> Term:
        short = 16 if self.tensor.format.bits >= 8 else 32  # TMA unpacks only from multiples of 32 bytes
        return least(self._row_bytes // _LONG_ROW, 1) * (_LINE - short) + short

    @cached_property
    def _pitches(self) -> list[Term]:
        """The bytes of the whole, and then of one step along each axis."""
        pitches: list[Term] = [self.tensor.format.bytes_of(1)]
        if self.shape:
            alignment = self._row_alignment
            pitches.insert(0, (self._row_bytes + alignment - 1) // alignment * alignment)
        for count in reversed(self.shape[:-1]):
            pitches.insert(0, pitches[0] * count)
        return pitches


@dataclass(frozen=True)
class Temporaries:
    """They take the first `size` bytes of the scratch. What a kernel needs for itself follows."""

    placed: tuple[Temporary, ...] = ()
    size: Term = 0
    chunks: Chunks | None = None  # if some hold only a chunk of their value at a time

    def require_room(self, dims: Mapping[str, int], needed: int, owner: str, memory: int) -> None:
        if needed > memory:
            raise self.refusal(dims, needed, f"{owner} has {amount(memory)} of memory")

    def shortage(self, dims: Mapping[str, int], needed: int, owner: object) -> DeviceError:
        return self.refusal(dims, needed, f"{owner} does not have that much free")

    def refusal(self, dims: Mapping[str, int], needed: int, reason: str) -> DeviceError:
        evaluate = Evaluator(dims, {}, 0)
        largest = max(self.placed, key=lambda temporary: evaluate(temporary.size))
        tensor = largest.tensor
        shape = ", ".join(str(evaluate(extent(size))) for size in tensor.shape)
        return DeviceError(
            f"this call needs a workspace of {amount(needed)}, and {reason}",
            code="memory",
            labels=[Label(tensor.span, "this is stored")],
            cause=f"`{tensor.name}`, {tensor.format}[{shape}], is kept from one pass to another, "
            f"and takes {amount(evaluate(largest.size))}",
            fix="call it on smaller sizes, a part at a time; `bwgen explain` says why the value is stored",
        )


def lay_out(
    tensors: Sequence[Tensor], passes: Sequence[Signature], chunks: Chunks | None = None
) -> Temporaries:
    """Those that are never alive together share a place, by preference with one of their own size."""
    places: list[list[Temporary]] = []
    alive = (_alive(tensor, passes, chunks.passes if chunks else range(0)) for tensor in tensors)
    for temporary in sorted(alive, key=lambda t: t.passes.start):
        free = [place for place in places if place[-1].passes.stop <= temporary.passes.start]
        if free:
            min(free, key=lambda place: place[-1].size != temporary.size).append(temporary)
        else:
            places.append([temporary])
    sizes = [ceiling(reduce(most, {t.size: 0 for t in place}), _ALIGNMENT) * _ALIGNMENT for place in places]
    placed = (
        Temporary(temporary.tensor, temporary.passes, reduce(add, sizes[:number], 0))
        for number, place in enumerate(places)
        for temporary in place
    )
    return Temporaries(tuple(placed), reduce(add, sizes, 0), chunks)


def _alive(tensor: Tensor, passes: Sequence[Signature], looped: range) -> Temporary:
    users = [at for at, each in enumerate(passes) if any(t.name == tensor.name for t in each.tensors)]
    is_reread = users[0] < looped.start and users[-1] in looped
    return Temporary(tensor, range(users[0], looped.stop if is_reread else users[-1] + 1))


def amount(size: int) -> str:
    for unit, bits in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> bits:
            return f"{size / (1 << bits):,.1f} {unit}"
    return f"{size:,} bytes"

"""Which operands a pass of their own lays out anew, since a gemm's threads would load them too slowly."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from bwgen.fuse.contraction import goes_by_ones
from bwgen.fuse.problem import LEAST_BLOCK
from bwgen.fuse.questions import Questions, volume
from bwgen.fuse.reshaping import remainders, size_of
from bwgen.fuse.slow_paths import SlowPaths
from bwgen.fuse.temporaries import Scope, Temporaries
from bwgen.isa.formats import F32
from bwgen.isa.mma import kinds_for
from bwgen.isa.targets import Target
from bwgen.lang.factors import block_of, has_weight_formula, is_lookup
from bwgen.lang.nodes import Read
from bwgen.lang.products import MatrixProduct, Side
from bwgen.lang.terms import Group, Index, affine, is_within, positions_in
from bwgen.signature import Call, MemoryLayout, Size

_WHOLE = 16  # bytes, that TMA's addresses are multiples of
_TILE = 128  # rows of the other operand, that share one load
_LEAST_DEPTH = 16
_FEWEST_LOADS = 1 << 18  # of elements, that take longer than a further kernel does to start
_LEAST_READS = {1: 1, 4: 4, 8: 8}  # of each element for a copy to pay, by the bytes that a thread could move
# Rows of each operand, and multiplications of 8 bits, from which blocking their scales is predicted to pay.
_WIDE, _FEWEST_SCALED = 512, 1 << 36
_LARGE, _HIDDEN = 1 << 22, 8  # elements, and the reads of each, that make a copy's time count, and not


def deep(summed: Scope, call: Call) -> tuple[Index, ...]:
    """The indices that may be K. A filter's few taps would leave most of each instruction empty."""
    longest = max(map(call.size, summed.values()))
    return tuple(
        x for x, size in summed.items() if call.size(size) >= _LEAST_DEPTH or longest < 4 * _LEAST_DEPTH
    )


@dataclass(frozen=True)
class _Operand:
    read: Read
    summed: Scope
    rows: Collection[Index]
    sizes: list[Size]
    others: list[Size]  # of the other operand's rows
    is_temporary: bool
    may_transpose: bool  # whether its lines may run across K
    is_rounded: bool  # to tf32, which TMA and plain loads can do, and cp.async cannot

    def reads(self, call: Call) -> int:
        return -(-volume(call, self.others) // _TILE)

    def access(self, call: Call, may_transpose: bool) -> int:
        """The bytes that can move at once, or 1 for single elements."""
        tensor = self.read.tensor
        layout = MemoryLayout(len(tensor.shape) - 1, _WHOLE) if self.is_temporary else call.layout(tensor)
        if layout.axis is None:
            return 1
        subscript = self.read.indices[layout.axis]
        along = [index for index in positions_in(subscript) if goes_by_ones(subscript, index)]
        may_be_k = len(self.summed) == 1 or positions_in(subscript).isdisjoint(self.rows)
        summed = deep(self.summed, call) if may_be_k else ()
        if not any(index in summed or (may_transpose and index in self.rows) for index in along):
            return 1
        offset = form.plus * tensor.format.bits // 8 if (form := affine(subscript)) else 0
        size = (addresses := layout.alignment | offset | _WHOLE) & -addresses
        return size if size >= (_WHOLE if self.is_rounded else 4) else 1

    def copy_pays(self, call: Call) -> bool:
        reads, least = self.reads(call), _LEAST_READS.get(self.access(call, self.may_transpose))
        if least and self.access(call, True) == _WHOLE:  # a copy transposes whole vectors
            least = 1
        return least is not None and reads >= least and reads * volume(call, self.sizes) >= _FEWEST_LOADS

    def stays_slow(self, call: Call) -> bool:
        is_slow = self.access(call, self.may_transpose) < 4
        return is_slow and self.reads(call) < _HIDDEN and volume(call, self.sizes) >= _LARGE


class Copies:
    def __init__(
        self, temporaries: Temporaries, questions: Questions, slow: SlowPaths, target: Target, tf32: bool
    ) -> None:
        self.temporaries, self.questions, self.slow = temporaries, questions, slow
        self.target, self.tf32 = target, tf32

    def wanted(self, product: MatrixProduct, scope: Scope) -> list[Read]:
        summed, within = product.summed, {**scope, **product.summed}
        index, pairs = [*summed][-1], (product.sides, product.sides[::-1])
        return [
            read
            for side, other in pairs
            for reads, pays in (
                (_streamed(side, index), self._pays),
                (_factors(side, other, index), self._aligning_pays),
                (self._block_scales(side, other), self._blocking_pays),
            )
            for read in reads
            if not (read.tensor.sparse or read.tensor.blocked) and pays(read, other, summed, within)
        ]

    def takes_blocks(self, read: Read, side: Side, other: Side) -> bool:
        """Whether a copy of it is to be `blocked`."""
        return any(read.tensor is scale.tensor for scale in self._block_scales(side, other))

    def _block_scales(self, side: Side, other: Side) -> list[Read]:
        """Those that the tensor cores apply, if TMA could bring them. A run's rows start in mid-block."""
        own, others = side.operand, other.operand
        if not (self.target.has_tmem and own and own.scale and others and others.scale):
            return []
        scale, is_sparse = own.scale, own.read.tensor.sparse or others.read.tensor.sparse
        is_taken = kinds_for(side.format, other.format, (scale.tensor.format.name, own.block), is_sparse)
        *outer, rows, _ = map(positions_in, (scale, *scale.indices))
        is_plain = len(rows) == 1 and len(outer) == len(positions_in(scale)) - 1
        has_runs = any(isinstance(x, Group) for each in (side, other) for x in each.value.walk())
        return [scale] if is_taken and is_plain and not (has_runs or rows & positions_in(other.value)) else []

    def _blocking_pays(self, scale: Read, other: Side, summed: Collection[Index], scope: Scope) -> bool:
        """Threads take a cycle of L1 for each row's few bytes, which only a narrow tile has to spare."""
        own, others = positions_in(scale), positions_in(other.value)
        sides = [[scope[index] for index in each] for each in (own - others, others - own)]
        sizes, bits = [scope[index] for index in own | others], other.format.bits
        return self.questions.ask(
            lambda call: (
                min(volume(call, rows) for rows in sides) >= _WIDE
                and volume(call, sizes) * bits >= 8 * _FEWEST_SCALED
            )
        )

    def _aligning_pays(self, factor: Read, other: Side, summed: Collection[Index], scope: Scope) -> bool:
        """Threads wait in each step for factors that cp.async cannot bring, which slows a wide tile."""
        rows = [scope[index] for index in positions_in(other.value) - positions_in(factor)]
        runs = [x.ends.shape[0] for x in factor.walk() if isinstance(x, Group)][:1]
        return factor.tensor not in self.temporaries.equations and self.questions.ask(
            lambda call: (
                call.layout(factor.tensor).alignment < 4
                and volume(call, rows) >= _TILE * volume(call, runs)
                and volume(call, factor.tensor.shape) >= _FEWEST_LOADS
            )
        )

    def note_slow(self, product: MatrixProduct, scope: Scope) -> None:
        """Of one that a gemm computes."""
        for side, other in (product.sides, product.sides[::-1]):
            for read in _streamed(side, [*product.summed][-1]):
                is_given = not (
                    read.tensor.sparse or read.tensor.blocked or read.tensor in self.temporaries.equations
                )
                operand = self._operand(read, other, product.summed, {**scope, **product.summed})
                if is_given and operand and self.questions.ask(operand.stays_slow):
                    self.slow.layout(read.tensor)

    def _pays(self, read: Read, other: Side, summed: Collection[Index], scope: Scope) -> bool:
        operand = self._operand(read, other, summed, scope)
        return bool(operand and self.questions.ask(operand.copy_pays))

    def _operand(self, read: Read, other: Side, summed: Collection[Index], scope: Scope) -> _Operand | None:
        own = positions_in(read)
        for each in remainders(read, {index: scope[index] for index in own - {*summed}}):
            (index,), period = positions_in(each), size_of(each.operands[1])
            if period and period != scope[index] and is_within(period, scope[index]):
                return None  # the product repeats, so it is stored, and multiplied by the operand's own rows
        return _Operand(
            read,
            {index: scope[index] for index in summed},
            own - positions_in(other.value),
            [scope[index] for index in own],
            [scope[index] for index in positions_in(other.value) - own],
            read.tensor in self.temporaries.equations,
            self._may_transpose(read, other),
            self.tf32 and read.tensor.format is F32,
        )

    def _may_transpose(self, read: Read, other: Side) -> bool:
        """Hopper's tensor cores transpose only 16 bits, but threads that convert an operand can."""
        format = read.tensor.format
        is_converted = (format is F32 and not self.tf32) or (format.bits == 8 and other.format.bits == 16)
        return format.bits == 16 or is_converted or (format.bits >= 8 and self.target.has_tmem)


def _factors(side: Side, other: Side, index: Index) -> list[Read]:
    """The scales, zero points and offsets of the blocks of a weight that is widened."""
    is_weight = side.format.bits <= 8 if side.operand else has_weight_formula(side.value, index)
    reads = (x for x in side.value.walk() if isinstance(x, Read) and (block_of(x, index) or 0) >= LEAST_BLOCK)
    return [*reads] if is_weight and other.format.bits == 16 else []


def _streamed(side: Side, index: Index) -> list[Read]:
    """What a gemm would load of an operand: the tensor, or the narrow weights of a formula.

    A weight with a factor for each summed element, as in a backward pass, is widened first however it lies.
    """
    if side.operand or not has_weight_formula(side.value, index):
        return [side.operand.read] if side.operand and side.operand.block != 1 else []
    reads = [x for x in side.value.walk() if isinstance(x, Read) and index in positions_in(x)]
    whole = [x for x in reads if block_of(x, index) in (None, 1) and not is_lookup(x)]
    return whole if len(whole) == 1 and whole[0].tensor.format.bits <= 8 else []

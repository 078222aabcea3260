"""What the cost model and the list of tiles need to know of a product and a call."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Flag, auto
from math import prod

from bwgen.fuse.columns import Moved, Periodic
from bwgen.fuse.problem import Apply, Axis, Expr, Operand, Problem, Read
from bwgen.isa.targets import Target
from bwgen.kernels.gemm.mma_config import Conversion, MmaConfig
from bwgen.signature import Call

_OPERATORS = ("+", "-", "*", "/", "<", "<=", ">", ">=", "==", "!=", "or")  # the rest cost more
LINE, WHOLE = 128, 16  # bytes: of L2, and that TMA's addresses are multiples of
_FEW_WAVES, _SHALLOW_BYTES = 3.5, 512  # of tiles of 128 x 128; of a row
_MANY_SUMS = 1 << 20  # of a result, from which a short K is worth a kernel of its own
_WAIT, _GATHER = 4, 2  # in plain stores of a tile
_SLIVER, _THIN = 8, 32  # columns


class Trait(Flag):
    """Of a workload, that makes further tiles worth ranking."""

    NONE = 0
    FEW_TILES = auto()
    MANY_TILES = auto()
    THIN = auto()  # so few columns, or so few in a run, that each tile is soon done
    SLIVER = auto()  # transposed columns that are fewer than any other tile has
    SHALLOW = auto()  # so short a K that the epilogue takes most of the time
    ALIGNED = auto()  # every row, to a line of L2
    STRADDLING = auto()  # not so
    GATHERED_COLUMNS = auto()
    INDIRECT = auto()  # threads promote, convert or gather


@dataclass(frozen=True, slots=True)
class Rows:
    """One side of the product."""

    count: int
    bytes: float  # of an element
    straddling: float  # the share of 128-byte loads that touch two lines
    converted: bool
    run_ends: int  # how many runs may have rows, and so stop short of a tile's end
    gathered: bool = False  # so that the CTAs of a cluster cannot share a load
    batches: int = 1  # that only this side has, and that so share the other's rows
    transposed: bool = False  # so that its lines run across K
    piece: int = WHOLE  # the bytes that can move at once


@dataclass(frozen=True, slots=True)
class Workload:
    m: Rows
    n: Rows
    depths: tuple[int, ...]  # of the first product, as far as a tile is likely to go, and of each addend
    laps: int  # along the first, for the outer indices
    is_uneven: bool  # tiles differ in their steps, or in how long memory takes over their additions
    batches: int
    products: int
    finishing: float  # the epilogue's work for each sum, where a plain store is 1
    sms: int
    mma: MmaConfig
    in_tmem: bool
    gathering: float = 0  # as `finishing`, for reads that compete with the MMAs for L1, and so never hide
    shares_b: bool = False  # so that each product has an A of its own

    @property
    def k(self) -> int:
        return self.depths[0] * self.laps + sum(self.depths[1:])

    @property
    def counts(self) -> tuple[int, int]:
        """Of the As and of the Bs."""
        return (self.products, 1) if self.shares_b else (1, self.products)

    def steps(self, k: int) -> int:
        first, *others = (-(-depth // k) for depth in self.depths)
        return first * self.laps + sum(others)

    @property
    def traits(self) -> Trait:
        tiles = self.batches * units_of(self.m, 128) * units_of(self.n, 128) * self.products
        has = {
            Trait.ALIGNED: self.m.straddling + self.n.straddling == 0,
            Trait.GATHERED_COLUMNS: self.n.gathered,
            Trait.STRADDLING: self.m.straddling + self.n.straddling > 0,
            Trait.THIN: self.n.count <= _THIN * max(self.n.run_ends, 1),
            Trait.SLIVER: self.n.transposed and self.n.count <= _SLIVER,
            Trait.SHALLOW: self.k * self.m.bytes <= _SHALLOW_BYTES
            and not (self.m.run_ends or self.n.run_ends),
            Trait.MANY_TILES: tiles > _FEW_WAVES * self.sms,
            Trait.FEW_TILES: tiles <= _FEW_WAVES * self.sms,
            Trait.INDIRECT: self.promotes
            or self.m.converted
            or self.n.converted
            or self.m.gathered
            or self.n.gathered,
        }
        return Trait(sum(trait.value for trait in has if has[trait]))

    @property
    def promotes(self) -> bool:
        return bool(self.mma.promoted_blocks or self.mma.terms > 1 or self.mma.kind.name == "f8")

    @property
    def depth(self) -> int | None:
        """Of a stage that holds all of a short K. TMA would fill the rest of a deeper one, which is slow."""
        is_plain = not (self.m.converted or self.n.converted or self.mma.promoted_blocks or self.in_tmem)
        is_large = self.batches * self.m.count * self.n.count >= _MANY_SUMS
        deep = max(1 << (max(self.depths) - 1).bit_length(), self.mma.k)
        return deep if is_plain and is_large and deep <= 4 * self.mma.k else None

    @staticmethod
    def of(problem: Problem, mma: MmaConfig, target: Target, call: Call) -> Workload:
        def rows(operand: Operand, axis: Axis, conversion: Conversion) -> Rows:
            tensor, run, batches = operand.read.tensor, problem.run, problem.batch_axes
            count, layout = max(call.size(problem.sizes[axis]), 1), call.layout(tensor)
            return Rows(
                count,
                tensor.format.bits / (16 if tensor.sparse else 8),
                1 - min(layout.alignment, LINE) / LINE,
                conversion is not Conversion.KEEP,
                min(call.size(run.ends.shape[0]), count) if run and run.axis is axis else 0,
                any(
                    isinstance(node, Read)
                    for index in operand.read.indices
                    if index.axes & {axis, Axis.K}
                    for node in index.walk()
                ),
                max(prod(call.size(problem.sizes[b]) for b in batches if problem.side_of(b) is axis), 1),
                layout.axis is not None and Axis.K not in operand.read.indices[layout.axis].axes,
                min(layout.alignment, WHOLE),
            )

        values = [store.value for store in problem.stores] + [each.value for each in problem.reductions]
        functions = {x for value in values for x in value.walk() if isinstance(x, Apply) and x.axes}
        stored = sum(store.target.tensor.format.bits for store in problem.stores) / 16
        # In each tile, a reduction waits for a fence and an atomic, and an adding store for L2.
        slow = [each.function in ("logsumexp", "argmax") or not problem.stores for each in problem.reductions]
        waits = _WAIT * (sum(slow) + sum(store.adds for store in problem.stores))
        depth, *others = map(call.size, problem.depths)
        return Workload(
            rows(problem.a, Axis.M, mma.a.conversion),
            rows(problem.b[0], Axis.N, mma.b.conversion),
            (max(round(depth * _share(problem, call)), 1), *others),
            max(prod(call.size(problem.sizes[axis]) for axis in problem.outer_axes), 1),
            any(bound.value.axes for bound in problem.bounds) or bool(problem.scattered),
            max(prod(call.size(problem.sizes[axis]) for axis in problem.batch_axes), 1),
            len(problem.products),
            (stored + waits + sum(map(_expense, functions))) / len(problem.products),
            call.sms,
            mma,
            target.has_tmem,
            _GATHER
            * len({x for value in values for x in value.walk() if _is_gathered(x)})
            / len(problem.products),
            bool(problem.more_a),
        )


def _expense(call: Apply) -> float:
    """A choice by the place in a block takes no instruction, and nor does the sign of what it chooses."""
    if isinstance(call.operands[0], Periodic) or (
        call.function == "neg" and isinstance(call.operands[0], Moved)
    ):
        return 0
    return 0.25 if call.function in _OPERATORS else 1.5


def _is_gathered(expr: Expr) -> bool:
    is_whole = isinstance(expr, Read) and expr.axes >= {Axis.M, Axis.N}
    return is_whole and any(
        isinstance(index, Periodic | Read) and index.axes & {Axis.M, Axis.N} for index in expr.children
    )


def _share(problem: Problem, call: Call) -> float:
    """Of K, that a tile is likely to sum: its batch's part of a partition, or half for a triangle."""
    ends = [
        {axis for b in problem.exact_bounds if b.is_end == is_end for axis in b.value.axes}
        for is_end in (False, True)
    ]
    parts = prod(call.size(problem.sizes[axis]) for axis in ends[0] & ends[1])
    return (0.5 if any(bound.side for bound in problem.bounds) else 1) / max(parts, 1)


def units_of(rows: Rows, extent: int) -> int:
    """A run wastes half a unit on average, and takes one at least."""
    return max(-(-rows.count // extent) + rows.run_ends // 2, rows.run_ends)

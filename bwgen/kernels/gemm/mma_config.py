"""How a target multiplies the spec's formats: which instruction, fed with what, in which order."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from bwgen.errors import Label, SpecError
from bwgen.fuse.problem import Operand, Problem, Read
from bwgen.isa.formats import BF16, E4M3, E8M0, F16, F32, I8, TF32, Format
from bwgen.isa.mma import METADATA_DEPTH, Kind, kinds_for
from bwgen.isa.targets import TARGETS, Target
from bwgen.lang.products import multiplies

PIECE_BITS = 8  # of a significand, in one bf16
_MX_BLOCK = 32
_ORDERS = {"bf16x9": 5, "bf16x8": 4, "bf16x6": 3}


class Conversion(Enum):
    KEEP = "as it is"
    SPLIT = "split into three bf16 pieces"
    WIDEN = "widened"


@dataclass(frozen=True, slots=True)
class OperandType:
    """What the tensor core makes of one operand."""

    format: Format
    conversion: Conversion = Conversion.KEEP

    @property
    def pieces(self) -> int:
        return 3 if self.conversion is Conversion.SPLIT else 1

    @property
    def is_scaled(self) -> bool:
        """Whether widening applies its scale. In 8 bits there is room for the weight alone."""
        return self.conversion is Conversion.WIDEN and self.format.bits == 16


@dataclass(frozen=True)
class MmaConfig:
    kind: Kind
    a: OperandType
    b: OperandType
    accumulator: Format
    sparse: bool
    orders: tuple[tuple[tuple[int, int], ...], ...]  # of magnitude, smallest first: (A's piece, B's piece)
    gain: int  # each piece is stored times 2 ** gain more than the one before
    hardware_scale: tuple[Format, int] | None  # its format and block
    promoted_scales: tuple[tuple[Operand, ...], ...]  # for each product, the operands scaled in registers

    @property
    def k(self) -> int:
        """How much of K one instruction covers."""
        return self.kind.k * (2 if self.sparse else 1)

    @property
    def terms(self) -> int:
        return sum(map(len, self.orders))

    @property
    def promoted_blocks(self) -> list[int]:
        return [operand.block for operands in self.promoted_scales for operand in operands]


def choose_mma(problem: Problem, target: Target, promotes: bool = False) -> MmaConfig:
    """With `promotes`, scales that could be applied between instructions are, and not by the tensor cores."""
    a, b = _types(problem, target)
    sparse = problem.a.read.tensor.sparse
    scale = _hardware_scale(problem, a, b, promotes or not target.has_tmem)
    kinds = _kinds(problem, a, b, scale)
    if sparse:
        _check_sparse(problem, a, kinds[0])

    def usable(candidate: Target) -> list[Kind]:
        return [k for k in kinds if k.name in candidate.kinds and (candidate.has_tmem or not sparse)]

    if not usable(target):
        what = "a sparse operand" if sparse else f"{a.format} by {b.format}"
        others = [other.name for other in TARGETS.values() if usable(other)]
        raise _refuse(
            problem,
            f"{target} cannot multiply {what}" + (" with block scales" if kinds[0].scaled else ""),
            code="target-lacks",
            cause=f"{' and '.join(others)} can; bwgen has no such instruction for {target.gpu}",
            fix=f"compile with `--arch {others[0]}`",
        )
    kind = usable(target)[0]
    if not kind.multiplies(a.format, b.format, problem.accumulate):
        raise _refuse(
            problem,
            f"products of {a.format} and {b.format} cannot be summed in {problem.accumulate}",
            cause="only f16 operands, and 8-bit or narrower floats without block scales, sum in f16",
            fix="remove `accumulate`",
        )
    powers = range(min(_ORDERS.get(problem.precision, 1), a.pieces + b.pieces - 1))
    orders = [tuple((i, n - i) for i in range(a.pieces) if 0 <= n - i < b.pieces) for n in reversed(powers)]
    mma = MmaConfig(
        kind,
        a,
        b,
        problem.accumulate,
        sparse,
        tuple(orders),
        # Only tcgen05 can scale the accumulator back. Without the gain, the smallest pieces underflow sooner.
        gain=PIECE_BITS if target.has_tmem and len(orders) > 1 else 0,
        hardware_scale=scale,
        promoted_scales=tuple(
            tuple(
                operand
                for operand, side in zip(product, (a, b), strict=True)
                if operand.scale and not side.is_scaled and not kind.scaled
            )
            for product in problem.products
        ),
    )
    _check_promoted_scales(problem, mma)
    return mma


def _types(problem: Problem, target: Target) -> tuple[OperandType, OperandType]:
    a, b = problem.a.read.tensor.format, problem.b[0].read.tensor.format

    def side(own: Format, other: Format) -> OperandType:
        if own is F32:
            return OperandType(TF32) if problem.precision == "tf32" else OperandType(BF16, Conversion.SPLIT)
        if own.bits <= 8 and own is not E8M0 and other in (F16, BF16):
            return OperandType(other, Conversion.WIDEN)
        if (
            own.bits == 4
            and other.bits == 8
            and multiplies(own, other)
            and not (own.is_float and target.has_tmem)
        ):
            return OperandType(E4M3 if other.is_float else I8, Conversion.WIDEN)
        return OperandType(own)

    return side(a, b), side(b, a)


def _hardware_scale(
    problem: Problem, a: OperandType, b: OperandType, promotes: bool
) -> tuple[Format, int] | None:
    """The tensor cores apply one e8m0 scale to a longer block as several that are equal."""
    operands, sparse = (problem.a, *problem.more_a, *problem.b), problem.a.read.tensor.sparse
    formats = {o.scale.tensor.format if o.scale else None for o in operands}
    blocks = {operand.block for operand in operands}
    format, unit = formats.pop(), _MX_BLOCK << sparse
    if formats or format is None or not a.conversion is b.conversion is Conversion.KEEP:
        return None
    fits = len(blocks) == 1 and kinds_for(a.format, b.format, (format.name, problem.a.block), sparse)
    if fits and not (promotes and sparse and a.format.bits == 8):
        return format, problem.a.block
    repeats = all(block and block % unit == 0 for block in blocks) and problem.accumulate is F32
    is_taken = repeats and not promotes and kinds_for(a.format, b.format, (format.name, unit), sparse)
    return (format, unit) if is_taken else None


def _kinds(problem: Problem, a: OperandType, b: OperandType, scale: tuple[Format, int] | None) -> list[Kind]:
    """The kinds that fit on some target, the best first."""
    named = (scale[0].name, scale[1]) if scale else None
    kinds = kinds_for(a.format, b.format, named, problem.a.read.tensor.sparse)
    if not kinds:
        first, second = problem.a.read, problem.b[0].read
        raise _refuse(
            problem,
            f"the tensor cores cannot multiply {first.tensor.format} by {second.tensor.format}",
            *(Label(read.span, f"this is {read.tensor.format}") for read in (first, second)),
            cause="they take f16 or bf16 by the same type or by any of 8 bits or fewer; f32 by f32 or bf16; "
            "any two floats of 8 bits or fewer; i8 or u8 by i8 or u8; and i4 or u4 by any type of 8 bits",
            fix="declare both operands bf16",
        )
    return kinds


def _check_sparse(problem: Problem, a: OperandType, kind: Kind) -> None:
    label = Label(problem.a.read.span, "this is sparse")
    if a.conversion is Conversion.SPLIT:
        raise _refuse(
            problem, "a sparse f32 operand multiplies only as tf32", label, fix="add `precision = tf32`"
        )
    if (
        a.conversion is Conversion.WIDEN
        or a.format.bits < kind.slot_bits
        or not (kind.name in METADATA_DEPTH or kind.name == "f8")
    ):
        raise _refuse(
            problem,
            "this operand cannot be sparse",
            label,
            cause="a sparse operand is not widened, and one of e2m1 multiplies only e2m1, with an e4m3 or "
            "e8m0 scale for each 32 elements of both, or an e8m0 for each 64",
            fix="remove `sparse`",
        )


def _check_promoted_scales(problem: Problem, mma: MmaConfig) -> None:
    for operands in mma.promoted_scales:
        for operand in operands:
            if operand.block % mma.k:
                assert isinstance(operand.scale, Read)
                raise _refuse(
                    problem,
                    f"a scale cannot change every {operand.block} elements of this sum",
                    Label(operand.scale.span, f"one instruction sums {mma.k}"),
                    cause="the tensor cores apply only e8m0 scales per 32 elements, or e4m3 or e8m0 "
                    "scales per 16 of e2m1, on both operands alike; others apply between instructions",
                    fix=f"use blocks of a multiple of {mma.k}",
                )


def _refuse(
    problem: Problem, message: str, *labels: Label, code: str = "formats", cause: str = "", fix: str = ""
) -> SpecError:
    return SpecError(message, code=code, labels=labels or [Label(problem.span)], cause=cause, fix=fix)

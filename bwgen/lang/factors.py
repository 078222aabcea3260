"""A sum taken apart into two operands, their scales, and the factors that do not vary along it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from bwgen.diagnostics import quoted
from bwgen.errors import Label, SpecError
from bwgen.isa.formats import BF16, E8M0, F16, F32, I8, I32, U4, U8, Format
from bwgen.lang import limits
from bwgen.lang.folding import constant
from bwgen.lang.nodes import Apply, Cast, Expr, Number, Read
from bwgen.lang.refusal import refusal
from bwgen.lang.terms import Group, Index, Reduce, affine, free_indices, positions_in
from bwgen.signature import Tensor

_PRODUCT = "`sum(k, a[m, k] * b[n, k])`"


@dataclass(frozen=True)
class Operand:
    """One side of a product. Its scale has one index `k / block`.

    A weight that is widened may be all of `(table[read] - zero) * scale + offset`.
    """

    read: Read
    scale: Read | None = None
    block: int = 0
    zero: Read | Number | None = None
    offset: Read | None = None
    table: Tensor | None = None
    subtracts: bool = False  # its offset

    @property
    def factors(self) -> dict[str, Read | Number]:
        named = {"zero": self.zero, "scale": self.scale, "offset": self.offset}
        return {name: factor for name, factor in named.items() if factor}

    @property
    def reads(self) -> list[Read]:
        return [self.read, *(factor for factor in self.factors.values() if isinstance(factor, Read))]

    def with_reads(self, rewrite: Callable[[Read], Read]) -> Operand:
        parts = {"read": self.read, **self.factors}
        return replace(self, **{name: rewrite(x) for name, x in parts.items() if isinstance(x, Read)})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Factors:
    """`sum(k, operands[0] * operands[1])`, times each of `multipliers` and over each of `divisors`."""

    operands: tuple[Operand, Operand]
    multipliers: tuple[Expr, ...]
    divisors: tuple[Expr, ...]

    @property
    def group(self) -> Group | None:
        """The runs of rows, if an operand or a scale depends on them."""
        reads = (read for operand in self.operands for read in operand.reads)
        return next((node for read in reads for node in read.walk() if isinstance(node, Group)), None)


def is_widened(weight: Read, other: Read) -> bool:
    return weight.tensor.format.bits <= 8 and other.tensor.format in (BF16, F16)


def is_lookup(read: Read) -> bool:
    """Whether a matrix of 4-bit codes chooses its elements, so that it is a formula."""
    code = read.indices[0] if len(read.indices) == 1 else None
    return isinstance(code, Read) and code.tensor.format is U4 and len(positions_in(code)) > 1


def factors_of(total: Reduce, formulas: bool = False) -> Factors:
    """Raises SpecError unless the reduction is a matrix product. With `formulas`, a weight may be one.

    A subscript or a multiplier may hold a reduction, so that storing it does not change what is rounded.
    """
    if total.function != "sum":
        raise not_an_output(total)
    found = _Flattened(total, formulas)
    found.add(total.body)
    reads = sorted(found.reads, key=lambda read: _operand_rank(read, total.index), reverse=True)
    if len(reads) < 2:
        raise not_an_output(total)
    first = reads.pop(0)
    whole = [read for read in reads if block_of(read, total.index) in (None, 1)]
    second = next((read for read in whole if positions_in(read) - positions_in(first)), reads[0])
    reads.remove(second)
    operands = [Operand(read) for read in sorted((first, second), key=found.reads.index)]
    for weight, formula in found.weights:
        side = next((side for side in (0, 1) if operands[side] == Operand(weight.read)), None)
        if side is None or not _can_widen(weight, formula, operands[1 - side].read):
            raise found.not_a_factor(formula)
        operands[side] = weight
    for rounding, inside in found.roundings:
        _attach_rounded(operands, rounding, inside, total.index)
        for read in inside:
            pool: list[Read] | list[Expr] = reads if read in reads else found.multipliers
            if read in pool:
                pool.remove(read)
    for scale in reads:
        _attach(operands, scale, total.index)
    multipliers = [factor for factor in found.multipliers if not _attach_to_weight(operands, factor)]
    return Factors((operands[0], operands[1]), tuple(multipliers), tuple(found.divisors))


def not_an_output(total: Reduce) -> SpecError:
    return refusal(
        "reduction-feeds",
        f"this `{total.function}` is not a matrix product, so it must go straight to an output",
        total.span,
        cause="its value is known only once every tile has finished",
        fix=f"make it a whole equation, as in `r[m] = {total.function}(n, ...)`, with any factor inside it; "
        "use the result in the next kernel",
    )


@dataclass
class _Flattened:
    total: Reduce
    formulas: bool
    weights: list[tuple[Operand, Expr]] = field(default_factory=list)  # that are formulas
    reads: list[Read] = field(default_factory=list)  # those that vary along the sum
    multipliers: list[Expr] = field(default_factory=list)
    divisors: list[Expr] = field(default_factory=list)
    roundings: list[tuple[Cast, list[Read]]] = field(default_factory=list)  # as in `bf16(w[n, k] * s[n])`

    def add(self, expr: Expr) -> None:
        limits.FACTORS.check(len(self.reads) + len(self.multipliers) + 1, self.total.span)
        expr = _without_exact_casts(expr)
        match expr:
            case _ if not self._varies(expr):
                self.multipliers.append(expr)
            case Read() if not is_lookup(expr):
                self.reads.append(expr)
            case Apply(function="*"):
                self.add(expr.operands[0])
                self.add(expr.operands[1])
            case Apply(function="/") if not self._varies(expr.operands[1]):
                self.add(expr.operands[0])
                self.divisors.append(expr.operands[1])
            case Apply(function="neg"):
                self.add(expr.operands[0])
                self.multipliers.append(Number(kind="i32", value=-1, span=expr.span))
            case Cast(operand=Apply(function="*") as product) if reads := _as_reads(product.operands):
                self.add(product)
                self.roundings.append((expr, reads))
            case _ if self.formulas and (weight := _weight_of(expr, self.total.index)):
                self.reads.append(weight.read)
                self.weights.append((weight, expr))
            case _:
                raise self.not_a_factor(expr)

    def _varies(self, expr: Expr) -> bool:
        return self.total.index in free_indices(expr)

    def not_a_factor(self, expr: Expr) -> SpecError:
        fix = "compute it beforehand and pass it as a tensor, or apply it outside the sum"
        if isinstance(expr, Apply) and expr.function in ("+", "-"):
            fix = "write each product as a `sum` of its own, and add them outside"
        return refusal(
            "not-a-product",
            f"{quoted(expr.span)} cannot be a factor of a matrix product",
            Label(expr.span, f"varies along `{self.total.index.name}`"),
            cause=f"the tensor cores multiply two tensors as they are stored, as in {_PRODUCT}, "
            "each with at most one scale",
            fix=fix,
        )


def _without_exact_casts(expr: Expr) -> Expr:
    while isinstance(expr, Cast) and expr.format == F32 and expr.operand.kind != "bool":
        expr = expr.operand
    if isinstance(expr, Cast):
        inner = _without_exact_casts(expr.operand)
        if isinstance(inner, Read) and _holds(expr.format, inner.tensor.format):
            return inner
    return expr


def _holds(wide: Format, narrow: Format) -> bool:
    if wide in (BF16, F16):
        return narrow == wide or (narrow.bits <= 8 and narrow != E8M0)
    return narrow == wide


def _as_reads(factors: tuple[Expr, ...]) -> list[Read]:
    reads = [read for factor in factors if isinstance(read := _without_exact_casts(factor), Read)]
    return reads if len(reads) == len(factors) and not any(map(is_lookup, reads)) else []


def has_weight_formula(expr: Expr, along: Index) -> bool:
    """Whether one of its factors is a weight with a zero point, an offset or a table."""
    if isinstance(expr, Apply) and expr.function == "*":
        return any(has_weight_formula(factor, along) for factor in expr.operands)
    weight = _weight_of(expr, along)
    return bool(weight and (weight.zero or weight.offset or weight.table))


def _weight_of(expr: Expr, along: Index) -> Operand | None:
    """`(table[code] - zero) * scale + offset`, or a part of it. A cast may be round the whole."""
    return _part_of_weight(expr.operand if isinstance(expr, Cast) else expr, along)


def _part_of_weight(expr: Expr, along: Index) -> Operand | None:
    expr = _without_exact_casts(expr)
    if isinstance(expr, Read):
        code, table = (expr.indices[0], expr.tensor) if is_lookup(expr) else (expr, None)
        is_narrow = (
            isinstance(code, Read) and code.tensor.format.bits <= 8 and block_of(code, along) in (None, 1)
        )
        return Operand(code, table=table) if isinstance(code, Read) and is_narrow else None
    if not (isinstance(expr, Apply) and expr.function in ("+", "-", "*")):
        return None
    for own, other in (expr.operands, expr.operands[::-1])[: 1 + (expr.function != "-")]:
        factor = _without_exact_casts(other)
        if not factor.children and (number := constant(factor)) is not None:
            factor = Number(kind="f32", value=number if expr.function == "-" else -number, span=factor.span)
        elif not isinstance(factor, Read) or (block := block_of(factor, along)) is None:
            continue
        if not (weight := _part_of_weight(own, along)) or weight.offset:
            continue
        if isinstance(factor, Read) and (expr.function == "+" or (expr.function == "-" and weight.factors)):
            return replace(weight, offset=factor, subtracts=expr.function == "-")
        if expr.function == "*" and isinstance(factor, Read) and not weight.scale:
            return replace(weight, scale=factor, block=block or 0)
        return None if expr.function == "*" or weight.factors else replace(weight, zero=factor)
    return None


def _is_centred(weight: Operand) -> bool:
    """Whether it is a u4 less 8, which is an i4 with its top bit flipped."""
    is_eight = isinstance(weight.zero, Number) and weight.zero.value == 8
    return is_eight and weight.read.tensor.format is U4 and weight == Operand(weight.read, zero=weight.zero)


def _can_widen(weight: Operand, formula: Expr, other: Read) -> bool:
    if other.tensor.format in (I8, U8):
        is_sparse = weight.read.tensor.sparse or other.tensor.sparse
        return _is_centred(weight) and formula.kind == "i32" and not (isinstance(formula, Cast) or is_sparse)
    is_rounded_alike = not isinstance(formula, Cast) or formula.format is other.tensor.format
    return (
        is_widened(weight.read, other)
        and is_rounded_alike
        and weight.read.tensor.format is not E8M0
        and (weight.table is None or weight.table.role == "in")
        and all(_belongs(read, weight.read, other) and not read.tensor.sparse for read in weight.reads)
    )


def block_of(read: Read, along: Index) -> int | None:
    """32 for a read whose one use of k is `k / 32`, 0 for a read without k, and None for any other use."""
    forms = [affine(subscript) for subscript in read.indices if along in positions_in(subscript)]
    if len(forms) == 1 and forms[0] and (forms[0].times, forms[0].plus) == (1, 0):
        return forms[0].over
    return None if forms else 0


def _operand_rank(read: Read, along: Index) -> tuple[bool, bool, int, int]:
    """Larger for a read that is more likely an operand than a scale."""
    format = read.tensor.format
    return (
        block_of(read, along) in (None, 1),
        format not in (E8M0, I32),
        len(positions_in(read)),
        -format.bits,
    )


def _belongs(scale: Read, own: Read, other: Read) -> bool:
    return not positions_in(scale) & (positions_in(other) - positions_in(own))


def _attach(operands: list[Operand], scale: Read, along: Index) -> None:
    sides = [side for side in (0, 1) if _belongs(scale, operands[side].read, operands[1 - side].read)]
    sides = [side for side in sides if operands[side].scale is None and not operands[side].offset]
    block = block_of(scale, along)
    if not sides or block is None or not scale.tensor.format.is_float:
        raise refusal(
            "bad-scale",
            f"{quoted(scale.span)} is neither an operand of this product nor the scale of one",
            scale.span,
            cause="an operand has at most one scale, of a floating-point type, which varies along that "
            f"operand's own indices and `{along.name} / block`",
            fix="multiply it into an operand or its scale beforehand",
        )
    side = min(sides, key=lambda side: operands[side].read.tensor.format.bits)
    operands[side] = replace(operands[side], scale=scale, block=block)


def _attach_rounded(operands: list[Operand], rounding: Cast, inside: list[Read], along: Index) -> None:
    """A cast may spell out what widening a scaled weight does anyway."""
    for side, (own, other) in enumerate((operands, operands[::-1])):
        scales = [read for read in inside if read not in (own.read, other.read)]
        if own.read not in inside or len(scales) != 1 or rounding.format != other.read.tensor.format:
            continue
        block = block_of(scales[0], along)
        if (
            is_widened(own.read, other.read)
            and block is not None
            and _belongs(scales[0], own.read, other.read)
        ):
            operands[side] = Operand(own.read, scales[0], block)
            return
    cause = "only a narrow weight times its scale is rounded, and to the other operand's type"
    message = "the tensor cores cannot round this before they multiply"
    raise refusal("not-a-product", message, rounding.span, cause=cause, fix="delete the cast")


def _attach_to_weight(operands: list[Operand], factor: Expr) -> bool:
    """A factor for each row of a widened weight is its scale, since it is applied before the rounding."""
    if not (isinstance(factor, Read) and factor.tensor.format.is_float):
        return False
    for side, (own, other) in enumerate((operands, operands[::-1])):
        by_row = positions_in(factor) & (positions_in(own.read) - positions_in(other.read))
        unscaled = own.scale is None and not own.offset and is_widened(own.read, other.read)
        if unscaled and by_row and _belongs(factor, own.read, other.read):
            operands[side] = replace(own, scale=factor)
            return True
    return False

"""What a spec's read visits along two of its axes, as a matrix that the tile layer can move."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from bwgen.fuse.problem import Apply, Axis, Coordinate, Expr, Extent, Number, Read
from bwgen.signature import Size, joined
from bwgen.tile import GlobalTensor, Matrix, Walk, power_dividing

_MATRIX_AXES = frozenset({Axis.M, Axis.N, Axis.K})
_MOST_ALIGNED = 16  # elements


def matrix_of(tensor: GlobalTensor, read: Read, axes: tuple[Axis, Axis], sizes: tuple[Size, Size]) -> Matrix:
    outer = tuple(number for number, index in enumerate(read.indices) if not index.axes & _MATRIX_AXES)
    return Matrix(tensor, (_walk(read, axes[0], sizes[0]), _walk(read, axes[1], sizes[1])), outer)


def _walk(read: Read, axis: Axis, size: Size) -> Walk:
    match [(number, index) for number, index in enumerate(read.indices) if axis in index.axes]:
        case [(number, Coordinate(times=times, plus=plus, over=1))] if plus >= 0:
            return Walk(size, number, times, plus)
    return Walk(size)


def with_wraps(matrix: Matrix, read: Read, axes: tuple[Axis, Axis]) -> Matrix:
    """A side such as `x[m / M, m % M]` is evenly spaced too, if the call has no gaps between those axes."""
    tensor, walks = matrix.tensor, [*matrix.walks]
    for side, axis in enumerate(axes):
        numbers = [number for number, index in enumerate(read.indices) if axis in index.axes]
        if len(numbers) < 2 or tensor.adjacent in (None, *numbers) or tensor.declared.sparse:
            continue
        own = slice(numbers[0], numbers[0] + len(numbers))
        sizes = tensor.declared.shape[own]
        if (
            walks[side].size == joined(sizes)
            and _are_digits(read.indices[own], sizes, axis)
            and tensor.arguments.are_nested(tensor.declared, range(own.start, own.stop))
        ):
            walks[side] = Walk(walks[side].size, numbers[-1], wraps=len(numbers) - 1)
    return replace(matrix, walks=(walks[0], walks[1]))


def _are_digits(indices: Sequence[Expr], sizes: Sequence[Size], axis: Axis) -> bool:
    """Whether they are the coordinate, written in the base of those sizes."""
    for number, index in enumerate(indices):
        if number:
            if not (isinstance(index, Apply) and index.function == "%"):
                return False
            index, base = index.operands
            if _size(base) != sizes[number]:
                return False
        if not _is_quotient(index, sizes[number + 1 :], axis):
            return False
    return True


def _is_quotient(index: Expr, sizes: Sequence[Size], axis: Axis) -> bool:
    match index:
        case Coordinate(times=1, plus=0, over=over) if index.axis is axis:
            return all(size.dim is None for size in sizes) and over == prod(size.times for size in sizes)
        case Apply(function="//", operands=(whole, divisor)) if sizes:
            return _size(divisor) == sizes[0] and _is_quotient(whole, sizes[1:], axis)
    return False


def _size(expr: Expr) -> Size | None:
    if isinstance(expr, Number):
        return Size(None, int(expr.value))
    return expr.size if isinstance(expr, Extent) else None


def with_shifts(matrix: Matrix, read: Read, axes: tuple[Axis, Axis]) -> Matrix:
    """A side whose index is its coordinate plus what a tile and a step do not change is evenly spaced too.

    TMA stops such a side only at the tensor's edge, so past the matrix's it loads whatever lies there.
    """
    tensor, walks = matrix.tensor, [*matrix.walks]
    for side, axis in enumerate(axes):
        numbers = [number for number, index in enumerate(read.indices) if axis in index.axes]
        offsets = _offsets(read.indices[numbers[0]], axis) if len(numbers) == 1 else None
        if not offsets:
            continue
        if numbers[0] != tensor.adjacent and walks[side].axis is None:
            walks[side] = Walk(walks[side].size, numbers[0], shifted=1)
        elif numbers[0] == tensor.adjacent and tensor.format.bits >= 8:
            divisor = min(_divisor(tensor, offset) for offset in offsets)
            walks[side] = Walk(walks[side].size, numbers[0], shifted=divisor)
    return replace(matrix, walks=(walks[0], walks[1]))


def _offsets(index: Expr, axis: Axis) -> list[Expr] | None:
    """The terms that are added to the coordinate, or taken from it, if that is all that is done to it."""
    match index:
        case Coordinate(times=1, over=1, plus=plus):
            return [Number(kind="i32", value=plus, span=index.span)] if plus else []
        case Apply(function="+" | "-", operands=(own, other)):
            if index.function == "+" and axis in other.axes:
                own, other = other, own
            if not other.axes & _MATRIX_AXES and (inner := _offsets(own, axis)) is not None:
                return [*inner, other]
    return None


def _divisor(tensor: GlobalTensor, offset: Expr) -> int:
    """A power of two that divides it, in the call that is being compiled for."""
    match offset:
        case Number(value=int(value)):
            return power_dividing(abs(value), _MOST_ALIGNED)
        case Extent(size=size):
            return tensor.arguments.divisor(size, _MOST_ALIGNED)
        case Coordinate(times=times, plus=plus, over=1):
            return min(power_dividing(abs(each), _MOST_ALIGNED) for each in (times, plus))
        case Apply(function="+" | "-" | "neg", operands=operands):
            return min(_divisor(tensor, operand) for operand in operands)
        case Apply(function="*", operands=(left, right)):
            return min(_divisor(tensor, left) * _divisor(tensor, right), _MOST_ALIGNED)
    return 1

"""What a spec's read visits along two of its axes, as a matrix that the tile layer can move."""

from __future__ import annotations

from dataclasses import replace

from bwgen.fuse.problem import Apply, Axis, Coordinate, Expr, Extent, Number, Read
from bwgen.signature import Size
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

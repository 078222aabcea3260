"""What a spec's read visits along two of its axes, as a matrix that the tile layer can move."""

from __future__ import annotations

from bwgen.fuse.problem import Axis, Coordinate, Read
from bwgen.signature import Size
from bwgen.tile import GlobalTensor, Matrix, Walk

_MATRIX_AXES = frozenset({Axis.M, Axis.N, Axis.K})


def matrix_of(tensor: GlobalTensor, read: Read, axes: tuple[Axis, Axis], sizes: tuple[Size, Size]) -> Matrix:
    outer = tuple(number for number, index in enumerate(read.indices) if not index.axes & _MATRIX_AXES)
    return Matrix(tensor, (_walk(read, axes[0], sizes[0]), _walk(read, axes[1], sizes[1])), outer)


def _walk(read: Read, axis: Axis, size: Size) -> Walk:
    match [(number, index) for number, index in enumerate(read.indices) if axis in index.axes]:
        case [(number, Coordinate(times=times, plus=plus, over=1))] if plus >= 0:
            return Walk(size, number, times, plus)
    return Walk(size)

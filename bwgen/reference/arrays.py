"""Reads, reductions and matrix products of NumPy arrays that broadcast against each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from bwgen.reference.numbers import Values, wrapped

_LEAST_I32, _GREATEST_I32 = -(2**31), 2**31 - 1


def gathered(array: Values, indices: list[Values]) -> Values:
    """The elements at these indices as float64, and zero where one is out of range."""
    if not array.size:
        return np.zeros(np.broadcast_shapes(*(index.shape for index in indices)))
    indices = [_collapsed(index) for index in indices]
    clipped = [np.clip(index, 0, length - 1) for index, length in zip(indices, array.shape, strict=True)]
    values = _taken(array, clipped)
    for index, inside in zip(indices, clipped, strict=True):
        if not np.array_equal(index, inside):
            values = np.where(index == inside, values, 0.0)
    return values


def _collapsed(index: Values) -> Values:
    """One value if all are the same, so that an expert's weight is read once for all of its rows."""
    return np.asarray(index.flat[0]) if index.size and (index == index.flat[0]).all() else index


def _taken(array: Values, indices: list[Values]) -> Values:
    """Axis by axis if each index lies along one of its own, which is many times as fast."""
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    lines = [index for index in indices if index.ndim]
    if any(len(line) != line.size for line in lines) or len({line.ndim for line in lines}) < len(lines):
        return np.asarray(array[tuple(indices)]).astype(np.float64)
    part = np.asarray(array[tuple(slice(None) if index.ndim else int(index) for index in indices)])
    for axis in sorted(range(len(lines)), key=lambda axis: lines[axis].size / part.shape[axis]):
        if not np.array_equal(lines[axis].ravel(), np.arange(part.shape[axis])):
            part = part.take(lines[axis].ravel(), axis)
    order = sorted(range(len(lines)), key=lambda axis: -lines[axis].ndim)
    return part.astype(np.float64).transpose(order).reshape(shape)


def reduced(function: str, values: Values, axis: int = 0) -> Values:
    integers = values.dtype == np.int64
    match function:
        case "max":
            return np.asarray(values.max(axis, initial=_LEAST_I32 if integers else -np.inf))
        case "min":
            return np.asarray(values.min(axis, initial=_GREATEST_I32 if integers else np.inf))
        case "argmax" if values.shape[axis]:
            return np.asarray(values.argmax(axis))
        case "argmax":
            return np.asarray(values.sum(axis), np.int64)
        case "logsumexp":
            top = values.max(axis, initial=-np.inf, keepdims=True)
            top = np.where(np.isfinite(top), top, 0)
            return np.asarray(np.log(np.exp(values - top).sum(axis)) + top.squeeze(axis))
    sums = np.asarray(values.sum(axis))
    return wrapped(sums) if integers else sums


def contracted(x: Values, y: Values, masks: Sequence[Values] = ()) -> Values:
    """`(x * y).sum(0)` by `matmul`, of the terms for which every mask holds."""
    if not masks:
        return _multiplied(x, y)
    for mask in masks:
        if np.broadcast(mask, y).size < np.broadcast(mask, x).size:
            x, y = y, x
        x = np.where(mask, x, 0)
    rest = tuple(range(1, x.ndim))
    finite = np.isfinite(x).all(rest) & np.isfinite(y).all(rest)
    if finite.all():
        return _multiplied(x, y)
    sums = _multiplied(x[finite], y[finite])
    for term in np.flatnonzero(~finite):  # a zero would not hide a NaN on the other side
        counts = reduce(np.logical_and, (mask[term] for mask in masks))
        sums = sums + np.where(counts, x[term] * y[term], 0)
    return sums


def zero_unless_selected(sums: Values, masks: Sequence[Values]) -> Values:
    """A sum of no terms is 0, though a factor that was taken out of it is not finite."""
    if not masks or np.isfinite(sums).all():
        return sums
    ones = np.ones((len(masks[0]), *[1] * (masks[0].ndim - 1)))
    return np.where(contracted(ones, ones, masks) > 0, sums, 0)


def _multiplied(x: Values, y: Values) -> Values:
    axes = range(1, x.ndim)
    rows = [axis for axis in axes if x.shape[axis] != 1 and y.shape[axis] == 1]
    columns = [axis for axis in axes if x.shape[axis] == 1 and y.shape[axis] != 1]
    batch = [axis for axis in axes if axis not in rows + columns]
    shape = np.broadcast_shapes(x.shape, y.shape)
    count, height, width = (math.prod(shape[axis] for axis in side) for side in (batch, rows, columns))
    left = x.transpose(*batch, *rows, *columns, 0).reshape(count, height, shape[0])
    right = y.transpose(*batch, 0, *rows, *columns).reshape(count, shape[0], width)
    order = batch + rows + columns
    sums: Any = (_for_blas(left) @ _for_blas(right)).reshape([shape[axis] for axis in order])
    return np.asarray(sums.transpose([order.index(axis) for axis in axes]))


def _for_blas(matrices: Values) -> Values:
    return matrices if matrices.itemsize in matrices.strides[1:] else np.ascontiguousarray(matrices)

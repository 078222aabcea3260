"""A spec evaluated by NumPy, in float64 and int64, over its own indices. It knows nothing of M, N and K."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bwgen import formats
from bwgen.errors import SpecError
from bwgen.isa.formats import F32
from bwgen.lang import Spec
from bwgen.lang.factors import Factors, Operand, factors_of, is_widened
from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Kind, Number, Read
from bwgen.lang.terms import Equation, Group, Index, Position, Reduce
from bwgen.reference.numbers import Values, applied, rounded, saturated, wrapped
from bwgen.signature import Tensor, extent

Selection = Mapping[str, Sequence[Any]]  # for an output, the positions along each of its axes

_TYPES: dict[Kind, type] = {"f32": np.float64, "i32": np.int64, "bool": np.bool_}


def reference(spec: Spec, dims: Mapping[str, int], inputs: Mapping[str, Any]) -> dict[str, Values]:
    """Each `out` and `inout`, in the order declared. Floating-point results are not rounded."""
    with np.errstate(all="ignore"):
        results = {eq.tensor.name: scope.result(eq) for eq, scope in scopes(spec, dims, inputs)}
    return {tensor.name: results[tensor.name] for tensor in spec.tensors if tensor.role != "in"}


def scopes(
    spec: Spec, dims: Mapping[str, int], inputs: Mapping[str, Any], at: Selection | None = None
) -> Iterator[tuple[Equation, Scope]]:
    spec.require_equations()
    arrays = {t.name: elements(t, dims, inputs[t.name]) for t in spec.tensors if t.role != "out"}
    shared: dict[object, Scope] = {}
    for equation in spec.mathematics.equations:
        every = [np.arange(extent(size, dims)) for size in equation.indices.values()]
        grid = np.ix_(*(np.asarray(axis, np.int64) for axis in (at or {}).get(equation.tensor.name, every)))
        scope = Scope(arrays, dims, dict(zip(equation.indices, grid, strict=True)))
        yield equation, shared.setdefault((*equation.indices, *(axis.tobytes() for axis in grid)), scope)


def elements(tensor: Tensor, dims: Mapping[str, int], argument: Any) -> Values:
    """An argument in any form that a call takes, as an array of the declared shape and type."""
    shape, format = tuple(extent(size, dims) for size in tensor.shape), tensor.format
    if tensor.by_value:
        return np.asarray(argument).astype(format.dtype_name)
    array = np.asarray(formats.decompress(argument) if tensor.sparse else argument)
    if tensor.blocked:
        array = formats.unblock_scales(array, shape)
    if format.bits < 8 and array.dtype == np.uint8 and shape:
        axis = next((axis for axis, length in enumerate(shape) if array.shape[axis] != length), -1)
        array = np.moveaxis(formats.unpack(np.moveaxis(array, axis, -1), format.name, shape[axis]), -1, axis)
    elif array.dtype in (np.uint8, np.bool_) or array.dtype.name.startswith("void"):
        array = array.view(format.dtype_name)
    return array.reshape(shape)


class Scope:
    """The values of expressions for every combination of some indices, each along an axis of its own."""

    def __init__(self, arrays: dict[str, Values], dims: Mapping[str, int], grid: dict[Index, Values]) -> None:
        self.arrays, self.dims, self.grid = arrays, dims, grid
        self.shape = np.broadcast_shapes(*(positions.shape for positions in grid.values()))
        self._values: dict[Expr, Values] = {}

    def result(self, equation: Equation) -> Values:
        value, format = self.value(equation.value), equation.tensor.format
        stored = saturated(value.astype(np.float64), format) if format.is_float else rounded(value, format)
        return np.array(np.broadcast_to(stored, self.shape))

    def value(self, expr: Expr) -> Values:
        if expr not in self._values:
            self._values[expr] = np.asarray(self._evaluated(expr), _TYPES[expr.kind])
        return self._values[expr]

    def inside(self, total: Reduce) -> Scope:
        """The scope of a reduction's body. Its index lies along a new first axis."""
        positions = np.arange(extent(total.size, self.dims)).reshape(-1, *[1] * len(self.shape))
        return Scope(self.arrays, self.dims, {**self.grid, total.index: positions})

    def whole(self, values: Values) -> Values:
        """The values with every axis of this scope, and the first at its full length."""
        values = values.reshape((1,) * (len(self.shape) - values.ndim) + values.shape)
        return np.broadcast_to(values, (self.shape[0], *values.shape[1:]))

    def product(
        self, total: Reduce, factors: Factors, each: Callable[[Values], Values] = np.asarray
    ) -> Values:
        """The sum of the operands' products, one run of rows at a time. `each` is applied to the operands."""
        group = factors.group
        if group is None or self.value(group).size <= 1:
            inside, (x, y) = self.inside(total), factors.operands
            inside._values |= {node: v for node, v in self._values.items() if isinstance(node, Group)}
            return _contracted(each(inside._operand(x, y)), each(inside._operand(y, x)))
        runs, rows = self.value(group), self.grid[group.index]
        axis, sums = int(np.argmax(rows.shape)) - rows.ndim, np.zeros(self.shape)
        for run in np.unique(runs):
            chosen = np.flatnonzero(runs == run)
            part = Scope(self.arrays, self.dims, {**self.grid, group.index: rows.take(chosen, axis)})
            part._values[group] = np.asarray(run)
            np.swapaxes(sums, 0, axis)[chosen] = np.swapaxes(part.product(total, factors, each), 0, axis)
        return sums

    def _evaluated(self, expr: Expr) -> Any:
        match expr:
            case Number():
                return expr.value
            case Extent():
                return extent(expr.size, self.dims)
            case Position():
                return self.grid[expr.index]
            case Group():
                ends = np.maximum.accumulate(self.arrays[expr.ends.name])
                return np.searchsorted(ends, self.grid[expr.index], side="right")
            case Read():
                return gathered(self.arrays[expr.tensor.name], [self.value(index) for index in expr.indices])
            case Apply():
                return applied(expr.function, *map(self.value, expr.operands))
            case Cast():
                return rounded(self.value(expr.operand), expr.format)
        assert isinstance(expr, Reduce)
        if factors := product_factors(expr):
            return self._scaled_product(expr, factors)
        inside = self.inside(expr)
        return reduced(expr.function, inside.whole(inside.value(expr.body)))

    def _scaled_product(self, total: Reduce, factors: Factors) -> Values:
        value = self.product(total, factors)
        if total.kind == "i32":
            value = wrapped(value.astype(np.int64))
        for function, others in (("*", factors.multipliers), ("/", factors.divisors)):
            for other in others:
                value = applied(function, value, self.value(other))
        if group := factors.group:
            return np.where(self.value(group) < len(self.arrays[group.ends.name]), value, 0)
        return value

    def _operand(self, operand: Operand, other: Operand) -> Values:
        values = self.value(operand.read).astype(np.float64, copy=False)
        if operand.scale:
            values = values * self.value(operand.scale)
            if is_widened(operand.read, other.read):
                values = rounded(rounded(values, F32), other.read.tensor.format)
        return self.whole(values)


def product_factors(total: Reduce) -> Factors | None:
    try:
        return factors_of(total)
    except SpecError:
        return None


def gathered(array: Values, indices: list[Values]) -> Values:
    """The elements at these indices as float64, and zero where one is out of range."""
    if not array.size:
        return np.zeros(np.broadcast_shapes(*(index.shape for index in indices)))
    clipped = [np.clip(index, 0, length - 1) for index, length in zip(indices, array.shape, strict=True)]
    values = np.asarray(array[tuple(clipped)]).astype(np.float64)
    for index, inside in zip(indices, clipped, strict=True):
        if not np.array_equal(index, inside):
            values = np.where(index == inside, values, 0.0)
    return values


def reduced(function: str, values: Values, axis: int = 0) -> Values:
    integers = values.dtype == np.int64
    if function == "max":
        return np.asarray(values.max(axis, initial=-(2**31) if integers else -np.inf))
    sums = np.asarray(values.sum(axis))
    return wrapped(sums) if integers else sums


def _contracted(x: Values, y: Values) -> Values:
    """`(x * y).sum(0)` by `matmul`."""
    axes = range(1, x.ndim)
    rows = [axis for axis in axes if x.shape[axis] != 1 and y.shape[axis] == 1]
    columns = [axis for axis in axes if x.shape[axis] == 1 and y.shape[axis] != 1]
    batch = [axis for axis in axes if axis not in rows + columns]
    shape = np.broadcast_shapes(x.shape, y.shape)
    count, height, width = (math.prod(shape[axis] for axis in side) for side in (batch, rows, columns))
    left = x.transpose(*batch, *rows, *columns, 0).reshape(count, height, shape[0])
    right = y.transpose(*batch, 0, *rows, *columns).reshape(count, shape[0], width)
    order = batch + rows + columns
    sums: Values = (left @ right).reshape([shape[axis] for axis in order])
    return sums.transpose([order.index(axis) for axis in axes])

"""A spec's outputs, evaluated by NumPy in float64 and int64. It knows nothing of M, N and K."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bwgen.formats.packing import unpack
from bwgen.formats.scales import unblock_scales
from bwgen.formats.sparsity import decompress
from bwgen.isa.formats import E8M0, Format
from bwgen.lang import Spec
from bwgen.lang.terms import Equation
from bwgen.reference.arrays import gathered, reduced
from bwgen.reference.context import Context
from bwgen.reference.numbers import Values, rounded, saturated, wrapped
from bwgen.reference.places import Grid, places_of, reaching
from bwgen.reference.scope import Scope
from bwgen.signature import Tensor, extent

__all__ = ["Scope", "Selection", "elements", "gathered", "reduced", "reference", "scopes"]

Selection = Mapping[str, Sequence[Any]]  # for an output, the positions along each of its axes


def reference(spec: Spec, dims: Mapping[str, int], inputs: Mapping[str, Any]) -> dict[str, Values]:
    """Each `out` and `inout`, in the order declared. Floating-point results are not rounded, but for e8m0."""
    evaluation, results = Evaluation(spec, dims, inputs), {}
    with np.errstate(all="ignore"):
        for tensor in evaluation.equations:
            results[tensor.name] = evaluation.result(tensor)
    return {tensor.name: results[tensor.name] for tensor in spec.tensors if tensor.role != "in"}


def scopes(
    spec: Spec, dims: Mapping[str, int], inputs: Mapping[str, Any]
) -> Iterator[tuple[Equation, Scope]]:
    """Each equation, over all of its indices."""
    evaluation = Evaluation(spec, dims, inputs)
    for tensor, equations in evaluation.equations.items():
        yield from ((each, evaluation.scope(each, evaluation.grid(tensor))) for each in equations)
        evaluation.result(tensor)


def elements(tensor: Tensor, dims: Mapping[str, int], argument: Any) -> Values:
    """An argument in any form that a call takes, as an array of the declared shape and type."""
    shape, format = tuple(extent(size, dims) for size in tensor.shape), tensor.format
    if tensor.by_value:
        return np.asarray(argument).astype(format.dtype_name)
    array = np.asarray(decompress(argument, format.name) if tensor.sparse else argument)
    if tensor.blocked and array.itemsize == 1:
        array = unblock_scales(array, shape)
    if format.bits < 8 and array.dtype == np.uint8 and shape:
        axis = next((axis for axis, length in enumerate(shape) if array.shape[axis] != length), -1)
        array = np.moveaxis(unpack(np.moveaxis(array, axis, -1), format.name, shape[axis]), -1, axis)
    elif array.dtype in (np.uint8, np.bool_) or array.dtype.name.startswith("void"):
        array = array.view(format.dtype_name)
    return array.reshape(shape)


def unrounded(values: Values, format: Format) -> Values:
    """A result as the reference gives it."""
    is_rounded = format == E8M0 or not format.is_float
    return rounded(values, format) if is_rounded else saturated(values.astype(np.float64), format)


class Evaluation:
    """A spec on some inputs. `equations` has those of each output, which reads only the outputs before it."""

    def __init__(self, spec: Spec, dims: Mapping[str, int], inputs: Mapping[str, Any]) -> None:
        spec.require_equations()
        arrays = {t.name: elements(t, dims, inputs[t.name]) for t in spec.tensors if t.role != "out"}
        tf32 = spec.mathematics.options.get("precision", ("",))[0] == "tf32"
        self.context, self.equations = Context(arrays, dims, tf32), dict[Tensor, list[Equation]]()
        for equation in spec.mathematics.equations:
            self.equations[equation.tensor] = [*self.equations.pop(equation.tensor, []), equation]
        self._scopes: dict[object, Scope] = {}

    def grid(self, tensor: Tensor, at: Selection | None = None) -> Grid:
        every = [np.arange(extent(size, self.context.dims)) for size in tensor.shape]
        return [np.unique(np.asarray(axis, np.int64)) for axis in (at or {}).get(tensor.name, every)]

    def scope(self, equation: Equation, grid: Grid) -> Scope:
        """Over those values of its indices that can write to the grid."""
        positions = reaching(self.context, equation, grid)
        key = (*positions, *(axis.tobytes() for axis in positions.values()))
        return self._scopes.setdefault(key, Scope.over(self.context, positions))

    def before(self, tensor: Tensor, grid: Grid) -> Values:
        """What an output holds where nothing writes it."""
        if tensor.role == "out":
            return np.zeros([len(axis) for axis in grid])
        return np.array(self.context.arrays[tensor.name][np.ix_(*grid)], np.float64, order="C")

    def result(self, tensor: Tensor) -> Values:
        """All of an output, which later equations then read as it is stored."""
        result = self.values(tensor, self.grid(tensor))
        if tensor.role == "out":
            self.context.arrays[tensor.name] = rounded(result, tensor.format)
        return result

    def values(self, tensor: Tensor, grid: Grid) -> Values:
        """Of two writes to one place, the later stays."""
        equations = self.equations[tensor]
        if equations[0].is_plain:
            scope = self.scope(equations[0], grid)
            values = unrounded(scope.value(equations[0].value), tensor.format)
            return np.array(np.broadcast_to(values, scope.shape))
        values = self.before(tensor, grid)
        if self.adds_integers(tensor):
            values = values.astype(np.int64)
        for equation in equations:
            scope = self.scope(equation, grid)
            places = places_of([scope.value(each) for each in equation.subscripts], grid, scope.shape)
            terms = np.broadcast_to(scope.value(equation.value), scope.shape)[places >= 0]
            if equation.adds:
                np.add.at(values.reshape(-1), places[places >= 0], terms)
            else:
                values.reshape(-1)[places[places >= 0]] = terms
        return unrounded(wrapped(values) if values.dtype == np.int64 else values, tensor.format)

    def adds_integers(self, tensor: Tensor) -> bool:
        equations = self.equations[tensor]
        return not tensor.format.is_float and all(
            each.adds and each.value.kind == "i32" for each in equations
        )

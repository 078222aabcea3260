"""A Problem evaluated as its documentation says, one term of each sum at a time."""

from functools import cache

import numpy as np

from bwgen.fuse.problem import Apply, Axis, Cast, Coordinate, Extent, InRun, Number, Product, Read, Run
from bwgen.isa.formats import BF16, F16, F32
from bwgen.reference.numbers import applied, rounded, saturated
from bwgen.reference.reference import elements, gathered, reduced
from bwgen.signature import extent

TYPES = {"f32": np.float64, "i32": np.int64, "bool": np.bool_}


def evaluator(problem, dims, inputs):
    """Two functions: an expression's values over all the axes, and a reduction of those along one."""
    axes = list(problem.sizes)
    grid = dict(zip(axes, np.ix_(*(np.arange(extent(problem.sizes[a], dims)) for a in axes)), strict=True))

    def operand(own, other):
        values = gathered(inputs[own.table.name], [value(own.read)]) if own.table else value(own.read)
        factors = {"zero": 0, "scale": 1, "offset": 0} | {name: value(x) for name, x in own.factors.items()}
        values = (values - factors["zero"]) * factors["scale"] + factors["offset"] * (
            -1 if own.subtracts else 1
        )
        if own.zero or own.offset or own.table:  # the reference leaves a formula's rounding to the judge
            return values
        widened = own.read.tensor.format.bits <= 8 and other.read.tensor.format in (BF16, F16)
        return rounded(rounded(values, F32), other.read.tensor.format) if widened else values

    def over(axis, function, values):
        whole = np.broadcast_arrays(values, grid[axis])[0]
        return np.expand_dims(reduced(function, whole, axes.index(axis)), axes.index(axis))

    def evaluated(expr):
        match expr:
            case Number():
                return expr.value
            case Extent():
                return extent(expr.size, dims)
            case Coordinate():
                return (grid[expr.axis] * expr.times + expr.plus) // expr.over
            case Run():
                return (grid[expr.axis][..., None] >= inputs[expr.ends.name]).sum(-1)
            case InRun():
                return np.where(value(expr.run) < len(inputs[expr.run.ends.name]), value(expr.operand), 0)
            case Read():
                return gathered(
                    elements(expr.tensor, dims, inputs[expr.tensor.name]), [*map(value, expr.indices)]
                )
            case Apply():
                return applied(expr.function, *map(value, expr.operands))
            case Cast():
                return rounded(value(expr.operand), expr.format)
            case Product():
                a, b = problem.products[expr.number]
                return over(Axis.K, "sum", operand(a, b) * operand(b, a))

    @cache
    def value(expr):
        return np.asarray(evaluated(expr), TYPES[expr.kind])

    return value, over


def solve(problem, dims, inputs):
    value, over = evaluator(problem, dims, inputs)
    outputs = {
        t.name: np.full([extent(s, dims) for s in t.shape], np.nan) for t in problem.tensors if t.role != "in"
    }
    with np.errstate(all="ignore"):
        results = [(store.target, value(store.value)) for store in problem.stores]
        results += [(r.target, over(r.over, r.function, value(r.value))) for r in problem.reductions]
        for target, values in results:
            format = target.tensor.format
            stored = saturated(values, format) if format.is_float else rounded(values, format)
            stored, *indices = np.broadcast_arrays(stored, *map(value, target.indices))
            outputs[target.tensor.name][tuple(indices)] = stored if indices else stored.item()
    return outputs

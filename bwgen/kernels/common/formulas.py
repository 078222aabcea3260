"""A spec's formulas, evaluated at one point of its indices."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence

from bwgen import tile
from bwgen.fuse.problem import Apply, Axis, Cast, Coordinate, Expr, Extent, InRun, Number, Product, Read, Run
from bwgen.tile import Condition, GlobalTensor, Int, Matrix, Reg, Window

FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": tile.floor_divide,
    "%": tile.remainder,
    "neg": operator.neg,
    "fma": tile.fma,  # which only a planner writes
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": tile.where,
    "maximum": tile.maximum,
    "minimum": tile.minimum,
    "abs": abs,
    "round": tile.rint,
    "floor": tile.floor,
    "ceil": tile.ceil,
    "exp": tile.exp,
    "exp2": tile.exp2,
    "log": tile.log,
    "log2": tile.log2,
    "sin": tile.sin,
    "cos": tile.cos,
    "uniform": tile.uniform,
    "softplus": tile.softplus,
    "sqrt": tile.sqrt,
    "rsqrt": tile.rsqrt,
    "tanh": tile.tanh,
    "erf": tile.erf,
    "sigmoid": tile.sigmoid,
    "relu": tile.relu,
    "gelu": tile.gelu,
    "gelu_tanh": tile.gelu_tanh,
    "silu": tile.silu,
    "relu_grad": tile.relu_grad,
    "gelu_grad": tile.gelu_grad,
    "gelu_tanh_grad": tile.gelu_tanh_grad,
    "silu_grad": tile.silu_grad,
}

MERGES = {
    "sum": tile.ADD,
    "max": tile.MAX,
    "min": tile.MIN,
    "logsumexp": tile.NATURAL_LOGSUMEXP,
    "argmax": tile.ARGMAX,
}


def operation(expr: Expr, value: Callable[[Expr], Reg]) -> Reg:
    """An expression that means the same at any point, given the values of its operands there."""
    match expr:
        case Number(kind="f32", value=number):
            return tile.held(float(number))
        case Number(kind="bool", value=number):
            return tile.held(bool(number))
        case Apply(function="//" | "%" as function, operands=(x, Number(value=divisor))):
            return FUNCTIONS[function](value(x), divisor)
        case Apply(function=function, operands=operands):
            return FUNCTIONS[function](*map(value, operands))
        case Cast(format=format, operand=operand):
            return tile.cast(value(operand), format)
        case Number(value=number):
            return tile.held(number)
    assert isinstance(expr, Extent)
    return tile.held(tile.extent(expr.size))


class Point:
    """`known` has values that the caller got another way. An `inout` tensor is read only where `owned`."""

    def __init__(
        self,
        tensors: Mapping[str, GlobalTensor],
        places: Mapping[Axis, Int],
        run: Int,
        products: Sequence[Reg] = (),
        known: Mapping[Expr, Reg] | None = None,
        owned: Condition = True,
    ) -> None:
        self.tensors, self.places, self.run, self.products, self.owned = tensors, places, run, products, owned
        self._values: dict[Expr, Reg] = dict(known or {})

    def at(
        self,
        places: Mapping[Axis, Int],
        products: Sequence[Reg] = (),
        known: Mapping[Expr, Reg] | None = None,
        owned: Condition = True,
    ) -> Point:
        """Another point, with these places changed."""
        return Point(self.tensors, {**self.places, **places}, self.run, products, known, owned)

    def index(self, expr: Expr) -> Int:
        match expr:
            case Number(value=int(value)):
                return value
            case Extent(size=size):
                return tile.extent(size)
            case Run():
                return self.run
            case Coordinate(axis=axis, times=times, plus=plus, over=over):
                place = self.places[axis] * times + plus
                signed = plus < 0 and over > 1 and isinstance(place, Reg)
                return tile.floor_divide(tile.held(place), over) if signed else place // over
        return self.value(expr)

    def indices(self, read: Read) -> list[Int]:
        return [self.index(index) for index in read.indices]

    def window(
        self,
        read: Read,
        matrix: Matrix,
        axes: tuple[Axis, Axis],
        corner: tuple[Int, Int],
        per_column: int = 1,
    ) -> Window:
        """On what `read` visits along two axes. A column may stand for several places, as a scale's does."""

        def lookup(row: Int, column: Int) -> list[Int]:
            return self.at({axes[0]: row, axes[1]: column * per_column}).indices(read)

        return Window(matrix, corner, tuple(self.index(read.indices[axis]) for axis in matrix.outer), lookup)

    def write(self, target: Read, value: Reg, guard: Condition) -> None:
        self.tensors[target.tensor.name].write(self.indices(target), value, guard)

    def value(self, expr: Expr) -> Reg:
        if expr not in self._values:
            self._values[expr] = self._evaluate(expr)
        return self._values[expr]

    def _evaluate(self, expr: Expr) -> Reg:
        match expr:
            case Product(number=number):
                return self.products[number]
            case InRun(operand=operand, run=run):
                return tile.where(self.run < tile.extent(run.ends.shape[0]), self.value(operand), 0)
            case Read(tensor=tensor) if tensor.by_value:
                return self.tensors[tensor.name][()]
            case Read(tensor=tensor):
                guard = self.owned if tensor.role == "inout" else True
                return self.tensors[tensor.name].read(self.indices(expr), guard, unchanged=True)
            case Run() | Coordinate():
                return tile.held(self.index(expr))
        return operation(expr, self.value)

"""A nest's formulas, at all the points that one thread has at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

from bwgen import tile
from bwgen.kernels.common.formulas import FUNCTIONS, operation
from bwgen.kernels.rows.nest import Axis, Loop, Place, Store, under
from bwgen.kernels.rows.plan import RowsPlan
from bwgen.lang.nodes import Apply, Cast, Expr, Number, Read
from bwgen.tile import Condition, GlobalTensor, Int, Reg

Point = Mapping[Axis, int]  # which of this thread's places it has along each axis


@dataclass(frozen=True)
class _Places:
    positions: Sequence[Int]
    inside: list[Condition]


class Batch:
    """A value is computed once for each point of the axes that it depends on."""

    def __init__(self, plan: RowsPlan, tensors: Mapping[str, GlobalTensor]) -> None:
        self.plan, self.tensors = plan, tensors
        self.is_last_visit = False  # to a long row, whose elements should then make room in L2 for others'
        self._places: dict[Axis, _Places] = {}
        self._values: dict[tuple[object, ...], Reg] = {}

    @contextmanager
    def at(self, loop: Loop, corner: Sequence[Int], is_only: bool) -> Iterator[None]:
        """One lap. Its values outlive it only if it is the loop's only one."""
        places, values = self._places, self._values
        self._places = places | {a: self._along(a, first) for a, first in zip(loop.axes, corner, strict=True)}
        self._values = values if is_only else dict(values)
        yield
        self._places, self._values = places, values

    def _along(self, axis: Axis, corner: Int) -> _Places:
        spread, size = self.plan.spreads[axis], tile.extent(axis.size)
        thread = tile.thread_index() // spread.stride % spread.threads
        first, pitch = (
            tile.named(f"at_{axis.name}", corner + thread * spread.vector),
            spread.vector * spread.threads,
        )
        positions = [first + (n // spread.vector * pitch + n % spread.vector) for n in range(spread.points)]
        always = isinstance(size, int) and size % spread.span == 0 < size and isinstance(corner, int)
        firsts = [positions[n - n % spread.together] for n in range(spread.points)]
        return _Places(positions, [always or tile.within(position, size) for position in firsts])

    def points(self, axes: Sequence[Axis] | frozenset[Axis]) -> list[Point]:
        ordered = [axis for axis in self._places if axis in axes]
        numbers = product(*(range(self.plan.spreads[axis].points) for axis in ordered))
        return [dict(zip(ordered, each, strict=True)) for each in numbers]

    def position(self, axis: Axis, point: Point) -> Int:
        return self._places[axis].positions[point[axis]]

    def is_inside(self, axes: Sequence[Axis] | frozenset[Axis], point: Point) -> Condition:
        return tile.all_of(*(own.inside[point[a]] for a, own in self._places.items() if a in axes))

    def has(self, expr: Expr) -> bool:
        return (expr, *[0] * len(expr.axes)) in self._values

    def put(self, expr: Expr, point: Point, value: Reg) -> None:
        self._values[expr, *(point[axis] for axis in expr.axes)] = value

    def hoist(self, roots: Sequence[Expr]) -> None:
        """Evaluates all under these that the loops at hand decide, ahead of the loops inside them."""
        for expr in under(roots, lambda expr: not expr.axes <= self._places.keys()):
            for point in self.points(expr.axes) if expr.axes <= self._places.keys() else ():
                self.value(expr, point)

    def value(self, expr: Expr, point: Point) -> Reg:
        key = expr, *(point[axis] for axis in expr.axes)
        if key not in self._values:
            if isinstance(expr, Read):
                self._values[key] = self._read(expr, point)
            elif isinstance(expr, Place) or _is_linear(expr):
                self._values[key] = tile.held(self._index(expr, point))
            elif quotient := _rounded_quotient(expr):
                self._values[key] = tile.divide(*(self.value(each, point) for each in quotient.children))
            else:
                self._values[key] = operation(expr, lambda operand: self.value(operand, point))
        return self._values[key]

    def _index(self, expr: Expr, point: Point) -> Int:
        """Numbers stay numbers, so that they fold into addresses."""
        match expr:
            case Number(value=int(number)):
                return number
            case Place(axis=axis):
                return self.position(axis, point)
            case Apply(function=function, operands=operands) if _is_linear(expr):
                left, right = (
                    int(x.value) if isinstance(x, Number) else self.value(x, point) for x in operands
                )
                return FUNCTIONS[function](left, right)
        return self.value(expr, point)

    def _indices(self, access: Read, point: Point) -> list[Int]:
        return [self._index(index, point) for index in access.indices]

    def _tensor(self, access: Read) -> GlobalTensor:
        tensor = self.tensors[access.tensor.name]
        return tensor.streamed() if self.is_last_visit and access.axes >= self._places.keys() else tensor

    def _read(self, read: Read, point: Point) -> Reg:
        tensor, vector = self._tensor(read), self.plan.vectors.get(read)
        if read.tensor.by_value:
            return tensor[()]
        number = point[vector.axis] % vector.group if vector else 0
        first = {**point, vector.axis: point[vector.axis] - number} if vector else point
        indices, inside = self._indices(read, first), self.is_inside(read.axes, first)
        if vector is None or not vector.step:
            return tensor.read(indices, inside, unchanged=True)
        assert tensor.adjacent is not None
        access, element = divmod(vector.skip + vector.step * number, vector.width)
        indices[tensor.adjacent] = indices[tensor.adjacent] + (access * vector.width - vector.skip)
        return tensor.read_vector(indices, vector.width, inside, unchanged=True)[element]

    def store(self, store: Store, guard: Condition) -> None:
        tensor, vector = self._tensor(store.target), self.plan.vectors.get(store.target)
        tensor = tensor.contended() if store.is_contended else tensor
        axes = [axis for loop in store.loop.path for axis in loop.axes]
        for point in self.points(axes):
            if vector and point[vector.axis] % vector.group:
                continue
            group = (
                [{**point, vector.axis: point[vector.axis] + n} for n in range(vector.group)]
                if vector
                else [point]
            )
            values = [self.value(store.value, each) for each in group]
            inside = tile.all_of(guard, self.is_inside(axes, point))
            tensor.write_vector(self._indices(store.target, point), values, inside, store.adds)


def _rounded_quotient(expr: Expr) -> Expr | None:
    """`f32(x / y)` asks for the nearest f32, which a bare `/` may miss by two places."""
    match expr:
        case Cast(format=tile.F32, operand=Apply(function="/") as quotient):
            return quotient
    return None


def _is_linear(expr: Expr) -> bool:
    """Whether it adds a small number to an i32, or multiplies one by it."""
    if not (isinstance(expr, Apply) and expr.kind == "i32" and expr.function in ("+", "-", "*")):
        return False
    numbers = [operand.value for operand in expr.operands if isinstance(operand, Number)]
    return len(numbers) == 1 and abs(numbers[0]) < 1 << 20

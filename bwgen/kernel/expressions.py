"""The spec's expressions, evaluated at one position, and the global memory that they read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bwgen.fuse.problem import Apply, Axis, Cast, Coordinate, Expr, InRun, Number, Product, Read, Run
from bwgen.ir.values import Condition, Int, Reg, Type
from bwgen.isa.formats import E8M0
from bwgen.kernel import codec
from bwgen.kernel.context import Kernel
from bwgen.kernel.functions import FUNCTIONS, floor_divide
from bwgen.signature import Tensor


class Position:
    """`known` has values that the caller got another way. An `inout` tensor is read only where `owned`."""

    def __init__(
        self,
        k: Kernel,
        places: Mapping[Axis, Int],
        run: Int,
        products: Sequence[Reg] = (),
        known: Mapping[Expr, Reg] | None = None,
        owned: Condition = True,
    ) -> None:
        self.k, self.b = k, k.b
        self.places, self.run, self.products, self.owned = places, run, products, owned
        self._values: dict[Expr, Reg] = dict(known or {})

    def index(self, expr: Expr) -> Int:
        match expr:
            case Number(value=int(value)):
                return value
            case Run():
                return self.run
            case Coordinate(axis=axis, times=times, plus=plus, over=over):
                place = self.places[axis] * times + plus
                signed = plus < 0 and over > 1 and isinstance(place, Reg)
                return floor_divide(self.b, self.b.held(place), over) if signed else place // over
        return self.value(expr)

    def value(self, expr: Expr) -> Reg:
        if expr not in self._values:
            self._values[expr] = self._evaluate(expr)
        return self._values[expr]

    def _evaluate(self, expr: Expr) -> Reg:
        match expr:
            case Number(kind="f32", value=value):
                return self.b.held(float(value))
            case Number(kind="bool", value=value):
                return self.b.held(bool(value))
            case Product(number=number):
                return self.products[number]
            case Apply(function=function, operands=operands):
                return FUNCTIONS[function](self.b, *map(self.value, operands))
            case InRun(operand=operand, run=run):
                inside, total = self.run < self.k.extent(run.ends.shape[0]), self.value(operand)
                return self.b.held(self.b.select(inside, total, 0 if expr.kind == "i32" else 0.0))
            case Cast(format=format, operand=operand):
                return codec.cast(self.b, format, self.value(operand))
            case Read(tensor=Tensor(by_value=True) as tensor):
                return self.k.scalar(tensor)
            case Read(tensor=tensor):
                element = codec.decode(self.b, tensor.format, self.code(expr))
                has_zero = tensor.format is not E8M0
                return element if has_zero else self.b.held(self.b.select(self.locate(expr)[2], element, 0.0))
        return self.b.held(self.index(expr))

    def code(self, read: Read, guard: Condition = True) -> Reg:
        """An element's bits, or zeros if it lies outside the tensor or `guard` is false."""
        b, tensor = self.b, read.tensor
        address, shift, inside = self.locate(read)
        guard = b.all(guard, inside, self.owned if tensor.role == "inout" else True)
        bits = tensor.format.bits

        def load() -> Reg:
            type = Type.F32 if bits == 32 and tensor.format.is_float else Type.I32
            (word,) = b.load("global", address, max(bits // 8, 1), guard=guard, type=type)
            if bits == 6:
                word |= b.load("global", address + 1, 1, guard=b.all(guard, shift > 2))[0] << 8
            return word if bits >= 8 else b.compute("bfe.u32", Type.I32, word, shift, bits)

        return b.once(("element", address, shift, guard), load)

    def locate(self, read: Read) -> tuple[Reg, Int, Condition]:
        """An element's address, its bit within that byte, and whether the tensor has it."""
        k, b, tensor = self.k, self.b, read.tensor
        indices = [self.index(index) for index in read.indices]
        inside = b.all(*(b.within(i, k.extent(size)) for i, size in zip(indices, tensor.shape, strict=True)))
        return (*element_address(k, tensor, indices), inside)


def element_address(k: Kernel, tensor: Tensor, indices: Sequence[Int]) -> tuple[Reg, Int]:
    b, bits = k.b, tensor.format.bits
    adjacent = dict(k.plan.adjacent).get(tensor.name)
    if tensor.blocked:
        *leading, row, scale = indices
        indices = [*leading, row // 128, scale // 4 * 512 + row % 32 * 16 + row // 32 % 4 * 4 + scale % 4]
        adjacent = len(indices) - 1
    address = k.pointer(tensor)
    for axis, index in enumerate(indices):
        if axis != adjacent:
            address += b.widen(index, k.stride(tensor, axis))
    if adjacent is None:
        return address, 0
    if bits >= 8:
        return address + b.widen(indices[adjacent], bits // 8), 0
    pairs_of_bits = indices[adjacent] * (bits // 2)
    return address + b.widen(pairs_of_bits // 4), pairs_of_bits % 4 * 2

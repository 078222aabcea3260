"""Tiles in registers, and arithmetic on them element by element."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import wraps
from math import prod
from typing import Any, TypeVar, overload

from bwgen.ir.builder import Builder, as_type, type_of
from bwgen.ir.launch import Formula
from bwgen.ir.values import Int, Reg, Type, Value, in_place
from bwgen.isa.formats import F32, I32, Format
from bwgen.tile import codec
from bwgen.tile.cluster import Side
from bwgen.tile.layouts import Layout, offset_of
from bwgen.tile.origin import check_kind, misuse
from bwgen.tile.trace import trace

BOOL = Format("bool", 32, "bool")
_FORMATS = {Type.F32: F32, Type.I32: I32, Type.PRED: BOOL}
F = TypeVar("F", bound=Callable[..., Any])


def register_type(format: Format) -> Type:
    """Of the registers that hold a format. Narrow ones are packed in plain words."""
    return Type.PRED if format is BOOL else Type.F32 if format.is_float and format.bits == 32 else Type.I32


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., RegisterTile]:
    def method(self: RegisterTile, *other: Any) -> RegisterTile:
        return apply(function, *((*other, self) if reflected else (self, *other)))

    return method


class RegisterTile:
    """Values with a layout. Arithmetic is in f32 or i32, and a tile of one row or column broadcasts."""

    __slots__ = ("format", "layout", "pitch", "registers")

    def __init__(self, layout: Layout, format: Format, registers: Sequence[Reg], pitch: int = 0) -> None:
        """Each register has as many elements, `pitch` bits apart from its low end, and zeros above them."""
        self.layout, self.format, self.registers = layout, format, tuple(registers)
        self.pitch = pitch or format.bits

    @staticmethod
    def of(layout: Layout, values: Sequence[Value]) -> RegisterTile:
        """From a value for each of the layout's cells."""
        b = trace().b
        if len(values) != len(layout.cells):
            raise misuse(
                "wrong-layout", f"a thread holds {len(layout.cells)} values of {layout}, not {len(values)}"
            )
        registers = [value if isinstance(value, Reg) else b.held(value) for value in values]
        return RegisterTile(layout, _FORMATS[type_of(*registers)], registers)

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape

    @property
    def per_register(self) -> int:
        return len(self.layout.cells) // len(self.registers)

    @property
    def values(self) -> Sequence[Reg]:
        """This thread's elements as f32 or i32, in the order of the layout's cells."""
        b = self._ready()
        if self.format.bits == 32:
            return self.registers
        shifts = range(0, self.per_register * self.pitch, self.pitch)
        return [codec.decode(b, self.format, word, shift) for word in self.registers for shift in shifts]

    def _ready(self) -> Builder:
        t = trace()
        t.flight.wait_to_read(self.registers)
        return t.b

    def words(self, format: Format, length: int) -> list[Sequence[Reg]]:
        """Each `length` of cells, rounded to a format and packed."""
        b, each = self._ready(), self.per_register
        if format is self.format and length % each == 0:
            groups = _groups(self.registers, length // each)
            return (
                groups if each * self.pitch == 32 else [codec.pack(b, g, each * self.pitch) for g in groups]
            )
        return [codec.encode(b, format, group) for group in _groups(self.values, length)]

    def to(self, format: Format) -> RegisterTile:
        """Rounded as a store would. A narrow format is packed, as the tensor cores and memory take it."""
        check_kind("a format", format, Format, "give one such as `tile.BF16`")
        pitch = self.pitch if format is self.format else format.bits
        length = max(self.layout.adjacent(side, 32 // pitch) for side in Side)
        return RegisterTile(self.layout, format, [words[0] for words in self.words(format, length)], pitch)

    def pick(self, layout: Layout, cells: Sequence[int]) -> RegisterTile:
        """Some of its cells, under another layout. It takes no instruction, and a variable stays one."""
        each = self.per_register
        if each > 1 and any(
            list(g) != [*range(g[0] // each * each, g[0] + each)] for g in _groups(cells, each)
        ):
            return RegisterTile.of(self.layout, self.values).pick(layout, cells)
        return RegisterTile(
            layout, self.format, [self.registers[n // each] for n in cells[::each]], self.pitch
        )

    def in_layout(self, layout: Layout) -> RegisterTile:
        """The same elements in the order of another layout, which must keep each in its thread."""
        if layout is self.layout or layout == self.layout:
            return self
        cells = self.layout.registers_for(layout)
        if cells is None or layout.shape != self.shape:
            raise wrong_layout(self.layout, layout)
        return self.pick(layout, cells)

    def __getitem__(self, key: tuple[slice, slice]) -> RegisterTile:
        tile = self
        for side, (start, size) in zip(Side, bounds_of(key, self.shape), strict=True):
            if not isinstance(start, int):
                raise misuse("gpu-value", "registers have no addresses, so they are cut where Python knows")
            if size != self.shape[side]:
                tile = tile.pick(*tile.layout.sliced(side, start, start + size))
        return tile

    def set(self, value: RegisterTile | Value) -> None:
        """Gives a variable new values."""
        t = trace()
        if not isinstance(value, RegisterTile):
            value = RegisterTile.of(self.layout, [value] * len(self.layout.cells))
        elif value.shape != self.shape:
            value = RegisterTile.of(self.layout, broadcast(value, self.layout))
        new = [words[0] for words in value.in_layout(self.layout).words(self.format, self.per_register)]
        if {*new} & {*self.registers}:  # so that no register is overwritten before it is read
            new = list(map(t.b.held, new))
        t.flight.wait_to_write(self.registers)
        for variable, word in zip(self.registers, new, strict=True):
            t.b.assign(variable, word)

    def held(self) -> RegisterTile:
        """A variable's values as they are now, so that what is computed from them twice is computed once."""
        return RegisterTile(
            self.layout, self.format, list(map(self._ready().held, self.registers)), self.pitch
        )

    def add(self, value: RegisterTile, times: RegisterTile | Value | None = None) -> None:
        """Adds to a variable in place: `value`, or `value * times` with one rounding."""
        t = trace()
        t.flight.wait_to_write(self.registers)
        if self.format.bits < 32 or not self.registers[0].mutable:
            raise misuse("invalid-operation", "only a variable of f32 or i32 can be added to")
        values = broadcast(value if value.format is self.format else value.to(self.format), self.layout)
        if times is None:
            opcode = "add.s32" if self.format is I32 else "add.rn.f32"
            for total, each in zip(self.registers, values, strict=True):
                t.b.update(total, opcode, total, each)
            return
        factors = broadcast(times, self.layout) if isinstance(times, RegisterTile) else [times] * len(values)
        for total, each, factor in zip(self.registers, values, factors, strict=True):
            t.b.update(total, "fma.rn.f32", each, as_type(Type.F32, factor), total)

    def __bool__(self) -> bool:
        return bool(self.registers[0])

    def __repr__(self) -> str:
        return f"<{self.format} tile of {self.layout}>"

    __hash__ = None  # type: ignore[assignment]
    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __and__ = __rand__ = _operator(operator.and_)
    __or__ = __ror__ = _operator(operator.or_)
    __xor__ = __rxor__ = _operator(operator.xor)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)
    __floordiv__, __mod__ = _operator(operator.floordiv), _operator(operator.mod)
    __lshift__, __rshift__ = _operator(operator.lshift), _operator(operator.rshift)
    __neg__, __invert__ = _operator(operator.neg), _operator(operator.invert)
    __abs__ = _operator(abs)
    __iadd__, __isub__ = in_place(operator.add), in_place(operator.sub)
    __imul__, __itruediv__ = in_place(operator.mul), in_place(operator.truediv)
    __iand__, __ior__, __ixor__ = map(in_place, (operator.and_, operator.or_, operator.xor))
    __lt__, __le__, __gt__, __ge__ = map(_operator, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__ = _operator(operator.eq)  # type: ignore[assignment]
    __ne__ = _operator(operator.ne)  # type: ignore[assignment]


def _groups(items: Sequence[Any], size: int) -> list[Any]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def wrong_layout(found: Layout, wanted: Layout) -> Exception:
    return misuse(
        "wrong-layout",
        f"this tile is {found}, and must be {wanted}",
        cause="a thread computes only with its own registers",
        fix="load it in that layout, or pass it through shared memory",
    )


def bounds_of(key: object, shape: tuple[int, int]) -> list[tuple[Int, int]]:
    """The start and size along each side of `tile[a:b, c:d]`. The start may be a register."""
    if not (
        isinstance(key, tuple) and len(key) == 2 and all(type(s) is slice and s.step is None for s in key)
    ):
        raise misuse("bad-slice", "a tile is cut by two slices", fix="write it as in `tile[:, 64:128]`")
    bounds: list[tuple[Int, int]] = []
    for part, whole in zip(key, shape, strict=True):
        start, stop = 0 if part.start is None else part.start, whole if part.stop is None else part.stop
        if isinstance(start, int) and isinstance(stop, int) and 0 <= start < stop <= whole:
            bounds.append((start, stop - start))
        elif isinstance(start, Reg) and isinstance(stop, Reg) and start.base is stop.base:
            bounds.append((start, stop.offset - start.offset))
        else:
            fix = "write `start : start + size`, with a size that Python knows"
            raise misuse("bad-slice", f"this slice does not lie within 0 to {whole}", fix=fix)
    return bounds


def apply(function: Callable[..., Any], *operands: Any) -> RegisterTile:
    """A function of scalars on each element. At least one operand is a tile."""
    tiles = [operand for operand in operands if isinstance(operand, RegisterTile)]
    for operand in operands:
        fix = "read one element of a tensor as `x[i]`, or `x[()]` if it has no axes, or load a tile"
        check_kind("an operand", operand, RegisterTile | Reg | int | float | Formula, fix)
    layout = max((tile.layout for tile in tiles), key=lambda layout: prod(layout.shape))
    for other in (tile.layout for tile in tiles):
        if other.shape[0] > layout.shape[0] == 1 or other.shape[1] > layout.shape[1] == 1:
            layout = layout.outer(other) or layout
    columns = [
        broadcast(x, layout) if isinstance(x, RegisterTile) else [x] * len(layout.cells) for x in operands
    ]
    return RegisterTile.of(layout, list(map(function, *columns)))


def broadcast(tile: RegisterTile, layout: Layout) -> Sequence[Reg]:
    flat = [side for side in Side if tile.shape[side] == 1 < layout.shape[side]]
    wanted = layout
    for side in flat:
        wanted = wanted.collapsed(side)
    values = tile.in_layout(wanted).values
    if not flat:
        return values
    by_cell = dict(zip(wanted.cells, values, strict=True))
    return [
        by_cell[row * (Side.ROWS not in flat), column * (Side.COLUMNS not in flat)]
        for row, column in layout.cells
    ]


def elementwise(function: F) -> F:
    """Lets a function of registers take tiles too."""

    @wraps(function)
    def lifted(*operands: Any) -> Any:
        operands = tuple(trace().b.integer(x) if isinstance(x, Formula) else x for x in operands)
        return apply(function, *operands) if RegisterTile in map(type, operands) else function(*operands)

    return lifted  # type: ignore[return-value]


@overload
def variable(initial: RegisterTile, name: str = "") -> RegisterTile: ...
@overload
def variable(initial: Value, name: str = "") -> Reg: ...
def variable(initial: RegisterTile | Value, name: str = "") -> RegisterTile | Reg:
    """Something to `set` inside a loop or a branch, and to read after it."""
    b = trace().b
    if not isinstance(initial, RegisterTile):
        return b.variable(name or "variable", b.integer(initial) if isinstance(initial, Formula) else initial)
    tile = _variables(initial.layout, initial.format, len(initial.registers), name or "variable", None)
    tile.pitch = initial.pitch
    tile.set(initial)
    return tile


def full(layout: Layout, value: float | None, format: Format = F32, name: str = "tile") -> RegisterTile:
    """A variable with one value everywhere. With None, it must be written before it is read."""
    check_warps(layout)
    count = len(layout.cells) // layout.adjacent(Side.COLUMNS, 32 // format.bits)
    plain = format.bits == 32 or not value
    tile = _variables(layout, format, count, name, value if plain else None)
    if not plain:
        tile.set(value or 0)
    return tile


def _variables(layout: Layout, format: Format, count: int, name: str, initial: float | None) -> RegisterTile:
    t, type = trace(), register_type(format)
    t.hold(count, lasting=True)
    value = int(initial) if initial is not None and type is Type.I32 and initial == int(initial) else initial
    return RegisterTile(layout, format, [t.b.variable(name, value, type) for _ in range(count)])


def check_warps(layout: Layout) -> None:
    role = trace().role
    if layout.warps and layout.warp_count != role.width:
        message = (
            f"this layout is over {layout.warp_count} warps, and `{role.name}` has {role.width} for a tile"
        )
        raise misuse("wrong-layout", message)


def warp_corner(layout: Layout) -> tuple[Int, Int]:
    """The first row and column of this warp's share."""
    t = trace()
    check_warps(layout)
    row, column = t.for_role(
        ("warps", layout.warps), lambda: [offset_of(layout.warps, t.warp_in_tile, side) for side in Side]
    )
    return row, column


def lane_corner(layout: Layout) -> tuple[Int, Int]:
    t = trace()

    def make() -> tuple[Int, Int]:
        row, column = layout.of_warp.corner(t.lane)
        return t.b.named("lane_row", row), t.b.named("lane_column", column)

    return t.for_role(("lanes", layout.lanes), make)


def coordinates(layout: Layout, row: Int = 0, column: Int = 0) -> list[tuple[Int, Int]]:
    """Of each of this thread's cells, in a tile whose corner is at (row, column)."""
    (warp_row, warp_column), (lane_row, lane_column) = warp_corner(layout), lane_corner(layout)
    top, left = row + warp_row + lane_row, column + warp_column + lane_column
    return [(top + down, left + across) for down, across in layout.cells]


def indices(layout: Layout, side: Side) -> RegisterTile:
    """Each element's row, or its column, as a tile that broadcasts."""
    flat = layout.collapsed(side.other)
    return RegisterTile.of(flat, [cell[side] for cell in coordinates(flat)])

"""Tensors in global memory, the matrices in them, and windows on those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from bwgen.ir import launch, ops
from bwgen.ir.launch import Term
from bwgen.ir.values import Condition, Int, Reg, Type, Value, at
from bwgen.isa.formats import BF16, E8M0, F16, F32, I32, Format
from bwgen.signature import LARGEST_I32, Size, Tensor
from bwgen.tile import codec
from bwgen.tile.arguments import Arguments
from bwgen.tile.cluster import Side
from bwgen.tile.origin import check_kind, misuse
from bwgen.tile.regions import power_dividing
from bwgen.tile.registers import register_type
from bwgen.tile.scalars import Index, integer
from bwgen.tile.shared_layouts import SharedLayout
from bwgen.tile.sizes import at_launch
from bwgen.tile.trace import trace


def extent(size: Size) -> Int:
    """A size of the signature, on the GPU."""
    return integer(launch.extent(size), f"dim_{size.dim}_{size.times}_over_{size.over}")


@dataclass(frozen=True)
class GlobalTensor:
    """An argument of the kernel. Outside it, a read gives 0 and a write is dropped."""

    declared: Tensor
    arguments: Arguments = field(compare=False, repr=False)
    cache: ops.Cache = ""  # of the accesses that threads make

    def contended(self) -> GlobalTensor:
        """The same tensor, for stores to elements that others may store to as well. Either value may stay."""
        return replace(self, cache=".relaxed.gpu")

    def streamed(self) -> GlobalTensor:
        """The same tensor, for elements that will not be used again soon. The caches evict them first."""
        return replace(self, cache=".cs")

    @property
    def name(self) -> str:
        return self.declared.name

    @property
    def format(self) -> Format:
        return self.declared.format

    @property
    def shape(self) -> tuple[Term, ...]:
        """As formulas of the host's, since one kernel serves many sizes."""
        return tuple(at_launch(launch.extent(size)) for size in self.declared.shape)

    @property
    def adjacent(self) -> int | None:
        """The axis whose elements are neighbours in memory, in the call that is being compiled for."""
        return self.arguments.adjacent.get(self.name)

    @property
    def is_int64(self) -> bool:
        """Whether that call passes an int64 array for this i32 input. Its elements saturate when read."""
        return self.name in self.arguments.int64

    def alignment(self, most: int = 16) -> int:
        return self.arguments.alignment(self.declared, most)

    def matrix(self, axes: tuple[int, int] = (-2, -1)) -> Matrix:
        """Two of its axes as rows and columns."""
        rank = len(self.declared.shape)
        if rank < 2 or any(not -rank <= axis < rank for axis in axes) or (axes[0] - axes[1]) % rank == 0:
            raise misuse(
                "wrong-shape",
                f"`{self.name}` has {rank} axes, of which a matrix cannot take {axes}",
                fix="use `row` or `column` for a vector",
            )
        rows, columns = (Walk(self.declared.shape[axis], axis % rank) for axis in axes)
        return Matrix(
            self, (rows, columns), tuple(a for a in range(rank) if a not in (rows.axis, columns.axis))
        )

    def at(self, *corner: Index, axes: tuple[int, int] = (-2, -1)) -> Window:
        """The matrix along two axes, from an element on."""
        matrix, indices = self.matrix(axes), self._indices(corner)
        return Window(matrix, (indices[axes[0]], indices[axes[1]]), tuple(indices[a] for a in matrix.outer))

    def row(self, *corner: Index) -> Window:
        """Its last axis as a matrix of one row, from an element on: a bias, say."""
        return self._line(Side.COLUMNS, corner)

    def column(self, *corner: Index) -> Window:
        """Its last axis as a matrix of one column: a statistic of each row, say."""
        return self._line(Side.ROWS, corner)

    def _line(self, side: Side, corner: tuple[Index, ...]) -> Window:
        *outer, first = self._indices(corner or (0,))
        along, across = Walk(self.declared.shape[-1], len(outer)), Walk(Size(None))
        matrix = Matrix(self, (across, along) if side else (along, across), tuple(range(len(outer))))
        return Window(matrix, (0, first) if side else (first, 0), tuple(outer))

    def shared_layout(self, rows: int, columns: int, axes: tuple[int, int] = (-2, -1)) -> SharedLayout:
        """For a tile of it that TMA can move: transposed, if the argument is."""
        transposed = self.matrix(axes).adjacent is Side.ROWS and self.format.bits >= 8
        return SharedLayout.of(self.format, rows, columns, transposed=transposed)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Reg:
        """One element, as f32 or i32. `x[()]` is a tensor that has no axes."""
        if self.declared.by_value:
            value = launch.Scalar(self.name, "f32" if self.format.is_float else "s32")
            return trace().b.parameter(
                f"arg_{self.name}", value, Type.F32 if self.format.is_float else Type.I32
            )
        return self.read(self._indices(key))

    def __setitem__(self, key: Index | tuple[Index, ...], value: Value) -> None:
        self.write(self._indices(key), value)

    def _indices(self, key: Index | tuple[Index, ...]) -> list[Int]:
        indices = list(map(integer, key if isinstance(key, tuple) else (key,)))
        for index in indices:
            check_kind("an index", index, Reg | int | float, "for a tile, take a window with `at`")
        if len(indices) != len(self.declared.shape):
            raise misuse(
                "wrong-shape", f"`{self.name}` has {len(self.declared.shape)} axes, not {len(indices)}"
            )
        if any(type(i) is not int and (type(i) is not Reg or i.type is not Type.I32) for i in indices):
            raise misuse("mixed-types", f"an index of `{self.name}` is an i32", fix="divide by `//`")
        return indices

    def read(self, indices: Sequence[Int], guard: Condition = True, unchanged: bool = False) -> Reg:
        """Nothing is read where `guard` is false. An `unchanged` element is read once, like an input's."""
        b, inside = trace().b, self.contains(indices)
        code = self._sparse_code if self.declared.sparse else self.code
        element = codec.decode(b, self.format, code(indices, b.all(guard, inside), unchanged))
        return codec.zero_unless(b, inside, element) if self.format is E8M0 else element  # which has no zero

    def write(self, indices: Sequence[Int], value: Value, guard: Condition = True, add: bool = False) -> None:
        self.write_vector(indices, [value], guard, add)

    def write_vector(
        self, indices: Sequence[Int], values: Sequence[Value], guard: Condition = True, add: bool = False
    ) -> None:
        """Neighbours along the `adjacent` axis, from an index that is a multiple of their number.

        4- and 6-bit elements must fill whole bytes. The last byte of a row is padded with zero bits.
        """
        b, bits = trace().b, self.format.bits
        self.check_writable(add)
        if len(values) * bits % 8:
            message = f"a thread writes whole bytes of `{self.name}`, and not {len(values) * bits} bits"
            raise misuse("format", message, fix=f"give it {8 // power_dividing(bits, 8)} adjacent elements")
        held = [value if isinstance(value, Reg) else b.held(value) for value in values]
        size, is_ragged = self.access_size(len(values))
        if is_ragged:
            held = [codec.zero_unless(b, self._has(indices, n), value) for n, value in enumerate(held)]
        words, address = codec.encode(b, self.format, held), self.address(indices)[0]
        for byte in range(0, len(values) * bits // 8, size):
            piece = words[byte // 4 :][: size // 4] or [words[byte // 4] >> byte % 4 * 8]
            self.store(address + byte, piece, size, b.all(guard, self._has(indices, byte * 8 // bits)), add)

    def read_vector(
        self, indices: Sequence[Int], count: int, guard: Condition = True, unchanged: bool = False
    ) -> Sequence[Reg]:
        """That many neighbours along the `adjacent` axis, from an index that is a multiple of that many."""
        b, bits = trace().b, self.format.bits
        if count == 1 or count * bits % 8:
            return [self.read(self._moved(indices, n), guard, unchanged) for n in range(count)]
        load = partial(self._load_vector, indices, count, guard)
        once = unchanged or self.declared.role == "in"
        return b.once(("vector", self.address(indices)[0], count, guard, *indices), load) if once else load()

    def _load_vector(self, indices: Sequence[Int], count: int, guard: Condition) -> Sequence[Reg]:
        b, bits = trace().b, self.format.bits
        (size, is_ragged), address = self.access_size(count), self.address(indices)[0]
        words: list[Reg] = []
        for byte in range(0, count * bits // 8, size):
            inside = b.all(guard, self._has(indices, byte * 8 // bits))
            words += b.load(
                "global",
                address + byte,
                size,
                guard=inside,
                type=register_type(self.format),
                cache=self.cache,
            )
        values = codec.unpack(b, self.format, words, min(8 * size, 32), count)
        if is_ragged or self.format is E8M0:
            return [codec.zero_unless(b, self._has(indices, n), value) for n, value in enumerate(values)]
        return values

    def access_size(self, count: int) -> tuple[int, bool]:
        """The bytes of a vector that move at once, and whether a row may end inside them."""
        bits = self.format.bits
        if count == 1:
            return bits // 8, False
        if self.adjacent is None or count.bit_count() != 1:
            message = f"`{self.name}` has no vectors of {count} elements in this call"
            raise misuse("wrong-layout", message, fix="take a power of two, along its `adjacent` axis")
        whole = self.arguments.divisor(self.declared.shape[self.adjacent], count) * bits
        return (1, True) if whole % 8 else (self.alignment(power_dividing(whole // 8, 16)), False)

    def _moved(self, indices: Sequence[Int], by: int) -> list[Int]:
        return [index + by if axis == self.adjacent else index for axis, index in enumerate(indices)]

    def _has(self, indices: Sequence[Int], number: int) -> Condition:
        """Whether it has that element of a vector."""
        return self.contains(self._moved(indices, number))

    def store(self, address: Reg, words: Sequence[Reg], size: int, guard: Condition, add: bool) -> None:
        b = trace().b
        self.check_writable(add)
        if not add:
            b.store("global", address, *words, size=size, guard=guard, cache=self.cache)
            return
        kind = {F32: "f32", I32: "s32"}.get(self.format) or f"noftz.{self.format}" + "x2" * (size > 2)
        vectors = [tuple(words)] if kind == "f32" else [(w if size > 2 else b.halves(w)[0],) for w in words]
        for number, vector in enumerate(vectors):
            b.emit(ops.AddTo(at(address + 4 * number), vector, kind, b.guard(guard)))  # type: ignore[arg-type]

    def check_writable(self, add: bool) -> None:
        if self.declared.role == "in":
            raise misuse("read-only", f"`{self.name}` is an input", fix="declare it `out` or `inout`")
        if add and self.format not in (F32, I32, F16, BF16):
            raise misuse("format", f"a tensor of {self.format} cannot be added to")

    def bounds(self, indices: Sequence[Int]) -> list[Condition]:
        b = trace().b
        return [
            b.within(index, extent(size)) for index, size in zip(indices, self.declared.shape, strict=True)
        ]

    def contains(self, indices: Sequence[Int]) -> Condition:
        return trace().b.all(*self.bounds(indices))

    def code(self, indices: Sequence[Int], guard: Condition, unchanged: bool = False) -> Reg:
        """An element's bits, or zeros where `guard` is false."""
        b, bits = trace().b, self.format.bits
        address, shift = self.address(indices)

        def load() -> Reg:
            if self.is_int64:
                low, high = b.load("global", address, 8, guard=guard)
                low_sign, sign = (b.compute("shr.s32", Type.I32, half, 31) for half in (low, high))
                return b.held(b.select(high == low_sign, low, sign ^ LARGEST_I32))
            (word,) = b.load(
                "global",
                address,
                max(bits // 8, 1),
                guard=guard,
                type=register_type(self.format),
                cache=self.cache,
            )
            if bits == 6:
                word = word | b.load("global", address + 1, 1, guard=b.all(guard, shift > 2))[0] << 8
            return word if bits >= 8 else b.compute("bfe.u32", Type.I32, word, shift, bits)

        return (
            b.once(("element", address, shift, guard), load)
            if unchanged or self.declared.role == "in"
            else load()
        )

    def _sparse_code(self, indices: Sequence[Int], guard: Condition, unchanged: bool) -> Reg:
        """Its group's metadata, as `formats.compress` lays it, says which kept element it is, if any."""
        t, (*leading, row, column) = trace(), indices
        b, length = t.b, self.format.sparse_group
        group, (*sizes, rows, columns) = column // length, map(launch.extent, self.declared.shape)
        down = integer(launch.most(launch.ceiling(rows, 128), 1), "images_down")
        across = integer(launch.most(launch.ceiling(columns, 128 * length), 1) * 4, "images_across")
        image: Int = 0
        for index, size in zip((*leading, row // 128, group // 32), (*sizes, down, across), strict=True):
            image = b.scaled(image, integer(size)) + index
        nibble = row % 128 * 32 + group % 32
        if self.format.bits > 8:
            nibble = row % 128 // 16 * 512 + row % 8 * 32 + row // 8 % 2 * 4
            nibble = nibble + group // 4 % 2 * 256 + group // 8 % 4 * 8 + group % 4
        t.follow_earlier_kernel()
        start = b.parameter(
            f"ptr_{self.name}_metadata", launch.Pointer(launch.Address(self.name, True)), Type.I64
        )
        (byte,) = b.load("global", start + b.widen(image, 2048) + b.widen(nibble // 2), 1, guard=guard)
        places, own = byte >> group % 2 * 4, column % length * max(4 // length, 1) // max(length // 4, 1)
        is_first, is_second = places % 4 == own, length > 2 and places // 4 % 4 == own
        kept = (
            group * (length // 2) + b.select(is_second, max(length // 4, 1), 0) + column % max(length // 4, 1)
        )
        return self.code([*leading, row, kept], b.all(guard, b.any(is_first, is_second)), unchanged)

    def address(self, indices: Sequence[Int]) -> tuple[Reg, Int]:
        """Of an element, and its bit within that byte."""
        t, bits, adjacent = trace(), self.format.bits, self.adjacent
        t.follow_earlier_kernel()
        if self.declared.blocked:
            *leading, row, scale = indices
            indices = [*leading, row // 128, scale // 4 * 512 + row % 32 * 16 + row // 32 % 4 * 4 + scale % 4]
            adjacent = len(indices) - 1
        address = t.b.parameter(f"ptr_{self.name}", launch.Pointer(launch.Address(self.name)), Type.I64)
        for axis, index in enumerate(indices):
            if axis != adjacent:
                stride = launch.Integer(launch.Stride(self.name, axis), 64)
                pitch = t.b.parameter(f"stride_{self.name}_{axis}", stride, Type.I64)
                address = address + t.b.widen(index, pitch)
        if adjacent is None:
            return address, 0
        if bits >= 8:
            return address + t.b.widen(indices[adjacent], bits // 8), 0
        pairs_of_bits = indices[adjacent] * (bits // 2)
        return address + t.b.widen(pairs_of_bits // 4), pairs_of_bits % 4 * 2


@dataclass(frozen=True, slots=True)
class Walk:
    """How one side of a matrix goes through its tensor: evenly along an axis, or else by no such rule."""

    size: Size
    axis: int | None = None
    times: int = 1
    plus: int = 0
    shifted: int = 0  # if a window's `lookup` adds an offset to the index: a power of two that divides it
    wraps: int = 0  # how many axes just before that one it also goes through, as if they were all one


@dataclass(frozen=True)
class Matrix:
    """All that the host knows of a matrix in a tensor. The `outer` axes do not change within it."""

    tensor: GlobalTensor
    walks: tuple[Walk, Walk]
    outer: tuple[int, ...]

    @property
    def adjacent(self) -> Side | None:
        """The side along which its elements are neighbours in memory."""
        steps = [(walk.axis, walk.times, walk.plus) for walk in self.walks]
        plain = [side for side in Side if steps[side] == (self.tensor.adjacent, 1, 0)]
        return plain[0] if plain and self.tensor.adjacent is not None else None

    @property
    def is_strided(self) -> bool:
        """Whether its addresses are evenly spaced. A side that no axis follows must then have one element."""
        absent = [walk for walk in self.walks if walk.axis is None]
        walked = sum(1 + walk.wraps for walk in self.walks) - len(absent)
        accounted = len(self.outer) + walked == len(self.tensor.declared.shape)
        return accounted and all(launch.extent(walk.size) == 1 for walk in absent)

    def divisor(self, side: Side, most: int) -> int:
        """A power of two that divides its size along a side, and its tensor's lines if they end apart."""
        walk, divisor = self.walks[side], self.tensor.arguments.divisor
        if walk.axis is not None and side is self.adjacent and not self.spans_axis(side):
            most = divisor(self.tensor.declared.shape[walk.axis], most)
        return divisor(walk.size, most)

    def spans_axis(self, side: Side) -> bool:
        """Whether a side is all of an axis of the tensor, so that both stop at the same place."""
        walk, shape = self.walks[side], self.tensor.declared.shape
        return walk.axis is not None and walk == Walk(shape[walk.axis], walk.axis)

    def alignment(self, most: int = 16) -> int:
        """In bytes, of the start of each line."""
        shifted = 0 if self.adjacent is None else self.walks[self.adjacent].shifted
        return self.tensor.alignment(min(most, shifted * self.tensor.format.bits // 8) if shifted else most)


@dataclass(frozen=True, eq=False)
class Window:
    """A matrix from a corner on. A tile that is loaded from it, or stored to it, gives its size."""

    matrix: Matrix
    corner: tuple[Int, Int]
    outer: tuple[Int, ...] = ()
    lookup: Callable[[Int, Int], Sequence[Int]] | None = None  # a row and column's indices in the tensor
    end: tuple[Int, Int] | None = None  # if it stops short of the matrix's
    is_aligned: bool = True  # what only the GPU knows of its corner is a multiple of 16 bytes
    first_column: Int | None = None  # of the matrix, if a load is to take those before it for zeros
    found: Reg | None = None  # where this lane's gathered line is, if that was looked up ahead

    def moved(self, down: Index = 0, across: Index = 0) -> Window:
        return replace(self, corner=(self.corner[0] + integer(down), self.corner[1] + integer(across)))

    def until(self, row: Index, column: Index) -> Window:
        """It stops before this row and column of the matrix."""
        return replace(self, end=(integer(row), integer(column)))

    def since(self, column: Index) -> Window:
        """It has nothing before this column of the matrix, which may be any."""
        return replace(self, first_column=integer(column))

    def shift(self, side: Side) -> Int:
        """What is added to a row or a column to make its index, if its walk is `shifted`."""
        walk = self.matrix.walks[side]
        return self.indices(0, 0)[walk.axis] if walk.shifted and walk.axis is not None else 0

    def unaligned(self) -> Window:
        """Its corner may be any element, so threads move one at a time."""
        return replace(self, is_aligned=False)

    def through(self, rows: GlobalTensor) -> Window:
        """Its row r is row `rows[r]` of the tensor: a gather for a load, and a scatter for a store."""
        matrix = replace(self.matrix, walks=(Walk(rows.declared.shape[0]), self.matrix.walks[1]))
        return replace(self, matrix=matrix, lookup=lambda row, column: self.indices(rows[row], column))

    def looked_up(self, found: Reg) -> Window:
        """With what `look_up` gave for it earlier, as in the step before."""
        return replace(self, found=found)

    def indices(self, row: Int, column: Int) -> Sequence[Int]:
        if self.lookup:
            return self.lookup(row, column)
        indices = dict(zip(self.matrix.outer, self.outer, strict=True))
        for walk, place in zip(self.matrix.walks, (row, column), strict=True):
            if walk.axis is not None:
                indices[walk.axis] = place * walk.times + walk.plus
        return [indices[axis] for axis in sorted(indices)]

    def limit(self, side: Side) -> Int:
        return self.end[side] if self.end else extent(self.matrix.walks[side].size)

    def element(self, down: Int, across: Int) -> tuple[Sequence[Int], Condition]:
        """The indices of an element from the corner, and whether the window has it."""
        b, row, column = trace().b, self.corner[0] + down, self.corner[1] + across
        indices = self.indices(row, column)
        first, last = b.within(row, self.limit(Side.ROWS)), b.within(column, self.limit(Side.COLUMNS))
        has_begun = self.first_column is None or column >= self.first_column
        return indices, b.all(first, *self.matrix.tensor.bounds(indices), last, has_begun)


def check_window(window: object) -> None:
    check_kind("a tile's place in global memory", window, Window, "take a window, as in `x.at(row, column)`")

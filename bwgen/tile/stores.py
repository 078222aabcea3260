"""From registers to global memory: directly, or through buffers that each warp has to itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd

from bwgen.ir import ops
from bwgen.ir.values import Int, Reg, Type
from bwgen.isa.formats import F32
from bwgen.tile.buffers import Buffer, Slot, Slots
from bwgen.tile.cluster import Side
from bwgen.tile.loads import vector_length, vectors_of
from bwgen.tile.origin import check_count, check_kind, misuse
from bwgen.tile.program import Part
from bwgen.tile.regions import power_dividing
from bwgen.tile.registers import RegisterTile, coordinates, warp_corner
from bwgen.tile.roles import Role
from bwgen.tile.scalars import integer
from bwgen.tile.shared_layouts import SharedLayout
from bwgen.tile.tensors import GlobalTensor, Matrix, Window, check_window
from bwgen.tile.tma import store_boxes
from bwgen.tile.trace import trace
from bwgen.tile.transports import STORED_PIECE, Tma, plan_tma_store

_PACKED_VECTOR = 16  # elements of 4 or 6 bits
_MOST_UNROLLED = 16  # stores of one slice
_NARROW_IN_A_LAP = 8  # stores of under 16 bytes, each of which would wait for its load from shared memory


def store(destination: Window, tile: RegisterTile, *, add: bool = False) -> None:
    """Straight from each thread, rounded to the tensor's format. With `add` the additions are atomic."""
    check_window(destination)
    check_kind("what is stored", tile, RegisterTile, "for one element, write `y[i, j] = value`")
    t, tensor = trace(), destination.matrix.tensor
    tensor.check_writable(add)
    if tensor.format.bits < 8:
        _store_packed(destination, tile)
        return
    length, vectors = vectors_of(destination, tile.layout)
    first = tile.layout.holds_first_copy(t.lane, t.warp_in_tile)
    for (address, inside), words in zip(vectors, tile.words(tensor.format, length), strict=True):
        tensor.store(address, words, length * tensor.format.bits // 8, t.b.all(*first, inside), add)


def _store_packed(destination: Window, tile: RegisterTile) -> None:
    t, values = trace(), tile.values
    length = tile.layout.adjacent(_packed_side(destination.matrix, not destination.is_aligned))
    first = tile.layout.holds_first_copy(t.lane, t.warp_in_tile)
    for number, cell in list(enumerate(coordinates(tile.layout)))[::length]:
        indices, inside = destination.element(*cell)
        destination.matrix.tensor.write_vector(indices, values[number:][:length], t.b.all(*first, inside))


def _packed_side(matrix: Matrix, is_uneven: bool) -> Side:
    if matrix.adjacent is None or is_uneven:
        message = f"a thread writes whole bytes of `{matrix.tensor.name}`, which is {matrix.tensor.format}"
        raise misuse("format", message, fix="store aligned windows that run along its packed axis")
    return matrix.adjacent


@dataclass(frozen=True)
class Output:
    """A warp's slice of a matrix, on its way out through shared memory."""

    matrix: Matrix
    buffer: Buffer[SharedLayout]
    tma: Tma | None  # threads store what it leaves
    vector: int  # bytes that a thread stores at once
    add: bool

    @property
    def staged_vector(self) -> int:
        """The bytes that a vector has in the buffer."""
        return self.vector * self.buffer.layout.bits // self.matrix.tensor.format.bits

    @staticmethod
    def of(
        matrix: GlobalTensor | Matrix,
        rows: int,
        columns: int,
        *,
        add: bool = False,
        tma: bool = True,
        uneven: Side | None = None,
        name: str = "",
    ) -> Output:
        """Along an `uneven` side its windows start and end anywhere, so threads must store them."""
        matrix = matrix if isinstance(matrix, Matrix) else matrix.matrix()
        tensor, size = matrix.tensor, matrix.tensor.format.bits // 8
        tensor.check_writable(add)
        layout = SharedLayout.of(
            tensor.format if size else F32, rows, columns, transposed=matrix.adjacent is Side.ROWS
        )
        if not size:  # it is rounded and packed on the way out, when a thread has enough neighbours
            side = _packed_side(matrix, matrix.adjacent is uneven)
            length = power_dividing((rows, columns)[side], _PACKED_VECTOR)
            matrix.divisor(side, length), tensor.alignment()  # on which those stores will rely
            return Output(
                matrix, Buffer(name or tensor.name, layout), None, length * tensor.format.bits // 8, add
            )
        box = plan_tma_store(matrix, layout, add) if tma and uneven is None else None
        length = 1 if box or matrix.adjacent is uneven else vector_length(matrix, layout.width // size)
        return Output(matrix, Buffer(name or tensor.name, layout), box, length * size, add)


class Staging(Part):
    """Each warp of a role has `depth` slots, which it fills in turn. Warps never wait for each other.

    With `over`, it takes turns in the slots of another staging of that role and depth.
    """

    def __init__(
        self, role: Role, *outputs: Output, depth: int = 2, name: str = "outputs", over: Staging | None = None
    ) -> None:
        super().__init__()
        check_count("depth", depth, 8)
        self.role, self.outputs, self.depth = role, outputs, depth
        if over and over.role is not role:
            raise misuse("bad-alias", f"`{name}` cannot lie over the slots of `{over.role.name}`")
        buffers = [output.buffer for output in outputs]
        self._slots: Slots = Slots(name, buffers, role.warps * depth, over._slots if over else None)
        self._sharers: list[Staging] = over._sharers if over else []
        self._sharers.append(self)

    @property
    def _by_tma(self) -> bool:
        """Then each turn commits a group, even an empty one, so that a wait can count turns."""
        return any(output.tma for each in self._sharers for output in each.outputs)

    def store(self, *pairs: tuple[Window, RegisterTile], turn: Int | None = None) -> None:
        """A window and a tile for each output. `turn` counts the calls, if the caller does that anyway."""
        t = trace()
        b, windows = t.b, self._windows(pairs)
        stored = t.for_role(self._sharers[0], lambda: b.variable("slices_stored", 0))
        slot = Slot(
            self._slots, t.warp_in_role * self.depth + (stored if turn is None else turn) % self.depth
        )
        b.update(stored, "add.s32", stored, 1)
        self._wait(self.depth - 1)
        b.sync_warp()
        for output, (_, tile) in zip(self.outputs, pairs, strict=True):
            slot[output.buffer].store(
                RegisterTile(tile.layout.of_warp, tile.format, tile.registers, tile.pitch)
            )
        if any(output.tma for output in self.outputs):
            b.emit(ops.FenceProxy())
        b.sync_warp()
        staged = [(o, slot[o.buffer].place.address, w) for o, w in zip(self.outputs, windows, strict=True)]
        with b.when(self._by_tma, "store"), b.elected():
            for output, address, window in staged:
                if output.tma:
                    store_boxes(address, output.buffer.layout, window, output.tma, output.add)
            b.emit(ops.CommitBoxes())
        for output, address, window in staged:
            layout = output.buffer.layout
            if vectors := _scattered_vectors(output):
                _store_vectors(output, address, window, vectors)
            elif not output.tma:
                _store_lines(output, address, window, 0, layout.line_bytes)
            elif output.tma.ragged_at != -1:
                edge = integer(output.tma.ragged_at, f"ragged_{output.matrix.tensor.name}")
                first, size = edge - window.corner[layout.along], layout.bits // 8
                with b.when(b.within(first, layout.line_bytes // size), "ragged_edge"):
                    _store_lines(output, address, window, first * size, STORED_PIECE)

    def prepare(self, *windows: Window) -> None:
        """Reads the indices of scattered lines ahead of time: a window for each output, at a warp's slice."""
        for output, window in zip(self.outputs, windows, strict=True):
            for line, byte in _scattered_vectors(output):
                window.element(*_cell(output, line, byte))

    def _windows(self, pairs: tuple[tuple[Window, RegisterTile], ...]) -> list[Window]:
        t = trace()
        t.b.needs_warp("a store through shared memory")
        if t.role is not self.role or len(pairs) != len(self.outputs):
            count = len(self.outputs)
            raise misuse(
                "bad-value", f"this staging takes {count} (window, tile) at once, from `{self.role.name}`"
            )
        for output, (window, tile) in zip(self.outputs, pairs, strict=True):
            check_window(window)
            layout, own = output.buffer.layout, tile.layout.of_warp
            if window.matrix != output.matrix or (output.tma and window.end) or not window.is_aligned:
                fix = "make the `tile.Output` from the window's `matrix`, and `uneven` if that has an end"
                raise misuse("bad-value", f"this window is not of the output `{output.buffer.name}`", fix=fix)
            if (
                own.shape != (layout.rows, layout.columns)
                or 32 * len(own.cells) != layout.rows * layout.columns
            ):
                message = (
                    f"a warp stores {layout.rows} x {layout.columns} at once, and its share here is {own}"
                )
                raise misuse(
                    "wrong-layout", message, fix="cut it with `tile.slices`, or change the `tile.Output`"
                )
        return [window.moved(*warp_corner(tile.layout)) for window, tile in pairs]

    def _wait(self, pending: int) -> None:
        b = trace().b
        with b.when(self._by_tma, "wait"), b.elected():
            b.emit(ops.WaitBoxes(pending))

    def leave(self) -> None:
        if self._by_tma and self is self._sharers[0]:
            trace().b.emit(ops.WaitBoxes(0))


def _scattered_vectors(output: Output) -> list[tuple[Int, Int]]:
    """This thread's lines and bytes, if they are few. Unrolled, it looks each line up once and early."""
    layout, size, lane = output.buffer.layout, output.staged_vector, trace().lane
    across = layout.width // size
    if output.matrix.is_strided or not 0 < across <= 32 or layout.lines * across % 32:
        return []
    lines, panels = range(0, layout.lines, 32 // across), range(0, layout.line_bytes, layout.width)
    if len(lines) * len(panels) > _MOST_UNROLLED:
        return []
    return [(lane // across + line, lane % across * size + panel) for line in lines for panel in panels]


def _store_lines(output: Output, buffer: Reg, window: Window, first: Int, width: int) -> None:
    """`width` bytes of each line, from the `first`. Neighbouring lanes store neighbouring vectors."""
    t, size = trace(), output.staged_vector
    across, vectors = width // size, output.buffer.layout.lines * width // size
    if size < STORED_PIECE <= width // 2 and max(across, 32) % min(across, 32) == 0 == vectors % max(
        across, 32
    ):
        apart, abreast = max(32 // across, 1), max(across // 32, 1)
        height = apart * gcd(vectors // across // apart, max(_NARROW_IN_A_LAP // abreast, 1))
        with t.b.count("line", 0, vectors // across, height, empty=False) as top:
            line, byte = top + t.lane // across, t.lane % across * size + first
            places = product(range(0, height, apart), range(0, abreast * 32 * size, 32 * size))
            _store_vectors(output, buffer, window, [(line + down, byte + on) for down, on in places])
        return
    with t.b.count("vector", t.lane, vectors, 32, empty=vectors < 32) as vector:
        _store_vectors(output, buffer, window, [(vector // across, vector % across * size + first)])


def _cell(output: Output, line: Int, byte: Int) -> tuple[Int, Int]:
    along = byte // (output.buffer.layout.bits // 8)
    return (along, line) if output.buffer.layout.transposed else (line, along)


def _store_vectors(output: Output, buffer: Reg, window: Window, vectors: Sequence[tuple[Int, Int]]) -> None:
    b, layout, size, tensor = trace().b, output.buffer.layout, output.staged_vector, output.matrix.tensor
    # ptxas moves no load of an index above a store.
    elements = [window.element(*_cell(output, *vector)) for vector in vectors]
    for (line, byte), (indices, inside) in zip(vectors, elements, strict=True):
        if tensor.format is layout.format:
            address, _ = tensor.address(indices)
            words = b.load("shared", buffer + layout.byte_offset(line, byte), size)
            tensor.store(address, words, size, inside, output.add)
            continue
        places = [buffer + layout.byte_offset(line, byte + piece) for piece in range(0, size, 16)]
        values = [value for place in places for value in b.load("shared", place, 16, type=Type.F32)]
        tensor.write_vector(indices, values, inside)

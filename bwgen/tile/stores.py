"""From registers to global memory: directly, or through buffers that each warp has to itself."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.ir import ops
from bwgen.ir.values import Int, Reg
from bwgen.tile.buffers import Buffer, Slot, Slots
from bwgen.tile.cluster import Side
from bwgen.tile.loads import vector_length, vectors_of
from bwgen.tile.origin import check_count, check_kind, misuse
from bwgen.tile.program import Part
from bwgen.tile.registers import RegisterTile, warp_corner
from bwgen.tile.roles import Role
from bwgen.tile.scalars import integer
from bwgen.tile.shared_layouts import SharedLayout
from bwgen.tile.tensors import GlobalTensor, Matrix, Window, check_window
from bwgen.tile.tma import store_boxes
from bwgen.tile.trace import trace
from bwgen.tile.transports import STORED_PIECE, Tma, plan_tma_store


def store(destination: Window, tile: RegisterTile, *, add: bool = False) -> None:
    """Straight from each thread, rounded to the tensor's format. With `add` the additions are atomic."""
    check_window(destination)
    check_kind("what is stored", tile, RegisterTile, "for one element, write `y[i, j] = value`")
    t, tensor = trace(), destination.matrix.tensor
    tensor.check_writable(add)
    length, vectors = vectors_of(destination, tile.layout)
    first = tile.layout.holds_first_copy(t.lane, t.warp_in_tile)
    for (address, inside), words in zip(vectors, tile.words(tensor.format, length), strict=True):
        tensor.store(address, words, length * tensor.format.bits // 8, t.b.all(*first, inside), add)


@dataclass(frozen=True)
class Output:
    """A warp's slice of a matrix, on its way out through shared memory."""

    matrix: Matrix
    buffer: Buffer[SharedLayout]
    tma: Tma | None  # threads store what it leaves
    vector: int  # bytes that a thread stores at once
    add: bool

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
        layout = SharedLayout.of(tensor.format, rows, columns, transposed=matrix.adjacent is Side.ROWS)
        box = plan_tma_store(matrix, layout, add) if tma and uneven is None else None
        length = 1 if box or matrix.adjacent is uneven else vector_length(matrix, layout.width // size)
        return Output(matrix, Buffer(name or tensor.name, layout), box, length * size, add)


class Staging(Part):
    """Each warp of a role has `depth` slots, which it fills in turn. Warps never wait for each other."""

    def __init__(self, role: Role, *outputs: Output, depth: int = 2, name: str = "outputs") -> None:
        super().__init__()
        check_count("depth", depth, 8)
        self.role, self.outputs, self.depth = role, outputs, depth
        self._slots = Slots(name, [output.buffer for output in outputs], role.warps * depth)
        self._by_tma = any(output.tma for output in outputs)

    def store(self, *pairs: tuple[Window, RegisterTile], turn: Int | None = None) -> None:
        """A window and a tile for each output. `turn` counts the calls, if the caller does that anyway."""
        t = trace()
        b, windows = t.b, self._windows(pairs)
        stored = t.for_role(self, lambda: b.variable("slices_stored", 0))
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
        if self._by_tma:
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
            if not output.tma:
                _store_lines(output, address, window, 0, layout.line_bytes)
            elif output.tma.ragged_at != -1:
                edge = integer(output.tma.ragged_at, f"ragged_{output.matrix.tensor.name}")
                first, size = edge - window.corner[layout.along], layout.bits // 8
                with b.when(b.within(first, layout.line_bytes // size), "ragged_edge"):
                    _store_lines(output, address, window, first * size, STORED_PIECE)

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

    def end_role(self, role: Role) -> None:
        if role is self.role:
            self._wait(0)


def _store_lines(output: Output, buffer: Reg, window: Window, first: Int, width: int) -> None:
    """`width` bytes of each line, from the `first`. Neighbouring lanes store neighbouring vectors."""
    t, layout, size, tensor = trace(), output.buffer.layout, output.vector, output.matrix.tensor
    across, vectors = width // size, layout.lines * width // size
    with t.b.count("vector", t.lane, vectors, 32, empty=vectors < 32) as vector:
        line, byte = vector // across, vector % across * size + first
        along = byte // (layout.bits // 8)
        indices, inside = window.element(*((along, line) if layout.transposed else (line, along)))
        address, _ = tensor.address(indices)
        tensor.store(
            address,
            t.b.load("shared", buffer + layout.byte_offset(line, byte), size),
            size,
            inside,
            output.add,
        )

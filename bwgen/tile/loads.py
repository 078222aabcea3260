"""From global memory into a buffer or into registers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from math import gcd

from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, Type, at, split
from bwgen.tile import codec
from bwgen.tile.blocks import BlockLayout, BlockTile
from bwgen.tile.cluster import Side
from bwgen.tile.gathers import found_for, gather_boxes, lines_of_warp
from bwgen.tile.layouts import Layout
from bwgen.tile.origin import check_kind, misuse
from bwgen.tile.places import Access, Place
from bwgen.tile.regions import power_dividing
from bwgen.tile.registers import RegisterTile, coordinates, register_type
from bwgen.tile.scalars import is_not, least, loop
from bwgen.tile.shared import SharedTile
from bwgen.tile.shared_layouts import SharedLayout
from bwgen.tile.tensors import Matrix, Window, check_window, extent
from bwgen.tile.tma import block_coordinates, load_boxes
from bwgen.tile.trace import trace
from bwgen.tile.transports import (
    CpAsync,
    Elements,
    Gather,
    Tma,
    Transport,
    plan_block_load,
    plan_gather,
    plan_load,
    plan_thread_load,
)

_UNROLLED_COPIES = 16  # beyond this many, their addresses would not stay in registers
_COPIES_IN_A_LAP = 8  # of lines that are evenly spaced, whose addresses are soon worked out again


def access_of(transport: Transport) -> Access:
    return {Tma: Access.TMA, Gather: Access.TMA, CpAsync: Access.CP_ASYNC, Elements: Access.THREADS}[
        type(transport)
    ]


def load(
    destination: SharedTile | BlockTile,
    source: Window,
    via: Transport | None = None,
    *,
    evict_first: Condition = False,
) -> None:
    """Fills a buffer, with zeros where it lies outside the matrix.

    By default it takes the fastest way that the role has declared and the argument allows. `evict_first`
    tells L2 that TMA's lines will not be read again. A `Tma` that was planned for fewer rows fills those.
    A role that has declared only `THREADS` can be given a `CpAsync`, and then waits for its copies here.
    """
    check_kind(
        "the place of a load", destination, SharedTile | BlockTile, "for registers, use `load_registers`"
    )
    check_window(source)
    place, tensor = destination.place, source.matrix.tensor
    if isinstance(via, Tma) and isinstance(destination, SharedTile) and not destination.layout.transposed:
        first, (rows, columns) = destination.corner[0], destination.shape
        if (
            isinstance(first, int)
            and rows < destination.layout.rows
            and columns == destination.layout.columns
        ):
            place = replace(place, offset=place.offset + first * destination.layout.width)
            place.touch(Access.TMA)
            load_boxes(place, destination.layout, source, via, evict_first, rows)
            return
    layout = destination.whole("a load") if isinstance(destination, SharedTile) else destination.layout
    if place.lease and not place.lease.fills:
        raise misuse("undeclared-access", f"only a producer of `{place.lease.pipeline}` loads into its slots")
    if layout.format is not source.matrix.tensor.format and not (
        isinstance(layout, BlockLayout) and not layout.block
    ):
        message = f"`{tensor.name}` is {tensor.format}, and `{place.name}` is {layout.format}"
        raise misuse("format", message, fix="convert it in registers")
    via = via or _fastest(place, layout, source)
    if not place.lease and not isinstance(via, Elements):
        raise misuse("transport", f"nothing could wait for {via} here", fix="load into a `tile.Pipeline`")
    waits = isinstance(via, CpAsync) and place.lease and Access.CP_ASYNC not in place.lease.allowed
    place.touch(Access.THREADS if waits else access_of(via))
    if isinstance(via, Tma):
        load_boxes(place, layout, source, via, evict_first)
        return
    trace().b.needs_warp("a load by threads")
    if isinstance(layout, BlockLayout):
        (_copy_scales if isinstance(via, CpAsync) else _scales)(place.address, layout, source)
    elif isinstance(via, Gather):
        gather_boxes(place, layout, source, via)
    elif isinstance(via, CpAsync):
        lines = None
        if waits and isinstance(destination, SharedTile) and not layout.transposed:
            # Zeros that are stored need no address in the tensor, which may take divisions.
            lines = least(source.limit(Side.ROWS) - source.corner[0], layout.rows)
        _copies(place.address, layout, source, via.size, lines)
        if lines is not None and isinstance(destination, SharedTile):
            destination.keep_rows(0, lines)  # while the copies are on their way
        if source.first_column is not None and not layout.transposed:
            place.touch(Access.THREADS)
            _first_pieces(place.address, layout, source, via.size)
        if waits:
            trace().b.emit(ops.WaitCopies())
    else:
        _elements(place.address, layout, source, via)


def prepare_load(name: str, layout: SharedLayout | BlockLayout, source: Window, via: Transport) -> None:
    """Works out, ahead of a loop or a wait, what need not be in it, such as a gather's indices."""
    if isinstance(layout, BlockLayout):
        if isinstance(via, Tma):
            block_coordinates(name, source, via)
    elif isinstance(via, Gather):
        lines_of_warp(layout, source)
    elif isinstance(via, CpAsync) and _unrolls(layout, via.size, source.matrix):
        for line, _ in _pieces(layout, via.size, source.matrix):
            if not layout.transposed:
                source.matrix.tensor.address(source.element(line, 0)[0])
            elif source.matrix.walks[Side.COLUMNS].axis is None:
                source.indices(source.corner[0], source.corner[1] + line)
    for side in Side:
        source.shift(side)


def _fastest(place: Place, layout: SharedLayout | BlockLayout, source: Window) -> Transport:
    allowed, matrix = place.lease.allowed if place.lease else Access.THREADS, source.matrix
    options: list[Transport] = []
    if Access.TMA in allowed and source.end is None and source.first_column is None and source.is_aligned:
        sharers = 1 if place.multicast is None else trace().program.cluster.sharers(place.multicast)
        if isinstance(layout, BlockLayout):
            options.append(plan_block_load(matrix.tensor, layout))
        else:
            if (
                place.lease
                and trace().program.target.has_tmem
                and (gather := plan_gather(matrix, layout, place.lease.warps))
            ):
                options.append(gather)
            options.append(plan_load(matrix, layout, sharers=sharers))
    if Access.CP_ASYNC in allowed and isinstance(layout, SharedLayout) and source.is_aligned:
        options.append(plan_thread_load(matrix, layout))
    if via := next((via for via in (*options, Elements()) if access_of(via) in allowed), None):
        return via
    raise misuse(
        "transport",
        f"`{matrix.tensor.name}` cannot reach `{place.name}` by {allowed.name} in this call",
        cause="both need the lines to be contiguous in memory; TMA needs them evenly spaced and aligned to "
        "16 bytes, and cp.async aligned to 4",
        fix="pass such an array, or add `tile.CP_ASYNC | tile.THREADS` to the role's access",
    )


def looks_ahead(layout: SharedLayout | BlockLayout, matrix: Matrix, via: Transport) -> bool:
    """Whether a load can take its lines from `look_up`."""
    if not (isinstance(via, CpAsync) and isinstance(layout, SharedLayout)):
        return isinstance(via, Gather)
    is_plain = len(matrix.tensor.declared.shape) == 2 and layout.width <= 32 * via.size
    return is_plain and _unrolls(layout, via.size, matrix) and layout.lines <= _threads()


def _threads() -> int:
    return 32 * trace().role.width


def _unrolls(layout: SharedLayout, size: int, matrix: Matrix) -> bool:
    per_pass, most = _threads() * size, _COPIES_IN_A_LAP if matrix.is_strided else _UNROLLED_COPIES
    return layout.panel_bytes % per_pass == 0 and layout.size <= most * per_pass


def _pieces(
    layout: SharedLayout, size: int, matrix: Matrix | None = None, lines: Int | None = None
) -> Iterator[tuple[Int, Int]]:
    """This thread's pieces, as a line and a byte. Neighbouring threads take neighbouring bytes.

    Those of a matrix that is copied come several to a lap, each at the same bytes of its line.
    """
    t, threads = trace(), _threads()
    if matrix and lines is None and layout.panel_bytes % (threads * size) == 0:
        across = layout.width // size
        apart, height = threads // across, layout.lines
        firsts: Iterable[Int] = [0]
        if not _unrolls(layout, size, matrix):
            height = apart * gcd(height // apart, max(_COPIES_IN_A_LAP // layout.panels, 1))
            firsts = loop(0, layout.lines, height, name="line")
        for first in firsts:
            for line, panel in product(range(0, height, apart), range(0, layout.line_bytes, layout.width)):
                yield t.member // across + first + line, t.member % across * size + panel
        return
    across, pieces = layout.line_bytes // size, layout.size // size
    end, may_be_empty = (pieces, pieces < threads) if lines is None else (lines * across, True)
    with t.b.count("piece", t.member, end, threads, empty=may_be_empty) as piece:
        yield piece // across, piece % across * size


def _copies(address: Reg, layout: SharedLayout, source: Window, size: int, lines: Int | None) -> None:
    """A copy whose size varies takes a dozen more instructions, so only a line's last step has such."""
    b, count, matrix = trace().b, size * 8 // layout.bits, source.matrix
    left = _left(layout, source)
    is_cut: Condition = True
    if lines is None and layout.panel_bytes % (_threads() * size) == 0:
        is_cut = b.all(b.within(left, layout.line_bytes * 8 // layout.bits), left % count > 0)
        with b.when(is_not(is_cut), "whole_pieces"):
            for number, (line, byte) in enumerate(_pieces(layout, size, matrix)):
                own = (
                    source
                    if source.found is None
                    else found_for(layout, source, size, number // layout.panels)
                )
                _copy(address, layout, own, line, byte, size, None)
    with b.when(is_cut, "cut_pieces"):
        for line, byte in _pieces(layout, size, matrix if matrix.is_strided else None, lines):
            _copy(address, layout, source, line, byte, size, least(left - byte * 8 // layout.bits, count))


def _left(layout: SharedLayout, source: Window) -> Int:
    """The elements of a line, from the corner on."""
    side, tensor = layout.along, source.matrix.tensor
    left = source.limit(side) - source.corner[side]
    if source.matrix.spans_axis(side):
        return left
    assert tensor.adjacent is not None
    return least(
        left, extent(tensor.declared.shape[tensor.adjacent]) - source.indices(*source.corner)[tensor.adjacent]
    )


def _copy(
    address: Reg, layout: SharedLayout, source: Window, line: Int, byte: Int, size: int, valid: Int | None
) -> None:
    """Of `valid` elements, or of all."""
    b, along = trace().b, byte * 8 // layout.bits
    indices, inside = source.element(*((along, line) if layout.transposed else (line, along)))
    read = is_not(inside) if valid is None else b.select(inside, valid * layout.bits // 8, 0)
    origin, _ = source.matrix.tensor.address(indices)
    is_whole = layout.transposed or is_not(_starts_within(source, along, size * 8 // layout.bits))
    with b.when(is_whole, "piece"):
        read = size * (not read) if isinstance(read, bool) else read
        b.emit(ops.CopyAsync(at(address + layout.byte_offset(line, byte)), at(origin), size, read))  # type: ignore[arg-type]


def _starts_within(source: Window, along: Int, count: int) -> Condition:
    """Whether its first column lies among `count` of them, and is not the first of those."""
    if source.first_column is None:
        return False
    return trace().b.within(source.first_column - (source.corner[1] + along) - 1, count - 1)


def _first_pieces(address: Reg, layout: SharedLayout, source: Window, size: int) -> None:
    """cp.async can leave zeros only at a piece's end, so plain loads bring one that must start with them."""
    t, count = trace(), size * 8 // layout.bits
    assert source.first_column is not None
    first = source.first_column - source.corner[1]
    with t.b.when(t.b.all(t.b.within(first, layout.columns), first % count > 0), "first_pieces"):
        for line in loop(t.member, layout.lines, _threads(), name="line"):
            _piece(address, layout, source, line, first // count * size, size, False)


def _elements(address: Reg, layout: SharedLayout, source: Window, via: Elements) -> None:
    size = power_dividing(layout.width, 16)
    for line, byte in _pieces(layout, size):
        _piece(address, layout, source, line, byte, size, via.rounds)


def _piece(
    address: Reg, layout: SharedLayout, source: Window, line: Int, byte: Int, size: int, rounds: bool
) -> None:
    b, count = trace().b, size * 8 // layout.bits
    alongs = (byte // size * count + number for number in range(count))
    cells = ((along, line) if layout.transposed else (line, along) for along in alongs)
    codes = [source.matrix.tensor.code(*source.element(*cell)) for cell in cells]
    if rounds:
        codes = [b.compute("cvt.rn.tf32.f32", Type.F32, code) for code in codes]
    words = codec.pack(b, codes, layout.bits if layout.spread else layout.format.bits)
    padding = [0] * (size // 4 - len(words))
    b.store("shared", address + layout.byte_offset(line, byte), *words, *padding, size=size)


def _scale_words(address: Reg, blocks: BlockLayout, abreast: int) -> Iterator[tuple[Reg, Int, Int]]:
    """This thread's words, each with its row and its group. Lanes take `abreast` groups of a row.

    They lie as `blocked` scales do: four of a row to a word, and rows 32 apart side by side.
    """
    t = trace()
    if _threads() != 128:
        raise misuse("wrong-layout", "it takes one warpgroup to load scales that are not `blocked`")
    for number in range(blocks.size // blocks.groups // 512):
        # Folded, the lower 32 lines of a block hold the first half of the rows, and the upper the second.
        top = number * (blocks.rows // 2 if blocks.folded else 128)
        first = number * (512 if blocks.folded else blocks.groups * blocks.block_bytes)
        for lap in range(blocks.groups):
            word = t.member // abreast + lap % abreast * (128 // abreast)
            group = t.member % abreast + lap // abreast * abreast
            yield (
                address + word * 4 + first + group * blocks.block_bytes,
                word % 4 * 32 + word // 4 + top,
                group,
            )


def _scales(address: Reg, blocks: BlockLayout, source: Window) -> None:
    b, tensor, repeats = trace().b, source.matrix.tensor, blocks.repeats
    words = []
    for place, row, group in _scale_words(address, blocks, 1):
        columns = [(4 * group + n) // repeats * repeats for n in range(4)]
        words.append((place, [tensor.code(*source.element(row, column)) for column in columns]))
    for place, codes in words:  # ptxas moves no load above a store
        b.store("shared", place, *codec.pack(b, codes, 8))


def _copy_scales(address: Reg, blocks: BlockLayout, source: Window) -> None:
    b, tensor = trace().b, source.matrix.tensor
    assert tensor.adjacent is not None
    end = least(source.limit(Side.COLUMNS), extent(tensor.declared.shape[tensor.adjacent]))
    for place, row, group in _scale_words(address, blocks, power_dividing(blocks.groups, 4)):
        indices, inside = source.element(row, 4 * group)
        valid = b.select(inside, least(end - indices[tensor.adjacent], 4), 0)
        b.emit(ops.CopyAsync(at(place), at(tensor.address(indices)[0]), 4, valid))


def vector_length(matrix: Matrix, most: int, corner: tuple[Int, Int] = (0, 0)) -> int:
    """How many adjacent elements a thread can move at once. What only the GPU knows is taken as aligned."""
    side, size = matrix.adjacent, matrix.tensor.format.bits // 8
    if side is None or not size:
        return 1
    most = power_dividing(split(corner[side])[1], min(most, 16 // size))
    return max(min(matrix.tensor.alignment(most * size) // size, matrix.divisor(side, most)), 1)


def vectors_of(window: Window, layout: Layout) -> tuple[int, list[tuple[Reg, Condition]]]:
    """How many of a layout's cells go at a time, and each such vector's address and guard."""
    side = window.matrix.adjacent
    most = 1 if side is None or window.end or not window.is_aligned else layout.adjacent(side)
    length = vector_length(window.matrix, most, window.corner)
    elements = [window.element(*cell) for cell in coordinates(layout)[::length]]
    return length, [(window.matrix.tensor.address(indices)[0], inside) for indices, inside in elements]


def load_registers(source: Window, layout: Layout) -> RegisterTile:
    """Straight from global memory, with zeros outside the matrix."""
    check_window(source)
    check_kind("a layout", layout, Layout)
    t, tensor = trace(), source.matrix.tensor
    t.hold(len(layout.cells), lasting=False)
    if (
        tensor.format.bits < 8
        or (not tensor.format.signed and tensor.format.is_float)
        or tensor.declared.blocked
        or tensor.is_int64
    ):
        return RegisterTile.of(layout, [tensor.read(*source.element(*cell)) for cell in coordinates(layout)])
    length, vectors = vectors_of(source, layout)
    size, type = length * tensor.format.bits // 8, register_type(tensor.format)
    words = [
        word
        for address, inside in vectors
        for word in t.b.load("global", address, size, guard=inside, type=type)
    ]
    return RegisterTile(layout, tensor.format, words)

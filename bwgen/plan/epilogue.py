"""How results leave. Each warp works through its own sums in slices, with buffers of its own."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.fuse.problem import Axis, Read
from bwgen.plan.geometry import Fragment
from bwgen.plan.memory import Box, Memory
from bwgen.plan.shared import Allocator, SharedTile

_RESULT = (Axis.M, Axis.N)


@dataclass(frozen=True)
class Staged:
    """A slice of a tensor on its way through shared memory."""

    name: str
    read: Read
    tile: SharedTile
    offset: int  # within a slot
    box: Box | None  # threads store what it leaves
    vector: int  # bytes that a thread stores at once


@dataclass(frozen=True)
class Epilogue:
    columns: int  # of a slice
    outputs: tuple[Staged, ...]  # one for each of the problem's stores
    inputs: tuple[Staged, ...]  # every other read goes straight to global memory
    output_bytes: int  # of one slot
    input_bytes: int
    depth: int  # slots of each kind, for each warp


def plan_epilogue(memory: Memory, fragment: Fragment, columns: int, depth: int) -> Epilogue:
    problem = memory.problem
    outgoing, incoming = Allocator(), Allocator()
    outputs: list[Staged] = []
    inputs: list[Staged] = []
    run_axis = problem.run.axis if problem.run else None

    def tile_of(read: Read) -> SharedTile:
        return SharedTile.of(fragment.rows, columns, read.tensor.format.bits, memory.along(read) is Axis.M)

    for number, store in enumerate(problem.stores):
        read, name = store.target, f"out{number}"
        tile, along = tile_of(read), memory.along(read)
        # TMA stops at the edge of its map, but not at the end of a run.
        # And threads read a vector, so a store through another proxy would need a fence.
        by_threads = run_axis or (read.tensor.role == "inout" and not read.axes >= set(_RESULT))
        box = None if by_threads else memory.box(read, tile, _RESULT, tile.lines, written=True)
        vector = size = tile.bits // 8
        if box is None and along is not None and along is not run_axis:
            aligned = memory.alignment(read.tensor, min(16, tile.width))
            vector = max(size, min(aligned, memory.divisor(along, 16 // size) * size))
        outputs.append(Staged(name, read, tile, outgoing.take(name, tile.bytes, tile.alignment), box, vector))

    values = [s.value for s in problem.stores] + [r.value for r in problem.reductions if r.over is not Axis.K]
    for read in dict.fromkeys(expr for value in values for expr in value.walk() if isinstance(expr, Read)):
        if read.tensor.format.bits < 8 or not read.axes >= set(_RESULT):
            continue
        if run_axis and (read.tensor.role == "inout" or memory.along(read) is run_axis):
            continue  # a box would reach into rows that another CTA writes, or start unaligned
        tile, name = tile_of(read), f"in{len(inputs)}"
        if box := memory.box(read, tile, _RESULT, tile.lines):
            inputs.append(Staged(name, read, tile, incoming.take(name, tile.bytes, tile.alignment), box, 0))
    return Epilogue(columns, tuple(outputs), tuple(inputs), outgoing.pitch, incoming.pitch, depth)

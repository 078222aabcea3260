"""Hopper's MMA: each warpgroup multiplies 64 rows at a time, into its own registers."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg
from bwgen.isa.formats import I32
from bwgen.isa.mma import MAX_N, Kind, as_multiplied, legal_n
from bwgen.tile.descriptors import operand_descriptor
from bwgen.tile.layouts import Layout
from bwgen.tile.origin import misuse
from bwgen.tile.registers import RegisterTile
from bwgen.tile.roles import WARPGROUP, widest_wgmma
from bwgen.tile.shared import SharedTile
from bwgen.tile.trace import trace

_ROWS = 64


def abreast(rows: int, warps: int) -> int:
    """The warpgroups that lie side by side."""
    return warps // WARPGROUP if rows == _ROWS else 1


@lru_cache(maxsize=256)
def layout_of(rows: int, columns: int, warps: int, vector: int) -> Layout:
    """Each warp has 16 rows, as often as it takes. Warpgroups with too few rows share out the columns."""
    if (across := abreast(rows, warps)) > 1:
        return Layout.fragment(16, columns // across, vector).over_warps(WARPGROUP, across)
    return Layout.fragment(16, columns, vector).over_warps(warps).repeated(down=max(rows // 16 // warps, 1))


def _rows_of(tile: RegisterTile, vector: int) -> list[tuple[Reg, ...]]:
    """Its registers, for each time that the warps cover its height."""
    warps = trace().role.width
    ordered = tile.in_layout(layout_of(*tile.shape, warps, vector))
    if ordered.format is not tile.format or (ordered.per_register * ordered.pitch != 32):
        raise misuse(
            "wrong-layout",
            f"this {tile.format} tile is not packed",
            fix=f"call `.to(tile.{tile.format.name.upper()})`",
        )
    count = len(ordered.registers) // max(tile.shape[0] // 16 // warps, 1)
    return [ordered.registers[first : first + count] for first in range(0, len(ordered.registers), count)]


def multiply(
    kind: Kind, accumulator: RegisterTile, a: SharedTile | RegisterTile, b: SharedTile, accumulate: Condition
) -> None:
    t, across = trace(), abreast(accumulator.shape[0], trace().role.width)
    n = accumulator.shape[1] // across
    _check(kind, accumulator, n)
    if across == 1 and n > (widest := widest_wgmma(t.program.roles)):
        part = 1 << widest.bit_length() - 1  # so that B's parts start at whole panels
        with t.flight.group():
            for columns in (slice(first, min(first + part, n)) for first in range(0, n, part)):
                multiply(kind, accumulator[:, columns], a, b[columns, :], accumulate)
        return
    totals, warps = _rows_of(accumulator, 2), t.role.width
    formats = accumulator.format, as_multiplied(a.format), as_multiplied(b.format)
    immediates: tuple[int, ...] = () if accumulator.format is I32 else (1, 1)
    if kind.slot_bits == 16:
        immediates += tuple(int(x.layout.transposed) for x in (a, b) if isinstance(x, SharedTile))
    shifts = _shift(a, _ROWS if across == 1 else 0), _shift(b, n if across > 1 else 0)
    if isinstance(a, RegisterTile):
        t.flight.wait_to_read(a.registers)
        fragments = _rows_of(a, 32 // kind.slot_bits)
        if across > 1:
            raise misuse(
                "wrong-place", "warpgroups that share out an MMA's columns take A from shared memory"
            )
    with t.flight.group() as group:
        group.writes.update(accumulator.registers)
        group.reads.update(x.place.lease or x.place.region for x in (a, b) if isinstance(x, SharedTile))
        if isinstance(a, RegisterTile):
            group.reads.update(a.registers)
            group.reads_registers = True
        for block in range(b.shape[1] // kind.k):
            for number, total in enumerate(totals):
                if isinstance(a, SharedTile):
                    own: Any = operand_descriptor(a, 16 * warps * number, block * kind.k, shifts[0])
                else:
                    own = fragments[number][4 * block : 4 * block + 4]
                other = operand_descriptor(b, 0, block * kind.k, shifts[1])
                t.b.emit(
                    ops.Wgmma(total, formats, n, kind.k, own, other, block > 0 or accumulate, immediates)
                )


def _shift(operand: SharedTile | RegisterTile, rows: int) -> Int:
    """The bytes to this warpgroup's part of an operand, if each has that many rows of it."""
    t = trace()
    if not (rows and isinstance(operand, SharedTile) and t.role.width > WARPGROUP):
        return 0
    layout = operand.layout
    if layout.transposed and rows * layout.bits // 8 % layout.width:
        message = f"a warpgroup's {rows} rows of this operand are no whole panels: it is {layout}"
        raise misuse("bad-slice", message, fix="give it a narrower swizzle")
    pitch = layout.unswizzled_offset(rows, 0)
    return t.for_role(("warpgroup's rows", pitch), lambda: t.warp_in_tile // WARPGROUP * pitch)


def _check(kind: Kind, accumulator: RegisterTile, n: int) -> None:
    t = trace()
    t.b.needs_warp("wgmma")
    if t.role.is_light or not all(register.mutable for register in accumulator.registers):
        raise misuse(
            "wrong-place", "an accumulator is a variable of whole warpgroups", fix="use `tile.accumulator`"
        )
    if n not in legal_n(kind):
        step = legal_n(kind)[-1] - legal_n(kind)[-2]
        raise misuse(
            "wrong-shape",
            f"an MMA cannot be {n} wide",
            cause=f"its N is a multiple of {step} up to {MAX_N}",
            fix="multiply the columns in parts, as in `mma(d[:, :128], a, b[:128, :])`",
        )

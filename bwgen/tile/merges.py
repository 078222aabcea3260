"""Rules by which partial results merge, and reductions of a register tile under them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from bwgen.ir.values import Condition, Reg, Type
from bwgen.tile.cluster import Side
from bwgen.tile.functions import exp2, maximum, where
from bwgen.tile.layouts import Layout, Mode
from bwgen.tile.origin import check_kind, misuse
from bwgen.tile.registers import RegisterTile
from bwgen.tile.trace import trace

State = Sequence[Any]  # of registers, or of register tiles


@dataclass(frozen=True)
class Merge:
    """`join` takes two states of as many values as `identity`. It gives the same bits either way round."""

    join: Callable[[State, State], State]
    identity: tuple[float, ...]

    def identity_of(self, number: int, type: Type) -> float:
        value = self.identity[number]
        return value if type is Type.F32 else int(max(min(value, 2**31 - 1), -(2**31)))

    def masked(self, state: State, counts: Condition | RegisterTile) -> State:
        """The identity where the state does not count."""
        types = [(x.values[0] if isinstance(x, RegisterTile) else x).type for x in state]
        return [where(counts, x, self.identity_of(n, types[n])) for n, x in enumerate(state)]


def _softmax(first: State, second: State) -> State:
    """A maximum in units of log2, and sums that are weighted by 2 ** (score - maximum)."""
    peak = maximum(first[0], second[0])
    base = where(peak == -inf, 0.0, peak)  # where neither has seen a score
    left, right = exp2(first[0] - base), exp2(second[0] - base)
    return [peak, *(x * left + y * right for x, y in zip(first[1:], second[1:], strict=True))]


ADD = Merge(lambda first, second: [first[0] + second[0]], (0.0,))
MAX = Merge(lambda first, second: [maximum(first[0], second[0])], (-inf,))
LOGSUMEXP = Merge(_softmax, (-inf, 0.0))
SOFTMAX = Merge(_softmax, (-inf, 0.0, 0.0))


def across_lanes(state: State, distances: Sequence[int], merge: Merge) -> State:
    b = trace().b
    for distance in distances:
        state = merge.join(state, [b.shuffle("bfly", value, distance) for value in state])
    return state


def reduce_together(
    tiles: Sequence[RegisterTile], side: Side, merge: Merge, lanes: bool = True
) -> list[RegisterTile]:
    """Like `reduce`, for a rule whose state is several tiles of one layout."""
    check_kind("a side", side, Side, "give `tile.ROWS` or `tile.COLUMNS`")
    check_kind("what is reduced", tiles[0], RegisterTile, "load it into registers")
    layout = tiles[0].layout
    if len(tiles) != len(merge.identity):
        raise misuse(
            "bad-value", f"this rule merges {len(merge.identity)} values at once, and not {len(tiles)}"
        )
    if any(mode.step(side) for mode in layout.warps):
        message = f"several warps share the {side.other.name.lower()} of this tile, which is {layout}"
        raise misuse("wrong-layout", message, fix="reduce it with a `tile.Reducer`")
    flat = layout.collapsed(side)
    joined: dict[int, State] = {}
    for cell, *state in zip(layout.cells, *(tile.in_layout(layout).values for tile in tiles), strict=True):
        key = cell[side.other]
        joined[key] = merge.join(joined[key], state) if key in joined else state
    states = list(joined.values())
    if lanes:
        states = [across_lanes(state, _distances(layout, side), merge) for state in states]
    else:
        flat = replace(flat, lanes=_side_by_side(layout, side))
    values: list[tuple[Reg, ...]] = list(zip(*states, strict=True))
    return [RegisterTile.of(flat, each) for each in values]


def reduce(tile: RegisterTile, side: Side, merge: Merge = ADD, *, lanes: bool = True) -> RegisterTile:
    """Merges all the columns of each row into one (`side` is COLUMNS), or all the rows.

    Without `lanes` it takes no shuffle, and leaves a column or row for each lane, to be reduced later.
    """
    return reduce_together([tile], side, merge, lanes)[0]


def _distances(layout: Layout, side: Side) -> list[int]:
    distances, unit = [], 1
    for mode in layout.lanes:
        distances += [unit << bit for bit in range(mode.size.bit_length() - 1) if mode.step(side)]
        unit *= mode.size
    return distances


def _side_by_side(layout: Layout, side: Side) -> tuple[Mode, ...]:
    modes, step = [], 1
    for mode in layout.lanes:
        if mode.step(side):
            mode, step = Mode(mode.size, 0, step) if side else Mode(mode.size, step, 0), step * mode.size
        modes.append(mode)
    return tuple(modes)

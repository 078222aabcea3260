"""Rules by which partial results merge, and reductions of a register tile under them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce as fold
from math import e, inf, log2
from operator import add, itemgetter
from typing import Any

from bwgen.ir.values import Condition, Reg, Type
from bwgen.isa.formats import Format
from bwgen.tile.cluster import Side
from bwgen.tile.functions import exp2, log, maximum, minimum, where
from bwgen.tile.layouts import Layout, Mode
from bwgen.tile.origin import check_kind, misuse
from bwgen.tile.registers import RegisterTile, register_type
from bwgen.tile.trace import trace

State = Sequence[Any]  # of registers, or of register tiles

_LARGEST, _LOG2_E = (2 - 2.0**-23) * 2.0**127, log2(e)


@dataclass(frozen=True)
class Merge:
    """`join` takes two states of as many values as `identity`. It gives the same bits either way round.

    A rule that reduces plain values also has `start`, if a value is not its own state, and `result`.
    A value of `identity[0]` then counts for nothing.
    """

    join: Callable[[State, State], State]
    identity: tuple[float, ...]
    start: Callable[[Sequence[Any], Sequence[Any]], State] | None = None
    result: Callable[[State], Any] = itemgetter(0)
    integers: tuple[int, ...] = ()  # the values of its state that are i32, whatever it reduces

    def state_of(self, values: Sequence[Any], positions: Sequence[Any] = ()) -> State:
        """Of one value or several. Only `ARGMAX` needs their positions."""
        if self.start:
            return self.start(values, positions)
        return fold(self.join, [[value] for value in values])

    def types(self, type: Type) -> list[Type]:
        """Of its state, where it reduces values of this type."""
        return [Type.I32 if number in self.integers else type for number in range(len(self.identity))]

    def identity_of(self, number: int, type: Type) -> float:
        value = self.identity[number]
        is_float = self.types(type)[number] is Type.F32
        return value if is_float else int(max(min(value, 2**31 - 1), -(2**31)))

    def identities(self, format: Format) -> list[float]:
        """Its state for no values, of f32 or i32."""
        return [self.identity_of(n, register_type(format)) for n in range(len(self.identity))]

    def masked(self, state: State, counts: Condition | RegisterTile) -> State:
        """The identity where the state does not count."""
        return [where(counts, x, self.identity_of(n, _type_of(x))) for n, x in enumerate(state)]


def _type_of(x: Reg | RegisterTile) -> Type:
    return (x.values[0] if isinstance(x, RegisterTile) else x).type


def _greater_bits(first: State, second: State) -> State:
    b = trace().b
    bits = (b.compute("mov.b32", Type.I32, state[0]) for state in (first, second))
    return [b.compute("mov.b32", Type.F32, b.binary("max", *bits))]


def _softmax(first: State, second: State) -> State:
    """A maximum in units of log2, and sums that are weighted by 2 ** (score - maximum)."""
    peak = maximum(first[0], second[0])
    base = where(peak == -inf, 0.0, peak)  # where neither has seen a score
    left, right = exp2(first[0] - base), exp2(second[0] - base)
    return [peak, *(x * left + y * right for x, y in zip(first[1:], second[1:], strict=True))]


def _finite(peak: Any) -> Any:
    """What scores are measured from. Infinity less itself would be NaN."""
    return minimum(maximum(peak, -_LARGEST), _LARGEST)


def _weight(score: Any, base: Any) -> Any:
    return exp2((score - base) * _LOG2_E)


def _start_exponentials(scores: Sequence[Any], positions: Sequence[Any]) -> State:
    base = _finite(peak := fold(maximum, scores))
    return [peak, fold(add, [_weight(score, base) for score in scores])]


def _join_exponentials(first: State, second: State) -> State:
    base = _finite(peak := maximum(first[0], second[0]))
    return [peak, first[1] * _weight(first[0], base) + second[1] * _weight(second[0], base)]


def _is_peak(value: Any, peak: Any) -> Any:
    return (value == peak) | (value != value) if _type_of(value) is Type.F32 else value == peak


def _start_argmax(values: Sequence[Any], positions: Sequence[Any]) -> State:
    """The positions rise."""
    peak, first = fold(maximum, values), positions[-1]
    for value, position in zip(values[-2::-1], positions[-2::-1], strict=True):
        first = where(_is_peak(value, peak), position, first)
    return [peak, first if isinstance(first, RegisterTile) else trace().b.held(first)]


def _join_argmax(first: State, second: State) -> State:
    peak = maximum(first[0], second[0])
    wins = _is_peak(first[0], peak) & (~_is_peak(second[0], peak) | (first[1] < second[1]))
    return [peak, where(wins, first[1], second[1])]


def _argmax(state: State) -> Any:
    return where(state[0] == MAX.identity_of(0, _type_of(state[0])), 0, state[1])


ADD = Merge(lambda first, second: [first[0] + second[0]], (0.0,))
MAX = Merge(lambda first, second: [maximum(first[0], second[0])], (-inf,))
MAX_OF_BITS = Merge(_greater_bits, (-inf,))
MIN = Merge(lambda first, second: [minimum(first[0], second[0])], (inf,))
ARGMAX = Merge(_join_argmax, (-inf, 0.0), _start_argmax, _argmax, integers=(1,))
NATURAL_LOGSUMEXP = Merge(
    _join_exponentials, (-inf, 0.0), _start_exponentials, lambda state: state[0] + log(state[1])
)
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

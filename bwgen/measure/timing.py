"""The one way in which bwgen times a kernel.

A card at its power limit drifts by a fifth, so the sides take turns, and only ratios within a round count.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, TypeVar

from bwgen.measure.card import Card

Inputs = Mapping[str, Any]
Side = Callable[..., object]  # takes the inputs by name
T = TypeVar("T")

L2_TURNS = 4  # how many times the inputs in rotation fill L2
MOST_SETS = 1024  # inputs that need more are so small that the time is the launch's


@dataclass(frozen=True)
class Effort:
    rounds: int = 30
    turn_seconds: float = 0.01  # of one side in one round
    warm_seconds: float = 0.25  # until the clock has come down to the power limit


FULL = Effort()


@dataclass(frozen=True)
class Timings:
    rounds: Mapping[str, Sequence[float]]  # each side's seconds for one call

    def seconds(self, side: str) -> float:
        return median(self.rounds[side])

    def ratio(self, peer: str, side: str) -> float:
        """Above 1 where `side` is the faster."""
        return median(
            theirs / ours for theirs, ours in zip(self.rounds[peer], self.rounds[side], strict=True)
        )


def rotation(card: Card, make: Callable[[], T], bytes_of: Callable[[T], int]) -> list[T]:
    """Enough sets of inputs that none is still in L2 when its turn comes again."""
    first = make()
    count = min(L2_TURNS * card.l2_bytes // max(bytes_of(first), 1) + 1, MOST_SETS)
    return [first, *(make() for _ in range(count - 1))]


def compare(card: Card, sides: Mapping[str, Side], sets: Sequence[Inputs], effort: Effort = FULL) -> Timings:
    laps = [partial(_lap, side, sets) for side in sides.values()]
    lap_seconds = card.seconds(card.capture(laps[:1], 1) * 3)[-1]
    count = math.ceil(effort.turn_seconds / lap_seconds)
    graphs = dict(zip(sides, card.capture(laps, count), strict=True))
    warming = math.ceil(effort.warm_seconds / (count * lap_seconds * len(sides)))
    # Every other round runs backwards, so that no side always follows the same one.
    order = [name for turn in range(warming + effort.rounds) for name in list(sides)[:: (-1) ** turn]]
    rounds: dict[str, list[float]] = {name: [] for name in sides}
    for name, seconds in zip(order, card.seconds([graphs[name] for name in order]), strict=True):
        rounds[name].append(seconds / (count * len(sets)))
    return Timings({name: times[warming:] for name, times in rounds.items()})


def _lap(side: Side, sets: Sequence[Inputs]) -> None:
    for inputs in sets:
        side(**inputs)

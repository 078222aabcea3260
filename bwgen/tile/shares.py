"""Stream K for tiles whose steps only the GPU can count. They are cut into equal shares, end to end."""

from __future__ import annotations

from collections.abc import Callable

from bwgen.ir.launch import Term
from bwgen.ir.values import Condition, Int
from bwgen.tile.scalars import (
    all_of,
    ceil_div,
    choose,
    divided,
    from_first_lane,
    from_lane,
    in_any_lane,
    integer,
    is_not,
    least,
    least_of_warp,
    loop,
    most,
    most_of_warp,
    named,
    running_sum_of_warp,
    when,
)
from bwgen.tile.splits import Split
from bwgen.tile.trace import trace

_START = 2  # steps that take as long as starting and finishing a tile
_MERGE = 4  # and as a meeting of its parts
_SHORTEST = 4 + _START  # share
_ENDLESS = 1 << 30


class Shares:
    """A *team* of `width` clusters goes through a *bundle* of as many neighbouring units in step.

    They then read neighbouring memory at the same time. `steps_of` is asked about a bundle's first unit.
    Where cuts would gain less than they cost, the teams take whole bundles in turn.
    """

    def __init__(
        self, steps_of: Callable[[Int], Int], units: Term, clusters: Term, width: int, most_parts: int
    ) -> None:
        t, bundles, teams = trace(), ceil_div(units, width), clusters // width
        self.steps_of, self.width, self.units = steps_of, width, integer(units, "whole_units")
        self.bundles, self.teams = integer(bundles, "bundles"), integer(teams, "teams")
        cluster, waves = (
            t.b.special("ctaid.x") // t.program.cluster.x,
            integer(ceil_div(bundles, teams), "waves"),
        )
        self.team, self.seat = cluster // width, cluster % width
        total, longest = self._totals()
        fewest = most(ceil_div(longest, most_parts), _SHORTEST)
        self.quota = named("quota", most(divided(total + self.teams - 1, teams, "teams")[0], fewest))
        self.is_whole = waves * longest <= self.quota + _MERGE
        self._bundle, self._start = t.b.variable("bundle", self.team), t.b.variable("bundle_start", 0)
        turns = t.b.variable("turns", waves)
        with when(is_not(self.is_whole), "shares"):
            turns.set(self._find_own())
        self.limit = turns * (self.teams * width)

    def _length(self, bundle: Int) -> Int:
        """0 past the last."""
        steps = self.steps_of(least(bundle, self.bundles - 1) * self.width)
        return choose(bundle < self.bundles, steps + _START, 0)

    def _totals(self) -> tuple[Int, Int]:
        t = trace()
        total, longest = t.b.variable("total", 0), t.b.variable("longest", 0)
        for first in loop(0, self.bundles, 32, name="bundles"):
            own = self._length(first + t.lane)
            total.set(total + own)
            longest.set(most(longest, own))
        return from_lane(running_sum_of_warp(t.b.held(total)), 31), most_of_warp(t.b.held(longest))

    def _find_own(self) -> Int:
        """Goes to the first bundle that reaches into this team's share, and gives the number of those."""
        t, low = trace(), self.team * self.quota
        passed, count = t.b.variable("passed", 0), t.b.variable("count", 0)
        for first in loop(0, self.bundles, 32, name="bundles"):
            length = self._length(first + t.lane)
            end = running_sum_of_warp(length) + passed
            is_own = all_of(length > 0, end > low, end - length < low + self.quota)
            with when(in_any_lane(is_own), "own_bundles"):
                lane, last = (
                    least_of_warp(choose(is_own, t.lane, 32)),
                    most_of_warp(choose(is_own, t.lane, 0)),
                )
                self._bundle.set(choose(count == 0, first + lane, self._bundle))
                self._start.set(choose(count == 0, from_lane(end - length, lane), self._start))
                count.set(count + (last - lane + 1))
            passed.set(from_lane(end, 31))
        return from_first_lane(t.b.held(count))

    def split(self, unit: Int) -> tuple[Int, Split, Condition]:
        """It must be called once for each of this cluster's units. The last part has no end."""
        b, quota = trace().b, self.quota
        bundle, start = b.held(self._bundle), self._start + _START
        first, end, part, parts, leader = (b.variable("split", x) for x in (0, _ENDLESS, 0, 1, 0))
        self._bundle.set(bundle + choose(self.is_whole, self.teams, 1))
        with when(is_not(self.is_whole), "cut"):
            self._start.set(self._start + from_first_lane(self._length(bundle)))
            leader.set(start // quota)
            part.set(self.team - leader)
            parts.set((self._start - 1) // quota - leader + 1)
            first.set(most(self.team * quota - start, 0))
            end.set(choose(part == parts - 1, _ENDLESS, (self.team + 1) * quota - start))
        # A team leads one meeting at most, and has a part in one other.
        whole, meeting = bundle * self.width + self.seat, self.seat * self.teams + leader
        split = Split(b.held(first), b.held(end), b.held(part), b.held(parts), meeting, 2 * meeting)
        return whole, split, all_of(whole < self.units, part >= 0)

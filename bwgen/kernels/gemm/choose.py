"""From a spec, a call and the keys that the user set to a plan, or to an error with a fix that compiles."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

from bwgen.errors import Error, Label, ScheduleError, SpecError
from bwgen.fuse import problem_of, transposed_of
from bwgen.fuse.heads import heads_in, side_by_side
from bwgen.fuse.problem import Problem
from bwgen.isa.targets import Target
from bwgen.kernels.gemm.budgets import call_facts, make_plan
from bwgen.kernels.gemm.cost import Estimate
from bwgen.kernels.gemm.heuristics import candidates
from bwgen.kernels.gemm.mma_config import MmaConfig, choose_mma
from bwgen.kernels.gemm.plan import Plan
from bwgen.kernels.gemm.schedule import (
    KEYS,
    InvalidSetting,
    Refusal,
    Schedule,
    labels,
    read_schedule,
    written,
)
from bwgen.kernels.gemm.workload import Workload
from bwgen.lang import Setting, Spec
from bwgen.signature import Call

# Keys that name M and N. A user who sets one means the spec's M and N, unless they set `swap` too.
_ORIENTED = ("tile", "cluster", "fallback_cluster", "a_source")
# A candidate that got as far as one of these says more about the user's keys than one of the wrong shape.
_BUDGETS = ("register-overflow", "tmem-overflow", "smem-overflow")
_FIXES = 2

_View = tuple[Problem, MmaConfig]
_Timed = tuple[tuple[int, float], dict[str, object], _View, Schedule]


class Planner:
    def __init__(
        self, spec: Spec, target: Target, settings: Mapping[str, Setting], promotes: bool = False
    ) -> None:
        self.spec, self.target, self.settings, self.promotes = spec, target, settings, promotes
        self._plain = problem_of(spec), choose_mma(problem_of(spec), target, promotes)
        self._by_heads: dict[int, _View] = {}
        self._outcomes: dict[tuple[Schedule, Hashable], Plan | Refusal] = {}

    @cached_property
    def _swapped(self) -> _View | None:
        problem = transposed_of(self.spec)
        return (problem, choose_mma(problem, self.target, self.promotes)) if problem else None

    def _with_heads(self, heads: int) -> _View:
        if heads not in self._by_heads:
            problem = side_by_side(problem_of(self.spec), heads)
            self._by_heads.setdefault(heads, (problem, choose_mma(problem, self.target, self.promotes)))
        return self._by_heads[heads]

    @cached_property
    def _promoting(self) -> Planner | None:
        """Where scales can be applied either way, promotion takes more tiles than the tensor cores do."""
        if self.promotes or not self._plain[1].hardware_scale:
            return None
        with suppress(SpecError):
            other = Planner(self.spec, self.target, self.settings, promotes=True)
            return other if other._plain[1] != self._plain[1] else None
        return None

    @cached_property
    def wanted(self) -> Schedule:
        return read_schedule(self.settings)

    def given(self, settings: Mapping[str, Setting]) -> Planner:
        return Planner(self.spec, self.target, settings)

    def plan(self, call: Call, tuned: Mapping[str, Any] | None = None) -> Plan:
        """`tuned` stands in for a schedule that the user left wholly open, where it still works."""
        try:
            if tuned and not self.wanted.keys() and (plan := self.attempt(call, tuned)):
                return plan
            return self._search(call, self.wanted)
        except InvalidSetting as error:
            others = {key: setting for key, setting in self.settings.items() if key != error.key}
            chosen = self.given(others).plan(call).schedule.keys()
            if error.key in KEYS:
                value = self.settings[error.key].value
                if error.key == "tile" and isinstance(value, tuple):  # M x N, most likely
                    whole = {"tile": (*value, *chosen["tile"][len(value) :])[:3]}
                    chosen |= whole if self.attempt(call, whole) else {}
                error.suggestions = ({error.key: chosen.get(error.key, "auto")},)
                error.fix = error.fix or f"write {_keys(error.suggestions[0])}"
            raise
        except Refusal as refusal:
            raise self._explain(call, refusal) from None

    def attempt(self, call: Call, keys: Mapping[str, Any]) -> Plan | None:
        """The plan with these keys over the user's, if they work."""
        keys = {key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()}
        try:
            return self._search(
                call, read_schedule({**self.settings, **{k: Setting(k, v) for k, v in keys.items()}})
            )
        except (Refusal, InvalidSetting):
            return None

    def ranked(self, call: Call, wanted: Schedule) -> Iterator[tuple[Problem, MmaConfig, Schedule]]:
        """Schedules with the wanted keys, from the fastest that the cost model predicts."""
        oriented = any(getattr(wanted, key) is not None for key in _ORIENTED)
        swaps = (wanted.swap,) if wanted.swap is not None else (0,) if oriented else (0, 1)
        timed: list[_Timed] = []
        for swap in swaps:
            if view := self._swapped if swap else self._plain:
                timed += self._timed(view, call, wanted, swap)
        timed.sort(key=lambda entry: entry[0])
        return ((*view, schedule.updated(division)) for _, division, view, schedule in timed)

    def _timed(self, view: _View, call: Call, wanted: Schedule, swap: int) -> Iterator[_Timed]:
        loads = {1: Workload.of(*view, self.target, call)}
        for schedule, handicap in candidates(
            *view, self.target, wanted, swap, loads[1].traits, loads[1].depth
        ).items():
            assert schedule.tile
            m, n, k = schedule.tile
            heads = heads_in(view[0], n)
            own = self._with_heads(heads) if heads > 1 else view
            load = loads[heads] = loads.get(heads) or Workload.of(*own, self.target, call)
            # A cluster that is larger than the GPU comes last. The simulator makes room for it.
            missing = max(prod(schedule.cluster or ()) - load.sms, 0)
            roomy = replace(load, sms=load.sms + missing) if missing else load
            of_a_head = replace(schedule, tile=(m, n // heads, k)) if heads > 1 else schedule
            time, division = Estimate(roomy, of_a_head).best_division()
            yield (missing, time * handicap), division, own, schedule

    def _search(self, call: Call, wanted: Schedule) -> Plan:
        if wanted.promote_every and self._promoting:
            return self._promoting._search(call, wanted)
        crowded: Plan | None = None
        refusals, facts = [], call_facts(problem_of(self.spec), call)
        for problem, mma, schedule in self.ranked(call, wanted):
            if (schedule, facts) not in self._outcomes:
                try:
                    self._outcomes[schedule, facts] = make_plan(problem, mma, self.target, call, schedule)
                except Refusal as refusal:
                    self._outcomes[schedule, facts] = refusal
            if isinstance(outcome := self._outcomes[schedule, facts], Refusal):
                refusals.append(outcome)
            elif outcome.is_crowded and wanted.tile is None:
                crowded = crowded or outcome
            else:
                return outcome
        if crowded:
            return crowded
        if self._promoting:
            return self._promoting._search(call, wanted)
        if not refusals:
            cause = "an operand that is sparse must be A, and an epilogue's blocks lie along N"
            raise Refusal("swap", "the operands of this spec cannot be swapped", cause, swap="")
        blamed = [r for r in refusals if next(iter(r.keys)) in self.settings] or refusals
        raise next((refusal for refusal in blamed if refusal.code in _BUDGETS), blamed[0])

    def _explain(self, call: Call, refusal: Refusal) -> Error:
        given = self.wanted.keys()
        free = self.attempt(call, dict.fromkeys(given, "auto"))
        if free is None:
            place = [Label(problem_of(self.spec).span)]
            fix = "use fewer products or outputs, or narrower types"
            return SpecError(
                f"no schedule fits: {refusal.message}",
                code=refusal.code,
                labels=place,
                cause=refusal.cause,
                fix=fix,
            )
        blamed = [key for key in refusal.keys if key in given] or list(given)
        fixes = [keys for key in blamed if (keys := self._fix(call, key, given[key]))][:_FIXES]
        fixes = fixes or [self._fewest_changes(call, list(dict.fromkeys([*blamed, *given])))]
        error = ScheduleError(
            refusal.message,
            code=refusal.code,
            labels=[
                label
                for key in blamed
                for label in labels(self.settings[key].span, refusal.keys.get(key, ""))
            ],
            cause=refusal.cause,
            fix="write " + ", or ".join(map(_keys, fixes)),
        )
        error.suggestions = tuple(fixes)
        return error

    def _fix(self, call: Call, key: str, value: Any) -> dict[str, Any] | None:
        """The nearest value of one key that works with the others as they are."""
        if key == "stages" and (
            most := bisect_left(range(1, value), True, key=lambda count: not self.attempt(call, {key: count}))
        ):
            return {key: most}
        for other in _nearby(key, value):
            if self.attempt(call, {key: other}):
                return {key: other}
        plan = self.attempt(call, {key: "auto"})
        return {key: plan.schedule.keys().get(key, "auto")} if plan else None

    def _fewest_changes(self, call: Call, keys: list[str]) -> dict[str, Any]:
        """Gives every key to the compiler, then takes back each that can stay, the least suspect first."""
        freed = dict.fromkeys(keys, "auto")
        for key in reversed(keys):
            fewer = {other: "auto" for other in freed if other != key}
            freed = fewer if self.attempt(call, fewer) else freed
        plan = self.attempt(call, freed)
        assert plan
        return {key: plan.schedule.keys().get(key, "auto") for key in freed}


def _nearby(key: str, value: Any) -> list[Any]:
    if key == "accumulators":
        return list(range(value - 1, 0, -1))
    if key == "cluster":
        shapes = [(x, y) for x in (1, 2, 4, 8) for y in (1, 2, 4, 8) if x * y <= 8]
        return sorted(shapes, key=lambda shape: _distance(shape, value))
    if key != "tile":
        return []
    m, n, k = value
    tiles = [(other, n, k) for other in (64, 128, 256)] + [(m, n, other) for other in (16, 32, 64, 128, 256)]
    tiles += [
        (m, other, k)
        for other in (32, 64, 128, 192, 256, 512, *(max(n // step, 1) * step for step in (8, 16, 32)))
    ]
    return sorted(set(tiles) - {value}, key=lambda tile: _distance(tile, value))


def _distance(first: tuple[int, ...], second: tuple[int, ...]) -> float:
    return sum(max(a, b) / min(a, b) for a, b in zip(first, second, strict=True))


def _keys(keys: Mapping[str, Any]) -> str:
    return " and ".join(f"`{key} = {written(value)}`" for key, value in keys.items())

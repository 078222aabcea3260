"""A search for the fastest schedule: first the tile, then a few keys at a time around the best so far."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from bwgen.compiler import Compiler
from bwgen.compiler.attention import AttentionPlan
from bwgen.errors import DeviceError
from bwgen.jit import Kernel
from bwgen.kernels.attention.plan import HEIGHTS
from bwgen.kernels.gemm.choose import Planner
from bwgen.kernels.gemm.plan import Plan
from bwgen.lang.settings import key_of
from bwgen.measure.subject import Figures, Keys, Subject, WrongResult
from bwgen.measure.timing import Effort
from bwgen.tile import Gather

AnyPlan = Plan | AttentionPlan
Variation = Callable[[Any], Iterator[Keys]]  # changes to a plan of one family

_QUICK = Effort(rounds=6, turn_seconds=0.003, warm_seconds=0.05)
_BATCH = 12  # schedules that are compiled, and then timed, together
_FINALISTS = 4
_LEAST_GAIN = 1.005  # less is noise
_FITTED = {"stages": "auto", "slice": "auto"}  # to what the other keys leave of shared memory
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))


@dataclass(frozen=True)
class Trial:
    plan: AnyPlan
    kernel: Kernel
    gain: float  # the default's time over its own


@dataclass(frozen=True)
class Outcome:
    plan: AnyPlan
    figures: Figures
    default: Figures
    gain: float
    tried: int
    wrong: list[tuple[Keys, str]]


def _tiles(plan: Plan) -> Iterator[Keys]:
    """Those nearest the default's size come first, in case time runs out."""
    m, n, k = plan.schedule.tile or (128, 128, 64)
    shapes = product((64, 128, 256), (16, 32, 64, 96, 128, 192, 256))
    for rows, columns in sorted(shapes, key=lambda s: max(s[0] * s[1] / (m * n), m * n / (s[0] * s[1]))):
        pairs = rows == 256 and plan.target.unit == "tcgen05"
        for swap in (0, 1) if columns <= 128 else (0,):
            free = dict.fromkeys(plan.schedule.keys(), "auto")
            yield free | {"tile": (rows, columns, k), "cta_group": 1 + pairs, "swap": swap}


def _divisions(plan: Plan) -> Iterator[Keys]:
    for scheduler in ("static", "dynamic", "stream_k"):
        yield _FITTED | {"scheduler": scheduler, "split_k": 1}
    for parts in (2, 3, 4, 8):
        yield _FITTED | {"scheduler": "static", "split_k": parts}
    for cluster in _CLUSTERS:
        yield {"cluster": cluster, "fallback_cluster": "auto"}
        if plan.target.has_tmem and cluster[0] * cluster[1] > 2:  # such clusters leave some SMs idle
            yield {"cluster": cluster, "fallback_cluster": (plan.geometry.cta_group, 1)}
    for accumulators in (1, 2):
        yield _FITTED | {"accumulators": accumulators}
    m, n, k = plan.schedule.tile or (128, 128, 64)
    for depth in (k // 2, 2 * k):
        yield _FITTED | {"tile": (m, n, depth), "swizzle": "auto"}
    if plan.widens_in_registers:
        yield from (_FITTED | {"inner_split": shares} for shares in (1, 2, 4))


def _details(plan: Plan) -> Iterator[Keys]:
    stages = plan.schedule.stages or 1
    values = {
        "raster": (1, 4, 8, 16, 32),
        "stages": (stages - 1, stages + 1, stages + 4),
        "l2_promotion": (0, 128, 256),
        "l2_hint": ("none", "streaming"),
        "edge": ("fill", "cut"),
    }
    yield from ({key: value} for key, options in values.items() for value in options)
    if any(isinstance(load.via, Gather) for load in plan.loads):
        yield {"gather": "threads"}
    yield from (_FITTED | {"slice": columns} for columns in (16, 32, 64))
    yield from (_FITTED | {"a_source": source} for source in ("smem", "tmem", "registers"))


def _attention_tiles(plan: AttentionPlan) -> Iterator[Keys]:
    shapes = product(HEIGHTS[plan.target.unit], (32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 256))
    for rows, keys in sorted(shapes, key=lambda s: abs(s[0] - plan.rows) + abs(s[1] - plan.keys)):
        yield dict.fromkeys(plan.schedule.keys(), "auto") | {"tile": (rows, keys, plan.width)}


def _attention_divisions(plan: AttentionPlan) -> Iterator[Keys]:
    yield from ({"scheduler": scheduler} for scheduler in ("static", "dynamic"))
    yield {"scheduler": "stream_k", "raster": "auto"}
    yield from ({"stages": stages, "slice": "auto"} for stages in (2, 3, 4, 6))
    yield from ({"cluster": cluster} for cluster in _CLUSTERS[:2])
    yield from ({"a_source": source} for source in ("smem", "registers"))


def _attention_details(plan: AttentionPlan) -> Iterator[Keys]:
    yield from ({"raster": heads} for heads in (1, 2, 4, 8, 16, 64))
    yield from ({"slice": columns} for columns in (16, 32, 64))


# How to vary a plan, and how many of the best plans to vary. `promote_every` is left alone: it buys accuracy.
_STEPS = ((_tiles, 1), (_divisions, 3), (_divisions, 1), (_details, 1), (_details, 1))
_ATTENTION_STEPS = (
    (_attention_tiles, 1),
    (_attention_divisions, 3),
    (_attention_divisions, 1),
    (_attention_details, 1),
)


class Tuner:
    def __init__(self, subject: Subject, schedule: Keys, name: str = "") -> None:
        """It varies the main pass, or the one of that name. The keys of `schedule` and the spec are kept."""
        self.subject, self._schedule, kernel = subject, schedule, subject.build(schedule)
        compiler = Compiler(subject.spec, subject.card.target, schedule, subject.dims)
        self.planner, self.call = compiler.planner_of(kernel.call_for(**subject.inputs), name)
        self.name = name or kernel.compiled_for(**subject.inputs).main.name
        plan = self.planner.plan(self.call)
        self._default = Trial(plan, self._build(plan), 1.0)
        self._trials, self._seen = [self._default], set[Hashable]([plan.schedule])
        self._wrong: list[tuple[Keys, str]] = []
        self._steps: Sequence[tuple[Variation, int]] = _ATTENTION_STEPS
        self._swaps: set[int | None] = {None}
        if isinstance(self.planner, Planner):
            # Swapping the operands would change what the user's tile or cluster means.
            ranked = self.planner.ranked(self.call, self.planner.wanted)
            self._steps, self._swaps = _STEPS, {schedule.swap for *_, schedule in ranked}

    def search(self, seconds: float, advance: Callable[[float, float], None]) -> Outcome:
        """No batch starts after `seconds`. `advance` is told the share that is done, and the best gain."""
        start = time.monotonic()
        self.subject.check(self._default.kernel)
        for step, (vary, width) in enumerate(self._steps):
            plans = [plan for trial in self._best(width) for plan in self._variations(trial.plan, vary)]
            for first in range(0, len(plans), _BATCH):
                spent = (time.monotonic() - start) / seconds
                if spent >= (step + 2) / (len(self._steps) + 1):  # the later steps keep their share
                    break
                advance(max(spent, (step + first / len(plans)) / len(self._steps)), self._best(1)[0].gain)
                self._try(plans[first : first + _BATCH])
        return self._decide()

    def _build(self, plan: AnyPlan) -> Kernel:
        keys = {key_of(self.name, key): value for key, value in plan.schedule.keys().items()}
        return self.subject.build({**self._schedule, **keys})

    def _best(self, count: int) -> list[Trial]:
        return sorted(self._trials, key=lambda trial: -trial.gain)[:count]

    def _variations(self, base: AnyPlan, vary: Variation) -> Iterator[AnyPlan]:
        for change in vary(base):
            keys = {**base.schedule.keys(), **change, **self.planner.wanted.keys()}
            plan = self.planner.attempt(self.call, keys) if keys.get("swap") in self._swaps else None
            if plan and self._is_new(plan.schedule):
                yield plan

    def _is_new(self, schedule: Hashable) -> bool:
        new = schedule not in self._seen
        self._seen.add(schedule)
        return new

    def _try(self, plans: list[AnyPlan]) -> None:
        kernels = list(map(self._build, plans))
        self.subject.assemble(kernels)
        right = []
        for plan, kernel in zip(plans, kernels, strict=True):
            try:
                self.subject.check(kernel)
                right.append(Trial(plan, kernel, 0))
            except WrongResult as error:
                self._wrong.append((plan.schedule.keys(), error.message))
            except DeviceError as error:
                if error.code != "cluster":  # only the driver knows that a cluster has no room
                    error.cause = f"{error.cause}\nthe schedule was {plan.schedule.keys()}".strip()
                    raise
        self._trials += self._timed(right, _QUICK)

    def _timed(self, trials: list[Trial], effort: Effort) -> list[Trial]:
        sides = {str(number): trial.kernel for number, trial in enumerate(trials)}
        timings = self.subject.compare({"default": self._default.kernel, **sides}, effort)
        return [Trial(t.plan, t.kernel, timings.ratio("default", str(n))) for n, t in enumerate(trials)]

    def _decide(self) -> Outcome:
        """The best of many short timings is flattered by luck, so the finalists are timed afresh."""
        finalists = self._timed([t for t in self._best(_FINALISTS) if t is not self._default], Effort())
        gainers = [trial for trial in finalists if trial.gain >= _LEAST_GAIN]
        best = max([self._default, *gainers], key=lambda trial: trial.gain)
        figures, default = self.subject.figures([best.kernel, self._default.kernel])
        return Outcome(
            best.plan, figures, default, best.gain, len(self._trials) + len(self._wrong), self._wrong
        )

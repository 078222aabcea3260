"""Which kernel a call of a new size gets: its own, or with `compile_in_background`, one that is at hand."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from math import log
from typing import Any

from bwgen.compiler import Compiled, elsewhere
from bwgen.errors import ArgumentError
from bwgen.runtime.arrays.libraries import torch_is_deterministic
from bwgen.runtime.formulas import Evaluator
from bwgen.runtime.repeats import Repeat
from bwgen.runtime.resizing import Resizer, Sized
from bwgen.signature import Call

Launch = Callable[[list[Any], list[Any]], Any]  # takes a call's objects and their values

_BITS = 4  # that sizes must agree in to share a plan, so they differ by an eighth at most
_PATIENCE = 256  # calls of one size, after which it is worth a plan of its own
_SPARE_BYTES = 64 << 20  # that a stand-in may store, beyond twice what the call's own kernels would
_in_background = False


def compile_in_background(enabled: bool = True) -> bool:
    """Lets a loaded kernel serve a call of a new size while a better one compiles. Returns what it was.

    It holds for the whole process. The order of a sum, and so a result's last bits, may then change.
    """
    global _in_background
    before, _in_background = _in_background, bool(enabled)
    return before


def _may_stand_in() -> bool:
    return _in_background and not torch_is_deterministic()


class Server:
    """For the calls of one kind. `plan` gives a call's own kernels, and `warmed` those of dense arguments."""

    def __init__(
        self,
        resizer: Resizer,
        first: Repeat,
        plan: Callable[[Call], Compiled],
        warmed: Callable[[Mapping[str, int]], Compiled | None],
    ) -> None:
        self.resizer, self._first, self._plan, self._warmed = resizer, first, plan, warmed
        self._by_bucket: dict[tuple[Any, ...], Compiled] = {}
        self._loaded: dict[Compiled, Mapping[str, int]] = {}  # with the dims that each last served as its own

    def launch_for(self, sized: Sized) -> Launch:
        if _may_stand_in() and not self._ready(sized):
            near = self._by_bucket.get(_bucket(sized))
            if near and elsewhere.is_assembled(near) and (repeat := self._attempt(near, sized)):
                return _StandIn(self, sized, repeat, [])
        return self.planned(sized)

    def planned(self, sized: Sized, waits: bool = False) -> Launch:
        """With its own kernels, unless those are still to be compiled and another's will do."""
        own = self._ready(sized) or self._plan(self.resizer.call(sized, self._first.gpu.sms))
        if not waits and _may_stand_in() and not elsewhere.is_assembled(own):
            self._by_bucket[_bucket(sized)] = own
            if (repeat := self._nearest(own, sized)) and (jobs := elsewhere.start(own)):
                return _StandIn(self, sized, repeat, jobs)
        if jobs := elsewhere.pending(own):
            wait(jobs)
        repeat = self._first.resized(own, sized)
        self.note(own, sized)
        return repeat

    def note(self, own: Compiled, sized: Sized) -> None:
        self._loaded[own] = sized.dims
        if _in_background:
            self._by_bucket[_bucket(sized)] = own

    def _ready(self, sized: Sized) -> Compiled | None:
        found = self._warmed(sized.dims)
        return found if found and self.resizer.is_dense(sized) else None

    def _nearest(self, own: Compiled, sized: Sized) -> Repeat | None:
        evaluate = Evaluator(sized.dims, {}, 0)
        room = 2 * evaluate(own.temporaries.size) + _SPARE_BYTES
        for other, _ in sorted(self._loaded.items(), key=lambda item: _distance(item[1], sized.dims)):
            if evaluate(other.temporaries.size) <= room and (repeat := self._attempt(other, sized)):
                return repeat
        return None

    def _attempt(self, compiled: Compiled, sized: Sized) -> Repeat | None:
        """A kernel is right for every call that meets its launch's requirements."""
        try:
            return self._first.resized(compiled, sized)
        except ArgumentError:
            return None


class _StandIn:
    """Another size's kernels, until the call's own are compiled, or it has come often enough to plan them."""

    def __init__(self, server: Server, sized: Sized, repeat: Repeat, jobs: list[Future[None]]) -> None:
        self._server, self._sized, self._repeat, self._jobs = server, sized, repeat, jobs
        self._left = _PATIENCE
        self._successor: Launch | None = None

    def __call__(self, objects: list[Any], values: list[Any]) -> Any:
        if self._successor is None:
            self._left -= 1
            waits = not _may_stand_in() or self._repeat.is_captured()  # a graph would keep it for good
            if not (waits or (all(job.done() for job in self._jobs) if self._jobs else self._left < 0)):
                return self._repeat(objects, values)
            self._successor = self._server.planned(self._sized, waits)
        return self._successor(objects, values)


def _bucket(sized: Sized) -> tuple[Any, ...]:
    """Sizes that are close, and alike in what TMA asks of them. A round number is the last of its bucket."""
    sizes = [
        (shift := max((size - 1).bit_length() - _BITS, 0), size - 1 >> shift, size % 8 == 0)
        for size in sized.dims.values()
    ]
    return *sizes, *[stride % 16 == 0 for view in sized.views.values() for stride in view.strides]


def _distance(first: Mapping[str, int], second: Mapping[str, int]) -> float:
    return sum(abs(log((first[dim] + 1) / (second[dim] + 1))) for dim in first)

"""Works out which steps a kernel has, and joins them by pipelines."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.plan.geometry import Geometry
from bwgen.plan.memory import Box
from bwgen.plan.operands import Copies, Elements, Operands, Place
from bwgen.plan.pipelines import End, Pipeline, Reach, Signal, Touch
from bwgen.plan.roles import WARPGROUP, Roles, Step
from bwgen.plan.work import Source, Work

_WORK_DEPTH = 2


@dataclass(frozen=True)
class Wiring:
    geometry: Geometry
    operands: Operands
    work: Work
    tallies: bool
    in_tmem: bool  # the sums

    @property
    def finisher(self) -> Step:
        return Step.EPILOGUE if self.in_tmem else Step.MATH

    def _carried_by(self, transport: type) -> bool:
        return any(isinstance(stream.transport, transport) for stream in self.operands.streams)

    @property
    def _multiplies_from_stage(self) -> bool:
        return any(not feed.transformed or feed.companion for feed in self.operands.feeds)

    @property
    def _local_stages(self) -> bool:
        """Whether each CTA has to know that its own stage is full. Otherwise only a pair's leader does."""
        return self.tallies or bool(self.operands.transformed) or self._carried_by(Copies)

    @property
    def _relayed(self) -> bool:
        paired = self.geometry.cta_group == 2
        return self._multiplies_from_stage and (self._carried_by(Copies) or (paired and self._local_stages))

    @property
    def steps(self) -> set[Step]:
        needed = {
            Step.LOAD: self._carried_by(Box),
            Step.COPY: self._carried_by(Copies) or self._carried_by(Elements),
            Step.RELAY: self._relayed,
            Step.TRANSFORM: bool(self.operands.transformed),
            Step.TALLY: self.tallies,
            Step.MULTIPLY: self.in_tmem,
            Step.SCHEDULE: self.work.source in (Source.COUNTER, Source.LAUNCH_CONTROL),
        }
        return {step for step, wanted in needed.items() if wanted}

    def _multiplier(self, reach: Reach, touch: Touch) -> End:
        """It releases a slot when its reads retire: by a commit, or after `wgmma.wait_group`."""
        if self.in_tmem:
            return End(Step.MULTIPLY, Signal.COMMIT, reach, touch)
        return End(Step.MATH, Signal.WARP, reach, touch, self.geometry.fragment.warps)

    def stages(self, depth: int) -> Pipeline:
        reach = Reach.OWN if self._local_stages else Reach.LEADER
        transports = {
            Box: End(Step.LOAD, Signal.BYTES, reach, Touch.ASYNC),
            Copies: End(Step.COPY, Signal.COPIES, reach, Touch.THREADS, WARPGROUP),
            Elements: End(Step.COPY, Signal.WARP, reach, Touch.THREADS, WARPGROUP),
        }
        readers = [step for step in (Step.TRANSFORM, Step.TALLY) if step in self.steps]
        consumers = [End(step, Signal.WARP, Reach.NEIGHBOURS, Touch.THREADS, WARPGROUP) for step in readers]
        if self._multiplies_from_stage:
            touch = Touch.NOTHING
            for feed in self.operands.feeds:
                if feed.place is Place.REGISTERS:
                    touch |= Touch.THREADS
                elif not feed.transformed or feed.companion:
                    touch |= Touch.ASYNC
            consumers.insert(0, self._multiplier(Reach.NEIGHBOURS, touch))
        return Pipeline(
            "operands",
            depth,
            tuple(end for transport, end in transports.items() if self._carried_by(transport)),
            tuple(consumers),
            End(Step.RELAY, Signal.WARP, Reach.LEADER, Touch.NOTHING) if self._relayed else None,
        )

    def pieces(self, depth: int) -> Pipeline:
        writes = reads = Touch.NOTHING
        if self.operands.piece_bytes:
            writes, reads = Touch.THREADS, Touch.ASYNC
        if self.operands.piece_columns:
            writes, reads = writes | Touch.TMEM_STORE, reads | Touch.TMEM_MMA
        transform = End(Step.TRANSFORM, Signal.WARP, Reach.LEADER, writes, WARPGROUP)
        return Pipeline("pieces", depth, (transform,), (self._multiplier(Reach.PAIR, reads),))

    def sums(self, depth: int) -> Pipeline:
        epilogue = End(
            Step.EPILOGUE, Signal.WARP, Reach.LEADER, Touch.TMEM_LOAD, self.geometry.fragment.warps
        )
        return Pipeline("sums", depth, (self._multiplier(Reach.PAIR, Touch.TMEM_MMA),), (epilogue,))

    def inputs(self, depth: int) -> Pipeline:
        return Pipeline(
            "inputs",
            depth,
            (End(self.finisher, Signal.BYTES, Reach.OWN, Touch.ASYNC),),
            (End(self.finisher, Signal.WARP, Reach.OWN, Touch.THREADS),),
            rings=self.geometry.fragment.warps * self.geometry.teams,
        )

    def tiles(self, roles: Roles, clustered: bool) -> Pipeline:
        if self.work.source is Source.LAUNCH_CONTROL:
            scheduler = End(Step.SCHEDULE, Signal.BYTES, Reach.EVERY, Touch.ASYNC)
        else:
            scheduler = End(
                Step.SCHEDULE, Signal.BYTES if clustered else Signal.WARP, Reach.EVERY, Touch.THREADS
            )
        readers = (
            End(
                role.step,
                Signal.WARP,
                Reach.OWN if role.step is Step.SCHEDULE else Reach.FIRST,
                Touch.THREADS,
                role.warps,
            )
            for role in roles.all
        )
        loader = roles[Step.LOAD if Step.LOAD in roles else Step.COPY]
        throttle = End(loader.step, Signal.WARP, Reach.OWN, Touch.NOTHING, loader.warps)
        return Pipeline("work", _WORK_DEPTH, (scheduler,), tuple(readers), throttle=throttle)

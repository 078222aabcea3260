"""The order of each role's waits and work, from the events of a simulated run.

A step lies one row below the later of its warp's last step and the signals that it waited for. So rows show
what must come first, and not how long anything takes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile

from bwgen.compiler import Compiled
from bwgen.explain.structure import in_flow
from bwgen.sim import Event, Report

_EVERYONE = ("barrier 0", "cluster barrier")
_WORK = {  # by a part of the instruction
    "wgmma.wait_group": "wgmma.wait_group",
    "wgmma.": "wgmma",
    "tcgen05.mma": "tcgen05.mma",
    "tcgen05.cp": "tcgen05.cp",
    "tcgen05.ld": "tcgen05.ld",
    "tcgen05.st": "tcgen05.st",
    "try_cancel": "try_cancel",
    "st.async": "st.async",
    ".global.shared": "TMA store",
    "cp.async.bulk": "TMA",
}


@dataclass(eq=False)
class Step:
    kind: str  # wait, signal, work or sync
    text: str
    event: Event
    instruction: str
    count: int = 1
    barrier: str = ""  # that it waits on or signals
    blocked: bool = False  # the warp got here before the barrier opened
    lane: int = 0
    row: int = 0
    causes: list[Step] = field(default_factory=list, repr=False)
    company: list[Step] = field(default_factory=list, repr=False)  # the steps that pass a barrier together

    @property
    def caption(self) -> str:
        text = f"{self.count} × {self.text}" if self.count > 1 else self.text
        if self.event.kind == "copy" and self.barrier:
            return f"{text} → {self.barrier}"
        return text

    @property
    def pipeline(self) -> str:
        return self.barrier.rpartition(".")[0]

    @property
    def fills(self) -> str:
        """The region that it loads into, if it is a TMA load."""
        return self.event.name.partition("+")[0] if self.text == "TMA" else ""


@dataclass(frozen=True)
class Lane:
    role: str
    warp: int
    steps: list[Step]


def timeline(compiled: Compiled, report: Report) -> list[Lane]:
    """A lane for the first warp of each role, or of each warpgroup in ping-pong, in the first CTA."""
    program, lines = compiled.built.program, compiled.ptx.split("\n")
    cta = min(index for index, _ in report.events if index % program.cluster.x == 0)
    lanes = [
        Lane(role.name, warp, _steps(report.events[cta, warp], lines))
        for role in in_flow(program)
        for warp in range(role.first_warp, role.first_warp + role.warps, role.width)
    ]
    _place(lanes)
    return lanes


def _steps(events: Sequence[Event], lines: Sequence[str]) -> list[Step]:
    steps: list[Step] = []
    for _, alike in groupby(_each_step(events, lines), lambda step: (step.kind, step.text, step.fills)):
        first, *others = alike
        # One instruction that signals several CTAs is one step.
        first.count += len(others) if first.kind == "work" else 0
        last = steps[-1] if steps else None
        # A copy and the arrival that expects its bytes are one signal. The scheduler's expects first.
        latest = takewhile(lambda step: step.fills, reversed(steps)) if _expects(first) else ()
        if copies := next((s for s in latest if s.kind == "work" and s.fills == first.pipeline), None):
            copies.kind, copies.barrier = "signal", first.barrier
            continue
        if last and _expects(last) and first.event.kind == "copy" and not first.fills:
            first.kind, first.barrier = "signal", steps.pop().barrier
        elif last and first.kind == "wait" and not first.pipeline and last.text == f"arrive {first.barrier}":
            # An arrival on a barrier of threads, and the wait for the others.
            first.kind, first.text = "sync", f"sync {steps.pop().barrier}"
        steps.append(first)
    return steps


def _expects(step: Step) -> bool:
    return "expect_tx" in step.instruction


def _each_step(events: Sequence[Event], lines: Sequence[str]) -> Iterator[Step]:
    # Lanes that have branched apart pass a wait separately, and the warp is through when the last of them is.
    last = {(event.line, event.name, event.phase): event for event in events}
    blocked = False
    for event in events:
        if (
            event.kind == "wait"
            and event.phase is not None
            and last[event.line, event.name, event.phase] is not event
        ):
            blocked = False
            continue
        instruction = lines[event.line - 1].strip()
        work = next((name for part, name in _WORK.items() if part in instruction), event.kind)
        if event.kind == "commit" and instruction.startswith("cp.async"):
            yield Step("signal", f"cp.async → {event.name}", event, instruction, barrier=event.name)
        elif event.kind in ("arrive", "commit"):
            yield Step("signal", f"{event.kind} {event.name}", event, instruction, barrier=event.name)
        elif event.kind == "wait" and work == "wait":
            yield Step("wait", f"wait {event.name}", event, instruction, barrier=event.name, blocked=blocked)
        elif event.kind != "block":
            yield Step("work", work, event, instruction)
        blocked = event.kind == "block"


def _place(lanes: Sequence[Lane]) -> None:
    """A barrier cannot be lapped, so a wait follows each lane's latest signal since it last waited there."""
    meetings: dict[tuple[str, int], list[Step]] = defaultdict(list)  # the n-th sync of all the CTA's threads
    for number, lane in enumerate(lanes):
        passed: Counter[str] = Counter()
        for step in lane.steps:
            step.lane = number
            if step.kind == "sync" and step.barrier in _EVERYONE:
                passed[step.barrier] += 1
                step.company = meetings[step.barrier, passed[step.barrier]]
                step.company.append(step)
    free = [0] * len(lanes)
    signals: dict[tuple[str, int], dict[int, Step]] = defaultdict(
        dict
    )  # by barrier and waiter, then by sender
    for step in sorted((step for lane in lanes for step in lane.steps), key=lambda step: step.event.time):
        if step.kind in ("wait", "sync"):
            step.causes = list(signals.pop((step.barrier, step.lane), {}).values())
        if step.kind == "signal":
            for waiter in set(range(len(lanes))) - {step.lane}:
                signals[step.barrier, waiter][step.lane] = step
        together = step.company or [step]
        if step is min(together, key=lambda member: member.event.time):
            row = max(
                [*(free[member.lane] for member in together), *(cause.row + 1 for cause in step.causes)]
            )
            for member in together:
                member.row, free[member.lane] = row, row + 1

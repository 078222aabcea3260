"""What a simulated launch tells its caller: a fault, or a report of notes and events."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from bwgen.errors import Error

Kind = Literal["deadlock", "race", "bounds", "uninitialized", "illegal", "leak", "unsupported"]


@dataclass(frozen=True, slots=True)
class Site:
    """A statement of the PTX, and the last label above it."""

    line: int
    text: str
    label: str = ""

    def quote(self, who: str = "") -> str:
        """Two indented lines: who is here, and the statement."""
        under = f"under {self.label}" if self.label else ""
        place = ", ".join(filter(None, (who, under, f"line {self.line}")))
        return f"\n  {place}:\n      {self.text}"


class Fault(Error):
    """The kernel is wrong, or is beyond the simulator. `lines` are the PTX lines that the message quotes."""

    last_place: tuple[Site, str]

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(message, code=kind)
        self.kind = kind
        self.lines: tuple[int, ...] = ()
        self.seed: int | None = None
        self.faults: list[Fault] = []  # what `keep_going` had passed before this one

    def __reduce__(self) -> tuple[object, ...]:
        return Fault, (self.kind, self.message), self.__dict__

    def at(self, site: Site, who: str = "") -> Fault:
        self.lines += (site.line,)
        self.last_place = site, who
        return self.adding(site.quote(who))

    def adding(self, text: str) -> Fault:
        self.message += text
        self.args = (self.message,)
        return self


@dataclass(frozen=True, slots=True)
class Note:
    """Something that the PTX ISA asks for, and that kernels in use on real GPUs leave out."""

    code: str
    message: str
    lines: tuple[int, ...]

    def __str__(self) -> str:
        return f"note[{self.code}]: {self.message}"


@dataclass(frozen=True, slots=True)
class Event:
    """One step of a warp's timeline. `time` orders the events of a launch; it is not a duration."""

    time: int
    kind: Literal["block", "wait", "arrive", "commit", "copy", "store", "mma", "tmem", "exit"]
    line: int
    label: str
    name: str = ""  # of the barrier or the buffer
    phase: int | None = None


@dataclass(slots=True)
class Report:
    """A launch that ended. `events` is keyed by (CTA's linear index, warp), and needs `trace=True`."""

    notes: list[Note] = field(default_factory=list)
    events: dict[tuple[int, int], list[Event]] = field(default_factory=dict)
    clusters: int = 0  # that ran
    steals: int = 0  # clusters that cluster launch control cancelled
    refusals: int = 0  # requests that it turned down although clusters were waiting
    faults: list[Fault] = field(default_factory=list)  # the races that `keep_going` passed
    _noted: set[tuple[object, ...]] = field(default_factory=set, repr=False)

    def note(self, code: str, message: str, *places: tuple[Site, str]) -> None:
        """Keep one note for each cause and set of lines."""
        lines = tuple(site.line for site, _ in places)
        if (code, lines) not in self._noted:
            self._noted.add((code, lines))
            self.notes.append(Note(code, message + "".join(site.quote(who) for site, who in places), lines))

"""Which faults a run goes on after, and which one ends it."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from bwgen.sim.faults import Fault, Site

MAX_QUOTED = 5  # earlier faults in the message of a fatal fault


@dataclass(eq=False, slots=True)
class Findings:
    """Without `keep_going`, whatever it is told is raised at once."""

    keep_going: bool
    seed: int
    unplaced: list[Fault] = field(default_factory=list)  # of the statement that is running
    races: dict[Hashable, Fault] = field(default_factory=dict)
    first_unwritten: Fault | None = None
    read_early: bool = False  # some race explains why data was not there
    lost_sign: Fault | None = None  # of a scale; its sums travel as unwritten data does

    def race(self, fault: Fault, reads_early: bool = False) -> None:
        self._hold(fault)
        self.read_early |= reads_early

    def unwritten(self, fault: Fault) -> None:
        """Junk is used as data. The run can go on, to see whether a race is the cause."""
        self._hold(fault)

    def _hold(self, fault: Fault) -> None:
        if not self.keep_going:
            raise fault
        self.unplaced.append(fault)

    @contextmanager
    def at(self, site: Site, who: str) -> Iterator[None]:
        """Lay a fault inside at that statement, whether it is raised or held."""
        try:
            yield
        except Fault as fault:
            raise fault.at(site, who) from None
        finally:
            self.place(site, who)

    def place(self, site: Site, who: str) -> None:
        """Lay the new faults at the statement that found them, and keep those that are no repeats."""
        for fault in self.unplaced:
            fault.at(site, who)
            if fault.kind == "uninitialized":
                self.first_unwritten = self.first_unwritten or fault
                continue
            # Two statements race whichever comes first. One alone can be at fault in several ways.
            way = re.sub(r"0x\w+|\d+", "", fault.message.partition("\n")[0]) if len(fault.lines) == 1 else ""
            self.races.setdefault((way, *sorted(fault.lines)), fault)
        self.unplaced.clear()

    def conclude(self, fatal: Fault | None) -> list[Fault]:
        """The races of a run that reached its end. Any other fault is raised, and takes them along."""
        passed = list(self.races.values())
        if self.first_unwritten and not passed:
            fatal = self.first_unwritten
        elif self.first_unwritten and not self.read_early:
            passed.append(self.first_unwritten)  # a race may be its cause, or may not
        passed = [self._finished(fault) for fault in passed]
        if fatal is None:
            return passed
        fatal = self._finished(fatal)
        fatal.faults = passed
        if passed:
            fatal.adding(f"\n\nWhat the run had gone on after ({len(passed)}, all in `faults`):")
            fatal.adding("".join(f"\n{fault}" for fault in passed[:MAX_QUOTED]))
        raise fatal from None

    def _finished(self, fault: Fault) -> Fault:
        if fault.kind == "uninitialized" and self.lost_sign:
            fault, self.lost_sign = self.lost_sign.at(*fault.last_place), None
        fault.seed = self.seed
        return fault.adding(f"\n  seed={self.seed} repeats this run")

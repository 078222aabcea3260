"""Everything that a user can get wrong, as data. `bwgen.diagnostics` turns it into text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Source:
    """The text of a spec, and the name that messages call it by."""

    name: str
    text: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Span:
    """The characters `source.text[start:end]`."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)


@dataclass(frozen=True, slots=True)
class Label:
    """A remark under a piece of source. An error's first label is its place."""

    span: Span
    text: str = ""


class Error(Exception):
    """The base of every error that bwgen raises on purpose."""

    def __init__(
        self, message: str, *, code: str = "", labels: Sequence[Label] = (), cause: str = "", fix: str = ""
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.labels = tuple(labels)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        from bwgen.diagnostics import render

        return render(self)


class SpecError(Error):
    """The spec is not valid, or says something that bwgen cannot compile."""


class ScheduleError(Error):
    """The schedule cannot work. Each of `suggestions` is a set of keys with which it compiles."""

    suggestions: tuple[Mapping[str, object], ...] = ()


class ArgumentError(Error):
    """A call's arguments do not match the spec."""


class DeviceError(Error):
    """The GPU, its driver or NVRTC is missing, or cannot do what was asked."""

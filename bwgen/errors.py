"""Everything that a user can get wrong, as data. `bwgen.diagnostics` turns it into text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bwgen.diagnostics import render
from bwgen.source import Label, Source, Span

__all__ = [
    "ArgumentError",
    "DeviceError",
    "Error",
    "Label",
    "ScheduleError",
    "SlowPathWarning",
    "Source",
    "Span",
    "SpecError",
]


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


class ProgramError(Error):
    """A kernel that is written in Python misuses the tile layer."""


class SlowPathWarning(UserWarning):
    """A call is right, but much slower than it could be. The text says what that costs, and the cure."""

"""The line of a kernel's own Python that an error is about."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from bwgen.errors import Error, Label, ProgramError, Source, Span

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LAYERS = (
    *(os.path.join(_PACKAGE, name, "") for name in ("tile", "ir", "isa")),
    contextlib.__file__,
    "<string>",
)


class Origin(NamedTuple):
    code: CodeType
    instruction: int

    def label(self, text: str = "") -> Label:
        first, last, start, end = next(islice(self.code.co_positions(), self.instruction // 2, None))
        number, name = first or self.code.co_firstlineno, self.code.co_filename
        lines = linecache.getlines(name) or ["\n"] * number  # code that was typed in has no file
        line = lines[min(number, len(lines)) - 1].rstrip().encode()  # Python counts columns in bytes
        before = sum(map(len, lines[: number - 1]))
        left, right = (
            len(line[:n].decode(errors="ignore")) for n in (start or 0, end if last == first else None)
        )
        return Label(Span(Source(name, "".join(lines)), before + left, before + right), text)


def _is_users(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return not name.startswith(_LAYERS) or (name == "<string>" and frame.f_code.co_name != "__init__")


def caller() -> Origin:
    """The line that has called into this layer."""
    frame = sys._getframe(1)
    while not _is_users(frame) and frame.f_back:
        frame = frame.f_back
    return Origin(frame.f_code, frame.f_lasti)


@contextlib.contextmanager
def locating(otherwise: Origin) -> Iterator[None]:
    """Gives the errors that pass the last line of the kernel that they came through."""
    try:
        yield
    except Error as error:
        traceback, last = error.__traceback__, otherwise
        while traceback:
            if _is_users(traceback.tb_frame):
                last = Origin(traceback.tb_frame.f_code, traceback.tb_lasti)
            traceback = traceback.tb_next
        if not error.labels:
            error.labels = (last.label(),)
        raise


def misuse(
    code: str, message: str, *, cause: str = "", fix: str = "", at: Origin | None = None
) -> ProgramError:
    """`at` is the line at fault, if that is not the one that is running."""
    return ProgramError(message, code=code, cause=cause, fix=fix, labels=[at.label()] if at else [])


def check_kind(what: str, value: object, kinds: Any, fix: str = "") -> None:
    if not isinstance(value, kinds):
        raise misuse(
            "bad-value",
            f"{what} cannot be {'an' if type(value) is int else 'a'} {type(value).__name__}",
            fix=fix,
        )


def check_count(name: str, value: object, most: int, multiple: int = 1) -> None:
    if type(value) is not int or not 0 < value <= most or value % multiple:
        wanted = f"a multiple of {multiple}" if multiple > 1 else "a whole number"
        raise misuse(
            "bad-value", f"`{name}` cannot be {value!r}", fix=f"give {wanted} from {multiple} to {most:,}"
        )

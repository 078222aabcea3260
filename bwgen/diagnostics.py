"""The one place where an error becomes text."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator
from typing import Protocol

from bwgen.source import Label, Span

_SHOWN = 100  # the most characters of a long line on each side of its first label


class Diagnostic(Protocol):
    message: str
    code: str
    labels: tuple[Label, ...]
    cause: str
    fix: str


def render(error: Diagnostic) -> str:
    lines = [f"error[{error.code}]: {error.message}" if error.code else f"error: {error.message}"]
    margin = " " * (1 + max((len(str(label.span.line)) for label in error.labels), default=0))
    if error.labels:
        place = error.labels[0].span
        lines += [f"{margin}--> {_printable(place.source.name)}:{place.line}:{place.column}", f"{margin} |"]
        lines += _excerpt(error.labels, margin)
    notes = {"cause": error.cause, "fix": error.fix}
    lines += [f"{margin} = {name}: {text}" for name, text in notes.items() if text]
    return "\n".join(_printable(line) for line in "\n".join(lines).split("\n"))


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of, if any is near."""
    import difflib

    lowered = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:100].lower(), lowered, n=1)
    return lowered[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A fix for a word that is none of `choices`: the nearest one, or else `otherwise`, or else them all."""
    choices = list(choices)
    if match := closest(word, choices):
        return f"did you mean `{match}`?"
    return otherwise or f"write {listed(choices)}"


def listed(words: Iterable[str], conjunction: str = "or") -> str:
    *others, last = [f"`{word}`" for word in words] or ["nothing"]
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def quoted(span: Span) -> str:
    """A piece of source, short enough for a message."""
    text = " ".join(span.text.split())
    return f"`{text}`" if len(text) <= 60 else f"`{text[:57]}...`"


def _excerpt(labels: tuple[Label, ...], margin: str) -> Iterator[str]:
    by_line: dict[tuple[str, int], list[Label]] = {}
    for label in labels:
        by_line.setdefault((label.span.source.name, label.span.line), []).append(label)
    for (_, number), remarks in sorted(by_line.items()):
        first = remarks[0].span
        text = first.source.text
        begin, end = first.start - first.column + 1, (text + "\n").index("\n", first.start)
        left, right = max(begin, first.start - _SHOWN), min(end, first.start + _SHOWN)
        before, after = "..." * (left > begin), "..." * (right < end)
        yield f"{number:>{len(margin)}} | {before}{text[left:right]}{after}".rstrip()
        for label in remarks:
            start, stop = (min(max(at, left), right) for at in (label.span.start, label.span.end))
            marks = ("^" if label is labels[0] else "-") * max(1, _width(text[start:stop]))
            yield f"{margin} | {' ' * _width(before + text[left:start])}{marks} {label.text}".rstrip()


def _printable(text: str) -> str:
    """Text that cannot move a terminal's cursor or start a line."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text.replace("\t", "    "))


def _width(text: str) -> int:
    spacing = (c for c in _printable(text) if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)

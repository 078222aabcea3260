"""An explanation as data, which the terminal and the page both show. Backquotes in its text mark code."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from bwgen.compiler import Compiled


@dataclass(frozen=True)
class Table:
    """A column of ints is set to the right."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str | int]]
    title: str = ""

    @property
    def numeric(self) -> list[bool]:
        return [all(isinstance(cell, int) for cell in column) for column in zip(*self.rows, strict=True)]


@dataclass(frozen=True)
class Part:
    name: str
    start: int
    size: int
    slots: int = 1


@dataclass(frozen=True)
class Map:
    """A memory, drawn to scale."""

    title: str
    unit: str
    capacity: int
    parts: Sequence[Part]

    @property
    def caption(self) -> str:
        used = max(part.start + part.size for part in self.parts)
        share = f" of {self.capacity:,}" if used < self.capacity else ""
        return f"{self.title}: {used:,}{share} {self.unit}"


@dataclass(frozen=True)
class Listing:
    """Lines that are shown as they are."""

    text: str


class Tile(Enum):
    """What a kernel does with a tile of scores. Each is its mark and its meaning."""

    SKIPPED = ".", "skipped"
    INTERIOR = "#", "interior: no mask is applied"
    MASKED = "/", "masked element by element"


@dataclass(frozen=True)
class Strip:
    """The steps of one tile of queries, each with its first key."""

    label: str
    steps: Sequence[tuple[int, Tile]]


@dataclass(frozen=True)
class Picture:
    """Tiles of queries from top to bottom, and keys from left to right."""

    strips: Sequence[Strip]
    across: str  # "keys", or in the backward kernel "queries"
    keys: int
    step: int  # keys


Block = str | Table | Map | Listing | Picture


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    formerly: str = ""  # its title in an earlier release, which still finds it


@dataclass(frozen=True)
class Explanation:
    compiled: Compiled
    dims: Mapping[str, int]
    sections: Sequence[Section]
    passes: Sequence[Explanation] = ()  # of each kernel, if the spec is cut
    predict: Callable[[], Section] | None = None  # which takes the assembler and a second or so

    @cached_property
    def opening(self) -> Sequence[Section]:
        """What is shown ahead of `sections`."""
        return [self.predict()] if self.predict else []

    @property
    def title(self) -> str:
        return f"{self.compiled.spec.name} for {self.compiled.target}"

    @property
    def subtitle(self) -> str:
        gpu = self.compiled.target.gpu
        return f"{gpu}, planned for {sizes(self.dims)}" if self.dims else gpu

    def __getitem__(self, title: str) -> Section:
        """A section of its own, or of the main pass."""
        main = (s for each in self.passes if each.compiled is self.compiled.main for s in each.sections)
        found = {key: s for s in (*self.sections, *main) for key in (s.title, s.formerly) if key}
        return found.get(title) or {section.title: section for section in self.opening}[title]


def sizes(dims: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in dims.items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(words: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, words)))


def printable(text: str) -> str:
    """A user's words, with nothing that a terminal would obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def code(name: str) -> str:
    """A user's name, which no backquote in it can end."""
    return "`" + printable(name).replace("`", "'") + "`"


def spans(cell: str | int) -> list[tuple[str, bool]]:
    """The pieces of a text, and whether each is code."""
    text = f"{cell:,}" if isinstance(cell, int) else cell
    return [(piece, index % 2 == 1) for index, piece in enumerate(re.split("`([^`]*)`", text))]

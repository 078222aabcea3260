"""Who last wrote each piece of a memory, and who has read it since.

A cell holds the number of a history, and one access gives all its cells that had one history one new one. So
the cost in Python follows the number of different histories that an access meets, and not its size. A cell
covers 16 bytes, until something touches only part of it and it is split into bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bwgen.sim.ordering import Access
from bwgen.sim.values import Array

Check = Callable[[Access, Callable[[], int]], None]  # given an earlier access, and a way to ask where it was

SPARE_HISTORIES = 20_000  # that may pile up before those no longer held are dropped

_SPLIT = -1
_BYTES = np.arange(16)


class History(NamedTuple):
    """The last plain write, and a chain of the reads and atomic updates since."""

    write: Access | None
    latest: Access | None = None
    rest: History | None = None
    has_plain_reads: bool = False
    has_updates: bool = False


def _distinct(numbers: Array) -> set[int]:
    if len(numbers) <= 64:
        return set(numbers.tolist())
    raw = numbers.tobytes()
    if raw[4:] == raw[:-4]:
        return {numbers.item(0)}
    return {numbers.item(0), *numbers[1:][numbers[1:] != numbers[:-1]].tolist()}


class Shadow:
    def __init__(self, cells: int) -> None:
        self.cells = np.zeros(cells, np.int32)
        self.bytes: Array | None = None
        self.histories = {0: History(None)}
        self.count = 0
        self.crowded = self.room = SPARE_HISTORIES + cells // 64

    def touch(self, cells: Array, access: Access, check: Check, record: bool = True) -> None:
        """An access to whole cells."""
        numbers = self.cells.take(cells)
        found = _distinct(numbers)
        if _SPLIT in found:
            split = numbers == _SPLIT
            self.touch_bytes((cells[split, None] * 16 + _BYTES).ravel(), access, check)
            if access.effect.writes and not access.effect.strong:
                self.cells[cells[split]] = self.count  # the bytes agree again
            cells, numbers = cells[~split], numbers[~split]
            found.remove(_SPLIT)
        if found:
            self._check(found, access, check, lambda number: 16 * int(cells[numbers == number].min()))
            if record:
                self.cells[cells] = self._advance(numbers, found, access)

    def touch_bytes(self, offsets: Array, access: Access, check: Check) -> None:
        if self.bytes is None:
            self.bytes = np.zeros(16 * len(self.cells), np.int32)
        cells = offsets >> 4
        coarse = self.cells.take(cells)
        whole = coarse != _SPLIT
        if whole.any():
            cells = cells[whole]
            self.bytes.reshape(-1, 16)[cells] = coarse[whole, None]
            self.cells[cells] = _SPLIT
        numbers = self.bytes.take(offsets)
        found = _distinct(numbers)
        self._check(found, access, check, lambda number: int(offsets[numbers == number].min()))
        self.bytes[offsets] = self._advance(numbers, found, access)

    def last_writes(self, cells: Array) -> list[Access]:
        numbers = self.cells.take(cells)
        found = _distinct(numbers) - {_SPLIT}
        if self.bytes is not None:
            found.update(self.bytes.reshape(-1, 16)[cells[numbers == _SPLIT]].ravel().tolist())
        return [write for number in found if (write := self.histories[number].write)]

    def _check(self, found: set[int], access: Access, check: Check, locate: Callable[[int], int]) -> None:
        writes, strong = access.effect.writes, access.effect.strong
        number = 0

        def where() -> int:
            return locate(number)

        seen: set[int] = set()  # histories share their tails and their writes
        for number in found:
            history = self.histories[number]
            if (writes and history.has_plain_reads) or (not strong and (writes or history.has_updates)):
                link: History | None = history
                while link and link.latest and id(link) not in seen:
                    seen.add(id(link))
                    other = link.latest.effect
                    if (writes or other.writes) and not (strong and other.strong):
                        check(link.latest, where)
                    link = link.rest
            if history.write and id(history.write) not in seen:
                seen.add(id(history.write))
                check(history.write, where)

    def _advance(self, numbers: Array, found: set[int], access: Access) -> Array | int:
        """The new history of each cell."""
        if len(self.histories) > self.crowded:
            self._forget()
        effect = access.effect
        if effect.writes and not effect.strong:
            self.count += 1
            self.histories[self.count] = History(access)
            return self.count
        first, olds = self.count + 1, sorted(found)
        for number in olds:
            old = self.histories[number]
            last = old.latest
            repeated = (
                last and last.column == access.column and last.effect is effect and last.who is access.who
            )
            self.count += 1
            self.histories[self.count] = History(
                old.write,
                access,
                old.rest if repeated else old,
                old.has_plain_reads or not effect.strong,
                old.has_updates or effect.writes,
            )
        return first if len(olds) == 1 else np.array(olds, np.int32).searchsorted(numbers) + first

    def _forget(self) -> None:
        """Drop the histories that no cell holds."""
        alive = _distinct(self.cells) | {0}
        if _SPLIT in alive and self.bytes is not None:
            alive |= _distinct(self.bytes.reshape(-1, 16)[self.cells == _SPLIT].ravel())
        self.histories = {number: self.histories[number] for number in alive - {_SPLIT}}
        self.crowded = 2 * len(self.histories) + self.room

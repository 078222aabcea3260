"""What a cut has asked about the sizes of a call, so that it can serve every call that answers alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import prod
from typing import TypeVar

from bwgen.signature import Call, Size

T = TypeVar("T")


def volume(call: Call, sizes: Iterable[Size]) -> int:
    """An empty axis counts as one element, so that an empty call is cut as any other."""
    return prod(max(call.size(size), 1) for size in sizes)


class Questions:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._answers: list[tuple[Callable[[Call], object], object]] = []

    def ask(self, question: Callable[[Call], T]) -> T:
        self._answers.append((question, answer := question(self._call)))
        return answer

    def hold_for(self, call: Call) -> bool:
        return all(question(call) == answer for question, answer in self._answers)

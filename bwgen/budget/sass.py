"""A cubin's machine code, as nvdisasm prints it, with the stall counts that it does not."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import util
from pathlib import Path

from bwgen.errors import DeviceError

_LINE = re.compile(
    r"^(\S+):$|/\*[0-9a-f]+\*/\s+(?:@(\S+)\s+)?([\w.]+) *([^;]*);(?:[^\n]*\n\s*/\* (0x[0-9a-f]{16}) \*/)?",
    re.MULTILINE,
)
_LABEL = re.compile(r"`\(([^)]+)\)")
_NO_SCOREBOARD = 7


@dataclass(frozen=True, slots=True)
class Instruction:
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    guard: str  # a predicate, or nothing
    target: int | None  # of a branch or a call
    table: tuple[int, ...]  # the targets of an indexed branch
    stall: int  # cycles until the warp's next instruction
    scoreboard: int | None  # that stays set until its result is there
    awaited: tuple[int, ...]  # scoreboards

    def __str__(self) -> str:
        return f"{'.'.join((self.opcode, *self.modifiers))} {', '.join(self.operands)}".strip()

    @property
    def conditions(self) -> list[str]:
        """On all of which it branches."""
        return [each for each in (self.guard, *self.operands) if re.fullmatch(r"!?U?P[\dT]", each)]


def disassemble(cubin: bytes) -> str:
    package = util.find_spec("nvidia")
    folders = [str(Path(root, "cu13/bin")) for root in (package and package.submodule_search_locations) or ()]
    program = shutil.which("nvdisasm", path=":".join(folders)) or shutil.which("nvdisasm")
    if not program:
        raise DeviceError(
            "reading machine code needs nvdisasm", code="no-nvdisasm", fix="pip install nvidia-cuda-nvdisasm"
        )
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        done = subprocess.run([program, "--print-code", "-hex", file.name], capture_output=True, text=True)
    if done.returncode:
        raise DeviceError("nvdisasm cannot read the cubin", code="no-nvdisasm", cause=done.stderr.strip())
    return done.stdout


class Code:
    """The instructions of one kernel, and the ways between them."""

    def __init__(self, listing: str) -> None:
        lines, labels = list[list[str]](), dict[str, int]()
        for label, *line in _LINE.findall(listing):
            if label:
                labels[label] = len(lines)
            else:
                lines.append(line)
        self.instructions = [_instruction(labels, *line) for line in lines]

    @cached_property
    def following(self) -> list[list[int]]:
        """For each instruction, those that may come next."""
        following = []
        for at, each in enumerate(self.instructions):
            jumps = each.opcode == "BRA" and each.target is not None
            ends = each.opcode in ("BRA", "BRX", "BRXU", "EXIT", "RET", "BPT") and "DIV" not in each.modifiers
            goes_on = (not ends or each.conditions) and at + 1 < len(self.instructions)
            following.append([each.target or 0] * jumps + [*each.table] + [at + 1] * bool(goes_on))
        return following

    @cached_property
    def _preceding(self) -> list[list[int]]:
        preceding: list[list[int]] = [[] for _ in self.instructions]
        for at, others in enumerate(self.following):
            for other in others:
                preceding[other].append(at)
        return preceding

    @cached_property
    def to_exit(self) -> dict[int, int]:
        """The fewest instructions to the end, from each that has a way there."""
        exits = [at for at, each in enumerate(self.instructions) if each.opcode in ("EXIT", "RET")]
        return _distances(self._preceding, exits)

    @cached_property
    def in_loops(self) -> set[int]:
        found: set[int] = set()
        for at, others in enumerate(self.following):
            if (
                at not in found
                and others
                and others[0] <= at
                and at in (ahead := _distances(self.following, others))
            ):
                found |= ahead.keys() & _distances(self._preceding, [at]).keys()
        return found

    @cached_property
    def registers(self) -> int:
        """Of a thread, which gets them in eights, and two more than it names."""
        names = (name for each in self.instructions for name in each.operands)
        highest = max((int(name[1:]) for name in names if re.fullmatch(r"R\d+", name)), default=0)
        return (highest + 10) // 8 * 8


def _instruction(labels: dict[str, int], guard: str, name: str, text: str, word: str) -> Instruction:
    """The scheduling fields lie from bit 41 of the second word."""
    opcode, *modifiers = name.split(".")
    label, control = _LABEL.search(text), int(word or "0", 16) >> 41
    if label and "guardrail" in label[1]:  # ptxas's checks of tensor memory's allocations, which pass
        opcode, label = "NOP", None
    operands = _LABEL.sub("", text).partition("(*")[0].replace(".reuse", "").split(",")
    scoreboard = control >> 5 & 7
    return Instruction(
        opcode,
        tuple(modifiers),
        tuple(filter(None, map(str.strip, operands))),
        guard,
        labels.get(label[1]) if label else None,
        tuple(labels[name] for name in re.findall(r"\.L_\w+", text.partition("(*")[2])),
        control & 15,
        None if scoreboard == _NO_SCOREBOARD else scoreboard,
        tuple(number for number in range(6) if control >> 11 + number & 1),
    )


def _distances(edges: Sequence[Sequence[int]], starts: Sequence[int]) -> dict[int, int]:
    distances, pending = dict.fromkeys(starts, 0), deque(starts)
    while pending:
        at = pending.popleft()
        for other in edges[at]:
            if other not in distances:
                distances[other] = distances[at] + 1
                pending.append(other)
    return distances

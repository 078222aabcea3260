"""One warp's way through machine code, with a launch's own parameters, and what it uses on that way.

It is alone on its SM: every wait on a barrier succeeds at once. Where a branch depends on data that is not
known, it takes the shorter way to the end.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bwgen.budget import chips
from bwgen.budget.chips import COPIES, SHARED, TENSOR_CORES, TMEM, Chip
from bwgen.budget.integers import (
    LANES,
    WORD,
    Effect,
    Registers,
    address,
    choice,
    effect_of,
    first_lane,
    neighbours,
    reader,
    results_of,
    words_of,
)
from bwgen.budget.sass import Code, Instruction
from bwgen.errors import Error

REGION_BITS = 40  # each tensor has so many bits of addresses to itself
ISSUE = "issue slots"
_MOST_INSTRUCTIONS = 3_000_000
_SHARED_START, _OFFSET = 0x400, 0xFFFFFF  # above the offset, an address has its CTA's rank
# Every word of shared memory. It is a plausible address in tensor memory, it lies past the last unit of
# work, and to cluster launch control it is a refusal. So a persistent kernel does one unit.
_SHARED_WORD = 1 << 28
_L1_BYTES = 64 * 1024  # a tensor that is no larger stays there
_LATENCY, _L1_LATENCY, _TAKEN_BRANCH, _QUEUED = 20, 35, 8, 2
_SHARED_ACCESSES, _GLOBAL_ACCESSES = (
    ("LDS", "STS", "LDSM", "STSM", "ATOMS", "LD", "ST"),  # nvcc leaves generic only some of shared memory
    ("LDG", "STG", "LDGSTS", "REDG", "RED"),
)
_DIVISION_REACH = 16  # instructions from a float's multiplication to the conversion that makes it a quotient


class Event(NamedTuple):
    barrier: int  # its offset in shared memory
    kind: str  # wait, arrive, load (it completes when copies land) or commit
    cycle: float
    multiplied: float  # the tensor cores' cycles that the warp has asked for by then


@dataclass(frozen=True)
class Memory:
    """A tensor."""

    size: int
    content: np.ndarray[Any, Any] | None = None  # its bytes, if it holds integers that are known


@dataclass
class Walked:
    cycles: float = 0
    instructions: int = 0
    busy: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # cycles of each unit
    events: list[Event] = field(default_factory=list)
    multiplying: tuple[float, float] = (0, 0)  # from its first MMA's start to its last one's end
    box_bytes: float = 0  # that TMA brings into its CTA
    box_share: float = 1  # of those, that its CTA asks L2 for
    loaded_bytes: float = 0  # that its threads ask L2 for
    stored_bytes: float = 0
    stores_boxes: bool = False
    spills: int = 0
    has_guessed: bool = False  # that a loop ends


class Walker:
    """It remembers what it has worked out about each instruction."""

    def __init__(
        self, code: Code, chip: Chip, memory: Mapping[int, Memory], only_loops: bool, boxes: Mapping[int, int]
    ) -> None:
        """With `only_loops`, what a persistent kernel does before and after its tiles costs nothing."""
        self.code, self.chip, self.memory, self.only_loops = code, chip, memory, only_loops
        self.boxes = boxes
        self._decoded: dict[int, tuple[Effect | None, Sequence[str], Callable[..., float] | None]] = {}
        self._conflicts: dict[int, float] = {}

    def walk(self, registers: Registers, warps: int) -> Walked:
        """`warps` do the same beside it, and so share the SM's ports with it."""
        self._registers, self._warps, self._walked = registers, warps, Walked()
        self._free, self._lines = defaultdict[str, float](float), set[int]()
        self._issued, self._is_paired, self._asked = [0.0, 0.0], False, dict[str, int]()
        self._expects_remotely = False
        with np.errstate(all="ignore"):
            self._run()
        walked = self._walked
        walked.busy[ISSUE] = walked.instructions
        # A pair's leader expects the bytes of both, unless each CTA arrives on its barrier for itself.
        walked.box_bytes /= 1 + (self._is_paired and not self._expects_remotely)
        walked.box_share = self._issued[0] / self._issued[1] if self._issued[1] else 1
        return walked

    def _run(self) -> None:
        code, registers, walked = self.code.instructions, self._registers, self._walked
        counted = self.code.in_loops if self.only_loops else range(len(code))
        at, ready, returns = 0, [0.0] * 6, list[int]()
        for _ in range(_MOST_INSTRUCTIONS):
            each = code[at]
            effect, results, use = self._decoded.get(at) or self._decode(at)
            guard = self._known(each.guard) if each.guard else True
            if type(guard) is np.ndarray:
                guard = guard if 0 < np.count_nonzero(guard) < len(guard) else bool(guard[0])
            if counts := at in counted:
                for number in each.awaited:
                    walked.cycles = max(walked.cycles, ready[number])
                if guard is not False:
                    done = use(at, each, guard) if use else walked.cycles + _LATENCY
                    if each.scoreboard is not None:
                        ready[each.scoreboard] = max(ready[each.scoreboard], done)
                walked.cycles += each.stall
                walked.instructions += 1
            if each.table and (entry := self._known(each.operands[0].split()[0])) is not None:
                at = each.table[first_lane(entry) // 4 % len(each.table)]
                continue
            if each.opcode in ("BRA", "EXIT", "CALL", "RET", "BPT", "BRX", "BRXU") and self._is_taken(
                at, each
            ):
                if each.opcode == "EXIT":
                    return
                if each.target is None and not (each.opcode == "RET" and returns):
                    raise _lost(f"it comes to `{each}`")
                returns += [at + 1] * (each.opcode == "CALL")
                at = returns.pop() if each.opcode == "RET" else each.target or 0
                walked.cycles += _TAKEN_BRANCH * counts
                continue
            at += 1
            if guard is False:
                continue
            if effect and guard is not None:
                try:
                    for name, value in zip(effect[0], effect[1](registers), strict=False):
                        registers[name] = (
                            value if guard is True else choice(guard, value, registers.get(name, value))
                        )
                    continue
                except KeyError:
                    pass
            for name in results:
                registers.pop(name, None)
        raise _lost(f"a warp runs more than {_MOST_INSTRUCTIONS:,} instructions for one tile")

    def _known(self, operand: str) -> Any:
        try:
            return reader(operand)(self._registers)
        except KeyError:
            return None

    def _address(self, each: Instruction, which: int = 0) -> Any:
        try:
            return address([operand for operand in each.operands if "[" in operand][which])(self._registers)
        except KeyError:
            return None

    def _is_taken(self, at: int, each: Instruction) -> bool:
        """It follows the first lane."""
        if {"DIV", "CONV"} & {*each.modifiers}:
            return "CONV" in each.modifiers
        for name in (name.lstrip("!") for name in each.conditions):
            if name in self._asked:  # it went on with other work, and waits only here
                waited = self._asked.pop(name), "wait", self._walked.cycles, self._walked.busy[TENSOR_CORES]
                self._walked.events.append(Event(*waited))
        conditions = [first_lane(self._known(condition)) for condition in each.conditions]
        if None not in conditions or False in conditions:
            return all(conditions)
        self._walked.has_guessed |= each.target is not None and each.target <= at
        distance, never = self.code.to_exit, len(self.code.instructions)
        return each.opcode == "EXIT" or distance.get(each.target or -1, never) < distance.get(at + 1, never)

    # What an instruction gives

    def _decode(self, at: int) -> tuple[Effect | None, Sequence[str], Callable[..., float] | None]:
        each = self.code.instructions[at]
        effect = self._effect(at, each)
        self._decoded[at] = effect, effect[0] if effect else results_of(each), self._use_of(each)
        return self._decoded[at]

    def _effect(self, at: int, each: Instruction) -> Effect | None:
        opcode, operands, results = each.opcode, each.operands, results_of(each)
        if opcode in ("ELECT", "UTCATOMSWS", "USETMAXREG") or "PHASECHK" in each.modifiers:
            return results[:1], lambda _: (True,)
        if opcode.startswith("LDC") and operands[1].startswith("c[0x2]") and "R" in operands[1]:
            index = address(re.sub(r"\+0x\w+", "", operands[1]))  # in place of a table's entry, its offset
            return results, lambda r: (index(r),)
        if opcode == "LDS":
            return results, lambda _: [_SHARED_WORD] * len(results)
        if opcode == "LDG":
            return results, lambda _: self._load(each)
        if opcode == "ATOMG" and "INC" in each.modifiers:  # the last to arrive has the most to do
            return operands[1:2], lambda r: (reader(operands[-1])(r),)
        if opcode in ("STL", "LDL"):
            place, names = operands[opcode == "LDL"], neighbours(operands[opcode == "STL"], words_of(each))
            offset = address(place)(defaultdict(int))
            slots = [f"local{offset + 4 * n}" for n in range(len(names))]
            sources, results = (names, slots) if opcode == "STL" else (slots, names)
            return results, lambda r: [reader(source)(r) for source in sources]
        later = self.code.instructions[at : at + _DIVISION_REACH]
        if opcode == "FMUL" and not any(x.opcode == "F2I" and operands[0] in x.operands for x in later):
            return None
        return effect_of(each)

    def _load(self, each: Instruction) -> list[Any]:
        places = np.atleast_1d(address(next(x for x in each.operands if "[" in x))(self._registers))
        content = self.memory[int(np.median(places)) >> REGION_BITS].content
        if content is None or not content.size:
            raise KeyError
        size, offsets = _size_of(each), places & (1 << REGION_BITS) - 1
        found = content[(offsets[:, None] + np.arange(size)).clip(0, content.size - 1)]
        kind = "i" if {"S8", "S16"} & {*each.modifiers} else "u"
        words = found.view(f"{kind}{min(size, 4)}").astype(np.int64).T & WORD
        return [word if len(word) > 1 else int(word[0]) for word in words]

    # What it takes. Each of these says when the instruction is done.

    def _use_of(self, each: Instruction) -> Callable[..., float] | None:
        opcode = each.opcode
        if opcode in chips.PIPES:
            return self._compute
        if opcode.endswith("MMA"):
            return self._multiply
        if opcode in (*_SHARED_ACCESSES, *_GLOBAL_ACCESSES):
            return self._shared if opcode in _SHARED_ACCESSES else self._global
        if opcode in ("LDTM", "STTM", "SHFL", "LDL", "STL"):
            return self._port
        if opcode in ("SYNCS", "UTCBAR", "ARRIVES"):
            return self._barrier
        if opcode in ("UTMALDG", "UTMASTG", "UTMAREDG", "UTCCP"):
            return self._copy
        return self._await_mmas if opcode == "WARPGROUP" and "DEPBAR" in each.modifiers else None

    def _queue(self, unit: str, cycles: float, sharers: int) -> float:
        walked, span = self._walked, cycles * sharers
        walked.busy[unit] += cycles
        start = max(walked.cycles, self._free[unit])
        walked.cycles = max(walked.cycles, start - _QUEUED * span)
        self._free[unit] = start + span
        return start + span + _LATENCY

    def _compute(self, at: int, each: Instruction, guard: Any) -> float:
        pipe, cycles = chips.PIPES[each.opcode]
        if each.scoreboard is not None or cycles > 2:
            return self._queue(pipe, cycles, 1)
        self._walked.busy[pipe] += cycles  # its stall count has the wait for its pipe
        return self._walked.cycles

    def _port(self, at: int, each: Instruction, guard: Any) -> float:
        if each.opcode.endswith("TM"):
            return self._queue(TMEM, chips.tmem_cycles(each), self._warps)
        self._walked.spills += each.opcode != "SHFL"
        return self._queue(SHARED, words_of(each), self._warps)

    def _shared(self, at: int, each: Instruction, guard: Any) -> float:
        """It takes a cycle for each word of the bank that has the most."""
        if at not in self._conflicts:
            places, words = self._address(each), words_of(each)
            if each.opcode.endswith("SM"):
                words = int(each.modifiers[-1]) if each.modifiers[-1] in ("2", "4") else 1
                places = None if places is None else (places + 0 * LANES)[: 8 * words]
            cycles = words
            if places is not None:
                spread = 4 if each.opcode.endswith("SM") else words
                touched = np.unique(np.atleast_1d(places)[:, None] // 4 + np.arange(spread))
                cycles = int(np.bincount(touched % 32).max())
            self._conflicts[at] = cycles
        return self._queue(SHARED, self._conflicts[at], self._warps)

    def _global(self, at: int, each: Instruction, guard: Any) -> float:
        """L1 shares its cycles with shared memory, and takes one for each line."""
        walked, size, places = self._walked, _size_of(each), self._address(each, -1)
        lanes = LANES if guard is None or guard is True else LANES[guard]
        lines, moved, is_hit, is_small = len(lanes) * size / 128, len(lanes) * size, False, False
        if places is not None and len(lanes):
            sectors = {*((places + 0 * LANES)[lanes] >> 5).tolist()}
            lines, moved, tensor = (
                len({each >> 2 for each in sectors}),
                32 * len(sectors),
                self.memory.get(min(sectors) >> REGION_BITS - 5),
            )
            is_hit, is_small = sectors <= self._lines, tensor is not None and tensor.size <= _L1_BYTES
            self._lines |= sectors if each.opcode == "LDG" else set()
        done = self._queue(SHARED, lines, self._warps)
        if not each.opcode.startswith("LDG"):
            walked.stored_bytes += len(lanes) * size
        elif not is_hit and not is_small:
            walked.loaded_bytes += moved
            return done + self.chip.dram_latency
        return done + (_L1_LATENCY if is_hit else self.chip.l2_latency)

    def _multiply(self, at: int, each: Instruction, guard: Any) -> float:
        walked = self._walked
        if each.opcode.startswith("UTC"):
            descriptor = self._address(each, [x[:5] for x in each.operands].index("idesc"))
            if descriptor is None:
                raise _lost("an MMA's shape depends on data")
            cycles, reading = chips.tcgen05_cycles(each, descriptor)
        else:
            cycles, reading = chips.wgmma_cycles(each)
        start = max(walked.cycles, self._free[TENSOR_CORES])
        self._free[TENSOR_CORES] = start + cycles
        walked.multiplying = (walked.multiplying[0] if walked.busy[TENSOR_CORES] else start), start + cycles
        walked.busy[TENSOR_CORES] += cycles
        walked.busy[SHARED] += reading / (1 if each.opcode.startswith("UTC") else 4)  # a warpgroup's
        if "gsb0" in each.operands:
            self._registers["groups"] = [*self._registers.get("groups", ())[-7:], start + cycles]
        return walked.cycles

    def _await_mmas(self, at: int, each: Instruction, guard: Any) -> float:
        ends, pending = self._registers.get("groups", ()), int(each.operands[-1], 16)
        if len(ends) > pending:
            self._walked.cycles = max(self._walked.cycles, ends[-1 - pending] + self.chip.commit_latency)
        return self._walked.cycles

    def _copy(self, at: int, each: Instruction, guard: Any) -> float:
        walked = self._walked
        if each.opcode == "UTCCP":
            for unit, cycles in zip((COPIES, SHARED), chips.copy_cycles(each), strict=True):
                walked.busy[unit] += cycles
        elif each.opcode == "UTMALDG":
            mask = self._known(each.operands[2]) if "MULTICAST" in each.modifiers else 1
            size = self.boxes.get(self._address(each, 1), 1)
            self._issued[0] += size  # and as much again by each other CTA that gets it
            self._issued[1] += size * int(mask or 1).bit_count()
            self._is_paired |= "2CTA" in each.modifiers
        else:
            walked.stores_boxes = True
        return walked.cycles + _LATENCY

    def _barrier(self, at: int, each: Instruction, guard: Any) -> float:
        walked, place, modifiers = self._walked, self._address(each), each.modifiers
        kind = {"UTCBAR": "commit", "ARRIVES": "load"}.get(each.opcode)
        if "PHASECHK" in modifiers:
            kind = "wait"
        elif "ARRIVE" in modifiers:
            expects = not {"A1T0", "ART0"} & {*modifiers}
            kind = "load" if expects else "arrive"
            self._expects_remotely |= expects and "RED" in modifiers
            walked.box_bytes += (first_lane(self._known(each.operands[-1])) or 0) * expects
        if kind and place is not None:
            offset = (first_lane(place) & _OFFSET) - _SHARED_START
            walked.events.append(Event(offset, kind, walked.cycles, walked.busy[TENSOR_CORES]))
            self._asked |= {each.operands[0]: offset} if kind == "wait" else {}
        return walked.cycles + _LATENCY


def _size_of(each: Instruction) -> int:
    """The bytes that a thread moves."""
    narrow = [int(name[1:]) // 8 for name in each.modifiers if name in ("U8", "S8", "U16", "S16")]
    return narrow[0] if narrow else 4 * words_of(each)


def _lost(cause: str) -> Error:
    return Error("the kernel's time cannot be predicted", code="no-prediction", cause=cause)

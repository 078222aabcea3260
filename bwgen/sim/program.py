"""A kernel, decoded once into one step for each instruction."""

from __future__ import annotations

from functools import cached_property, lru_cache

from bwgen.sim import batches, names
from bwgen.sim.decoding import FAMILIES, Decoding, RegisterFile
from bwgen.sim.faults import Fault, Site
from bwgen.sim.instructions import arithmetic, wgmma
from bwgen.sim.kernel import Kernel
from bwgen.sim.machine import BLOCK, SWITCH, Step, Strand
from bwgen.sim.parser import parse
from bwgen.sim.syntax import Entry, Not
from bwgen.sim.values import ALL_LANES, Poisoned, Value, blend, lanes_of


class Program:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, module, entry = kernel, kernel.module, kernel.entry
        self.file = RegisterFile()
        _check_cta_groups(entry)
        self.sites = [instruction.site for instruction in entry.instructions]
        self.sites.append(Site(self.sites[-1].line if self.sites else 1, "}"))
        self.decodings = [
            Decoding(entry.instructions, i, module, self.file) for i in range(len(entry.instructions))
        ]
        bare = [self._decode(decoding) for decoding in self.decodings]
        watched = wgmma.watched_slots(self.decodings)
        self.steps = [_wrap(step, d, watched) for step, d in zip(bare, self.decodings, strict=True)]
        self.steps.append(_end)
        self.run_ends = {run.start: run.stop for run in batches.runs(self.decodings)}
        for start, end in self.run_ends.items():
            self.steps[start] = batches.whole_run(self.decodings[start:end], bare, watched, self.steps[start])
        self._live: dict[int, list[int]] = {}

    def _decode(self, decoding: Decoding) -> Step:
        """A statement that cannot be decoded is a fault only if it runs: compilers leave dead calls about."""
        opcode = decoding.instruction.opcode
        length = _family_length(opcode)
        decoding.qualifiers = list(opcode[max(length, 1) :])
        try:
            step = FAMILIES.get(opcode[:length], arithmetic.decode)(decoding)
            if decoding.qualifiers:
                raise Fault(
                    "unsupported", f"`.{decoding.qualifiers[0]}` is not simulated on `{decoding.spelling}`"
                )
        except Fault as fault:
            decoding.only_computes = False
            return _failing(fault)
        return step

    def live(self, index: int) -> list[int]:
        """The slots whose values may still be read when an instruction is reached."""
        if index not in self._live:
            digits = bin(self._liveness[index])[:1:-1]
            self._live[index] = [slot for slot, digit in enumerate(digits) if digit == "1"]
        return self._live[index]

    @cached_property
    def _liveness(self) -> list[int]:
        effects = []
        for d in self.decodings:
            guarded = d.instruction.guard is not None
            killed = 0 if guarded else sum(1 << slot for slot in set(d.writes))
            successors = d.jumps + [d.index + 1] * (guarded or d.falls_through)
            effects.append((d.index, sum(1 << slot for slot in set(d.reads)), killed, successors))
        live, changed = [0] * len(self.steps), True
        while changed:
            changed = False
            for index, read, killed, successors in reversed(effects):
                after = 0
                for successor in successors:
                    after |= live[successor]
                before = after ^ after & killed | read
                changed |= before != live[index]
                live[index] = before
        return live


@lru_cache(maxsize=4096)
def _family_length(opcode: tuple[str, ...]) -> int:
    return next((n for n in (5, 4, 3, 2, 1) if opcode[:n] in FAMILIES), 0)


def _check_cta_groups(entry: Entry) -> None:
    tensor_core = [each for each in entry.instructions if each.opcode[0] == "tcgen05"]
    sites = {word: each.site for each in tensor_core for word in each.opcode if word.startswith("cta_group")}
    if len(sites) > 1:
        first, second, *_ = sites.values()
        raise Fault("illegal", "all tcgen05 instructions of a kernel have one cta_group").at(first).at(second)


def _failing(fault: Fault) -> Step:
    def step(s: Strand, r: list[Value]) -> None:
        raise Fault(fault.kind, fault.message)

    return step


def _end(s: Strand, r: list[Value]) -> int:
    s.exit()
    return SWITCH


def _wrap(step: Step, d: Decoding, watched: set[int]) -> Step:
    if watched and not d.in_flight and not watched.isdisjoint(d.reads + d.writes):
        step = wgmma.watching(step, d)
    if d.negated:
        step = _negating(step, d.negated)
    guard = d.instruction.guard
    if guard is None:
        return step
    try:
        slot = d.source(guard.predicate if isinstance(guard, Not) else guard, "pred")
    except Fault as fault:
        return _failing(fault)
    return _guarded(step, slot, ALL_LANES if isinstance(guard, Not) else 0, d)


def _negating(step: Step, negated: list[tuple[int, int]]) -> Step:
    def negating(s: Strand, r: list[Value]) -> int | None:
        for slot, original in negated:
            p = r[original]
            r[slot] = (
                p ^ ALL_LANES if type(p) is int else Poisoned(p.value ^ ALL_LANES, p.bits, p.lanes, p.origin)
            )
        return step(s, r)

    return negating


def _guarded(step: Step, slot: int, flip: int, d: Decoding) -> Step:
    """Steps write whole registers, so the lanes that the guard leaves out get their old values back."""
    targets = [(target, d.file.widths[target]) for target in d.writes]
    only_computes = d.instruction.opcode[:1] not in FAMILIES or d.mnemonic in ("mov", "selp")

    def guarded(s: Strand, r: list[Value]) -> int | None:
        p, doubt = r[slot], None
        if type(p) is not int:
            doubt, p = p, p.value if only_computes else s.defined(p, "a guard")
        active = (p ^ flip) & s.lanes
        if doubt is None:
            if active == s.lanes:
                return step(s, r)
            if not active:
                return None
        before = [r[target] for target, _ in targets]
        s.active = active
        outcome = step(s, r) if active else None
        s.active = s.lanes
        for (target, width), old in zip(targets, before, strict=True) if outcome != BLOCK else ():
            r[target] = blend(active, r[target], old, width)
            if doubt and lanes_of(doubt.lanes & s.lanes):
                r[target] = arithmetic.spoilt(r[target], doubt, width)
        return outcome

    return guarded


@lru_cache(maxsize=8)
def load(ptx: str, entry: str | None) -> Program:
    module = parse(ptx)
    return Program(Kernel(module, module.entries[names.choose(entry, module.entries, "entry")]))

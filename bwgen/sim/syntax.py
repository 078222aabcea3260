"""A parsed PTX module."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cache

from bwgen.sim.faults import Site
from bwgen.sim.names import readable
from bwgen.sim.tokens import Real

_NAMED_TYPES = {"pred": 1, "bf16": 16, "tf32": 32, "e4m3": 8, "e5m2": 8, "e2m3": 8, "e3m2": 8, "ue8m0": 8}


@cache
def type_bits(name: str) -> int | None:
    """The room that a PTX type takes, or None if the word is not a type."""
    base, _, count = name.partition("x")
    if count not in ("", "2", "4"):
        return None
    sized = re.fullmatch(r"[bsuf](8|16|32|64)|b(128)", base)
    bits = int(sized[1] or sized[2]) if sized else 4 if base == "e2m1" else _NAMED_TYPES.get(base)
    return bits and bits * int(count or 1)


@dataclass(eq=False, slots=True)
class Register:
    name: str
    bits: int  # 1 for a predicate


@dataclass(eq=False, slots=True)
class Variable:
    """A parameter, or an array in shared, local, constant or global memory."""

    symbol: str
    space: str
    size: int  # 0 for dynamic shared memory
    align: int
    initial: bytes = b""

    @property
    def name(self) -> str:
        return readable(self.symbol)


@dataclass(eq=False, slots=True)
class Scope:
    """The names of one pair of braces."""

    parent: Scope | None = None
    names: dict[str, Register | Variable] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # %r<count>: count, bits
    labels: dict[str, int] = field(default_factory=dict)  # the index of the next instruction
    tables: dict[str, list[str]] = field(default_factory=dict)  # .branchtargets

    def find(self, name: str) -> Register | Variable | None:
        if name in self.names:
            return self.names[name]
        stem = name.rstrip("0123456789")
        for cut in range(len(stem), len(name)) if self.ranges and len(name) - len(stem) < 12 else ():
            count, bits = self.ranges.get(name[:cut], (0, 0))
            if int(name[cut:]) < count:
                return self.names.setdefault(name, Register(name, bits))
        return self.parent.find(name) if self.parent else None

    def label(self, name: str) -> int | None:
        return self.labels.get(name) if name in self.labels or not self.parent else self.parent.label(name)

    def table(self, name: str) -> list[str] | None:
        return self.tables.get(name) if name in self.tables or not self.parent else self.parent.table(name)


@dataclass(frozen=True, slots=True)
class Name:
    """A label, a special register, or the sink `_`."""

    text: str


@dataclass(frozen=True, slots=True)
class Not:
    predicate: Operand


@dataclass(frozen=True, slots=True)
class Pair:
    """Two destinations, `d|p`."""

    first: Operand
    second: Operand


@dataclass(frozen=True, slots=True)
class Displaced:
    """A variable's address plus a constant."""

    variable: Variable
    offset: int


@dataclass(frozen=True, slots=True)
class Address:
    """`[base + offset]`, or a tensor map's `[base, {coordinates}]`."""

    base: Operand
    offset: int = 0
    coordinates: tuple[Operand, ...] = ()


Operand = Register | Variable | Name | Not | Pair | Displaced | Address | int | Real | tuple["Operand", ...]
SINK = Name("_")


@dataclass(frozen=True, slots=True)
class Instruction:
    site: Site
    scope: Scope
    guard: Operand | None
    opcode: tuple[str, ...]  # the mnemonic, then each qualifier
    operands: tuple[Operand, ...]


@dataclass(eq=False, slots=True)
class Entry:
    symbol: str
    parameters: list[Variable] = field(default_factory=list)
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)  # reqntid, maxnreg and the like
    variables: list[Variable] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    shared_names: list[tuple[int, int, str]] = field(default_factory=list)  # start, end, name: from comments

    @property
    def name(self) -> str:
        return readable(self.symbol)


@dataclass(eq=False, slots=True)
class Module:
    target: str = ""
    variables: list[Variable] = field(default_factory=list)
    entries: dict[str, Entry] = field(default_factory=dict)
    mentions: dict[str, set[str]] = field(default_factory=dict)  # the words of each entry and function

    def variables_of(self, entry: Entry) -> list[Variable]:
        """As ptxas does, leave out the shared memory that neither the entry nor its callees name."""
        reached, fresh = set(), {entry.symbol}
        while fresh:
            reached |= fresh
            fresh = {word for symbol in fresh for word in self.mentions.get(symbol, ())} - reached
        return [v for v in self.variables if v.space != "shared" or v.symbol in reached] + entry.variables

"""What an instruction family is given to turn one statement into a step."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from bwgen.sim.alu import Operation
from bwgen.sim.faults import Fault
from bwgen.sim.machine import Step, Strand
from bwgen.sim.syntax import (
    SINK,
    Address,
    Displaced,
    Instruction,
    Module,
    Name,
    Not,
    Operand,
    Register,
    Variable,
    type_bits,
)
from bwgen.sim.tokens import Real
from bwgen.sim.values import ALL_LANES, Poisoned, Value, literal_bits, ones

_VECTORS = ("tid", "ntid", "ctaid", "nctaid", "clusterid", "nclusterid", "cluster_ctaid", "cluster_nctaid")
SPECIAL_REGISTERS = {f"%{name}.{axis}" for name in _VECTORS for axis in "xyz"} | {
    *("%laneid", "%warpid", "%nwarpid", "%smid", "%nsmid", "%cluster_ctarank", "%cluster_nctarank"),
    *("%lanemask_eq", "%lanemask_lt", "%lanemask_le", "%lanemask_gt", "%lanemask_ge"),
    *("%dynamic_smem_size", "%total_smem_size"),
}


@dataclass(slots=True)
class RegisterFile:
    """Every operand has a slot, constants and addresses of variables too, so that steps read all alike."""

    slots: dict[Hashable, int] = field(default_factory=dict)
    widths: list[int] = field(default_factory=list)
    initial: list[Value] = field(default_factory=list)
    specials: dict[int, str] = field(default_factory=dict)
    addresses: dict[int, Displaced] = field(default_factory=dict)

    def slot(self, key: Hashable, width: int, initial: Value = 0) -> int:
        if key not in self.slots:
            self.slots[key] = len(self.widths)
            self.widths.append(width)
            self.initial.append(initial)
        return self.slots[key]

    def register(self, register: Register) -> int:
        if (slot := self.slots.get(register)) is not None:
            return slot
        unset = Poisoned(0, ones(register.bits), ALL_LANES, f"the register {register.name}")
        return self.slot(register, register.bits, unset)


class Formula(NamedTuple):
    """All that an instruction does, when no source is poisoned."""

    operation: Operation
    sources: list[int]
    targets: list[int]


class Decoding:
    """A family takes the qualifiers that it understands; one left over makes the statement unsupported."""

    def __init__(self, body: list[Instruction], index: int, module: Module, file: RegisterFile) -> None:
        self.body = body
        self.instruction = instruction = body[index]
        self.index = index
        self.module = module
        self.file = file
        self.site = instruction.site
        self.operands = instruction.operands
        self.mnemonic, *self.qualifiers = instruction.opcode
        self.reads: list[int] = []
        self.writes: list[int] = []
        self.jumps: list[int] = []
        self.falls_through = True
        self.only_computes = False  # it turns registers into registers, and can neither fault nor wait
        self.formula: Formula | None = None
        self.in_flight: list[int] = []  # the registers that a wgmma goes on using
        self.negated: list[tuple[int, int]] = []  # `!p`: the slot that stands for it, and p's

    def has(self, *names: str) -> bool:
        """Take any of these qualifiers that are there."""
        before = len(self.qualifiers)
        self.qualifiers = [qualifier for qualifier in self.qualifiers if qualifier not in names]
        return len(self.qualifiers) < before

    def pick(self, *names: str, default: str | None = None) -> str:
        """Take the first of these qualifiers. Without a default, one must be there."""
        found = next((qualifier for qualifier in self.qualifiers if qualifier in names), default)
        if found is None:
            raise Fault("unsupported", f"`{self.spelling}` has none of the qualifiers {', '.join(names)}")
        if found in self.qualifiers:
            self.qualifiers.remove(found)
        return found

    def prefixed(self, *prefixes: str) -> str:
        """Take every qualifier that starts so, and give the rest of the last."""
        rest = ""
        for qualifier in list(self.qualifiers):
            for prefix in prefixes:
                if qualifier.startswith(prefix):
                    self.has(qualifier)
                    rest = qualifier.removeprefix(prefix)
        return rest

    def type(self) -> tuple[str, int]:
        name = next((qualifier for qualifier in self.qualifiers if type_bits(qualifier)), None)
        if name is None:
            raise Fault("illegal", f"`{self.spelling}` names no type")
        return self.pick(name), type_bits(name) or 0

    def space(self) -> str:
        """The next state space, or "" for a generic address. Shared memory is "shared" or "cluster"."""
        names = (
            "global",
            "shared",
            "shared::cta",
            "shared::cluster",
            "param",
            "param::entry",
            "local",
            "const",
        )
        found = self.pick(*names, default="")
        return {"shared::cluster": "cluster", "const": "global"}.get(found, found.partition("::")[0])

    @property
    def spelling(self) -> str:
        return ".".join(self.instruction.opcode)[:100]

    def require_target(self, *prefixes: str) -> None:
        if not self.module.target.startswith(prefixes):
            raise Fault("illegal", f"`{self.spelling}` does not exist on {self.module.target}")

    def take(self, least: int, most: int | None = None) -> tuple[Operand, ...]:
        if not least <= len(self.operands) <= (most or least):
            count = f"{least} to {most}" if most else least
            raise Fault("illegal", f"`{self.spelling}` takes {count} operands here, not {len(self.operands)}")
        return self.operands

    def source(self, operand: Operand, type_name: str = "b32") -> int:
        bits, file = type_bits(type_name) or 8, self.file
        if isinstance(operand, Register):
            self.reads.append(self._register(operand, bits))
            return self.reads[-1]
        if isinstance(operand, int | Real):
            value = literal_bits(operand, type_name)
            return file.slot((value, bits), bits, value)
        if isinstance(operand, Not) and bits == 1:
            self.negated.append((file.slot(operand, 1), self.source(operand.predicate, "pred")))
            return self.negated[-1][0]
        if isinstance(operand, Variable | Displaced) and bits >= 32:
            displaced = operand if isinstance(operand, Displaced) else Displaced(operand, 0)
            slot = file.slot((displaced, bits), bits)
            file.addresses[slot] = displaced
            return slot
        if isinstance(operand, Name) and operand.text in SPECIAL_REGISTERS and bits > 1:
            file.specials[file.slot(operand, 32)] = operand.text
            return file.slots[operand]
        raise self._unfit(operand, type_name)

    def target(self, operand: Operand, type_name: str = "b32") -> int:
        bits = type_bits(type_name) or 8
        if operand == SINK:
            return self.file.slot((SINK, bits), bits)
        if not isinstance(operand, Register):
            raise self._unfit(operand, type_name)
        self.writes.append(self._register(operand, bits))
        return self.writes[-1]

    def _register(self, register: Register, bits: int) -> int:
        if register.bits < bits or (register.bits == 1) != (bits == 1) or register.bits not in _WIDTHS:
            raise Fault("illegal", f"{register.name} has {register.bits} bits, and the operand needs {bits}")
        return self.file.register(register)

    def _unfit(self, operand: Operand, type_name: str) -> Fault:
        if isinstance(operand, Name):
            return Fault("unsupported", f"`{operand.text[:60]}` is not declared, or is not simulated")
        return Fault("illegal", f"an operand of `{self.spelling}` does not have the form of a .{type_name}")

    def sources(self, operand: Operand, type_name: str = "b32") -> list[int]:
        return [self.source(element, type_name) for element in elements(operand)]

    def targets(self, operand: Operand, type_name: str = "b32") -> list[int]:
        return [self.target(element, type_name) for element in elements(operand)]

    def constant(self, operand: Operand) -> int:
        if not isinstance(operand, int):
            raise Fault("illegal", f"`{self.spelling}` needs a constant operand")
        return operand

    def address(self, operand: Operand, space: str = "") -> Pointer:
        if not isinstance(operand, Address):
            raise Fault("illegal", f"`{self.spelling}` needs an address in square brackets")
        base = operand.base
        if not space and isinstance(base, Variable | Displaced):
            space = (base if isinstance(base, Variable) else base.variable).space.replace("const", "global")
        slot = self.source(base, "b32" if isinstance(base, Register) else "b64")
        return Pointer(slot, operand.offset, space)

    def label(self, operand: Operand) -> int:
        index = self.instruction.scope.label(operand.text) if isinstance(operand, Name) else None
        if index is None:
            raise Fault("illegal", f"`{self.spelling}` names a label that is not defined")
        self.jumps.append(index)
        return index


@dataclass(frozen=True, slots=True)
class Pointer:
    """`[register + offset]` in a state space."""

    slot: int
    offset: int
    space: str


_WIDTHS = (1, 8, 16, 32, 64, 128)

Family = Callable[[Decoding], Step]
FAMILIES: dict[tuple[str, ...], Family] = {}


def family(*opcodes: str) -> Callable[[Family], Family]:
    """Register a decoder for the statements whose opcode begins with one of these."""

    def register(decode: Family) -> Family:
        FAMILIES.update({tuple(opcode.split(".")): decode for opcode in opcodes})
        return decode

    return register


def elements(operand: Operand) -> tuple[Operand, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def nothing(strand: Strand, registers: list[Value]) -> None:
    """The step of a hint, which changes no result."""

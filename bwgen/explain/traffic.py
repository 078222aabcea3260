"""Which tensors each role reads and writes, found by following addresses through the IR."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from bwgen.ir import ops
from bwgen.ir.emitter import one_line
from bwgen.ir.launch import Address, Parameter, Pointer, TensorMap
from bwgen.ir.prune import walk
from bwgen.ir.values import Reg
from bwgen.tile import Built, Role


@dataclass(frozen=True)
class Traffic:
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)


def traffic(built: Built) -> dict[Role, Traffic]:
    """The workspace is no tensor, and is left out."""
    found = {role: Traffic() for role in built.program.roles}
    headed = {one_line(str(role)): each for role, each in found.items()}
    derived = defaultdict(
        set, {register: _tensors(each) for register, each in built.module.parameters.items()}
    )
    current = Traffic()

    def pointed_at(register: Reg) -> set[str]:
        return derived[register.base]

    for op in walk(built.module.body):
        match op:
            case ops.Heading():
                current = headed.get(op.title, Traffic())
            case ops.Compute() | ops.Shuffle():
                for result in op.writes:
                    derived[result].update(*map(pointed_at, op.reads))
            case ops.LoadBox():
                current.reads.update(pointed_at(op.map))
            case ops.CopyAsync():
                current.reads.update(pointed_at(op.source.base))
            case ops.Load(space="global"):
                current.reads.update(pointed_at(op.address.base))
            case ops.StoreBox():
                current.writes.update(pointed_at(op.map))
            case ops.Store(space="global") | ops.AddTo():
                current.writes.update(pointed_at(op.address.base))
    return found


def _tensors(parameter: Parameter) -> set[str]:
    match parameter.value:
        case TensorMap(base=address) | Pointer(value=Address() as address):
            return {address.tensor}
    return set()

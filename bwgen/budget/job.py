"""A launch as its budget needs it. Any cubin can be one, whoever compiled it."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bwgen.budget.integers import LANES, Registers, float_bits
from bwgen.budget.sass import Code
from bwgen.budget.walk import Memory
from bwgen.isa.targets import REGISTERS, SHARED_BYTES, Target

_SM_THREADS, _SM_CTAS, _RESERVED_BYTES = 2048, 32, 1024
# Offsets in the constant bank, by whether the chip is Blackwell. Each is of an x, a y and a z.
_BLOCK, _GRID, _CLUSTER = {False: 0x0, True: 0x360}, {False: 0xC, True: 0x370}, {False: 0x144, True: 0x2A0}
_RECIPROCALS, _CLUSTERS = {False: 0x150, True: 0x2B0}, {False: 0x15C, True: 0x2C0}
_HAS_CLUSTERS, _CLUSTER_CTAS = {False: 0x140, True: 0x36C}, {False: 0x188, True: 0x2CC}
PARAMETERS, _PARAMETERS_ADDRESS = {False: 0x210, True: 0x380}, {False: 0x198, True: 0x348}


@dataclass(frozen=True)
class Warps:
    """Some that go the same way through the code."""

    role: str
    first: int
    count: int
    takes_turns: bool = False  # with other warpgroups of its role, a tile each


@dataclass(frozen=True)
class Ring:
    """Slots that go round between roles."""

    name: str
    barriers: Sequence[int]  # where each of its arrays starts in shared memory
    stages: int


@dataclass(frozen=True)
class Job:
    code: Code
    target: Target
    sms: int
    parameters: Mapping[int, bytes]  # by their offsets in the constant bank
    grid: tuple[int, int, int]  # with a cluster for each unit of work, even if the real one is persistent
    cluster: tuple[int, int]
    threads: int
    shared_bytes: int
    warps: Sequence[Warps]
    read_bytes: int  # of the tensors, each counted once
    written_bytes: int
    is_persistent: bool
    rings: Sequence[Ring] = ()
    memory: Mapping[int, Memory] = field(default_factory=dict)  # by the high bits of their addresses
    boxes: Mapping[int, int] = field(
        default_factory=dict
    )  # the bytes of each map's, by its parameter's offset
    has_fallback: bool = False  # smaller clusters fill the SMs that whole ones leave

    @property
    def size(self) -> int:
        """Of a cluster."""
        return self.cluster[0] * self.cluster[1]

    @property
    def units(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2] // self.size

    @property
    def ctas_per_sm(self) -> int:
        if any(each.opcode.endswith("MMA") for each in self.code.instructions) or self.is_persistent:
            return 1
        by_memory = (SHARED_BYTES + _RESERVED_BYTES) // (self.shared_bytes + _RESERVED_BYTES)
        by_registers = REGISTERS // (self.code.registers * self.threads)
        return max(min(by_memory, by_registers, _SM_THREADS // self.threads, _SM_CTAS), 1)

    def registers(self, unit: int, warp: int) -> Registers:
        """As a warp of a unit's first CTA starts."""
        chip, cluster = self.target.has_tmem, (*self.cluster, 1)
        clusters = [whole // part for whole, part in zip(self.grid, cluster, strict=True)]
        place = unit % clusters[0], unit // clusters[0] % clusters[1], unit // (clusters[0] * clusters[1])
        found: Registers = {_HAS_CLUSTERS[chip]: 1, _CLUSTER_CTAS[chip]: self.size}
        found |= {_PARAMETERS_ADDRESS[chip]: PARAMETERS[chip], _PARAMETERS_ADDRESS[chip] + 4: 0}
        for offsets, values in (
            (_BLOCK, (self.threads, 1, 1)),
            (_GRID, self.grid),
            (_CLUSTER, cluster),
            (_RECIPROCALS, [float_bits(1 / each) for each in cluster]),
            (_CLUSTERS, clusters),
        ):
            found |= {offsets[chip] + 4 * axis: value for axis, value in enumerate(values)}
        for offset, data in self.parameters.items():
            words = struct.iter_unpack("<I", data + bytes(-len(data) % 4))
            found |= {offset + 4 * number: word for number, (word,) in enumerate(words)}
        for axis, index, size in zip("XYZ", place, cluster, strict=True):
            found |= {f"SR_CTAID.{axis}": index * size, f"SR_TID.{axis}": 0}
        return found | {"SR_TID.X": LANES + 32 * warp, "SR_LANEID": LANES, "SR_CgaCtaId": 0, "SR_CgaSize": 0}

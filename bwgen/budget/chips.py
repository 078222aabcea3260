"""How fast each chip is. `docs/predictions.md` gives the source of every figure."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.budget.sass import Instruction
from bwgen.isa.descriptors import INSTRUCTION_DESCRIPTORS
from bwgen.isa.mma import K_BYTES
from bwgen.isa.targets import Target
from bwgen.kernels.gemm import cost

SCHEDULERS = 4  # of an SM. Each issues one instruction a cycle.
SHARED_BYTES_PER_CYCLE = 128
TENSOR_CORES, SHARED, TMEM, COPIES = "tensor cores", "shared memory", "tensor memory", "tcgen05.cp"

# Cycles for which one warp's instruction takes a pipe of its scheduler.
_PIPES = {
    ("FMA pipe", 1): "FFMA FMUL FADD",
    ("FMA pipe", 2): "FFMA2 FMUL2 FADD2 HFMA2 HMUL2 HADD2 IMAD",
    ("ALU pipe", 2): "LOP3 PRMT SHF LEA IADD3 SEL FSEL ISETP FSETP FMNMX FMNMX3 VIMNMX I2FP F2FP HMNMX2",
    ("special functions", 8): "MUFU F2I I2F F2F POPC FLO",
}
PIPES = {opcode: pipe for pipe, opcodes in _PIPES.items() for opcode in opcodes.split()}
_TMEM_READS = {
    "16dp256bit": (4, 255),
    "16dp128bit": (2, 510),
    "16dp64bit": (1, 498),
}  # registers; bytes a cycle
_TMEM_ROW_READS, _TMEM_WRITES = {1: 159, 2: 300, 4: 565, 8: 750, 16: 943}, 400
_FASTEST_TMEM_READ = 971
_COPY_CYCLES_PER_BYTE = 44 / 2048


@dataclass(frozen=True, slots=True)
class Chip:
    """Times are in nanoseconds, and latencies in cycles."""

    launch: float
    cycle: float
    hot_cycle: float  # more, if all the tensor cores are always busy: the power limit then lowers the clock
    dram_byte: float
    l2_byte: float
    sm_byte: float  # into one SM
    overlap: float  # the exponent with which the tensor cores', the threads' and memory's times are added
    l2_latency: int = 300
    dram_latency: int = 700
    tma_latency: int = 519  # from L2
    commit_latency: int = 150  # from the end of an MMA to the warp that waited for it
    handoff: int = 140  # from an arrival to the warp that waited for it


HOPPER = Chip(1500, 1 / 1.98, 0.22, 1 / 3050, cost.WIDENING.l2_byte, cost.WIDENING.sm_byte, 6)
_FITTED = cost.BLACKWELL
BLACKWELL = Chip(
    _FITTED.launch + _FITTED.crowded_launch,
    _FITTED.mma_cycle,
    _FITTED.hot_cycle,
    _FITTED.dram_byte,
    _FITTED.l2_byte,
    _FITTED.sm_byte,
    HOPPER.overlap,
)


def chip_of(target: Target) -> Chip:
    return BLACKWELL if target.has_tmem else HOPPER


def wgmma_cycles(instruction: Instruction) -> tuple[float, float]:
    """Of the tensor cores, and of shared memory, which may hold them up."""
    n = int(instruction.modifiers[0].split("x")[1])
    reading = K_BYTES * (64 * instruction.operands[1].startswith("gdesc") + n) / SHARED_BYTES_PER_CYCLE
    return max(n / 2, reading), reading


def tcgen05_cycles(instruction: Instruction, descriptor: int) -> tuple[float, float]:
    """The same, in one CTA. Every kind has its shape in the same bits."""
    fields = INSTRUCTION_DESCRIPTORS["f16"].fields
    m, n, sparse = (
        descriptor >> fields[name].low & mask for name, mask in (("m", 31), ("n", 63), ("sparse", 1))
    )
    group = 1 + ("2CTA" in instruction.modifiers)
    rows, n = 16 * m // group, 8 * n
    lines = rows * instruction.operands[0].startswith("gdesc") + (1 + sparse) * n / group
    reading = K_BYTES * lines / SHARED_BYTES_PER_CYCLE
    return max(n / (4 if (group, rows) == (2, 64) else 2), reading, cost.LEAST_TCGEN05_CYCLES), reading


def tmem_cycles(instruction: Instruction) -> float:
    """For which one warp's load or store takes the SM's port."""
    repeats = next((int(each[1:]) for each in instruction.modifiers if each[0] == "x"), 1)
    by_row = 1, _TMEM_ROW_READS.get(repeats, _FASTEST_TMEM_READ)
    registers, rate = next(
        (_TMEM_READS[each] for each in instruction.modifiers if each in _TMEM_READS), by_row
    )
    return 128 * registers * repeats / (rate if instruction.opcode == "LDTM" else _TMEM_WRITES)


def copy_cycles(instruction: Instruction) -> tuple[float, float]:
    """Of `tcgen05.cp`, and of shared memory."""
    lanes, bits = next(each for each in instruction.modifiers if "dp" in each).removesuffix("bit").split("dp")
    size = int(lanes.rpartition("x")[2]) * int(bits.partition("bit")[0]) / 8
    return size * _COPY_CYCLES_PER_BYTE, size / SHARED_BYTES_PER_CYCLE

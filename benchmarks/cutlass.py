"""CUTLASS's sm_100a kernels for the samples' jobs, built as `tests/witnesses` builds its own."""

import struct
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import groupby
from math import prod
from pathlib import Path

from bwgen.budget.chips import BLACKWELL
from bwgen.budget.job import PARAMETERS, Job, Ring, Warps
from bwgen.budget.limits import Sample
from bwgen.budget.sass import Code, disassemble
from bwgen.budget.walk import Walker
from bwgen.isa.formats import BF16, E2M1, E4M3, E8M0, F32, I8, I32
from bwgen.isa.targets import SM_100A
from bwgen.runtime.formulas import ELEMENT_BITS
from tests.witnesses.cache import generated
from tests.witnesses.from_cutlass import NVFP4, TWO, Cutlass, CutlassAttention, gemm
from tests.witnesses.problems import Attention, Heads

_CUBE, _HEADS, _PAIR = (8192,) * 3, Heads(4, 16, 16, 4096, 4096, 128), (2, 1)
_MANY_ROLES = 4
_K_OFFSET = 12  # in a kernel's parameters, which start with a mode and then M, N and K


def _pair(tile, schedule, *formats, cluster=_PAIR, **options):
    return Cutlass(gemm(*formats, size=_CUBE, **options), tile, cluster, schedule)


KERNELS = {
    "gemm": _pair((256, 256, 64), f"{TWO}Sm100", BF16, BF16, BF16),
    "nvfp4": _pair((256, 256, 256), f"{TWO}Nvf4Sm100", E2M1, E2M1, BF16, cluster=(4, 1), **NVFP4),
    "attention": CutlassAttention(Attention(BF16, _HEADS, causal=True)),
    "attention_backward": CutlassAttention(Attention(BF16, _HEADS, causal=True, backward=True)),
    "mxfp8": _pair((256, 256, 128), f"{TWO}Mxf8f6f4Sm100", E4M3, E4M3, BF16, scale=E8M0),
    "sparse": _pair((256, 256, 128), f"Sparse{TWO}Sm100", BF16, BF16, BF16, cluster=(4, 1), sparse=True),
    "fast_f32": _pair((256, 128, 16), f"{TWO}FastFP32Sm100", F32, F32),
    "int8": _pair((256, 256, 128), f"{TWO}Sm100", I8, I8, I32),
}


def budget_of(name, size):
    """None if there is no kernel for that sample. `size` is a product's M, N and K; only K may differ."""
    if name not in KERNELS:
        return None
    problem, (ptx, launch) = KERNELS[name].problem, generated(name, KERNELS[name])
    parameters = bytearray.fromhex(launch["params"][0]["bytes"])
    if size:
        struct.pack_into("<i", parameters, _K_OFFSET, size[2])
    job = Job(
        _assembled(ptx),
        SM_100A,
        SM_100A.sms,
        {PARAMETERS[True]: bytes(parameters)},
        tuple(launch["grid"]),
        tuple(launch["cluster"][:2]),
        launch["block"][0],
        launch["shared_bytes"],
        [],
        *_bytes(problem, size),
        is_persistent=bool(size),
        boxes={
            PARAMETERS[True] + int(offset): prod(field["map"]["box"])
            * ELEMENT_BITS[field["map"]["dtype"]]
            // 8
            for offset, field in launch["params"][0]["fields"].items()
            if "map" in field
        },
        has_fallback=launch["cluster"][0] > 2,  # as it would be launched
    )
    return Sample.of(_with_roles(job)).budget()


@cache
def _assembled(ptx):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        subprocess.run(["ptxas", "-arch=sm_100a", "kernel.ptx", "-o", "kernel.cubin"], cwd=folder, check=True)
        return Code(disassemble(Path(folder, "kernel.cubin").read_bytes()))


def _bytes(problem, size):
    """Read and written."""
    if not size:
        each = 2 * _HEADS.batch * _HEADS.heads * _HEADS.queries * _HEADS.depth
        return (4 * each, 4 * each) if problem.backward else (3 * each, each)
    m, n, k = size
    operands = problem.a.bytes_of(m * k) // (1 + problem.sparse) + problem.b.bytes_of(n * k)
    return operands + (m + n) * k // problem.block * bool(problem.scale), problem.out.bytes_of(m * n)


def _with_roles(job):
    """Neighbours that wait on the same barriers are one role. The one that loads comes first."""
    walker = Walker(job.code, BLACKWELL, {}, job.is_persistent, {})
    walks = [walker.walk(job.registers(0, warp), 1) for warp in range(job.threads // 32)]
    roles, ends = [], defaultdict(lambda: (set(), set()))
    for _, group in groupby(
        range(len(walks)), lambda w: {x.barrier for x in walks[w].events if x.kind == "wait"}
    ):
        first, *others = group
        roles.append(Warps(f"warp {first}", first, 1 + len(others)))
        for event in walks[first].events:
            ends[event.barrier][event.kind != "wait"].add(first)
    roles.sort(key=lambda role: -walks[role.first].box_bytes)
    return replace(job, warps=roles, rings=[*_rings(ends)])


def _rings(ends):
    """A pipeline's empty barriers follow its full ones, and who waits on those signals these.

    The queue of work, on which every role waits, is left out as bwgen's is.
    """
    starts = [place for place in sorted(ends) if ends.get(place - 8) != ends[place]]
    while len(starts) > 1:
        full, empty = starts.pop(0), starts[0]
        if (
            len(ends[full][0]) < _MANY_ROLES
            and ends[full][0] & ends[empty][1]
            and ends[full][1] & ends[empty][0]
        ):
            yield Ring(f"at {full:#x}", (full, starts.pop(0)), (empty - full) // 8)

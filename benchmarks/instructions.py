"""What the warp that issues a Blackwell kernel's MMAs executes for each K step. It needs no GPU.

    python -m benchmarks.instructions [CUBIN ...]

Without arguments it compiles each sample for sm_100a with M, N and K at 8192, and takes its main pass.
It counts the shortest way round the innermost loop that passes each of its MMAs, copies and commits: every
wait succeeds at once.
"""

import re
import sys
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import bwgen
from bwgen.budget.sass import Code, disassemble
from bwgen.lang import load
from bwgen.runtime.cuda.nvrtc import assemble
from bwgen.runtime.samples import samples

CUTLASS = {"gemm": 41, "nvfp4": 83}
LARGE = dict.fromkeys("MNKT", 8192)

_MMA, _TENSOR_CORE = re.compile(r"UTC\w*MMA"), re.compile(r"UTC(\w*MMA|CP|BAR)")


@dataclass(frozen=True)
class Loop:
    instructions: list[str]
    mmas: int

    @property
    def per_four_mmas(self):
        return len(self.instructions) * 4 / self.mmas


def issuing_loop(listing):
    read = Code(listing)
    code, following = list(map(str, read.instructions)), read.following
    laps = [_way(following, at, at) for at, text in enumerate(code) if _MMA.match(text)]
    lap = min(filter(None, laps), key=len)
    stops = [at for at in range(min(lap), max(lap) + 1) if _TENSOR_CORE.match(code[at])]
    path = sorted(at for start, end in pairwise([*stops, stops[0]]) for at in _way(following, start, end))
    return Loop([code[at] for at in path], sum(bool(_MMA.match(code[at])) for at in path))


def _way(following, start, end):
    """The fewest instructions that lead from one to the other, with `end` and without `start`."""
    before, pending = {}, deque([start])
    while pending and end not in before:
        at = pending.popleft()
        for then in following[at]:
            if then not in before:
                before[then] = at
                pending.append(then)
    way = [end] if end in before else []
    while way and before[way[-1]] != start:
        way.append(before[way[-1]])
    return way


def rows():
    for name, path in samples().items():
        spec = load(path)
        compiled = bwgen.compile(spec, dims={dim: LARGE[dim] for dim in spec.dims if dim in LARGE}).main
        if compiled.family != "gemm":
            continue
        assembled = assemble(compiled.kernel_source, compiled.target)
        loop = issuing_loop(disassemble(assembled.cubin))
        yield {
            "case": name,
            "value": loop.per_four_mmas,
            "unit": "instructions for 4 MMAs",
            "most": CUTLASS.get(name),
            "mmas": loop.mmas,
            "registers": assembled.registers,
            "spill_bytes": assembled.spill_bytes,
            "schedule": compiled.plan.schedule.keys(),
        }


def main():
    from benchmarks.lines import line

    for path in sys.argv[1:]:
        loop = issuing_loop(disassemble(Path(path).read_bytes()))
        print(*loop.instructions, f"{path}: {len(loop.instructions)} for {loop.mmas} MMAs", sep="\n")
    for row in () if sys.argv[1:] else rows():
        print(line({"suite": "instructions"} | row))


if __name__ == "__main__":
    main()

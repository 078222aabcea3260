"""Times the heuristics' candidates on seeded shapes, none of them a suite's, for `benchmarks.fit`.

python -m benchmarks.sweep FILE [SHAPES [SEED]]
"""

import json
import sys
from pathlib import Path

from benchmarks import cases, gpu
from bwgen.fuse import problem_of, transposed_of
from bwgen.kernels.gemm.cost import Estimate
from bwgen.kernels.gemm.heuristics import candidates
from bwgen.kernels.gemm.mma_config import choose_mma
from bwgen.kernels.gemm.schedule import Schedule
from bwgen.kernels.gemm.workload import Workload
from bwgen.lang import load
from bwgen.runtime.cuda.driver import find_gpu
from bwgen.signature import Call

_NEAR, _MOST = 1.35, 12  # times the best prediction; schedules for one shape


def views(shape, target, sms):
    """The product as it is and swapped, each as its problem, method and workload."""
    case = cases.plain("dense", shape)
    spec = load(case.spec)
    for problem in (problem_of(spec), transposed_of(spec)):
        method = choose_mma(problem, target)
        yield problem, method, Workload.of(problem, method, target, Call(case.dims, sms))


def near_the_best(shape, target, sms):
    timed = []
    for swap, (problem, method, workload) in enumerate(views(shape, target, sms)):
        for schedule in candidates(
            problem, method, target, Schedule(), swap, workload.traits, workload.depth
        ):
            estimate = Estimate(workload, schedule)
            for scheduler, parts, _ in estimate.divisions():
                keys = schedule.keys() | {"scheduler": scheduler, "split_k": parts}
                timed.append((estimate.time(parts, scheduler == "stream_k"), keys))
    timed.sort(key=lambda entry: entry[0])
    return tuple(keys for time, keys in timed[:_MOST] if time < _NEAR * timed[0][0])


def main(path, count=96, seed=0):
    card = find_gpu()
    jobs = [
        gpu.Job(f"dense {shape}", near_the_best(shape, card.target, card.sms), gpu.BRIEF)
        for shape in cases.seeded_shapes(int(count), int(seed))
    ]
    with Path(path).open("w") as file:
        for row in gpu.run(jobs):
            print(json.dumps(row | {"sms": card.sms}), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

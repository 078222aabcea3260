"""Times the heuristics' candidates on seeded shapes, none of them a suite's, for `benchmarks.fit`.

python -m benchmarks.sweep FILE [SHAPES [SEED]]
"""

import json
import math
import sys
from pathlib import Path
from random import Random

from benchmarks import cases, gpu
from bwgen.measure.timing import Effort
from bwgen.plan.call import Call
from bwgen.plan.cost import Estimate, Workload
from bwgen.plan.heuristics import candidates
from bwgen.plan.method import choose_method
from bwgen.plan.schedule import Schedule
from bwgen.runtime.driver import find_gpu
from bwgen.spec import load

_WIDTHS = (768, 1024, 1536, 2048, 2560, 3072, 4096, 4096, 5120, 6144, 7168, 8192, 11008, 13824)
_NEAR, _MOST = 1.35, 12  # times the best prediction; schedules for one shape
_EFFORT = Effort(rounds=6, turn_seconds=0.002, warm_seconds=0.1)


def shapes(count, seed):
    """Layers of common widths on any number of rows. Every eighth has rows that are only 16-byte aligned."""
    random = Random(seed)
    for number in range(count):
        m = round(2 ** (13 * math.sqrt((number + random.random()) / count)))
        grain = random.choice([1, 16, 128, 256]) if m > 256 else 1
        n, k = (random.choice(_WIDTHS) + (number % 8 == 7) * 8 * random.randrange(1, 30, 2) for _ in "nk")
        if f"dense {(shape := f'{m // grain * grain}x{n}x{k}')}" not in cases.CASES:
            yield shape


def views(shape, target, sms):
    """The product as it is and swapped, each as its problem, method and workload."""
    case = cases.plain("dense", shape)
    spec = load(case.spec)
    for problem in (spec.problem, spec.transposed):
        method = choose_method(problem, target)
        yield problem, method, Workload.of(problem, method, target, Call(case.dims, sms))


def _near_the_best(shape, target, sms):
    timed = []
    for swap, (problem, method, workload) in enumerate(views(shape, target, sms)):
        for schedule in candidates(problem, method, target, Schedule(), swap, workload.straddles):
            estimate = Estimate(workload, schedule)
            for scheduler, parts, _ in estimate.divisions():
                keys = schedule.keys() | {"scheduler": scheduler, "split_k": parts}
                timed.append((estimate.time(parts, scheduler == "stream_k"), keys))
    timed.sort(key=lambda entry: entry[0])
    return tuple(keys for time, keys in timed[:_MOST] if time < _NEAR * timed[0][0])


def main(path, count=96, seed=0):
    card = find_gpu()
    jobs = [
        gpu.Job(f"dense {shape}", _near_the_best(shape, card.target, card.sms), _EFFORT)
        for shape in shapes(int(count), int(seed))
    ]
    with Path(path).open("w") as file:
        for row in gpu.run(jobs):
            print(json.dumps(row | {"sms": card.sms}), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

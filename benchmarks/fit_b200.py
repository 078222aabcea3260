"""Fits the Blackwell costs of bwgen/kernels/gemm/cost.py to public timings of cuBLAS, and prints them.

    python -m benchmarks.fit_b200 FILE

FILE is b200_sxm/gemm/sglang/0.5.14/gemm_perf.parquet of github.com/ai-dynamo/aiconfigurator at 095f58a, and
reading it needs pyarrow. It names no tiles, so each time is set against the best of bwgen's candidates. Half
of the (N, K) pairs are held out.
"""

import sys
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from bwgen.fuse import problem_of, transposed_of
from bwgen.isa.targets import SM_100A
from bwgen.kernels.gemm.cost import BLACKWELL, Estimate
from bwgen.kernels.gemm.heuristics import candidates
from bwgen.kernels.gemm.mma_config import choose_mma
from bwgen.kernels.gemm.schedule import Schedule
from bwgen.kernels.gemm.workload import Workload
from bwgen.lang import load as load_spec
from bwgen.runtime.samples import samples
from bwgen.signature import Call

_FITTED = ("launch", "hot_cycle", "dram_byte")
_SPEC = load_spec(samples()["gemm"])
_LEAST = 512  # of N and K
_FITTED_ROWS, _HELD_ROWS = 300, 1500


def read(path):
    """Rows of M, N, K and nanoseconds: some to fit, and some to test."""
    from pyarrow import parquet

    table = parquet.read_table(path, filters=[("gemm_dtype", "==", "bfloat16")])
    rows = np.array([table[name] for name in ("m", "n", "k", "latency")]).T * (1, 1, 1, 1e6)
    rows, rng = rows[rows[:, 1:3].min(axis=1) >= _LEAST], np.random.default_rng(0)
    pairs, numbers = np.unique(rows[:, 1:3], axis=0, return_inverse=True)
    is_held = rng.permutation(len(pairs))[numbers] % 2 == 1
    return rng.permutation(rows[~is_held])[:_FITTED_ROWS], rng.permutation(rows[is_held])[:_HELD_ROWS]


def estimates(row):
    call, found = Call(dict(zip("MNK", map(int, row), strict=False)), SM_100A.sms), []
    for swap, problem in enumerate((problem_of(_SPEC), transposed_of(_SPEC))):
        mma = choose_mma(problem, SM_100A)
        load = Workload.of(problem, mma, SM_100A, call)
        found += [Estimate(load, each) for each in candidates(problem, mma, SM_100A, Schedule(), swap)]
    return found


def errors(rows, options, costs):
    for estimate in (estimate for each in options for estimate in each):
        estimate.costs = costs  # none of the fitted ones goes into what it has already worked out
    return np.log([min(estimate.best_division()[0] for estimate in each) for each in options] / rows[:, 3])


def main(path):
    fitted, held = read(path)
    options = list(map(estimates, fitted))

    def costs(steps):
        values = zip(_FITTED, np.exp(steps), strict=True)
        return replace(BLACKWELL, **{name: getattr(BLACKWELL, name) * factor for name, factor in values})

    start = np.zeros(len(_FITTED))
    steps = least_squares(
        lambda x: errors(fitted, options, costs(x)), start, loss="soft_l1", f_scale=0.05, ftol=1e-3
    ).x
    print(*(f"{name}={getattr(costs(steps), name):.3g}," for name in _FITTED), sep="\n")
    wrong = np.abs(np.expm1(errors(held, list(map(estimates, held)), costs(steps))))
    for name, chosen in (("all", wrong), ("M from 1,024", wrong[held[:, 0] >= 1024])):
        median, high = np.percentile(chosen, (50, 90))
        print(f"Held out, {name}: {len(chosen)} rows, median error {median:.1%}, 90th percentile {high:.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])

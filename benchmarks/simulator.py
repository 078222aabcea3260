"""The simulator's time and memory on a bf16 GEMM, with every check on. It needs no GPU.

Each case runs in a fresh process, so its time includes parsing the PTX and compiling the arithmetic, and its
memory is the whole process's peak. The simulator uses one core, and the time is CPU time.
The result is compared with NumPy's afterwards.
"""

import multiprocessing
import resource
import sys
import time

import numpy as np

import bwgen

FIXED = {"tile": (128, 128, 64), "cluster": (1, 1), "scheduler": "static"}  # so that only the size changes


def measure(arch, dims, schedule):
    """Seconds, and peak bytes."""
    kernel = bwgen.build(bwgen.sample("gemm"), arch=arch, device="sim", dims=dims, schedule=schedule)
    a, b = kernel.example_inputs().values()
    start = time.process_time()
    result = kernel(a, b)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    expected = a.astype(np.float32) @ b.astype(np.float32).T
    np.testing.assert_allclose(result.astype(np.float32), expected, rtol=2**-7, atol=1e-4 * expected.std())
    return seconds, peak


def _row(case, value, unit, most):
    return {"case": case, "value": value, "unit": unit, "most": most}


def rows(size=1024):
    dims = dict.fromkeys("MNK", size)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for arch in ("sm_100a", "sm_90a"):
            seconds, peak = pool.apply(measure, (arch, dims, None))
            yield _row(f"{arch}, {size}³", seconds, "s", 5)
            yield _row(f"{arch}, {size}³, memory", peak / 1e9, "GB", 1)
            base, _ = pool.apply(measure, (arch, dims, FIXED))
            for name, dim in ("rows", "M"), ("depth", "K"):
                seconds, _ = pool.apply(measure, (arch, dims | {dim: 10 * size}, FIXED))
                yield _row(f"{arch}, 10 x the {name}", seconds / base, "times as long", 11)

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
from benchmarks.targets import bounded_row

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


def rows(size=1024):
    dims = dict.fromkeys("MNK", size)
    cases = (dims, None), (dims, FIXED), (dims | {"M": 10 * size}, FIXED), (dims | {"K": 10 * size}, FIXED)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for arch in ("sm_100a", "sm_90a"):
            times, peaks = zip(*(pool.apply(measure, (arch, *case)) for case in cases), strict=True)
            default, fixed, taller, deeper = times
            yield bounded_row(f"{arch}, {size}³", max(default, fixed), "s", 5)
            yield bounded_row(f"{arch}, the most memory at any size", max(peaks) / 1e9, "GB", 1)
            yield bounded_row(f"{arch}, 10 x the rows", taller / fixed, "times as long", 11)
            yield bounded_row(f"{arch}, 10 x the depth", deeper / fixed, "times as long", 11)

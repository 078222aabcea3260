"""The simulator's time and memory on a bf16 GEMM, with every check on. It needs no GPU.

    python benchmarks/simulator.py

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
from bwgen.cli.options import samples

BASE = {"M": 1024, "N": 1024, "K": 1024}
FIXED = {"tile": (128, 128, 64), "cluster": (1, 1), "scheduler": "static"}  # so that only the size changes
CASES = {
    "1024³, default schedule": (BASE, None),
    "1024³": (BASE, FIXED),
    "10 x the rows": (BASE | {"M": 10240}, FIXED),
    "10 x the depth": (BASE | {"K": 10240}, FIXED),
}
MOST_SECONDS, MOST_BYTES, MOST_GROWTH = 5, 1e9, 11


def measure(arch, dims, schedule):
    """Seconds, and peak bytes."""
    kernel = bwgen.build(samples()["gemm"], arch=arch, device="sim", dims=dims, schedule=schedule)
    a, b = kernel.example_inputs().values()
    start = time.process_time()
    result = kernel(a, b)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    expected = a.astype(np.float32) @ b.astype(np.float32).T
    np.testing.assert_allclose(result.astype(np.float32), expected, rtol=2**-7, atol=1e-4 * expected.std())
    return seconds, peak


def main():
    print("| Target | Size | Seconds | Peak MB |\n|---|---|---|---|")
    met = True
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for arch in ("sm_100a", "sm_90a"):
            results = {name: pool.apply(measure, (arch, *case)) for name, case in CASES.items()}
            for name, (seconds, peak) in results.items():
                print(f"| {arch} | {name} | {seconds:.1f} | {peak / 1e6:.0f} |")
                most = MOST_SECONDS if CASES[name][0] is BASE else MOST_GROWTH * results["1024³"][0]
                met &= seconds <= most and peak <= MOST_BYTES
    if not met:
        sys.exit(
            f"missed: {MOST_SECONDS} s and {MOST_BYTES / 1e9:g} GB, or ten times the work in linear time"
        )


if __name__ == "__main__":
    main()

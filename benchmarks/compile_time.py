"""How long a spec takes to become a cubin, and `bwgen compile` to print its PTX. Each is a median of five."""

import statistics
import subprocess
import sys
import time
from functools import partial

import bwgen
from bwgen.cli.options import samples
from bwgen.runtime.nvrtc import assemble

REPEATS = 5


def _seconds(work):
    def once():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(REPEATS))


def _to_cubin(path):
    compiled = bwgen.compile(path)
    assemble(compiled.kernel_source, compiled.target)  # which has no cache


def _row(case, seconds, most):
    return {"case": case, "value": seconds, "unit": "s", "most": most}


def rows():
    gemm = samples()["gemm"]
    _to_cubin(gemm)  # for the imports
    times = {name: _seconds(partial(_to_cubin, path)) for name, path in samples().items()}
    slowest = max(times, key=times.get)
    yield _row("spec to cubin, gemm", times["gemm"], 0.3)
    yield _row(f"spec to cubin, the slowest sample ({slowest})", times[slowest], 1.0)
    command = [sys.executable, "-m", "bwgen", "compile", gemm]
    yield _row("the whole `bwgen compile` process", _seconds(partial(subprocess.check_output, command)), 0.6)

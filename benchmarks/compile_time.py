"""How long a spec takes to become a cubin, and `bwgen compile` to print its PTX. Each is a median of five."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import bwgen
from benchmarks.targets import bounded_row
from bwgen.runtime.cuda.nvrtc import assemble
from bwgen.runtime.samples import samples

REPEATS = 5


def _seconds(work):
    def once():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(REPEATS))


def _to_cubin(path):
    for compiled in bwgen.compile(path).passes:
        assemble(compiled.kernel_source, compiled.target)  # which has no cache


def _process_seconds(path):
    """With Python's bytecode cached, as in any install, even where the environment turns that off."""
    with tempfile.TemporaryDirectory() as bytecode:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        run = partial(
            subprocess.check_output, [sys.executable, "-m", "bwgen", "compile", path], env=environment
        )
        run()
        return _seconds(run)


def rows():
    gemm = samples()["gemm"]
    _to_cubin(gemm)  # for the imports
    times = {name: _seconds(partial(_to_cubin, path)) for name, path in samples().items()}
    slowest = max(times, key=times.get)
    yield bounded_row("spec to cubin, gemm", times["gemm"], "s", 0.3)
    yield bounded_row(f"spec to cubin, the slowest sample ({slowest})", times[slowest], "s", 1.0)
    yield bounded_row("the whole `bwgen compile` process", _process_seconds(gemm), "s", 0.6)

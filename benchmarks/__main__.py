"""Runs the benchmarks with default schedules, prints a line for each figure, and writes them all as JSON.

    python -m benchmarks [--suite NAME ...] [--case TEXT ...] [--peer NAME ...] [--out DIR]
    python -m benchmarks.report DIR     # puts them in docs/performance.md

A line that misses its target starts with `!`. Without a GPU, only the suites that need none are run.
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from benchmarks import lines
from benchmarks.targets import GPU_SUITES, OTHER_SUITES
from bwgen import DeviceError
from bwgen.measure.children import Failure
from bwgen.runtime.cuda.driver import find_gpu

_GROUPS = {"gpu": GPU_SUITES, "cpu": OTHER_SUITES}
_MODULES = {"compile": "compile_time"}


def _gpu_rows(suites, options):
    import torch

    from benchmarks import gpu

    machine = f"{find_gpu().name}, torch {torch.__version__}"
    print(machine)
    jobs = [
        replace(job, peers=options.peer and tuple(options.peer))
        for job in gpu.jobs_of(suites)
        if any(text in job.case for text in options.case or [""])
    ]
    if not jobs:
        sys.exit(f"no case of these suites has {' or '.join(options.case)} in its name")
    return (row | {"machine": machine} for row in gpu.run(jobs))


def _other_rows(suite):
    known = {"suite": suite, "machine": f"{os.cpu_count()} cores"}
    try:
        yield from (known | row for row in import_module(f"benchmarks.{_MODULES.get(suite, suite)}").rows())
    except Exception as error:
        failure = Failure.of(error)
        yield known | {"case": "", "failure": failure.text, "detail": failure.detail}


def _rows(suites, options):
    if on_gpu := [suite for suite in suites if suite in GPU_SUITES]:
        try:
            find_gpu()
        except DeviceError as error:
            if options.suite:
                sys.exit(str(error))
            print(f"The GPU suites are left out: {error.message}.")
        else:
            yield from _gpu_rows(on_gpu, options)
    for suite in suites:
        if suite in OTHER_SUITES:
            yield from _other_rows(suite)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--suite", nargs="+", action="extend", choices=[*_GROUPS, *GPU_SUITES, *OTHER_SUITES])
    parser.add_argument("--case", nargs="+", action="extend", help="the GPU's cases whose names hold this")
    parser.add_argument("--peer", nargs="+", action="extend", help="these peers only, such as eager")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="gets SUITE.json for each")
    options = parser.parse_args()
    suites = [suite for name in options.suite or _GROUPS for suite in _GROUPS.get(name, [name])]
    options.out.mkdir(parents=True, exist_ok=True)
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["BWGEN_CACHE_DIR"] = cache  # which has no tuned schedule
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its pool would outlive the child
        for row in _rows(dict.fromkeys(suites), options):
            print(lines.line(row), flush=True)
            rows.append(row)
            so_far = [other for other in rows if other["suite"] == row["suite"]]
            (options.out / f"{row['suite']}.json").write_text(json.dumps(so_far, indent=1))
    print(*lines.mean_lines(rows), f"The figures are in {options.out}.", sep="\n")
    sys.exit(any("failure" in row for row in rows))


if __name__ == "__main__":
    main()

"""Compiles kernels in other processes: writing PTX is Python's work, which threads would take turns at."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from weakref import WeakKeyDictionary

from bwgen.compiler.compiled import Compiled

_MOST_PROCESSES = 8
_jobs: WeakKeyDictionary[Compiled, Future[None]] = WeakKeyDictionary()
_lock = threading.Lock()


def is_assembled(compiled: Compiled) -> bool:
    return all("cubin" in vars(each) for each in compiled.passes)


def start(compiled: Compiled) -> list[Future[None]]:
    """The jobs that are still to end. What a job fails to make is made, or raises, where it is needed."""
    with _lock:
        for each in compiled.passes:
            if each not in _jobs and not is_assembled(each):
                _jobs[each] = _pool().submit(_assemble, each)
    return pending(compiled)


def pending(compiled: Compiled) -> list[Future[None]]:
    return [job for each in compiled.passes if (job := _jobs.get(each)) and not job.done()]


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES), "bwgen")


def _assemble(kernel: Compiled) -> None:
    """`multiprocessing` would import the user's script again in each process."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps(kernel),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
    if done.returncode == 0:
        launch, cubin = pickle.loads(done.stdout)
        vars(kernel).setdefault("launch", launch)
        vars(kernel).setdefault("cubin", cubin)


if __name__ == "__main__":
    given = pickle.load(sys.stdin.buffer)
    pickle.dump((given.launch, given.cubin), sys.stdout.buffer)

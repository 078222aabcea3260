"""Jobs in child processes. A kernel that faults or hangs takes its process's GPU context with it."""

from __future__ import annotations

import multiprocessing
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, TypeVar

from bwgen.errors import DeviceError, Error

Job = TypeVar("Job")
Result = TypeVar("Result")

_START_SECONDS = 120  # for a child's imports, which no job's limit counts


@dataclass(frozen=True)
class Failure:
    kind: Literal["error", "crash", "hang"]
    text: str  # one line
    detail: str = ""

    @staticmethod
    def of(error: BaseException) -> Failure:
        message = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        if isinstance(error, DeviceError) and error.cause:  # the driver's own words
            message = f"{message}: {error.cause}"
        return Failure("error", message.partition("\n")[0], "".join(traceback.format_exception(error)))


def in_children(
    work: Callable[[Job], Result],
    jobs: Sequence[Job],
    seconds: float,
    *,
    at_once: int = 1,
    reuse: bool = False,
) -> Iterator[tuple[Job, Result | Failure]]:
    """Each job and its result, as they end. With `reuse`, a child takes more jobs until one fails."""
    pending, busy = deque(jobs), list[_Child]()
    try:
        while pending or busy:
            while pending and len(busy) < at_once:
                busy.append(_Child(work, pending.popleft(), seconds))
            wait(
                [child.pipe for child in busy],
                max(min(child.deadline for child in busy) - time.monotonic(), 0),
            )
            for child in list(busy):
                for result in child.poll():
                    job = child.job
                    if reuse and pending and not isinstance(result, Failure):
                        child.give(pending.popleft())
                    else:
                        child.end()
                        busy.remove(child)
                    yield job, result
    finally:
        for child in busy:
            child.end()


class _Child:
    def __init__(self, work: Callable[[Any], Any], job: Any, seconds: float) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(work, theirs))
        self._process.start()
        theirs.close()
        self.job, self._seconds, self._started = job, seconds, False
        self.deadline = time.monotonic() + _START_SECONDS

    def give(self, job: Any) -> None:
        self.job, self.deadline = job, time.monotonic() + self._seconds
        self.pipe.send(job)

    def poll(self) -> list[Any]:
        """The job's result, if it has one yet."""
        try:
            if not self.pipe.poll():
                late = time.monotonic() >= self.deadline
                return [Failure("hang", f"no result in {self._seconds:g} s")] if late else []
            message = self.pipe.recv()
            if self._started:
                return [message]
            self._started = True
            self.give(self.job)
            return []
        except (EOFError, OSError):
            self._process.join(self._seconds)
            status = self._process.exitcode or 0
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return [Failure("crash", f"the process ended: {how}")]

    def end(self) -> None:
        self._process.kill()
        self._process.join(self._seconds)
        self.pipe.close()


def _serve(work: Callable[[Any], Any], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its children
    pipe.send("started")
    while True:
        try:
            job = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(work(job))
        except Exception as error:
            pipe.send(Failure.of(error))

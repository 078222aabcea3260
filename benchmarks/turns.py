"""How processes share one GPU: any number compile and check at once, and one that times is alone."""

import fcntl
import signal
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Turns:
    path: str  # of a file to lock
    seconds: int  # after which a process that still has its turn is ended, so that the others go on

    def shared(self):
        return self._turn(fcntl.LOCK_SH)

    def alone(self):
        return self._turn(fcntl.LOCK_EX)

    @contextmanager
    def _turn(self, kind):
        with open(self.path) as file:
            fcntl.flock(file, kind)
            signal.alarm(self.seconds)
            try:
                yield
            finally:
                signal.alarm(0)
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if a compiler's worker was forked

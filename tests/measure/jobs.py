"""Work for child processes, which import it by name."""

import os
import signal
import time


def act(what):
    if what == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if what == "hang":
        time.sleep(600)
    if what == "raise":
        raise ValueError("no good")
    return os.getpid()

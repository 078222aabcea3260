"""What bwgen tells the user when it carries on without something, or slowly."""

import logging
import sys
import traceback
import warnings
from functools import cache

from bwgen.errors import SlowPathWarning


@cache
def notice(text: str) -> None:
    """Logs each text once."""
    logging.getLogger("bwgen").warning("bwgen: %s", text)


def warn_of_slow_path(text: str) -> None:
    """At the nearest line that is not bwgen's."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
    level = next((number for number, name in enumerate(packages, 1) if name not in ("bwgen", "functools")), 1)
    warnings.warn(text, SlowPathWarning, stacklevel=level)

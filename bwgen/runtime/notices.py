"""What bwgen tells the user when it carries on without something."""

import logging
from functools import cache


@cache
def notice(text: str) -> None:
    """Logs each text once."""
    logging.getLogger("bwgen").warning("bwgen: %s", text)

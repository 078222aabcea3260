"""C++ symbols as their authors wrote them."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import lru_cache

from bwgen.errors import ArgumentError

_MANGLED = re.compile(r"(?<![\w$%])(_Z\w+?)(?:_(param_\d+))?(?![\w$])", re.A)


def readable(text: str) -> str:
    """The text with its symbols demangled. A function's parameter or variable goes by its own name alone."""
    return _MANGLED.sub(lambda match: match[2] or _demangled(match[1]), text) if "_Z" in text else text


@lru_cache(maxsize=1024)
def _demangled(symbol: str) -> str:
    import pycxxfilt

    try:
        name = pycxxfilt.demangle(symbol) or symbol
    except ValueError:
        return symbol
    return name.rpartition("::")[2] if symbol.startswith("_ZZ") else name.removeprefix("void ")


def choose(wanted: str | None, symbols: Collection[str], noun: str) -> str:
    """The one symbol that a name means. It may stop before the parameters or the template arguments."""
    if wanted is not None and wanted in symbols:
        return wanted
    found = [symbol for symbol in symbols if wanted is None or _abbreviates(str(wanted), readable(symbol))]
    if len(found) == 1:
        return found[0]
    if wanted is None:
        problem = f"no {noun} was chosen"
    else:
        problem = f"`{wanted}` names more than one {noun}" if found else f"there is no {noun} `{wanted}`"
    listed = [readable(symbol) for symbol in found or symbols]
    separator = "; " if any("," in name for name in listed) else ", "
    raise ArgumentError(f"{problem}; the PTX has: {separator.join(listed) or 'none'}")


def _abbreviates(short: str, full: str) -> bool:
    short, full = ("".join(name.removeprefix("void ").split()) for name in (short, full))
    return full == short or full.startswith((f"{short}(", f"{short}<"))

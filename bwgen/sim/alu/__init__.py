"""The instructions that turn one thread's registers into other registers, and touch nothing else.

A register is a NumPy array of raw bits, of the dtype that `register_dtype` gives for its type. Operations
broadcast and never write to a source, but may return one. Overflow and NaN are ordinary here, so run them
under `np.errstate(all="ignore")`.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from bwgen.sim.alu import bits, compare, convert, floats, integers
from bwgen.sim.alu.spelling import Operation, Spelling, Unknown, register_dtype

__all__ = ["Operation", "lookup", "register_dtype"]

_FAMILIES = [module.FAMILIES for module in (bits, compare, convert, floats, integers)]


def lookup(mnemonic: str, qualifiers: Sequence[str], sources: int, destinations: int) -> Operation | None:
    """The operation so spelt (qualifiers without their dots), or None if any part of it is not known."""
    for families in _FAMILIES:
        if mnemonic in families:
            spelling = Spelling(mnemonic, qualifiers, sources, destinations)
            with suppress(Unknown):
                return spelling.finish(families[mnemonic](spelling))
    return None

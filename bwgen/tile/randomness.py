"""Random numbers with no state: a hash of their place, so that a backward pass can draw them again."""

from __future__ import annotations

from bwgen.ir.values import Int, Reg
from bwgen.isa.formats import F32
from bwgen.tile.functions import cast
from bwgen.tile.scalars import held

# The finaliser of MurmurHash3, and 2 ** 32 over the golden ratio, as i32.
_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)
_STEP = 0x9E3779B9 - 2**32


def uniform(*keys: Int) -> Reg:
    """One of the 2 ** 24 evenly spaced f32 in [0, 1). The key that varies most is best put last."""
    state = held(0)
    for key in keys:
        state = _mixed(state ^ _mixed(held(key) + _STEP))
    return cast(state >> 8, F32) * 2.0**-24


def _mixed(x: Reg) -> Reg:
    x = (x ^ x >> 16) * _MULTIPLIERS[0]
    x = (x ^ x >> 13) * _MULTIPLIERS[1]
    return x ^ x >> 16

"""Finds the same arithmetic in neighbouring cells, and has Blackwell do it for two at once.

The bits stay the same. What was emitted for one cell at a time is then unread, and is pruned.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bwgen.ir import ops
from bwgen.ir.values import Reg, Type
from bwgen.tile.packed import paired
from bwgen.tile.trace import trace

_MULTIPLY, _ADDS = "mul.rn.f32", ("add.rn.f32", "sub.rn.f32")
_PACKED = (_MULTIPLY, *_ADDS, "fma.rn.f32")
_Pair = tuple[Any, Any]  # of registers or literals


class Pairing:
    """It knows what is computed after it is made, in that scope."""

    def __init__(self) -> None:
        self._b = b = trace().b
        self._body, self._seen = b.scope.body, len(b.scope.body)
        self._makers: dict[Reg, tuple[int, ops.Compute]] = {}
        self._redone: dict[_Pair, _Pair] = {}
        self._products: set[_Pair] = set()

    def packed(self, values: Sequence[Reg]) -> Sequence[Reg]:
        """The same values, each two of them by packed instructions where their formulas agree."""
        if not self._b.target.has_tmem or len(values) % 2:
            return values
        for number, op in enumerate(self._body[self._seen :], self._seen):
            if isinstance(op, ops.Compute) and _is_plain(op):
                self._makers[op.results[0]] = number, op
        results: list[Reg] = []
        for pair in zip(values[::2], values[1::2], strict=True):
            for each in sorted(self._below(pair), key=lambda each: self._makers[each[0]][0]):
                self._redone[each] = self._redo(each)
            results += self._redone.get(pair, pair)
        self._seen = len(self._body)
        return results

    def _below(self, top: _Pair) -> list[_Pair]:
        """It, and the pairs that it is made from, as far as one opcode makes both of a pair."""
        found, pending = dict[_Pair, None](), [top]
        while pending:
            first, second = pair = pending.pop()
            if pair in found or pair in self._redone or first is second:
                continue
            made = [self._makers[each][1] for each in pair if isinstance(each, Reg) and each in self._makers]
            if len(made) == 2 and made[0].opcode == made[1].opcode:
                found[pair] = None
                pending += zip(made[0].operands, made[1].operands, strict=True)
        return [*found]

    def _redo(self, pair: _Pair) -> _Pair:
        b, (first, second) = self._b, (self._makers[each][1] for each in pair)
        operands = [
            self._redone.get(each, each) for each in zip(first.operands, second.operands, strict=True)
        ]
        # The ptxas of CUDA 13.0 fuses a packed product into a packed sum, in spite of `.rn`.
        if first.opcode not in _PACKED or (first.opcode in _ADDS and self._products.intersection(operands)):
            low, high = (b.compute(first.opcode, pair[n].type, *(x[n] for x in operands)) for n in range(2))
            return low, high
        wholes = (paired([*map(b.held, each)]) for each in operands)
        low, high = b.halves(b.compute(f"{first.opcode}x2", Type.I64, *wholes), Type.F32)
        if first.opcode == _MULTIPLY:
            self._products.add((low, high))
        return low, high


def _is_plain(op: ops.Compute) -> bool:
    """Whether it makes one f32 or condition, of values that will not change."""
    is_single = len(op.results) == 1 and op.results[0].type in (Type.F32, Type.PRED)
    is_scalar = not any(isinstance(each, tuple | str) for each in op.operands)
    return is_single and is_scalar and not any(each.mutable for each in (*op.reads, *op.results))

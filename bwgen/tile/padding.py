"""The bytes of a `blocked` tensor that hold no element. The tensor cores read them, so none may be NaN."""

from __future__ import annotations

from bwgen.ir.launch import ceiling, product
from bwgen.ir.values import Int
from bwgen.tile.origin import misuse
from bwgen.tile.scalars import Index, integer, loop
from bwgen.tile.tensors import GlobalTensor
from bwgen.tile.trace import trace

_BLOCK_ROWS, _WORD = 128, 4


def clear_padding(tensor: GlobalTensor, share: Int | None = None, shares: Index = 1) -> None:
    """The threads that work on a tile zero one of `shares` shares of it: by default, this CTA's."""
    if not tensor.declared.blocked:
        raise misuse("format", f"`{tensor.name}` is not `blocked`, so it has no padding")
    t = trace()
    if share is None:
        assert t.program.grid is not None
        across = t.program.cluster.y
        share = t.b.special("ctaid.x") * across + t.b.special("ctaid.y")
        shares = t.program.grid * t.program.cluster.size
    threads, size = 32 * t.role.width, tensor.alignment(_WORD)
    *leading, rows, columns = tensor.shape
    all_rows, all_columns = ceiling(rows, _BLOCK_ROWS) * _BLOCK_ROWS, ceiling(columns, _WORD) * _WORD
    below = rows, all_rows - rows, 0, all_columns // size, size
    beside = 0, rows, columns, all_columns - columns, 1
    for top, height, left, width, step in (below, beside):
        counts = *leading, height, width
        for number in loop(share * threads + t.member, product(counts), shares * threads, name="padding"):
            digits: list[Int] = []
            for count in map(integer, counts[:0:-1]):
                divisor = count or 1 if isinstance(count, int) else count
                number, digits = number // divisor, [number % divisor, *digits]
            *outer, row, column = number, *digits
            address, _ = tensor.address([*outer, row + integer(top), column * step + integer(left)])
            tensor.store(address, [t.b.held(0)], step, True, add=False)

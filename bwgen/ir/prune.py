"""Drops the operations whose results nothing reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from bwgen.ir.ops import Block, Op, When
from bwgen.ir.values import Reg


def walk(body: list[Op]) -> Iterator[Op]:
    pending = body[::-1]
    while pending:
        yield (op := pending.pop())
        if op.family == "control":
            pending += getattr(op, "body", ())[::-1]


def prune(body: list[Op]) -> set[Reg]:
    """Prunes in place, and returns the registers that are still read."""
    writers: dict[Reg, list[Op]] = defaultdict(list)
    pending = []
    for op in walk(body):
        if op.pure:
            for register in op.writes:
                writers[register].append(op)
        else:
            pending.append(op)
    live_ops, live = set(pending), set()
    for op in pending:
        for register in op.reads:
            if register not in live:
                live.add(register)
                live_ops.update(writers[register])
                pending += writers[register]
    _keep(body, live_ops)
    return live


def _keep(body: list[Op], live: set[Op]) -> None:
    for op in body:
        if inner := getattr(op, "body", None):
            _keep(inner, live)
    body[:] = [op for op in body if op in live and not (isinstance(op, When | Block) and not op.body)]

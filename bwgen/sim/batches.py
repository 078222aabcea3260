"""Straight runs of register arithmetic, in which like instructions go through NumPy together.

A softmax does the same to each of a hundred registers, and NumPy takes as long over one as over twenty.
Such instructions neither fault nor wait, so any order that keeps their dependences gives the same registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from bwgen.sim.decoding import Decoding
from bwgen.sim.instructions import wgmma
from bwgen.sim.machine import PAST_RUN, Step, Strand
from bwgen.sim.values import DTYPES, Array, Poisoned, Value, stack

SHORTEST_RUN = 16


def runs(decodings: list[Decoding]) -> Iterator[range]:
    """The stretches of instructions that only compute, and that no jump enters."""
    labelled = {target for d in decodings for target in d.jumps}
    start = 0
    for end in range(len(decodings) + 1):
        plain = end < len(decodings) and _is_plain(decodings[end])
        if not plain or end in labelled:
            if end - start >= SHORTEST_RUN:
                yield range(start, end)
            start = end + (not plain)


def _is_plain(d: Decoding) -> bool:
    return d.only_computes and d.instruction.guard is None and not d.negated


def whole_run(run: list[Decoding], bare: list[Step], watched: set[int], first: Step) -> Step:
    """Takes the place of the run's `first` step. Where a wgmma has some of its registers, it is just that."""
    names = {slot: d.site for d in run for slot in d.reads + d.writes if slot in watched} if watched else {}

    @cache
    def batches() -> list[Step]:
        return [_batch(group, [bare[d.index] for d in group]) for group in _groups(run)]

    def step(s: Strand, r: list[Value]) -> int | None:
        if names and not s.warp.unit(wgmma.Flights).touch_if_free(names):
            return first(s, r)
        for batch in batches():
            batch(s, r)
        return PAST_RUN

    return step


def _groups(run: list[Decoding]) -> list[list[Decoding]]:
    """Instructions of one operation that do not depend on each other, in an order in which they can run."""
    written: dict[int, int] = {}  # by slot: the depth of the last write, and of the deepest use
    used: dict[int, int] = {}
    groups: dict[tuple[int, int], list[Decoding]] = {}
    for d in run:
        depth = 1 + max([0, *[written.get(x, 0) for x in d.reads], *[used.get(x, 0) for x in d.writes]])
        for slot in d.reads + d.writes:
            used[slot] = max(depth, used.get(slot, 0))
        for slot in d.writes:
            written[slot] = depth
        groups.setdefault((depth, id(d.formula and d.formula.operation)), []).append(d)
    return [group for _, group in sorted(groups.items(), key=lambda item: item[0][0])]


def _batch(group: list[Decoding], steps: list[Step]) -> Step:
    def singly(s: Strand, r: list[Value]) -> None:
        for step in steps:
            step(s, r)

    formulas = [d.formula for d in group if d.formula]
    if len(formulas) < 2:
        return steps[0] if len(steps) == 1 else singly
    run, widths = formulas[0].operation.run, group[0].file.widths
    sources = list(zip(*(f.sources for f in formulas), strict=True))
    dtypes = [DTYPES[widths[slots[0]]] for slots in sources]
    targets = list(zip(*(f.targets for f in formulas), strict=True))
    splits: list[Any] = [_masks if widths[slots[0]] == 1 else list for slots in targets]

    def together(s: Strand, r: list[Value]) -> None:
        columns = [[r[slot] for slot in slots] for slots in sources]
        kinds = [set(map(type, column)) for column in columns]
        if {np.ndarray} not in kinds or any(Poisoned in kind for kind in kinds):
            return singly(s, r)  # which follows poison, and keeps what a warp shares an int
        operands = map(_rows, columns, kinds, dtypes)
        for slots, split, results in zip(targets, splits, run(*operands), strict=True):
            for slot, value in zip(slots, split(results), strict=True):
                r[slot] = value

    return together


def _rows(values: list[Value], kinds: set[type], dtype: Any) -> Array:
    """An array with a row for each register."""
    if int not in kinds:
        return np.concatenate(values).reshape(-1, 32)
    return np.array(values, np.uint64).astype(dtype)[:, None] if len(kinds) == 1 else stack(values, dtype)[0]


def _masks(flags: Array) -> list[int]:
    return np.packbits(flags.ravel(), bitorder="little").view("<u4").tolist()  # type: ignore[no-any-return]

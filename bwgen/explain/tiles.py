"""Which tiles of scores an attention pass skips, which it masks, and which it takes whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from math import lcm, prod
from typing import Any

import numpy as np

from bwgen.compiler.attention import AttentionPlan
from bwgen.explain.document import Block, Picture, Section, Strip, Tile, code, counted
from bwgen.fuse.passes import Passes
from bwgen.fuse.problem import Axis
from bwgen.lang import Spec
from bwgen.masks import Mask
from bwgen.reference.examples import example_inputs
from bwgen.signature import Call, spelled
from bwgen.tile import ROWS

_MOST_STRIPS = 32
_MOST_ELEMENTS = 2**24  # of inputs that take a moment to draw
_MOST_STEPS = 2**12  # of a strip
_MOST_SHOWN = 8  # elements of an input


def tiles(spec: Spec, cut: Passes, plan: AttentionPlan, call: Call) -> Section:
    mask = Mask(cut, plan.problem, call.dims)
    sizes = {tensor.name: prod(map(call.size, tensor.shape)) for tensor in spec.tensors}
    keys = mask.size(Axis.K)
    if not all(map(mask.size, plan.problem.sizes)):
        return Section("Tiles", ["A size is 0, so there are no scores."])
    if keys > _MOST_STEPS * plan.keys or sum(sizes.get(name, 0) for name in mask.inputs) > _MOST_ELEMENTS:
        return Section("Tiles", ["These sizes are too large to draw."])
    inputs = example_inputs(
        spec, call.dims, only=mask.inputs if sum(sizes.values()) > _MOST_ELEMENTS else None
    )
    strips, count = _strips(mask.given(inputs), plan)
    blocks: list[Block] = [
        _opening(mask, plan, {name: x for name, x in inputs.items() if name in mask.inputs})
    ]
    blocks += [
        Picture(strips, _words(mask)[1], keys, plan.keys),
        _counts(strips, count, -(-keys // plan.keys)),
    ]
    if plan.by_element and not (plan.clear or plan.problem.anywhere in plan.skips):
        blocks.append(
            "Part of the mask is no range of keys and no table of whole tiles, so it skips nothing, and is "
            "tested for every element. Comparisons of the key that are joined by `and` make a range."
        )
    return Section("Tiles", blocks)


def _words(mask: Mask) -> tuple[str, str]:
    return ("keys", "queries") if mask.is_transposed else ("queries", "keys")


def _opening(mask: Mask, plan: AttentionPlan, inputs: Mapping[str, Any]) -> str:
    own, others = _words(mask)
    text = f"Each line is a tile of {own}, which meets its {others} in steps of {plan.keys}."
    values = [
        code(f"{name} = {np.asarray(value).tolist()}" if np.size(value) <= _MOST_SHOWN else name)
        for name, value in inputs.items()
    ]
    if values:
        text += f" The mask depends on inputs, and is drawn for the examples: {', '.join(values)}."
    return text


def _counts(strips: list[Strip], count: int, across: int) -> str:
    kinds = Counter(kind for strip in strips for _, kind in strip.steps)
    whole = len(strips) * across
    return (
        f"Of these {counted(whole, 'tile')} of scores, the kernel skips {max(whole - kinds.total(), 0):,}, "
        f"masks {kinds[Tile.MASKED]:,} and takes {kinds[Tile.INTERIOR]:,} whole."
    ) + f" {len(strips)} of the {count:,} lines are drawn." * (count > len(strips))


def _strips(mask: Mask, plan: AttentionPlan) -> tuple[list[Strip], int]:
    """Some of the tiles of queries that the mask tells apart, and how many there are."""
    shared, heads = (plan.packing[0], mask.extent(plan.packing[1])) if plan.packing else (None, 1)
    parts = mask.problem.parts
    axes = [axis for axis in mask.axes if axis is not parts]
    counts = [-(-mask.size(axis) // (heads if axis is shared else 1)) for axis in axes]
    rows = list(_rows(mask, plan.rows, heads))
    total, strips = prod(counts) * len(rows), []
    for number in sorted({int(at) for at in np.linspace(0, total - 1, _MOST_STRIPS).round()}):
        *batch, tile = map(int, np.unravel_index(number, [*counts, len(rows)]))
        own, places = np.arange(*rows[tile]), dict[Axis, Any](zip(axes, batch, strict=True))
        names = [f"{spelled(mask.problem.sizes[axis])} {at}" for axis, at in places.items()]
        if shared in places:
            places[shared] = places[shared] * heads + own % heads
        places[Axis.M] = queries = own // heads
        names.append(f"{_words(mask)[0]} {queries[0]}-{queries[-1]}")
        shares = [{**places, parts: part} for part in range(mask.size(parts))] if parts else [places]
        strips.append(Strip(", ".join(names), [step for own in shares for step in _steps(mask, plan, own)]))
    return strips, total


def _rows(mask: Mask, height: int, heads: int) -> Iterator[tuple[int, int]]:
    """The first row of each tile and its end. No tile spans two runs."""
    count, run = mask.size(Axis.M) * heads, mask.problem.run
    cuts: Any = np.flatnonzero(np.diff(mask.value(run, {Axis.M: np.arange(count)}))) + 1 if run else []
    for start, end in pairwise([0, *cuts, count]):
        yield from ((row, min(row + height, end)) for row in range(start, end, height))


def _alignment(plan: AttentionPlan) -> int:
    loads = plan.stepped
    transposed = (16 for load in loads if load.matrix.adjacent is ROWS)
    return lcm(*(load.page or 1 for load in loads), *transposed, plan.keys if plan.skips else 1)


def _steps(mask: Mask, plan: AttentionPlan, places: Mapping[Axis, Any]) -> list[tuple[int, Tile]]:
    """As the kernel's `Steps` finds them, less the one empty step of a tile that sees no key."""
    first, end = mask.stretch(places)
    if not (sees := first < end).any():
        return []
    keys = np.arange(first[sees].min() // _alignment(plan) * _alignment(plan), end[sees].max(), plan.keys)
    corner = {axis: np.ravel(at)[0] for axis, at in places.items()}
    for condition in plan.skips:
        keys = keys[np.broadcast_to(mask.value(condition, {**corner, Axis.K: keys}), keys.shape)]
    is_edge = (keys < first.max()) | (keys + plan.keys > end.min())
    if plan.by_element:
        is_edge |= ~mask.value(plan.clear, {**corner, Axis.K: keys}) if plan.clear else True
    return [
        (int(key), Tile.MASKED if edge else Tile.INTERIOR) for key, edge in zip(keys, is_edge, strict=True)
    ]

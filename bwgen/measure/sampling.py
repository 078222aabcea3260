"""The judge, on enough of a large result to touch every tile, and little enough to take a second."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from bwgen.compiler import Compiled
from bwgen.reference.effort import affordable
from bwgen.reference.judge import Verdict, judge
from bwgen.reference.reference import elements
from bwgen.runtime.arrays.sizes import shape_of

_ALONG_AN_AXIS, _IN_ALL = 320, 1 << 17
_SUSPECTS = 32


def judge_sample(
    compiled: Compiled,
    dims: Mapping[str, int],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    others: Mapping[str, Any] | None = None,
) -> Verdict:
    """The sample also holds the elements that differ most from `others`, or without those, the largest."""
    at = {}
    for tensor in compiled.spec.tensors:
        if tensor.role != "in" and tensor.shape:
            shape = shape_of(tensor, dims)
            values = elements(tensor, dims, outputs[tensor.name]).astype(np.float32)
            if others:
                with np.errstate(invalid="ignore"):
                    values -= elements(tensor, dims, others[tensor.name]).astype(np.float32)
            suspects = np.unravel_index(_largest(values.ravel()), shape)
            counts = affordable(compiled.spec, dims, tensor, _counts(shape))
            at[tensor.name] = [
                np.union1d(*both) for both in zip(_spread(shape, counts), suspects, strict=True)
            ]
    return judge(compiled.spec, dims, inputs, outputs, sum_bits=compiled.sum_bits, at=at)


def _largest(values: Any) -> list[int]:
    """The place of the largest in each of a few parts. NaN counts as the largest."""
    length = -(-values.size // _SUSPECTS)
    return [at + int(np.abs(values[at : at + length]).argmax()) for at in range(0, values.size, length)]


def _counts(shape: tuple[int, ...]) -> list[int]:
    counts = [min(length, _ALONG_AN_AXIS) for length in shape]
    while np.prod(counts) > _IN_ALL:
        counts[counts.index(max(counts))] //= 2
    return counts


def _spread(shape: tuple[int, ...], counts: list[int]) -> list[Any]:
    """For each axis its two ends, and a random position in each of that many equal parts."""
    random = np.random.default_rng(0).random
    return [
        np.append(((np.arange(count) + random(count)) * length / count).astype(int), (0, length - 1))
        for count, length in zip(counts, shape, strict=True)
    ]

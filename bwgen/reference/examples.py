"""Seeded inputs that are valid for a spec, and on which a wrong kernel shows."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bwgen.formats.scales import block_scales
from bwgen.formats.sparsity import compress
from bwgen.isa.formats import E8M0, I32
from bwgen.lang import Spec
from bwgen.reference.numbers import Values, range_of
from bwgen.reference.uses import Uses
from bwgen.signature import Tensor, extent

_PATTERNS: dict[int, list[tuple[int, ...]]] = {
    2: [(1, 0), (0, 1)],
    4: [(1, 1, 0, 0), (1, 0, 1, 0), (1, 0, 0, 1), (0, 1, 1, 0), (0, 1, 0, 1), (0, 0, 1, 1)],
}
_PATTERNS[8] = [tuple(np.repeat(pattern, 2).tolist()) for pattern in _PATTERNS[4]]


def example_inputs(
    spec: Spec,
    dims: Mapping[str, int],
    seed: int = 0,
    integers: bool = False,
    only: Collection[str] | None = None,
) -> dict[str, Any]:
    """Each `in` and `inout`, as a call takes it, or `only` those that are named.

    With `integers`, the values are small whole numbers and the scales powers of two, so that sums are exact.
    """
    draw = _Draw(spec, dims, np.random.default_rng(seed % 2**64), integers)
    wanted = (tensor for tensor in spec.tensors if only is None or tensor.name in only)
    return {tensor.name: draw.argument(tensor) for tensor in wanted if tensor.role != "out"}


class _Draw:
    def __init__(self, spec: Spec, dims: Mapping[str, int], rng: np.random.Generator, integers: bool) -> None:
        self.uses, self.dims, self.rng, self.integers = Uses(spec, dims), dims, rng, integers

    def argument(self, tensor: Tensor) -> Any:
        shape = tuple(extent(size, self.dims) for size in tensor.shape)
        values = np.asarray((self._floats if tensor.format.is_float else self._whole)(tensor, shape))
        if tensor.sparse:
            values = np.where(self._pattern(shape, tensor.format.sparse_group), values, 0)
        array = values.astype(tensor.dtype_name)
        if tensor.by_value:
            return array.item()
        if tensor.sparse:
            return compress(array)
        return block_scales(array) if tensor.blocked else array

    def _floats(self, tensor: Tensor, shape: tuple[int, ...]) -> Any:
        if tensor.format == E8M0 or tensor in self.uses.factors or not shape:
            exponents = self.rng.uniform(-1.5, 1.5, shape)
            return np.exp2(np.rint(exponents) if self.integers or tensor.format == E8M0 else exponents)
        if self.integers:
            return self.rng.integers(-2, 3, shape, np.int8).astype(np.float32)
        values = self.rng.standard_normal(shape, np.float32)
        if tensor.format.bits < 8:
            return 2 * values
        if tensor.format.bits > 8 and tensor in self.uses.summed:  # sums near 1 are where activations bend
            return values / math.sqrt(max(1, self.uses.summed[tensor]))
        return values

    def _whole(self, tensor: Tensor, shape: tuple[int, ...]) -> Any:
        least, greatest = map(int, range_of(tensor.format))
        if tensor.is_bool:
            return self.rng.integers(2, size=shape)
        if tensor in self.uses.ends:
            return self._ends(shape[0], self.uses.ends[tensor])
        if tensor in self.uses.indexes:
            return self._places(tensor, shape, min(greatest + 1, self.uses.indexes[tensor]))
        if tensor in self.uses.lengths:
            greatest = min(greatest, self.uses.lengths[tensor])
            least = -(-greatest // 4)
        elif tensor in self.uses.zero_points:
            lowest, highest = map(int, range_of(self.uses.zero_points[tensor]))
            least, greatest = max(least, lowest), min(greatest, 3 if self.integers else highest)
        elif tensor in self.uses.masks:
            least, greatest = 0, 1
        elif self.integers or tensor.format == I32:
            most = 3 if self.integers else 100
            least, greatest = max(least, -most), most
        return self.rng.integers(least, greatest, shape, np.int32, endpoint=True)

    def _places(self, tensor: Tensor, shape: tuple[int, ...], length: int) -> Values:
        """Along an axis. Where a spec allows for it, or there are too few to go round, some are -1."""
        if tensor in self.uses.slots:
            places = self.rng.permutation(max(length, math.prod(shape)))[: math.prod(shape)].reshape(shape)
            return np.where(places < length, places, -1)
        places = self.rng.integers(0, max(1, length) - 1, shape, np.int32, endpoint=True)
        if tensor in self.uses.optional and tensor.format.signed:
            return np.where(self.rng.random(shape) < 0.1, -1, places)
        return np.asarray(places)

    def _ends(self, runs: int, rows: int) -> Values:
        """Uneven runs that cover every row. Of four or more, one is empty."""
        shares = self.rng.uniform(0.2, 1, runs)
        if runs >= 4:
            shares[self.rng.integers(runs)] = 0
        return np.asarray(np.rint(np.cumsum(shares) / shares.sum() * rows))

    def _pattern(self, shape: tuple[int, ...], group: int) -> Values:
        patterns, groups = np.array(_PATTERNS[group], bool), -(-shape[-1] // group)
        chosen = patterns[self.rng.integers(len(patterns), size=(*shape[:-1], groups))]
        return chosen.reshape(*shape[:-1], groups * group)[..., : shape[-1]]

"""Seeded inputs that are valid for a spec, and on which a wrong kernel shows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bwgen import formats
from bwgen.isa.formats import E8M0, F32, I32
from bwgen.lang import Spec
from bwgen.lang.nodes import Apply, Expr, Number, Read
from bwgen.lang.terms import Group, Index, Position, Reduce
from bwgen.reference.numbers import Values, range_of
from bwgen.reference.reference import product_factors
from bwgen.signature import Size, Tensor, extent

_PATTERNS = {
    2: [(1, 0), (0, 1)],
    4: [(1, 1, 0, 0), (1, 0, 1, 0), (1, 0, 0, 1), (0, 1, 1, 0), (0, 1, 0, 1), (0, 0, 1, 1)],
}


def example_inputs(
    spec: Spec, dims: Mapping[str, int], seed: int = 0, integers: bool = False
) -> dict[str, Any]:
    """Each `in` and `inout`, as a call takes it.

    With `integers`, the values are small whole numbers and the scales powers of two, so that sums are exact.
    """
    draw = _Draw(spec, dims, np.random.default_rng(seed % 2**64), integers)
    return {tensor.name: draw.argument(tensor) for tensor in spec.tensors if tensor.role != "out"}


class _Uses:
    """What the spec does with its tensors, which decides the values that make sense in them."""

    def __init__(self, spec: Spec) -> None:
        self.indexes: dict[Tensor, Size] = {}  # the axis that its values point into
        self.ends: dict[Tensor, Size] = {}  # the axis that it cuts into runs
        self.summed: dict[Tensor, Size] = {}  # one operand of each product, and the length of the sum
        self.factors: set[Tensor] = set()  # scales, divisors and what must be positive
        self.masks: set[Tensor] = set()
        for equation in spec.mathematics.equations:
            nodes = list(equation.value.walk())
            sizes = {**equation.indices, **{n.index: n.size for n in nodes if isinstance(n, Reduce)}}
            for node in nodes:
                self._note(node, sizes)

    def _note(self, node: Expr, sizes: Mapping[Index, Size]) -> None:
        match node:
            case Group():
                self.ends[node.ends] = sizes[node.index]
            case Read():
                for index, size in zip(node.indices, node.tensor.shape, strict=True):
                    if isinstance(index, Read):
                        self.indexes[index.tensor] = size
            case Apply(function="log" | "log2" | "sqrt" | "rsqrt" | "/", operands=(*_, Read() as read)):
                self.factors.add(read.tensor)
            case Apply(function="!=", operands=(Read() as read, Number(value=0))):
                self.masks.add(read.tensor)
            case Apply(
                kind="bool", operands=(Position() as at, Read() as read) | (Read() as read, Position() as at)
            ):
                self.indexes[read.tensor] = sizes[at.index]
            case Reduce() if factors := product_factors(node):
                self.factors |= {operand.scale.tensor for operand in factors.operands if operand.scale}
                tensors = [operand.read.tensor for operand in reversed(factors.operands)]
                self.summed[max(tensors, key=lambda tensor: tensor.format.bits)] = node.size


class _Draw:
    def __init__(self, spec: Spec, dims: Mapping[str, int], rng: np.random.Generator, integers: bool) -> None:
        self.uses, self.dims, self.rng, self.integers = _Uses(spec), dims, rng, integers

    def argument(self, tensor: Tensor) -> Any:
        shape = tuple(extent(size, self.dims) for size in tensor.shape)
        values = np.asarray((self._floats if tensor.format.is_float else self._whole)(tensor, shape))
        if tensor.sparse:
            values = np.where(self._pattern(shape, 2 if tensor.format == F32 else 4), values, 0)
        array = values.astype(tensor.dtype_name)
        if tensor.by_value:
            return array.item()
        if tensor.sparse:
            return formats.compress(array)
        return formats.block_scales(array) if tensor.blocked else array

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
            return values / math.sqrt(max(1, extent(self.uses.summed[tensor], self.dims)))
        return values

    def _whole(self, tensor: Tensor, shape: tuple[int, ...]) -> Any:
        least, greatest = map(int, range_of(tensor.format))
        if tensor.is_bool:
            return self.rng.integers(2, size=shape)
        if tensor in self.uses.ends:
            return self._ends(shape[0], extent(self.uses.ends[tensor], self.dims))
        if tensor in self.uses.indexes:
            least, greatest = 0, min(greatest, max(1, extent(self.uses.indexes[tensor], self.dims)) - 1)
        elif tensor in self.uses.masks:
            least, greatest = 0, 1
        elif self.integers or tensor.format == I32:
            most = 3 if self.integers else 100
            least, greatest = max(least, -most), most
        return self.rng.integers(least, greatest, shape, np.int32, endpoint=True)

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

"""One piece of work that is timed on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch

from bwgen.lang import load
from bwgen.measure.tensors import largest_error
from bwgen.signature import extent

_loaded = cache(load)


@dataclass(frozen=True)
class Case:
    suite: str
    label: str
    spec: str | Path
    dims: Mapping[str, int]
    peers: Mapping[str, Callable]  # each takes the inputs by name; the first is the one to beat
    exact: Callable  # takes them in float64, and gives what is `compared`
    tolerance: float = 2**-7  # of `largest_error`; bf16's rounding alone takes half
    multiplications: Callable = lambda M, N, K, **_: M * N * K
    special: Mapping[str, Callable] = field(default_factory=dict)  # inputs that are not random normal
    weights: tuple[str, ...] = ()  # inputs that are scaled so that a product with them keeps its size
    compared: Callable = lambda result: result  # makes one tensor of the results

    @property
    def name(self):
        return f"{self.suite} {self.label}"

    @property
    def operations(self):
        return 2 * self.multiplications(**self.dims)

    def reference(self, inputs):
        """The exact result, and the tolerance."""
        wide = {name: x.double() if torch.is_tensor(x) else x for name, x in inputs.items()}
        return self.exact(**wide), self.tolerance

    def inputs(self, device):
        """A fresh set."""
        values = {}
        for tensor in _loaded(self.spec).tensors:
            if tensor.name in self.special:
                value = self.special[tensor.name](self.dims)
                values[tensor.name] = value if tensor.by_value else value.to(device)
            elif tensor.role != "out":
                normal = torch.randn([extent(size, self.dims) for size in tensor.shape], device=device)
                if tensor.name in self.weights:
                    normal /= normal.shape[-1] ** 0.5
                values[tensor.name] = normal.to(getattr(torch, tensor.format.dtype_name))
        return values


class SampledCase(Case):
    """Its `exact` takes a type and the inputs, and gives some blocks of rows by plain torch in that type."""

    def reference(self, inputs):
        """The error may be twice that of plain torch in bf16."""
        exact, plain = (torch.cat([*self.exact(type, **inputs)]) for type in (torch.float64, torch.bfloat16))
        return exact, 2 * largest_error(plain, exact)

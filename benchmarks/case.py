"""One piece of work that is timed on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch

import bwgen
from bwgen.lang import load
from bwgen.measure.tensors import largest_error, results_of
from bwgen.signature import extent

_loaded = cache(load)
built = cache(bwgen.build)
_grad = cache(bwgen.grad)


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

    @property
    def passes(self):
        """The specs that run. The last one's kernel is checked."""
        return (self.spec,)

    def timed(self, kernel):
        """The side that is timed, given that kernel."""
        return kernel

    def results(self, kernel, inputs):
        """What is checked, by name."""
        return results_of(kernel, inputs)

    def arguments(self, inputs):
        """What that kernel takes, for a set of inputs."""
        return inputs

    def reference(self, inputs):
        """The exact result, and the tolerance."""
        wide = {name: x.double() if torch.is_tensor(x) else x for name, x in inputs.items()}
        return self.exact(**wide), self.tolerance

    def inputs(self, device):
        """A fresh set."""
        return self._drawn(self.spec, device)

    def _drawn(self, spec, device):
        values = {}
        for tensor in _loaded(spec).tensors:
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


class TrainingCase(SampledCase):
    """The forward and the backward pass of `bwgen.grad`. The second is checked, and takes the schedule."""

    @property
    def passes(self):
        return _grad(self.spec)

    def inputs(self, device):
        inputs = super().inputs(device)
        outputs = self._forward(inputs)
        graded = (tensor.name for tensor in _loaded(self.spec).tensors if tensor.role == "out")
        return inputs | {f"grad_{name}": torch.randn_like(outputs[name]) for name in graded}

    def arguments(self, inputs):
        return _taken(self.passes[1], inputs | self._forward(inputs))

    def timed(self, kernel):
        return lambda **inputs: kernel(**self.arguments(inputs))

    def _forward(self, inputs):
        forward = self.passes[0]
        names = [tensor.name for tensor in _loaded(forward).tensors if tensor.role == "out"]
        results = built(forward)(**_taken(forward, inputs))
        return dict(zip(names, results if len(names) > 1 else [results], strict=True))


class LayerTrainingCase(TrainingCase):
    """Its `exact` takes the inputs in float64, as a plain case's does."""

    reference = Case.reference


def _taken(spec, values):
    return {tensor.name: values[tensor.name] for tensor in _loaded(spec).tensors if tensor.role == "in"}

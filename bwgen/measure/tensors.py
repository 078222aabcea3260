"""Inputs and results as torch tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from bwgen.formats import Compressed
from bwgen.runtime.kernel import Kernel


def bytes_of(values: Mapping[str, Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(values))


def _tensors(values: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    for value in values.values():
        if isinstance(value, Compressed):
            yield from (value.values, value.metadata)
        elif isinstance(value, torch.Tensor):
            yield value


def results_of(kernel: Kernel, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A call's results, in memory that held NaN. New memory may still hold another kernel's right answer."""
    written = [tensor for tensor in kernel.spec.tensors if tensor.role != "in"]

    def copies() -> dict[str, torch.Tensor]:
        return {tensor.name: inputs[tensor.name].clone() for tensor in written if tensor.role == "inout"}

    first = kernel(**{**inputs, **copies()})
    results = dict(zip((t.name for t in written), first if len(written) > 1 else [first], strict=True))
    for result in results.values():
        result.view(-1).view(torch.uint8).fill_(0xFF)
    results |= copies()
    kernel(**{**inputs, **results})
    return results


def largest_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference over the largest element. It is NaN if any element is."""
    expected = expected.double()
    return float((got.double() - expected).abs().max() / expected.abs().max())


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """‖got − expected‖ / ‖expected‖."""
    expected = expected.double()
    return float(((got.double() - expected).square().sum() / expected.square().sum()).sqrt())

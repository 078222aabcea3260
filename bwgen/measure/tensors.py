"""Inputs and results as torch tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from bwgen.formats import Compressed, pack
from bwgen.jit import Kernel
from bwgen.lang import Spec


def packed(spec: Spec, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """With 4- and 6-bit elements as bytes, the only form that they have on a GPU."""
    narrow = {
        tensor.name
        for tensor in spec.tensors
        if tensor.format.bits < 8 and tensor.shape and not tensor.sparse
    }
    return {name: pack(value) if name in narrow else value for name, value in inputs.items()}


def uploaded(inputs: Mapping[str, Any], device: str) -> dict[str, Any]:
    return {name: _uploaded(value, device) for name, value in inputs.items()}


def _uploaded(value: Any, device: str) -> Any:
    """A copy with the same strides."""
    if isinstance(value, Compressed):
        return Compressed(_uploaded(value.values, device), _uploaded(value.metadata, device), value.shape)
    if not isinstance(value, np.ndarray):
        return value
    bits = torch.from_numpy(value.view(f"i{value.itemsize}"))
    copy = torch.empty_strided(bits.shape, bits.stride(), dtype=bits.dtype, device=device).copy_(bits)
    return copy.view(getattr(torch, value.dtype.name, torch.uint8))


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


def agree(got: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether the two are within a rounding, and the little that another order of summation changes."""
    if not got.is_floating_point():
        return bool(torch.equal(got, expected))
    rounding, wide = max(torch.finfo(got.dtype).eps, 1e-4), expected.float()
    return bool(torch.isclose(got.float(), wide, rounding, 1e-3 * float(wide.abs().nanmean())).all())


def largest_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference over the largest element. It is NaN if any element is."""
    expected = expected.double()
    return float((got.double() - expected).abs().max() / expected.abs().max())


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """‖got − expected‖ / ‖expected‖."""
    expected = expected.double()
    return float(((got.double() - expected).square().sum() / expected.square().sum()).sqrt())

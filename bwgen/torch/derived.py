"""The kernels of specs that the compiler wrote, as one custom operator that any process can run."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from bwgen.jit import Kernel, build
from bwgen.lang import load
from bwgen.torch.flat import FlatKernel, is_traced


def derived_like(kernel: Kernel, text: str, schedule: Mapping[str, object]) -> Derived:
    """For that kernel's target, device and example sizes."""
    dims = {dim: kernel.dims[dim] for dim in load(text).dims}
    return _derived(repr((text, kernel.wanted_arch, kernel.device, dict(schedule), dims)).encode().hex())


class Derived:
    """A derived spec's kernel. Its recipe is all that another process needs to make it again."""

    def __init__(self, recipe: str) -> None:
        self.recipe, self.flat = recipe, FlatKernel(build(*ast.literal_eval(bytes.fromhex(recipe).decode())))

    def __call__(self, flat: Sequence[Any]) -> list[torch.Tensor]:
        """Its `out` tensors."""
        if not is_traced(flat):
            return self.flat.launch(flat)
        lists: dict[str, list[Any]] = {"tensors": [], "floats": [], "integers": []}
        for kind, value in zip(self._kinds, flat, strict=True):
            lists["integers" if kind == "shape" else kind] += value if kind == "shape" else [value]
        return list(torch.ops.bwgen.derived(self.recipe, *lists.values()))

    @cached_property
    def _kinds(self) -> list[str]:
        """Of the entries of the flat list."""
        kinds = []
        for tensor in self.flat.inputs:
            number = "floats" if tensor.format.is_float else "integers"
            kinds += (
                ["tensors", "tensors", "shape"]
                if tensor.sparse
                else [number if tensor.by_value else "tensors"]
            )
        return kinds

    def flattened(self, tensors: list[Any], floats: list[Any], integers: list[Any]) -> list[Any]:
        lists: dict[str, Iterator[Any]] = {
            "tensors": iter(tensors),
            "floats": iter(floats),
            "integers": iter(integers),
        }
        ranks = (len(tensor.shape) for tensor in self.flat.inputs if tensor.sparse)
        return [
            [next(lists["integers"]) for _ in range(next(ranks))] if kind == "shape" else next(lists[kind])
            for kind in self._kinds
        ]


_derived = cache(Derived)


# The recipe is in hexadecimal, since Inductor pastes an operator's strings into its code as they are.
@torch.library.custom_op(
    "bwgen::derived",
    mutates_args=(),
    schema="(str recipe, Tensor[] tensors, float[] floats, SymInt[] integers) -> Tensor[]",
)
def _launch(recipe: str, *lists: list[Any]) -> list[torch.Tensor]:
    kernel = _derived(recipe)
    return kernel.flat.launch(kernel.flattened(*lists))


@_launch.register_fake
def _trace(recipe: str, *lists: list[Any]) -> list[torch.Tensor]:
    kernel = _derived(recipe)
    return kernel.flat.trace(kernel.flattened(*lists))


@register_flop_formula(torch.ops.bwgen.derived, get_raw=True)
def _count(recipe: str, *lists: list[Any], out_val: Any) -> int:
    kernel = _derived(recipe)
    return kernel.flat.flops(kernel.flattened(*lists))

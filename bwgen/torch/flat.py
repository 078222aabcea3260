"""A kernel as torch's dispatcher calls it: on a flat list of tensors and numbers, which may be symbols."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from bwgen.formats.sparsity import Compressed
from bwgen.fuse import passes_of
from bwgen.jit import Kernel
from bwgen.lang import Spec
from bwgen.runtime.arrays.arguments import stored_form
from bwgen.runtime.arrays.leading import Folds, can_fold, folded_shape, folds_of, leading_of, unfolded_shape
from bwgen.signature import Call, Tensor

CASTABLE = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_dispatch_modes, _is_jit_traced = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active


class FlatKernel:
    """A sparse argument is three entries: its values, its metadata and its shape."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.inputs = [tensor for tensor in kernel.spec.tensors if tensor.role != "out"]
        self.outputs = [tensor for tensor in kernel.spec.tensors if tensor.role != "in"]
        self._has_arrays = not all(tensor.by_value for tensor in self.inputs)
        self._has_sparse = any(tensor.sparse for tensor in self.inputs)
        self._has_inout = any(tensor.role == "inout" for tensor in self.outputs)
        self._casts = [cast_of(tensor) for tensor in self.inputs for _ in range(3 if tensor.sparse else 1)]
        self._foldable = [
            (index, len(tensor.shape))
            for index, tensor in enumerate(self.inputs)
            if tensor.role == "in" and can_fold(tensor)
        ]

    def launch(self, flat: Sequence[Any]) -> list[torch.Tensor]:
        """Its `out` tensors."""
        if not self._has_arrays:  # to make its outputs like, so they are on torch's default device
            made = outputs_for(self.kernel.spec, self.kernel.dims, flat)
            self.kernel(*flat, **{tensor.name: each for tensor, each in zip(self.outputs, made, strict=True)})
            return made
        inputs = self._gather(flat) if self._has_sparse else flat
        for index, rank in self._foldable:
            if not (value := inputs[index]).is_contiguous() and value.dim() > rank:
                inputs = [*inputs[:index], _evenly_spaced(value, rank), *inputs[index + 1 :]]
        results = self.kernel(*inputs)
        if not isinstance(results, tuple):
            return [] if self._has_inout else [results]
        if self._has_inout:
            return [x for tensor, x in zip(self.outputs, results, strict=True) if tensor.role == "out"]
        return list(results)

    def cast(self, flat: Sequence[Any]) -> list[Any]:
        """With floating-point tensors in their declared types."""
        return [
            x.to(dtype) if dtype and x.dtype != dtype else x
            for x, dtype in zip(flat, self._casts, strict=True)
        ]

    def flops(self, flat: Sequence[Any]) -> int:
        """Of its matrix products. As in torch's own counts, a mask takes nothing off."""
        spec = self.kernel.spec
        dims = _sizes(spec, self.kernel.dims, self._gather(flat))[0]
        call = Call({dim: int(size) for dim, size in dims.items()}, self.kernel.place.target.sms)
        cut = passes_of(spec, call, target=self.kernel.place.target)
        return 2 * sum(work for each, work in zip(cut.passes, cut.work(call), strict=True) if not each.rows)

    def trace(self, flat: Sequence[Any]) -> list[torch.Tensor]:
        return outputs_for(self.kernel.spec, self.kernel.dims, self._gather(flat))

    def _gather(self, flat: Sequence[Any]) -> list[Any]:
        rest = iter(flat)
        return [
            Compressed(next(rest), next(rest), tuple(next(rest))) if tensor.sparse else next(rest)
            for tensor in self.inputs
        ]


def is_traced(values: Iterable[Any]) -> bool:
    """Whether a call must go by the dispatcher, which costs more than the launch."""
    if torch.compiler.is_compiling() or _dispatch_modes() or _is_transformed() or _is_jit_traced():
        return True
    for value in values:
        if value.is_meta if type(value) in _PLAIN else isinstance(value, torch.Tensor):
            return True
    return False


def cast_of(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast brings an argument to."""
    is_cast = tensor.role == "in" and not (tensor.by_value or tensor.sparse)
    return CASTABLE.get(tensor.format.name) if is_cast else None


def listed(results: Any) -> list[torch.Tensor]:
    return list(results) if isinstance(results, tuple) else [results]


def _evenly_spaced(value: torch.Tensor, rank: int) -> torch.Tensor:
    """As torch's own layers do, this copies an input whose leading axes cannot be folded as they are."""
    last = value.dim() - rank
    return value.flatten(0, last).unflatten(0, value.shape[: last + 1])


def outputs_for(spec: Spec, examples: Mapping[str, int], inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Empty `out` tensors for inputs whose sizes may be symbols. The real call checks that they agree."""
    dims, folds = _sizes(spec, examples, inputs)
    arrays = (value.values if isinstance(value, Compressed) else value for value in inputs)
    like = next((value for value in arrays if isinstance(value, torch.Tensor)), torch.empty(0))
    forms = ((tensor, *stored_form(tensor, dims)) for tensor in spec.tensors if tensor.role == "out")
    return [
        like.new_empty(unfolded_shape(tensor, shape, folds), dtype=getattr(torch, dtype))
        for tensor, shape, dtype in forms
    ]


def _sizes(spec: Spec, examples: Mapping[str, int], inputs: Sequence[Any]) -> tuple[dict[str, Any], Folds]:
    exact: dict[str, Any] = {}
    bounded: dict[str, Any] = {}
    shaped = []
    for tensor, value in zip(
        (tensor for tensor in spec.tensors if tensor.role != "out"), inputs, strict=True
    ):
        if tensor.by_value or tensor.blocked:
            continue
        shaped.append((tensor, leading_of(tensor, value.shape)))
        packed = None
        if (
            tensor.format.bits < 8
            and tensor.shape
            and str(value.dtype) != f"torch.{tensor.format.dtype_name}"
        ):
            packed = max((axis for axis, stride in enumerate(value.stride()) if stride == 1), default=None)
        for axis, (size, length) in enumerate(
            zip(tensor.shape, folded_shape(tensor, value.shape), strict=False)
        ):
            if size.dim is None:
                continue
            most = (length * 8 // tensor.format.bits if axis == packed else length) * size.over // size.times
            if size.over == 1 and axis != packed:
                exact.setdefault(str(size.dim), most)
            else:
                bounded[str(size.dim)] = torch.sym_min(bounded.get(str(size.dim), most), most)
    return {**examples, **bounded, **exact}, folds_of(shaped)

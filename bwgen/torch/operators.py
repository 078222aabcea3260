"""Specs as custom operators, which torch.compile can trace."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from bwgen.errors import ArgumentError
from bwgen.formats.sparsity import Compressed
from bwgen.jit import Kernel, build
from bwgen.lang import Spec, load
from bwgen.runtime.arrays.arguments import named, stored_form
from bwgen.runtime.arrays.leading import can_fold, folded_shape, folds_of, leading_of, unfolded_shape
from bwgen.signature import Tensor

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_CASTABLE = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def operator(
    spec: str | os.PathLike[str] | Spec,
    arch: str | None = None,
    device: str = "auto",
    schedule: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
) -> Operator:
    """A spec as a custom operator. The arguments are those of `bwgen.build`."""
    loaded = load(spec)
    identity = repr((loaded.source.text, arch, device, schedule, dims))
    name = f"bwgen::{loaded.name}_{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    return _operators.get(name) or Operator(name, build(loaded, arch, device, schedule, dims))


_operators: dict[str, Operator] = {}


def _defined(name: str, kernel: Kernel) -> Operator:
    """This process's operator of that name. Pickles call this, so its name and arguments must stay."""
    return _operators.get(name) or Operator(name, kernel)


class Operator:
    """Takes the `in` and `inout` tensors, by position or name, and returns the `out` and `inout` ones."""

    def __init__(self, name: str, kernel: Kernel) -> None:
        self.kernel = kernel
        self._inputs = [tensor for tensor in kernel.spec.tensors if tensor.role != "out"]
        self._outputs = [tensor for tensor in kernel.spec.tensors if tensor.role != "in"]
        # torch.compile follows plain strings and flags further than it does bwgen's own classes.
        self._names = [tensor.name for tensor in self._inputs]
        self._forms = [(tensor.sparse, _cast_of(tensor)) for tensor in self._inputs]
        self._results = [(tensor.name, tensor.role == "out") for tensor in self._outputs]
        self._has_arrays = not all(tensor.by_value for tensor in self._inputs)
        self._foldable = [
            (index, len(tensor.shape))
            for index, tensor in enumerate(self._inputs)
            if tensor.role == "in" and can_fold(tensor)
        ]
        fresh = ["Tensor" for tensor in self._outputs if tensor.role == "out"]
        parameters = ", ".join(_parameter(tensor, index) for index, tensor in enumerate(self._inputs))
        self.definition = torch.library.custom_op(
            name,
            self._launch,
            mutates_args=[f"inout_{tensor.name}" for tensor in self._inputs if tensor.role == "inout"],
            schema=f"({parameters}) -> " + ("Tensor" if len(fresh) == 1 else f"({', '.join(fresh)})"),
        )
        self.definition.register_fake(self._trace)
        self.op = getattr(torch.ops.bwgen, name.removeprefix("bwgen::")).default
        _operators[name] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> Operator:
        """Like a function, it is its own copy: torch knows one operator by each name."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The backward pass is state, which is loaded last, since it may refer to the operator.
        backward, setup_context = self.definition._backward_fn, self.definition._setup_context_fn
        state = None if backward is None else {"backward": backward, "setup_context": setup_context}
        return _defined, (self.op.name(), self.kernel), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.register_autograd(**state)

    def register_autograd(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        """As `torch.library.register_autograd`. Without it, a backward pass through the operator raises."""
        self.definition.register_autograd(backward, setup_context=setup_context)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(self._names) or sorted(kwargs) != sorted(self._names[len(args) :]):
            named(self.kernel.spec, args, kwargs)
            raise ArgumentError(
                "an operator makes its own outputs",
                code="argument-name",
                fix="declare a tensor `inout` to write it in place",
            )
        given = dict(zip(self._names, args, strict=False)) | kwargs
        flat = []
        for name, (sparse, cast) in zip(self._names, self._forms, strict=True):
            value = given[name]
            if sparse:
                flat += [value.values, value.metadata, list(value.shape)]
            elif cast and value.dtype in _CASTABLE.values() and torch.is_autocast_enabled(value.device.type):
                flat.append(value.to(cast))
            else:
                flat.append(value)
        made = self.op(*flat)
        fresh = [made] if isinstance(made, torch.Tensor) else list(made or ())
        results = [fresh.pop(0) if is_fresh else given[name] for name, is_fresh in self._results]
        return results[0] if len(results) == 1 else tuple(results)

    def _gather(self, flat: Sequence[Any]) -> list[Any]:
        rest = iter(flat)
        return [
            Compressed(next(rest), next(rest), tuple(next(rest))) if tensor.sparse else next(rest)
            for tensor in self._inputs
        ]

    def _launch(self, *flat: Any) -> Any:
        if not self._has_arrays:  # to make its outputs like, so they are on torch's default device
            made = _outputs_for(self.kernel.spec, self.kernel.dims, flat)
            self.kernel(
                *flat, **{tensor.name: each for tensor, each in zip(self._outputs, made, strict=True)}
            )
            return _returned(made)
        inputs = self._gather(flat)
        for index, rank in self._foldable:
            if (value := inputs[index]).dim() > rank and not value.is_contiguous():
                inputs[index] = _evenly_spaced(value, rank)
        results = zip(self._outputs, _listed(self.kernel(*inputs)), strict=True)
        return _returned([result for tensor, result in results if tensor.role == "out"])

    def _trace(self, *flat: Any) -> Any:
        return _returned(_outputs_for(self.kernel.spec, self.kernel.dims, self._gather(flat)))


def _evenly_spaced(value: torch.Tensor, rank: int) -> torch.Tensor:
    """As torch's own layers do, this copies an input whose leading axes cannot be folded as they are."""
    last = value.dim() - rank
    return value.flatten(0, last).unflatten(0, value.shape[: last + 1])


def _cast_of(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast brings an argument to."""
    return _CASTABLE.get(tensor.format.name) if tensor.role == "in" and not tensor.by_value else None


def _parameter(tensor: Tensor, index: int) -> str:
    name = f"{tensor.role}_{tensor.name}"
    if tensor.by_value:
        return f"{'float' if tensor.format.is_float else 'SymInt'} {name}"
    if tensor.sparse:
        return f"Tensor {name}, Tensor metadata_{tensor.name}, SymInt[] shape_{tensor.name}"
    return f"Tensor(a{index}!) {name}" if tensor.role == "inout" else f"Tensor {name}"


def _listed(results: Any) -> list[torch.Tensor]:
    return list(results) if isinstance(results, tuple) else [results]


def _returned(results: list[torch.Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def _outputs_for(spec: Spec, examples: Mapping[str, int], inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Empty `out` tensors for inputs whose sizes may be symbols. The real call checks that they agree."""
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
    dims, folds = {**examples, **bounded, **exact}, folds_of(shaped)
    arrays = (value.values if isinstance(value, Compressed) else value for value in inputs)
    like = next((value for value in arrays if isinstance(value, torch.Tensor)), torch.empty(0))
    forms = ((tensor, *stored_form(tensor, dims)) for tensor in spec.tensors if tensor.role == "out")
    return [
        like.new_empty(unfolded_shape(tensor, shape, folds), dtype=getattr(torch, dtype))
        for tensor, shape, dtype in forms
    ]


@cache
def kernel_of(text: str) -> Kernel:
    return build(text)


def run(text: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """A spec's outputs. The dispatcher costs more than the launch, so only a traced call goes by it."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or any(type(tensor) not in _PLAIN or tensor.is_meta for tensor in inputs)
    ):
        return list(torch.ops.bwgen.run(text, inputs))
    return _listed(kernel_of(text)(*inputs))


# Inductor pastes an operator's strings into its code as they are, where a line break or a quote would end a
# comment or a literal. So `run` decomposes into `launch`, which takes the spec in hexadecimal. A key into a
# table would not do: another process may load the graph from a cache or a file.
torch.library.define(
    "bwgen::run", "(str spec, Tensor[] inputs) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag
)


@torch.library.impl("bwgen::run", "CompositeImplicitAutograd")
def _run(spec: str, inputs: list[torch.Tensor]) -> Any:
    return torch.ops.bwgen.launch(spec.encode().hex(), inputs)


@torch.library.custom_op("bwgen::launch", mutates_args=(), schema="(str spec, Tensor[] inputs) -> Tensor[]")
def _launch(spec: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return _listed(kernel_of(bytes.fromhex(spec).decode())(*inputs))


@_launch.register_fake
def _trace_launch(spec: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    loaded = load(bytes.fromhex(spec).decode())
    return _outputs_for(loaded, loaded.dims, inputs)

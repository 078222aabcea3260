"""Specs as custom operators, which torch.compile can trace."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from bwgen.errors import ArgumentError
from bwgen.jit import Kernel, build
from bwgen.lang import Spec, load
from bwgen.runtime.arrays.arguments import named
from bwgen.signature import Tensor
from bwgen.torch.flat import CASTABLE, FlatKernel, cast_of, is_traced, outputs_for
from bwgen.torch.gradients import Gradients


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
        self.kernel, self._flat, self._gradients = kernel, FlatKernel(kernel), Gradients(kernel)
        self._inputs = [tensor for tensor in kernel.spec.tensors if tensor.role != "out"]
        self._outputs = [tensor for tensor in kernel.spec.tensors if tensor.role != "in"]
        # torch.compile follows plain strings and flags further than it does bwgen's own classes.
        self._names = [tensor.name for tensor in self._inputs]
        self._forms = [(tensor.sparse, cast_of(tensor)) for tensor in self._inputs]
        self._results = [(tensor.name, tensor.role == "out") for tensor in self._outputs]
        fresh = ["Tensor" for tensor in self._outputs if tensor.role == "out"]
        parameters = ", ".join(_parameter(tensor, index) for index, tensor in enumerate(self._inputs))
        schema = f"({parameters}) -> " + ("Tensor" if len(fresh) == 1 else f"({', '.join(fresh)})")
        self.definition = torch.library.custom_op(
            name,
            self._launch,
            mutates_args=[f"inout_{tensor.name}" for tensor in self._inputs if tensor.role == "inout"],
            schema=schema,
        )
        self.definition.register_fake(self._trace)
        self.op = getattr(torch.ops.bwgen, name.removeprefix("bwgen::")).default
        self._is_function = len(fresh) == len(self._outputs)
        self._is_plain = self._is_function and not any(tensor.sparse for tensor in self._inputs)
        register_flop_formula(self.op.overloadpacket, get_raw=True)(self._count)
        if self._is_function:
            self.definition.register_autograd(
                self._gradients.backward, setup_context=self._gradients.keep_inputs
            )
            # torch.compile takes this one whole, and so need not trace the choice of what to save.
            torch.library.define(f"{name}_recorded", schema, tags=torch.Tag.pt2_compliant_tag)
            torch.library.impl(f"{name}_recorded", "CompositeImplicitAutograd", self._record)
            self._recorded = getattr(torch.ops.bwgen, f"{name.removeprefix('bwgen::')}_recorded").default
        _operators[name] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> Operator:
        """Like a function, it is its own copy: torch knows one operator by each name."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The backward pass is state, which is loaded last, since it may refer to the operator.
        backward, setup_context = self.definition._backward_fn, self.definition._setup_context_fn
        state = {"backward": backward, "setup_context": setup_context} if self._has_own_backward() else None
        return _defined, (self.op.name(), self.kernel), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.register_autograd(**state)

    def register_autograd(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        """As `torch.library.register_autograd`. It takes the place of the derived backward pass."""
        self.definition.register_autograd(backward, setup_context=setup_context)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_compiling = torch.compiler.is_compiling()
        is_flat = self._is_plain and not (kwargs or is_compiling) and len(args) == len(self._names)
        if is_flat and not torch._C._is_any_autocast_enabled():
            return self._made(args, False)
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
            elif cast and value.dtype != cast and value.dtype in CASTABLE.values() and _is_autocast(value):
                flat.append(value.to(cast))
            else:
                flat.append(value)
        made = self._made(flat, is_compiling)
        fresh = [made] if isinstance(made, torch.Tensor) else list(made or ())
        results = [fresh.pop(0) if is_fresh else given[name] for name, is_fresh in self._results]
        return results[0] if len(results) == 1 else tuple(results)

    def _made(self, flat: Sequence[Any], is_compiling: bool) -> Any:
        """Its `out` tensors."""
        if not needs_gradients(flat):
            return self.op(*flat) if is_traced(flat) else _returned(self._flat.launch(flat))
        if not self._is_function:
            return self.op(*flat)
        return self._recorded(*flat) if is_compiling else self._record(*flat)

    def _launch(self, *flat: Any) -> Any:
        return _returned(self._flat.launch(flat))

    def _trace(self, *flat: Any) -> Any:
        return _returned(self._flat.trace(flat))

    def _count(self, *flat: Any, out_val: Any) -> int:
        return self._flat.flops(flat)

    def _record(self, *flat: Any) -> Any:
        """A call of which some argument needs a gradient."""
        made = None if self._has_own_backward() else self._gradients.recorded(flat)
        return self.op(*flat) if made is None else _returned(made)

    def _has_own_backward(self) -> bool:
        return bool(self.definition._backward_fn not in (None, self._gradients.backward))


def _is_autocast(value: torch.Tensor) -> bool:
    return bool(not value.is_meta and torch.is_autocast_enabled(value.device.type))


def needs_gradients(values: Iterable[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if getattr(value, "requires_grad", False):
                return True
    return False


def _parameter(tensor: Tensor, index: int) -> str:
    name = f"{tensor.role}_{tensor.name}"
    if tensor.by_value:
        return f"{'float' if tensor.format.is_float else 'SymInt'} {name}"
    if tensor.sparse:
        return f"Tensor {name}, Tensor metadata_{tensor.name}, SymInt[] shape_{tensor.name}"
    return f"Tensor(a{index}!) {name}" if tensor.role == "inout" else f"Tensor {name}"


def _returned(results: Sequence[torch.Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


@cache
def kernel_of(text: str) -> Kernel:
    return build(text)


@cache
def _parts_of(text: str) -> tuple[FlatKernel, Gradients]:
    return FlatKernel(kernel_of(text)), Gradients(kernel_of(text))


records: list[list[str]] = []  # that `record_specs` has open


def run(
    text: str, inputs: list[torch.Tensor], casts: bool = False, fused: Collection[int] = ()
) -> Sequence[torch.Tensor]:
    """A spec's outputs, with their gradients. The options are those of `Gradients.recorded`."""
    if torch.compiler.is_compiling():  # a compiled graph must return its gradients, so none is fused
        return list(torch.ops.bwgen.run(text, inputs, casts))
    for record in records:
        record += [text] * (text not in record)
    return _run(text, inputs, casts, fused)


# Inductor pastes an operator's strings into its code as they are, where a line break or a quote would end a
# comment or a literal. So `run` decomposes into `launch`, which takes the spec in hexadecimal. A key into a
# table would not do: another process may load the graph from a cache or a file.
torch.library.define(
    "bwgen::run",
    "(str spec, Tensor[] inputs, bool casts=False) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)


def _run(
    spec: str, inputs: list[torch.Tensor], casts: bool = False, fused: Collection[int] = ()
) -> Sequence[torch.Tensor]:
    flat, gradients = _parts_of(spec)
    if needs_gradients(inputs) and (made := gradients.recorded(inputs, casts, fused)) is not None:
        return made
    inputs = flat.cast(inputs) if casts else inputs
    return (
        list(torch.ops.bwgen.launch(spec.encode().hex(), inputs))
        if is_traced(inputs)
        else flat.launch(inputs)
    )


torch.library.impl("bwgen::run", "CompositeImplicitAutograd", _run)


@torch.library.custom_op("bwgen::launch", mutates_args=(), schema="(str spec, Tensor[] inputs) -> Tensor[]")
def _launch(spec: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return _parts_of(bytes.fromhex(spec).decode())[0].launch(inputs)


@_launch.register_fake
def _trace_launch(spec: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    loaded = load(bytes.fromhex(spec).decode())
    return outputs_for(loaded, loaded.dims, inputs)


@register_flop_formula(torch.ops.bwgen.launch, get_raw=True)
def _count_launch(spec: str, inputs: list[torch.Tensor], out_val: Any) -> int:
    return _parts_of(bytes.fromhex(spec).decode())[0].flops(inputs)

"""An operator's backward pass, derived from its spec for the gradients that each call needs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from bwgen.autodiff import Gradient, without_schedules
from bwgen.errors import ArgumentError, Error, ScheduleError
from bwgen.jit import Kernel
from bwgen.runtime.notices import notice
from bwgen.signature import Tensor
from bwgen.torch.derived import Derived, Named, derived_like


class Gradients:
    """Of one operator."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._inputs = [tensor for tensor in kernel.spec.tensors if tensor.role == "in"]
        self._passes: dict[tuple[str, ...], _Passes] = {}

    def recorded(self, flat: Sequence[Any]) -> list[torch.Tensor] | None:
        """The outputs, in autograd's graph. None if they have no gradient, which only `backward` says."""
        try:
            passes = self._passes_for(flat)
        except Error:
            return None
        return list(_Recorded.apply(passes, *flat))

    def keep_inputs(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.set_materialize_grads(False)
        _save(ctx, inputs)

    def backward(self, ctx: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """For a call of the bare operator, which has saved nothing, so the forward pass runs again."""
        refuse_second_derivative()
        passes = self._passes_for(flat := _saved(ctx), ctx.needs_input_grad)
        values = passes.forward(flat)
        return passes.gradients(values, _shapes(values), seeds)

    def _passes_for(self, flat: Sequence[Any], needs: Sequence[bool] | None = None) -> _Passes:
        needs = needs or [isinstance(value, torch.Tensor) and value.requires_grad for value in flat]
        wrt = tuple(name for name, own in _by_name(self._inputs, needs).items() if own[0])
        if wrt not in self._passes:
            self._passes[wrt] = _Passes(self.kernel, wrt)
        return self._passes[wrt]


class _Passes:
    """The forward pass that saves what some gradients need, and their backward pass for any outputs."""

    def __init__(self, kernel: Kernel, wrt: tuple[str, ...]) -> None:
        self.kernel, self.wrt, spec = kernel, wrt, kernel.spec
        self.inputs = [tensor for tensor in spec.tensors if tensor.role == "in"]
        self.outputs = [tensor for tensor in spec.tensors if tensor.role == "out"]
        for tensor in (x for x in self.inputs if x.name in wrt and not _is_dense(x)):
            message = f"`{tensor.name}` is packed, blocked or sparse, so torch cannot take its gradient"
            raise ArgumentError(message, code="no-gradient", fix="detach it, or call `register_autograd`")
        self.of = tuple(tensor.name for tensor in self.outputs if _is_dense(tensor))
        self._gradient = Gradient(spec, wrt, self.of or None, kernel.dims)
        self._forward = self._scheduled(self._gradient.forward)
        self._backward = cache(
            lambda of: derived_like(self.kernel, self._gradient.backward(of), self._deterministic)
        )
        self.needed = {tensor.name for tensor in self._backward(self.of).flat.inputs}

    def forward(self, flat: Sequence[Any]) -> Named:
        """The inputs and all the outputs."""
        given = _by_name(self.inputs, flat)
        return given | {name: [value] for name, value in self._forward(given).items()}

    def gradients(self, kept: Named, shapes: Named, seeds: Sequence[Any]) -> tuple[Any, ...]:
        """One for each entry of the flat list. An output that has no gradient costs nothing."""
        pairs = zip(self.outputs, seeds, strict=True)
        given = {y.name: seed for y, seed in pairs if seed is not None and y.name in self.of}
        results = self._results(kept, shapes, given) if given else {}
        return tuple(
            results[f"grad_{x.name}"].view(shape) if results and x.name in self.wrt else None
            for x in self.inputs
            for shape in shapes[x.name]
        )

    def _results(self, kept: Named, shapes: Named, seeds: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        arguments = kept | {f"grad_{name}": [_as_operand(seed)] for name, seed in seeds.items()}
        backward = self._backward(tuple(seeds))
        if all(tensor.name in arguments for tensor in backward.flat.inputs):
            return backward(arguments)
        like = next(iter(seeds.values()))  # with fewer outputs, it would need what was not kept
        zeros = {
            y.name: like.new_zeros(shapes[y.name][0], dtype=getattr(torch, y.dtype_name))
            for y in self.outputs
            if y.name in self.of
        }
        return self._results(kept, shapes, zeros | seeds)

    @property
    def _deterministic(self) -> dict[str, object]:
        schedule = self.kernel.compiled.request.schedule
        return {key: value for key, value in schedule.items() if key == "deterministic"}

    def _scheduled(self, text: str) -> Derived:
        try:
            return derived_like(self.kernel, text, self.kernel.compiled.request.schedule)
        except ScheduleError as error:
            notice(f"`{self.kernel.spec.name}` saves for backward with the default schedule: {error.message}")
            return derived_like(self.kernel, without_schedules(text), self._deterministic)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *flat: Any) -> tuple[torch.Tensor, ...]:
        values = passes.forward(flat)
        outputs = {tensor.name: values[tensor.name][0] for tensor in passes.outputs}
        kept = {name: own for name, own in values.items() if name in passes.needed}
        ctx.passes, ctx.shapes = passes, _shapes(values)
        ctx.counts = {name: len(own) for name, own in kept.items()}
        _save(ctx, [value for own in kept.values() for value in own])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for name, y in outputs.items() if name not in passes.of))
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        values = iter(_saved(ctx))
        kept = {name: [next(values) for _ in range(count)] for name, count in ctx.counts.items()}
        return None, *ctx.passes.gradients(kept, ctx.shapes, seeds)


def refuse_second_derivative() -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        message = "bwgen's layers and operators have no second derivative"
        raise Error(message, code="double-backward", fix="drop `create_graph`")


def _is_dense(tensor: Tensor) -> bool:
    """Whether torch holds it as floating-point numbers of its own shape, which can be negative."""
    format = tensor.format
    return format.is_float and format.signed and format.bits >= 8 and not (tensor.blocked or tensor.sparse)


def _as_operand(seed: torch.Tensor) -> torch.Tensor:
    """TMA cannot load the gradient of a `sum`, which torch expands from one element."""
    if seed.element_size() < 2:
        return seed.bfloat16()
    strides = seed.stride()
    return seed.contiguous() if 0 in strides or 1 not in strides else seed


def _by_name(inputs: Sequence[Tensor], flat: Sequence[Any]) -> Named:
    rest = iter(flat)
    return {tensor.name: [next(rest) for _ in range(3 if tensor.sparse else 1)] for tensor in inputs}


def _shapes(values: Named) -> Named:
    return {name: [getattr(value, "shape", None) for value in own] for name, own in values.items()}


def _save(ctx: Any, values: Sequence[Any]) -> None:
    ctx.save_for_backward(*(value for value in values if isinstance(value, torch.Tensor)))
    ctx.others = [None if isinstance(value, torch.Tensor) else value for value in values]


def _saved(ctx: Any) -> list[Any]:
    tensors = iter(ctx.saved_tensors)
    return [next(tensors) if value is None else value for value in ctx.others]

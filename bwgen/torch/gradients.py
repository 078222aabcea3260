"""A kernel in autograd's graph, with a backward pass derived for the gradients that each call needs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bwgen.errors import Error
from bwgen.jit import Kernel
from bwgen.torch.passes import Passes

_is_transformed = torch._C._are_functorch_transforms_active


class Gradients:
    """Of one kernel."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._passes: dict[tuple[bool, ...], Passes] = {}

    def recorded(
        self, flat: Sequence[Any], casts: bool = False, fused: Collection[int] = ()
    ) -> Sequence[Tensor] | None:
        """The outputs, in autograd's graph. None if they have no gradient, which only `backward` says.

        If it `casts` arguments to their declared types, each gradient is still rounded only once, to its own
        tensor's type. The kernels add those of the `fused` arguments into their `grad`, where they can.
        """
        try:
            passes = self._passes_for(tuple([getattr(value, "requires_grad", False) for value in flat]))
        except Error:
            return None
        if _is_transformed():
            made = _Transformed.apply(passes, *(passes.flat.cast(flat) if casts else flat))
            return tuple(made[: len(passes.flat.outputs)])
        return _record(passes, casts, fused, *flat)  # type: ignore[no-any-return]

    def keep_inputs(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.set_materialize_grads(False)
        _save(ctx, inputs)

    def backward(self, ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        """For a call of the bare operator, which has saved nothing, so the forward pass runs again."""
        refuse_second_derivative()
        passes = self._passes_for(tuple(ctx.needs_input_grad))
        values = passes.forward(_saved(ctx))
        return tuple(passes.gradients(passes.kept(values), passes.shapes(values), seeds))

    def _passes_for(self, needs: tuple[bool, ...]) -> Passes:
        if needs not in self._passes:
            self._passes[needs] = Passes(self.kernel, needs)
        return self._passes[needs]


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, casts: bool, fused: Collection[int], *flat: Any) -> Any:
        values = passes.forward(passes.flat.cast(flat) if casts else flat)
        ctx.types = tuple([flat[at].dtype for at in passes.wrt]) if casts else ()
        ctx.weights = fused and [(at, flat[at]) for at in fused if at in passes.wrt and flat[at].is_leaf]
        _keep(ctx, passes, values)
        outputs = values[len(flat) :][: len(passes.flat.outputs)]
        if passes.constants:
            ctx.mark_non_differentiable(*(outputs[at] for at in passes.constants))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        sums = {at: grad for at, weight in ctx.weights if (grad := _grad_to_add_to(weight)) is not None}
        return None, None, None, *ctx.passes.gradients(_saved(ctx), ctx.shapes, seeds, ctx.types, sums)


# `Function.apply` is this, after some microseconds of Python that only `torch.func` needs.
_record = super(torch.autograd.Function, _Recorded).apply


class _Transformed(torch.autograd.Function):
    """The slower form that `torch.func` takes, in which only inputs and outputs can be saved."""

    @staticmethod
    def forward(passes: Passes, *flat: Any) -> Any:
        return tuple(passes.forward(flat)[len(flat) :])

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        passes, *flat = inputs
        _keep(ctx, passes, [*flat, *output])
        saved = output[len(passes.flat.outputs) :]
        ctx.mark_non_differentiable(*(output[at] for at in passes.constants), *saved)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        passes, kept = ctx.passes, _saved(ctx)

        def gradients(*values: Any) -> Any:
            own = values[len(kept) :][: len(passes.flat.outputs)]
            return tuple(passes.gradients([*values[: len(kept)]], ctx.shapes, own))

        return None, *last_derivative(gradients, *kept, *seeds)


def last_derivative(function: Callable[..., Any], *values: Any) -> Any:
    """A backward pass on plain tensors, which `torch.func` gives only to a forward one."""
    return _Last.apply(function, *values)


class _Last(torch.autograd.Function):
    @staticmethod
    def forward(function: Callable[..., Any], *values: Any) -> Any:
        return function(*values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        raise _second_derivative()


_second_derivative = partial(
    Error,
    "bwgen's layers and operators have no second derivative",
    code="double-backward",
    fix="drop `create_graph`",
)


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise _second_derivative()


def _grad_to_add_to(weight: Tensor) -> Tensor | None:
    """`weight.grad`, if autograd would do nothing with a gradient but add it there."""
    grad = weight.grad
    if type(grad) is not Tensor or grad.layout != torch.strided:
        return None
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return None
    try:
        node = torch.autograd.graph.get_gradient_edge(weight).node
        return grad if torch._C._will_engine_execute_node(node) else None
    except RuntimeError:  # torch.autograd.grad is asking for this gradient
        return None


def _keep(ctx: Any, passes: Passes, values: Sequence[Any]) -> None:
    ctx.passes, ctx.shapes = passes, passes.shapes(values)
    ctx.set_materialize_grads(False)
    if passes.keeps_numbers:
        _save(ctx, passes.kept(values))
    else:
        ctx.others = ()
        ctx.save_for_backward(*passes.kept(values))


def _save(ctx: Any, values: Sequence[Any]) -> None:
    ctx.others = [(at, value) for at, value in enumerate(values) if not isinstance(value, Tensor)]
    ctx.save_for_backward(*[value for value in values if isinstance(value, Tensor)])


def _saved(ctx: Any) -> list[Any]:
    values = list(ctx.saved_tensors)
    for at, value in ctx.others:
        values.insert(at, value)
    return values

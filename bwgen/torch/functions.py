"""`linear` and `mlp`, with their backward passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from bwgen.diagnostics import suggest
from bwgen.errors import ArgumentError, Error
from bwgen.torch import specs
from bwgen.torch.operators import kernel_of, run

Layer = Callable[[Tensor], Tensor]
_ORDINARY = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)  # tracing makes the last two


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    fuse_grad_accum: bool = False,
    return_preactivation: bool = False,
) -> Any:
    """`activation(input @ weight.T + bias)` in one kernel, which also keeps the pre-activation for backward.

    With `fuse_grad_accum`, the backward kernel adds into an existing `weight.grad`. With
    `return_preactivation`, the result is a pair: the output, and the pre-activation.
    """
    check_activation(activation, optional=not return_preactivation)
    if _is_subclassed(weight, bias):
        pre = torch.nn.functional.linear(input, weight, bias)
        y = pre if activation is None else _activate(activation, pre)
        return (y, pre) if return_preactivation else y
    rows, dtype = _rows(input), _autocast_type(input)
    if _is_recorded(input, weight, bias):
        results = _Linear.apply(rows, weight, bias, dtype, activation, fuse_grad_accum, return_preactivation)
    else:
        x, w = _cast(rows, dtype), _cast(weight, dtype)
        results = _project(x, [("weight", w, bias)], activation, return_preactivation)
    if return_preactivation:
        return _unflattened(results[0], input), _unflattened(results[1], input)
    return _unflattened(results[0], input)


def mlp(
    input: Tensor,
    up: Tensor,
    down: Tensor,
    gate: Tensor | None = None,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    activation: str = "gelu",
    fuse_grad_accum: bool = False,
) -> Tensor:
    """`down(activation(up(input)))`, or with a gate, `down(activation(gate(input)) * up(input))`."""
    check_activation(activation, optional=False)
    if gate is None and gate_bias is not None:
        raise ArgumentError("`gate_bias` was given without `gate`", code="argument-missing")
    parameters = (down, down_bias, up, up_bias, gate, gate_bias)
    if _is_subclassed(*parameters):

        def layer(weight: Tensor, bias: Tensor | None) -> Layer:
            return lambda x: linear(x, weight, bias, fuse_grad_accum=fuse_grad_accum)

        gating = None if gate is None else layer(gate, gate_bias)
        return unfused_mlp(input, layer(up, up_bias), layer(down, down_bias), gating, activation)
    options = (_autocast_type(input), activation, fuse_grad_accum, _is_recorded(input, *parameters))
    return _unflattened(_Mlp.apply(_rows(input), *parameters, *options), input)


def unfused_mlp(input: Tensor, up: Layer, down: Layer, gate: Layer | None, activation: str) -> Tensor:
    check_activation(activation, optional=False)
    if gate is None:
        return down(_activate(activation, up(input)))
    return down(_activate(activation, gate(input)) * up(input))


def check_activation(activation: str | None, optional: bool) -> None:
    if activation not in specs.ACTIVATIONS and not (optional and activation is None):
        fix = suggest(str(activation), specs.ACTIVATIONS)
        raise ArgumentError(f"there is no activation {activation!r}", code="activation", fix=fix)


def _is_subclassed(*parameters: Tensor | None) -> bool:
    """A sharded or quantized weight gives `torch.nn.functional.linear` a meaning of its own."""
    return any(each is not None and type(each) not in _ORDINARY for each in parameters)


def _activate(activation: str, x: Tensor) -> Any:
    if activation == "gelu_tanh":
        return torch.nn.functional.gelu(x, approximate="tanh")
    return getattr(torch.nn.functional, activation)(x)


class _Linear(torch.autograd.Function):
    """It casts for autocast itself, so that each gradient is rounded once, to its own tensor's type."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype | None,
        activation: str | None,
        fuse: bool,
        both: bool,
    ) -> tuple[Tensor, ...]:
        x, w = _cast(input, dtype), _cast(weight, dtype)
        y, *pre = _project(x, [("weight", w, bias)], activation, activation is not None)
        ctx.save_for_backward(x, w, *pre)
        ctx.types = _types(input, weight, bias)
        ctx.activation, ctx.accumulator = activation, _accumulator(weight, fuse)
        return (y, *pre) if both else (y,)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *dpre: Tensor) -> tuple[Tensor | None, ...]:
        x, w, *pre = ctx.saved_tensors
        wanted = _wanted(ctx)
        dy = _through(ctx.activation, dy, pre[0]) if pre else dy
        dy = (dy + dpre[0] if dpre else dy).contiguous()
        dx = run(specs.input_grad(dy.dtype, wanted[0], False), [dy, w])[0] if wanted[0] else None
        return dx, *_parameter_grads(dy, x, wanted[1], wanted[2], ctx.accumulator), None, None, None, None


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        down: Tensor,
        down_bias: Tensor | None,
        up: Tensor,
        up_bias: Tensor | None,
        gate: Tensor | None,
        gate_bias: Tensor | None,
        dtype: torch.dtype | None,
        activation: str,
        fuse: bool,
        keep: bool,
    ) -> Tensor:
        x, last = _cast(input, dtype), _cast(down, dtype)
        first = [("up", _cast(up, dtype), up_bias)]
        if gate is not None:
            first.insert(0, ("gate", _cast(gate, dtype), gate_bias))
        hidden, *pre = _project(x, first, activation, keep)
        ctx.save_for_backward(x, hidden, last, *[weight for _, weight, _ in first], *pre)
        ctx.types = _types(input, down, down_bias, up, up_bias, gate, gate_bias)
        ctx.activation, ctx.accumulators = (
            activation,
            [_accumulator(weight, fuse) for weight in (down, up, gate)],
        )
        return _project(hidden, [("down", last, down_bias)], None, False)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden, last, *saved = ctx.saved_tensors
        weights, pre = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        wanted, dy = _wanted(ctx), dy.contiguous()
        grads = [*_parameter_grads(dy, hidden, wanted[1], wanted[2], ctx.accumulators[0])]
        dx: list[Tensor] = []
        if wanted[0] or any(dtype is not None for dtype in wanted[3:]):
            dpre = run(specs.hidden_grad(dy.dtype, ctx.activation, len(pre) == 2), [dy, last, *pre])
            for index, (weight, d) in enumerate(zip(weights[::-1], dpre[::-1], strict=True)):  # up, then gate
                if wanted[0]:
                    dx = run(specs.input_grad(d.dtype, wanted[0], index > 0), [d, weight, *dx])
                types = wanted[3 + 2 * index], wanted[4 + 2 * index]
                grads += _parameter_grads(d, x, *types, ctx.accumulators[1 + index])
        return dx[0] if dx else None, *grads, *[None] * (10 - len(grads))


def _project(
    x: Tensor, projections: Sequence[tuple[str, Tensor, Tensor | None]], activation: str | None, keep: bool
) -> list[Tensor]:
    described = [(name, None if bias is None else bias.dtype) for name, _, bias in projections]
    parameters = [tensor for _, *pair in projections for tensor in pair if tensor is not None]
    return run(specs.forward(x.dtype, described, activation, keep), [x, *parameters])


def _through(activation: str, dy: Tensor, pre: Tensor) -> Any:
    """A lone layer has no product before its activation's derivative to fuse that into."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(dy, pre, 0)
    if activation == "silu":
        return torch.ops.aten.silu_backward(dy, pre)
    return torch.ops.aten.gelu_backward(dy, pre, approximate="tanh" if activation == "gelu_tanh" else "none")


def _parameter_grads(
    dy: Tensor, x: Tensor, weight: torch.dtype | None, bias: torch.dtype | None, accumulator: Any
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of a weight and a bias, in those types. One that went into `weight.grad` is None."""
    if weight is None:
        return None, dy.sum(0, dtype=bias) if bias else None
    if accumulator is not None and (grad := _grad_to_add_to(accumulator)) is not None:
        results = kernel_of(specs.weight_grad(dy.dtype, grad.dtype, bias, True))(dy, x, grad)
        return None, results[1] if bias else None
    results = run(specs.weight_grad(dy.dtype, weight, bias, False), [dy, x])
    return results[0], results[1] if bias else None


def _accumulator(weight: Tensor | None, fuse: bool) -> Tensor | None:
    """The weight, if its gradient may be added in place. A compiled graph must return its gradients."""
    if fuse and weight is not None and not torch.compiler.is_compiling() and weight.is_leaf:
        return weight
    return None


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


def _types(*tensors: Tensor | None) -> list[torch.dtype | None]:
    return [None if tensor is None else tensor.dtype for tensor in tensors]


def _wanted(ctx: Any) -> list[torch.dtype | None]:
    """For each tensor argument, the type of its gradient, or None if it needs none."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise Error(
            "bwgen's layers have no second derivative", code="double-backward", fix="drop `create_graph`"
        )
    return [dtype if ctx.needs_input_grad[index] else None for index, dtype in enumerate(ctx.types)]


def _is_recorded(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _autocast_type(input: Tensor) -> torch.dtype | None:
    device = "cuda" if input.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor if dtype is None or tensor.dtype == dtype else tensor.to(dtype)


def _rows(input: Tensor) -> Tensor:
    if input.ndim == 0:
        raise ArgumentError("`input` needs at least one axis", code="argument-shape")
    return input if input.ndim == 2 else input.reshape(math.prod(input.shape[:-1]), input.shape[-1])


def _unflattened(rows: Tensor, input: Tensor) -> Tensor:
    return rows if input.ndim == 2 else rows.view(*input.shape[:-1], rows.shape[-1])

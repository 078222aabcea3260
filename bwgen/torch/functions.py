"""`linear` and `mlp`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from bwgen.diagnostics import suggest
from bwgen.errors import ArgumentError
from bwgen.torch import specs
from bwgen.torch.operators import run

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
    if activation is not None or return_preactivation:
        check_activation(activation, optional=False)
    if _is_subclassed(weight, bias):
        pre = torch.nn.functional.linear(input, weight, bias)
        y = pre if activation is None else _activate(activation, pre)
        return (y, pre) if return_preactivation else y
    cast, inputs = _autocast_type(input), [input, weight] if bias is None else [input, weight, bias]
    projections = (("weight", None if bias is None else bias.dtype),)
    text = _text(specs.forward, cast or input.dtype, projections, activation, return_preactivation)
    results = _on_rows(text, inputs, cast is not None, (1,) if fuse_grad_accum else ())
    return (results[0], results[1]) if return_preactivation else results[0]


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
    if _is_subclassed(down, down_bias, up, up_bias, gate, gate_bias):

        def layer(weight: Tensor, bias: Tensor | None) -> Layer:
            return lambda x: linear(x, weight, bias, fuse_grad_accum=fuse_grad_accum)

        gating = None if gate is None else layer(gate, gate_bias)
        return unfused_mlp(input, layer(up, up_bias), layer(down, down_bias), gating, activation)
    cast, inputs, weights, projections = _autocast_type(input), [input], [], []
    for name, weight, bias in (("gate", gate, gate_bias), ("up", up, up_bias), ("down", down, down_bias)):
        if weight is not None:
            weights.append(len(inputs))
            inputs += [weight] if bias is None else [weight, bias]
            projections.append((name, None if bias is None else bias.dtype))
    text = _text(specs.mlp, cast or input.dtype, tuple(projections[:-1]), activation, projections[-1][1])
    return _on_rows(text, inputs, cast is not None, weights if fuse_grad_accum else ())[1]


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
    for each in parameters:  # noqa: SIM110  (a generator costs each call more)
        if each is not None and type(each) not in _ORDINARY:
            return True
    return False


def _activate(activation: str, x: Tensor) -> Any:
    if activation == "gelu_tanh":
        return torch.nn.functional.gelu(x, approximate="tanh")
    return getattr(torch.nn.functional, activation)(x)


def _text(write: Callable[..., str], *options: Any) -> str:
    return write(*options) if torch.compiler.is_compiling() else _written(write, options)


@cache
def _written(write: Callable[..., str], options: tuple[Any, ...]) -> str:
    return write(*options)


def _on_rows(text: str, inputs: list[Tensor], casts: bool, fused: Collection[int]) -> Sequence[Tensor]:
    """The kernel itself folds leading axes."""
    if inputs[0].ndim > 1:
        return run(text, inputs, casts, fused)
    if inputs[0].ndim == 0:
        raise ArgumentError("`input` needs at least one axis", code="argument-shape")
    return [y.squeeze(0) for y in run(text, [inputs[0].unsqueeze(0), *inputs[1:]], casts, fused)]


def _autocast_type(input: Tensor) -> torch.dtype | None:
    device = "cuda" if input.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

"""Modules to use in place of torch's own."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.nn.modules import module as every_module

from bwgen.torch.functions import check_activation, linear, mlp, unfused_mlp


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same parameters, and an activation in the same kernel."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        fuse_grad_accum: bool = False,
    ) -> None:
        check_activation(activation, optional=True)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation, self.fuse_grad_accum = activation, fuse_grad_accum

    def forward(self, input: torch.Tensor) -> Any:
        return linear(
            input, self.weight, self.bias, activation=self.activation, fuse_grad_accum=self.fuse_grad_accum
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


class MLP(torch.nn.Module):
    """`down(activation(up(x)))`, or if `gated`, `down(activation(gate(x)) * up(x))`.

    It fuses its layers while they are plain, and calls them if any is hooked, wrapped or replaced.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "gelu",
        gated: bool = False,
        fuse_grad_accum: bool = False,
    ) -> None:
        check_activation(activation, optional=False)
        super().__init__()
        out_features = in_features if out_features is None else out_features
        self.gate = Linear(in_features, hidden_features, bias, device, dtype) if gated else None
        self.up = Linear(in_features, hidden_features, bias, device, dtype)
        self.down = Linear(hidden_features, out_features, bias, device, dtype)
        self.activation, self.fuse_grad_accum = activation, fuse_grad_accum

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "fuse_grad_accum":  # layers that are called go by their own
            for layer in self.modules():
                if isinstance(layer, Linear):
                    layer.fuse_grad_accum = value

    def forward(self, input: torch.Tensor) -> Any:
        gate, up, down = self.gate, self.up, self.down
        if _has_hooks_on_every_module() or not (
            _is_plain(up) and _is_plain(down) and (gate is None or _is_plain(gate))
        ):
            return unfused_mlp(input, up, down, gate, self.activation)
        return mlp(
            input,
            up.weight,
            down.weight,
            None if gate is None else gate.weight,
            up_bias=up.bias,
            down_bias=down.bias,
            gate_bias=None if gate is None else gate.bias,
            activation=self.activation,
            fuse_grad_accum=self.fuse_grad_accum,
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


def _is_plain(layer: torch.nn.Module) -> bool:
    """Whether a call would do nothing but apply its weight and bias.

    Parametrizations and `fully_shard` change a layer's class, and pruning gives it a hook.
    """
    return (
        (type(layer) is torch.nn.Linear or (type(layer) is Linear and layer.activation is None))
        and "forward" not in layer.__dict__
        and not (layer._forward_pre_hooks or layer._forward_hooks)
        and not (layer._backward_pre_hooks or layer._backward_hooks)
    )


def _has_hooks_on_every_module() -> bool:
    return bool(
        every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    )


def _warn_of_adapter_after_activation(parent: torch.nn.Module, name: str, layer: Any) -> None:
    """PEFT takes a `torch.nn.Linear` to be linear: it adds to its output, and later merges into its weight.

    A layer is not told that it is being wrapped, so this sees every module that gains a child.
    """
    if (
        name == "base_layer"
        and isinstance(layer, Linear)
        and layer.activation is not None
        and hasattr(parent, "adapter_layer_names")  # every wrapper of PEFT's
        and not hasattr(parent, "parameter_name")  # the one that adapts the weight itself
    ):
        warnings.warn(
            f"an adapter on a `Linear` with activation={layer.activation!r} is added after the activation, "
            "so merging it would change the model; apply the activation in a module of its own, or name the "
            "weight in `target_parameters`",
            stacklevel=3,
        )


every_module.register_module_module_registration_hook(_warn_of_adapter_after_activation)

"""Modules to use in place of torch's own."""

from __future__ import annotations

from typing import Any

import torch

from bwgen.torch.functions import check_activation, linear, mlp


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

    Its layers hold the parameters and are never called, so hooks and sharding belong on the MLP as a whole.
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

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return mlp(
            input,
            self.up.weight,
            self.down.weight,
            None if self.gate is None else self.gate.weight,
            up_bias=self.up.bias,
            down_bias=self.down.bias,
            gate_bias=None if self.gate is None else self.gate.bias,
            activation=self.activation,
            fuse_grad_accum=self.fuse_grad_accum,
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation}"

"""The kernels of a layer, as text. Each takes the types of its tensors, and None for one that is absent.

torch.compile traces these functions to constants, so they use nothing but strings and lists.
"""

from __future__ import annotations

import torch

from bwgen.errors import ArgumentError

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}

_FORWARD_SUM = "sum(k, x[m, k] * {}[n, k])"
_BACKWARD_SUM = "sum(k, dy[m, k] * weight[k, n])"


def _kernel(name: str, lines: list[str]) -> str:
    return "kernel " + name + " {\n  " + "\n  ".join(["dim M = 256, N = 256, K = 256", *lines]) + "\n}\n"


def _declare(role: str, name: str, dtype: torch.dtype | None, shape: str) -> list[str]:
    if dtype is None:
        return []
    if dtype not in _TYPES:
        message = f"`{name}` holds {dtype}, and a layer takes bfloat16, float16 or float32"
        raise ArgumentError(message, code="argument-type")
    return [f"{role} {name}: {_TYPES[dtype]}[{shape}]"]


def forward(
    dtype: torch.dtype, projections: list[tuple[str, torch.dtype | None]], activation: str | None, keep: bool
) -> str:
    """y is the activation of the first projection of x, times the second if there is one.

    A projection is its weight's name and its bias's type. With `keep`, the projections are stored too.
    """
    lines = _declare("in", "x", dtype, "M, K")
    for name, bias in projections:
        lines += _declare("in", name, dtype, "N, K") + _declare("in", f"{name}_bias", bias, "N")
    lines += _declare("out", "y", dtype, "M, N")
    factors = []
    for name, bias in projections:
        lines.append(
            f"let {name}_sum[m, n] = {_FORWARD_SUM.format(name)}" + (f" + {name}_bias[n]" if bias else "")
        )
        if keep:
            lines += [*_declare("out", f"{name}_pre", dtype, "M, N"), f"{name}_pre[m, n] = {name}_sum[m, n]"]
        factors.append(f"{name}_sum[m, n]")
    if activation:
        factors[0] = f"{activation}({factors[0]})"
    return _kernel("linear", [*lines, "y[m, n] = " + " * ".join(factors)])


def input_grad(dtype: torch.dtype, result: torch.dtype, adds: bool) -> str:
    """If it `adds`, it also takes what another projection of the same x passed back."""
    lines = _declare("in", "dy", dtype, "M, K") + _declare("in", "weight", dtype, "K, N")
    lines += _declare("in", "earlier", result if adds else None, "M, N") + _declare(
        "out", "dx", result, "M, N"
    )
    return _kernel(
        "input_grad", [*lines, f"dx[m, n] = {_BACKWARD_SUM}" + (" + earlier[m, n]" if adds else "")]
    )


def hidden_grad(dtype: torch.dtype, activation: str, gated: bool) -> str:
    """The gradients of an MLP's first projections, from the product that passes dy back through its last."""
    lines = _declare("in", "dy", dtype, "M, K") + _declare("in", "weight", dtype, "K, N")
    lines += _declare("in", "pre", dtype, "M, N") + _declare("in", "up", dtype if gated else None, "M, N")
    lines += _declare("out", "dpre", dtype, "M, N") + _declare("out", "dup", dtype if gated else None, "M, N")
    lines.append(f"let dh[m, n] = {_BACKWARD_SUM}")
    lines.append(f"dpre[m, n] = dh[m, n] * {activation}_grad(pre[m, n])" + (" * up[m, n]" if gated else ""))
    if gated:
        lines.append(f"dup[m, n] = dh[m, n] * {activation}(pre[m, n])")
    return _kernel("hidden_grad", lines)


def weight_grad(dtype: torch.dtype, weight: torch.dtype, bias: torch.dtype | None, accumulates: bool) -> str:
    """The bias's gradient is summed from the same loads of dy."""
    lines = _declare("in", "dy", dtype, "K, M") + _declare("in", "x", dtype, "K, N")
    lines += _declare("inout" if accumulates else "out", "dw", weight, "M, N") + _declare(
        "out", "db", bias, "M"
    )
    lines.append("dw[m, n] = sum(k, dy[k, m] * x[k, n])" + (" + dw[m, n]" if accumulates else ""))
    if bias:
        lines.append("db[m] = sum(k, dy[k, m])")
    return _kernel("weight_grad", lines)

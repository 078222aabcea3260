"""The specs of the layers, as text. Each takes the types of its tensors, and None for one that is absent.

torch.compile traces these functions to constants, so they use nothing but strings and lists.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from bwgen.compat.gradient_specs import hidden_grad, input_grad, weight_grad  # noqa: F401
from bwgen.errors import ArgumentError

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}

Projection = tuple[str, torch.dtype | None]  # a weight's name, and its bias's type


def _kernel(name: str, dims: str, lines: list[str]) -> str:
    sizes = ", ".join([f"{dim} = 256" for dim in dims])
    return "kernel " + name + " {\n  " + "\n  ".join([f"dim {sizes}", *lines]) + "\n}\n"


def declare(role: str, name: str, dtype: torch.dtype | None, shape: str) -> list[str]:
    """Nothing, for a tensor that is absent."""
    if dtype is None:
        return []
    if dtype not in TYPES:
        message = f"`{name}` holds {dtype}, and a layer takes bfloat16, float16 or float32"
        raise ArgumentError(message, code="argument-type")
    return [f"{role} {name}: {TYPES[dtype]}[{shape}]"]


def forward(dtype: torch.dtype, projections: Sequence[Projection], activation: str | None, keep: bool) -> str:
    """y is the activation of the first projection of x, times the second if there is one.

    With `keep`, the projections are outputs too.
    """
    return _kernel("linear", "MNK", _projected("y", dtype, projections, activation, keep))


def mlp(
    dtype: torch.dtype, projections: Sequence[Projection], activation: str, bias: torch.dtype | None
) -> str:
    """The hidden layer is an output, so that the backward pass reads it and need not store it again."""
    lines = _projected("hidden", dtype, projections, activation, False)
    lines += declare("in", "down", dtype, "D, N") + declare("in", "down_bias", bias, "D")
    lines += declare("out", "y", dtype, "M, D")
    lines.append("y[m, d] = sum(n, hidden[m, n] * down[d, n])" + (" + down_bias[d]" if bias else ""))
    return _kernel("mlp", "MNKD", lines)


def queries_keys_values(dtype: torch.dtype, *biases: torch.dtype | None) -> str:
    lines = declare("in", "x", dtype, "M, K")
    for name, width, bias in zip("qkv", "NGG", biases, strict=True):
        lines += declare("in", f"{name}_weight", dtype, f"{width}, K")
        lines += declare("in", f"{name}_bias", bias, width) + declare("out", name, dtype, f"M, {width}")
        lines.append(
            f"{name}[m, n] = sum(c, x[m, c] * {name}_weight[n, c])" + (f" + {name}_bias[n]" if bias else "")
        )
    return _kernel("qkv", "MNGK", lines)


def cross_entropy(dtype: torch.dtype, ignored: int, cap: float | None, keep: bool) -> str:
    """With `keep`, the logits and their logsumexp are outputs too."""
    lines = declare("in", "x", dtype, "M, K") + declare("in", "w", dtype, "V, K")
    lines += ["in label: i32[M]", "out loss: f32[M]"]
    logit, lse = "sum(k, x[m, k] * w[v, k])", "logsumexp(v, logit[m, v])"
    logit = logit if cap is None else f"{cap!r} * tanh({logit} / {cap!r})"
    if keep:
        lines += [*declare("out", "logit", dtype, "M, V"), "out lse: f32[M]"]
    lines += [f"{'' if keep else 'let '}{each}" for each in (f"logit[m, v] = {logit}", f"lse[m] = {lse}")]
    lines.append("let own[m] = where(0 <= label[m] and label[m] < V, logit[m, label[m]], inf - inf)")
    return _kernel(
        "cross_entropy", "MVK", [*lines, f"loss[m] = where(label[m] != {ignored}, lse[m] - own[m], 0)"]
    )


def logit_gradient(dtype: torch.dtype, ignored: int, cap: float | None) -> str:
    """Of the sum of the losses, in the logits' own place."""
    lines = ["in label: i32[M]", "in lse: f32[M]", *declare("inout", "logit", dtype, "M, V")]
    slope = "" if cap is None else f" * (1 - (logit[m, v] / {cap!r}) ** 2)"
    lines.append("let error[m, v] = exp(logit[m, v] - lse[m]) - where(label[m] == v, 1.0, 0)")
    return _kernel(
        "logit_gradient", "MV", [*lines, f"logit[m, v] = where(label[m] != {ignored}, error[m, v]{slope}, 0)"]
    )


def product(dtype: torch.dtype, result: torch.dtype, adds: bool) -> str:
    lines = declare("in", "a", dtype, "M, K") + declare("in", "b", dtype, "K, N")
    lines += declare("inout" if adds else "out", "d", result, "M, N")
    return _kernel("product", "MNK", [*lines, "d[m, n] = sum(k, a[m, k] * b[k, n])" + " + d[m, n]" * adds])


def scaled(dtype: torch.dtype, result: torch.dtype) -> str:
    """0 stays 0: the mean of no losses has an infinite factor."""
    lines = [*declare("in", "x", dtype, "M, N"), "in factor: f32[]", *declare("out", "y", result, "M, N")]
    return _kernel("scaled", "MN", [*lines, "y[m, n] = where(x[m, n] == 0, 0, x[m, n] * factor[])"])


def _projected(
    result: str, dtype: torch.dtype, projections: Sequence[Projection], activation: str | None, keep: bool
) -> list[str]:
    lines = declare("in", "x", dtype, "M, K")
    for name, bias in projections:
        lines += declare("in", name, dtype, "N, K") + declare("in", f"{name}_bias", bias, "N")
    lines += declare("out", result, dtype, "M, N")
    factors = []
    for name, bias in projections:
        lines.append(
            f"let {name}_sum[m, n] = sum(k, x[m, k] * {name}[n, k])" + (f" + {name}_bias[n]" if bias else "")
        )
        if keep:
            lines += [*declare("out", f"{name}_pre", dtype, "M, N"), f"{name}_pre[m, n] = {name}_sum[m, n]"]
        factors.append(f"{name}_sum[m, n]")
    if activation:
        factors[0] = f"{activation}({factors[0]})"
    return [*lines, f"{result}[m, n] = " + " * ".join(factors)]

"""`moe`: a layer of experts, with its routing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bwgen.torch.applying import apply, kernel, product_type, require
from bwgen.torch.specs import TYPES, declare

_DIMS = ["dim T = 1024, M = 4096, K = 1024, I = 512, E = 16"]
_ROUTES = ["in  token: i32[M]", "in  weight: f32[M]", "in  ends: i32[E]"]
_FEW_CHOICES = 1024  # that are each compared with all the others sooner than torch starts its sort's kernels
_EXPERT = "group(m, ends)"


def moe(input: Tensor, expert_ids: Tensor, expert_weights: Tensor, up: Tensor, down: Tensor) -> Any:
    """Each token's weighted sum of its experts' SwiGLU MLPs. The gate's rows come first in `up`."""
    require(input.ndim == 2, "`input` is [tokens, features]")
    require(up.ndim == down.ndim == 3, "`up` and `down` have a matrix for each expert")
    routed = routes(input, expert_ids, expert_weights, up.shape[0])
    return apply(moe_spec, (product_type(input), "silu"), input, *routed, up, down)


def routes(input: Tensor, ids: Tensor, weights: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each choice's token and weight, in the order of the experts, and where each expert's run ends."""
    fits = ids.ndim == 2 and ids.shape == weights.shape and ids.shape[0] == input.shape[0]
    require(fits, "`expert_ids` and `expert_weights` are both [tokens, experts of a token]")
    require(not ids.is_floating_point(), "`expert_ids` must hold integers", "argument-type")
    if 0 < ids.numel() <= _FEW_CHOICES and ids.dtype in (torch.int32, torch.int64) and weights.dtype in TYPES:
        options = weights.dtype, ids.shape[1], experts
        return apply(routes_spec, options, ids.flatten(), weights.flatten())  # type: ignore[no-any-return]
    # A choice of no expert sorts last, past every run. Narrow keys take fewer passes of a radix sort.
    keys = ids.flatten().long().clamp(-1, experts) % (experts + 1)
    keys, order = keys.to(torch.int16 if experts < 2**15 else torch.int32).sort(stable=True)
    every = torch.arange(experts, dtype=keys.dtype, device=keys.device)
    ends = torch.searchsorted(keys, every, right=True, out_int32=True)
    chosen = torch.where(keys < experts, weights.flatten().float().gather(0, order), 0.0)
    return (order // max(ids.shape[1], 1)).int(), chosen, ends


def routes_spec(dtype: torch.dtype, choices: int, experts: int) -> str:
    tensors = ["in  expert: i32[M]", *declare("in ", "share", dtype, "M")]
    tensors += ["out token: i32[M]", "out weight: f32[M]", f"out ends: i32[{experts}]"]
    equations = [
        f"let key[m] = where(0 <= expert[m] and expert[m] < {experts}, expert[m], {experts})",
        "let place[m] = sum(j, key[j] < key[m] or (key[j] == key[m] and j < m))",
        "let choice[p] = argmax(m, place[m] == p)",
        f"token[p] = choice[p] // {choices}",
        f"weight[p] = where(key[choice[p]] < {experts}, share[choice[p]], 0)",
        "ends[e] = sum(m, key[m] <= e)",
    ]
    return kernel("routes", ["dim M = 64"], tensors, equations)


def moe_spec(dtype: torch.dtype, activation: str) -> str:
    tensors = [
        *declare("in ", "x", dtype, "T, K"),
        *_ROUTES,
        *declare("in ", "up", dtype, "E, 2 * I, K"),
        *declare("in ", "down", dtype, "E, K, I"),
        *declare("out", "y", dtype, "T, K"),
    ]
    equations = [
        f"let pre[m, j] = sum(k, x[token[m], k] * up[{_EXPERT}, j, k])",
        f"let h[m, i] = {activation}(pre[m, i]) * pre[m, I + i]",
        f"y[token[m], n] += weight[m] * sum(i, h[m, i] * down[{_EXPERT}, n, i])",
    ]
    return kernel("moe", _DIMS, tensors, equations)


def clamped_moe_spec(dtype: torch.dtype, bias: torch.dtype, alpha: float, limit: float) -> str:
    """GPT-OSS's experts: transposed weights with biases, and gates in the even columns."""
    tensors = [
        *declare("in ", "x", dtype, "T, K"),
        *_ROUTES,
        *declare("in ", "up", dtype, "E, K, 2 * I"),
        *declare("in ", "up_bias", bias, "E, 2 * I"),
        *declare("in ", "down", dtype, "E, I, K"),
        *declare("in ", "down_bias", bias, "E, K"),
        *declare("out", "y", dtype, "T, K"),
    ]
    equations = [
        f"let pre[m, j] = sum(k, x[token[m], k] * up[{_EXPERT}, k, j]) + up_bias[{_EXPERT}, j]",
        f"let gate[m, i] = minimum(pre[m, 2 * i], {limit})",
        f"let linear[m, i] = clamp(pre[m, 2 * i + 1], -{limit}, {limit})",
        f"let h[m, i] = gate[m, i] * sigmoid({alpha} * gate[m, i]) * (linear[m, i] + 1)",
        f"y[token[m], n] += weight[m] * (sum(i, h[m, i] * down[{_EXPERT}, i, n]) + down_bias[{_EXPERT}, n])",
    ]
    return kernel("clamped_moe", _DIMS, tensors, equations)

"""What a patched module runs. Each asks at every call, since hooks, adapters and types come and go."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import activations

from bwgen.torch import experts, norms, specs
from bwgen.torch.applying import HALVES, apply, product_type, type_of
from bwgen.torch.functions import _is_subclassed, linear, mlp
from bwgen.torch.modules import _has_hooks_on_every_module, _is_plain
from bwgen.torch.patching import attention  # noqa: F401  (registers itself, also where a pickle is loaded)
from bwgen.torch.patching.loss import with_fused_loss
from bwgen.torch.patching.view import View

JOBS = {
    "Model": "attention",
    "Attention": "products and rotary embedding",
    "RMSNorm": "norm",
    "MLP": "products",
    "Experts": "products",
    "ForCausalLM": "loss",
}
_FLOATS = (*HALVES, torch.float32)
_ACTIVATIONS = {
    activations.SiLUActivation: "silu",
    torch.nn.SiLU: "silu",
    activations.GELUTanh: "gelu_tanh",
    activations.GELUActivation: "gelu",
    torch.nn.ReLU: "relu",
}


def forward_for(family: str, part: str) -> Callable[..., Any] | None:
    """Pickles of patched models name these functions."""
    own: dict[str, Callable[..., Any] | None] = {}
    if family == "gpt_oss":
        own = {"RMSNorm": norm_in_own_type, "MLP": None, "Experts": clamped_experts}
    elif family.startswith("gemma"):
        own = {"RMSNorm": norm_plus_one}
    usual: dict[str, Callable[..., Any] | None]
    usual = {"Attention": self_attention, "RMSNorm": norm, "MLP": gated_mlp, "Experts": gated_experts}
    usual["ForCausalLM"] = with_fused_loss
    return (usual | own).get(part)


def norm(module: Any, hidden_states: Tensor) -> Any:
    result = torch.promote_types(hidden_states.dtype, module.weight.dtype)
    return _normed(module, hidden_states, result, module.variance_epsilon, False)


def norm_in_own_type(module: Any, hidden_states: Tensor) -> Any:
    return _normed(module, hidden_states, hidden_states.dtype, module.variance_epsilon, False)


def norm_plus_one(module: Any, x: Tensor) -> Any:
    return _normed(module, x, x.dtype, module.eps, True)


def _normed(module: Any, x: Tensor, result: torch.dtype, eps: float, plus_one: bool) -> Any:
    weight = module.weight
    if _is_left_to_torch(x, weight) or x.ndim < 2:
        return type(module).forward(module, x)
    options = (x.dtype, weight.dtype, result, eps, plus_one)
    if x.ndim == 4 and x.stride(1) < x.stride(2):  # heads and tokens, transposed
        return apply(norms.rms_norm_spec, options, x.transpose(1, 2), weight).transpose(1, 2)
    return apply(norms.rms_norm_spec, options, x, weight)


def _is_left_to_torch(x: Tensor, other: Tensor) -> bool:
    """torch.compile fuses such work with the additions and copies round it, which a kernel would prevent."""
    is_foreign = x.dtype not in _FLOATS or other.dtype not in _FLOATS or _is_subclassed(x, other)
    return is_foreign or torch.compiler.is_compiling()


def self_attention(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    stock = type(module).forward
    forward = stock if torch.compiler.is_compiling() else _with_own_rotary(stock)
    return forward(_Projected(module, hidden_states), hidden_states, *args, **kwargs)


class _Projected(View):
    """An attention module whose queries, keys and values come from one call, as does their gradient."""

    def __init__(self, module: Any, x: Tensor) -> None:
        super().__init__(module)
        if product_type(x) not in HALVES or _has_hooks_on_every_module():
            return
        q, k, v, o = module.q_proj, module.k_proj, module.v_proj, module.o_proj
        if _is_plain(o):
            self.o_proj = lambda attended: linear(attended, o.weight, o.bias)
        if _is_plain(q) and _is_plain(k) and _is_plain(v):
            tensors = q.weight, q.bias, k.weight, k.bias, v.weight, v.bias
            if not _is_subclassed(x, *tensors):
                options = product_type(x), type_of(q.bias), type_of(k.bias), type_of(v.bias)
                queries, keys, values = apply(specs.queries_keys_values, options, x, *tensors)
                self.q_proj, self.k_proj, self.v_proj = lambda _: queries, lambda _: keys, lambda _: values


@cache
def _with_own_rotary(stock: Any) -> Any:
    """The same code with one global name bound anew, so that models that are not patched see no change."""
    theirs = stock.__globals__["apply_rotary_pos_emb"]

    def turn(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        if _is_left_to_torch(q, cos) or q.dtype != k.dtype:
            return theirs(q, k, cos, sin)
        is_shared = cos.shape[0] == 1
        options = (q.dtype, cos.dtype, q.shape[-1], cos.shape[-1], is_shared)
        q, k = apply(norms.rotary_spec, options, q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        return q.transpose(1, 2), k.transpose(1, 2)

    names = stock.__globals__ | {"apply_rotary_pos_emb": turn}
    return FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, stock.__closure__)


def gated_mlp(module: Any, x: Tensor) -> Any:
    gate, up, down, activation = module.gate_proj, module.up_proj, module.down_proj, _activation(module)
    if not (
        activation and product_type(x) in HALVES and _is_plain(gate) and _is_plain(up) and _is_plain(down)
    ):
        return type(module).forward(module, x)
    biases = {"gate_bias": gate.bias, "up_bias": up.bias, "down_bias": down.bias}
    return mlp(x, up.weight, down.weight, gate.weight, activation=activation, **biases)


def _activation(module: Any) -> str | None:
    """None if it is unknown, or if a hook must see it called."""
    own = module.act_fn
    hooks = own._forward_hooks or own._forward_pre_hooks or own._backward_hooks or own._backward_pre_hooks
    return None if hooks or _has_hooks_on_every_module() else _ACTIVATIONS.get(type(own))


def gated_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    x, up, down, activation = hidden_states, module.gate_up_proj, module.down_proj, _activation(module)
    if not activation or product_type(x) not in HALVES or _is_subclassed(x, up, down):
        return type(module).forward(module, x, top_k_index, top_k_weights)
    routes = experts.routes(x, top_k_index, top_k_weights, up.shape[0])
    return apply(experts.moe_spec, (product_type(x), activation), x, *routes, up, down).to(x.dtype)


def clamped_experts(
    module: Any, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor
) -> Any:
    x = hidden_states
    weights = module.gate_up_proj, module.gate_up_proj_bias, module.down_proj, module.down_proj_bias
    if product_type(x) not in HALVES or _is_subclassed(x, *weights):
        return type(module).forward(module, x, router_indices, routing_weights)
    routes = experts.routes(x, router_indices, routing_weights, weights[0].shape[0])
    options = (product_type(x), weights[1].dtype, module.alpha, module.limit)
    return apply(experts.clamped_moe_spec, options, x, *routes, *weights).to(x.dtype)

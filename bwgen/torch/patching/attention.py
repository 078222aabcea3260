"""bwgen as one of transformers' implementations of attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss

from bwgen.torch import attention_specs
from bwgen.torch.applying import HALVES, apply, product_type, type_of
from bwgen.torch.attention import seed_for, without_broadcast_axes
from bwgen.torch.patching.masks import Mask, mask_for

NAME = "bwgen"


def select(model: Any) -> bool:
    """Whether that changed anything. FlashAttention stays, as it finds packed sequences its own way."""
    if model.config._attn_implementation not in ("eager", "sdpa") or model.config.sub_configs:
        return False
    model.set_attn_implementation(NAME)
    return True


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """It takes [batch, heads, tokens, size], and gives [batch, tokens, heads, size]."""
    mask = attention_mask
    if not isinstance(mask, Mask):
        mask = Mask(module.is_causal) if mask is None else Mask(False, stored=mask[..., : key.shape[2]])
    dtype, wants_weights = product_type(query), options.get("output_attentions", False)
    if dtype not in HALVES or wants_weights:
        stock = modeling_gemma2 if s_aux is None else modeling_gpt_oss  # theirs know a cap, and sinks
        is_plain = softcap is None and s_aux is None and not wants_weights
        forward = sdpa_attention_forward if is_plain else stock.eager_attention_forward
        added = mask.written_out(query, key)
        return forward(module, query, key, value, added, dropout=dropout, scaling=scaling, softcap=softcap)  # type: ignore[no-any-return]
    stored, axes = (None, "") if mask.stored is None else without_broadcast_axes(mask.stored)
    causal = None if not mask.is_causal else "last" if mask.offset is None else "given"
    sees = (causal, type_of(stored), axes, mask.first is not None)
    described = (dtype, False, *sees, dropout, scaling, mask.window, softcap, type_of(s_aux))
    operands = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    others = stored, mask.offset, mask.first, seed_for(query, dropout), s_aux
    return apply(attention_specs.batched, described, *operands, *others), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, mask_for)

"""What attention is timed against: cuDNN's, through torch."""

from __future__ import annotations

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

BACKEND = SDPBackend.CUDNN_ATTENTION


def cudnn_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False) -> torch.Tensor:
    """Of [batch, heads, length, size]. It raises where cuDNN has no kernel, and never runs another's."""
    with sdpa_kernel(BACKEND):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )

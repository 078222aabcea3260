"""Attention over a batch, over packed sequences and over a cache in pages."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bwgen.torch import attention_specs
from bwgen.torch.applying import HALVES, apply, product_type, require, type_of


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """As torch's function of this name, to which it leaves float32, float64 and nested tensors."""
    dtype = product_type(query)
    if dtype not in HALVES or query.is_nested:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    require(0 <= dropout_p <= 1, "`dropout_p` must be from 0 to 1", "argument-value")
    require(min(query.ndim, key.ndim, value.ndim) >= 2, "`query`, `key` and `value` need two axes or more")
    q, k, v, leading = _as_batch(query, key, value, enable_gqa)
    mask, axes = _varying(attn_mask, leading, q.shape[2], k.shape[2])
    options = (dtype, True, "first" if is_causal else None, type_of(mask), axes, False, dropout_p, scale)
    o = apply(attention_specs.batched, (*options, None, None, None), q, k, v, mask, seed_for(q, dropout_p))
    return o if len(leading) == 2 else o.view(*leading, *o.shape[2:])


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_ends: Tensor,
    key_ends: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Any:
    """Sequences lie end to end in [tokens, heads, size]. Each one's last query lines up with its last key."""
    require(query.ndim == key.ndim == value.ndim == 3, "`query`, `key` and `value` are [tokens, heads, size]")
    require(is_causal or window is None, "a `window` needs `is_causal`", "argument-value")
    options = (_checked(query, key, window, softcap), is_causal, scale, window, softcap, type_of(sinks))
    key_ends = query_ends if key_ends is None else key_ends
    return apply(attention_specs.packed, options, query, key, value, query_ends, key_ends, sinks)


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Any:
    """The last tokens of each sequence attend causally to its pages, which hold their own keys too."""
    require(query.ndim == 4, "`query` is [batch, tokens, heads, size]")
    require(key.ndim == value.ndim == 4, "`key` and `value` are [pages, tokens, heads, size]")
    options = (_checked(query, key, window, softcap), key.shape[1], scale, window, softcap, type_of(sinks))
    return apply(attention_specs.paged, options, query, key, value, table, lengths, sinks)


def seed_for(like: Tensor, dropout: float) -> Tensor | None:
    """torch draws it on the device, so that a checkpoint draws it again, and each replay of a graph anew."""
    return torch.randint(2**31 - 1, (), dtype=torch.int32, device=like.device) if dropout > 0 else None


def _checked(query: Tensor, key: Tensor, window: int | None, softcap: float | None) -> torch.dtype:
    dtype = product_type(query)
    require(dtype in HALVES, "`query` must be bfloat16 or float16", "argument-type")
    require(window is None or window > 0, "`window` must be at least 1", "argument-value")
    require(softcap is None or softcap > 0, "`softcap` must be above 0", "argument-value")
    _require_groups(query.shape[-2], key.shape[-2])
    return dtype


def _require_groups(heads: int, shared: int) -> None:
    require(shared > 0 and heads % shared == 0, "the heads of `key` and `value` must divide those of `query`")


def _as_batch(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """Each as [batch, heads, tokens, size], and the leading axes that they broadcast to."""
    if q.ndim == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2]:
        return q, k, v, [*q.shape[:2]]
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = [x[(None,) * (max(rank, 4) - x.ndim)] for x in (q, k, v)]
    counts = [x.shape[-3] for x in (q, k, v)]
    heads = counts[0] if enable_gqa else max(counts)
    for count in counts:
        require(enable_gqa or count in (1, heads), "the numbers of heads differ, which needs `enable_gqa`")
        _require_groups(heads, count)
    shared = counts[1] if counts[1] == counts[2] else heads
    batch = torch.broadcast_shapes(*[x.shape[:-3] for x in (q, k, v)])

    def spread(x: Tensor, count: int) -> Tensor:
        x = x if x.shape[-3] == count else x.repeat_interleave(count // x.shape[-3], -3)
        return x.expand(*batch, -1, -1, -1).flatten(0, -4)

    leading = [*batch, heads]
    return spread(q, heads), spread(k, shared), spread(v, shared), leading[len(leading) + 2 - rank :]


def _varying(mask: Tensor | None, leading: list[int], queries: int, keys: int) -> tuple[Tensor | None, str]:
    """The mask without the axes that it is broadcast along, and the indices of the others."""
    if mask is None:
        return None, ""
    whole = [*leading, queries, keys]
    fits = all(own in (1, size) for own, size in zip(mask.shape[::-1], whole[::-1], strict=False))
    require(fits and mask.ndim <= len(whole), "`attn_mask` does not broadcast to the scores")
    mask = mask[(None,) * (max(len(whole), 4) - mask.ndim)]
    if mask.ndim > 4:
        is_shared = all(size == 1 for size in mask.shape[:-3])
        mask = (mask if is_shared else mask.expand(*leading[:-1], -1, -1, -1)).flatten(0, -4)
    return without_broadcast_axes(mask)


def without_broadcast_axes(mask: Tensor) -> tuple[Tensor, str]:
    """Of a mask of [batch, heads, queries, keys]."""
    kept = [axis for axis in range(4) if mask.shape[axis] != 1]
    return mask.reshape([mask.shape[axis] for axis in kept]), "".join(["bhij"[axis] for axis in kept])

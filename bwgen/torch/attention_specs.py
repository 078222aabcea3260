"""Attention as text: one formula, over three ways to lay out queries and keys."""

from __future__ import annotations

import torch

from bwgen.torch.applying import kernel
from bwgen.torch.specs import declare

_DIMS = "H = 8, G = 2, S = 1024, D = 64, E = 64"
_SIZES = {"b": "B", "h": "H", "i": "S", "j": "T"}
_KV_HEAD = "h / (H / G)"


def batched(
    dtype: torch.dtype,
    heads_first: bool,
    causal: str | None,
    mask: torch.dtype | None,
    mask_axes: str,
    packed: bool,
    dropout: float,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: torch.dtype | None,
) -> str:
    """`causal` says where the first query stands among the keys: "first", "last" or "given".

    `mask_axes` has those of b, h, i and j that the mask varies along. `packed` gives queries a first key.
    """

    def axes(batch: str, head: str, token: str, last: str) -> str:
        return ", ".join([batch, head, token, last] if heads_first else [batch, token, head, last])

    tensors = [
        *declare("in ", "q", dtype, axes("B", "H", "S", "D")),
        *declare("in ", "k", dtype, axes("B", "G", "T", "D")),
        *declare("in ", "v", dtype, axes("B", "G", "T", "E")),
        *_mask(mask, ", ".join([_SIZES[axis] for axis in mask_axes])),
        *["in  offset: i32[]"] * (causal == "given"),
        *["in  first: i32[B, S]"] * packed,
        *["in  seed: i32[]"] * (dropout > 0),
        *declare("in ", "sinks", sinks, "H"),
        *declare("out", "o", dtype, axes("B", "H", "S", "E")),
    ]
    read = "mask[" + ", ".join(list(mask_axes)) + "]"
    sees = (
        _causal({"first": "i", "last": "i + T - S", "given": "i + offset[]"}[causal], window)
        if causal
        else []
    )
    sees += ["first[b, i] <= j"] * packed + [read] * (mask == torch.bool)
    q, k = axes("b", "h", "i", "d"), axes("b", _KV_HEAD, "j", "d")
    score = _score(f"q[{q}]", f"k[{k}]", scale, softcap)
    score += " + " + read if mask is not None and mask != torch.bool else ""
    v, o = axes("b", _KV_HEAD, "j", "e"), axes("b", "h", "i", "e")
    equations = _equations("b, h, i", score, sees, f"v[{v}]", f"o[{o}]", sinks is not None, dropout)
    return kernel("attention", [f"dim B = 4, T = 1024, {_DIMS}"], tensors, equations)


def packed(
    dtype: torch.dtype,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: torch.dtype | None,
) -> str:
    tensors = [
        *declare("in ", "q", dtype, "S, H, D"),
        *declare("in ", "k", dtype, "T, G, D"),
        *declare("in ", "v", dtype, "T, G, E"),
        "in  q_ends: i32[B]",
        "in  k_ends: i32[B]",
        *declare("in ", "sinks", sinks, "H"),
        *declare("out", "o", dtype, "S, H, E"),
    ]
    sees = ["own[i] < B", "group(j, k_ends) == own[i]"]
    sees += _causal("i + k_ends[own[i]] - q_ends[own[i]]", window) if causal else []
    score = _score("q[i, h, d]", f"k[j, {_KV_HEAD}, d]", scale, softcap)
    equations = _equations("h, i", score, sees, f"v[j, {_KV_HEAD}, e]", "o[i, h, e]", sinks is not None)
    own = "let own[i] = group(i, q_ends)"
    return kernel("packed_attention", [f"dim B = 4, T = 1024, {_DIMS}"], tensors, [own, *equations])


def paged(
    dtype: torch.dtype,
    page: int,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: torch.dtype | None,
) -> str:
    tensors = [
        *declare("in ", "q", dtype, "B, S, H, D"),
        *declare("in ", "k", dtype, f"Pages, {page}, G, D"),
        *declare("in ", "v", dtype, f"Pages, {page}, G, E"),
        f"in  table: i32[B, T / {page}]",
        "in  length: i32[B]",
        *declare("in ", "sinks", sinks, "H"),
        *declare("out", "o", dtype, "B, S, H, E"),
    ]
    place = f"table[b, j / {page}], j % {page}, {_KV_HEAD}"
    score, sees = (
        _score("q[b, i, h, d]", f"k[{place}, d]", scale, softcap),
        _causal("i + length[b] - S", window),
    )
    equations = _equations("b, h, i", score, sees, f"v[{place}, e]", "o[b, i, h, e]", sinks is not None)
    return kernel("paged_attention", [f"dim B = 4, T = 1024, Pages = 256, {_DIMS}"], tensors, equations)


def _causal(own_key: str, window: int | None) -> list[str]:
    return [f"j <= {own_key}"] + ([] if window is None else [f"j > {own_key} - {window}"])


def _score(q: str, k: str, scale: float | None, softcap: float | None) -> str:
    score = f"sum(d, {q} * {k})" + (" / sqrt(D)" if scale is None else f" * {float(scale)}")
    return score if softcap is None else f"{float(softcap)} * tanh({score} / {float(softcap)})"


def _equations(
    query: str, score: str, sees: list[str], v: str, o: str, has_sinks: bool, dropout: float = 0.0
) -> list[str]:
    lines, s = [f"let score[{query}, j] = {score}"], f"score[{query}, j]"
    if sees:
        lines.append(f"let s[{query}, j] = where(" + " and ".join(sees) + f", {s}, -inf)")
        s = f"s[{query}, j]"
    weight, factors = f"softmax(j, {s})", ""
    if dropout > 0:
        weight += f" * (uniform(seed[], {query}, j) >= {float(dropout)})"
        factors += f" / {1.0 - dropout}" if dropout < 1 else ""
    if has_sinks:
        factors += f" * sigmoid(logsumexp(j, {s}) - sinks[h])"
    return [*lines, f"{o} = sum(j, {weight} * {v}){factors}"]


def _mask(dtype: torch.dtype | None, shape: str) -> list[str]:
    return [f"in  mask: bool[{shape}]"] if dtype == torch.bool else declare("in ", "mask", dtype, shape)

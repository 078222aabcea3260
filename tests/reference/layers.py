"""Each layer's spec again, in plain NumPy."""

import ml_dtypes
import numpy as np

from bwgen.reference.numbers import rounded
from bwgen.reference.reference import elements, reference
from bwgen.runtime.launches import launch_order
from bwgen.signature import extent


def stored(spec, dims, inputs):
    values = reference(spec, dims, inputs)
    return {t.name: rounded(values[t.name], t.format) for t in spec.tensors if t.role != "in"}


def plain(spec, dims, inputs):
    arrays = {t: elements(t, dims, inputs[t.name]) for t in spec.tensors if t.role != "out"}
    return {t.name: x.astype(float if t.format.is_float else int) for t, x in arrays.items()}


def bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype(float)


def silu(x):
    return x / (1 + np.exp(-x))


def runs(ends):
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def cross_entropy(x, w, label):
    logits = x @ w.T
    return [(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(x)), label]) * (label >= 0)]


def expert_grad(dy, x, token, ends):
    return [np.stack([dy[run].T @ x[token[run]] for run in runs(ends)])]


def layer_norm(x, residual, gain, bias):
    total = bf16(x + residual)
    normed = (total - total.mean(1, keepdims=True)) / np.sqrt(total.var(1, keepdims=True) + 1e-5)
    return x + residual, normed * gain + bias


def lora(x, w, a, b, alpha, rounding=np.asarray):
    return [x @ w.T + alpha * rounding(x @ a.T) @ b.T]


def moe_mlp(x, token, weight, ends, up, down, rounding=np.asarray):
    y = np.zeros_like(x)
    for expert, run in enumerate(runs(ends)):
        gate, value = np.split(x[token[run]] @ up[expert].T, 2, axis=1)
        np.add.at(y, token[run], weight[run, None] * (rounding(silu(gate) * value) @ down[expert].T))
    return [y]


def norm_linear(x, gain, w, rounding=np.asarray):
    return [rounding(x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * gain) @ w.T]


def rope_cache(x, w, cos, sin, position, slot, cache):
    first, second = np.split(np.einsum("mk,hdk->mhd", x, w), 2, axis=2)
    cos, sin, cache = cos[position, None], sin[position, None], cache.copy()
    turned = np.concatenate([first * cos - second * sin, second * cos + first * sin], 2)
    cache[slot[slot >= 0]] = turned[slot >= 0]
    return [cache]


def swiglu_mxfp8(x, gate, up):
    h = silu(x @ gate.T) * (x @ up.T)
    scale = 2 ** np.ceil(np.log2(np.abs(h).reshape(len(h), -1, 32).max(2) / 448))
    return scale, h / scale.repeat(32, 1)


LAYERS = {
    layer.__name__: layer
    for layer in (
        cross_entropy,
        expert_grad,
        layer_norm,
        lora,
        moe_mlp,
        norm_linear,
        rope_cache,
        swiglu_mxfp8,
    )
}


def through_passes(spec, passes, dims, inputs):
    """Every tensor after the reference has run each pass. What is not yet written holds NaN, or 99."""
    memory = {
        t.name: np.full([extent(size, dims) for size in t.shape], np.nan if t.format.is_float else 99)
        for t in (*spec.tensors, *passes.temporaries)
    } | inputs
    for at, lap in launch_order(range(len(passes.passes)), passes.chunks, dims):
        memory |= stored(passes.passes[at].spec, dims, memory | lap)
    return memory

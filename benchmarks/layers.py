"""The samples that are whole layers, each beside `torch.compile` of the plain torch code."""

from functools import cache

import torch
import torch.nn.functional as F

import bwgen
from benchmarks.case import Case
from bwgen.formats import unblock_scales

_TOP = 8  # experts for each token


def _layer(sample, label, dims, plain, exact=None, bare=None, **options):
    compiled = cache(lambda: torch.compile(plain, dynamic=False))
    peers = {"torch.compile": lambda **inputs: compiled()(**inputs), "eager": plain}
    peers |= {"bare product": bare} if bare else {}
    spec = bwgen.sample(sample)
    options.setdefault("tolerance", 2**-6)  # values between the passes are rounded too
    return Case("layers", f"{sample} {label}", spec, dims, peers, exact or plain, **options)


def _wide(x):
    """In f32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _bare(x, w, **_):
    return F.linear(x, w.flatten(0, -2))


def _norm_linear(x, gain, w):
    return F.linear(F.rms_norm(x, gain.shape, gain, 1e-6), w)


def _rope_cache(x, w, cos, sin, position, slot, cache):
    low, high = _wide(_bare(x, w)).unflatten(1, w.shape[:2]).chunk(2, -1)
    cos, sin = cos[position.long(), None], sin[position.long(), None]
    cache[slot.long()] = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(cache.dtype)
    return cache


def _lora(x, w, a, b, alpha):
    return F.linear(x, w) + alpha * F.linear(F.linear(x, a), b)


def _projections(rows):
    label, sizes = f"{rows}x6144x4096", {"M": rows, "K": 4096}
    common = {"bare": _bare, "weights": ("w", "a", "b")}
    places = {
        "position": lambda dims: torch.randint(dims["Positions"], [dims["M"]]),
        "slot": lambda dims: torch.randperm(dims["Slots"])[: dims["M"]],
    }
    yield _layer("norm_linear", label, sizes | {"N": 6144}, _norm_linear, **common)
    yield _layer(
        "rope_cache",
        label,
        sizes | {"H": 48, "Positions": 8192, "Slots": 2 * rows},
        _rope_cache,
        multiplications=lambda M, H, K, **_: M * H * 128 * K,
        special=places,
        **common,
    )
    yield _layer(
        "lora", label, sizes | {"N": 6144, "R": 16}, _lora, special={"alpha": lambda _: 0.5}, **common
    )


def _swiglu(x, gate, up):
    return F.silu(_wide(F.linear(x, gate))) * _wide(F.linear(x, up))


def _swiglu_mxfp8(x, gate, up):
    h = _swiglu(x, gate, up).unflatten(1, (-1, 32))
    exponent = (h.abs().amax(-1) / 448).log2().ceil().clamp(-127, 127)
    y = (h / exponent.exp2()[..., None]).flatten(1).to(torch.float8_e4m3fn)
    codes = F.pad((exponent + 127).to(torch.uint8), (0, -h.shape[1] % 4, 0, -h.shape[0] % 128))
    return codes.view(len(codes) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten(2), y


def _dequantized(scale, y):
    codes = unblock_scales(scale.view(torch.uint8), (y.shape[0], y.shape[1] // 32))
    return y.float() * (codes.float() - 127).exp2().repeat_interleave(32, 1)


def _layer_norm(x, residual, gain, bias):
    total = x + residual
    return total, F.layer_norm(_wide(total), gain.shape, gain, bias).to(x.dtype)


def _cross_entropy(x, w, label):
    return F.cross_entropy(_wide(F.linear(x, w)), label.long(), reduction="none")


@cache
def _routing(tokens, rows, experts):
    """Each row's token, in the order of the experts, and the ends of their runs. Every set has the same."""
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0))
    chosen = scores.topk(rows // tokens).indices.flatten()
    return chosen.argsort(stable=True) // (rows // tokens), chosen.bincount(minlength=experts).cumsum(0).int()


_ROUTED = {
    "token": lambda dims: _routing(dims["T"], dims["M"], dims["E"])[0],
    "ends": lambda dims: _routing(dims["T"], dims["M"], dims["E"])[1],
    "weight": lambda dims: torch.rand(dims["M"]),
}


def _runs(rows, ends):
    return rows.tensor_split(ends[:-1].long().tolist())


def _each_expert(rows, weights, ends):
    return torch.cat([run @ weight for run, weight in zip(_runs(rows, ends), weights, strict=True)])


def _moe_mlp(x, token, weight, ends, up, down, grouped=torch._grouped_mm):
    gate, linear = grouped(x[token.long()], up.mT, ends).chunk(2, -1)
    terms = grouped(F.silu(gate) * linear, down.mT, ends) * weight[:, None]
    return terms.new_zeros(x.shape).index_add_(0, token.long(), terms).to(x.dtype)


def _expert_grad(dy, x, token, ends):
    return torch._grouped_mm(dy.T, x[token], ends)


def _exact_expert_grad(dy, x, token, ends):
    return torch.stack([a.T @ b for a, b in zip(_runs(dy, ends), _runs(x[token.long()], ends), strict=True)])


_EXPERTS = {"T": 8192, "M": 8192 * _TOP, "K": 2048, "E": 128}

LAYERS = (
    *sorted((*_projections(8192), *_projections(16)), key=lambda case: case.spec),
    _layer(
        "swiglu_mxfp8",
        "8192x14336x4096",
        {"M": 8192, "N": 14336, "K": 4096},
        _swiglu_mxfp8,
        _swiglu,
        tolerance=2**-4,
        multiplications=lambda M, N, K: 2 * M * N * K,
        weights=("gate", "up"),
        compared=_dequantized,
    ),
    _layer(
        "layer_norm",
        "32768x4096",
        {"M": 32768, "N": 4096},
        _layer_norm,
        lambda **inputs: torch.stack(_layer_norm(**inputs)),
        multiplications=lambda **_: 0,
        compared=lambda *results: torch.stack(results),
    ),
    _layer(
        "cross_entropy",
        "8192x128256x2048",
        {"M": 8192, "V": 128256, "K": 2048},
        _cross_entropy,
        bare=_bare,
        tolerance=2**-9,
        multiplications=lambda M, V, K: M * V * K,
        special={"label": lambda dims: torch.randint(dims["V"], [dims["M"]])},
        weights=("w",),
    ),
    _layer(
        "moe_mlp",
        "65536x768x2048",
        _EXPERTS | {"I": 768},
        _moe_mlp,
        lambda **inputs: _moe_mlp(**inputs, grouped=_each_expert),
        multiplications=lambda M, K, **dims: 3 * M * K * dims["I"],
        special=_ROUTED,
        weights=("up", "down"),
    ),
    _layer(
        "expert_grad",
        "1536x2048x65536",
        _EXPERTS | {"N": 1536},
        _expert_grad,
        _exact_expert_grad,
        special=_ROUTED,
    ),
)

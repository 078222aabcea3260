"""The samples that are whole layers, each beside `torch.compile` of the plain torch code."""

from functools import cache, partial

import torch
import torch.nn.functional as F

import bwgen.torch
from benchmarks.case import Case, LayerTrainingCase
from bwgen.formats import unblock_scales

_TOP = 8  # experts for each token
_CHUNK = 512  # rows whose logits the reference holds at once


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


def _chunks(x, label):
    return zip(x.split(_CHUNK), label.split(_CHUNK), strict=True)


def _exact_cross_entropy(x, w, label):
    return torch.cat([_cross_entropy(rows, w, labels) for rows, labels in _chunks(x, label)])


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


def _with_gradients(plain, wrt, grad_of, **inputs):
    leaves = {name: inputs[name].detach().requires_grad_() for name in wrt}
    seed = inputs.pop(grad_of)
    return torch.autograd.grad(plain(**inputs | leaves), [*leaves.values()], seed)


def _flat(*gradients):
    """Of the experts' weights, the last one's."""
    return torch.cat([(x[-1] if x.ndim > 2 else x).flatten() for x in gradients])


def _moe_mlp_training():
    def step(plain):
        return partial(_with_gradients, plain, ("x", "weight", "up", "down"), "grad_y")

    compiled = cache(lambda: torch.compile(_moe_mlp, dynamic=False))
    return LayerTrainingCase(
        "layers",
        "moe_mlp_grad 65536x768x2048",
        bwgen.sample("moe_mlp"),
        _EXPERTS | {"I": 768},
        {"torch.compile": step(lambda **inputs: compiled()(**inputs)), "eager": step(_moe_mlp)},
        lambda **inputs: _flat(*step(partial(_moe_mlp, grouped=_each_expert))(**inputs)),
        2**-5,
        lambda M, K, **dims: 9 * M * K * dims["I"],
        _ROUTED,
        ("up", "down"),
        _flat,
    )


def _mean_loss(x, w, label):
    return F.cross_entropy(_wide(F.linear(x, w)), label.long())


def _loss_gradients(loss, x, w, label):
    leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
    return torch.autograd.grad(loss(*leaves, label), leaves)


class _LossCase(Case):
    """What is checked and timed is `linear_cross_entropy` with its backward pass, and not the spec."""

    def timed(self, kernel):
        return partial(_loss_gradients, bwgen.torch.linear_cross_entropy)

    def results(self, kernel, inputs):
        return dict(zip(("grad_x", "grad_w"), self.timed(kernel)(**inputs), strict=True))


def _loss_training():
    def sampled(grad_x, grad_w):
        """At one scale, so that neither hides the errors of the other."""
        return torch.cat([grad_x, grad_w[::16] / len(grad_x[0]) ** 0.5])

    def exact(x, w, label):
        x, w = x.requires_grad_(), w.requires_grad_()
        for rows, labels in _chunks(x, label):
            (_cross_entropy(rows, w, labels).sum() / len(x)).backward()
        return sampled(x.grad, w.grad)

    compiled = cache(lambda: torch.compile(_mean_loss, dynamic=False))
    return _LossCase(
        "layers",
        "linear_cross_entropy 8192x128256x2048",
        bwgen.sample("cross_entropy"),
        {"M": 8192, "V": 128256, "K": 2048},
        {
            "torch.compile": lambda **x: _loss_gradients(compiled(), **x),
            "eager": partial(_loss_gradients, _mean_loss),
        },
        exact,
        2**-6,
        lambda M, V, K: 3 * M * V * K,
        {"label": lambda dims: torch.randint(dims["V"], [dims["M"]])},
        ("w",),
        sampled,
    )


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
        _exact_cross_entropy,
        bare=_bare,
        tolerance=2**-9,
        multiplications=lambda M, V, K: M * V * K,
        special={"label": lambda dims: torch.randint(dims["V"], [dims["M"]])},
        weights=("w",),
    ),
    _loss_training(),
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
    _moe_mlp_training(),
    _layer(
        "expert_grad",
        "1536x2048x65536",
        _EXPERTS | {"N": 1536},
        _expert_grad,
        _exact_expert_grad,
        special=_ROUTED,
    ),
)

"""Attention, beside cuDNN, FlexAttention and torch's other kernels.

A shape is the batch, the heads, the heads of keys and values, the length, and the size of a head.
"""

from functools import cache, partial
from random import Random

import torch
from torch.utils.weak import WeakIdKeyDictionary

import bwgen
from benchmarks.case import SampledCase, TrainingCase, built
from bwgen.measure.attention import cudnn_attention

_ROWS = 48  # of a head, that are checked
_CAP = 30
_CHUNK = 512  # queries whose scores are held at once


def _spread(length, count):
    """Evenly, up to the last. The first query of a causal mask would hide the others' errors."""
    return sorted({(length - 1) * step // count for step in range(1, count + 1)})


def _attend(q, k, v, type, sees=None, cap=None, scale=None):
    """Plain torch on one head, with every value in `type`."""
    scores = q.to(type) @ k.to(type).T * (scale or q.shape[-1] ** -0.5)
    scores = cap * torch.tanh(scores / cap) if cap else scores
    return (scores if sees is None else scores.masked_fill(~sees, -torch.inf)).softmax(-1) @ v.to(type)


def _prepared(prepare, peer):
    """A peer that takes its inputs in another form. That is made once for each set, untimed."""
    forms = WeakIdKeyDictionary()

    def side(q, **others):
        if q not in forms:
            forms[q] = prepare(q=q, **others)
        return peer(q, *forms[q])

    return side


def _spec(causal=False, window=None, cap=None):
    score = "sum(d, q[b, h, i, d] * k[b, h / (H / G), j, d]) / sqrt(D)"
    score = f"{cap} * tanh({score} / {cap})" if cap else score
    mask = "j <= i + T - S" + f" and i + T - S - j < {window}" * bool(window)
    return f"""kernel attention {{
      dim B = 1, H = 1, G = 1, S = 1, T = 1, D = 128
      in q: bf16[B, H, S, D]; in k: bf16[B, G, T, D]; in v: bf16[B, G, T, D]; out o: bf16[B, H, S, D]
      let s[b, h, i, j] = {f"where({mask}, {score}, -inf)" if causal else score}
      o[b, h, i, e] = sum(j, softmax(j, s[b, h, i, j]) * v[b, h / (H / G), j, e])
    }}"""


def _sees(i, j, window=None):
    return (j <= i) & (i - j < window) if window else j <= i


def _whole(kind, name, shape, peers, backward, causal=False, window=None, cap=None):
    """Sequences of one length."""
    batch, heads, groups, length, size = shape
    places, rows = [(0, 0), (batch // 2, heads // 2), (batch - 1, heads - 1)], _spread(length, _ROWS)
    pairs = window * (length - window / 2) if window else length * length / (1 + causal)

    shared = heads // groups

    def sees_of(queries):
        return (
            _sees(queries[:, None], torch.arange(length, device=queries.device), window) if causal else None
        )

    def sample(type, q, k, v):
        sees = sees_of(torch.tensor(rows, device=q.device))
        return [
            _attend(q[b, h, rows], k[b, h // shared], v[b, h // shared], type, sees, cap) for b, h in places
        ]

    def gradients(type, q, k, v, grad_o):
        last = (x[-1, -count:] for x, count in ((q, shared), (k, 1), (v, 1), (grad_o, shared)))
        return [x[-1, rows] for x in _gradients(*last, type, sees_of, cap)]

    label, dims = (
        f"{_text(shape)} {name}".strip(),
        dict(zip("BHGSTD", (*shape[:4], length, size), strict=True)),
    )
    common = _spec(causal, window, cap), dims
    if backward:
        return TrainingCase(
            *("attention", f"{kind}_grad {label}", *common),
            {peer: partial(_with_backward, call) for peer, call in peers.items()},
            gradients,
            multiplications=lambda **_: batch * heads * pairs * 7 * size,
            compared=lambda *results: torch.cat([x[-1, -1, rows] for x in results]),
        )
    return SampledCase(
        *("attention", f"{kind} {label}", *common, peers, sample),
        multiplications=lambda **_: batch * heads * pairs * 2 * size,
        compared=lambda o: torch.cat([o[b, h, rows] for b, h in places]),
    )


def _gradients(q, k, v, grad_o, type, sees_of, cap):
    """Of heads that share one of keys, by plain torch in `type`. The chunks' shares add in float64."""
    leaves = [x.to(type).requires_grad_() for x in (q.clone(), k.clone(), v.clone())]
    totals = [torch.zeros_like(x, dtype=torch.float64) for x in leaves]
    for rows in torch.arange(q.shape[1], device=q.device).split(_CHUNK):
        o = _attend(leaves[0][:, rows], leaves[1][0], leaves[2][0], type, sees_of(rows), cap)
        for total, share in zip(
            totals, torch.autograd.grad(o, leaves, grad_o[:, rows].to(type)), strict=True
        ):
            total += share
    return [total.to(type) for total in totals]


def _with_backward(peer, grad_o, **inputs):
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    return torch.autograd.grad(peer(**leaves), list(leaves.values()), grad_o)


def _text(shape):
    return "x".join(map(str, shape))


def dense(shape, causal=False, backward=False):
    peers = {"cuDNN": partial(cudnn_attention, causal=causal)}
    return _whole("dense", "causal" * causal, shape, peers, backward, causal)


def _flex_attention(length, window, cap, device):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = create_block_mask(lambda b, h, i, j: _sees(i, j, window), None, None, length, length, device)
    capped = (lambda score, b, h, i, j: cap * torch.tanh(score / cap)) if cap else None
    return partial(torch.compile(flex_attention, dynamic=False), score_mod=capped, block_mask=blocks)


def flex(name, shape, window=None, cap=None, backward=False):
    """Each is causal."""
    compiled = cache(partial(_flex_attention, shape[3], window, cap))
    peers = {"FlexAttention": lambda q, k, v: compiled(q.device)(q, k, v)}
    return _whole("flex", name, shape, peers, backward, True, window, cap)


def varlen(lengths, heads):
    ends = torch.tensor(lengths).cumsum(0).int()
    total, longest = sum(lengths), max(lengths)
    places = [
        (end - length, end, number % heads, [end - length + row for row in _spread(length, 8)])
        for number, (length, end) in enumerate(zip(lengths, ends.tolist(), strict=True))
    ]

    def sample(type, q, k, v, **_):
        at = torch.arange(total, device=q.device)
        return [
            _attend(q[rows, h], k[start:end, h], v[start:end, h], type, _sees(at[rows, None], at[start:end]))
            for start, end, h, rows in places
        ]

    def peer(q, k, v, starts):
        from torch.nn.attention.varlen import varlen_attn

        return varlen_attn(q, k, v, starts, starts, longest, longest, window_size=(-1, 0))

    def with_starts(k, v, q_ends, **_):
        return k, v, torch.cat([q_ends.new_zeros(1), q_ends])

    return SampledCase(
        "attention",
        f"varlen {len(lengths)} sequences",
        bwgen.sample("varlen"),
        {"B": len(lengths), "H": heads, "S": total, "T": total, "D": 128},
        {"varlen_attn": _prepared(with_starts, peer)},
        sample,
        multiplications=lambda H, D, **_: H * D * sum(length * length for length in lengths),
        special=dict.fromkeys(("q_ends", "k_ends"), lambda _: ends),
        compared=lambda o: torch.cat([o[rows, h] for *_, h, rows in places]),
    )


def _in_pages(lengths, page):
    """The inputs that scatter sequences of whole pages over a cache."""
    counts = [length // page for length in lengths]

    def table(_):
        return torch.nn.utils.rnn.pad_sequence(torch.randperm(sum(counts)).split(counts), True).int()

    return {"table": table, "length": lambda _: torch.tensor(lengths, dtype=torch.int32)}


def _gathered(cache, pages, length):
    return cache[pages.long()].flatten(0, 1)[:length]


def _paged(label, shape, lengths, peers):
    batch, heads, groups, *_ = shape
    places = [(b, h) for b in {0, *_spread(batch, 3)} for h in {0, *_spread(heads, 3)}]

    def sample(type, q, k, v, table, **_):
        return [
            _attend(q[b, :, h], *(_gathered(x[:, :, g], table[b], lengths[b]) for x in (k, v)), type)
            for b, h in places
            for g in [h * groups // heads]
        ]

    return SampledCase(
        "attention",
        f"{label} {_text(shape)}",
        bwgen.sample("paged"),
        {
            "B": batch,
            "S": 1,
            "H": heads,
            "G": groups,
            "T": max(lengths),
            "Pages": sum(lengths) // 16,
            "D": 128,
        },
        peers,
        sample,
        multiplications=lambda H, D, **_: H * sum(lengths) * 2 * D,
        special=_in_pages(lengths, 16),
        compared=lambda o: torch.cat([o[b, :, h] for b, h in places]),
    )


def paged(shape):
    """One query. The peer's cache has no pages, and its heads lie apart."""

    def unpaged(k, v, table, **_):
        return [x[table.long()].flatten(1, 2).transpose(1, 2).contiguous() for x in (k, v)]

    peer = _prepared(unpaged, lambda q, k, v: cudnn_attention(q.transpose(1, 2), k, v).transpose(1, 2))
    return _paged("paged", shape, [shape[3]] * shape[0], {"cuDNN": peer})


def uneven(shape):
    """Lengths from almost none to twice the mean. The peer is bwgen, on as many keys shared evenly."""
    batch, *_, mean = shape
    random = Random(0)
    lengths = [
        mean + sign * step for step in random.sample(range(0, mean, 16), batch // 2) for sign in (1, -1)
    ]
    random.shuffle(lengths)

    def evenly(k, v, **_):
        return k, v, *(make(None).to(k.device) for make in _in_pages([mean] * batch, 16).values())

    peer = _prepared(evenly, lambda *inputs: built(bwgen.sample("paged"))(*inputs))
    return _paged("uneven", shape, lengths, {"even lengths": peer})


def latent(batch, heads, length):
    places = sorted({0, *_spread(batch, 3)})

    def sample(type, q, cache, table, scale, **_):
        caches = {b: _gathered(cache, table[b], length) for b in places}
        return [_attend(q[b], keys, keys[:, :512], type, scale=scale) for b, keys in caches.items()]

    return SampledCase(
        "attention",
        f"latent {heads} heads",
        bwgen.sample("latent"),
        {"B": batch, "H": heads, "T": length, "Pages": batch * length // 64},
        {},
        sample,
        multiplications=lambda B, H, T, **_: B * H * T * (576 + 512),
        special=_in_pages([length] * batch, 64) | {"scale": lambda _: 576**-0.5},
        compared=lambda o: o[places].flatten(0, 1),
    )


def fp8(heads, length):
    places, rows = (0, heads - 1), _spread(length, _ROWS)

    def widened(q, k, v, sq, sk, sv):
        return [(x.float() * s[:, None, None]).bfloat16()[None] for x, s in ((q, sq), (k, sk), (v, sv))]

    def sample(type, **inputs):
        """Plain torch has no softmax in e4m3. Its weights are rounded to that before they are normalised."""
        for h in places:
            q, k, v = (inputs[x][h].to(type) * inputs[f"s{x}"][h].item() for x in "qkv")
            scores = q[rows] @ k.T * q.shape[-1] ** -0.5
            weights = 256 * (scores - scores.amax(-1, keepdim=True)).exp()
            rounded = weights if type is torch.float64 else weights.to(torch.float8_e4m3fn).to(type)
            yield rounded @ v / weights.sum(-1, keepdim=True)

    return SampledCase(
        "attention",
        f"fp8 {heads}x{length}x128",
        bwgen.sample("fp8_attention"),
        {"H": heads, "S": length, "D": 128},
        {"bwgen in bf16": _prepared(widened, lambda _, *inputs: built(_spec())(*inputs)[0])},
        sample,
        multiplications=lambda H, S, D: H * S * S * 2 * D,
        special=dict.fromkeys(("sq", "sk", "sv"), lambda dims: torch.rand(dims["H"]) / 2 + 0.75),
        compared=lambda o: torch.cat([o[h, rows] for h in places]),
    )


_DENSE = (
    ((4, 16, 16, 4096, 128), False),
    ((4, 16, 16, 4096, 128), True),
    ((16, 16, 16, 1024, 128), True),
    ((2, 32, 8, 8192, 128), True),
    ((1, 16, 16, 16384, 128), False),
    ((4, 32, 32, 4096, 64), False),
    ((4, 32, 32, 4096, 64), True),
    ((4, 8, 8, 4096, 256), True),
)
_FLEX = {"causal": {}, "window": {"window": 1024}, "cap": {"cap": _CAP}}
_DECODE = ((1, 32, 8, 32768), (16, 32, 8, 4096), (128, 64, 8, 2048))

# Those that take longest to compile come first.
ATTENTION = (
    *(
        flex(name, (2, 16, 16, 8192, 128), **variant, backward=backward)
        for backward in (True, False)
        for name, variant in _FLEX.items()
    ),
    *(dense(*each, backward) for backward in (True, False) for each in _DENSE),
    varlen([*Random(0).sample(range(1, 3000), 18), 1, 3000], 16),
    *map(paged, _DECODE),
    *map(uneven, _DECODE[1:]),
    *(latent(128, heads, 4096) for heads in (16, 128)),
    fp8(16, 16384),
)

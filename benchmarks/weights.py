"""Narrow weights, each beside the same weights in bf16 under cuBLAS."""

import torch
import torch.nn.functional as F

import bwgen
from benchmarks.case import Case
from bwgen import formats

_SHAPES = ((14336, 4096), (4096, 14336), (6144, 4096))
_ROWS = (1, 16, 64, 256, 4096)
_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_TOP = 4  # experts for each token

_SCALED = """kernel {name} {{
  dim M = 16, N = 512, K = 1024
  in x: bf16[M, K]; in w: {weight}[N, K]; in scale: {scale}[N, K / {block}]; out y: bf16[M, N]
  y[m, n] = sum(k, x[m, k] * w[n, k] * scale[n, k / {block}])
}}"""
SPECS = {
    "w4a16": bwgen.sample("w4a16"),
    "mxfp4": _SCALED.format(name="mxfp4", weight="e2m1", scale="e8m0", block=32),
    "w8a16": _SCALED.format(name="w8a16", weight="i8", scale="bf16", block=128),
}


def _bytes(shape, device, least=0, end=256):
    return torch.randint(least, end, shape, dtype=torch.uint8, device=device)


def _w4a16(rows, length, device):
    w, zero = _bytes((*rows, length // 2), device), _bytes((*rows, length // 128), device, end=16)
    scale = (torch.rand(zero.shape, device=device) / 256).bfloat16()
    codes = formats.unpack(w, "u4").unflatten(-1, (-1, 128)).bfloat16()
    return {"w": w, "zero": zero, "scale": scale}, (codes - zero[..., None]) * scale[..., None]


def _mxfp4(rows, length, device):
    w, scale = _bytes((*rows, length // 2), device), _bytes((*rows, length // 32), device, 117, 122)
    values = torch.tensor(_E2M1, device=device).bfloat16()[formats.unpack(w, "e2m1").int()]
    return {"w": w, "scale": scale}, values.unflatten(-1, (-1, 32)) * (scale - 127.0).exp2().bfloat16()[
        ..., None
    ]


def _w8a16(rows, length, device):
    w = _bytes((*rows, length), device).view(torch.int8)
    scale = (torch.rand(*rows, length // 128, device=device) / 4096).bfloat16()
    return {"w": w, "scale": scale}, w.unflatten(-1, (-1, 128)) * scale[..., None]


_DRAWS = {"w4a16": _w4a16, "mxfp4": _mxfp4, "w8a16": _w8a16, "mxfp4_experts": _mxfp4}


class WeightCase(Case):
    """The peers' forms of the weights are attributes of `w`, so that only ours count towards filling L2."""

    def inputs(self, device):
        kind, dims = self.label.split()[0], self.dims
        inputs, dense = _DRAWS[kind]([dims[name] for name in "EN" if name in dims], dims["K"], device)
        inputs["w"].dense = dense.flatten(-2)
        inputs["x"] = torch.randn(dims.get("T", dims["M"]), dims["K"], device=device).bfloat16()
        if "_weight_int4pack_mm" in self.peers and device != "cpu":
            inputs["w"].packed = _int4_packed(**inputs)
        return inputs | (_routed(dims, device) if "E" in dims else {})

    def reference(self, inputs):
        return self.exact(**inputs), self.tolerance


def _int4_packed(w, zero, scale, **_):
    """torch has the even column in the upper bits, and computes `(w - 8) * scale + offset`."""
    pairs = torch.stack([scale, (8.0 - zero).bfloat16() * scale], -1).transpose(0, 1).contiguous()
    return torch._convert_weight_to_int4pack(w << 4 | w >> 4, 8), 128, pairs


def _dense(kind, m, n, k):
    peers = {"cuBLAS": lambda x, w, **_: F.linear(x, w.dense)}
    if (kind, m) == ("w4a16", 1):
        peers["_weight_int4pack_mm"] = lambda x, w, **_: torch._weight_int4pack_mm(x, *w.packed)
    return WeightCase(
        "weights",
        f"{kind} {m}x{n}x{k}",
        SPECS[kind],
        {"M": m, "N": n, "K": k},
        peers,
        lambda x, w, **_: F.linear(x.double(), w.dense.double()),
    )


def _routed(dims, device):
    chosen = torch.rand(dims["T"], dims["E"], device=device).topk(_TOP).indices.flatten()
    return {
        "token": (chosen.argsort(stable=True) // _TOP).int(),
        "ends": chosen.bincount(minlength=dims["E"]).cumsum(0).int(),
        "bias": torch.zeros(dims["E"], dims["N"], device=device).bfloat16(),  # which the peer lacks
    }


def _each_expert(x, token, ends, w, **_):
    runs = x[token].double().tensor_split(ends[:-1].tolist())
    return torch.cat([F.linear(rows, own.double()) for rows, own in zip(runs, w.dense, strict=True)])


def _experts(tokens):
    return WeightCase(
        "weights",
        f"mxfp4_experts {tokens * _TOP}x5760x2880",
        bwgen.sample("mxfp4_experts"),
        {"T": tokens, "M": tokens * _TOP, "N": 5760, "K": 2880, "E": 32},
        {"_grouped_mm": lambda x, token, ends, w, **_: torch._grouped_mm(x[token], w.dense.mT, offs=ends)},
        _each_expert,
    )


CASES = (
    *(_dense(kind, m, n, k) for kind in SPECS for n, k in _SHAPES for m in _ROWS),
    *map(_experts, (16, 4096)),
)

"""The work that the GPU suites time: for each case a spec, its inputs, its peers and the exact result."""

from __future__ import annotations

import math
from functools import cache
from random import Random

import torch
import torch.nn.functional as F

from benchmarks import weights
from benchmarks.attention import ATTENTION
from benchmarks.case import Case
from benchmarks.cliffs import CLIFFS
from benchmarks.hunt import drawn
from benchmarks.layers import LAYERS


def _spec(name, *lines, dims="M = 1, N = 1, K = 1"):
    return "\n".join([f"kernel {name} {{", f"dim {dims}", *lines, "}"])


def _gemm(a="m, k", b="n, k", type="bf16", *options):
    return _spec(
        "gemm",
        *options,
        f"in a: {type}[{a.upper()}]; in b: {type}[{b.upper()}]; out d: {type}[M, N]",
        f"d[m, n] = sum(k, a[{a}] * b[{b}])",
    )


def _sizes(shape):
    return dict(zip("MNK", map(int, shape.split("x")), strict=True))


def _product(a, b):
    return a @ b.T


def plain(suite, shape):
    """bf16 against cuBLAS, at any `MxNxK`."""
    return Case(suite, shape, _gemm(), _sizes(shape), {"cuBLAS": _product}, _product)


def _layout(label, a, b, product):
    return Case("layouts", label, _gemm(a, b), _sizes("4096x4096x4096"), {"cuBLAS": product}, product)


def _gelu(x, w, bias):
    return F.gelu(F.linear(x, w, bias), approximate="tanh")  # the form that cuBLASLt fuses


_GELU = Case(
    "gelu",
    "8192x4096x1024",
    _spec(
        "linear_gelu",
        "in x: bf16[M, K]; in w: bf16[N, K]; in bias: bf16[N]; out y: bf16[M, N]",
        "y[m, n] = gelu_tanh(sum(k, x[m, k] * w[n, k]) + bias[n])",
    ),
    _sizes("8192x4096x1024"),
    {
        "cuBLASLt": lambda x, w, bias: torch._addmm_activation(bias, x, w.T, use_gelu=True),
        "eager": _gelu,
        "bare product": lambda x, w, bias: x @ w.T,
    },
    _gelu,
)


def _swiglu(x, gate, up):
    return F.silu(x @ gate.T) * (x @ up.T)


@cache
def _compiled_swiglu():
    return torch.compile(_swiglu, dynamic=False)


_SWIGLU = Case(
    "swiglu",
    "8192x14336x4096",
    _spec(
        "swiglu",
        "in x: bf16[M, K]; in gate: bf16[N, K]; in up: bf16[N, K]; out y: bf16[M, N]",
        "y[m, n] = silu(sum(k, x[m, k] * gate[n, k])) * sum(k, x[m, k] * up[n, k])",
    ),
    _sizes("8192x14336x4096"),
    {
        "eager": _swiglu,
        "torch.compile": lambda x, gate, up: _compiled_swiglu()(x, gate, up),
        "bare product": lambda x, gate, up: (x @ gate.T, x @ up.T),
    },
    _swiglu,
    multiplications=lambda M, N, K: 2 * M * N * K,
)


def _fp8(shape):
    def scaled_mm(fast):
        return lambda a, b, sa, sb: torch._scaled_mm(
            a, b.T, sa, sb, out_dtype=torch.bfloat16, use_fast_accum=fast
        )

    spec = _spec(
        "fp8",
        "in a: e4m3[M, K]; in b: e4m3[N, K]; in sa: f32[]; in sb: f32[]; out d: bf16[M, N]",
        "d[m, n] = sum(k, a[m, k] * b[n, k]) * (sa[] * sb[])",
    )
    peers = {"_scaled_mm": scaled_mm(False), "fast_accum": scaled_mm(True)}
    return Case("fp8", shape, spec, _sizes(shape), peers, lambda a, b, sa, sb: a @ b.T * (sa * sb), 2**-6)


def _f32(precision):
    spec = _gemm("m, k", "n, k", "f32", f"precision = {precision}")
    return Case("f32", precision, spec, _sizes("4096x4096x4096"), {"cuBLAS": _product}, _product, 1e-4)


def _uneven_ends(dims):
    """The longest run is about ten times the shortest. They are the same in every set, and every time."""
    shares = 0.1 + 0.9 * torch.rand(dims["E"], generator=torch.Generator().manual_seed(0)).double()
    return (shares.cumsum(0) / shares.sum() * dims["M"]).round().int()


def _each_expert(x, w, ends):
    runs = x.tensor_split(ends[:-1].long().tolist())
    return torch.cat([rows @ weight.T for rows, weight in zip(runs, w, strict=True)])


_EXPERTS = Case(
    "experts",
    "16384x1536x2048",
    _spec(
        "experts",
        "in x: bf16[M, K]; in w: bf16[E, N, K]; in ends: i32[E]; out y: bf16[M, N]",
        "y[m, n] = sum(k, x[m, k] * w[group(m, ends), n, k])",
        dims="M = 1, N = 1, K = 1, E = 1",
    ),
    _sizes("16384x1536x2048") | {"E": 32},
    {"_grouped_mm": lambda x, w, ends: torch._grouped_mm(x, w.transpose(1, 2), ends)},
    _each_expert,
    special={"ends": _uneven_ends},
)

_DENSE = (
    *(f"{size}x{size}x{size}" for size in (1024, 2048, 4096, 8192)),
    *("8192x6144x4096", "8192x28672x4096", "8192x4096x14336", "4000x4104x4008", "512x4096x4096"),
)
_DECODE = ("1x4096x4096", "16x6144x4096", "16x4096x14336", "64x28672x4096", "128x4096x14336")
_WIDTHS = (768, 1024, 1536, 2048, 2560, 3072, 4096, 4096, 5120, 6144, 7168, 8192, 11008, 13824)

CASES = {
    case.name: case
    for case in (
        *(plain("dense", shape) for shape in _DENSE),
        _layout("A MN-major", "k, m", "n, k", lambda a, b: a.T @ b.T),
        _layout("B MN-major", "m, k", "k, n", lambda a, b: a @ b),
        _layout("both MN-major", "k, m", "k, n", lambda a, b: a.T @ b),
        *(plain("decode", shape) for shape in _DECODE),
        _GELU,
        *map(_fp8, ("4096x4096x4096", "8192x8192x8192")),
        *map(_f32, ("bf16x9", "bf16x6")),
        _EXPERTS,
        _SWIGLU,
        *LAYERS,
        *weights.CASES,
        *ATTENTION,
        *CLIFFS,
    )
}


def seeded_shapes(count, seed):
    """Layers of common widths on any number of rows. Every eighth has rows that are only 16-byte aligned."""
    random = Random(seed)
    for number in range(count):
        m = round(2 ** (13 * math.sqrt((number + random.random()) / count)))
        grain = random.choice([1, 16, 128, 256]) if m > 256 else 1
        n, k = (random.choice(_WIDTHS) + (number % 8 == 7) * 8 * random.randrange(1, 30, 2) for _ in "nk")
        if f"dense {(shape := f'{m // grain * grain}x{n}x{k}')}" not in CASES:
            yield shape


def fitted_shapes():
    """Those that the planner's costs were fitted to, as far as a seed may give them again."""
    seeded = {shape for seed in range(1, 9) for shape in seeded_shapes(200, seed)}
    return seeded | {"640x4096x4096", "640x768x4096"}


def find(name):
    """One of CASES, `hunt SEED`, or `SUITE MxNxK` for bf16 at another shape."""
    suite, label, *_ = name.split()
    return CASES.get(name) or (drawn(int(label)) if suite == "hunt" else plain(suite, label))

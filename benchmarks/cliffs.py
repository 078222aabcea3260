"""Ordinary calls beside the usual ones, each against plain torch, which pays for any copy that it needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod

import torch
import torch.nn.functional as F

from benchmarks.case import Case


@dataclass(frozen=True)
class Cliff(Case):
    views: Mapping[str, Callable] = field(default_factory=dict)  # lay an input's values out in another way

    def inputs(self, device):
        return {name: self.views.get(name, lambda x: x)(x) for name, x in super().inputs(device).items()}


def cliff(label, statements, dims, plain, exact=None, suite="cliffs", peer="torch", **options):
    spec = f"kernel {suite} {{\ndim {', '.join(f'{dim} = 1' for dim in dims)}\n{statements}\n}}"
    options.setdefault("multiplications", lambda **dims: prod(dims.get(dim, 1) for dim in "BMNK"))
    return Cliff(suite, label, spec, dims, {peer: plain}, exact or plain, **options)


def product(type, a, b):
    """`a @ b.mT` as torch has it for that type. Its 8-bit products take only rows that run along K."""
    if a.dtype == torch.float64 or type in ("bf16", "f16"):
        return a @ b.mT
    if type == "tf32":
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        result = a @ b.mT
        torch.set_float32_matmul_precision(before)
        return result
    rows, b = a.contiguous().flatten(0, -2), b.contiguous().T
    if type == "i8":
        return torch._int_mm(rows, b).unflatten(0, a.shape[:-1])
    one = a.new_ones((), dtype=torch.float32)
    return torch._scaled_mm(rows, b, one, one, out_dtype=torch.bfloat16).unflatten(0, a.shape[:-1])


# For each kind of product: the types of its operands and of its result, and any option.
TYPES = {
    "bf16": ("bf16", "bf16", ""),
    "f16": ("f16", "f16", ""),
    "tf32": ("f32", "f32", "precision = tf32;"),
    "e4m3": ("e4m3", "bf16", ""),
    "i8": ("i8", "i32", ""),
}


def transposed(x):
    return x.mT.contiguous().mT


def spread(x):
    """As `wide[..., ::2]`."""
    return x.repeat_interleave(2, -1)[..., ::2]


def _sizes(shape):
    return dict(zip("BMNK"[3 - shape.count("x") :], map(int, shape.split("x")), strict=True))


def _plain(label, shape, type="bf16", axes=("m, k", "n, k"), **views):
    (operands, result, option), (a, b) = TYPES[type], axes
    d = "b, m, n" if "b" in a else "m, n"
    return cliff(
        f"{label} {shape}",
        f"{option} in a: {operands}[{a.upper()}]; in b: {operands}[{b.upper()}];"
        f"out d: {result}[{d.upper()}];" + f"d[{d}] = sum(k, a[{a}] * b[{b}])".replace("[b,", "[i,"),
        _sizes(shape),
        lambda a, b: product(type, a, b),
        views=views,
        tolerance=2**-6,
    )


def _experts(count):
    return cliff(
        f"experts {count}x16x128x128",
        "in x: bf16[M, K]; in w: bf16[E, N, K]; in ends: i32[E]; out y: bf16[M, N];"
        "y[m, n] = sum(k, x[m, k] * w[group(m, ends), n, k])",
        {"M": 16 * count, "N": 128, "K": 128, "E": count},
        lambda x, w, ends: torch.bmm(x.unflatten(0, (len(w), -1)), w.mT).flatten(0, 1),
        special={"ends": lambda dims: (torch.arange(1, dims["E"] + 1) * (dims["M"] // dims["E"])).int()},
    )


def _four_bits(shape):
    def plain(x, w):
        codes = w.to(torch.uint8)
        return x @ torch.stack([codes & 15, codes >> 4], -1).flatten(1).to(x.dtype)

    return cliff(
        f"u4 as [K, N] {shape}",
        "in x: bf16[M, K]; in w: u4[K, N]; out y: bf16[M, N]; y[m, n] = sum(k, x[m, k] * w[k, n])",
        _sizes(shape),
        plain,
        special={"w": lambda dims: torch.randint(256, (dims["K"], dims["N"] // 2), dtype=torch.uint8)},
    )


def _reduced(label, shape, size, equation, plain):
    statements = f"in a: bf16[M, K]; in b: bf16[N, K]; out r: f32[{size}]; {equation}"
    return cliff(f"{label} {shape}", statements, _sizes(shape), plain)


def _by_blocks(a, b, sa, sb):
    sa, sb = (scales.repeat_interleave(128, 1) for scales in (sa, sb))
    return (a * sa) @ (b * sb.repeat_interleave(128, 0)).T


_CUBE = "4096x4096x4096"

CLIFFS = (
    *(
        _plain("shared weights", f"{rows}x4096x4096", axes=("b, m, k", "n, k"))
        for rows in ("64x1", "64x8", "128x64", "32x150")
    ),
    *(_plain(f"{type} MN-major B", _CUBE, type, b=transposed) for type in ("tf32", "e4m3", "i8")),
    _plain("e4m3 both MN-major", _CUBE, "e4m3", a=transposed, b=transposed),
    _plain("strided A", _CUBE, a=spread),
    *(_plain("odd K", shape) for shape in ("4096x768x50257", "16x4096x4097", "4096x4096x4098")),
    *map(_four_bits, ("16x14336x4096", "4096x14336x4096")),
    cliff(
        "gather along K 4096x4096x2048",
        "in a: bf16[M, L]; in b: bf16[N, K]; in at: i32[K]; out d: bf16[M, N];"
        "d[m, n] = sum(k, a[m, at[k]] * b[n, k])",
        _sizes("4096x4096x2048") | {"L": 4096},
        lambda a, b, at: a[:, at.long()] @ b.T,
        special={"at": lambda dims: torch.randperm(dims["L"])[: dims["K"]]},
    ),
    cliff(
        "row dots 65536x1024",
        "in a: bf16[M, K]; in b: bf16[M, K]; out r: bf16[M]; r[m] = sum(k, a[m, k] * b[m, k])",
        {"M": 65536, "K": 1024},
        lambda a, b: torch.einsum("mk,mk->m", a, b),
    ),
    cliff(
        "top-8 combine 8192x2048",
        "in y: bf16[R, N]; in at: i32[M, K]; in w: bf16[M, K]; out d: bf16[M, N];"
        "d[m, n] = sum(k, w[m, k] * y[at[m, k], n])",
        _sizes("8192x2048x8") | {"R": 65536},
        lambda y, at, w: F.embedding_bag(at.long(), y, per_sample_weights=w, mode="sum"),
        special={"at": lambda dims: torch.randperm(dims["M"] * dims["K"]).view(dims["M"], -1) % dims["R"]},
    ),
    *map(_experts, (4096, 65536)),
    _reduced(
        "row maxima",
        "4096x32768x128",
        "M",
        "r[m] = max(n, sum(k, a[m, k] * b[n, k]))",
        lambda a, b: (a @ b.T).amax(1),
    ),
    _reduced(
        "column sums",
        "65536x1024x512",
        "N",
        "r[n] = sum(m, relu(sum(k, a[m, k] * b[n, k])))",
        lambda a, b: (a @ b.T).relu().sum(0),
    ),
    *(_plain("thin", shape) for shape in ("64x64x1000000", "1000000x8x128", "16384x1x4096")),
    _plain("small products", "4096x32x32x64", axes=("b, m, k", "b, n, k")),
    *(_plain("few tiles", shape) for shape in ("84x4248x2680", "394x1536x2560", "3000x256x7168")),
    cliff(
        f"fp8 by blocks {_CUBE}",
        "in a: e4m3[M, K]; in b: e4m3[N, K]; in sa: f32[M, K / 128]; in sb: f32[N / 128, K / 128];"
        "out d: bf16[M, N]; d[m, n] = sum(k, a[m, k] * sa[m, k / 128] * b[n, k] * sb[n / 128, k / 128])",
        _sizes(_CUBE),
        lambda a, b, sa, sb: torch._scaled_mm(a, b.T, sa, sb.T, out_dtype=torch.bfloat16),
        _by_blocks,
        peer="_scaled_mm by blocks",
        views={"sa": transposed},
        tolerance=2**-6,
    ),
)

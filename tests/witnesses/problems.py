"""What a witness computes: random operands as they lie in memory, and the answer by NumPy.

Buffers have one-letter names: A and B, their scales S and T, A's sparse metadata E, and the result D.
`Attention` lists its own.
"""

from ast import literal_eval
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (it gives NumPy the narrow dtypes)
import numpy as np

from bwgen.isa.formats import BF16, E8M0, F32, TF32, Format


class Case(NamedTuple):
    buffers: dict
    answers: dict  # for each buffer that is written: its values, and how far off each may be


@dataclass(frozen=True)
class Gemm:
    """D = A @ B.T. `error` bounds the error of the sum, as a share of Σ|a·b|."""

    a: Format = BF16
    b: Format = BF16
    out: Format = F32
    size: tuple = (256, 256, 512)
    a_mn_major: bool = False
    b_mn_major: bool = False
    scale: Format | None = None
    block: int = 32
    sparse: bool = False
    error: float = 2e-6

    def draw(self, rng, layouts):
        """`layouts` says where scales and metadata go, as CuTe prints it."""
        m, n, k = self.size
        buffers = {"D": np.full((m, n), 99, self.out.dtype_name)}
        a, b = elements(rng, self.a, (m, k)), elements(rng, self.b, (n, k))
        stored = a
        if self.sparse:
            a, stored, buffers["E"] = pruned(rng, a, self.a, layouts["E"])
        buffers["A"] = packed(stored.T if self.a_mn_major else stored, self.a)
        buffers["B"] = packed(b.T if self.b_mn_major else b, self.b)
        a, b = a.astype(float), b.astype(float)
        for values, name in [(a, "S"), (b, "T")] if self.scale else []:
            shape = (len(values), k // self.block)
            scales = 2.0 ** rng.integers(-2, 3, shape) if self.scale is E8M0 else rng.uniform(0.3, 4, shape)
            scales = scales.astype(self.scale.dtype_name)
            buffers[name] = scattered(scales.view(np.uint8), layouts[name], self.block)
            values *= scales.astype(float).repeat(self.block, axis=1)
        expected = a @ b.T
        if not self.out.is_float:
            return Case(buffers, {"D": (expected, 0)})
        rounding = np.abs(expected) * half_ulp(self.out)
        return Case(buffers, {"D": (expected, self.error * (np.abs(a) @ np.abs(b).T) + rounding)})


def half_ulp(format_):
    return 2.0 ** -(format_.fraction_bits + 1)


def elements(rng, format_, shape):
    if format_.bits < 8 or not format_.is_float:
        return rng.integers(0, 1 << format_.bits, shape, np.uint8).view(format_.dtype_name)
    values = rng.normal(size=shape).astype(format_.dtype_name)
    return (values.view(np.uint32) & 0xFFFFE000).view(np.float32) if format_ is TF32 else values


def packed(values, format_):
    values = np.ascontiguousarray(values)
    if format_.bits >= 8:
        return values
    bits = np.unpackbits(values.view(np.uint8)[..., None], axis=-1, count=format_.bits, bitorder="little")
    return np.packbits(bits, bitorder="little")


def offsets(layout, rows, depth):
    """A CuTe layout of (row, k, batch) at every row and k, and the number of offsets that it spans."""
    shapes, strides = map(literal_eval, layout.replace("_", "").split(":"))

    def leaves(tree):
        return [leaf for branch in tree for leaf in leaves(branch)] if isinstance(tree, tuple) else [tree]

    def along(mode, count):
        return np.dot(leaves(strides[mode]), np.unravel_index(np.arange(count), leaves(shapes[mode]), "F"))

    span = 1 + np.dot(np.subtract(leaves(shapes), 1), leaves(strides))
    return along(0, rows)[:, None] + along(1, depth), span


def scattered(scales, layout, block):
    places, span = offsets(layout, len(scales), scales.shape[1] * block)
    memory = np.full(span, scales[0, 0])  # the padding must not be NaN
    memory[places[:, ::block]] = scales
    return memory


def pruned(rng, a, format_, layout):
    """A with half of each group zeroed, the half that is kept, and the metadata."""
    group = {32: 2, 4: 8}.get(format_.bits, 4)
    codes = rng.choice([4, 14] if format_ is TF32 else [4, 8, 9, 12, 13, 14], (len(a), a.shape[1] // group))
    quarters = np.arange(group) * 4 // group
    kept = ((quarters == codes[..., None] & 3) | (quarters == codes[..., None] >> 2)).reshape(a.shape)
    places, span = offsets(layout, *a.shape)
    nibbles = np.full(span // group, 4, np.uint8)
    nibbles[places[:, ::group] // group] = codes
    return np.where(kept, a.astype(float), 0), a[kept].reshape(len(a), -1), nibbles[::2] | nibbles[1::2] << 4


@dataclass(frozen=True)
class Chain:
    """D = format(A @ B.T) @ V.T, on integers small enough that only the cast rounds."""

    format: Format

    def draw(self, rng, layouts):
        shapes = {"A": (256, 64), "B": (256, 64), "V": (64, 256)}
        a, b, v = values = [rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes.values()]
        dtype = self.format.dtype_name
        buffers = {name: x.astype(dtype) for name, x in zip(shapes, values, strict=True)}
        expected = (a @ b.T).astype(dtype).astype(float) @ v.T
        return Case(buffers | {"D": np.zeros((256, 64), np.float32)}, {"D": (expected, 0)})


@dataclass(frozen=True)
class Copies:
    """D is four copies of A."""

    def draw(self, rng, layouts):
        a = elements(rng, F32, (128, 32))
        return Case({"A": a, "D": np.zeros((4, 128, 32), np.float32)}, {"D": (np.stack([a] * 4), 0)})


class Heads(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    depth: int


@dataclass(frozen=True)
class Attention:
    """O = softmax(Q @ K.T / sqrt(depth)) @ V, and L is the logsumexp. Tensors are [batch, head, row, depth].

    Backward, G is the gradient of O, and X, Y and Z are those of Q, K and V. As in CUTLASS, L is then given
    as -log2 of the sum, R is -Σ G·O, and X is an f32 sum that lacks the scale.
    """

    format: Format
    size: Heads
    out: Format = BF16
    causal: bool = False
    backward: bool = False

    def draw(self, rng, layouts):
        n = self.size
        by_query, by_key = (n.batch, n.heads, n.queries, n.depth), (n.batch, n.key_heads, n.keys, n.depth)
        shapes = {"Q": by_query, "K": by_key, "V": by_key, "G": by_query}
        buffers = {name: elements(rng, self.format, shape) for name, shape in shapes.items()}
        q, k, v, g = (x.astype(float).repeat(n.heads // x.shape[1], axis=1) for x in buffers.values())
        scores = q @ k.mT / np.sqrt(n.depth)
        if self.causal:
            scores[..., ~np.tri(n.queries, n.keys, n.keys - n.queries, bool)] = -np.inf
        lse = np.logaddexp.reduce(scores, axis=-1)
        p = np.exp(scores - lse[..., None])
        if self.backward:
            return self.gradients(buffers, lse, p, q, k, v, g)
        buffers |= {"O": np.full(by_query, 99, self.out.dtype_name), "L": np.full(lse.shape, 99, np.float32)}
        return Case(buffers, {"O": self.product(p, v, self.out), "L": (lse, 1e-4)})

    def gradients(self, buffers, lse, p, q, k, v, g):
        n = self.size
        r = -np.sum(g * (p @ v), axis=-1)
        ds = p * (g @ v.mT + r[..., None])
        buffers |= {"L": (-lse / np.log(2)).astype(np.float32), "R": r.astype(np.float32)}
        buffers |= {"X": np.zeros(q.shape, np.float32)}
        buffers |= {name: np.full(buffers["K"].shape, 99, self.out.dtype_name) for name in "YZ"}

        def grouped(x):
            return x.reshape(n.batch, n.key_heads, -1, x.shape[-1])

        answers = {
            "X": self.product(ds, k, F32),
            "Y": self.product(grouped(ds).mT, grouped(q) / np.sqrt(n.depth), self.out),
            "Z": self.product(grouped(p).mT, grouped(g), self.out),
        }
        return Case(buffers, answers)

    def product(self, a, b, out):
        """a @ b, where the kernel rounds a. Those errors are independent: this allows six deviations."""
        deviation = half_ulp(self.format) / np.sqrt(3) * np.sqrt(a**2 @ b**2)
        return a @ b, 6 * deviation + half_ulp(out) * np.abs(a @ b)

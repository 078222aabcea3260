"""Seeded random attention: a score, some masks, a way to weigh, the axes' orders, and lengths."""

import random
import re
from dataclasses import dataclass

from tests.support.exact import spec_of

_READS = {
    "scale": "f32",
    "slope": "f32[H]",
    "bias": "bf16[B, S, T]",
    "table": "f32[H, 16]",
    "length": "i32[B]",
    "shown": "bool[S, T]",
    "kept": "bool[B, T]",
    "q_part": "i32[B, S]",
    "k_part": "i32[B, T]",
}
_PRODUCTS = (
    "sum(d, {} * {})",
    "sum(d, {1} * {0}) / sqrt(D)",
    "sum(d, {} * scale * {})",
    "-0.3 * sum(d, {} * {})",
)
_SCORES = (
    "{}",
    "{}",
    "5 * tanh({} / 5)",
    "{} - abs(slope[h] * (i - j)) / 8",
    "{} + bias[b, i, j]",
    "{} + table[h, clamp(j - i, -8, 7) + 8]",
)
_MASKS = (
    "j <= i",
    "j <= i + T - S",
    "i - j < {n}",
    "abs(i - j) <= {n}",
    "j < length[b]",
    "j <= i or j < {n}",
    "i // {n} == j // {n}",
    "j < 4 or i - j < {n}",
    "(i + j + h) % 3 != 0",
    "shown[i, j]",
    "kept[b, j]",
    "q_part[b, i] == k_part[b, j]",
)
_MASKINGS = (
    "where({mask}, {score}, -inf)",
    "where(not ({mask}), -inf, {score})",
    "{score} + where({mask}, 0, -inf)",
)
_WEIGHINGS = (
    "{o} = sum(j, softmax(j, {s}) * {v})",
    "{o} = sum(j, {v} * softmax(j, {s})); out lse: f32[H, S, B]; lse[h, i, b] = logsumexp(j, {s})",
    "let m[b, h, i] = maximum(max(j, {s}), -30); let p[b, h, i, j] = exp({s} - m[b, h, i]);"
    "{o} = sum(j, p[b, h, i, j] * {v}) / (sum(j, p[b, h, i, j]) + exp(-30 - m[b, h, i]))",
    "{o} = sum(j, sigmoid({s}) * {v})",
)


@dataclass(frozen=True)
class Drawn:
    text: str
    padding: int  # of each array's rows, in elements
    sms: int


def random_attention(seed):
    rng = random.Random(seed)
    is_long = rng.random() < 0.25  # enough to split the keys, and to look for blocks to skip
    dims = {"B": rng.choice([1, 2]), "G": rng.choice([1, 2]), "D": rng.choice([8, 16, 24, 64])}
    dims |= {"S": rng.choice([1, 3, 40, 70, 130]), "T": rng.choice([1, 7, 100, 129, 260])}
    dims |= {"B": 1, "G": 1, "T": rng.choice([520, 650])} if is_long else {}
    dims |= {"H": dims["G"] * rng.choice([1, 1, 2, 3]), "E": rng.choice([dims["D"], 8, 40])}
    dims |= {rng.choice("BST"): 0} if rng.random() < 0.05 else {}
    format, lines = rng.choice(["bf16", "f16"]), []

    def element(role, name, **subscripts):
        *outer, last = subscripts
        axes = rng.sample(outer, len(outer))
        axes.insert(len(axes) - (rng.random() < 0.15), last)
        lines.append(f"{role} {name}: {format}[{', '.join(axes)}]")
        return f"{name}[{', '.join(subscripts[axis] for axis in axes)}]"

    q = element("in", "q", B="b", H="h", S="i", D="d")
    k = element("in", "k", B="b", G="h / (H / G)", T="j", D="d")
    v = element("in", "v", B="b", G="h / (H / G)", T="j", E="e")
    o = element("out", "o", B="b", H="h", S="i", E="e")
    score = rng.choice(_SCORES).format(rng.choice(_PRODUCTS).format(q, k))
    for mask in rng.sample(_MASKS, rng.choice([0, 1, 1, 2, 2, 3])):
        score = rng.choice(_MASKINGS).format(mask=mask.format(n=rng.choice([3, 32, 150])), score=score)
    lines += [f"in {name}: {type}" for name, type in _READS.items() if re.search(rf"\b{name}\b", score)]
    lines += [f"let s[b, h, i, j] = {score}", rng.choice(_WEIGHINGS).format(o=o, s="s[b, h, i, j]", v=v)]
    text = spec_of(*lines, dims=", ".join(f"{dim} = {size}" for dim, size in dims.items()))
    return Drawn(text, rng.choice([0, 0, 1, 8]), rng.choice([2, 8]))

"""Attention in the many ways that people write it."""

import re

from tests.support.exact import spec_of

_TENSORS = {
    "q": "in q: bf16[B, H, S, D]",
    "k": "in k: bf16[B, H, T, D]",
    "v": "in v: bf16[B, H, T, D]",
    "o": "out o: bf16[B, H, S, D]",
}
_DIMS = {"B": 1, "H": 2, "G": 1, "S": 20, "T": 24, "D": 16, "C": 24}
_SHORTHANDS = {
    "CAUSAL": "SCORE where(j <= i, P, -inf)",
    "PEAK": "let m[b, h, i] = max(j, X); let p[b, h, i, j] = exp(X - m[b, h, i])",
    "TOTAL": "let l[b, h, i] = sum(j, p[b, h, i, j])",
    "ROPE": (
        "in c: f32[T, D]; in n: f32[T, D]; in r: f32[S, D]; in t: f32[S, D]; in q: bf16[B, H, S, D];"
        "in k: bf16[B, H, T, D];"
        "let qr[b, h, i, d] = q[b, h, i, d] * r[i, d] + q[b, h, i, (d + D / 2) % D] * t[i, d];"
        "let kr[b, h, j, d] = k[b, h, j, d] * c[j, d] + k[b, h, j, (d + D / 2) % D] * n[j, d]"
    ),
    "GQA": "in k: bf16[B, G, T, D]; in v: bf16[B, G, T, D]",
    "ATTEND": "o[b, h, i, e] = SUM",
    "SUM": "sum(j, softmax(j, s[b, h, i, j]) * V)",
    "P": "sum(d, q[b, h, i, d] * k[b, h, j, d])",
    "V": "v[b, h, j, e]",
    "SCORE": "let s[b, h, i, j] =",
    "X": "s[b, h, i, j]",
}


def written_out(statements):
    """With the shorthands expanded, and the usual tensors declared where a form has not its own."""
    for short, long in _SHORTHANDS.items():
        statements = re.sub(rf"\b{short}\b", long, statements)
    usual = [
        line
        for name, line in _TENSORS.items()
        if re.search(rf"\b{name}\[", statements) and not re.search(rf"\b({name}:|let {name}\[)", statements)
    ]
    text = "; ".join([*usual, statements])
    return spec_of(
        text, dims=", ".join(f"{d} = {n}" for d, n in _DIMS.items() if re.search(rf"\b{d}\b", text))
    )


# Each has the loop of a causal mask.
CAUSAL = {
    "by hand": "CAUSAL; PEAK; TOTAL; o[b, h, i, e] = sum(j, p[b, h, i, j] * V) / l[b, h, i]",
    "by hand, divided inside": "CAUSAL; PEAK; TOTAL; o[b, h, i, e] = sum(j, p[b, h, i, j] / l[b, h, i] * V)",
    "by hand, with its lse": (
        "CAUSAL; PEAK; TOTAL; out y: f32[B, H, S];"
        "o[b, h, i, e] = sum(j, p[b, h, i, j] * V) / l[b, h, i];"
        "y[b, h, i] = m[b, h, i] + log(l[b, h, i])"
    ),
    "by hand, no peak": "CAUSAL; o[b, h, i, e] = sum(j, exp(X) * V) / sum(j, exp(X))",
    "by hand, zeroed weights": (
        "SCORE P; let p[b, h, i, j] = where(j <= i, exp(X), 0); TOTAL;"
        "o[b, h, i, e] = sum(j, p[b, h, i, j] * V) / l[b, h, i]"
    ),
    "by hand, times mask": (
        "SCORE P; let p[b, h, i, j] = exp(X) * (j <= i); TOTAL;"
        "o[b, h, i, e] = sum(j, p[b, h, i, j] * V) / l[b, h, i]"
    ),
    "by hand, base 2": (
        "CAUSAL; let m[b, h, i] = max(j, X); let p[b, h, i, j] = exp2(X - m[b, h, i]); TOTAL;"
        "o[b, h, i, e] = sum(j, p[b, h, i, j] * V) / l[b, h, i]"
    ),
    "by hand, scaled after the peak": (
        "CAUSAL; let m[b, h, i] = max(j, X); let p[b, h, i, j] = exp((X - m[b, h, i]) / sqrt(D)); TOTAL;"
        "o[b, h, i, e] = sum(j, p[b, h, i, j] * V) / l[b, h, i]"
    ),
    "by hand, with sink": (
        "CAUSAL; in z: f32[H]; let m[b, h, i] = maximum(max(j, X), z[h]);"
        "let p[b, h, i, j] = exp(X - m[b, h, i]); TOTAL;"
        "o[b, h, i, e] = sum(j, p[b, h, i, j] * V) / (l[b, h, i] + exp(z[h] - m[b, h, i]))"
    ),
    "by logsumexp": "CAUSAL; o[b, h, i, e] = sum(j, exp(X - logsumexp(t, s[b, h, i, t])) * V)",
    "by its stored lse": (
        "CAUSAL; out y: f32[B, H, S]; y[b, h, i] = logsumexp(j, X);"
        "o[b, h, i, e] = sum(j, exp(X - y[b, h, i]) * V)"
    ),
    "weights cast": "CAUSAL; o[b, h, i, e] = sum(j, bf16(softmax(j, X)) * V)",
    "scores cast": "SCORE where(j <= i, bf16(P) / sqrt(D), -inf); ATTEND",
    "masked scores cast": "CAUSAL; o[b, h, i, e] = sum(j, softmax(j, f32(bf16(X))) * V)",
    "values first": "CAUSAL; o[b, h, i, e] = sum(j, V * softmax(j, X))",
    "masked twice": "CAUSAL; o[b, h, i, e] = sum(j, where(j <= i, softmax(j, X) * V, 0))",
    "masked after": "CAUSAL; o[b, h, i, e] = sum(j, where(j <= i, softmax(j, X), 0) * V)",
    "masked_fill": "SCORE where(j > i, -inf, P); ATTEND",
    "-inf bias": "SCORE P / sqrt(D) + where(j <= i, 0, -inf); ATTEND",
    "-inf bias, subtracted": "SCORE P - where(j > i, inf, 0); ATTEND",
    "log of a mask": "SCORE P + log(j <= i); ATTEND",
    "-1e9 fill": "SCORE where(j <= i, P, -1e9); ATTEND",
    "-1e9 bias": "SCORE P + where(j <= i, 0, -1e9); ATTEND",
    "-1e9 times": "SCORE P - 1e9 * (j > i); ATTEND",
    "scale on q": "SCORE where(j <= i, sum(d, q[b, h, i, d] / sqrt(D) * k[b, h, j, d]), -inf); ATTEND",
    "rotary": "ROPE; SCORE where(j <= i, sum(d, qr[b, h, i, d] * kr[b, h, j, d]), -inf); ATTEND",
    "two depths": (
        "in x: bf16[B, H, S, 16]; in y: bf16[B, T, 16];"
        "SCORE where(j <= i, P + sum(d, x[b, h, i, d] * y[b, j, d]), -inf); ATTEND"
    ),
    "group axis": (
        "in q: bf16[B, G, 4, S, D]; out o: bf16[B, G, 4, S, D]; GQA;"
        "let s[b, g, h, i, j] = where(j <= i, sum(d, q[b, g, h, i, d] * k[b, g, j, d]), -inf);"
        "o[b, g, h, i, e] = sum(j, softmax(j, s[b, g, h, i, j]) * v[b, g, j, e])"
    ),
    "fused qkv": (
        "in x: bf16[B, S, 3, H, D];"
        "SCORE where(j <= i, sum(d, x[b, i, 0, h, d] * x[b, j, 1, h, d]), -inf);"
        "o[b, h, i, e] = sum(j, softmax(j, X) * x[b, j, 2, h, e])"
    ),
    "keys written": (
        "in x: bf16[B, H, T, D]; out k: bf16[B, H, T, D]; k[b, h, j, d] = tanh(x[b, h, j, d]); CAUSAL;ATTEND"
    ),
    "dropout": (
        "CAUSAL; in n: i32;"
        "o[b, h, i, e] = sum(j, where(uniform(n, b, h, i, j) < 0.1, 0, softmax(j, X) / 0.9) * V)"
    ),
    "dropout, times": (
        "CAUSAL; in n: i32;o[b, h, i, e] = sum(j, softmax(j, X) * (uniform(n, b, h, i, j) >= 0.1) / 0.9 * V)"
    ),
    "sigmoid": "o[b, h, i, e] = sum(j, where(j <= i, sigmoid(P - log(T)), 0) * V)",
    "sigmoid of -inf": "CAUSAL; o[b, h, i, e] = sum(j, sigmoid(X) * V)",
    "relu": "o[b, h, i, e] = sum(j, where(j <= i, relu(P) ** 2 * V, 0)) / T",
    "relu, normalised": (
        "let p[b, h, i, j] = where(j <= i, relu(P), 0); TOTAL;"
        "o[b, h, i, e] = sum(j, p[b, h, i, j] * V) / (l[b, h, i] + 1e-6)"
    ),
    "retention": "in g: f32[H]; o[b, h, i, e] = sum(j, where(j <= i, P * exp(-abs(g[h]) * (i - j)), 0) * V)",
    "linear, times mask": "o[b, h, i, e] = sum(j, P * (j <= i) * V)",
    "two values": (
        "CAUSAL; in w: bf16[B, H, T, D]; out y: bf16[B, H, S, D]; ATTEND;"
        "y[b, h, i, e] = sum(j, softmax(j, X) * w[b, h, j, e])"
    ),
    "projected": (
        "CAUSAL; in w: bf16[C, H, D]; out y: bf16[B, S, C]; let a[b, h, i, e] = SUM;"
        "y[b, i, n] = sum(h, sum(e, a[b, h, i, e] * w[n, h, e]))"
    ),
    "projected from o": (
        "CAUSAL; in w: bf16[C, H, D]; out y: bf16[B, S, C]; ATTEND;"
        "y[b, i, n] = sum(h, sum(e, o[b, h, i, e] * w[n, h, e]))"
    ),
    "whole layer": (
        "in x: bf16[B, S, C]; in u: bf16[3, H, D, C]; in w: bf16[C, H, D]; out y: bf16[B, S, C];"
        "let q[b, h, i, d] = sum(c, x[b, i, c] * u[0, h, d, c]);"
        "let k[b, h, i, d] = sum(c, x[b, i, c] * u[1, h, d, c]);"
        "let v[b, h, i, d] = sum(c, x[b, i, c] * u[2, h, d, c]); CAUSAL; let a[b, h, i, e] = SUM;"
        "y[b, i, n] = x[b, i, n] + sum(h, sum(e, a[b, h, i, e] * w[n, h, e]))"
    ),
    "gate": "CAUSAL; in g: bf16[B, H, S, D]; o[b, h, i, e] = sigmoid(g[b, h, i, e]) * SUM",
    "norm after": (
        "CAUSAL; let a[b, h, i, e] = SUM;"
        "o[b, h, i, e] = a[b, h, i, e] * rsqrt(mean(c, a[b, h, i, c] ** 2) + 1e-6)"
    ),
    "in place": "CAUSAL; inout o: bf16[B, H, S, D]; o[b, h, i, e] = o[b, h, i, e] + SUM",
    "lse first, transposed": "CAUSAL; out y: f32[S, B, H]; y[i, b, h] = logsumexp(j, X) * 1.442695; ATTEND",
    "greatest score": "CAUSAL; out y: f32[B, H, S]; ATTEND; y[b, h, i] = max(j, X)",
    "greatest of a head": "CAUSAL; out y: f32[H]; ATTEND; y[h] = max(b, max(i, max(j, X)))",
    "only lse": "CAUSAL; out y: f32[B, H, S]; y[b, h, i] = logsumexp(j, X)",
}

# A condition, and what it reads.
MASKS = {
    "bool tensor": ("a[i, j]", "in a: bool[S, T];"),
    "key padding": ("a[b, j] and j <= i", "in a: bool[B, T];"),
    "prefix": ("j <= i or j < n[b]", "in n: i32[B];"),
    "prefix, both": ("j <= i or (j < n[b] and i < n[b])", "in n: i32[B];"),
    "sinks and window": ("j <= i and (i - j < 8 or j < 4)", ""),
    "global tokens": ("abs(i - j) <= 8 or j < 2 or i < 2", ""),
    "both sides": ("abs(i - j) <= 8", ""),
    "chunks": ("i // 8 == j // 8 and j <= i", ""),
    "chunks of a dim": ("i // n == j // n", "in n: i32;"),
    "block causal": ("j // 8 <= i // 8", ""),
    "float window": ("j <= i and j >= i - S / 2", ""),
    "not diagonal": ("j != i", ""),
    "dilated": ("j <= i and (i - j) % 2 == 0", ""),
    "positions": ("j <= a[b, i]", "in a: i32[B, S];"),
    "both positions": ("c[b, j] <= a[b, i]", "in a: i32[B, S]; in c: i32[B, T];"),
    "documents": ("j <= i and a[b, i] == c[b, j]", "in a: i32[B, S]; in c: i32[B, T];"),
    "chosen mask": ("where(n, j <= i, j < T)", "in n: i32;"),
    "optional causal": ("n == 0 or j <= i", "in n: i32;"),
    "neighbourhood": ("abs(i // 8 - j // 8) <= 1 and abs(i % 8 - j % 8) <= 1", ""),
}

OTHERS = {
    "weighted before rounding": "in w: f32[S]; o[b, h, i, e] = sum(j, bf16(w[i] * tanh(P)) * V)",
    "temperature after mask": "in t: f32; SCORE where(j <= i, P, -inf) / t; ATTEND",
    "plain": "SCORE P; ATTEND",
    "bias tensor": "in a: bf16[B, 1, S, T]; SCORE P + a[b, 0, i, j]; ATTEND",
    "two -inf biases": (
        "in n: i32[B]; SCORE (P + where(j <= i, 0, -inf) + where(j < n[b], 0, -inf)) / sqrt(D); ATTEND"
    ),
    "scale on q, rounded": "SCORE sum(d, bf16(q[b, h, i, d] * D ** -0.5) * k[b, h, j, d]); ATTEND",
    "scale on both": "SCORE sum(d, (q[b, h, i, d] * D ** -0.25) * (k[b, h, j, d] * D ** -0.25)); ATTEND",
    "qk norm": (
        "let qn[b, h, i, d] = q[b, h, i, d] * rsqrt(mean(c, q[b, h, i, c] ** 2) + 1e-6);"
        "let kn[b, h, j, d] = k[b, h, j, d] * rsqrt(mean(c, k[b, h, j, c] ** 2) + 1e-6);"
        "SCORE sum(d, qn[b, h, i, d] * kn[b, h, j, d]); ATTEND"
    ),
    "cosine": "SCORE P * rsqrt(sum(c, q[b, h, i, c] ** 2) * sum(c, k[b, h, j, c] ** 2)); ATTEND",
    "relative table": "in r: f32[H, 64]; SCORE P + r[h, clamp(j - i, -32, 31) + 32]; ATTEND",
    "relative product": (
        "in r: bf16[33, D]; SCORE P + sum(d, q[b, h, i, d] * r[clamp(j - i, -16, 16) + 16, d]); ATTEND"
    ),
    "group axis, no mask": (
        "in q: bf16[B, G, 4, S, D]; out o: bf16[B, G, 4, S, D]; GQA;"
        "let s[b, g, h, i, j] = sum(d, q[b, g, h, i, d] * k[b, g, j, d]);"
        "o[b, g, h, i, e] = sum(j, softmax(j, s[b, g, h, i, j]) * v[b, g, j, e])"
    ),
    "h % G": (
        "GQA; SCORE sum(d, q[b, h, i, d] * k[b, h % G, j, d]);"
        "o[b, h, i, e] = sum(j, softmax(j, X) * v[b, h % G, j, e])"
    ),
    "h * G / H": (
        "GQA; SCORE sum(d, q[b, h, i, d] * k[b, h * G / H, j, d]);"
        "o[b, h, i, e] = sum(j, softmax(j, X) * v[b, h * G / H, j, e])"
    ),
    "one KV head": (
        "in k: bf16[B, T, D]; in v: bf16[B, T, D]; SCORE sum(d, q[b, h, i, d] * k[b, j, d]);"
        "o[b, h, i, e] = sum(j, softmax(j, X) * v[b, j, e])"
    ),
    "one query": (
        "in q: bf16[B, H, D]; out o: bf16[B, H, D]; let s[b, h, j] = sum(d, q[b, h, d] * k[b, h, j, d]);"
        "o[b, h, e] = sum(j, softmax(j, s[b, h, j]) * V)"
    ),
    "one query, GQA": (
        "GQA; in n: i32[B]; in q: bf16[B, H, D]; out o: bf16[B, H, D];"
        "let s[b, h, j] = where(j < n[b], sum(d, q[b, h, d] * k[b, h / (H / G), j, d]), -inf);"
        "o[b, h, e] = sum(j, softmax(j, s[b, h, j]) * v[b, h / (H / G), j, e])"
    ),
    "flat heads": (
        "in q: bf16[B, S, 16 * H]; in k: bf16[B, T, 16 * H]; in v: bf16[B, T, 16 * H];"
        "out o: bf16[B, S, H, 16]; SCORE sum(d < 16, q[b, i, 16 * h + d] * k[b, j, 16 * h + d]);"
        "o[b, i, h, e] = sum(j, softmax(j, X) * v[b, j, 16 * h + e])"
    ),
    "flat output": (
        "in q: bf16[B, H, S, 16]; in k: bf16[B, H, T, 16]; in v: bf16[B, H, T, 16];"
        "out o: bf16[B, S, 16 * H]; SCORE P; let a[b, h, i, e] = SUM;"
        "o[b, i, n] = a[b, n / 16, i, n % 16]"
    ),
    "self": (
        "SCORE sum(d, q[b, h, i, d] * q[b, h, j, d]);o[b, h, i, e] = sum(j, softmax(j, X) * q[b, h, j, e])"
    ),
    "cache written": (
        "inout k: bf16[B, H, T, D]; inout v: bf16[B, H, T, D]; in x: bf16[B, H, S, D];"
        "in y: bf16[B, H, S, D]; in n: i32[B]; k[b, h, n[b] + i, d] = x[b, h, i, d];"
        "v[b, h, n[b] + i, d] = y[b, h, i, d];"
        "let kk[b, h, j, d] = where(j < n[b], k[b, h, j, d], x[b, h, j - n[b], d]);"
        "let vv[b, h, j, d] = where(j < n[b], v[b, h, j, d], y[b, h, j - n[b], d]);"
        "SCORE where(j <= n[b] + i, sum(d, q[b, h, i, d] * kk[b, h, j, d]), -inf);"
        "o[b, h, i, e] = sum(j, softmax(j, X) * vv[b, h, j, e])"
    ),
    "runs, self": (
        "in n: i32[3]; in k: bf16[B, H, S, D]; in v: bf16[B, H, S, D];"
        "SCORE where(group(i, n) == group(j, n) and j <= i, P, -inf); ATTEND"
    ),
    "top-k keys": (
        "in a: i32[B, C]; SCORE sum(d, q[b, h, i, d] * k[b, h, a[b, j], d]);"
        "o[b, h, i, e] = sum(j, softmax(j, X) * v[b, h, a[b, j], e])"
    ),
    "keys for each query": (
        "in a: i32[B, S, C]; in k: bf16[B, T, D]; SCORE sum(d, q[b, h, i, d] * k[b, a[b, i, j], d]);"
        "o[b, h, i, e] = sum(j, softmax(j, X) * k[b, a[b, i, j], e])"
    ),
    "gated chain": (
        "in x: bf16[S, D]; in g: bf16[T, D]; in u: bf16[T, D]; in w: bf16[D, T]; out y: bf16[S, D];"
        "y[m, n] = sum(i, silu(sum(d, x[m, d] * g[i, d])) * sum(d, x[m, d] * u[i, d]) * w[n, i])"
    ),
    "chain with biases": (
        "in x: bf16[S, D]; in g: f32[T]; in u: bf16[T, D]; in w: bf16[D, T]; out y: bf16[S, D];"
        "y[m, n] = x[m, n] + sum(i, gelu(sum(d, x[m, d] * u[i, d]) + g[i]) * w[n, i])"
    ),
    "differential": (
        "in x: bf16[B, H, S, D]; in y: bf16[B, H, T, D]; in n: f32;"
        "o[b, h, i, e] = sum(j, (softmax(j, P) - n * softmax(j, sum(d, x[b, h, i, d] * y[b, h, j, d]))) "
        "* V)"
    ),
    "fp8 cache": (
        "in k: e4m3[B, H, T, D]; in v: e4m3[B, H, T, D]; in n: f32;"
        "SCORE sum(d, q[b, h, i, d] * (k[b, h, j, d] * n));"
        "o[b, h, i, e] = sum(j, softmax(j, X) * (V * n))"
    ),
    "fp8 cache, token scales": (
        "in k: e4m3[B, H, T, D]; in v: e4m3[B, H, T, D]; in n: f32[B, H, T]; in m: f32[B, H, T];"
        "SCORE sum(d, q[b, h, i, d] * (k[b, h, j, d] * n[b, h, j]));"
        "o[b, h, i, e] = sum(j, softmax(j, X) * (V * m[b, h, j]))"
    ),
    "fp8 cache, cast": (
        "in k: e4m3[B, H, T, D]; in v: e4m3[B, H, T, D];"
        "SCORE sum(d, q[b, h, i, d] * bf16(k[b, h, j, d]));"
        "o[b, h, i, e] = sum(j, softmax(j, X) * bf16(V))"
    ),
    "fp8 weights": (
        "in q: e4m3[B, H, S, D]; in k: e4m3[B, H, T, D]; in v: e4m3[B, H, T, D]; SCORE P;"
        "o[b, h, i, e] = sum(j, e4m3(softmax(j, X)) * V)"
    ),
    "int8": "in q: i8[B, H, S, D]; in k: i8[B, H, T, D]; SCORE P * 1e-4; ATTEND",
    "f32": "in q: f32[B, H, S, D]; in k: f32[B, H, T, D]; in v: f32[B, H, T, D]; SCORE P; ATTEND",
    "shared scores": (
        "in q: bf16[B, S, D]; in k: bf16[B, T, D];"
        "o[b, h, i, e] = sum(j, softmax(j, sum(d, q[b, i, d] * k[b, j, d])) * V)"
    ),
    "shared product, own bias": (
        "in q: bf16[B, S, D]; in k: bf16[B, T, D]; in a: f32[H];"
        "o[b, h, i, e] = sum(j, softmax(j, sum(d, q[b, i, d] * k[b, j, d]) + a[h] * j) * V)"
    ),
    "learned queries": (
        "in q: bf16[H, S, D]; o[b, h, i, e] = sum(j, softmax(j, sum(d, q[h, i, d] * k[b, h, j, d])) * V)"
    ),
    "two key indices": (
        "in k: bf16[B, H, C, 16, D]; in v: bf16[B, H, C, 16, D];"
        "let s[b, h, i, c, j] = sum(d, q[b, h, i, d] * k[b, h, c, j, d]);"
        "let l[b, h, i] = sum(c, sum(j, exp(s[b, h, i, c, j])));"
        "o[b, h, i, e] = sum(c, sum(j, exp(s[b, h, i, c, j]) * v[b, h, c, j, e])) / l[b, h, i]"
    ),
}

FORMS = (
    CAUSAL
    | OTHERS
    | {name: f"{reads} SCORE where({x}, P, -inf); ATTEND" for name, (x, reads) in MASKS.items()}
)

# The passes at large sizes, by their families' initials, of the forms that are more than one of attention.
CUTS = {
    "bool tensor": "ra",
    "key padding": "ra",
    "documents": "rra",
    "both positions": "rra",
    "scale on q, rounded": "ra",
    "rotary": "rra",
    "qk norm": "rra",
    "cosine": "rra",
    "two depths": "rra",
    "relative product": "ggrg",
    "flat output": "ar",
    "cache written": "rar",
    "keys written": "ra",
    "runs, self": "ra",
    "relu, normalised": "agr",
    "gated chain": "rar",
    "chain with biases": "ar",
    "differential": "aa",
    "two values": "aa",
    "projected": "ag",
    "projected from o": "ag",
    "whole layer": "gag",
    "norm after": "ar",
    "in place": "ar",
    "greatest of a head": "ar",
    "only lse": "g",
    "fp8 cache, token scales": "ra",
    "int8": "ra",
    "f32": "grg",
    "shared scores": "grg",
    "two key indices": "ar",
    "one query": "ar",
    "one query, GQA": "ar",
}

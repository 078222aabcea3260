"""Layers that are cut otherwise when they are large: their large sizes, small ones, and statements."""

TALL, SHORT = "M = 8192, N = 2048, K = 2048, E = 8", "M = 37, N = 12, K = 24, E = 3"
LONG, BRIEF = "B = 256, S = 8192", "B = 2, S = 70"
IMAGES, IMAGE = "B = 8, S = 4096, C = 1024", "B = 2, S = 9, C = 12"
ROW = "in x: f32[B, S]; in keep: bool[S]; out y: f32[B, S]; y[b, s] = "
OUTER = "in x: bf16[M, K]; inout dw: f32[E, N, K];"
INTEGERS = "in x: i8[M, K]; in w: u4[N, K]; out y: f32[M, N];"

# The last of each is the most work that its passes may do, and the families of those that do much of it.
FORMS = {
    "running sum": (LONG, BRIEF, ROW + "sum(j, where(j <= s, x[b, j], 0))", "48 * B * S", "r"),
    "running maximum, backwards": (
        LONG,
        BRIEF,
        ROW + "max(j, where(j > 2 * s - 9 and keep[j], tanh(x[b, j]), -inf))",
        "48 * B * S",
        "r",
    ),
    "running minimum from the next place": (
        LONG,
        BRIEF,
        ROW + "min(j, where(j > s, x[b, j], inf))",
        "48 * B * S",
        "r",
    ),
    "running count": (LONG, BRIEF, ROW + "sum(j, where(j < s, x[b, j] > 0, 0))", "48 * B * S", "r"),
    "state of chunks": (
        "C = 64, L = 64, D = 512",
        "C = 11, L = 4, D = 6",
        "in k: bf16[C, L, D]; in v: bf16[C, L, D]; out y: f32[C, D, D];"
        "y[c, d, e] = sum(p, where(p < c, sum(l, k[p, l, d] * v[p, l, e]), 0))",
        "1.2 * C * L * D * D",
        "g",
    ),
    "window of a product": (
        TALL,
        SHORT,
        "in x: bf16[M, K]; in w: bf16[N, K]; in t: bf16[4, N]; out y: f32[M, N];"
        "y[m, n] = sum(j, t[j, n] * tanh(sum(k, x[m + j - 3, k] * w[n, k])))",
        "1.1 * M * N * K",
        "g",
    ),
    "window of a reduction": (
        TALL,
        SHORT,
        "in x: bf16[M, K]; in w: bf16[N, K]; out y: f32[M];"
        "let h[m] = 1 + max(n, sum(k, x[m, k] * w[n, k]) + m);"
        "y[m] = sum(j < 4, h[m - j + 1])",
        "1.1 * M * N * K",
        "g",
    ),
    "convolution, channels last": (
        IMAGES,
        IMAGE,
        "in x: bf16[B, S, C]; in w: bf16[C, 4]; out y: f32[B, S, C];"
        "y[b, s, c] = sum(j < 4, x[b, s + j - 3, c] * w[c, j])",
        "4.1 * B * S * C",
        "r",
    ),
    "convolution, channels first": (
        IMAGES,
        IMAGE,
        "in x: bf16[B, C, S]; in w: bf16[C, 4]; out y: f32[B, C, S];"
        "y[b, c, s] = sum(j < 4, x[b, c, s + j - 3] * w[c, j])",
        "B * S * C",
        "r",
    ),
    "zero points of both": (
        TALL,
        SHORT,
        INTEGERS + "in p: i32; in z: u8[N]; y[m, n] = sum(k, (x[m, k] - p) * (w[n, k] - z[n]))",
        "1.1 * M * N * K",
        "g",
    ),
    "zero points of blocks": (
        "M = 16, N = 8192, K = 8192",
        "M = 5, N = 12, K = 72",
        INTEGERS + "in z: u8[N, K / 32]; y[m, n] = sum(k, x[m, k] * (w[n, k] - z[n, k / 32]))",
        "1.1 * M * N * K",
        "g",
    ),
    "zero points and scales": (
        TALL,
        SHORT,
        INTEGERS + "in z: u8[N, K / 32]; in s: f32[N, K / 32];"
        "y[m, n] = sum(k, x[m, k] * (w[n, k] - z[n, k / 32]) * s[n, k / 32])",
        "1.1 * M * N * K",
        "g",
    ),
    "scattered outer products": (
        TALL,
        SHORT,
        OUTER + "in e: i32[M]; in d: bf16[M, N]; dw[e[m], n, k] += d[m, n] * x[m, k]",
        "1.1 * M * N * K",
        "g",
    ),
    "scattered outer products of formulas": (
        TALL,
        SHORT,
        OUTER + "in e: i32[M, 2]; in d: f16[M, 2, N]; dw[e[m, j], n, k] += tanh(d[m, j, n]) * x[m, k] / 3",
        "2.1 * M * N * K",
        "g",
    ),
    "places of two indices": (
        "B = 64, S = 2048, V = 50000",
        "B = 3, S = 50, V = 7",
        "in t: i32[B, S]; in x: f32[B, S]; inout y: f32[V]; y[t[b, s]] += x[b, s];"
        "schedule { deterministic = 1 }",
        "200 * B * S",
        "r",
    ),
    "softmax of long sums": (
        "M = 16384, K = 4096",
        "M = 9, K = 12",
        "in x: bf16[M, K]; out y: f32[M]; y[m] = softmax(m, sum(k, tanh(x[m, k])))",
        "1.1 * M * K",
        "r",
    ),
    "tiny matrices": (
        TALL,
        SHORT,
        "in x: bf16[M, 4, K]; in p: bf16[M, 4, 4]; out y: f32[M, 4, K];"
        "y[m, i, k] = sum(j, p[m, i, j] * x[m, j, k])",
        "16 * M * K",
        "r",
    ),
    "experts with gates in their even columns": (
        "M = 16, N = 2048, K = 2048, E = 8",
        SHORT,
        "in x: bf16[M, K]; in w: bf16[E, K, 2 * N]; in ends: i32[E]; out y: f32[M, N];"
        "let p[m, j] = sum(k, x[m, k] * w[group(m, ends), k, j]);"
        "y[m, n] = silu(p[m, 2 * n]) * p[m, 2 * n + 1]",
        "2.1 * M * N * K",
        "g",
    ),
    "block diagonal": (
        TALL,
        "M = 5, N = 1, K = 150, E = 1",
        "in x: bf16[M, K]; in h: bf16[64, 64]; out y: f32[M, K];"
        "y[m, k] = sum(i, x[m, 64 * (k / 64) + i] * h[k % 64, i])",
        "70 * M * K",
        "g",
    ),
    "strided convolution": (
        TALL,
        SHORT,
        "in x: bf16[K, M]; in w: bf16[N, K, 3]; out y: f32[M / 2, N];"
        "y[m, n] = sum(k, sum(j, x[k, 2 * m + j - 1] * w[n, k, j]))",
        "1.6 * M * N * K",
        "g",
    ),
    "let in a let": (
        TALL,
        SHORT,
        "in x: bf16[M, K]; in w: bf16[N, K]; out y: f32[M]; let h[m] = max(n, sum(k, x[m, k] * w[n, k]) + m);"
        "let g[m] = h[m - 1]; let f[m] = h[m] * g[m] * g[m + 1]; y[m] = f[m] + f[M - 1 - m] + f[m + 2]",
        "1.1 * M * N * K",
        "g",
    ),
}

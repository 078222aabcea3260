import re
from functools import cache
from pathlib import Path

from bwgen.lang import load

FOLDER = Path(__file__).parents[2] / "samples"
SAMPLES = sorted(path.stem for path in FOLDER.glob("*.bwk"))
ATTENTION = [
    "attention",
    "block_sparse",
    "chain",
    "fp8_attention",
    "latent",
    "paged",
    "varlen",
    "window_sinks",
]

# Statements for `kernel`, in forms that no sample has.
FORMS = {
    "transposed output": "out t: f32[N, M]; t[n, m] = sum(k, a[m, k] * b[n, k])",
    "renamed indices": "out t: f32[N, M]; out d: f32[M, N]; d[m, n] = P; t[m, n] = sum(j, b[m, j] * a[n, j])",
    "matrix times vector": "in v: bf16[K]; out y: f32[M]; y[m] = relu(sum(k, a[m, k] * v[k]))",
    "dot product": "in v: bf16[K]; out y: f32[]; y[] = sum(k, v[k] * v[k])",
    "reduced vector": "in v: bf16[K]; out y: f32[]; y[] = max(m, sum(k, a[m, k] * v[k]))",
    "dims as values": "out d: f32[M, N];"
    "d[m, n] = sum(k, a[m, k] * b[n, k] / sqrt(K)) + c[m, n / (N / M)] + N",
    "floors and remainders": "out d: f32[M, N];"
    "d[m, n] = P // 0.75 + c[m // -2 + 3, (n - 5) % 4] % 2 + n // 3 + c[m, i32(c[m, n] // 1)] - (m % n) ** 2",
    "dropout": "in s: i32; out d: f32[M, N]; d[m, n] = where(uniform(s, m > 2, n // 2) < 0.25, 0, P)",
    "truth values": "in keep: bool[M, N]; out d: bool[M, N]; out r: bool[M];"
    "d[m, n] = relu(P) * keep[m, n]; r[m] = max(n, P > 1 and bool(c[m, n]))",
    "gram matrix": "out g: f32[M, M]; g[i, j] = sum(k, a[i, k] * a[j, k]) + i",
    "rows in two axes": "in x: bf16[3, M, K]; out y: f32[3, M, N]; y[s, m, n] = sum(k, x[s, m, k] * b[n, k])",
    "reduced outer rows": "in x: bf16[3, M, K]; out y: f32[3, M, N]; out r: f32[M, N];"
    "let h[s, m, n] = sum(k, x[s, m, k] * b[n, k]); y[s, m, n] = h[s, m, n]; r[m, n] = sum(s, h[s, m, n])",
    "gathered k": "in p: i32[K]; out d: f32[M, N]; d[m, n] = sum(k, a[m, p[k] - 2] * b[n, k])",
    "shifted rows": "out d: f32[M, N]; d[m, n] = sum(k, a[m + 1, k] * b[n - 2, k])",
    "shared rows": "in w: bf16[N / 2, K]; out d: f32[M, N];"
    "d[m, n] = sum(k, a[m, k] * w[(n + 1) / 2, k]) + c[m, n]",
    "factors inside": "in s: f32; out d: f32[M, N];"
    "d[m, n] = sum(k, -s * a[m, k] / 4 * c[m, n] * f32(b[n, k]))",
    "scale for each k": "in s: f32[K]; out d: f32[M, N]; d[m, n] = sum(k, s[k] * a[m, k] * b[n, k])",
    "only a reduction": "out r: f32[M]; r[m] = sum(n, P * c[m, n])",
    "reduced input": "out d: f32[M, N]; out r: f32[N]; r[n] = sum(m, c[m, n] * c[m, n]); d[m, n] = P",
    "norms": "out d: f32[M, N]; out r: f32[N]; r[n] = sum(k, b[n, k] * b[n, k]); d[m, n] = P",
    "count": "out r: i32[M]; r[m] = sum(n, P > 0 and n != m)",
    "old value twice": "inout t: f32[M, N]; out d: f32[M, N]; t[m, n] = P; d[m, n] = t[m, n] - P",
    "runs of columns": "in e: i32[3]; in x: bf16[3, M, K]; out d: f32[M, N];"
    "d[m, n] = sum(k, x[group(n, e), m, k] * b[n, k])",
    "interleaved": "in w: bf16[2 * N, K]; out y: f32[M, N]; out r: f32[M]; out t: f32[2 * N];"
    "let h[m, j] = sum(k, a[m, k] * w[j, k]); t[j] = sum(m, h[m, j]); r[m] = max(j, h[m, j]);"
    "y[m, n] = h[m, 2 * n] * h[m, n * 2 + 1]",
    "captured name": "out d: f32[M, N]; let h[m, n] = P; d[k, m] = h[k, m]",
    "rounded weight": "in w: i4[N, K]; in s: f32[N, K / 4]; out d: f32[M, N];"
    "d[m, n] = sum(k, a[m, k] * bf16(w[n, k] * s[n, k / 4]))",
}


@cache
def sample(name):
    return load(FOLDER / f"{name}.bwk")


def kernel(statements):
    """A spec with the operands `a` and `b`, and `c` of the shape of their product, which `P` stands for."""
    body = re.sub(r"\bP\b", "sum(k, a[m, k] * b[n, k])", statements)
    tensors = "in a: bf16[M, K]; in b: bf16[N, K]; in c: f32[M, N]"
    return f"kernel test {{\n  dim M = 5, N = 6, K = 12\n  {tensors}\n  {body}\n}}\n"

"""Statements for `tests.support.specs.kernel`, and the passes of each, by their families' initials."""

D = "out d: f32[M, N]; "
R = "out r: f32[M]; "
H = "let h[m, n] = P; "
E = "in e: i32[3]; "
T = "in t: i32[M]; "

CUTS = {
    # No product
    "copy": (D + "d[m, n] = c[m, n]", "r"),
    "row dots": (R + "r[m] = sum(k, a[m, k] * a[m, k])", "r"),
    "softmax and its lse": (D + R + "d[m, n] = softmax(n, c[m, n]); r[m] = logsumexp(j, c[m, j])", "r"),
    "norm of columns": (D + "d[m, n] = c[m, n] - mean(i, c[i, n])", "rr"),
    "norm of everything": (D + "d[m, n] = c[m, n] / max(i, max(j, abs(c[i, j])))", "rr"),
    "blocks": (
        "out s: e8m0[M, K / 8]; out q: e2m1[M, K];"
        "s[m, g] = max(i < 8, abs(a[m, 8 * g + i])) / 6; q[m, k] = a[m, k] / s[m, k / 8]",
        "r",
    ),
    "running sum": (D + "d[m, n] = sum(j, where(j <= n, c[m, j], 0))", "r"),
    "distances": (D + "d[m, n] = sum(k, abs(a[m, k] - b[n, k]))", "r"),
    "bounds of dims": (R + "r[m] = sum(i < K / N, a[m, i]) + min(i < K - N + 1, a[m, i])", "r"),
    "mean of each run": (
        E + "out y: f32[3, N]; y[g, n] = sum(m, where(group(m, e) == g, c[m, n], 0))",
        "rr",
    ),
    "group of a gathered row": (E + T + "out y: i32[M]; let run[m] = group(m, e); y[m] = run[t[m]]", "r"),
    "row dots with a vector": (D + "in w: f32[N]; d[m, n] = c[m, n] - sum(j, c[m, j] * w[j])", "r"),
    "weighted gather": (
        D + "in p: i32[M, 4]; in w: f32[M, 4]; d[m, n] = sum(j, w[m, j] * c[p[m, j], n])",
        "r",
    ),
    # Operands
    "formula": (D + "d[m, n] = sum(k, relu(a[m, k]) * b[n, k])", "rg"),
    "two formulas": (D + "d[m, n] = sum(k, relu(a[m, k]) * exp(b[n, k]))", "rrg"),
    "scale for each k": (D + "in s: f32[K]; d[m, n] = sum(k, s[k] * a[m, k] * b[n, k])", "rg"),
    "cast says the type": (D + "in w: f16[N, K]; d[m, n] = sum(k, a[m, k] * bf16(w[n, k]))", "rg"),
    "cast keeps f32": (D + "d[m, n] = sum(k, f32(tanh(a[m, k])) * b[n, k])", "rg"),
    "quantised on the way": (D + "in w: e4m3[N, K]; d[m, n] = sum(k, e4m3(a[m, k] * 4) * w[n, k]) / 4", "rg"),
    "table": (D + "in w: u4[N, K]; in v: f32[16]; d[m, n] = sum(k, a[m, k] * v[w[n, k]])", "g"),
    "experts with zero points": (
        D + E + "in w: u4[3, N, K]; d[m, n] = sum(k, a[m, k] * (w[group(m, e), n, k] - 8))",
        "g",
    ),
    "weight squared": (D + "in w: u4[N, K]; d[m, n] = sum(k, a[m, k] * (w[n, k] - 8) * (w[n, k] - 8))", "rg"),
    "index along two axes": (D + "d[m, n] = sum(k, a[m + k, k] * b[n, k])", "rg"),
    "sparse transposed": (D + "in s: bf16[K, M] sparse; d[m, n] = sum(k, s[k, m] * b[n, k])", "rg"),
    "chosen row": (D + "d[m, n] = sum(k, a[m, k] * b[argmax(j, c[m, j]), k]) + P", "rg"),
    "triangular": (D + "d[m, n] = sum(k, where(k <= m, a[m, k] * b[n, k], 0))", "rg"),
    "length": (D + "in count: i32; d[m, n] = sum(k, where(k < count, a[m, k] * b[n, k], 0))", "g"),
    "every other term": (D + "d[m, n] = sum(k, where(k % 2 == 0, a[m, k] * b[n, k], 0))", "rrg"),
    "condition on the result": (D + "d[m, n] = sum(k, where(n <= m, a[m, k] * b[n, k], 0))", "g"),
    # Several products
    "terms of one sum": (D + "d[m, n] = sum(k, a[m, k] * b[n, k] + a[m, k])", "rg"),
    "added": (D + "in x: bf16[M, 8]; in w: bf16[N, 8]; d[m, n] = P + 1 + sum(j, x[m, j] * w[n, j])", "g"),
    "multiplied": (D + "in x: bf16[M, 8]; in w: bf16[N, 8]; d[m, n] = P * sum(j, x[m, j] * w[n, j])", "gg"),
    "different types": (D + "in w: i8[N, K]; d[m, n] = P * sum(k, a[m, k] * w[n, k])", "gg"),
    "chain": ("out y: f32[M, K];" + H + "y[m, j] = sum(n, relu(h[m, n]) * b[n, j])", "a"),
    "three tensors": (D + "in w: bf16[K, K]; d[m, n] = sum(i, sum(j, a[m, i] * w[i, j] * b[n, j]))", "a"),
    "two indices": (
        D + "in x: bf16[M, 3, K]; in w: bf16[N, 3, K]; d[m, n] = sum(h, sum(k, x[m, h, k] * w[n, h, k]))",
        "g",
    ),
    "broadcast": ("in z: f32[4, M, N]; out y: f32[4, M, N]; y[s, m, n] = P + z[s, m, n]", "gr"),
    "neighbours": (D + H + "d[m, n] = h[m, n - 1] + h[m, n] + h[m + 1, n]", "gr"),
    # Products and reductions
    "softmax of a product": (D + H + "d[m, n] = softmax(n, h[m, n])", "gr"),
    "norm of a product": (D + H + "d[m, n] = h[m, n] * rsqrt(mean(j, h[m, j] ** 2))", "gr"),
    "statistic in the epilogue": (D + "d[m, n] = P - max(j, c[m, j])", "rg"),
    "mean of a product": (R + "r[m] = mean(n, P)", "gr"),
    "total of a product": ("out r: f32[]; r[] = sum(m, sum(n, P))", "gr"),
    "unrelated output": (D + R + "d[m, n] = P; r[m] = c[m, 0]", "gr"),
    "two runs": (D + E + "d[m, n] = P + group(m, e) + group(n, e)", "rrg"),
    # What is written
    "out read back": (D + "out y: bf16[M, N]; y[m, n] = P; d[m, n] = relu(y[m, n])", "g"),
    "out read shifted": (D + "out y: bf16[M, N]; y[m, n] = P; d[m, n] = y[m, n + 1]", "gr"),
    "inout shifted": ("inout d: f32[M, N]; d[m, n] = P + d[m, n + 1]", "gr"),
    "inout squared": ("inout g: bf16[K, K]; g[i, j] = sum(k, g[i, k] * g[j, k])", "gr"),
    "inouts exchanged": ("inout u: f32[M, N]; inout v: f32[M, N]; u[m, n] = v[m, n]; v[m, n] = u[m, n]", "r"),
    "inout transposed": ("inout g: f32[K, K]; g[i, j] = g[j, i]", "rr"),
    "norm in place": (
        "inout u: bf16[M, N]; let s[m, n] = u[m, n] + c[m, n];"
        "u[m, n] = s[m, n] * rsqrt(mean(j, s[m, j] ** 2))",
        "r",
    ),
    "append": (
        "inout cache: f32[M, 9, N]; inout used: i32[M];"
        "cache[m, used[m] % 9, n] = c[m, n]; used[m] = used[m] + 1",
        "rr",
    ),
    "plain +=": ("inout d: bf16[M, N]; d[m, n] += P; d[m, n] += c[m, n]", "g"),
    "scatter into f32": (T + "inout y: f32[M, N]; y[t[m], n] += c[m, n]", "r"),
    "scatter into bf16": (T + "out y: bf16[M, N]; y[t[m], n] += c[m, n]; y[m, n] += 1 + 0 * c[m, n]", "rrrr"),
    "scatter of a product": (T + D + "d[t[m], n] += P", "rg"),
    "histogram": (T + "out y: i32[4]; y[t[m] % 4] += 1", "rr"),
    "let with +=": (D + T + "let g[t[m] % 5, n] += c[m, n]; d[m, n] = tanh(g[m, n])", "rrr"),
    "unsorted experts": (
        T + "out y: f32[3, N, K]; y[g, n, k] = sum(m, where(t[m] % 3 == g, c[m, n] * f32(a[m, k]), 0))",
        "rrrrg",
    ),
    "interleaving": ("out y: f32[M, 2 * N]; y[m, 2 * n] = c[m, n]; y[m, 2 * n + 1] = -c[m, n]", "rrr"),
    "packed scatter": (T + "inout y: u4[M, N]; y[m, t[m] % 6] = m", "rrr"),
}

"""Statements for `tests.support.specs.kernel`, each of which takes another way through `grad`."""

D, R = "out d: f32[M, N]; ", "out r: f32[M]; "
T = "in t: i32[M]; "
QKV = "in v: bf16[N, 4]; out o: bf16[M, 4]; let s[m, n] = P; "

GRADIENT_FORMS = {
    "operators": D + "d[m, n] = (P - c[m, n]) / (2 + c[m, n] ** 2) + -P % 0.7 + 3 % (c[m, n] + 5) + P // 2",
    "ties": D + "let w[m, n] = e2m1(c[m, n]);"
    "d[m, n] = clamp(w[m, n], -1, 1) + maximum(w[m, n], w[m, 0]) + minimum(w[m, n], w[0, n]) + abs(w[m, n])",
    "powers": D + "d[m, n] = (1 + P * P) ** 0.3 + 2 ** c[m, n] + c[m, n] ** 37 / 1e9 + sqrt(relu(c[m, n]))",
    "extremes": R + "r[m] = max(n, P) * min(n, c[m, n]) + max(k, where(k < m + 1, a[m, k], -inf))",
    "chosen by argmax": R + "r[m] = c[m, argmax(n, P)]",
    "two labels": R + T + "let h[m, n] = P; r[m] = h[m, t[m] % 6] - h[m, (t[m] + 1) % 6]",
    "diagonal": "in g: f32[M, M];" + R + "r[m] = g[m, m] * g[m, 0] * g[2, m]",
    "reversed": D + "d[m, n] = c[M - 1 - m, -n + 3] * c[m, n]",
    "window": "in x: f32[N]; in f: f32[3]; out y: f32[N]; y[n] = sum(j, x[n + j - 1] * f[j])",
    "stride of three": "in x: f32[M, 3 * N];" + D + "d[m, n] = x[m, 3 * n] * x[m, 3 * n + 2]",
    "thirds": "in w: bf16[3 * N, K]; let u[m, j] = sum(k, a[m, k] * w[j, k]);"
    + D
    + "d[m, n] = u[m, n] * tanh(u[m, N + n]) + u[m, 2 * N + n]",
    "heads side by side": "in x: f32[M, 4 * N];" + D + "d[m, n] = sum(i < 4, x[m, 4 * n + i] ** 2 * i)",
    "mean of a part": R + "r[m] = mean(i < K / 5, a[m, i]) + mean(i < K - N, a[m, i] ** 2)",
    "bounded gather": "in p: i32[1];" + R + "r[m] = sum(i < 3, c[m, (p[0] + i * i) % 6])",
    "constant term": R + "r[m] = sum(n < N, a[m, 0])",
    "written at places": T + D + "d[t[m] * 0 + m - 1, n] = exp(c[m, n])",
    "read back": D + R + "d[m, n] = tanh(P); r[m] = sum(n, d[m, n] * d[m, n + 1])",
    "quantised": D + "d[m, n] = e4m3(P) * c[m, n] + i8(4 * c[m, n])",
    "softmax by hand": QKV + "let w[m, n] = exp(s[m, n] - max(j, s[m, j]));"
    "o[m, e] = sum(n, w[m, n] * v[n, e]) / sum(n, w[m, n])",
    "dropout on weights": QKV + "in seed: i32;"
    "o[m, e] = sum(n, where(uniform(seed, m, n) < 0.3, 0, softmax(n, s[m, n]) / 0.7) * v[n, e])",
    "gate on attention": QKV + "in g: bf16[M, 4];"
    "o[m, e] = sigmoid(g[m, e]) * sum(n, softmax(n, s[m, n] + c[m, n]) * v[n, e])",
    "rows that see nothing": QKV + "in table: f32[2 * N];"
    "o[m, e] = sum(n, softmax(n, where(n < m - 1, s[m, n], -inf) + table[m - n + N]) * v[n, e])",
    "weights returned": QKV + D + "d[m, n] = softmax(n, s[m, n]); o[m, e] = sum(n, d[m, n] * v[n, e])",
    "group norm": D + "let mu[m, g] = mean(i < 4, c[m, 4 * g + i]);"
    "d[m, n] = (c[m, n] - mu[m, n / 4]) * rsqrt(1 + mean(i < 4, c[m, 4 * (n / 4) + i] ** 2))",
    "looked-up weights": D + T + "in w: bf16[8, N, K]; d[m, n] = sum(k, a[m, k] * w[t[m], n, k])",
    "window of a product": D + "in f: f32[4, N]; let h[m, n] = P;"
    "d[m, n] = sum(j, tanh(h[m + j - 3, n]) * f[j, n])",
    "entropy": R + "r[m] = sum(n, softmax(n, P) * (logsumexp(j, c[m, j]) - c[m, n]))",
}

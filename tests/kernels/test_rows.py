"""The memory-bound family, each spec as one pass."""

import pytest

from bwgen import compiler
from bwgen.measure.guards import Guarded
from tests.kernels.one_pass import one_pass
from tests.support.exact import spec_of

X, Y = "in x: bf16[M, N]", "out y: bf16[M, N]"
SPECS = {
    "elementwise": f"{X}; in b: f32[N]; in a: f32; {Y}; y[m, n] = relu(x[m, n] * a + b[n]) + m - n % 3",
    "transpose": f"in x: bf16[N, M]; {Y}; y[m, n] = x[n, m]",
    "layer_norm": f"{X}; in g: f32[N]; out t: bf16[M, N]; out mu: f32[M]; {Y}; t[m, n] = x[m, n] * 3\n"
    "let c[m, n] = bf16(x[m, n] * 3) - mean(i, bf16(x[m, i] * 3)); mu[m] = mean(i, x[m, i])\n"
    "y[m, n] = c[m, n] * rsqrt(mean(j, c[m, j] * c[m, j]) + 1e-5) * g[n]",
    "softmax": f"{X}; {Y}; y[m, n] = softmax(n, where(n <= m + 3, x[m, n], -inf))",
    "softmax_down": f"{X}; {Y}; y[m, n] = softmax(m, x[m, n])",
    "in_place": "inout y: f32[M, N]; inout s: f32[M]\n"
    "y[m, n] = y[m, n] - max(c, y[m, c]) + s[m]; s[m] = s[m] * 2",
    "statistics": f"{X}; in k: i32[M, N]; out a: i32[M]; out b: f32[M]; out c: i32[M]; out d: f32[M]\n"
    "a[m] = argmax(n, x[m, n]); b[m] = logsumexp(n, x[m, n]); c[m] = min(n, k[m, n]) + argmax(n, k[m, n])\n"
    "d[m] = sum(n, x[m, n] * k[m, n])",
    "column_sums": f"{X}; out y: f32[N]; out a: i32[N]; y[n] = sum(m, x[m, n]); a[n] = argmax(m, x[m, n])",
    "total": f"{X}; out y: f32[]; y[] = sum(m, sum(n, x[m, n])) + max(c, x[0, c])",
    "nested": f"{X}; out y: f32[]; y[] = sum(m, max(n, x[m, n]))",
    "beside": f"{X}; in v: f32[M]; out s: f32[M]; {Y}; s[m] = v[m] * 2; y[m, n] = x[m, n] + v[m]",
    "gather_sum": f"{X}; in p: i32[M, 3]; {Y}; y[m, n] = sum(j, x[p[m, j], n])",
    "shifts": f"{X}; in w: f16[M, 2 * N]; in q: i8[M, N / 4]; {Y}\n"
    "y[m, n] = x[m, n - 1] + w[m, 2 * n + 1] + x[m, N - 1 - n] + q[m, n / 4] + x[m, n % 8]",
    "blocks": "in x: bf16[M, N, 32]; out s: e8m0[M, N] blocked; out y: e4m3[M, N, 32]\n"
    "let top[m, g] = e8m0(max(j, abs(x[m, g, j])) / 256); s[m, g] = top[m, g]\n"
    "y[m, g, i] = x[m, g, i] / top[m, g]",
    "window": f"{X}; {Y}; y[m, n] = max(j, where(j >= m - 2 and j <= m, x[j, n], -inf))",
    "prefix": f"{X}; {Y}; y[m, n] = sum(j, where(j <= n, x[m, j], 0))",
    "stretch": f"{X}; in p: i32[M]; out y: f32[M]\n"
    "y[m] = sum(n, where(n >= p[m] and n < p[m] + 50, x[m, n], 0))",
    "scatter": f"{X}; in p: i32[M]; inout y: f32[M, N]; y[p[m], n] += x[m, n]",
    "narrow": "in x: e3m2[M, N]; in s: e8m0[M, N / 32] blocked; in w: i4[N]; out y: e2m1[M, N]\n"
    "out z: e2m3[M, N]; y[m, n] = x[m, n] * s[m, n / 32] + w[n]; z[m, n] = x[m, n]",
    "sparse": "in a: f32[M, N] sparse; in b: bf16[M, N] sparse; in c: i8[M, N] sparse; out y: f32[M, N]\n"
    "y[m, n] = a[m, n] + 2 * b[m, n] + 4 * c[m, n]",
}
VIEWS = {
    "dense": lambda name, array: Guarded(array),
    "transposed": lambda name, array: Guarded(array, list(reversed(range(array.ndim)))),
    "mixed": lambda name, array: Guarded(array, [*range(array.ndim)][:: -1 if name == "x" else 1]),
    "unaligned": lambda name, array: Guarded(array, padding=1, shift=1),
}
SIZES = [(1, 1), (0, 8), (5, 0), (130, 8), (7, 100), (16, 768), (3, 4104), (600, 24), (2, 40000), (72, 520)]


@pytest.fixture(autouse=True)
def uncut(monkeypatch):
    monkeypatch.setattr(compiler, "passes_of", one_pass)


def spec(name):
    return spec_of(SPECS[name], dims="M = 24, N = 72")


@pytest.mark.parametrize("name", SPECS)
def test_each_kind_of_pass_is_right(machine, name):
    machine.judged(spec(name))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("m", "n"), SIZES)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", SPECS)
def test_each_kind_is_right_at_any_size_and_in_any_view(machine, name, view, m, n):
    if name in ("prefix", "blocks") and n > 1000:
        n = 300
    machine.judged(spec(name), dims={"M": m, "N": n}, place=VIEWS[view])

"""The memory-bound family, each spec as one pass."""

from random import Random

import numpy as np
import pytest

import bwgen
from bwgen import compiler
from bwgen.isa.targets import SM_90A
from bwgen.lang import load
from bwgen.measure.guards import Guarded
from bwgen.signature import Call
from tests.kernels.one_pass import one_pass
from tests.support.exact import Machine, spec_of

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
    "halves": f"{X}; out y: bf16[M, 2 * N]; y[m, j] = x[m, j % N] * (j // N + 1) + x[m, j % (N / 2)]",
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


@pytest.mark.parametrize(
    ("name", "m", "n", "view", "described"),
    [
        ("layer_norm", 3, 1032, "dense", "256 to a row"),
        ("in_place", 1, 17000, "unaligned", "512 threads x 1 in a lap"),
        ("softmax", 1, 17000, "dense", "1024 threads x 8 in a lap"),
        ("statistics", 1, 40000, "dense", "several CTAs"),
        ("column_sums", 700, 72, "dense", "several CTAs"),
        ("total", 300, 136, "transposed", "several CTAs"),
        ("nested", 90, 264, "dense", "n < N: 2 x 32 threads x 8"),
        ("beside", 1, 40000, "dense", "several CTAs"),
        ("transpose", 72, 40, "dense", "y by 8, x by 8"),
        ("narrow", 3, 37, "dense", "y by 4"),
        ("statistics", 5, 0, "dense", "1 to a row"),
    ],
)
def test_each_way_of_sharing_out_a_row_is_right(machine, name, m, n, view, described):
    compiled = machine.judged(spec(name), dims={"M": m, "N": n}, place=VIEWS[view])
    assert described in compiled.ptx


def test_a_row_that_fits_in_registers_is_read_once_and_the_launch_requires_that_it_fits():
    compiled = bwgen.compile(spec("layer_norm"), dims={"M": 4096, "N": 4096})
    # Two vectors of x, and four of the f32 gain.
    assert compiled.ptx.count("ld.global") == compiled.ptx.count("ld.global.v4") == 6
    assert "N is at most 4096" in [each.text for each in compiled.launch.requirements]


@pytest.mark.parametrize("name", ["elementwise", "layer_norm", "column_sums", "blocks"])
def test_any_number_of_rows_shares_a_few_kernels(name):
    kernel = compiler.Compiler(load(spec(name)), SM_90A)
    calls = [Call({"M": m, "N": 1024}, 132) for m in (*range(1, 70), *range(70, 20000, 371))]
    assert len({kernel.compile(call).plan for call in calls}) <= 6


def subscript(random, depth=3):
    if depth == 0 or random.random() < 0.15:
        return random.choice(["n", "n", "n", "m", "N", "2", "8", "16", "3", "(-4)"])
    return (
        f"({subscript(random, depth - 1)} {random.choice([*'++--**%', '//'])} {subscript(random, depth - 1)})"
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 40))])
def test_vectors_read_what_single_elements_would_under_any_subscript(seed):
    random = Random(seed)
    terms = " + ".join(f"x[m, {subscript(random)} + 16 * M]" for _ in range(12))
    text = spec_of(f"in z: f16[M, N]; in x: i8[M, K]; out y: f16[M, N]; y[m, n] = z[m, n] + {terms}")
    Machine("sm_90a", "sim").exact(text, dims={"M": 3, "N": random.choice([48, 64]), "K": 128})


def test_a_long_sum_has_the_same_bits_in_any_order_of_ctas():
    x = np.random.default_rng(0).normal(size=(700, 72)).astype("bfloat16")
    sums = [Machine("sm_90a", "sim").build(spec("column_sums"), seed=seed)(x)[0] for seed in (1, 2)]
    assert sums[0].tobytes() == sums[1].tobytes()


def test_two_writes_to_one_place_leave_either(machine):
    text = spec_of("in p: i32[M]; inout y: f32[K, N]; y[p[m], n] = m", dims="M = 64, N = 64, K = 2")
    y = machine.build(text)(np.arange(64, dtype=np.int32) % 2, np.full((2, 64), -1, np.float32))
    assert (y >= 0).all() and (y % 2 == [[0], [1]]).all()


def test_a_quotient_under_a_cast_is_correctly_rounded(machine):
    kernel = machine.build(spec_of("in x: f32[N]; in d: f32[N]; out y: f32[N]; y[n] = -f32(x[n] / d[n])"))
    x, d = np.random.default_rng(0).normal(size=(2, 1000)).astype(np.float32)
    assert "div.rn" in kernel.compiled.ptx
    np.testing.assert_array_equal(kernel(x, d), -(x / d))


@pytest.mark.gpu
def test_elements_past_two_to_the_31_are_reached():
    torch = pytest.importorskip("torch")
    text = "in x: i8[M, N]; out y: i8[M, N]; y[m, n] = max(c, x[m, c]) - x[m, n]"
    for shape in ((2**19 + 1, 4096), (2, 2**31 - 1)):
        x = torch.randint(100, shape, dtype=torch.int8, device="cuda")
        assert torch.equal(bwgen.build(spec_of(text))(x), x.amax(1, keepdim=True) - x)

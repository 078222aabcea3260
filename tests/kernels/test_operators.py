"""`//`, `%`, `**`, angles and dims as values, held to Python's own arithmetic."""

import itertools
import math
import operator

import numpy as np
import pytest

from tests.support.exact import spec_of

INTEGERS = [0, 1, -1, 2, -2, 3, -3, 7, -7, 64, -65, 1000, -999_983, 2**31 - 1, -(2**31), 2**24 + 1]
FLOATS = [0.0, 1.0, -1.0, 3.0, -3.0, 6.0, 0.1, -0.1, 0.3, 7.5, -7.5, 49.0, 1e-3, 1234.5, -999.25, 21.0]
OPERATORS = {"//": operator.floordiv, "%": operator.mod}


def results(machine, formula, x, y=0, type="f32"):
    """Of a formula of two 16 x 16 tensors, which the judge must pass too."""
    spec = spec_of(
        f"in a: bf16[M, K]; in b: bf16[N, K]; in x: {type}[M, N]; in y: {type}[M, N]",
        f"out p: f32[M, N]; out d: {type}[M, N]",
        "p[m, n] = sum(k, a[m, k] * b[n, k])",
        f"d[m, n] = {formula.format(x='x[m, n]', y='y[m, n]')}",
        dims="M = 16, N = 16, K = 8",
    )
    kernel = machine.build(spec)
    inputs = kernel.example_inputs()
    inputs["x"][...], inputs["y"][...] = x, y
    verdict = kernel.check(**inputs)
    assert verdict.passed, verdict.text
    return kernel(**inputs)[1]


def table(function, values):
    pairs = itertools.product(values, repeat=2)
    return np.reshape([function(x, y) if y else 0 for x, y in pairs], (16, 16))


@pytest.mark.parametrize("symbol", OPERATORS)
def test_integers_divide_as_in_python_and_zero_gives_zero(machine, symbol):
    got = results(machine, f"{{x}} {symbol} {{y}}", np.c_[INTEGERS], INTEGERS, "i32")
    np.testing.assert_array_equal(got, table(OPERATORS[symbol], INTEGERS).astype(np.int32))


@pytest.mark.parametrize("divisor", [1, 8, 7, -1, -8, 0])
def test_so_they_do_by_a_number(machine, divisor):
    formula = f"where(m < 8, {{x}} // {divisor}, {{x}} % {divisor})"
    parts = np.array([divmod(x, divisor) if divisor else (0, 0) for x in INTEGERS]).astype(np.int32)
    np.testing.assert_array_equal(results(machine, formula, INTEGERS, type="i32")[[0, 8]], parts.T)


@pytest.mark.parametrize("symbol", OPERATORS)
def test_floats_divide_as_in_python(machine, symbol):
    values = np.float32(FLOATS).tolist()
    got = results(machine, f"{{x}} {symbol} {{y}}", np.c_[values], values)
    np.testing.assert_array_equal(got, table(OPERATORS[symbol], values).astype(np.float32))


@pytest.mark.parametrize("symbol", OPERATORS)
def test_extreme_floats_pass_the_judge(machine, symbol):
    values = [0, 1, -1, 3, 0.7, -0.7, 1e7, -1e7, 3e9, 1e-9, -1e-9, 1e18, 1e-18, math.inf, -math.inf, math.nan]
    results(machine, f"{{x}} {symbol} {{y}}", np.c_[values], values)


@pytest.mark.parametrize(
    "formula",
    [
        "{x} ** 2",
        "{x} ** 7",
        "{x} ** -3",
        "{x} ** 0",
        "{x} ** 0.5",
        "{x} ** -0.5",
        "{x} ** (2 / 3)",
        "-{x} ** 2",
        "10000 ** -{x}",
        "2 ** {x} ** 2",
        "{x} * 2 ** -1",
        "({x} - 2) ** 3.0",
        "{x} // 0.25 % 3",
    ],
)
def test_powers_mean_what_they_do_in_python(machine, formula):
    x = np.linspace(0.125, 3, 256, dtype=np.float32).reshape(16, 16)
    expected = eval(formula.format(x="x"), {"x": x.astype(np.float64)})
    np.testing.assert_allclose(results(machine, formula, x), expected, rtol=4e-6)


def test_a_whole_power_of_an_integer_is_an_integer(machine):
    got = results(machine, "{x} ** 3 + floor({x})", INTEGERS, type="i32")
    np.testing.assert_array_equal(got[0], np.int32(INTEGERS) ** 3 + np.int32(INTEGERS))


@pytest.mark.parametrize("function", ["sin", "cos"])
def test_large_angles_lose_nothing(machine, function):
    x = (np.geomspace(1, 2**24, 256) * np.resize([1, -1], 256)).astype(np.float32).reshape(16, 16)
    expected = getattr(np, function)(x.astype(np.float64))
    np.testing.assert_allclose(results(machine, f"{function}({{x}})", x), expected, rtol=0, atol=1.2e-6)


def test_a_power_of_two_survives_its_logarithm(machine):
    x = np.resize(2.0 ** np.arange(-126, 128), (16, 16))
    np.testing.assert_array_equal(results(machine, "exp2(floor(log2({x})))", x), x)


def test_round_takes_ties_to_even_and_clamp_keeps_nan(machine):
    x = np.append(np.arange(-7, 8) / 2, np.nan)
    got = results(machine, "clamp(round({x}), -3, 2)", x)
    np.testing.assert_array_equal(got[0], np.clip(np.rint(x), -3, 2))


@pytest.mark.parametrize("heads, groups, depth", [(4, 2, 16), (6, 1, 64), (3, 3, 256)])
def test_a_dim_has_the_size_that_the_call_gives_it(machine, heads, groups, depth):
    spec = spec_of(
        "in q: bf16[H, M, K]; in keys: bf16[G, N, K]; out s: f32[H, M, N]",
        "let score[h, i, j] = sum(k, q[h, i, k] * keys[h / (H / G), j, k] / sqrt(K))",
        "s[h, i, j] = where(j <= i + N - M, score[h, i, j], -inf)",
        dims="H = 2, G = 1, M = 8, N = 8, K = 8",
    )
    kernel = machine.build(spec)
    inputs = kernel.example_inputs(H=heads, G=groups, M=20, N=40, K=depth)
    q, keys = (inputs[name].astype(np.float64) for name in ("q", "keys"))
    scores = q @ np.repeat(keys, heads // groups, 0).mT / math.sqrt(depth)
    expected = np.where(np.tri(20, 40, 20, bool), scores, -np.inf)
    np.testing.assert_allclose(kernel(**inputs), expected, atol=1e-5)


def test_remainders_and_dims_index_operands(machine):
    spec = spec_of(
        "in a: bf16[M, K]; in b: bf16[16, K]; in c: f32[N]; out d: f32[M, N]; out mean: f32[M]",
        "d[m, n] = sum(k, a[M - 1 - m, k] * b[n % 16, k]) + c[(n + M) % N]",
        "mean[m] = sum(n, sum(k, a[M - 1 - m, k] * b[n % 16, k]) * c[n] / N)",
        dims="M = 24, N = 40, K = 32",
    )
    kernel = machine.build(spec)
    inputs = kernel.example_inputs()
    a, b, c = (inputs[name].astype(np.float64) for name in "abc")
    product = a[::-1] @ b[np.arange(40) % 16].T
    d, mean = kernel(**inputs)
    np.testing.assert_allclose(d, product + np.roll(c, -24), atol=1e-5)
    np.testing.assert_allclose(mean, (product * c).mean(1), atol=1e-5)


@pytest.mark.parametrize("schedule", [None, {"swap": 1}, {"split_k": 2}])
@pytest.mark.parametrize("seed", [0, -(2**31), 1234567])
def test_dropout_draws_the_references_very_numbers(machine, schedule, seed):
    spec = spec_of(
        "in a: bf16[M, K]; in b: bf16[N, K]; in seed: i32; out u: f32[M, N]; out d: f32[M, N]",
        "u[m, n] = uniform(seed, 7, m, n)",
        "d[m, n] = where(uniform(seed, 7, m, n) < 0.25, 0, sum(k, a[m, k] * b[n, k]) / 0.75)",
        dims="M = 24, N = 40, K = 256",
    )
    kernel = machine.build(spec, schedule)
    inputs = kernel.example_inputs() | {"seed": seed}
    u, d = kernel(**inputs)
    np.testing.assert_array_equal(u, kernel.reference(**inputs)[0])
    np.testing.assert_array_equal(d == 0, u < 0.25)
    assert kernel.check(**inputs).passed

"""The reference, the judge and the example inputs, on specs of several passes."""

import numpy as np
import pytest

from bwgen.isa.formats import E4M3, E8M0, F16
from bwgen.lang import load
from bwgen.reference import parts
from bwgen.reference.effort import affordable
from bwgen.reference.examples import example_inputs
from bwgen.reference.judge import judge
from bwgen.reference.numbers import rounded
from bwgen.reference.reference import reference
from tests.reference.layers import LAYERS, bf16, plain, stored
from tests.support.specs import kernel, sample

ATTENTION = """kernel attention {
  dim S = 40, T = 96, D = 32
  in q: bf16[S, D]; in k: bf16[T, D]; in v: bf16[T, D]; in length: i32
  out o: bf16[S, D]
  let s[i, j] = where(j <= i + length - S, sum(d, q[i, d] * k[j, d]) / sqrt(D), -inf)
  o[i, e] = sum(j, softmax(j, s[i, j]) * v[j, e])
}"""


def text_of(name):
    return ATTENTION if name == "attention" else sample(name).source.text


def case(statements, dims=None, **given):
    spec = load(kernel(statements))
    dims = spec.with_dims(dims)
    return spec, dims, example_inputs(spec, dims) | {name: np.asarray(x) for name, x in given.items()}


@pytest.mark.parametrize("name", LAYERS)
def test_the_reference_of_a_layer_is_its_formula_in_numpy(name):
    spec = sample(name)
    inputs = example_inputs(spec, spec.dims, seed=1)
    wanted = LAYERS[name](**plain(spec, spec.dims, inputs))
    for got, expected in zip(reference(spec, spec.dims, inputs).values(), wanted, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("name", LAYERS)
def test_any_dim_of_a_layer_may_be_zero(name):
    spec = sample(name)
    for empty in spec.dims:
        dims = dict.fromkeys(spec.dims, 3) | {empty: 0}
        inputs = example_inputs(spec, dims)
        assert judge(spec, dims, inputs, stored(spec, dims, inputs)).passed


@pytest.mark.parametrize("name", [*LAYERS, "attention"])
def test_taking_reductions_in_parts_changes_neither_values_nor_bounds(name, monkeypatch):
    spec = load(text_of(name))
    dims = {dim: min(size, 40) for dim, size in spec.dims.items()}
    inputs = example_inputs(spec, dims)
    outputs, whole = stored(spec, dims, inputs), reference(spec, dims, inputs)
    verdict = judge(spec, dims, inputs, outputs)
    monkeypatch.setattr(parts, "MOST_ELEMENTS", 1000)
    for output, values in reference(spec, dims, inputs).items():
        np.testing.assert_allclose(values, whole[output], rtol=1e-9, atol=1e-12)
    assert judge(spec, dims, inputs, outputs).worst.share == pytest.approx(verdict.worst.share, rel=1e-6)


@pytest.mark.parametrize("name", ["lora", "moe_mlp", "norm_linear"])
def test_a_formula_operand_may_be_rounded_to_its_format_and_no_further(name):
    spec = load(
        text_of(name).replace("out y:     bf16", "out y: f32").replace("out y:      bf16", "out y: f32")
    )
    inputs = example_inputs(spec, spec.dims)
    for rounding, passes in ((bf16, True), (lambda x: rounded(x, E4M3), False)):
        (y,) = LAYERS[name](**plain(spec, spec.dims, inputs), rounding=rounding)
        assert judge(spec, spec.dims, inputs, {"y": y}).passed == passes


@pytest.mark.parametrize("values", [[1.0039], [1.0039, -0.998]])
def test_equal_operands_may_all_round_the_same_way(values):
    dims, x = {"M": 2, "N": 2, "K": 4096}, np.resize(np.float32(values), (2, 4096))
    statements = "in x: f32[M, K]; out d: f32[M, N]; d[m, n] = sum(k, (x[m, k] + 0) * b[n, k])"
    spec, dims, inputs = case(statements, dims, x=x, b=np.ones((2, 4096)))
    assert judge(spec, dims, inputs, {"d": bf16(x) @ inputs["b"].T}).passed


def test_a_small_factor_may_be_moved_into_an_f16_operand():
    statements = "in w: f16[N, K]; out d: f32[M, N]; d[m, n] = sum(k, 1e-6 * tanh(a[m, k]) * w[n, k])"
    spec, dims, inputs = case(statements)
    x, w = np.tanh(inputs["a"].astype(float)), inputs["w"].astype(float)
    assert judge(spec, dims, inputs, {"d": rounded(1e-6 * x, F16) @ w.T}).passed
    assert not judge(spec, dims, inputs, {"d": rounded(1e-7 * x, F16) @ w.T * 10}).passed


MISTAKES = [  # a spec, some sizes, and what a wrong kernel does in place of what
    ("norm_linear", {"K": 4096}, "normed[m, k] * w[n, k]", "where(k < K - 16, normed[m, k] * w[n, k], 0)"),
    ("norm_linear", {}, "mean(c, x[m, c] * x[m, c])", "mean(c, where(c < 32, 0, x[m, c] * x[m, c]))"),
    ("lora", {}, "* b[n, r]", "* b[n, r] * (r > 0)"),
    ("moe_mlp", {"I": 768}, "h[m, i] * down", "(i >= 16) * h[m, i] * down"),
    ("moe_mlp", {}, "+= weight[m]", "+= (m % 2) * weight[m]"),
    ("expert_grad", {}, "where(group(m, ends) == e", "where(group(m - 1, ends) == e"),
    ("cross_entropy", {"V": 50257, "K": 16}, "(v, logit[m, v])", "(v, where(v < 128, -inf, logit[m, v]))"),
    ("layer_norm", {}, "mean(c, total[m, c])", "mean(c, total[m, c] * (c >= 64))"),
    ("rope_cache", {}, "d < 64, -p", "d < 64, p"),
    ("swiglu_mxfp8", {}, "/ 448", "/ 224"),
    ("swiglu_mxfp8", {}, "/ 448", "/ 896"),
    ("attention", {}, "j <= i", "j < i"),
]


@pytest.mark.parametrize(("name", "sizes", "right", "wrong"), MISTAKES)
def test_a_plausible_mistake_fails(name, sizes, right, wrong):
    spec, mistaken = load(text_of(name)), load(text_of(name).replace(right, wrong))
    dims = spec.dims | {dim: 64 for dim in "MN" if dim in spec.dims and name != "moe_mlp"} | sizes
    inputs = example_inputs(spec, dims)
    verdict = judge(spec, dims, inputs, stored(mistaken, dims, inputs))
    assert judge(spec, dims, inputs, stored(spec, dims, inputs)).passed
    assert verdict.wrong > verdict.elements / 40


def test_an_equation_is_judged_from_the_out_that_the_kernel_stored():
    spec, dims, inputs = case("out s: bf16[M, N]; out d: f32[M, N]; s[m, n] = c[m, n]; d[m, n] = s[m, n] * 3")
    c = inputs["c"].astype(float)
    other = np.where(bf16(c) > c, bf16(c * (1 - 2**-8 * np.sign(c))), bf16(c))
    assert np.array_equal(reference(spec, dims, inputs)["d"], bf16(c) * 3) and (other != bf16(c)).any()
    assert judge(spec, dims, inputs, {"s": other, "d": other * 3}).passed
    assert not judge(spec, dims, inputs, {"s": other, "d": bf16(c) * 3}).passed


def test_e8m0_rounds_up():
    values = np.array([1, 1.0001, 0.75, 0, -3, 2.0**-140, 2.0**127 * 1.5, np.inf, np.nan])
    np.testing.assert_equal(np.log2(rounded(values, E8M0)), [0, 1, 0, -127, -127, -127, 127, 127, np.nan])


def test_of_two_writes_either_stays_and_other_elements_do_not_change_at_all():
    statements = "in p: i32[M]; in v: f32[M]; inout t: bf16[3]; t[p[m]] = v[m]"
    spec, dims, inputs = case(statements, p=[0, 0, -1, 3, 2], v=[1, 2, 3, 4, 5], t=[7, 8, 9])
    tried = [[1, 8, 5], [2, 8, 5], [1.5, 8, 5], [7, 8, 5], [1, 8.0625, 5], [1, 8, 3]]
    assert [judge(spec, dims, inputs, {"t": np.array(t)}).wrong for t in tried] == [0, 0, 1, 1, 1, 1]


def test_terms_are_added_in_f32_and_rounded_once():
    statements = "in p: i32[M]; in v: f32[M]; inout t: bf16[2]; t[p[m]] += v[m]"
    spec, dims, inputs = case(statements, {"M": 64}, p=[0] * 63 + [2], v=[0.5] * 64, t=[256, 1])
    assert reference(spec, dims, inputs)["t"].tolist() == [287.5, 1]
    assert [judge(spec, dims, inputs, {"t": np.array([t, 1.0])}).passed for t in (288, 256)] == [True, False]


def test_a_term_whose_place_is_in_doubt_may_go_to_either():
    statements = "out t: i32[3]; t[argmax(n, P)] += 1"
    given = {"a": [[1, 1]], "b": [[2, 0], [3, -1], [0, 0]]}
    spec, dims, inputs = case(statements, {"M": 1, "N": 3, "K": 2}, **given)
    tried = [[1, 0, 0], [0, 1, 0], [0, 0, 1], [2, 0, 0]]
    assert [judge(spec, dims, inputs, {"t": np.array(t)}).passed for t in tried] == [True, True, False, False]


def test_an_argmax_is_any_index_that_may_be_greatest_and_the_first_of_exact_ties():
    b = [[0, 0], [2, 0], [1, 0], [2, 0], [3, -1]]
    spec, dims, inputs = case("out r: i32[M]; r[m] = argmax(n, P)", {"M": 1, "N": 5, "K": 2}, a=[[1, 1]], b=b)
    assert [n for n in range(-1, 6) if judge(spec, dims, inputs, {"r": np.array([n])})] == [1, 4]


def test_reductions_of_nothing_and_of_what_is_not_finite():
    names = ["sum", "max", "min", "logsumexp", "argmax"]
    statements = "; ".join(f"out r{name}: f32[M]; r{name}[m] = {name}(n, c[m, n])" for name in names)
    inf, nan = np.inf, np.nan
    for c, expected in (
        ([], [0, -inf, inf, -inf, 0]),
        ([-inf, -inf], [-inf, -inf, -inf, -inf, 0]),
        ([1, inf], [inf, inf, 1, inf, 1]),
        ([inf, nan, nan], [nan, nan, nan, nan, 1]),
        ([1e4, 1e4], [2e4, 1e4, 1e4, 1e4 + np.log(2), 0]),
    ):
        spec, dims, inputs = case(statements, {"M": 1, "N": len(c)}, c=[c])
        np.testing.assert_allclose(np.ravel(list(reference(spec, dims, inputs).values())), expected)
        assert judge(spec, dims, inputs, stored(spec, dims, inputs)).passed


@pytest.mark.parametrize("condition", ["k < 9", "k < 9 - m", "k < 9 - m and k >= n", "k + m + n < 9"])
def test_nan_in_a_term_that_is_not_selected_has_no_effect(condition):
    spec, dims, inputs = case(f"out d: f32[M, N]; d[m, n] = sum(k, where({condition}, a[m, k] * b[n, k], 0))")
    a, b = inputs["a"], inputs["b"]
    a[:, 9:] = b[:, 9:] = a[1, 3] = b[2, 7] = np.nan
    m, n, k = np.ogrid[:5, :6, :12]
    holds = eval(f"({condition.replace(' and ', ') & (')})", {"m": m, "n": n, "k": k})
    d = np.where(holds, a.astype(float)[m, k] * b.astype(float)[n, k], 0).sum(2)
    np.testing.assert_allclose(reference(spec, dims, inputs)["d"], d)
    assert judge(spec, dims, inputs, {"d": d * (1 + 2**-24)}).passed
    assert judge(spec, dims, inputs, {"d": d + 0.01}).wrong == np.isfinite(d).sum()


def test_a_mean_of_no_selected_terms_is_zero():
    mean = "d[m, n] = sum(k, where(k < end[m], a[m, k] * b[n, k] / end[m], 0))"
    spec, dims, inputs = case(f"in end: i32[M]; out d: f32[M, N]; {mean}", end=[0, 1, 2, 0, 12])
    d = reference(spec, dims, inputs)["d"]
    assert not d[[0, 3]].any() and d[[1, 2, 4]].all()
    assert judge(spec, dims, inputs, {"d": d + 1}).wrong == d.size


def test_one_picked_column_of_a_product_widens_its_weight_as_the_whole_does():
    weights = "in w: i4[N, K]; in s: f32[N, K / 4]; let h[m, n] = sum(k, a[m, k] * w[n, k] * s[n, k / 4])"
    picked = "in p: i32[M]; out d: f32[M, N]; out r: f32[M]; d[m, n] = h[m, n]; r[m] = h[m, p[m]]"
    spec, dims, inputs = case(f"{weights}; {picked}")
    d, r = reference(spec, dims, inputs).values()
    np.testing.assert_allclose(r, d[np.arange(5), inputs["p"]], rtol=1e-12)


def test_masked_keys_may_hold_nan():
    spec = load(ATTENTION)
    clean = example_inputs(spec, spec.dims) | {"length": 30}
    poisoned = clean | {name: clean[name].copy() for name in "kv"}
    poisoned["k"][30:] = poisoned["v"][30:] = np.nan
    outputs = stored(spec, spec.dims, clean)
    assert not outputs["o"][:10].any() and judge(spec, spec.dims, poisoned, outputs).passed


def test_softmax_weights_may_be_rounded_to_e4m3_before_they_are_normalised():
    spec = load(ATTENTION.replace("bf16[T", "e4m3[T").replace("q: bf16", "q: e4m3"))
    inputs = example_inputs(spec, spec.dims) | {"length": 200}
    q, k, v = (inputs[name].astype(float) for name in "qkv")
    scores = q @ k.T / np.sqrt(32)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    o = rounded(weights, E4M3) @ v / weights.sum(1, keepdims=True)
    assert judge(spec, spec.dims, inputs, {"o": o}).passed
    assert not judge(spec, spec.dims, inputs, {"o": o + 0.1}).passed


@pytest.mark.parametrize("name", ["moe_mlp", "rope_cache"])
def test_a_selection_of_a_scattered_output_has_every_term_that_reaches_it(name):
    spec = sample(name)
    inputs, tensor = example_inputs(spec, spec.dims), spec.tensors[-1]
    outputs = stored(spec, spec.dims, inputs)
    row = int(inputs["token" if name == "moe_mlp" else "slot"][7])
    at = {tensor.name: [[row, 3, 100], *[[1, 0]] * (len(tensor.shape) - 1)]}
    assert judge(spec, spec.dims, inputs, outputs, at=at).passed
    outputs[tensor.name][row] += 1
    verdict = judge(spec, spec.dims, inputs, outputs, at=at)
    assert (verdict.wrong, verdict.worst.index[0]) == (verdict.elements / 3, row)


def test_fewer_rows_are_sampled_where_each_needs_all_of_its_logits():
    loss, linear = sample("cross_entropy"), sample("norm_linear")
    assert affordable(loss, {"M": 8192, "V": 128256, "K": 2048}, loss.tensors[-1], [320]) == [20]
    assert affordable(linear, dict.fromkeys("MNK", 8192), linear.tensors[-1], [320, 320]) == [320, 320]


def test_example_inputs_suit_their_uses():
    loss, rope, attention = (
        example_inputs(spec, spec.dims)
        for spec in (sample("cross_entropy"), sample("rope_cache"), load(ATTENTION))
    )
    assert loss["label"].min() == -1 and 900 < loss["label"].max() < 1003
    assert len(set(rope["slot"])) == 200 and rope["slot"].min() >= 0 and 300 < rope["slot"].max() < 400
    assert rope["position"].min() >= 0 and 400 < rope["position"].max() < 512
    assert 24 <= attention["length"] <= 96 and attention["k"].astype(float).std() == pytest.approx(1, 0.1)
    for name in ("lora", "moe_mlp", "norm_linear"):
        spec = sample(name)
        assert 0.3 < reference(spec, spec.dims, example_inputs(spec, spec.dims))["y"].std() < 3

"""What the derived specs take, save and say."""

import pytest

import bwgen
from bwgen.lang import load
from tests.support.exact import spec_of
from tests.support.specs import sample


def names(text, role):
    return [tensor.name for tensor in load(text).tensors if tensor.role == role]


@pytest.mark.parametrize(
    ("name", "saved"), [("attention", []), ("cross_entropy", ["lse"]), ("swiglu", ["x_gate", "x_up"])]
)
def test_a_deep_product_is_saved_and_scores_are_not(name, saved):
    forward, _ = bwgen.grad(sample(name))
    assert names(forward, "out") == [*names(sample(name), "out"), *saved]


def test_nothing_is_taken_or_computed_that_is_not_wanted():
    forward, backward = bwgen.grad(sample("lora"), "w")
    assert forward == sample("lora").source.text
    assert (names(backward, "in"), names(backward, "out")) == (["x", "grad_y"], ["grad_w"])


def test_a_sum_keeps_its_name_where_it_is_read_at_a_computed_place():
    forward, backward = bwgen.grad(sample("moe_mlp"))
    assert "saved_pre_2[m, i] = pre[m, I + i]\n" in forward
    assert backward.count("* down[") == 1 and "d_h[m, j % I]" in backward


def test_a_narrow_weight_by_f16_has_gradients_that_multiply_in_f16():
    tensors = "in w: e4m3[N, K]; in x: f16[M, K]; out y: f16[M, N]"
    _, backward = bwgen.grad(spec_of(tensors, "y[m, n] = tanh(sum(k, w[n, k] * x[m, k]))"))
    assert "= f16(" in backward and bwgen.compile(backward).family == "gemm"


@pytest.mark.parametrize(
    ("name", "wrt", "words", "place"),
    [
        ("moe", "token", "`token` is i32, and has no gradient", "token"),
        ("moe", "W", "has no input `W`", "moe"),
        ("weight_grad", None, "it has an `inout`", "dw"),
    ],
)
def test_asking_for_what_has_no_derivative_is_a_located_error(name, wrt, words, place):
    with pytest.raises(bwgen.SpecError, match=words) as refused:
        bwgen.grad(sample(name), wrt)
    span = refused.value.labels[0].span
    assert place in sample(name).source.text[span.start : span.end]

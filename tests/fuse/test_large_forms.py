"""The passes of a large call do little more than is needed, and compute a small one rightly too."""

from functools import cache

import numpy as np
import pytest

import bwgen
from bwgen.compiler import Compiler
from bwgen.fuse import passes_of, problem_of
from bwgen.fuse.problem import Axis
from bwgen.isa.targets import SM_100A
from bwgen.lang import load
from bwgen.reference.examples import example_inputs
from bwgen.reference.judge import judge
from bwgen.signature import Call, Size, spelled
from tests.autodiff.forms import GRADIENT_FORMS
from tests.fuse.large_forms import FORMS, INTEGERS, TALL
from tests.reference.layers import through_passes
from tests.support.exact import spec_of
from tests.support.specs import kernel


@cache
def cut(statements, dims):
    spec = load(spec_of(statements, dims=dims))
    return spec, Compiler(spec, SM_100A).cut(Call(spec.dims, 132))


@pytest.mark.parametrize("name", FORMS)
def test_a_large_layer_takes_little_work_and_no_slow_path(name):
    large, _, statements, most, family = FORMS[name]
    spec, passes = cut(statements, large)
    work = passes.work(Call(spec.dims, 132))
    assert sum(work) <= eval(most, dict(spec.dims)) and not passes.slow_paths
    assert passes.passes[np.argmax(work)].family[0] == family


@pytest.mark.parametrize("name", FORMS)
def test_the_passes_of_a_large_layer_compute_a_small_one(name):
    large, small, statements, *_ = FORMS[name]
    (spec, passes), dims = cut(statements, large), eval(f"dict({small})")
    inputs = example_inputs(spec, dims, 0)
    verdict = judge(spec, dims, inputs, through_passes(spec, passes, dims, inputs))
    assert verdict.passed, verdict.text


def test_a_small_tensor_is_copied_with_the_channels_last():
    copy, _ = cut(FORMS["convolution, channels last"][2], FORMS["convolution, channels last"][0])[1].passes
    assert [size.dim for size in copy.spec.tensors[-1].shape] == [None, "C"]


@pytest.mark.parametrize("row", "at")
def test_a_gain_is_stored_with_the_operand_that_it_is_written_beside(row):
    tensors = "in x: bf16[M, K]; in g: bf16[K]; in w: bf16[N, K]; out y: f32[M, N];"
    for term, stored in (("x[{0}, k] * g[k] * w[n, k]", "M"), ("x[{0}, k] * (g[k] * w[n, k])", "N")):
        _, passes = cut(tensors + f"y[{row}, n] = sum(k, {term.format(row)})", TALL)
        assert [each.shape[0].dim for each in passes.temporaries] == [stored]


def test_the_long_sums_in_a_short_one_have_a_pass_of_their_own():
    statements = "in p: f32[M, E]; out y: f32[]; out z: f32[]; y[] = sum(e, mean(m, p[m, e]) ** 2);"
    _, passes = cut(statements + "z[] = mean(m, logsumexp(e, p[m, e]))", "M = 16384, E = 64")
    assert [[x.tensor.name for x in each.rows.equations] for each in passes.passes] == [["sums"], ["y", "z"]]


@pytest.mark.parametrize(("name", "depth"), [("block diagonal", "64"), ("strided convolution", "K")])
def test_a_product_has_whole_tiles_and_a_deep_k(name, depth):
    passes = cut(FORMS[name][2], FORMS[name][0])[1].passes
    (sizes,) = (problem_of(each.spec).sizes for each in passes if each.family == "gemm")
    assert spelled(sizes[Axis.K]) == depth and Size(None) not in sizes.values()


def test_patches_are_laid_out_as_rows():
    statements = (
        "in x: bf16[B, 3, 224, 224]; in w: bf16[N, 3, 16, 16]; out y: f32[B, 14, 14, N];"
        "y[b, p, q, n] = sum(c, sum(i, sum(j, x[b, c, 16 * p + i, 16 * q + j] * w[n, c, i, j])))"
    )
    _, product = cut(statements, "B = 256, N = 768")[1].passes
    assert not problem_of(product.spec).batch_axes


def test_a_large_product_of_integers_that_threads_must_compute_is_a_slow_path():
    (text,) = cut(INTEGERS + "y[m, n] = sum(k, (x[m, k] % 300) * w[n, k])", TALL)[1].slow_paths
    assert "cast both of its operands to 8 bits" in text


@pytest.mark.parametrize(
    ("name", "most"), [("group norm", 0.01), ("looked-up weights", 2.1), ("window of a product", 2.1)]
)
def test_a_backward_pass_has_no_more_products_than_it_needs_and_none_on_threads(name, most):
    spec, call = load(bwgen.grad(kernel(GRADIENT_FORMS[name]))[1]), Call(dict.fromkeys("MNK", 4096), 132)
    passes = passes_of(spec, call)
    work = dict(zip(passes.passes, passes.work(call), strict=True))
    assert sum(work.values()) <= most * 4096**3
    assert all(work[each] < 0.01 * 4096**3 for each in work if each.rows)

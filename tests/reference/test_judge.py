import random

import numpy as np
import pytest

from bwgen import formats
from bwgen.fuse import problem_of
from bwgen.isa.formats import F32
from bwgen.lang import load
from bwgen.reference.examples import example_inputs
from bwgen.reference.judge import judge
from bwgen.reference.numbers import rounded, unit_in_last_place
from bwgen.reference.reference import Scope, elements
from tests.reference.layers import LAYERS, stored
from tests.support.random_specs import random_spec
from tests.support.specs import ATTENTION, SAMPLES, kernel, sample


def without_a_k_step(spec, dims, inputs, length):
    """The inputs with the last `length` terms of each sum made zero."""
    read = problem_of(spec).b[0].read
    axis = next(at for at, index in enumerate(read.indices) if index.axes and index.axis.name == "K")
    b = elements(read.tensor, dims, inputs[read.tensor.name]).copy()
    np.moveaxis(b, axis, 0)[-length:] = 0
    return inputs | {read.tensor.name: b}


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in {*LAYERS, *ATTENTION}])
def test_the_rounded_reference_passes_and_one_dropped_k_step_fails(name):
    spec = sample(name)
    dims = spec.dims | {dim: min(spec.dims[dim], 96) for dim in "MN" if dim in spec.dims}
    inputs = example_inputs(spec, dims)
    sum_bits = 14 if problem_of(spec).a.read.tensor.format.name == "e4m3" else 24
    hasty = stored(spec, dims, without_a_k_step(spec, dims, inputs, 8))

    assert judge(spec, dims, inputs, stored(spec, dims, inputs), sum_bits=sum_bits).passed
    verdict = judge(spec, dims, inputs, hasty, sum_bits=sum_bits)
    assert verdict.wrong > verdict.elements / 4


@pytest.mark.parametrize(("name", "sum_bits", "step"), [("gemm", 24, 16), ("fp8_rowwise", 14, 32)])
def test_one_dropped_k_step_of_4096_fails(name, sum_bits, step):
    spec, dims = sample(name), {"M": 256, "N": 256, "K": 4096}
    inputs = example_inputs(spec, dims)
    hasty = stored(spec, dims, without_a_k_step(spec, dims, inputs, step))
    assert not judge(spec, dims, inputs, hasty, sum_bits=sum_bits).passed


def truncating_sum(a, b, step, fraction_bits, kept_bits):
    """Each instruction cuts its terms toward zero at a place below the largest, and then its result."""

    def cut(x, largest, bits):
        unit = np.ldexp(1.0, np.frexp(largest)[1] - 1 - bits)
        return np.trunc(x / unit) * unit

    total = np.zeros((1, len(a), len(b)))
    for k in range(0, a.shape[1], step):
        terms = np.concatenate([total, np.einsum("mk,nk->kmn", a[:, k : k + step], b[:, k : k + step])])
        total = cut(terms, np.abs(terms).max(0), fraction_bits).sum(0, keepdims=True)
        total = cut(total, total, kept_bits)
    return total[0]


@pytest.mark.parametrize("length", [1, 32, 512, 8192])
@pytest.mark.parametrize("signs", [np.positive, np.abs])
@pytest.mark.parametrize(("format", "instruction"), [("bf16", (16, 25, 23)), ("e4m3", (32, 13, 13))])
def test_the_truncation_of_tensor_cores_passes(format, instruction, signs, length):
    spec = load(kernel("out d: f32[M, N]; d[m, n] = P").replace("bf16", format))
    dims = {"M": 24, "N": 24, "K": length}
    inputs = {name: signs(x) for name, x in example_inputs(spec, dims).items()}
    d = truncating_sum(inputs["a"].astype(float), inputs["b"].astype(float), *instruction)
    assert judge(spec, dims, inputs, {"d": d}, sum_bits=instruction[2] + 1).passed


@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.exhaustive)])
def test_a_random_spec_computed_in_f32_passes(count, monkeypatch):
    exactly = Scope.value

    def in_f32(scope, expr):
        return rounded(exactly(scope, expr), F32) if expr.kind == "f32" else exactly(scope, expr)

    for seed in range(count):
        spec = load(random_spec(random.Random(seed), "sm_100a", exact=False))
        dims = {name: min(size, 24) for name, size in spec.dims.items()}
        inputs = example_inputs(spec, dims, seed)
        with monkeypatch.context() as patch:
            patch.setattr(Scope, "value", in_f32)
            outputs = stored(spec, dims, inputs)
        assert (verdict := judge(spec, dims, inputs, outputs)).passed, f"{verdict}\n{spec.source.text}"


@pytest.mark.parametrize("name", ["gemm", "int8"])
def test_one_element_that_is_two_units_off_is_named(name):
    spec, dims = sample(name), {"M": 4, "N": 5, "K": 32}
    inputs = example_inputs(spec, dims)
    outputs, format = stored(spec, dims, inputs), spec.tensors[-1].format
    outputs["d"][2, 3] += 2 * unit_in_last_place(outputs["d"][2, 3], format) if format.is_float else 1
    verdict = judge(spec, dims, inputs, outputs)
    assert (verdict.wrong, verdict.worst.index) == (1, (2, 3))
    assert "d[2, 3]" in verdict.text


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_nan_or_inf_passes_only_where_the_reference_has_it(poison):
    spec, dims = sample("gemm"), {"M": 2, "N": 2, "K": 4}
    clean = example_inputs(spec, dims)
    poisoned = clean | {"a": clean["a"].copy()}
    poisoned["a"][0, 0] = poison
    assert judge(spec, dims, poisoned, stored(spec, dims, poisoned)).passed
    assert judge(spec, dims, clean, stored(spec, dims, poisoned)).wrong == 2
    assert judge(spec, dims, poisoned, stored(spec, dims, clean)).wrong == 2


def test_either_branch_passes_only_where_the_condition_is_within_the_error():
    spec = load(kernel("out d: f32[M, N]; d[m, n] = where(P > 0, 10, 20)"))
    dims = {"M": 2, "N": 1, "K": 2}
    inputs = {"a": np.array([[1.0, -1], [1, -2]]), "b": np.ones((1, 2)), "c": np.zeros((2, 1))}
    assert judge(spec, dims, inputs, {"d": np.array([[10.0], [20]])}).passed
    assert not judge(spec, dims, inputs, {"d": np.array([[20.0], [10]])}).passed


def test_operands_cut_to_tf32_pass_only_under_that_precision():
    dims, text = {"M": 16, "N": 16, "K": 64}, sample("fast_f32").source.text
    inputs = example_inputs(load(text), dims)
    cut = {name: (x.view(np.uint32) >> 13 << 13).view(np.float32) for name, x in inputs.items()}
    outputs = stored(load(text), dims, cut)
    assert judge(load(text.replace("= bf16x9", "= tf32")), dims, inputs, outputs).passed
    assert not judge(load(text), dims, inputs, outputs).passed


def test_nan_in_the_padding_of_blocked_scales_does_not_reach_the_reference():
    spec, dims = sample("nvfp4"), {"M": 31, "N": 8, "K": 480}
    inputs = example_inputs(spec, dims)
    real = formats.block_scales(np.ones((31, 30), np.uint8)) == 1
    poisoned = inputs | {"sa": np.where(real, inputs["sa"].view(np.uint8), np.uint8(0x7F))}
    assert judge(spec, dims, poisoned, stored(spec, dims, inputs)).passed


@pytest.mark.parametrize("name", ["moe", "residual_norm", "swiglu_interleaved"])
def test_a_selection_judges_its_grid_alone_and_names_an_element_in_the_whole_output(name):
    spec = sample(name)
    inputs = example_inputs(spec, spec.dims)
    outputs, at = stored(spec, spec.dims, inputs), {"y": [[250, 3, 100], [7, 200]], "ss": [[5]]}
    outputs["y"][4, 7] = np.nan
    assert judge(spec, spec.dims, inputs, outputs, at=at).passed
    outputs["y"][100, 200] += 10
    verdict = judge(spec, spec.dims, inputs, outputs, at=at)
    assert (verdict.elements, verdict.wrong, verdict.worst.index) == (5 + len(outputs), 1, (100, 200))


@pytest.mark.parametrize(
    ("formula", "mistake"),
    [
        ("P // 0.5", "ceil(P / 0.5)"),
        ("P % 0.5", "P % -0.5"),
        ("i32(P * 9) // -4", "i32(P * 9) // 4 * -1"),
        ("i32(P * 9) % 4", "abs(i32(P * 9)) % 4"),
        ("round(P * 9)", "floor(P * 9)"),
        ("sin(c[m, n] * 1024) + P * 0", "sin(c[m, n] * 1024) + 1e-3 + P * 0"),
        ("cos(P)", "cos(P) * 1.001"),
        ("softplus(P - 20)", "log(bf16(1 + exp(P - 20)))"),
        ("P / sqrt(K)", "P / sqrt(K + 1)"),
    ],
)
def test_a_near_miss_of_an_operator_fails(formula, mistake):
    spec, other = (load(kernel(f"out d: f32[M, N]; d[m, n] = {each}")) for each in (formula, mistake))
    inputs = example_inputs(spec, spec.dims)
    assert judge(spec, spec.dims, inputs, stored(spec, spec.dims, inputs)).passed
    verdict = judge(spec, spec.dims, inputs, stored(other, spec.dims, inputs))
    assert verdict.wrong > verdict.elements / 8
